//! What tokens cost.

use std::collections::HashMap;
use std::sync::LazyLock;

use cavvy_wire::TokenUsage;
use serde::Deserialize;

static SHIPPED: LazyLock<HashMap<String, Price>> = LazyLock::new(|| {
    toml::from_str(include_str!("prices.toml")).expect("a test parses the shipped table")
});

/// US dollars for a million tokens. A cache price that is absent is the one above it.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    input: f64,
    cached_input: Option<f64>,
    cache_write: Option<f64>,
    cache_write_1h: Option<f64>,
    output: f64,
    /// The higher prices of a call with a long input.
    long: Option<Long>,
    /// The input that the model can take, for runtimes that need to be told when to compact.
    pub context_window: Option<u64>,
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
    /// Looks a model up in the shipped table, also with a proxy's prefix or a snapshot's date.
    pub fn shipped(model: &str) -> Option<Self> {
        let name = model.rsplit('/').next().unwrap_or(model);
        let is_date = |date: &str| {
            let digits = date.replace('-', "");
            digits.len() == 6 && digits.bytes().all(|byte| byte.is_ascii_digit())
        };
        let dated = name.rsplit_once("-20").filter(|(_, date)| is_date(date));
        SHIPPED.get(dated.map_or(name, |(name, _)| name)).cloned()
    }

    pub fn check(&self) -> Result<(), String> {
        let factors = self.long.iter().flat_map(|long| [long.input_factor, long.output_factor]);
        let cache =
            [self.cached_input, self.cache_write, self.cache_write_1h].into_iter().flatten();
        let mut all = [self.input, self.output].into_iter().chain(cache).chain(factors);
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
        match &self.long {
            Some(long) if tokens.input > long.above => {
                (input * long.input_factor + output * long.output_factor) / 1e6
            }
            _ => (input + output) / 1e6,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(model: &str, tokens: TokenUsage, dollars: f64) {
        let cost = Price::shipped(model).unwrap().cost(&tokens);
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
        check("gpt-5.5", tokens, 0.3 + 0.02 + 0.03);
        check(
            "openai/gpt-5.5-2026-04-23",
            TokenUsage { input: 340_000, ..tokens },
            (1.5 + 0.02) * 2.0 + 0.03 * 1.5,
        );
        let written = TokenUsage { cache_write: 30_000, cache_write_1h: 10_000, ..tokens };
        check("claude-haiku-4-5-20251001", written, 0.03 + 0.004 + 0.025 + 0.02 + 0.005);
    }

    #[test]
    fn a_similar_name_is_not_given_a_price() {
        assert!(SHIPPED.values().all(|price| price.check().is_ok()));
        assert_eq!(Price::shipped("gpt-5.5-turbo"), None);
        assert_eq!(Price::shipped("gpt-5-20b"), None);
    }
}
