//! A client's connection to a [`Terminal`].

use std::os::unix::process::ExitStatusExt;

use cavvy_proto::v1::interface_response::Kind;
use cavvy_proto::v1::{self, interface_end};
use futures_util::{Stream, StreamExt, stream};
use tokio_util::task::AbortOnDropHandle;

use super::{Client, MAX_TYPED, MAX_UNSENT, State, Terminal};
use crate::request::backend::{TerminalInput, TerminalInputs};

/// One client of a terminal. Dropping it detaches that client.
struct Attachment {
    terminal: Terminal,
    number: u64,
}

impl Terminal {
    /// Makes the caller the terminal's client, in place of any other, and returns its output. That
    /// begins with the screen as it is. Ending the input or dropping the output detaches.
    pub fn attach(
        &self,
        settings: v1::TerminalSettings,
        input: TerminalInputs,
    ) -> impl Stream<Item = Kind> + use<> {
        let mut number = 0;
        self.state.send_modify(|state| {
            state.resize(settings.size.unwrap_or_default());
            (state.settings, state.clients) = (settings, state.clients + 1);
            number = state.clients;
            state.client = Some(Client { number, unsent: state.screen.draw_anew() });
        });
        let attachment = || Attachment { terminal: self.clone(), number };
        let feeder = AbortOnDropHandle::new(tokio::spawn(attachment().feed(input)));
        stream::unfold(Some((attachment(), feeder)), |live| async {
            let (attachment, feeder) = live?;
            let next = attachment.next().await?;
            let goes_on = matches!(next, Kind::Output(_));
            Some((next, goes_on.then_some((attachment, feeder))))
        })
    }
}

impl Attachment {
    fn own<'a>(&self, state: &'a State) -> Option<&'a Client> {
        state.client.as_ref().filter(|client| client.number == self.number)
    }

    async fn feed(self, mut input: TerminalInputs) {
        while let Some(next) = input.next().await {
            let has_room = |state: &State| match next {
                TerminalInput::Bytes(_) => state.typed.len() < MAX_TYPED,
                TerminalInput::Resize(_) => true,
                TerminalInput::Redraw => state.has_room(),
            };
            self.terminal.until(has_room).await;
            self.terminal.state.send_modify(|state| match next {
                _ if self.own(state).is_none() => {}
                TerminalInput::Bytes(bytes) => {
                    state.submit_keys.count(&bytes);
                    state.typed.extend(bytes);
                }
                TerminalInput::Resize(size) => state.resize(size),
                TerminalInput::Redraw => {
                    let redraw = [state.screen.undo_modes(), state.screen.come_back()].concat();
                    state.send(&redraw);
                }
            });
        }
    }

    /// `None` if the client has detached.
    async fn next(&self) -> Option<Kind> {
        let has_news = |state: &State| {
            state.end.is_some() || self.own(state).is_none_or(|own| !own.unsent.is_empty())
        };
        self.terminal.until(has_news).await;
        let mut next = None;
        self.terminal.state.send_modify(|state| {
            let end = |kind| Some(Kind::End(v1::InterfaceEnd { kind: Some(kind) }));
            next = match (&mut state.client, &state.end) {
                _ if state.clients != self.number => end(interface_end::Kind::TakenOver(true)),
                (Some(Client { unsent, .. }), _) if !unsent.is_empty() => {
                    let rest = unsent.split_off(unsent.len().min(MAX_UNSENT));
                    Some(Kind::Output(std::mem::replace(unsent, rest)))
                }
                (Some(_), Some(Ok(status))) => {
                    let code = status.code().unwrap_or(128 + status.signal().unwrap_or_default());
                    end(interface_end::Kind::ExitCode(code))
                }
                (Some(_), Some(Err(cause))) => end(interface_end::Kind::Failure(cause.clone())),
                (None, _) | (_, None) => None,
            };
        });
        next
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let is_own = |client: &mut Client| client.number == self.number;
        self.terminal.state.send_if_modified(|state| state.client.take_if(is_own).is_some());
    }
}
