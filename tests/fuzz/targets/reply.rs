//! A reply with a call is held, and what is passed on has only the calls and the text that were
//! judged. Each line of the input is the data of one frame.

#![no_main]

use cavvy_wire::sse::Splitter;
use cavvy_wire::{Chunk, HeldReply, Progress, Wire};

const MARKER: &str = "\u{2588}";

libfuzzer_sys::fuzz_target!(|lines: &str| {
    let stream: String = lines.lines().map(|line| format!("data: {line}\n\n")).collect();
    for wire in Wire::ALL {
        let held = || hold(wire, chunks(stream.as_bytes()));
        let Some((reply, has_calls)) = held() else { continue };
        assert!(has_calls || reply.calls.is_empty(), "{wire:?}: its call would not be held");
        pass(wire, reply);

        let (mut reply, _) = held().expect("it is the same reply");
        reply.calls.iter_mut().for_each(|call| call.swap("nothing"));
        let has_text = reply.text.is_some();
        reply.replacement = has_text.then(|| MARKER.into());
        let text = pass(wire, reply).text.unwrap_or_default();
        assert_eq!(text.replace(MARKER, "").trim(), "", "{wire:?}: withheld text is passed on");
    }
});

/// A complete reply that can be judged, and whether a policy on calls would have held it.
fn hold(wire: Wire, mut chunks: Vec<Chunk>) -> Option<(HeldReply, bool)> {
    let mut progress = Progress::new(wire);
    let last = chunks.iter().position(|chunk| {
        progress.read(chunk);
        progress.over
    });
    chunks.truncate(last.map_or(chunks.len(), |last| last + 1));
    let reply = HeldReply::read(wire, chunks, true).ok()?;
    (progress.complete && progress.error.is_none()).then_some((reply, progress.tool_calls))
}

/// The reply as the runtime gets it.
fn pass(wire: Wire, reply: HeldReply) -> HeldReply {
    let judged = calls(&reply);
    let passed = HeldReply::read(wire, chunks(&reply.write()), true).expect("what is passed on can be read");
    assert_eq!(calls(&passed), judged, "{wire:?}");
    passed
}

fn calls(reply: &HeldReply) -> Vec<(String, Option<String>, String)> {
    let calls = reply.calls.iter().cloned();
    let or_none = |text: String| if text.is_empty() { "{}".into() } else { text };
    calls.map(|call| (call.name, call.namespace, or_none(call.arguments))).collect()
}

fn chunks(stream: &[u8]) -> Vec<Chunk> {
    let mut splitter = Splitter::default();
    splitter.push(stream);
    std::iter::from_fn(|| splitter.frame().expect("the input is small")).map(Chunk::parse).collect()
}
