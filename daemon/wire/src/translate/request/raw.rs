//! Parses a request, but keeps some objects as the text that they came in. A parsed object has its
//! keys sorted, and a model writes a tool's arguments in the order in which it was shown them.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// What these hold may have keys of any name.
const DATA_KEYS: [&str; 6] =
    ["schema", "arguments", "parameters", "response", "responseSchema", "responseJsonSchema"];

/// The value under each of these keys becomes a string if it is an object, and null if it is not.
pub(super) fn parse(body: &[u8], keys: &[&str]) -> serde_json::Result<Value> {
    let text = str::from_utf8(body).map_err(serde::de::Error::custom)?;
    KeepRaw(keys).deserialize(&mut serde_json::Deserializer::from_str(text))
}

#[derive(Clone, Copy)]
struct KeepRaw<'a>(&'a [&'a str]);

impl<'de> DeserializeSeed<'de> for KeepRaw<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

macro_rules! leaves {
    ($($visit:ident($kind:ty)),*) => {
        $(fn $visit<E>(self, leaf: $kind) -> Result<Value, E> { Ok(leaf.into()) })*
    };
}

impl<'de> Visitor<'de> for KeepRaw<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    leaves!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str));

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut fields = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            let value = if self.0.contains(&key.as_str()) {
                Some(entries.next_value::<&RawValue>()?.get())
                    .filter(|it| it.starts_with('{'))
                    .into()
            } else {
                let is_data = DATA_KEYS.contains(&key.as_str());
                entries.next_value_seed(if is_data { Self(&[]) } else { self })?
            };
            fields.insert(key, value);
        }
        Ok(fields.into())
    }
}
