//! What reaches a conversation other than keys: piped lines, and the signals of a terminal.

use std::io::{self, IsTerminal};
use std::task::Poll;

use encoding_rs::{Decoder, UTF_8};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use rustix::process::{self, Signal};
use tokio::signal::unix::{self, SignalKind};

use crate::exit::Failure;
use crate::input::{self, TEXT_LIMIT};

/// Standard input that is not a terminal, read as one message on each line.
pub struct PipedLines {
    chunks: BoxStream<'static, Vec<u8>>,
    /// `None` once the input has ended.
    decoder: Option<Decoder>,
    text: String,
}

impl PipedLines {
    pub fn new() -> Self {
        Self::of(input::forwarded())
    }

    fn of(chunks: BoxStream<'static, Vec<u8>>) -> Self {
        Self { chunks, decoder: Some(UTF_8.new_decoder()), text: String::new() }
    }

    /// The next line, or `None` at the end. Dropping the future loses nothing.
    pub async fn line(&mut self) -> Result<Option<String>, Failure> {
        let too_long =
            || Failure::invalid("a line of standard input is longer than the limit of 1 MiB");
        let length = loop {
            if let Some(end) = self.text.find('\n') {
                break end + 1;
            }
            if self.text.len() > TEXT_LIMIT + "\r".len() {
                return Err(too_long());
            }
            let Some(decoder) = &mut self.decoder else { break self.text.len() };
            let chunk = self.chunks.next().await;
            let bytes = chunk.as_deref().unwrap_or_default();
            self.text.reserve(decoder.max_utf8_buffer_length(bytes.len()).ok_or_else(too_long)?);
            // With that much room the decoder takes every byte.
            let _ = decoder.decode_to_string(bytes, &mut self.text, chunk.is_none());
            self.decoder.take_if(|_| chunk.is_none());
        };
        let whole: String = self.text.drain(..length).collect();
        let line = whole.trim_end_matches(['\r', '\n']);
        if line.len() > TEXT_LIMIT {
            Err(too_long())
        } else {
            Ok((length > 0).then(|| line.into()))
        }
    }
}

/// A signal that matters while the chat has changed the terminal's modes.
#[derive(Clone, Copy)]
pub enum TerminalSignal {
    /// A signal that would have ended the process with the terminal's modes still changed.
    Leave,
    Stop,
    Continued,
    Resized,
}

/// Listens for each [`TerminalSignal`].
pub struct TerminalSignals(Vec<(unix::Signal, TerminalSignal)>);

impl TerminalSignals {
    pub fn listen() -> io::Result<Self> {
        // With piped input the terminal's modes stay as they are, so nothing needs restoring.
        if !io::stdin().is_terminal() {
            return Ok(Self(Vec::new()));
        }
        let fatal = [Signal::QUIT, Signal::USR1, Signal::USR2, Signal::ALARM];
        let signals = fatal.map(|signal| (signal, TerminalSignal::Leave)).into_iter().chain([
            (Signal::TSTP, TerminalSignal::Stop),
            (Signal::CONT, TerminalSignal::Continued),
            (Signal::WINCH, TerminalSignal::Resized),
        ]);
        let listen = |(signal, terminal_signal): (Signal, _)| {
            Ok((unix::signal(SignalKind::from_raw(signal.as_raw()))?, terminal_signal))
        };
        signals.map(listen).collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> TerminalSignal {
        std::future::poll_fn(|context| {
            let mut signals = self.0.iter_mut();
            let terminal_signal = signals.find_map(|(signal, terminal_signal)| {
                signal.poll_recv(context).is_ready().then_some(*terminal_signal)
            });
            terminal_signal.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

/// Does what the kernel does for Ctrl-Z, unless there is no shell that could continue the job.
pub fn suspend() {
    if process::getsid(None).is_ok_and(|session| session != process::getpgrp()) {
        process::kill_current_process_group(Signal::TSTP).ok();
    }
}

/// Returns once the process has been continued.
pub fn stop() {
    process::kill_process(process::getpid(), Signal::STOP).ok();
}

#[cfg(test)]
mod tests {
    use futures_util::stream;

    use super::*;

    #[tokio::test]
    async fn lines_in_utf_16_are_decoded_wherever_the_reads_end() {
        let bytes = "\u{feff}é\r\n\n🦀".encode_utf16().flat_map(u16::to_le_bytes);
        let mut piped =
            PipedLines::of(stream::iter(Vec::from_iter(bytes.map(|it| vec![it]))).boxed());
        for expected in [Some("é"), Some(""), Some("🦀"), None, None] {
            assert_eq!(piped.line().await.unwrap().as_deref(), expected);
        }
    }

    #[tokio::test]
    async fn a_piped_line_may_have_1_mib_wherever_the_reads_end() {
        for (size, expected) in [(1 << 20, Some(1 << 20)), ((1 << 20) + 1, None)] {
            let line = format!("\u{feff}{}\r\n", "x".repeat(size)).into_bytes();
            for rest in 0..3 {
                let chunks = line.chunks(line.len() - rest).map(<[u8]>::to_vec);
                let chunks = stream::iter(Vec::from_iter(chunks)).boxed();
                let read = PipedLines::of(chunks).line().await;
                assert_eq!(read.ok().map(|line| line.unwrap().len()), expected, "{rest}");
            }
        }
    }
}
