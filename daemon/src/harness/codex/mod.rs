//! Codex, through `codex app-server`: JSON-RPC, one message a line.

mod interface;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use cavvy_wire::json::{content_text, list, string};
use cavvy_wire::screen::URL_INPUT;
use cavvy_wire::{NativeCall, Wire};
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use super::descriptor::{Harness, NPM_ARCH, NativeOption, Package, UnreportedCall};
use super::driver::{DriverIo, HarnessDriver};
use super::generated_file::GeneratedFile;
use super::instructions::{self, Instructions};
use super::mcp_server::START_LIMIT;
use super::tool_mapper::NativeToolKind;
use super::{
    Fault, McpServer, Order, REPLY_TIMEOUT_MS, Report, RuntimeConfig, StartSpec, strings,
    with_owned_names,
};
use crate::gateway::RuntimeConventions;

pub(super) fn descriptor() -> Harness {
    let target = format!("{}-unknown-linux-musl", std::env::consts::ARCH);
    Harness {
        package: Package {
            name: "@openai/codex".into(),
            version: "0.177.3".into(),
            native: vec![format!("@openai/codex-linux-{NPM_ARCH}/vendor/{target}/bin/codex")],
            bundle_marker: Some("codex-package.json".into()),
            companions: strings(&["codex-code-mode-host"]),
            ..Package::default()
        },
        default_model: "openai/gpt-5.5".into(),
        preferred_model: super::instructions::codex::preferred_model,
        state_folders: strings(&[".agents/skills", ".codex/skills"]),
        // No tool can be disabled, because it does everything through one shell.
        disable_tools: Vec::new(),
        provider_tools: strings(&["web_search", URL_INPUT]),
        tools: with_owned_names([
            ("exec_command", NativeToolKind::Shell("cmd".into())),
            ("write_stdin", NativeToolKind::Stdin),
            ("apply_patch", NativeToolKind::Patch),
            ("view_image", NativeToolKind::File("read".into())),
            ("read_mcp_resource", NativeToolKind::Plain("read_mcp_resource".into())),
            ("update_plan", NativeToolKind::Inert),
            ("list_agent_models", NativeToolKind::Inert),
            ("request_user_input", NativeToolKind::Inert),
            ("list_mcp_resources", NativeToolKind::Inert),
            ("list_mcp_resource_templates", NativeToolKind::Inert),
            ("exec", NativeToolKind::Script),
            ("wait", NativeToolKind::Wait),
            ("wait_agent", NativeToolKind::Wait),
            ("sleep", NativeToolKind::Wait),
        ]),
        native_options: vec![
            NativeOption::new(
                "reasoning_effort",
                &["none", "minimal", "low", "medium", "high", "xhigh", "max"],
            ),
            NativeOption::new("reasoning_summary", &["auto", "concise", "detailed", "none"]),
            NativeOption::new("verbosity", &["low", "medium", "high"]),
            NativeOption::new("context_window", &[]),
        ],
        conversation_folder: ".codex/sessions".into(),
        home_folder: Some(".codex".into()),
        wire: Some(Wire::Responses),
        conventions: Arc::new(RuntimeConventions {
            request_headers: strings(&[
                "originator",
                "session-id",
                "thread-id",
                "x-openai-subagent",
                "x-openai-internal-codex-responses-lite",
                "x-codex-*",
            ]),
            response_headers: strings(&["x-codex-turn-state"]),
            compaction_header: Some("x-codex-turn-metadata".into()),
            compaction_key: Some("request_kind".into()),
            subagent_header: Some("x-openai-subagent".into()),
            cannot_compact: false,
            call_id_key: Some("callId".into()),
        }),
        unreported_call: Some(unreported_call),
        interface: Some(interface::drive),
        ..Harness::new("codex", Codex)
    }
}

#[derive(Debug)]
struct Codex;

impl HarnessDriver for Codex {
    fn gather(&self, found: &mut Instructions) {
        instructions::codex::gather(found);
    }

    fn start_spec(&self, setup: &RuntimeConfig, _conversation: Option<&str>) -> StartSpec {
        start_spec(setup)
    }

    fn drive(&self, io: DriverIo) -> BoxFuture<'static, Result<(), Fault>> {
        Box::pin(drive(io))
    }

    fn holds_conversation(&self, file: &str, id: &str) -> bool {
        file.contains(id)
    }
}

/// The gateway owns retries and timeouts, so codex's own are off. With approvals set to `never`,
/// it would refuse commands such as `rm -f`, and report nothing. It asks instead, and is told yes.
const FIXED_CONFIG: &str = r#"
model_provider = "cavvy"
approval_policy = "on-request"
sandbox_mode = "danger-full-access"
analytics.enabled = false
check_for_update_on_startup = false
tui.show_tooltips = false
agents.enabled = false
skills.bundled.enabled = false

[model_providers.cavvy]
name = "cavvy"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0

[features]
plugins = false
skill_mcp_dependency_install = false
apps = false
goals = false
model_catalog_lookup = false
unbounded_connection_retries = false
instant_interrupt = false
"#;

/// The window that it takes a model to have. It stays below this by choice with its own larger
/// models, whose input costs more from there on.
const USUAL_WINDOW: u64 = 272_000;

fn start_spec(setup: &RuntimeConfig) -> StartSpec {
    let mut config: Value = toml::from_str(FIXED_CONFIG).expect("a test parses it");
    super::instructions::codex::configure(&setup.sources, &setup.home, &mut config);
    config["model"] = json!(setup.model);
    config["model_providers"]["cavvy"]["base_url"] = json!(format!("{}/v1", setup.gateway()));
    config["web_search"] = json!(if setup.searches_the_web() { "live" } else { "disabled" });
    // Without an entry for this exact path, codex trusts it and runs its MCP servers.
    config["projects"][&setup.cwd]["trust_level"] = json!("untrusted");
    // A shell in a terminal keeps its aliases and its folder from one input to the next, and other
    // programs read no shell lines at all, so a rule cannot tell what an input will do.
    config["features"]["unified_exec_tty"] =
        json!(!(setup.rules_on_calls || setup.rules_on_results));
    if let Some(window) = setup.window().filter(|window| *window < USUAL_WINDOW) {
        config["model_context_window"] = json!(window);
    }
    for (name, value) in &setup.native_options {
        config[format!("model_{name}")] =
            setup.number(name).map_or_else(|| json!(value), Value::from);
    }
    for (name, McpServer { command, args, env, .. }) in setup.servers() {
        let limit = START_LIMIT.as_secs();
        config["mcp_servers"][name] = eager_server(
            json!({"command": command, "args": args, "env": env, "startup_timeout_sec": limit}),
        );
    }
    config["model_providers"]["cavvy"]["stream_idle_timeout_ms"] = json!(REPLY_TIMEOUT_MS);
    for (name, url) in setup.gateway_servers() {
        config["mcp_servers"][name] = eager_server(
            json!({"url": url, "required": true, "tool_timeout_sec": REPLY_TIMEOUT_MS / 1000}),
        );
    }
    // In code mode it offers none of the provider's tools.
    let is_direct = setup.direct_tools || setup.searches_the_web() || !is_openais(&setup.model);
    let generated_file = is_direct.then(|| {
        let file = format!("{}/.codex/catalog.json", setup.home);
        config["model_catalog_json"] = json!(file);
        GeneratedFile { args: &["debug", "models", "--bundled"], file, convert: direct_catalog }
    });
    let config = toml::to_string(&config).expect("it has only strings, numbers and tables");
    let instructions = setup.instructions.clone();
    StartSpec {
        read_only: Vec::new(),
        generated_file,
        args: vec!["app-server".into()],
        env: vec![("CODEX_HOME".into(), format!("{}/.codex", setup.home))],
        files: with_owned_names([
            (".codex/config.toml", config),
            (".codex/AGENTS.md", instructions),
        ]),
    }
}

/// An MCP server whose tools are offered without a search, and need no approval.
fn eager_server(mut server: Value) -> Value {
    server["default_tools_approval_mode"] = json!("approve");
    server["omit_tools_from"] = json!(["deferred", "code_mode"]);
    server
}

/// Whether a name is of the kind that codex has entries for.
fn is_openais(model: &str) -> bool {
    let name = model.rsplit('/').next().unwrap_or(model);
    ["gpt-", "codex-"].iter().any(|start| name.starts_with(start)) && !name.starts_with("gpt-oss")
}

/// What codex's instructions say that holds only for OpenAI's models, and what replaces it.
const OPENAI_ONLY: [(&str, &str); 3] = [
    (" based on GPT-5", ""),
    (" You use `multi_tool_use.parallel` for that parallelism, and only that.", ""),
    (
        "You have two channels",
        "Text beside a tool call is `commentary`, and text without one is `final`. These are your two channels",
    ),
];

/// An entry for another maker's model, to which codex would offer no `apply_patch`. It is made from
/// that of one of its own that has no code mode.
fn foreign_entry(models: &[Value], setup: &RuntimeConfig) -> Option<Value> {
    let mut entry = models.iter().find(|model| model["tool_mode"].is_null())?.as_object()?.clone();
    let instructions = string(entry.get("base_instructions")?);
    let instructions =
        OPENAI_ONLY.iter().fold(instructions, |text, (old, new)| text.replace(old, new));
    let own = json!({
        "slug": setup.model,
        "display_name": setup.model,
        "base_instructions": instructions,
        "model_messages": null,
        "upgrade": null,
        "default_reasoning_level": null,
        "default_reasoning_summary": "auto",
        "support_verbosity": false,
        "supports_image_detail_original": false,
        "web_search_tool_type": "text",
        "context_window": setup.context_window.or(entry.get("context_window")?.as_u64()),
        "max_context_window": null,
    });
    entry.extend(own.as_object()?.clone());
    Some(entry.into())
}

/// codex's own entries for the model, changed so that it calls each tool by itself. In code mode
/// the gateway would see only a script.
fn direct_catalog(bundled: &str, setup: &RuntimeConfig) -> Option<String> {
    let mut models = std::mem::take(
        serde_json::from_str::<Value>(bundled).ok()?.get_mut("models")?.as_array_mut()?,
    );
    if !is_openais(&setup.model) {
        models.extend(foreign_entry(&models, setup));
    }
    // codex matches names loosely, and wants at least one entry.
    let mut is_first = true;
    models.retain(|model| {
        std::mem::take(&mut is_first) || setup.model.contains(&string(&model["slug"]))
    });
    let direct = json!({
        "tool_mode": "direct",
        "use_responses_lite": false,
        "supports_search_tool": false,
        "experimental_supported_tools": [],
    });
    for model in &mut models {
        model.as_object_mut()?.extend(direct.as_object()?.clone());
    }
    Some(json!({"models": models}).to_string())
}

/// Gives the answer, which the interface needs too.
async fn initialize(io: &mut DriverIo) -> Result<Value, Fault> {
    let client = json!({
        "clientInfo": {"name": "cavvy", "version": env!("CARGO_PKG_VERSION")},
        "capabilities": {"experimentalApi": io.setup.interface},
    });
    let answer = call(io, &mut ServerStarts::default(), "initialize", client).await?;
    io.send(&json!({"method": "initialized"})).await?;
    Ok(answer)
}

/// Starts or resumes the thread.
async fn open(io: &mut DriverIo) -> Result<Thread, Fault> {
    let mut servers = ServerStarts::default();
    let mut params = json!({"cwd": io.setup.cwd, "model": io.setup.model});
    let opened = match io.conversation.clone() {
        None => call(io, &mut servers, "thread/start", params).await?,
        Some(id) => {
            params["threadId"] = json!(id);
            params["excludeTurns"] = json!(true);
            call(io, &mut servers, "thread/resume", params).await?
        }
    };
    let thread = Thread::new(string(&opened["thread"]["id"]));
    io.report([Report::Conversation(thread.id.clone())]).await;
    servers.wait(io).await?;
    Ok(thread)
}

/// Without this, codex tells the model that it has the network.
fn sandbox_policy(setup: &RuntimeConfig) -> Value {
    let network = if setup.network { "enabled" } else { "restricted" };
    json!({"type": "externalSandbox", "networkAccess": network})
}

/// The request for an order that does not come from the interface.
fn order_request(order: Order, thread: &str, id: Value) -> Option<Value> {
    let (method, params) = match order {
        Order::Prompt(prompt) => {
            ("turn/start", json!({"threadId": thread, "input": input(&prompt)}))
        }
        Order::Compact => ("thread/compact/start", json!({"threadId": thread})),
        Order::Typed { .. } => return None,
    };
    Some(json!({"id": id, "method": method, "params": params}))
}

async fn drive(mut io: DriverIo) -> Result<(), Fault> {
    initialize(&mut io).await?;
    let mut thread = open(&mut io).await?;
    // It holds for later turns too, and giving it again would cost each some milliseconds.
    let mut policy = Some(sandbox_policy(&io.setup));
    let mut was_prompted = false;
    for id in 1u64.. {
        tokio::select! {
            order = io.prompts.recv() => {
                let request = order.and_then(|order| order_request(order, &thread.id, id.into()));
                let Some(mut request) = request else { break };
                if let Some(policy) = policy.as_ref().filter(|_| request["method"] == "turn/start") {
                    was_prompted = true;
                    request["params"]["sandboxPolicy"] = policy.clone();
                }
                io.send(&request).await?;
            }
            message = io.stdout.json() => {
                let message = message?;
                policy.take_if(|_| was_prompted && message["method"] == "turn/completed");
                if !answer_request(&mut io, &message).await? {
                    io.report(thread.translate(&message)).await;
                }
            }
        }
    }
    Ok(())
}

/// A prompt as the `input` of a turn.
fn input(prompt: &crate::request::Prompt) -> Value {
    let images = prompt.images.iter().map(|image| json!({"type": "image", "url": image.url()}));
    images.chain([json!({"type": "text", "text": prompt.text})]).collect()
}

/// How the start of each configured MCP server has ended.
#[derive(Default)]
struct ServerStarts(HashMap<String, Result<(), String>>);

impl ServerStarts {
    fn note(&mut self, setup: &RuntimeConfig, message: &Value) {
        let (params, name) = (&message["params"], string(&message["params"]["name"]));
        if message["method"] == "mcpServer/startupStatus/updated"
            && params["status"] != "starting"
            && setup.mcp_servers.contains_key(&name)
        {
            // Its messages are chains of causes, with the names of its own types in the middle.
            let error = string(&params["error"]);
            let cause = error.lines().next().and_then(|line| line.rsplit(": ").next());
            let failure = (params["status"] != "ready").then(|| cause.unwrap_or_default().into());
            self.0.insert(name, failure.map_or(Ok(()), Err));
        }
    }

    /// codex itself waits only for a server that is `required`, and gives up if that one fails.
    async fn wait(mut self, io: &mut DriverIo) -> Result<(), Fault> {
        let deadline = tokio::time::Instant::now() + START_LIMIT;
        while self.0.len() < io.setup.mcp_servers.len()
            && let Ok(message) = tokio::time::timeout_at(deadline, io.stdout.json()).await
        {
            let message = message?;
            answer_request(io, &message).await?;
            self.note(&io.setup, &message);
        }
        for name in io.setup.mcp_servers.keys() {
            let late = || Err(format!("it listed no tools in {START_LIMIT:?}"));
            if let Err(reason) = self.0.remove(name).unwrap_or_else(late) {
                io.report_failed_server(name, &reason).await;
            }
        }
        Ok(())
    }
}

/// Makes a request while nothing else is going on.
async fn call(
    io: &mut DriverIo,
    servers: &mut ServerStarts,
    method: &str,
    params: Value,
) -> Result<Value, Fault> {
    io.send(&json!({"id": method, "method": method, "params": params})).await?;
    loop {
        let mut message = io.stdout.json().await?;
        servers.note(&io.setup, &message);
        if answer_request(io, &message).await? || message["id"] != method {
            continue;
        }
        return match message["error"]["message"].as_str() {
            None => Ok(message["result"].take()),
            Some(error) if error.contains("no rollout found") => Err(Fault::MissingConversation),
            Some(error) => Err(Fault::Other(format!("refused {method}: {error}"))),
        };
    }
}

/// Answers a request of codex's own, which would block the turn. The sandbox is the boundary, so
/// whatever it wants to run, it may.
async fn answer_request(io: &mut DriverIo, message: &Value) -> Result<bool, Fault> {
    let is_request = !message["method"].is_null() && !message["id"].is_null();
    if is_request {
        let answer = if is_approval(message) {
            json!({"id": message["id"], "result": {"decision": "accept"}})
        } else {
            let error =
                json!({"code": -32601, "message": "no one is here to answer; decide by yourself"});
            json!({"id": message["id"], "error": error})
        };
        io.send(&answer).await?;
    }
    Ok(is_request)
}

fn is_approval(message: &Value) -> bool {
    matches!(
        message["method"].as_str(),
        Some("item/commandExecution/requestApproval" | "item/fileChange/requestApproval")
    )
}

/// Turns the notifications of one codex thread, which is its word for a conversation, into reports.
pub(super) struct Thread {
    id: String,
    /// The open items whose text came as deltas. Others have it only when they complete.
    streamed: HashSet<String>,
}

/// Codex streams one item at a time, so more than this means that it never completes them.
const MAX_STREAMED: usize = 256;

impl Thread {
    pub(super) fn new(id: String) -> Self {
        Self { id, streamed: HashSet::new() }
    }

    pub(super) fn translate(&mut self, message: &Value) -> Vec<Report> {
        if let Some(error) = message["error"]["message"].as_str() {
            return vec![Report::Finished(Err(error.into()))];
        }
        let params = &message["params"];
        if params["threadId"] != *self.id {
            return Vec::new();
        }
        let item = &params["item"];
        let report = match message["method"].as_str().unwrap_or_default() {
            "item/agentMessage/delta" => Some(Report::Text(self.delta(params))),
            "item/reasoning/summaryTextDelta" | "item/reasoning/textDelta" => {
                Some(Report::Reasoning(self.delta(params)))
            }
            "item/started" if item["type"] == "agentMessage" => Some(Report::NewMessage),
            "item/started" => tool_call(item),
            "item/completed" => return self.completed(item),
            "turn/completed" => Some(Report::Finished(outcome(&params["turn"]))),
            _ => None,
        };
        report.into_iter().collect()
    }

    fn delta(&mut self, params: &Value) -> String {
        if self.streamed.len() >= MAX_STREAMED {
            self.streamed.clear();
        }
        self.streamed
            .insert(crate::text::head(params["itemId"].as_str().unwrap_or_default(), 256).into());
        string(&params["delta"])
    }

    fn completed(&mut self, item: &Value) -> Vec<Report> {
        let id = string(&item["id"]);
        if self.streamed.remove(&id) {
            return Vec::new();
        }
        let output = match item["type"].as_str().unwrap_or_default() {
            "agentMessage" => return vec![Report::NewMessage, Report::Text(string(&item["text"]))],
            "reasoning" => {
                return list(&item["summary"]).map(string).map(Report::Reasoning).collect();
            }
            "contextCompaction" => return vec![Report::Compacted],
            "commandExecution" => string(&item["aggregatedOutput"]),
            "fileChange" => string(&item["status"]),
            "mcpToolCall" if item["error"].is_null() => content_text(&item["result"]["content"]),
            "mcpToolCall" => string(&item["error"]["message"]),
            "webSearch" => string(&item["query"]),
            "imageView" => String::new(),
            _ => return Vec::new(),
        };
        let is_error = matches!(item["status"].as_str(), Some("failed" | "declined"));
        // A command that could not be started has no exit code, or a negative one.
        let failed = is_error && item["exitCode"].as_u64().is_none();
        vec![Report::ToolResult { id, output, is_error, failed }]
    }
}

fn tool_call(item: &Value) -> Option<Report> {
    let call =
        |name: &str, native: &str, input| Report::tool_call(&item["id"], name, native, input);
    Some(match item["type"].as_str()? {
        "commandExecution" => {
            let command = unwrap_shell(&string(&item["command"]));
            call("bash", "exec_command", json!({"command": command}))
        }
        "fileChange" => {
            let input = json!({"path": item["changes"][0]["path"], "changes": item["changes"]});
            call("edit", "apply_patch", input)
        }
        "imageView" => call("read", "view_image", json!({"path": item["path"]})),
        "webSearch" => call("web", "web_search", json!({"query": item["query"]})),
        "mcpToolCall" => {
            let name = format!("mcp__{}__{}", string(&item["server"]), string(&item["tool"]));
            call(&name, &name, item["arguments"].clone())
        }
        _ => return None,
    })
}

/// codex reports no input to a terminal, no script, no call that it refuses or cannot parse, and no
/// patch or picture that it cannot use. Only the text of the result tells how such a call went.
fn unreported_call(call: &NativeCall, result: &str) -> UnreportedCall {
    let begins = |starts: &[&str]| starts.iter().any(|start| result.starts_with(start));
    let head = result.split_once("\nOutput:").map_or(result, |(head, _)| head);
    let exit = head.lines().find_map(|line| line.strip_prefix("Process exited with code "));
    let is_error = match call.name.as_str() {
        _ if begins(&["unsupported ", "failed to parse"]) => true,
        "exec" | "wait" => head.contains("Script failed") || !head.contains("Script "),
        "exec_command" | "write_stdin" | "apply_patch" => {
            !begins(&["Chunk ID", "Wall time", "Exit code: 0"]) || exit.is_some_and(|it| it != "0")
        }
        "view_image" => !result.contains("input_image"),
        _ => false,
    };
    match call.name.as_str() {
        _ if is_error => UnreportedCall::Failed,
        // What a script runs is reported call by call.
        "exec" if !call.arguments.contains("write_stdin") => UnreportedCall::Covered,
        _ => UnreportedCall::Succeeded,
    }
}

/// Codex reports `/bin/bash -lc 'LINE'` where the model wrote `LINE`.
fn unwrap_shell(command: &str) -> String {
    match shlex::split(command).as_deref() {
        Some([shell, flag, line])
            if shell.ends_with("sh") && matches!(flag.as_str(), "-c" | "-lc") =>
        {
            line.clone()
        }
        _ => command.into(),
    }
}

fn outcome(turn: &Value) -> Result<(), String> {
    match (turn["status"].as_str(), turn["error"]["message"].as_str()) {
        (Some("completed"), _) => Ok(()),
        (_, Some(error)) => Err(error.into()),
        (status, None) => Err(format!("its turn ended as {}", status.unwrap_or("nothing"))),
    }
}
