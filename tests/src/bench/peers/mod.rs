//! The other programs that do a part of cavvy's job, each with its best fair settings.

mod litellm;
mod srt;

pub(super) use litellm::Harness;
pub(super) use srt::srt;
