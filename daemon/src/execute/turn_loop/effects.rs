//! Performs what a turn's state machine decides.

use cavvy_proto::v1::StopReason;

use super::{Handover, TurnLoop};
use crate::harness::Order;
use crate::history::memory::Memo;
use crate::journal::Conversation;
use crate::turn::{Effect, Ending, NOTHING_TO_COMPACT};

impl TurnLoop<'_> {
    pub(super) async fn perform_all(&mut self, effects: Vec<Effect>) -> Result<(), Ending> {
        for effect in effects {
            self.perform(effect).await?;
        }
        Ok(())
    }

    async fn perform(&mut self, effect: Effect) -> Result<(), Ending> {
        match effect {
            Effect::Emit(kind) => self.worker.log.push(kind),
            Effect::Admit(decision) => {
                drop(self.waiting_calls.pop_front().map(|waiting| waiting.send(decision)))
            }
            Effect::Prompt(prompt) => self.send(Order::Prompt(prompt.into()))?,
            Effect::RepeatPrompt => {
                let Handover::Sent(order) = &self.handover else {
                    return Err(Ending::error("the turn has no prompt to repeat"));
                };
                self.send(order.clone())?;
            }
            Effect::Compact => self.send(Order::Compact)?,
            Effect::Check => {
                self.spawn_task(
                    |enforcer| async move { enforcer.signal(enforcer.check().await).await },
                )
            }
            Effect::Consult(answer) => {
                self.spawn_task(|enforcer| async move {
                    enforcer.signal(enforcer.consult(answer).await).await
                });
            }
            Effect::SaveConversation(id) if !crate::text::is_word(&id) => {
                return Err(Ending::error(format!(
                    "the runtime named its conversation {}",
                    crate::text::sample(&id)
                )));
            }
            Effect::SaveConversation(id) => {
                let log = &mut self.worker.log;
                if log.conversation.as_ref().is_none_or(|known| known.id != id) {
                    log.save_conversation(Some(Conversation { id, established: false }));
                }
            }
            Effect::SaveProgress => {
                self.progress.tally = self.turn.tally();
                self.progress.asks = self.turn.open_approvals().into();
                self.progress.unsaid = self.turn.undelivered_steering().into();
                self.worker.log.save_progress(&self.progress);
                self.worker.show_cost(self.turn.cost_so_far());
                self.share_cost();
            }
            Effect::SaveTasks(tasks) => {
                self.enforcer.memory().record([Memo::Tasks(tasks)]).await.map_err(Ending::error)?;
            }
            Effect::Reopen => self.reopen().await?,
            Effect::End(ending) => return Err(ending),
        }
        Ok(())
    }

    pub(super) fn send(&mut self, order: Order) -> Result<(), Ending> {
        let agent = self.worker.runtime.as_ref().and_then(|runtime| runtime.agent.as_ref());
        let ((agent, gateway), route) =
            agent.zip(self.plan.route.clone()).ok_or_else(|| Ending::error("there is no agent"))?;
        self.gateway_turn.get_or_insert_with(|| {
            gateway.open(route, self.enforcer.clone(), self.tools_may_run.subscribe())
        });
        // A runtime that cannot take it has ended, and its last report says why.
        let _ = agent.prompts.try_send(order);
        Ok(())
    }

    /// Restarts a runtime that could not find its conversation. A new one is begun only if the old
    /// one never had a complete turn.
    async fn reopen(&mut self) -> Result<(), Ending> {
        let Some(Conversation { id, established }) = self.worker.log.conversation.clone() else {
            return Err(Ending::error("the runtime lost the conversation before it began"));
        };
        let (Handover::Sent(order), false) =
            (&self.handover, established || std::mem::replace(&mut self.has_reopened, true))
        else {
            let runtime = self.plan.settings.harness.as_str();
            return Err(Ending::error(format!(
                "{runtime} has no conversation {id}, so it cannot be resumed; start a new session"
            )));
        };
        let order = order.clone();
        self.worker.log.save_conversation(None);
        if order == Order::Compact {
            return Err(Ending::new(StopReason::Done, NOTHING_TO_COMPACT));
        }
        self.gateway_turn = None;
        self.worker.stop_runtime().await;
        self.worker.ensure_runtime(&self.plan).await.map_err(Ending::error)?;
        self.runtime()?.wake().await.map_err(Ending::error)?;
        for notice in std::mem::take(&mut self.runtime()?.notices) {
            self.worker.log.push(notice);
        }
        self.send(order)
    }
}
