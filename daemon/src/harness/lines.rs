//! Reads a runtime's output line by line, with a limit on each.

use bytes::BytesMut;
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::Fault;
use super::shortener::Shortener;
use crate::text;

/// A line can hold a tool's result with an image in it. A longer one is shortened as it arrives.
const MAX_LINE: usize = 16 << 20;
const READ_SIZE: usize = 8 << 10;

/// Cuts a stream into lines, however its bytes arrive.
#[derive(Default)]
pub(super) struct LineSplitter {
    buffer: BytesMut,
    /// How much of the buffer is known to have no line end.
    seen: usize,
    /// The beginning of the current line, if that is too long.
    long: Option<Shortener>,
}

impl LineSplitter {
    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Takes the next whole line, if there is one.
    pub(super) fn line(&mut self) -> Result<Option<String>, Fault> {
        let end = memchr::memchr(b'\n', &self.buffer[self.seen..]).map(|at| self.seen + at);
        let length = end.unwrap_or(self.buffer.len());
        if end.is_none() && length <= MAX_LINE && self.long.is_none() {
            self.seen = length;
            return Ok(None);
        }
        self.seen = 0;
        let taken = self.buffer.split_to(end.map_or(length, |end| end + 1));
        if length <= MAX_LINE && self.long.is_none() {
            return Ok(Some(String::from_utf8_lossy(&taken[..length]).into_owned()));
        }
        // A warm runtime must not keep the memory of its longest line.
        self.buffer = BytesMut::from(&self.buffer[..]);
        let long = self.long.get_or_insert_default();
        long.push(&taken[..length]);
        if long.text().len() > MAX_LINE {
            return Err(Fault::Other(format!("printed a line longer than {} MiB", MAX_LINE >> 20)));
        }
        let whole = self.long.take_if(|_| end.is_some());
        Ok(whole.map(|long| String::from_utf8_lossy(long.text()).into_owned()))
    }
}

/// A runtime's standard output, as lines of text or of JSON.
pub(super) struct Lines {
    pipe: pipe::Receiver,
    splitter: LineSplitter,
    is_closed: bool,
}

impl Lines {
    pub(super) fn new(pipe: pipe::Receiver) -> Self {
        Self { pipe, splitter: LineSplitter::default(), is_closed: false }
    }

    /// Cancel-safe.
    pub(super) async fn text(&mut self) -> Result<String, Fault> {
        loop {
            if let Some(line) = self.splitter.line()? {
                return Ok(line);
            }
            self.splitter.buffer.reserve(READ_SIZE);
            if !matches!(self.pipe.read_buf(&mut self.splitter.buffer).await, Ok(1..)) {
                if std::mem::replace(&mut self.is_closed, true) || self.splitter.buffer.is_empty() {
                    return Err(Fault::Closed);
                }
                // The last line may lack its end.
                self.splitter.push(b"\n");
            }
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
    async fn a_line_that_cannot_be_shortened_may_have_16_mib() {
        use tokio::io::AsyncWriteExt;
        let (mut writer, reader) = pipe::pipe().unwrap();
        let both = ["x".repeat(16 << 20), "x".repeat((16 << 20) + 1)].join("\n");
        let _writing = tokio::spawn(async move { writer.write_all(both.as_bytes()).await });
        let mut lines = Lines::new(reader);
        assert_eq!(lines.text().await.map(|line| line.len()), Ok(16 << 20));
        assert!(matches!(lines.text().await, Err(Fault::Other(_))));
    }
}
