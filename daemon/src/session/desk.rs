//! Where running turns wait for their clients: approvals, requests for a reply, and the turns
//! that can take a message. Only the daemon's API leads here, and no sandbox does.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use cavvy_proto::v1::{Approval, PendingApproval, Verdict};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::gate::Gate;
use crate::lock::lock;
use crate::request::refusal::{Reason, Refusal};
use crate::text::sample;

/// How long a session may be without a caller that replies, which covers a reconnection.
const ABSENCE: Duration = Duration::from_secs(5);
const ABSENCE_POLL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Desk(Mutex<Papers>);

#[derive(Default)]
struct Papers {
    /// The oldest first.
    approvals: Vec<(PendingApproval, oneshot::Sender<Answer>)>,
    /// Each with the session in whose stream it is.
    requests: HashMap<String, (String, oneshot::Sender<Result<String, String>>)>,
    gates: HashMap<String, Weak<Gate>>,
    servers: HashMap<String, Weak<()>>,
}

pub struct Answer {
    pub verdict: Verdict,
    pub by: String,
}

/// Held by a client that replies to a session's requests.
pub struct Serving(#[expect(dead_code, reason = "it is only counted")] Arc<()>);

/// An id that cannot be guessed, and is not used again after a restart.
pub fn new_id() -> String {
    format!("{:012x}", fastrand::u64(..1 << 48))
}

impl Desk {
    /// Whatever no one waits for any more is dropped on the way.
    fn papers(&self) -> MutexGuard<'_, Papers> {
        let mut papers = lock(&self.0);
        papers.approvals.retain(|(_, waiting)| !waiting.is_closed());
        papers.requests.retain(|_, (_, waiting)| !waiting.is_closed());
        papers
    }

    pub(super) fn ask(&self, session: &str, approval: Approval) -> oneshot::Receiver<Answer> {
        let (answer, answered) = oneshot::channel();
        let pending = PendingApproval { session: session.into(), approval: Some(approval) };
        self.papers().approvals.push((pending, answer));
        answered
    }

    pub fn approvals(&self, session: Option<&str>) -> Vec<PendingApproval> {
        let papers = self.papers();
        let all = papers.approvals.iter().map(|(pending, _)| pending);
        all.filter(|pending| session.is_none_or(|id| pending.session == id)).cloned().collect()
    }

    /// The preview of an approval that still waits.
    pub(super) fn preview(&self, id: &str) -> Option<String> {
        let papers = self.papers();
        let mut all = papers.approvals.iter().filter_map(|(pending, _)| pending.approval.as_ref());
        all.find(|approval| approval.id == id).map(|approval| approval.preview.clone())
    }

    /// Returns the session in whose stream the approval is.
    pub fn answer(&self, id: &str, answer: Answer) -> Result<String, Refusal> {
        let mut papers = self.papers();
        let approvals = papers.approvals.iter().enumerate();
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
        let (pending, waiting) = papers.approvals.remove(at);
        waiting.send(answer).map_err(|_| not_pending("approval", id))?;
        Ok(pending.session)
    }

    pub(super) fn request(
        &self,
        session: &str,
        id: &str,
    ) -> oneshot::Receiver<Result<String, String>> {
        let (reply, replied) = oneshot::channel();
        self.papers().requests.insert(id.into(), (session.into(), reply));
        replied
    }

    /// The session in whose stream an approval or a request waits.
    pub fn session_of(&self, id: &str) -> Option<String> {
        let papers = self.papers();
        let mut approvals = papers.approvals.iter().map(|(pending, _)| pending);
        let approval = approvals.find(|it| it.approval.as_ref().is_some_and(|ask| ask.id == id));
        let request = || papers.requests.get(id).map(|(session, _)| session);
        approval.map(|pending| &pending.session).or_else(request).cloned()
    }

    pub fn reply(&self, id: &str, reply: Result<String, String>) -> Result<(), Refusal> {
        let waiting = self.papers().requests.remove(id);
        waiting
            .and_then(|(_, waiting)| waiting.send(reply).ok())
            .ok_or_else(|| not_pending("request", id))
    }

    pub fn serve(&self, session: &str) -> Serving {
        let servers = &mut self.papers().servers;
        servers.retain(|_, count| count.strong_count() > 0);
        let count = servers.get(session).and_then(Weak::upgrade).unwrap_or_default();
        servers.insert(session.into(), Arc::downgrade(&count));
        Serving(count)
    }

    /// Resolves once no one has served the session for a while.
    pub(super) async fn deserted(&self, session: &str) {
        let mut seen = Instant::now();
        while seen.elapsed() < ABSENCE {
            tokio::time::sleep(ABSENCE_POLL).await;
            if self.papers().servers.get(session).is_some_and(|count| count.strong_count() > 0) {
                seen = Instant::now();
            }
        }
    }

    pub(super) fn open_gate(&self, session: &str, gate: &Arc<Gate>) {
        let gates = &mut self.papers().gates;
        gates.retain(|_, gate| gate.strong_count() > 0);
        gates.insert(session.into(), Arc::downgrade(gate));
    }

    pub(super) fn gate(&self, session: &str) -> Option<Arc<Gate>> {
        self.papers().gates.get(session)?.upgrade().filter(|gate| gate.is_open())
    }
}

pub fn not_pending(what: &str, id: &str) -> Refusal {
    let message = format!(
        "no {what} with the id {} waits; it may have been answered, or have expired",
        sample(id)
    );
    Refusal::new(Reason::NotPending, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_caller_may_be_away_for_5_seconds() {
        for (away, in_time) in [(4_999, true), (5_001, false)] {
            let desk = Desk::default();
            let caller = async {
                tokio::time::sleep(Duration::from_millis(away)).await;
                let _serving = desk.serve("s");
                tokio::time::sleep(Duration::from_secs(60)).await;
            };
            let stayed = tokio::select! {
                () = caller => true,
                () = desk.deserted("s") => false,
            };
            assert_eq!(stayed, in_time);
        }
    }

    #[test]
    fn a_request_is_its_sessions_alone_and_only_while_it_waits() {
        let desk = Desk::default();
        let waiting = desk.request("owners", "1");
        assert_eq!(desk.session_of("1").as_deref(), Some("owners"));
        drop(waiting);
        assert_eq!(desk.session_of("1"), None);
    }
}
