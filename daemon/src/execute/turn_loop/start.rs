//! Starts a turn: builds its enforcer and rules, applies the policies to its prompt or command, and
//! sends that to the sandbox.

use std::sync::Arc;
use std::time::Instant;

use cavvy_policy::{Call, Phase, Subject};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Delta, StopReason, UserSource};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::signals::stats;
use super::{Handover, TurnLoop};
use crate::budget::Tab;
use crate::enforce::{Denial, Enforcer, EnforcerContext, ParentTurn, Signal};
use crate::events::user;
use crate::execute::Work;
use crate::execute::worker::{Worker, stopped};
use crate::harness::Described;
use crate::harness::{self, Order, TypedInput};
use crate::history::Progress;
use crate::history::memory::{Memo, Memory};
use crate::plan::Plan;
use crate::turn::{Effect, Ending, Goal, Input, NOTHING_TO_COMPACT, Schema, Turn, TurnRules};

/// A command's reports that wait for the turn. After that, the command waits.
const QUEUED_REPORTS: usize = 64;

pub(super) async fn enforcer(
    worker: &mut Worker,
    plan: &mut Plan,
    parent: Option<ParentTurn>,
) -> Result<(Arc<Enforcer>, mpsc::Receiver<Signal>), Ending> {
    let policy = std::mem::take(&mut plan.policy);
    let memory = if plan.route.is_none() && policy.policies.names().is_empty() {
        Arc::new(Memory::blank(&worker.executor.journal, &worker.session))
    } else {
        worker.log.memory().await.map_err(Ending::error)?
    };
    if let Some(parent) = &parent {
        let memo = Memo::Parent(parent.enforcer.context.session.to_string());
        memory.record([memo]).await.map_err(Ending::error)?;
    }
    let open_tab = || {
        let group = plan.settings.options().attempt_group.as_deref();
        Tab::open(worker.executor.ledger.clone(), plan.caller.clone(), &worker.session, group)
    };
    Ok(Enforcer::new(EnforcerContext {
        tab: parent.as_ref().map_or_else(open_tab, |it| it.enforcer.context.tab.clone()),
        pending: worker.executor.pending.clone(),
        subagent_tasks: worker.executor.subagent_tasks.clone(),
        parent,
        session: worker.session.clone(),
        workdir: worker.workdir.clone(),
        settings: plan.settings.clone(),
        caller: plan.caller.clone(),
        flat_history: plan
            .launch
            .agent
            .as_ref()
            .and_then(|agent| agent.harness.flat_history.clone()),
        unreported_call: plan.launch.agent.as_ref().and_then(|agent| agent.harness.unreported_call),
        described: described(plan).cloned(),
        policy,
        memory,
    }))
}

fn described(plan: &Plan) -> Option<&Arc<Described>> {
    plan.launch.agent.as_ref()?.harness.described.as_ref()
}

pub(super) fn rules(
    worker: &Worker,
    plan: &mut Plan,
    enforcer: &Enforcer,
    compacts: bool,
    is_prompt: bool,
) -> TurnRules {
    let (settings, limits) = (&plan.settings, &worker.executor.config.get().limits);
    let remembered = enforcer.memory().state();
    let tasks = if remembered.goal_is_open { remembered.tasks.clone() } else { Vec::new() };
    let runtime = plan.launch.agent.as_ref().map_or("the command", |agent| &agent.harness.name);
    TurnRules {
        runtime: runtime.into(),
        timeout: settings.timeout,
        stall: plan.route.is_some().then_some(limits.stall.0),
        tool_stall: plan.route.is_some().then_some(limits.tool_stall.0),
        max_iterations: Some(settings.max_iterations),
        max_cost: settings.max_cost,
        max_session_cost: settings.max_session_cost,
        spent: worker.log.cost.charged(),
        other_attempts: None,
        priced: plan.route.as_ref().is_none_or(|route| route.price.is_some()),
        schema: plan.schema.clone().filter(|_| is_prompt),
        corrections: limits.corrections,
        judges_output: enforcer.has_policy_on(Phase::Output),
        observes_calls: described(plan).is_some(),
        failed_command: described(plan).and_then(|it| it.failed_command.clone()),
        until: settings.until.is_some() && is_prompt,
        continuation: settings.continuation && is_prompt,
        compacts,
        goal: settings.goal.filter(|_| is_prompt).map(|rules| Goal::new(rules, tasks)),
        loop_guards: settings.loop_guards,
    }
}

impl TurnLoop<'_> {
    /// Applies the policies to the prompt or command. A command counts as a call to `bash`, so that
    /// it cannot bypass a host's policy.
    pub(super) async fn submit(&mut self) -> Result<(), Ending> {
        let subject = match self.handover.work() {
            Some(work) if work.compacts() && self.worker.log.conversation.is_none() => {
                return Err(Ending::new(StopReason::Done, NOTHING_TO_COMPACT));
            }
            Some(Work::Prompt(prompt)) if self.enforcer.has_policy_on(Phase::Input) => {
                Subject::Input(prompt.text.clone())
            }
            Some(Work::Typed(typed)) if self.enforcer.has_policy_on(Phase::Input) => {
                Subject::Input(typed.text())
            }
            Some(Work::Command(argv, _)) if self.enforcer.has_policy_on(Phase::ToolCall) => {
                let line =
                    shlex::try_join(argv.iter().map(String::as_str)).map_err(Ending::error)?;
                Subject::ToolCall(Call {
                    names: vec!["bash".into()],
                    input: json!({"command": line}),
                    fed: true,
                    ..Call::default()
                })
            }
            _ => return self.on_allowed().await,
        };
        self.spawn_task(|enforcer| async move {
            let replies = subject.phase() == Phase::Input;
            let Err(denial) = enforcer.judge(subject).await else {
                return enforcer.signal(Signal::Allowed).await;
            };
            if replies {
                enforcer.signal(Signal::Event(Kind::Text(Delta { delta: denial.marker() }))).await;
            }
            enforcer.signal(Signal::End(denial.ending())).await;
        });
        Ok(())
    }

    pub(super) async fn on_allowed(&mut self) -> Result<(), Ending> {
        if let Handover::Waiting { is_allowed, .. } = &mut self.handover {
            *is_allowed = true;
        }
        // The work may start before the workdir's scan ends only if the agent has run no tool yet,
        // because the gateway then holds back everything that could write.
        let fresh_agent = self.plan.route.is_some()
            && !self.runtime()?.may_have_run_tools()
            && self.plan.settings.until.is_none();
        if fresh_agent || *self.tools_may_run.borrow() {
            self.hand_over().await?;
        }
        Ok(())
    }

    /// Gives the sandbox its work, once.
    pub(super) async fn hand_over(&mut self) -> Result<(), Ending> {
        let Some(work) = self.handover.take_allowed() else { return Ok(()) };
        let runtime = self.runtime()?;
        runtime.wake().await.map_err(Ending::error)?;
        match work {
            Work::Prompt(mut prompt) => {
                let (before, after) = self.context(&prompt.text).await?;
                prompt.text = format!("{before}{}{after}", prompt.text);
                let order = Order::Prompt(prompt);
                self.handover = Handover::Sent(order.clone());
                self.send(order)?;
            }
            Work::Compact => {
                self.handover = Handover::Sent(Order::Compact);
                self.send(Order::Compact)?;
            }
            Work::Typed(_) if runtime.interface.is_none() => return Err(Ending::cancelled()),
            Work::Typed(typed) => {
                let mut note = String::new();
                if let TypedInput::Prompt(prompt) | TypedInput::FollowUp(prompt) = &typed.input {
                    let (before, after) = self.context(prompt).await?;
                    note = (before + &after).trim().into();
                }
                let order = Order::Typed { typed, note };
                self.handover = Handover::Sent(order.clone());
                self.send(order)?;
            }
            Work::Command(argv, streams) => {
                let (sender, reports) = mpsc::channel(QUEUED_REPORTS);
                let (sandbox, command) = (runtime.sandbox.control().clone(), runtime.command(argv));
                let run = harness::command::run(sandbox, command, streams, sender);
                self.command = Some((AbortOnDropHandle::new(tokio::spawn(run)), reports));
            }
        }
        let effects = self.turn.apply(Input::Began, Instant::now());
        debug_assert_eq!(effects, []);
        Ok(())
    }

    /// The texts before and after a prompt: the notes from earlier turns with any unfinished goal,
    /// and the output schema.
    async fn context(&mut self, prompt: &str) -> Result<(String, String), Ending> {
        let mut note = self.worker.log.note.clone();
        let has_goal = self.plan.settings.goal.is_some();
        let memory = self.enforcer.memory();
        if has_goal && memory.state().goal_is_open {
            let remembered = memory.state();
            note += &format!("Your goal is not reached yet. It is:\n{}\n", remembered.goal);
            if !remembered.tasks.is_empty() {
                note += &format!("Your task list:\n{}", Goal::list(&remembered.tasks));
            }
        } else if has_goal {
            memory.record([Memo::Goal(prompt.into())]).await.map_err(Ending::error)?;
        }
        let ask = if has_goal { Schema::ask_for_report } else { Schema::ask };
        let after = self.plan.schema.as_ref().map(|schema| ask(schema, "")).unwrap_or_default();
        if note.is_empty() {
            return Ok((note, after));
        }
        self.worker.log.push(user(crate::text::head(note.trim_end(), 1 << 20), UserSource::Nudge));
        Ok((format!("[From cavvy, which runs this session]\n{note}\n"), after))
    }
}

/// Applies the policies, with any approval, in a turn that has no runtime, such as an apply.
pub async fn judge_without_runtime(
    worker: &mut Worker,
    plan: &mut Plan,
    subject: Subject,
    cancel: &CancellationToken,
) -> Result<Result<(), Denial>, Ending> {
    let (enforcer, mut signals) = enforcer(worker, plan, None).await?;
    let mut turn = Turn::default();
    let mut judged = std::pin::pin!(enforcer.judge(subject));
    let mut outcome = loop {
        let signal = tokio::select! {
            biased;
            ending = stopped(cancel, &worker.executor) => break Err(ending),
            Some(signal) = signals.recv() => signal,
            judged = &mut judged => break Ok(judged),
        };
        match signal {
            Signal::TurnStats(reply) => drop(reply.send(stats(&turn, &worker.log))),
            Signal::Event(kind) => worker.log.push(kind),
            Signal::Input(input) => {
                for effect in turn.apply(input, Instant::now()) {
                    if let Effect::Emit(kind) = effect {
                        worker.log.push(kind);
                    }
                }
                let asks = turn.open_approvals().into();
                worker.log.save_progress(&Progress { asks, ..Progress::default() });
            }
            _ => {}
        }
        worker.publish().await.map_err(Ending::error)?;
    };
    while let Ok(Signal::Event(kind)) = signals.try_recv() {
        worker.log.push(kind);
    }
    if let Err(ending) = &mut outcome {
        turn.close(ending).into_iter().for_each(|kind| worker.log.push(kind));
    }
    outcome
}
