//! Starts turns, and follows one to its end.

use std::pin::Pin;
use std::task::{Context, Poll};

use cavvy_proto::{SESSION_HEADER, TURN_HEADER};
use futures_util::{Stream, StreamExt, stream};
use tonic::{Response, Status, Streaming};

use crate::environment::Environment;
use crate::events::End;
use crate::v1::{
    AttachRequest, Caller, Event, ExecRequest, ExecStart, Handle, ResumeRequest, RunRequest,
    SessionOptions, exec_request, resume_request,
};
use crate::{Client, Error, Events};

/// The most standard input in one message.
const STDIN_LIMIT: usize = 256 << 10;

/// A turn that the daemon has accepted, and the stream of its [`Events`].
///
/// The last event is its `Done`. Dropping it leaves the turn running; [`Client::cancel`] ends it.
#[derive(Debug)]
pub struct Turn {
    session: String,
    number: u32,
    events: Events,
}

impl Turn {
    /// The full id of the turn's session. For a fork it is the new session's.
    pub fn session(&self) -> &str {
        &self.session
    }

    /// The turn's number in its session, from 1.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The next event, or `None` after `Done`. Dropping the future loses no event.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        Events::next(&mut self.events).await
    }

    pub(crate) fn accepted(
        client: &Client,
        response: Response<Streaming<Event>>,
    ) -> Result<Self, Error> {
        let header = |name| response.metadata().get(name)?.to_str().ok();
        let session = header(SESSION_HEADER).map(str::to_owned);
        let number = header(TURN_HEADER).and_then(|text| text.parse().ok());
        let (Some(session), Some(number @ 1..)) = (session, number) else {
            return Err(Error::Protocol("it did not name the turn that it accepted".into()));
        };
        let rest = AttachRequest { session: session.clone(), turn: number, ..Default::default() };
        let events = Events::new(client.clone(), response.into_inner(), rest, End::Done);
        Ok(Self { session, number, events })
    }
}

impl Stream for Turn {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.events.poll_next_unpin(context)
    }
}

/// How a turn is run.
#[derive(Clone, Default)]
#[must_use]
pub struct TurnOptions {
    settings: SessionOptions,
    keep: bool,
    idempotency_key: String,
    caller: Option<Caller>,
}

impl TurnOptions {
    /// A turn with these settings, which hold for the session's later turns too. A new session
    /// needs a `workdir`. For an existing one, another `workdir` makes a fork.
    pub fn new(settings: SessionOptions) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Sets whether the runtime stays warm after the turn. By default no process is left.
    pub fn keep(self, keep: bool) -> Self {
        Self { keep, ..self }
    }

    /// Makes a repeat of the request with this key stream the same turn, and run nothing.
    pub fn idempotency_key(self, key: impl Into<String>) -> Self {
        Self { idempotency_key: key.into(), ..self }
    }

    /// Sends this PATH and these keys, and nothing from the process's environment.
    pub fn caller(self, caller: Caller) -> Self {
        Self { caller: Some(caller), ..self }
    }
}

// The caller is left out because it holds keys.
impl std::fmt::Debug for TurnOptions {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("TurnOptions")
            .field("settings", &self.settings)
            .field("keep", &self.keep)
            .field("idempotency_key", &self.idempotency_key)
            .finish_non_exhaustive()
    }
}

/// What [`Client::resume`] goes on from.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Source {
    /// A session's id, or an unambiguous prefix of it.
    Session(String),
    /// A handle from [`Client::detach`].
    Handle(Handle),
}

impl From<&str> for Source {
    fn from(session: &str) -> Self {
        Self::Session(session.to_owned())
    }
}

impl From<Handle> for Source {
    fn from(handle: Handle) -> Self {
        Self::Handle(handle)
    }
}

impl Client {
    /// Starts a session and its first turn.
    ///
    /// Unless [`TurnOptions::caller`] is set, the request carries this process's PATH and the
    /// usual providers' variables, such as `OPENAI_API_KEY`. If the daemon then asks for the
    /// variable that its configuration names for the provider, that one is sent.
    pub async fn run(&self, prompt: &str, options: TurnOptions) -> Result<Turn, Error> {
        self.with_keys(&options, |caller| {
            let request = RunRequest {
                prompt: prompt.to_owned(),
                options: Some(options.settings.clone()),
                caller: Some(caller),
                keep: options.keep,
                idempotency_key: options.idempotency_key.clone(),
            };
            async move { self.api().run(request).await }
        })
        .await
    }

    /// Starts another turn of a session, or the first of a fork. Keys are sent as by [`Self::run`].
    pub async fn resume(
        &self,
        source: impl Into<Source>,
        prompt: &str,
        options: TurnOptions,
    ) -> Result<Turn, Error> {
        let source = match source.into() {
            Source::Session(session) => resume_request::Source::Session(session),
            Source::Handle(handle) => resume_request::Source::Handle(handle),
        };
        self.with_keys(&options, |caller| {
            let request = ResumeRequest {
                source: Some(source.clone()),
                prompt: prompt.to_owned(),
                options: Some(options.settings.clone()),
                caller: Some(caller),
                keep: options.keep,
                idempotency_key: options.idempotency_key.clone(),
            };
            async move { self.api().resume(request).await }
        })
        .await
    }

    /// Runs a command in a sandbox, as a new session or as another turn of `session`.
    ///
    /// `stdin` is read as fast as the command takes it, and its end closes the command's input.
    /// So does a broken connection, after which output that the journal did not keep arrives as
    /// `omitted`. No keys are sent.
    pub async fn exec(
        &self,
        session: Option<&str>,
        command: Vec<String>,
        stdin: impl Stream<Item = Vec<u8>> + Send + 'static,
        options: TurnOptions,
    ) -> Result<Turn, Error> {
        let start = exec_request::Kind::Start(ExecStart {
            command,
            options: Some(options.settings),
            caller: Some(options.caller.unwrap_or_else(|| Environment::of_process().caller())),
            session: session.unwrap_or_default().to_owned(),
            keep: options.keep,
            idempotency_key: options.idempotency_key,
        });
        let stdin = stdin.flat_map(|bytes| {
            let pieces: Vec<_> = bytes.chunks(STDIN_LIMIT).map(<[u8]>::to_vec).collect();
            stream::iter(pieces).map(exec_request::Kind::Stdin)
        });
        let requests =
            stream::iter([start]).chain(stdin).map(|kind| ExecRequest { kind: Some(kind) });
        // Input that the command does not read fills the connection's flow-control window. On a
        // shared connection it would hold up every other call, Cancel included.
        let response = self.dialer().channel().exec(requests.boxed()).await?;
        Turn::accepted(self, response)
    }

    async fn with_keys<Call>(
        &self,
        options: &TurnOptions,
        call: impl Fn(Caller) -> Call,
    ) -> Result<Turn, Error>
    where
        Call: Future<Output = Result<Response<Streaming<Event>>, Status>>,
    {
        if let Some(caller) = &options.caller {
            return Turn::accepted(self, call(caller.clone()).await?);
        }
        let environment = Environment::of_process();
        let response = match call(environment.caller_for(&options.settings.model)).await {
            Ok(response) => response,
            Err(status) => {
                let error = status.into();
                let caller = environment.caller_after(&error).ok_or(error)?;
                call(caller).await?
            }
        };
        Turn::accepted(self, response)
    }
}
