//! `cavvy acp`: an agent of the Agent Client Protocol, version 1, on standard input and output.
//!
//! Each request is a task with its own connection to the daemon. So a daemon that is missing or
//! restarts fails single requests, and the editor shows why.

mod prompt;
mod rpc;
mod sessions;
mod settings;
mod turn;
mod watcher;

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, Cursor};
use std::rc::Rc;
use std::time::Duration;

use cavvy::v1::SessionOptions;
use cavvy::{Client, Connector};
use futures_util::StreamExt;
use futures_util::future::join_all;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::task::{JoinSet, LocalSet};
use tokio::time::timeout;
use tokio_util::io::StreamReader;
use tokio_util::sync::CancellationToken;

use self::rpc::{Editor, Message, RpcError};
use self::sessions::{History, OpenSession};
use self::watcher::Watcher;
use super::request;
use crate::exit::Failure;
use crate::signals::Signals;
use crate::{args, input};

/// How many of the editor's requests may be under way. Further ones are refused.
const REQUEST_LIMIT: usize = 64;
/// How long each last step may take: ending the turns, leaving the sessions, and the output.
const QUIT_LIMIT: Duration = Duration::from_secs(5);

/// What the requests of one connection share.
struct Agent {
    editor: Editor,
    connector: Connector,
    watcher: Watcher,
    /// What the command line gives. It has a workdir only from `-C`.
    settings: SessionOptions,
    upload: bool,
    sessions: RefCell<HashMap<String, Rc<OpenSession>>>,
}

pub(super) async fn run(
    arguments: args::Acp,
    connector: Connector,
    signals: &mut Signals,
) -> Result<i32, Failure> {
    let args::Acp { settings, agent, watcher } = arguments;
    if watcher {
        watcher::run(connector).await;
        return Ok(0);
    }
    let files = [&agent.file, &agent.output_schema].into_iter().flatten().chain(&settings.policy);
    if input::reads_stdin_once(files.map(AsRef::as_ref))? {
        return Err(Failure::invalid("acp reads standard input itself, so `-` cannot serve"));
    }
    let (upload, has_workdir) = (settings.fleet.upload, settings.workdir.is_some());
    // As after `--detach`, somebody can answer an approval although there is no terminal.
    let mut settings = signals.or(request::settings(false, true, settings, Some(agent))).await?;
    if !has_workdir {
        settings.workdir.clear();
    }
    let watcher = Watcher::start()?;
    let (editor, writing) = Editor::new();
    let writing = tokio::spawn(writing);
    let agent =
        Agent { editor, connector, watcher, settings, upload, sessions: RefCell::default() };
    let outcome = LocalSet::new().run_until(Rc::new(agent).serve(signals)).await;
    if let Ok(Ok(Err(error))) = timeout(QUIT_LIMIT, writing).await {
        let message = format!("cannot write to the editor: {error}");
        return outcome.and(Err(Failure::failed("WRITE_FAILED", message)));
    }
    outcome.map(|()| 0)
}

impl Agent {
    /// Serves until the editor leaves or a signal comes, and then cancels the editor's turns.
    async fn serve(self: Rc<Self>, signals: &mut Signals) -> Result<(), Failure> {
        let mut requests = JoinSet::new();
        let outcome = tokio::select! {
            signal = signals.next() => Err(Failure::Signalled(signal)),
            () = self.read(&mut requests) => Ok(()),
            () = self.editor.gone() => Ok(()),
        };
        self.sessions.borrow().values().for_each(|session| session.cancel());
        timeout(QUIT_LIMIT, requests.join_all()).await.ok();
        // A daemon that has stopped has no session open.
        let leaving = async {
            let client = self.connector.clone().never_start().connect().await.ok()?;
            Some(join_all(self.sessions.take().keys().map(|id| client.detach(id))).await)
        };
        timeout(QUIT_LIMIT, leaving).await.ok();
        outcome
    }

    async fn read(self: &Rc<Self>, requests: &mut JoinSet<()>) {
        let chunks = input::forwarded().map(|chunk| io::Result::Ok(Cursor::new(chunk)));
        let mut stdin = StreamReader::new(chunks);
        while let Some(message) = rpc::read(&mut stdin).await {
            while requests.try_join_next().is_some() {}
            match message {
                Message::Request { id, .. } if requests.len() == REQUEST_LIMIT => {
                    let message = format!("{REQUEST_LIMIT} requests are under way; wait for one");
                    self.editor.respond(id, Err(RpcError::new(RpcError::INTERNAL, message))).await;
                }
                Message::Request { id, method, params } => {
                    // It is taken here, so that a cancel on the very next line reaches the turn.
                    let cancel = self.session(&params).map(|session| session.cancellation());
                    let agent = Rc::clone(self);
                    requests.spawn_local(async move {
                        let outcome = agent.answer(&method, params, cancel).await;
                        agent.editor.respond(id, outcome).await;
                    });
                }
                Message::Notification { method, params } if method == "session/cancel" => {
                    self.session(&params).iter().for_each(|session| session.cancel());
                }
                Message::Notification { .. } => {}
                Message::Response { id, result } => self.editor.answered(&id, result),
                Message::Unusable { id, error } => self.editor.respond(id, Err(error)).await,
            }
        }
    }

    async fn answer(
        &self,
        method: &str,
        params: Value,
        cancel: Result<CancellationToken, Failure>,
    ) -> Result<Value, RpcError> {
        let session = self.session(&params);
        Ok(match method {
            "initialize" => capabilities(),
            "session/new" => self.create(typed(params)?).await?,
            "session/load" => self.reopen(typed(params)?, History::Replayed).await?,
            "session/resume" => self.reopen(typed(params)?, History::Skipped).await?,
            "session/list" => self.list(typed(params)?).await?,
            "session/close" => self.close(&*session?).await?,
            "session/set_mode" => self.set_mode(&*session?, typed(params)?).await?,
            "session/prompt" => self.prompt(&*session?, typed(params)?, &cancel?).await?,
            _ => {
                let method = crate::terminal::escape::line(method, 100);
                let message = format!("cavvy has no method `{method}`");
                return Err(RpcError::new(RpcError::UNKNOWN_METHOD, message));
            }
        })
    }

    async fn client(&self) -> Result<Client, Failure> {
        Ok(self.connector.clone().connect().await?)
    }

    /// The open session that a message names.
    fn session(&self, params: &Value) -> Result<Rc<OpenSession>, Failure> {
        let id = params["sessionId"].as_str().unwrap_or_default();
        self.sessions.borrow().get(id).cloned().ok_or_else(|| {
            let message = "that session is not open here; load or resume it, or start a new one";
            Failure::failed("SESSION_NOT_FOUND", message.into())
        })
    }
}

fn typed<T: DeserializeOwned>(params: Value) -> Result<T, Failure> {
    serde_json::from_value(params).map_err(|error| {
        let cause = crate::terminal::escape::line(&error.to_string(), 200);
        Failure::invalid(format!("the parameters do not follow version 1 of the protocol: {cause}"))
    })
}

fn capabilities() -> Value {
    json!({
        "protocolVersion": 1,
        "agentInfo": {"name": "cavvy", "version": env!("CARGO_PKG_VERSION")},
        "authMethods": [],
        "agentCapabilities": {
            "loadSession": true,
            "promptCapabilities": {"image": true, "embeddedContext": true},
            "sessionCapabilities": {"list": {}, "resume": {}, "close": {}},
        },
    })
}
