//! OpenAI's rules for a Responses request.
//!
//! The fields are those of `types/responses` in the `openai` Python SDK 3.77, and what codex adds.
//! The rules on items and their wording are from errors quoted in the issues of codex, opencode,
//! Vercel's AI SDK and OpenAI's Agents SDK.

use std::collections::HashSet;

use serde_json::Value;

use super::fields::{is_one_of, items, text};
use super::issued::{Issued, seal_of};
use super::openai::{self, length, one_of, open_shape, shape};
use super::refusal::{Refusal, Verdict, require};
use crate::model::Wire;

const REQUEST: &str = "!model:string !input:array|string access_programs background:boolean \
    background_options client_metadata context_management conversation image include:array \
    instructions:string max_output_tokens:integer max_tool_calls:integer metadata:object \
    moderation parallel_tool_calls:boolean previous_response_id:string prompt \
    prompt_cache_key:string prompt_cache_options prompt_cache_retention:string reasoning:object \
    safety_identifier:string service_tier:string storage_routing store:boolean stream:boolean \
    stream_options:object temperature:number text:object tool_choice:string|object tools:array \
    top_logprobs:integer top_p:number truncation:string user:string";
/// The types of item that a client may write. The others are known from the reply that had them.
const ITEMS: &str = "message reasoning function_call function_call_output custom_tool_call \
    custom_tool_call_output tool_search_call tool_search_output additional_tools item_reference \
    web_search_call compaction compaction_trigger configuration_update agent_message \
    local_shell_call local_shell_call_output shell_call shell_call_output apply_patch_call \
    apply_patch_call_output computer_call_output mcp_approval_response";
const INPUT_PARTS: &str = "input_text input_image input_file";
const MIN_OUTPUT_TOKENS: i64 = 16;
const MAX_ID: usize = 64;
const MAX_NAME: usize = 128;

pub(super) fn check(body: &Value, issued: &Issued) -> Verdict {
    shape("", body, REQUEST)?;
    openai::sampling(body, "reasoning.effort", &body["reasoning"]["effort"])?;
    shape(
        "stream_options",
        &body["stream_options"],
        "include_obfuscation reasoning_summary_delivery",
    )?;
    for field in ["prompt_cache_key", "safety_identifier", "user"] {
        length(field, &body[field], MAX_ID)?;
    }
    let limit = body["max_output_tokens"].as_i64().unwrap_or(MIN_OUTPUT_TOKENS);
    require!(
        limit >= MIN_OUTPUT_TOKENS,
        "Invalid 'max_output_tokens': integer below minimum value. Expected a value >= \
         {MIN_OUTPUT_TOKENS}, but got {limit} instead."
    );
    tools("tools", &body["tools"])?;
    match &body["tool_choice"] {
        choice @ Value::String(_) => one_of("tool_choice", choice, "none auto required")?,
        choice if choice["type"] == "function" => openai::name("tool_choice", choice, MAX_NAME)?,
        _ => {}
    }
    let input = items(&body["input"]);
    let mut ids = HashSet::new();
    for (index, each) in input.iter().enumerate() {
        item(&format!("input[{index}]"), each, issued)?;
        if let Some(id) = each["id"].as_str() {
            require!(
                ids.insert(id),
                "Duplicate item found with id {id}. Remove duplicate items from your input and \
                 try again."
            );
        }
        reasoning(each, input.get(index + 1), body["store"] != false, issued)?;
    }
    pairs(input)
}

fn tools(path: &str, list: &Value) -> Verdict {
    for (index, tool) in items(list).iter().enumerate() {
        let path = format!("{path}[{index}]");
        open_shape(&path, tool, "!type:string")?;
        if is_one_of(&tool["type"], "function custom namespace") {
            openai::name(&path, tool, MAX_NAME)?;
            openai::parameters(&path, tool)?;
            tools(&format!("{path}.tools"), &tool["tools"])?;
        }
    }
    Ok(())
}

fn item(path: &str, item: &Value, issued: &Issued) -> Verdict {
    if !issued.has_type(&item["type"]) {
        one_of(path, &item["type"], ITEMS)?;
    }
    let (list, id_prefix) = match item["type"].as_str().unwrap_or("message") {
        "message" => ("!role:string !content:array|string", "msg"),
        "reasoning" => ("!summary:array encrypted_content:string", "rs"),
        "function_call" => ("!call_id:string !name:string !arguments:string", "fc"),
        "custom_tool_call" => ("!call_id:string !name:string !input:string", "ctc"),
        "function_call_output" | "custom_tool_call_output" => {
            ("!call_id:string !output:string|array", "")
        }
        "additional_tools" => return tools(&format!("{path}.tools"), &item["tools"]),
        _ => return Ok(()),
    };
    open_shape(path, item, list)?;
    length(&format!("{path}.call_id"), &item["call_id"], MAX_ID)?;
    length(&format!("{path}.id"), &item["id"], MAX_ID)?;
    let id = item["id"].as_str().unwrap_or(id_prefix);
    require!(
        id.starts_with(id_prefix),
        "Invalid '{path}.id': '{id}'. Expected an ID that begins with '{id_prefix}'."
    );
    if item["type"] == "function_call" {
        openai::name(path, item, MAX_NAME)?;
    }
    one_of(&format!("{path}.role"), &item["role"], "assistant system developer user")?;
    let kinds = match text(&item["role"]) {
        _ if item["type"] == "reasoning" => "reasoning_text",
        "assistant" => "output_text refusal",
        _ => INPUT_PARTS,
    };
    for field in ["content", "output"] {
        for (place, part) in items(&item[field]).iter().enumerate() {
            let path = format!("{path}.{field}[{place}]");
            open_shape(&path, part, "!type:string")?;
            one_of(&path, &part["type"], kinds)?;
            if part["type"] == "input_text" {
                shape(&path, part, "type !text:string prompt_cache_breakpoint")?;
            }
            open_shape(&path, part, "text:string image_url:string")?;
        }
    }
    Ok(())
}

fn reasoning(item: &Value, next: Option<&Value>, is_stored: bool, issued: &Issued) -> Verdict {
    let (id, sealed) = (text(&item["id"]), seal_of(item));
    let is_reasoning = item["type"] == "reasoning" && !id.is_empty();
    if !is_stored && (item["type"] == "item_reference" || (is_reasoning && sealed.is_none())) {
        let message = format!(
            "Item with id '{id}' not found. Items are not persisted when `store` is set to false. \
             Try again with `store` set to true, or remove this item from your input."
        );
        return Err(Refusal::new(message).status(404).param("input"));
    }
    if sealed.is_some_and(|sealed| issued.seals(Wire::Responses, sealed).is_empty()) {
        let which = if id.is_empty() { String::new() } else { format!("for item {id} ") };
        let message = format!(
            "The encrypted content {which}could not be verified. Reason: Encrypted content could \
             not be decrypted or parsed."
        );
        return Err(Refusal::new(message).code("invalid_encrypted_content"));
    }
    let is_the_models = |next: &Value| {
        next["role"] == "assistant" || (next["role"].is_null() && next["output"].is_null())
    };
    require!(
        !is_reasoning || next.is_some_and(is_the_models),
        "Item '{id}' of type 'reasoning' was provided without its required following item."
    );
    Ok(())
}

/// Each call has an output of its own kind somewhere after it.
fn pairs(input: &[Value]) -> Verdict {
    let mut open = Vec::new();
    for item in input {
        let (kind, id) = (text(&item["type"]), text(&item["call_id"]));
        let (call, is_output) = kind.strip_suffix("_output").map_or((kind, false), |c| (c, true));
        if !matches!(call, "function_call" | "custom_tool_call") {
            continue;
        }
        if is_output {
            let Some(place) = open.iter().position(|other| *other == (call, id)) else {
                let call = call.replace('_', " ");
                let message = format!("No tool call found for {call} output with call_id {id}.");
                return Err(Refusal::new(message).param("input"));
            };
            open.remove(place);
        } else {
            open.push((call, id));
        }
    }
    open.first().map_or(Ok(()), |(call, id)| {
        let message = format!("No tool output found for {} {id}.", call.replace('_', " "));
        Err(Refusal::new(message).param("input"))
    })
}
