//! The hub's JetStream streams, used as registers and as logs.
//!
//! Every write names the message that it follows in its subject, and every read asks the stream's
//! leader. So hubs need no lock, and one that is stale or cut off can only fail.

use std::time::Duration;

use async_nats::jetstream::Context;
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::{self, LastRawMessageErrorKind, Stream};
use bytes::Bytes;
use tokio::time::{Instant, sleep};

use crate::request::{Reason, Refusal};

/// How long an operation is tried. That covers the election of a new leader.
const RETRY_LIMIT: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A stored message. Its revision is its number in the stream, and 0 stands for none.
#[derive(Debug, Clone, Default)]
pub struct StoredMessage {
    pub subject: String,
    pub revision: u64,
    pub bytes: Bytes,
}

/// One JetStream stream, with compare-and-swap on each subject.
#[derive(Clone)]
pub struct StreamStore {
    context: Context,
    stream: Stream<()>,
    prefix: &'static str,
    pub replicas: usize,
}

impl StreamStore {
    /// With `latest_only`, a subject keeps one message.
    pub async fn open(
        context: Context,
        name: &str,
        prefix: &'static str,
        latest_only: bool,
        replicas: usize,
    ) -> Result<Self, Refusal> {
        let config = stream::Config {
            name: name.into(),
            max_messages_per_subject: if latest_only { 1 } else { -1 },
            num_replicas: replicas,
            ..Default::default()
        };
        Self::open_with(context, prefix, config).await
    }

    /// Opens a stream whose subjects are those that begin with `prefix`.
    pub async fn open_with(
        context: Context,
        prefix: &'static str,
        config: stream::Config,
    ) -> Result<Self, Refusal> {
        let config = stream::Config { subjects: vec![format!("{prefix}>")], ..config };
        with_retries(|| context.get_or_create_stream(config.clone())).await?;
        let stream = context.get_stream_no_info(&config.name).await.map_err(unreachable)?;
        Ok(Self { context, stream, prefix, replicas: config.num_replicas })
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    /// The number of the stream's last message.
    pub async fn end(&self) -> Result<u64, Refusal> {
        Ok(with_retries(|| self.stream.get_info()).await?.state.last_sequence)
    }

    /// The stream's size, on one replica.
    pub async fn bytes(&self) -> Result<u64, Refusal> {
        Ok(with_retries(|| self.stream.get_info()).await?.state.bytes)
    }

    pub async fn last(&self, subject: &str) -> Result<StoredMessage, Refusal> {
        with_retries(|| self.read(subject, None)).await.map(Option::unwrap_or_default)
    }

    /// The first message after a revision whose subject matches.
    pub async fn next(&self, subjects: &str, after: u64) -> Result<Option<StoredMessage>, Refusal> {
        with_retries(|| self.read(subjects, Some(after))).await
    }

    /// As [`Self::next`], with one attempt.
    pub async fn try_next(
        &self,
        subjects: &str,
        after: u64,
    ) -> Result<Option<StoredMessage>, Refusal> {
        self.read(subjects, Some(after)).await.map_err(unreachable)
    }

    async fn read(
        &self,
        subject: &str,
        after: Option<u64>,
    ) -> Result<Option<StoredMessage>, String> {
        let (subject, request) =
            (format!("{}{subject}", self.prefix), self.stream.raw_message_builder());
        let request = match after {
            Some(after) => request.sequence(after + 1).next_by_subject(subject),
            None => request.last_by_subject(subject),
        };
        match request.send().await {
            Ok(message) => Ok(Some(StoredMessage {
                subject: message.subject.trim_start_matches(self.prefix).into(),
                revision: message.sequence,
                bytes: message.payload,
            })),
            Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => Ok(None),
            Err(error) => Err(error.to_string()),
        }
    }

    /// Adds a message if `after` is still the subject's last, and gives its revision.
    ///
    /// After `None` or an error, the message may still have been stored, so read again.
    pub async fn append(
        &self,
        subject: &str,
        after: u64,
        bytes: Bytes,
    ) -> Result<Option<u64>, Refusal> {
        let (mut attempts, whole) = (0, format!("{}{subject}", self.prefix));
        let attempt = || {
            attempts += 1;
            let message = PublishMessage::build().payload(bytes.clone());
            let sent = self
                .context
                .send_publish(whole.clone(), message.expected_last_subject_sequence(after));
            async {
                match async { sent.await?.await }.await {
                    Ok(ack) => Ok(Some(ack.sequence)),
                    Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => Ok(None),
                    Err(error) => Err(error),
                }
            }
        };
        match with_retries(attempt).await? {
            // The conflict may be with an earlier attempt, which was stored but not acknowledged.
            None if attempts > 1 => {
                let last = self.last(subject).await?;
                Ok((last.bytes == bytes && last.revision > after).then_some(last.revision))
            }
            outcome => Ok(outcome),
        }
    }

    /// Removes the matching messages up to a revision.
    pub async fn purge(&self, subjects: &str, through: u64) -> Result<(), Refusal> {
        let subjects = format!("{}{subjects}", self.prefix);
        let purge = || self.stream.purge().filter(&subjects).sequence(through + 1).into_future();
        with_retries(purge).await.map(drop)
    }
}

pub async fn with_retries<T, E: ToString, F: Future<Output = Result<T, E>>>(
    mut attempt: impl FnMut() -> F,
) -> Result<T, Refusal> {
    let deadline = Instant::now() + RETRY_LIMIT;
    loop {
        match attempt().await.map_err(unreachable) {
            Err(_) if Instant::now() < deadline => sleep(RETRY_PAUSE).await,
            outcome => return outcome,
        }
    }
}

fn unreachable(error: impl ToString) -> Refusal {
    let message = format!("JetStream does not answer ({}); try again", error.to_string());
    Refusal::new(Reason::Unreachable, message)
}

pub fn decode<T: prost::Message + Default>(stored: &StoredMessage) -> Result<T, Refusal> {
    T::decode(stored.bytes.clone()).map_err(|error| {
        Refusal::storage(format!("{} in JetStream is damaged: {error}", stored.subject))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn jetstream_is_tried_for_20_seconds() {
        for (outage, expected) in [(19_999, Ok(())), (20_001, Err(Reason::Unreachable))] {
            let back = Instant::now() + Duration::from_millis(outage);
            let attempt = || async move { (Instant::now() >= back).then_some(()).ok_or("silence") };
            assert_eq!(with_retries(attempt).await.map_err(|refusal| refusal.reason), expected);
        }
    }
}
