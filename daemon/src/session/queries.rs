//! What clients can read of sessions.

use std::time::{Duration, SystemTime};

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{ListFilesResponse, SessionState};
use prost::Message;

use super::Sessions;
use super::cursor::{Cursor, Until};
use super::handle::{SessionHandle, no_turn};
use crate::history::memory::Memory;
use crate::journal::Record;
use crate::metrics::Load;
use crate::request::account::Account;
use crate::request::backend::Follow;
use crate::request::ids::SessionId;
use crate::request::refusal::Refusal;

const DEFAULT_PAGE: u32 = 50;
const MAX_PAGE: u32 = 200;

/// A session's stored record with its current state.
pub struct Summary {
    pub record: Record,
    pub state: SessionState,
}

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

    fn summary(&self, mut record: Record) -> Summary {
        let Some(handle) = self.loaded(&record.id) else {
            return Summary { record, state: SessionState::Closed };
        };
        let status = handle.status.borrow();
        let (turn, cost) = status.running_cost;
        if turn > record.finished {
            record.cost = cost;
        }
        Summary { record, state: status.state }
    }

    pub async fn get(&self, name: &str) -> Result<Summary, Refusal> {
        Ok(self.summary(self.record(name).await?))
    }

    /// Loads a session's labels, goal and other durable state.
    pub async fn memory(&self, id: &SessionId) -> Result<Memory, Refusal> {
        Ok(Memory::load(self.journal(), id).await?)
    }

    /// A page of the account's sessions, and the token of the next page if there may be one.
    pub async fn list(
        &self,
        account: &Account,
        page: &str,
        size: u32,
    ) -> Result<(Vec<Summary>, Option<String>), Refusal> {
        let (after, size) = (page_start(page)?, page_size(size));
        let mut records = self.journal().sessions(account, after, size + 1).await?;
        let more = records.len() > size as usize;
        records.truncate(size as usize);
        let next = records.last().filter(|_| more).map(|last| page_after(last.updated, &last.id));
        Ok((records.into_iter().map(|record| self.summary(record)).collect(), next))
    }

    pub async fn attach(
        &self,
        name: &str,
        from: u64,
        follow: Follow,
        turn: Option<u32>,
    ) -> Result<Cursor, Refusal> {
        let handle = self.find(name).await?;
        let status = handle.status.borrow().clone();
        let (from, until) = match (turn, follow) {
            (Some(turn), _) if turn > status.turns => {
                return Err(no_turn(&handle, turn, "no turn"));
            }
            (Some(turn), _) => {
                let cut_short = follow == Follow::Stored && turn > status.finished;
                let until =
                    if cut_short { Until::Seq(status.last_seq) } else { Until::EndOfTurn(turn) };
                (from.max(self.start_of(&handle, turn).await?), until)
            }
            (None, Follow::Session) => (from, Until::Closed),
            (None, Follow::Turn) if status.finished < status.turns => {
                (from, Until::EndOfTurn(status.finished + 1))
            }
            (None, Follow::Turn | Follow::Stored) => (from, Until::Seq(status.last_seq)),
        };
        Ok(Cursor::new(handle, from, turn.unwrap_or(0), until))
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
        let handle = self.find(name).await?;
        let status = handle.status.borrow().clone();
        if !(1..=status.finished).contains(&turn) {
            return Err(no_turn(&handle, turn, "no finished turn"));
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
