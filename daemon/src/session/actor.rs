//! The task that owns one session: its queue of turns, and whether it is open and warm.
//!
//! The task lives for as long as someone holds the session's handle. While the session is open
//! or has work, it holds the handle itself.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use cavvy_proto::v1::{CancelResponse, SessionState};
use tokio::sync::{OwnedSemaphorePermit, mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::capacity::Capacity;
use super::data::SessionData;
use super::handle::{Command, PlannedRequest, SessionHandle};
use super::request::{Accepted, MAX_TITLE};
use super::{cleanup, evictions};
use crate::execute::{Admission, Drain, Executor, Job, Slot, Status, TurnTask, Worker};
use crate::future::or_never;
use crate::harness::InterfaceLink;
use crate::history::EventLog;
use crate::history::checkpoint::Checkpoint;
use crate::journal::{self, Acceptance, Action, Record};
use crate::plan::{Plan, Planner};
use crate::request::{Reason, Refusal, busy, not_found};
use crate::runtime::WarmSlot;
use crate::text;

/// Commands that wait for the task. None of them takes long, and turns run beside them.
const INBOX: usize = 16;

enum Phase {
    Idle(Box<Worker>),
    Running {
        turn: u32,
        cancel: CancellationToken,
        task: JoinHandle<(Box<Worker>, Result<(), journal::Error>)>,
    },
    /// The session was removed, or its journal failed. Every command gets this refusal.
    Gone(Refusal),
}

/// The task that owns one session, and runs its turns one after the other.
pub struct Actor {
    data: Arc<SessionData>,
    capacity: Arc<Capacity>,
    stopping: CancellationToken,
    drain: Drain,
    /// One for each turn that has not ended, unless the session is a sub-agent's.
    admissions: Vec<Admission>,
    /// As of the last accepted request.
    record: Record,
    phase: Phase,
    queue: VecDeque<(u32, Job)>,
    status: watch::Sender<Status>,
    handle: Weak<SessionHandle>,
    /// The actor's own handle, which keeps it alive until the session closes.
    keep_alive: Option<Arc<SessionHandle>>,
    open: Option<OwnedSemaphorePermit>,
    warm_slot: Option<WarmSlot>,
    idle_since: Instant,
    checkpoint: Option<Result<Arc<Checkpoint>, Refusal>>,
}

impl Actor {
    /// Starts the task of a session that has none.
    pub fn spawn(
        data: Arc<SessionData>,
        capacity: Arc<Capacity>,
        planner: Arc<Planner>,
        executor: Arc<Executor>,
        record: Record,
    ) -> Arc<SessionHandle> {
        let (inbox, commands) = mpsc::channel(INBOX);
        let status = watch::Sender::new(Status {
            is_open: false,
            enforcer: Weak::new(),
            running_cost: Default::default(),
            state: SessionState::Closed,
            turns: record.turns,
            finished: record.finished,
            last_seq: record.last_seq,
            recent: Arc::default(),
            gone: None,
            last_interface: None,
            needs_interface: false,
            interface_notices: Vec::new(),
        });
        let (stopping, drain) =
            (executor.shutdown.stopping.clone(), executor.shutdown.drain.clone());
        let worker = Worker {
            executor: executor.clone(),
            session: record.id.clone(),
            workdir: record.workdir.clone(),
            log: EventLog::new(data.journal.clone(), &record),
            runtime: None,
            git: Arc::default(),
            background: None,
            notices: Vec::new(),
            status: status.clone(),
        };
        let handle = Arc::new(SessionHandle::new(
            planner,
            executor,
            record.clone(),
            status.subscribe(),
            inbox,
        ));
        let actor = Self {
            data,
            capacity,
            stopping,
            drain,
            admissions: Vec::new(),
            record,
            phase: Phase::Idle(Box::new(worker)),
            queue: VecDeque::new(),
            status,
            handle: Arc::downgrade(&handle),
            keep_alive: None,
            open: None,
            warm_slot: None,
            idle_since: Instant::now(),
            checkpoint: None,
        };
        tokio::spawn(actor.run(commands));
        handle
    }

    async fn run(mut self, mut inbox: mpsc::Receiver<Command>) {
        loop {
            let limits = &self.data.config.get().limits;
            // An interface closes its session itself.
            let idle = matches!(self.phase, Phase::Idle(_))
                && self.open.is_some()
                && !self.has_interface();
            let task = match &mut self.phase {
                Phase::Running { task, .. } => Some(task),
                Phase::Idle(_) | Phase::Gone(_) => None,
            };
            let stop_at = self.idle_since + limits.idle.0;
            tokio::select! {
                command = inbox.recv() => match command {
                    Some(command) => self.handle_command(command).await,
                    None => return,
                },
                ended = or_never(task) => match ended {
                    Ok((worker, Ok(()))) => self.resume_after(worker),
                    Ok((_, Err(error))) => self.fail(error.into()),
                    Err(error) => self.fail(Refusal::storage(format!("the turn's task failed: {error}"))),
                },
                () = or_never(self.warm_slot.as_ref().map(|slot| slot.lost_by(stop_at))) => self.stop_runtime().await,
                () = tokio::time::sleep_until(self.idle_since + limits.close_after.0), if idle => self.open = None,
                () = self.stopping.cancelled(), if self.open.is_some() => self.open = None,
            }
            self.advance().await;
        }
    }

    async fn handle_command(&mut self, command: Command) {
        // A caller that has left needs no reply.
        match command {
            Command::Submit(request, reply) => drop(reply.send(self.submit(*request).await)),
            Command::Cancel(turn, reply) => {
                drop(reply.send(self.exists().map(|()| self.cancel(turn))))
            }
            Command::Release(reply) => {
                self.open = None;
                drop(reply.send(self.exists().map(|()| self.record.turns)));
            }
            Command::Checkpoint(reply) => drop(reply.send(self.checkpoint().await)),
            Command::KeepBackgroundChanges(reply) => {
                if let Phase::Idle(worker) = &mut self.phase {
                    worker.keep_background_changes().await;
                }
                drop(reply.send(self.exists()));
            }
            Command::Skip(turn, reply) => drop(reply.send(self.skip_to(turn).await)),
            Command::Remove(reply) => drop(reply.send(self.mark_removed().await)),
        }
    }

    fn has_interface(&self) -> bool {
        self.status.borrow().interface().is_some()
    }

    /// Makes this the session's interface, and starts it unless a turn comes first.
    async fn open_interface(
        &mut self,
        link: InterfaceLink,
        plan: &mut Plan,
    ) -> Result<(), Refusal> {
        self.status.send_modify(|status| status.last_interface = Some(link));
        self.warm_slot = None;
        let _ = self.checkpoint().await;
        if let Phase::Idle(worker) = &mut self.phase
            && self.queue.is_empty()
        {
            worker.start_interface(plan).await?;
            let all = plan.notices.iter().chain(worker.runtime.iter().flat_map(|it| &it.notices));
            let notices = all.filter_map(|kind| match kind {
                cavvy_proto::v1::event::Kind::Notice(notice) => Some(notice.clone()),
                _ => None,
            });
            self.status.send_modify(|status| status.interface_notices = notices.collect());
        }
        Ok(())
    }

    fn exists(&self) -> Result<(), Refusal> {
        match &self.phase {
            Phase::Gone(refusal) => Err(refusal.clone()),
            Phase::Idle(_) | Phase::Running { .. } => Ok(()),
        }
    }

    async fn submit(
        &mut self,
        PlannedRequest { mut plan, parent, task, keep_open, receipt, interface }: PlannedRequest,
    ) -> Result<Accepted, Refusal> {
        self.exists()?;
        // A sub-agent's turn is part of one that has been admitted.
        if parent.is_none() && self.stopping.is_cancelled() {
            return Err(Refusal::shutting_down());
        }
        let admission = task.is_some() && parent.is_none();
        let admission = admission.then(|| self.drain.admit(&self.record.id)).transpose()?;
        // An undo or a discard may be what frees the space.
        if !matches!(task, Some(TurnTask::Files(_))) {
            cleanup::room_for_a_turn(&self.data).await?;
        }
        let keep_open = keep_open.unwrap_or(self.open.is_some())
            || (self.open.is_some() && self.has_interface());
        let opening = (keep_open && self.open.is_none())
            .then(|| self.capacity.open.clone().try_acquire_owned());
        let opening = opening
            .transpose()
            .map_err(|_| full("sessions are open; close some, or raise max_open"))?;
        if let Some(link) = interface {
            self.open_interface(link, &mut plan).await?;
        }
        let slot = match &task {
            Some(task) => Some(self.slot(&plan, task.action()).await?),
            None => None,
        };

        let turn = task.as_ref().map(|task| (task.action(), task.describe()));
        let mut record = Record { updated: SystemTime::now(), ..self.record.clone() };
        if plan.stores_options {
            record.options = plan.settings.options().clone();
        }
        if record.creator.is_unknown() {
            record.creator = plan.caller.account.id.clone();
        }
        record.turns += u32::from(turn.is_some());
        if let Some((_, prompt)) = turn.as_ref().filter(|_| record.title.is_empty()) {
            record.title = text::head(prompt.trim(), MAX_TITLE).into();
        }
        self.data.journal.accept(Acceptance { record: record.clone(), turn, receipt }).await?;

        self.open = opening.or(self.open.take()).filter(|_| keep_open);
        self.idle_since = Instant::now();
        self.keep_alive = self.handle.upgrade();
        if let Some(handle) = &self.keep_alive {
            handle.accepted(record.clone(), &plan);
        }
        let accepted = Accepted { turn: record.turns, from_seq: self.status.borrow().last_seq + 1 };
        self.record = record;
        self.admissions.extend(admission);
        if let Some((task, slot)) = task.zip(slot) {
            self.queue.push_back((
                accepted.turn,
                Job { plan, parent, task, slot, cancel: CancellationToken::new() },
            ));
        }
        // The caller may ask about the session as soon as it has the reply.
        self.advance().await;
        Ok(accepted)
    }

    /// A turn that can start now gets its sandbox first, so that a failure there is a refusal.
    async fn slot(&mut self, plan: &Plan, action: Action) -> Result<Slot, Refusal> {
        // This must come before the runtime starts. A failure concerns only a fork or an export.
        let _ = self.checkpoint().await;
        if let Phase::Idle(worker) = &mut self.phase
            && let Some(permit) = worker.try_permit(plan, action).await?
        {
            return Ok(Slot::Running(permit));
        }
        let permit = self.capacity.queued.clone().try_acquire_owned();
        permit
            .map(Slot::Waiting)
            .map_err(|_| full("turns are waiting; try again later, or raise max_queued"))
    }

    fn cancel(&mut self, which: Option<u32>) -> CancelResponse {
        let chosen = |turn: u32| which.is_none_or(|which| which == turn);
        let mut cancelled = CancelResponse::default();
        if let Phase::Running { turn, cancel, .. } = &self.phase
            && chosen(*turn)
        {
            cancel.cancel();
            cancelled.ended.push(*turn);
        }
        for (turn, job) in self.queue.iter().filter(|(turn, _)| chosen(*turn)) {
            job.cancel.cancel();
            if which.is_none() { &mut cancelled.ended } else { &mut cancelled.withdrawn }
                .push(*turn);
        }
        cancelled
    }

    /// The session's latest checkpoint. While a turn runs, it is the one that was taken before that
    /// turn.
    async fn checkpoint(&mut self) -> Result<Arc<Checkpoint>, Refusal> {
        match (&self.checkpoint, &self.phase) {
            (_, Phase::Gone(refusal)) => Err(refusal.clone()),
            (Some(Ok(checkpoint)), _) => Ok(checkpoint.clone()),
            (failed, Phase::Running { .. }) => failed.clone().unwrap_or_else(|| Err(busy())),
            (_, Phase::Idle(worker)) => {
                let taken = Checkpoint::take(&self.data.state, &self.record.id, &worker.log).await;
                self.checkpoint.insert(taken.map(Arc::new)).clone()
            }
        }
    }

    async fn skip_to(&mut self, turn: u32) -> Result<Record, Refusal> {
        self.exists()?;
        let (Phase::Idle(worker), true) = (&mut self.phase, self.queue.is_empty()) else {
            return Err(busy());
        };
        self.checkpoint = None;
        while self.record.turns < turn {
            let record = Record { turns: self.record.turns + 1, ..self.record.clone() };
            let turn = Some((Action::Run, String::new()));
            let acceptance = Acceptance { record: record.clone(), turn, receipt: None };
            self.data.journal.accept(acceptance).await?;
            self.record = record;
            if let Err(error) = worker.skip(&self.record.options).await {
                self.fail(error.clone().into());
                return Err(error.into());
            }
        }
        Ok(self.record.clone())
    }

    async fn mark_removed(&mut self) -> Result<(), Refusal> {
        self.exists()?;
        if matches!(self.phase, Phase::Running { .. }) {
            return Err(busy());
        }
        self.stop_runtime().await;
        cleanup::mark_removed(&self.data, &self.record.id).await?;
        self.fail(not_found(&self.record.id));
        Ok(())
    }

    fn resume_after(&mut self, worker: Box<Worker>) {
        self.phase = Phase::Idle(worker);
        self.admissions.pop();
        self.checkpoint = None;
        self.idle_since = Instant::now();
    }

    /// Makes the actor refuse all further commands. Unfinished turns get their `done` when the
    /// session is next loaded.
    fn fail(&mut self, refusal: Refusal) {
        if refusal.reason != Reason::SessionNotFound {
            tracing::error!(session = &*self.record.id, "{refusal}");
        }
        self.status.send_modify(|status| {
            (status.gone, status.recent) = (Some(refusal.clone()), Arc::default())
        });
        self.phase = Phase::Gone(refusal);
        self.queue.clear();
        self.admissions.clear();
        self.open = None;
    }

    async fn stop_runtime(&mut self) {
        self.warm_slot = None;
        if let Phase::Idle(worker) = &mut self.phase {
            worker.stop_runtime().await;
            self.checkpoint = None;
        }
    }

    /// Starts the next turn, or else idles or closes, and publishes the new status.
    async fn advance(&mut self) {
        if matches!(self.phase, Phase::Idle(_)) && self.queue.is_empty() && self.open.is_none() {
            self.stop_runtime().await;
        }
        self.publish();
        if let Phase::Idle(worker) = &self.phase
            && (worker.runtime.is_some() || !self.queue.is_empty())
        {
            if self.queue.is_empty() && !self.has_interface() {
                self.warm_slot.get_or_insert_with(|| self.capacity.warm.join());
            }
            // Taking the checkpoint now, after `done`, keeps it from delaying the next turn. A
            // failure concerns only a fork or an export, which report it.
            if self.checkpoint.is_none() {
                let _ = self.checkpoint().await;
            }
            self.start_next();
        }
        if self.status.borrow().state == SessionState::Closed
            && let Some(handle) = self.keep_alive.take()
        {
            handle.closed();
            tokio::spawn(cleanup::measure(self.data.clone(), self.record.id.clone()));
        }
    }

    fn start_next(&mut self) {
        let Some((turn, mut job)) = self.queue.pop_front() else { return };
        self.warm_slot = None;
        let Phase::Idle(mut worker) = std::mem::replace(&mut self.phase, Phase::Gone(busy()))
        else {
            return;
        };
        let (cancel, creator) = (job.cancel.clone(), self.record.creator.clone());
        let data = self.data.clone();
        worker.log.announce_to(job.parent.is_none().then_some(&data.activity), &self.record);
        // Nothing rewinds a sub-agent, and a new session has no conversation to go back to.
        let is_wanted = job.parent.is_none()
            && self.record.options.harness.as_deref() != Some(crate::harness::COMMAND)
            && (turn > 1 || self.record.forked_from.is_some());
        let checkpoint = self.checkpoint.clone().and_then(Result::ok).filter(|_| is_wanted);
        let task = tokio::spawn(async move {
            // No user reads a sub-agent's turn.
            if matches!(job.task, TurnTask::Work(_)) && job.parent.is_none() {
                job.plan.notices.extend(evictions::notices(&data, creator).await);
            }
            let outcome = worker.run_after(checkpoint, job).await;
            (worker, outcome)
        });
        self.phase = Phase::Running { turn, cancel, task };
    }

    /// A turn's `done` becomes visible only here, together with the state that follows it.
    fn publish(&self) {
        self.status.send_modify(|status| {
            (status.turns, status.is_open) = (self.record.turns, self.open.is_some());
            status.needs_interface = self.queue.is_empty()
                && matches!(&self.phase, Phase::Idle(worker) if !worker.has_interface());
            match &self.phase {
                Phase::Running { .. } => {}
                Phase::Gone(_) => status.state = SessionState::Closed,
                Phase::Idle(worker) => {
                    (status.last_seq, status.finished) = (worker.log.last_seq, worker.log.finished);
                    status.recent = worker.log.recent.clone();
                    status.state = match (self.queue.is_empty(), &self.open, &worker.runtime) {
                        (false, ..) => SessionState::Running,
                        (true, None, _) => SessionState::Closed,
                        (true, Some(_), Some(_)) => SessionState::Warm,
                        (true, Some(_), None) => SessionState::Idle,
                    };
                }
            }
        });
    }
}

fn full(what: &str) -> Refusal {
    Refusal::new(Reason::QueueFull, format!("too many {what} under [limits]"))
}
