//! Reads what a turn spent from its events, for turns that ended before spending was recorded.

use cavvy_link::Spending;
use cavvy_proto::v1::Event;
use cavvy_proto::v1::event::Kind;
use prost::Message;

use super::{day_of, tokens, units};
use crate::journal::UncountedTurn;

pub(super) fn spending(turn: UncountedTurn) -> Option<Spending> {
    let (first, last) = (Event::decode(&turn.first[..]).ok()?, Event::decode(&turn.last[..]).ok()?);
    let (Kind::Started(started), Kind::Done(done)) = (first.kind?, last.kind?) else { return None };
    let usage = done.usage.filter(|usage| usage.calls > 0)?;
    // A turn that is older than its session was imported, and counts where it ran.
    let micros = |time: &prost_types::Timestamp| {
        time.seconds.saturating_mul(1_000_000).saturating_add((time.nanos / 1000).into())
    };
    let time = last.time.filter(|time| micros(time) >= turn.created)?.seconds;
    let id = format!("{}/{}", turn.session, last.turn);
    Some(Spending {
        group: id.clone(),
        turn: id,
        day: day_of(time),
        model: started.model,
        caller: turn.creator,
        session: turn.session,
        time,
        cost: units(done.cost.unwrap_or_default()),
        input_tokens: tokens(usage.input_tokens),
        output_tokens: tokens(usage.output_tokens),
        calls: usage.calls.into(),
        unpriced_calls: if done.cost.is_some() { 0 } else { usage.calls.into() },
        revision: 0,
    })
}
