//! Parses JSON that must mean the same to us and to the provider. Parsers disagree on which of
//! two equal keys wins, so an object with a repeated key is an error.

use std::collections::HashSet;
use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use crate::json::sample;

pub fn parse(bytes: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice::<Unique>(bytes)?;
    serde_json::from_slice(bytes)
}

/// How many values a document has, if [`parse`] would take it.
pub(crate) fn count(text: &str) -> Option<usize> {
    serde_json::from_str::<Unique>(text).ok().map(|unique| unique.0)
}

/// The most values in one document. A tree takes many times the memory of its text.
pub(crate) const MAX_VALUES: usize = 1_000_000;

/// serde_json takes the string under this key for JSON, which would then go unchecked.
const RAW_VALUE: &str = "$serde_json::private::RawValue";

/// Proof that no key repeats, with the number of values seen.
struct Unique(usize);

impl Unique {
    fn add<E: Error>(&mut self, inner: &Self) -> Result<(), E> {
        self.0 += inner.0;
        if self.0 > MAX_VALUES {
            Err(E::custom("it has more than a million values"))
        } else {
            Ok(())
        }
    }
}

impl<'de> Deserialize<'de> for Unique {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(1))
    }
}

macro_rules! leaves {
    ($($visit:ident($($kind:ty)?)),*) => {
        $(fn $visit<E>(self $(, _: $kind)?) -> Result<Self, E> { Ok(self) })*
    };
}

impl<'de> Visitor<'de> for Unique {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("JSON")
    }

    leaves!(
        visit_unit(),
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Self, A::Error> {
        while let Some(item) = items.next_element()? {
            self.add(&item)?;
        }
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        let mut keys = HashSet::new();
        while let Some((key, value)) = entries.next_entry::<String, Self>()? {
            self.add(&value)?;
            if key == RAW_VALUE {
                return Err(A::Error::custom("it has a key that is reserved"));
            }
            if let Some(key) = keys.replace(key) {
                return Err(A::Error::custom(format!("the key {} is repeated", sample(&key))));
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_document_may_have_a_million_values() {
        let fits = |values: usize| {
            let list = format!("[{}0]", "0,".repeat(values - 2));
            serde_json::from_str::<Unique>(&list).is_ok()
        };
        assert_eq!([1_000_000, 1_000_001].map(fits), [true, false]);
    }

    #[test]
    fn a_document_may_have_127_levels() {
        let fits = |depth| parse(("[".repeat(depth) + &"]".repeat(depth)).as_bytes()).is_ok();
        assert_eq!([127, 128].map(fits), [true, false]);
    }

    #[test]
    fn a_string_is_never_read_as_json() {
        let document = serde_json::json!({RAW_VALUE: r#"{"a":1,"a":2}"#}).to_string();
        assert_eq!(serde_json::from_str::<Value>(&document).unwrap()["a"], 2);
        assert!(parse(document.as_bytes()).is_err());
    }
}
