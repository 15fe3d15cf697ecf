//! What clients can do to a session beside adding turns.

use std::sync::Arc;
use std::time::Duration;

use cavvy_link::state::SessionRecord;
use cavvy_proto::v1::{self, SessionState};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, timeout};

use super::channel::Channel;
use super::intake::established;
use super::record::{self, RunnerRef};
use super::state::StoredSession;
use super::{Hub, runner_unreachable};
use crate::request::{Account, Reason, Refusal, busy, no_turn, not_found, not_pending};

/// How long a cancel waits for its turns to end, beyond the time in which a runner is lost.
const CANCEL_LIMIT: Duration = Duration::from_secs(60);
/// How long a runner gets for a call whose answer the hub can do without.
const OPTIONAL_CALL_LIMIT: Duration = Duration::from_secs(3);
const RUNNERS_AT_ONCE: usize = 64;
/// How many approvals are taken from one runner.
const MAX_APPROVALS: usize = 1024;

/// Whether a call failed because the session's runner is lost, or does not have the session.
fn is_absent(refusal: &Refusal) -> bool {
    matches!(refusal.reason, Reason::NoRunner | Reason::SessionNotFound)
}

impl Hub {
    /// The session's runner, and its id there.
    pub async fn runner_of(
        self: &Arc<Self>,
        record: &SessionRecord,
    ) -> Result<(Channel, String), Refusal> {
        let running = record.binding.as_ref().filter(|_| record::is_running(record));
        let binding = running.map_or_else(|| established(record), Ok)?;
        Ok((self.wait_for_channel(&RunnerRef::of(binding)).await?, binding.local.clone()))
    }

    pub async fn describe(
        self: &Arc<Self>,
        record: &SessionRecord,
    ) -> Result<v1::Session, Refusal> {
        let (live, last_seq) = tokio::join!(self.live_description(record), self.last_seq(record));
        Ok(v1::Session { last_seq: last_seq?, ..record::describe(record, live) })
    }

    /// What the session's runner says of it, if that answers at once.
    pub async fn live_description(self: &Arc<Self>, record: &SessionRecord) -> Option<v1::Session> {
        let live = async {
            let binding = record.binding.as_ref()?;
            let channel = self.channel(&binding.runner, &binding.runner_id).await.ok()?;
            let session = binding.local.clone();
            channel.call(channel.api().get_session(v1::GetSessionRequest { session })).await.ok()
        };
        timeout(OPTIONAL_CALL_LIMIT, live).await.ok().flatten()
    }

    pub async fn has_closed(self: &Arc<Self>, session: &str) -> Result<bool, Refusal> {
        let record = self.session(session).await?.record;
        let bound = record.binding.as_ref();
        let is_lost = bound.is_none_or(|it| self.view().is_lost(&it.runner, &it.runner_id));
        Ok(record.pending.is_empty()
            && (is_lost || !record::is_open(&self.describe(&record).await?)))
    }

    /// Returns once the turns that were running have ended.
    pub async fn cancel(
        &self,
        session: &mut StoredSession,
        which: Option<u32>,
    ) -> Result<v1::CancelResponse, Refusal> {
        let id = session.record.id.clone();
        if let Some(turn) = which.filter(|turn| *turn > session.record.turns) {
            return Err(no_turn(&id, "no turn", turn));
        }
        let mut subscription = self.notifiers.subscribe(&id);
        let mark = |record: &mut SessionRecord| {
            let mut response = v1::CancelResponse::default();
            for (at, pending) in record.pending.iter_mut().enumerate() {
                if which.is_none_or(|turn| turn == pending.turn) {
                    pending.cancelled = true;
                    if at == 0 || which.is_none() {
                        &mut response.ended
                    } else {
                        &mut response.withdrawn
                    }
                    .push(pending.turn);
                }
            }
            Ok(response)
        };
        let response = self.change(session, mark).await?;
        let last = response.ended.last().copied().unwrap_or(0);
        let deadline = Instant::now() + self.config.hub.lost_after.0 + CANCEL_LIMIT;
        let is_pending = || {
            let view = self.view();
            view.sessions
                .get(&id)
                .is_some_and(|session| session.finished < last && !session.pending.is_empty())
        };
        while is_pending() {
            if Instant::now() > deadline {
                let runner = session.record.binding.clone().unwrap_or_default().runner;
                return Err(runner_unreachable(&runner, "the turn has not ended yet"));
            }
            subscription.wait(Duration::from_secs(1)).await;
        }
        self.refresh(session).await?;
        Ok(response)
    }

    pub async fn mark_closed(&self, session: &mut StoredSession) -> Result<(), Refusal> {
        let mark = |record: &mut SessionRecord| {
            for order in record.pending.iter_mut().flat_map(|turn| &mut turn.order) {
                order.keep = false;
            }
            if let Some(description) = &mut record.description {
                description.set_state(SessionState::Closed);
            }
        };
        self.edit(session, mark).await
    }

    /// Makes a call to the session's runner, unless there is none that has the session.
    pub async fn call_if_placed<T, F: Future<Output = Result<T, Refusal>>>(
        self: &Arc<Self>,
        record: &SessionRecord,
        call: impl FnOnce(Channel, String) -> F,
    ) -> Result<Option<T>, Refusal> {
        let Some(binding) = &record.binding else { return Ok(None) };
        let channel = self.wait_for_channel(&RunnerRef::of(binding)).await;
        match async { call(channel?, binding.local.clone()).await }.await {
            Err(refusal) if is_absent(&refusal) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    pub async fn remove(
        self: &Arc<Self>,
        mut session: StoredSession,
        force: bool,
    ) -> Result<String, Refusal> {
        let id = session.record.id.clone();
        if force {
            self.cancel(&mut session, None).await?;
        }
        let check = |record: &SessionRecord| match record::upload(record) {
            _ if !record.pending.is_empty() => Err(busy()),
            Some(upload) if (upload.base != upload.tree || upload.unsaved) && !force => {
                Err(Refusal::new(
                    Reason::Conflict,
                    "the session has changes that were never applied to your folder; apply them, or use --force",
                ))
            }
            _ => Ok(()),
        };
        check(&session.record)?;
        if !session.exists() {
            return Err(not_found(&id));
        }
        if let Some(binding) = &session.record.binding {
            let delete = async {
                let channel = self.wait_for_channel(&RunnerRef::of(binding)).await?;
                let request = v1::DeleteSessionRequest { session: binding.local.clone(), force };
                channel.call(channel.api().delete_session(request)).await
            };
            let options = record::describe(&session.record, None).options.unwrap_or_default();
            let may_lose_changes =
                (options.staged == Some(true) || !options.repo.is_empty()) && !force;
            match delete.await {
                // Only its runner knows whether the stage or the clone has changes.
                Err(refusal) if refusal.reason == Reason::NoRunner && may_lose_changes => {
                    let message = "the session may have staged or unpushed changes on a runner that is lost; wait for it, or use --force";
                    return Err(Refusal::new(Reason::Conflict, message));
                }
                Err(refusal) if !is_absent(&refusal) => return Err(refusal),
                Ok(_) | Err(_) => {}
            }
        }
        self.change(&mut session, |record| {
            check(record).map(|()| *record = SessionRecord::default())
        })
        .await?;
        self.purge_events(&id).await?;
        Ok(id)
    }

    pub async fn purge_events(&self, session: &str) -> Result<(), Refusal> {
        self.events.purge(&format!("{session}.*"), self.events.end().await?).await
    }

    /// The approvals that wait in one session or, with an empty name, in all the account's.
    pub async fn approvals(
        self: &Arc<Self>,
        account: &Account,
        name: &str,
    ) -> Result<Vec<v1::PendingApproval>, Refusal> {
        let only = if name.is_empty() {
            None
        } else {
            Some(self.session_for(account, name).await?.record.id)
        };
        // For each runner, its ids of the sessions that have a turn there, and the hub's.
        let mut runners = std::collections::BTreeMap::<_, Vec<_>>::new();
        {
            let view = self.view();
            for id in view.active.iter().filter(|id| only.as_ref().is_none_or(|only| only == *id)) {
                let session = &view.sessions[id];
                if !account.sees(&session.creator) {
                    continue;
                }
                let runner = (session.runner.clone(), session.runner_id.clone());
                runners.entry(runner).or_default().push((session.local.clone(), id.clone()));
            }
        }
        let list = |((name, id), sessions): ((String, String), Vec<(String, String)>)| {
            let hub = self.clone();
            let listed = async move {
                let channel = hub.channel(&name, &id).await.ok()?;
                let all = channel
                    .call(channel.api().list_approvals(v1::ListApprovalsRequest::default()))
                    .await
                    .ok()?;
                let all: Vec<_> = all.take(MAX_APPROVALS).try_collect().await.ok()?;
                let own = |v1::PendingApproval { session, approval }| {
                    let (session, ask): (_, v1::Approval) = (
                        sessions.iter().find(|(local, _)| *local == session)?.1.clone(),
                        approval?,
                    );
                    let approval =
                        Some(v1::Approval { id: record::public_id(&session, &ask.id), ..ask });
                    Some(v1::PendingApproval { session, approval })
                };
                Some(all.into_iter().filter_map(own).collect::<Vec<_>>())
            };
            async { timeout(OPTIONAL_CALL_LIMIT, listed).await.ok().flatten().unwrap_or_default() }
        };
        Ok(stream::iter(runners).map(list).buffered(RUNNERS_AT_ONCE).concat().await)
    }

    /// Resolves the public id of an approval or a request. Returns the session's id, its runner,
    /// the runner's id for the session, and the runner's id for the approval or request.
    pub async fn resolve_public_id(
        self: &Arc<Self>,
        account: &Account,
        what: &str,
        id: &str,
    ) -> Result<(String, Channel, String, String), Refusal> {
        let gone = || not_pending(what, id);
        let (session, own) = id.split_once('-').ok_or_else(gone)?;
        let record = match self.session_for(account, session).await {
            Ok(session) if record::is_running(&session.record) => session.record,
            Err(refusal) if refusal.reason == Reason::Unreachable => return Err(refusal),
            _ => return Err(gone()),
        };
        let (channel, local) = self.runner_of(&record).await?;
        Ok((record.id, channel, local, own.into()))
    }
}

#[cfg(test)]
mod tests {
    use cavvy_link::state::Pending;

    use super::*;
    use crate::fleet::hub::fixture::TestHub;
    use crate::fleet::hub::view::SessionDigest;

    #[tokio::test]
    async fn a_cancel_is_waited_for_until_a_minute_after_its_runner_would_be_lost() {
        let hub = TestHub::start("lost_after = '10s'").await.cut_off().await;
        let mut session = StoredSession::blank("s");
        let pending = vec![Pending { turn: 1, cancelled: true, ..Pending::default() }];
        session.record = SessionRecord { id: "s".into(), pending, ..SessionRecord::default() };
        hub.view().set_session("s", 1, Some(SessionDigest::of(&session.record, 1)));
        let mut cancel = std::pin::pin!(hub.cancel(&mut session, None));
        assert!(timeout(Duration::from_secs(69), &mut cancel).await.is_err());
        let refusal = timeout(Duration::from_secs(3), cancel).await.unwrap().unwrap_err();
        assert_eq!(refusal, runner_unreachable("", "the turn has not ended yet"));
    }
}
