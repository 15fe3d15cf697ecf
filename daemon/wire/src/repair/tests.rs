//! Refusals in the providers' own words, and the requests that follow them.

use serde_json::{Value, json};

use super::*;
use crate::is_overflow;

fn attempt(wire: Wire, body: &Value, stage: Stage) -> Attempt {
    Attempt::new(wire, body.to_string().into(), stage)
}

fn sent(repairs: &Repairs, wire: Wire, body: &Value) -> Value {
    serde_json::from_slice(&repairs.apply(&attempt(wire, body, Stage::Ordinary))).unwrap()
}

/// What is remembered after these refusals of one request, each of which must be repaired.
#[track_caller]
fn after(wire: Wire, body: &Value, errors: &[&str]) -> Repairs {
    let (mut repairs, mut attempt) = (Repairs::default(), attempt(wire, body, Stage::Ordinary));
    for error in errors {
        let error = json!({"error": {"message": error}, "request_id": "req_9000"}).to_string();
        let outcome = repairs.learn(&mut attempt, Some(400), &error);
        assert!(matches!(outcome, Outcome::Repaired(_)), "{outcome:?} for {error}");
    }
    repairs
}

fn exchange() -> Value {
    json!({"max_tokens": 32_000, "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]})
}

#[test]
fn an_overflow_is_known_in_any_words_and_a_rate_limit_is_none() {
    let learn = |status, error| {
        Repairs::default().learn(
            &mut attempt(Wire::Chat, &exchange(), Stage::Ordinary),
            status,
            error,
        )
    };
    for (status, error) in [
        (400, "prompt is too long: 200001 tokens > 200000 maximum"),
        (400, "Your input exceeds the context window of this model."),
        (400, "request (9000 tokens) exceeds the available context size (8192 tokens)"),
        (500, "Context size has been exceeded."),
        (400, "prompt too long; exceeded max context length by 20 tokens"),
        (400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
        (400, "Current length is 9000 while limit is 8192"),
        (400, "Input tokens exceed the configured limit of 272000 tokens."),
        (400, "Too many input tokens. Max input tokens: 8192"),
        (400, "input length and `max_tokens` exceed context limit: 199000 + 32000 > 200000"),
        (413, "<html>"),
        (400, "Range of input length should be [1, 129024]"),
        (400, "prompt token count of 140000 exceeds the limit of 128000"),
        (400, "Prompt exceeds max length"),
        (413, "Request too large for model on tokens per minute (TPM): Limit 6000, Requested 9000"),
        (429, "Request too large for m on tokens per min (TPM): Limit 30000, Requested 95000."),
    ] {
        assert_eq!(learn(Some(status), error), Outcome::Overflow, "{error}");
    }
    for (status, error) in [
        (429, "Rate limit reached on tokens per min (TPM): Limit 6000, Used 5000, Requested 2000."),
        (400, "Too many tokens, please wait before trying again."),
        (429, "Rate limit reached: too many input tokens. Reduce the context length."),
        (400, "Invalid 'user': string too long."),
    ] {
        assert_eq!(learn(Some(status), error), Outcome::Other, "{error}");
        assert!(!is_overflow(error));
    }
}

#[test]
fn an_output_limit_is_lowered_to_what_the_refusal_allows() {
    for (error, limit) in [
        (
            "max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens for claude-3-20241022",
            8192,
        ),
        (
            "max_tokens is too large: 32000. This model supports at most 16384 completion tokens",
            16_384,
        ),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        (
            "maxOutputTokens value of 32000 but the supported range is from 1 (inclusive) to 8193 (exclusive)",
            8192,
        ),
        ("max_tokens is too large", 16_000),
        ("Request too large on tokens per minute (TPM): Limit 8000, Requested 34000, please", 5400),
        ("input length and `max_tokens` exceed context limit: 180000 + 32000 > 200000", 18_000),
        (
            "This model's maximum context length is 40000 tokens. However, you requested 42000 tokens (10000 in the messages, 32000 in the completion).",
            27_000,
        ),
        (
            "'max_tokens' is too large: 32000. This model's maximum context length is 40000 tokens and your request has 10000 input tokens (32000 > 40000 - 10000).",
            27_000,
        ),
    ] {
        let repairs = after(Wire::Chat, &exchange(), &[error]);
        assert_eq!(sent(&repairs, Wire::Chat, &exchange())["max_tokens"], limit, "{error}");
    }
    let renamed = after(Wire::Chat, &exchange(), &["Use 'max_completion_tokens' instead."]);
    let renamed = sent(&renamed, Wire::Chat, &exchange());
    assert_eq!(
        json!([renamed["max_tokens"], renamed["max_completion_tokens"]]),
        json!([null, 32_000])
    );
}

#[test]
fn the_room_for_a_reply_shrinks_as_the_conversation_grows() {
    let mut body = exchange();
    body["thinking"] = json!({"type": "enabled", "budget_tokens": 31_999});
    let error = "input length and `max_tokens` exceed context limit: 180000 + 32000 > 200000";
    let repairs = after(Wire::Messages, &body, &[error]);
    body["messages"][1]["content"] = json!("b".repeat(6001));
    let later = sent(&repairs, Wire::Messages, &body);
    assert_eq!(
        json!([later["max_tokens"], later["thinking"]["budget_tokens"]]),
        json!([16_000, 8000])
    );
}

#[test]
fn thinking_is_left_out_from_the_named_block_on_and_later_thinking_is_kept() {
    let thought = |signature: &str| {
        let thinking = json!({"type": "thinking", "thinking": "", "signature": signature});
        json!({"role": "assistant", "content": [thinking, {"type": "text", "text": "t"}]})
    };
    let plain = json!({"role": "assistant", "content": [{"type": "text", "text": "t"}]});
    let body = json!({"messages": [thought("a"), thought("b"), thought("c")]});
    let later = json!({"messages": [thought("a"), thought("b"), thought("c"), thought("d")]});
    let error = "messages.1.content.0: Invalid `signature` in `thinking` block.";
    let once = sent(&after(Wire::Messages, &body, &[error]), Wire::Messages, &later);
    assert_eq!(once["messages"], json!([thought("a"), plain, plain, thought("d")]));
    let twice = sent(&after(Wire::Messages, &body, &[error; 2]), Wire::Messages, &later);
    assert_eq!(twice["messages"], json!([plain, plain, plain, thought("d")]));
}

#[test]
fn encrypted_reasoning_goes_with_the_ids_that_refer_to_it() {
    let body = json!({"input": [
        {"type": "reasoning", "id": "rs_1", "encrypted_content": "x"},
        {"type": "function_call", "id": "fc_1", "call_id": "c"},
        {"type": "function_call_output", "call_id": "c", "output": ""},
    ]});
    let error = "The encrypted content for item rs_1 could not be verified.";
    let mut repairs = after(Wire::Responses, &body, &[error]);
    let expected = json!([{"type": "function_call", "call_id": "c"}, body["input"][2]]);
    assert_eq!(sent(&repairs, Wire::Responses, &body)["input"], expected);
    let mut again = attempt(Wire::Responses, &body, Stage::Ordinary);
    assert_eq!(repairs.learn(&mut again, Some(400), error), Outcome::Other);
}

fn with_pictures(count: usize) -> Value {
    let url = format!("data:image/png;base64,{}", "A".repeat(2000));
    let message =
        json!({"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]});
    json!({"messages": vec![message; count]})
}

fn shown(body: &Value) -> Vec<bool> {
    let messages = body["messages"].as_array().unwrap().iter();
    messages.map(|message| message["content"][0]["type"] != "text").collect()
}

#[test]
fn pictures_are_left_out_as_the_refusal_calls_for() {
    for (error, expected) in [
        ("Too many images in request. Max is 3.", [false, false, true, true, true]),
        ("request_too_large", [false, false, true, true, true]),
        (
            "messages.2.content.0.image.source.base64: image exceeds 5 MB maximum",
            [true, true, false, true, true],
        ),
        ("Could not process image", [true, true, true, false, true]),
        ("image_url is only supported by certain models.", [false; 5]),
    ] {
        let repairs = after(Wire::Chat, &with_pictures(4), &[error]);
        assert_eq!(shown(&sent(&repairs, Wire::Chat, &with_pictures(5))), expected, "{error}");
    }
}

#[test]
fn the_oldest_pictures_are_emptied_in_any_beginning_of_a_request() {
    let whole = with_pictures(4).to_string().into_bytes();
    for length in (0..whole.len()).step_by(97) {
        let mut json = whole[..length].to_vec();
        empty_oldest_pictures(&mut json, 5000);
        assert!(json.len() <= 5000);
        json.extend(&whole[length..]);
        let body = without_empty_pictures(Wire::Chat, &json.into());
        let shown = shown(&serde_json::from_slice(&body).unwrap());
        assert!(shown.is_sorted() && shown[2] && shown[0] == (length <= 5000), "{length}");
    }
}

#[test]
fn a_request_for_a_summary_shrinks_to_its_instructions_and_then_fails() {
    let body = json!({"tools": [{}], "messages": [
        {"role": "system", "content": "Rules."},
        {"role": "user", "content": "The task."},
        {"role": "assistant", "tool_calls": [{"function": {"name": "bash", "arguments": "{}"}}]},
        {"role": "tool", "content": "é".repeat(500_000)},
        {"role": "user", "content": "Summarise."},
    ]});
    let (mut repairs, mut attempt) =
        (Repairs::default(), attempt(Wire::Chat, &body, Stage::Summary));
    let mut texts = Vec::new();
    while repairs.learn(&mut attempt, Some(413), "") != Outcome::TooLarge {
        let sent: Value = serde_json::from_slice(&repairs.apply(&attempt)).unwrap();
        assert_eq!((&sent["messages"][0], &sent["tools"]), (&body["messages"][0], &Value::Null));
        texts.push(sent["messages"][1]["content"].as_str().unwrap().to_owned());
    }
    assert!(texts[0].starts_with("[user] The task.\n\n[assistant] bash"), "{:.99}", texts[0]);
    assert!(texts.iter().all(|text| text.ends_with("Summarise.")));
    assert!(texts.is_sorted_by(|a, b| a.len() > b.len()) && texts.last().unwrap().len() < 100);
}

#[test]
fn an_earlier_prompt_is_cut_and_the_latest_never() {
    let prompt = json!({"role": "user", "content": "x".repeat(9000)});
    let mut alone = attempt(Wire::Chat, &json!({"messages": [prompt]}), Stage::Ordinary);
    assert_eq!(Repairs::default().learn(&mut alone, Some(413), ""), Outcome::TooLarge);
    let body = json!({"messages": [prompt, prompt]});
    let sent = sent(&after(Wire::Chat, &body, &["prompt is too long"]), Wire::Chat, &body);
    assert!(sent["messages"][0].to_string().len() < 3200 && sent["messages"][1] == prompt);
}

#[test]
fn a_call_is_repaired_16_times() {
    let mut body = with_pictures(20);
    body["messages"][0]["role"] = json!("assistant");
    let (mut repairs, mut attempt) =
        (Repairs::default(), attempt(Wire::Chat, &body, Stage::Ordinary));
    let outcomes =
        std::iter::repeat_with(|| repairs.learn(&mut attempt, Some(400), "Invalid image"));
    assert_eq!(outcomes.take_while(|outcome| *outcome != Outcome::Other).count(), 16);
}

#[test]
fn a_label_in_a_request_for_a_summary_has_32_bytes() {
    let body = json!({"messages": [{"role": "r".repeat(5000), "content": ["a", "b", "Sum."]}]});
    let body = body.to_string();
    let mut body = Body::parse(Wire::Chat, body.as_bytes()).unwrap();
    assert_eq!(shorten::flatten(&mut body, usize::MAX), 2 * (32 + "[] a\n\n".len()));
}

#[test]
fn empty_messages_and_texts_are_filled_in_or_left_out() {
    let text = |text: &str| json!({"type": "text", "text": text});
    let thinking = json!({"type": "thinking", "thinking": "", "signature": "s"});
    let result = |content: Value| json!([{"type": "tool_result", "content": content}]);
    let talk = |contents: &[Value]| {
        let roles = ["user", "assistant"].into_iter().cycle();
        let message = |(role, content)| json!({"role": role, "content": content});
        json!({"messages": Vec::from_iter(roles.zip(contents).map(message))})
    };
    let body = talk(&[
        json!([text(" "), text("a")]),
        json!([thinking]),
        result(json!([text("")])),
        json!([]),
        json!(""),
        json!([text("")]),
    ]);
    let expected = talk(&[
        json!([text("a")]),
        json!([thinking, text("(empty)")]),
        result(json!([])),
        json!([text("(empty)")]),
        json!("(empty)"),
    ]);
    let error = "messages: text content blocks must be non-empty";
    let mut repairs = after(Wire::Messages, &body, &[error]);
    assert_eq!(sent(&repairs, Wire::Messages, &body), expected);
    let mut again = attempt(Wire::Messages, &body, Stage::Ordinary);
    assert_eq!(repairs.learn(&mut again, Some(400), error), Outcome::Other);
}

#[test]
fn another_models_history_is_made_to_follow_mistrals_rules() {
    let call = |id: &str| json!([{"id": id, "function": {"name": "f"}}]);
    let body = json!({"messages": [
        {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": call("toolu_1")},
        {"role": "tool", "tool_call_id": "toolu_1"},
        {"role": "user", "content": "a"},
    ]});
    let errors = [
        "Tool call id was toolu_1 but must be a-z, A-Z, 0-9, with a length of 9.",
        "Unexpected role 'user' after role 'tool'",
        "property 'reasoning_content' is unsupported",
    ];
    let id = crate::translate::digest("toolu_1");
    let expected = json!([
        {"role": "assistant", "tool_calls": call(&id)},
        {"role": "tool", "tool_call_id": id},
        {"role": "assistant", "content": "I have the results."},
        {"role": "user", "content": "a"},
    ]);
    assert_eq!(sent(&after(Wire::Chat, &body, &errors), Wire::Chat, &body)["messages"], expected);
}

#[test]
fn a_summary_that_reasoning_left_no_room_for_gets_more_room_and_less_reasoning() {
    let choice = json!({"message": {"reasoning_content": "Hm."}, "finish_reason": "length"});
    let stop = Some(crate::StopReason::Length);
    let flaw = Flaw::of_whole(Wire::Chat, &json!({"choices": [choice]}), stop).unwrap();
    let mut body = exchange();
    body["reasoning_effort"] = json!("high");
    let mut attempt = attempt(Wire::Chat, &body, Stage::Summary);
    for limit in [64_000, 128_000] {
        assert!(matches!(attempt.learn(flaw), Outcome::Repaired(_)));
        let sent: Value = serde_json::from_slice(&Repairs::default().apply(&attempt)).unwrap();
        assert_eq!(json!([sent["max_tokens"], sent["reasoning_effort"]]), json!([limit, "low"]));
    }
    assert_eq!(attempt.learn(flaw), Outcome::Other);
}
