//! Google's Gemini format. Its calls have no ids, as Google's may lack them.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::wire::{Answer, Block, Encoded, deltas, merged};

pub(super) fn encode(answer: &Answer) -> Encoded {
    let tokens = answer.usage;
    // Here the reply's count leaves out the thoughts.
    let usage = json!({
        "promptTokenCount": tokens.input,
        "cachedContentTokenCount": tokens.cached,
        "candidatesTokenCount": tokens.output.saturating_sub(tokens.reasoning),
        "thoughtsTokenCount": tokens.reasoning,
        "totalTokenCount": tokens.input + tokens.output,
    });
    let so_far = json!({"promptTokenCount": tokens.input, "totalTokenCount": tokens.input});
    let reply = |parts: &[Value], end: Value, usage: &Value| {
        let candidate = json!({"content": {"role": "model", "parts": parts}, "index": 0});
        json!({"candidates": [merged(&candidate, end)], "usageMetadata": usage, "responseId": answer.id("r", 0)})
    };
    let event = |data: Value| format!("data: {data}\r\n\r\n");

    // A reply has one signature: on its first call, or else on an empty text at its end.
    let scripted = answer.blocks.iter().find_map(|block| match block {
        Block::Reasoning { sealed, .. } => Some(sealed.clone()),
        _ => None,
    });
    let sealed = scripted.unwrap_or_else(|| BASE64_STANDARD.encode(answer.id("sig", 0)));
    let mut signature = json!({"thoughtSignature": sealed});
    let mut call = |name: &str, args: &Value| {
        merged(&json!({"functionCall": {"name": name, "args": args}}), signature.take())
    };
    let (mut parts, mut blocks) = (Vec::new(), Vec::new());
    for block in answer.blocks {
        let part = match block {
            Block::Text(text) => json!({"text": text}),
            Block::Reasoning { text, .. } => json!({"text": text, "thought": true}),
            Block::Call { name, input, .. } => call(name, input),
            Block::CustomCall { name, input } => call(name, &json!({"input": input})),
            Block::Native(part) => part.clone(),
        };
        let pieces = match part["text"].as_str() {
            Some(text) => {
                deltas(text).iter().map(|it| merged(&part, json!({"text": it}))).collect()
            }
            None => vec![part.clone()],
        };
        blocks.push(pieces.into_iter().map(|it| event(reply(&[it], json!({}), &so_far))).collect());
        parts.push(part);
    }
    let end = json!({"finishReason": answer.stop_reason(["MAX_TOKENS", "SAFETY", "STOP", "STOP"])});
    let last = merged(&json!({"text": ""}), signature.clone());
    let closing = vec![event(reply(&[last], end.clone(), &usage))];
    if let Some(part) = parts.last_mut() {
        *part = merged(part, signature);
    }
    Encoded { opening: Vec::new(), blocks, closing, whole: reply(&parts, end, &usage) }
}

pub(super) fn error(code: u16, message: &str) -> Value {
    let status = match code {
        401 => "UNAUTHENTICATED",
        403 => "PERMISSION_DENIED",
        404 => "NOT_FOUND",
        429 => "RESOURCE_EXHAUSTED",
        500 => "INTERNAL",
        501.. => "UNAVAILABLE",
        _ => "INVALID_ARGUMENT",
    };
    json!({"error": {"code": code, "message": message, "status": status}})
}
