//! `cavvy exec -t` and `cavvy shell`: gives the user's terminal to a command until it ends.

use std::collections::VecDeque;

use cavvy::v1::event::Kind;
use cavvy::v1::{Event, Output};
use cavvy::{Error, Turn};
use futures_util::stream::{self, LocalBoxStream, StreamExt};

use crate::args::{Exec, Shell};
use crate::console::Overlay;
use crate::exit::Failure;
use crate::terminal::screen::{OutputSetup, Screen};
use crate::view::EventView;

/// The command of `cavvy shell`.
pub fn shell(Shell { session, turn }: Shell, is_remote: bool) -> Exec {
    let shell = cavvy_proto::variable("SHELL").and_then(|shell| shell.into_string().ok());
    let mut command = vec![shell.unwrap_or("sh".into())];
    let has_own_files = turn.settings.sandbox.mount.iter().any(|mount| mount.contains("zsh"));
    // In a home without its files, zsh would begin with its questions to new users.
    if command[0].ends_with("zsh") && !has_own_files {
        command.push("-f".into());
    }
    if is_remote {
        let or_sh = r#"command -v "$0" >/dev/null && exec "$0" "$@"; exec sh"#;
        command.splice(..0, ["sh", "-c", or_sh].map(String::from));
    }
    Exec { command, session, tty: true, turn }
}

/// Relays a command for as long as the stream is read. It gives the events that are left to show,
/// once the terminal has been restored.
pub fn relayed(
    turn: Turn,
    overlay: Overlay,
    setup: OutputSetup,
) -> LocalBoxStream<'static, Result<Event, Error>> {
    let relaying = async move {
        let notes = Screen::new(OutputSetup { spinner: false, ..setup });
        let (view, later) = (EventView::command(&notes), VecDeque::new());
        let mut command = RelayedCommand { turn, overlay, view, notes, later };
        let outcome = command.relay().await;
        let RelayedCommand { turn, mut overlay, mut later, .. } = command;
        if overlay.relay.suspend().await.and(outcome) == Err(Failure::Unwritable) {
            // Whoever writes this meets the same fault, and deals with it as for any command.
            let output = Output { data: b"\n".into(), ..Output::default() };
            later.push_front(Ok(Event { kind: Some(Kind::Output(output)), ..Event::default() }));
        }
        stream::iter(later).chain(turn)
    };
    stream::once(relaying).flatten().boxed_local()
}

struct RelayedCommand {
    turn: Turn,
    overlay: Overlay,
    /// They make the lines that appear within the command's output.
    view: EventView,
    notes: Screen,
    later: VecDeque<Result<Event, Error>>,
}

impl RelayedCommand {
    async fn relay(&mut self) -> Result<(), Failure> {
        loop {
            let is_full = self.overlay.relay.is_full();
            tokio::select! {
                biased;
                step = self.overlay.step() => match step {
                    // A terminal that closes cancels the turn, as for any command.
                    Ok(_) | Err(Failure::Signalled(_)) => {}
                    Err(failure) => return Err(failure),
                },
                event = self.turn.next(), if !is_full => match event.transpose() {
                    Some(Ok(event)) if !matches!(event.kind, Some(Kind::Done(_))) => self.show(event),
                    last => {
                        self.later.extend(last);
                        return Ok(());
                    }
                },
            }
        }
    }

    fn show(&mut self, event: Event) {
        match &event.kind {
            // Until now Ctrl-C has cancelled a turn that waits for its place.
            Some(Kind::Started(_)) => {
                self.overlay.relay.resume();
                self.later.push_back(Ok(event));
            }
            Some(Kind::Output(output)) => self.overlay.push(&output.data),
            Some(Kind::Approval(_)) if self.overlay.relay.is_interactive() => {
                self.overlay.follow(&event)
            }
            kind => {
                if !matches!(kind, Some(Kind::Approval(_))) {
                    self.overlay.follow(&event);
                }
                self.view.show(&event, &mut self.notes);
                self.notes.take().iter().for_each(|chunk| self.overlay.relay.note(&chunk.bytes));
            }
        }
    }
}
