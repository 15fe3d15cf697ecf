//! The tools endpoint: host tools, and those of MCP servers over HTTP. It speaks MCP, keeps no state,
//! and answers in plain JSON.

use std::sync::Arc;

use bytes::Bytes;
use cavvy_wire::ToolSpec;
use cavvy_wire::json::string;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::{Method, Request, StatusCode};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::TurnContext;
use super::http_servers::Connection;
use super::interceptor::HostToolCall;
use super::response::{self, KEEP_ALIVE, Response};

pub(super) const PATH: &str = "/mcp";
const MAX_BODY: usize = 2 << 20;
/// The versions in which these few methods are the same, the newest first.
const VERSIONS: [&str; 3] = ["2025-11-25", "2025-06-18", "2025-03-26"];

/// Serves the tools of `server`, or without one the host tools.
pub(super) async fn answer(
    host_tools: &[ToolSpec],
    server: Option<Arc<Connection>>,
    turn: Option<Arc<TurnContext>>,
    request: Request<Incoming>,
) -> Response {
    if request.method() != Method::POST {
        return response::whole(StatusCode::METHOD_NOT_ALLOWED, "".into());
    }
    let body = Limited::new(request.into_body(), MAX_BODY).collect().await.ok();
    let message = body.and_then(|body| serde_json::from_slice::<Value>(&body.to_bytes()).ok());
    let Some(message) = message.filter(Value::is_object) else {
        let why = format!("send one JSON object of at most {} MiB", MAX_BODY >> 20);
        return response::whole(StatusCode::BAD_REQUEST, encode(&Value::Null, Err((-32700, &why))));
    };
    if message["id"].is_null() {
        return response::whole(StatusCode::ACCEPTED, "".into());
    }
    let params = &message["params"];
    let outcome = match message["method"].as_str().unwrap_or_default() {
        "initialize" => {
            let asked = VERSIONS.into_iter().find(|version| params["protocolVersion"] == *version);
            let mut result = json!({
                "protocolVersion": asked.unwrap_or(VERSIONS[0]),
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "cavvy", "version": env!("CARGO_PKG_VERSION")},
            });
            if let Some(text) = server.as_ref().and_then(|server| server.instructions.clone()) {
                result["instructions"] = text.into();
            }
            Ok(result)
        }
        "ping" => Ok(json!({})),
        "tools/list" => Ok(json!({"tools": server.as_ref().map_or(host_tools, |it| &it.tools)})),
        "tools/call" => {
            return with_keep_alive(message["id"].clone(), call(server, turn, params.clone()));
        }
        _ => Err((-32601, "no such method")),
    };
    response::whole(StatusCode::OK, encode(&message["id"], outcome))
}

/// Answers at once, and sends blanks until the result is there. Whatever its own timeout is,
/// opencode gives up on a connection that has been silent for some minutes.
fn with_keep_alive(id: Value, result: impl Future<Output = Value> + Send + 'static) -> Response {
    let (pieces, body) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut result = std::pin::pin!(result);
        let result = loop {
            match tokio::time::timeout(KEEP_ALIVE, &mut result).await {
                Ok(result) => break result,
                Err(_) => drop(pieces.try_send(" ".into())),
            }
        };
        let _ = pieces.send_timeout(encode(&id, Ok(result)), KEEP_ALIVE).await;
    });
    response::whole(StatusCode::OK, Bytes::new()).map(|_| response::streamed(body))
}

async fn call(
    server: Option<Arc<Connection>>,
    turn: Option<Arc<TurnContext>>,
    params: Value,
) -> Value {
    let key = turn.as_ref().and_then(|turn| turn.route.conventions.call_id_key.as_ref());
    let id = key.and_then(|key| params["_meta"][key].as_str()).map(str::to_owned);
    let arguments = params.get("arguments").filter(|given| !given.is_null()).cloned();
    let call = HostToolCall {
        name: string(&params["name"]),
        arguments: arguments.unwrap_or(json!({})),
        id,
    };
    let outcome = match (turn, server) {
        (Some(turn), Some(server)) => {
            turn.over.run_until_cancelled(server.call(&*turn.interceptor, call)).await
        }
        (Some(turn), None) => {
            let outcome = turn.over.run_until_cancelled(turn.interceptor.run_tool(call)).await;
            outcome.map(|outcome| outcome.map(|text| text_result(text, false)))
        }
        (None, _) => None,
    };
    let outcome = outcome.unwrap_or_else(|| Err("host tools run only during a turn".into()));
    outcome.unwrap_or_else(|text| text_result(text, true))
}

fn text_result(text: String, is_error: bool) -> Value {
    json!({"content": [{"type": "text", "text": text}], "isError": is_error})
}

/// A JSON-RPC response.
fn encode(id: &Value, outcome: Result<Value, (i32, &str)>) -> Bytes {
    let mut message = json!({"jsonrpc": "2.0", "id": id});
    match outcome {
        Ok(result) => message["result"] = result,
        Err((code, why)) => message["error"] = json!({"code": code, "message": why}),
    }
    message.to_string().into()
}
