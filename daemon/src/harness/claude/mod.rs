//! Claude Code, through `claude -p` with a JSON message on each line in both directions.

mod background;
mod interface;

use std::sync::Arc;

use cavvy_wire::Wire;
use cavvy_wire::json::{content_text, list, string};
use cavvy_wire::screen::URL_INPUT;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use self::background::Background;
use super::descriptor::{Harness, NPM_ARCH, NativeOption, Package};
use super::driver::{DriverIo, HarnessDriver};
use super::instructions::claude::NO_PROJECT;
use super::instructions::{self, Instructions};
use super::mcp_server::START_LIMIT;
use super::tool_mapper::NativeToolKind;
use super::{
    DUMMY_KEY, Fault, Order, REPLY_TIMEOUT_MS, Report, RuntimeConfig, StartSpec, USUAL_OUTPUT,
    strings, with_owned_names, with_path,
};
use crate::gateway::{EXTENDED_CONTEXT, RuntimeConventions};

pub(super) fn descriptor() -> Harness {
    Harness {
        package: Package {
            name: "@anthropic-ai/claude-code".into(),
            version: "2.1.358".into(),
            native: vec![format!("@anthropic-ai/claude-code-linux-{NPM_ARCH}/claude")],
            ..Package::default()
        },
        default_model: "anthropic/claude-sonnet-5-5".into(),
        preferred_model: super::instructions::claude::preferred_model,
        state_folders: strings(&super::instructions::claude::FOLDERS),
        disable_tools: strings(&["bash", "read", "write", "edit", "glob", "grep", "web", "agent"]),
        provider_tools: strings(&["web_search", URL_INPUT]),
        tools: with_owned_names([
            ("task", NativeToolKind::Plain("agent".into())),
            ("websearch", NativeToolKind::Plain("web".into())),
            ("webfetch", NativeToolKind::Plain("web".into())),
            ("notebookedit", NativeToolKind::File("edit".into())),
            ("taskstop", NativeToolKind::Inert),
            ("taskoutput", NativeToolKind::Wait),
            ("bashoutput", NativeToolKind::Wait),
        ])
        .into_iter()
        .chain(interface::TOOLS.map(|name| (name.to_lowercase(), NativeToolKind::Interface)))
        .collect(),
        native_options: vec![
            NativeOption::new("reasoning_effort", &["low", "medium", "high", "xhigh", "max"]),
            NativeOption::new("max_output_tokens", &[]),
            NativeOption::new("context_window", &[]),
        ],
        conversation_folder: ".claude/projects".into(),
        home_folder: Some(".claude".into()),
        wire: Some(Wire::Messages),
        conventions: Arc::new(RuntimeConventions {
            request_headers: strings(&["x-claude-code-session-id"]),
            compaction_header: Some("x-claude-code-compaction".into()),
            subagent_header: Some("x-claude-code-agent-id".into()),
            call_id_key: Some("claudecode/toolUseId".into()),
            ..RuntimeConventions::default()
        }),
        stores_late: true,
        interface: Some(interface::run),
        ..Harness::new("claude", ClaudeCode)
    }
}

#[derive(Debug)]
struct ClaudeCode;

impl HarnessDriver for ClaudeCode {
    fn gather(&self, found: &mut Instructions) {
        instructions::claude::gather(found);
    }

    fn start_spec(&self, setup: &RuntimeConfig, conversation: Option<&str>) -> StartSpec {
        start_spec(setup, conversation)
    }

    fn drive(&self, io: DriverIo) -> BoxFuture<'static, Result<(), Fault>> {
        Box::pin(drive(io))
    }

    fn holds_conversation(&self, file: &str, id: &str) -> bool {
        file.strip_suffix(".jsonl") == Some(id)
    }
}

/// The tools that are offered, by our name and by Claude Code's.
const TOOLS: [(&str, &str); 12] = [
    ("bash", "Bash"),
    ("read", "Read"),
    ("write", "Write"),
    ("edit", "Edit"),
    ("glob", "Glob"),
    ("grep", "Grep"),
    ("agent", "Agent"),
    ("web", "WebSearch"),
    ("web", "WebFetch"),
    ("edit", "NotebookEdit"),
    ("TaskStop", "TaskStop"),
    ("skill", "Skill"),
];

const FLAGS: [&str; 10] = [
    "--print",
    "--verbose",
    "--input-format=stream-json",
    "--output-format=stream-json",
    "--include-partial-messages",
    "--permission-mode=bypassPermissions",
    "--setting-sources=user,project,local",
    "--strict-mcp-config",
    // Otherwise it asks Anthropic about each host that it is to fetch from.
    r#"--settings={"skipWebFetchPreflight":true}"#,
    // Otherwise a resumed conversation keeps its first instructions.
    "--system-prompt-snapshot=off",
];

const SWITCHES: [(&str, &str); 9] = [
    // It refuses to bypass its permissions as root without this.
    ("IS_SANDBOX", "1"),
    ("ANTHROPIC_AUTH_TOKEN", DUMMY_KEY),
    ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    // A host tool that takes long would go on behind the turn's back.
    ("CLAUDE_CODE_DISABLE_MCP_TASK_BACKGROUND", "1"),
    // Only then does a request say that it is for a summary.
    ("CLAUDE_CODE_GATEWAY_HINT_HEADERS", "1"),
    // Otherwise it adds a count to each result, so that no two look the same to the loop guards.
    ("CLAUDE_CODE_TOTAL_TOKENS_REMINDER", "off"),
    // Its memory is kept beside the conversation, and would carry instructions over.
    ("CLAUDE_CODE_DISABLE_AUTO_MEMORY", "1"),
    // The gateway owns retries and timeouts.
    ("CLAUDE_CODE_DISABLE_NONSTREAMING_FALLBACK", "1"),
    ("CLAUDE_CODE_MAX_RETRIES", "0"),
];

/// The gateway serves one model, so side requests and sub-agents must use it too.
const MODEL_VARIABLES: [&str; 6] = [
    "ANTHROPIC_MODEL",
    "ANTHROPIC_DEFAULT_FABLE_MODEL",
    "ANTHROPIC_DEFAULT_HAIKU_MODEL",
    "ANTHROPIC_DEFAULT_SONNET_MODEL",
    "ANTHROPIC_DEFAULT_OPUS_MODEL",
    "CLAUDE_CODE_SUBAGENT_MODEL",
];

/// It compacts this many tokens before the room for its reply. A small window cannot spare them,
/// and is stated larger by as much.
const COMPACTION_MARGIN: u64 = 13_000;
const SMALL_WINDOW: u64 = 100_000;

fn start_spec(setup: &RuntimeConfig, conversation: Option<&str>) -> StartSpec {
    // Their output arrives as that of a file, which a rule on the results of `bash` would miss.
    let has_background = !(setup.rules_on_results || setup.disables("bash"));
    let is_offered = |(name, native): &&(&str, &str)| match *native {
        _ if setup.disables(name) => false,
        "WebSearch" => setup.searches_the_web(),
        "WebFetch" => setup.network,
        // Rules know neither its name nor its arguments.
        "NotebookEdit" => !setup.rules_on_calls,
        "TaskStop" => has_background,
        "Skill" => setup.sources.has_skills,
        _ => true,
    };
    let tools: Vec<_> = TOOLS.iter().filter(is_offered).map(|(_, native)| *native).collect();
    let mut args = strings(&FLAGS);
    args.push(format!("--tools={}", tools.join(",")));
    // Only this keeps a repository's settings from running hooks and moving the base URL.
    args.push(format!("--project-config-root={}/{NO_PROJECT}", setup.home));
    args.push(format!("--append-system-prompt-file={}/.claude/appended-prompt", setup.home));
    args.push(format!("--mcp-config={}/.claude/mcp.json", setup.home));
    args.extend(
        setup.native_options.get("reasoning_effort").map(|effort| format!("--effort={effort}")),
    );
    args.extend(conversation.map(|id| format!("--resume={id}")));

    let mut env = SWITCHES.map(|(name, value)| (name, value.to_owned())).to_vec();
    env.extend([
        ("CLAUDE_CONFIG_DIR", format!("{}/.claude", setup.home)),
        ("ANTHROPIC_BASE_URL", setup.gateway()),
        ("MCP_TIMEOUT", START_LIMIT.as_millis().to_string()),
        ("API_TIMEOUT_MS", REPLY_TIMEOUT_MS.to_string()),
        ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", REPLY_TIMEOUT_MS.to_string()),
    ]);
    // Its reminders of changed files would get round a rule on the results of `read`.
    env.extend(setup.rules_on_results.then(|| ("CLAUDE_CODE_DISABLE_ATTACHMENTS", "1".into())));
    let mut instructions = setup.instructions.clone();
    if has_background {
        // In the interface, the end of a background command starts a turn.
        instructions += if setup.interface { "" } else { background::NOTE };
    } else {
        env.push(("CLAUDE_CODE_DISABLE_BACKGROUND_TASKS", "1".into()));
    }
    // It takes the suffix off again before it sends the name.
    let suffix = if setup.extended_context { EXTENDED_CONTEXT } else { "" };
    env.extend(MODEL_VARIABLES.map(|name| (name, format!("{}{suffix}", setup.model))));
    if setup.number("max_output_tokens").is_some() || setup.output_limit() < USUAL_OUTPUT {
        env.push(("CLAUDE_CODE_MAX_OUTPUT_TOKENS", setup.output_limit().to_string()));
    }
    // It heeds this only for a model that it does not know.
    if let Some(window) = setup.window() {
        let margin = if window < SMALL_WINDOW { COMPACTION_MARGIN } else { 0 };
        env.push(("CLAUDE_CODE_MAX_CONTEXT_TOKENS", (window + margin).to_string()));
    }

    let mut mcp = json!({"mcpServers": {}});
    for (name, server) in setup.servers() {
        mcp["mcpServers"][name] = json!({"command": server.command, "args": server.args, "env": server.env, "alwaysLoad": true});
    }
    for (name, url) in setup.gateway_servers() {
        mcp["mcpServers"][name] =
            json!({"type": "http", "url": url, "timeout": REPLY_TIMEOUT_MS, "alwaysLoad": true});
    }
    let mut files = with_owned_names([
        (".claude/appended-prompt", instructions),
        (".claude/mcp.json", mcp.to_string()),
    ]);
    files.extend(setup.interface.then(|| interface::first_run_answers(setup)));
    StartSpec { args, env: with_owned_names(env), files, ..StartSpec::default() }
}

/// A prompt as the content of a user's message.
fn content(prompt: &crate::request::Prompt) -> Value {
    if prompt.images.is_empty() {
        return json!(prompt.text);
    }
    let images = prompt.images.iter().map(cavvy_wire::Image::block);
    images.chain([json!({"type": "text", "text": prompt.text})]).collect()
}

/// Whether a prompt begins with one of the user's or the repository's commands, and may be
/// interpreted. Each `@path` in it would then be read, with no call that a rule could judge.
fn calls_a_command(setup: &RuntimeConfig, prompt: &str) -> bool {
    let name = prompt.strip_prefix('/').and_then(|rest| rest.split(char::is_whitespace).next());
    name.is_some_and(|name| setup.sources.commands.contains(name))
        && (setup.attaches_files() || !prompt.contains('@'))
}

async fn drive(mut io: DriverIo) -> Result<(), Fault> {
    let (mut busy, mut knows_servers) = (false, false);
    let mut background = Background::default();
    // If it has exited already, its output says why.
    let _ = io.send(&Background::hooks()).await;
    loop {
        tokio::select! {
            prompt = io.prompts.recv() => {
                // `client_composed` keeps `/clear` and `@path` from being interpreted.
                let (prompt, is_plain) = match prompt {
                    Some(Order::Prompt(prompt)) => (prompt, true),
                    Some(Order::Compact) => ("/compact".to_owned().into(), false),
                    Some(Order::Typed { .. }) | None => break,
                };
                let is_plain = is_plain && !calls_a_command(&io.setup, &prompt.text);
                background.begin(&prompt.text);
                let message = json!({"role": "user", "content": content(&prompt)});
                io.send(&json!({"type": "user", "message": message, "client_composed": is_plain})).await?;
                busy = true;
            }
            message = io.stdout.json() => {
                let message = message?;
                if let Some(answer) = background.answer(&message) {
                    io.send(&answer).await?;
                }
                let reports = translate(&message)?;
                if !busy || background::is_unasked(&message) {
                    continue;
                }
                if message["subtype"] == "init" && !std::mem::replace(&mut knows_servers, true) {
                    for server in list(&message["mcp_servers"]).filter(|it| it["status"] != "connected") {
                        io.report_failed_server(&string(&server["name"]), "").await;
                    }
                }
                busy = message["type"] != "result";
                io.report(background.observe(&message).into_iter().chain(reports)).await;
            }
        }
    }
    // It has stored a turn for certain only once it gives the result.
    if busy {
        io.send(&json!({"type": "control_request", "request_id": "end", "request": {"subtype": "interrupt"}})).await?;
    }
    while busy {
        let message = io.stdout.json().await?;
        if let Some(answer) = background.answer(&message) {
            io.send(&answer).await?;
        }
        busy = message["type"] != "result" || background::is_unasked(&message);
    }
    Ok(())
}

pub(super) fn translate(message: &Value) -> Result<Vec<Report>, Fault> {
    let blocks = list(&message["message"]["content"]);
    let report = match (message["type"].as_str().unwrap_or_default(), message["subtype"].as_str()) {
        ("system", Some("init")) => Some(Report::Conversation(string(&message["session_id"]))),
        ("system", Some("compact_boundary")) => Some(Report::Compacted),
        // A sub-agent's words are its tool call's result, not the reply.
        ("stream_event", _) if message["parent_tool_use_id"].is_null() => {
            streamed(&message["event"])
        }
        ("assistant" | "user", _) => return Ok(blocks.filter_map(tool_block).collect()),
        ("result", _) if message["is_error"] == true => {
            let errors = list(&message["errors"]).chain([&message["result"]]);
            let error = errors.filter_map(Value::as_str).collect::<Vec<_>>().join("; ");
            if error.starts_with("No conversation found") {
                return Err(Fault::MissingConversation);
            }
            Some(Report::Finished(Err(error)))
        }
        ("result", _) => Some(Report::Finished(Ok(()))),
        _ => None,
    };
    Ok(report.into_iter().collect())
}

fn streamed(event: &Value) -> Option<Report> {
    let delta = &event["delta"];
    match (event["type"].as_str()?, delta["type"].as_str()) {
        ("message_start", _) => Some(Report::NewMessage),
        ("message_delta", _) if delta["stop_reason"] == "max_tokens" => Some(Report::Cut),
        ("content_block_delta", Some("text_delta")) => Some(Report::Text(string(&delta["text"]))),
        ("content_block_delta", Some("thinking_delta")) => {
            Some(Report::Reasoning(string(&delta["thinking"])))
        }
        _ => None,
    }
}

fn tool_block(block: &Value) -> Option<Report> {
    match block["type"].as_str()? {
        "tool_use" => {
            let native_name = block["name"].as_str().unwrap_or_default();
            let known = TOOLS.into_iter().find(|(_, native)| *native == native_name);
            let name = known.map_or(native_name, |(name, _)| name);
            let input = with_path(&with_path(&block["input"], "notebook_path"), "file_path");
            Some(Report::tool_call(&block["id"], name, native_name, input))
        }
        "tool_result" => {
            let (output, is_error) = (content_text(&block["content"]), block["is_error"] == true);
            let failed = is_error && !tells_an_exit_code(&output);
            Some(Report::ToolResult { id: string(&block["tool_use_id"]), output, is_error, failed })
        }
        _ => None,
    }
}

/// Only its first line tells a command's non-zero exit from a failure of the tool.
fn tells_an_exit_code(output: &str) -> bool {
    let code = output.lines().next().and_then(|line| line.strip_prefix("Exit code "));
    code.is_some_and(|code| code.parse::<u8>().is_ok())
}
