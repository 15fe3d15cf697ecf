//! Finds the commands, expressions and tool names that load, but cannot match what was meant.

use cavvy_files::patterns::{invisible, pasted};

use crate::spelling::nearest;

pub(crate) const TOOLS: &[&str] =
    &["bash", "read", "write", "edit", "glob", "grep", "web", "agent"];
/// What runtimes and people call our tools, which no policy ever sees.
const OTHER_NAMES: &[(&str, &str)] = &[
    ("apply_patch", "edit"),
    ("command", "bash"),
    ("exec", "bash"),
    ("exec_command", "bash"),
    ("multiedit", "edit"),
    ("notebookedit", "edit"),
    ("sh", "bash"),
    ("shell", "bash"),
    ("spawn_agent", "agent"),
    ("task", "agent"),
    ("terminal", "bash"),
    ("view_image", "read"),
    ("webfetch", "web"),
    ("websearch", "web"),
    ("write_stdin", "bash"),
];
/// Programs that policies often forbid, and that do not take each other as a first operand.
const PROGRAMS: &[&str] =
    &["curl", "docker", "git", "kubectl", "nc", "npm", "rsync", "scp", "ssh", "terraform", "wget"];
/// The same, but that some of those above take as a subcommand.
const UTILITIES: &[&str] = &[
    "chgrp", "chmod", "chown", "cp", "dd", "kill", "ln", "mkfs", "mv", "rm", "rmdir", "shred",
    "su", "sudo", "truncate", "unlink",
];
/// Programs, and words of which one of their commands has one at most.
const VERBS: &[(&[&str], &[&str])] = &[
    (&["cargo"], &["install", "publish", "uninstall", "yank"]),
    (&["docker", "podman"], &["exec", "kill", "pull", "push", "rm", "rmi", "run", "stop"]),
    (
        &["git"],
        &[
            "checkout", "clean", "commit", "fetch", "git", "merge", "pull", "push", "rebase",
            "reset",
        ],
    ),
    (&["kubectl"], &["apply", "create", "delete", "drain", "edit", "exec", "patch"]),
    (&["npm", "pnpm", "yarn"], &["deprecate", "install", "publish", "uninstall", "unpublish"]),
    (&["pip", "pip3"], &["install", "uninstall"]),
    (&["terraform", "tofu"], &["apply", "destroy", "import"]),
];
/// A word that is written so in a command, and is matched as it is.
const LITERAL_GLOBS: [&str; 3] = ["/*", "~/*", "./*"];

/// The tool for which this name looks like a mistake.
pub(crate) fn meant_tool(name: &str) -> Option<&'static str> {
    let other = OTHER_NAMES.iter().find(|(other, _)| other.eq_ignore_ascii_case(name));
    other.map(|(_, ours)| *ours).or(nearest(name, TOOLS, 1)).filter(|meant| *meant != name)
}

/// Checks the words of `runs`.
pub(crate) fn runs(words: &[String]) -> Result<(), String> {
    let is_option = |word: &String| word.starts_with('-');
    for (at, word) in words.iter().enumerate() {
        // An option's value may be any text.
        let is_value = at > 0 && is_option(&words[at - 1]) && !is_option(word)
            || is_option(word) && word.contains('=');
        if let Some(why) = pasted(word) {
            return Err(format!("{word:?}: {why}"));
        } else if word.contains(['*', '?']) && !LITERAL_GLOBS.contains(&word.as_str()) {
            let bare = |word: &String| word.trim_end_matches([':', '*', ' ']).to_owned();
            let start = words.iter().map(bare).take_while(|word| !word.contains(['*', '?']));
            let start = split(start);
            let example = if start.is_empty() { vec!["git".into(), "push".into()] } else { start };
            return Err(format!(
                "{word:?} has a wildcard, and words are compared as they are; any further words \
                 match anyway, so write {example:?}, or use `matches`"
            ));
        } else if word == "..." {
            return Err("any further words match anyway; leave out the dots".into());
        } else if word.starts_with('{') && word.contains(',') && !is_value {
            return Err(format!(
                "{word:?} is a list; give each command a policy, or use `matches`"
            ));
        } else if word.trim() != word || !is_value && word.contains([' ', ',']) {
            let apart = split(words.iter().cloned());
            return Err(format!(
                "each word is an entry of its own, and a policy names one command; write {apart:?}"
            ));
        } else if word.starts_with(['\'', '"', '`']) || word.ends_with(['\'', '"', '`']) {
            return Err(format!("{word:?} has quotes, which the shell removes; leave them out"));
        } else if !is_value
            && (word.contains(['|', '&', '<', '>', '(', '\\', '^']) || word.ends_with([';', '$']))
        {
            return Err(format!(
                "{word:?} is not a word of a command; give each command a policy, or use `matches`"
            ));
        }
    }
    command(words)
}

/// Checks that the words of `runs` make one command.
fn command(words: &[String]) -> Result<(), String> {
    let is_option = |word: &String| word.starts_with('-');
    let is_in = |list: &[&str], word: &String| list.contains(&word.as_str());
    let program = &words[0];
    if is_option(program) || program.contains([':', '=', '{']) || program.ends_with('/') {
        return Err("the first word is not a program's name; for a pattern, use `matches`".into());
    }
    let lower = program.to_lowercase();
    if lower != *program && (PROGRAMS.contains(&&*lower) || UTILITIES.contains(&&*lower)) {
        return Err(format!("case matters; write {lower:?}"));
    }
    let takes_no_command = program != "sudo" && is_in(UTILITIES, program)
        || ["curl", "wget"].contains(&program.as_str());
    let is_program = |word| is_in(PROGRAMS, word) || takes_no_command && is_in(UTILITIES, word);
    if words.len() > 1 && words.iter().all(is_program) {
        return Err("these are the words of one command; give each program a policy".into());
    }
    let [_, verb, rest @ ..] = words else { return Ok(()) };
    let plain = verb.trim_end_matches(':').to_lowercase();
    let verbs = VERBS.iter().find(|(programs, _)| is_in(programs, program)).map(|it| it.1);
    if let Some(verbs) = verbs.filter(|verbs| is_in(verbs, &plain)) {
        if plain != *verb {
            return Err(format!("{program} has no {verb:?}; write {plain:?}"));
        } else if rest.first().is_some_and(|next| is_in(verbs, next)) {
            return Err("these are the words of one command; give each command a policy".into());
        }
    }
    Ok(())
}

fn split(words: impl Iterator<Item = String>) -> Vec<String> {
    let line = words.collect::<Vec<_>>().join(" ");
    line.split([' ', ',']).filter(|word| !word.is_empty()).map(String::from).collect()
}

/// Checks a regular expression. A command has no curly quotes or long dashes, as prose may.
pub(crate) fn regex(source: &str, is_for_commands: bool) -> Result<(), String> {
    let visible = source.replace(['\n', '\r', '\t'], "");
    if let Some(why) = if is_for_commands { pasted(&visible) } else { invisible(&visible) } {
        return Err(format!("{why}. To match that character, write its number, as in \\x{{a0}}"));
    }
    let is_doubled = source.starts_with(r"\\b")
        || source.ends_with(r"\\b")
        || [r"\\s+", r"\\s*", r"\\w+", r"\\d+", r"\\S+"].iter().any(|it| source.contains(it));
    let has_words = is_for_commands && source.contains(' ') && source.ends_with('/');
    let is_delimited = source.starts_with('/')
        && (has_words || ["$/", r"\b/", "/i"].iter().any(|end| source.ends_with(end)));
    let is_spaced = is_for_commands && !source.contains("(?x");
    let is_grep_s = source.split(r"\|").collect::<Vec<_>>().windows(2).any(|pair| {
        pair[0].ends_with(char::is_alphabetic) && pair[1].starts_with(char::is_alphabetic)
    });
    let is_list = source.split_once(", ").is_some_and(|(first, second)| {
        first.contains(' ') && first.split(' ').next() == second.split(' ').next()
    });
    let mistakes = [
        (is_spaced && source.contains(" * "), "a lone * repeats the space; write .* for any text"),
        (
            is_spaced && (source.contains(" | ") || is_grep_s || is_list),
            "put a bare | between choices, with no spaces around it, and write [|] for a pipe",
        ),
        (
            is_for_commands && source.starts_with("Bash("),
            "that is a rule of Claude Code's; give the command alone, or use `runs`",
        ),
        (is_doubled, "between single quotes a backslash is not doubled; write \\b for \\\\b"),
        (
            is_delimited,
            "the slashes around it would have to match; drop them, and write (?i) for /i",
        ),
        (
            source.ends_with('\n') && !source.contains("(?x"),
            "its last line break would have to match; close the string on the same line",
        ),
    ];
    mistakes.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, why)| Err(why.into()))
}

/// Checks the text of a `when`.
pub(crate) fn condition(source: &str) -> Result<(), String> {
    if let Some(why) = invisible(&source.replace(['\n', '\r', '\t'], "")) {
        return Err(why);
    }
    let compared = source.split("tool.name").skip(1).filter_map(|rest| {
        let literal = rest.trim_start().strip_prefix(['=', '!'])?.strip_prefix('=')?;
        literal.trim_start().strip_prefix(['\'', '"'])?.split(['\'', '"']).next()
    });
    for name in compared {
        // Another near name may be a host tool's.
        if let Some(meant) = meant_tool(name).filter(|meant| meant.eq_ignore_ascii_case(name)) {
            return Err(format!("no tool is named {name:?}; write {meant:?}"));
        }
    }
    Ok(())
}
