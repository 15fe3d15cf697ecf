//! Tells users of the sessions and undos that the daemon has removed by itself.

use std::time::SystemTime;

use cavvy_proto::v1::event::Kind;

use super::data::SessionData;
use crate::events::notice;
use crate::journal::{Eviction, Record};
use crate::request::{Account, CallerId, Reason, Refusal, SessionId, not_found};
use crate::text;

/// How many evictions one turn names. The others are counted.
const NAMED: usize = 3;
const MAX_WORKDIR: usize = 200;

/// Which limit under `[retention]` caused a session's removal.
#[derive(Debug, Clone, Copy)]
pub enum Cause {
    Age,
    Size,
}

impl Cause {
    pub fn key(self) -> &'static str {
        match self {
            Self::Age => "max_age",
            Self::Size => "max_size_mb",
        }
    }
}

/// Describes a session's eviction. Call it before the session is removed.
pub async fn of_session(data: &SessionData, record: &Record, cause: Cause) -> Eviction {
    let why = match cause {
        Cause::Age => "it was unused for longer than `max_age`",
        Cause::Size => "the sessions together were larger than `max_size_mb`",
    };
    let message_for = |session| format!("{session} was removed, because {why} under [retention]");
    describe(data, record, 0, message_for).await
}

async fn describe(
    data: &SessionData,
    record: &Record,
    turn: u32,
    message_for: impl FnOnce(String) -> String,
) -> Eviction {
    let name = match id_at_hub(data, &record.id).await {
        Some(id) => format!("session {id}"),
        None => format!("session {} in {}", record.id, short_workdir(record)),
    };
    let (session, time) = (record.id.clone(), SystemTime::now());
    Eviction { session, turn, time, message: message_for(name), creator: record.creator.clone() }
}

pub fn short_workdir(record: &Record) -> String {
    text::without_middle(&record.workdir, MAX_WORKDIR).into()
}

async fn id_at_hub(data: &SessionData, session: &SessionId) -> Option<String> {
    tokio::fs::read_to_string(data.state.hub_marker(session)).await.ok()
}

/// Logs an eviction, and keeps it for the next turn's notice.
pub async fn record(data: &SessionData, eviction: Eviction) {
    tracing::info!(session = &*eviction.session, "{}", eviction.message);
    if let Err(error) = data.journal.add_eviction(eviction).await {
        tracing::warn!("cannot record an eviction: {error}");
    }
}

/// Records the undos that the store has dropped.
pub async fn record_undos(data: &SessionData) {
    let mut evicted = data.files.take_evicted();
    evicted.sort();
    for (session, turn) in evicted {
        let Ok(session) = SessionId::parse(&session) else { continue };
        let Ok(Some(owner)) = data.journal.session(session).await else { continue };
        let message_for = |session| {
            format!(
                "turn {turn} of {session} can no longer be undone, because the store needed the \
                 room; free some disk space, or raise `max_store_mb` under [files]"
            )
        };
        record(data, describe(data, &owner, turn, message_for).await).await;
    }
}

/// The notices of evictions that this creator has not been told of. They cover only its own
/// sessions.
pub async fn notices(data: &SessionData, creator: CallerId) -> Vec<Kind> {
    record_undos(data).await;
    let inherits = creator == Account::owner().id;
    let account = Account { id: creator, sees_all: false, inherits };
    // After a failure of the journal they stay untold, and the turn reports that failure itself.
    let untold = data.journal.take_untold_evictions(&account).await.unwrap_or_default();
    let more = untold.len().saturating_sub(NAMED);
    let rest = (more > 0).then(|| {
        format!("{more} more sessions or undos were removed; `cavvy storage` lists the latest")
    });
    let named = untold.into_iter().take(NAMED).map(|eviction| eviction.message);
    named.chain(rest).map(|message| notice("evicted", message)).collect()
}

/// The refusal for an id prefix that matches none of the account's sessions. It mentions an
/// eviction, if there was one.
pub async fn explain(data: &SessionData, account: &Account, prefix: &str) -> Refusal {
    match data.journal.eviction_of(account, prefix.into()).await {
        Ok(Some(Eviction { time, message, .. })) => {
            let time = humantime::format_rfc3339_seconds(time);
            Refusal::new(Reason::SessionNotFound, format!("at {time}, {message}"))
        }
        Ok(None) | Err(_) => not_found(prefix),
    }
}
