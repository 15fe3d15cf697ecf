//! A hub's store of chunks, in two JetStream streams with one subject for each chunk.
//!
//! One stream has the bytes. The other has a small mark, which is written after them, tells that they are there, and
//! is written again when they are used. A sweep first withdraws the mark, on condition that nobody has renewed it,
//! and then deletes the bytes by their sequence number. So it loses to any use, and cannot take what was put again.
//! Every read goes to the stream's leader.
//!
//! Namespaces share the streams, and see nothing of each other's chunks.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::{Config, DiscardPolicy, LastRawMessageErrorKind, Stream};
use async_nats::jetstream::{Context, ErrorCode};
use bytes::Bytes;
use cavvy_snapshot::{Error, Name, Store, name_all, verified};
use futures_util::stream::{self, StreamExt, TryStreamExt};
use tokio::sync::Semaphore;

/// A use renews a mark only if it is older than this.
const RENEW_AFTER: Duration = Duration::from_secs(12 * 3600);
const REQUESTS_PER_CALL: usize = 64;
/// NATS drops a connection that has 64 MB waiting for it.
const READS_UNDER_WAY: usize = 32;
const MARK_FORMAT: u8 = 1;
/// How often a mark is read again when someone else has just written it.
const ATTEMPTS: usize = 8;

/// The chunks of one namespace. Clones share their limits.
#[derive(Clone)]
pub struct ChunkStore {
    chunks: Arc<KeyedStream>,
    marks: Arc<KeyedStream>,
    reads: Arc<Semaphore>,
    /// All hubs that share the streams must agree on this.
    renew_after: Duration,
    /// The hash of the namespace. The unnamed one has none.
    namespace: Option<Name>,
}

struct Mark {
    revision: u64,
    written: SystemTime,
    /// The sequence number of the bytes, unless the mark has been withdrawn.
    chunk: Option<u64>,
}

impl ChunkStore {
    /// Opens the streams, and makes them if they are not there.
    pub async fn open(context: Context, replicas: usize) -> Result<ChunkStore, Error> {
        Ok(ChunkStore {
            chunks: KeyedStream::open(&context, "chunks", replicas).await?.into(),
            marks: KeyedStream::open(&context, "chunk_marks", replicas).await?.into(),
            reads: Semaphore::new(READS_UNDER_WAY).into(),
            renew_after: RENEW_AFTER,
            namespace: None,
        })
    }

    /// The store of one namespace. The empty name is that of the store that [`Self::open`] gives.
    pub fn in_namespace(&self, namespace: &str) -> ChunkStore {
        let namespace = (!namespace.is_empty()).then(|| Name::of(namespace.as_bytes()));
        ChunkStore { namespace, ..self.clone() }
    }

    /// What a chunk is stored under: its name, XORed with the namespace's hash. Both are BLAKE3
    /// hashes, so no one can choose a chunk whose key is that of another namespace's.
    fn key(&self, name: Name) -> Name {
        let Some(namespace) = self.namespace else { return name };
        let pairs = name.as_bytes().iter().zip(namespace.as_bytes());
        let key: Vec<u8> = pairs.map(|(left, right)| left ^ right).collect();
        Name::try_from(&key[..]).expect("it is as long as a name")
    }

    /// Removes the chunks that no `live` root reaches and that were not put or found by `missing` for `older_than`,
    /// and counts them. A chunk may stay for 12 hours more. It covers all namespaces, and each root comes with its own.
    pub async fn sweep(
        &self,
        live: Vec<(String, Name)>,
        older_than: Duration,
    ) -> Result<u64, Error> {
        let (began, mut reached) = (SystemTime::now(), HashSet::new());
        for (namespace, root) in live.into_iter().collect::<HashSet<_>>() {
            let store = self.in_namespace(&namespace);
            match cavvy_snapshot::names(root, &store).await {
                Ok(names) => reached.extend(names.into_iter().map(|name| store.key(name))),
                Err(error @ (Error::NotFound(_) | Error::Damaged(_) | Error::Malformed(_))) => {
                    tracing::warn!(%root, %error, "a tree or blob that is in use cannot be read");
                }
                Err(error) => return Err(error),
            }
        }
        // Ages count from the start, when `live` was true.
        let Some(cutoff) = began.checked_sub(older_than.saturating_add(self.renew_after)) else {
            return Ok(0);
        };
        let mut removed = 0;
        for shard in 0..16 {
            let mut names = self.chunks.names(shard).await?;
            names.retain(|name| !reached.contains(name));
            let mut removals = stream::iter(names)
                .map(|name| self.remove(name, cutoff))
                .buffer_unordered(REQUESTS_PER_CALL / 8)
                .boxed();
            while let Some(was_removed) = removals.try_next().await? {
                removed += u64::from(was_removed);
            }
        }
        Ok(removed)
    }

    /// The size of both streams, on one replica.
    pub async fn bytes(&self) -> Result<u64, Error> {
        let mut bytes = 0;
        for keyed in [&self.chunks, &self.marks] {
            bytes += keyed.stream.get_info().await.map_err(unreachable)?.state.bytes;
        }
        Ok(bytes)
    }

    async fn remove(&self, name: Name, cutoff: SystemTime) -> Result<bool, Error> {
        let (withdrawal, chunk) = match self.mark(name).await? {
            Some(Mark { revision, written, chunk: Some(chunk) }) => {
                if written >= cutoff {
                    return Ok(false);
                }
                let withdrawal = self.marks.write(name, encode(None), Some(revision)).await?;
                if withdrawal.is_none() {
                    return Ok(false);
                }
                (withdrawal, chunk)
            }
            // A put or a sweep is under way, or was interrupted.
            unmarked => match self.read(name).await? {
                Some(chunk) if SystemTime::from(chunk.time) < cutoff => {
                    (unmarked.map(|mark| mark.revision), chunk.sequence)
                }
                Some(_) | None => return Ok(false),
            },
        };
        let was_there = self.chunks.delete(chunk).await?;
        if let Some(withdrawal) = withdrawal {
            self.marks.delete(withdrawal).await?;
        }
        Ok(was_there)
    }

    /// Records a use, and says whether the chunk is there.
    async fn touch(&self, name: Name) -> Result<bool, Error> {
        for _ in 0..ATTEMPTS {
            let Some(Mark { revision, written, chunk: chunk @ Some(_) }) = self.mark(name).await?
            else {
                return Ok(false);
            };
            if written.elapsed().unwrap_or_default() < self.renew_after
                || self.marks.write(name, encode(chunk), Some(revision)).await?.is_some()
            {
                return Ok(true);
            }
        }
        // To send it again is always safe.
        Ok(false)
    }

    async fn mark(&self, name: Name) -> Result<Option<Mark>, Error> {
        let Some(message) = self.marks.read(name).await? else { return Ok(None) };
        let chunk = match &message.payload[..] {
            [MARK_FORMAT, rest @ ..] => rest.try_into().ok().map(u64::from_be_bytes),
            [format, ..] => return Err(Error::NewerFormat(*format)),
            [] => None,
        };
        Ok(Some(Mark { revision: message.sequence, written: message.time.into(), chunk }))
    }

    /// A task of its own holds the permit, so a caller who stops reading does not hold up the others.
    async fn read(&self, name: Name) -> Result<Option<StreamMessage>, Error> {
        let (chunks, reads) = (Arc::clone(&self.chunks), Arc::clone(&self.reads));
        let mut task = tokio::task::JoinSet::new();
        task.spawn(async move {
            let _permit = reads.acquire().await;
            chunks.read(name).await
        });
        task.join_next().await.and_then(Result::ok).ok_or(Error::Stopped)?
    }

    async fn put_one(&self, name: Name, chunk: Bytes) -> Result<(), Error> {
        let sequence = self.chunks.write(name, chunk, None).await?;
        self.marks.write(name, encode(sequence), None).await.map(drop)
    }
}

impl Store for ChunkStore {
    async fn missing(&self, names: &[Name]) -> Result<Vec<Name>, Error> {
        let look = |name| async move { Ok::<_, Error>((name, self.touch(self.key(name)).await?)) };
        let looks =
            stream::iter(names.iter().copied()).map(look).buffered(REQUESTS_PER_CALL).boxed();
        let found: Vec<_> = looks.try_collect().await?;
        Ok(found.into_iter().filter(|(_, is_there)| !is_there).map(|(name, _)| name).collect())
    }

    async fn put(&self, chunks: Vec<Bytes>) -> Result<(), Error> {
        let puts = stream::iter(name_all(chunks)?)
            .map(|(name, chunk)| self.put_one(self.key(name), chunk));
        puts.buffer_unordered(REQUESTS_PER_CALL).boxed().try_collect().await
    }

    async fn get(&self, name: Name) -> Result<Bytes, Error> {
        let message = self.read(self.key(name)).await?.ok_or(Error::NotFound(name));
        let chunk = message.and_then(|message| verified(name, message.payload));
        // Otherwise `missing` would never ask for it again.
        if chunk.is_err()
            && let Some(mark) = self.mark(self.key(name)).await?
        {
            self.marks.delete(mark.revision).await?;
        }
        chunk
    }
}

/// A stream that keeps the last message for each name.
struct KeyedStream {
    context: Context,
    stream: Stream,
    prefix: String,
}

impl KeyedStream {
    async fn open(context: &Context, word: &str, replicas: usize) -> Result<KeyedStream, Error> {
        let prefix = format!("cavvy.{word}");
        let config = Config {
            name: format!("cavvy_{word}"),
            subjects: vec![format!("{prefix}.*.*")],
            max_messages_per_subject: 1,
            discard: DiscardPolicy::New,
            num_replicas: replicas,
            ..Config::default()
        };
        let stream = context.get_or_create_stream(config).await.map_err(unreachable)?;
        Ok(KeyedStream { context: context.clone(), stream, prefix })
    }

    /// The first digit is a token of its own, so that the names can be listed in parts.
    fn subject(&self, name: Name) -> String {
        format!("{}.{:x}.{name}", self.prefix, name.as_bytes()[0] >> 4)
    }

    async fn names(&self, shard: u8) -> Result<Vec<Name>, Error> {
        let filter = format!("{}.{shard:x}.*", self.prefix);
        let mut subjects = self.stream.info_with_subjects(filter).await.map_err(unreachable)?;
        let mut names = Vec::new();
        while let Some((subject, _)) = subjects.try_next().await.map_err(unreachable)? {
            names.extend(subject.rsplit('.').next().and_then(|name| name.parse::<Name>().ok()));
        }
        Ok(names)
    }

    async fn read(&self, name: Name) -> Result<Option<StreamMessage>, Error> {
        match self.stream.get_last_raw_message_by_subject(&self.subject(name)).await {
            Ok(message) => Ok(Some(message)),
            Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(unreachable(error)),
        }
    }

    /// The new sequence number, or nothing if the message that it is `replacing` is no longer the last.
    async fn write(
        &self,
        name: Name,
        payload: Bytes,
        replacing: Option<u64>,
    ) -> Result<Option<u64>, Error> {
        let mut message = PublishMessage::build().payload(payload);
        if let Some(sequence) = replacing {
            message = message.expected_last_subject_sequence(sequence);
        }
        let sent = self.context.send_publish(self.subject(name), message).await;
        match sent.map_err(unreachable)?.await {
            Ok(ack) => Ok(Some(ack.sequence)),
            Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(None),
            Err(error) => Err(unreachable(error)),
        }
    }

    /// Says whether the message was there.
    async fn delete(&self, sequence: u64) -> Result<bool, Error> {
        let subject = format!("STREAM.MSG.DELETE.{}", self.stream.cached_info().config.name);
        let request = serde_json::json!({ "seq": sequence, "no_erase": true });
        let gone = [ErrorCode::SEQUENCE_NOT_FOUND, ErrorCode::STREAM_MESSAGE_DELETE_FAILED];
        match self.context.request(subject, &request).await.map_err(unreachable)? {
            Response::<serde_json::Value>::Ok(_) => Ok(true),
            Response::Err { error } if gone.contains(&error.error_code()) => Ok(false),
            Response::Err { error } => Err(unreachable(error)),
        }
    }
}

fn encode(chunk: Option<u64>) -> Bytes {
    [MARK_FORMAT].into_iter().chain(chunk.into_iter().flat_map(u64::to_be_bytes)).collect()
}

fn unreachable(cause: impl Display) -> Error {
    Error::Unreachable(format!("NATS: {cause}"))
}

#[cfg(test)]
mod tests;
