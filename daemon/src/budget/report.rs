//! Adds spendings up by day, user, model or session.

use std::collections::{HashMap, HashSet};
use std::hash::BuildHasher;

use cavvy_link::{Balance, Spending};
use cavvy_proto::v1::{self, UsageGroup};

use super::{UNITS_PER_DOLLAR, balance, date, day_of, today};
use crate::auth::tokens::Token;
use crate::journal::KEPT_DAYS;
use crate::request::options::api::known;
use crate::request::{Account, CallerId, Refusal};

const MAX_ROWS: usize = 10_000;

/// A usage report that is being made.
pub struct Report {
    account: Account,
    by: UsageGroup,
    /// In seconds since 1970.
    since: i64,
    /// Their costs are in the units of a spending.
    rows: HashMap<String, v1::UsageRow>,
    /// A hash of each key with each turn that has been counted for it.
    turns: HashSet<u64>,
    /// What each caller has spent today, whatever `since` is.
    today: HashMap<CallerId, i64>,
}

impl Report {
    pub fn new(account: Account, request: &v1::GetUsageRequest) -> Result<Self, Refusal> {
        let (by, since) = (known(request.by, "by")?, request.since.map_or(0, |time| time.seconds));
        Ok(Self {
            account,
            by,
            since,
            rows: HashMap::new(),
            turns: HashSet::new(),
            today: HashMap::new(),
        })
    }

    /// No spending of an earlier day counts.
    pub fn first_day(&self) -> u32 {
        day_of(self.since).clamp(today().saturating_sub(KEPT_DAYS), today())
    }

    pub fn add(&mut self, spending: &Spending) {
        let caller = CallerId::from(&spending.caller);
        if spending.day == today() {
            let spent = self.today.entry(caller.clone()).or_default();
            *spent = spent.saturating_add(spending.cost);
        }
        if spending.calls <= 0 || spending.time < self.since || !self.account.sees(&caller) {
            return;
        }
        let key = match self.by {
            UsageGroup::Unspecified | UsageGroup::Day => date(spending.day),
            UsageGroup::User => caller.to_string(),
            UsageGroup::Model => spending.model.clone(),
            UsageGroup::Session => spending.session.clone(),
        };
        let is_new = self.turns.insert(self.rows.hasher().hash_one((&key, &spending.turn)));
        let row = self.rows.entry(key).or_default();
        let add = |sum: &mut u64, count: i64| *sum = sum.saturating_add_signed(count);
        row.cost += spending.cost as f64;
        row.turns += u64::from(is_new);
        add(&mut row.input_tokens, spending.input_tokens);
        add(&mut row.output_tokens, spending.output_tokens);
        add(&mut row.unpriced_calls, spending.unpriced_calls);
    }

    pub fn finish(self, balance: &Balance, tokens: Vec<Token>) -> v1::GetUsageResponse {
        let finish = |(key, row): (String, v1::UsageRow)| v1::UsageRow {
            key,
            cost: row.cost / UNITS_PER_DOLLAR,
            ..row
        };
        let mut rows: Vec<_> = self.rows.into_iter().map(finish).collect();
        rows.sort_by(|one, other| one.key.cmp(&other.key));
        if !matches!(self.by, UsageGroup::Unspecified | UsageGroup::Day) {
            rows.sort_by(|one, other| other.cost.total_cmp(&one.cost));
        }
        let is_cut = rows.len() > MAX_ROWS;
        rows.truncate(MAX_ROWS);
        let of_another = |token: Token| {
            let (holder, limit) = (token.caller_id(), token.daily_budget?.get());
            let spent = self.today.get(&holder).map_or(0.0, |it| *it as f64 / UNITS_PER_DOLLAR);
            let is_shown = self.account.sees_all && holder != self.account.id;
            is_shown.then(|| v1::Budget { holder: holder.to_string(), limit, spent })
        };
        let mut budgets = balance::describe(balance, &self.account.id);
        budgets.extend(tokens.into_iter().filter_map(of_another));
        v1::GetUsageResponse { rows, is_cut, budgets }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn report(by: UsageGroup, spendings: impl Iterator<Item = Spending>) -> v1::GetUsageResponse {
        let request = v1::GetUsageRequest { by: by.into(), since: None };
        let mut report = Report::new(Account::owner(), &request).unwrap();
        spendings.for_each(|spending| report.add(&Spending { calls: 1, ..spending }));
        report.finish(&Balance::default(), Vec::new())
    }

    #[test]
    fn a_turn_that_passes_midnight_counts_on_both_days_and_once_for_its_session() {
        let turns = |by| {
            let days = [20_820, 20_819].map(|day| Spending { day, ..Spending::default() });
            Vec::from_iter(
                report(by, days.into_iter()).rows.into_iter().map(|it| (it.key, it.turns)),
            )
        };
        assert_eq!(turns(UsageGroup::Day), [("2027-01-01".into(), 1), ("2027-01-02".into(), 1)]);
        assert_eq!(turns(UsageGroup::Session), [(String::new(), 1)]);
    }

    #[test]
    fn a_report_has_the_10_000_costliest_rows() {
        for count in [10_000, 10_001] {
            let spending =
                |cost: i64| Spending { cost, session: cost.to_string(), ..Spending::default() };
            let report = report(UsageGroup::Session, (1..=count).map(spending));
            assert_eq!((report.rows.len(), report.is_cut), (10_000, count > 10_000));
            assert_eq!(report.rows[0].key, count.to_string());
        }
    }
}
