//! Pending approvals and requests to the caller, until a client answers. Only the daemon's API
//! can answer them, and no sandbox can reach that.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use cavvy_proto::v1::{Approval, PendingApproval, Verdict};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::lock::lock;
use crate::request::{Refusal, not_pending};

/// How long a session may be without a caller that replies, which covers a reconnection.
const ABSENCE: Duration = Duration::from_secs(5);
const ABSENCE_POLL: Duration = Duration::from_millis(250);

/// The approvals, host tool calls and continuation requests of all sessions that wait for a client.
#[derive(Default)]
pub struct PendingRequests(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// The oldest first.
    approvals: Vec<(PendingApproval, oneshot::Sender<Answer>)>,
    /// By request id, each with the session in whose event stream it appeared.
    requests: HashMap<String, (String, oneshot::Sender<Result<String, String>>)>,
    responders: HashMap<String, Weak<()>>,
}

/// A verdict on an approval, and who gave it.
#[derive(Clone)]
pub struct Answer {
    pub verdict: Verdict,
    pub by: String,
    /// For a refusal, what the model is to be told. It may be empty.
    pub reason: String,
}

/// Marks a session as having a client that replies to its requests, until it is dropped.
pub struct Responder(#[expect(dead_code, reason = "it is only counted")] Arc<()>);

impl PendingRequests {
    /// Locks the table, and drops the entries that no turn waits for any more.
    fn table(&self) -> MutexGuard<'_, Table> {
        let mut table = lock(&self.0);
        table.approvals.retain(|(_, waiting)| !waiting.is_closed());
        table.requests.retain(|_, (_, waiting)| !waiting.is_closed());
        table
    }

    pub(super) fn add_approval(
        &self,
        session: &str,
        approval: Approval,
    ) -> oneshot::Receiver<Answer> {
        let (answer, answered) = oneshot::channel();
        let pending = PendingApproval { session: session.into(), approval: Some(approval) };
        self.table().approvals.push((pending, answer));
        answered
    }

    pub fn approvals(&self, session: Option<&str>) -> Vec<PendingApproval> {
        let table = self.table();
        let all = table.approvals.iter().map(|(pending, _)| pending);
        all.filter(|pending| session.is_none_or(|id| pending.session == id)).cloned().collect()
    }

    /// The session of each approval that waits.
    pub fn waiting_sessions(&self) -> Vec<String> {
        self.table().approvals.iter().map(|(pending, _)| pending.session.clone()).collect()
    }

    pub fn waiting_in(&self, session: &str) -> u32 {
        self.table().approvals.iter().filter(|(pending, _)| pending.session == session).count()
            as u32
    }

    /// The preview of an approval that still waits.
    pub fn preview(&self, id: &str) -> Option<String> {
        let table = self.table();
        let mut all = table.approvals.iter().filter_map(|(pending, _)| pending.approval.as_ref());
        all.find(|approval| approval.id == id).map(|approval| approval.preview.clone())
    }

    /// Returns the session in whose stream the approval is.
    pub fn answer(&self, id: &str, answer: Answer) -> Result<String, Refusal> {
        let mut table = self.table();
        let approvals = table.approvals.iter().enumerate();
        let mut approvals =
            approvals.filter_map(|(at, (pending, _))| Some((at, pending.approval.as_ref()?)));
        let (at, approval) = approvals
            .find(|(_, approval)| approval.id == id)
            .ok_or_else(|| not_pending("approval", id))?;
        if answer.verdict == Verdict::ApprovedAlways && approval.always.is_empty() {
            return Err(Refusal::invalid(
                "this cannot be approved always; approve it once, or deny it",
            ));
        }
        let (pending, waiting) = table.approvals.remove(at);
        waiting.send(answer).map_err(|_| not_pending("approval", id))?;
        Ok(pending.session)
    }

    pub(super) fn add_request(
        &self,
        session: &str,
        id: &str,
    ) -> oneshot::Receiver<Result<String, String>> {
        let (reply, replied) = oneshot::channel();
        self.table().requests.insert(id.into(), (session.into(), reply));
        replied
    }

    /// The session in whose stream an approval or a request waits.
    pub fn session_of(&self, id: &str) -> Option<String> {
        let table = self.table();
        let mut approvals = table.approvals.iter().map(|(pending, _)| pending);
        let approval = approvals.find(|it| it.approval.as_ref().is_some_and(|ask| ask.id == id));
        let request = || table.requests.get(id).map(|(session, _)| session);
        approval.map(|pending| &pending.session).or_else(request).cloned()
    }

    pub fn reply(&self, id: &str, reply: Result<String, String>) -> Result<(), Refusal> {
        let waiting = self.table().requests.remove(id);
        waiting
            .and_then(|(_, waiting)| waiting.send(reply).ok())
            .ok_or_else(|| not_pending("request", id))
    }

    /// Registers a client that replies to the session's requests.
    pub fn serve(&self, session: &str) -> Responder {
        let responders = &mut self.table().responders;
        responders.retain(|_, count| count.strong_count() > 0);
        let count = responders.get(session).and_then(Weak::upgrade).unwrap_or_default();
        responders.insert(session.into(), Arc::downgrade(&count));
        Responder(count)
    }

    /// Resolves once the session has had no [`Responder`] for [`ABSENCE`].
    pub(super) async fn no_responder(&self, session: &str) {
        let mut seen = Instant::now();
        while seen.elapsed() < ABSENCE {
            tokio::time::sleep(ABSENCE_POLL).await;
            if self.table().responders.get(session).is_some_and(|count| count.strong_count() > 0) {
                seen = Instant::now();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_caller_may_be_away_for_5_seconds() {
        for (away, in_time) in [(4_999, true), (5_001, false)] {
            let pending = PendingRequests::default();
            let caller = async {
                tokio::time::sleep(Duration::from_millis(away)).await;
                let _responder = pending.serve("s");
                tokio::time::sleep(Duration::from_secs(60)).await;
            };
            let stayed = tokio::select! {
                () = caller => true,
                () = pending.no_responder("s") => false,
            };
            assert_eq!(stayed, in_time);
        }
    }

    #[test]
    fn a_request_belongs_to_its_session_only_while_it_is_pending() {
        let pending = PendingRequests::default();
        let waiting = pending.add_request("owners", "1");
        assert_eq!(pending.session_of("1").as_deref(), Some("owners"));
        drop(waiting);
        assert_eq!(pending.session_of("1"), None);
    }
}
