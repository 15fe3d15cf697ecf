//! The `read` tool.

use std::io;
use std::path::Path;

use serde::Deserialize;

use super::cut::{self, MAX_LINE, MAX_OUTPUT};
use super::file::{self, Lines};

pub(super) const DEFAULT_LINES: u64 = 2000;
/// The most names of one folder that are sorted and can be listed.
const MAX_NAMES: usize = 100_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Input {
    path: String,
    offset: Option<u64>,
    limit: Option<u64>,
}

pub(super) fn run(Input { path, offset, limit }: Input, workdir: &Path) -> Result<String, String> {
    let first = offset.unwrap_or(1).max(1);
    let limit = limit.filter(|limit| *limit > 0).unwrap_or(DEFAULT_LINES);
    let mut page = Page { first, end: first.saturating_add(limit), seen: 0, text: String::new() };
    let full = workdir.join(&path);
    let filled = if full.is_dir() { list(&full, &mut page) } else { read(&full, &mut page) };
    filled.map_err(|error| file::explain("read", &path, workdir, &error))?;
    match page.seen {
        0 => Ok(format!("[{path} is empty]")),
        seen if seen < first => Err(format!("{path} has only {seen} lines.")),
        _ => Ok(page.text),
    }
}

fn read(path: &Path, page: &mut Page) -> io::Result<()> {
    let Some(mut lines) = Lines::open(path)? else {
        return Err(io::Error::other(format!(
            "it is a binary file, of {} bytes",
            path.metadata()?.len()
        )));
    };
    while let Some(line) = lines.next()?
        && page.add(|number| format!("{number}\t{}\n", cut::line(line, 0, MAX_LINE)))
    {}
    Ok(())
}

fn list(folder: &Path, page: &mut Page) -> io::Result<()> {
    let name = |entry: std::fs::DirEntry| {
        let slash = if entry.file_type().is_ok_and(|kind| kind.is_dir()) { "/" } else { "" };
        format!("{}{slash}\n", entry.file_name().display())
    };
    for name in sorted(std::fs::read_dir(folder)?.flatten().map(name)) {
        if !page.add(|_| name) {
            break;
        }
    }
    Ok(())
}

pub(super) fn sorted(mut all: impl Iterator<Item = String>) -> Vec<String> {
    let mut names: Vec<_> = all.by_ref().take(MAX_NAMES).collect();
    names.sort();
    if all.next().is_some() {
        names.insert(0, format!("[only {MAX_NAMES} of this folder's names are listed]\n"));
    }
    names
}

/// The lines from `first` to before `end`, as far as they fit.
struct Page {
    first: u64,
    end: u64,
    seen: u64,
    text: String,
}

impl Page {
    /// Takes the next line, and says whether it wants another.
    fn add(&mut self, line: impl FnOnce(u64) -> String) -> bool {
        self.seen += 1;
        if self.seen >= self.end || self.text.len() >= MAX_OUTPUT {
            self.text += &format!("[there is more; read on with offset {}]", self.seen);
            return false;
        }
        if self.seen >= self.first {
            self.text += &line(self.seen);
        }
        true
    }
}
