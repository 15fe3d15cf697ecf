//! The wire formats: how each words a request, and how its stream becomes a reply.
//!
//! A reply goes back in its own format as it came. In another, only its text and calls do.

mod chat;
mod messages;
mod responses;
#[cfg(test)]
mod tests;

use serde_json::{Value, json};

use crate::protocol::{Event, Settings, Sink, Wire};
use crate::transcript::{Entry, Reply};

/// A tool as the model is told of it.
#[derive(Debug, Clone)]
pub struct Tool {
    pub name: String,
    pub description: String,
    pub schema: Value,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// As the model wrote them, which may not be JSON.
    pub arguments: String,
}

#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub settings: &'a Settings,
    pub conversation: &'a str,
    pub system: &'a str,
    pub tools: &'a [Tool],
    pub entries: &'a [Entry],
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Work,
    Compaction,
}

pub struct Answer {
    pub reply: Reply,
    pub stop: Stop,
}

/// Why the model stopped. Whether it called tools is told by the reply, as servers differ here.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Complete,
    Length,
    Filtered,
}

impl Stop {
    fn named(reason: &str) -> Self {
        match reason {
            "length" | "max_tokens" | "max_output_tokens" | "model_context_window_exceeded" => {
                Self::Length
            }
            "content_filter" | "refusal" => Self::Filtered,
            _ => Self::Complete,
        }
    }
}

impl Wire {
    pub(crate) fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Responses => "/v1/responses",
            Self::Messages => "/v1/messages",
        }
    }

    pub(crate) fn headers(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Chat | Self::Responses => &[],
            Self::Messages => &[("anthropic-version", "2023-06-01")],
        }
    }
}

impl Request<'_> {
    pub fn body(&self) -> Value {
        let mut body = match self.settings.wire {
            Wire::Chat => chat::body(self),
            Wire::Responses => responses::body(self),
            Wire::Messages => messages::body(self),
        };
        body["model"] = json!(self.settings.model);
        body["stream"] = json!(true);
        if self.tools.is_empty() {
            (body["tools"], body["tool_choice"]) = (Value::Null, Value::Null);
        }
        if let Some(fields) = body.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        body
    }

    /// A summary's request keeps the tools, so that the provider's cache still serves it.
    fn forbids_tools(&self) -> bool {
        self.purpose == Purpose::Compaction
    }
}

impl Reply {
    pub fn text(&self) -> String {
        match self.wire {
            Wire::Chat => self.items.iter().map(chat::text).collect(),
            Wire::Responses => self.items.iter().map(responses::text).collect(),
            Wire::Messages => self.items.iter().map(messages::text).collect(),
        }
    }

    pub fn calls(&self) -> Vec<Call> {
        match self.wire {
            Wire::Chat => self.items.iter().flat_map(chat::calls).collect(),
            Wire::Responses => self.items.iter().filter_map(responses::call).collect(),
            Wire::Messages => self.items.iter().filter_map(messages::call).collect(),
        }
    }

    /// Providers refuse a message with nothing in it.
    fn is_empty(&self) -> bool {
        self.text().trim().is_empty() && self.calls().is_empty()
    }
}

impl Call {
    pub fn input(&self) -> Result<Value, String> {
        match serde_json::from_str(&self.arguments) {
            Ok(input @ Value::Object(_)) => Ok(input),
            Ok(_) => Err("The arguments must be a JSON object.".into()),
            Err(error) => Err(format!("The arguments are not valid JSON: {error}.")),
        }
    }

    /// Many servers parse the arguments in a history, and would refuse all of it for a bad one.
    fn valid_arguments(&self) -> &str {
        if self.input().is_ok() { &self.arguments } else { "{}" }
    }
}

/// Puts a reply together from its frames.
pub struct Reader<'a> {
    wire: Wire,
    sink: Sink<'a>,
    items: Vec<Value>,
    /// What has gone to the sink as text.
    said: String,
    tokens: Option<u64>,
    stop: Option<Stop>,
    over: bool,
}

impl<'a> Reader<'a> {
    pub fn new(wire: Wire, sink: Sink<'a>) -> Self {
        Self {
            wire,
            sink,
            items: Vec::new(),
            said: String::new(),
            tokens: None,
            stop: None,
            over: false,
        }
    }

    pub fn frame(&mut self, frame: &Value) {
        match self.wire {
            Wire::Chat => chat::read(self, frame),
            Wire::Responses => responses::read_frame(self, frame),
            Wire::Messages => messages::read_frame(self, frame),
        }
    }

    /// Reads the reply of a server that does not stream.
    pub fn whole(&mut self, reply: &Value) {
        match self.wire {
            Wire::Chat => chat::read(self, reply),
            Wire::Responses => responses::read_whole(self, reply),
            Wire::Messages => messages::read_whole(self, reply),
        }
    }

    pub fn is_over(&self) -> bool {
        self.over
    }

    pub fn finish(mut self) -> Result<Answer, String> {
        let stop = self.stop.ok_or("the model's reply ended before it was complete")?;
        let tidy = match self.wire {
            Wire::Chat => chat::tidy,
            Wire::Responses => responses::tidy,
            Wire::Messages => messages::tidy,
        };
        let mut items = std::mem::take(&mut self.items);
        items.iter_mut().for_each(|item| tidy(item, stop));
        let reply =
            Reply { wire: self.wire, items, tokens: self.tokens.filter(|tokens| *tokens > 0) };
        if self.said.is_empty() {
            self.say(&reply.text());
        }
        Ok(Answer { reply, stop })
    }

    fn say(&mut self, delta: &str) {
        if !delta.is_empty() {
            self.said += delta;
            (self.sink)(Event::Text { delta: delta.into() });
        }
    }

    fn think(&mut self, delta: &str) {
        if !delta.is_empty() {
            (self.sink)(Event::Reasoning { delta: delta.into() });
        }
    }
}

fn string(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn append(to: &mut Value, more: &str) {
    match to {
        Value::String(text) => *text += more,
        other => *other = more.into(),
    }
}

/// The sum of those of the counts that are there.
fn total(usage: &Value, counts: &[&str]) -> Option<u64> {
    counts.iter().filter_map(|count| usage[count].as_u64()).reduce(u64::saturating_add)
}

/// Gives a call an id if the server did not.
fn ensure_id(id: &mut Value) {
    if string(id).is_empty() {
        *id = format!("call_{:024x}", fastrand::u128(..1 << 96)).into();
    }
}

/// Makes arguments the text of an object. A call may have none, unless it was cut before them.
fn ensure_text(arguments: &mut Value, stop: Stop) {
    match &*arguments {
        Value::Null | Value::String(_) if string(arguments).trim().is_empty() => {
            *arguments = if stop == Stop::Length { "" } else { "{}" }.into();
        }
        Value::String(_) => {}
        other => *arguments = other.to_string().into(),
    }
}
