//! Shortens JSON that is too large to hold, as it arrives, and keeps it valid.
//!
//! Runtimes put whole files in their reports of an edit. What makes a report large is a long
//! string or a long list, so those are cut, and all its fields stay.

const MAX_STRING: usize = 96 << 10;
const MAX_LIST: usize = 1 << 20;
/// Deeper than this, the JSON will not be parsed anyway.
const MAX_DEPTH: usize = 128;
const CUT: &str = "[…]";

/// The shortened text so far, and where in the JSON its input is.
#[derive(Default)]
pub(super) struct Shortener {
    text: Vec<u8>,
    /// For each open list where it begins in the text, and nothing for each open object.
    open: Vec<Option<usize>>,
    depth: usize,
    /// The depth of the list whose remaining elements are being left out.
    cut_list: Option<usize>,
    string: Option<OpenString>,
}

#[derive(Default)]
struct OpenString {
    length: usize,
    after_backslash: bool,
    /// The digits that a `\u` still lacks.
    digits: u8,
    is_cut: bool,
}

impl Shortener {
    pub(super) fn text(&self) -> &[u8] {
        &self.text
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let is_kept =
                if self.string.is_some() { self.in_string(byte) } else { self.outside(byte) };
            if is_kept && self.cut_list.is_none() {
                self.text.push(byte);
            }
        }
    }

    fn in_string(&mut self, byte: u8) -> bool {
        let Some(string) = &mut self.string else { return true };
        string.length += 1;
        if std::mem::take(&mut string.after_backslash) {
            string.digits = if byte == b'u' { 4 } else { 0 };
        } else if byte == b'"' {
            if string.is_cut && self.cut_list.is_none() {
                self.text.extend(CUT.bytes());
            }
            self.string = None;
            return true;
        } else if string.digits > 0 {
            string.digits -= 1;
        } else {
            let begins_character = byte & 0xC0 != 0x80;
            string.is_cut |= string.length > MAX_STRING && begins_character;
            string.after_backslash = byte == b'\\';
        }
        !string.is_cut
    }

    fn outside(&mut self, byte: u8) -> bool {
        match byte {
            b'"' => self.string = Some(OpenString::default()),
            b'[' | b'{' => {
                self.depth += 1;
                if self.depth <= MAX_DEPTH {
                    self.open.push((byte == b'[').then_some(self.text.len()));
                }
            }
            b']' | b'}' => {
                self.cut_list.take_if(|depth| *depth == self.depth);
                self.depth = self.depth.saturating_sub(1);
                self.open.truncate(self.depth);
            }
            b',' if self.cut_list.is_none() => {
                let start = self.open.last().copied().flatten();
                let is_full = start.is_some_and(|start| self.text.len() - start > MAX_LIST);
                self.cut_list = is_full.then_some(self.depth);
            }
            _ => {}
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn shortened(json: &str) -> Value {
        let mut shortener = Shortener::default();
        json.as_bytes().chunks(7).for_each(|bytes| shortener.push(bytes));
        serde_json::from_slice(shortener.text()).unwrap()
    }

    #[test]
    fn a_string_is_cut_only_between_characters() {
        for before in MAX_STRING - 16..MAX_STRING {
            let json = format!(r#"{{"a":"{}é\u00e9\\\"\n],é end","b":1}}"#, "x".repeat(before));
            let (whole, cut) = (serde_json::from_str::<Value>(&json).unwrap(), shortened(&json));
            let kept = cut["a"].as_str().unwrap().strip_suffix(CUT).unwrap();
            assert!(whole["a"].as_str().unwrap().starts_with(kept) && cut["b"] == 1);
        }
    }

    #[test]
    fn a_long_list_loses_its_end_and_what_follows_it_stays() {
        let lines = vec![json!({"line": ["]", "x".repeat(1000)]}); 2000];
        let cut = shortened(&json!({"a": {"lines": lines}, "b": [1, 2]}).to_string());
        let kept = cut["a"]["lines"].as_array().unwrap();
        assert!((1000..1100).contains(&kept.len()) && lines.starts_with(kept));
        assert_eq!(cut["b"], json!([1, 2]));
    }
}
