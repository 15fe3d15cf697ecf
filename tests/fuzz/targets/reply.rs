//! A reply with a call is held, and what is passed on has only the calls and the text that were
//! judged. Each line of the input is the data of one frame.

#![no_main]

use cavvyd::fuzzing::{Draft, Frame, Splitter, Wire, hold, read_draft, release};

const MARKER: &str = "\u{2588}";

libfuzzer_sys::fuzz_target!(|lines: &str| {
    let stream: String = lines.lines().map(|line| format!("data: {line}\n\n")).collect();
    for wire in [Wire::Responses, Wire::Chat, Wire::Messages] {
        let held = || hold(wire, frames(stream.as_bytes()));
        let Some((draft, has_calls)) = held() else { continue };
        assert!(has_calls || draft.calls.is_empty(), "{wire:?}: its call would not be held");
        pass(wire, draft);

        let (mut draft, _) = held().expect("it is the same reply");
        draft.calls.iter_mut().for_each(|call| call.swap("nothing"));
        let has_text = draft.text.is_some();
        draft.replacement = has_text.then(|| MARKER.into());
        let text = pass(wire, draft).text.unwrap_or_default();
        assert_eq!(text.replace(MARKER, "").trim(), "", "{wire:?}: withheld text is passed on");
    }
});

/// The draft as the runtime gets it.
fn pass(wire: Wire, draft: Draft) -> Draft {
    let judged = calls(&draft);
    let passed = read_draft(wire, frames(&release(draft))).expect("what is passed on can be read");
    assert_eq!(calls(&passed), judged, "{wire:?}");
    passed
}

fn calls(draft: &Draft) -> Vec<(String, Option<String>, String)> {
    let calls = draft.calls.iter().cloned();
    let or_none = |text: String| if text.is_empty() { "{}".into() } else { text };
    calls.map(|call| (call.name, call.namespace, or_none(call.arguments))).collect()
}

fn frames(stream: &[u8]) -> Vec<Frame> {
    let mut splitter = Splitter::default();
    splitter.push(stream);
    std::iter::from_fn(|| splitter.frame().expect("the input is small")).collect()
}
