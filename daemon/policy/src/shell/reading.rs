//! Tells whether a line does nothing but read.

use std::path::{Component, Path};

use super::word::Word;
use super::{ShellLine, readers};
use crate::Call;

/// The arguments of the runtimes' shell tools that cannot change what a line does.
const HARMLESS: &str = "command description justification login max_output_tokens prefix_rule \
    run_in_background shell timeout timeout_ms workdir yield_time_ms";

/// A line that only reads.
#[derive(Debug, Default)]
pub(crate) struct Reading {
    pub programs: Vec<String>,
    /// The file tools that would do the same, each with its path from the workdir or the root. The
    /// path is absent if it is only known when the line runs.
    pub reads: Vec<(&'static str, Option<String>)>,
}

impl ShellLine {
    /// `None` unless the line is a list or a pipeline of commands that [`readers`] knows.
    pub(crate) fn reading(&self, call: &Call, workdir: &Path) -> Option<Reading> {
        let is_harmless = |(key, value): (&String, &serde_json::Value)| {
            HARMLESS.split_ascii_whitespace().any(|it| it == key) || key == "tty" && *value == false
        };
        let does_more = call.typed
            || self.compound
            || self.effects
            || self.is_unresolved()
            || !self.redirected.is_empty()
            || may_expand(call.command()?);
        if does_more || self.commands.is_empty() || !call.input.as_object()?.iter().all(is_harmless)
        {
            return None;
        }
        let mut folder = Some(Path::new(call.input["workdir"].as_str().unwrap_or_default()));
        let mut reading = Reading::default();
        for words in &self.commands {
            let (program, args) = words.split_first().filter(|(first, _)| first.is_exact())?;
            if program.is("cd") {
                // Some runtimes stay there for later commands, whose approvals would not show it.
                let [target] = args else { return None };
                let target = is_within(target, workdir).then_some(Path::new(&target.text))?;
                folder = folder.filter(|it| workdir.join(it) == workdir && target == workdir);
                // A later line's paths may start from there.
                reading.reads.extend(folder.is_none().then_some(("read", None)));
                continue;
            }
            let reads = readers::reads(&program.text, args)?;
            let known = |path: &str| Some(folder?.join(path).to_string_lossy().into_owned());
            let is_known = |word: &Word| word.is_exact() && !word.text.starts_with('~');
            let mut paths: Vec<_> =
                reads.paths.iter().map(|it| known(&it.text).filter(|_| is_known(it))).collect();
            if paths.is_empty() && reads.tools != ["read"] {
                paths.push(known("."));
            }
            for tool in reads.tools {
                reading.reads.extend(paths.iter().map(|path| (*tool, path.clone())));
            }
            reading.programs.push(program.text.clone());
        }
        // The runtime looks its shell up by name too.
        reading.programs.extend(["bash", "dash", "sh", "zsh"].map(String::from));
        Some(reading)
    }
}

fn is_within(target: &Word, workdir: &Path) -> bool {
    let path = Path::new(&target.text);
    target.is_exact()
        && !target.text.starts_with(['-', '+', '~', '='])
        && workdir.join(path).starts_with(workdir)
        && path.components().all(|part| part != Component::ParentDir)
}

/// Whether bash or zsh could expand anything in a line but a glob, or another shell could split it
/// in another way. The grammar is bash's alone, so this looks at the characters.
fn may_expand(line: &str) -> bool {
    let (mut chars, mut quote) = (line.chars().peekable(), None);
    while let Some(c) = chars.next() {
        match (quote, c) {
            (Some(open), _) if c == open => quote = None,
            (Some('\''), _) => {}
            (_, '\\') => drop(chars.next()),
            (Some(_), '$') if matches!(chars.peek(), Some('"' | '|' | ')')) => {}
            (_, '$' | '`') | (None, '(' | ')' | '<' | '#') => return true,
            // Only to bash is the 12 of `12>` a descriptor, and not an argument.
            (None, '0'..='9') => {
                let mut ahead = chars.clone();
                if ahead.next().is_some_and(|it| it.is_ascii_digit()) && ahead.next() == Some('>') {
                    return true;
                }
            }
            (None, '\'' | '"') => quote = Some(c),
            _ => {}
        }
    }
    quote.is_some()
}
