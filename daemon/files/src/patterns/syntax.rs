//! Finds the mistakes in one pattern. It does no I/O.

use crate::globs::MAX_GLOBS;

/// What is special in a pattern, or would be taken for a mistake.
const SPECIAL: &str = "[]{}?,;|^$\"'`\\ ";

/// Endings that nobody gives a file as its whole name.
const ENDINGS: &[&str] = &[
    ".cer",
    ".crt",
    ".csv",
    ".ini",
    ".jks",
    ".js",
    ".json",
    ".key",
    ".log",
    ".md",
    ".p12",
    ".p8",
    ".pdf",
    ".pem",
    ".pfx",
    ".properties",
    ".py",
    ".sh",
    ".sql",
    ".tfstate",
    ".tfvars",
    ".toml",
    ".ts",
    ".txt",
    ".xlsx",
    ".xml",
    ".yaml",
    ".yml",
    ".zip",
];

/// The plain patterns that a typed one stands for, or why it would not match what was meant.
pub fn expand(text: &str) -> Result<Vec<String>, String> {
    let (mut waiting, mut globs) = (vec![trim(text).to_owned()], Vec::new());
    if names_a_variable(trim(text)) {
        return Err(
            "variables are not expanded here; write the path out, or begin it with ~/".into()
        );
    }
    check_notation(trim(text))?;
    while let Some(text) = waiting.pop() {
        match first_braces(&text)? {
            Some(choices) => waiting.extend(choices.into_iter().rev()),
            None => globs.push(check(&text).map(|()| normalise(&text))?),
        }
        if waiting.len() + globs.len() > MAX_GLOBS {
            return Err(format!("its braces give over {MAX_GLOBS} patterns; use a wildcard"));
        }
    }
    Ok(globs)
}

/// A pattern that matches only this path. [`expand`] accepts it, and it means the same to git.
pub fn escape(path: &str) -> String {
    let escaped = |c: char| match c {
        '\\' => "[\\\\]".into(),
        '*' => "[*]".into(),
        _ if SPECIAL.contains(c) || lookalike(c).is_some() => format!("\\{c}"),
        _ => c.to_string(),
    };
    path.chars().map(escaped).collect()
}

/// Names the first character of the text that cannot be seen, or only looks like a plain one.
pub fn pasted(text: &str) -> Option<String> {
    text.chars().find_map(|c| Some(describe(c, lookalike(c)?)))
}

/// The same for those alone that cannot be seen.
pub fn invisible(text: &str) -> Option<String> {
    pasted(&text.replace(|c| !matches!(lookalike(c), Some("" | " ")), ""))
}

fn describe(c: char, plain: &str) -> String {
    let code = format!("U+{:04X}", u32::from(c));
    match (c, plain) {
        ('\u{8}', _) => "it has a backspace, which is what \\b means between double quotes; put \
                         the text between single quotes, or double the backslash"
            .into(),
        _ if c.is_control() => format!(
            "it has the control character {code}; remove it, or if you wrote a backslash, put the \
             text between single quotes"
        ),
        (_, "") => format!("it has the invisible character {code}; type the text anew"),
        (_, " ") => format!("it has {code} for a plain space; type the text anew"),
        _ => format!("it has {c} ({code}) for a plain {plain}; type the text anew"),
    }
}

/// What was typed before an editor, a chat or a web page replaced it with this character.
fn lookalike(c: char) -> Option<&'static str> {
    Some(match c {
        '\u{2018}'..='\u{201b}' => "'",
        '\u{201c}'..='\u{201f}' => "\"",
        '\u{2010}'..='\u{2015}' | '\u{2212}' => "-",
        '\u{2026}' => "...",
        '\u{2217}' | '\u{ff0a}' => "*",
        '\u{2044}' | '\u{2215}' | '\u{ff0f}' => "/",
        '\u{ff0c}' => ",",
        '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' => "",
        '\u{2060}'..='\u{2069}' | '\u{feff}' => "",
        _ if c.is_control() => "",
        _ if c.is_whitespace() && c != ' ' => " ",
        _ => return None,
    })
}

pub(super) fn trim(text: &str) -> &str {
    if text.trim_end().ends_with('\\') { text.trim_start() } else { text.trim() }
}

fn names_a_variable(text: &str) -> bool {
    let name = text.split('/').next().unwrap_or_default().strip_prefix('$').unwrap_or_default();
    let is_upper = !name.is_empty() && name.bytes().all(|b| b.is_ascii_uppercase() || b == b'_');
    is_upper || name.starts_with(['{', '('])
}

/// The characters and their places, without those that are escaped or in a class.
fn bare(text: &str) -> impl Iterator<Item = (usize, char)> {
    let mut chars = text.char_indices();
    std::iter::from_fn(move || {
        let (at, c) = chars.next()?;
        match c {
            '\\' => drop(chars.next()),
            '[' if text[at..].contains(']') => drop(chars.find(|(_, c)| *c == ']')),
            _ => {}
        }
        Some((at, c))
    })
}

/// The text with each choice in place of its first pair of braces, if it has any.
fn first_braces(text: &str) -> Result<Option<Vec<String>>, String> {
    let (mut depth, mut marks) = (0, Vec::new());
    for (at, c) in bare(text) {
        match (c, depth) {
            ('{', 0) | (',' | '}', 1) => marks.push(at),
            ('}', 0) => return Err("a `}` has no `{`; for the character itself, write \\}".into()),
            _ => {}
        }
        depth += i32::from(c == '{') - i32::from(c == '}');
        if c != '}' || depth > 0 {
            continue;
        }
        let parts = marks.windows(2).map(|pair| text[pair[0] + 1..pair[1]].trim().to_owned());
        let mut choices: Vec<_> = parts.collect();
        match &choices[..] {
            [range] if range.contains("..") => {
                return Err("braces take no range; write {1,2,3} or [1-3]".into());
            }
            // Templates have names such as `{{project}}`.
            [one] => choices.push(format!("\\{{{one}\\}}")),
            _ => {}
        }
        let (before, after) = (&text[..marks[0]], &text[at + 1..]);
        return Ok(Some(choices.iter().map(|choice| format!("{before}{choice}{after}")).collect()));
    }
    if depth > 0 {
        return Err("a `{` has no `}`; for the character itself, write \\{".into());
    }
    Ok(None)
}

fn check(text: &str) -> Result<(), String> {
    let plain: String = bare(text).map(|(_, c)| c).collect();
    if let Some(why) = pasted(&plain) {
        return Err(why);
    }
    let is_separator = |(at, c): (usize, char)| {
        let next = text[at + c.len_utf8()..].chars().next();
        c == '\\' && next.is_none_or(|next| next.is_alphanumeric() || "*.\\/_".contains(next))
    };
    let is_whole =
        |word: &str| word.ends_with(['/', '*']) || word.rsplit('/').take(1).any(is_dotted);
    let words: Vec<_> = plain.split(' ').filter(|word| !word.is_empty()).collect();
    // A name seldom goes on after `*.pem`, or after `.env`.
    let begins_list =
        words.len() > 1 && words[0].trim_start_matches('*').starts_with('.') && is_dotted(words[0]);
    let user = text.strip_prefix('~').and_then(|rest| Some(rest.split_once('/')?.0));
    let mistakes = [
        (text.is_empty(), "it is empty; check the variable that it came from, or leave it out"),
        (
            ["'", "\"", "`", "['", "[\""].iter().any(|quote| text.starts_with(quote))
                || plain.ends_with(['\'', '"', '`']),
            "the quotes would be part of the name; give the bare pattern",
        ),
        (
            bare(text).any(is_separator),
            "a backslash only escapes here; put / between folders, and write no regular expression",
        ),
        (
            plain.starts_with('^') || plain.ends_with('$'),
            "it looks like a regular expression; write a pattern as in .gitignore, such as *.pem",
        ),
        (
            plain.contains("/ ") || plain.contains(" /"),
            "it has a space beside a slash; remove it, give each pattern by itself, or put a backslash before the space",
        ),
        (
            plain.contains([',', ';', '|'])
                || begins_list
                || (words.len() > 1 && words.into_iter().all(is_whole)),
            "it looks like a list; give each pattern by itself, or put a backslash before a \
             separator that is part of the name",
        ),
        (
            user.is_some_and(|name| !name.is_empty() && name.chars().all(char::is_alphanumeric)),
            "only ~/ is expanded; write the path out",
        ),
    ];
    mistakes.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, why)| Err(why.into()))
}

/// Refuses what another tool's notation, or the text around a pasted pattern, has left in it.
fn check_notation(text: &str) -> Result<(), String> {
    let class = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
    let is_wrapped =
        ["- ", "=", "file://", "glob:", "Read(", "Edit("].iter().any(|it| text.starts_with(it))
            || text.contains(" # ")
            || class.is_some_and(|name| name.contains(['.', '/', '*', ',']) && !name.contains(']'));
    if is_wrapped {
        Err("more than the pattern is in it; give the bare pattern, or put a backslash before a \
             character that is part of the name"
            .into())
    } else if ENDINGS.contains(&text) {
        Err(format!("it matches only a file of just that name; write *{text}, or **/{text}"))
    } else if text.ends_with("/...") {
        Err("a folder stands for all that is in it; leave out the dots".into())
    } else {
        Ok(())
    }
}

fn is_dotted(name: &str) -> bool {
    name.trim_end_matches('.').contains('.')
}

/// Drops `.`, repeated slashes and each `..` that undoes a folder. What was anchored stays so.
pub(super) fn normalise(text: &str) -> String {
    let mut names = Vec::<String>::new();
    for name in text.split('/') {
        match name {
            "" | "." => {}
            ".." if names.last().is_some_and(|last| last != ".." && last != "~") => {
                drop(names.pop())
            }
            // `keys/**.pem` is meant to cross folders.
            _ if name.starts_with("**") && name.len() > 2 && text.contains('/') => {
                names.push(format!("**/*{}", name.trim_start_matches('*')));
            }
            _ => names.push(name.into()),
        }
    }
    let slash = if text.ends_with('/') && !names.is_empty() { "/" } else { "" };
    let was_anchored = text.trim_end_matches('/').contains('/');
    let start = match names.first().map(String::as_str) {
        None => "./",
        _ if text.starts_with("//") => "//",
        _ if text.starts_with('/') => "/",
        Some("..") => "",
        _ if text.starts_with("./") || (was_anchored && names.len() == 1) => "./",
        _ => "",
    };
    format!("{start}{}{slash}", names.join("/"))
}
