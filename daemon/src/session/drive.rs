//! Connects one running turn's state machine to the world: it feeds in what the runtime, the
//! gateway and the file tracker say, and performs the effects.

use std::future::pending;
use std::path::PathBuf;
use std::time::Instant;

use cavvy_files::{Recording, Scope, Update};
use cavvy_proto::v1::{StopReason, UserSource};
use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::Work;
use super::events::{notice, user};
use super::log::Progress;
use super::plan::Plan;
use super::runtime::Runtime;
use super::turn::{Effect, Ending, Input, Rules, Tally, Turn};
use super::worker::{Worker, stopped, untracked};
use crate::gateway::{Fact, Opening};
use crate::harness::{self, Fault, Report};
use crate::journal::Conversation;
use crate::options::{Options, Permissions};

/// What waits for the turn from the gateway or a command. After that, they wait.
const QUEUED: usize = 64;
/// The most inputs that share one commit.
const BATCH: usize = 512;
/// The limit on one turn's events, which only a runtime gone wrong can reach.
const MAX_TURN_BYTES: usize = 256 << 20;

pub struct Driven {
    pub ending: Ending,
    pub tally: Tally,
    /// Absent if nothing can have changed the workdir.
    pub recording: Option<Recording>,
    /// The files that an undo or an apply had to leave.
    pub left: Vec<PathBuf>,
}

pub struct Drive<'a> {
    worker: &'a mut Worker,
    plan: Plan,
    turn: Turn,
    progress: Progress,
    /// The work, until it is handed over.
    work: Option<Work>,
    /// The prompt, until it is certain that the runtime will not have to be started again.
    prompt: Option<String>,
    recording: Option<Recording>,
    tools_may_run: watch::Sender<bool>,
    facts: (mpsc::Sender<Fact>, mpsc::Receiver<Fact>),
    verdict: Option<oneshot::Sender<bool>>,
    opening: Option<Opening>,
    command: Option<(AbortOnDropHandle<()>, mpsc::Receiver<Report>)>,
    overlap: CancellationToken,
}

enum Arrival {
    Input(Input),
    Fact(Fact),
    Files(Result<Update, cavvy_files::Error>),
    Overlap,
    Stop(Ending),
}

impl<'a> Drive<'a> {
    /// The worker's runtime must be warm.
    pub async fn run(
        worker: &'a mut Worker,
        mut plan: Plan,
        mut work: Work,
        cancel: &CancellationToken,
        overlap: CancellationToken,
    ) -> Driven {
        if let (Work::Prompt(prompt), Some(schema)) = (&mut work, &plan.schema) {
            *prompt = schema.ask(prompt);
        }
        if let (Work::Prompt(prompt), note) = (&mut work, worker.log.note.clone())
            && !note.is_empty()
        {
            worker.log.push(user(note.trim_end(), UserSource::Nudge));
            *prompt = format!("[From cavvy, which runs this session]\n{note}\n{prompt}");
        }
        let (staged, scope) = (plan.launch.staged, scope(&plan.options));
        let writable = plan.options.permissions != Some(Permissions::ReadOnly);
        let mut drive = Self {
            turn: Turn::new(rules(worker, &mut plan), Instant::now()),
            recording: writable.then(|| {
                worker.services.record(&worker.session, worker.workdir.as_ref(), staged, scope)
            }),
            tools_may_run: watch::Sender::new(!writable),
            worker,
            plan,
            progress: Progress::default(),
            work: Some(work),
            prompt: None,
            facts: mpsc::channel(QUEUED),
            verdict: None,
            opening: None,
            command: None,
            overlap,
        };
        let Err(ending) = drive.until_the_end(cancel).await;
        for result in drive.turn.close_open_tools(&ending) {
            drive.worker.log.push(result);
        }
        if let Some(conversation) =
            drive.worker.log.conversation.clone().filter(|_| ending.reason == StopReason::Done)
        {
            drive
                .worker
                .log
                .save_conversation(Some(Conversation { established: true, ..conversation }));
        }
        if drive.turn.tally().calls > 0 {
            drive.worker.log.save_note("");
        }
        let recording = drive.recording.filter(|_| *drive.tools_may_run.borrow());
        Driven { ending, tally: drive.turn.tally(), recording, left: Vec::new() }
    }

    async fn until_the_end(
        &mut self,
        cancel: &CancellationToken,
    ) -> Result<std::convert::Infallible, Ending> {
        let mut notices = std::mem::take(&mut self.plan.notices);
        notices.append(&mut self.runtime()?.notices);
        // Only a fresh agent can overlap the first scan, because only its tools pass the gateway.
        let fresh_agent = self.plan.route.is_some() && !self.runtime()?.used;
        if fresh_agent || self.recording.is_none() {
            self.hand_over().await?;
        }
        notices.into_iter().for_each(|notice| self.worker.log.push(notice));
        loop {
            self.worker.publish().await.map_err(Ending::error)?;
            let mut arrival = Some(self.next(cancel).await);
            for taken in 1.. {
                let Some(next) = arrival else { break };
                self.take(next).await?;
                arrival = (taken < BATCH).then(|| self.next(cancel).now_or_never()).flatten();
            }
            if self.worker.log.turn_bytes > MAX_TURN_BYTES {
                return Err(Ending::error(format!(
                    "the runtime said more than {} MiB in one turn",
                    MAX_TURN_BYTES >> 20
                )));
            }
        }
    }

    fn runtime(&mut self) -> Result<&mut Runtime, Ending> {
        self.worker.runtime.as_mut().ok_or_else(|| Ending::error("the session's sandbox is gone"))
    }

    /// Cancel-safe.
    async fn next(&mut self, cancel: &CancellationToken) -> Arrival {
        let deadline = self.turn.deadline();
        let agent = self.worker.runtime.as_mut().and_then(|runtime| runtime.agent.as_mut());
        let reports = agent
            .map(|(agent, _)| &mut agent.reports)
            .or(self.command.as_mut().map(|(_, reports)| reports));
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
            ending = stopped(cancel, &self.worker.services) => Arrival::Stop(ending),
            () = self.overlap.cancelled(), if !self.progress.overlapped => Arrival::Overlap,
            // A call's end has to be seen before the runtime's reaction to it.
            Some(fact) = self.facts.1.recv(), if !overdue => Arrival::Fact(fact),
            arrival = async {
                tokio::select! {
                    report = or_never(reports.map(mpsc::Receiver::recv)) => {
                        Arrival::Input(Input::Report(report.unwrap_or(Report::Lost(Fault::Closed))))
                    }
                    update = or_never(update) => Arrival::Files(update),
                }
            }, if !overdue => arrival,
            () = or_never(deadline.map(|at| tokio::time::sleep_until(at.into()))) => Arrival::Input(Input::Deadline),
        }
    }

    async fn take(&mut self, arrival: Arrival) -> Result<(), Ending> {
        let input = match arrival {
            Arrival::Input(input) => input,
            Arrival::Fact(Fact::Asking(verdict)) => {
                self.verdict = Some(verdict);
                Input::CallAsked
            }
            Arrival::Fact(Fact::Accepted { guess }) => Input::CallAccepted { guess },
            Arrival::Fact(Fact::Retrying(message)) => Input::CallRetrying(message),
            Arrival::Fact(Fact::Ended(end)) => Input::CallEnded(end),
            Arrival::Fact(Fact::Refused(message)) => Input::CallRefused(message),
            Arrival::Files(Ok(Update::Ready(bookmark))) => {
                // The bookmark is stored before anything can change, so that a crash loses none.
                self.progress.bookmark = Some(bookmark);
                self.worker.log.save_progress(&self.progress);
                self.worker.publish().await.map_err(Ending::error)?;
                self.tools_may_run.send_replace(true);
                return self.hand_over().await;
            }
            Arrival::Files(Ok(update)) => {
                self.worker.log.push_update(update);
                return Ok(());
            }
            Arrival::Files(Err(error)) => return Err(untracked(error)),
            Arrival::Overlap => {
                let message = "another turn is writing to this folder, so the changes listed here may include its own; \
                               --staged keeps agents apart";
                self.worker.log.push(notice("overlap", message));
                self.progress.overlapped = true;
                self.worker.log.save_progress(&self.progress);
                return Ok(());
            }
            Arrival::Stop(ending) => return Err(ending),
        };
        for effect in self.turn.apply(input, Instant::now()) {
            self.perform(effect).await?;
        }
        Ok(())
    }

    async fn perform(&mut self, effect: Effect) -> Result<(), Ending> {
        match effect {
            Effect::Emit(kind) => self.worker.log.push(kind),
            Effect::Admit(admitted) => {
                if let Some(verdict) = self.verdict.take() {
                    let _ = verdict.send(admitted);
                }
            }
            Effect::Prompt(prompt) => self.send(prompt)?,
            Effect::SaveConversation(id) if !harness::is_word(&id) => {
                return Err(Ending::error(format!(
                    "the runtime named its conversation {}",
                    crate::text::sample(&id)
                )));
            }
            Effect::SaveConversation(id) => {
                if self.worker.log.conversation.as_ref().is_none_or(|known| known.id != id) {
                    self.worker
                        .log
                        .save_conversation(Some(Conversation { id, established: false }));
                }
            }
            Effect::SaveTally => {
                self.progress.tally = self.turn.tally();
                self.worker.log.save_progress(&self.progress);
            }
            Effect::Reopen => self.reopen().await?,
            Effect::End(ending) => return Err(ending),
        }
        Ok(())
    }

    /// Gives the sandbox its work, once.
    async fn hand_over(&mut self) -> Result<(), Ending> {
        let Some(work) = self.work.take() else { return Ok(()) };
        let runtime = self.runtime()?;
        if std::mem::replace(&mut runtime.used, true) {
            runtime.sandbox.control().resume().await.map_err(Ending::error)?;
        }
        match work {
            Work::Prompt(prompt) => {
                self.prompt = Some(prompt.clone());
                self.send(prompt)?;
            }
            Work::Command(argv, streams) => {
                let (sender, reports) = mpsc::channel(QUEUED);
                let run = harness::command::run(
                    runtime.sandbox.control().clone(),
                    runtime.command(argv),
                    streams,
                    sender,
                );
                self.command = Some((AbortOnDropHandle::new(tokio::spawn(run)), reports));
            }
        }
        self.turn.apply(Input::Began, Instant::now());
        Ok(())
    }

    fn send(&mut self, prompt: String) -> Result<(), Ending> {
        let agent = self.worker.runtime.as_ref().and_then(|runtime| runtime.agent.as_ref());
        let ((agent, gateway), route) =
            agent.zip(self.plan.route.clone()).ok_or_else(|| Ending::error("there is no agent"))?;
        self.opening.get_or_insert_with(|| {
            gateway.open(route, self.facts.0.clone(), self.tools_may_run.subscribe())
        });
        // A runtime that cannot take it has ended, and its last report says why.
        let _ = agent.prompts.try_send(prompt);
        Ok(())
    }

    /// The runtime lacks the conversation. Only one that never had a whole turn may begin again.
    async fn reopen(&mut self) -> Result<(), Ending> {
        let Conversation { id, established } =
            self.worker.log.conversation.clone().ok_or_else(|| {
                Ending::error("the runtime lost the conversation before it began")
            })?;
        let prompt = self.prompt.take().filter(|_| !established).ok_or_else(|| {
            let runtime = self.plan.options.harness.as_deref().unwrap_or_default();
            Ending::error(format!(
                "{runtime} has no conversation {id}, so it cannot be resumed; start a new session"
            ))
        })?;
        self.worker.log.save_conversation(None);
        self.opening = None;
        self.worker.cool_down().await;
        self.worker.warm_up(&self.plan.launch).await.map_err(Ending::error)?;
        self.runtime()?.used = true;
        for notice in std::mem::take(&mut self.runtime()?.notices) {
            self.worker.log.push(notice);
        }
        self.send(prompt)
    }
}

pub(super) fn scope(options: &Options) -> Scope {
    if options.track_all == Some(true) { Scope::All } else { Scope::Default }
}

fn rules(worker: &Worker, plan: &mut Plan) -> Rules {
    let (options, limits) = (&plan.options, &worker.services.config.limits);
    Rules {
        runtime: plan.launch.agent.as_ref().map_or("the command", |agent| agent.harness.name),
        timeout: options.timeout.map(|span| span.0),
        stall: plan.route.is_some().then_some(limits.stall.0),
        tool_stall: plan.route.is_some().then_some(limits.tool_stall.0),
        max_iterations: options.max_iterations,
        max_cost: options.max_cost,
        max_session_cost: options.max_session_cost,
        spent: worker.log.cost.charged(),
        priced: plan.route.as_ref().is_none_or(|route| route.price.is_some()),
        schema: plan.schema.take(),
        corrections: limits.corrections,
    }
}

/// Waits for a future if there is one, and otherwise for ever.
pub(super) async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
