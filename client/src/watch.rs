//! The changes to files and folders, with no agent, as a stream that outlives a restart of the daemon.

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tokio::time::{Instant, sleep};
use tonic::Streaming;

use crate::error::RECONNECT_PAUSE;
use crate::events::is_transient;
use crate::v1::{Event, Reason, WatchRequest};
use crate::{Client, Error};

impl Client {
    /// Streams the changes to files and folders, from the notice `watching` on, until the stream is
    /// dropped. Each event has a cursor for `WatchRequest::since`.
    ///
    /// It ends only with an error. If the connection breaks, it reconnects as [`crate::Events`] does.
    /// Then `watching` comes again, followed by what changed meanwhile or by the notice `must_rescan`.
    pub async fn watch(
        &self,
        request: WatchRequest,
    ) -> Result<BoxStream<'static, Result<Event, Error>>, Error> {
        let stream = self.api().watch(request.clone()).await?.into_inner();
        let watch = Watch { client: self.clone(), stream, rest: request, seq: 0 };
        let next = |mut watch: Watch| async { Ok(Some((watch.next().await?, watch))) };
        Ok(stream::try_unfold(watch, next).boxed())
    }
}

struct Watch {
    client: Client,
    stream: Streaming<Event>,
    /// The request for the changes that have not been given yet.
    rest: WatchRequest,
    seq: u64,
}

impl Watch {
    async fn next(&mut self) -> Result<Event, Error> {
        loop {
            let error = match self.stream.message().await {
                Ok(Some(event)) => return self.pass(event),
                Ok(None) => Error::Disconnected("the daemon ended the watch".into()),
                Err(status) => status.into(),
            };
            if !is_transient(&error) || self.rest.since.is_empty() {
                return Err(error);
            }
            self.reconnect(error).await?;
        }
    }

    fn pass(&mut self, event: Event) -> Result<Event, Error> {
        let WatchRequest { since, paths, debounce, skip_ignored, .. } = &self.rest;
        let needs_more =
            !since.is_empty() || !paths.is_empty() || debounce.is_some() || *skip_ignored;
        if event.cursor.is_empty() && needs_more {
            return Err(Error::Protocol("its watch is of an older release; upgrade it".into()));
        }
        self.rest.since.clone_from(&event.cursor);
        self.seq += 1;
        Ok(Event { seq: self.seq, ..event })
    }

    /// A call that has reached the daemon has no time limit, since it waits for a whole scan.
    async fn reconnect(&mut self, mut error: Error) -> Result<(), Error> {
        let (began, mut limit, mut may_start) = (Instant::now(), error.retry_limit(), true);
        while began.elapsed() < limit {
            // A daemon that was told to stop stays stopped.
            may_start &= error.reason() != Some(Reason::ShuttingDown);
            sleep(RECONNECT_PAUSE).await;
            let attempt = async {
                if std::mem::take(&mut may_start) {
                    self.client.dialer.reach().await?;
                }
                Ok(self.client.api().watch(self.rest.clone()).await?.into_inner())
            };
            match attempt.await {
                Ok(stream) => {
                    self.stream = stream;
                    return Ok(());
                }
                Err(next)
                    if is_transient(&next) || Error::reason(&next) == Some(Reason::NoRunner) =>
                {
                    error = next
                }
                Err(next) => return Err(next),
            }
            limit = limit.max(error.retry_limit());
        }
        Err(match error {
            Error::Disconnected(_) => error,
            other => Error::Disconnected(other.to_string()),
        })
    }
}
