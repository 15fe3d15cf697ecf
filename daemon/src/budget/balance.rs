//! Decides whether a turn's budgets allow another call, in the same way on a daemon and on a hub.

use cavvy_link::Balance;
use cavvy_proto::v1;

use super::{date, today};
use crate::auth::tokens::Token;
use crate::config::HostCeiling;
use crate::request::{CallerId, Dollars, Reason, Refusal};

/// Whose `[host]` a balance is of.
#[derive(Clone, Copy)]
pub enum Scope {
    Daemon,
    Hub,
}

/// Today's balance with nothing spent. `last_known` is the budget of a token that is gone.
pub fn limits(host: &HostCeiling, token: Option<Token>, last_known: Option<f64>) -> Balance {
    Balance {
        day: today(),
        turn_limit: host.max_cost.map(Dollars::get),
        host_limit: host.max_daily_cost.map(Dollars::get),
        token_limit: token.map_or(last_known, |token| token.daily_budget.map(Dollars::get)),
        ..Balance::default()
    }
}

pub fn binds(balance: &Balance) -> bool {
    balance.turn_limit.or(balance.host_limit).or(balance.token_limit).is_some()
}

/// Refuses with the first budget that is spent.
pub fn check(balance: &Balance, caller: &CallerId, scope: Scope) -> Result<(), Refusal> {
    // Sums of prices are not exact, and a limit that is met to the cent is met.
    let reached = |limit: Option<f64>, spent: f64| limit.filter(|it| spent >= it * (1.0 - 1e-9));
    let daily = |whose: &str, limit: f64, spent: f64, setting: &str| {
        format!(
            "the daily budget of {whose} is spent: ${spent:.4} of ${limit:.4}. It starts again at \
             {}T00:00:00Z, and {setting} sets it",
            date(balance.day.saturating_add(1))
        )
    };
    let (host, config) = match scope {
        Scope::Daemon => ("the daemon", "the daemon's configuration"),
        Scope::Hub => ("the fleet", "the hub's configuration"),
    };
    let Balance { turn_spent, host_spent, token_spent, .. } = *balance;
    let message = if let Some(limit) = reached(balance.token_limit, token_spent) {
        daily(&caller.to_string(), limit, token_spent, "an admin's `cavvy token budget NAME USD`")
    } else if let Some(limit) = reached(balance.host_limit, host_spent) {
        daily(host, limit, host_spent, &format!("`max_daily_cost` under [host] in {config}"))
    } else if let Some(limit) = reached(balance.turn_limit, turn_spent) {
        format!(
            "the budget for a turn, which attempts share, is spent: ${turn_spent:.4} of ${limit:.4}. \
             It starts again with the next turn, and `max_cost` under [host] in {config} sets it"
        )
    } else {
        return Ok(());
    };
    Err(Refusal::new(Reason::BudgetSpent, message))
}

pub fn unknown_price(model: &str) -> Refusal {
    let name = model.split_once('/').map_or(model, |(_, name)| name);
    let name = name.trim_end_matches(crate::gateway::EXTENDED_CONTEXT);
    let message = format!(
        "cannot keep to a budget, because the price of {model} is unknown; choose another model, or \
         have [prices.\"{name}\"] with `input` and `output` added to the daemon's configuration"
    );
    Refusal::new(Reason::UnknownPrice, message)
}

/// The daily budgets, as the API shows them.
pub(super) fn describe(balance: &Balance, caller: &CallerId) -> Vec<v1::Budget> {
    let budget = |holder: String, limit: Option<f64>, spent| {
        Some(v1::Budget { holder, limit: limit?, spent })
    };
    let host = budget("host".into(), balance.host_limit, balance.host_spent);
    host.into_iter()
        .chain(budget(caller.to_string(), balance.token_limit, balance.token_spent))
        .collect()
}
