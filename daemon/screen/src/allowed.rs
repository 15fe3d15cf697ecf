//! The list of the sequences that may reach a terminal. Everything else is dropped.

use vte::{Params, Perform};

use crate::modes::{self, Modes};

/// The most bytes of a title, and of a link's address.
const MAX_TITLE: usize = 256;
const MAX_LINK: usize = 2048;
/// The most repeats of a character, which is the widest screen.
const MAX_REPEAT: u16 = 1000;
/// Further queries in one piece of output get no answer from the model.
const MAX_QUERIES: usize = 64;

/// A question to the terminal that the model can answer in its place.
#[derive(Debug, Clone, Copy)]
pub enum Query {
    Cursor,
    TextArea,
    Fixed(&'static str),
}

/// Receives the parser's results, and writes those that are allowed.
#[derive(Default)]
pub struct Allowed {
    pub out: Vec<u8>,
    pub modes: Modes,
    /// Each with the length that `out` had after it.
    pub queries: Vec<(usize, Query)>,
    /// Whether `out` has more than text and its styles.
    pub has_commands: bool,
    /// It may stay set after a sequence that the parser ignores, until the next character.
    pub in_sequence: bool,
}

impl Allowed {
    pub fn begin(&mut self, capacity: usize) {
        self.out.reserve(capacity);
        self.queries.clear();
        self.has_commands = false;
    }

    fn put(&mut self, sequence: &str) {
        self.has_commands = true;
        self.out.extend_from_slice(sequence.as_bytes());
    }

    fn restore_cursor(&mut self) {
        let sequence = self.modes.restore_cursor();
        self.put(sequence);
    }

    fn ask(&mut self, sequence: &str, query: Query) {
        self.put(sequence);
        if self.queries.len() < MAX_QUERIES {
            self.queries.push((self.out.len(), query));
        }
    }

    /// Writes a control sequence with no prefix and no intermediate.
    fn put_csi(&mut self, params: &Params, action: char) {
        self.out.extend_from_slice(b"\x1b[");
        if params.len() > 1 || params.iter().any(|param| param != [0]) {
            for param in params {
                for (index, part) in param.iter().enumerate() {
                    put_number(&mut self.out, *part);
                    self.out.push(if index + 1 < param.len() { b':' } else { b';' });
                }
            }
            self.out.pop();
        }
        self.out.push(action as u8);
    }

    /// The sequences that change or ask about a mode.
    fn mode(&mut self, marks: &[u8], action: char, numbers: &[u16]) -> Option<String> {
        let modes = &mut self.modes;
        Some(match (marks, action, numbers) {
            (b"?", 'h' | 'l', _) => {
                numbers.iter().map(|&mode| modes.set_private(mode, action == 'h')).collect()
            }
            (b"", 'h' | 'l', [4]) => modes.set_insert(action == 'h').into(),
            (b"", 'r', &[top]) => modes.set_margins(top, 0),
            (b"", 'r', &[top, bottom]) => modes.set_margins(top, bottom),
            (b" ", 'q', &[style @ 0..=6]) => modes.set_cursor_style(style),
            (b"!", 'p', _) => modes.soft_reset(),
            (b">", 'm', [4] | [0]) => modes.set_other_keys(0),
            (b">", 'm', &[4, level @ 0..=3]) => modes.set_other_keys(level),
            (b">", 'u', &[flags]) => modes.push_keyboard(flags),
            (b"<", 'u', &[count]) => modes.pop_keyboard(count.max(1).into()),
            (b"=", 'u', &[flags]) => modes.change_keyboard(flags, 1),
            (b"=", 'u', &[flags, how]) => modes.change_keyboard(flags, how),
            (b"?$", 'p', &[mode]) if modes::is_allowed(mode) => format!("\x1b[?{mode}$p"),
            _ => return None,
        })
    }

    fn link(&mut self, options: &[u8], address: &[u8]) {
        let is_clean =
            |text: &[u8]| text.len() <= MAX_LINK && text.iter().all(u8::is_ascii_graphic);
        // A click on any other kind could start a program.
        let is_web = address.starts_with(b"https://") || address.starts_with(b"http://");
        self.modes.in_link = is_web && is_clean(address);
        if !self.modes.in_link {
            return self.put(modes::END_LINK);
        }
        let id = if options.starts_with(b"id=") && is_clean(options) { options } else { b"" };
        let [id, address] = [id, address].map(String::from_utf8_lossy);
        self.put(&format!("\x1b]8;{id};{address}\x1b\\"));
    }
}

/// `write!` would be much of the cost of coloured output.
fn put_number(out: &mut Vec<u8>, number: u16) {
    if number > 9 {
        put_number(out, number / 10);
    }
    out.push(b'0' + (number % 10) as u8);
}

impl Perform for Allowed {
    fn print(&mut self, character: char) {
        self.in_sequence = false;
        match character {
            ' '..='~' => self.out.push(character as u8),
            _ if character.is_control() => {}
            _ => self.out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
        }
    }

    fn execute(&mut self, byte: u8) {
        match byte {
            // The bell, backspace, tab, line feed, vertical tab, form feed and carriage return.
            0x07..=0x0d => self.out.push(byte),
            0x0e | 0x0f => {
                self.modes.shifted = byte == 0x0e;
                self.out.push(byte);
            }
            // These two cancel a sequence.
            0x18 | 0x1a => self.in_sequence = false,
            _ => {}
        }
    }

    fn esc_dispatch(&mut self, marks: &[u8], ignore: bool, action: u8) {
        self.in_sequence = false;
        match (marks, action) {
            _ if ignore => {}
            (b"", b'7') => self.put("\x1b7"),
            (b"", b'8') => self.restore_cursor(),
            (b"", b'M') => self.put("\x1bM"),
            // The model knows these two only in this form.
            (b"", b'D') => self.put("\n"),
            (b"", b'E') => self.put("\r\n"),
            (b"", b'=' | b'>') => {
                let sequence = self.modes.set_keypad(action == b'=');
                self.put(sequence);
            }
            (&[set @ (b'(' | b')')], b'0' | b'B') => {
                let sequence = self.modes.set_drawing(usize::from(set == b')'), action == b'0');
                self.put(&sequence);
            }
            // A full reset would also undo what the user has set up.
            (b"", b'c') => {
                let undo = std::mem::take(&mut self.modes).undo();
                self.put(&format!("{undo}\x1b[H\x1b[2J"));
            }
            _ => {}
        }
    }

    fn csi_dispatch(&mut self, params: &Params, marks: &[u8], ignore: bool, action: char) {
        self.in_sequence = false;
        if ignore {
            return;
        } else if marks.is_empty() && action == 'm' {
            self.modes.styled = params.iter().any(|param| param != [0]);
            return self.put_csi(params, action);
        }
        let numbers: Vec<u16> = params.iter().map(|param| param[0]).collect();
        match (marks, action, &numbers[..]) {
            _ if numbers.len() != params.len() => {}
            // Moving the cursor, and inserting, erasing and scrolling.
            (b"", '@' | 'A'..='M' | 'P' | 'S' | 'T' | 'X' | 'Z' | '`' | 'a' | 'd' | 'e', [_])
            | (b"", 'f', [_])
            | (b"", 'H' | 'f', [_, _])
            | (b"?", 'J' | 'K', [0..=2]) => {
                self.has_commands = true;
                self.put_csi(params, action);
            }
            (b"", 'b', &[count]) => self.put(&format!("\x1b[{}b", count.clamp(1, MAX_REPEAT))),
            (b"", 's', [0]) => self.put("\x1b7"),
            (b"", 'u', [0]) => self.restore_cursor(),
            // The answers to these hold nothing that a program has chosen.
            (b"", 'n', [5]) => self.ask("\x1b[5n", Query::Fixed("\x1b[0n")),
            (b"", 'n', [6]) => self.ask("\x1b[6n", Query::Cursor),
            (b"", 'c', [0]) => self.ask("\x1b[c", Query::Fixed("\x1b[?62;22c")),
            (b">", 'c', [0]) => self.ask("\x1b[>c", Query::Fixed("\x1b[>1;10;0c")),
            (b"", 't', [18]) => self.ask("\x1b[18t", Query::TextArea),
            (b"", 't', &[size @ (14 | 16)]) => self.put(&format!("\x1b[{size}t")),
            (b"?", 'n', &[report @ (6 | 996)]) => self.put(&format!("\x1b[?{report}n")),
            (b">", 'q', [0]) => self.put("\x1b[>0q"),
            (b"?", 'u', [0]) => self.put("\x1b[?u"),
            (b"?", 'm', [4]) => self.put("\x1b[?4m"),
            _ => {
                if let Some(sequence) = self.mode(marks, action, &numbers) {
                    self.put(&sequence);
                }
            }
        }
    }

    fn osc_dispatch(&mut self, params: &[&[u8]], ends_with_bell: bool) {
        self.in_sequence &= !ends_with_bell;
        let end = if ends_with_bell { "\x07" } else { "\x1b\\" };
        let number = |digits: &[u8]| str::from_utf8(digits).ok()?.parse::<u8>().ok();
        match params {
            [b"0" | b"2", title @ ..] => {
                let mut title = String::from_utf8_lossy(&title.join(&b';')).into_owned();
                title.retain(|character| !character.is_control());
                title.truncate(title.floor_char_boundary(MAX_TITLE));
                let sequence = self.modes.set_title(title);
                self.put(&sequence);
            }
            [b"8", options, address @ ..] => self.link(options, &address.join(&b';')),
            // A program may ask for the colours, and may not change them.
            [b"4", index, b"?"] => {
                if let Some(index) = number(index) {
                    self.put(&format!("\x1b]4;{index};?{end}"));
                }
            }
            [which, b"?"] if let Some(which @ 10..=19) = number(which) => {
                self.put(&format!("\x1b]{which};?{end}"));
            }
            // A desktop notification becomes the bell. With a number, OSC 9 is something else.
            [b"9", text, ..] if number(text).is_none() => self.put("\x07"),
            [b"777", b"notify", ..] => self.put("\x07"),
            _ => {}
        }
    }
}
