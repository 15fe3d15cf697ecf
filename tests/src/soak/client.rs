//! One client with one workdir, and the things that it can do to a turn.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{
    AttachRequest, CancelRequest, CloseSessionRequest, Done, Event, ExecRequest, ExecStart,
    SessionOptions, StopReason, exec_request,
};
use cavvy_proto::{SESSION_HEADER, TURN_HEADER};
use futures_util::future::LocalBoxFuture;
use futures_util::{Stream, StreamExt, stream};
use hyper_util::rt::TokioIo;
use tonic::transport::Endpoint;
use tonic::{Response, Streaming};

use super::audit::Ledger;
use crate::fixture::process_table::{self, Descendant};
use crate::fixture::{self, Runtime, World};

/// The limit on one turn, under any load. It only turns a hang into a finding.
const TURN_LIMIT: Duration = Duration::from_secs(300);
/// How much of a turn's output is kept for checks. The rest is counted.
const KEPT_OUTPUT: usize = 256 << 10;

/// A command that ends only by a fault, or long after the soak has failed.
pub const FOREVER: &str = "sleep 900";

pub type Step<'a> = LocalBoxFuture<'a, Result<()>>;

pub struct Client<'a> {
    pub world: &'a World,
    pub dice: fastrand::Rng,
    pub workdir: PathBuf,
    /// The session that its next turn joins.
    pub session: Option<String>,
    /// What it is doing, for a finding.
    pub doing: String,
    pub keep: bool,
    /// The idempotency key of its next request.
    pub key: String,
    ledger: &'a Ledger,
    name: String,
    connection: Option<(fixture::Client, UnixStream)>,
}

/// An accepted turn, and what its stream has shown so far.
pub struct Turn {
    pub session: String,
    pub number: u32,
    /// The beginning of its output, its text and its tools' results.
    pub output: String,
    pub output_bytes: u64,
    events: Streaming<Event>,
    last_seq: Option<u64>,
    done: Option<Done>,
}

impl<'a> Client<'a> {
    pub fn new(world: &'a World, ledger: &'a Ledger, name: String, dice: fastrand::Rng) -> Self {
        let workdir = world.create_folder(&name);
        let (session, connection) = (None, None);
        let (doing, key) = Default::default();
        Self { world, dice, workdir, session, doing, keep: true, key, ledger, name, connection }
    }

    /// Runs a step, which may take `longer` than a turn. After a failure it starts afresh.
    pub fn attempt(
        &mut self,
        longer: Duration,
        step: impl for<'b> FnOnce(&'b mut Self) -> Step<'b>,
    ) -> Result<()> {
        self.key = format!("{:x}", self.dice.u128(..));
        let limited = async { tokio::time::timeout(TURN_LIMIT + longer, step(self)).await? };
        let outcome = crate::EXECUTOR.block_on(limited);
        if outcome.is_err() {
            let _ = crate::EXECUTOR
                .block_on(async { tokio::time::timeout(crate::DEADLINE, self.close()).await? });
            self.session = None;
        }
        outcome.with_context(|| format!("{} {}", self.name, self.doing))
    }

    pub async fn api(&mut self) -> Result<fixture::Client> {
        if let Some((api, _)) = &self.connection {
            return Ok(api.clone());
        }
        let socket = self.world.user.connect(&self.world.socket())?;
        socket.set_nonblocking(true)?;
        let mut once = Some(tokio::net::UnixStream::from_std(socket.try_clone()?)?);
        // A connection that the daemon drops has to show, so there is no second one.
        let connector = tower::service_fn(move |_| {
            std::future::ready(once.take().map(TokioIo::new).ok_or("the connection was lost"))
        });
        let endpoint = Endpoint::from_static("http://localhost");
        let api = fixture::Client::new(endpoint.connect_with_connector(connector).await?);
        Ok(self.connection.insert((api, socket)).0.clone())
    }

    /// Breaks the connection with no farewell, as a killed client does.
    pub fn hang_up(&mut self) {
        if let Some((_, socket)) = self.connection.take() {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// Waits for a random time of up to this many milliseconds.
    pub async fn dawdle(&mut self, limit: u64) {
        tokio::time::sleep(Duration::from_micros(self.dice.u64(..=limit * 1000))).await;
    }

    pub fn options(&self) -> SessionOptions {
        SessionOptions { workdir: self.workdir.display().to_string(), ..Default::default() }
    }

    pub async fn exec(&mut self, script: &str) -> Result<Turn> {
        self.exec_with(script, self.options(), stream::empty()).await
    }

    pub async fn exec_with(
        &mut self,
        script: &str,
        options: SessionOptions,
        stdin: impl Stream<Item = Vec<u8>> + Send + 'static,
    ) -> Result<Turn> {
        let start = exec_request::Kind::Start(ExecStart {
            command: ["sh", "-c", script].map(String::from).into(),
            options: Some(options),
            caller: Some(self.world.caller()),
            session: self.session.clone().unwrap_or_default(),
            keep: self.keep,
            idempotency_key: self.key.clone(),
            terminal: None,
        });
        let kinds = stream::iter([start]).chain(stdin.map(exec_request::Kind::Stdin));
        let response =
            self.api().await?.exec(kinds.map(|kind| ExecRequest { kind: Some(kind) })).await;
        self.accepted(response?)
    }

    pub async fn prompt(&mut self, prompt: &str) -> Result<Turn> {
        let mut api = self.api().await?;
        let response = if let Some(session) = &self.session {
            let mut request = self.world.resume_request(session, prompt);
            request.keep = self.keep;
            api.resume(request).await?
        } else {
            let mut request = self.world.run_request(Runtime::Codex, prompt);
            request.options.get_or_insert_default().workdir = self.options().workdir;
            request.keep = self.keep;
            api.run(request).await?
        };
        self.accepted(response)
    }

    fn accepted(&mut self, response: Response<Streaming<Event>>) -> Result<Turn> {
        let header = |name| response.metadata().get(name)?.to_str().ok();
        let session = header(SESSION_HEADER).context("no session was named")?.to_owned();
        let number = header(TURN_HEADER).context("no turn was named")?.parse()?;
        self.key.clear();
        self.session = Some(session.clone());
        self.ledger.accepted(&session, number)?;
        let (events, output) = (response.into_inner(), String::new());
        Ok(Turn { session, number, output, output_bytes: 0, events, last_seq: None, done: None })
    }

    /// Drops a turn's stream, and takes it up again where it was.
    pub async fn reattach(&mut self, turn: Turn) -> Result<Turn> {
        let Turn { session, number, output, output_bytes, events, last_seq, done } = turn;
        drop(events);
        self.dawdle(20).await;
        let from_seq = last_seq.map_or(0, |seq| seq + 1);
        let request = AttachRequest {
            session: session.clone(),
            turn: number,
            from_seq,
            ..Default::default()
        };
        let events = self.api().await?.attach(request).await?.into_inner();
        Ok(Turn { session, number, output, output_bytes, events, last_seq, done })
    }

    pub async fn cancel(&mut self, turn: &Turn) -> Result<()> {
        let request = CancelRequest { session: turn.session.clone(), turn: turn.number };
        Ok(self.api().await?.cancel(request).await.map(drop)?)
    }

    pub async fn close(&mut self) -> Result<()> {
        let Some(session) = self.session.clone() else { return Ok(()) };
        Ok(self.api().await?.close_session(CloseSessionRequest { session }).await.map(drop)?)
    }

    /// Reads a turn to its end, which has to be one of these.
    pub async fn finish(&self, turn: &mut Turn, endings: &[StopReason]) -> Result<Done> {
        while turn.step().await? {}
        let done = turn.done.clone().context("the stream ended with no `done`")?;
        self.ledger.ended(&turn.session, turn.number, done.stop_reason());
        let (ending, text) = (done.stop_reason(), &done.text);
        ensure!(endings.contains(&ending), "it ended as {ending:?}, not as {endings:?}: {text}");
        Ok(done)
    }

    /// The process of this client's sandbox that runs a program.
    pub fn process(&self, program: &str) -> Option<Descendant> {
        process_table::working_in(&self.workdir).into_iter().find(|process| {
            process.runs(program) && process.forebear_below(self.world.daemon().pid()).is_some()
        })
    }

    /// Kills that process, or the init of its sandbox.
    pub fn kill(&self, program: &str, whole_sandbox: bool) -> Result<()> {
        let process = self.process(program).with_context(|| format!("no {program} is running"))?;
        let init = process.forebear_below(self.world.daemon().pid()).context("it has no init")?;
        if whole_sandbox { init } else { process }.kill();
        Ok(())
    }
}

impl Turn {
    /// Reads one event, and says whether there was one.
    pub async fn step(&mut self) -> Result<bool> {
        let Some(event) = self.events.message().await? else { return Ok(false) };
        ensure!(self.done.is_none(), "an event follows `done`: {event:?}");
        ensure!(event.turn == self.number, "an event is of another turn: {event:?}");
        match self.last_seq.replace(event.seq) {
            Some(last) => ensure!(event.seq == last + 1, "{} follows {last}", event.seq),
            None => ensure!(matches!(event.kind, Some(Kind::Started(_))), "first is {event:?}"),
        }
        match event.kind {
            Some(Kind::Output(output)) => self.take(&output.data),
            Some(Kind::Text(text)) => self.take(text.delta.as_bytes()),
            Some(Kind::ToolResult(result)) => self.take(result.output.as_bytes()),
            Some(Kind::Done(done)) => self.done = Some(done),
            _ => {}
        }
        Ok(true)
    }

    /// Reads on until the condition holds.
    pub async fn until(&mut self, holds: impl Fn(&Self) -> bool) -> Result<()> {
        while !holds(self) {
            if !self.step().await? {
                bail!("it ended too early: {:?}, after {:?}", self.done, self.output);
            }
        }
        Ok(())
    }

    pub async fn until_it_says(&mut self, text: &str) -> Result<()> {
        self.until(|turn| turn.output.contains(text)).await
    }

    fn take(&mut self, bytes: &[u8]) {
        self.output_bytes += bytes.len() as u64;
        if self.output.len() < KEPT_OUTPUT {
            self.output += &String::from_utf8_lossy(bytes);
        }
    }
}
