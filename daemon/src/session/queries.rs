//! What clients can read of sessions.

use std::time::{Duration, SystemTime};

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{AttachRequest, ListFilesResponse};
use prost::Message;

use super::Sessions;
use super::cursor::Cursor;
use super::handle::SessionHandle;
use crate::metrics::Load;
use crate::request::backend::Until;
use crate::request::{Refusal, no_turn};

const DEFAULT_PAGE: u32 = 50;
const MAX_PAGE: u32 = 200;

impl Sessions {
    pub fn load(&self) -> Load {
        let taken = |all: u16, free: usize| usize::from(all).saturating_sub(free);
        let limits = &self.config().limits;
        Load {
            queued: taken(limits.max_queued, self.capacity().queued.available_permits()),
            open: taken(limits.max_open, self.capacity().open.available_permits()),
            approvals: self.pending().approvals(None).len(),
        }
    }

    /// How many turns are running.
    pub fn running(&self) -> usize {
        self.config()
            .host
            .max_running
            .get()
            .saturating_sub(self.capacity().running.available_permits())
    }

    /// A cursor over the events that a request asks for. The name in the request is ignored.
    pub async fn cursor(&self, name: &str, request: &AttachRequest) -> Result<Cursor, Refusal> {
        let handle = self.handle(name).await?;
        let status = handle.status.borrow().clone();
        let until = Until::of(request, &handle.id, status.turns, status.finished)?;
        let from = match request.turn {
            0 => request.from_seq,
            turn => request.from_seq.max(self.start_of(&handle, turn).await?),
        };
        Ok(Cursor::new(handle, from, request.turn, until.unwrap_or(Until::Seq(status.last_seq))))
    }

    /// The seq of the turn's first event, or a lower bound for it if the turn has not started.
    pub(super) async fn start_of(&self, handle: &SessionHandle, turn: u32) -> Result<u64, Refusal> {
        let next = handle.status.borrow().last_seq + 1;
        Ok(self.journal().first_seq(handle.id.clone(), turn).await?.unwrap_or(next))
    }

    pub async fn files(
        &self,
        name: &str,
        turn: u32,
        page: &str,
    ) -> Result<ListFilesResponse, Refusal> {
        let handle = self.handle(name).await?;
        let status = handle.status.borrow().clone();
        if !(1..=status.finished).contains(&turn) {
            return Err(no_turn(&handle.id, "no finished turn", turn));
        }
        let journal = self.journal();
        if page.is_empty() {
            // The first page is in the turn's last event.
            let last = journal
                .first_seq(handle.id.clone(), turn + 1)
                .await?
                .map_or(status.last_seq, |next| next - 1);
            return match Cursor::new(handle, last, turn, Until::Seq(last))
                .next()
                .await?
                .and_then(|event| event.kind)
            {
                Some(Kind::Done(done)) => {
                    Ok(ListFilesResponse { files: done.files, next_page: done.next_files_page })
                }
                _ => Err(Refusal::storage(format!("the journal lacks the end of turn {turn}"))),
            };
        }
        let number = page.parse().map_err(|_| bad_page())?;
        let page = journal.page_from(handle.id.clone(), turn, number).await?;
        let page =
            page.filter(|page| (page.turn, page.number) == (turn, number)).ok_or_else(bad_page)?;
        ListFilesResponse::decode(&page.body[..])
            .map_err(|error| Refusal::storage(format!("the page is damaged: {error}")))
    }
}

/// Parses a page token into the time and id of the session after which the page starts.
pub fn page_start(page: &str) -> Result<Option<(SystemTime, String)>, Refusal> {
    let parse = || {
        let (micros, id) = page.split_once('-')?;
        let since = Duration::from_micros(micros.parse().ok()?);
        Some((SystemTime::UNIX_EPOCH.checked_add(since)?, id.to_owned()))
    };
    (!page.is_empty()).then(|| parse().ok_or_else(bad_page)).transpose()
}

pub fn page_after(updated: SystemTime, id: &str) -> String {
    let since = updated.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    format!("{}-{id}", since.as_micros())
}

pub fn page_size(asked: u32) -> u32 {
    if asked == 0 { DEFAULT_PAGE } else { asked.min(MAX_PAGE) }
}

fn bad_page() -> Refusal {
    Refusal::invalid("`page` must be empty, or a token from an earlier reply")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_has_at_most_200_sessions() {
        assert_eq!([199, 200, 201].map(page_size), [199, 200, 200]);
    }
}
