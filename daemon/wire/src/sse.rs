//! Splits a stream of server-sent events into frames, keeping each frame's bytes as they came.

use bytes::{Bytes, BytesMut};

/// The limit on one frame. The last frame of a Responses stream repeats the whole reply.
pub const MAX_FRAME: usize = 16 << 20;

/// The error for a frame of more than [`MAX_FRAME`] bytes.
#[derive(Debug, thiserror::Error)]
#[error("one event is larger than {} MiB", MAX_FRAME >> 20)]
pub struct FrameTooLarge;

/// The lines of one event, with the blank line that ends it.
#[derive(Debug, PartialEq, Eq)]
pub struct Frame(pub Bytes);

impl Frame {
    /// The joined `data` lines, or nothing for a frame that has none, such as a comment.
    pub fn data(&self) -> Option<Vec<u8>> {
        // A byte-order mark belongs at the stream's start, but a runtime may skip one on any line.
        let lines: Vec<_> = (self.0.split(|byte| matches!(byte, b'\r' | b'\n')))
            .map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line))
            .filter_map(|line| line.strip_prefix(b"data:"))
            .map(|value| value.strip_prefix(b" ").unwrap_or(value))
            .collect();
        (!lines.is_empty()).then(|| lines.join(&b'\n'))
    }
}

/// Whether a body begins as a stream of events does.
pub fn begins(body: &[u8]) -> bool {
    let head = &body[..body.len().min(256)];
    let head = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start();
    [":", "data:", "event:", "id:", "retry:"].iter().any(|field| head.starts_with(field.as_bytes()))
}

/// Cuts a stream into frames, however its bytes arrive.
#[derive(Debug, Default)]
pub struct Splitter {
    buffer: BytesMut,
    /// How much of the buffer has been looked at.
    seen: usize,
    in_line: bool,
    after_cr: bool,
}

impl Splitter {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.extend_from_slice(bytes);
    }

    /// Takes the next whole frame, if there is one.
    pub fn frame(&mut self) -> Result<Option<Frame>, FrameTooLarge> {
        while let Some(&byte) = self.buffer.get(self.seen) {
            self.seen += 1;
            if self.seen > MAX_FRAME {
                return Err(FrameTooLarge);
            }
            let after_cr = std::mem::replace(&mut self.after_cr, byte == b'\r');
            match byte {
                b'\n' if after_cr => {}
                b'\r' | b'\n' if self.in_line => self.in_line = false,
                b'\r' | b'\n' => {
                    if self.after_cr && self.buffer.get(self.seen) == Some(&b'\n') {
                        self.seen += 1;
                        self.after_cr = false;
                    }
                    return Ok(Some(Frame(
                        self.buffer.split_to(std::mem::take(&mut self.seen)).freeze(),
                    )));
                }
                _ => self.in_line = true,
            }
        }
        Ok(None)
    }

    /// At the end of the stream, the event that lacks its blank line, with one added.
    pub fn rest(&mut self) -> Option<Frame> {
        let mut rest = std::mem::take(self).buffer;
        rest.extend_from_slice(b"\n\n");
        Some(Frame(rest.freeze())).filter(|frame| frame.data().is_some())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn every_way_to_split_a_stream_gives_the_same_events(
            events in prop::collection::vec(prop::collection::vec("[a-z{}: é]{0,6}", 1..3), 0..5),
            ending in prop::sample::select(&["\n", "\r\n", "\r"][..]),
            size in 1..9usize,
        ) {
            let mut stream = format!(": comment{ending}{ending}");
            for lines in &events {
                stream += &format!("event: x{ending}");
                stream.extend(lines.iter().map(|line| format!("data: {line}{ending}")));
                stream += ending;
            }
            let (mut splitter, mut frames) = (Splitter::default(), Vec::new());
            for chunk in stream.as_bytes().chunks(size) {
                splitter.push(chunk);
                frames.extend(std::iter::from_fn(|| splitter.frame().unwrap()));
            }
            let data: Vec<_> = frames.iter().filter_map(Frame::data).collect();
            prop_assert_eq!(data, events.iter().map(|lines| lines.join("\n").into_bytes()).collect::<Vec<_>>());
            let passed: Vec<u8> = frames.iter().flat_map(|frame| frame.0.to_vec()).chain(splitter.buffer).collect();
            prop_assert_eq!(passed, stream.into_bytes());
        }
    }

    #[test]
    fn a_frame_may_reach_the_limit_but_not_pass_it() {
        for (length, fits) in [(MAX_FRAME, true), (MAX_FRAME + 1, false)] {
            let mut splitter = Splitter::default();
            splitter.push(&vec![b'x'; length - 2]);
            splitter.push(b"\n\n");
            assert_eq!(splitter.frame().is_ok(), fits);
        }
    }

    #[test]
    fn a_byte_order_mark_hides_no_line() {
        // A frame begins so when the stream was split inside the CR LF before it.
        let frame = Frame("\n\u{feff}data: a\r\n\u{feff}data: b\r\n\r".into());
        assert_eq!(frame.data(), Some(b"a\nb".into()));
    }
}
