//! Makes room in a full context, by having the model summarise it.
//!
//! The request for a summary holds calls and results as they are in any other, with their ids and
//! their whole text. That is how the gateway finds the results that it has to withhold.

use cavvy_wire::{Message, Request};

use crate::model;

/// The share of the context window, in percent, above which it counts as full.
const FULL: u64 = 80;
const BYTES_PER_TOKEN: u64 = 4;

const ASK: &str = "\
The context is full, so this conversation is about to be replaced by your summary of it. Write \
that summary now, and call no tool. Include all that is needed to carry on without the \
conversation: what the user asked for and every constraint that they set, what has been done and \
learnt, which files matter and in what state they are, what failed and why, and the next steps. \
Keep names, paths, commands and figures exact.";
const SUMMARY: &str = "The conversation so far was replaced by this summary of it, to make room.";
const LEFT_OUT: &str =
    "A part of the conversation is left out here, because it did not fit the context.";
const CARRY_ON: &str = "Carry on with the task from where you were.";

/// Whether the next request would come too close to the end of the context window.
pub fn is_due(request: &Request<'_>, context_window: Option<u64>) -> bool {
    let (Some(window), messages) = (context_window, request.messages) else {
        return false;
    };
    // With no reply yet, there is nothing that a summary could shorten.
    let Some(last) = messages.iter().rposition(|message| matches!(message, Message::Reply(_)))
    else {
        return false;
    };
    let tokens = match &messages[last] {
        Message::Reply(reply) if let Some(tokens) = reply.tokens => {
            tokens.saturating_add(bytes(&messages[last + 1..]) / BYTES_PER_TOKEN)
        }
        _ => request.body().to_string().len() as u64 / BYTES_PER_TOKEN,
    };
    tokens > window.saturating_mul(FULL) / 100
}

/// The messages that take the place of the request's: a summary, and the latest prompt unchanged.
pub async fn compact(gateway: &str, request: &Request<'_>) -> Result<Vec<Message>, String> {
    let note = |text: String| Message::Note { text };
    Ok(match request.messages {
        [earlier @ .., prompt @ Message::Prompt { .. }] => {
            vec![note(summarise(gateway, request, earlier).await?), prompt.clone()]
        }
        messages => {
            let prompt = messages.iter().rfind(|message| matches!(message, Message::Prompt { .. }));
            let summary =
                note(format!("{}\n\n{CARRY_ON}", summarise(gateway, request, messages).await?));
            prompt.cloned().into_iter().chain([summary]).collect()
        }
    })
}

async fn summarise(
    gateway: &str,
    request: &Request<'_>,
    all: &[Message],
) -> Result<String, String> {
    let is_summary =
        |message: &Message| matches!(message, Message::Note { text } if text.starts_with(SUMMARY));
    let mut kept = all;
    let mut dropped = &all[..0];
    let mut tools = request.tools;
    while !kept.is_empty() {
        // An earlier summary is short, and holds more than anything else that could be kept.
        let mut messages: Vec<_> =
            dropped.iter().filter(|message| is_summary(message)).cloned().collect();
        messages.extend((!dropped.is_empty()).then(|| Message::Note { text: LEFT_OUT.into() }));
        messages.extend(kept.iter().cloned().chain([Message::Note { text: ASK.into() }]));
        let request = Request { messages: &messages, tools, forbids_tools: true, ..*request };
        match model::call(gateway, &request, &mut drop).await.map(|(reply, _)| reply.text()) {
            // Some servers ignore `tool_choice`, and the model has called a tool.
            Ok(text) if text.trim().is_empty() && !tools.is_empty() => tools = &[],
            Ok(text) if text.trim().is_empty() => {
                return Err("the context is full, and the model gave no summary of it".into());
            }
            Ok(text) => return Ok(format!("{SUMMARY}\n\n{text}")),
            Err(failure) if failure.overflow => kept = newer_half(kept),
            Err(failure) => return Err(failure.message),
        }
        dropped = &all[..all.len() - kept.len()];
    }
    Ok(match all.iter().find(|message| is_summary(message)) {
        Some(Message::Note { text }) => format!("{text}\n\n{LEFT_OUT}"),
        _ => LEFT_OUT.into(),
    })
}

/// The newest whole exchanges that have at most half of the bytes, or else the last one alone,
/// or nothing if that is all there is. A turn allows few failed calls, so the steps are large.
fn newer_half(messages: &[Message]) -> &[Message] {
    let mut left = bytes(messages);
    let (half, mut rest) = (left / 2, &messages[..0]);
    for start in 1..messages.len() {
        left -= bytes(&messages[start - 1..start]);
        if !matches!(messages[start], Message::Result { .. }) {
            rest = &messages[start..];
            if left <= half {
                break;
            }
        }
    }
    rest
}

fn bytes(messages: &[Message]) -> u64 {
    let size = |message| serde_json::to_vec(message).map_or(0, |json| json.len() as u64);
    messages.iter().map(size).sum()
}
