//! Merges two edits of one text, line by line and as git does.
//!
//! Whether two edits overlap depends on where a diff places them among repeated lines. `gix-imara-diff` places them
//! as git does. The merges of `similar` and `diffy` do not, and accept edits that git refuses.

use std::ops::Range;

use gix_imara_diff::{Algorithm, Diff, InternedInput};

const OURS: &str = "<<<<<<< workdir";
const BASE: &str = "||||||| base";
const BETWEEN: &str = "=======";
const THEIRS: &str = ">>>>>>> session";

/// The result of a merge.
#[derive(Default)]
pub struct Merged {
    /// Each conflict is in it between markers.
    pub text: Vec<u8>,
    /// The bytes of `text` that each conflict takes.
    conflicts: Vec<Range<usize>>,
}

/// What becomes of two edits with no line between them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Adjacent {
    /// As in git.
    Conflict,
    /// For a result that is only shown, where lines that were appended in turn should not count as a conflict.
    Merge,
}

/// The lines of the base that one side replaces, and what it has there.
struct Edit {
    replaced: Range<usize>,
    text: Vec<u8>,
    is_ours: bool,
}

/// Merges what the workdir has made of `base`, which is `ours`, with what the session has.
pub fn merge(base: &[u8], ours: &[u8], theirs: &[u8], adjacent: Adjacent) -> Merged {
    let base = lines(base);
    let mut all: Vec<_> = edits(&base, ours, true).chain(edits(&base, theirs, false)).collect();
    all.sort_by_key(|edit| (edit.replaced.start, edit.replaced.end));
    let (mut merged, mut done, mut rest) = (Merged::default(), 0, &all[..]);
    while let Some(first) = rest.first() {
        let (mut span, mut count) = (first.replaced.clone(), 1);
        while let Some(next) = rest.get(count).filter(|next| next.replaced.start <= span.end) {
            (span.end, count) = (span.end.max(next.replaced.end), count + 1);
        }
        let (group, later) = rest.split_at(count);
        let [ours, theirs] = [true, false]
            .map(|side| edited(&base, &span, group.iter().filter(|edit| edit.is_ours == side)));
        merged.text.extend(base[done..span.start].concat());
        if count == 1 || ours == theirs {
            merged.text.extend(if first.is_ours { ours } else { theirs });
        } else if adjacent == Adjacent::Merge && group.windows(2).all(|it| it[0].precedes(&it[1])) {
            merged.text.extend(edited(&base, &span, group.iter()));
        } else {
            merged.add_conflict(&ours, Some(&base[span.clone()].concat()), &theirs);
        }
        (done, rest) = (span.end, later);
    }
    merged.text.extend(base[done..].concat());
    merged
}

/// Without a base, every difference between two texts is a conflict.
pub fn contrast(ours: &[u8], theirs: &[u8]) -> Merged {
    let (ours, mut merged, mut done) = (lines(ours), Merged::default(), 0);
    for Edit { replaced, text, .. } in edits(&ours, theirs, false) {
        merged.text.extend(ours[done..replaced.start].concat());
        done = replaced.end;
        merged.add_conflict(&ours[replaced].concat(), None, &text);
    }
    merged.text.extend(ours[done..].concat());
    merged
}

/// Each bit as the side that changed it has it.
pub fn merge_modes(base: u32, ours: u32, theirs: u32) -> u32 {
    base ^ ((base ^ ours) | (base ^ theirs))
}

pub fn is_text(bytes: &[u8]) -> bool {
    !bytes.contains(&0)
}

/// Whether a text has a marker that begins or ends a conflict.
pub fn has_markers(text: &[u8]) -> bool {
    let is_marker =
        |line: &[u8]| [OURS, THEIRS].map(str::as_bytes).contains(&line.trim_ascii_end());
    text.split(|&byte| byte == b'\n').any(is_marker)
}

impl Merged {
    pub fn is_clean(&self) -> bool {
        self.conflicts.is_empty()
    }

    /// The conflicts with their markers, for people to read. It is cut off after about `limit` bytes.
    pub fn hunks(&self, limit: usize) -> String {
        let mut shown = Vec::new();
        for conflict in &self.conflicts {
            let hunk = &self.text[conflict.clone()];
            let room = limit.saturating_sub(shown.len());
            shown.extend(&hunk[..hunk.len().min(room)]);
            if hunk.len() > room {
                shown.extend("…\n".bytes());
                break;
            }
        }
        String::from_utf8_lossy(&shown).replace("\r\n", "\n")
    }

    fn add_conflict(&mut self, ours: &[u8], base: Option<&[u8]>, theirs: &[u8]) {
        let has_returns = [&self.text[..], ours, theirs].iter().any(|it| it.ends_with(b"\r\n"));
        let (start, end) = (self.text.len(), if has_returns { "\r\n" } else { "\n" });
        let parts =
            [(OURS, Some(ours)), (BASE, base), (BETWEEN, Some(theirs)), (THEIRS, Some(b""))];
        for (marker, part) in parts {
            let Some(part) = part else { continue };
            self.text.extend([marker.as_bytes(), end.as_bytes(), part].concat());
            if !self.text.ends_with(b"\n") {
                self.text.extend(end.bytes());
            }
        }
        self.conflicts.push(start..self.text.len());
    }
}

impl Edit {
    /// Two insertions in one place have no order, and a last line without an end must not run into another.
    fn precedes(&self, next: &Edit) -> bool {
        self.replaced.end <= next.replaced.start
            && self.replaced != next.replaced
            && self.text.last().is_none_or(|end| *end == b'\n')
    }
}

fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|&byte| byte == b'\n').collect()
}

fn edits(base: &[&[u8]], side: &[u8], is_ours: bool) -> std::vec::IntoIter<Edit> {
    let (side, mut input) = (lines(side), InternedInput::default());
    input.update_before(base.iter().copied());
    input.update_after(side.iter().copied());
    let mut diff = Diff::compute(Algorithm::Myers, &input);
    diff.postprocess_no_heuristic(&input);
    let range = |lines: Range<u32>| lines.start as usize..lines.end as usize;
    let edits = diff.hunks().map(|hunk| Edit {
        replaced: range(hunk.before),
        text: side[range(hunk.after)].concat(),
        is_ours,
    });
    Vec::from_iter(edits).into_iter()
}

/// A span of the base with these edits, which do not overlap.
fn edited<'a>(
    base: &[&[u8]],
    span: &Range<usize>,
    edits: impl Iterator<Item = &'a Edit>,
) -> Vec<u8> {
    let (mut text, mut done) = (Vec::new(), span.start);
    for edit in edits {
        text.extend(base[done..edit.replaced.start].concat());
        text.extend(&edit.text);
        done = edit.replaced.end;
    }
    text.extend(base[done..span.end].concat());
    text
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn clean(merged: Merged) -> Option<Vec<u8>> {
        merged.is_clean().then_some(merged.text)
    }

    #[test]
    fn adjacent_edits_are_merged_on_request_unless_they_overlap() {
        // A comma stands for a line end.
        let cases = [
            (["a,b,c,", "A,b,c,", "a,b,C,"], Some("A,b,C,")),
            (["a,b,", "A,b,", "a,B,"], Some("A,B,")),
            (["a,u,", "a,", "a,u,b,"], Some("a,b,")),
            (["a,u,", "a,", "a,b,u,"], Some("a,b,")),
            (["a,b,", "A,b,", "x,b,"], None),
            (["u,v,", "", "u,b,v,"], None),
            (["a,", "a,b,", "a,c,"], None),
            (["a,u,", "a", "a,u,b,"], None),
        ];
        let bytes = |text: &str| text.replace(',', "\n").into_bytes();
        for (texts, expected) in cases {
            let [base, ours, theirs] = texts.map(bytes);
            for [one, other] in [[&ours, &theirs], [&theirs, &ours]] {
                let merged = clean(merge(&base, one, other, Adjacent::Merge));
                assert_eq!(merged, expected.map(bytes), "{texts:?}");
            }
        }
    }

    #[test]
    fn a_conflict_has_both_sides_between_markers_with_the_files_line_ends() {
        let merged = merge(b"a\r\nb", b"a\r\nours", b"a\r\ntheirs", Adjacent::Conflict);
        let hunk = "<<<<<<< workdir\nours\n||||||| base\nb\n=======\ntheirs\n>>>>>>> session\n";
        assert_eq!(merged.text, format!("a\n{hunk}").replace('\n', "\r\n").into_bytes());
        assert_eq!([merged.hunks(1000), merged.hunks(3)], [hunk, "<<<…\n"]);
        assert!(has_markers(&merged.text) && !has_markers(b"a\n=======\n"));
        let expected = "a\n<<<<<<< workdir\nb\n=======\nc\n>>>>>>> session\n";
        assert_eq!(contrast(b"a\nb\n", b"a\nc\n").text, expected.as_bytes());
    }

    /// A base and two edits of it, all saved in one of the ways in which editors save text.
    fn random_texts(random: &mut fastrand::Rng) -> [Vec<u8>; 3] {
        // With few kinds, most lines are repeated.
        let kinds = [2, 3, 6, 1000][random.usize(..4)];
        let length = if random.u8(..8) == 0 { random.usize(..600) } else { random.usize(..40) };
        let base: Vec<_> = (0..length).map(|_| random.usize(..kinds)).collect();
        let start: &[u8] = if random.u8(..4) == 0 { b"\xef\xbb\xbf" } else { b"" };
        let end: &[u8] = if random.u8(..3) == 0 { b"\r\n" } else { b"\n" };
        let is_open = random.u8(..4) == 0;
        [0, random.usize(1..4), random.usize(1..4)].map(|edits| {
            let mut lines = base.clone();
            for _ in 0..edits {
                let from = random.usize(..=lines.len());
                let to = lines.len().min(from + random.usize(..3));
                let new: Vec<_> = (0..random.usize(..3)).map(|_| random.usize(..=kinds)).collect();
                lines.splice(from..to, new);
            }
            let line = |kind: &usize| match kind {
                0 => end.to_vec(),
                _ => [b"caf\xe9 ", kind.to_string().as_bytes(), end].concat(),
            };
            let mut text = [start.to_vec(), lines.iter().flat_map(line).collect()].concat();
            if is_open != (random.u8(..16) == 0) && text.ends_with(end) {
                text.truncate(text.len() - end.len());
            }
            text
        })
    }

    #[test]
    fn a_clean_merge_is_gits_too() {
        let cases: u64 = std::env::var("CAVVY_TEST_SEEDS").map_or(1000, |it| it.parse().unwrap());
        let (folder, mut ours_clean, mut gits_clean) = (tempfile::tempdir().unwrap(), 0, 0);
        for seed in 0..cases {
            let [base, ours, theirs] = random_texts(&mut fastrand::Rng::with_seed(seed));
            for (name, text) in [("base", &base), ("ours", &ours), ("theirs", &theirs)] {
                std::fs::write(folder.path().join(name), text).unwrap();
            }
            let mut git = Command::new("git");
            git.env_clear().env("GIT_CONFIG_NOSYSTEM", "1").current_dir(folder.path());
            let git = git.args(["merge-file", "-p", "ours", "base", "theirs"]).output().unwrap();
            gits_clean += u64::from(git.status.success());
            if let Some(merged) = clean(merge(&base, &ours, &theirs, Adjacent::Conflict)) {
                assert!(git.status.success() && git.stdout == merged, "seed {seed}");
                ours_clean += 1;
            }
        }
        let counts = format!("of {cases}, {ours_clean} are clean, and {gits_clean} for git");
        assert!(ours_clean > cases / 2 && ours_clean * 100 >= gits_clean * 99, "{counts}");
    }
}
