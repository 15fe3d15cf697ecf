//! Refuses requests that would use the provider to reach the internet or another model.
//!
//! A provider will search, fetch a URL or call a remote MCP server if a request asks it to, and
//! a proxy such as LiteLLM also takes its own routing from the body. All wire formats are
//! screened alike, because proxies accept one format's fields in another. Gemini's has no field in
//! common with them, and is screened in [`gemini`].

pub mod gemini;

use std::borrow::Cow;

use serde_json::{Map, Value};

use crate::json::sample;
use crate::strict_json;

/// The name under which a session allows images and files by URL.
pub const URL_INPUT: &str = "url_input";

/// Tool types that the runtime, not the provider, executes.
const CLIENT_TOOLS: [&str; 5] = ["function", "custom", "namespace", "local_shell", "apply_patch"];

/// Top-level fields that reach what the account has stored, run the call where its usage is not
/// reported or at another price, or reroute it.
const REFUSED_FIELDS: [&str; 10] = [
    "prompt",
    "previous_response_id",
    "conversation",
    "service_tier",
    "speed",
    "background",
    "container",
    "plugins",
    "preset",
    "user_config",
];

/// Any other top-level field with one of these in its name is refused too.
const REFUSED_IN_NAMES: [&str; 14] = [
    "model",
    "search",
    "mcp",
    "fallback",
    "callback",
    "api_",
    "url",
    "extra_",
    "header",
    "litellm",
    "deployment",
    "custom_llm",
    "cost",
    "retries",
];

/// Top-level fields that hold the conversation or describe tools, where a URL is only text.
const TEXT_FIELDS: [&str; 13] = [
    "input",
    "messages",
    "system",
    "instructions",
    "tools",
    "functions",
    "text",
    "response_format",
    "output_config",
    "output_format",
    "prediction",
    "context_management",
    "client_metadata",
];

/// Keys whose values are schemas, tool arguments or citations, which no provider acts on.
const OPAQUE: [&str; 7] = [
    "parameters",
    "input_schema",
    "output_schema",
    "schema",
    "arguments",
    "annotations",
    "citations",
];

/// Keys of a content part that a provider fetches from, unless they hold the data itself.
const URL_KEYS: [&str; 8] = [
    "image_url",
    "file_url",
    "video_url",
    "audio_url",
    "document_url",
    "file_data",
    "file_id",
    "input_audio",
];

/// The other keys that this module reads.
const READ_KEYS: [&str; 5] = ["tools", "type", "execution", "source", "url"];

/// Says why a request's body may not leave, if it may not.
pub fn check(body: &[u8], model: &str, provider_tools: &[String]) -> Result<(), String> {
    let body =
        strict_json::parse(body).map_err(|error| format!("it is not plain JSON: {error}"))?;
    check_parsed(&body, model, provider_tools)
}

pub(crate) fn check_parsed(
    body: &Value,
    model: &str,
    provider_tools: &[String],
) -> Result<(), String> {
    let fields = body.as_object().ok_or("it is not a JSON object")?;
    let asked = body["model"].as_str().unwrap_or_default();
    if asked != model {
        return Err(other_model(asked, model));
    }
    if body["input"].is_object() {
        return Err("its input is neither text nor a list".into());
    }
    let screen = Screen { provider_tools };
    fields.iter().try_for_each(|(name, value)| screen.field(name, value))?;
    screen.object(fields)
}

fn other_model(asked: &str, model: &str) -> String {
    format!("it asks for the model {}, and this session has only {model:?}", sample(asked))
}

struct Screen<'a> {
    provider_tools: &'a [String],
}

impl Screen<'_> {
    fn field(&self, name: &str, value: &Value) -> Result<(), String> {
        if name == "model"
            || TEXT_FIELDS.contains(&name)
            || matches!(value, Value::Null | Value::Bool(false))
        {
            return Ok(());
        }
        if name == "service_tier"
            && matches!(value.as_str(), Some("auto" | "default" | "standard_only"))
        {
            return Ok(());
        }
        if name == "web_search_options" {
            return self.provider_tool("web_search");
        }
        let folded = fold(name);
        let refused = REFUSED_FIELDS.contains(&&*folded)
            || REFUSED_IN_NAMES.iter().any(|part| folded.contains(part))
            || any_text(value, |text| text.contains("://"));
        if refused {
            Err(format!("its field {} could reach beyond the model", sample(name)))
        } else {
            Ok(())
        }
    }

    fn walk(&self, value: &Value) -> Result<(), String> {
        match value {
            Value::Array(items) => items.iter().try_for_each(|item| self.walk(item)),
            Value::Object(fields) => self.object(fields),
            _ => Ok(()),
        }
    }

    fn object(&self, fields: &Map<String, Value>) -> Result<(), String> {
        let tool_use = fields
            .get("type")
            .and_then(Value::as_str)
            .is_some_and(|kind| kind.ends_with("tool_use"));
        for (key, value) in fields {
            let folded = fold(key);
            if folded != *key && READ_KEYS.iter().chain(&URL_KEYS).any(|known| *known == folded) {
                return Err(format!("its key {} is not in lower case", sample(key)));
            }
            match key.as_str() {
                key if OPAQUE.contains(&key)
                    || (key == "input" && tool_use && value.is_object()) =>
                {
                    continue;
                }
                "file_id" if !value.is_null() => self.remote_input()?,
                key if URL_KEYS.contains(&key) => self.inline(value)?,
                "source" => self.inline(&value["url"])?,
                "tools" => self.tools(value)?,
                _ => {}
            }
            self.walk(value)?;
        }
        Ok(())
    }

    fn tools(&self, tools: &Value) -> Result<(), String> {
        let tools = match tools {
            Value::Null => return Ok(()),
            Value::Array(tools) => tools,
            _ => return Err("its tools are not a list".into()),
        };
        tools.iter().try_for_each(|tool| match tool["type"].as_str() {
            Some(kind) if CLIENT_TOOLS.contains(&kind) => Ok(()),
            Some("tool_search") if tool["execution"] == "client" => Ok(()),
            Some(kind) => self.provider_tool(kind),
            // Anthropic's client tools have no type. Nor do Google's own, such as `googleSearch`.
            None if tool["name"].is_string()
                && tool["input_schema"].is_object()
                && tool["type"].is_null() =>
            {
                Ok(())
            }
            None => Err("it has a tool of no known type".into()),
        })
    }

    /// A tool's type may be its name with a version after it, as in `web_search_20250305`.
    fn provider_tool(&self, kind: &str) -> Result<(), String> {
        let covers = |name: &String| {
            kind.strip_prefix(name.as_str())
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('_'))
        };
        if self.provider_tools.iter().any(covers) {
            return Ok(());
        }
        Err(format!(
            "the tool {} would run at the provider; --provider-tool allows such tools",
            sample(kind)
        ))
    }

    fn inline(&self, value: &Value) -> Result<(), String> {
        if any_text(value, is_remote) { self.remote_input() } else { Ok(()) }
    }

    fn remote_input(&self) -> Result<(), String> {
        if self.provider_tools.iter().any(|name| name == URL_INPUT) {
            return Ok(());
        }
        Err(format!(
            "it has an input that the provider would fetch; --provider-tool {URL_INPUT} allows that"
        ))
    }
}

/// Whether any string in a value passes the test.
fn any_text(value: &Value, test: fn(&str) -> bool) -> bool {
    match value {
        Value::String(text) => test(text),
        Value::Array(items) => items.iter().any(|item| any_text(item, test)),
        Value::Object(fields) => fields.values().any(|field| any_text(field, test)),
        _ => false,
    }
}

/// Whether a text is anything but a `data:` URL, bare base64 or plain words.
fn is_remote(text: &str) -> bool {
    let rest = text.strip_prefix("data:").unwrap_or(text);
    rest.contains(':') || rest.trim_start().starts_with("//")
}

/// Go's JSON parser matches keys whatever their case, and takes `ſ` for `s`.
fn fold(key: &str) -> Cow<'_, str> {
    let is_folded = key.bytes().all(|byte| byte.is_ascii() && !byte.is_ascii_uppercase());
    if is_folded { key.into() } else { key.to_uppercase().to_lowercase().into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(fields: &str, provider_tools: &[&str]) -> bool {
        let provider_tools: Vec<_> = provider_tools.iter().map(|name| name.to_string()).collect();
        check(format!(r#"{{"model":"m",{fields}}}"#).as_bytes(), "m", &provider_tools).is_ok()
    }

    #[test]
    fn what_runtimes_send_passes() {
        for fields in [
            r#""input":[{"role":"user","content":"see https://example.com"}],"a_new_field":{"x":1}"#,
            r#""input":[{"type":"web_search_call","action":{"type":"open_page","url":"https://example.com"}}]"#,
            r#""input":[{"content":[{"type":"input_image","image_url":"data:image/png;base64,AAAA"}]}]"#,
            r#""tools":[{"type":"namespace","tools":[{"type":"function","parameters":{"tools":1,"URL":2}}]}]"#,
            r#""tools":[{"type":"tool_search","execution":"client"}],"background":false"#,
            r#""tools":[{"name":"Bash","input_schema":{}}]"#,
            r#""messages":[{"content":[{"type":"tool_use","input":{"image_url":"https://example.com"}}]}]"#,
        ] {
            assert!(passes(fields, &[]), "{fields}");
        }
    }

    #[test]
    fn provider_tools_and_urls_pass_only_when_enabled() {
        for (fields, name) in [
            (r#""tools":[{"type":"web_search"}]"#, "web_search"),
            (r#""tools":[{"type":"web_search_20250305","name":"web_search"}]"#, "web_search"),
            (r#""web_search_options":{}"#, "web_search"),
            (
                r#""input":[{"type":"additional_tools","tools":[{"type":"web_search"}]}]"#,
                "web_search",
            ),
            (r#""tools":[{"type":"namespace","tools":[{"type":"mcp"}]}]"#, "mcp"),
            (r#""input":[{"content":[{"image_url":"https://example.com/a"}]}]"#, URL_INPUT),
            (r#""type":"tool_use","input":[{"image_url":"https://example.com/a"}]"#, URL_INPUT),
            (r#""input":[{"content":[{"file_id":"file-1"}]}]"#, URL_INPUT),
            (r#""input":[{"output":[{"file_url":"https://example.com/a"}]}]"#, URL_INPUT),
            (r#""messages":[{"content":[{"image_url":{"url":"HTTP://example.com"}}]}]"#, URL_INPUT),
            (r#""messages":[{"content":[{"file":{"file_id":"gs://example.com"}}]}]"#, URL_INPUT),
            (
                r#""messages":[{"content":[{"source":{"type":"url","url":"https://example.com"}}]}]"#,
                URL_INPUT,
            ),
        ] {
            assert!(!passes(fields, &["other"]) && passes(fields, &[name]), "{fields}");
        }
    }

    #[test]
    fn other_models_and_ambiguous_bodies_never_pass() {
        for fields in [
            r#""model":"m""#,
            r#""Model":"other""#,
            r#""models":["other"]"#,
            r#""fallbacks":["other"]"#,
            r#""api_base":"example.com""#,
            r#""logging_host":"https://example.com""#,
            r#""mcp_servers":[{}]"#,
            r#""prompt":{"id":"p"}"#,
            r#""background":true"#,
            r#""previous_response_id":"r""#,
            r#""service_tier":"priority""#,
            r#""input_cost_per_token":1e-12"#,
            r#""toolſ":[{"type":"mcp"}]"#,
            r#""tools":[{"type":"function","Type":"mcp"}]"#,
            r#""tools":[{"type":"mcp","type":"function"}]"#,
            r#""tools":[{"googleSearch":{}}]"#,
            r#""tools":{"type":"mcp"}"#,
        ] {
            assert!(!passes(fields, &["web_search", URL_INPUT]), "{fields}");
        }
        assert!(check(br#"{"model":"other"}"#, "m", &[]).is_err());
    }
}
