//! A stream of events that reconnects when its connection breaks.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::time::{Instant, sleep, timeout_at};
use tonic::Streaming;

use crate::error::{RECONNECT_LIMIT, RECONNECT_PAUSE};
use crate::v1::event::Kind;
use crate::v1::{AttachRequest, Event, Follow, ListFilesRequest, Reason};
use crate::{Client, Error};

/// Which events [`Client::attach`] streams.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct AttachOptions(AttachRequest);

impl AttachOptions {
    /// All stored events, and new ones until the running turn ends.
    pub fn new() -> Self {
        Self::default()
    }

    /// Begins with the event that has this sequence number.
    pub fn from_seq(mut self, seq: u64) -> Self {
        self.0.from_seq = seq;
        self
    }

    /// Sets how far the stream goes.
    pub fn follow(mut self, follow: Follow) -> Self {
        self.0.set_follow(follow);
        self
    }

    /// Keeps to the events of one turn.
    pub fn turn(mut self, turn: u32) -> Self {
        self.0.turn = turn;
        self
    }

    /// Tells the daemon that this caller answers `ToolRequest` and `ContinuationRequest` events,
    /// with [`Client::reply`].
    pub fn serve(mut self) -> Self {
        self.0.serve = true;
        self
    }
}

impl Client {
    /// Replays a session's events and follows new ones.
    pub async fn attach(&self, session: &str, options: AttachOptions) -> Result<Events, Error> {
        let request = AttachRequest { session: session.to_owned(), ..options.0 };
        let stream = self.api().attach(request.clone()).await?.into_inner();
        Ok(Events::new(self.clone(), stream, request, StreamEnd::Close))
    }
}

/// A session's events, each once and in order.
///
/// A `Done` event holds all its files, however many pages they took. If the connection breaks,
/// the stream reconnects for up to ten seconds, or a minute if a hub says `Unreachable`, and goes
/// on after the last event that it gave. A client that may start a daemon starts one again,
/// which ends a running turn as interrupted.
pub struct Events(BoxStream<'static, Result<Event, Error>>);

impl Events {
    /// `rest` is the request that would stream the same events as `stream`.
    pub(crate) fn new(
        client: Client,
        stream: Streaming<Event>,
        rest: AttachRequest,
        end: StreamEnd,
    ) -> Self {
        let cursor = Cursor { client, stream: Some(stream), rest, end, has_live_output: false };
        let events = stream::try_unfold(cursor, |mut cursor| async move {
            Ok(cursor.next().await?.map(|event| (event, cursor)))
        });
        Self(events.fuse().boxed())
    }

    /// The next event, or `None` at the end. Dropping the future loses no event.
    pub async fn next(&mut self) -> Result<Option<Event>, Error> {
        self.0.try_next().await
    }
}

impl Stream for Events {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

impl std::fmt::Debug for Events {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Events").finish_non_exhaustive()
    }
}

/// A position in a session's events, and the stream that goes on from there.
struct Cursor {
    client: Client,
    /// Absent after the end, and while reconnecting.
    stream: Option<Streaming<Event>>,
    /// The request for the events that have not been given yet.
    rest: AttachRequest,
    end: StreamEnd,
    /// Whether a terminal's output has come apart from the journal.
    has_live_output: bool,
}

/// What ends a stream of events.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum StreamEnd {
    /// A `Done` event. A stream that closes before it has broken.
    Done,
    /// The daemon closes it.
    Close,
}

/// A period without a working stream, and until when to try again.
struct Outage {
    began: Instant,
    deadline: Instant,
    may_start: bool,
}

impl Cursor {
    async fn next(&mut self) -> Result<Option<Event>, Error> {
        let mut outage = None;
        loop {
            let began = Instant::now();
            let error = match self.read().await {
                Err(error) if is_transient(&error) => error,
                other => return other,
            };
            // If the stream stayed open for long, even with no event, this break is a new outage.
            if began.elapsed() > RECONNECT_LIMIT {
                outage = None;
            }
            let outage = outage.get_or_insert_with(|| Outage {
                began: Instant::now(),
                deadline: Instant::now(),
                may_start: true,
            });
            self.reconnect(error, outage).await?;
        }
    }

    async fn read(&mut self) -> Result<Option<Event>, Error> {
        let Some(stream) = &mut self.stream else { return Ok(None) };
        let Some(mut event) = stream.message().await? else {
            if self.end == StreamEnd::Done {
                return Err(Error::Disconnected("the stream ended before the turn did".into()));
            }
            return Ok(None);
        };
        if let Some(Kind::Done(done)) = &mut event.kind {
            while !done.next_files_page.is_empty() {
                let (session, page) = (event.session.clone(), done.next_files_page.clone());
                let request = ListFilesRequest { session, turn: event.turn, page };
                let page = self.client.api().list_files(request).await?.into_inner();
                if page.next_page == done.next_files_page {
                    return Err(Error::Protocol("a page of files leads to itself".into()));
                }
                done.files.extend(page.files);
                done.next_files_page = page.next_page;
            }
            if self.end == StreamEnd::Done {
                self.stream = None;
            }
        }
        if let Some(Kind::Output(output)) = &mut event.kind {
            // After a reconnection, the journal's copy would repeat it.
            if self.has_live_output && event.seq > 0 {
                *output = Default::default();
            }
            self.has_live_output |= event.seq == 0;
        }
        // The position moves only now, so a break between two pages replays the whole event.
        self.rest.from_seq = self.rest.from_seq.max(event.seq + 1);
        self.rest.session.clone_from(&event.session);
        Ok(Some(event))
    }

    async fn reconnect(&mut self, mut error: Error, outage: &mut Outage) -> Result<(), Error> {
        self.stream = None;
        loop {
            outage.deadline = outage.deadline.max(outage.began + error.retry_limit());
            if Instant::now() >= outage.deadline {
                break;
            }
            // A daemon that was told to stop stays stopped.
            outage.may_start &= error.reason() != Some(Reason::ShuttingDown);
            sleep(RECONNECT_PAUSE).await;
            let attempt = async {
                if std::mem::take(&mut outage.may_start) {
                    self.client.dialer.reach().await?;
                }
                Ok(self.client.api().attach(self.rest.clone()).await?.into_inner())
            };
            match timeout_at(outage.deadline, attempt).await {
                Ok(Ok(stream)) => {
                    self.stream = Some(stream);
                    return Ok(());
                }
                Ok(Err(next)) if is_transient(&next) => error = next,
                Ok(Err(next)) => return Err(next),
                Err(_) => break,
            }
        }
        Err(match error {
            Error::Disconnected(_) => error,
            other => Error::Disconnected(other.to_string()),
        })
    }
}

pub(crate) fn is_transient(error: &Error) -> bool {
    error.is_transient()
        || matches!(error, Error::NoDaemon { .. } | Error::NoServer { .. })
        || error.reason() == Some(Reason::ShuttingDown)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;
    use crate::fixture::{self, FakeDaemon, OUTAGES};

    #[tokio::test(start_paused = true)]
    async fn a_stream_reconnects_for_10_seconds_or_60_after_unreachable() {
        for (faults, is_outlasted) in OUTAGES {
            let (outage, is_first) = (fixture::Outage::of(faults), AtomicBool::new(true));
            let event = |seq| Ok(Event { seq, ..Event::default() });
            let fake = FakeDaemon::start(move |request: AttachRequest| {
                if is_first.swap(false, Ordering::Relaxed) {
                    return Ok(vec![event(1), event(2), outage.check().and(event(3))]);
                }
                outage.check()?;
                Ok((request.from_seq..=4).map(event).collect())
            });
            let fake = fake.await;
            let events = fake.client.attach("abcd", AttachOptions::new()).await.unwrap();
            let seq = |event: Result<Event, Error>| match event {
                Ok(event) => Some(event.seq),
                Err(Error::Disconnected(_)) => None,
                Err(other) => panic!("{other}"),
            };
            let rest = if is_outlasted { &[Some(3), Some(4)][..] } else { &[None] };
            let expected = [&[Some(1), Some(2)], rest].concat();
            assert_eq!(events.map(seq).collect::<Vec<_>>().await, expected, "{faults:?}");
        }
    }
}
