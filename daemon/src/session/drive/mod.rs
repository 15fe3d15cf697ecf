//! Connects one running turn's state machine to the world: it feeds in what the runtime, the
//! gate and the file tracker say, and performs the effects.

mod effects;
mod opening;
mod signals;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use cavvy_files::{Recording, Scope, Update};
use cavvy_policy::Subject;
use cavvy_proto::v1::StopReason;
use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinSet, unconstrained};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

pub use self::opening::judge_alone;
use super::Work;
use super::events::notice;
use super::gate::{Gate, Signal};
use super::log::Progress;
use super::memory::Memo;
use super::plan::Plan;
use super::runtime::{Alert, Runtime};
use super::turn::{Ending, Input, Leave, Tally, Turn};
use super::worker::{Worker, stopped, untracked};
use crate::gateway::Opening;
use crate::harness::{Fault, Report};
use crate::journal::Conversation;
use crate::request::options::{Options, Permissions};

/// The most inputs that share one commit.
const BATCH: usize = 512;

#[derive(Default)]
pub struct Driven {
    pub ending: Ending,
    pub tally: Tally,
    /// Absent if nothing can have changed the workdir.
    pub recording: Option<Recording>,
    /// The files that an undo or an apply had to leave.
    pub left: Vec<PathBuf>,
    /// Whether the runtime ended its work in good order, and so could take more.
    pub settled: bool,
}

pub struct Drive<'a> {
    worker: &'a mut Worker,
    plan: Plan,
    turn: Turn,
    progress: Progress,
    /// The work, until it is handed over.
    work: Option<Work>,
    /// Whether the policies have passed the work.
    cleared: bool,
    /// The prompt, in case the runtime lacks the conversation and has to be started again.
    prompt: Option<String>,
    recording: Option<Recording>,
    tools_may_run: watch::Sender<bool>,
    gate: Arc<Gate>,
    signals: mpsc::Receiver<Signal>,
    /// The model calls that wait to leave, the oldest first.
    leaves: VecDeque<oneshot::Sender<Leave>>,
    /// What may wait for a person or a program, and then sends a signal.
    jobs: JoinSet<()>,
    opening: Option<Opening>,
    command: Option<(AbortOnDropHandle<()>, mpsc::Receiver<Report>)>,
    overlap: CancellationToken,
    told_overlap: bool,
}

enum Arrival {
    Signal(Signal),
    Files(Result<Update, cavvy_files::Error>),
    Alert(Alert),
    Overlap,
}

impl<'a> Drive<'a> {
    /// The worker's runtime must be warm.
    pub async fn run(
        worker: &'a mut Worker,
        mut plan: Plan,
        work: Work,
        cancel: &CancellationToken,
        overlap: CancellationToken,
    ) -> Driven {
        let (gate, signals) = match opening::gate(worker, &mut plan).await {
            Ok(opened) => opened,
            Err(ending) => return Driven { ending, ..Driven::default() },
        };
        worker.services.desk.open_gate(&worker.session, &gate);
        let writable = plan.options.permissions != Some(Permissions::ReadOnly);
        let mut drive = Self {
            turn: Turn::new(opening::rules(worker, &mut plan, &gate), Instant::now()),
            recording: writable.then(|| worker.record(plan.launch.staged, &plan.options)),
            tools_may_run: watch::Sender::new(!writable),
            worker,
            plan,
            progress: Progress::default(),
            work: Some(work),
            cleared: false,
            prompt: None,
            gate,
            signals,
            leaves: VecDeque::new(),
            jobs: JoinSet::new(),
            opening: None,
            command: None,
            overlap,
            told_overlap: false,
        };
        let Err(ending) = drive.until_the_end(cancel).await;
        drive.close(ending).await
    }

    async fn until_the_end(&mut self, cancel: &CancellationToken) -> Result<Infallible, Ending> {
        let mut notices = std::mem::take(&mut self.plan.notices);
        notices.append(&mut self.runtime()?.notices);
        notices.into_iter().for_each(|notice| self.worker.log.push(notice));
        self.submit().await?;
        loop {
            self.worker.publish().await.map_err(Ending::error)?;
            let mut arrival = Some(self.next(cancel).await);
            for taken in 1.. {
                let Some(next) = arrival else { break };
                self.take(next).await?;
                // tokio's own budget would end a batch after 128.
                let ready = || unconstrained(self.next(cancel)).now_or_never();
                arrival = (taken < BATCH).then(ready).flatten();
            }
            self.worker.log.check_size().map_err(Ending::error)?;
        }
    }

    async fn close(mut self, mut ending: Ending) -> Driven {
        (self.opening, self.jobs) = (None, JoinSet::new());
        self.end_children().await;
        self.signals.close();
        let log = &mut self.worker.log;
        if let Some(runtime) =
            self.worker.runtime.as_mut().filter(|_| self.plan.options.background != Some(true))
        {
            runtime.egress.shut().await;
            while let Ok(alert) = runtime.alerts.try_recv() {
                match alert {
                    Alert::Event(kind) => log.push(kind),
                    Alert::End(cause) if ending.reason == StopReason::Done => ending = cause,
                    Alert::End(_) | Alert::AskHost { .. } => {}
                }
            }
        }
        self.turn.close(&mut ending).into_iter().for_each(|kind| log.push(kind));
        let orderly =
            matches!(ending.reason, StopReason::Done | StopReason::Blocked | StopReason::Denied);
        let settled = orderly && self.work.is_none() && self.turn.is_idle();
        if let Some(conversation) = log.conversation.clone().filter(|_| settled) {
            log.save_conversation(Some(Conversation { established: true, ..conversation }));
        }
        if self.turn.tally().iterations > 0 {
            log.save_note("");
        }
        log.keep_unsaid(self.turn.unsaid());
        if ending.reason == StopReason::Done && self.plan.options.goal == Some(true) {
            // If this fails, the next prompt is only taken for more of the same goal.
            let _ = self.gate.memory().keep([Memo::GoalReached]).await;
        }
        let tools_were_free = *self.tools_may_run.borrow();
        if let Some(runtime) = &mut self.worker.runtime {
            runtime.ran_tools |= tools_were_free;
        }
        let recording = self.recording.filter(|_| tools_were_free);
        Driven { ending, tally: self.turn.tally(), recording, left: Vec::new(), settled }
    }

    /// What sub-agents spend until they are gone is still this turn's.
    async fn end_children(&mut self) {
        let gate = self.gate.clone();
        let mut ended = std::pin::pin!(gate.children.end());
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
    async fn next(&mut self, cancel: &CancellationToken) -> Arrival {
        let input = |input| Arrival::Signal(Signal::Input(input));
        let deadline = self.turn.deadline();
        let runtime = self.worker.runtime.as_mut();
        let (alerts, agent) =
            runtime.map(|runtime| (&mut runtime.alerts, runtime.agent.as_mut())).unzip();
        // What a runtime says before it has its prompt is not about this turn, or can wait for it.
        let reports = agent
            .flatten()
            .map(|(agent, _)| &mut agent.reports)
            .or(self.command.as_mut().map(|(_, reports)| reports))
            .filter(|_| self.work.is_none());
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
            ending = stopped(cancel, &self.worker.services) => Arrival::Signal(Signal::End(ending)),
            () = self.overlap.cancelled(), if !self.told_overlap => Arrival::Overlap,
            Some(alert) = or_never(alerts.map(mpsc::Receiver::recv)), if !overdue => Arrival::Alert(alert),
            // A call's end has to be seen before the runtime's reaction to it.
            Some(signal) = self.signals.recv(), if !overdue => Arrival::Signal(signal),
            arrival = async {
                tokio::select! {
                    report = or_never(reports.map(mpsc::Receiver::recv)) => {
                        input(Input::Report(report.unwrap_or(Report::Lost(Fault::Closed))))
                    }
                    update = or_never(update) => Arrival::Files(update),
                }
            }, if !overdue => arrival,
            () = or_never(deadline.map(|at| tokio::time::sleep_until(at.into()))) => input(Input::Deadline),
        }
    }

    async fn take(&mut self, arrival: Arrival) -> Result<(), Ending> {
        match arrival {
            Arrival::Signal(signal) => self.obey(signal).await?,
            Arrival::Files(Ok(Update::Ready(bookmark))) => {
                // The bookmark is stored before anything can change, so that a crash loses none.
                self.progress.bookmark = Some(bookmark);
                self.worker.log.save_progress(&self.progress);
                self.worker.publish().await.map_err(Ending::error)?;
                let keeper = self.recording.as_ref().and_then(Recording::keeper);
                let keepers = keeper.map(|own| self.gate.keepers(own)).unwrap_or_default();
                self.runtime()?.writes.open(keepers);
                self.tools_may_run.send_replace(true);
                self.hand_over().await?;
            }
            Arrival::Files(Ok(update)) => self.worker.log.push_update(update),
            Arrival::Files(Err(error)) => return Err(untracked(error)),
            Arrival::Overlap => {
                let message = "another turn is writing to this folder, and a file that both change cannot be undone without \
                               --force; --staged keeps agents apart";
                self.worker.log.push(notice("overlap", message));
                self.told_overlap = true;
            }
            Arrival::Alert(Alert::Event(kind)) => self.worker.log.push(kind),
            Arrival::Alert(Alert::AskHost { host, port, mut allowed }) => self.start(|gate| async move {
                tokio::select! {
                    judged = gate.judge(Subject::Network { host, port }) => drop(allowed.send(judged.is_ok())),
                    () = allowed.closed() => {}
                }
            }),
            Arrival::Alert(Alert::End(ending)) => return Err(ending),
        }
        Ok(())
    }

    /// Runs something beside the turn, until the turn ends.
    fn start<F: Future<Output = ()> + Send + 'static>(&mut self, job: impl FnOnce(Arc<Gate>) -> F) {
        while self.jobs.try_join_next().is_some() {}
        self.jobs.spawn(job(self.gate.clone()));
    }
}

pub(super) fn scope(options: &Options) -> Scope {
    if options.track_all == Some(true) { Scope::All } else { Scope::Default }
}

/// Waits for a future if there is one, and otherwise for ever.
pub(super) async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
