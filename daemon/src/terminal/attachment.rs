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

    /// Takes the terminal from its client, and forgets the presses that no turn has used.
    pub fn evict(&self) {
        self.state.send_modify(|state| {
            (state.client, state.clients) = (None, state.clients + 1);
            state.submit_keys = Default::default();
        });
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

#[cfg(test)]
mod tests {
    use std::process::ExitStatus;

    use futures_util::FutureExt;
    use futures_util::stream::BoxStream;

    use super::*;

    fn attach(terminal: &Terminal, input: Vec<TerminalInput>) -> BoxStream<'static, Kind> {
        let input = stream::iter(input).chain(stream::pending()).boxed();
        terminal.attach(Default::default(), input).boxed()
    }

    async fn shown(client: &mut BoxStream<'static, Kind>) -> String {
        let Some(Kind::Output(bytes)) = client.next().await else { panic!("it is no output") };
        String::from_utf8(bytes).unwrap()
    }

    fn end(kind: interface_end::Kind) -> Vec<Kind> {
        vec![Kind::End(v1::InterfaceEnd { kind: Some(kind) })]
    }

    #[tokio::test]
    async fn a_second_client_takes_over_with_the_screen_and_gets_the_end() {
        let terminal = Terminal::new(Default::default());
        let mut first = attach(&terminal, Vec::new());
        terminal.show("one\x1b");
        assert_eq!(shown(&mut first).await, "one\r\n");
        let mut second = attach(&terminal, Vec::new());
        assert_eq!(first.collect::<Vec<_>>().await, end(interface_end::Kind::TakenOver(true)));
        assert!(terminal.state.borrow().client.is_some());
        terminal.close(Ok(ExitStatus::from_raw(3 << 8)));
        assert!(shown(&mut second).await.contains("\x1b[H\x1b[Jone"));
        assert_eq!(second.collect::<Vec<_>>().await, end(interface_end::Kind::ExitCode(3)));
        assert!(terminal.state.borrow().client.is_none());
    }

    #[tokio::test]
    async fn a_client_gets_a_redraw_when_it_asks_and_detaches_when_its_input_ends() {
        let terminal = Terminal::new(Default::default());
        terminal.show("one");
        let mut client = attach(&terminal, vec![TerminalInput::Redraw]);
        let mut all = String::new();
        while all.matches("one").count() < 2 {
            all += &shown(&mut client).await;
        }
        let client = terminal.attach(Default::default(), stream::empty().boxed());
        terminal.detached().await;
        assert_eq!(client.collect::<Vec<_>>().await, []);
    }

    #[tokio::test]
    async fn queries_are_answered_only_while_no_terminal_can() {
        let terminal = Terminal::new(Default::default());
        let ask = || terminal.state.send_modify(|state| state.output(b"ab\x1b[6n"));
        let client = attach(&terminal, Vec::new());
        ask();
        drop(client);
        ask();
        assert_eq!(terminal.state.borrow().typed, b"\x1b[1;5R");
    }

    #[tokio::test]
    async fn a_program_waits_for_a_client_that_is_256_kib_behind() {
        let terminal = Terminal::new(Default::default());
        let client = attach(&terminal, Vec::new());
        let may_go_on = || terminal.until(State::has_room).now_or_never().is_some();
        terminal.show(&"x".repeat((256 << 10) - 3));
        assert!(may_go_on());
        terminal.show("");
        assert!(!may_go_on());
        drop(client);
        assert!(may_go_on());
    }

    #[tokio::test]
    async fn an_evicted_client_leaves_no_presses() {
        let terminal = Terminal::new(Default::default());
        let enter = stream::iter([TerminalInput::Bytes(b"\r".to_vec())]).chain(stream::pending());
        let mut output = terminal.attach(Default::default(), enter.boxed()).boxed();
        terminal.until(|state| !state.typed.is_empty()).await;
        terminal.evict();
        assert!(!terminal.take_submit_key());
        let end = v1::InterfaceEnd { kind: Some(interface_end::Kind::TakenOver(true)) };
        assert_eq!(output.next().await, Some(Kind::End(end)));
    }
}
