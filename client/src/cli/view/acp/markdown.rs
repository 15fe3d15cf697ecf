//! Keeps text from being read as Markdown.

use serde_json::{Value, json};

use crate::terminal::escape;

/// Text as one line of Markdown. What stands between two single backticks stays code.
pub fn line(text: &str) -> String {
    let text = escape::name(&Vec::from_iter(text.lines().map(str::trim)).join(" "));
    let has_pairs = text.matches('`').count().is_multiple_of(2) && !text.contains("``");
    let (mut line, mut is_code) = (String::new(), false);
    for character in text.chars() {
        if character == '`' && has_pairs {
            is_code = !is_code;
        } else if !is_code && "\\`*_~[<&".contains(character) {
            line.push('\\');
        }
        line.push(character);
    }
    line
}

/// A part of a tool call's content that shows this text as it is.
pub fn block(text: &str) -> Value {
    let longest = text.split(|character| character != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    let text = format!("{fence}\n{}\n{fence}", text.strip_suffix('\n').unwrap_or(text));
    json!({"type": "content", "content": {"type": "text", "text": text}})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_become_markup() {
        for (text, shown) in [
            ("use `--show *.env` for ![a](b)\n<i>", r"use `--show *.env` for !\[a](b) \<i>"),
            ("`a` ` [b](c)", r"\`a\` \` \[b](c)"),
            ("``a` [b](c) `", r"\`\`a\` \[b](c) \`"),
        ] {
            assert_eq!(line(text), shown);
        }
        assert_eq!(block("a\n````\n# b\n")["content"]["text"], "`````\na\n````\n# b\n`````");
    }
}
