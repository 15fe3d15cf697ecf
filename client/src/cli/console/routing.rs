//! Splits a terminal's input into what the user types, and what the terminal itself sends.
//!
//! While a dialog covers a program, the keys are the dialog's. The terminal's replies to that
//! program's queries are still the program's, which may be waiting for them.

use std::time::Duration;

use super::keys::{ESCAPE_GAP, PASTE_GAP};

const ESC: u8 = 0x1b;
const PASTE_START: &[u8] = b"\x1b[200~";
const PASTE_END: &[u8] = b"\x1b[201~";
/// A longer sequence is taken to have ended.
const SEQUENCE_LIMIT: usize = 4096;

/// Where a piece of input comes from.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Origin {
    Key,
    /// Ctrl with this key, in any of its encodings.
    Control(u8),
    Paste,
    /// A reply to a query, or a report of the mouse or the focus.
    Terminal,
}

/// One key, sequence or byte of a paste.
pub struct Piece<'a> {
    pub origin: Origin,
    /// Those that [`Router::take_unfinished`] has not given out.
    pub bytes: &'a [u8],
    /// Whether its beginning has been given out.
    pub is_rest: bool,
}

/// Cuts input into [`Piece`]s, wherever the reads split it.
#[derive(Default)]
pub struct Router {
    sequence: Vec<u8>,
    given: usize,
    /// Present in a paste, with whether that has begun to be given out.
    paste: Option<bool>,
}

impl Router {
    /// `gap` is the time since the bytes before these.
    pub fn push(&mut self, bytes: &[u8], gap: Duration, mut take: impl FnMut(Piece)) {
        self.paste.take_if(|_| gap > PASTE_GAP);
        if gap > ESCAPE_GAP && self.paste.is_none() {
            self.sequence.clear();
            self.given = 0;
        }
        for &byte in bytes {
            if byte == ESC && matches!(self.sequence[..], [ESC] | [ESC, b'[' | b'O', ..]) {
                self.finish(&mut take);
            }
            self.sequence.push(byte);
            if is_complete(&self.sequence) {
                self.finish(&mut take);
            }
        }
    }

    /// The start of a sequence that has not ended. A program gets it at once, as it may be Esc.
    pub fn take_unfinished(&mut self) -> &[u8] {
        self.paste = self.paste.map(|_| true);
        &self.sequence[std::mem::replace(&mut self.given, self.sequence.len())..]
    }

    /// Whether the input ends in an Esc that has not been given out, and may be a key of its own.
    pub fn holds_escape(&self) -> bool {
        self.sequence == [ESC] && self.given == 0 && self.paste.is_none()
    }

    fn finish(&mut self, take: &mut impl FnMut(Piece)) {
        if self.sequence == PASTE_START {
            self.paste = Some(self.given > 0);
        }
        take(Piece {
            origin: if self.paste.is_some() { Origin::Paste } else { origin(&self.sequence) },
            bytes: &self.sequence[self.given..],
            is_rest: self.given > 0 || self.paste == Some(true),
        });
        self.paste.take_if(|_| self.sequence == PASTE_END);
        self.sequence.clear();
        self.given = 0;
    }
}

fn is_complete(sequence: &[u8]) -> bool {
    match sequence {
        _ if sequence.len() >= SEQUENCE_LIMIT => true,
        [ESC] | [ESC, b'[' | b'O'] => false,
        // The oldest form of a mouse report has three bytes of any kind.
        [ESC, b'[', b'M', rest @ ..] => rest.len() == 3,
        [ESC, b'[', .., last] => !(b' '..b'@').contains(last),
        [ESC, b']' | b'P' | b'_', rest @ ..] => {
            rest.ends_with(b"\x07") || rest.ends_with(b"\x1b\\")
        }
        _ => true,
    }
}

fn origin(sequence: &[u8]) -> Origin {
    match sequence {
        [control @ 0x1a] => Origin::Control(control + b'`'),
        [control @ 0x1c..=0x1f] => Origin::Control(control + b'@'),
        [ESC, b']' | b'P' | b'_', ..]
        | [ESC, b'[', b'?' | b'>' | b'<' | b'M' | b'I' | b'O', ..]
        | [ESC, b'[', .., b'R' | b'n' | b't' | b'y'] => Origin::Terminal,
        [ESC, b'[', numbers @ .., last @ (b'u' | b'~')] => {
            modified(numbers, *last).unwrap_or(Origin::Key)
        }
        _ => Origin::Key,
    }
}

/// Reads a key with Ctrl, as kitty's protocol and xterm's modifyOtherKeys send it.
fn modified(numbers: &[u8], last: u8) -> Option<Origin> {
    const CTRL: u16 = 4;
    const LOCKS: u16 = 64 | 128;
    let fields: Vec<_> = str::from_utf8(numbers).ok()?.split(';').collect();
    let (key, modifiers) = match (last, &fields[..]) {
        (b'u', [key, modifiers, ..]) | (b'~', ["27", modifiers, key]) => (key, modifiers),
        _ => return None,
    };
    let (modifiers, event) = modifiers.split_once(':').unwrap_or((modifiers, "1"));
    let modifiers = modifiers.parse::<u16>().ok()?.checked_sub(1)?;
    let key = key.split(':').next()?.parse().ok()?;
    (modifiers & !LOCKS == CTRL && event == "1").then_some(Origin::Control(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_has_the_same_origin_however_it_is_split() {
        for (input, expected) in [
            ("\x1b[?2026;2$y", Origin::Terminal),
            ("\x1b[12;40R", Origin::Terminal),
            ("\x1b]11;rgb:aaaa/0/0\x1b\\", Origin::Terminal),
            ("\x1bP>|kitty\x1b\\", Origin::Terminal),
            ("\x1b[M yy", Origin::Terminal),
            ("\x1b[200~y\r\x1c\x1b[201~", Origin::Paste),
            ("y\r\x1b[A\x1b[6~\x1b[92;5:3u\x1b[92;7u", Origin::Key),
            ("\x1c\x1b[92;5u\x1b[92:124;69:1u\x1b[27;5;92~", Origin::Control(b'\\')),
        ] {
            for at in 0..input.len() {
                let (mut router, mut seen) = (Router::default(), Vec::new());
                for part in [&input[..at], &input[at..]] {
                    router.push(part.as_bytes(), Duration::ZERO, |piece| {
                        assert_eq!(piece.origin, expected, "{input:?} at {at}");
                        seen.extend(piece.bytes);
                    });
                    seen.extend(router.take_unfinished());
                }
                assert_eq!(str::from_utf8(&seen), Ok(input));
            }
        }
    }
}
