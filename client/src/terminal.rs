//! Programs on a pseudo-terminal of the sandbox: a command, or a runtime's own interface.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use tonic::Streaming;

use crate::deny_rules::with_deny_rules;
use crate::turn::{STDIN_LIMIT, start_then_rest, with_caller};
use crate::v1::{
    InterfaceEnd, InterfaceRequest, InterfaceResponse, InterfaceStart, Session, TerminalSettings,
    TerminalSize, exec_request, interface_request, interface_response,
};
use crate::{Api, Client, Error, Turn, TurnOptions};

/// What a terminal sends to its program.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum TerminalInput {
    /// Keys, and the terminal's answers to queries.
    Bytes(Vec<u8>),
    /// Its new size.
    Resize(TerminalSize),
    /// Asks an interface for its whole screen again. A command ignores it.
    Redraw,
}

/// The settings of a terminal of this size, with this process's `TERM`, `COLORTERM` and the like.
pub fn terminal_settings(size: TerminalSize) -> TerminalSettings {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        name.into_string().ok().zip(value.into_string().ok())
    };
    let env = std::env::vars_os().filter_map(text);
    let env = env.filter(|(name, _)| cavvy_proto::is_terminal_variable(name)).collect();
    TerminalSettings { size: Some(size), env }
}

/// What a runtime's interface sends to its terminal.
#[derive(Debug, Clone, PartialEq)]
pub enum InterfaceOutput {
    /// Bytes to show.
    Bytes(Vec<u8>),
    /// Why there are no more.
    End(InterfaceEnd),
}

/// The stream of a runtime's own interface. Dropping it detaches, and the interface goes on.
#[derive(Debug)]
pub struct Interface {
    session: Session,
    responses: Streaming<InterfaceResponse>,
}

impl Interface {
    /// The session as it was when the interface opened. [`Client::attach`] follows its events.
    pub fn session(&self) -> &Session {
        &self.session
    }

    /// The next output. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<InterfaceOutput>, Error> {
        self.try_next().await
    }
}

impl Stream for Interface {
    type Item = Result<InterfaceOutput, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        use interface_response::Kind;
        loop {
            let Some(response) = ready!(self.responses.poll_next_unpin(context)) else {
                return Poll::Ready(None);
            };
            return Poll::Ready(Some(Ok(match response?.kind {
                Some(Kind::Output(bytes)) => InterfaceOutput::Bytes(bytes),
                Some(Kind::End(end)) => InterfaceOutput::End(end),
                Some(Kind::Session(_)) | None => continue,
            })));
        }
    }
}

impl Client {
    /// Runs a command as [`Self::exec`] does, on a pseudo-terminal. All its output comes as that of
    /// standard output. The end of `input` types Ctrl-D, and dropping the turn hangs it up.
    pub async fn exec_on_terminal(
        &self,
        session: Option<&str>,
        command: Vec<String>,
        terminal: TerminalSettings,
        input: impl Stream<Item = TerminalInput> + Send + 'static,
        options: TurnOptions,
    ) -> Result<Turn, Error> {
        let input = in_pieces(input).filter_map(|input| async {
            match input {
                TerminalInput::Bytes(bytes) => Some(exec_request::Kind::Stdin(bytes)),
                TerminalInput::Resize(size) => Some(exec_request::Kind::Resize(size)),
                TerminalInput::Redraw => None,
            }
        });
        self.exec_with(session, command, Some(terminal), input.boxed(), options).await
    }

    /// Opens the runtime's own interface, in a new session or in `session`, and takes it over from
    /// any other terminal. `prompt` is one to begin with, or empty. Keys are sent as by
    /// [`Self::run`]. The end of `input` detaches.
    pub async fn open_interface(
        &self,
        session: Option<&str>,
        prompt: &str,
        terminal: TerminalSettings,
        input: impl Stream<Item = TerminalInput> + Send + 'static,
        options: TurnOptions,
    ) -> Result<Interface, Error> {
        use interface_request::Kind;
        let settings = with_deny_rules(options.settings.clone())?;
        let (response, rest) = with_caller(self, &options, Some(options.model()), |caller| {
            let (rest, requests) = start_then_rest(Kind::Start(InterfaceStart {
                session: session.unwrap_or_default().to_owned(),
                options: Some(settings.clone()),
                caller: Some(caller),
                terminal: Some(terminal.clone()),
                prompt: prompt.to_owned(),
                images: options.images.clone(),
            }));
            let requests = requests.map(|kind| InterfaceRequest { kind: Some(kind) }).boxed();
            // On a shared connection, input or output that waits would hold up other calls.
            let mut api = Api::new(self.dialer.transport());
            async move { Ok((api.open_interface(requests).await?, rest)) }
        })
        .await?;
        let input = in_pieces(input).map(|input| match input {
            TerminalInput::Bytes(bytes) => Kind::Input(bytes),
            TerminalInput::Resize(size) => Kind::Resize(size),
            TerminalInput::Redraw => Kind::Redraw(Default::default()),
        });
        // The interface may have ended already.
        let _ = rest.send(input.boxed());
        let mut responses = response.into_inner();
        match responses.message().await?.and_then(|response| response.kind) {
            Some(interface_response::Kind::Session(session)) => {
                Ok(Interface { session, responses })
            }
            _ => Err(Error::Protocol("it did not name the interface's session".into())),
        }
    }
}

fn in_pieces(input: impl Stream<Item = TerminalInput>) -> impl Stream<Item = TerminalInput> {
    input.flat_map(|input| {
        stream::iter(match input {
            TerminalInput::Bytes(bytes) => {
                bytes.chunks(STDIN_LIMIT).map(|piece| TerminalInput::Bytes(piece.into())).collect()
            }
            other => vec![other],
        })
    })
}
