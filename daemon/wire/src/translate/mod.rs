//! Translates a model call from the runtime's format to the provider's, and its reply back.
//!
//! A request is read into a neutral form and written from it, and so is a reply. Nothing is kept
//! between calls: what a provider wants back travels through the runtime in a seal, and the same
//! history always gives the same bytes.

mod names;
mod reply;
mod request;
mod seal;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use bytes::Bytes;

use self::names::Names;
pub(crate) use self::names::{digest, takes_id};
pub use self::reply::ReplyTranslator;
pub use self::seal::without_seals;
use crate::Wire;

/// The model that a translated request goes to.
#[derive(Debug, Clone, Copy)]
pub struct Target<'a> {
    pub wire: Wire,
    pub model: &'a str,
    pub max_output_tokens: Option<u64>,
    pub context_window: Option<u64>,
    /// What the screen allows.
    pub provider_tools: &'a [String],
    /// Whether the path of a request in Gemini's format asked for a stream.
    pub streams: bool,
}

/// What is known of a translated request, and needed to translate its reply.
pub struct Translation {
    /// What could not be carried, each as a noun phrase.
    pub lost: Vec<String>,
    pub runtime: Wire,
    pub streams: bool,
    provider: Wire,
    model: String,
    names: Arc<Names>,
}

impl Translation {
    /// Translates a request that is in the format `runtime`, and has passed the screen. The result
    /// is screened too, and an error says why it may not leave.
    pub fn new(runtime: Wire, body: &[u8], target: &Target<'_>) -> Result<(Bytes, Self), String> {
        let request::Translated { body, lost, names, streams } =
            request::translate(runtime, body, target)?;
        let (provider, model) = (target.wire, target.model.into());
        Ok((body, Self { lost, runtime, streams, provider, model, names: Arc::new(names) }))
    }

    /// A translator for one reply to this request.
    pub fn reply(&self) -> ReplyTranslator {
        ReplyTranslator::new(self.provider, self.runtime, &self.model, self.names.clone())
    }
}
