//! Parses a program's output, and writes again what is allowed of it.

use crate::allowed::Allowed;
use crate::modes::Modes;

/// The parser gets at most this much at once.
const PIECE: usize = 4096;
/// A sequence that grows past this is dropped, and no more of it is kept.
const MAX_SEQUENCE: usize = 4 * PIECE;

/// Passes text, and the control sequences that do not reach beyond the screen.
///
/// Its output is valid UTF-8, and never ends within a character or a sequence. No sequence is
/// copied: each is written anew from its parsed form, so a terminal cannot read it in another way.
#[derive(Default)]
pub struct Filter {
    parser: vte::Parser,
    pub(crate) allowed: Allowed,
    /// The start of a character that the next bytes may complete.
    partial: Vec<u8>,
    /// The length of the sequence that has not ended yet.
    unfinished: usize,
}

impl Filter {
    /// Takes the next bytes of the output, and returns those to show.
    pub fn feed(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.allowed.begin(bytes.len());
        let mut joined = std::mem::take(&mut self.partial);
        let bytes = if joined.is_empty() {
            bytes
        } else {
            joined.extend_from_slice(bytes);
            &joined
        };
        let (whole, partial) = bytes.split_at(bytes.len() - partial_length(bytes));
        self.partial = partial.to_vec();
        match str::from_utf8(whole) {
            Ok(text) => self.parse(text),
            Err(_) => self.parse(&String::from_utf8_lossy(whole)),
        }
        std::mem::take(&mut self.allowed.out)
    }

    /// Returns what undoes every mode that the output has set, and starts afresh.
    pub fn reset(&mut self) -> Vec<u8> {
        std::mem::take(self).modes().undo().into()
    }

    pub(crate) fn modes(&self) -> &Modes {
        &self.allowed.modes
    }

    fn parse(&mut self, mut text: &str) {
        while !text.is_empty() {
            // A piece has an ESC only at its start, so a sequence that ends in it is its last.
            let most = text.floor_char_boundary(PIECE);
            let end = memchr::memchr(0x1b, &text.as_bytes()[1..most]).map_or(most, |at| at + 1);
            // The text after a control sequence gets a piece of its own, which may need no parser.
            let last = text.as_bytes()[..end]
                .strip_prefix(b"\x1b[")
                .and_then(|rest| rest.iter().position(u8::is_ascii_alphabetic));
            let end = last.map_or(end, |last| last + 3);
            let (piece, rest) = (&text.as_bytes()[..end], &text[end..]);
            text = rest;
            if piece[0] == 0x1b {
                (self.allowed.in_sequence, self.unfinished) = (true, 0);
            } else if !self.allowed.in_sequence && is_plain(piece) {
                self.allowed.out.extend_from_slice(piece);
                continue;
            }
            self.parser.advance(&mut self.allowed, piece);
            self.unfinished = if self.allowed.in_sequence { self.unfinished + end } else { 0 };
            if self.unfinished > MAX_SEQUENCE {
                // The parser would keep all of an OSC. The rest now belongs to an unknown one.
                (self.parser, self.unfinished) = (vte::Parser::new(), 0);
                self.parser.advance(&mut self.allowed, b"\x1b]-");
            }
        }
    }
}

/// It does not stop early, which lets the compiler test many bytes at once.
fn is_plain(bytes: &[u8]) -> bool {
    let plain = |byte: u8| (b' '..=b'~').contains(&byte) | (byte == b'\r') | (byte == b'\n');
    bytes.iter().fold(true, |all, &byte| all & plain(byte))
}

/// The length of an incomplete character at the end.
fn partial_length(bytes: &[u8]) -> usize {
    let is_partial = |length: &usize| {
        let end = str::from_utf8(&bytes[bytes.len() - length..]);
        end.is_err_and(|error| error.valid_up_to() == 0 && error.error_len().is_none())
    };
    (1..=bytes.len().min(3)).find(is_partial).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_comes_back_with_a_saved_cursor_is_undone() {
        let ways = [
            ("\x1b7", "\x1b8"),
            ("\x1b[s", "\x1b[u"),
            ("\x1b[?1048h", "\x1b[?1048l"),
            ("\x1b[?1049h", "\x1b[?1049l"),
            ("\x1b[?1049h", ""),
        ];
        for (save, restore) in ways {
            let mut filter = Filter::default();
            filter.feed(format!("\x1b[8m\x1b(0{save}\x1b[m\x1b(B{restore}").as_bytes());
            let undo = String::from_utf8(filter.reset()).unwrap();
            assert!(undo.contains("\x1b(B") && undo.ends_with("\x1b[m"), "{save:?}: {undo:?}");
        }
    }
}
