//! Checks, shortens and quotes text that comes from outside.

use std::borrow::Cow;

pub use cavvy_wire::json::sample;
use tokio::io::{AsyncRead, AsyncReadExt};

const CUT: &str = "\n[…]\n";

/// The beginning of `text`, at most `limit` bytes of it.
pub fn head(text: &str, limit: usize) -> &str {
    &text[..text.floor_char_boundary(limit)]
}

/// `text` in at most `limit` bytes, with the middle left out: errors tend to be at the end.
pub fn without_middle(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        return text.into();
    }
    let half = limit.saturating_sub(CUT.len()) / 2;
    format!("{}{CUT}{}", head(text, half), &text[text.ceil_char_boundary(text.len() - half)..])
        .into()
}

/// Up to `limit` bytes of a program's output. What arrived before an error is still worth showing.
pub async fn read_lossy(pipe: impl AsyncRead + Unpin, limit: u64) -> String {
    let mut bytes = Vec::new();
    let _ = pipe.take(limit).read_to_end(&mut bytes).await;
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The name in `known` that `wrong` most resembles.
pub fn nearest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let wrong = wrong.to_lowercase();
    known.into_iter().min_by_key(|name| strsim::damerau_levenshtein(&wrong, &name.to_lowercase()))
}

/// Whether text is safe as a name in any runtime's configuration, a path or a command line.
pub fn is_word(text: &str) -> bool {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
    (1..=128).contains(&text.len()) && !text.starts_with('-') && text.bytes().all(plain)
}

/// Whether a shell can spell a variable of this name.
pub fn is_variable_name(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        && name.bytes().next().is_some_and(|first| !first.is_ascii_digit())
}

/// Protobuf has the empty string for one that is absent.
pub fn non_empty(text: String) -> Option<String> {
    (!text.is_empty()).then_some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_keep_both_ends_and_whole_characters() {
        let text = format!("first{}last", "é".repeat(100));
        for limit in 20..text.len() {
            let cut = without_middle(&text, limit);
            assert!(
                cut.len() <= limit && cut.starts_with("first") && cut.ends_with("last"),
                "{cut}"
            );
        }
        assert_eq!(without_middle(&text, text.len()), text);
    }

    #[test]
    fn a_word_has_up_to_128_bytes() {
        assert_eq!([128, 129].map(|size| is_word(&"x".repeat(size))), [true, false]);
    }
}
