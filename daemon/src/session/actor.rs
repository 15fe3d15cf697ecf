//! The task that owns one session: its queue of turns, and whether it is open and warm.
//!
//! The task lives for as long as someone holds the session's handle. While the session is open
//! or has work, it holds the handle itself.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use cavvy_proto::v1::SessionState;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::checkpoint::Checkpoint;
use super::drive::or_never;
use super::handle::Handle;
use super::log::Log;
use super::plan::Plan;
use super::warm::WarmPlace;
use super::worker::{Job, Ticket, Worker};
use super::{Accepted, Cancelled, Services, Status, Task, evictions};
use crate::journal::{self, Acceptance, Action, Receipt, Record};
use crate::request::refusal::{Reason, Refusal};
use crate::text;

pub const MAX_TITLE: usize = 120;

type Reply<T> = oneshot::Sender<Result<T, Refusal>>;

pub enum Command {
    Submit(Box<Submission>, Reply<Accepted>),
    /// Cancels one turn, or all.
    Cancel(Option<u32>, Reply<Cancelled>),
    /// Closes the session once its turns have ended. The reply is the number of the last.
    Release(Reply<u32>),
    Checkpoint(Reply<Arc<Checkpoint>>),
    /// Adds turns that did nothing, up to this number.
    Skip(u32, Reply<Record>),
    /// Makes the session cease to exist, unless a turn is running.
    Doom(Reply<()>),
}

/// A request that has been planned. Without a task it only opens the session.
pub struct Submission {
    pub plan: Plan,
    pub task: Option<Task>,
    /// Whether the session is open afterwards, if the request has a say in that.
    pub keep: Option<bool>,
    pub receipt: Option<Receipt>,
}

enum Phase {
    Idle(Box<Worker>),
    Running {
        turn: u32,
        cancel: CancellationToken,
        task: JoinHandle<(Box<Worker>, Result<(), journal::Error>)>,
    },
    /// The session was removed, or its journal failed. It answers everything with this.
    Gone(Refusal),
}

pub struct Actor {
    services: Arc<Services>,
    /// As of the last accepted request.
    record: Record,
    phase: Phase,
    queue: VecDeque<(u32, Job)>,
    status: watch::Sender<Status>,
    handle: Weak<Handle>,
    /// Held while the session is anything but closed.
    hold: Option<Arc<Handle>>,
    open: Option<OwnedSemaphorePermit>,
    stay_warm: Arc<AtomicBool>,
    warm_place: Option<WarmPlace>,
    idle_since: Instant,
    checkpoint: Option<Result<Arc<Checkpoint>, Refusal>>,
}

impl Actor {
    pub fn new(
        services: Arc<Services>,
        record: Record,
        status: watch::Sender<Status>,
        handle: Weak<Handle>,
    ) -> Self {
        let stay_warm = Arc::new(AtomicBool::new(false));
        let worker = Worker {
            services: services.clone(),
            session: record.id.clone(),
            workdir: record.workdir.clone(),
            log: Log::new(services.journal.clone(), &record),
            runtime: None,
            background: None,
            status: status.clone(),
            stay_warm: stay_warm.clone(),
        };
        Self {
            services,
            record,
            phase: Phase::Idle(Box::new(worker)),
            queue: VecDeque::new(),
            status,
            handle,
            hold: None,
            open: None,
            stay_warm,
            warm_place: None,
            idle_since: Instant::now(),
            checkpoint: None,
        }
    }

    pub async fn run(mut self, mut inbox: mpsc::Receiver<Command>) {
        let services = self.services.clone();
        loop {
            let limits = &services.config().limits;
            let idle = matches!(self.phase, Phase::Idle(_)) && self.open.is_some();
            let task = match &mut self.phase {
                Phase::Running { task, .. } => Some(task),
                Phase::Idle(_) | Phase::Gone(_) => None,
            };
            let cool_at = self.idle_since + limits.idle.0;
            tokio::select! {
                command = inbox.recv() => match command {
                    Some(command) => self.obey(command).await,
                    None => return,
                },
                ended = or_never(task) => match ended {
                    Ok((worker, Ok(()))) => self.resume_after(worker),
                    Ok((_, Err(error))) => self.fail(error.into()),
                    Err(error) => self.fail(Refusal::storage(format!("the turn's task failed: {error}"))),
                },
                () = or_never(self.warm_place.as_ref().map(|place| place.lost_by(cool_at))) => self.cool_down().await,
                () = tokio::time::sleep_until(self.idle_since + limits.close_after.0), if idle => self.open = None,
                () = services.draining.cancelled(), if self.open.is_some() => self.open = None,
            }
            self.advance().await;
        }
    }

    async fn obey(&mut self, command: Command) {
        // A caller that has left needs no reply.
        match command {
            Command::Submit(submission, reply) => drop(reply.send(self.submit(*submission).await)),
            Command::Cancel(turn, reply) => {
                drop(reply.send(self.exists().map(|()| self.cancel(turn))))
            }
            Command::Release(reply) => {
                self.open = None;
                drop(reply.send(self.exists().map(|()| self.record.turns)));
            }
            Command::Checkpoint(reply) => drop(reply.send(self.checkpoint().await)),
            Command::Skip(turn, reply) => drop(reply.send(self.skip_to(turn).await)),
            Command::Doom(reply) => drop(reply.send(self.doom().await)),
        }
    }

    fn exists(&self) -> Result<(), Refusal> {
        match &self.phase {
            Phase::Gone(refusal) => Err(refusal.clone()),
            Phase::Idle(_) | Phase::Running { .. } => Ok(()),
        }
    }

    async fn submit(
        &mut self,
        Submission { plan, task, keep, receipt }: Submission,
    ) -> Result<Accepted, Refusal> {
        self.exists()?;
        if self.services.draining.is_cancelled() {
            return Err(Refusal::shutting_down());
        }
        // An undo or a discard may be what frees the space.
        if !matches!(task, Some(Task::Files(_))) {
            super::retention::room_for_a_turn(&self.services).await?;
        }
        let keep = keep.unwrap_or(self.open.is_some());
        let opening =
            (keep && self.open.is_none()).then(|| self.services.open.clone().try_acquire_owned());
        let opening = opening
            .transpose()
            .map_err(|_| full("sessions are open; close some, or raise max_open"))?;
        let ticket = match &task {
            Some(task) => Some(self.ticket(&plan, task.action()).await?),
            None => None,
        };

        let turn = task.as_ref().map(|task| (task.action(), task.describe()));
        let mut record = Record {
            options: plan.options.clone(),
            updated: SystemTime::now(),
            ..self.record.clone()
        };
        if record.creator.is_unknown() {
            record.creator = plan.caller.account.id.clone();
        }
        record.turns += u32::from(turn.is_some());
        if let Some((_, prompt)) = turn.as_ref().filter(|_| record.title.is_empty()) {
            record.title = text::head(prompt.trim(), MAX_TITLE).into();
        }
        self.services.journal.accept(Acceptance { record: record.clone(), turn, receipt }).await?;

        self.open = opening.or(self.open.take()).filter(|_| keep);
        self.idle_since = Instant::now();
        self.hold = self.handle.upgrade();
        if let Some(handle) = &self.hold {
            handle.accepted(record.clone(), plan.caller.clone());
        }
        let accepted = Accepted { turn: record.turns, from_seq: self.status.borrow().last_seq + 1 };
        self.record = record;
        if let Some((task, ticket)) = task.zip(ticket) {
            self.queue.push_back((
                accepted.turn,
                Job { plan, task, ticket, cancel: CancellationToken::new() },
            ));
        }
        // The caller may ask about the session as soon as it has the reply.
        self.advance().await;
        Ok(accepted)
    }

    /// A turn that can start now gets its sandbox first, so that a failure there is a refusal.
    async fn ticket(&mut self, plan: &Plan, action: Action) -> Result<Ticket, Refusal> {
        // This must come before the runtime starts. A failure concerns only a fork or an export.
        let _ = self.checkpoint().await;
        if let Phase::Idle(worker) = &mut self.phase
            && let Some(seat) = worker.try_seat(plan, action).await?
        {
            return Ok(Ticket::Running(seat));
        }
        let place = self.services.queued.clone().try_acquire_owned();
        place
            .map(Ticket::Waiting)
            .map_err(|_| full("turns are waiting; try again later, or raise max_queued"))
    }

    fn cancel(&mut self, which: Option<u32>) -> Cancelled {
        let chosen = |turn: u32| which.is_none_or(|which| which == turn);
        let mut cancelled = Cancelled::default();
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

    /// While a turn runs, this is the one that was taken before it.
    async fn checkpoint(&mut self) -> Result<Arc<Checkpoint>, Refusal> {
        match (&self.checkpoint, &self.phase) {
            (_, Phase::Gone(refusal)) => Err(refusal.clone()),
            (Some(Ok(checkpoint)), _) => Ok(checkpoint.clone()),
            (failed, Phase::Running { .. }) => failed.clone().unwrap_or_else(|| Err(busy())),
            (_, Phase::Idle(worker)) => {
                let taken =
                    Checkpoint::take(&self.services.state, &self.record.id, &worker.log).await;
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
            self.services.journal.accept(acceptance).await?;
            self.record = record;
            if let Err(error) = worker.skip(&self.record.options).await {
                self.fail(error.clone().into());
                return Err(error.into());
            }
        }
        Ok(self.record.clone())
    }

    async fn doom(&mut self) -> Result<(), Refusal> {
        self.exists()?;
        if matches!(self.phase, Phase::Running { .. }) {
            return Err(busy());
        }
        self.cool_down().await;
        super::retention::doom(&self.services, &self.record.id).await?;
        self.fail(super::not_found(&self.record.id));
        Ok(())
    }

    fn resume_after(&mut self, worker: Box<Worker>) {
        self.phase = Phase::Idle(worker);
        self.checkpoint = None;
        self.idle_since = Instant::now();
    }

    /// The turns that have no `done` get theirs when the session is next loaded.
    fn fail(&mut self, refusal: Refusal) {
        if refusal.reason != Reason::SessionNotFound {
            tracing::error!(session = self.record.id, "{refusal}");
        }
        self.status.send_modify(|status| {
            (status.gone, status.recent) = (Some(refusal.clone()), Arc::default())
        });
        self.phase = Phase::Gone(refusal);
        self.queue.clear();
        self.open = None;
    }

    async fn cool_down(&mut self) {
        self.warm_place = None;
        if let Phase::Idle(worker) = &mut self.phase {
            worker.cool_down().await;
            self.checkpoint = None;
        }
    }

    /// Starts the next turn, or goes to rest, and tells clients.
    async fn advance(&mut self) {
        if matches!(self.phase, Phase::Idle(_)) && self.queue.is_empty() && self.open.is_none() {
            self.cool_down().await;
        }
        self.publish();
        if let Phase::Idle(worker) = &self.phase
            && (worker.runtime.is_some() || !self.queue.is_empty())
        {
            if self.queue.is_empty() {
                self.warm_place.get_or_insert_with(|| self.services.warm.join());
            }
            // Taking it now, after `done`, keeps it out of the next turn's way. A failure
            // concerns only a fork or an export, which report it.
            if self.checkpoint.is_none() {
                let _ = self.checkpoint().await;
            }
            self.start_next();
        }
        self.stay_warm.store(self.open.is_some() || !self.queue.is_empty(), Ordering::Relaxed);
        if self.status.borrow().state == SessionState::Closed
            && let Some(handle) = self.hold.take()
        {
            handle.closed();
            tokio::spawn(super::retention::measure(self.services.clone(), self.record.id.clone()));
        }
    }

    fn start_next(&mut self) {
        let Some((turn, mut job)) = self.queue.pop_front() else { return };
        self.warm_place = None;
        self.stay_warm.store(self.open.is_some() || !self.queue.is_empty(), Ordering::Relaxed);
        let Phase::Idle(mut worker) = std::mem::replace(&mut self.phase, Phase::Gone(busy()))
        else {
            return;
        };
        let (cancel, creator) = (job.cancel.clone(), self.record.creator.clone());
        let task = tokio::spawn(async move {
            // No user reads a sub-agent's turn.
            if matches!(job.task, Task::Work(_)) && job.plan.oversight.lineage.is_none() {
                job.plan.notices.extend(evictions::notices(&worker.services, creator).await);
            }
            let outcome = worker.run(job).await;
            (worker, outcome)
        });
        self.phase = Phase::Running { turn, cancel, task };
    }

    /// A turn's `done` becomes visible only here, together with the state that follows it.
    fn publish(&self) {
        self.status.send_modify(|status| {
            status.turns = self.record.turns;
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

pub fn busy() -> Refusal {
    Refusal::new(
        Reason::SessionBusy,
        "the session has a turn that has not ended; wait for it, or cancel it",
    )
}
