//! A request that passes the screen is translated to plain JSON, and every translated reply can be
//! judged. The first line of the input is the request, and each other is the data of one frame.

#![no_main]

use cavvy_wire::sse::Frame;
use cavvy_wire::translate::{Target, Translation, without_seals};
use cavvy_wire::{Chunk, HeldReply, Progress, Wire, screen, strict_json};
use serde_json::value::RawValue;

libfuzzer_sys::fuzz_target!(|input: &str| {
    let (request, reply) = input.split_once('\n').unwrap_or((input, ""));
    for runtime in Wire::ALL {
        let screened = match runtime {
            Wire::Gemini => screen::gemini::check(request.to_owned().into(), "m", "m", &[]),
            _ => screen::check(request.as_bytes(), "m", &[]).map(|()| request.to_owned().into()),
        };
        let Ok(request) = screened else { continue };
        strict_json::parse(&without_seals(runtime, request.clone())).expect("it is plain JSON");
        for wire in Wire::ALL.into_iter().filter(|wire| *wire != runtime) {
            let target = Target { wire, model: "m", max_output_tokens: None, context_window: None, provider_tools: &[], streams: true };
            let Ok((body, translation)) = Translation::new(runtime, &request, &target) else { continue };
            let parsed = serde_json::from_slice::<Box<RawValue>>(&body);
            parsed.expect("it is JSON");
            if let Some((chunks, has_calls)) = translate(&translation, wire, reply) {
                let held = HeldReply::read(runtime, chunks, true).expect("it can be judged");
                assert_eq!(!held.calls.is_empty(), has_calls, "{wire:?} to {runtime:?}");
            }
        }
    }
});

fn translate(translation: &Translation, wire: Wire, reply: &str) -> Option<(Vec<Chunk>, bool)> {
    let (mut translator, mut progress, mut chunks) = (translation.reply(), Progress::new(wire), Vec::new());
    for line in reply.lines() {
        let chunk = Chunk::parse(Frame(format!("data: {line}\n\n").into()));
        progress.read(&chunk);
        chunks.extend(translator.frame(&chunk, &progress).ok()?);
    }
    chunks.extend(translator.finish(&progress).ok()?);
    Some((chunks, translator.has_calls()))
}
