//! The rules for a Chat Completions request: OpenAI's, and where other services differ.
//!
//! The fields are those of `types/chat` in the `openai` Python SDK 3.77. Gemini's rule is from its
//! page "Thought Signatures", and DeepSeek's from its guide "Thinking Mode". The wording is from
//! errors quoted in public bug reports.

use serde_json::Value;

use super::fields::{items, text};
use super::issued::{Issued, seal_of};
use super::openai::{self, length, one_of, open_shape, shape};
use super::refusal::{Refusal, Verdict, require};
use crate::model::Wire;
use crate::model::vendor::{Name, Vendor};

const REQUEST: &str = "!model:string !messages:array audio frequency_penalty:number function_call \
    functions logit_bias logprobs:boolean max_completion_tokens:integer max_tokens:integer \
    metadata:object modalities moderation n:integer parallel_tool_calls:boolean prediction \
    presence_penalty:number prompt_cache_key:string prompt_cache_options \
    prompt_cache_retention:string reasoning_effort:string response_format:object \
    safety_identifier:string seed:integer service_tier:string stop:array|string store:boolean \
    stream:boolean stream_options:object temperature:number tool_choice:string|object tools:array \
    top_logprobs:integer top_p:number user:string verbosity:string web_search_options:object";
/// What Gemini takes for the signature of a call that it did not make.
const STAND_IN_SIGNATURES: [&str; 3] = [
    "skip_thought_signature_validator",
    "c2tpcF90aG91Z2h0X3NpZ25hdHVyZV92YWxpZGF0b3I=",
    "context_engineering_is_the_way_to_go",
];
const MAX_TOOLS: usize = 128;
const MAX_NAME: usize = 64;
const MAX_ID: usize = 40;

pub(super) fn check(body: &Value, issued: &Issued) -> Verdict {
    let model = Name::of(body);
    match model.vendor() {
        Vendor::OpenAi => shape("", body, REQUEST)?,
        Vendor::Gemini => shape("", body, &format!("{REQUEST} extra_body:object"))?,
        Vendor::DeepSeek | Vendor::OpenRouter => open_shape("", body, REQUEST)?,
    }
    if model.reasons() && !body["max_tokens"].is_null() {
        return Err(openai::unsupported("max_tokens", " Use 'max_completion_tokens' instead."));
    }
    openai::sampling(body, "reasoning_effort", &body["reasoning_effort"])?;
    require!(
        body["stream_options"].is_null() || body["stream"] == true,
        "The 'stream_options' parameter is only allowed when 'stream' is enabled."
    );
    tools(body)?;
    let messages = items(&body["messages"]);
    not_empty("messages", &body["messages"])?;
    for (index, each) in messages.iter().enumerate() {
        message(&format!("messages[{index}]"), each, model.vendor())?;
    }
    pairs(messages)?;
    reasoning(body, issued)
}

fn not_empty(param: &str, list: &Value) -> Verdict {
    if list.as_array().is_none_or(|list| !list.is_empty()) {
        return Ok(());
    }
    let message = format!(
        "Invalid '{param}': empty array. Expected an array with minimum length 1, but got an empty \
         array instead."
    );
    Err(Refusal::new(message).param(param).code("empty_array"))
}

fn tools(body: &Value) -> Verdict {
    let tools = items(&body["tools"]);
    require!(
        tools.len() <= MAX_TOOLS || Name::of(body).vendor() == Vendor::OpenRouter,
        "Invalid 'tools': array too long. Expected an array with maximum length {MAX_TOOLS}, but \
         got an array with length {} instead.",
        tools.len()
    );
    for field in ["tool_choice", "parallel_tool_calls"] {
        require!(
            body[field].is_null() || !tools.is_empty(),
            "Invalid value for '{field}': '{field}' is only allowed when 'tools' are specified."
        );
    }
    match &body["tool_choice"] {
        Value::Null => {}
        choice @ Value::String(_) => one_of("tool_choice", choice, "none auto required")?,
        choice if choice["type"] == "allowed_tools" => {}
        choice => named("tool_choice", choice).map(drop)?,
    }
    for (index, tool) in tools.iter().enumerate() {
        let (path, function) = named(&format!("tools[{index}]"), tool)?;
        openai::parameters(&path, function)?;
    }
    Ok(())
}

/// Checks a tool, a choice or a call, and returns the object in it that its type names.
fn named<'a>(path: &str, outer: &'a Value) -> Result<(String, &'a Value), Refusal> {
    open_shape(path, outer, "!type:string")?;
    one_of(&format!("{path}.type"), &outer["type"], "function custom")?;
    let kind = text(&outer["type"]);
    open_shape(path, outer, &format!("!{kind}:object"))?;
    let path = format!("{path}.{kind}");
    openai::name(&path, &outer[kind], MAX_NAME)?;
    Ok((path, &outer[kind]))
}

fn message(path: &str, message: &Value, vendor: Vendor) -> Verdict {
    open_shape(path, message, "!role:string content:string|array tool_calls:array")?;
    let roles = match vendor {
        Vendor::DeepSeek => "system assistant user tool",
        Vendor::OpenAi | Vendor::Gemini | Vendor::OpenRouter => {
            "system assistant user function tool developer"
        }
    };
    one_of(&format!("{path}.role"), &message["role"], roles)?;
    let (role, calls) = (text(&message["role"]), &message["tool_calls"]);
    not_empty(&format!("{path}.tool_calls"), calls)?;
    not_empty(&format!("{path}.content"), &message["content"])?;
    if message["content"].is_null() && calls.is_null() {
        let refusal = Refusal::new("Invalid value for 'content': expected a string, got null.");
        return Err(refusal.param(&format!("{path}.content")));
    }
    if role == "tool" {
        open_shape(path, message, "!tool_call_id:string")?;
    }
    for (place, part) in items(&message["content"]).iter().enumerate() {
        require!(
            part["type"] != "image_url" || role == "user",
            "Invalid '{path}'. Image URLs are only allowed for messages with role 'user', but this \
             message with role '{role}' contains an image URL."
        );
        let path = format!("{path}.content[{place}]");
        open_shape(&path, part, "!type:string text:string image_url:object")?;
        one_of(&format!("{path}.type"), &part["type"], "text image_url input_audio refusal file")?;
    }
    for (place, call) in items(calls).iter().enumerate() {
        let path = format!("{path}.tool_calls[{place}]");
        open_shape(&path, call, "!id:string")?;
        let most = if vendor == Vendor::OpenAi { MAX_ID } else { usize::MAX };
        length(&format!("{path}.id"), &call["id"], most)?;
        let (path, inner) = named(&path, call)?;
        let input = if call["type"] == "custom" { "!input:string" } else { "!arguments:string" };
        open_shape(&path, inner, input)?;
    }
    Ok(())
}

/// The calls of a message are answered once each, by the messages right after it.
fn pairs(messages: &[Value]) -> Verdict {
    let mut open: Vec<&str> = Vec::new();
    for message in messages.iter().chain([&Value::Null]) {
        if message["role"] == "tool" {
            let id = text(&message["tool_call_id"]);
            require!(
                open.contains(&id),
                // The misspelling is OpenAI's.
                "Invalid parameter: messages with role 'tool' must be a response to a preceeding \
                 message with 'tool_calls'."
            );
            open.retain(|other| *other != id);
            continue;
        }
        require!(
            open.is_empty(),
            "An assistant message with 'tool_calls' must be followed by tool messages responding \
             to each 'tool_call_id'. The following tool_call_ids did not have response messages: {}",
            open.join(", ")
        );
        for id in items(&message["tool_calls"]).iter().map(|call| text(&call["id"])) {
            require!(
                !open.contains(&id),
                "Invalid parameter: Duplicate value for 'tool_call_id' of '{id}'."
            );
            open.push(id);
        }
    }
    Ok(())
}

/// The reasoning behind the calls since the user last spoke has to come back, unchanged.
fn reasoning(body: &Value, issued: &Issued) -> Verdict {
    let (model, messages) = (Name::of(body), items(&body["messages"]));
    let turn = messages.iter().rposition(|message| message["role"] == "user").unwrap_or(0);
    let is_valid = |sealed: &str| {
        STAND_IN_SIGNATURES.contains(&sealed) || !issued.seals(Wire::Chat, sealed).is_empty()
    };
    for (index, message) in messages.iter().enumerate() {
        let call = &message["tool_calls"][0];
        let is_needed = index > turn && !call.is_null() && !issued.is_bare(call);
        let seals: Vec<_> = match model.vendor() {
            Vendor::OpenAi => continue,
            Vendor::DeepSeek => {
                let thinks =
                    body["model"] != "deepseek-chat" && body["thinking"]["type"] != "disabled";
                require!(
                    !is_needed || !thinks || message["reasoning_content"].is_string(),
                    "The `reasoning_content` in the thinking mode must be passed back to the API."
                );
                continue;
            }
            Vendor::Gemini => seal_of(call).into_iter().collect(),
            Vendor::OpenRouter => {
                items(&message["reasoning_details"]).iter().filter_map(seal_of).collect()
            }
        };
        require!(
            seals.iter().all(|sealed| is_valid(sealed)),
            "{}",
            match model.claude() {
                Some(_) =>
                    format!("messages.{index}.content.0: Invalid `signature` in `thinking` block"),
                None => "Corrupted thought signature.".to_owned(),
            }
        );
        require!(
            !is_needed || !model.signs_calls() || !seals.is_empty(),
            "Function call is missing a thought_signature in functionCall parts. This is required \
             for tools to work correctly, and missing thought_signature may lead to degraded model \
             performance. Additional data, function call `default_api:{}` , position {index}. \
             Please refer to https://ai.google.dev/gemini-api/docs/thought-signatures for more \
             details.",
            text(&call["function"]["name"])
        );
    }
    Ok(())
}
