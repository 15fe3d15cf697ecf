//! A runtime's own terminal interface: how its driver runs it, and asks for a turn when the user has
//! typed something.
//!
//! All that an interface says comes from inside the sandbox. It decides when a turn begins and
//! ends, and nothing about what the turn may do.

use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use cavvy_sandbox::{Command, Control, Process};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use super::driver::DriverIo;
use super::exit::run_until_exit;
use super::lines::Lines;
use super::{Fault, Order, Report, RuntimeConfig};
use crate::terminal::Terminal;

const UNANSWERED: &str = "cavvy cannot take another prompt now";

/// Runs a runtime with its interface, until that exits or there are no more orders.
///
/// It carries out every [`Order`], as the headless driver does. It reports only between an order
/// and its end, and begins each with `Report::Conversation`, since the user can change that.
pub type InterfaceDriver = fn(InterfaceIo) -> BoxFuture<'static, Result<ExitStatus, Fault>>;

/// What the user has typed into an interface, and its driver holds until a turn is ready for it.
#[derive(Debug, PartialEq, Eq)]
pub struct Typed {
    /// Unique in this daemon.
    pub id: u64,
    pub input: TypedInput,
    /// The conversation that the interface shows. A new sandbox for the turn resumes this one.
    pub conversation: String,
    /// What a driver needs to make the request itself. The turn may get a new sandbox, whose driver
    /// holds nothing.
    pub native: Value,
}

impl Typed {
    /// The input as the user would type it.
    pub fn text(&self) -> String {
        match &self.input {
            TypedInput::Prompt(text) | TypedInput::FollowUp(text) => text.clone(),
            TypedInput::Shell(line) => format!("!{line}"),
            TypedInput::Compact => "/compact".into(),
        }
    }
}

/// The kinds of input that are turns.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum TypedInput {
    Prompt(String),
    /// The runtime's own prompt about background work that has ended. No key is pressed for it.
    FollowUp(String),
    /// A shell line of the user's own.
    Shell(String),
    Compact,
}

/// What a driver tells the session that keeps its interface.
pub enum InterfaceEvent {
    /// The sender gets why the turn was refused, or how it ended.
    Typed(Arc<Typed>, oneshot::Sender<String>),
    /// A message that the interface is about to add to the running turn.
    Steering(String, oneshot::Sender<Result<(), String>>),
    /// The interface has exited by itself, or has failed.
    Ended(Result<ExitStatus, Fault>),
}

/// A session's open interface. It outlives the sandboxes in which that runs.
#[derive(Clone)]
pub struct InterfaceLink {
    pub terminal: Terminal,
    pub events: mpsc::Sender<InterfaceEvent>,
}

impl PartialEq for InterfaceLink {
    fn eq(&self, other: &Self) -> bool {
        self.events.same_channel(&other.events)
    }
}

impl std::fmt::Debug for InterfaceLink {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("InterfaceLink")
    }
}

/// An [`InterfaceDriver`]'s connections to the turn. It starts its processes itself.
pub struct InterfaceIo {
    pub(super) processes: InterfaceProcesses,
    /// The conversation to resume.
    pub(super) conversation: Option<String>,
    pub(super) prompts: mpsc::Receiver<Order>,
    pub(super) reports: mpsc::Sender<Report>,
}

/// Starts a runtime's processes in one sandbox.
#[derive(Clone)]
pub struct InterfaceProcesses {
    pub link: InterfaceLink,
    pub sandbox: Control,
    pub setup: Arc<RuntimeConfig>,
    /// The runtime's program, with the arguments and variables of its `StartSpec`.
    pub command: Command,
}

impl InterfaceProcesses {
    /// The runtime's command with other arguments.
    pub(super) fn command_with(&self, args: impl IntoIterator<Item = String>) -> Command {
        let argv = self.command.argv.iter().take(1).cloned().chain(args).collect();
        Command { argv, ..self.command.clone() }
    }

    /// Runs a command on the user's terminal, to its end. Dropping the future hangs it up.
    pub(super) async fn show(self, command: Command) -> Result<ExitStatus, Fault> {
        self.link.terminal.run(&self.sandbox, command).await.map_err(not_started)
    }

    /// Runs a command on pipes with a driver, and explains its death.
    pub(super) async fn drive<T, F: Future<Output = Result<T, Fault>>>(
        self,
        command: Command,
        conversation: Option<String>,
        (prompts, reports): (mpsc::Receiver<Order>, mpsc::Sender<Report>),
        driver: impl FnOnce(DriverIo) -> F,
    ) -> Result<T, Fault> {
        let Self { sandbox, setup, .. } = self;
        let Process { stdin, stdout, stderr, exit } =
            sandbox.spawn_private(command).await.map_err(not_started)?;
        let stdout = Lines::new(stdout);
        let io = DriverIo { stdin, stdout, sandbox, setup, conversation, prompts, reports };
        run_until_exit(driver(io), stderr, exit).await
    }

    /// Listens on the sandbox's loopback, and gives the port. Any of its processes can connect.
    pub(super) async fn listen(&self) -> Result<(TcpListener, u16), Fault> {
        let address = self.sandbox.address(std::net::Ipv4Addr::LOCALHOST.into());
        let socket = self.sandbox.socket(address).await.map_err(not_started)?;
        let listener = socket.bind((address, 0).into()).and_then(|()| socket.listen(16));
        let listener = listener.map_err(not_started)?;
        let port = listener.local_addr().map_err(not_started)?.port();
        Ok((listener, port))
    }

    /// Asks for a turn, and gives the id that its `Order::Typed` will have. If the future resolves
    /// before that order has come, none will, and its text says why.
    pub(super) fn request_turn(
        &self,
        input: TypedInput,
        conversation: String,
        native: Value,
    ) -> (u64, BoxFuture<'static, String>) {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let (reply, outcome) = oneshot::channel();
        let typed = Arc::new(Typed { id, input, conversation, native });
        let _ = self.link.events.try_send(InterfaceEvent::Typed(typed, reply));
        (id, outcome.map(|outcome| outcome.unwrap_or_else(|_| UNANSWERED.into())).boxed())
    }

    /// Has the policies judge a message that the runtime itself will add to the running turn, and
    /// journals it. An error says why it must not be added.
    pub(super) fn request_steering(&self, text: String) -> BoxFuture<'static, Result<(), String>> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.link.events.try_send(InterfaceEvent::Steering(text, reply));
        outcome.map(|outcome| outcome.unwrap_or_else(|_| Err(UNANSWERED.into()))).boxed()
    }
}

fn not_started(error: impl std::fmt::Display) -> Fault {
    Fault::Other(format!("did not start: {error}"))
}
