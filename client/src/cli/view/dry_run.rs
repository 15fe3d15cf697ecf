//! Shows what an undo or an apply would change, and its conflicts.

use cavvy::v1::{ChangeKind, PlannedChange};

use super::{json, warn, words};
use crate::exit::ExitCodes;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};

/// Prints the planned changes of an undo or an apply, and counts its conflicts.
#[derive(Default)]
pub struct DryRun {
    forced: bool,
    changes: usize,
    conflicts: usize,
    left: usize,
}

impl DryRun {
    pub fn new(forced: bool) -> Self {
        Self { forced, ..Self::default() }
    }

    pub fn show(&mut self, change: &PlannedChange, screen: &mut Screen) {
        if change.left_out {
            let path = &change.path;
            return warn(&format!("the changes in {path}/ would be left out"), screen);
        }
        self.changes += usize::from(!change.unrestorable);
        self.left += usize::from(change.unrestorable);
        self.conflicts += usize::from(!change.conflict.is_empty() && !change.unrestorable);
        if screen.setup.json {
            return json::planned_change(change).show(screen);
        }
        let (style, verb) = match change.kind() {
            _ if change.unrestorable => (Style::Dim, "leave "),
            _ if change.merged => (Style::Yellow, "merge "),
            ChangeKind::Created => (Style::Green, "create "),
            ChangeKind::Deleted => (Style::Red, "delete "),
            ChangeKind::Modified | ChangeKind::Renamed | ChangeKind::Unspecified => {
                (Style::Yellow, "modify ")
            }
        };
        let unkept = if change.unrestorable && change.conflict.is_empty() {
            " (the contents were not kept)"
        } else {
            ""
        };
        let conflict = match change.conflict.as_str() {
            "" => String::new(),
            why => format!(" ✗ {}", escape::name(why)),
        };
        let path = escape::name(&change.path);
        let parts =
            [(style, verb), (Style::Bold, &path), (Style::Dim, unkept), (Style::Red, &conflict)];
        screen.line(Stream::Out, &parts);
        for line in change.hunks.lines() {
            screen.note(&[(Style::Plain, "    "), (Style::Plain, &escape::text(line))]);
        }
    }

    /// Prints the summary and returns the exit code. A dry run fails if the real one would.
    pub fn finish(&self, screen: &mut Screen) -> i32 {
        let would_fail = self.left > 0 || (self.conflicts > 0 && !self.forced);
        let code = if would_fail { ExitCodes::Usual.failed() } else { 0 };
        if screen.setup.json {
            return code;
        }
        let files = words::count(self.changes, "file");
        let conflicts = words::count(self.conflicts, "conflict");
        let left = words::count(self.left, "file");
        let outcome = match (self.conflicts, self.forced) {
            (_, true) if self.left > 0 => {
                format!("{files} would change, and {left} would be left.")
            }
            (_, false) if self.left > 0 => {
                format!("It would be refused, as {left} would be left; --force does the rest.")
            }
            (0, _) => format!("{files} would change."),
            (_, true) => format!("{files} would change, in spite of {conflicts}."),
            (_, false) => format!("It would be refused for {conflicts}; --force goes ahead."),
        };
        screen.note(&[(Style::Dim, &format!("Nothing was touched. {outcome}"))]);
        code
    }
}
