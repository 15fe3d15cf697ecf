//! Turns a command's arguments into a request for a turn.

use std::path::{Path, PathBuf};

use cavvy::v1::{self, ApplyRequest, RewindRequest, Session, SessionOptions, UndoRequest};
use cavvy::{Client, Error, Source, TerminalInput, Turn, TurnOptions};
use futures_util::stream::{self, BoxStream, StreamExt};

use super::images;
use crate::args::{AgentArgs, Exec, OnAsk, Resume, Run, SettingArgs, TurnArgs};
use crate::exit::Failure;
use crate::input::Piped;
use crate::{agent, console, input, relay};

/// A turn to ask the daemon for, with its settings.
#[derive(Debug, PartialEq)]
pub struct TurnRequest {
    pub work: TurnKind,
    pub settings: SessionOptions,
    pub detach: bool,
    /// Whether the workdir is still to be uploaded.
    pub upload: bool,
    /// Whether a command runs on a terminal.
    pub tty: bool,
    images: Vec<v1::Image>,
    keep: bool,
    idempotency_key: String,
}

/// What a turn does. Each variant is one call of the API.
#[derive(Debug, PartialEq)]
pub enum TurnKind {
    Run { prompt: String },
    Resume { source: Source, prompt: String },
    Exec { session: Option<String>, command: Vec<String> },
    Compact { session: String },
    Undo(UndoRequest),
    Rewind(RewindRequest),
    Apply(ApplyRequest),
    Discard { session: String },
}

impl TurnKind {
    /// The existing session that a resume or an exec names.
    pub fn source(&self) -> Option<&str> {
        match self {
            Self::Resume { source: Source::Session(session), .. } => Some(session),
            Self::Resume { source: Source::Handle(handle), .. } => {
                Some(handle.session.as_str()).filter(|session| !session.is_empty())
            }
            Self::Exec { session, .. } => session.as_deref(),
            _ => None,
        }
    }
}

pub async fn run(run: Run) -> Result<TurnRequest, Failure> {
    let is_taken = reads_stdin_once(&run.prompt, None, &run.images, &run.turn, &run.agent)?;
    let images = images::read(&run.images).await?;
    let prompt = input::prompt(run.prompt, Piped::unless(run.no_stdin || is_taken)).await?;
    let work = match run.session {
        Some(session) => TurnKind::Resume { source: Source::Session(session), prompt },
        None => TurnKind::Run { prompt },
    };
    Ok(TurnRequest { images, ..TurnRequest::new(work, run.turn, Some(run.agent)).await? })
}

pub async fn resume(resume: Resume) -> Result<TurnRequest, Failure> {
    let Resume { first, second, handle, images, no_stdin, turn, agent, rebase: _ } = resume;
    let last = second.as_ref().or(first.as_ref());
    let is_taken = reads_stdin_once(
        last.map_or("", String::as_str),
        handle.as_deref(),
        &images,
        &turn,
        &agent,
    )?;
    let (source, text) = match (handle, first, second) {
        (None, Some(session), Some(text)) => (Source::Session(session), text),
        (Some(file), Some(text), None) => {
            (cavvy::handle::from_json(&input::text(&file).await?)?.into(), text)
        }
        _ => {
            return Err(Failure::invalid(
                "resume takes a session and a prompt: `cavvy resume SESSION PROMPT`, or \
                 `cavvy resume --handle FILE PROMPT`. `cavvy run -c PROMPT` takes this folder's \
                 latest",
            ));
        }
    };
    let (images, piped) = (images::read(&images).await?, Piped::unless(no_stdin || is_taken));
    let work = TurnKind::Resume { source, prompt: input::prompt(text, piped).await? };
    Ok(TurnRequest { images, ..TurnRequest::new(work, turn, Some(agent)).await? })
}

pub async fn exec(exec: Exec) -> Result<TurnRequest, Failure> {
    if exec.tty && exec.turn.detach {
        return Err(Failure::invalid("a terminal ends with its client; leave out --detach"));
    }
    let work = TurnKind::Exec { session: exec.session, command: exec.command };
    Ok(TurnRequest { tty: exec.tty, ..TurnRequest::new(work, exec.turn, None).await? })
}

pub fn compact(session: String) -> TurnRequest {
    let mut request = TurnRequest::of(TurnKind::Compact { session });
    request.settings.set_on_ask(on_ask(None, false));
    request
}

/// What happens when a policy asks. By default the turn waits only if somebody can answer.
pub fn on_ask(chosen: Option<OnAsk>, detach: bool) -> v1::OnAsk {
    match chosen {
        Some(OnAsk::Wait) => v1::OnAsk::Wait,
        None if detach || console::is_attended() => v1::OnAsk::Wait,
        Some(OnAsk::Deny) | None => v1::OnAsk::Deny,
    }
}

impl TurnRequest {
    /// A request with no options.
    pub fn of(work: TurnKind) -> Self {
        let (settings, idempotency_key) = Default::default();
        Self {
            work,
            settings,
            detach: false,
            upload: false,
            tty: false,
            images: Vec::new(),
            keep: false,
            idempotency_key,
        }
    }

    async fn new(
        work: TurnKind,
        turn: TurnArgs,
        agent: Option<AgentArgs>,
    ) -> Result<Self, Failure> {
        let is_new = matches!(work, TurnKind::Run { .. } | TurnKind::Exec { session: None, .. });
        let (detach, keep, upload) = (turn.detach, turn.keep, turn.settings.fleet.upload);
        let idempotency_key = turn.idempotency_key.unwrap_or_default();
        let settings = settings(is_new, detach, turn.settings, agent).await?;
        Ok(Self {
            work,
            settings,
            detach,
            upload,
            tty: false,
            images: Vec::new(),
            keep,
            idempotency_key,
        })
    }

    pub fn options(&self) -> TurnOptions {
        TurnOptions::new(self.settings.clone())
            .images(self.images.clone())
            .keep(self.keep)
            .idempotency_key(&self.idempotency_key)
    }

    /// `shared` is a command's input if it comes from a terminal that takes answers too, and `keys`
    /// if it comes from a relay.
    pub async fn send(
        &self,
        client: &Client,
        shared: Option<BoxStream<'static, Vec<u8>>>,
        keys: Option<BoxStream<'static, TerminalInput>>,
    ) -> Result<Turn, Error> {
        let options = self.options();
        match &self.work {
            TurnKind::Run { prompt } => client.run(prompt, options).await,
            TurnKind::Resume { source, prompt } => {
                client.resume(source.clone(), prompt, options).await
            }
            TurnKind::Exec { session, command } if self.tty => {
                let stdin = || input::forwarded().map(TerminalInput::Bytes).boxed();
                let (session, keys) = (session.as_deref(), keys.unwrap_or_else(stdin));
                client
                    .exec_on_terminal(session, command.clone(), relay::settings(), keys, options)
                    .await
            }
            TurnKind::Exec { session, command } => {
                let stdin = if self.detach {
                    stream::empty().boxed()
                } else {
                    shared.unwrap_or_else(input::forwarded)
                };
                client.exec(session.as_deref(), command.clone(), stdin, options).await
            }
            TurnKind::Compact { session } => client.compact(session, options).await,
            TurnKind::Undo(undo) => client.undo(undo.clone()).await,
            TurnKind::Rewind(rewind) => client.rewind(rewind.clone()).await,
            TurnKind::Apply(apply) => client.apply(apply.clone()).await,
            TurnKind::Discard { session } => client.discard(session).await,
        }
    }
}

/// A session's settings, from the agent file if there is one and from the flags.
pub async fn settings(
    is_new: bool,
    detach: bool,
    turn: SettingArgs,
    agent: Option<AgentArgs>,
) -> Result<SessionOptions, Failure> {
    let (mut from_file, mut settings): (SessionOptions, SessionOptions) = Default::default();
    if let Some(agent) = agent {
        if let Some(file) = &agent.file {
            from_file = agent::read(file, &turn.reset).await?;
        }
        settings = agent.into_options().await?;
    }
    // An existing session that is sent a workdir is forked, so it is sent none by default.
    if (is_new && turn.repo.is_none()) || turn.workdir.is_some() || turn.fleet.upload {
        settings.workdir = input::workdir(turn.workdir.as_deref())?;
    }
    if turn.on_ask.is_some() || from_file.on_ask() == v1::OnAsk::Unspecified {
        settings.set_on_ask(on_ask(turn.on_ask, detach));
    }
    Ok(agent::overridden(from_file, &turn.into_options(settings).await?))
}

/// The settings that each prompt repeats. Another client may have changed what an ask does, and
/// the model and the sub-agents decide which keys go along to a session that has closed. A
/// server is sent a secret's value only by a call that names it.
pub fn with_each_prompt(sent: SessionOptions, session: &Session) -> SessionOptions {
    let stored = session.options.clone().unwrap_or_default();
    let model = if stored.agents.is_empty() { sent.model } else { String::new() };
    let secrets = if sent.secrets == stored.secrets { sent.secrets } else { Vec::new() };
    SessionOptions { on_ask: sent.on_ask, model, secrets, ..Default::default() }
}

fn reads_stdin_once(
    prompt: &str,
    handle: Option<&Path>,
    images: &[PathBuf],
    turn: &TurnArgs,
    agent: &AgentArgs,
) -> Result<bool, Failure> {
    let inputs =
        [Some(Path::new(prompt)), handle, agent.output_schema.as_deref(), agent.file.as_deref()];
    input::reads_stdin_once(
        inputs
            .into_iter()
            .flatten()
            .chain(turn.settings.policy.iter().chain(images).map(AsRef::as_ref)),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::args::{Command, parse};

    async fn request(line: &str) -> Result<TurnRequest, Failure> {
        match parse(line).unwrap().command {
            Command::Run(arguments) => run(Run { no_stdin: true, ..arguments }).await,
            Command::Resume(arguments) => resume(Resume { no_stdin: true, ..arguments }).await,
            Command::Exec(arguments) => exec(arguments).await,
            other => panic!("{other:?} asks for no turn"),
        }
    }

    #[tokio::test]
    async fn every_option_reaches_the_request() {
        let line = "run -C /w --harness h --model p/m --permissions read-only --detach --keep \
                    --timeout 1m30s --instructions -i --disable-tool a --disable-tool b \
                    --provider-tool c --max-iterations 3 --max-cost 0.5 --max-session-cost 2 \
                    --background --option k=v=w --reset output-schema --reset option \
                    --staged --track-all --idempotency-key once --name n --until check --goal \
                    --repeat-guard --failure-guard --start-iterations 1 --iterations-per-task 2 \
                    --max-prose 3 --max-repeats 4 --max-failures 5 --runner r --label a=b hi";
        let settings = SessionOptions {
            workdir: "/w".into(),
            harness: "h".into(),
            model: "p/m".into(),
            permissions: v1::Permissions::ReadOnly.into(),
            timeout: Some(prost_types::Duration { seconds: 90, nanos: 0 }),
            instructions: Some("-i".into()),
            disable_tools: vec!["a".into(), "b".into()],
            provider_tools: vec!["c".into()],
            max_iterations: Some(3),
            max_cost: Some(0.5),
            max_session_cost: Some(2.0),
            output_schema: None,
            background: Some(true),
            staged: Some(true),
            track_all: Some(true),
            native_options: [("k".into(), "v=w".into())].into(),
            reset: vec!["output_schema".into(), "native_options".into()],
            on_ask: v1::OnAsk::Wait.into(),
            name: "n".into(),
            runner: "r".into(),
            runner_labels: [("a".into(), "b".into())].into(),
            until: Some("check".into()),
            goal: Some(true),
            repeat_guard: Some(true),
            failure_guard: Some(true),
            supervision: Some(v1::Supervision {
                start_iterations: Some(1),
                iterations_per_task: Some(2),
                max_prose: Some(3),
                max_repeats: Some(4),
                max_failures: Some(5),
            }),
            ..Default::default()
        };
        let (work, idempotency_key) = (TurnKind::Run { prompt: "hi".into() }, "once".into());
        let expected = TurnRequest {
            tty: false,
            images: Vec::new(),
            work,
            settings,
            detach: true,
            upload: false,
            keep: true,
            idempotency_key,
        };
        assert_eq!(request(line).await, Ok(expected));
    }

    #[tokio::test]
    async fn an_existing_session_is_sent_only_what_was_given() {
        let here = std::env::current_dir().unwrap().to_str().unwrap().to_owned();
        for (line, workdir) in [
            ("run hi", here.clone()),
            ("exec -- ls", here.clone()),
            ("resume abcd --upload hi", here.clone()),
            ("resume abcd --json hi", String::new()),
            ("exec --session abcd -- ls", String::new()),
            ("resume abcd hi -C missing", format!("{here}/missing")),
        ] {
            let on_ask = on_ask(None, false).into();
            let expected = SessionOptions { workdir, on_ask, ..Default::default() };
            assert_eq!(request(line).await.unwrap().settings, expected, "{line}");
        }
    }

    #[tokio::test]
    async fn a_handle_takes_the_sessions_place() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, r#"{"version":1,"session":"abcd"}"#).unwrap();
        let path = file.path().display();
        let handle = v1::Handle { version: 1, session: "abcd".into(), ..Default::default() };
        let work = request(&format!("resume --handle {path} hi")).await.unwrap().work;
        assert_eq!(work, TurnKind::Resume { source: handle.into(), prompt: "hi".into() });
        for line in [&format!("resume --handle {path} abcd hi"), "resume hi", "resume --handle - -"]
        {
            assert!(matches!(request(line).await, Err(Failure::Refused(_))), "{line}");
        }
    }
}
