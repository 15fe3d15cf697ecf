//! Turns what is wrong with a configuration file into a message with its line and a remedy.

use std::io;
use std::path::{Path, PathBuf};

use crate::text;

/// Why a configuration file cannot be read or parsed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the configuration {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error(
        "the configuration {} does not exist; restore it, or create it empty to do without its settings",
        .0.display()
    )]
    Missing(PathBuf),
    #[error("{}:{line}: {message}", path.display())]
    Wrong { path: PathBuf, line: usize, message: String },
}

impl Error {
    pub(super) fn at(path: &Path, bytes: &[u8], offset: usize, message: String) -> Self {
        let line = bytes.iter().take(offset).filter(|&&byte| byte == b'\n').count() + 1;
        Self::Wrong { path: path.into(), line, message }
    }
}

/// Decodes the file and turns CRLF into LF. TOML would keep the CR in a multi-line string, where a
/// shell takes it for part of a word.
pub(super) fn decode(path: &Path, bytes: &[u8]) -> Result<String, Error> {
    let text = cavvy_proto::text::decode(bytes).map_err(|error| Error::Wrong {
        path: path.into(),
        line: error.line,
        message: error.to_string(),
    })?;
    Ok(text.replace("\r\n", "\n"))
}

pub(super) fn parse_error(path: &Path, text: &str, error: &toml::de::Error) -> Error {
    let offset = error.span().map_or(0, |span| span.start);
    // That field of `Options` is for the journal alone.
    let message = error.message().replace(", `configured`", "");
    let message =
        suggest(&message).unwrap_or_else(|| cavvy_proto::text::pasted(text, offset) + &message);
    Error::at(path, text.as_bytes(), offset, message)
}

/// Serde's messages have the wrong name and then the valid ones, each between backticks.
fn suggest(message: &str) -> Option<String> {
    if message == "invalid type: map, expected a sequence" {
        return Some("this is a list; give a table of it double brackets, as in [[notify]]".into());
    }
    let kinds = [("unknown field", "key"), ("unknown variant", "value")];
    let (_, kind) = kinds.into_iter().find(|(start, _)| message.starts_with(start))?;
    let names: Vec<_> = message.split('`').skip(1).step_by(2).collect();
    let (wrong, valid) = names.split_first()?;
    if kind == "key" && ["isolation", "unprotected_git", "max_daily_cost"].contains(wrong) {
        return Some(format!("`{wrong}` is the host's to choose; put it under [host]"));
    }
    if kind == "key" && *wrong == "daily_budget" {
        return Some("a token has a daily budget; under [host] it is `max_daily_cost`".into());
    }
    let nearest = text::nearest(wrong, valid.iter().copied())?;
    Some(format!(
        "unknown {kind} `{wrong}`; did you mean `{nearest}`? Valid here: {}",
        valid.join(", ")
    ))
}
