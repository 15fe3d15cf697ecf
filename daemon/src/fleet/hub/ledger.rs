//! What the fleet has spent, and its budgets.
//!
//! Runners report each spending whole, and a later revision replaces an earlier one, so a report
//! that comes twice or through another hub counts once. A balance is given only after the stream has
//! been read to its end, so all hubs give the same.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use async_nats::jetstream::{Context, stream};
use cavvy_link::order::Work;
use cavvy_link::{
    Assignment, Balance, BudgetQuestion, Budgeted, LedgerAnswer, LedgerReport, Order, Spending,
};
use cavvy_proto::v1;
use futures_util::future::BoxFuture;
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use tokio::sync::{Mutex, Semaphore, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::Hub;
use super::channel::Channel;
use super::state::CasRetry;
use super::store::{StreamStore, decode};
use crate::blocking::blocking;
use crate::budget::balance::{self, Scope};
use crate::budget::{Report, UNITS_PER_DOLLAR, today};
use crate::config::Loaded;
use crate::journal::{KEPT_DAYS, MAX_SPENDINGS};
use crate::lock::lock;
use crate::request::{Caller, CallerId, Reason, Refusal};

/// How many spendings are stored, and how many days are read, at once.
const AT_ONCE: usize = 16;
const MAX_REPORTS: usize = 2;
const MAX_SPENDING_BYTES: usize = 2048;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// The spendings in JetStream, each at `cavvy.usage.DAY.HASH`.
pub struct FleetLedger {
    store: StreamStore,
    /// It is read only once a budget needs it.
    today: Mutex<Day>,
    /// The last valid configuration, if it has been edited since the start.
    edited: std::sync::Mutex<Option<Arc<Loaded>>>,
    /// A report reads every spending of its days, so further ones wait.
    reports: Semaphore,
}

/// One day's spendings by their subject, up to a revision of the stream.
#[derive(Default)]
struct Day {
    number: u32,
    revision: u64,
    spendings: HashMap<String, Spending>,
}

impl FleetLedger {
    pub async fn open(context: Context, replicas: usize) -> Result<Self, Refusal> {
        let config = stream::Config {
            name: "cavvy_usage".into(),
            max_messages_per_subject: 1,
            max_messages: MAX_SPENDINGS.into(),
            max_age: Duration::from_secs(24 * 3600) * (KEPT_DAYS + 1),
            num_replicas: replicas,
            ..Default::default()
        };
        let store = StreamStore::open_with(context, "cavvy.usage.", config).await?;
        Ok(Self {
            store,
            today: Mutex::default(),
            edited: None.into(),
            reports: Semaphore::new(MAX_REPORTS),
        })
    }

    pub async fn bytes(&self) -> Result<u64, Refusal> {
        self.store.bytes().await
    }

    /// No runner can replace another's spending, or take back more than its own.
    async fn store(&self, runner_id: &str, spending: Spending) -> Result<(), Refusal> {
        if spending.cost < 0 || spending.encoded_len() > MAX_SPENDING_BYTES {
            tracing::warn!("a runner has reported a spending that cannot be right");
            return Ok(());
        }
        let key = format!("{runner_id}\0{}\0{}", spending.turn, spending.model);
        let subject = format!("{}.{}", spending.day, &blake3::hash(key.as_bytes()).to_hex()[..32]);
        let retry = CasRetry::begin();
        loop {
            let stored = self.store.last(&subject).await?;
            if decode::<Spending>(&stored)?.revision >= spending.revision
                || self
                    .store
                    .append(&subject, stored.revision, spending.encode_to_vec().into())
                    .await?
                    .is_some()
            {
                return Ok(());
            }
            retry.check()?;
        }
    }

    async fn read_to_end(&self, day: &mut Day) -> Result<(), Refusal> {
        let subjects = format!("{}.*", day.number);
        while let Some(stored) = self.store.next(&subjects, day.revision).await? {
            day.spendings.insert(stored.subject.clone(), decode(&stored)?);
            day.revision = stored.revision;
        }
        Ok(())
    }

    /// Fills in what has been spent of each balance.
    async fn add_up(
        &self,
        balances: &mut [Balance],
        asked: &[BudgetQuestion],
    ) -> Result<(), Refusal> {
        let mut day = self.today.lock().await;
        if day.number != today() || day.spendings.len() > 2 * MAX_SPENDINGS as usize {
            *day = Day { number: today(), ..Day::default() };
        }
        self.read_to_end(&mut day).await?;
        let sum = |counts: &dyn Fn(&Spending) -> bool| {
            let costs = day.spendings.values().filter(|it| counts(it)).map(|it| it.cost);
            costs.fold(0, i64::saturating_add) as f64 / UNITS_PER_DOLLAR
        };
        let host_spent = sum(&|_| true);
        for (balance, question) in balances.iter_mut().zip(asked) {
            (balance.day, balance.host_spent) = (day.number, host_spent);
            balance.token_spent = sum(&|it| it.caller == question.caller);
            balance.turn_spent = sum(&|it| it.group == question.group);
        }
        Ok(())
    }
}

impl Hub {
    /// Refuses an order that would call a model while a budget is spent, and marks one that a budget
    /// binds.
    pub(super) async fn admit(
        self: &Arc<Self>,
        order: &mut Order,
        token_budget: Option<f64>,
    ) -> Result<(), Refusal> {
        if matches!(order.work, Some(Work::Prompt(_) | Work::Compact(_))) {
            let caller = CallerId::from(&order.caller);
            let balance = self.balance(&caller, token_budget).await?;
            balance::check(&balance, &caller, Scope::Hub)?;
            order.budgeted =
                balance::binds(&balance).then_some(Budgeted { token_budget: balance.token_limit });
        }
        Ok(())
    }

    /// Keeps a turn that a budget binds from a runner that would ignore it.
    pub(super) fn check_keeps_budgets(
        &self,
        channel: &Channel,
        assignment: &Assignment,
    ) -> Result<(), Refusal> {
        let view = self.view();
        let report = view.runners.get(&channel.name).and_then(|it| it.record.report.as_ref());
        let is_bound = assignment.order.as_ref().is_some_and(|order| order.budgeted.is_some());
        if is_bound && !report.is_some_and(|report| report.keeps_budgets) {
            let message =
                format!("the runner {} cannot keep to the hub's budgets; upgrade it", channel.name);
            return Err(Refusal::new(Reason::CapabilityUnsupported, message));
        }
        Ok(())
    }

    pub(super) async fn usage(
        self: &Arc<Self>,
        caller: Caller,
        request: &v1::GetUsageRequest,
    ) -> Result<v1::GetUsageResponse, Refusal> {
        let mut report = Report::new(caller.account.clone(), request)?;
        let _permit = self.ledger.reports.acquire().await;
        let read = |number| async move {
            let mut day = Day { number, ..Day::default() };
            self.ledger.read_to_end(&mut day).await.map(|()| day)
        };
        let mut days = futures_util::stream::iter(report.first_day()..=today())
            .map(read)
            .buffer_unordered(AT_ONCE);
        while let Some(day) = days.try_next().await? {
            day.spendings.values().for_each(|spending| report.add(spending));
        }
        Ok(report.finish(
            &self.balance(&caller.account.id, caller.daily_budget).await?,
            self.tokens.list(),
        ))
    }

    /// Stores a runner's reports and answers its questions, for as long as its link lasts.
    pub(super) async fn keep_ledger(self: &Arc<Self>, channel: &Channel, id: &str) -> Infallible {
        let mut last_error = String::new();
        loop {
            match self.answer_reports(channel, id).await {
                Err(refusal) if refusal.reason == Reason::CapabilityUnsupported => {
                    return std::future::pending().await;
                }
                Err(refusal) if refusal.message != last_error => {
                    tracing::warn!(runner = channel.name, "cannot count its usage: {refusal}");
                    last_error = refusal.message;
                }
                Ok(()) | Err(_) => {}
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn answer_reports(self: &Arc<Self>, channel: &Channel, id: &str) -> Result<(), Refusal> {
        let (answers, sent) = mpsc::channel(1);
        let mut reports = open_reports(channel.clone(), sent).await?;
        while let Some(LedgerReport { spendings, questions }) =
            reports.message().await.map_err(|status| channel.refusal(status))?
        {
            let store = |spending| self.ledger.store(id, spending);
            futures_util::stream::iter(spendings)
                .map(Ok)
                .try_for_each_concurrent(AT_ONCE, store)
                .await?;
            let balances =
                if questions.is_empty() { Vec::new() } else { self.balances(questions).await? };
            let _ = answers.send(LedgerAnswer { balances }).await;
        }
        Ok(())
    }

    /// The balance of a turn that has not begun.
    async fn balance(
        self: &Arc<Self>,
        caller: &CallerId,
        token_budget: Option<f64>,
    ) -> Result<Balance, Refusal> {
        let question =
            BudgetQuestion { caller: caller.as_str().into(), group: String::new(), token_budget };
        Ok(self.balances(vec![question]).await?.remove(0))
    }

    /// An edit of the hub's configuration is in force at once. A wrong one leaves the last budgets.
    async fn balances(
        self: &Arc<Self>,
        asked: Vec<BudgetQuestion>,
    ) -> Result<Vec<Balance>, Refusal> {
        let hub = self.clone();
        let edited = blocking(move || {
            let mut edited = lock(&hub.ledger.edited);
            let last = edited.as_deref().unwrap_or(&hub.config);
            if let Some(Ok(next)) = last.is_outdated().then(|| last.read_again()) {
                *edited = Some(next.into());
            }
            edited.clone()
        })
        .await;
        let host = &edited.as_deref().unwrap_or(&self.config).host;
        let limits = |it: &BudgetQuestion| {
            balance::limits(
                host,
                self.tokens.of_caller(&CallerId::from(&it.caller)),
                it.token_budget,
            )
        };
        let mut balances: Vec<_> = asked.iter().map(limits).collect();
        if balances.iter().any(balance::binds) {
            self.ledger.add_up(&mut balances, &asked).await?;
        }
        Ok(balances)
    }
}

// The compiler cannot prove this call `Send` inside its caller.
fn open_reports(
    channel: Channel,
    answers: mpsc::Receiver<LedgerAnswer>,
) -> BoxFuture<'static, Result<Streaming<LedgerReport>, Refusal>> {
    Box::pin(async move { channel.call(channel.api().ledger(ReceiverStream::new(answers))).await })
}
