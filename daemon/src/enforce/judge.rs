//! Evaluates the policies on a prompt, call, result, reply, file change or connection, and asks for
//! approval where they require it.

use std::time::{Duration, SystemTime};

use cavvy_policy::{Action, Ask, Call, Context, Decision, Phase, Subject};
use cavvy_proto::v1::{self, Approval, StopReason, Verdict};
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;

use super::{Answer, Enforcer, Signal, TURN_ENDED};
use crate::blocking::blocking;
use crate::events::{self, notice};
use crate::history::memory::Memo;
use crate::request::OnAsk;
use crate::text;
use crate::turn::{Ending, Input, OpenApproval};

/// How many of a turn's approvals may be pending at once. Further ones are denied.
pub(super) const MAX_PENDING_APPROVALS: usize = 64;
/// The largest preview of an approval. Anything larger cannot be shown whole, so it is denied.
const MAX_PREVIEW: usize = 1 << 20;
/// The same for a call's arguments, which JSON makes longer. Both fit in one message with a diff.
const MAX_INPUT: usize = 2 * MAX_PREVIEW;
const MAX_REASONS: usize = 16 << 10;
/// How often an edit is asked about if its file keeps changing. Then it is denied.
const MAX_ROUNDS: usize = 3;
const CHANGED: &str = "The file changed after you were asked, so this is the new diff.";

/// Why a policy, or a person who was asked for approval, did not allow something.
#[derive(Debug, Clone)]
pub struct Denial {
    reason: String,
    /// Whether it needed approval and did not get it, as opposed to being denied outright.
    pub refused: bool,
    /// Whether a rule says `deny`, as opposed to an answer or a failure.
    pub by_rule: bool,
    /// Whether the person who refused gave a reason, with which the model is to go on.
    pub(super) is_explained: bool,
}

impl Denial {
    pub(super) fn outright(reason: impl ToString) -> Self {
        Self { reason: reason.to_string(), refused: false, by_rule: false, is_explained: false }
    }

    /// The text that the model or the user gets in place of what was denied.
    pub fn marker(&self) -> String {
        format!("[Denied by policy: {}]", self.reason)
    }

    pub fn ending(&self) -> Ending {
        Ending::new(StopReason::Denied, self.marker())
    }
}

/// The policies' decision on a subject, before any approval has been asked for.
pub(super) struct Evaluation {
    subject: Subject,
    decision: Decision,
}

impl Evaluation {
    /// The denial that applies if approval is never given, or `None` if no approval is needed.
    pub(super) fn unanswered(&self) -> Option<Denial> {
        let Action::Ask(asks) = &self.decision.action else { return None };
        Some(Denial { refused: true, ..Denial::outright(joined(asks, |ask| &ask.reason, " ")) })
    }
}

impl Enforcer {
    pub async fn judge(&self, subject: Subject) -> Result<(), Denial> {
        self.judge_after(subject, &[]).await
    }

    /// `earlier` are the allowed edits that come before the subject in its reply.
    pub(super) async fn judge_after(
        &self,
        subject: Subject,
        earlier: &[Call],
    ) -> Result<(), Denial> {
        if !self.has_policy_on(subject.phase()) {
            return Ok(());
        }
        self.apply_decision(self.evaluate(subject).await?, earlier).await
    }

    /// Labels, "always" approvals and costs are the top-level turn's, so a sub-agent cannot escape
    /// them.
    pub(super) async fn evaluate(&self, subject: Subject) -> Result<Evaluation, Denial> {
        let stats = self.root().query(Signal::TurnStats).await;
        let stats = stats.ok_or_else(|| Denial::outright(TURN_ENDED))?;
        let settings = &self.context.settings;
        let context = Context {
            labels: self.root().memory().state().labels.clone(),
            turn: stats.turn,
            turn_cost: stats.cost,
            session_cost: stats.session_cost,
            calls: stats.calls,
            harness: settings.harness.clone(),
            model: settings.model.clone(),
            agent: self.agent().into(),
            workdir: self.context.policy.tool_mapper.cwd.clone(),
        };
        let policies = self.context.policy.policies.clone();
        let evaluate =
            move || Evaluation { decision: policies.evaluate(&subject, &context), subject };
        let mut evaluation = blocking(evaluate).await;
        self.let_reading_pass(&mut evaluation.decision.action).await;
        Ok(evaluation)
    }

    /// Asks for any approval that the decision needs, stores its labels, and reports a denial.
    pub(super) async fn apply_decision(
        &self,
        evaluation: Evaluation,
        earlier: &[Call],
    ) -> Result<(), Denial> {
        let refusal = evaluation.unanswered();
        let Evaluation { subject, decision: Decision { action, mut labels } } = evaluation;
        if let (Action::Ask(asks), Some(refusal)) = (&action, refusal)
            && let Some(reason) = self.refusal(&subject, asks, earlier).await?
        {
            return Err(self.explain(refusal, subject.phase(), reason).await);
        }
        let memory = self.root().memory();
        labels.retain(|name, value| memory.state().labels.get(name) != Some(value));
        if !labels.is_empty() {
            memory.record([Memo::Labels(labels)]).await.map_err(Denial::outright)?;
        }
        let Action::Deny { policy, reason } = action else { return Ok(()) };
        let message = format!(
            "the policy {policy} denied this {}: {reason}",
            subject.phase().word().replace('_', " ")
        );
        self.signal(Signal::Event(notice("policy_denied", message))).await;
        Err(Denial { by_rule: true, ..Denial::outright(text::head(&reason, MAX_REASONS)) })
    }

    /// Adds a person's reason to their refusal. It is a message to the model, so the policies on
    /// input apply to it. The box ends the recursion of types.
    fn explain(&self, refusal: Denial, phase: Phase, reason: String) -> BoxFuture<'_, Denial> {
        Box::pin(async move {
            if reason.is_empty()
                || phase != Phase::Input
                    && self.judge(Subject::Input(reason.clone())).await.is_err()
            {
                return refusal;
            }
            let reason = format!("{} The user refused, and said: {reason}", refusal.reason);
            if phase == Phase::Network {
                // A connection has no result that could carry it. A command has no model to tell.
                self.query(|reply| Signal::Say(reason.clone(), reply)).await;
            }
            Denial { reason, is_explained: true, ..refusal }
        })
    }

    /// Gets approval. Returns the reason if it is refused, which may be empty.
    async fn refusal(
        &self,
        subject: &Subject,
        asks: &[Ask],
        earlier: &[Call],
    ) -> Result<Option<String>, Denial> {
        let is_granted = |ask: &&Ask| {
            let remembered = self.root().memory().state();
            let held = |grants: &[String]| {
                !grants.is_empty() && grants.iter().all(|grant| remembered.grants.contains(grant))
            };
            ask.always.as_ref().is_some_and(|always| held(&always.grants))
        };
        let open: Vec<_> = asks.iter().filter(|ask| !is_granted(ask)).cloned().collect();
        if open.is_empty() {
            let answer = unanswered(Verdict::AutoApproved, "always");
            self.announce(resolution(&self.approval_for(subject, asks), answer)).await;
            return Ok(None);
        }
        let _permit = self.approval_permits.try_acquire().map_err(|_| {
            Denial::outright(format!("{MAX_PENDING_APPROVALS} asks are waiting already"))
        })?;
        let mut shown = self.diff(subject, earlier).await;
        for round in 0..MAX_ROUNDS {
            let mut approval =
                Approval { diff: shown.clone(), ..self.approval_for(subject, &open) };
            if round > 0 {
                approval.reason = format!("{CHANGED}\n{}", approval.reason);
            }
            let answer = self.ask(approval, subject, open.clone()).await?;
            match answer.verdict {
                Verdict::ApprovedAlways => return Ok(None),
                Verdict::Approved => {}
                _ => return Ok(Some(answer.reason)),
            }
            if std::mem::replace(&mut shown, self.diff(subject, earlier).await) == shown {
                return Ok(None);
            }
        }
        Err(Denial::outright("the file kept changing while its edit waited for approval"))
    }

    async fn ask(
        &self,
        mut approval: Approval,
        subject: &Subject,
        asks: Vec<Ask>,
    ) -> Result<Answer, Denial> {
        approval.preview = subject.preview();
        if let Subject::ToolCall(call) = subject {
            approval.input_json = call.input.to_string();
        }
        if approval.preview.len() > MAX_PREVIEW || approval.input_json.len() > MAX_INPUT {
            return Err(Denial::outright(
                "it needs approval, and is larger than the 1 MiB that can be shown",
            ));
        }
        let enforcer = self.weak_self.upgrade().ok_or_else(|| Denial::outright(TURN_ENDED))?;
        let (verdict, decided) = oneshot::channel();
        // This runs as its own task, so that an abandoned approval still gets its
        // `approval_resolved` event.
        tokio::spawn(async move { enforcer.request_approval(approval, asks, verdict).await });
        Ok(decided.await.unwrap_or_else(|_| unanswered(Verdict::Expired, "turn-ended")))
    }

    fn approval_for(&self, subject: &Subject, asks: &[Ask]) -> Approval {
        let covers: Option<Vec<_>> =
            asks.iter().map(|ask| Some(&*ask.always.as_ref()?.covers)).collect();
        let phase = match subject.phase() {
            Phase::Input => v1::Phase::Input,
            Phase::ToolCall => v1::Phase::ToolCall,
            Phase::ToolResult => v1::Phase::ToolResult,
            Phase::Output => v1::Phase::Output,
            Phase::Files => v1::Phase::Files,
            Phase::Network => v1::Phase::Network,
        };
        Approval {
            id: crate::random::id(),
            phase: phase.into(),
            policy: joined(asks, |ask| &ask.policy, ", "),
            reason: joined(asks, |ask| &ask.reason, "\n"),
            preview: String::new(),
            input_json: String::new(),
            diff: String::new(),
            tool: events::name(subject.tool().unwrap_or_default()),
            always: text::head(&covers.unwrap_or_default().join("; "), MAX_REASONS).into(),
            expires: Some((SystemTime::now() + approval_timeout(asks)).into()),
            agent: self.agent().into(),
        }
    }

    async fn request_approval(
        &self,
        mut approval: Approval,
        asks: Vec<Ask>,
        mut decided: oneshot::Sender<Answer>,
    ) {
        let waits = self.ancestry().all(|enforcer| enforcer.context.settings.on_ask != OnAsk::Deny);
        let answered = waits.then(|| {
            self.context.pending.add_approval(&self.root().context.session, approval.clone())
        });
        // A reply may still be withheld, so its preview stays in `PendingRequests` and is never
        // journaled.
        if approval.phase() == v1::Phase::Output {
            approval.preview.clear();
        }
        self.announce(Input::ApprovalRequested(approval.clone())).await;
        let answer = match answered {
            None => unanswered(Verdict::Refused, "on-ask"),
            Some(answered) => tokio::select! {
                biased;
                Ok(answer) = answered => answer,
                () = tokio::time::sleep(approval_timeout(&asks)) => unanswered(Verdict::Expired, "timeout"),
                () = decided.closed() => unanswered(Verdict::Expired, "turn-ended"),
                () = self.signals.closed() => unanswered(Verdict::Expired, "turn-ended"),
            },
        };
        if answer.verdict == Verdict::ApprovedAlways {
            let grants =
                asks.into_iter().filter_map(|ask| ask.always).flat_map(|always| always.grants);
            // If they are not stored, the question is only asked again.
            let _ = self.root().memory().record([Memo::StandingApprovals(grants.collect())]).await;
        }
        self.announce(resolution(&approval, answer.clone())).await;
        let _ = decided.send(answer);
    }

    /// Tells this turn and its parents, whose clocks also stop while an approval is pending.
    async fn announce(&self, input: Input) {
        for enforcer in self.ancestry() {
            enforcer.input(input.clone()).await;
        }
    }
}

fn approval_timeout(asks: &[Ask]) -> Duration {
    asks.iter().map(|ask| ask.timeout).min().unwrap_or_default()
}

fn joined(asks: &[Ask], part: fn(&Ask) -> &str, between: &str) -> String {
    let mut parts: Vec<_> = asks.iter().map(part).collect();
    parts.dedup();
    text::head(&parts.join(between), MAX_REASONS).into()
}

/// A verdict that no person gave.
fn unanswered(verdict: Verdict, by: &str) -> Answer {
    Answer { verdict, by: by.into(), reason: String::new() }
}

fn resolution(approval: &Approval, Answer { verdict, by, reason }: Answer) -> Input {
    let resolved = OpenApproval::of(approval).resolved(verdict, by);
    Input::ApprovalResolved(v1::ApprovalResolved { reason, ..resolved })
}
