//! The frames of a Gemini reply.

use serde_json::{Value, json};

use super::history::parts_mut;
use super::{CALL, SIGNATURE, call_in, function_call};
use crate::chunk::{Chunk, DataKind, Writer};
use crate::event::{Event, StopReason};
use crate::formats::{ensure_id, usage};
use crate::held::{HeldContent, HeldReply};
use crate::json::{arguments, as_str, list, sample, string};
use crate::{Progress, Wire};

/// Parts of the reasons with which Gemini ends a reply that it failed to finish.
const FAILED: [&str; 3] = ["MALFORMED", "TOOL_CALL", "SIGNATURE"];
/// The fields of a candidate that do not repeat its text.
const WORDLESS: [&str; 4] = ["content", "finishReason", "index", "safetyRatings"];

pub(crate) fn frame_parts(frame: &Value) -> impl Iterator<Item = &Value> {
    list(&frame["candidates"][0]["content"]["parts"])
}

/// Whether a client could find a call in a frame that [`frame_parts`] and [`call_in`] do not.
pub(crate) fn is_irregular(frame: &Value) -> bool {
    let (candidates, parts) = (&frame["candidates"], &frame["candidates"][0]["content"]["parts"]);
    let is_odd = |part: &Value| {
        !part["function_call"].is_null() || !(part[CALL].is_null() || part[CALL].is_object())
    };
    [candidates, parts].iter().any(|it| !(it.is_array() || it.is_null()))
        || !candidates[1].is_null()
        || list(parts).any(is_odd)
}

pub(super) fn decode(frame: &Value, earlier: &Progress, events: &mut Vec<Event>) {
    if is_irregular(frame) {
        events.extend([Event::Begun, Event::ToolCall]);
    }
    for part in frame_parts(frame) {
        let (text, is_call) = (string(&part["text"]), !part[CALL].is_null());
        events.extend((is_call || part["text"] != "").then_some(Event::Begun));
        events.extend(is_call.then_some(Event::ToolCall));
        events.push(if part["thought"] == true {
            Event::Reasoning(text)
        } else {
            Event::Text(text)
        });
    }
    let is_blocked = !frame["promptFeedback"]["blockReason"].is_null();
    let stop = match as_str(&frame["candidates"][0]["finishReason"]) {
        "" | "FINISH_REASON_UNSPECIFIED" => is_blocked.then_some(StopReason::Filtered),
        "STOP" => Some(StopReason::Complete),
        "MAX_TOKENS" | "CONTINUATION" => Some(StopReason::Length),
        reason if FAILED.iter().any(|word| reason.contains(word)) => {
            let message = format!("it stopped with the reason {}", sample(reason));
            events.push(Event::Error(json!({"message": message}).to_string()));
            None
        }
        _ => Some(StopReason::Filtered),
    };
    events.extend(stop.into_iter().flat_map(|stop| [Event::Stop(stop), Event::Complete]));
    events.extend(usage::of_gemini(frame, earlier));
}

/// Joins the pieces of a text. Thoughts are not wanted back.
pub(super) fn assemble(frame: &Value, parts: &mut Vec<Value>, _said: &str) {
    for part in frame_parts(frame).filter(|part| part.is_object() && part["thought"] != true) {
        let is_text = part["text"].is_string() && part[CALL].is_null();
        if let Some(last) = parts.last_mut().filter(|last| is_text && last[CALL].is_null())
            && let Some(Value::String(text)) = last.get_mut("text")
        {
            *text += as_str(&part["text"]);
            part.get(SIGNATURE).into_iter().for_each(|it| last[SIGNATURE] = it.clone());
        } else if !(is_text && part["text"] == "") {
            parts.push(part.clone());
        }
    }
}

/// Gives the call in a part an id if it has none, and says whether it did.
pub(super) fn identify(part: &mut Value) -> bool {
    let lacks = part[CALL].is_object() && as_str(&part[CALL]["id"]).is_empty();
    lacks.then(|| ensure_id(&mut part[CALL]["id"])).is_some()
}

/// Gives each call in a frame or a whole reply an id, and says whether any lacked one. Gemini CLI
/// would make up its own, which policies and events could not follow.
pub fn identify_calls(frame: &mut Value) -> bool {
    let parts = frame.pointer_mut("/candidates/0/content").into_iter().flat_map(parts_mut);
    parts.map(identify).filter(|lacked| *lacked).count() > 0
}

/// A provider's frame as Google's SDKs need it, or nothing if it has no data. They take only one
/// `data:` line: another line stops one of them, and is a part of the reply to another.
pub fn plain_frame(mut chunk: Chunk) -> Option<Chunk> {
    let line = chunk.raw.strip_suffix(b"\r\n\r\n").or(chunk.raw.strip_suffix(b"\n\n"));
    let data = line.and_then(|line| line.strip_prefix(b"data: "));
    let data = data.and_then(|data| str::from_utf8(data).ok());
    let is_plain = data.is_some_and(|data| !data.contains(['\r', '\n', '\u{2028}', '\u{2029}']));
    match chunk.kind {
        DataKind::Absent | DataKind::Blank | DataKind::Done => None,
        DataKind::Invalid => Some(chunk),
        DataKind::Json => {
            let is_changed = identify_calls(&mut chunk.json) || !is_plain;
            Some(if is_changed { Chunk::of(Wire::Gemini, chunk.json) } else { chunk })
        }
    }
}

/// A frame with these parts.
pub(crate) fn frame_of(parts: Vec<Value>) -> Value {
    let mut frame = json!({"candidates": [{"index": 0, "content": {"role": "model"}}]});
    frame["candidates"][0]["content"]["parts"] = parts.into();
    frame
}

/// A reply that is not streamed and has only this text.
pub fn text_reply(text: &str) -> Value {
    let mut reply = frame_of(vec![json!({"text": text})]);
    reply["candidates"][0]["finishReason"] = json!("STOP");
    reply
}

pub(super) fn read_held(chunks: &[Chunk]) -> HeldContent {
    if chunks.iter().any(|chunk| is_irregular(&chunk.json)) {
        return Err("it has several candidates, or a tool call in a form that is not known");
    }
    let parts = || chunks.iter().flat_map(|chunk| frame_parts(&chunk.json));
    let said = parts().filter(|part| part["thought"] != true).map(|part| arguments(&part["text"]));
    Ok((parts().filter_map(call_in).collect(), said.collect()))
}

/// Writes one frame for each that was held.
pub(super) fn write_held(held: &HeldReply, out: &mut Writer) {
    let (mut calls, mut replacement) = (held.calls.iter(), held.replacement.as_deref());
    for chunk in &held.chunks {
        let mut json = chunk.json.clone();
        if let Some(Value::Array(parts)) = json.pointer_mut("/candidates/0/content/parts") {
            parts.retain_mut(|part| {
                if held.replacement.is_some() && part["thought"] != true && !part["text"].is_null()
                {
                    part["text"] = json!(replacement.take().unwrap_or_default());
                }
                part[CALL].is_null()
                    || calls.next().map(|call| part[CALL] = function_call(call)).is_some()
            });
        }
        if let Some(Value::Object(fields)) = json.pointer_mut("/candidates/0") {
            fields.retain(|key, _| held.replacement.is_none() || WORDLESS.contains(&key.as_str()));
        }
        if frame_parts(&chunk.json).any(|part| !part[CALL].is_null()) {
            out.put(&json);
        } else {
            out.edited(chunk, &json);
        }
    }
}
