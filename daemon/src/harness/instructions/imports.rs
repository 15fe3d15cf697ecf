//! Finds the `@path` imports in a `CLAUDE.md`.

use std::path::Path;

use pulldown_cmark::{Event, Parser, Tag};

/// The paths that a text imports, in order, without those in code or in comments.
pub(super) fn imports(markdown: &str) -> Vec<String> {
    let (mut prose, mut end) = (String::new(), 0);
    for (event, range) in Parser::new(markdown).into_offset_iter() {
        let source = &markdown[range.clone()];
        let is_inert = match event {
            Event::Code(_) | Event::Start(Tag::CodeBlock(_)) => true,
            Event::InlineHtml(_) | Event::Start(Tag::HtmlBlock) => {
                source.trim_start().starts_with("<!--")
            }
            _ => false,
        };
        if is_inert && range.start >= end {
            prose.extend([&markdown[end..range.start], " "]);
            end = range.end;
        }
    }
    // A space in a path has a backslash before it.
    let prose = (prose + &markdown[end..]).replace("\\ ", "\0");
    let path = |word: &str| {
        let word = word.trim_start_matches(['*', '_', '(']).strip_prefix('@')?.split('#').next()?;
        let word = word.trim_end_matches(['.', ',', ';', ':', '!', '?', ')', '*']);
        let begins_well = word.starts_with(|c: char| c.is_alphanumeric() || "./~_-".contains(c));
        begins_well.then(|| word.replace('\0', " "))
    };
    prose.split_whitespace().filter_map(path).collect()
}

/// Whether an import that names no file was meant to. Others are people and packages.
pub(super) fn looks_like_a_file(import: &str) -> bool {
    import.starts_with(['.', '~', '/']) || Path::new(import).extension().is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_prose_imports() {
        for (markdown, expected) in [
            ("@AGENTS.md", "AGENTS.md"),
            ("@a\r\n@b\r\n", "a|b"),
            (
                "See @a.md, **@b.md** and (@../c/__init__.py).\n- @~/d#part",
                "a.md|b.md|../c/__init__.py|~/d",
            ),
            (r"@my\ notes.md x@example.com @ @@", "my notes.md"),
            ("`x @a` ``y ` @b`` @c", "c"),
            ("```\n@a\n```\n~~~\n@b\n~~~\n\n    @c\n\n@d", "d"),
            ("<!--\n@a\n-->\n\nx <!-- @b --> @c\n\n```\n@d", "c"),
        ] {
            assert_eq!(imports(markdown).join("|"), expected, "{markdown:?}");
        }
    }
}
