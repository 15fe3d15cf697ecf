//! What `cavvy diff` prints.

use cavvy::v1::FileChange;

use super::{changes, json, words};
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Whole,
    /// A line for each file, and the totals.
    Stat,
}

/// A list of changes that is being shown.
pub struct Patch {
    form: Form,
    files: usize,
    added: usize,
    removed: usize,
}

impl Patch {
    pub fn new(form: Form) -> Self {
        Self { form, files: 0, added: 0, removed: 0 }
    }

    pub fn show(&mut self, change: &FileChange, screen: &mut Screen) {
        self.files += 1;
        if screen.setup.json {
            return json::file_change(change).show(screen);
        }
        match (self.form, change.diff()) {
            (Form::Stat, _) => {
                self.added += changes::tally(change, '+');
                self.removed += changes::tally(change, '-');
                changes::headline(change, Stream::Out, "", screen);
            }
            (Form::Whole, "") => {
                let line = format!("! no diff for {}: {}", changes::names(change), reason(change));
                screen.note(&[(Style::Yellow, &line)]);
            }
            (Form::Whole, diff) if screen.setup.out_terminal => painted(diff, screen),
            (Form::Whole, diff) => screen.raw(Stream::Out, diff.as_bytes()),
        }
    }

    pub fn finish(&self, screen: &mut Screen) {
        if screen.setup.json {
            return;
        }
        if self.form == Form::Stat {
            let [added, removed] = [self.added, self.removed].map(|n| words::digits(n as u64));
            screen.print(&format!("{} · +{added} -{removed}", changes::count(self.files)));
        } else if self.files == 0 && screen.setup.err_terminal {
            screen.note(&[(Style::Dim, &changes::count(0))]);
        }
    }
}

fn reason(change: &FileChange) -> String {
    match change.diff_omitted.as_deref() {
        None => format!("only its mode changed, to {:o}, unseen by git", change.mode & 0o7777),
        Some("too_large") => "too large".into(),
        Some("limit") => "past a limit of the store or of the turn's diffs".into(),
        Some(word) => escape::name(word),
    }
}

fn painted(diff: &str, screen: &mut Screen) {
    for (line, in_hunks) in changes::lines(diff) {
        let style = match changes::style(line) {
            _ if !in_hunks => Style::Bold,
            Style::Dim => Style::Plain,
            style => style,
        };
        screen.line(Stream::Out, &[(style, &escape::text(line))]);
    }
}
