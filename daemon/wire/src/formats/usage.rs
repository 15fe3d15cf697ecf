//! Reads what a call used, in each of the ways in which providers report it.

use std::collections::HashSet;

use serde_json::Value;

use crate::Progress;
use crate::event::{Event, TokenUsage};
use crate::json::{as_str, list};

/// xAI's unit of cost.
const TICKS_PER_DOLLAR: f64 = 1e10;
/// The percentage that Anthropic adds for inference that stays in the US.
const US_SURCHARGE: u16 = 10;
/// The most that OpenAI's priority tier adds for any model. A project can make it the default.
const PRIORITY_SURCHARGE: u16 = 150;

pub(super) fn of_chat(chunk: &Value, earlier: &Progress) -> Option<Event> {
    // Groq and Moonshot have places of their own.
    let places = [&chunk["usage"], &chunk["x_groq"]["usage"], &chunk["choices"][0]["usage"]];
    let (tokens, usage) = places.into_iter().find_map(|it| Some((openai(it, chunk)?, it)))?;
    // A later chunk may repeat the usage with zeros, or without the cost.
    let tokens =
        earlier.tokens.filter(|_| tokens.input == 0 && tokens.output == 0).unwrap_or(tokens);
    Some(Event::Usage(tokens, cost(usage).or(earlier.cost)))
}

pub(super) fn of_response(response: &Value) -> Option<Event> {
    let mut tokens = openai(&response["usage"], response)?;
    let is_search = |item: &&Value| {
        item["type"] == "web_search_call"
            && !matches!(as_str(&item["action"]["type"]), "open_page" | "find_in_page")
    };
    let searches = list(&response["output"]).filter(is_search).count();
    tokens.searches = tokens.searches.max(searches as u64);
    Some(Event::Usage(tokens, cost(&response["usage"])))
}

/// Here `input_tokens` leaves out what the cache read and wrote. A frame's figures are totals so
/// far, and it may leave out those that have not changed.
pub(super) fn of_message(json: &Value, earlier: &Progress) -> Option<Event> {
    let usage = json.get("usage").filter(|usage| usage.is_object())?;
    // The top level leaves out some iterations, such as a compaction on the server.
    let update = |total: &mut u64, path: &str| {
        let read = |usage: &Value| usage.pointer(path).map_or(0, count);
        let iterations = list(&usage["iterations"]).map(read).fold(0, u64::saturating_add);
        *total = Some(read(usage).max(iterations)).filter(|new| *new > 0).unwrap_or(*total);
    };
    let mut tokens = earlier.tokens.unwrap_or_default();
    let mut fresh = tokens.fresh_input();
    update(&mut fresh, "/input_tokens");
    update(&mut tokens.cached_input, "/cache_read_input_tokens");
    update(&mut tokens.cache_write, "/cache_creation_input_tokens");
    update(&mut tokens.cache_write_1h, "/cache_creation/ephemeral_1h_input_tokens");
    update(&mut tokens.output, "/output_tokens");
    update(&mut tokens.searches, "/server_tool_use/web_search_requests");
    tokens.input = fresh.saturating_add(tokens.cached_input).saturating_add(tokens.cache_write);
    if usage["inference_geo"] == "us" {
        tokens.surcharge = US_SURCHARGE;
    }
    Some(Event::Usage(tokens, cost(usage).or(earlier.cost)))
}

/// Thoughts are counted apart from the reply, and what the provider's tools read apart from the
/// prompt. A frame's figures are totals so far.
pub(super) fn of_gemini(frame: &Value, earlier: &Progress) -> Option<Event> {
    let usage = &frame["usageMetadata"];
    let sum = |keys: [&str; 2]| count(&usage[keys[0]]).saturating_add(count(&usage[keys[1]]));
    let input = sum(["promptTokenCount", "toolUsePromptTokenCount"]);
    let beyond = count(&usage["totalTokenCount"]).saturating_sub(input);
    let queries = list(&frame["candidates"][0]["groundingMetadata"]["webSearchQueries"]);
    let queries: HashSet<_> =
        queries.filter_map(Value::as_str).filter(|it| !it.is_empty()).collect();
    // Before Gemini 3, a prompt is billed once however often it searches.
    let is_old = frame["modelVersion"].as_str().is_some_and(|it| it.contains("gemini-2"));
    let queries = if is_old { queries.len().min(1) } else { queries.len() };
    let before = earlier.tokens.unwrap_or_default();
    let tokens = TokenUsage {
        input: if input > 0 { input } else { before.input },
        cached_input: before.cached_input.max(count(&usage["cachedContentTokenCount"])),
        output: before.output.max(sum(["candidatesTokenCount", "thoughtsTokenCount"])),
        searches: before.searches.max(queries as u64),
        ..before
    };
    let output = if input > 0 { tokens.output.max(beyond) } else { tokens.output };
    (tokens != TokenUsage::default()).then_some(Event::Usage(TokenUsage { output, ..tokens }, None))
}

/// Reads OpenAI's usage, whose two formats differ only in what they call input and output.
fn openai(usage: &Value, reply: &Value) -> Option<TokenUsage> {
    let either = |[chat, responses]: [&str; 2]| {
        usage.get(chat).filter(|it| !it.is_null()).unwrap_or(&usage[responses])
    };
    let mut input = either(["prompt_tokens", "input_tokens"]).as_u64()?;
    let output = count(either(["completion_tokens", "output_tokens"]));
    let details = either(["prompt_tokens_details", "input_tokens_details"]);
    let most = |places: &[&Value]| places.iter().copied().map(count).max().unwrap_or(0);
    let cached_input = most(&[
        &details["cached_tokens"],
        &usage["prompt_cache_hit_tokens"],
        &usage["cache_read_input_tokens"],
        &usage["cached_tokens"],
    ]);
    let cache_write = most(&[
        &details["cache_write_tokens"],
        &details["cache_creation_tokens"],
        &usage["cache_creation_input_tokens"],
    ]);
    // Some proxies leave the cache out of the input, as Anthropic does.
    let cache = cached_input.saturating_add(cache_write);
    let beyond = |input: u64| count(&usage["total_tokens"]).saturating_sub(input);
    let reasoning =
        &either(["completion_tokens_details", "output_tokens_details"])["reasoning_tokens"];
    let rest = beyond(input).saturating_sub(output);
    if cache > input || (rest == cache && rest != count(reasoning)) {
        input = input.saturating_add(cache);
    }
    let is_priority = matches!(as_str(&reply["service_tier"]), "priority" | "fast");
    Some(TokenUsage {
        input,
        cached_input,
        cache_write,
        cache_write_1h: count(
            &details["cache_creation_token_details"]["ephemeral_1h_input_tokens"],
        ),
        // xAI and Gemini count reasoning only in the total.
        output: output.max(beyond(input)),
        searches: count(&usage["server_tool_use"]["web_search_requests"]),
        surcharge: if is_priority { PRIORITY_SURCHARGE } else { 0 },
    })
}

/// The dollars that the provider says that the call cost, if it says all of them.
fn cost(usage: &Value) -> Option<f64> {
    let ticks = usage["cost_in_usd_ticks"].as_f64().map(|ticks| ticks / TICKS_PER_DOLLAR);
    let charged = usage["cost"].as_f64().or(usage["cost"]["total_cost"].as_f64()).or(ticks);
    // With the user's own key, OpenRouter charges only its fee, and the maker the rest. Otherwise
    // its charge includes what it paid.
    let upstream = usage["cost_details"]["upstream_inference_cost"].as_f64().filter(|it| *it > 0.0);
    if usage["is_byok"].as_bool().unwrap_or(upstream > charged) {
        Some(upstream? + charged.unwrap_or(0.0))
    } else {
        charged
    }
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Wire;

    const PLAIN: TokenUsage = TokenUsage {
        input: 100,
        cached_input: 0,
        cache_write: 0,
        cache_write_1h: 0,
        output: 10,
        searches: 0,
        surcharge: 0,
    };

    fn read(wire: Wire, frames: &[Value]) -> (Option<TokenUsage>, Option<f64>) {
        let mut progress = Progress::new(wire);
        frames.iter().for_each(|frame| drop(progress.decode(frame)));
        (progress.tokens, progress.cost)
    }

    /// A Chat usage of 100 and 10 tokens, with these fields too.
    fn usage(mut fields: Value) -> Value {
        (fields["prompt_tokens"], fields["completion_tokens"]) = (json!(100), json!(10));
        fields
    }

    #[test]
    fn no_token_is_left_out_and_none_is_counted_twice() {
        let reasoning = json!({"reasoning_tokens": 40});
        let cached = TokenUsage { cached_input: 40, ..PLAIN };
        for (fields, expected) in [
            (json!({"total_tokens": 110, "completion_tokens_details": reasoning}), PLAIN),
            (json!({"total_tokens": 150}), TokenUsage { output: 50, ..PLAIN }),
            (
                json!({"total_tokens": 150, "cached_tokens": 40, "completion_tokens_details": reasoning}),
                TokenUsage { output: 50, ..cached },
            ),
            (json!({"total_tokens": 110, "prompt_cache_hit_tokens": 40}), cached),
            (
                json!({"total_tokens": 150, "cache_read_input_tokens": 40}),
                TokenUsage { input: 140, ..cached },
            ),
            (
                json!({"cache_creation_input_tokens": 900}),
                TokenUsage { input: 1000, cache_write: 900, ..PLAIN },
            ),
        ] {
            let chunk = json!({"usage": usage(fields)});
            assert_eq!(read(Wire::Chat, std::slice::from_ref(&chunk)).0, Some(expected), "{chunk}");
        }
    }

    #[test]
    fn usage_is_found_in_each_servers_place_and_outlasts_zeros() {
        let usage = usage(json!({"cost": 2.0}));
        let zeros = json!({"usage": {"prompt_tokens": 0, "completion_tokens": 0}});
        for chunk in [json!({"x_groq": {"usage": usage}}), json!({"choices": [{"usage": usage}]})] {
            assert_eq!(read(Wire::Chat, &[chunk, zeros.clone()]), (Some(PLAIN), Some(2.0)));
        }
    }

    #[test]
    fn a_reported_cost_is_the_whole_cost() {
        let upstream = |cost: f64| json!({"upstream_inference_cost": cost});
        for (fields, expected) in [
            (json!({"cost": 0.5, "is_byok": true, "cost_details": upstream(10.0)}), Some(10.5)),
            (json!({"cost": 0.5, "cost_details": upstream(10.0)}), Some(10.5)),
            (json!({"cost": 10, "is_byok": false, "cost_details": upstream(10.0)}), Some(10.0)),
            (json!({"cost": 10, "cost_details": upstream(10.0)}), Some(10.0)),
            (json!({"cost": 0.5, "is_byok": true}), None),
            (json!({"cost_in_usd_ticks": 2_500_000_000u64}), Some(0.25)),
            (json!({"cost": {"total_cost": 3.0}}), Some(3.0)),
        ] {
            let usage = usage(fields);
            for (wire, frame) in [
                (Wire::Chat, json!({"usage": usage})),
                (Wire::Messages, json!({"type": "message_delta", "usage": usage})),
                (
                    Wire::Responses,
                    json!({"type": "response.completed", "response": {"usage": usage}}),
                ),
            ] {
                assert_eq!(read(wire, &[frame]).1, expected, "{wire:?} {usage}");
            }
        }
    }

    #[test]
    fn iterations_searches_and_surcharges_are_counted() {
        let step = |input: u64| json!({"input_tokens": input, "output_tokens": 10});
        let mut last = step(100);
        last["iterations"] = json!([step(900), step(100)]);
        last["server_tool_use"] = json!({"web_search_requests": 3});
        last["inference_geo"] = json!("us");
        let all = TokenUsage { input: 1000, output: 20, searches: 3, surcharge: 10, ..PLAIN };
        let frame = json!({"type": "message_delta", "usage": last});
        assert_eq!(read(Wire::Messages, &[frame]).0, Some(all));

        let call = |action: &str| json!({"type": "web_search_call", "action": {"type": action}});
        let output = [call("search"), call("open_page")];
        let response = json!({"usage": step(100), "output": output, "service_tier": "priority"});
        let frame = json!({"type": "response.completed", "response": response});
        let all = TokenUsage { searches: 1, surcharge: 150, ..PLAIN };
        assert_eq!(read(Wire::Responses, &[frame]).0, Some(all));
    }
}
