//! Decodes users' text: UTF-8, or the encoding that a byte-order mark names. It also
//! explains the faults that pasting brings in.

use std::io;
use std::path::Path;

/// Bytes that are not valid in their encoding, or that hold a NUL.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it is not text in UTF-8, or in UTF-16 with a byte-order mark; save it as UTF-8")]
pub struct NotText {
    /// The line of the first wrong character, from 1.
    pub line: usize,
}

impl From<NotText> for io::Error {
    fn from(error: NotText) -> Self {
        Self::new(io::ErrorKind::InvalidData, error)
    }
}

/// Decodes settings or a key, where a replaced character would change the meaning.
pub fn decode(bytes: &[u8]) -> Result<String, NotText> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    match text.find(|letter| letter == '\0' || malformed && letter == '\u{fffd}') {
        Some(offset) => Err(NotText { line: text[..offset].matches('\n').count() + 1 }),
        None => Ok(text.into_owned()),
    }
}

/// Decodes prose or a log. Invalid bytes become U+FFFD.
pub fn decode_lossy(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

/// Reads a file and [`decode`]s it.
pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    Ok(decode(&std::fs::read(path)?)?)
}

/// If pasting from a web page or a chat has spoilt the line of TOML at `offset`, words that say how,
/// to put before the parser's own.
pub fn pasted(text: &str, offset: usize) -> String {
    let start = text.get(..offset).and_then(|text| text.rfind('\n')).map_or(0, |at| at + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    match line.chars().find(|c| !c.is_ascii() && c.is_whitespace()) {
        _ if line.starts_with("```") => "remove this Markdown fence: ".into(),
        Some(space) => format!("this line has U+{:04X} for a plain space: ", u32::from(space)),
        None if line.contains(['“', '”', '‘', '’']) => {
            "this line has curly quotes: ".into()
        }
        None => String::new(),
    }
}

/// Whether a character can move the cursor, begin an escape sequence or reorder a line.
pub fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_names_the_encoding() {
        let text = "café \u{fffd} 🦀\r\n";
        let marked = format!("\u{feff}{text}");
        let little: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<_> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [text.as_bytes(), marked.as_bytes(), &little, &big] {
            assert_eq!((decode(bytes).unwrap(), decode_lossy(bytes)), (text.into(), text.into()));
        }
    }

    #[test]
    fn other_bytes_are_refused_with_their_line_or_replaced() {
        assert_eq!(decode(b"a\ncaf\xe9\n"), Err(NotText { line: 2 }));
        assert_eq!(decode(b"a\0\n\0"), Err(NotText { line: 1 }));
        assert_eq!(decode_lossy(b"caf\xe9"), "caf\u{fffd}");
    }
}
