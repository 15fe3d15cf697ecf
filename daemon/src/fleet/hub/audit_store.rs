//! The fleet's audit trail, as a JetStream stream for each kind of record.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_nats::jetstream::context::Context;
use async_nats::jetstream::message::{PublishMessage, StreamMessage};
use async_nats::jetstream::stream::{Config, RawMessageErrorKind, Stream};
use cavvy_proto::v1::AuditRecord;
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;
use tokio::sync::OnceCell;

use super::Hub;
use super::store::with_retries;
use crate::audit::{Kind, Store};
use crate::request::Refusal;
use crate::request::backend::Items;

const CALLS_AT_ONCE: usize = 64;
/// JetStream takes an age in nanoseconds, and none below its window for duplicates.
const SHORTEST_AGE: Duration = Duration::from_secs(1);
const LONGEST_AGE: Duration = Duration::from_secs(100 * 365 * 86_400);
const DUPLICATE_WINDOW: Duration = Duration::from_secs(600);
/// How far the clock of a NATS server may be behind a hub's.
const CLOCK_SLACK: Duration = Duration::from_secs(300);

/// The streams `cavvy_audit_KIND`. They are made late, so that a hub starts on a full NATS too.
pub struct AuditStore {
    hub: Arc<Hub>,
    streams: [OnceCell<Stream<()>>; 3],
}

impl AuditStore {
    pub fn new(hub: Arc<Hub>) -> Self {
        Self { hub, streams: Default::default() }
    }

    fn context(&self) -> &Context {
        self.hub.state.context()
    }

    async fn stream(&self, kind: Kind) -> Result<&Stream<()>, Refusal> {
        let open = async || {
            let (name, retention) =
                (format!("cavvy_audit_{}", kind.name()), &self.hub.config.retention);
            let max_age = retention.audit_max_age.0.clamp(SHORTEST_AGE, LONGEST_AGE);
            let config = Config {
                name: name.clone(),
                subjects: vec![subject(kind)],
                max_age,
                max_bytes: kind.max_bytes(retention).cast_signed(),
                duplicate_window: DUPLICATE_WINDOW.min(max_age),
                num_replicas: self.hub.state.replicas,
                ..Config::default()
            };
            self.context().create_or_update_stream(config).await.map_err(failed)?;
            self.context().get_stream_no_info(name).await.map_err(failed)
        };
        self.streams[kind as usize].get_or_try_init(open).await
    }
}

#[tonic::async_trait]
impl Store for AuditStore {
    async fn append(&self, kind: Kind, records: &[AuditRecord]) -> Result<(), Refusal> {
        self.stream(kind).await?;
        for some in records.chunks(CALLS_AT_ONCE) {
            let mut acks = Vec::new();
            for record in some {
                // The encoding of a map differs between copies, so the id leaves the details out.
                let time = record.time.unwrap_or_default();
                let id = format!("{} {time} {} {}", self.hub.id, record.action, record.session);
                let message = PublishMessage::build().payload(record.encode_to_vec().into());
                let sent = self.context().send_publish(subject(kind), message.message_id(id));
                acks.push(sent.await.map_err(failed)?);
            }
            for ack in acks {
                ack.await.map_err(failed)?;
            }
        }
        Ok(())
    }

    async fn read(&self, kind: Kind, since: SystemTime) -> Result<Items<AuditRecord>, Refusal> {
        let stream = self.stream(kind).await?.clone();
        let state = with_retries(|| stream.get_info()).await?.state;
        let since = since.checked_sub(CLOCK_SLACK).unwrap_or(since);
        let (mut first, mut after) = (state.first_sequence.max(1), state.last_sequence + 1);
        while first < after {
            let middle = first.midpoint(after);
            match message(stream.clone(), middle).await? {
                Some(stored) if SystemTime::from(stored.time) >= since => after = middle,
                _ => first = middle + 1,
            }
        }
        let messages = stream::iter(first..=state.last_sequence)
            .map(move |sequence| message(stream.clone(), sequence))
            .buffered(CALLS_AT_ONCE);
        let decode = |stored: Option<StreamMessage>| {
            std::future::ready(Ok(stored.and_then(|it| AuditRecord::decode(it.payload).ok())))
        };
        Ok(messages.try_filter_map(decode).boxed())
    }

    /// JetStream does it, once it has been given this hub's limits.
    async fn expire(&self) -> Result<(), Refusal> {
        for kind in Kind::ALL {
            self.stream(kind).await?;
        }
        Ok(())
    }
}

/// Nothing, if it has expired.
async fn message(stream: Stream<()>, sequence: u64) -> Result<Option<StreamMessage>, Refusal> {
    let stream = &stream;
    let get = move || async move {
        match stream.get_raw_message(sequence).await {
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(None),
            found => found.map(Some),
        }
    };
    with_retries(get).await
}

fn subject(kind: Kind) -> String {
    format!("cavvy.audit.{}", kind.name())
}

fn failed(error: impl std::fmt::Display) -> Refusal {
    Refusal::storage(format!("cannot use the audit trail in JetStream: {error}"))
}
