//! A policy's `runs`: a program, its first operands, and options.

use super::ShellLine;
use super::word::{Word, WordShape};

/// The options of git itself that take the next word as their value. For other programs, any
/// option may or may not.
const GIT_VALUED: &[&str] = &[
    "-C",
    "-c",
    "--git-dir",
    "--work-tree",
    "--namespace",
    "--super-prefix",
    "--config-env",
    "--attr-source",
    "--shallow-file",
];

/// The spellings of one option, of the commands that policies often forbid.
const SPELLINGS: &[(&str, &[&str])] = &[
    ("git clean", &["-f", "--force"]),
    ("git commit", &["-n", "--no-verify"]),
    ("git push", &["-d", "--delete"]),
    ("git push", &["-f", "--force"]),
    ("rm", &["-f", "--force"]),
    ("rm", &["-r", "-R", "--recursive"]),
];

/// Whether something matches. `Maybe` means that it depends on what is only known when the line
/// runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Match {
    No,
    Maybe,
    Yes,
}

/// The command that a policy's `runs` describes.
#[derive(Debug)]
pub(crate) struct CommandPattern {
    program: String,
    operands: Vec<String>,
    /// Long options, and short ones of one letter each.
    options: Vec<String>,
    written: String,
}

/// What the word before makes of the next one.
#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Operand,
    Either,
    Value,
}

const SLOTS: [Slot; 3] = [Slot::Operand, Slot::Either, Slot::Value];

impl CommandPattern {
    pub(crate) fn new(program: &str, words: &[String]) -> Self {
        let (mut operands, mut options) = (Vec::new(), Vec::new());
        for word in words {
            match letters(word) {
                Some(letters) => options.extend(letters.chars().map(|letter| format!("-{letter}"))),
                None if word.starts_with('-') => options.push(word.clone()),
                None => operands.push(word.clone()),
            }
        }
        let written = [&[program.to_owned()], words].concat().join(" ");
        let program = program.rsplit('/').next().unwrap_or(program).to_owned();
        Self { program, operands, options, written }
    }

    pub(crate) fn test(&self, line: &ShellLine) -> Match {
        let least = if line.unresolved.is_some() { Match::Maybe } else { Match::No };
        line.commands.iter().map(|words| self.command(words)).fold(least, Match::max)
    }

    /// Says why the answer is `Maybe`.
    pub(crate) fn doubt(&self, line: &ShellLine) -> String {
        let why = line.unresolved.unwrap_or("an argument is only known when the line runs");
        format!("This may run `{}`: {why}.", self.written)
    }

    fn command(&self, words: &[Word]) -> Match {
        let Some((first, args)) = words.split_first() else { return Match::No };
        let rest = first.program().and_then(|name| name.strip_prefix(self.program.as_str()));
        let operands = match (rest, self.operands.as_slice()) {
            (Some(""), operands) => operands,
            // A subcommand may be a program of its own, as `git-push` is.
            (Some(rest), [first, operands @ ..]) if rest.strip_prefix('-') == Some(first) => {
                operands
            }
            _ => return Match::No,
        };
        let options = self.options.iter().map(|option| self.has_any_spelling(args, option));
        options.fold(self.has_operands(args, operands), Match::min)
    }

    fn has_any_spelling(&self, args: &[Word], option: &str) -> Match {
        let is_ours = |command: &str| match command.split_once(' ') {
            Some((program, first)) => {
                program == self.program && self.operands.first().is_some_and(|it| it == first)
            }
            None => command == self.program,
        };
        let same =
            SPELLINGS.iter().filter(|(command, all)| is_ours(command) && all.contains(&option));
        let spellings = same.flat_map(|(_, all)| *all);
        spellings.map(|it| has_option(args, it)).fold(has_option(args, option), Match::max)
    }

    /// Follows every reading of `args` at once. `reach[n][slot]` is how sure it is that some
    /// reading has found `n` of the operands and has `slot` next.
    fn has_operands(&self, args: &[Word], wanted: &[String]) -> Match {
        let nowhere = vec![[Match::No; SLOTS.len()]; wanted.len() + 1];
        let mut reach = nowhere.clone();
        reach[0][Slot::Operand as usize] = Match::Yes;
        let mut best = reach[wanted.len()][Slot::Operand as usize];
        for word in args {
            let mut next = nowhere.clone();
            for (found, operand) in wanted.iter().enumerate() {
                for slot in SLOTS {
                    let sure = reach[found][slot as usize];
                    let mut go = |found: usize, slot: Slot, how: Match| {
                        let cell = &mut next[found][slot as usize];
                        *cell = (*cell).max(sure.min(how));
                    };
                    let several = word.shape > WordShape::One;
                    if several && wanted[found..].iter().any(|operand| word.could_be(operand)) {
                        go(wanted.len(), Slot::Operand, Match::Maybe);
                    }
                    if slot != Slot::Operand {
                        go(found, Slot::Operand, Match::Yes);
                    }
                    if slot == Slot::Value {
                        continue;
                    }
                    if word.text == *operand {
                        go(found + 1, Slot::Operand, Match::Yes);
                    } else if word.could_be(operand) {
                        go(found + 1, Slot::Operand, Match::Maybe);
                    }
                    if word.start().starts_with(['-', '+']) {
                        go(found, self.after(word, found), Match::Yes);
                    } else if !word.is_exact() && word.start().is_empty() {
                        go(found, Slot::Either, Match::Maybe);
                    }
                }
            }
            best = best.max(next[wanted.len()][Slot::Operand as usize]);
            if next == nowhere {
                break;
            }
            reach = next;
        }
        best
    }

    fn after(&self, option: &Word, found: usize) -> Slot {
        let of_git = self.program == "git" && found == 0 && self.options.is_empty();
        if option.start().contains('=') || option.is("--") {
            Slot::Operand
        } else if !of_git || !option.is_exact() {
            Slot::Either
        } else if GIT_VALUED.contains(&option.text.as_str()) {
            Slot::Value
        } else {
            Slot::Operand
        }
    }
}

/// The letters of a word such as `-rf`.
fn letters(word: &str) -> Option<&str> {
    let letters = word.strip_prefix('-')?;
    (!letters.is_empty() && letters.chars().all(|c| c.is_ascii_alphanumeric())).then_some(letters)
}

fn has_option(args: &[Word], option: &str) -> Match {
    let test = |word: &Word| {
        let start = word.start();
        let name = if option.contains('=') { start } else { start.split('=').next().unwrap_or("") };
        let settled = word.is_exact() || name != start;
        let short = start.strip_prefix('-').filter(|rest| !rest.starts_with('-'));
        let found = match letters(option) {
            Some(letter) => short.is_some_and(|letters| letters.contains(letter)),
            None => settled && name == option,
        };
        // Many programs accept the start of a long option.
        let shortened = name.len() > 2 && option.starts_with(name);
        let grouped = !word.is_exact() && short.is_some() && letters(option).is_some();
        if found {
            Match::Yes
        } else if shortened || grouped || word.could_be(option) {
            Match::Maybe
        } else {
            Match::No
        }
    };
    args.iter().take_while(|word| !word.is("--")).map(test).fold(Match::No, Match::max)
}
