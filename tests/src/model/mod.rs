//! A model provider that answers from a script, in the real wire formats, and records what it
//! is asked. It refuses the requests that the real services refuse.

mod chat;
mod gemini;
mod messages;
mod reply;
mod request;
mod responses;
mod rules;
mod server;
#[cfg(test)]
mod tests;
mod tools;
mod vendor;
mod wire;

use std::collections::{HashSet, VecDeque};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinHandle;

pub use reply::{HttpError, Item, Reply, Stop, Usage};
pub use request::Request;
pub use rules::Refusal;
pub use tools::quote;
pub use wire::Wire;

/// A scripted model on a loopback port. It stops when it is dropped.
///
/// A call gets the next queued reply, or else the answer of the closure given to
/// [`Model::respond`]. With neither, it gets an HTTP 402, which no runtime retries. A request
/// that a real service would refuse gets that refusal, and takes no reply.
pub struct Model {
    address: SocketAddr,
    state: Arc<State>,
    server: JoinHandle<()>,
}

type Responder = Box<dyn FnMut(&Request) -> Reply + Send>;

#[derive(Default)]
struct State {
    script: Mutex<Script>,
    rules: Mutex<rules::Rules>,
    refusals: Mutex<Vec<Refusal>>,
    /// What is added to a request's place to give its number.
    first_number: AtomicUsize,
    requests: watch::Sender<Vec<Request>>,
    reached: watch::Sender<HashSet<String>>,
    released: watch::Sender<HashSet<String>>,
}

#[derive(Default)]
struct Script {
    queue: VecDeque<Reply>,
    responder: Option<Responder>,
}

impl Model {
    /// Listens on a free port, with an empty script.
    pub fn start() -> Self {
        let listener = crate::block_on(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))
            .expect("a loopback port is free");
        let address = listener.local_addr().expect("a listener has an address");
        let state = Arc::<State>::default();
        let server = crate::EXECUTOR.spawn(server::serve(listener, state.clone()));
        Self { address, state, server }
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The base URL as OpenAI's clients take it, with `/v1`.
    pub fn url(&self) -> String {
        format!("{}/v1", self.origin())
    }

    /// The base URL as Anthropic's clients take it, without `/v1`.
    pub fn origin(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Queues replies, one for each call.
    pub fn script(&self, replies: impl IntoIterator<Item = Reply>) {
        self.state.script.lock().unwrap().queue.extend(replies);
    }

    /// Answers every call for which no reply is queued.
    pub fn respond(&self, responder: impl FnMut(&Request) -> Reply + Send + 'static) {
        self.state.script.lock().unwrap().responder = Some(Box::new(responder));
    }

    /// From now on, refuses a request whose [`Request::tokens`] and output limit exceed this.
    pub fn context_window(&self, tokens: u64) {
        self.state.rules.lock().unwrap().context_window = Some(tokens);
    }

    /// Prepares for a conversation that another model began with this reasoning. This one accepts
    /// it as its own, and gives out ids that the other cannot have used.
    pub fn take_over(&self, text: &str, sealed: &str) {
        self.state.rules.lock().unwrap().accept_reasoning(text, sealed);
        self.state.first_number.store(500_000, Ordering::Relaxed);
    }

    /// Why each refused request was refused, in order. Scripted errors are not among them.
    pub fn refusals(&self) -> Vec<Refusal> {
        self.state.refusals.lock().unwrap().clone()
    }

    /// Every request so far, in order, including the refused and those to paths that are not served.
    pub fn requests(&self) -> Vec<Request> {
        self.state.requests.borrow().clone()
    }

    #[track_caller]
    pub fn last_request(&self) -> Request {
        self.state.requests.borrow().last().cloned().expect("the model has been called")
    }

    /// Waits until a reply has come to the [`Item::Gate`] of this name.
    #[track_caller]
    pub fn wait_at(&self, gate: &str) {
        crate::block_on(contains(&self.state.reached, gate));
    }

    /// Opens a gate for good. `POST /gates/NAME` does the same.
    pub fn release(&self, gate: &str) {
        insert(&self.state.released, gate);
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        self.server.abort();
        // The test harness shows this if the test fails.
        for Refusal { status, message, .. } in self.refusals() {
            eprintln!("=== the model refused a request: {status} {message}");
        }
    }
}

impl State {
    /// Records a request and returns its number, from 1.
    fn record(&self, request: &Request) -> usize {
        let mut number = 0;
        self.requests.send_modify(|requests| {
            requests.push(request.clone());
            number = requests.len();
        });
        self.first_number.load(Ordering::Relaxed) + number
    }

    fn refusal_of(&self, wire: Wire, request: &Request) -> Option<Refusal> {
        let refusal = self.rules.lock().unwrap().check(wire, request).err()?;
        self.refusals.lock().unwrap().push(refusal.clone());
        Some(refusal)
    }

    fn reply_to(&self, request: &Request) -> Reply {
        let mut script = self.script.lock().unwrap();
        let queued = script.queue.pop_front();
        queued
            .or_else(|| script.responder.as_mut().map(|responder| responder(request)))
            .unwrap_or_else(Reply::exhausted)
    }

    async fn pass(&self, gate: &str) {
        insert(&self.reached, gate);
        contains(&self.released, gate).await;
    }
}

fn insert(gates: &watch::Sender<HashSet<String>>, gate: &str) {
    gates.send_if_modified(|gates| gates.insert(gate.to_owned()));
}

async fn contains(gates: &watch::Sender<HashSet<String>>, gate: &str) {
    let mut receiver = gates.subscribe();
    receiver.wait_for(|gates| gates.contains(gate)).await.expect("the sender is borrowed");
}
