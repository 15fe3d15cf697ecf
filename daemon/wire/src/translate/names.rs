//! The names of tools and the ids of calls, as the runtime has them and as the provider does.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::Wire;
use crate::call::{CallForm, NativeCall};
use crate::family::Family;

/// The one argument of the function that stands for a freeform tool.
pub(super) const FREEFORM_ARGUMENT: &str = "input";
/// The longest name of a tool that all providers take.
const MAX_NAME: usize = 64;
/// Begins an id that is spelled in hex, because Messages does not allow its characters.
const HEX_ID: &str = "cavvy_hex_";

/// What a request says about the calls that its reply may have.
#[derive(Default)]
pub(super) struct Names {
    /// The runtime's tools by the provider's names for them, each as a call with no arguments.
    pub tools: HashMap<String, NativeCall>,
    /// The ids of the calls in the history.
    pub ids: HashSet<String>,
}

impl Names {
    /// The runtime's form of a call to one of the provider's functions.
    pub fn restore(&self, call: NativeCall) -> NativeCall {
        let Some(tool) = self.tools.get(&call.name) else { return call };
        let input = (tool.form == CallForm::Freeform).then(|| freeform_input(&call)).flatten();
        NativeCall { id: call.id, arguments: input.unwrap_or(call.arguments), ..tool.clone() }
    }
}

/// Models sometimes give the only argument another name.
fn freeform_input(call: &NativeCall) -> Option<String> {
    let Ok(Value::Object(fields)) = call.input() else { return None };
    let only = || fields.values().next().filter(|_| fields.len() == 1);
    fields.get(FREEFORM_ARGUMENT).or_else(only)?.as_str().map(str::to_owned)
}

fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || matches!(character, '_' | '-')
}

/// The name under which a provider knows a tool. It depends on nothing else in the request, so a
/// call keeps it when its tool is gone.
pub(super) fn flat_name(namespace: Option<&str>, name: &str) -> String {
    let whole = match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches("__")),
        None => name.to_owned(),
    };
    if (1..=MAX_NAME).contains(&whole.len()) && whole.chars().all(is_plain) {
        return whole;
    }
    let plain = whole.chars().map(|it| if is_plain(it) { it } else { '_' });
    format!("{}_{}", String::from_iter(plain.take(MAX_NAME - 10)), digest(&whole))
}

/// Whether a model takes this id of a call. Some keep data in their own ids, so no more is asked
/// than is known to be needed.
pub(crate) fn takes_id(wire: Wire, family: Family, id: &str) -> bool {
    !id.is_empty()
        && match (wire, family) {
            (Wire::Messages, _) | (_, Family::Claude(_)) => id.chars().all(is_plain),
            (_, Family::Mistral) => {
                id.len() == 9 && id.chars().all(|it| it.is_ascii_alphanumeric())
            }
            (Wire::Gemini, _) => true,
            (Wire::Responses, _) => id.len() <= 64,
            (Wire::Chat, family) => !family.is_openai() || id.len() <= 40,
        }
}

/// Nine letters and digits that depend only on the text, by FNV-1a. Every model takes them as an id.
pub(crate) fn digest(text: &str) -> String {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let hash = text.bytes().fold(0xcbf2_9ce4_8422_2325, step);
    (0..9).filter_map(|place| char::from_digit((hash / 36u64.pow(place) % 36) as u32, 36)).collect()
}

/// An id for a runtime that speaks Messages, and may later send it to Anthropic untranslated.
pub(super) fn escape_id(id: &str) -> String {
    if id.chars().all(is_plain) {
        return id.into();
    }
    id.bytes().fold(HEX_ID.into(), |text: String, byte| text + &format!("{byte:02x}"))
}

pub(super) fn unescape_id(id: &str) -> String {
    let decode = |hex: &str| {
        let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
        String::from_utf8(hex.as_bytes().chunks(2).map(byte).collect::<Option<_>>()?).ok()
    };
    id.strip_prefix(HEX_ID).and_then(decode).unwrap_or_else(|| id.into())
}
