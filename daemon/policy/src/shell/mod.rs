//! Finds the commands in a shell line, and says where it cannot.
//!
//! The parser is tree-sitter's, which keeps its stack on the heap and can be stopped, so no line
//! overflows a thread's stack or holds it for long. A recursive PEG parser, such as brush's, offers
//! neither. The price is a grammar that is made for editors and differs from bash in places:
//! `syntax` checks for those, and what it finds there counts as unresolved.

mod files;
mod pattern;
mod prefix;
mod programs;
mod readers;
mod reading;
mod syntax;
#[cfg(test)]
mod tests;
mod waiting;
mod word;

use std::time::{Duration, Instant};

pub(crate) use self::files::Access;
pub(crate) use self::pattern::{CommandPattern, Match};
pub use self::waiting::waits;
use self::word::Word;
use crate::Call;

// A line that reaches one of these limits is unresolved.
const MAX_BYTES: usize = 1 << 20;
/// The scripts within a line, such as those of `sh -c`, `eval` and backticks.
const MAX_SCRIPTS: usize = 256;
/// Substitutions within substitutions, and programs that start programs.
const MAX_DEPTH: usize = 16;
const MAX_TIME: Duration = Duration::from_secs(2);

/// What a shell line may run.
#[derive(Debug, Default)]
pub(crate) struct ShellLine {
    /// The words of each command. `sudo ls` is here twice: whole, and as `ls`.
    commands: Vec<Vec<Word>>,
    /// Why the line may run more than `commands`.
    unresolved: Option<&'static str>,
    /// The shell itself changes something: it writes a file, or sets a variable or a function.
    effects: bool,
    /// It has more than commands, lists and pipelines, such as a loop or a background job.
    compound: bool,
    /// The files that it opens for a command.
    redirected: Vec<(Access, Word)>,
}

impl ShellLine {
    pub(crate) fn of(call: &Call) -> Self {
        match call.command() {
            Some(keys) if call.typed => Self::typed(keys),
            Some(text) if call.fed => Self::analyse(text),
            Some(text) => Self::parse(text),
            None => Self { unresolved: Some("the call has no command line"), ..Self::default() },
        }
    }

    pub(crate) fn is_unresolved(&self) -> bool {
        self.unresolved.is_some()
    }

    /// Each command with one space between its words, with and without its program's folder.
    pub(crate) fn texts(&self) -> impl Iterator<Item = String> {
        self.commands.iter().filter_map(|words| words.split_first()).flat_map(|(first, args)| {
            let programs =
                [Some(first.text.as_str()), first.program().filter(|it| *it != first.text)];
            let args: String = args.iter().flat_map(|word| [" ", &word.text]).collect();
            programs.into_iter().flatten().map(move |program| format!("{program}{args}"))
        })
    }

    fn parse(text: &str) -> Self {
        // A shell on its own reads what is typed into it later, which is judged then.
        let words: Vec<_> = text.split_ascii_whitespace().take(4).collect();
        if programs::is_prompt(&words) && !text.trim_end().contains('\n') {
            let commands = vec![words.into_iter().map(Word::exact).collect()];
            return Self { commands, ..Self::default() };
        }
        Self::analyse(text)
    }

    fn analyse(text: &str) -> Self {
        Self::analyse_until(text, Instant::now() + MAX_TIME)
    }

    fn analyse_until(text: &str, deadline: Instant) -> Self {
        let (line, waiting, seen, is_for_sh) = Default::default();
        let mut analysis = Analysis { line, waiting, seen, is_for_sh, deadline };
        analysis.script(text);
        while let Some((script, is_for_sh)) = analysis.waiting.pop() {
            analysis.is_for_sh = is_for_sh;
            syntax::read(&script, &mut analysis);
        }
        analysis.line
    }

    /// Earlier pieces of a line are not known here, so it is the unfinished piece that is asked
    /// about.
    fn typed(keys: &str) -> Self {
        const INTERRUPT_END_SUSPEND: [char; 3] = ['\x03', '\x04', '\x1a'];
        let text = keys.trim_matches(INTERRUPT_END_SUSPEND).replace('\r', "\n");
        let mut line = Self::parse(&text);
        let recalls = text.lines().any(|line| line.starts_with('^') || line.starts_with("fc "))
            || text.split('!').skip(1).any(|rest| !rest.starts_with([' ', '\n', '=']));
        if text.contains(|c: char| c.is_control() && c != '\n') {
            line.unresolved = Some("the input has keys that edit or complete a line");
        } else if recalls {
            line.unresolved = Some("the input may recall an earlier line");
        } else if !text.is_empty() && (!text.ends_with('\n') || text.ends_with("\\\n")) {
            line.unresolved = Some("the input is only a piece of a line");
        }
        line
    }
}

/// A line while it is being read.
struct Analysis {
    line: ShellLine,
    /// Scripts that were found and are still to be read, each with its `is_for_sh`.
    waiting: Vec<(String, bool)>,
    seen: usize,
    /// The script at hand is for a shell that may lack bash's syntax.
    is_for_sh: bool,
    deadline: Instant,
}

impl Analysis {
    fn unresolved(&mut self, why: &'static str) {
        self.line.unresolved.get_or_insert(why);
    }

    fn script(&mut self, text: &str) {
        self.seen += 1;
        if text.len() > MAX_BYTES {
            self.unresolved("the line is too long to analyse");
        } else if self.seen > MAX_SCRIPTS {
            self.unresolved("the line holds too many scripts to analyse");
        } else {
            self.waiting.push((text.to_owned(), self.is_for_sh));
        }
    }

    fn out_of_time(&mut self) -> bool {
        let late = Instant::now() > self.deadline;
        if late {
            self.unresolved("the line takes too long to analyse");
        }
        late
    }
}
