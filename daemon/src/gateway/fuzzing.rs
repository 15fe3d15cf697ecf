//! The gateway's parsers, for `crate::fuzzing`.

use cavvy_agent::sse::Frame;

use super::wire::Reading;
use super::{Draft, Wire};

pub fn screen(body: &[u8], model: &str, provider_tools: &[String]) -> Result<(), String> {
    super::screen::check(body, model, provider_tools)
}

/// A complete reply that can be judged, and whether a policy on calls would have held it.
pub fn hold(wire: Wire, frames: Vec<Frame>) -> Option<(Draft, bool)> {
    let (mut reading, mut held) = (Reading::default(), Vec::new());
    for frame in frames {
        if !reading.over {
            frame.data().inspect(|data| _ = wire.read_frame(data, &mut reading));
            held.push(frame);
        }
    }
    let draft = Draft::read(wire, held, true).ok()?;
    (reading.complete && reading.error.is_none()).then_some((draft, reading.tool_calls))
}

pub fn release(draft: Draft) -> Vec<u8> {
    draft.write().into()
}

pub fn read_draft(wire: Wire, frames: Vec<Frame>) -> Result<Draft, String> {
    Draft::read(wire, frames, true)
}
