//! What `cavvy diff` prints.

use std::collections::HashSet;

use cavvy::v1::FileChange;

use super::{changes, json, warn, words};
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};

/// `git apply` refuses a patch of this size.
const APPLY_LIMIT: u64 = 1023 << 20;
/// More than the text patch of any one file. Past it, what has come is painted.
const UNPAINTED_LIMIT: usize = 32 << 20;

/// Whether `cavvy diff` prints the patch or a summary.
#[derive(Clone, Copy, PartialEq)]
pub enum PatchFormat {
    Whole,
    /// A line for each file, and the totals.
    Stat,
}

/// Prints file changes one by one, and keeps the totals for the end.
pub struct Patch {
    form: PatchFormat,
    files: usize,
    added: usize,
    removed: usize,
    /// How many files could not be put in the patch.
    missing: usize,
    bytes: u64,
    /// The paths that the patch has changed so far.
    paths: HashSet<Vec<u8>>,
    /// The pieces of a file's patch, until its last.
    unpainted: Vec<u8>,
}

impl Patch {
    pub fn new(form: PatchFormat) -> Self {
        let (paths, unpainted) = Default::default();
        Self { form, files: 0, added: 0, removed: 0, missing: 0, bytes: 0, paths, unpainted }
    }

    pub fn show(&mut self, change: &FileChange, screen: &mut Screen) {
        self.files += 1;
        if screen.setup.json {
            return json::file_change(change).show(screen);
        }
        // A daemon that knows no whole patches sends its short diffs.
        match (self.form, change.patch.as_deref().unwrap_or(change.diff().as_bytes())) {
            (PatchFormat::Stat, _) => {
                self.added += changes::tally(change, '+');
                self.removed += changes::tally(change, '-');
                changes::headline(change, Stream::Out, "", screen);
            }
            (PatchFormat::Whole, []) => {
                self.missing += usize::from(change.diff_omitted.is_some());
                let line = format!("! no diff for {}: {}", changes::names(change), reason(change));
                screen.note(&[(Style::Yellow, &line)]);
            }
            (PatchFormat::Whole, piece) => self.write(change, piece, screen),
        }
    }

    fn write(&mut self, change: &FileChange, piece: &[u8], screen: &mut Screen) {
        if screen.setup.out_terminal {
            self.unpainted.extend_from_slice(piece);
            if !change.patch_continues || self.unpainted.len() > UNPAINTED_LIMIT {
                painted(&String::from_utf8_lossy(&std::mem::take(&mut self.unpainted)), screen);
            }
        } else {
            self.bytes += piece.len() as u64;
            screen.raw(Stream::Out, piece);
        }
        if change.patch_continues {
            return;
        }
        let path = change.path_bytes.clone().unwrap_or_else(|| change.path.clone().into());
        let from = change.from_bytes.clone().or_else(|| change.from.clone().map(Into::into));
        if from.into_iter().chain([path]).filter(|it| !self.paths.insert(it.clone())).count() > 0 {
            let why = "since its turns cannot be joined; apply them one at a time, with --turn";
            warn(&format!("{} comes more than once, {why}", changes::names(change)), screen);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.files == 0
    }

    /// Why `git apply` will not make the tree from what was shown.
    pub fn shortfall(&self) -> Option<String> {
        if self.bytes >= APPLY_LIMIT {
            Some(format!(
                "the patch has {} MiB, and git apply takes less than {} MiB; \
                 take one turn at a time with --turn, or copy the large files",
                self.bytes >> 20,
                APPLY_LIMIT >> 20,
            ))
        } else {
            let files = words::count(self.missing, "file");
            (self.missing > 0).then(|| format!("the patch lacks {files}, named above"))
        }
    }

    pub fn finish(&self, screen: &mut Screen) {
        if screen.setup.json {
            return;
        }
        if self.form == PatchFormat::Stat {
            let [added, removed] = [self.added, self.removed].map(|n| words::digits(n as u64));
            screen.print(&format!("{} · +{added} -{removed}", changes::count(self.files)));
        } else if self.files == 0 && screen.setup.err_terminal {
            screen.note(&[(Style::Dim, &changes::count(0))]);
        }
    }
}

/// Why a change has no diff.
pub fn reason(change: &FileChange) -> String {
    match change.diff_omitted.as_deref() {
        None => format!("only its mode changed, to {:o}, unseen by git", change.mode & 0o7777),
        Some("too_large") => "too large".into(),
        Some("not_kept") => "its contents are not kept".into(),
        Some("in_git") => "git applies nothing inside a .git".into(),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_that_git_would_refuse_for_its_size_falls_short() {
        let (mut screen, mut patch) = (Screen::default(), Patch::new(PatchFormat::Whole));
        let bytes = Some(vec![0x1b; 1 << 20]);
        let piece = FileChange { patch: bytes, patch_continues: true, ..Default::default() };
        for _ in 0..1023 {
            assert_eq!(patch.shortfall(), None);
            patch.show(&piece, &mut screen);
            screen.take();
        }
        assert!(patch.shortfall().unwrap().contains("git apply takes less than 1023 MiB"));
    }
}
