//! The changes to files and folders, with no agent, as a stream that outlives a restart of the daemon.

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tonic::Streaming;

use crate::v1::{Event, WatchRequest};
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
            // An older daemon gives no cursors, and the changes in between would be missing.
            if self.rest.since.is_empty() {
                return Err(error);
            }
            let (client, rest) = (&self.client, &self.rest);
            let call = || async move { client.api().watch(rest.clone()).await };
            self.stream = client.call_again(error, call).await?;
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
}
