//! Handles the signals that a running turn gets from its enforcer.

use std::time::Instant;

use super::TurnLoop;
use crate::enforce::{Signal, TurnStats};
use crate::harness::Report;
use crate::history::EventLog;
use crate::turn::{Ending, Input, Turn};

impl TurnLoop<'_> {
    /// Whoever asked may have left meanwhile, and then needs no reply.
    pub(super) async fn handle_signal(&mut self, signal: Signal) -> Result<(), Ending> {
        let effects = match signal {
            Signal::Input(input) => {
                match &input {
                    Input::Report(report) => self.withheld.note_report(report),
                    Input::Checked(Some(failure)) => self.withheld.note_text(failure),
                    Input::Results(all) => all.iter().for_each(|it| self.withheld.note_text(&it.1)),
                    _ => {}
                }
                if let Input::Report(Report::ToolResult { .. })
                | Input::Results(_)
                | Input::Checked(_) = input
                {
                    self.note_refused_writes();
                }
                self.turn.apply(input, Instant::now())
            }
            Signal::Admit(purpose, parent_limit, reply) => {
                self.waiting_calls.push_back(reply);
                self.turn.apply(Input::CallRequested { purpose, parent_limit }, Instant::now())
            }
            Signal::Propose(calls, purpose, reply) => {
                let counts = self.plan.settings.loop_guards.repeats.is_some();
                let activity = match self.recording.as_ref().filter(|_| counts) {
                    Some(recording) => recording.activity().await.map_err(Ending::untracked)?,
                    None => 0,
                };
                drop(reply.send(self.turn.propose(&calls, purpose, activity)));
                self.turn.take_effects()
            }
            Signal::GoalTool(tool, input, reply) => {
                drop(reply.send(self.turn.goal_tool(tool, &input)));
                self.turn.take_effects()
            }
            Signal::Say(text, reply) => {
                let taken = match self.plan.route {
                    Some(_) => self.turn.say(&text),
                    None => Err("this turn runs a command, and has no model"),
                };
                let effects = self.turn.take_effects();
                self.perform_all(effects).await?;
                // The sender is told only once a crash could no longer lose it.
                self.worker.publish().await.map_err(Ending::error)?;
                let _ = reply.send(taken.map(|()| self.worker.log.turn()));
                return Ok(());
            }
            Signal::TurnStats(reply) => {
                drop(reply.send(stats(&self.turn, &self.worker.log)));
                return Ok(());
            }
            Signal::Command(argv, reply) => {
                let runtime = self.runtime()?;
                runtime.note_tools_ran();
                drop(reply.send((runtime.sandbox.control().clone(), runtime.command(argv))));
                return Ok(());
            }
            Signal::View(reply) => {
                drop(reply.send(self.runtime()?.view.clone()));
                return Ok(());
            }
            Signal::Event(kind) => {
                self.worker.log.push(kind);
                return Ok(());
            }
            Signal::Allowed => return self.on_allowed().await,
            Signal::End(ending) => return Err(ending),
        };
        self.perform_all(effects).await
    }
}

pub(super) fn stats(turn: &Turn, log: &EventLog) -> TurnStats {
    let cost = turn.cost_so_far();
    TurnStats {
        turn: log.turn(),
        calls: turn.tally().calls,
        cost: cost.total(),
        session_cost: log.cost.plus(cost).total(),
        subagent_limit: turn.subagent_limit(),
    }
}
