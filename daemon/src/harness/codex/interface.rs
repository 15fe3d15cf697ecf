//! codex's own interface, which connects by WebSocket to a bridge in front of the app-server. The
//! bridge holds each request that begins a turn until cavvy's turn is ready for it.

use std::collections::HashMap;
use std::process::ExitStatus;

use cavvy_wire::json::{list, string};
use futures_util::future::{BoxFuture, FutureExt};
use futures_util::stream::FuturesUnordered;
use futures_util::{SinkExt, StreamExt};
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

use super::{Thread, answer_request, initialize, is_approval, order_request, sandbox_policy};
use crate::future::or_never;
use crate::harness::driver::DriverIo;
use crate::harness::interface::{InterfaceIo, InterfaceProcesses, Typed, TypedInput};
use crate::harness::lines::parse;
use crate::harness::{Fault, Order, Report};

/// How many of the interface's requests may wait for cavvy.
const MAX_HELD: usize = 16;
/// The id of the request that the bridge makes for an order.
const ORDER_ID: &str = "order";
const OWN_PERMISSIONS: &str =
    "cavvy sets the permissions: leave, and go on with `cavvy codex -c --permissions MODE`";
const OWN_MODEL: &str = "cavvy sets the model: leave, and go on with `cavvy codex -c --model NAME`";

pub(super) fn drive(io: InterfaceIo) -> BoxFuture<'static, Result<ExitStatus, Fault>> {
    let InterfaceIo { processes, conversation, prompts, reports } = io;
    let (command, own) = (processes.command.clone(), processes.clone());
    processes.drive(command, conversation, (prompts, reports), |io| run(io, own)).boxed()
}

/// What cavvy has decided on a request that is held.
enum Decision {
    TurnOver { id: u64, why: String },
    Steering { request: Value, verdict: Result<(), String> },
}

struct Bridge {
    io: DriverIo,
    processes: InterfaceProcesses,
    client: Option<WebSocketStream<TcpStream>>,
    /// The app-server's answer to `initialize`, which it gives only once.
    initialized: Value,
    /// The thread that the interface shows. Orders wait while it is empty.
    conversation: String,
    /// The thread of a side conversation, which is not stored.
    side_thread: Option<String>,
    /// The thread that is carrying out an order, and the id of the request that began that.
    running: Option<(Thread, Value)>,
    /// The ids of the requests that wait for their turns.
    held: HashMap<u64, Value>,
    decisions: FuturesUnordered<BoxFuture<'static, Decision>>,
}

async fn run(mut io: DriverIo, processes: InterfaceProcesses) -> Result<ExitStatus, Fault> {
    let initialized = initialize(&mut io).await?;
    let (listener, port) = processes.listen().await?;
    // The interface opens the thread itself, because it cannot resume one that has had no turn.
    let resume = io.conversation.iter().flat_map(|id| ["resume".into(), id.clone()]);
    let mut command =
        processes.command_with(resume.chain([format!("--remote=ws://127.0.0.1:{port}")]));
    // It would fetch an announcement, and the user would be told of the refused host.
    command.env.retain(|(name, _)| !name.to_ascii_lowercase().ends_with("_proxy"));
    let mut exit = processes.clone().show(command).boxed();
    let mut connecting = Some(accept(listener).boxed());
    let mut bridge = Bridge {
        io,
        processes,
        client: None,
        initialized,
        conversation: String::new(),
        side_thread: None,
        running: None,
        held: HashMap::new(),
        decisions: FuturesUnordered::new(),
    };
    loop {
        tokio::select! {
            // A turn's order has to be seen before its end.
            biased;
            order = bridge.io.prompts.recv(), if !bridge.conversation.is_empty() => bridge.carry_out(order.ok_or(Fault::Closed)?).await?,
            status = &mut exit => return status,
            client = or_never(connecting.as_mut()) => (bridge.client, connecting) = (Some(client?), None),
            Some(decision) = bridge.decisions.next() => bridge.decided(decision).await?,
            message = or_never(bridge.client.as_mut().map(StreamExt::next)) => match message {
                Some(Ok(Message::Text(text))) => bridge.client_said(parse(&text)?).await?,
                Some(Ok(_)) => {}
                Some(Err(_)) | None => bridge.client = None,
            },
            message = bridge.io.stdout.json() => bridge.server_said(message?).await?,
        }
    }
}

/// Takes one connection and closes the port, so that the agent's commands find none.
async fn accept(listener: TcpListener) -> Result<WebSocketStream<TcpStream>, Fault> {
    let failed = |error: String| Fault::Other(format!("could not connect its interface: {error}"));
    let (stream, _) = listener.accept().await.map_err(|error| failed(error.to_string()))?;
    let _ = stream.set_nodelay(true);
    tokio_tungstenite::accept_async(stream).await.map_err(|error| failed(error.to_string()))
}

impl Bridge {
    async fn tell_client(&mut self, message: &Value) {
        if let Some(client) = &mut self.client
            && client.send(Message::text(message.to_string())).await.is_err()
        {
            self.client = None;
        }
    }

    async fn refuse(&mut self, id: &Value, why: &str) {
        self.tell_client(&json!({"id": id, "error": {"code": -32600, "message": why}})).await;
    }

    async fn forward(&mut self, mut request: Value) -> Result<(), Fault> {
        request["id"] = server_id(&request["method"], &request["id"]);
        self.io.send(&request).await
    }

    async fn client_said(&mut self, mut message: Value) -> Result<(), Fault> {
        let (id, method) = (message["id"].clone(), string(&message["method"]));
        if method == "initialized" {
            return Ok(());
        } else if id.is_null() || method.is_empty() {
            return self.io.send(&message).await;
        }
        let params = message["params"].as_object().cloned().map_or(json!({}), Value::from);
        if let Some(why) = self.objection(&method, &params) {
            self.refuse(&id, why).await;
            return Ok(());
        }
        let input = match method.as_str() {
            "initialize" => {
                self.tell_client(&json!({"id": id, "result": self.initialized})).await;
                return Ok(());
            }
            // The bridge shares the interface's subscriptions, and needs this one for its orders.
            "thread/unsubscribe" if params["threadId"] == self.conversation => {
                self.tell_client(&json!({"id": id, "result": {"status": "unsubscribed"}})).await;
                return Ok(());
            }
            "turn/steer" if self.running.is_some() => {
                let verdict = self.processes.request_steering(input_text(&params));
                let decision = |verdict| Decision::Steering { request: message, verdict };
                self.decisions.push(verdict.map(decision).boxed());
                return Ok(());
            }
            "turn/start" => TypedInput::Prompt(input_text(&params)),
            "review/start" => TypedInput::Prompt(format!("/review {}", params["target"])),
            "thread/compact/start" => TypedInput::Compact,
            "thread/shellCommand" if self.running.is_none() => {
                TypedInput::Shell(string(&params["command"]))
            }
            _ => {
                // These tools start threads of their own, and no policy knows them.
                if let Some(params) = message["params"].as_object_mut() {
                    params.remove("dynamicTools");
                    // A stored thread may have had another model.
                    if method == "thread/resume" {
                        params.insert("model".into(), json!(self.io.setup.model));
                    }
                }
                return self.forward(message).await;
            }
        };
        if params["threadId"].as_str() != self.side_thread.as_deref() {
            self.conversation = string(&params["threadId"]);
        }
        let native = json!({"method": method, "params": params});
        let (key, outcome) = self.processes.request_turn(input, self.conversation.clone(), native);
        self.held.insert(key, id);
        self.decisions.push(outcome.map(move |why| Decision::TurnOver { id: key, why }).boxed());
        Ok(())
    }

    /// Why a request must not reach the app-server.
    fn objection(&self, method: &str, params: &Value) -> Option<&'static str> {
        let model = params["model"].as_str();
        let sets_permissions =
            !(params["permissions"].is_null() && params["sandboxPolicy"].is_null());
        match method {
            // The interface asks the model for a title in such a thread, outside any turn.
            "thread/start" if params["ephemeral"] == true => Some("cavvy serves only turns"),
            "thread/settings/update" if sets_permissions => Some(OWN_PERMISSIONS),
            "thread/settings/update" if model.is_some_and(|it| it != self.io.setup.model) => {
                Some(OWN_MODEL)
            }
            "turn/start"
            | "turn/steer"
            | "review/start"
            | "thread/compact/start"
            | "thread/shellCommand"
                if self.decisions.len() >= MAX_HELD =>
            {
                Some("too many prompts wait for their turns")
            }
            _ => None,
        }
    }

    async fn decided(&mut self, decision: Decision) -> Result<(), Fault> {
        match decision {
            Decision::TurnOver { id, why } => {
                if let Some(id) = self.held.remove(&id) {
                    self.refuse(&id, &why).await;
                }
            }
            Decision::Steering { request, verdict: Err(why) } => {
                self.refuse(&request["id"], &why).await
            }
            Decision::Steering { request, verdict: Ok(()) } => self.forward(request).await?,
        }
        Ok(())
    }

    async fn carry_out(&mut self, order: Order) -> Result<(), Fault> {
        let mut request = match order {
            Order::Typed { typed, note } => self.typed_request(&typed, &note),
            order => {
                order_request(order, &self.conversation, ORDER_ID.into()).ok_or(Fault::Closed)?
            }
        };
        if request["method"] == "turn/start" {
            let params = &mut request["params"];
            params["permissions"] = Value::Null;
            params["sandboxPolicy"] = sandbox_policy(&self.io.setup);
        }
        let thread = Thread::new(string(&request["params"]["threadId"]));
        self.running = Some((thread, request["id"].clone()));
        self.io.report([Report::Conversation(self.conversation.clone())]).await;
        self.io.send(&request).await
    }

    fn typed_request(&mut self, typed: &Typed, note: &str) -> Value {
        let mut request = typed.native.clone();
        match self.held.remove(&typed.id) {
            Some(id) => request["id"] = server_id(&request["method"], &id),
            None => {
                request["id"] = ORDER_ID.into();
                request["params"]["threadId"] = json!(self.conversation);
            }
        }
        if let Some(input) = request["params"]["input"].as_array_mut().filter(|_| !note.is_empty())
        {
            input.push(json!({"type": "text", "text": format!("\n\n{note}")}));
        }
        request
    }

    async fn server_said(&mut self, mut message: Value) -> Result<(), Fault> {
        let is_reply = message["method"].is_null();
        if (is_approval(&message) || self.client.is_none())
            && answer_request(&mut self.io, &message).await?
        {
            return Ok(());
        }
        if let Some((thread, id)) = &mut self.running
            && (!is_reply || message["id"] == *id)
        {
            let mut reports = thread.translate(&message);
            if let Some(last @ Report::Finished(_)) = reports.last_mut() {
                self.running = None;
                if message["params"]["turn"]["status"] == "interrupted" {
                    *last = Report::Interrupted;
                }
            }
            self.io.report(reports).await;
        }
        if is_reply {
            let Some((method, id)) = client_id(&message["id"]) else { return Ok(()) };
            message["id"] = id;
            if let Some(result) = message.get_mut("result") {
                self.adapt_result(&method, result);
            }
        }
        self.tell_client(&message).await;
        Ok(())
    }

    fn adapt_result(&mut self, method: &str, result: &mut Value) {
        match (method, result["thread"]["id"].as_str()) {
            ("thread/start" | "thread/resume" | "thread/fork", Some(id)) => {
                if result["thread"]["ephemeral"] == true {
                    self.side_thread = Some(id.into());
                } else {
                    self.conversation = id.into();
                }
            }
            // The gateway serves one model, and an upgrade would open a dialog that switches it.
            ("model/list", _) => {
                let Some(models) = result.get_mut("data").and_then(Value::as_array_mut) else {
                    return;
                };
                models.retain(|model| model["model"] == self.io.setup.model);
                for model in models {
                    (model["upgrade"], model["upgradeInfo"]) = (Value::Null, Value::Null);
                    (model["availabilityNux"], model["isDefault"]) = (Value::Null, true.into());
                }
            }
            _ => {}
        }
    }
}

/// The id under which a request of the interface goes to the app-server. It holds the method, so
/// that nothing has to be remembered for the reply.
fn server_id(method: &Value, id: &Value) -> Value {
    json!([method, id]).to_string().into()
}

fn client_id(server_id: &Value) -> Option<(String, Value)> {
    serde_json::from_str(server_id.as_str()?).ok()
}

fn input_text(params: &Value) -> String {
    let texts: Vec<_> = list(&params["input"]).filter_map(|part| part["text"].as_str()).collect();
    texts.join("\n")
}
