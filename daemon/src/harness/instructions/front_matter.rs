//! Rewrites a skill, a command or a sub-agent's definition so that it is only text for the model.
//!
//! The front matter is split by its lines, and not parsed. The runtimes accept much that is not YAML,
//! and what is kept then means to them what it meant before.

/// The runtime that reads a definition.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Dialect {
    Claude,
    Opencode,
    /// It runs nothing that a definition says.
    Plain,
}

/// `model` and `allowed-tools` are dropped in silence: the gateway serves one model, and policies
/// decide what needs approval.
const CLAUDE_KEYS: [&str; 21] = [
    "name",
    "description",
    "when_to_use",
    "argument-hint",
    "arguments",
    "disable-model-invocation",
    "user-invocable",
    "paths",
    "context",
    "agent",
    "effort",
    "version",
    "license",
    "metadata",
    "tools",
    "disallowedTools",
    "disallowed-tools",
    "skills",
    "maxTurns",
    "color",
    "keep-coding-instructions",
];
pub(super) const OPENCODE_KEYS: [&str; 13] = [
    "name",
    "description",
    "mode",
    "temperature",
    "top_p",
    "steps",
    "maxSteps",
    "color",
    "hidden",
    "disable",
    "agent",
    "subtask",
    "license",
];
/// The keys that the user is told are left out.
const NAMED_KEYS: [&str; 6] =
    ["hooks", "mcpServers", "permissionMode", "isolation", "memory", "background"];
/// opencode's keys of which only the entries with this value pass, because others could give back a
/// tool that the session has disabled.
pub(super) const RESTRICTIONS: [(&str, &str); 2] = [("permission", "deny"), ("tools", "false")];
pub(super) const INLINE_SHELL: &str = "inline shell";
const RUN: &str = "Run this, and use its output here:";
const LINE_ENDS: [char; 5] = ['\n', '\r', '\u{85}', '\u{2028}', '\u{2029}'];

/// One top-level key, with its lines.
struct Field<'a> {
    key: &'a str,
    lines: Vec<&'a str>,
}

/// The fields of the front matter and the text after it, if a runtime could take the text to have one.
fn split(text: &str) -> Option<(Vec<Field<'_>>, &str)> {
    let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let rest = text.strip_prefix("---")?;
    let Some((head, body)) = rest.split_once("\n---") else { return Some((Vec::new(), text)) };
    let mut fields: Vec<Field> = Vec::new();
    let lines = head.split('\n').flat_map(|line| line.trim_end_matches('\r').split(LINE_ENDS));
    for line in lines.skip(1).filter(|line| !line.starts_with('#')) {
        if !(line.is_empty() || line.starts_with([' ', '\t', ']', '}']) || line.starts_with("- ")) {
            let key = line.split(':').next().unwrap_or(line).trim_end().trim_matches(['"', '\'']);
            fields.push(Field { key, lines: Vec::new() });
        }
        fields.last_mut().into_iter().for_each(|field| field.lines.push(line));
    }
    Some((fields, body.split_once('\n').map_or("", |(_, body)| body)))
}

/// The lines of a key's value, without their indentation.
pub(super) fn value<'a>(text: &'a str, key: &str) -> Option<Vec<&'a str>> {
    let Field { lines, .. } = split(text)?.0.into_iter().find(|field| field.key == key)?;
    let first = lines[0].split_once(':').map_or("", |(_, value)| value);
    Some([first].iter().chain(&lines[1..]).map(|line| line.trim()).collect())
}

pub(super) fn body(text: &str) -> &str {
    split(text).map_or(text, |(_, body)| body)
}

/// A skill's `description`, which may go on over indented lines.
pub(super) fn description(skill: &str) -> String {
    let lines = value(skill, "description").unwrap_or_default().join(" ");
    let words: Vec<_> = lines.trim_start_matches(['>', '|', '-']).split_whitespace().collect();
    words.join(" ").trim_matches(['"', '\'']).to_owned()
}

/// The definition for the sandbox, and what the user is told that it lacks.
pub(super) fn clean(text: &str, dialect: Dialect) -> (String, Vec<&'static str>) {
    let keys: &[&str] = match dialect {
        Dialect::Claude => &CLAUDE_KEYS,
        Dialect::Opencode => &OPENCODE_KEYS,
        Dialect::Plain => return (text.into(), Vec::new()),
    };
    let (mut head, mut left_out) = (String::new(), Vec::new());
    if let Some((fields, _)) = split(text) {
        // It has a line even if nothing is kept, so that no runtime looks for its end in the body.
        let mut kept = vec!["#"];
        for Field { key, lines } in &fields {
            if keys.contains(key) {
                kept.extend(lines);
            } else if let Some((name, value)) = RESTRICTIONS.iter().find(|(name, _)| name == key) {
                let entries = restrictions(&lines[1..], value);
                let count = lines[1..].iter().filter(|line| !line.trim().is_empty()).count();
                left_out.extend(
                    (*name == "permission" && entries.len() < count.max(1)).then_some(*name),
                );
                if !entries.is_empty() && lines[0].trim_end().ends_with(':') {
                    kept.extend([&lines[..1], &entries[..]].concat());
                }
            } else {
                left_out.extend(NAMED_KEYS.iter().find(|name| *name == key));
            }
            // A forked skill would go on calling the model after the turn.
            kept.extend(
                (dialect == Dialect::Claude && *key == "context").then_some("background: false"),
            );
        }
        // To Claude Code, three dashes end it even within a line.
        head = format!("---\n{}\n---\n", kept.join("\n").replace("---", "\u{2014}"));
    }
    let plain = without_inline_shell(body(text), dialect);
    left_out.extend(
        plain.matches(RUN).count().gt(&body(text).matches(RUN).count()).then_some(INLINE_SHELL),
    );
    (head + &plain, left_out)
}

/// Escapes each `@path` of the body, for which Claude Code would attach the file with no tool call.
pub(super) fn without_mentions(text: &str) -> String {
    let body = body(text);
    let mut plain = text[..text.len() - body.len()].to_owned();
    for character in body.chars() {
        if character == '@' && !plain.ends_with(|before: char| before.is_ascii_graphic()) {
            plain.push('\\');
        }
        plain.push(character);
    }
    plain
}

/// The outermost entries that give one tool this value.
fn restrictions<'a>(lines: &[&'a str], value: &str) -> Vec<&'a str> {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let outermost = lines.iter().find(|line| !line.trim().is_empty()).map(|line| indent(line));
    let restricts = |line: &&str| {
        let (tool, given) = line.trim().split_once(':').unwrap_or_default();
        Some(indent(line)) == outermost
            && crate::text::is_word(tool)
            && given.trim().trim_matches(['"', '\'']) == value
    };
    lines.iter().copied().filter(restricts).collect()
}

/// Turns each command that the runtime would run by itself into one that the model is asked to run,
/// and that policies then judge.
pub(super) fn without_inline_shell(text: &str, dialect: Dialect) -> String {
    let mut plain = String::new();
    for (at, character) in text.char_indices() {
        let (before, after) = (&text[..at], &text[at + character.len_utf8()..]);
        let begins_a_word = before.chars().next_back().is_none_or(char::is_whitespace);
        match character {
            '!' if after.starts_with('`') && begins_a_word => plain.extend([RUN, " "]),
            '!' if dialect == Dialect::Claude && before.ends_with("```") => {
                plain.extend(["sh\n# ", RUN])
            }
            // opencode also runs one in the middle of a word, and fills in arguments first.
            '!' if dialect == Dialect::Opencode && after.starts_with(['`', '$']) => plain += "! ",
            other => plain.push(other),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_is_read_in_each_of_yamls_usual_forms() {
        for skill in [
            "---\nname: a\ndescription: Makes a release.\n---\ndescription: no",
            "---\r\ndescription: \"Makes a release.\"\r\n---\r\n",
            "\n---\ndescription: >-\n  Makes a\n  release.\nname: a\n---",
        ] {
            assert_eq!(description(skill), "Makes a release.");
        }
    }

    #[test]
    fn only_text_is_left_of_a_definition() {
        use Dialect::{Claude, Opencode};
        for (dialect, text, expected, named) in [
            (Claude, "Plain! `a`", "Plain! `a`", ""),
            (
                Claude,
                "---\nname: a: b\n'hooks':\n  Stop: x\nmodel: m\n---\nc",
                "---\n#\nname: a: b\n---\nc",
                "hooks",
            ),
            (
                Claude,
                "---\nname: a\rhooks: x\n\"h\\u006foks\": y\n---\n",
                "---\n#\nname: a\n---\n",
                "hooks",
            ),
            (Claude, "\u{feff}---\nhooks: x ---\nb", "---\n#\n---\n---\nhooks: x ---\nb", ""),
            (Claude, "---\nname: a --- !`b`\n---\n", "---\n#\nname: a \u{2014} !`b`\n---\n", ""),
            (Claude, "a !`b`", "a Run this, and use its output here: `b`", INLINE_SHELL),
            (
                Claude,
                "```!\nb\n```",
                "```sh\n# Run this, and use its output here:\nb\n```",
                INLINE_SHELL,
            ),
            (Opencode, "---js\n{a: run()}\n---\nx!`b` !$1`c`", "---\n#\n---\nx! `b` ! $1`c`", ""),
            (
                Opencode,
                "---\npermission:\n  edit: deny\n  bash:\n    rm: deny\n  webfetch: allow\ntools:\n  bash: true\n---\n",
                "---\n#\npermission:\n  edit: deny\n---\n",
                "permission",
            ),
        ] {
            let (cleaned, left_out) = clean(text, dialect);
            assert_eq!((&*cleaned, &*left_out.concat()), (expected, named), "{text:?}");
        }
    }
}
