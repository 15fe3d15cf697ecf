//! Shows a call of an edit, write or patch tool as a diff.
//!
//! The diff is shown in place of the arguments, so there is none for a call with an argument that
//! is not understood. Where a file cannot be compared, a hunk's header says why, in place of its
//! line numbers.

mod patch;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::path::Path;

use serde_json::{Map, Value};

use self::patch::Hunk;
use crate::Call;
use crate::subject::normal;

/// The limit on what `replace_all` may add to a file that is compared.
const MAX_GROWTH: usize = 4 << 20;
const INEXACT: &str = "the file lacks this exact text, so the edit fails or replaces similar lines";

/// What is at a path.
#[derive(Debug, Clone, PartialEq)]
pub enum FileText {
    Absent,
    Text(String),
    /// Why it is not shown, as in "it is hidden".
    Withheld(&'static str),
}

/// What a call does to one file.
enum Edit<'a> {
    Write(String),
    Delete,
    Replace { old: &'a str, new: &'a str, all: bool },
    Patch { hunks: Vec<Hunk<'a>>, moved_to: Option<&'a str> },
    Cell { id: &'a str, source: &'a str, mode: &'a str, kind: Option<&'a str> },
}

/// The files as the calls so far would leave them.
struct Files<'a> {
    workdir: &'a Path,
    read: &'a dyn Fn(&str) -> FileText,
    changed: HashMap<String, FileText>,
}

impl Call {
    /// The call as a unified diff. `earlier` are the calls that will run before it, and `read` is
    /// given each path as the call spells it.
    pub fn diff(
        &self,
        earlier: &[Call],
        workdir: &Path,
        read: &dyn Fn(&str) -> FileText,
    ) -> Option<String> {
        let own = edits(self)?;
        let mut files = Files { workdir, read, changed: HashMap::new() };
        for call in earlier.iter().filter(|it| it.paths.iter().any(|it| self.paths.contains(it))) {
            for (path, edit) in edits(call).unwrap_or_default() {
                files.apply(path, edit);
            }
        }
        Some(own.into_iter().map(|(path, edit)| files.apply(path, edit)).collect())
    }

    /// The paths that a file tool would change, as the call spells them. `None` if that is unknown.
    pub fn written(&self) -> Option<Vec<&str>> {
        if !self.is("edit") && !self.is("write") {
            return Some(Vec::new());
        }
        let paths = edits(self)?.into_iter().flat_map(|(path, edit)| match edit {
            Edit::Patch { moved_to, .. } => [Some(path), moved_to],
            _ => [Some(path), None],
        });
        Some(paths.flatten().collect())
    }
}

fn edits<'a>(call: &'a Call) -> Option<Vec<(&'a str, Edit<'a>)>> {
    if call.opaque.is_some() || !(call.is("edit") || call.is("write")) {
        return None;
    }
    let input = call.input.as_object()?;
    let is_path = |key: &str| ["path", "file_path", "filePath", "notebook_path"].contains(&key);
    let has_only = |keys: &[&str]| input.keys().all(|key| is_path(key) || keys.contains(&&**key));
    let text = |key: &str| input.get(key)?.as_str();
    if let Some(key) = ["patch", "patchText", "input"].into_iter().find(|key| has_only(&[key])) {
        return patch::read(text(key)?);
    }
    if has_only(&["edits"]) {
        let replacement = |edit: &'a Value| {
            let (old, new) = (edit["oldText"].as_str()?, edit["newText"].as_str()?);
            let is_plain = edit.as_object()?.len() == 2 && !old.is_empty();
            is_plain.then_some((text("path")?, Edit::Replace { old, new, all: false }))
        };
        return input.get("edits")?.as_array()?.iter().map(replacement).collect();
    }
    let replacing =
        [["old_string", "new_string", "replace_all"], ["oldString", "newString", "replaceAll"]];
    let edit = if has_only(&["content"]) {
        Edit::Write(text("content")?.into())
    } else if let Some([old, new, all]) = replacing.into_iter().find(|keys| has_only(keys)) {
        let all = input.get(all).filter(|it| !it.is_null()).map_or(Some(false), Value::as_bool)?;
        match (text(old)?, text(new)?) {
            ("", new) => Edit::Write(new.into()),
            (old, new) => Edit::Replace { old, new, all },
        }
    } else if has_only(&["cell_id", "new_source", "edit_mode", "cell_type"]) {
        cell(input)?
    } else {
        return None;
    };
    Some(vec![(text("path")?, edit)])
}

fn cell(input: &Map<String, Value>) -> Option<Edit<'_>> {
    let text = |key: &str| input.get(key).and_then(Value::as_str);
    input.values().all(Value::is_string).then_some(Edit::Cell {
        id: text("cell_id").unwrap_or_default(),
        source: text("new_source")?,
        mode: text("edit_mode").unwrap_or("replace"),
        kind: text("cell_type"),
    })
}

impl Files<'_> {
    /// Returns the edit's part of the diff.
    fn apply(&mut self, path: &str, edit: Edit) -> String {
        let (before, mut target) = (self.get(path), path);
        let text = if let FileText::Text(text) = &before { Some(text.as_str()) } else { None };
        let doubt = match before {
            FileText::Absent => "there is no such file yet".into(),
            FileText::Text(_) => INEXACT.into(),
            FileText::Withheld(why) => format!("the file is not shown, since {why}"),
        };
        let compared = |after: String| {
            (cavvy_files::hunks(text.unwrap_or_default(), &after), FileText::Text(after))
        };
        let unknown = FileText::Withheld("an earlier call changes it");
        let mut replaced = String::new();
        let (hunks, after) = match edit {
            Edit::Write(new) if matches!(before, FileText::Withheld(_)) => {
                let note = format!("this replaces all that is there; {doubt}");
                (excerpt(&note, "", &new), FileText::Text(new))
            }
            Edit::Write(new) => compared(new),
            Edit::Delete => {
                let hunks = text.map(|text| cavvy_files::hunks(text, ""));
                (hunks.unwrap_or_else(|| excerpt(&doubt, "", "")), FileText::Absent)
            }
            Edit::Replace { old, new, all } => match text.and_then(|it| replace(it, old, new, all))
            {
                Some(after) => compared(after),
                None if all => (excerpt(&format!("at every place; {doubt}"), old, new), unknown),
                None if text.is_some_and(|text| text.contains(old)) => {
                    (excerpt("the file has this text more than once", old, new), unknown)
                }
                None => (excerpt(&doubt, old, new), unknown),
            },
            Edit::Patch { hunks, moved_to } => {
                target = moved_to.unwrap_or(path);
                if self.key(target) != self.key(path) && self.get(target) != FileText::Absent {
                    replaced = self.apply(target, Edit::Delete);
                }
                let as_given = || hunks.iter().map(|hunk| hunk.as_given(&doubt)).collect();
                let after = text.and_then(|text| patch::apply(text, &hunks));
                after.map_or_else(|| (as_given(), unknown), compared)
            }
            Edit::Cell { id, source, mode, kind } => {
                let old = text.and_then(|text| cell_source(text, id)).filter(|_| mode != "insert");
                let place = if mode == "insert" { "after " } else { "" };
                let kind = kind.map(|kind| format!(", as {kind:?}")).unwrap_or_default();
                let note = format!("{} {place}the cell {id:?}{kind}", mode.escape_debug());
                let new = if mode == "delete" { "" } else { source };
                (excerpt(&note, &old.unwrap_or_default(), new), unknown)
            }
        };
        let [a, b] = [("a/", path), ("b/", target)].map(|(side, path)| self.label(side, path));
        let from = if before == FileText::Absent { "/dev/null" } else { &a };
        let to = if after == FileText::Absent { "/dev/null" } else { &b };
        let from = if from == to { &a } else { from };
        let diff = format!("{replaced}diff --git {a} {b}\n--- {from}\n+++ {to}\n{hunks}");
        self.changed.insert(self.key(path), FileText::Absent);
        self.changed.insert(self.key(target), after);
        diff
    }

    fn get(&self, path: &str) -> FileText {
        self.changed.get(&self.key(path)).cloned().unwrap_or_else(|| (self.read)(path))
    }

    /// A `..` is kept, since where it leads depends on the links before it.
    fn key(&self, path: &str) -> String {
        if path.split('/').any(|part| part == "..") {
            return path.into();
        }
        let whole = normal(&self.workdir.join(path).to_string_lossy());
        let inside = Path::new(&whole).strip_prefix(self.workdir);
        inside.map_or(whole.clone(), |inside| inside.to_string_lossy().into())
    }

    fn label(&self, side: &str, path: &str) -> String {
        let name = self.key(path);
        let name = if name.starts_with(['/', '~']) { name } else { format!("{side}{name}") };
        if name.contains(|c: char| c.is_control() || c == '"') { format!("{name:?}") } else { name }
    }
}

/// `None` unless the text is there exactly, and once or `all` is set.
fn replace(text: &str, old: &str, new: &str, all: bool) -> Option<String> {
    // The runtimes hide carriage returns from the model, and put them back.
    let has_returns = text.matches("\r\n").count() * 2 > text.matches('\n').count();
    let [old, new] = [old, new].map(|part| match has_returns {
        true => part.replace("\r\n", "\n").replace('\n', "\r\n"),
        false => part.to_owned(),
    });
    let is_clear = all || text.find(&old) == text.rfind(&old);
    let count = text.matches(&old).count();
    (count > 0 && is_clear && count.saturating_mul(new.len()) <= MAX_GROWTH)
        .then(|| text.replace(&old, &new))
}

/// A hunk that has a note in place of its position.
fn excerpt(note: &str, old: &str, new: &str) -> String {
    let signed = |sign: char, text: &str| -> String {
        text.split_terminator('\n').map(|line| format!("{sign}{line}\n")).collect()
    };
    format!("@@ {note} @@\n{}{}", signed('-', old), signed('+', new))
}

fn cell_source(notebook: &str, id: &str) -> Option<String> {
    let notebook: Value = serde_json::from_str(notebook).ok()?;
    let cells = notebook["cells"].as_array()?;
    let by_number = || cells.get(id.strip_prefix("cell-")?.parse::<usize>().ok()?);
    match &cells.iter().find(|cell| cell["id"] == id).or_else(by_number)?["source"] {
        Value::Array(lines) => lines.iter().map(Value::as_str).collect(),
        source => source.as_str().map(String::from),
    }
}
