//! Counts what model calls cost, and keeps turns within the budgets of the host and of tokens.
//!
//! Each try of a call passes its turn's `tab`, which records it in the journal and, under a budget,
//! first checks the `balance`. A runner sends what its hub's turns spend through the `uplink`, and
//! asks there for the hub's balance. `report` adds spendings up for `GetUsage`.

pub mod balance;
mod earlier;
mod report;
mod tab;
mod uplink;

use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use cavvy_link::Balance;
use cavvy_proto::v1;

use self::balance::Scope;
pub use self::report::Report;
pub use self::tab::{Call, Tab};
pub use self::uplink::{Question, Uplink};
use crate::auth::tokens::Tokens;
use crate::config::CurrentConfig;
use crate::journal::Journal;
use crate::request::{Caller, Refusal};

const DAY_SECONDS: u32 = 24 * 3600;
/// Costs are stored as whole numbers, so that taking a guess back leaves no rounding error.
pub const UNITS_PER_DOLLAR: f64 = 1e9;

/// What a daemon's turns have spent, and its budgets.
pub struct Ledger {
    config: CurrentConfig,
    journal: Journal,
    tokens: OnceLock<Arc<Tokens>>,
    pub uplink: Uplink,
}

impl Ledger {
    pub fn new(config: CurrentConfig, journal: Journal) -> Self {
        Self { config, journal, tokens: OnceLock::new(), uplink: Uplink::default() }
    }

    /// Makes a change of a token's budget bind the turns that are running.
    pub fn follow(&self, tokens: Arc<Tokens>) {
        self.tokens.get_or_init(|| tokens);
    }

    /// Counts the turns from before spending was recorded, if that has not been done.
    pub async fn count_earlier_turns(&self) {
        if let Err(error) = self.journal.count_earlier_turns(earlier::spending).await {
            tracing::warn!("cannot count the usage of earlier turns: {error}");
        }
    }

    /// Refuses a turn that could make no call to its model. A hub has checked its own balance.
    pub async fn admit(
        &self,
        caller: &Caller,
        model: &str,
        is_priced: bool,
    ) -> Result<(), Refusal> {
        if !is_priced && self.binds(caller) {
            return Err(balance::unknown_price(model));
        }
        balance::check(&self.daily_balance(caller).await?, &caller.account.id, Scope::Daemon)
    }

    pub async fn report(
        &self,
        caller: &Caller,
        request: &v1::GetUsageRequest,
    ) -> Result<v1::GetUsageResponse, Refusal> {
        let report = Report::new(caller.account.clone(), request)?;
        let report = self.journal.fold_spending(report.first_day(), report, Report::add).await?;
        let tokens = self.tokens.get().map(|tokens| tokens.list()).unwrap_or_default();
        Ok(report.finish(&self.daily_balance(caller).await?, tokens))
    }

    /// Whether any budget binds the caller, be it this daemon's or its hub's.
    fn binds(&self, caller: &Caller) -> bool {
        balance::binds(&self.limits(caller))
            || caller.hub.as_ref().is_some_and(|hub| hub.budgeted.is_some())
    }

    fn limits(&self, caller: &Caller) -> Balance {
        let token = self.tokens.get().and_then(|tokens| tokens.of_caller(&caller.account.id));
        balance::limits(&self.config.get().host, token, caller.daily_budget)
    }

    async fn daily_balance(&self, caller: &Caller) -> Result<Balance, Refusal> {
        let mut balance = self.limits(caller);
        if balance.host_limit.or(balance.token_limit).is_some() {
            let (all, own) =
                self.journal.spent_on(balance.day, caller.account.id.as_str().into()).await?;
            (balance.host_spent, balance.token_spent) =
                (all / UNITS_PER_DOLLAR, own / UNITS_PER_DOLLAR);
        }
        Ok(balance)
    }
}

/// The day in UTC, counted from 1970.
pub fn today() -> u32 {
    day_of(now())
}

/// In seconds since 1970.
fn now() -> i64 {
    prost_types::Timestamp::from(SystemTime::now()).seconds
}

fn day_of(seconds: i64) -> u32 {
    (seconds.max(0) / i64::from(DAY_SECONDS)).try_into().unwrap_or(u32::MAX)
}

/// A day as `2027-01-31`.
fn date(day: u32) -> String {
    let start =
        prost_types::Timestamp { seconds: i64::from(day) * i64::from(DAY_SECONDS), nanos: 0 };
    start.to_string().chars().take_while(|character| *character != 'T').collect()
}

/// Amounts come from providers, so each is capped far below what would overflow a sum.
fn units(dollars: f64) -> i64 {
    (dollars.min(1e6) * UNITS_PER_DOLLAR).round() as i64
}

fn tokens(count: u64) -> i64 {
    count.min(1 << 50).cast_signed()
}
