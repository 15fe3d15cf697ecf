//! Remedies for a name that is not known, and for text that only looks right.

/// The known word that `word` differs from only by case and at most `edits` edits.
pub(crate) fn nearest<'a>(word: &str, known: &[&'a str], edits: usize) -> Option<&'a str> {
    // No known word is as long, and the distance costs the product of the lengths.
    let word = word.chars().take(64).collect::<String>().to_lowercase();
    let distances =
        known.iter().map(|k| (strsim::damerau_levenshtein(&word, &k.to_lowercase()), *k));
    distances.min().filter(|(distance, _)| *distance <= edits).map(|(_, known)| known)
}

pub(crate) fn unknown(what: &str, word: &str, known: &[&str]) -> String {
    match nearest(word, known, if word.len() > 4 { 2 } else { 1 }) {
        Some(near) => format!("unknown {what} {word:?}; did you mean {near:?}?"),
        None => format!("unknown {what} {word:?}; use one of {}", known.join(", ")),
    }
}

/// If pasting from a web page or a chat has spoilt the line of TOML at `offset`, words that say how,
/// to put before the parser's own.
pub fn pasted(text: &str, offset: usize) -> String {
    let start = text.get(..offset).and_then(|text| text.rfind('\n')).map_or(0, |at| at + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    match line.chars().find(|c| !c.is_ascii() && c.is_whitespace()) {
        _ if line.starts_with("```") => "remove this Markdown fence: ".into(),
        Some(space) => format!("this line has U+{:04X} for a plain space: ", u32::from(space)),
        None if line.contains(['“', '”', '‘', '’']) => {
            "this line has curly quotes: ".into()
        }
        None => String::new(),
    }
}
