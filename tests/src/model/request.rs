//! A recorded request, and the questions that tests ask of it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use super::Wire;

const BYTES_PER_TOKEN: usize = 4;
const TOKENS_PER_PICTURE: usize = 1500;

/// One request to the model.
#[derive(Debug, Clone, Serialize)]
pub struct Request {
    pub method: String,
    pub path: String,
    pub query: Option<String>,
    /// Names are in lower case, and the values of a repeated header are joined by `, `.
    pub headers: BTreeMap<String, String>,
    /// A body that is not JSON is kept as a string.
    pub body: Value,
    /// The body's length in bytes.
    pub size: usize,
}

impl Request {
    pub fn wire(&self) -> Option<Wire> {
        Wire::of_path(&self.path)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    /// The key, from any of the headers that providers take it in.
    pub fn key(&self) -> Option<&str> {
        let own = self.header("x-api-key").or(self.header("x-goog-api-key"));
        own.or_else(|| self.header("authorization")?.strip_prefix("Bearer "))
    }

    /// Whether some string in the body holds this text.
    pub fn mentions(&self, text: &str) -> bool {
        mentions(&self.body, text)
    }

    /// The size of the input as the model counts it: a token for four bytes of text, and 1,500 for
    /// a picture.
    pub fn tokens(&self) -> u64 {
        let fields = [
            "system",
            "instructions",
            "tools",
            "messages",
            "input",
            "systemInstruction",
            "contents",
        ];
        let bytes: usize = fields.iter().map(|field| weight(&self.body[field])).sum();
        bytes.div_ceil(BYTES_PER_TOKEN) as u64
    }

    /// The tools on offer, with those in namespaces and in codex's `additional_tools`.
    pub fn tools(&self) -> Vec<&Value> {
        let additional = list(&self.body["input"])
            .filter(|item| item["type"] == "additional_tools")
            .flat_map(|item| list(&item["tools"]));
        list(&self.body["tools"])
            .chain(additional)
            .flat_map(|tool| {
                tool["functionDeclarations"]
                    .as_array()
                    .map_or(std::slice::from_ref(tool), Vec::as_slice)
            })
            .flat_map(|tool| std::iter::once(tool).chain(list(&tool["tools"])))
            .map(|tool| tool.get("function").unwrap_or(tool))
            .collect()
    }

    /// The names of the tools on offer. One that has no name goes by its type.
    pub fn tool_names(&self) -> Vec<&str> {
        let tools = self.tools().into_iter();
        tools.filter_map(|tool| tool["name"].as_str().or(tool["type"].as_str())).collect()
    }

    /// The text of each tool result in the history, oldest first.
    pub fn tool_results(&self) -> Vec<String> {
        let messages = || list(&self.body["messages"]);
        let responses = list(&self.body["input"]).filter_map(|item| item.get("output"));
        let chat = messages().filter(|m| m["role"] == "tool").map(|m| &m["content"]);
        let blocks = messages()
            .flat_map(|message| list(&message["content"]))
            .filter(|block| block["type"] == "tool_result")
            .map(|block| &block["content"]);
        let gemini = list(&self.body["contents"])
            .flat_map(|content| list(&content["parts"]))
            .filter_map(|part| part["functionResponse"].get("response"))
            .map(|response| response.get("output").unwrap_or(&response["error"]));
        responses.chain(chat).chain(blocks).chain(gemini).map(text_of).collect()
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text_of(content: &Value) -> String {
    let parts = list(content).filter_map(|part| part["text"].as_str());
    content.as_str().into_iter().chain(parts).collect()
}

/// The bytes of text in a value.
fn weight(value: &Value) -> usize {
    match value {
        _ if matches!(value["type"].as_str(), Some("image" | "image_url" | "input_image"))
            || value["inlineData"].is_object() =>
        {
            TOKENS_PER_PICTURE * BYTES_PER_TOKEN
        }
        Value::String(string) => string.len(),
        Value::Array(values) => values.iter().map(weight).sum(),
        Value::Object(fields) => fields.values().map(weight).sum(),
        Value::Null | Value::Bool(_) | Value::Number(_) => 0,
    }
}

fn mentions(value: &Value, text: &str) -> bool {
    match value {
        Value::String(string) => string.contains(text),
        Value::Array(values) => values.iter().any(|value| mentions(value, text)),
        Value::Object(fields) => fields.values().any(|value| mentions(value, text)),
        Value::Null | Value::Bool(_) | Value::Number(_) => false,
    }
}
