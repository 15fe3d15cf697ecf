//! Makes room in a full context, by having the model summarise it.
//!
//! The request for a summary holds calls and results as they are in any other, with their ids and
//! their whole text. That is how the gateway finds the results that it has to withhold.

use crate::model;
use crate::transcript::Entry;
use crate::wire::{Purpose, Request};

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
pub fn is_due(request: &Request<'_>) -> bool {
    let (Some(window), entries) = (request.settings.context_window, request.entries) else {
        return false;
    };
    // With no reply yet, there is nothing that a summary could shorten.
    let Some(last) = entries.iter().rposition(|entry| matches!(entry, Entry::Reply(_))) else {
        return false;
    };
    let tokens = match &entries[last] {
        Entry::Reply(reply) if let Some(tokens) = reply.tokens => {
            tokens.saturating_add(bytes(&entries[last + 1..]) / BYTES_PER_TOKEN)
        }
        _ => request.body().to_string().len() as u64 / BYTES_PER_TOKEN,
    };
    tokens > window.saturating_mul(FULL) / 100
}

/// The entries that take the place of the request's: a summary, and the latest prompt unchanged.
pub async fn compact(request: &Request<'_>) -> Result<Vec<Entry>, String> {
    let note = |text: String| Entry::Note { text };
    Ok(match request.entries {
        [earlier @ .., prompt @ Entry::Prompt { .. }] => {
            vec![note(summarise(request, earlier).await?), prompt.clone()]
        }
        entries => {
            let prompt = entries.iter().rfind(|entry| matches!(entry, Entry::Prompt { .. }));
            let summary = note(format!("{}\n\n{CARRY_ON}", summarise(request, entries).await?));
            prompt.cloned().into_iter().chain([summary]).collect()
        }
    })
}

async fn summarise(request: &Request<'_>, all: &[Entry]) -> Result<String, String> {
    let is_summary =
        |entry: &Entry| matches!(entry, Entry::Note { text } if text.starts_with(SUMMARY));
    let mut kept = all;
    let mut dropped = &all[..0];
    let mut tools = request.tools;
    while !kept.is_empty() {
        // An earlier summary is short, and holds more than anything else that could be kept.
        let mut entries: Vec<_> =
            dropped.iter().filter(|entry| is_summary(entry)).cloned().collect();
        entries.extend((!dropped.is_empty()).then(|| Entry::Note { text: LEFT_OUT.into() }));
        entries.extend(kept.iter().cloned().chain([Entry::Note { text: ASK.into() }]));
        let request =
            Request { entries: &entries, tools, purpose: Purpose::Compaction, ..*request };
        match model::call(&request, &mut drop).await.map(|answer| answer.reply.text()) {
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
    Ok(match all.iter().find(|entry| is_summary(entry)) {
        Some(Entry::Note { text }) => format!("{text}\n\n{LEFT_OUT}"),
        _ => LEFT_OUT.into(),
    })
}

/// The newest whole exchanges that have at most half of the bytes, or else the last one alone,
/// or nothing if that is all there is. A turn allows few failed calls, so the steps are large.
fn newer_half(entries: &[Entry]) -> &[Entry] {
    let mut left = bytes(entries);
    let (half, mut rest) = (left / 2, &entries[..0]);
    for start in 1..entries.len() {
        left -= bytes(&entries[start - 1..start]);
        if !matches!(entries[start], Entry::Result { .. }) {
            rest = &entries[start..];
            if left <= half {
                break;
            }
        }
    }
    rest
}

fn bytes(entries: &[Entry]) -> u64 {
    let size = |entry| serde_json::to_vec(entry).map_or(0, |json| json.len() as u64);
    entries.iter().map(size).sum()
}
