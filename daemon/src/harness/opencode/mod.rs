//! opencode, through `opencode serve`: HTTP requests in, server-sent events out.

mod config;
mod events;
mod interface;

use std::sync::Arc;

use bytes::Bytes;
use cavvy_sandbox::Control;
use cavvy_wire::json::string;
use cavvy_wire::screen::URL_INPUT;
use futures_util::future::BoxFuture;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HOST};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

pub(super) use self::events::EventTranslator;
use super::descriptor::{FlatHistory, Harness, NPM_ARCH, NativeOption, Package};
use super::driver::{DriverIo, HarnessDriver};
use super::instructions::{self, Instructions};
use super::lines::LineSplitter;
use super::tool_mapper::NativeToolKind;
use super::{Fault, Order, Report, RuntimeConfig, StartSpec, lines, strings, with_owned_names};
use crate::future::or_never;
use crate::gateway::RuntimeConventions;
use crate::text;

pub(super) fn descriptor() -> Harness {
    let program = |variant| format!("opencode-linux-{NPM_ARCH}{variant}/bin/opencode");
    let native = has_avx2().then(|| program("")).into_iter().chain([program("-baseline")]);
    Harness {
        package: Package {
            name: "opencode-ai".into(),
            version: VERSION.into(),
            native: native.collect(),
            needs_ripgrep: true,
            ..Package::default()
        },
        default_model: "openai/gpt-5.5".into(),
        preferred_model: super::instructions::opencode::preferred_model,
        disable_tools: strings(&[
            "bash",
            "read",
            "write",
            "edit",
            "glob",
            "grep",
            "web",
            "agent",
            "todowrite",
        ]),
        provider_tools: strings(&[URL_INPUT]),
        tools: with_owned_names([
            ("apply_patch", NativeToolKind::Patch),
            ("task", NativeToolKind::Plain("agent".into())),
            ("websearch", NativeToolKind::Plain("web".into())),
            ("webfetch", NativeToolKind::Plain("web".into())),
            ("todowrite", NativeToolKind::Inert),
            ("question", NativeToolKind::Interface),
            ("skill", NativeToolKind::Inert),
            ("invalid", NativeToolKind::UnknownCall("tool".into())),
        ]),
        native_options: vec![
            NativeOption::new(
                "reasoning_effort",
                &["none", "minimal", "low", "medium", "high", "xhigh"],
            ),
            NativeOption::new("verbosity", &["low", "medium", "high"]),
            NativeOption::new("context_window", &[]),
            NativeOption::new("max_output_tokens", &[]),
        ],
        conversation_folder: config::CONVERSATION.into(),
        state_folders: [".cache", ".config", ".local/share", ".local/state"]
            .map(|base| format!("{base}/opencode"))
            .into_iter()
            .chain(strings(&[".agents/skills", ".claude/skills"]))
            .collect(),
        // It loads the plugins that these hold or name, whatever its switches say.
        masks: with_owned_names([
            (".opencode", String::new()),
            ("opencode.json", "{}\n".into()),
            ("opencode.jsonc", "{}\n".into()),
        ]),
        conventions: Arc::new(RuntimeConventions {
            request_headers: strings(&["x-session-id", "x-session-affinity"]),
            subagent_header: Some("x-parent-session-id".into()),
            ..RuntimeConventions::default()
        }),
        flat_history: Some(Arc::new(FlatHistory {
            start: "Here is the conversation so far:\n\n<conversation>\n".into(),
            end: "\n</conversation>".into(),
            user: "\n\n[User]: ".into(),
            call: "[Assistant tool call]: ".into(),
            result: "\n[Tool result]: ".into(),
            error: "\n[Tool error]: ".into(),
            after_result: strings(&[
                "\n[Assistant",
                "\n\n[Assistant",
                "\n\n[User]: ",
                "\n[Attached ",
                "\n[truncated]",
            ]),
            unknown_call: r#"invalid({"tool":""#.into(),
            cleared_result: "[Old tool result content cleared]".into(),
            kept_units: 2000,
        })),
        interface: Some(interface::run),
        ..Harness::new("opencode", Opencode)
    }
}

#[derive(Debug)]
struct Opencode;

impl HarnessDriver for Opencode {
    fn gather(&self, found: &mut Instructions) {
        instructions::opencode::gather(found);
    }

    fn start_spec(&self, setup: &RuntimeConfig, _conversation: Option<&str>) -> StartSpec {
        config::start_spec(setup)
    }

    fn drive(&self, io: DriverIo) -> BoxFuture<'static, Result<(), Fault>> {
        Box::pin(drive(io))
    }

    fn holds_conversation(&self, file: &str, _id: &str) -> bool {
        file == config::DATABASE
    }
}

const VERSION: &str = "1.19.5";
/// Its port on the sandbox's loopback. Commands there can reach it too, which gives them nothing
/// that they do not have.
const PORT: u16 = 47802;
const MAX_REPLY: usize = 1 << 20;

fn has_avx2() -> bool {
    #[cfg(target_arch = "x86_64")]
    return std::arch::is_x86_feature_detected!("avx2");
    #[cfg(not(target_arch = "x86_64"))]
    true
}

async fn drive(mut io: DriverIo) -> Result<(), Fault> {
    await_greeting(&mut io).await?;
    run_session(io).await
}

async fn await_greeting(io: &mut DriverIo) -> Result<(), Fault> {
    let greeting = io.stdout.text().await?;
    let mut line = greeting.clone();
    for _ in 0..MAX_GREETING_LINES {
        if line.contains("listening on") {
            return Ok(());
        }
        line = io.stdout.text().await?;
    }
    Err(Fault::Other(format!(
        "printed something other than its address: {}",
        text::sample(&greeting)
    )))
}

/// It may warn of a thing or two before it says that it listens.
const MAX_GREETING_LINES: usize = 20;

async fn run_session(mut io: DriverIo) -> Result<(), Fault> {
    let mut stream = Stream::subscribe(&io.sandbox).await?;
    let session = match &io.conversation {
        Some(id) => call(&io.sandbox, Method::GET, &format!("/session/{id}"), None).await?,
        None => call(&io.sandbox, Method::POST, "/session", Some(json!({}))).await?,
    };
    let id = string(&session["id"]);
    let prompt_path = format!("/session/{id}/prompt_async");
    let (messages_path, mut has_history) =
        (format!("/session/{id}/message"), io.conversation.is_some());
    let summary_path = format!("/session/{id}/summarize");
    io.report([Report::Conversation(id.clone())]).await;
    report_failed_servers(&io).await?;

    let mut events = translator(&io.setup, id);
    // Without a model, it would go on with the conversation's last one.
    let model = json!({"providerID": config::provider_name(&io.setup), "modelID": io.setup.model});
    // This request is answered only when the summary is written, and events come meanwhile.
    let (sandbox, mut summarising) = (io.sandbox.clone(), None);
    loop {
        tokio::select! {
            prompt = io.prompts.recv() => {
                let Some(order) = prompt else { return Ok(()) };
                if std::mem::replace(&mut has_history, true) {
                    drop_unfinished_compaction(&sandbox, &messages_path).await?;
                }
                events.begin_turn();
                if let Order::Prompt(prompt) = order {
                    let body = json!({"model": model, "parts": parts(&prompt)});
                    call(&sandbox, Method::POST, &prompt_path, Some(body)).await?;
                } else {
                    summarising = Some(Box::pin(call(&sandbox, Method::POST, &summary_path, Some(model.clone()))));
                }
            }
            answer = or_never(summarising.as_mut()) => {
                summarising = None;
                answer?;
            }
            event = stream.next() => io.report(events.translate(&event?)).await,
            line = io.stdout.text() => drop(line?),
        }
    }
}

fn translator(setup: &RuntimeConfig, session: String) -> EventTranslator {
    let servers = setup.mcp_servers.keys().chain(&setup.http_servers).cloned();
    EventTranslator::new(session, servers.chain([super::HOST_SERVER.into()]).collect())
}

/// A prompt as the parts of a message.
fn parts(prompt: &crate::request::Prompt) -> Value {
    let images = prompt.images.iter();
    let images = images.map(|it| json!({"type": "file", "mime": it.media_type, "url": it.url()}));
    images.chain([json!({"type": "text", "text": prompt.text})]).collect()
}

/// It answers once each MCP server has started or failed.
async fn report_failed_servers(io: &DriverIo) -> Result<(), Fault> {
    if io.setup.mcp_servers.is_empty() {
        return Ok(());
    }
    let states = call(&io.sandbox, Method::GET, "/mcp", None).await?;
    for name in io.setup.mcp_servers.keys().filter(|name| states[name]["status"] != "connected") {
        io.report_failed_server(name, &string(&states[name]["error"])).await;
    }
    Ok(())
}

/// Removes the two messages of a compaction that failed or was stopped. opencode would take it up
/// again at the next prompt, and count the summary as the answer to that.
async fn drop_unfinished_compaction(sandbox: &Control, messages: &str) -> Result<(), Fault> {
    for _ in 0..2 {
        // A message that is too long to read is neither of them.
        let last = call(sandbox, Method::GET, &format!("{messages}?limit=1"), None).await;
        let last = last.unwrap_or_default();
        let (info, part) = (&last[0]["info"], &last[0]["parts"][0]);
        if part["type"] != "compaction" && !(info["summary"] == true && info["finish"].is_null()) {
            break;
        }
        call(sandbox, Method::DELETE, &format!("{messages}/{}", string(&info["id"])), None).await?;
    }
    Ok(())
}

struct Stream {
    body: Incoming,
    splitter: LineSplitter,
}

impl Stream {
    async fn subscribe(sandbox: &Control) -> Result<Self, Fault> {
        let body = send(sandbox, Method::GET, "/event", None).await?.into_body();
        let mut stream = Self { body, splitter: LineSplitter::default() };
        // The first event says that the subscription is in place.
        stream.next().await?;
        Ok(stream)
    }

    /// Cancel-safe.
    async fn next(&mut self) -> Result<Value, Fault> {
        loop {
            // Each of its events has its data on one line.
            while let Some(line) = self.splitter.line()? {
                if let Some(data) = line.strip_prefix("data:") {
                    return lines::parse(data);
                }
            }
            let frame = self.body.frame().await.and_then(Result::ok).ok_or(Fault::Closed)?;
            self.splitter.push(frame.data_ref().map_or(&[], |bytes| bytes));
        }
    }
}

async fn call(
    sandbox: &Control,
    method: Method,
    path: &str,
    body: Option<Value>,
) -> Result<Value, Fault> {
    let (head, body) = send(sandbox, method, path, body).await?.into_parts();
    let body = match Limited::new(body, MAX_REPLY).collect().await {
        Ok(body) => body.to_bytes(),
        Err(error) if error.is::<LengthLimitError>() => {
            return Err(Fault::Other(format!("answered {path} with more than 1 MiB")));
        }
        Err(_) => return Err(Fault::Closed),
    };
    match head.status {
        StatusCode::NOT_FOUND => Err(Fault::MissingConversation),
        status if status.is_success() => Ok(serde_json::from_slice(&body).unwrap_or_default()),
        status => Err(Fault::Other(format!(
            "answered {path} with {status}: {}",
            text::sample(&String::from_utf8_lossy(&body))
        ))),
    }
}

async fn send(
    sandbox: &Control,
    method: Method,
    path: &str,
    body: Option<Value>,
) -> Result<Response<Incoming>, Fault> {
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(HOST, format!("127.0.0.1:{PORT}"))
        .header(CONTENT_TYPE, "application/json")
        .body(Full::new(body.map_or_else(Bytes::new, |body| body.to_string().into())))
        .map_err(|_| {
            Fault::Other(format!("gave a session id that makes no path: {}", text::sample(path)))
        })?;
    let socket = sandbox.connect(PORT).await.map_err(|_| Fault::Closed)?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(socket))
        .await
        .map_err(|_| Fault::Closed)?;
    // It ends when the response is dropped, or with the sandbox.
    tokio::spawn(connection);
    sender.send_request(request).await.map_err(|_| Fault::Closed)
}
