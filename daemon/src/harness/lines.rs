//! Reads a runtime's output line by line, with a limit on each.

use futures_util::StreamExt;
use serde_json::Value;
use tokio::net::unix::pipe;
use tokio_util::codec::{AnyDelimiterCodec, AnyDelimiterCodecError, FramedRead};

use super::Fault;
use crate::text;

/// A line can hold a tool's result with an image in it.
const MAX_LINE: usize = 16 << 20;

/// A runtime's standard output, as lines of text or of JSON.
pub(super) struct Lines(FramedRead<pipe::Receiver, AnyDelimiterCodec>);

impl Lines {
    pub(super) fn new(pipe: pipe::Receiver) -> Self {
        let codec = AnyDelimiterCodec::new_with_max_length(vec![b'\n'], Vec::new(), MAX_LINE);
        Self(FramedRead::new(pipe, codec))
    }

    /// Cancel-safe.
    pub(super) async fn text(&mut self) -> Result<String, Fault> {
        match self.0.next().await {
            Some(Ok(line)) => Ok(String::from_utf8_lossy(&line).into_owned()),
            Some(Err(AnyDelimiterCodecError::MaxChunkLengthExceeded)) => {
                Err(Fault::Other(format!("printed a line longer than {} MiB", MAX_LINE >> 20)))
            }
            Some(Err(AnyDelimiterCodecError::Io(_))) | None => Err(Fault::Closed),
        }
    }

    /// Cancel-safe.
    pub(super) async fn json(&mut self) -> Result<Value, Fault> {
        loop {
            let line = self.text().await?;
            if !line.trim().is_empty() {
                return parse(&line);
            }
        }
    }
}

/// Parses one message of a runtime.
pub(super) fn parse(message: &str) -> Result<Value, Fault> {
    serde_json::from_str(message)
        .or_else(|_| serde_json::from_str(&without_lone_surrogates(message)))
        .ok()
        .filter(Value::is_object)
        .ok_or_else(|| {
            Fault::Other(format!(
                "printed something that is not its JSON protocol: {}",
                text::sample(message)
            ))
        })
}

/// JavaScript cuts long output between the halves of a character, and escapes the half that is
/// left. It never escapes a whole pair, so every such escape can be replaced.
fn without_lone_surrogates(json: &str) -> String {
    let mut mended = String::with_capacity(json.len());
    let mut rest = json;
    while let Some((before, after)) = rest.split_once('\\') {
        let unit =
            after.strip_prefix('u').and_then(|hex| u16::from_str_radix(hex.get(..4)?, 16).ok());
        let (escape, length) = match unit {
            Some(0xD800..=0xDFFF) => ("ufffd", 5),
            _ => (&after[..after.ceil_char_boundary(1)], after.ceil_char_boundary(1)),
        };
        mended.extend([before, "\\", escape]);
        rest = &after[length..];
    }
    mended + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_character_does_not_end_a_turn() {
        assert_eq!(parse(r#"{"a":"x\ud83d \\ud83d \n"}"#).unwrap()["a"], "x\u{fffd} \\ud83d \n");
        assert!(parse("7").is_err() && parse("{\\").is_err());
    }

    #[tokio::test]
    async fn a_line_may_have_16_mib() {
        use tokio::io::AsyncWriteExt;
        let (mut writer, reader) = pipe::pipe().unwrap();
        let both = ["x".repeat(16 << 20), "x".repeat((16 << 20) + 1)].join("\n");
        let _writing = tokio::spawn(async move { writer.write_all(both.as_bytes()).await });
        let mut lines = Lines::new(reader);
        assert_eq!(lines.text().await.map(|line| line.len()), Ok(16 << 20));
        assert!(matches!(lines.text().await, Err(Fault::Other(_))));
    }
}
