//! Connects one running turn's state machine to the world: it feeds in events from the runtime, the
//! enforcer and the file tracker, and performs the effects.

mod effects;
mod signals;
mod start;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Instant;

use cavvy_files::{Recording, Update};
use cavvy_policy::Subject;
use cavvy_proto::v1::StopReason;
use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinSet, unconstrained};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use self::start::judge_without_runtime;
use super::Work;
use super::shared_cost::CostShare;
use super::worker::{TurnResult, Worker, stopped};
use crate::enforce::{Enforcer, ParentTurn, Signal};
use crate::events::notice;
use crate::future::or_never;
use crate::gateway::TurnGuard;
use crate::harness::{Fault, Order, Report};
use crate::history::Progress;
use crate::history::memory::Memo;
use crate::journal::Conversation;
use crate::plan::Plan;
use crate::runtime::{Alert, Runtime};
use crate::turn::{CallDecision, Ending, Input, Turn};
use crate::withheld::{Remedies, Withheld};

/// The most inputs that share one commit.
const BATCH: usize = 512;

/// The event loop of one turn that runs a prompt or a command.
pub struct TurnLoop<'a> {
    worker: &'a mut Worker,
    plan: Plan,
    turn: Turn,
    progress: Progress,
    handover: Handover,
    /// Whether the runtime has been started again, for lack of its conversation.
    has_reopened: bool,
    /// False for a compaction or the user's command, which leave notes and the goal to the next
    /// prompt.
    is_prompt: bool,
    recording: Option<Recording>,
    tools_may_run: watch::Sender<bool>,
    enforcer: Arc<Enforcer>,
    signals: mpsc::Receiver<Signal>,
    /// The model calls that wait for the turn's decision, the oldest first.
    waiting_calls: VecDeque<oneshot::Sender<CallDecision>>,
    /// Background tasks that wait for an approval or a program, and then send a signal.
    background_tasks: JoinSet<()>,
    gateway_turn: Option<TurnGuard>,
    command: Option<(AbortOnDropHandle<()>, mpsc::Receiver<Report>)>,
    /// Cancelled once another turn writes to the same folder. Absent once the user has been told.
    overlap: Option<CancellationToken>,
    withheld: Withheld,
    /// Present if it is one of several attempts.
    cost_share: Option<CostShare>,
}

/// The progress of a turn's prompt or command on its way into the sandbox.
enum Handover {
    /// It waits for the policies to allow it, and then for the workdir's scan.
    Waiting {
        work: Work,
        is_allowed: bool,
    },
    /// It is kept in case the runtime has to be started again, or has to compact first.
    Sent(Order),
    Done,
}

impl Handover {
    fn work(&self) -> Option<&Work> {
        match self {
            Self::Waiting { work, .. } => Some(work),
            Self::Sent(_) | Self::Done => None,
        }
    }

    fn take_allowed(&mut self) -> Option<Work> {
        match std::mem::replace(self, Self::Done) {
            Self::Waiting { work, is_allowed: true } => Some(work),
            other => {
                *self = other;
                None
            }
        }
    }
}

enum Wakeup {
    Signal(Signal),
    Files(Result<Update, cavvy_files::Error>),
    Alert(Alert),
    Overlap,
}

impl<'a> TurnLoop<'a> {
    /// The worker must have a runtime.
    pub async fn run(
        worker: &'a mut Worker,
        mut plan: Plan,
        parent: Option<ParentTurn>,
        work: Work,
        cancel: &CancellationToken,
        overlap: CancellationToken,
    ) -> TurnResult {
        let (enforcer, signals) = match start::enforcer(worker, &mut plan, parent).await {
            Ok(opened) => opened,
            Err(ending) => return TurnResult { ending, ..TurnResult::default() },
        };
        // Returning false updates the status without waking any client.
        worker.status.send_if_modified(|status| {
            status.enforcer = Arc::downgrade(&enforcer);
            false
        });
        let writable = plan.settings.is_writable;
        let is_prompt = !(work.compacts() || work.is_command());
        let rules = start::rules(worker, &mut plan, &enforcer, work.compacts(), is_prompt);
        let group = plan.settings.options().attempt_group.as_deref();
        let mut turn_loop = Self {
            cost_share: group
                .map(|it| worker.executor.shared_costs.join(&plan.caller.account.id, it)),
            turn: Turn::new(rules, Instant::now()),
            has_reopened: false,
            is_prompt,
            recording: writable.then(|| worker.record(&plan)),
            tools_may_run: watch::Sender::new(!writable),
            worker,
            plan,
            progress: Progress::default(),
            handover: Handover::Waiting { work, is_allowed: false },
            enforcer,
            signals,
            waiting_calls: VecDeque::new(),
            background_tasks: JoinSet::new(),
            gateway_turn: None,
            command: None,
            overlap: Some(overlap),
            withheld: Withheld::default(),
        };
        let Err(ending) = turn_loop.run_until_end(cancel).await;
        turn_loop.close(ending, cancel).await
    }

    async fn run_until_end(&mut self, cancel: &CancellationToken) -> Result<Infallible, Ending> {
        let mut notices = std::mem::take(&mut self.plan.notices);
        notices.append(&mut self.runtime()?.notices);
        notices.into_iter().for_each(|notice| self.worker.log.push(notice));
        self.submit().await?;
        loop {
            self.worker.publish().await.map_err(Ending::error)?;
            let mut wakeup = Some(self.next(cancel).await);
            for taken in 1.. {
                let Some(next) = wakeup else { break };
                self.handle_wakeup(next).await?;
                // tokio's own budget would end a batch after 128.
                let ready = || unconstrained(self.next(cancel)).now_or_never();
                wakeup = (taken < BATCH).then(ready).flatten();
            }
            self.worker.log.check_size().map_err(Ending::error)?;
        }
    }

    async fn close(mut self, mut ending: Ending, cancel: &CancellationToken) -> TurnResult {
        (self.gateway_turn, self.background_tasks) = (None, JoinSet::new());
        self.end_subagents().await;
        self.share_cost();
        self.signals.close();
        if self.enforcer.context.parent.is_none() {
            self.enforcer.context.tab.close().await;
        }
        let has_interface = self.worker.has_interface();
        let runs_on = self.plan.settings.background || has_interface;
        let log = &mut self.worker.log;
        if let Some(runtime) = self.worker.runtime.as_mut().filter(|_| !runs_on) {
            runtime.egress.shut().await;
            while let Ok(alert) = runtime.alerts.try_recv() {
                match alert {
                    Alert::Event(kind) => {
                        self.withheld.note_event(&kind);
                        log.push(kind);
                    }
                    Alert::End(cause) if ending.reason == StopReason::Done => ending = cause,
                    Alert::End(_) | Alert::AskHost { .. } => {}
                }
            }
        }
        self.turn.close(&mut ending).into_iter().for_each(|kind| log.push(kind));
        self.report_withheld().await;
        let log = &mut self.worker.log;
        let orderly =
            matches!(ending.reason, StopReason::Done | StopReason::Blocked | StopReason::Denied);
        let is_reusable = orderly && self.handover.work().is_none() && self.turn.is_idle();
        if let Some(conversation) =
            log.conversation.clone().filter(|_| is_reusable && self.is_prompt)
        {
            log.save_conversation(Some(Conversation { established: true, ..conversation }));
        }
        if self.turn.tally().iterations > 0 && self.is_prompt {
            log.save_note("");
        }
        log.defer_steering(self.turn.undelivered_steering());
        if ending.reason == StopReason::Done && self.plan.settings.goal.is_some() && self.is_prompt
        {
            // If this fails, the next prompt is only taken for more of the same goal.
            let _ = self.enforcer.memory().record([Memo::GoalReached]).await;
        }
        let tools_were_free = *self.tools_may_run.borrow();
        if let Some(runtime) = self.worker.runtime.as_mut().filter(|_| tools_were_free) {
            runtime.note_tools_ran();
        }
        let recording = self.recording.filter(|_| tools_were_free);
        // An interface shows an error or an interrupt, and waits for the next prompt.
        let was_stopped = cancel.is_cancelled()
            || matches!(ending.reason, StopReason::Timeout | StopReason::Interrupted);
        let is_reusable = is_reusable || (has_interface && self.turn.is_idle() && !was_stopped);
        TurnResult {
            rebased: Vec::new(),
            ending,
            tally: self.turn.tally(),
            recording,
            left: Vec::new(),
            is_reusable,
        }
    }

    fn share_cost(&mut self) {
        if let Some(share) = &mut self.cost_share {
            share.set(self.turn.tally().cost.charged());
        }
    }

    /// Takes the sandbox's reports of refused writes, which has room for only so many.
    fn note_refused_writes(&mut self) {
        let runtime = self.worker.runtime.iter();
        runtime.for_each(|it| self.withheld.note_writes(it.sandbox.take_refused_writes()));
    }

    async fn report_withheld(&mut self) {
        self.note_refused_writes();
        let (plan, runtime) = (&self.plan, self.worker.runtime.as_ref());
        let protections = runtime.map(|runtime| runtime.protections.clone());
        let remedies = || {
            Some(Remedies {
                config: plan.config.clone(),
                caller: plan.caller.clone(),
                settings: plan.settings.clone(),
                spec: plan.launch.spec.clone(),
                protections: protections?,
                workspaces: plan.workspaces().to_vec(),
            })
        };
        for notice in std::mem::take(&mut self.withheld).notices(remedies).await {
            self.worker.log.push(notice);
        }
    }

    /// Stops the sub-agents. What they spend until they are gone still counts for this turn.
    async fn end_subagents(&mut self) {
        let enforcer = self.enforcer.clone();
        let mut ended = std::pin::pin!(enforcer.subagents.end());
        loop {
            tokio::select! {
                biased;
                Some(signal) = self.signals.recv() => {
                    if let Signal::Input(input @ Input::ChildCall(_)) = signal {
                        self.turn.apply(input, Instant::now());
                    }
                }
                () = &mut ended => return,
            }
        }
    }

    fn runtime(&mut self) -> Result<&mut Runtime, Ending> {
        self.worker.runtime.as_mut().ok_or_else(|| Ending::error("the session's sandbox is gone"))
    }

    /// Cancel-safe.
    async fn next(&mut self, cancel: &CancellationToken) -> Wakeup {
        let input = |input| Wakeup::Signal(Signal::Input(input));
        let deadline = self.turn.deadline();
        let runtime = self.worker.runtime.as_mut();
        let (alerts, agent) =
            runtime.map(|runtime| (&mut runtime.alerts, runtime.agent.as_mut())).unzip();
        // Reports are not read until the work has been sent, since earlier ones are not about this
        // turn or can wait for it.
        let reports = agent
            .flatten()
            .map(|(agent, _)| &mut agent.reports)
            .or(self.command.as_mut().map(|(_, reports)| reports))
            .filter(|_| self.handover.work().is_none());
        let wait = self.turn.changes_wait().filter(|_| *self.tools_may_run.borrow());
        let update = self.recording.as_mut().map(|recording| async move {
            if let Some(until) = wait {
                tokio::time::sleep_until(until.into()).await;
            }
            recording.next().await
        });
        let overdue = deadline.is_some_and(|at| at <= Instant::now());
        tokio::select! {
            biased;
            ending = stopped(cancel, &self.worker.executor) => Wakeup::Signal(Signal::End(ending)),
            () = or_never(self.overlap.as_ref().map(CancellationToken::cancelled)) => Wakeup::Overlap,
            Some(alert) = or_never(alerts.map(mpsc::Receiver::recv)), if !overdue => Wakeup::Alert(alert),
            // A call's end has to be seen before the runtime's reaction to it.
            Some(signal) = self.signals.recv(), if !overdue => Wakeup::Signal(signal),
            wakeup = async {
                tokio::select! {
                    report = or_never(reports.map(mpsc::Receiver::recv)) => {
                        input(Input::Report(report.unwrap_or(Report::Lost(Fault::Closed))))
                    }
                    update = or_never(update) => Wakeup::Files(update),
                }
            }, if !overdue => wakeup,
            () = or_never(deadline.map(|at| tokio::time::sleep_until(at.into()))) => input(Input::Deadline),
        }
    }

    async fn handle_wakeup(&mut self, wakeup: Wakeup) -> Result<(), Ending> {
        if let Some(share) = &self.cost_share {
            self.turn.set_other_attempts_cost(share.of_others());
        }
        match wakeup {
            Wakeup::Signal(signal) => self.handle_signal(signal).await?,
            Wakeup::Files(Ok(Update::Ready(bookmark))) => {
                // The bookmark is stored before anything can change, so that a crash loses none.
                self.progress.bookmark = Some(bookmark);
                self.worker.log.save_progress(&self.progress);
                self.worker.publish().await.map_err(Ending::error)?;
                let recorder = self.recording.as_ref().and_then(Recording::recorder);
                let recorders = recorder.map(|own| self.enforcer.recorders(own)).unwrap_or_default();
                self.runtime()?.writes.open(recorders);
                self.tools_may_run.send_replace(true);
                self.hand_over().await?;
            }
            Wakeup::Files(Ok(update)) => self.worker.log.push_update(update),
            Wakeup::Files(Err(error)) => return Err(Ending::untracked(error)),
            Wakeup::Overlap => {
                let message = "another turn is writing to this folder, and a file that both change cannot be undone without \
                               --force; --staged keeps agents apart";
                self.worker.log.push(notice("overlap", message));
                self.overlap = None;
            }
            Wakeup::Alert(Alert::Event(kind)) => {
                self.withheld.note_event(&kind);
                self.worker.log.push(kind);
            }
            Wakeup::Alert(Alert::AskHost { host, port, mut allowed }) => self.spawn_task(|enforcer| async move {
                tokio::select! {
                    judged = enforcer.judge(Subject::Network { host, port }) => drop(allowed.send(judged.is_ok())),
                    () = allowed.closed() => {}
                }
            }),
            Wakeup::Alert(Alert::End(ending)) => return Err(ending),
        }
        Ok(())
    }

    /// Spawns a task that is aborted when the turn ends.
    fn spawn_task<F: Future<Output = ()> + Send + 'static>(
        &mut self,
        job: impl FnOnce(Arc<Enforcer>) -> F,
    ) {
        while self.background_tasks.try_join_next().is_some() {}
        self.background_tasks.spawn(job(self.enforcer.clone()));
    }
}
