//! The hooks through which a turn sees, changes or stops its model calls.

use bytes::Bytes;
use cavvy_wire::translate::Translation;
use cavvy_wire::{HeldReply, StopReason, TokenUsage, Wire};
use futures_util::future::BoxFuture;
use hyper::HeaderMap;
use serde_json::Value;
use tokio::sync::oneshot;

/// The running turn's hooks into the gateway. Any of these may wait for a person.
pub trait Interceptor: Send + Sync {
    fn report(&self, event: CallEvent) -> BoxFuture<'_, ()>;

    /// Decides on a call that is ready to leave, and may change it.
    fn admit<'a>(&'a self, request: &'a mut ModelRequest) -> BoxFuture<'a, Admission>;

    /// Decides on each try of an admitted call, whose input costs about `guess` if it has a price.
    /// Returns where to tell how the try ended, or why it must not be sent.
    fn begin_try(
        &self,
        guess: Option<f64>,
    ) -> BoxFuture<'_, Result<oneshot::Sender<CallEnd>, String>>;

    /// Judges the held part of a reply, and may change it. After an error none of it is passed on.
    fn review<'a>(
        &'a self,
        purpose: Purpose,
        reply: &'a mut HeldReply,
    ) -> BoxFuture<'a, Result<(), String>>;

    /// Runs a call to a host tool, if the policies allowed that call in a model's reply.
    fn run_tool(&self, call: HostToolCall) -> BoxFuture<'_, Result<String, String>>;

    /// The arguments with which the policies allowed this call in a model's reply. It gives them once.
    fn take_allowed(&self, call: &HostToolCall) -> Result<Value, String>;
}

/// A request on its way to the provider.
pub struct ModelRequest {
    pub wire: Wire,
    /// Whether it asks for a stream, in Gemini's format. The others say that in the body.
    pub streams: bool,
    pub purpose: Purpose,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// Set once an admitted request has been translated. The other fields are then the provider's.
    pub translation: Option<Translation>,
}

impl ModelRequest {
    /// A copy of a request that has not been translated.
    pub(super) fn copy(&self) -> Self {
        Self { headers: self.headers.clone(), body: self.body.clone(), translation: None, ..*self }
    }

    /// The format in which the runtime made the request, and reads the reply.
    pub(super) fn runtime_wire(&self) -> Wire {
        self.translation.as_ref().map_or(self.wire, |translation| translation.runtime)
    }
}

/// What a runtime says that a request is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Conversation,
    /// The conversation of one of the runtime's own sub-agents.
    SubAgent,
    Compaction,
    /// A request without tools from an agent that marks none of its requests: for a title, a
    /// summary or the like.
    Auxiliary,
}

/// Whether a request goes to the provider.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Admission {
    Send(Holds),
    Stop,
    /// No call is made, and the runtime gets this text as the model's final reply.
    Answer(String),
}

/// What the runtime may not see of a reply before the review.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Holds {
    pub calls: bool,
    pub text: bool,
    /// Whether the calls of a streamed reply are reviewed only to be shown.
    pub shown_calls: bool,
}

/// A `tools/call` from the sandbox.
#[derive(Debug)]
pub struct HostToolCall {
    pub name: String,
    pub arguments: Value,
    /// The model's id for the call, which some runtimes pass on.
    pub id: Option<String>,
}

/// A step in the life of a model call, which the gateway reports to the turn.
#[derive(Debug, Clone, PartialEq)]
pub enum CallEvent {
    /// The provider has accepted a try of a call, whose input alone may cost about this much.
    Accepted { guess: f64 },
    /// A try has failed, and another will follow.
    Retrying { notice: String, failed: CallEnd },
    /// A request was changed, after this try or else before the first.
    Repaired { notice: String, failed: Option<CallEnd> },
    /// A call that was allowed to leave is over.
    Ended(CallEnd),
    /// A request was turned down without reaching the provider.
    Refused(String),
    /// A part of a request could not be put into the provider's format.
    Untranslated(String),
}

/// How a model call ended, and what it used.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct CallEnd {
    pub accepted: bool,
    /// What `Accepted` guessed.
    pub guess: f64,
    /// Absent if the provider did not say.
    pub tokens: Option<TokenUsage>,
    /// Absent if the tokens or their price are unknown.
    pub cost: Option<f64>,
    /// About what it cost beyond `cost`, if the provider did not report all of its usage.
    pub estimate: f64,
    /// Whether the reply asked for tools, which may now run for any length of time.
    pub tool_calls: bool,
    /// Why the model stopped, if it completed a reply of the main conversation.
    pub stop: Option<StopReason>,
    pub failure: Option<String>,
    /// Whether the failure may have passed, and the runtime is to make the call again.
    pub is_due_again: bool,
    /// Whether the failure is a full context window, which a compaction may cure.
    pub is_overflow: bool,
    pub is_auxiliary: bool,
}
