//! What a script says, in terms that belong to no runtime and no wire format.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

/// The answer to one model call.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reply {
    pub items: Vec<Item>,
    pub usage: Usage,
    pub headers: BTreeMap<String, String>,
    /// If set, it is sent in place of the items.
    pub error: Option<HttpError>,
    /// If set, it is the body of that error, in place of the format's usual one.
    pub error_body: Option<Value>,
    /// If set, the reply ends early for this reason.
    pub stop: Option<Stop>,
}

/// Why a reply ends before the model has finished.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// The output limit. If the last item is a call, half of its arguments are missing.
    Length,
    Filter,
}

/// One step of a reply: something that the model says, or something that happens to its stream.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Item {
    Text(String),
    /// `sealed` is the encrypted content or the signature, which has to come back unchanged.
    Reasoning {
        text: String,
        sealed: String,
    },
    /// A command for whichever shell tool the request offers.
    Shell(String),
    /// A new file, by whichever file tool the request offers, or else by its shell.
    Write {
        path: String,
        content: String,
    },
    /// A call by name, whether or not such a tool is offered. Only Responses has namespaces.
    Call {
        name: String,
        namespace: Option<String>,
        input: Value,
    },
    /// Sent as it is: an output item, a content block, or the fields of a chat delta.
    Native(Value),
    /// Holds the stream until the gate of this name is released.
    Gate(String),
    /// Holds the stream for this many milliseconds.
    Pause(u64),
    /// Sends nothing more, and keeps the connection open.
    Stall,
    /// Drops the connection in the middle of the body.
    Cut,
    /// Ends the stream with the error event that goes with this status.
    Fail(HttpError),
    /// Ends the stream with an event that has this data.
    Frame(Value),
    /// Ends the body properly, but without the format's closing frames.
    End,
}

/// Token counts. Each format reports them in its own way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Usage {
    /// All input, including what was read from or written to the cache.
    pub input: u64,
    pub cached: u64,
    /// Only Messages reports this.
    pub cache_write: u64,
    /// All output, including reasoning.
    pub output: u64,
    pub reasoning: u64,
}

/// A refusal by the provider.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HttpError {
    pub status: u16,
    pub message: String,
}

impl Default for Usage {
    fn default() -> Self {
        Self { input: 100, cached: 0, cache_write: 0, output: 10, reasoning: 0 }
    }
}

impl Reply {
    pub fn of(items: impl IntoIterator<Item = Item>) -> Self {
        Self { items: items.into_iter().collect(), ..Self::default() }
    }

    pub fn text(text: impl Into<String>) -> Self {
        Self::of([Item::text(text)])
    }

    pub fn shell(command: impl Into<String>) -> Self {
        Self::of([Item::shell(command)])
    }

    pub fn error(status: u16, message: impl Into<String>) -> Self {
        Self { error: Some(HttpError { status, message: message.into() }), ..Self::default() }
    }

    /// What a call gets when the script has run out.
    pub fn exhausted() -> Self {
        Self::error(402, "the script has no reply left")
    }

    /// A refusal with exactly this body.
    pub fn raw_error(status: u16, body: Value) -> Self {
        Self { error_body: Some(body), ..Self::error(status, "") }
    }

    pub fn stop(self, stop: Stop) -> Self {
        Self { stop: Some(stop), ..self }
    }

    pub fn usage(self, usage: Usage) -> Self {
        Self { usage, ..self }
    }

    /// An empty value removes the header.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.insert(name.to_owned(), value.to_owned());
        self
    }

    pub fn retry_after(self, seconds: u64) -> Self {
        self.header("retry-after", &seconds.to_string())
    }
}

impl Item {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(text.into())
    }

    pub fn reasoning(text: &str, sealed: &str) -> Self {
        Self::Reasoning { text: text.to_owned(), sealed: sealed.to_owned() }
    }

    pub fn shell(command: impl Into<String>) -> Self {
        Self::Shell(command.into())
    }

    pub fn write(path: &str, content: &str) -> Self {
        Self::Write { path: path.to_owned(), content: content.to_owned() }
    }

    pub fn call(name: &str, input: Value) -> Self {
        Self::Call { name: name.to_owned(), namespace: None, input }
    }

    pub fn gate(name: &str) -> Self {
        Self::Gate(name.to_owned())
    }
}
