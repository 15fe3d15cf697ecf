//! Turns unified diffs into an editor's, which have an old and a new text.
//!
//! The API gives no whole files, so each hunk is a diff of its own.

use cavvy::v1::{ChangeKind, FileChange};
use serde_json::{Value, json};

use super::{Folder, markdown};
use crate::terminal::escape;
use crate::view::{changes, patch, words};

/// The `content` and the `locations` of a tool call.
#[derive(Default)]
pub struct Shown {
    pub content: Vec<Value>,
    pub locations: Vec<Value>,
}

/// One file's part of a diff, with the names in its `---` and `+++` lines.
#[derive(Default)]
struct Section<'a> {
    from: &'a str,
    to: &'a str,
    hunks: Vec<Hunk<'a>>,
}

#[derive(Default)]
struct Hunk<'a> {
    /// What stands between the `@@`: line numbers, or why there are none.
    header: &'a str,
    old: String,
    new: String,
    added: String,
}

const ABSENT: &str = "/dev/null";

impl Shown {
    pub fn of_change(change: &FileChange, folder: &Folder) -> Self {
        let (path, sections) = (folder.locate(&change.path), sections(change.diff()));
        let mut shown = Self::default();
        let is_plain = matches!(change.kind(), ChangeKind::Created | ChangeKind::Modified);
        if !is_plain
            || mode_change(change).is_some()
            || sections.iter().all(|section| section.hunks.is_empty())
        {
            shown.content.push(markdown::block(&headline(change)));
        }
        sections.iter().for_each(|section| shown.add_hunks(section, &path));
        if change.kind() != ChangeKind::Deleted {
            shown.add_location(&path, &sections);
        }
        shown
    }

    /// The edits that an approval asks about. `None` if a file's name cannot be read.
    pub fn of_approval(diff: &str, folder: &Folder) -> Option<Self> {
        let mut shown = Self::default();
        for section in sections(diff) {
            let name = |label: &str, side| match label.strip_prefix(side) {
                Some(inside) => Some(folder.locate(inside)),
                None => label.starts_with('/').then(|| label.to_owned()),
            };
            let (from, to) = (name(section.from, "a/")?, name(section.to, "b/")?);
            let (path, action) = match (section.from, section.to) {
                (_, ABSENT) => (&from, Some(format!("delete {from}"))),
                (ABSENT, _) => (&to, section.hunks.is_empty().then(|| format!("create {to}"))),
                _ => (&to, (from != to).then(|| format!("move {from} → {to}"))),
            };
            shown.content.extend(action.map(|action| markdown::block(&escape::exact(&action))));
            shown.add_hunks(&section, path);
            shown.content.extend(section.escaped_lines());
            shown.add_location(path, &[section]);
        }
        Some(shown)
    }

    fn add_hunks(&mut self, section: &Section, path: &str) {
        for hunk in &section.hunks {
            if hunk.line().is_none() {
                self.content.push(markdown::block(&escape::exact(hunk.header)));
            }
            let old = (section.from != ABSENT).then_some(&hunk.old);
            let diff = json!({"type": "diff", "path": path, "oldText": old, "newText": hunk.new});
            self.content.push(diff);
        }
    }

    fn add_location(&mut self, path: &str, sections: &[Section]) {
        let line = sections.iter().flat_map(|section| &section.hunks).find_map(Hunk::line);
        self.locations.push(json!({"path": path, "line": line}));
    }
}

/// What happened to a file, and why it has no diff.
pub fn headline(change: &FileChange) -> String {
    let kind = words::change_kind(change.kind).unwrap_or_default();
    let omitted =
        change.diff_omitted.as_ref().map(|_| format!(" (no diff: {})", patch::reason(change)));
    let mode = mode_change(change).unwrap_or_default();
    format!("{kind} {}{mode}{}", changes::names(change), omitted.unwrap_or_default())
}

fn mode_change(change: &FileChange) -> Option<&'static str> {
    changes::lines(change.diff()).find_map(|(line, _)| match line {
        "new mode 100755" => Some(" (now executable)"),
        "old mode 100755" => Some(" (no longer executable)"),
        _ => None,
    })
}

/// The title and the kind of the edits that an approval asks about. Deletions and moves come
/// first, since a title may be cut.
pub fn summary(diff: &str, tool: &str) -> Option<(String, &'static str)> {
    let mut actions = Vec::from_iter(sections(diff).iter().map(|section| {
        let from = section.from.strip_prefix("a/").unwrap_or(section.from);
        match (from, section.to.strip_prefix("b/").unwrap_or(section.to)) {
            (from, ABSENT) => ("delete", format!("delete {from}")),
            (ABSENT, to) => ("edit", format!("create {to}")),
            // A name with unusual characters is quoted together with its `a/` or `b/`.
            (from, to) if from == to || from.replacen("\"a/", "\"b/", 1) == to => {
                ("edit", format!("{tool} {to}"))
            }
            (from, to) => ("move", format!("move {from} → {to}")),
        }
    }));
    actions.sort_by_key(|(kind, _)| (*kind == "edit", *kind));
    let (first, last) = (actions.first()?.0, actions.last()?.0);
    let title = Vec::from_iter(actions.into_iter().map(|(_, action)| action)).join(", ");
    Some((title, if first == last { first } else { "edit" }))
}

impl Section<'_> {
    /// The added lines that hold more than an editor may show.
    fn escaped_lines(&self) -> Option<Value> {
        let lines = self.hunks.iter().flat_map(|hunk| hunk.added.lines()).filter_map(|line| {
            let escaped = Vec::from_iter(line.split('\t').map(escape::exact)).join("\t");
            (escaped != line).then(|| format!("\n+{escaped}"))
        });
        let lines = Some(String::from_iter(lines)).filter(|lines| !lines.is_empty())?;
        Some(markdown::block(&format!("added lines with hidden characters, escaped:{lines}")))
    }
}

impl Hunk<'_> {
    /// Where it begins in the new file.
    fn line(&self) -> Option<u32> {
        let (_, new) = self.header.strip_prefix('-')?.split_once(" +")?;
        new.split(',').next()?.parse().ok()
    }
}

fn sections(diff: &str) -> Vec<Section<'_>> {
    let (mut sections, mut previous) = (Vec::<Section>::new(), "");
    for (line, in_hunks) in changes::lines(diff) {
        if line.starts_with("diff --git ") {
            sections.push(Section::default());
        }
        let Some(section) = sections.last_mut() else { continue };
        if !in_hunks {
            section.from = line.strip_prefix("--- ").unwrap_or(section.from);
            section.to = line.strip_prefix("+++ ").unwrap_or(section.to);
        } else if let Some(header) = line.strip_prefix("@@") {
            let header = header.trim_end_matches('@').trim();
            section.hunks.push(Hunk { header, ..Hunk::default() });
        } else if let Some(hunk) = section.hunks.last_mut() {
            let texts = [
                (&mut hunk.old, ['+'; 2]),
                (&mut hunk.new, ['-'; 2]),
                (&mut hunk.added, ['-', ' ']),
            ];
            for (text, left_out) in texts {
                if line.starts_with('\\') && !previous.starts_with(left_out) {
                    // "\ No newline at end of file"
                    text.pop();
                } else if !line.starts_with('\\') && !line.starts_with(left_out) {
                    text.extend(line.chars().skip(1).chain(['\n']));
                }
            }
        }
        previous = line;
    }
    sections
}

#[cfg(test)]
mod tests {
    use super::*;

    fn content(from: &str, to: &str, hunks: &str) -> Option<Vec<Value>> {
        let folder = Folder { workdir: "/real".into(), shown: "/w".into(), is_copy: false };
        let diff = format!("diff --git a b\n--- {from}\n+++ {to}\n{hunks}");
        Shown::of_approval(&diff, &folder).map(|shown| shown.content)
    }

    fn diff(path: &str, old: Option<&str>, new: &str) -> Value {
        json!({"type": "diff", "path": path, "oldText": old, "newText": new})
    }

    #[test]
    fn each_hunk_keeps_its_exact_lines() {
        let hunks = "@@ -1,2 +1,2 @@\n a\r\n--- b\n+++ c\n@@ -9 +9 @@\n-y\n\\ No newline\n+z\n";
        let expected =
            [diff("/w/f", Some("a\r\n-- b\n"), "a\r\n++ c\n"), diff("/w/f", Some("y"), "z\n")];
        assert_eq!(content("a/f", "b/f", hunks).unwrap(), expected);
    }

    #[test]
    fn added_lines_that_hide_something_are_also_escaped() {
        let spaces = " ".repeat(65);
        let hunks = format!(
            "@@ -1 +1,6 @@\n \u{200b}\n+\ta\r\n+b\u{202e}\u{200b}\n+c\rd\n+{spaces}e\n+f\r\n\\ No\n"
        );
        let expected = "added lines with hidden characters, escaped:\n\
                        +b\\u{202e}\\u{200b}\n+c\\rd\n+⟨65 spaces⟩e\n+f\\r";
        assert_eq!(content("a/f", "b/f", &hunks).unwrap()[1..], [markdown::block(expected)]);
    }

    #[test]
    fn a_title_names_all_that_a_patch_does() {
        let [create, edit, moved, delete] =
            [(ABSENT, "b/n"), ("a/e", "b/e"), ("a/m", "b/o"), ("a/d", ABSENT)]
                .map(|(from, to)| format!("diff --git a b\n--- {from}\n+++ {to}\n"));
        let all = format!("{create}{edit}{moved}{delete}");
        for (diff, title, kind) in [
            (all, "delete d, move m → o, create n, edit e", "edit"),
            (delete, "delete d", "delete"),
            (moved, "move m → o", "move"),
        ] {
            assert_eq!(summary(&diff, "edit"), Some((title.into(), kind)));
        }
    }

    #[test]
    fn a_headline_says_what_no_hunk_does() {
        let kind = ChangeKind::Modified.into();
        let change = FileChange { path: "f".into(), kind, ..FileChange::default() };
        let diff = Some("diff --git a/f b/f\nold mode 100644\nnew mode 100755\n".into());
        assert_eq!(headline(&FileChange { diff, ..change.clone() }), "modified f (now executable)");
        let large = FileChange { diff_omitted: Some("too_large".into()), ..change };
        assert_eq!(headline(&large), "modified f (no diff: too large)");
    }

    #[test]
    fn what_two_texts_cannot_show_is_said() {
        let said = markdown::block;
        for (from, to, hunks, expected) in [
            ("/dev/null", "b/f", "", vec![said("create /w/f")]),
            ("a/f", "/etc/g", "", vec![said("move /w/f → /etc/g")]),
            (
                "a/f",
                "/dev/null",
                "@@ -1 +0,0 @@\n-a\n",
                vec![said("delete /w/f"), diff("/w/f", Some("a\n"), "")],
            ),
            (
                "a/f",
                "b/f",
                "@@ it is hidden @@\n+a\n",
                vec![said("it is hidden"), diff("/w/f", Some(""), "a\n")],
            ),
        ] {
            assert_eq!(content(from, to, hunks), Some(expected));
        }
        assert_eq!(content(r#""a/f\n""#, r#""b/f\n""#, "@@ -1 +1 @@\n-a\n+b\n"), None);
    }
}
