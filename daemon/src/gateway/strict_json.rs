//! Parses JSON that must mean the same to us and to the provider. Parsers disagree on which of
//! two equal keys wins, so an object with a repeated key is an error.

use std::collections::HashSet;
use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

pub(super) fn parse(bytes: &[u8]) -> serde_json::Result<Value> {
    serde_json::from_slice::<Unique>(bytes)?;
    serde_json::from_slice(bytes)
}

/// The most values in one document. A tree takes many times the memory of its text.
const MAX_VALUES: usize = 1_000_000;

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
            if let Some(key) = keys.replace(key) {
                return Err(A::Error::custom(format!(
                    "the key {} is repeated",
                    crate::text::sample(&key)
                )));
            }
        }
        Ok(self)
    }
}
