//! `cavvy usage`: what model calls have cost.

use cavvy::v1::{UsageGroup, UsageRow};

use super::Context;
use crate::args::{Usage, UsageBy};
use crate::exit::Failure;
use crate::terminal::escape;
use crate::terminal::screen::{Screen, Stream, Style};
use crate::view::json::Object;
use crate::view::words;

pub(super) async fn run(Usage { by, since }: Usage, context: Context<'_>) -> Result<(), Failure> {
    let (by, heading) = match by {
        UsageBy::Day => (UsageGroup::Day, "DAY"),
        UsageBy::User => (UsageGroup::User, "USER"),
        UsageBy::Model => (UsageGroup::Model, "MODEL"),
        UsageBy::Session => (UsageGroup::Session, "SESSION"),
    };
    let usage = context.client().await?.usage(by, since).await?;
    let screen = &mut context.terminal.screen;
    let mut notes = Vec::new();
    if usage.is_cut {
        notes.push("Only the costliest rows are shown; a later --since gives fewer.".into());
    }
    if screen.setup.json {
        usage.rows.iter().for_each(|row| object(row).show(screen));
    } else {
        if usage.rows.is_empty() {
            notes.push("No model calls were made.".into());
        } else {
            table(heading, &usage.rows, screen);
        }
        let unpriced = usage.rows.iter().map(|row| row.unpriced_calls).fold(0, u64::saturating_add);
        if unpriced > 0 {
            let calls = words::count(unpriced as usize, "call");
            notes.push(format!("The cost leaves out {calls} whose price is unknown."));
        }
        for budget in &usage.budgets {
            let (spent, limit) = (words::dollars(budget.spent), words::dollars(budget.limit));
            let holder = escape::name(&budget.holder);
            notes.push(format!(
                "Daily budget of {holder}: {spent} of {limit} spent since midnight UTC."
            ));
        }
    }
    notes.iter().for_each(|note: &String| screen.note(&[(Style::Dim, note)]));
    Ok(())
}

fn object(row: &UsageRow) -> Object {
    Object::of_type("usage")
        .with("key", &row.key)
        .with("cost", row.cost)
        .with("input_tokens", row.input_tokens)
        .with("output_tokens", row.output_tokens)
        .with("turns", row.turns)
        .with("unpriced_calls", row.unpriced_calls)
}

fn table(heading: &str, rows: &[UsageRow], screen: &mut Screen) {
    let key =
        |row: &UsageRow| if row.key.is_empty() { "unknown".into() } else { escape::name(&row.key) };
    let width = rows.iter().map(|row| key(row).len()).fold(heading.len(), usize::max);
    let line = |[key, cost, input, output, turns]: [&str; 5]| {
        format!("{key:width$}  {cost:>10}  {input:>13}  {output:>13}  {turns:>7}")
    };
    let heading = line([heading, "COST", "INPUT TOKENS", "OUTPUT TOKENS", "TURNS"]);
    screen.print(&screen.paint(Stream::Out, Style::Dim, &heading));
    for row in rows {
        let [input, output, turns] =
            [row.input_tokens, row.output_tokens, row.turns].map(words::digits);
        screen.print(&line([&key(row), &words::dollars(row.cost), &input, &output, &turns]));
    }
    if rows.len() > 1 {
        let total = words::dollars(rows.iter().map(|row| row.cost).sum());
        screen.print(line(["total", &total, "", "", ""]).trim_end());
    }
}
