//! The message that is being typed.

use unicode_segmentation::UnicodeSegmentation;
use unicode_width::UnicodeWidthStr;

use super::keys::Key;
use crate::input::TEXT_LIMIT;
use crate::terminal::escape;

/// How many bytes on each side of the cursor are laid out, which is more than a screen shows.
const WINDOW: usize = 8 << 10;

/// A text buffer with a cursor, and the editing keys that act on it.
#[derive(Default)]
pub struct Editor {
    text: String,
    cursor: usize,
    /// What was cut last.
    cut: String,
    /// How far back in the history the text is from, and what had been typed before.
    recalled: Option<(usize, String)>,
}

/// The text would pass the limit, and was left as it was.
#[derive(Debug, PartialEq)]
pub struct TooLong;

impl Editor {
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn take(&mut self) -> String {
        (self.cursor, self.recalled) = (0, None);
        std::mem::take(&mut self.text)
    }

    pub fn set(&mut self, text: String) {
        (self.cursor, self.text) = (text.len(), text);
    }

    /// Takes away a backslash before the cursor, which makes Enter a line end.
    pub fn take_backslash(&mut self) -> bool {
        let found = self.text[..self.cursor].ends_with('\\');
        if found {
            self.remove(self.cursor - 1);
        }
        found
    }

    /// Does what an editing key says. `history` has the oldest message first.
    pub fn press(&mut self, key: &Key, history: &[String]) -> Result<(), TooLong> {
        let (home, end) = self.line_at(self.cursor);
        match key {
            Key::Letter(letter) => return self.insert(&letter.to_string()),
            Key::Paste(text) => return self.insert(text),
            Key::Break => return self.insert("\n"),
            Key::Yank => return self.insert(&self.cut.clone()),
            Key::Left => self.cursor = self.left(),
            Key::Right => self.cursor = self.right(),
            Key::WordLeft => self.cursor = self.word_left(),
            Key::WordRight => self.cursor = self.word_right(),
            Key::Home => self.cursor = home,
            Key::End => self.cursor = end,
            Key::Backspace => drop(self.remove(self.left())),
            Key::Delete | Key::EndOfInput => drop(self.remove(self.right())),
            Key::CutWordLeft => self.cut_to(self.word_left()),
            Key::CutWordRight => self.cut_to(self.word_right()),
            Key::CutToHome => self.cut_to(if home == self.cursor { self.left() } else { home }),
            Key::CutToEnd => self.cut_to(if end == self.cursor { self.right() } else { end }),
            Key::Up if home > 0 => self.move_to_line(home - 1),
            Key::Down if end < self.text.len() => self.move_to_line(end + 1),
            Key::Up | Key::Search | Key::Down => self.recall(key, history),
            Key::Enter | Key::Tab | Key::Clear | Key::Interrupt | Key::Suspend => {}
            Key::PageUp | Key::PageDown => {}
        }
        Ok(())
    }

    /// At most `height` escaped rows around the cursor, and the cursor's place in them.
    pub fn rows(&self, columns: usize, height: usize) -> (Vec<String>, (usize, usize)) {
        // The start moves in steps, so that the rows do not shift with each key.
        let start =
            self.text.floor_char_boundary((self.cursor / WINDOW).saturating_sub(1) * WINDOW);
        let window = &self.text[start..self.text.floor_char_boundary(self.cursor + WINDOW)];
        let (mut rows, mut row, mut width, mut cursor) = (Vec::new(), String::new(), 0, (0, 0));
        for (at, cluster) in window.grapheme_indices(true).chain([(window.len(), "")]) {
            let shown = match cluster {
                "\n" => String::new(),
                "\t" => "    ".into(),
                _ => escape::name(cluster),
            };
            if width > 0 && width + shown.width() > columns {
                rows.push(std::mem::take(&mut row));
                width = 0;
            }
            if start + at <= self.cursor {
                cursor = (rows.len(), width);
            }
            (row, width) = (row + &shown, width + shown.width());
            if matches!(cluster, "\n" | "") {
                rows.push(std::mem::take(&mut row));
                width = 0;
            }
        }
        let first = (cursor.0 + 1).saturating_sub(height);
        (rows.into_iter().skip(first).take(height).collect(), (cursor.0 - first, cursor.1))
    }

    fn insert(&mut self, text: &str) -> Result<(), TooLong> {
        if self.text.len() + text.len() > TEXT_LIMIT {
            return Err(TooLong);
        }
        self.text.insert_str(self.cursor, text);
        (self.cursor, self.recalled) = (self.cursor + text.len(), None);
        Ok(())
    }

    fn remove(&mut self, to: usize) -> String {
        let range = self.cursor.min(to)..self.cursor.max(to);
        (self.cursor, self.recalled) = (range.start, None);
        self.text.drain(range).collect()
    }

    fn cut_to(&mut self, to: usize) {
        if to != self.cursor {
            self.cut = self.remove(to);
        }
    }

    fn left(&self) -> usize {
        self.text[..self.cursor].grapheme_indices(true).next_back().map_or(0, |(at, _)| at)
    }

    fn right(&self) -> usize {
        self.cursor + self.text[self.cursor..].graphemes(true).next().map_or(0, str::len)
    }

    fn word_left(&self) -> usize {
        self.text[..self.cursor].trim_end().trim_end_matches(|c: char| !c.is_whitespace()).len()
    }

    fn word_right(&self) -> usize {
        let rest = self.text[self.cursor..].trim_start();
        self.text.len() - rest.trim_start_matches(|c: char| !c.is_whitespace()).len()
    }

    fn line_at(&self, place: usize) -> (usize, usize) {
        let (before, after) = self.text.split_at(place);
        (before.rfind('\n').map_or(0, |at| at + 1), place + after.find('\n').unwrap_or(after.len()))
    }

    fn move_to_line(&mut self, within: usize) {
        let column = self.text[self.line_at(self.cursor).0..self.cursor].graphemes(true).count();
        let (home, end) = self.line_at(within);
        let found = self.text[home..end].grapheme_indices(true).nth(column);
        self.cursor = found.map_or(end, |(at, _)| home + at);
    }

    fn recall(&mut self, key: &Key, history: &[String]) {
        let (back, typed) = self.recalled.take().unwrap_or_else(|| (0, self.text.clone()));
        let mut older = history.iter().rev().skip(back);
        let back = match key {
            Key::Down => back.saturating_sub(1),
            _ => older
                .position(|entry| *key == Key::Up || entry.contains(&typed))
                .map_or(back, |passed| back + passed + 1),
        };
        let entry = back.checked_sub(1).and_then(|passed| history.iter().rev().nth(passed));
        self.set(entry.unwrap_or(&typed).clone());
        self.recalled = entry.map(|_| (back, typed));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::keys::KeyParser;
    use super::*;

    fn typed(keys: &str) -> Editor {
        let (mut editor, history) =
            (Editor::default(), ["old one", "other", "new"].map(Into::into));
        for key in KeyParser::default().push(keys.as_bytes(), Duration::ZERO) {
            editor.press(&key, &history).unwrap();
        }
        editor
    }

    #[test]
    fn the_usual_keys_edit_and_recall() {
        for (keys, expected) in [
            ("ae\u{301}b\x1b[D\x7f", "a|b"),
            ("one two\x17\x01\x19", "two|one "),
            ("one two\x1bb\x0b\x15\x19\x19", "one one |"),
            ("one two\x01\x1bd\x1b[3~", "|two"),
            ("abc\x1b\rd\x1b[A", "a|bc\nd"),
            ("draft\x1b[A\x1b[A", "other|"),
            ("draft\x1b[A\x1b[A\x1b[B\x1b[B\x1b[B", "draft|"),
            ("\x10\x10\x10\x10\x10", "old one|"),
            ("o\x12\x12", "old one|"),
            ("absent\x12", "absent|"),
        ] {
            let Editor { mut text, cursor, .. } = typed(keys);
            text.insert(cursor, '|');
            assert_eq!(text, expected, "{keys:?}");
        }
    }

    #[test]
    fn rows_are_wrapped_escaped_and_keep_the_cursor_in_sight() {
        let editor = typed("ab日本c\x1b[200~\r\x07\x1b[201~");
        let rows = |rows: &[&str]| rows.iter().map(|row| row.to_string()).collect::<Vec<_>>();
        assert_eq!(editor.rows(5, 9), (rows(&["ab日", "本c", "\\x07"]), (2, 4)));
        assert_eq!(editor.rows(5, 1), (rows(&["\\x07"]), (0, 4)));
    }

    #[test]
    fn a_paste_past_the_limit_leaves_the_text_alone() {
        let mut editor = typed("a");
        assert_eq!(editor.press(&Key::Paste("é".repeat(TEXT_LIMIT / 2)), &[]), Err(TooLong));
        assert_eq!(editor.press(&Key::Paste("é".repeat(TEXT_LIMIT / 2 - 1)), &[]), Ok(()));
        assert_eq!((editor.text().len(), editor.rows(80, 3).0.len()), (TEXT_LIMIT - 1, 3));
    }
}
