//! The limits on the pictures in a request.
//!
//! Anthropic's are from its page "Vision", and the wording from errors quoted in the issues of
//! Claude Code. OpenAI's hosts differ in the count, which its error names.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::fields::{is_one_of, items, text};
use super::refusal::{Verdict, require};
use crate::model::Wire;
use crate::model::vendor::Name;

const OPENAI_MAX_PICTURES: usize = 500;
/// Counted in Base64.
const ANTHROPIC_MAX_BYTES: usize = 5 << 20;
/// With more pictures than this, Anthropic takes only small ones.
const MANY_PICTURES: usize = 20;

pub(super) fn check(wire: Wire, body: &Value) -> Verdict {
    let mut pictures = Vec::new();
    for field in ["messages", "input"] {
        find(field, &body[field], &mut pictures);
    }
    let count = pictures.len();
    if wire != Wire::Messages {
        require!(
            count <= OPENAI_MAX_PICTURES,
            "Exceeded maximum number of images ({OPENAI_MAX_PICTURES}) allowed in the request."
        );
        return Ok(());
    }
    // The limit is higher on the models with a window of a million tokens.
    let most = if Name::of(body).claude() >= Some((4, 6)) { 600 } else { 100 };
    require!(count <= most, "Too much media: 0 document pages + {count} images > {most}");
    let mut inline = pictures.iter().filter(|(_, picture)| picture["source"]["type"] == "base64");
    inline.try_for_each(|(path, picture)| anthropic(path, &picture["source"], count))
}

fn find<'a>(path: &str, list: &'a Value, pictures: &mut Vec<(String, &'a Value)>) {
    for (index, part) in items(list).iter().enumerate() {
        if is_one_of(&part["type"], "image image_url input_image") {
            pictures.push((format!("{path}.{index}"), part));
        }
        for field in ["content", "output"].into_iter().filter(|field| part[field].is_array()) {
            find(&format!("{path}.{index}.{field}"), &part[field], pictures);
        }
    }
}

fn anthropic(path: &str, source: &Value, count: usize) -> Verdict {
    let (path, data) = (format!("{path}.image.source.base64"), text(&source["data"]));
    require!(
        is_one_of(&source["media_type"], "image/jpeg image/png image/gif image/webp"),
        "{path}.media_type: Input should be 'image/jpeg', 'image/png', 'image/gif' or 'image/webp'"
    );
    require!(!data.is_empty(), "{path}: image cannot be empty");
    require!(
        data.len() <= ANTHROPIC_MAX_BYTES,
        "{path}: image exceeds 5 MB maximum: {} bytes > {ANTHROPIC_MAX_BYTES} bytes",
        data.len()
    );
    let (most, of) =
        if count > MANY_PICTURES { (2000, " for many-image requests") } else { (8000, "") };
    require!(
        longer_side_of_png(data) <= Some(most),
        "{path}.data: At least one of the image dimensions exceed max allowed size{of}: {most} pixels"
    );
    Ok(())
}

/// A PNG file has its width and its height in bytes 16 to 24.
fn longer_side_of_png(base64: &str) -> Option<u32> {
    let head = BASE64_STANDARD.decode(base64.get(..32)?).ok()?;
    let sides = head.strip_prefix(b"\x89PNG")?.get(12..20)?.chunks(4);
    sides.filter_map(|side| Some(u32::from_be_bytes(side.try_into().ok()?))).max()
}
