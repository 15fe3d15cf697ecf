//! What tokens cost.

use cavvy_wire::TokenUsage;
use serde::Deserialize;

use super::price_table::{self, Row};

/// What most providers charge for a thousand web searches.
const WEB_SEARCH: f64 = 10.0;
/// Claude Code's suffix for a model's window of a million tokens. No provider knows it.
pub const EXTENDED_CONTEXT: &str = "[1m]";

/// US dollars for a million tokens. A cache price that is absent is the one above it.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    input: f64,
    cached_input: Option<f64>,
    cache_write: Option<f64>,
    cache_write_1h: Option<f64>,
    output: f64,
    /// For a thousand searches.
    web_search: Option<f64>,
    /// The higher prices of a call with a long input.
    long: Option<Long>,
    /// The input that the model can take, for runtimes that need to be told when to compact.
    pub context_window: Option<u64>,
    /// The most tokens that one reply of the model can have.
    pub max_output: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Long {
    /// The input tokens above which the factors apply to the whole call.
    above: u64,
    input_factor: f64,
    output_factor: f64,
}

impl Price {
    /// The shipped price of the model with this name at this provider, or else at its maker.
    pub fn shipped(provider: &str, name: &str) -> Option<Self> {
        if provider == "ollama" && !name.ends_with("cloud") {
            return Some(Self::default());
        }
        let found = price_table::find(provider, name).map(|row| Self::of(&row));
        if provider == "openrouter" && name.ends_with(":free") {
            return Some(Self::default().with_limits_of(found));
        }
        found
    }

    fn of(Row { columns, factor }: &Row) -> Self {
        let [input, cached_input, cache_write, cache_write_1h, output, web_search, rest @ ..] =
            *columns;
        let [above, input_factor, output_factor, context_window, max_output] = rest;
        let long = || {
            let (input_factor, output_factor) = (input_factor?, output_factor?);
            Some(Long { above: above? as u64, input_factor, output_factor })
        };
        let price = Self {
            input: input.unwrap_or_default(),
            cached_input,
            cache_write,
            cache_write_1h,
            output: output.unwrap_or_default(),
            web_search,
            long: long(),
            context_window: context_window.map(|tokens| tokens as u64),
            max_output: max_output.map(|tokens| tokens as u64),
        };
        price.times(*factor)
    }

    /// Fills in the limits that this lacks.
    pub fn with_limits_of(self, other: Option<Self>) -> Self {
        let other = other.unwrap_or_default();
        let context_window = self.context_window.or(other.context_window);
        let fits = |output: &u64| context_window.is_none_or(|window| *output < window);
        Self {
            context_window,
            max_output: self.max_output.or(other.max_output.filter(fits)),
            ..self
        }
    }

    /// With each price of tokens multiplied.
    pub fn times(mut self, factor: f64) -> Self {
        let cache = [&mut self.cached_input, &mut self.cache_write, &mut self.cache_write_1h];
        for price in cache.into_iter().flatten().chain([&mut self.input, &mut self.output]) {
            *price *= factor;
        }
        self
    }

    pub fn check(&self) -> Result<(), String> {
        let factors = self.long.iter().flat_map(|long| [long.input_factor, long.output_factor]);
        let optional = [self.cached_input, self.cache_write, self.cache_write_1h, self.web_search];
        let optional = optional.into_iter().flatten();
        let mut all = [self.input, self.output].into_iter().chain(optional).chain(factors);
        if all.all(|price| price.is_finite() && price >= 0.0) {
            Ok(())
        } else {
            Err("a price must be 0 or more".into())
        }
    }

    pub(super) fn cost(&self, tokens: &TokenUsage) -> f64 {
        let cache_write = self.cache_write.unwrap_or(self.input);
        let input = tokens.fresh_input() as f64 * self.input
            + tokens.cached_input as f64 * self.cached_input.unwrap_or(self.input)
            + tokens.cache_write.saturating_sub(tokens.cache_write_1h) as f64 * cache_write
            + tokens.cache_write_1h as f64 * self.cache_write_1h.unwrap_or(cache_write);
        let output = tokens.output as f64 * self.output;
        let both = match &self.long {
            Some(long) if tokens.input > long.above => {
                input * long.input_factor + output * long.output_factor
            }
            _ => input + output,
        };
        let searches = tokens.searches as f64 * self.web_search.unwrap_or(WEB_SEARCH);
        both * (1.0 + f64::from(tokens.surcharge) / 100.0) / 1e6 + searches / 1e3
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::SERVICES;

    fn shipped(model: &str) -> Option<Price> {
        let (provider, name) = model.split_once('/').unwrap();
        Price::shipped(provider, name)
    }

    fn check(model: &str, tokens: TokenUsage, dollars: f64) {
        let cost = shipped(model).unwrap().cost(&tokens);
        assert!((cost - dollars).abs() < 1e-9, "{model} cost {cost}");
    }

    #[test]
    fn each_kind_of_token_has_its_own_price() {
        let tokens = TokenUsage {
            input: 100_000,
            cached_input: 40_000,
            output: 1000,
            ..TokenUsage::default()
        };
        check("openai/gpt-5.5", tokens, 0.3 + 0.02 + 0.03);
        check(
            "proxy/openai/gpt-5.5-2026-04-23",
            TokenUsage { input: 340_000, ..tokens },
            (1.5 + 0.02) * 2.0 + 0.03 * 1.5,
        );
        let written = TokenUsage { cache_write: 30_000, cache_write_1h: 10_000, ..tokens };
        let haiku = 0.03 + 0.004 + 0.025 + 0.02 + 0.005;
        check("anthropic/claude-haiku-4-5-20251001", written, haiku);
        let searched = TokenUsage { searches: 3, surcharge: 10, ..written };
        check("anthropic/claude-haiku-4-5", searched, haiku * 1.1 + 0.03);
        check("proxy/bedrock/us.anthropic.claude-haiku-4-5-20251001-v1:0", written, haiku * 1.1);
        check("ollama/deepseek-v4-pro", written, 0.0);
        check("openrouter/anthropic/claude-haiku-4.5:free", written, 0.0);
    }

    #[test]
    fn every_default_model_has_a_price_and_a_window() {
        let ours =
            SERVICES.iter().filter_map(|it| Some(format!("{}/{}", it.name, it.default_model?)));
        let runtimes = ["anthropic/claude-opus-5-6", "openai/gpt-6.3-astra"].map(String::from);
        for model in ours.chain(runtimes) {
            let price = shipped(&model).unwrap_or_default();
            assert!(price.input > 0.0 && price.context_window > Some(100_000), "{model}");
        }
        assert_eq!(shipped("anthropic/claude-haiku-4-5").unwrap().max_output, Some(64_000));
    }

    #[test]
    fn a_model_is_found_under_its_other_spellings() {
        for (spelling, model) in [
            ("anthropic/Claude-Opus-5.6", "anthropic/claude-opus-5-6"),
            ("anthropic/claude-opus-5-6-20991231", "anthropic/claude-opus-5-6"),
            ("anthropic/claude-opus-5-6-latest", "anthropic/claude-opus-5-6"),
            ("proxy/vertex_ai/claude-opus-5-6@default", "anthropic/claude-opus-5-6"),
            ("proxy/global.anthropic.claude-opus-5-6", "anthropic/claude-opus-5-6"),
            ("proxy/claude-3-5-haiku", "anthropic/claude-3-5-haiku-latest"),
            ("gemini/models/gemini-pro-latest", "gemini/gemini-pro-latest"),
            ("openrouter/openai/gpt-oss-120b:nitro", "openrouter/openai/gpt-oss-120b"),
            ("proxy/groq/openai/gpt-oss-120b", "groq/openai/gpt-oss-120b"),
        ] {
            assert_eq!(shipped(spelling), Some(shipped(model).unwrap()), "{spelling}");
        }
        assert_ne!(shipped("groq/openai/gpt-oss-120b"), shipped("openrouter/openai/gpt-oss-120b"));
    }

    #[test]
    fn a_similar_name_is_not_given_a_price() {
        for model in ["openai/gpt-5.5-turbo", "openai/gpt-5-20b", "ollama/unknown:cloud", "p/"] {
            assert_eq!(shipped(model), None, "{model}");
        }
    }
}
