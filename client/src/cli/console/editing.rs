//! The line editor of a conversation, and the footer that shows it.

use std::collections::VecDeque;
use std::time::Duration;

use unicode_width::UnicodeWidthStr;

use super::UserInput;
use super::editor::Editor;
use super::history::History;
use super::keys::{Key, KeyParser};
use crate::terminal::escape;
use crate::terminal::footer::FooterRows;
use crate::terminal::screen::{Screen, Stream, Style};
use crate::view;
use crate::view::chat::{HelpLine, StatusLine};

/// How many rows of a message are visible while it is typed.
const ROWS_LIMIT: usize = 12;

/// The chat's line editor: the message, an answer to an approval, the history and completion.
pub struct Editing {
    keys: KeyParser,
    /// The keys of the last read that have not been handled yet.
    pub unhandled: VecDeque<Key>,
    pub message: Editor,
    /// The answer to an approval has its own buffer, so that a half-typed message is kept.
    pub answer: Editor,
    history: History,
    commands: Vec<HelpLine>,
}

impl Editing {
    pub fn new(commands: Vec<HelpLine>) -> Self {
        let (keys, unhandled, message, answer) = Default::default();
        Self { keys, unhandled, message, answer, history: History::of_user(), commands }
    }

    pub fn read(&mut self, bytes: &[u8], gap: Duration) {
        self.unhandled.extend(self.keys.push(bytes, gap));
    }

    pub fn press(&mut self, key: &Key, is_answer: bool, screen: &mut Screen) -> Option<UserInput> {
        let completion = self.hints().next().filter(|_| !is_answer).map(|hint| hint.0);
        let (editor, history) = match is_answer {
            true => (&mut self.answer, &[][..]),
            false => (&mut self.message, &self.history.entries[..]),
        };
        let key = match (key, completion) {
            (Key::Enter, _) if !is_answer && editor.take_backslash() => &Key::Break,
            (Key::Enter, _) => {
                let line = editor.take();
                if !is_answer && !line.trim().is_empty() {
                    self.history.add(&line);
                }
                return Some(UserInput::Line(line));
            }
            (Key::Tab, Some(command)) => {
                editor.set(command.into());
                return None;
            }
            (Key::Tab, None) => &Key::Letter('\t'),
            // Clearing the screen would erase the approval that is being answered.
            (Key::Clear, _) if is_answer => return None,
            (Key::Clear, _) => {
                screen.clear();
                return None;
            }
            (Key::EndOfInput, _) if editor.text().is_empty() => return Some(UserInput::End),
            (Key::Interrupt, _) => return Some(UserInput::Interrupt),
            (Key::Suspend, _) => return Some(UserInput::Suspend),
            _ => key,
        };
        if editor.press(key, history).is_err() {
            view::warn("a message may have 1 MiB; put more into a file for the agent", screen);
        }
        None
    }

    /// Draws the editor and the status line. `choices` is present while an approval is being asked.
    pub fn draw(&self, status: &StatusLine, choices: Option<&str>, screen: &mut Screen) {
        let columns = screen.columns().saturating_sub(1);
        let height = screen.setup.err_rows.unwrap_or(24).saturating_sub(4).clamp(1, ROWS_LIMIT);
        let paint = |style, text: &str| screen.paint(Stream::Err, style, text);
        let (editor, style, prompt) = match choices {
            Some(_) => (&self.answer, Style::Yellow, "allow? "),
            None => (&self.message, Style::Cyan, "> "),
        };
        let (text, (row, column)) = editor.rows(columns.saturating_sub(prompt.len()), height);
        let mut rows = Vec::from_iter(choices.is_none().then(String::new));
        let cursor = (rows.len() + row, prompt.len() + column);
        let margins = [paint(style, prompt)].into_iter().chain(std::iter::repeat("  ".into()));
        rows.extend(margins.zip(text).map(|(margin, text)| margin + &text));

        let hints: Vec<_> = self.hints().collect();
        let (word, rest) = match (choices, &hints[..]) {
            (Some(choices), _) => ("", choices.to_owned()),
            (None, []) => (status.1.as_str(), status.2.clone()),
            (None, [(name, what)]) => ("", format!("{name}  {what}")),
            (None, _) => ("", hints.iter().map(|hint| hint.0).collect::<Vec<_>>().join("  ")),
        };
        let word = escape::cut(word, columns);
        let rest = escape::cut(&rest, columns.saturating_sub(word.width()));
        rows.push(paint(status.0, &word) + &paint(Style::Dim, &rest));
        screen.footer(FooterRows { rows, cursor });
    }

    /// The commands that begin as the message does.
    fn hints(&self) -> impl Iterator<Item = &HelpLine> {
        let typed = self.message.text();
        self.commands.iter().filter(move |(name, _)| !typed.is_empty() && name.starts_with(typed))
    }
}
