//! `cavvy audit`: who did what.

use std::collections::BTreeMap;

use cavvy::v1::{AuditRecord, ListAuditRequest};
use futures_util::TryStreamExt;

use super::Context;
use crate::args::Audit;
use crate::exit::Failure;
use crate::terminal::escape;
use crate::terminal::screen::Style;
use crate::view::json::Object;
use crate::view::words;

pub(super) async fn list(args: Audit, context: Context<'_>) -> Result<(), Failure> {
    let filter = ListAuditRequest {
        since: args.since.map(Into::into),
        actor: args.actor.unwrap_or_default(),
        session: args.session.unwrap_or_default(),
    };
    let mut records = context.client().await?.audit(filter).await?;
    let (terminal, mut is_empty) = (context.terminal, true);
    while let Some(record) = records.try_next().await.map_err(Failure::after_start)? {
        let screen = &mut terminal.screen;
        if screen.setup.json {
            object(&record).show(screen);
        } else {
            if is_empty {
                screen.print(&line(["TIME", "ACTOR", "ACTION", "SESSION", "DETAILS"]));
            }
            screen.print(&row(&record));
        }
        is_empty = false;
        terminal.flush().await?;
    }
    if is_empty && !terminal.screen.setup.json {
        terminal.screen.note(&[(Style::Dim, "There are no such records.")]);
    }
    Ok(())
}

/// The columns have fixed widths, so that a long trail is printed as it arrives.
fn line(cells: [&str; 5]) -> String {
    let [time, actor, action, session, details] = cells.map(escape::name);
    format!("{time:20}  {actor:16}  {action:13}  {session:16}  {details}").trim_end().into()
}

fn row(record: &AuditRecord) -> String {
    // Quotes keep a value from passing for further details.
    let detail = |(name, value): (&String, &String)| match value.contains([' ', '"', '=']) {
        true => format!("{name}={value:?}"),
        false => format!("{name}={value}"),
    };
    let details: Vec<_> = BTreeMap::from_iter(&record.details).into_iter().map(detail).collect();
    let session = if record.session.is_empty() { "-" } else { &record.session };
    let time = words::date(record.time).unwrap_or_default();
    line([&time, &record.actor, &record.action, session, &details.join(" ")])
}

fn object(record: &AuditRecord) -> Object {
    Object::of_type("audit")
        .with("time", words::date(record.time))
        .with("actor", &record.actor)
        .with("action", &record.action)
        .with("session", Some(&record.session).filter(|id| !id.is_empty()))
        .with("details", BTreeMap::from_iter(&record.details))
}
