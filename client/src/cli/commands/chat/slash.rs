//! The chat's slash commands, such as `/diff`.

use cavvy::v1::{ApplyRequest, FileChange, Session, SessionOptions, UndoRequest};
use cavvy::{Error, Turn, TurnOptions};
use futures_util::future::Either;
use futures_util::{Stream, TryStreamExt};

use super::{Chat, ExitMode};
use crate::commands::request::with_each_prompt;
use crate::commands::uploads::{self, Applied};
use crate::exit::Failure;
use crate::terminal::escape;
use crate::view::chat::HelpLine;
use crate::view::json::Object;
use crate::view::patch::{Patch, PatchFormat};
use crate::view::{chat, tasks};

/// How many bytes of changes `/diff` shows.
const DIFF_LIMIT: usize = 1 << 20;

const COMMANDS: [HelpLine; 9] = [
    ("/diff", "shows what the session has changed; --stat gives a line for each file"),
    ("/undo", "takes the last changes back; --force overwrites later ones"),
    ("/compact", "replaces the conversation with a summary, to make room"),
    ("/model", "shows the model; with PROVIDER/NAME, changes it from the next turn on"),
    ("/cost", "shows the cost and the tokens"),
    ("/tasks", "shows the agent's task list"),
    ("/detach", "leaves, and lets a running turn go on"),
    ("/help", "lists the commands and the keys"),
    ("/quit", "leaves, and cancels a running turn"),
];
const STAGED_COMMANDS: [HelpLine; 2] = [
    ("/apply", "writes the staged changes to the workdir; --force overwrites conflicts"),
    ("/discard", "drops the staged changes"),
];
const UPLOADED_COMMAND: HelpLine =
    ("/apply", "writes the changes to the folder that was uploaded; --force overwrites conflicts");

pub fn hints(session: &Session) -> Vec<HelpLine> {
    let is_staged = session.options.as_ref().is_some_and(|options| options.staged());
    let staged = STAGED_COMMANDS.into_iter().filter(|_| is_staged);
    let uploaded = session.upload.as_ref().map(|_| UPLOADED_COMMAND);
    COMMANDS.into_iter().chain(staged).chain(uploaded).collect()
}

/// A message may begin with a path, so only a slash and one plain word make a command.
pub fn is_command(line: &str) -> bool {
    let word = line.strip_prefix('/').and_then(|rest| rest.split(' ').next());
    word.is_some_and(|word| word.chars().all(|c| c.is_ascii_alphabetic())) && !line.contains('\n')
}

impl Chat<'_> {
    pub(super) fn command(&mut self, line: &str) {
        let (client, session) = self.client_and_id();
        let words: Vec<_> = line.split_whitespace().collect();
        let (force, screen) = (words.len() == 2, &mut self.terminal.screen);
        match words[..] {
            ["/diff"] => self.diff(PatchFormat::Whole),
            ["/diff", "--stat"] => self.diff(PatchFormat::Stat),
            ["/undo"] | ["/undo", "--force"] if self.session.upload.is_some() => {
                self.undo_upload(force);
            }
            ["/undo"] | ["/undo", "--force"] => {
                self.act(async move { client.undo(UndoRequest { session, turn: 0, force }).await });
            }
            ["/apply"] | ["/apply", "--force"] if self.session.upload.is_some() => {
                self.apply_upload(force);
            }
            ["/apply"] | ["/apply", "--force"] => {
                let request = ApplyRequest {
                    session,
                    force,
                    on_ask: self.settings.on_ask,
                    ..Default::default()
                };
                self.act(async move { client.apply(request).await });
            }
            ["/discard"] => self.act(async move { client.discard(&session).await }),
            ["/compact"] => {
                let options = TurnOptions::new(self.settings.clone());
                self.act(async move { client.compact(&session, options).await });
            }
            ["/model"] => self.show_model(),
            ["/model", model] => self.set_model(model),
            ["/cost"] => {
                self.refresh_cost(|it| chat::cost(&it.session, &it.usage, &mut it.terminal.screen))
            }
            ["/tasks"] if self.tasks.is_empty() => self.hint("There are no tasks."),
            ["/tasks"] => tasks::update(&[], &self.tasks, screen),
            ["/help"] => chat::help(&hints(&self.session), self.console.is_editing(), screen),
            ["/detach"] => self.exit_mode = self.exit_mode.or(Some(ExitMode::Detach)),
            ["/quit" | "/exit"] => self.exit_mode = self.exit_mode.or(Some(ExitMode::Quit)),
            _ => self.complain(Failure::invalid(format!(
                "`{line}` is not a command; /help lists them. To send it, put a space before it."
            ))),
        }
    }

    fn show_model(&mut self) {
        let model = self.session.options.as_ref().map_or("", |options| &options.model);
        let object =
            Object::of_type("model").with("session", &self.session.id).with("model", model);
        let sentence = format!("The model is {model}.");
        if self.terminal.screen.setup.json {
            object.show(&mut self.terminal.screen);
        } else {
            self.hint(&escape::name(&sentence));
        }
    }

    /// The daemon checks the model and its key now, and not at the next prompt.
    fn set_model(&mut self, model: &str) {
        let settings = SessionOptions { model: model.into(), ..self.settings.clone() };
        // A prompt that is typed before the answer must not bring the old model back.
        let earlier = self.settings.clone();
        self.settings = with_each_prompt(settings.clone(), &self.session);
        let (client, session) = self.client_and_id();
        let open =
            async move { client.open(Some(session[..].into()), TurnOptions::new(settings)).await };
        self.job(open, |chat, opened| match opened {
            Ok(session) => {
                chat.session.options = session.options;
                chat.show_model();
            }
            Err(error) => {
                chat.settings = earlier;
                chat.complain(error);
            }
        });
    }

    /// Starts a turn that has no prompt. The session's stream shows it.
    fn act(&mut self, start: impl Future<Output = Result<Turn, Error>> + Send + 'static) {
        self.job(start, |chat, started| match started {
            Ok(turn) => chat.accepted(turn.number()),
            Err(error) => chat.complain(error),
        });
    }

    /// An uploaded session's changes are written by this process, and make no turn.
    fn apply_upload(&mut self, force: bool) {
        let folder = match uploads::own_folder(&self.session) {
            Ok(folder) => folder,
            Err(failure) => return self.complain(failure),
        };
        let (client, session) = self.client_and_id();
        let apply = async move {
            let latest = client.session(&session).await?;
            uploads::check_id(&latest, &session)?;
            let apply = client.plan_local_apply(&latest, &folder).await?;
            Ok::<_, Error>((latest, Applied::run(session, apply, force).await?))
        };
        self.job(apply, |chat, applied| match applied {
            Ok((latest, applied)) => {
                uploads::warn_of_gaps(&latest, &mut chat.terminal.screen);
                chat.show_applied(applied);
            }
            Err(error) => chat.complain(error),
        });
    }

    /// Takes back the last apply, or the last turn if that came later.
    fn undo_upload(&mut self, force: bool) {
        let (client, session) = self.client_and_id();
        let undo = async move {
            let latest = client.session(&session).await?;
            uploads::check_id(&latest, &session)?;
            match client.plan_local_undo(&latest, None).await? {
                Some(undo) => Applied::run(session, undo, force).await.map(Either::Left),
                None => {
                    client.undo(UndoRequest { session, turn: 0, force }).await.map(Either::Right)
                }
            }
        };
        self.job(undo, |chat, undone| match undone {
            Ok(Either::Left(applied)) => chat.show_applied(applied),
            Ok(Either::Right(turn)) => chat.accepted(turn.number()),
            Err(error) => chat.complain(error),
        });
    }

    fn show_applied(&mut self, applied: Applied) {
        if applied.show(&mut self.terminal.screen) != 0 {
            self.fail_script();
        }
    }

    fn diff(&mut self, form: PatchFormat) {
        let (client, session) = self.client_and_id();
        let changes = async move { first_changes(client.diff(&session, None).await?).await };
        self.job(changes, move |chat, changes| match changes {
            Ok((changes, is_whole)) => {
                let (screen, mut patch) = (&mut chat.terminal.screen, Patch::new(form));
                changes.iter().for_each(|change| patch.show(change, screen));
                patch.finish(screen);
                if !is_whole {
                    chat.hint(&format!("… `cavvy diff {}` prints the rest", chat.session.id));
                }
            }
            Err(error) => chat.complain(error),
        });
    }
}

/// The session's first changes, and whether they are all.
async fn first_changes(
    mut stream: impl Stream<Item = Result<FileChange, Error>> + Unpin,
) -> Result<(Vec<FileChange>, bool), Error> {
    let (mut changes, mut size) = (Vec::new(), 0);
    while let Some(change) = stream.try_next().await? {
        if size > DIFF_LIMIT {
            return Ok((changes, false));
        }
        size += change.path.len() + change.diff().len();
        changes.push(change);
    }
    Ok((changes, true))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_or_a_paste_is_a_message() {
        for line in ["/etc/hosts is wrong", " /quit", "/quit\nnow", "quit", "/main.rs"] {
            assert!(!is_command(line), "{line}");
        }
        assert!(["/quit", "/undo --force", "/qiut"].into_iter().all(is_command));
    }

    #[tokio::test]
    async fn a_diff_ends_with_the_file_that_passes_1_mib() {
        for (size, expected) in [(1 << 20, (2, true)), ((1 << 20) + 1, (1, false))] {
            let diff = Some("x".repeat(size - 1));
            let change = FileChange { path: "a".into(), diff, ..Default::default() };
            let all = futures_util::stream::iter([Ok(change.clone()), Ok(change)]);
            let (changes, is_whole) = first_changes(all).await.unwrap();
            assert_eq!((changes.len(), is_whole), expected);
        }
    }
}
