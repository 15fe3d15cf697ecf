//! Reads the format of `apply_patch`, more strictly than the runtimes do.

use super::Edit;

/// One place that a patch changes.
#[derive(Default)]
pub(super) struct Hunk<'a> {
    /// A line that comes somewhere before the place.
    after: &'a str,
    /// Each with its sign.
    lines: Vec<&'a str>,
    is_at_end: bool,
}

impl<'a> Hunk<'a> {
    pub(super) fn as_given(&self, note: &str) -> String {
        let end = if self.is_at_end { "at the end; " } else { "" };
        let header = format!("@@ {end}{note} @@ {}", self.after);
        format!("{}\n{}\n", header.trim_end(), self.lines.join("\n"))
    }

    /// The lines before the change, for `-`, or after it, for `+`.
    fn side(&self, sign: char) -> Vec<&'a str> {
        self.lines.iter().filter_map(|line| line.strip_prefix([' ', sign])).collect()
    }
}

/// `None` for a patch that a runtime could read in another way.
pub(super) fn read(patch: &str) -> Option<Vec<(&str, Edit<'_>)>> {
    let body = patch.trim().strip_prefix("*** Begin Patch\n")?.strip_suffix("\n*** End Patch")?;
    let mut edits = Vec::new();
    for line in body.split('\n') {
        let path = |head: &str| line.strip_prefix(head).map(str::trim);
        if let Some(path) = path("*** Add File: ") {
            edits.push((path, Edit::Write(String::new())));
        } else if let Some(path) = path("*** Delete File: ") {
            edits.push((path, Edit::Delete));
        } else if let Some(path) = path("*** Update File: ") {
            edits.push((path, Edit::Patch { hunks: Vec::new(), moved_to: None }));
        } else {
            match &mut edits.last_mut()?.1 {
                Edit::Write(text) => text.extend([line.strip_prefix('+')?, "\n"]),
                Edit::Patch { hunks, moved_to } => match path("*** Move to: ") {
                    Some(path) if hunks.is_empty() && moved_to.is_none() => *moved_to = Some(path),
                    Some(_) => return None,
                    None => extend(hunks, line)?,
                },
                Edit::Delete | Edit::Replace { .. } | Edit::Cell { .. } => return None,
            }
        }
    }
    Some(edits)
}

fn extend<'a>(hunks: &mut Vec<Hunk<'a>>, line: &'a str) -> Option<()> {
    if let Some(after) = line.strip_prefix("@@") {
        hunks.push(Hunk { after: after.trim(), ..Hunk::default() });
        return Some(());
    }
    if hunks.is_empty() {
        hunks.push(Hunk::default());
    }
    let hunk = hunks.last_mut().filter(|hunk| !hunk.is_at_end)?;
    match line {
        "*** End of File" => hunk.is_at_end = true,
        "" => hunk.lines.push(" "),
        _ if line.trim_start().starts_with("*** ") => return None,
        _ => hunk.lines.push(line.starts_with([' ', '+', '-']).then_some(line)?),
    }
    Some(())
}

/// `None` unless each hunk's lines are in the text exactly.
pub(super) fn apply(text: &str, hunks: &[Hunk]) -> Option<String> {
    let lines: Vec<_> = text.split_terminator('\n').collect();
    let (mut result, mut copied) = (Vec::new(), 0);
    for hunk in hunks {
        let mut from = copied;
        if !hunk.after.is_empty() {
            let mut places = (from..lines.len()).filter(|at| lines[*at].trim() == hunk.after);
            from = places.next()? + 1;
            // The runtimes prefer a line with the same indentation, which may be a later one.
            if places.next().is_some() {
                return None;
            }
        }
        let old = hunk.side('-');
        let last = lines.len().checked_sub(old.len()).filter(|_| !old.is_empty())?;
        let first = if hunk.is_at_end { last.max(from) } else { from };
        let start = (first..=last).find(|at| lines[*at..].starts_with(&old))?;
        result.extend(&lines[copied..start]);
        result.extend(hunk.side('+'));
        copied = start + old.len();
    }
    result.extend(&lines[copied..]);
    Some(result.into_iter().flat_map(|line: &str| [line, "\n"]).collect())
}
