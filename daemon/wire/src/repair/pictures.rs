//! Replaces pictures and documents that a provider will not take with a short text.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use serde_json::{Value, json};

use super::body::{Body, key};
use super::refusal::Refusal;
use crate::Wire;
use crate::formats::gemini::RESULT;
use crate::json::as_str;

const LEFT_OUT: &str = "[A picture or a document was here. It is left out, because the model's \
    provider would not take the request with it.]";
const ABOUT_PICTURES: [&str; 7] =
    ["image", "too much media", "media_type", "multimodal", "multi-modal", " vision", "pdf"];
const NO_SIGHT: [&str; 9] = [
    "not support image",
    "not support vision",
    "not support multimodal",
    "support image input",
    "image input is not supported",
    "image inputs are not supported",
    "only supported by certain models",
    "not a multimodal",
    "unknown variant `image_url`",
];
const TOO_MANY: [&str; 7] =
    ["too many", "too much", "many-image", "number of images", "at most", "up to", "maximum of"];
/// How PNG, JPEG, GIF, WebP and PDF files begin in base64.
const MAGIC: [&[u8]; 5] = [b"iVBORw0KGg", b"/9j/", b"R0lGOD", b"UklGR", b"JVBERi0"];
/// A string shorter than this is not worth emptying.
const SMALL: usize = 1024;

/// The bytes of text that cost about as much as a large picture.
const PICTURE_AS_TEXT: usize = 12_000;

/// The pictures that are left out.
#[derive(Default)]
pub(super) struct DroppedPictures {
    keys: HashSet<u64>,
    /// Whether the model takes none at all.
    all: bool,
}

struct Picture {
    item: usize,
    key: u64,
    size: usize,
}

impl DroppedPictures {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && !self.all
    }

    pub fn len(&self) -> usize {
        self.keys.len()
    }

    pub fn learn(&mut self, body: &mut Body<'_>, refusal: &Refusal) -> Option<String> {
        if refusal.is_too_large() {
            let size: usize = self.kept(body).iter().map(|picture| picture.size).sum();
            let others = body.size().saturating_sub(total_size(body));
            return if size > others / 4 { self.drop_oldest(body) } else { None };
        }
        if !refusal.says(&ABOUT_PICTURES) || (refusal.is_overflow() && !refusal.says(&TOO_MANY)) {
            return None;
        }
        let kept = self.kept(body);
        if !kept.is_empty() && refusal.says(&NO_SIGHT) {
            self.all = true;
            return Some("all pictures are left out".into());
        }
        // One picture is bad: the one that is named, or else one that the provider has not seen.
        let (named, last_reply) = (refusal.item(), body.last_reply());
        let is_bad = |picture: &&Picture| match named {
            Some(item) => picture.item == item,
            None => Some(picture.item) > last_reply,
        };
        let bad = kept.iter().filter(is_bad).max_by_key(|picture| picture.size);
        match bad.filter(|_| !refusal.says(&TOO_MANY)) {
            Some(picture) => {
                self.keys.insert(picture.key);
                Some("one picture is left out".into())
            }
            None => self.drop_oldest(body),
        }
    }

    /// Each change spoils the provider's cache from there on, so half go at once.
    pub fn drop_oldest(&mut self, body: &mut Body<'_>) -> Option<String> {
        let kept = self.kept(body);
        let count = kept.len().div_ceil(2);
        self.keys.extend(kept[..count].iter().map(|picture| picture.key));
        (count > 0).then(|| format!("the oldest {count} of {} pictures are left out", kept.len()))
    }

    fn kept(&self, body: &mut Body<'_>) -> Vec<Picture> {
        let mut kept = Vec::new();
        replace(body, |picture| {
            kept.extend((!self.drops(&picture)).then_some(picture));
            false
        });
        kept
    }

    fn drops(&self, picture: &Picture) -> bool {
        self.all || self.keys.contains(&picture.key)
    }

    pub fn apply(&self, body: &mut Body<'_>) {
        if !self.is_empty() {
            replace(body, |picture| self.drops(&picture));
        }
    }
}

/// The bytes of all pictures, which say nothing of their tokens.
pub(super) fn total_size(body: &mut Body<'_>) -> usize {
    let mut size = 0;
    replace(body, |picture| {
        size += picture.size;
        false
    });
    size
}

/// Replaces the pictures that `choose` picks, the oldest first.
fn replace(body: &mut Body<'_>, mut choose: impl FnMut(Picture) -> bool) {
    // A picture that the agent looks at again is a new one.
    let mut copies = HashMap::new();
    body.edit(|item, json| {
        replace_in(json, &mut |data| {
            let ends = data.as_bytes().rchunks(4096).next();
            let content = key((data.len(), ends));
            let copy: &mut u32 = copies.entry(content).or_default();
            *copy += 1;
            choose(Picture { item, key: key((content, *copy)), size: data.len() })
        })
    });
}

fn replace_in(json: &mut Value, choose: &mut dyn FnMut(&str) -> bool) -> bool {
    if let Some(data) = data_of(json) {
        if !choose(data) {
            return false;
        }
        if json["type"].is_null() {
            *json = json!({"text": LEFT_OUT});
            return true;
        }
        let kind = if as_str(&json["type"]).starts_with("input_") { "input_text" } else { "text" };
        let mark = json.get_mut("cache_control").map(Value::take);
        *json = json!({"type": kind, "text": LEFT_OUT});
        mark.into_iter().for_each(|mark| json["cache_control"] = mark);
        return true;
    }
    let mut changed = false;
    // Gemini takes no text among the attachments of a result, so it goes in the response.
    if let Some(result) = json.get_mut(RESULT).filter(|result| result["response"].is_object())
        && let Some(Value::Array(parts)) = result.get_mut("parts")
    {
        let before = parts.len();
        parts.retain_mut(|part| !replace_in(part, choose));
        changed = parts.len() < before;
        if changed {
            result["response"]["note"] = json!(LEFT_OUT);
        }
    }
    for name in ["content", "output", "parts"] {
        for part in json.get_mut(name).and_then(Value::as_array_mut).into_iter().flatten() {
            changed |= replace_in(part, choose);
        }
    }
    changed
}

/// The base64 or the URL of a part that is a picture or a document.
fn data_of(part: &Value) -> Option<&str> {
    let data = match as_str(&part["type"]) {
        "image" | "document" => part["source"].get("data").unwrap_or(&part["source"]["url"]),
        "image_url" | "input_image" => part["image_url"].get("url").unwrap_or(&part["image_url"]),
        "input_file" => &part["file_data"],
        "file" => &part["file"]["file_data"],
        "" => &part["inlineData"]["data"],
        _ => return None,
    };
    data.as_str()
}

/// Empties the oldest pictures in the beginning of a request's text, until it has at most `size`
/// bytes. This is for a request that is too large to be held whole, and so cannot be parsed.
pub fn empty_oldest_pictures(json: &mut Vec<u8>, size: usize) {
    let (mut kept, mut read, mut start) = (0, 0, 0);
    while json.len() - (read - kept) > size
        && let Some(length) = memchr::memchr(b'"', &json[start..])
    {
        let end = start + length;
        if is_picture(&json[start..end]) {
            json.copy_within(read..start, kept);
            (kept, read) = (kept + start - read, end);
        }
        start = end + 1;
    }
    json.drain(kept..read);
}

/// A rough count of the tokens in a request's JSON: one for four bytes of text, and a fixed number
/// for each picture, whose bytes say nothing of that.
pub fn estimate_tokens(json: &[u8]) -> u64 {
    let (mut bytes, mut start) = (json.len(), 0);
    for end in memchr::memchr_iter(b'"', json) {
        let (before, text) = (&json[..start], &json[start..end]);
        if text.len() > PICTURE_AS_TEXT
            && [&b"\"data\":\""[..], b"url\":\""].iter().any(|key| before.ends_with(key))
            && is_picture(text)
            && !text.starts_with(b"JVBER")
            && !text.starts_with(b"data:application")
        {
            bytes -= text.len() - PICTURE_AS_TEXT;
        }
        start = end + 1;
    }
    bytes as u64 / 4
}

/// Whether what stands between two quotes is a file in base64, bare or as a `data:` URL.
fn is_picture(text: &[u8]) -> bool {
    let is_url =
        || text.starts_with(b"data:") && memchr::memmem::find(&text[..128], b";base64,").is_some();
    text.len() >= SMALL
        && (MAGIC.iter().any(|magic| text.starts_with(magic)) || is_url())
        && memchr::memchr2(b'\\', b' ', text).is_none()
}

/// Puts a text in the place of each picture that [`empty_oldest_pictures`] has emptied.
pub fn without_empty_pictures(wire: Wire, bytes: &Bytes) -> Bytes {
    let Some(mut body) = Body::parse(wire, bytes) else { return bytes.clone() };
    replace(&mut body, |picture| picture.size == 0);
    body.write()
}
