//! One turn's account in the ledger, which its sub-agents share.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use cavvy_link::{Balance, BudgetQuestion, Spending};
use futures_util::future::Either;
use tokio::sync::{RwLock, oneshot};
use tokio::time::{sleep, timeout};

use super::balance::{self, Scope};
use super::{Ledger, UNITS_PER_DOLLAR, day_of, now, today, tokens, units};
use crate::gateway::CallEnd;
use crate::request::{Caller, Reason, Refusal, SessionId};

/// How long a call waits for the hub before the turn says so.
const QUIET_WAIT: Duration = Duration::from_secs(2);
/// How long a turn's end waits for its last call to be recorded. That goes on afterwards.
const CLOSE_LIMIT: Duration = Duration::from_secs(2);
const CLOCK_PAUSE: Duration = Duration::from_secs(1);
/// What a call has cost waits for a day for room on a full disk. The journal's reserve is for `done`.
const CORRECTION_TRIES: u32 = 1440;
const CORRECTION_PAUSE: Duration = Duration::from_secs(60);
const UNMETERED: &str = "the provider did not say what a call used, so the budget cannot be kept";

/// Admits and records each try of a model call that a turn or its sub-agents make.
pub struct Tab {
    ledger: Arc<Ledger>,
    caller: Caller,
    /// What all its spendings have in common.
    blank: Spending,
    /// A try holds this until its cost is recorded, and under a budget holds it alone. So a budget
    /// is passed by one call at most.
    tries: Arc<RwLock<()>>,
    has_called: AtomicBool,
    /// Why the ledger may lack a part of what the turn has spent.
    fault: OnceLock<Refusal>,
}

/// A try that is about to be sent.
pub struct Call<'a> {
    pub model: &'a str,
    /// About what its input costs. Absent if the model's price is unknown.
    pub guess: Option<f64>,
}

impl Tab {
    pub fn open(
        ledger: Arc<Ledger>,
        caller: Caller,
        session: &SessionId,
        attempt_group: Option<&str>,
    ) -> Arc<Self> {
        let (turn, id) = (crate::random::id(), caller.account.id.as_str());
        let shared =
            |group| blake3::hash(format!("{id}\0{group}").as_bytes()).to_hex()[..32].into();
        let blank = Spending {
            group: attempt_group.map_or_else(|| turn.clone(), shared),
            turn,
            day: today(),
            caller: id.into(),
            session: session.to_string(),
            ..Spending::default()
        };
        let (tries, has_called, fault) = Default::default();
        Arc::new(Self { ledger, caller, blank, tries, has_called, fault })
    }

    /// Lets a try be sent unless a budget forbids it, and returns where to tell how it ended.
    /// Until then it counts with its guess, which a crash therefore cannot take back.
    /// `on_wait` runs if the hub does not answer soon.
    pub async fn begin(
        self: Arc<Self>,
        call: Call<'_>,
        on_wait: impl Future<Output = ()>,
    ) -> Result<oneshot::Sender<CallEnd>, Refusal> {
        let is_bound = self.ledger.binds(&self.caller);
        let guard = if is_bound {
            let alone = self.tries.clone().write_owned().await;
            self.check(&call, on_wait).await?;
            Either::Left(alone)
        } else {
            Either::Right(self.tries.clone().read_owned().await)
        };
        let time = now();
        let blank =
            Spending { time, day: day_of(time), model: call.model.into(), ..self.blank.clone() };
        let ((on_start, started), (on_end, ended)) = (oneshot::channel(), oneshot::channel());
        let guess = call.guess;
        self.has_called.store(true, Ordering::Relaxed);
        tokio::spawn(async move {
            let first = Spending {
                cost: units(guess.unwrap_or_default()),
                calls: 1,
                unpriced_calls: guess.is_none().into(),
                ..blank.clone()
            };
            let recorded = self.record(first.clone()).await;
            let counted = if recorded.is_ok() { first } else { blank };
            let _ = on_start.send(recorded);
            let Ok(end) = ended.await else { return };
            let correction = self.correction(counted, &end, guess.is_some());
            let mut guard = Some(guard);
            for _ in 0..CORRECTION_TRIES {
                if self.record(correction.clone()).await.is_ok() {
                    return;
                }
                guard.take();
                sleep(CORRECTION_PAUSE).await;
            }
        });
        if is_bound {
            started.await.map_err(|_| Refusal::shutting_down())??;
        }
        Ok(on_end)
    }

    /// Waits until the turn's calls are recorded, so that whoever sees its end finds them counted.
    pub async fn close(&self) {
        let recorded = async {
            let _none_left = self.tries.write().await;
            if self.caller.hub.is_some() {
                self.ledger.uplink.try_ask(None).await;
            }
        };
        if self.has_called.load(Ordering::Relaxed) {
            let _ = timeout(CLOSE_LIMIT, recorded).await;
        }
    }

    async fn check(
        &self,
        call: &Call<'_>,
        on_wait: impl Future<Output = ()>,
    ) -> Result<(), Refusal> {
        if call.guess.is_none() {
            return Err(balance::unknown_price(call.model));
        }
        // Attempts that were queued may have begun on the day before.
        let (group, from) = (self.blank.group.clone(), self.blank.day.saturating_sub(1));
        let turn_spent = self.ledger.journal.spent_by(group, from).await? / UNITS_PER_DOLLAR;
        if let Some(budgeted) = self.caller.hub.as_ref().and_then(|hub| hub.budgeted) {
            let caller = self.caller.account.id.for_hub();
            let question = BudgetQuestion {
                caller: caller.into(),
                group: self.blank.group.clone(),
                token_budget: budgeted.token_budget,
            };
            let mut hubs = self.ask_hub(&question, on_wait).await;
            // The hub adds up only today's.
            hubs.turn_spent = hubs.turn_spent.max(turn_spent);
            balance::check(&hubs, &caller.into(), Scope::Hub)?;
        }
        let own = Balance { turn_spent, ..self.ledger.daily_balance(&self.caller).await? };
        balance::check(&own, &self.caller.account.id, Scope::Daemon)?;
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    async fn ask_hub(
        &self,
        question: &BudgetQuestion,
        on_wait: impl Future<Output = ()>,
    ) -> Balance {
        let mut answer = std::pin::pin!(async {
            loop {
                let balance = self.ledger.uplink.ask(question).await;
                // Otherwise the call would count for another day than the one that allowed it.
                if balance.day == today() {
                    return balance;
                }
                sleep(CLOCK_PAUSE).await;
            }
        });
        if let Ok(balance) = timeout(QUIET_WAIT, &mut answer).await {
            return balance;
        }
        on_wait.await;
        answer.await
    }

    /// What has to be added to `counted` now that the try has ended.
    fn correction(&self, counted: Spending, end: &CallEnd, is_priced: bool) -> Spending {
        if end.cost.is_none() && end.failure.is_none() {
            // An estimate misses the model's hidden reasoning.
            self.fault.get_or_init(|| Refusal::new(Reason::BudgetSpent, UNMETERED));
        }
        let (used, is_unpriced) =
            (end.tokens.unwrap_or_default(), !is_priced && end.cost.is_none());
        Spending {
            cost: units(end.cost.unwrap_or_default() + end.estimate) - counted.cost,
            input_tokens: tokens(used.input),
            output_tokens: tokens(used.output),
            calls: i64::from(end.accepted) - counted.calls,
            unpriced_calls: i64::from(end.accepted && is_unpriced) - counted.unpriced_calls,
            ..counted
        }
    }

    async fn record(&self, change: Spending) -> Result<(), Refusal> {
        let hub_session = self.caller.hub.as_ref().map(|hub| hub.session.clone());
        if let Err(error) = self.ledger.journal.spend(change, hub_session).await {
            tracing::warn!(session = self.blank.session, "cannot record a call's cost: {error}");
            self.fault.get_or_init(|| error.clone().into());
            return Err(error.into());
        }
        if self.caller.hub.is_some() {
            self.ledger.uplink.spent.notify_one();
        }
        Ok(())
    }
}
