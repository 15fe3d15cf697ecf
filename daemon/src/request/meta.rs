//! The tags that a caller gives a session, and by which it finds sessions again.

use std::collections::{BTreeMap, HashMap};

use cavvy_proto::text::is_unsafe;

use super::refusal::Refusal;
use crate::text::sample;

const MAX_TAGS: usize = 32;
const MAX_NAME: usize = 64;
const MAX_VALUE: usize = 256;

/// Tags by their names.
pub type Meta = BTreeMap<String, String>;

pub fn from_api(tags: HashMap<String, String>) -> Result<Meta, Refusal> {
    let meta = tags.into_iter().collect();
    check(&meta).map(|()| meta)
}

pub fn check(meta: &Meta) -> Result<(), Refusal> {
    if meta.len() > MAX_TAGS {
        return Err(Refusal::invalid(format!(
            "`meta` may have {MAX_TAGS} tags; give fewer, or drop a session's with --reset meta"
        )));
    }
    for (name, value) in meta {
        let is_odd = |it: char| it == '=' || it.is_whitespace() || is_unsafe(it);
        let rule = if !(1..=MAX_NAME).contains(&name.len()) || name.contains(is_odd) {
            format!("a name of 1 to {MAX_NAME} bytes, with no space, `=` or control character")
        } else if value.len() > MAX_VALUE || value.contains(is_unsafe) {
            format!("a value of up to {MAX_VALUE} bytes, with no control character")
        } else {
            continue;
        };
        return Err(Refusal::invalid(format!("the tag {} of `meta` needs {rule}", sample(name))));
    }
    Ok(())
}

/// Whether a session, whose tags `get` looks up, has all that are wanted.
pub fn has_all<'a>(wanted: &Meta, get: impl Fn(&str) -> Option<&'a String>) -> bool {
    wanted.iter().all(|(name, value)| get(name) == Some(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn there_may_be_32_tags_with_names_of_64_bytes_and_values_of_256() {
        let passes = |(count, name, value): (usize, usize, usize)| {
            let tag = |number: usize| (format!("{number:0name$}"), "v".repeat(value));
            check(&(0..count).map(tag).collect()).is_ok()
        };
        let cases = [(32, 64, 256), (33, 64, 256), (32, 65, 256), (32, 64, 257)];
        assert_eq!(cases.map(passes), [true, false, false, false]);
    }
}
