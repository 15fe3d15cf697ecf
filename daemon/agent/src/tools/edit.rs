//! The `edit` tool. It works on bytes, so whatever it does not replace stays exactly as it was.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::path::Path;

use memchr::{memchr_iter, memmem};
use serde::Deserialize;

use super::cut::{self, MAX_LINE};
use super::file;

/// The limit on a file, before and after.
const MAX_FILE: usize = 64 << 20;
/// The most matches whose lines an error names.
const MAX_NAMED: usize = 10;
/// The most lines that an error quotes.
const MAX_QUOTED: usize = 30;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Input {
    path: String,
    old_string: String,
    new_string: String,
    replace_all: Option<bool>,
}

pub(super) fn run(input: Input, workdir: &Path) -> Result<String, String> {
    let Input { path, old_string, new_string, replace_all } = input;
    if old_string.is_empty() {
        return Err("old_string is empty. To create a file, use write.".into());
    }
    if old_string == new_string {
        return Err("old_string and new_string are the same, so there is nothing to do.".into());
    }
    let full = workdir.join(&path);
    let failed = |error| file::explain("edit", &path, workdir, &error);
    let content = load(&full).map_err(failed)?;
    let (old, new) = with_line_ends_of(&content, &old_string, &new_string);
    let places: Vec<_> = memmem::find_iter(&content, &old).collect();
    let Some(&first) = places.first() else {
        return Err(format!("old_string is not in {path}. {}", nearest(&content, &old_string)));
    };
    // A second match may overlap the first.
    let second =
        memmem::find(&content[first + 1..], old.as_bytes()).map(|offset| first + 1 + offset);
    if let Some(second) = second.filter(|_| replace_all != Some(true)) {
        let places = if places.len() > 1 { places } else { vec![first, second] };
        let lines: Vec<_> = places
            .iter()
            .take(MAX_NAMED)
            .map(|place| line_at(&content, *place).to_string())
            .collect();
        return Err(format!(
            "old_string is in {path} {} times, in lines {}{}. Add the lines around the one that you mean, or set replace_all.",
            places.len(),
            lines.join(", "),
            if places.len() > MAX_NAMED { " and later" } else { "" },
        ));
    }
    if places.len().saturating_mul(new.len().saturating_sub(old.len())) > MAX_FILE - content.len() {
        return Err(failed(too_large()));
    }
    let (mut edited, mut done) = (Vec::with_capacity(content.len()), 0);
    for place in &places {
        edited.extend_from_slice(&content[done..*place]);
        edited.extend_from_slice(new.as_bytes());
        done = place + old.len();
    }
    edited.extend(&content[done..]);
    file::save(&full, &edited).map_err(failed)?;
    Ok(match places.len() {
        1 => format!("Edited {path} at line {}.", line_at(&content, first)),
        count => format!("Edited {path} in {count} places."),
    })
}

fn load(path: &Path) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    file::open(path, OpenOptions::new().read(true))?
        .take(MAX_FILE as u64 + 1)
        .read_to_end(&mut content)?;
    if content.len() > MAX_FILE { Err(too_large()) } else { Ok(content) }
}

fn too_large() -> io::Error {
    io::Error::other(format!("this tool stops at {} MiB; use bash", MAX_FILE >> 20))
}

/// `read` shows no carriage returns, so the model writes none where the file has them.
fn with_line_ends_of(content: &[u8], old: &str, new: &str) -> (String, String) {
    let crlf = |text: &str| text.replace("\r\n", "\n").replace('\n', "\r\n");
    let (returns, lines) =
        (memmem::find_iter(content, "\r\n").count(), memchr_iter(b'\n', content).count());
    let convert = if old.contains('\n') && returns < lines {
        memmem::find(content, old.as_bytes()).is_none()
    } else {
        returns * 2 > lines
    };
    if convert && !old.contains('\r') { (crlf(old), crlf(new)) } else { (old.into(), new.into()) }
}

fn line_at(content: &[u8], place: usize) -> usize {
    memchr_iter(b'\n', &content[..place]).count() + 1
}

/// Quotes the place where most of the wanted lines are, apart from their white space.
fn nearest(content: &[u8], wanted: &str) -> String {
    let bare = |line: &str| line.split_whitespace().collect::<String>();
    let content = String::from_utf8_lossy(content);
    let wanted: Vec<_> = wanted.lines().take(MAX_QUOTED).map(bare).collect();
    let lines: Vec<_> = content.lines().map(bare).collect();
    let score = |start: &usize| -> usize {
        let pairs = wanted.iter().zip(&lines[*start..]);
        let matching = pairs.filter(|(wanted, line)| line.contains(wanted.as_str()));
        matching.map(|(wanted, _)| wanted.len()).sum()
    };
    let Some(start) = (0..lines.len()).rev().max_by_key(score).filter(|start| score(start) > 0)
    else {
        return "Read the file again, and copy the text without the line numbers.".into();
    };
    let quoted = content.lines().zip(1..).skip(start).take(wanted.len());
    let quoted = quoted.map(|(line, number): (_, u64)| {
        format!("\n{number}\t{}", cut::line(line.as_bytes(), 0, MAX_LINE))
    });
    format!(
        "It must match exactly, white space included. This is the closest text:{}",
        quoted.collect::<String>()
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_may_have_64_mib() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (size, loads) in [(64 << 20, true), ((64 << 20) + 1, false)] {
            file.as_file().set_len(size).unwrap();
            assert_eq!(load(file.path()).is_ok(), loads);
        }
    }
}
