//! Turns a command's arguments into a request for a turn.

use std::path::Path;

use cavvy::v1::{self, ApplyRequest, SessionOptions, UndoRequest, preview_request};
use cavvy::{Client, Error, Source, Turn, TurnOptions};
use futures_util::stream::{self, StreamExt};

use crate::args::{AgentArgs, Exec, Permissions, Resume, Run, TurnArgs};
use crate::exit::Failure;
use crate::input;

#[derive(Debug, PartialEq)]
pub struct Request {
    pub work: Work,
    pub settings: SessionOptions,
    pub detach: bool,
    keep: bool,
    idempotency_key: String,
}

#[derive(Debug, PartialEq)]
pub enum Work {
    Run { prompt: String },
    Resume { source: Source, prompt: String },
    Exec { session: Option<String>, command: Vec<String> },
    Undo(UndoRequest),
    Apply(ApplyRequest),
    Discard { session: String },
}

impl Work {
    /// The request that asks what this would do, if there is one.
    pub fn preview(&self) -> Option<preview_request::Request> {
        match self {
            Self::Undo(undo) => Some(preview_request::Request::Undo(undo.clone())),
            Self::Apply(apply) => Some(preview_request::Request::Apply(apply.clone())),
            Self::Run { .. } | Self::Resume { .. } | Self::Exec { .. } | Self::Discard { .. } => {
                None
            }
        }
    }
}

pub async fn run(run: Run) -> Result<Request, Failure> {
    one_dash(&run.prompt, None, &run.agent)?;
    let work = Work::Run { prompt: prompt(run.prompt).await? };
    Request::new(work, run.turn, agent_settings(run.agent).await?)
}

pub async fn resume(resume: Resume) -> Result<Request, Failure> {
    let Resume { first, second, handle, turn, agent } = resume;
    let last = second.as_ref().or(first.as_ref());
    one_dash(last.map_or("", String::as_str), handle.as_deref(), &agent)?;
    let (source, text) = match (handle, first, second) {
        (None, Some(session), Some(text)) => (Source::Session(session), text),
        (Some(file), Some(text), None) => {
            (cavvy::handle::from_json(&input::text(&file).await?)?.into(), text)
        }
        _ => {
            return Err(Failure::invalid(
                "resume takes a session and a prompt: `cavvy resume SESSION PROMPT`, or \
                 `cavvy resume --handle FILE PROMPT`",
            ));
        }
    };
    let work = Work::Resume { source, prompt: prompt(text).await? };
    Request::new(work, turn, agent_settings(agent).await?)
}

pub async fn exec(exec: Exec) -> Result<Request, Failure> {
    let work = Work::Exec { session: exec.session, command: exec.command };
    Request::new(work, exec.turn, SessionOptions::default())
}

impl Request {
    /// A request with no options.
    pub fn of(work: Work) -> Self {
        let (settings, idempotency_key) = Default::default();
        Self { work, settings, detach: false, keep: false, idempotency_key }
    }

    fn new(work: Work, turn: TurnArgs, mut settings: SessionOptions) -> Result<Self, Failure> {
        // An existing session that is sent a workdir is forked, so it is sent none by default.
        let is_new = matches!(work, Work::Run { .. } | Work::Exec { session: None, .. });
        if is_new || turn.workdir.is_some() {
            settings.workdir = input::workdir(turn.workdir.as_deref())?;
        }
        settings.set_permissions(match turn.permissions {
            None => v1::Permissions::Unspecified,
            Some(Permissions::ReadOnly) => v1::Permissions::ReadOnly,
            Some(Permissions::Full) => v1::Permissions::Full,
        });
        let timeout = turn.timeout.map(TryInto::try_into).transpose();
        settings.timeout = timeout.map_err(|_| Failure::invalid("--timeout is too long"))?;
        settings.background = turn.background.then_some(true);
        settings.staged = turn.staged.then_some(true);
        settings.track_all = turn.track_all.then_some(true);
        settings.reset = turn.reset;
        let idempotency_key = turn.idempotency_key.unwrap_or_default();
        Ok(Self { work, settings, detach: turn.detach, keep: turn.keep, idempotency_key })
    }

    pub async fn send(&self, client: &Client) -> Result<Turn, Error> {
        let options = TurnOptions::new(self.settings.clone())
            .keep(self.keep)
            .idempotency_key(&self.idempotency_key);
        match &self.work {
            Work::Run { prompt } => client.run(prompt, options).await,
            Work::Resume { source, prompt } => client.resume(source.clone(), prompt, options).await,
            Work::Exec { session, command } => {
                let stdin = if self.detach { stream::empty().boxed() } else { input::forwarded() };
                client.exec(session.as_deref(), command.clone(), stdin, options).await
            }
            Work::Undo(undo) => client.undo(undo.clone()).await,
            Work::Apply(apply) => client.apply(apply.clone()).await,
            Work::Discard { session } => client.discard(session).await,
        }
    }
}

fn one_dash(prompt: &str, handle: Option<&Path>, agent: &AgentArgs) -> Result<(), Failure> {
    let inputs = [Some(Path::new(prompt)), handle, agent.output_schema.as_deref()];
    if inputs.into_iter().flatten().filter(|path| input::is_dash(path)).count() > 1 {
        return Err(Failure::invalid("standard input can be read once, so only one `-` serves"));
    }
    Ok(())
}

async fn prompt(argument: String) -> Result<String, Failure> {
    let path = Path::new(&argument);
    if input::is_dash(path) { input::text(path).await } else { Ok(argument) }
}

async fn agent_settings(agent: AgentArgs) -> Result<SessionOptions, Failure> {
    let mut output_schema = None;
    if let Some(file) = &agent.output_schema {
        let schema = input::text(file).await?;
        serde_json::from_str::<serde::de::IgnoredAny>(&schema).map_err(|error| {
            Failure::invalid(format!("the output schema {} is not JSON: {error}", file.display()))
        })?;
        output_schema = Some(schema);
    }
    Ok(SessionOptions {
        harness: agent.harness.unwrap_or_default(),
        model: agent.model.unwrap_or_default(),
        instructions: agent.instructions,
        disable_tools: agent.disable_tool,
        provider_tools: agent.provider_tool,
        max_iterations: agent.max_iterations,
        max_cost: agent.max_cost,
        max_session_cost: agent.max_session_cost,
        output_schema,
        native_options: agent.option.into_iter().collect(),
        ..Default::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::args::{Command, parse};

    async fn request(line: &str) -> Result<Request, Failure> {
        match parse(line).unwrap().command {
            Command::Run(arguments) => run(arguments).await,
            Command::Resume(arguments) => resume(arguments).await,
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
                    --staged --track-all --idempotency-key once hi";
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
        };
        let (work, idempotency_key) = (Work::Run { prompt: "hi".into() }, "once".into());
        let expected = Request { work, settings, detach: true, keep: true, idempotency_key };
        assert_eq!(request(line).await, Ok(expected));
    }

    #[tokio::test]
    async fn an_existing_session_is_sent_only_what_was_given() {
        let here = std::env::current_dir().unwrap().to_str().unwrap().to_owned();
        for (line, workdir) in [
            ("run hi", here.clone()),
            ("exec -- ls", here.clone()),
            ("resume abcd --json hi", String::new()),
            ("exec --session abcd -- ls", String::new()),
            ("resume abcd hi -C missing", format!("{here}/missing")),
        ] {
            let expected = SessionOptions { workdir, ..Default::default() };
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
        assert_eq!(work, Work::Resume { source: handle.into(), prompt: "hi".into() });
        for line in [&format!("resume --handle {path} abcd hi"), "resume hi", "resume --handle - -"]
        {
            assert!(matches!(request(line).await, Err(Failure::Refused(_))), "{line}");
        }
    }
}
