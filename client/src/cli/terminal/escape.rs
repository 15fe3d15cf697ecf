//! Makes text from the daemon harmless to a terminal, and keeps what was in it visible.

use std::fmt::Write;

pub use cavvy_proto::text::is_unsafe;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// The longest run of spaces that [`exact`] shows as it is.
const SPACES_LIMIT: usize = 64;

fn push(escaped: &mut String, character: char) {
    match character {
        '\n' => escaped.push_str("\\n"),
        '\r' => escaped.push_str("\\r"),
        '\t' => escaped.push_str("\\t"),
        _ if !is_unsafe(character) => escaped.push(character),
        _ if character.is_ascii() => _ = write!(escaped, "\\x{:02x}", u32::from(character)),
        _ => _ = write!(escaped, "\\u{{{:x}}}", u32::from(character)),
    }
}

/// Escapes something that must stay on one line, such as a file's name.
pub fn name(name: &str) -> String {
    let mut escaped = String::with_capacity(name.len());
    name.chars().for_each(|character| push(&mut escaped, character));
    escaped
}

/// Escapes one line that the user is asked to approve. Invisible characters and unusual spaces
/// are escaped too, and a long run of spaces is counted.
pub fn exact(line: &str) -> String {
    let mut escaped = String::with_capacity(line.len());
    let characters: Vec<_> = line.chars().collect();
    for run in characters.chunk_by(|one, next| *one == ' ' && *next == ' ') {
        match run {
            _ if run.len() > SPACES_LIMIT => _ = write!(escaped, "⟨{} spaces⟩", run.len()),
            [character] if !character.is_ascii() && is_invisible(*character) => {
                _ = write!(escaped, "\\u{{{:x}}}", u32::from(*character));
            }
            _ => run.iter().for_each(|&character| push(&mut escaped, character)),
        }
    }
    escaped
}

fn is_invisible(character: char) -> bool {
    character.is_whitespace()
        || character.width().unwrap_or(0) == 0
        || matches!(character, '\u{115f}' | '\u{2800}' | '\u{fff9}'..='\u{fffc}')
}

/// Breaks escaped text into rows of at most this width. There is always one.
pub fn wrap(text: &str, columns: usize) -> Vec<String> {
    let (mut rows, mut row, mut width) = (Vec::new(), String::new(), 0);
    for character in text.chars() {
        let next = character.width().unwrap_or(0);
        if width + next > columns && width > 0 {
            rows.push(std::mem::take(&mut row));
            width = 0;
        }
        row.push(character);
        width += next;
    }
    rows.push(row);
    rows
}

/// Escapes a name that may not be UTF-8, so that two such names can be told apart.
pub fn name_bytes(bytes: &[u8]) -> String {
    let chunks = bytes.utf8_chunks();
    chunks
        .map(|chunk| format!("{}{}", name(chunk.valid()), chunk.invalid().escape_ascii()))
        .collect()
}

/// Escapes text, keeping its tabs and line ends. CR LF becomes LF.
pub fn text(text: &str) -> String {
    let mut escaper = Escaper::default();
    escaper.push(text) + escaper.finish()
}

/// Escapes one line and cuts it to a width.
pub fn line(line: &str, columns: usize) -> String {
    // A character takes a column, or is one of a few marks on another, so this bounds the work.
    let end = line.char_indices().nth(columns.saturating_mul(4)).map_or(line.len(), |(at, _)| at);
    let mut escaped = name(&line[..end].replace('\t', "    "));
    if end < line.len() {
        escaped.push('…');
    }
    cut(&escaped, columns)
}

/// Cuts escaped text to a width, and marks the cut.
pub fn cut(text: &str, columns: usize) -> String {
    if text.width() <= columns {
        return text.to_owned();
    }
    let mut width = 0;
    let fits = |character: &char| {
        width += character.width().unwrap_or(0);
        width < columns
    };
    text.chars().take_while(fits).chain(['…']).collect()
}

/// Does what [`text`] does, for text that comes in pieces.
#[derive(Default)]
pub struct Escaper {
    /// The last piece ended in a CR, which the next may turn into a line end.
    carriage_return: bool,
}

impl Escaper {
    pub fn push(&mut self, piece: &str) -> String {
        let mut escaped = String::with_capacity(piece.len());
        for character in piece.chars() {
            let held = std::mem::replace(&mut self.carriage_return, character == '\r');
            if held && character != '\n' {
                push(&mut escaped, '\r');
            }
            match character {
                '\r' => {}
                '\n' | '\t' => escaped.push(character),
                _ => push(&mut escaped, character),
            }
        }
        escaped
    }

    pub fn finish(&mut self) -> &'static str {
        if std::mem::take(&mut self.carriage_return) { "\\r" } else { "" }
    }
}

/// Decodes UTF-8 that comes in pieces. Invalid bytes become U+FFFD.
#[derive(Default)]
pub struct Decoder {
    /// The beginning of a character that the next piece may complete.
    partial: Vec<u8>,
}

impl Decoder {
    pub fn push(&mut self, piece: &[u8]) -> String {
        let mut bytes = std::mem::take(&mut self.partial);
        bytes.extend_from_slice(piece);
        let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        if str::from_utf8(tail).is_err_and(|error| error.error_len().is_none()) {
            self.partial = tail.to_vec();
        }
        String::from_utf8_lossy(&bytes[..bytes.len() - self.partial.len()]).into_owned()
    }

    pub fn is_partial(&self) -> bool {
        !self.partial.is_empty()
    }

    pub fn finish(&mut self) -> &'static str {
        if std::mem::take(&mut self.partial).is_empty() { "" } else { "\u{fffd}" }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn controls_are_shown_instead_of_obeyed() {
        let hostile = "a\x1b[2J\x07\u{9b}\x7f\u{202e}\rb\r\n\tc é\r";
        assert_eq!(text(hostile), "a\\x1b[2J\\x07\\u{9b}\\x7f\\u{202e}\\rb\n\tc é\\r");
        assert_eq!(name("a\nb\tc\r"), "a\\nb\\tc\\r");
        assert_eq!(name_bytes(b"caf\xe9\n"), "caf\\xe9\\n");
    }

    #[test]
    fn a_line_is_cut_by_columns() {
        assert_eq!(line("abcde", 5), "abcde");
        assert_eq!(line("abcdef", 5), "abcd…");
        assert_eq!(line("日本語です", 6), "日本…");
        assert_eq!(line("\tx", 9), "    x");
    }

    proptest! {
        #![proptest_config(Config {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        })]

        #[test]
        fn every_split_gives_the_same_safe_text(
            bytes in prop::collection::vec(
                prop::sample::select(&b"a\r\n\x1b\xc2\x9b\xe2\x80\xae\xf0\x9f\x98\xff"[..]),
                0..24,
            ),
            size in 1..6usize,
        ) {
            let whole = text(&String::from_utf8_lossy(&bytes));
            let (mut decoder, mut escaper) = (Decoder::default(), Escaper::default());
            let mut pieces: String =
                bytes.chunks(size).map(|piece| escaper.push(&decoder.push(piece))).collect();
            pieces += &escaper.push(decoder.finish());
            pieces += escaper.finish();
            prop_assert_eq!(&pieces, &whole);
            prop_assert!(!whole.contains(['\r', '\x1b', '\u{9b}', '\u{202e}']), "{:?}", whole);
        }
    }
}
