//! Google's Gemini API. The model and the method are in a request's path, and a frame of a stream
//! has the shape of a whole reply.
//!
//! Requests are read as [`crate::screen::gemini`] leaves them: with keys in camel case, lists as
//! lists, and an id on every call and result.

pub(crate) mod history;
pub(crate) mod reply;
#[cfg(test)]
mod tests;

use serde_json::{Value, json};

pub use self::reply::{identify_calls, plain_frame, text_reply};
use crate::Format;
use crate::call::NativeCall;
use crate::json::{as_str, string};

pub(crate) static FORMAT: Format = Format {
    path: "models",
    headers: &[],
    key_headers: |key, _| vec![("x-goog-api-key", key.into())],
    // Its requests are translated, because a flat history is judged only in the other formats.
    ai_sdk_package: "@ai-sdk/openai-compatible",
    probes_features: false,
    keep_alive: "data: {}\n\n",
    names_events: false,
    write_request: history::write_request,
    user_message: |text| json!({"role": "user", "parts": [{"text": text}]}),
    history_key: "contents",
    owns: Value::is_object,
    parts: history::parts,
    set_call: |content, index, call| content["parts"][index][CALL] = renamed(content, index, call),
    set_result: history::set_result,
    decode: reply::decode,
    as_stream: |reply| vec![reply.clone()],
    assemble: reply::assemble,
    finish_item: |part, _| _ = reply::identify(part),
    item_text,
    item_calls: |part| Vec::from_iter(call_in(part)),
    read_held: reply::read_held,
    write_held: reply::write_held,
    error_frame: |body| error(400, as_str(&body["message"])),
};

pub(crate) const CALL: &str = "functionCall";
pub(crate) const RESULT: &str = "functionResponse";
pub(crate) const SIGNATURE: &str = "thoughtSignature";
/// What Gemini takes in place of its own signature, on a call that another model made.
pub(crate) const UNSIGNED: &str = "skip_thought_signature_validator";
/// Google's words for a full context window.
pub const OVERFLOW: &str = "The input token count exceeds the maximum number of tokens allowed.";

/// What a request's path asks of a model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Generate,
    Stream,
    CountTokens,
}

impl Method {
    /// The model and the method in a path. A stream is served only as server-sent events.
    pub fn parse<'a>(path: &'a str, query: Option<&str>) -> Option<(&'a str, Self)> {
        let rest = ["/v1beta/models/", "/v1/models/"].iter().find_map(|it| path.strip_prefix(it));
        let (model, name) = rest?.rsplit_once(':')?;
        let all = [Self::Generate, Self::Stream, Self::CountTokens];
        let method = all.into_iter().find(|method| method.name() == name)?;
        let has_events = query.unwrap_or_default().split('&').any(|pair| pair == "alt=sse");
        (method != Self::Stream || has_events).then_some((model, method))
    }

    fn name(self) -> &'static str {
        match self {
            Self::Generate => "generateContent",
            Self::Stream => "streamGenerateContent",
            Self::CountTokens => "countTokens",
        }
    }

    /// The last segment of the path for this model.
    pub fn segment(self, model: &str) -> String {
        format!("{}:{}", bare(model), self.name())
    }
}

/// A model's name without the collection that Google's lists put before it.
pub(crate) fn bare(model: &str) -> &str {
    model.strip_prefix("models/").unwrap_or(model)
}

/// The body of an error with this HTTP status.
pub fn error(code: u16, message: &str) -> Value {
    let status = match code {
        402 => "FAILED_PRECONDITION",
        403 => "PERMISSION_DENIED",
        404 => "NOT_FOUND",
        _ => "INVALID_ARGUMENT",
    };
    json!({"error": {"code": code, "message": message, "status": status}})
}

/// The text of a part, unless it is a thought.
pub(crate) fn item_text(part: &Value) -> String {
    if part["thought"] == true { String::new() } else { string(&part["text"]) }
}

/// The call in a part. Gemini CLI trims a name before it looks for the tool.
pub(crate) fn call_in(part: &Value) -> Option<NativeCall> {
    let call = part.get(CALL).filter(|call| !call.is_null())?;
    let name =
        as_str(&call["name"]).trim_matches(|it: char| it.is_whitespace() || it == '\u{feff}');
    let arguments = if call["args"].is_object() { call["args"].to_string() } else { "{}".into() };
    Some(NativeCall { id: string(&call["id"]), name: name.into(), arguments, ..Default::default() })
}

/// The value of a part's `functionCall`. This format has no way to pass on arguments that are not
/// an object.
pub(crate) fn function_call(call: &NativeCall) -> Value {
    json!({"id": call.id, "name": call.name, "args": call.input().unwrap_or(json!({}))})
}

/// Another call with the id of the one at this place.
fn renamed(content: &Value, index: usize, call: &NativeCall) -> Value {
    function_call(&NativeCall { id: string(&content["parts"][index][CALL]["id"]), ..call.clone() })
}
