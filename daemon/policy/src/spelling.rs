//! Remedies for a name that is not known.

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
