//! Starts turns, and follows one to its end.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::SystemTime;

use cavvy_proto::{SESSION_HEADER, TURN_HEADER};
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;
use tonic::{Response, Status, Streaming};

use crate::deny_rules::with_deny_rules;
use crate::environment::{Environment, check_secret_name};
use crate::events::StreamEnd;
use crate::host::{CallbackRunner, Callbacks};
use crate::v1::{
    AttachRequest, Caller, CompactRequest, CreateSessionRequest, Done, Event, ExecRequest,
    ExecStart, Handle, Image, Reason, ResumeRequest, RunRequest, Session, SessionOptions,
    TerminalSettings, create_session_request, event, exec_request, resume_request,
};
use crate::{Api, Client, Error, Events, HostTool};

/// The most standard input in one message.
pub(crate) const STDIN_LIMIT: usize = 256 << 10;
/// How often a request is sent again. Each provider's key and the variables are asked for in turn.
const RETRY_LIMIT: usize = 16;

/// A turn that the daemon has accepted, and the stream of its [`Events`].
///
/// The last event is its `Done`. Dropping it leaves the turn running; [`Client::cancel`] ends it.
///
/// Its tools and its continuation are started as their requests are read, each as a task of its
/// own, so go on reading. Dropping the turn drops those tasks.
pub struct Turn {
    session: String,
    number: u32,
    events: Events,
    runner: Option<CallbackRunner>,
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
        self.try_next().await
    }

    /// Reads the rest of the events, and returns the last.
    pub async fn finish(mut self) -> Result<Done, Error> {
        while let Some(event) = Self::next(&mut self).await? {
            if let Some(event::Kind::Done(done)) = event.kind {
                return Ok(done);
            }
        }
        Err(Error::Invalid("the turn's `Done` has been read already".into()))
    }

    pub(crate) fn accepted(
        client: &Client,
        response: Response<Streaming<Event>>,
        runner: Option<CallbackRunner>,
    ) -> Result<Self, Error> {
        let header = |name| response.metadata().get(name)?.to_str().ok();
        let session = header(SESSION_HEADER).map(str::to_owned);
        let number = header(TURN_HEADER).and_then(|text| text.parse().ok());
        let (Some(session), Some(number @ 1..)) = (session, number) else {
            return Err(Error::Protocol("it did not name the turn that it accepted".into()));
        };
        let rest = AttachRequest {
            session: session.clone(),
            turn: number,
            serve: runner.is_some(),
            ..Default::default()
        };
        let events = Events::new(client.clone(), response.into_inner(), rest, StreamEnd::Done);
        Ok(Self { session, number, events, runner })
    }
}

impl Stream for Turn {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = ready!(self.events.poll_next_unpin(context));
        if let (Some(Ok(event)), Some(runner)) = (&next, &mut self.runner) {
            runner.handle(event);
        }
        Poll::Ready(next)
    }
}

impl std::fmt::Debug for Turn {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = formatter.debug_struct("Turn");
        fields.field("session", &self.session).field("number", &self.number).finish_non_exhaustive()
    }
}

/// How a turn is run.
#[derive(Clone, Default)]
#[must_use]
pub struct TurnOptions {
    pub(crate) settings: SessionOptions,
    pub(crate) images: Vec<Image>,
    pub(crate) keep: bool,
    pub(crate) idempotency_key: String,
    caller: Option<Caller>,
    callbacks: Callbacks,
}

impl TurnOptions {
    /// The request for a new session, still without its caller.
    pub(crate) async fn run_request(
        &self,
        prompt: &str,
        settings: SessionOptions,
    ) -> Result<RunRequest, Error> {
        Ok(RunRequest {
            prompt: prompt.to_owned(),
            images: crate::images::fit_images(self.images.clone()).await?,
            options: Some(settings),
            caller: None,
            keep: self.keep,
            idempotency_key: self.idempotency_key.clone(),
        })
    }

    /// A turn with these settings, which hold for the session's later turns too. A new session
    /// needs a `workdir`. For an existing one, another `workdir` makes a fork.
    pub fn new(settings: SessionOptions) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Sends these pictures with the prompt of a run or a resume, [scaled down](crate::fit_images)
    /// if they are too large.
    pub fn images(self, images: Vec<Image>) -> Self {
        Self { images, ..self }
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

    /// Gives the agent a tool that this process runs. Calls run concurrently, and each at most
    /// once: after a repeat with an idempotency key, one that was made earlier fails instead.
    ///
    /// The session remembers the declaration, so bring the tool to its later turns too. A call
    /// of a tool that was not brought fails.
    pub fn tool(mut self, tool: HostTool) -> Self {
        self.callbacks.tools.push(tool);
        self
    }

    /// Shows each final answer to `ask`. Text that it returns is the next user message, within
    /// the same turn and its limits. `None` ends the turn as `Done`, and an error as
    /// `RuntimeError`.
    ///
    /// ```no_run
    /// use std::convert::Infallible;
    ///
    /// # async fn example(client: cavvy::Client, settings: cavvy::v1::SessionOptions)
    /// # -> Result<(), cavvy::Error> {
    /// let options = cavvy::TurnOptions::new(settings).continuation(|answer| async move {
    ///     let is_whole = answer.contains("Tested:");
    ///     Ok::<_, Infallible>((!is_whole).then(|| "Say what you ran, after `Tested:`.".into()))
    /// });
    /// let done = client.run("fix the parser", options).await?.finish().await?;
    /// println!("{} after {} model calls", done.text, done.iterations);
    /// # Ok(())
    /// # }
    /// ```
    pub fn continuation<Fault, Work>(
        mut self,
        ask: impl Fn(String) -> Work + Send + Sync + 'static,
    ) -> Self
    where
        Fault: std::fmt::Display,
        Work: Future<Output = Result<Option<String>, Fault>> + Send + 'static,
    {
        let flatten = |next: Result<Option<String>, Fault>| {
            next.map(Option::unwrap_or_default).map_err(|fault| fault.to_string())
        };
        self.callbacks.continuation =
            Some(Arc::new(move |answer| ask(answer).map(flatten).boxed()));
        self
    }

    /// The model whose provider's key is sent. With sub-agents it is empty, which sends all keys.
    pub(crate) fn model(&self) -> &str {
        if self.settings.agents.is_empty() { &self.settings.model } else { "" }
    }

    /// The settings to send, and the runner of the turn's callbacks.
    pub(crate) fn prepare(
        &self,
        client: &Client,
    ) -> Result<(SessionOptions, CallbackRunner), Error> {
        let sent = (!self.idempotency_key.is_empty()).then(SystemTime::now);
        let runner = CallbackRunner::new(client.clone(), self.callbacks.clone(), sent);
        Ok((with_deny_rules(self.callbacks.declared_in(self.settings.clone())?)?, runner))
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
    /// variable that its configuration names for the provider, that one is sent. So are the
    /// locale, the variables that say where toolchains are, and those that the session's `env`
    /// names without a value or its `secrets` name. [A server](crate::Connector::server) gets less.
    pub async fn run(&self, prompt: &str, options: TurnOptions) -> Result<Turn, Error> {
        let (settings, runner) = options.prepare(self)?;
        let run = options.run_request(prompt, settings).await?;
        let response = with_caller(self, &options, Some(options.model()), |caller| {
            let request = RunRequest { caller: Some(caller), ..run.clone() };
            async move { self.api().run(request).await }
        });
        Turn::accepted(self, response.await?, Some(runner))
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
        let (settings, runner) = options.prepare(self)?;
        let images = crate::images::fit_images(options.images.clone()).await?;
        let response = with_caller(self, &options, Some(options.model()), |caller| {
            let request = ResumeRequest {
                source: Some(source.clone()),
                prompt: prompt.to_owned(),
                images: images.clone(),
                options: Some(settings.clone()),
                caller: Some(caller),
                keep: options.keep,
                idempotency_key: options.idempotency_key.clone(),
            };
            async move { self.api().resume(request).await }
        });
        Turn::accepted(self, response.await?, Some(runner))
    }

    /// Starts a turn that replaces a session's conversation with the model's summary of it. Keys
    /// are sent as by [`Self::run`]. The session stays open if it is, whatever `keep` says.
    pub async fn compact(&self, session: &str, options: TurnOptions) -> Result<Turn, Error> {
        let settings = with_deny_rules(options.settings.clone())?;
        let response = with_caller(self, &options, Some(options.model()), |caller| {
            let request = CompactRequest {
                session: session.to_owned(),
                options: Some(settings.clone()),
                caller: Some(caller),
                idempotency_key: options.idempotency_key.clone(),
            };
            async move { self.api().compact(request).await }
        });
        Turn::accepted(self, response.await?, None)
    }

    /// Opens a session without running a turn: a new one, a stored one or a fork. Keys are sent as
    /// by [`Self::run`], and the daemon holds them until the session closes.
    pub async fn open(
        &self,
        source: Option<Source>,
        options: TurnOptions,
    ) -> Result<Session, Error> {
        let source = source.map(|source| match source {
            Source::Session(session) => create_session_request::Source::Session(session),
            Source::Handle(handle) => create_session_request::Source::Handle(handle),
        });
        let settings = with_deny_rules(options.settings.clone())?;
        let response = with_caller(self, &options, Some(options.model()), |caller| {
            let request = CreateSessionRequest {
                source: source.clone(),
                options: Some(settings.clone()),
                caller: Some(caller),
                idempotency_key: options.idempotency_key.clone(),
            };
            async move { self.api().create_session(request).await }
        });
        Ok(response.await?.into_inner())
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
        let stdin = stdin.flat_map(|bytes| {
            let pieces: Vec<_> = bytes.chunks(STDIN_LIMIT).map(<[u8]>::to_vec).collect();
            stream::iter(pieces).map(exec_request::Kind::Stdin)
        });
        self.exec_with(session, command, None, stdin.boxed(), options).await
    }

    pub(crate) async fn exec_with(
        &self,
        session: Option<&str>,
        command: Vec<String>,
        terminal: Option<TerminalSettings>,
        input: BoxStream<'static, exec_request::Kind>,
        options: TurnOptions,
    ) -> Result<Turn, Error> {
        let (response, rest) = with_caller(self, &options, None, |caller| {
            let start = exec_request::Kind::Start(ExecStart {
                command: command.clone(),
                options: Some(options.settings.clone()),
                caller: Some(caller),
                session: session.unwrap_or_default().to_owned(),
                keep: options.keep,
                idempotency_key: options.idempotency_key.clone(),
                terminal: terminal.clone(),
            });
            let (rest, requests) = start_then_rest(start);
            let requests = requests.map(|kind| ExecRequest { kind: Some(kind) });
            // Input that the command does not read fills the connection's flow-control window. On
            // a shared connection it would hold up every other call, Cancel included.
            let (mut api, requests) = (Api::new(self.dialer.transport()), requests.boxed());
            async move { Ok((api.exec(requests).await?, rest)) }
        })
        .await?;
        // The command may have ended already.
        let _ = rest.send(input);
        Turn::accepted(self, response, None)
    }
}

/// A stream of requests whose rest is given once the call is accepted. No input is read before
/// that, so a second attempt has all of it.
pub(crate) fn start_then_rest<T: Send + 'static>(
    start: T,
) -> (oneshot::Sender<BoxStream<'static, T>>, BoxStream<'static, T>) {
    let (rest, later) = oneshot::channel::<BoxStream<'static, T>>();
    let later = stream::once(later).filter_map(|sent| async { sent.ok() }).flatten();
    (rest, stream::iter([start]).chain(later).boxed())
}

/// Makes a call, and repeats it with what a refusal asks of this process's environment.
/// Without a `model`, the first attempt carries no keys.
pub(crate) async fn with_caller<Answer, Call>(
    client: &Client,
    options: &TurnOptions,
    model: Option<&str>,
    call: impl Fn(Caller) -> Call,
) -> Result<Answer, Error>
where
    Call: Future<Output = Result<Answer, Status>>,
{
    if let Some(caller) = &options.caller {
        return Ok(call(caller.clone()).await?);
    }
    let environment = client.environment(&variables(&options.settings));
    let secrets = options.settings.secrets.iter().map(|entry| cavvy_proto::secret_name(entry));
    secrets.clone().try_for_each(check_secret_name)?;
    let named = options.settings.env.iter().map(String::as_str).chain(secrets);
    let first = model.map_or_else(|| environment.caller(), |it| environment.caller_for(it));
    let mut caller = environment.with_named(first, named);
    if model.is_some() && options.settings.user_config.unwrap_or(client.brings_user_config) {
        let pictures = options.images.iter().map(|image| image.data.len()).sum();
        let collect = move || crate::user_config::collect(pictures);
        caller.user_config = tokio::task::spawn_blocking(collect).await.ok();
    }
    retry_with_caller(client, &environment, caller, call).await
}

async fn retry_with_caller<Answer, Call>(
    client: &Client,
    environment: &Environment,
    mut caller: Caller,
    call: impl Fn(Caller) -> Call,
) -> Result<Answer, Error>
where
    Call: Future<Output = Result<Answer, Status>>,
{
    for _ in 0..RETRY_LIMIT {
        let error = match call(caller.clone()).await {
            Ok(answer) => return Ok(answer),
            Err(status) => status.into(),
        };
        caller = environment
            .caller_after(&error, &caller)
            .ok_or_else(|| with_server_advice(client, error))?;
    }
    Ok(call(caller).await?)
}

/// The entries of `env` and the names in `secrets`, in these settings and in those of their sub-agents.
fn variables(settings: &SessionOptions) -> Vec<&str> {
    let agents = settings.agents.iter().filter_map(|agent| agent.options.as_ref());
    let secrets = settings.secrets.iter().map(|entry| cavvy_proto::secret_name(entry));
    settings
        .env
        .iter()
        .map(String::as_str)
        .chain(secrets)
        .chain(agents.flat_map(variables))
        .collect()
}

/// The daemon advises setting a variable, but a remote daemon is not sent it. This adds why.
fn with_server_advice(client: &Client, error: Error) -> Error {
    match error {
        Error::Refused(mut refusal) if client.dialer.is_remote() => {
            refusal.message += match refusal.reason {
                Reason::MissingKey => {
                    ". No key is sent to a server: it needs its own, under [providers]"
                }
                Reason::MissingVariable => {
                    ". A server is sent only those that each call names with --env or --secret"
                }
                _ => "",
            };
            Error::Refused(refusal)
        }
        error => error,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::FakeDaemon;

    #[tokio::test]
    async fn a_request_is_repeated_16_times_with_what_was_asked_for() {
        let fake = FakeDaemon::start(|()| Ok(Vec::<Result<(), _>>::new())).await;
        let environment = Environment::of((0..17).map(|n| (format!("V{n}").into(), "x".into())));
        for (wanted, is_accepted) in [(16, true), (17, false)] {
            let call = async |caller: Caller| {
                let next = [("variables".into(), format!("V{}", caller.env.len()))].into();
                let refusal =
                    cavvy_proto::status::refusal(Reason::MissingVariable, "".into(), next);
                if caller.env.len() == wanted { Ok(()) } else { Err(refusal) }
            };
            let outcome =
                retry_with_caller(&fake.client, &environment, Caller::default(), call).await;
            assert_eq!(outcome.is_ok(), is_accepted, "{outcome:?}");
        }
    }
}
