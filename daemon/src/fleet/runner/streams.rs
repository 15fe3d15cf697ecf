//! What flows to the hub during a turn: its events, and a command's input and output.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cavvy_link::{EventBatch, EventsRequest, Nothing, SessionRef, TerminalInput};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{AttachRequest, Output, Phase};
use futures_util::{Stream, StreamExt, stream};
use prost::Message;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::Runner;
use crate::harness::command::CallerStreams;
use crate::lock::lock;
use crate::request::backend::{self, Backend};
use crate::request::{Reason, Refusal};
use crate::session::cursor::Cursor;

/// A batch ends with the first event that passes this.
const BATCH_BYTES: usize = 128 << 10;
/// A command whose terminal is not claimed in this time goes on with no input.
const CLAIM_LIMIT: Duration = Duration::from_secs(10);
/// How long a client gets to come back after the link has.
const RECONNECT_LIMIT: Duration = Duration::from_secs(15);
/// The end of a link is seen a moment after its calls are dropped.
const LINK_END_DELAY: Duration = Duration::from_millis(200);

/// The input and output of commands that have begun, until the hub claims them.
#[derive(Default)]
pub struct UnclaimedTerminals(Arc<Mutex<HashMap<(String, u32), CallerStreams>>>);

impl UnclaimedTerminals {
    pub fn insert(&self, session_ref: &SessionRef, terminal: CallerStreams) {
        let (terminals, session_ref) = (Self(self.0.clone()), session_ref.clone());
        let key = (session_ref.local.clone(), session_ref.turn);
        lock(&self.0).insert(key, terminal);
        tokio::spawn(async move {
            sleep(CLAIM_LIMIT).await;
            terminals.take(session_ref);
        });
    }

    fn take(&self, session_ref: SessionRef) -> Option<CallerStreams> {
        lock(&self.0).remove(&(session_ref.local, session_ref.turn))
    }

    pub fn claim(
        &self,
        session_ref: SessionRef,
        input: Streaming<TerminalInput>,
    ) -> Result<impl Stream<Item = Output> + use<>, Refusal> {
        let streams = self
            .take(session_ref)
            .ok_or_else(|| Refusal::new(Reason::NotPending, "no terminal waits"))?;
        let convert = |TerminalInput { stdin, resize, .. }| {
            resize.map_or(backend::TerminalInput::Bytes(stdin), backend::TerminalInput::Resize)
        };
        let input = input.scan((), move |(), piece| std::future::ready(piece.ok().map(convert)));
        Ok(streams.feed(input.boxed()).into_stream())
    }
}

impl Runner {
    pub(super) async fn events(
        self: Arc<Self>,
        request: EventsRequest,
    ) -> Result<impl Stream<Item = Result<EventBatch, Refusal>>, Refusal> {
        let SessionRef { local, turn, .. } = request.session_ref.unwrap_or_default();
        drop(self.lock_session(&local).await);
        self.hub_sessions.check(&local).await?;
        let from_seq = request.after.saturating_add(1);
        let wanted = AttachRequest { from_seq, turn, ..AttachRequest::default() };
        let cursor = self.sessions.cursor(&local, &wanted).await?;
        Ok(stream::try_unfold((self, cursor), |(runner, mut cursor)| async {
            let batch = runner.batch(&mut cursor).await?;
            Ok((!batch.events.is_empty()).then_some((batch, (runner, cursor))))
        }))
    }

    async fn batch(&self, cursor: &mut Cursor) -> Result<EventBatch, Refusal> {
        let (mut batch, mut bytes) = (EventBatch::default(), 0);
        while let Some(mut event) = cursor.next().await? {
            match &mut event.kind {
                // A reply that is being held must not be stored, and the hub stores all of this.
                Some(Kind::Approval(ask)) if ask.phase() == Phase::Output => ask.preview.clear(),
                Some(Kind::Done(_)) => {
                    batch.session = Some(self.sessions.get_session(event.session.clone()).await?);
                }
                _ => {}
            }
            event.session.clear();
            bytes += event.encoded_len();
            batch.events.push(event);
            if bytes > BATCH_BYTES || !cursor.is_behind() {
                break;
            }
        }
        Ok(batch)
    }

    /// Counts as a client that replies to the session's requests, while the stream is held. If it
    /// ends because the link has, the requests wait for the next link.
    pub(super) fn serve(self: Arc<Self>, local: &str) -> impl Stream<Item = Nothing> + use<> {
        let serving = self.sessions.pending().serve(local);
        let (dropped, is_linked) = (CancellationToken::new(), self.is_linked.subscribe());
        let guard = dropped.clone().drop_guard();
        tokio::spawn(async move {
            dropped.cancelled().await;
            reconnect_grace(is_linked).await;
            drop(serving);
        });
        stream::pending().map(move |nothing| {
            let _lives_with_the_stream = &guard;
            nothing
        })
    }
}

/// Ends when a client whose stream has just ended counts as gone.
async fn reconnect_grace(mut is_linked: watch::Receiver<bool>) {
    sleep(LINK_END_DELAY).await;
    if is_linked.has_changed().unwrap_or(false) {
        let _ = is_linked.wait_for(|is_linked| *is_linked).await;
        sleep(RECONNECT_LIMIT).await;
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use tokio::time::timeout;

    use super::*;
    use crate::testing::given_up_at;

    #[tokio::test(start_paused = true)]
    async fn a_client_has_15_seconds_from_the_links_return() {
        let is_linked = watch::Sender::new(true);
        given_up_at(LINK_END_DELAY, reconnect_grace(is_linked.subscribe())).await;

        let mut waiting = pin!(reconnect_grace(is_linked.subscribe()));
        is_linked.send_replace(false);
        assert!(timeout(Duration::from_secs(3600), &mut waiting).await.is_err());
        is_linked.send_replace(true);
        given_up_at(Duration::from_secs(15), waiting).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_terminal_waits_10_seconds_to_be_claimed() {
        for (pause, is_there) in [(9_999, true), (10_001, false)] {
            let (terminals, session_ref) = (UnclaimedTerminals::default(), SessionRef::default());
            terminals.insert(&session_ref, crate::harness::command::connection(None).0);
            sleep(Duration::from_millis(pause)).await;
            assert_eq!(terminals.take(session_ref).is_some(), is_there);
        }
    }
}
