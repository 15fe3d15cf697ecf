//! Writes a session to one file, which resumes on another machine.
//!
//! The file is a magic line, a version, and then length-prefixed records, of which the last is a
//! digest of all the bytes before it. It can be written and read as a stream, and unlike an
//! archive it has no way to express a link, a device or a mode.

use std::path::Path;

use prost::Message;
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::sync::mpsc;

use super::Sessions;
use super::handle::SessionHandle;
use crate::blocking::blocking;
use crate::history::checkpoint::Checkpoint;
use crate::history::memory;
use crate::journal::{Conversation, Cost, Page, Row};
use crate::request::{Options, Refusal, not_found};

pub const MAGIC: &[u8; 13] = b"cavvy-export\n";
pub const VERSION: u32 = 1;
/// This leaves room for what is added to an event, within a gRPC client's 4 MiB.
pub const MAX_RECORD: usize = (4 << 20) - 4096;
pub const MAX_FILE: u64 = 4 << 30;
/// The size of a piece of the stream, and of a piece of a conversation's file.
const PIECE: usize = 256 << 10;

/// One length-prefixed record of an export file.
#[derive(Clone, PartialEq, Message)]
pub struct ExportRecord {
    #[prost(oneof = "Part", tags = "1, 2, 3, 7, 4, 5, 6")]
    pub part: Option<Part>,
}

/// The records, in the order in which their kinds appear.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Part {
    /// A [`Manifest`] as JSON.
    #[prost(string, tag = "1")]
    Manifest(String),
    #[prost(message, tag = "2")]
    Row(Row),
    #[prost(message, tag = "3")]
    Page(Page),
    /// One of the session's memos as JSON.
    #[prost(string, tag = "7")]
    Memo(String),
    /// Begins a file of the conversation, by its relative path.
    #[prost(bytes, tag = "4")]
    File(Vec<u8>),
    /// More of that file.
    #[prost(bytes, tag = "5")]
    Data(Vec<u8>),
    /// BLAKE3 of everything before this record.
    #[prost(bytes, tag = "6")]
    Digest(Vec<u8>),
}

/// The first record of an export: the session's options and metadata, as JSON.
#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub options: Options,
    pub first_path: String,
    pub title: String,
    pub conversation: Option<Conversation>,
    pub cost: Cost,
}

impl Sessions {
    /// The pieces of the file. If the last is an error, the file is not whole.
    pub async fn export(
        &self,
        name: &str,
    ) -> Result<mpsc::Receiver<Result<Vec<u8>, Refusal>>, Refusal> {
        let handle = self.handle(name).await?;
        let checkpoint = handle.checkpoint().await?;
        let (pieces, stream) = mpsc::channel(2);
        let sessions = self.clone();
        tokio::spawn(async move {
            let mut out = Writer::new(pieces);
            if let Err(refusal) = sessions.write(&mut out, &handle, &checkpoint).await {
                let _ = out.pieces.send(Err(refusal)).await;
            }
        });
        Ok(stream)
    }

    async fn write(
        &self,
        out: &mut Writer,
        handle: &SessionHandle,
        checkpoint: &Checkpoint,
    ) -> Result<(), Refusal> {
        let (journal, record) = (self.journal(), handle.record());
        let manifest = Manifest {
            options: without_values(record.options),
            first_path: record.first_path,
            title: record.title,
            conversation: checkpoint.conversation.clone(),
            cost: checkpoint.cost,
        };
        out.put(Part::Manifest(serde_json::to_string(&manifest).map_err(Refusal::storage)?))
            .await?;

        let mut next = 1;
        while next <= checkpoint.last_seq {
            let rows = journal.rows(record.id.clone(), next).await?;
            next = rows.last().ok_or_else(|| not_found(&record.id))?.seq + 1;
            for row in rows.into_iter().filter(|row| row.seq <= checkpoint.last_seq) {
                out.put(Part::Row(row)).await?;
            }
        }
        let mut place = (0, 0);
        while let Some(page) = journal.page_from(record.id.clone(), place.0, place.1).await?
            && page.turn <= checkpoint.turns
        {
            place = (page.turn, page.number.saturating_add(1));
            out.put(Part::Page(page)).await?;
        }
        let mut reader = memory::Reader::new(journal, &record.id);
        while let Some(memos) = reader.inherited().await? {
            for memo in memos {
                out.put(Part::Memo(serde_json::to_string(&memo).map_err(Refusal::storage)?))
                    .await?;
            }
        }
        if let Some(folder) = checkpoint.files() {
            out.put_files(folder).await?;
        }
        // The rows of a session that was removed meanwhile may have been incomplete.
        handle.status.borrow().gone.clone().map_or(Ok(()), Err)?;
        out.flush().await?;
        out.put(Part::Digest(out.digest.finalize().as_bytes().to_vec())).await?;
        out.flush().await
    }
}

/// An export is made to be passed on, so it only names the variables.
fn without_values(mut options: Options) -> Options {
    options.env.iter_mut().for_each(|entry| entry.truncate(entry.find('=').unwrap_or(entry.len())));
    for agent in &mut options.agents {
        agent.options = without_values(std::mem::take(&mut agent.options));
    }
    options
}

struct Writer {
    pieces: mpsc::Sender<Result<Vec<u8>, Refusal>>,
    buffer: Vec<u8>,
    digest: blake3::Hasher,
    length: u64,
}

impl Writer {
    fn new(pieces: mpsc::Sender<Result<Vec<u8>, Refusal>>) -> Self {
        let buffer = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        Self { pieces, length: buffer.len() as u64, buffer, digest: blake3::Hasher::new() }
    }

    async fn put(&mut self, part: Part) -> Result<(), Refusal> {
        let entry = ExportRecord { part: Some(part) }.encode_to_vec();
        self.length += (size_of::<u32>() + entry.len()) as u64;
        if entry.len() > MAX_RECORD || self.length > MAX_FILE {
            return Err(Refusal::invalid(
                "the session is too large to import again, with over 4 GiB or a record of 4 MiB; \
                 `cavvy log --json` saves its events",
            ));
        }
        self.buffer.extend((entry.len() as u32).to_le_bytes());
        self.buffer.extend(entry);
        if self.buffer.len() >= PIECE { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> Result<(), Refusal> {
        self.digest.update(&self.buffer);
        for piece in std::mem::take(&mut self.buffer).chunks(4 * PIECE) {
            self.pieces
                .send(Ok(piece.into()))
                .await
                .map_err(|_| Refusal::invalid("the client left"))?;
        }
        Ok(())
    }

    async fn put_files(&mut self, folder: &Path) -> Result<(), Refusal> {
        let unreadable = |error| Refusal::storage(format!("cannot read the conversation: {error}"));
        let root = folder.to_owned();
        let files = blocking(move || crate::dir_tree::files(&root).collect::<Result<Vec<_>, _>>())
            .await
            .map_err(unreadable)?;
        for (name, _) in files {
            self.put(Part::File(name.as_os_str().as_encoded_bytes().into())).await?;
            let mut file = tokio::fs::File::open(folder.join(name)).await.map_err(unreadable)?;
            loop {
                let mut data = Vec::with_capacity(PIECE);
                if file.read_buf(&mut data).await.map_err(unreadable)? == 0 {
                    break;
                }
                self.put(Part::Data(data)).await?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn nothing_is_written_that_is_too_large_to_import() {
        let fits = async |length, data| {
            let (pieces, _stream) = mpsc::channel(8);
            Writer { length, ..Writer::new(pieces) }.put(Part::Data(vec![0; data])).await.is_ok()
        };
        // A record has a tag and a length, and its own length before it.
        assert!(fits(0, MAX_RECORD - 5).await && !fits(0, MAX_RECORD - 4).await);
        assert!(fits((4 << 30) - 6, 0).await && !fits((4 << 30) - 5, 0).await);
    }
}
