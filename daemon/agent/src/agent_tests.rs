//! The loop against a stand-in for the gateway, for what the scripted model cannot send.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use serde_json::json;

use super::*;
use crate::protocol::Server;

/// The replies that are still to come, and the requests so far with their purposes.
#[derive(Default)]
struct Script {
    replies: VecDeque<String>,
    requests: Vec<(String, Value)>,
}

struct Case {
    agent: Agent,
    script: Arc<Mutex<Script>>,
    _folder: tempfile::TempDir,
}

fn mcp(request: &Value) -> String {
    let tool = |name: &str| json!([{"name": name, "description": "Looks.", "inputSchema": {"type": "object"}}]);
    let params = &request["params"];
    let result = match request["method"].as_str().unwrap() {
        "initialize" => json!({"capabilities": {"tools": {}}}),
        "tools/list" if params["cursor"].is_null() => {
            json!({"tools": tool("lookup"), "nextCursor": "2"})
        }
        "tools/list" => json!({"tools": tool("broken")}),
        "tools/call" => {
            let text = params["arguments"].to_string();
            json!({"content": [{"type": "text", "text": text}], "isError": params["name"] == "broken"})
        }
        _ => return String::new(),
    };
    json!({"jsonrpc": "2.0", "id": request["id"], "result": result}).to_string()
}

async fn respond(
    script: Arc<Mutex<Script>>,
    request: hyper::Request<Incoming>,
) -> Result<hyper::Response<Full<Bytes>>, Infallible> {
    let path = request.uri().path().to_owned();
    let purpose = request
        .headers()
        .get("x-cavvy-request")
        .map_or("work", |value| value.to_str().unwrap())
        .to_owned();
    let body = serde_json::from_slice(&request.collect().await.unwrap().to_bytes()).unwrap();
    let mut script = script.lock().unwrap();
    let reply = if path == "/mcp" { mcp(&body) } else { script.replies.pop_front().unwrap() };
    script.requests.push((purpose, body));
    let kind = if reply.starts_with('{') { "application/json" } else { "text/event-stream" };
    Ok(hyper::Response::builder().header("content-type", kind).body(reply.into()).unwrap())
}

async fn start(settings: Settings) -> Result<Case, String> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway = format!("http://{}", listener.local_addr().unwrap());
    let script = Arc::<Mutex<Script>>::default();
    let served = script.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let script = served.clone();
            let service =
                hyper::service::service_fn(move |request| respond(script.clone(), request));
            let http = hyper::server::conn::http1::Builder::new();
            tokio::spawn(http.serve_connection(hyper_util::rt::TokioIo::new(stream), service));
        }
    });
    let folder = tempfile::tempdir().unwrap();
    let settings = Settings { gateway, workdir: folder.path().into(), ..settings };
    let agent = Agent::start(settings, Transcript::create(folder.path())?).await?;
    Ok(Case { agent, script, _folder: folder })
}

impl Case {
    async fn prompt(&mut self, replies: &[String]) -> (Result<(), String>, Vec<Event>) {
        self.script.lock().unwrap().replies.extend(replies.to_vec());
        let mut events = Vec::new();
        let outcome =
            self.agent.answer("Go.".into(), Vec::new(), &mut |event| events.push(event)).await;
        assert_eq!(self.script.lock().unwrap().replies.len(), 0);
        (outcome, events)
    }

    fn offered(&self) -> Vec<Value> {
        let script = self.script.lock().unwrap();
        let tools = script.requests.last().unwrap().1["tools"].as_array().unwrap();
        tools.iter().map(|tool| tool["function"]["name"].clone()).collect()
    }
}

fn streamed(delta: Value, finish: &str) -> String {
    let chunk = json!({"choices": [{"delta": delta, "finish_reason": finish}]});
    format!(
        ": held\n\nevent: keepalive\ndata: {{\"type\":\"keepalive\"}}\n\ndata: {chunk}\n\ndata: [DONE]\n\n"
    )
}

fn says(text: &str, finish: &str) -> String {
    streamed(json!({"content": text}), finish)
}

fn calls(calls: &[(&str, &str)], finish: &str) -> String {
    let call = |(name, arguments): &(&str, &str)| json!({"id": name, "function": {"name": name, "arguments": arguments}});
    streamed(json!({"tool_calls": Value::from_iter(calls.iter().map(call))}), finish)
}

fn results(events: &[Event]) -> Vec<(&str, &str, bool)> {
    let results = events.iter().filter_map(|event| match event {
        Event::ToolResult { id, output, failed, .. } => {
            Some((id.as_str(), output.as_str(), *failed))
        }
        _ => None,
    });
    results.collect()
}

#[tokio::test]
async fn host_tools_go_by_their_own_names() {
    let disable_tools = crate::TOOLS[1..].iter().map(|name| name.to_string()).collect();
    let mut case =
        start(Settings { host_tools: true, disable_tools, ..Settings::default() }).await.unwrap();
    for _ in 0..2 {
        let asked = calls(&[("lookup", r#"{"q":1}"#), ("broken", "")], "stop");
        let (outcome, events) = case.prompt(&[asked, says("Done.", "stop")]).await;
        assert_eq!(
            (outcome, results(&events)),
            (Ok(()), vec![("lookup", r#"{"q":1}"#, false), ("broken", "{}", true)])
        );
        assert_eq!(
            events[1],
            Event::ToolCall { id: "lookup".into(), name: "lookup".into(), input: json!({"q": 1}) }
        );
        assert_eq!(case.offered(), ["bash", "lookup", "broken"]);
    }
}

#[tokio::test]
async fn a_server_may_be_noisy_have_odd_names_and_die() {
    let script = r#"
        read _; echo starting up; echo '{"id":"p","method":"ping"}'; read pong
        case $pong in *result*) echo '{"id":1,"result":{}}';; *) exit;; esac
        read _; read _; echo '{"id":2,"result":{"tools":[{"name":"a.b"},{"name":"a/b"}]}}'
        read call; case $call in *'"a/b"'*) echo '{"id":3,"result":{"structuredContent":{"n":1}}}';; esac"#;
    let with = |script: &str| {
        let server =
            Server { command: "sh".into(), args: vec!["-c".into(), script.into()], env: [].into() };
        start(Settings { mcp_servers: [("s".into(), server)].into(), ..Settings::default() })
    };
    let mut case = with(script).await.unwrap();
    let asked = calls(&[("mcp__s__a_b_2", "{}"), ("mcp__s__a_b", "{}")], "tool_calls");
    let (_, events) = case.prompt(&[asked, says("Done.", "stop")]).await;
    let expected = [
        ("mcp__s__a_b_2", r#"{"n":1}"#, false),
        ("mcp__s__a_b", "The tool failed: the server has exited", true),
    ];
    assert_eq!(results(&events), expected);
    let (outcome, events) = with("exit 1").await.unwrap().prompt(&[says("Done.", "stop")]).await;
    let failed = Event::ServerFailed { name: "s".into(), reason: "the server has exited".into() };
    assert_eq!((outcome, &events[0]), (Ok(()), &failed));
}

#[tokio::test]
async fn a_call_that_is_cut_does_not_run() {
    let mut case = start(Settings::default()).await.unwrap();
    let cut = calls(
        &[("bash", r#"{"command":"echo ran"}"#), ("write", r#"{"path":"a","content":"b"#)],
        "length",
    );
    let whole = json!({"choices": [{"message": {"content": "Hello."}, "finish_reason": "stop"}]})
        .to_string();
    let (outcome, events) = case.prompt(&[cut, whole]).await;
    assert_eq!(
        (outcome, results(&events)),
        (Ok(()), vec![("bash", "ran\n", false), ("write", CUT_CALL, true)])
    );
    let text = |delta: &str| Event::Text { delta: delta.into() };
    assert!(events.ends_with(&[Event::NewMessage, text("Hello.")]), "{events:?}");

    let (outcome, events) = case.prompt(&[calls(&[("bash", r#"{"command":"true"}"#)], "")]).await;
    assert!(outcome.unwrap_err().contains("before it was complete") && results(&events).is_empty());
}

#[tokio::test]
async fn a_request_for_a_summary_is_marked_and_runs_no_tool() {
    // The server reports no usage, so the size of the request decides.
    let mut case =
        start(Settings { context_window: Some(100), ..Settings::default() }).await.unwrap();
    let echo = |text: &str| {
        calls(&[("bash", &json!({"command": format!("echo {text}")}).to_string())], "stop")
    };
    let (outcome, events) = case
        .prompt(&[echo("work"), echo("stray"), says("Summary.", "stop"), says("Done.", "stop")])
        .await;
    assert_eq!((outcome, results(&events)), (Ok(()), vec![("bash", "work\n", false)]));
    assert!(
        events.ends_with(&[Event::Compacted, Event::Text { delta: "Done.".into() }]),
        "{events:?}"
    );
    let script = case.script.lock().unwrap();
    let asked = script
        .requests
        .iter()
        .map(|(purpose, body)| json!([purpose, body["tool_choice"], body["tools"].is_array()]));
    assert_eq!(
        Value::from_iter(asked),
        json!([
            ["work", null, true],
            ["compaction", "none", true],
            ["compaction", null, false],
            ["work", null, true]
        ])
    );
}
