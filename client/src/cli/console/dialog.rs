//! A page that covers a program's screen: an approval to answer, or notices to read.
//!
//! An answer is a word and then Enter. No reply of a terminal has a line end, so none can give one.

use cavvy::Decision;
use cavvy::v1::Approval;
use unicode_width::UnicodeWidthStr;

use super::editor::Editor;
use super::keys::Key;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};
use crate::view::approvals::{self, Row};
use crate::view::words;

/// The rows that are not the text's: the title, the frame's end, the answer and its choices.
const CHROME: usize = 4;
const PROMPT: &str = "allow? ";

/// What a dialog shows.
pub enum Content {
    Approval(Box<Approval>),
    /// A title, and messages.
    Notices(&'static str, Vec<String>),
}

/// How the user leaves a dialog.
pub enum Reply {
    /// With the reason for a refusal, which may be empty.
    Answer(Decision, String),
    Close,
}

/// The state of one dialog.
pub struct Dialog {
    pub content: Content,
    /// What was wrong with the last answer.
    pub warning: String,
    answer: Editor,
    /// The text's rows, and the width that they were made for.
    rows: (Vec<Row>, usize),
    /// The first row in sight, and how many are.
    top: usize,
    height: usize,
}

impl Dialog {
    pub fn new(content: Content) -> Self {
        let (warning, answer, rows) = Default::default();
        Self { content, warning, answer, rows, top: 0, height: 1 }
    }

    pub fn approval(&self) -> Option<&Approval> {
        match &self.content {
            Content::Approval(approval) => Some(approval),
            Content::Notices(..) => None,
        }
    }

    pub fn press(&mut self, key: &Key) -> Option<Reply> {
        let page = self.height.saturating_sub(1).max(1);
        let is_typing = !self.answer.text().is_empty();
        match key {
            Key::Up => self.top = self.top.saturating_sub(1),
            Key::Down => self.top = self.top.saturating_add(1),
            Key::PageUp => self.top = self.top.saturating_sub(page),
            Key::PageDown => self.top = self.top.saturating_add(page),
            Key::Letter(' ') if !is_typing => self.top = self.top.saturating_add(page),
            Key::Home if !is_typing => self.top = 0,
            Key::End if !is_typing => self.top = self.rows.0.len(),
            Key::Enter | Key::Interrupt | Key::Letter('q') if self.approval().is_none() => {
                return Some(Reply::Close);
            }
            _ if self.approval().is_none() => {}
            Key::Interrupt => return Some(Reply::Answer(Decision::Refuse, String::new())),
            Key::Enter => return self.submit(),
            Key::Paste(_)
                if approvals::reason_in(&format!("{}.", self.answer.text())).is_none() =>
            {
                self.warning = "only a reason can be pasted".into();
            }
            _ => {
                self.warning.clear();
                // What does not fit is left out.
                self.answer.press(key, &[]).ok();
            }
        }
        None
    }

    /// Any other line than an answer was probably meant for the program, so it refuses nothing.
    fn submit(&mut self) -> Option<Reply> {
        let line = self.answer.take();
        let may_last = !self.approval()?.always.is_empty();
        let reason = approvals::reason_in(&line).unwrap_or_default();
        let decision = match line.trim().to_ascii_lowercase().as_str() {
            "y" | "yes" => Decision::Approve,
            "a" | "always" if may_last => Decision::ApproveAlways,
            word if word == "n" || word == "no" || !reason.is_empty() => Decision::Refuse,
            _ => {
                self.warning = "that is no answer".into();
                return None;
            }
        };
        Some(Reply::Answer(decision, reason.into()))
    }

    /// What draws it over the whole screen. Until it `listens`, it does not invite an answer.
    pub fn draw(&mut self, screen: &Screen, listens: bool) -> String {
        let (columns, height) = (screen.columns(), screen.setup.err_rows.unwrap_or(24));
        if self.rows.1 != columns {
            self.rows = (self.content.rows(columns), columns);
        }
        self.height = height.saturating_sub(CHROME).max(1);
        let all = &self.rows.0;
        self.top = self.top.min(all.len().saturating_sub(self.height));
        let end = all.len().min(self.top + self.height);

        let paint = |style, text: &str| screen.paint(Stream::Err, style, text);
        let fit = |text: &str, used: usize| escape::cut(text, columns.saturating_sub(used + 1));
        let (title, choices) = match &self.content {
            Content::Approval(approval) if approval.always.is_empty() => {
                ("approval required", "y, n, or n and a reason for the model; then Enter")
            }
            Content::Approval(_) => (
                "approval required",
                "y, a for always, n, or n and a reason for the model; then Enter",
            ),
            Content::Notices(title, _) => (*title, "Enter goes back"),
        };
        let mut lines = vec![
            paint(Style::Yellow, "┌ ") + &paint(Style::Bold, &fit(&format!("cavvy: {title}"), 2)),
        ];
        lines.extend(all[self.top..end].iter().map(|(margin, style, text)| {
            paint(Style::Yellow, "│ ") + &paint(Style::Dim, margin) + &paint(*style, text)
        }));
        let unseen = [(self.top, "above"), (all.len() - end, "below")].into_iter();
        let unseen = unseen.filter(|(rows, _)| *rows > 0);
        let unseen: Vec<_> = unseen
            .map(|(rows, place)| format!("{} {place}", words::count(rows, "more row")))
            .collect();
        let scroll = if unseen.is_empty() { "" } else { " · ↑ ↓ PgUp PgDn scroll" };
        lines.push(paint(Style::Yellow, &fit(&format!("└ {}{scroll}", unseen.join(", ")), 0)));

        let mut cursor = (lines.len(), 0);
        if listens && self.approval().is_some() {
            let (text, (_, column)) = self.answer.rows(columns.saturating_sub(PROMPT.len() + 1), 1);
            lines.push(paint(Style::Yellow, PROMPT) + &text.concat());
            cursor.1 = PROMPT.len() + column;
        }
        if listens {
            let warning =
                if self.warning.is_empty() { String::new() } else { format!("{}; ", self.warning) };
            let warning = fit(&escape::name(&warning), 0);
            lines.push(
                paint(Style::Red, &warning) + &paint(Style::Dim, &fit(choices, warning.width())),
            );
        }
        let lines =
            lines.iter().zip(1..).map(|(line, row): (_, u32)| format!("\x1b[{row}H\x1b[K{line}"));
        format!("{}\x1b[J\x1b[{};{}H", lines.collect::<String>(), cursor.0 + 1, cursor.1 + 1)
    }
}

impl Content {
    fn rows(&self, columns: usize) -> Vec<Row> {
        let messages = match self {
            Self::Approval(approval) => return approvals::rows(approval, Some(columns)),
            Self::Notices(_, messages) => messages,
        };
        let mut rows = Vec::new();
        for message in messages {
            let margins = ["! "].into_iter().chain(std::iter::repeat("  "));
            let wrap = |line| escape::wrap(&escape::name(line), columns.saturating_sub(5).max(10));
            let lines = margins.zip(message.lines().flat_map(wrap));
            rows.extend(lines.map(|(margin, line)| (margin.into(), Style::Plain, line)));
        }
        rows
    }
}
