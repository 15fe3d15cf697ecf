//! Makes room in a full context, by having the model summarise it.
//!
//! The request for a summary holds calls and results as they are in any other, with their ids and
//! their whole text. That is how the gateway finds the results that it has to withhold.

use cavvy_wire::repair::estimate_tokens;
use cavvy_wire::{Message, Request};

use crate::model;

/// The share of the context window, in percent, above which it counts as full.
const FULL: u64 = 80;

const ASK: &str = "\
The context is full, or the user has asked for room in it, so this conversation is about to be \
replaced by your summary of it. Write that summary now, and call no tool. Include all that is \
needed to carry on without the conversation: what the user asked for and every constraint that \
they set, what has been done and learnt, which files matter and in what state they are, what \
failed and why, and the next steps. Keep names, paths, commands and figures exact.";
const SUMMARY: &str = "The conversation so far was replaced by this summary of it, to make room.";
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
            tokens.saturating_add(messages[last + 1..].iter().map(tokens_of).sum())
        }
        _ => tokens_of(&request.body()),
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

/// The gateway shortens this request if it does not fit.
pub async fn summarise(
    gateway: &str,
    request: &Request<'_>,
    all: &[Message],
) -> Result<String, String> {
    let messages = [all, &[Message::Note { text: ASK.into() }]].concat();
    // Some servers ignore `tool_choice`, and the model then calls a tool.
    for tools in [request.tools, &[]] {
        let request = Request { messages: &messages, tools, forbids_tools: true, ..*request };
        let reply = model::call(gateway, &request, &mut drop).await;
        let text = reply.map_err(|failure| failure.message)?.0.text();
        if !text.trim().is_empty() {
            return Ok(format!("{SUMMARY}\n\n{text}"));
        }
    }
    Err("the model gave no summary of the conversation".into())
}

fn tokens_of(json: &impl serde::Serialize) -> u64 {
    serde_json::to_vec(json).map_or(0, |json| estimate_tokens(&json))
}
