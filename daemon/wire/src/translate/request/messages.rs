//! Reads and writes a request in the Messages format.

use serde_json::{Value, json};

use super::prompt::{Media, Message, Output, Part, Prompt, Role, ToolChoice};
use crate::call::NativeCall;
use crate::family::Family;
use crate::formats::messages::{LEAST_BUDGET, MAX_TOKENS, text_block, with_cache_marks};
use crate::json::{as_str, list, string};
use crate::translate::names::{digest, flat_name, unescape_id};

/// Claude Code begins its system text with a line for Anthropic's servers, which changes.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
/// The tokens that an effort allows a model that thinks to a budget.
const BUDGETS: [(&str, u64); 3] = [("low", 2048), ("medium", 8192), ("high", 16_384)];

pub(super) fn read<'a>(request: &'a Value, prompt: &mut Prompt<'a>) {
    for part in prompt.read_content(&request["system"], read_block) {
        if !part
            .as_text()
            .is_some_and(|text| text.starts_with(BILLING_LINE) && !text.contains('\n'))
        {
            prompt.add_system(part);
        }
    }
    for message in list(&request["messages"]) {
        match as_str(&message["role"]) {
            "assistant" => read_assistant(&message["content"], prompt),
            "system" => {
                let parts = prompt.read_content(&message["content"], read_block);
                parts.into_iter().for_each(|part| prompt.add_system(part));
            }
            _ => read_user(&message["content"], prompt),
        }
    }
    for tool in list(&request["tools"]) {
        match as_str(&tool["type"]) {
            "" | "custom" => {
                let origin = NativeCall { name: string(&tool["name"]), ..NativeCall::default() };
                // OpenAI's strict mode refuses most schemas that Anthropic's takes.
                let spec = json!({"description": tool["description"]});
                prompt.add_tool(origin, &spec, tool["input_schema"].as_str());
            }
            other => prompt.lose_tool(other),
        }
    }
    read_options(request, prompt);
}

fn read_options<'a>(request: &'a Value, prompt: &mut Prompt<'a>) {
    let (choice, thinking) = (&request["tool_choice"], &request["thinking"]);
    prompt.tool_choice = match as_str(&choice["type"]) {
        "none" => Some(ToolChoice::None),
        "any" => Some(ToolChoice::Required),
        "tool" => Some(ToolChoice::Named(flat_name(None, as_str(&choice["name"])))),
        _ => None,
    };
    prompt.one_call_at_most = choice["disable_parallel_tool_use"] == true;
    // This format needs a limit, so its usual one is no choice, and may be more than a model takes.
    let is_known = prompt.target.max_output_tokens.is_some();
    prompt.max_output_tokens =
        request["max_tokens"].as_u64().filter(|limit| is_known || *limit != MAX_TOKENS);
    let by_budget = thinking["budget_tokens"].as_u64().map(|budget| {
        BUDGETS.into_iter().find(|(_, most)| budget <= *most).map_or("high", |(effort, _)| effort)
    });
    let off = (thinking["type"] == "disabled").then_some("none");
    prompt.effort = off.or(request["output_config"]["effort"].as_str()).or(by_budget);
    prompt.effort_is_default = prompt.effort == Some("high");
    prompt.wants_summary = thinking["display"] == "summarized";
    prompt.stop = list(&request["stop_sequences"]).filter_map(Value::as_str).collect();
    let format = request["output_config"].get("format").unwrap_or(&request["output_format"]);
    prompt.output = Output::read(&format["type"], format);
    // Claude Code's id for the user has the session's in it.
    prompt.cache_key = request["metadata"]["user_id"].as_str().map(digest);
}

fn read_user<'a>(content: &'a Value, prompt: &mut Prompt<'a>) {
    prompt.add(Role::User, Part::text(content));
    for block in list(content) {
        if block["type"] == "tool_result" {
            let content = prompt.read_content(&block["content"], read_block);
            let id = unescape_id(as_str(&block["tool_use_id"]));
            prompt.add_result(id, content, block["is_error"] == true);
        } else {
            let part = read_block(block, prompt);
            prompt.add(Role::User, part);
        }
    }
}

fn read_assistant<'a>(content: &'a Value, prompt: &mut Prompt<'a>) {
    prompt.add(Role::Assistant, Part::text(content));
    for block in list(content) {
        match as_str(&block["type"]) {
            "text" => prompt.add(Role::Assistant, Part::text(&block["text"])),
            "thinking" => prompt.add_reasoning(&block["signature"]),
            "redacted_thinking" => prompt.add_reasoning(&block["data"]),
            "tool_use" => prompt.add_call(NativeCall {
                id: unescape_id(as_str(&block["id"])),
                name: string(&block["name"]),
                arguments: string(&block["input"]),
                ..NativeCall::default()
            }),
            other => prompt.lose("history of the type", other),
        }
    }
}

fn read_block<'a>(block: &'a Value, prompt: &mut Prompt<'a>) -> Part<'a> {
    let (kind, source) = (as_str(&block["type"]), &block["source"]);
    let filename = (kind == "document").then_some("document.pdf");
    match (kind, as_str(&source["type"])) {
        ("text", _) => Part::text(&block["text"]),
        ("document", "text") => Part::text(&source["data"]),
        ("image" | "document", "base64") => {
            let (media_type, data) = (as_str(&source["media_type"]), as_str(&source["data"]));
            Part::Media(Media { url: format!("data:{media_type};base64,{data}").into(), filename })
        }
        ("image" | "document", "url") => {
            Part::Media(Media { url: as_str(&source["url"]).into(), filename })
        }
        ("tool_reference", _) => {
            let name = flat_name(None, as_str(&block["tool_name"]));
            Part::Text(format!("The tool {name} can be called now.").into())
        }
        _ => prompt.lose_part(&block["type"]),
    }
}

pub(super) fn write(prompt: &mut Prompt<'_>) -> (Value, Vec<String>) {
    let max_tokens = prompt.max_output_tokens.unwrap_or(prompt.output_limit(MAX_TOKENS));
    fit_messages(prompt);
    if is_forced(prompt) && prompt.family.is_claude_since((5, 5)) {
        prompt.tool_choice = None;
        prompt.lose("the tool choice", "required");
    }
    let (thinking, effort) = thinking(prompt, max_tokens);
    if thinking.is_some() {
        prompt.lose_sampling();
    }
    let mut fields = json!({
        "max_tokens": max_tokens,
        "thinking": thinking,
        "output_config": effort.map(|effort| json!({"effort": effort})),
        "tool_choice": tool_choice(prompt),
        "stop_sequences": Some(&prompt.stop).filter(|stop| !stop.is_empty()),
    });
    let is_old = matches!(prompt.family, Family::Claude(version) if version < (4, 5));
    match prompt.output.take() {
        Some(Output::Schema { schema, .. }) if !is_old => {
            fields["output_config"]["format"] = json!({"type": "json_schema", "schema": schema});
        }
        Some(_) => prompt.lose("the output format", "JSON"),
        None => {}
    }
    let mut messages = Vec::new();
    for Message { role, parts } in std::mem::take(&mut prompt.messages) {
        let blocks: Vec<_> = parts.iter().filter_map(|part| write_block(part, prompt)).collect();
        messages.push((if role == Role::User { "user" } else { "assistant" }, blocks));
    }
    let system = Some(prompt.system.join("\n\n")).filter(|text| !text.is_empty());
    (fields["system"], fields["messages"]) = with_cache_marks(system.as_deref(), messages);
    let tools = prompt.tools.iter().map(|tool| format!("{{{}}}", tool.fields("input_schema")));
    (prompt.with_sampling(fields), tools.collect())
}

fn fit_messages(prompt: &mut Prompt<'_>) {
    // Thinking is bound to the tools that it was made with, and a request for a summary has none.
    let has_calls = prompt.messages.iter().flat_map(|message| &message.parts).any(Part::is_call);
    let is_unbound = has_calls && prompt.tools.is_empty();
    for Message { parts, .. } in &mut prompt.messages {
        parts.retain(|part| !(is_unbound && part.is_reasoning()));
        while parts.pop_if(|part| part.is_reasoning()).is_some() {}
    }
    prompt.begin_and_end_with_user();
}

fn is_forced(prompt: &Prompt<'_>) -> bool {
    matches!(prompt.tool_choice, Some(ToolChoice::Required | ToolChoice::Named(_)))
}

fn tool_choice(prompt: &Prompt<'_>) -> Option<Value> {
    let mut choice = match &prompt.tool_choice {
        Some(ToolChoice::None) => return Some(json!({"type": "none"})),
        Some(ToolChoice::Required) => json!({"type": "any"}),
        Some(ToolChoice::Named(name)) => json!({"type": "tool", "name": name}),
        None if prompt.one_call_at_most => json!({"type": "auto"}),
        None => return None,
    };
    if prompt.one_call_at_most {
        choice["disable_parallel_tool_use"] = json!(true);
    }
    Some(choice)
}

/// The fields `thinking` and `output_config.effort`.
fn thinking(prompt: &mut Prompt<'_>, max_tokens: u64) -> (Option<Value>, Option<&'static str>) {
    let is_off = prompt.effort == Some("none") || is_forced(prompt);
    if prompt.family.is_claude_since((4, 6)) {
        let thinking = match prompt.wants_summary {
            true => json!({"type": "adaptive", "display": "summarized"}),
            false => json!({"type": "adaptive"}),
        };
        return ((!is_off).then_some(thinking), prompt.take_effort());
    }
    let effort = prompt.take_effort().filter(|_| !is_off && began_by_thinking(&prompt.messages));
    let budget = BUDGETS.into_iter().find(|(name, _)| Some(*name) == effort);
    let budget =
        budget.map(|(_, budget)| budget.min(max_tokens / 2)).filter(|it| *it >= LEAST_BUDGET);
    (budget.map(|budget| json!({"type": "enabled", "budget_tokens": budget})), None)
}

/// Thinking to a budget cannot be turned on between a call and its result.
fn began_by_thinking(messages: &[Message<'_>]) -> bool {
    let is_prompt =
        |message: &Message<'_>| message.role == Role::User && !message.parts[0].is_result();
    let first_reply = messages.iter().rposition(is_prompt).and_then(|at| messages.get(at + 1));
    first_reply.is_none_or(|reply| reply.parts[0].is_reasoning())
}

fn write_block(part: &Part<'_>, prompt: &mut Prompt<'_>) -> Option<Value> {
    Some(match part {
        Part::Text(_) | Part::Instruction(_) => text_block(&part.as_text()?),
        // The sandbox could have written the seal, and must not add a block of another type by it.
        Part::Reasoning(block) => {
            Some(block).filter(|block| as_str(&block["type"]).ends_with("thinking"))?.clone()
        }
        Part::Media(Media { url, filename }) => {
            let inline = url.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,"));
            let source = match inline {
                Some((kind, data)) if filename.is_none() || kind == "application/pdf" => {
                    json!({"type": "base64", "media_type": kind, "data": data})
                }
                None if url.starts_with("http") => json!({"type": "url", "url": url}),
                _ => return write_block(&prompt.lose_part(&json!("file")), prompt),
            };
            let mut block = json!({"type": if filename.is_some() { "document" } else { "image" }});
            block["source"] = source;
            block
        }
        Part::Call(call) => {
            let mut block = json!({"type": "tool_use", "id": call.id, "name": call.name});
            block["input"] = call.input().ok()?;
            block
        }
        Part::Result { id, content, is_error } => {
            let mut block = json!({"type": "tool_result", "tool_use_id": id});
            if !content.is_empty() {
                block["content"] =
                    content.iter().filter_map(|it| write_block(it, prompt)).collect();
            }
            // An error with no content is refused.
            if *is_error && !content.is_empty() {
                block["is_error"] = json!(true);
            }
            block
        }
    })
}
