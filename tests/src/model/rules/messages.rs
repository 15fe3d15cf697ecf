//! Anthropic's rules for a Messages request, but for those on thinking and pictures.
//!
//! The fields are those of `types/beta` in the `anthropic` Python SDK 2.25. The rules are from the
//! page "Claude API errors", and the wording from errors quoted in public bug reports.

use std::collections::HashSet;

use serde_json::Value;

use super::fields::{self, Fault, below, is_identifier, is_one_of, items, text};
use super::issued::{Issued, is_thinking};
use super::refusal::{Refusal, Verdict, require};
use crate::model::Request;
use crate::model::vendor::Name;

const REQUEST: &str = "!model:string !max_tokens:integer !messages:array billing_policy \
    cache_control:object compaction container context_management:object diagnostics \
    fallback_credit_token fallbacks inference_geo:string mcp_servers:array metadata:object \
    output_config:object output_format:object resumption server_timeout_minutes \
    service_tier:string speed:string stop_sequences:array stream:boolean system:array|string \
    temperature:number thinking:object thread tool_choice:object tools:array top_k:integer \
    top_p:number";
const TOOL: &str = "!name:string !input_schema:object allowed_callers cache_control:object \
    defer_loading:boolean description:string eager_input_streaming input_examples strict:boolean \
    type";
/// The other types of block. That of a provider's tool is known from the reply that had it.
const OTHER_BLOCKS: &str = "document search_result container_upload tool_reference \
    tool_addition tool_removal compaction";
const MAX_CACHE_MARKS: usize = 4;

pub(super) fn check(request: &Request, issued: &Issued) -> Verdict {
    let body = &request.body;
    require!(
        request.header("anthropic-version").is_some(),
        "anthropic-version: header is required"
    );
    shape("", body, REQUEST)?;
    require!(
        body["max_tokens"].as_i64() >= Some(1),
        "max_tokens: Input should be greater than or equal to 1"
    );
    shape("metadata", &body["metadata"], "user_id:string")?;
    shape("output_config", &body["output_config"], "effort:string format:object task_budget")?;
    let effort = &body["output_config"]["effort"];
    require!(
        effort.is_null() || is_one_of(effort, "low medium high xhigh max"),
        "output_config.effort: Input should be 'low', 'medium', 'high', 'xhigh' or 'max'"
    );
    tools(body)?;
    for (index, part) in items(&body["system"]).iter().enumerate() {
        require!(part["type"] == "text", "system.{index}.type: Input should be 'text'");
        block(&format!("system.{index}"), part, issued)?;
    }
    let messages = items(&body["messages"]);
    require!(!messages.is_empty(), "messages: at least one message is required");
    for (index, each) in messages.iter().enumerate() {
        message(index, each, body, issued)?;
    }
    pairs(messages)?;
    let marks = cache_marks(body);
    require!(
        marks <= MAX_CACHE_MARKS,
        "A maximum of {MAX_CACHE_MARKS} blocks with cache_control may be provided. Found {marks}."
    );
    Ok(())
}

/// Checks an object's fields, as [`fields::fault`] lists them.
pub(super) fn shape(path: &str, object: &Value, list: &str) -> Verdict {
    let (name, problem) = match fields::fault(object, list) {
        None => return Ok(()),
        Some(Fault::Missing(name)) => (name, "Field required".to_owned()),
        Some(Fault::Unknown(name)) => (name, "Extra inputs are not permitted".to_owned()),
        Some(Fault::Mistyped(name, kind)) => {
            let kind = kind.replace("array", "list").replace("object", "dictionary");
            (name, format!("Input should be a valid {kind}"))
        }
    };
    Err(Refusal::new(format!("{}: {problem}", below(path, name))))
}

fn unknown_tag(path: &str, object: &Value) -> Refusal {
    let tag = text(&object["type"]);
    Refusal::new(format!(
        "{path}: Input tag '{tag}' found using 'type' does not match any of the expected tags"
    ))
}

fn tools(body: &Value) -> Verdict {
    let mut names = HashSet::new();
    for (index, tool) in items(&body["tools"]).iter().enumerate() {
        let (name, kind) = (text(&tool["name"]), text(&tool["type"]));
        require!(name.is_empty() || names.insert(name), "tools: Tool names must be unique.");
        // The type of each of Anthropic's own tools ends in a date.
        if kind.ends_with(|c: char| c.is_ascii_digit()) || kind == "mcp_toolset" {
            continue;
        }
        if !matches!(kind, "" | "custom") {
            return Err(unknown_tag(&format!("tools.{index}"), tool));
        }
        let (path, schema) = (format!("tools.{index}.custom"), &tool["input_schema"]);
        shape(&path, tool, TOOL)?;
        require!(
            is_identifier(name) && name.len() <= 128,
            "{path}.name: String should match pattern '^[a-zA-Z0-9_-]{{1,128}}$'"
        );
        require!(!schema["type"].is_null(), "{path}.input_schema.type: Field required");
        require!(schema["type"] == "object", "{path}.input_schema.type: Input should be 'object'");
        require!(
            ["oneOf", "allOf", "anyOf"].iter().all(|name| schema[name].is_null()),
            "{path}.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top \
             level"
        );
    }
    let choice = &body["tool_choice"];
    let list = match text(&choice["type"]) {
        _ if choice.is_null() => return Ok(()),
        "none" => "type",
        "auto" | "any" => "type disable_parallel_tool_use:boolean",
        "tool" => "type !name:string disable_parallel_tool_use:boolean",
        _ => return Err(unknown_tag("tool_choice", choice)),
    };
    shape(&below("tool_choice", text(&choice["type"])), choice, list)?;
    let name = text(&choice["name"]);
    require!(name.is_empty() || names.contains(name), "Tool '{name}' not found in provided tools");
    Ok(())
}

fn message(index: usize, message: &Value, body: &Value, issued: &Issued) -> Verdict {
    let (path, content) = (format!("messages.{index}"), &message["content"]);
    let (role, version) = (text(&message["role"]), Name::of(body).claude());
    if role == "system" {
        require!(
            version.is_none_or(|version| version > (4, 6)),
            "role 'system' is not supported on this model"
        );
        return Ok(());
    }
    shape(&path, message, "!role:string !content:array|string")?;
    require!(
        matches!(role, "user" | "assistant"),
        "messages: Unexpected role \"{role}\". Allowed roles are \"user\" or \"assistant\""
    );
    let is_prefill = role == "assistant" && index + 1 == items(&body["messages"]).len();
    require!(
        !is_prefill || version < Some((4, 6)),
        "This model does not support assistant message prefill. The conversation must end with a \
         user message."
    );
    require!(
        is_prefill || !items(content).is_empty() || !text(content).trim().is_empty(),
        "{path}: all messages must have non-empty content except for the optional final assistant \
         message"
    );
    for (place, part) in items(content).iter().enumerate() {
        let path = format!("{path}.content.{place}");
        block(&path, part, issued)?;
        let owner = match text(&part["type"]) {
            "tool_use" | "thinking" | "redacted_thinking" => "assistant",
            "tool_result" | "image" => "user",
            _ => role,
        };
        let kind = text(&part["type"]);
        require!(owner == role, "{path}: `{kind}` blocks can only be in `{owner}` messages");
    }
    require!(
        !items(content).last().is_some_and(is_thinking)
            || body["messages"][index + 1]["role"] == "assistant",
        "{path}: The final block in an assistant message cannot be `thinking`."
    );
    Ok(())
}

fn block(path: &str, part: &Value, issued: &Issued) -> Verdict {
    let kind = text(&part["type"]);
    let list = match kind {
        "text" => "type !text:string cache_control:object citations:array",
        "image" => "type !source:object cache_control:object transformations",
        "thinking" => "type !thinking:string !signature:string",
        "redacted_thinking" => "type !data:string",
        "tool_use" => {
            "type !id:string !name:string !input:object cache_control:object caller toolset_name"
        }
        "tool_result" => {
            "type !tool_use_id:string content:array|string is_error:boolean cache_control:object \
             status toolset_name"
        }
        _ if is_one_of(&part["type"], OTHER_BLOCKS) || issued.has_type(&part["type"]) => {
            return Ok(());
        }
        _ => return Err(unknown_tag(path, part)),
    };
    let (list_name, path) = (path.split('.').next().unwrap_or(path), below(path, kind));
    shape(&path, part, list)?;
    if let Some(said) = part["text"].as_str() {
        require!(!said.is_empty(), "{list_name}: text content blocks must be non-empty");
        require!(
            !said.trim().is_empty(),
            "{list_name}: text content blocks must contain non-whitespace text"
        );
    }
    for field in ["id", "tool_use_id"] {
        require!(
            part[field].as_str().is_none_or(is_identifier),
            "{path}.{field}: String should match pattern '^[a-zA-Z0-9_-]+$'"
        );
    }
    require!(part["name"] != "", "{path}.name: String should have at least 1 character");
    let content = &part["content"];
    require!(
        part["is_error"] != true || !items(content).is_empty() || !text(content).is_empty(),
        "{path}: content cannot be empty if `is_error` is true"
    );
    let mut inner = items(content).iter().enumerate();
    inner.try_for_each(|(place, part)| block(&format!("{path}.content.{place}"), part, issued))
}

/// Each call has one result, at the start of the next turn. Neighbours of one role are one turn.
fn pairs(messages: &[Value]) -> Verdict {
    let (mut seen, mut open) = (HashSet::new(), Vec::new());
    let mut asked_at = 0;
    let unanswered = |index: usize, open: &[&str]| {
        require!(
            open.is_empty(),
            "messages.{index}: `tool_use` ids were found without `tool_result` blocks immediately \
             after: {}. Each `tool_use` block must have a corresponding `tool_result` block in the \
             next message.",
            open.join(", ")
        );
        Ok(())
    };
    for (index, message) in messages.iter().enumerate() {
        let is_reply = message["role"] == "assistant";
        let begins_turn = index > 0 && messages[index - 1]["role"] != "assistant";
        if if is_reply { begins_turn } else { message["content"].is_string() } {
            unanswered(asked_at, &open)?;
        }
        for (place, part) in items(&message["content"]).iter().enumerate() {
            let path = format!("messages.{index}.content.{place}");
            if part["type"] == "tool_use" {
                let id = text(&part["id"]);
                require!(seen.insert(id), "{path}: `tool_use` ids must be unique");
                open.push(id);
                asked_at = index;
            } else if part["type"] == "tool_result" {
                let id = text(&part["tool_use_id"]);
                require!(
                    open.contains(&id),
                    "{path}: unexpected `tool_use_id` found in `tool_result` blocks: {id}. Each \
                     `tool_result` block must have a corresponding `tool_use` block in the previous \
                     message."
                );
                open.retain(|other| *other != id);
            } else if !is_reply {
                unanswered(asked_at, &open)?;
            }
        }
    }
    unanswered(asked_at, &open)
}

fn cache_marks(body: &Value) -> usize {
    fn count(part: &Value) -> usize {
        let inner: usize = items(&part["content"]).iter().map(count).sum();
        usize::from(part["cache_control"].is_object()) + inner
    }
    let parts = ["tools", "system", "messages"].into_iter().flat_map(|name| items(&body[name]));
    parts.chain([body]).map(count).sum()
}
