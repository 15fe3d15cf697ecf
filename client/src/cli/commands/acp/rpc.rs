//! JSON-RPC with the editor, one message on each line.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use serde_json::{Value, json};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::sync::{mpsc, oneshot};

use crate::exit::{self, Failure};

/// The longest line that is read. Pictures come in it at their full size, in base64.
const LINE_LIMIT: usize = 32 << 20;
/// How many messages wait for the editor to read them. Further ones hold up their senders.
const OUTPUT_LIMIT: usize = 64;

/// The sending half of the connection.
pub struct Editor {
    output: mpsc::Sender<Value>,
    last_id: Cell<u64>,
    unanswered: RefCell<HashMap<u64, oneshot::Sender<Value>>>,
}

/// A line from the editor.
pub enum Message {
    Request {
        id: Value,
        method: String,
        params: Value,
    },
    Notification {
        method: String,
        params: Value,
    },
    /// An error's `result` is null.
    Response {
        id: Value,
        result: Value,
    },
    Unusable {
        id: Value,
        error: RpcError,
    },
}

/// The `error` of a response.
pub struct RpcError(Value);

impl RpcError {
    const PARSE: i32 = -32700;
    const INVALID_REQUEST: i32 = -32600;
    pub const UNKNOWN_METHOD: i32 = -32601;
    const INVALID_PARAMS: i32 = -32602;
    pub const INTERNAL: i32 = -32603;
    const NOT_FOUND: i32 = -32002;

    pub fn new(code: i32, message: impl Into<String>) -> Self {
        Self(json!({"code": code, "message": message.into()}))
    }
}

impl From<Failure> for RpcError {
    fn from(failure: Failure) -> Self {
        let (Failure::Refused(report) | Failure::Failed(report)) = failure else {
            return Self::new(Self::INTERNAL, "cavvy is exiting");
        };
        let code = match report.reason.as_str() {
            exit::INVALID => Self::INVALID_PARAMS,
            "SESSION_NOT_FOUND" => Self::NOT_FOUND,
            _ => Self::INTERNAL,
        };
        Self(json!({"code": code, "message": report.message, "data": {"reason": report.reason}}))
    }
}

impl Editor {
    /// The future writes to standard output, until that fails or the `Editor` is dropped.
    pub fn new() -> (Self, impl Future<Output = std::io::Result<()>>) {
        let (output, mut messages) = mpsc::channel::<Value>(OUTPUT_LIMIT);
        let writing = async move {
            let mut stdout = tokio::io::stdout();
            while let Some(mut message) = messages.recv().await {
                message["jsonrpc"] = "2.0".into();
                // Some readers take U+2028 or U+0085 for the end of a line.
                let line = crate::view::json::safe_line(&message.to_string()) + "\n";
                stdout.write_all(line.as_bytes()).await?;
                stdout.flush().await?;
            }
            Ok(())
        };
        (Self { output, last_id: Cell::new(0), unanswered: RefCell::default() }, writing)
    }

    async fn send(&self, message: Value) {
        // Output that has failed ends the connection, through `gone`.
        self.output.send(message).await.ok();
    }

    /// Waits until standard output cannot be written.
    pub async fn gone(&self) {
        self.output.closed().await;
    }

    pub async fn respond(&self, id: Value, outcome: Result<Value, RpcError>) {
        self.send(match outcome {
            Ok(result) => json!({"id": id, "result": result}),
            Err(RpcError(error)) => json!({"id": id, "error": error}),
        })
        .await;
    }

    pub async fn update(&self, session: &str, updates: impl IntoIterator<Item = Value>) {
        for update in updates {
            let params = json!({"sessionId": session, "update": update});
            self.send(json!({"method": "session/update", "params": params})).await;
        }
    }

    /// Sends a request. Returns its id, and its result unless it is withdrawn.
    pub async fn request(&self, method: &str, params: Value) -> (u64, oneshot::Receiver<Value>) {
        let (id, (answer, result)) = (self.last_id.get() + 1, oneshot::channel());
        self.last_id.set(id);
        self.unanswered.borrow_mut().insert(id, answer);
        self.send(json!({"id": id, "method": method, "params": params})).await;
        (id, result)
    }

    /// Tells the editor that a request needs no answer any more, unless it has given one.
    pub async fn withdraw(&self, id: u64) {
        let was_open = self.unanswered.borrow_mut().remove(&id).is_some();
        if was_open {
            self.send(json!({"method": "$/cancel_request", "params": {"requestId": id}})).await;
        }
    }

    pub fn answered(&self, id: &Value, result: Value) {
        if let Some(answer) = id.as_u64().and_then(|id| self.unanswered.borrow_mut().remove(&id)) {
            answer.send(result).ok();
        }
    }
}

/// The next message, or `None` at the end of the input.
pub async fn read(input: &mut (impl AsyncBufRead + Unpin)) -> Option<Message> {
    let mut piece = async || {
        let mut bytes = Vec::new();
        (&mut *input).take(LINE_LIMIT as u64 + 1).read_until(b'\n', &mut bytes).await.ok()?;
        Some(bytes).filter(|bytes| !bytes.is_empty())
    };
    let is_cut = |bytes: &[u8]| bytes.len() > LINE_LIMIT && !bytes.ends_with(b"\n");
    loop {
        let line = piece().await?;
        if is_cut(&line) {
            while piece().await.is_some_and(|rest| is_cut(&rest)) {}
            return Some(too_long(&line));
        } else if !line.trim_ascii().is_empty() {
            return Some(parse(&line));
        }
    }
}

/// An editor would wait for ever for an error without its request's id, which precedes `params`.
fn too_long(line: &[u8]) -> Message {
    let start = String::from_utf8_lossy(&line[..1024]);
    let head = start.split("\"params\"").next().unwrap_or_default().trim_end_matches([',', ' ']);
    let id = match parse(format!("{head}}}").as_bytes()) {
        Message::Request { id, .. } => id,
        _ => Value::Null,
    };
    let message = format!("a message may have {} MiB; attach less", LINE_LIMIT >> 20);
    Message::Unusable { id, error: RpcError::new(RpcError::INVALID_REQUEST, message) }
}

fn parse(line: &[u8]) -> Message {
    let mut fields = match serde_json::from_slice(line) {
        Ok(Value::Object(fields)) => fields,
        Ok(_) => Default::default(),
        Err(error) => {
            let error = RpcError::new(RpcError::PARSE, format!("the line is not JSON: {error}"));
            return Message::Unusable { id: Value::Null, error };
        }
    };
    let is_id = |id: &Value| id.is_string() || id.is_i64() || id.is_null();
    let is_response = fields.contains_key("result") || fields.contains_key("error");
    let has_version = fields.get("jsonrpc").is_some_and(|version| version == "2.0");
    let params = fields.remove("params").filter(|it| !it.is_null()).unwrap_or_else(|| json!({}));
    match (fields.remove("id"), fields.remove("method")) {
        (Some(id), Some(Value::String(method))) if has_version && is_id(&id) => {
            Message::Request { id, method, params }
        }
        (None, Some(Value::String(method))) if has_version => {
            Message::Notification { method, params }
        }
        (Some(id), None) if is_response => {
            let has_failed = fields.get("error").is_some_and(|error| !error.is_null());
            let result = fields.remove("result").filter(|_| !has_failed).unwrap_or_default();
            Message::Response { id, result }
        }
        (id, _) => {
            let message = "each line has to be one JSON-RPC 2.0 request, notification or response";
            let error = RpcError::new(RpcError::INVALID_REQUEST, message);
            Message::Unusable { id: id.filter(is_id).unwrap_or_default(), error }
        }
    }
}
