//! Reaches parts of a request as the text that they came in. A parsed object has its keys sorted,
//! and a model writes a tool's arguments in the order in which it was shown them.

use std::collections::HashMap;

use serde_json::value::RawValue;

/// The fields of an object, unparsed.
#[derive(Default)]
pub(super) struct RawFields<'a>(HashMap<String, &'a RawValue>);

impl<'a> RawFields<'a> {
    pub fn parse(json: &'a [u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(json).map(Self)
    }

    /// The fields of a value, which has none if it is not an object.
    pub fn of(json: &'a str) -> Self {
        Self::parse(json.as_bytes()).unwrap_or_default()
    }

    /// The text of a field that is an object.
    pub fn object(&self, key: &str) -> Option<&'a str> {
        self.0.get(key).map(|raw| raw.get()).filter(|text| text.starts_with('{'))
    }

    /// The text of each element of a field that is a list.
    pub fn list(&self, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let parse = |raw: &&'a RawValue| serde_json::from_str::<Vec<&RawValue>>(raw.get()).ok();
        self.0.get(key).and_then(parse).into_iter().flatten().map(RawValue::get)
    }
}
