//! Translates a reply. Each format has one file with its decoder and its encoder.
//!
//! Text and reasoning pass as they come. A call passes once it is whole, because a freeform tool's
//! text is known only then, and because some formats interleave calls while others cannot.

mod chat;
mod codec;
mod gemini;
mod messages;
mod responses;

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use serde_json::Value;

use self::codec::{
    Block, Decoder, Encoder, End, Head, MAX_BLOCKS, Piece, Pieces, Speech, TOO_MANY_BLOCKS,
};
use super::names::Names;
use super::seal::seal;
use crate::chunk::{Chunk, DataKind};
use crate::{Progress, StopReason, Wire};

/// Turns the frames of one reply into the runtime's. It keeps what the reply says, so the caller
/// has to bound the reply's size. An error says why the reply cannot be passed on.
pub struct ReplyTranslator {
    provider: Wire,
    runtime: Wire,
    model: String,
    decoder: Box<dyn Decoder>,
    encoder: Box<dyn Encoder>,
    pieces: Pieces,
    started: bool,
    /// The block that is being streamed, with its text so far.
    open: Option<(Speech, String)>,
    blocks: usize,
    has_calls: bool,
    /// The data of the frames that have not been taken yet.
    frames: Vec<Value>,
}

impl ReplyTranslator {
    pub(super) fn new(provider: Wire, runtime: Wire, model: &str, names: Arc<Names>) -> Self {
        let head = Head {
            id: format!("{:024x}", fastrand::u128(..1 << 96)),
            model: model.into(),
            created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        };
        Self {
            provider,
            runtime,
            model: model.into(),
            decoder: match provider {
                Wire::Responses => Box::<responses::Reader>::default(),
                Wire::Chat => Box::<chat::Reader>::default(),
                Wire::Messages => Box::<messages::Reader>::default(),
                Wire::Gemini => Box::new(gemini::Reader),
            },
            encoder: match runtime {
                Wire::Responses => Box::new(responses::Writer::new(head)),
                Wire::Chat => Box::new(chat::Writer::new(head)),
                Wire::Messages => Box::new(messages::Writer::new(head)),
                Wire::Gemini => Box::new(gemini::Writer::new(head)),
            },
            pieces: Pieces::new(names),
            started: false,
            open: None,
            blocks: 0,
            has_calls: false,
            frames: Vec::new(),
        }
    }

    /// A whole stream in this format that has only this text, and no usage.
    pub(crate) fn text_reply(wire: Wire, model: &str, text: &str) -> Bytes {
        let mut reply = Self::new(wire, wire, model, Arc::default());
        reply.pieces.found.push(Piece::Delta(Speech::Text, text.into()));
        let chunks = reply.finish(&Progress::new(wire)).expect("one block is not too many");
        chunks.into_iter().flat_map(|chunk| chunk.raw).collect()
    }

    /// Translates a frame that `progress` has read, and that reports no error.
    pub fn frame(
        &mut self,
        chunk: &Chunk,
        progress: &Progress,
    ) -> Result<Vec<Chunk>, &'static str> {
        match chunk.kind {
            DataKind::Invalid => return Err("it has a frame that is not JSON"),
            DataKind::Json => self.read(&chunk.json, progress)?,
            DataKind::Absent | DataKind::Blank | DataKind::Done => {}
        }
        Ok(self.take_frames())
    }

    /// The last frames of a reply that `progress` says is complete.
    pub fn finish(&mut self, progress: &Progress) -> Result<Vec<Chunk>, &'static str> {
        self.end(progress)?;
        let mut chunks = self.take_frames();
        chunks.extend((self.runtime == Wire::Chat).then(Chunk::done));
        Ok(chunks)
    }

    /// Translates a reply that was not streamed, and that `progress` has read.
    pub fn whole(&mut self, reply: &Value, progress: &Progress) -> Result<Value, &'static str> {
        progress.stop.ok_or("it does not say how it ended")?;
        for frame in (self.provider.format().as_stream)(reply) {
            self.read(&frame, progress)?;
        }
        self.end(progress)
    }

    /// Whether a call has been given out.
    pub fn has_calls(&self) -> bool {
        self.has_calls
    }

    fn take_frames(&mut self) -> Vec<Chunk> {
        self.frames.drain(..).map(|json| Chunk::of(self.runtime, json)).collect()
    }

    fn read(&mut self, frame: &Value, progress: &Progress) -> Result<(), &'static str> {
        self.decoder.read(frame, &mut self.pieces)?;
        self.write(progress)
    }

    fn end(&mut self, progress: &Progress) -> Result<Value, &'static str> {
        self.decoder.finish(&mut self.pieces);
        self.write(progress)?;
        self.close(&Value::Null);
        let end = End {
            stop: progress.stop.unwrap_or(StopReason::Complete),
            tokens: progress.tokens.unwrap_or_default(),
            has_calls: self.has_calls,
        };
        Ok(self.encoder.finish(&end, &mut self.frames))
    }

    fn write(&mut self, progress: &Progress) -> Result<(), &'static str> {
        if !std::mem::replace(&mut self.started, true) {
            self.encoder.start(progress.tokens.unwrap_or_default(), &mut self.frames);
        }
        for piece in std::mem::take(&mut self.pieces.found) {
            match piece {
                Piece::Delta(speech, text) => {
                    self.open(speech).push_str(&text);
                    self.encoder.delta(speech, &text, &mut self.frames);
                }
                Piece::Break => self.close(&Value::Null),
                Piece::Seal(data) => {
                    self.open(Speech::Reasoning);
                    self.close(&data);
                }
                Piece::Call(mut call) => {
                    self.close(&Value::Null);
                    // A call may have no arguments, unless it was cut before them.
                    if call.arguments.trim().is_empty() && progress.stop != Some(StopReason::Length)
                    {
                        call.arguments = "{}".into();
                    }
                    (self.blocks, self.has_calls) = (self.blocks + 1, true);
                    let call = self.pieces.names.restore(call);
                    self.encoder.close(Block::Call(call), &mut self.frames);
                }
            }
            if self.blocks > MAX_BLOCKS {
                return Err(TOO_MANY_BLOCKS);
            }
        }
        Ok(())
    }

    /// The text of the open block of this kind, which is begun if need be.
    fn open(&mut self, speech: Speech) -> &mut String {
        if self.open.as_ref().is_none_or(|(open, _)| *open != speech) {
            self.close(&Value::Null);
            self.blocks += 1;
            self.encoder.open(speech, &mut self.frames);
        }
        &mut self.open.get_or_insert((speech, String::new())).1
    }

    /// Every thought gets a seal, even an empty one, by which it is later known as translated.
    fn close(&mut self, data: &Value) {
        let block = match self.open.take() {
            None => return,
            Some((Speech::Text, text)) => Block::Text(text),
            Some((Speech::Reasoning, text)) => {
                Block::Reasoning { text, seal: seal(self.provider, &self.model, data) }
            }
        };
        self.encoder.close(block, &mut self.frames);
    }
}
