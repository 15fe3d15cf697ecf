//! The files that a line names to a redirection or to one of the common file commands.

use super::ShellLine;
use super::word::Word;

/// They print their operands.
const PRINTERS: &[&str] =
    &["base64", "cat", "head", "less", "more", "nl", "od", "strings", "tac", "tail", "xxd"];
/// Their first operand is a pattern or a script.
const FILTERS: &[&str] = &["awk", "grep", "rg", "sed"];
const CHANGERS: &[&str] = &["mv", "rm", "tee", "touch", "truncate"];

/// Whether a command reads a file or writes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

impl ShellLine {
    pub(crate) fn files(&self) -> Vec<(Access, &str)> {
        let redirected = self.redirected.iter().map(|(access, word)| (*access, word.text.as_str()));
        self.commands.iter().flat_map(|words| operands(words)).chain(redirected).collect()
    }
}

fn operands(words: &[Word]) -> Vec<(Access, &str)> {
    let Some((first, args)) = words.split_first() else { return Vec::new() };
    let (options, paths): (Vec<_>, Vec<_>) =
        args.iter().map(|word| word.text.as_str()).partition(|text| text.starts_with('-'));
    let in_place = options.iter().any(|it| it.starts_with("-i") || it.starts_with("--in-place"));
    let after_first = paths.get(1..).unwrap_or_default();
    let (read, written): (&[&str], &[&str]) = match first.program().unwrap_or_default() {
        "cp" => paths.split_at(paths.len().saturating_sub(1)),
        "sed" if in_place => (&[], after_first),
        name if FILTERS.contains(&name) => (after_first, &[]),
        name if PRINTERS.contains(&name) => (&paths, &[]),
        name if CHANGERS.contains(&name) => (&[], &paths),
        _ => (&[], &[]),
    };
    let read = read.iter().map(|path| (Access::Read, *path));
    read.chain(written.iter().map(|path| (Access::Write, *path))).collect()
}
