//! Where the runtimes keep a user's own files, and what may pass of their settings. The lists are in
//! `user_config.txt`, from which the Python package is built too.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::paths::lexical;

/// A folder in which a runtime looks for its user's files.
#[derive(Debug)]
pub struct PersonalFolder {
    /// The path under which its files are sent, such as `~/.claude`.
    pub usual: PathBuf,
    /// Where this process's user has it.
    pub actual: PathBuf,
    pub members: Vec<&'static str>,
}

fn lines(list: &str) -> impl Iterator<Item = Vec<&'static str>> {
    let lines = include_str!("../user_config.txt").lines();
    let words = lines.map(|line| line.split_whitespace().collect::<Vec<_>>());
    words.filter(move |words| words.first() == Some(&list))
}

/// The personal folders, as this process's variables place them.
pub fn personal_folders() -> impl Iterator<Item = PersonalFolder> {
    lines("folder").filter_map(|words| {
        let (variable, below) = words[2].split_once('/').unwrap_or((words[2], ""));
        let moved = crate::variable(variable).map(|it| Path::new(&it).join(below));
        Some(PersonalFolder {
            usual: lexical(&Path::new("~").join(words[1])),
            actual: moved.or_else(|| Some(crate::paths::home()?.join(words[1])))?,
            members: words[3..].into(),
        })
    })
}

/// Whether a file's name is that of prose, which instructions may refer to.
pub fn is_document(path: &Path) -> bool {
    path.extension().is_some_and(|it| ["md", "mdx", "markdown", "txt"].iter().any(|end| it == *end))
}

fn keys(list: &'static str, file: &Path) -> impl Iterator<Item = &'static str> {
    let is_for_file = move |words: &Vec<&str>| words[1].split(',').any(|it| file.ends_with(it));
    lines(list).filter(is_for_file).flat_map(|words| words.into_iter().skip(2))
}

/// Whether a file of this name holds a runtime's settings.
pub fn is_settings(file: &Path) -> bool {
    keys("keep", file).next().is_some()
}

/// What may pass of one file of settings.
#[derive(Debug, Default, PartialEq)]
pub struct Settings {
    pub kept: Map<String, Value>,
    /// The keys that it sets, and that the user is told are left out.
    pub left_out: Vec<&'static str>,
}

impl Settings {
    /// Reads TOML, or JSON with comments, by the file's name. No error quotes the file.
    pub fn parse(file: &Path, bytes: &[u8]) -> io::Result<Self> {
        let text = crate::text::decode(bytes)?;
        let all = match file.extension() {
            _ if text.trim().is_empty() => Some(Map::new()),
            Some(end) if end == "toml" => toml::from_str(&text).ok(),
            _ => serde_json::from_str(&strict_json(&text)).ok(),
        };
        Ok(Self::select(file, all.ok_or_else(|| io::Error::other("it has a syntax error"))?))
    }

    pub fn select(file: &Path, mut all: Map<String, Value>) -> Self {
        let is_set = |value: &Value| match value {
            Value::Null | Value::Bool(false) => false,
            Value::Array(items) => !items.is_empty(),
            Value::Object(fields) => !fields.is_empty(),
            _ => true,
        };
        let left_out = keys("name", file).filter(|key| all.get(*key).is_some_and(is_set)).collect();
        let mut take = |key: &str| {
            let (outer, inner) = key.split_once('.').unzip();
            all.remove(key).or_else(|| all.get(outer?)?.get(inner?).cloned())
        };
        let kept = keys("keep", file).filter_map(|key| Some((key.into(), take(key)?))).collect();
        Self { kept, left_out }
    }

    /// The form in which a client sends it, and which [`Settings::select`] reads back.
    pub fn into_json(mut self) -> String {
        self.kept.extend(self.left_out.iter().map(|&key| (key.into(), true.into())));
        Value::from(self.kept).to_string()
    }
}

/// Takes the comments and the trailing commas out of JSON.
fn strict_json(mut rest: &str) -> String {
    let (mut json, mut comma) = (String::new(), None);
    while let Some(first) = rest.chars().next() {
        let through = |end: &str| rest[2..].find(end).map_or(rest.len(), |at| 2 + at + end.len());
        let length = match first {
            '/' if rest.starts_with("//") => through("\n"),
            '/' if rest.starts_with("/*") => through("*/"),
            '"' => {
                let mut is_escaped = false;
                let mut closes = |c: char| {
                    let was_escaped = is_escaped;
                    is_escaped = !was_escaped && c == '\\';
                    !was_escaped && c == '"'
                };
                rest[1..].find(&mut closes).map_or(rest.len(), |at| at + 2)
            }
            _ => first.len_utf8(),
        };
        let token;
        (token, rest) = rest.split_at(length);
        if first == '/' && length > 1 || first.is_whitespace() {
            continue;
        }
        json.extend(comma.take().filter(|_| !matches!(first, '}' | ']')));
        if first == ',' { comma = Some(',') } else { json += token }
    }
    json
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_values_pass() {
        for (file, text, sent) in [
            (
                "opencode.jsonc",
                "{ // a\n\"username\": \"a//\\\",}\", /* b */ \"provider\": {\"key\": \"s\"}, \"mcp\": {}, }",
                r#"{"provider":true,"username":"a//\",}"}"#,
            ),
            (
                "config.toml",
                "profile = 'm'\ntui.theme = 't'\n[mcp_servers.a]\nenv.KEY = 's'",
                r#"{"mcp_servers":true,"tui":{"theme":"t"}}"#,
            ),
            (
                "settings.json",
                r#"{"permissions": {"allow": ["s"], "ask": ["Edit"]}}"#,
                r#"{"permissions.ask":["Edit"]}"#,
            ),
            ("settings.json", " ", "{}"),
        ] {
            assert_eq!(Settings::parse(file.as_ref(), text.as_bytes()).unwrap().into_json(), sent);
        }
        let error = Settings::parse("config.toml".as_ref(), b"key = secret").unwrap_err();
        assert_eq!(error.to_string(), "it has a syntax error");
    }
}
