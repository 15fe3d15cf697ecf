//! Works out what one try of a call cost, from what the provider reports or else by an estimate.

use cavvy_wire::repair::estimate_tokens;
use cavvy_wire::{Progress, TokenUsage, is_overflow};
use hyper::HeaderMap;

use super::interceptor::CallEnd;
use super::price::Price;

const BYTES_PER_TOKEN: usize = 4;

/// The cost of one try.
pub(super) struct Meter<'a> {
    price: Option<&'a Price>,
    /// A rough count of the input, for a provider that never gives one.
    input: TokenUsage,
    accepted: bool,
    /// The cost that a header gave.
    header: Option<f64>,
}

impl<'a> Meter<'a> {
    pub(super) fn new(price: Option<&'a Price>, request: &[u8]) -> Self {
        let input = estimate_tokens(request);
        let input = TokenUsage { input, ..TokenUsage::default() };
        Self { price, input, accepted: false, header: None }
    }

    /// Takes the headers of a response that is a success, and guesses the cost of the input.
    pub(super) fn accept(&mut self, headers: &HeaderMap) -> f64 {
        let header = headers.get("x-litellm-response-cost");
        self.header = header.and_then(|cost| cost.to_str().ok()?.parse().ok());
        self.accepted = true;
        self.guess()
    }

    pub(super) fn end(self, progress: &Progress, failure: Option<String>) -> CallEnd {
        // Some proxies send zeros for a usage that they do not know.
        let tokens = progress.tokens.filter(|tokens| *tokens != TokenUsage::default());
        // LiteLLM sends its header before a stream's cost is known, as 0.
        let mut costs = [progress.cost, self.header].into_iter().flatten();
        let reported = costs.find(|cost| cost.is_finite() && *cost > 0.0);
        let is_counted = reported.is_some() || (tokens.is_some() && failure.is_none());
        CallEnd {
            accepted: self.accepted,
            guess: self.guess(),
            tokens,
            cost: reported.or_else(|| Some(self.price?.cost(&tokens?))),
            estimate: if is_counted { 0.0 } else { self.estimate(progress, tokens) },
            tool_calls: progress.tool_calls,
            failure,
            ..CallEnd::default()
        }
    }

    /// About what the input costs, if the price is known.
    pub(super) fn input_cost(&self) -> Option<f64> {
        self.price.map(|price| price.cost(&self.input))
    }

    fn guess(&self) -> f64 {
        self.input_cost().filter(|_| self.accepted).unwrap_or_default()
    }

    /// The cost of what the usage so far leaves out. Messages reports its input first.
    fn estimate(&self, progress: &Progress, tokens: Option<TokenUsage>) -> f64 {
        let is_billed = self.accepted && !progress.error.as_deref().is_some_and(is_overflow);
        let counted = tokens.map_or(0, |tokens| tokens.output);
        let output = (progress.size.div_ceil(BYTES_PER_TOKEN) as u64).saturating_sub(counted);
        let input = if tokens.is_some() { 0.0 } else { self.guess() };
        let output = TokenUsage { output, ..TokenUsage::default() };
        self.price.filter(|_| is_billed).map_or(0.0, |price| input + price.cost(&output))
    }
}
