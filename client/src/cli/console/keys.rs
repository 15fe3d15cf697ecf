//! Turns what a terminal sends into keys.

use std::time::Duration;

use crate::terminal::escape::Decoder;

/// The most text in one paste. It is more than a prompt may have, so the editor sees the excess.
const PASTE_LIMIT: usize = 2 << 20;
const PASTE_END: &str = "\x1b[201~";
/// The longest escape sequence that is kept. No key has a longer one.
const SEQUENCE_LIMIT: usize = 32;
/// The silence after which an Esc was a key of its own, and a paste has lost its end.
pub const ESCAPE_GAP: Duration = Duration::from_millis(200);
pub const PASTE_GAP: Duration = Duration::from_secs(5);

/// A key press, by what it does in the line editor.
#[derive(Debug, Clone, PartialEq)]
pub enum Key {
    Letter(char),
    Paste(String),
    Enter,
    /// A line end within the message.
    Break,
    Tab,
    Left,
    Right,
    Up,
    Down,
    PageUp,
    PageDown,
    WordLeft,
    WordRight,
    Home,
    End,
    Backspace,
    Delete,
    CutWordLeft,
    CutWordRight,
    CutToHome,
    CutToEnd,
    Yank,
    Search,
    Clear,
    Interrupt,
    EndOfInput,
    Suspend,
}

/// Decodes a terminal's bytes into keys, wherever the reads split them.
#[derive(Default)]
pub struct KeyParser {
    decoder: Decoder,
    state: State,
}

#[derive(Default)]
enum State {
    #[default]
    Plain,
    /// After a CR, with which an LF is one line end.
    Return,
    /// What has followed an Esc.
    Sequence(String),
    Paste(String),
}

impl KeyParser {
    /// `gap` is the time since the bytes before these.
    pub fn push(&mut self, bytes: &[u8], gap: Duration) -> Vec<Key> {
        let mut keys = Vec::new();
        match std::mem::take(&mut self.state) {
            State::Sequence(sequence) if sequence.is_empty() && gap > ESCAPE_GAP => {}
            State::Paste(text) if gap > PASTE_GAP => keys.push(paste(&text)),
            state => self.state = state,
        }
        keys.extend(self.decoder.push(bytes).chars().filter_map(|next| self.next(next)));
        keys
    }

    fn next(&mut self, next: char) -> Option<Key> {
        let key;
        (self.state, key) = match (std::mem::take(&mut self.state), next) {
            (State::Paste(mut text), _) => {
                text.push(next);
                if let Some(text) = text.strip_suffix(PASTE_END) {
                    return Some(paste(text));
                }
                if text.len() > PASTE_LIMIT + SEQUENCE_LIMIT {
                    text.remove(text.floor_char_boundary(PASTE_LIMIT));
                }
                (State::Paste(text), None)
            }
            (_, '\x1b') => (State::Sequence(String::new()), None),
            (State::Sequence(mut sequence), _) if sequence.is_empty() || !next.is_control() => {
                sequence.push(next);
                let is_open = match sequence.as_bytes() {
                    [b'[' | b'O'] | b"[[" => true,
                    [b'[', .., last] => *last < b'@' && sequence.len() < SEQUENCE_LIMIT,
                    _ => false,
                };
                match sequence.as_str() {
                    _ if is_open => (State::Sequence(sequence), None),
                    "[200~" => (State::Paste(String::new()), None),
                    _ => (State::Plain, escaped(&sequence)),
                }
            }
            (State::Return, '\n') => (State::Plain, None),
            (_, '\r') => (State::Return, Some(Key::Enter)),
            _ => (State::Plain, plain(next)),
        };
        key
    }
}

fn paste(text: &str) -> Key {
    Key::Paste(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn plain(character: char) -> Option<Key> {
    Some(match character {
        '\x01' => Key::Home,
        '\x02' => Key::Left,
        '\x03' => Key::Interrupt,
        '\x04' => Key::EndOfInput,
        '\x05' => Key::End,
        '\x06' => Key::Right,
        '\x08' | '\x7f' => Key::Backspace,
        '\t' => Key::Tab,
        '\n' => Key::Enter,
        '\x0b' => Key::CutToEnd,
        '\x0c' => Key::Clear,
        '\x0e' => Key::Down,
        '\x10' => Key::Up,
        '\x12' => Key::Search,
        '\x15' => Key::CutToHome,
        '\x17' => Key::CutWordLeft,
        '\x19' => Key::Yank,
        '\x1a' => Key::Suspend,
        _ if character.is_control() => return None,
        _ => Key::Letter(character),
    })
}

fn escaped(sequence: &str) -> Option<Key> {
    Some(match sequence {
        "[A" | "OA" => Key::Up,
        "[B" | "OB" => Key::Down,
        "[C" | "OC" => Key::Right,
        "[D" | "OD" => Key::Left,
        "[H" | "OH" | "[1~" | "[7~" => Key::Home,
        "[F" | "OF" | "[4~" | "[8~" => Key::End,
        "[3~" => Key::Delete,
        "[5~" => Key::PageUp,
        "[6~" => Key::PageDown,
        "b" | "[1;3D" | "[1;5D" | "Od" => Key::WordLeft,
        "f" | "[1;3C" | "[1;5C" | "Oc" => Key::WordRight,
        "\x7f" | "\x08" => Key::CutWordLeft,
        "d" | "[3;5~" => Key::CutWordRight,
        "\r" | "\n" | "[13;2u" | "[27;2;13~" => Key::Break,
        "\x03" => Key::Interrupt,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::Key::*;
    use super::*;

    #[test]
    fn every_split_gives_the_same_keys() {
        let bytes = "é\r\n\n\x1b[1;5D\x1b[99~\x1bOA\x1b\r\x1b[200~a\r\n\x03\rb\x1b[201~\x1b[\x03";
        let pasted = Paste("a\n\x03\nb".into());
        let expected = [Letter('é'), Enter, Enter, WordLeft, Up, Break, pasted, Interrupt];
        for size in 1..=bytes.len() {
            let (mut keys, pieces) = (KeyParser::default(), bytes.as_bytes().chunks(size));
            let found: Vec<_> = pieces.flat_map(|piece| keys.push(piece, Duration::ZERO)).collect();
            assert_eq!(found, expected, "in pieces of {size}");
        }
    }

    #[test]
    fn a_lone_escape_or_an_endless_paste_swallows_no_later_key() {
        let mut keys = KeyParser::default();
        let mut push = |bytes: &str| keys.push(bytes.as_bytes(), PASTE_GAP * 2);
        assert_eq!([push("\x1b"), push("b")], [vec![], vec![Letter('b')]]);
        assert_eq!(
            [push("\x1b[200~a"), push("\x03")],
            [vec![], vec![Paste("a".into()), Interrupt]]
        );
    }
}
