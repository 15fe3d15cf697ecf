//! What the clients were told, and whether the journal says the same.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{
    AttachRequest, CloseSessionRequest, DeleteSessionRequest, Follow, ListSessionsRequest,
    StopReason,
};

use crate::block_on;
use crate::fixture::{Client, World};

/// For each session, how each of its turns ended, if its client saw that.
#[derive(Default)]
pub struct Ledger(Mutex<BTreeMap<String, Vec<Option<StopReason>>>>);

impl Ledger {
    /// A repeated request names the last turn again.
    pub fn accepted(&self, session: &str, turn: u32) -> Result<()> {
        let mut sessions = self.0.lock().unwrap();
        let turns = sessions.entry(session.into()).or_default();
        let (known, turn) = (turns.len(), turn as usize);
        ensure!(turn == known + 1 || turn == known, "turn {turn} was accepted after turn {known}");
        turns.resize(turn, None);
        Ok(())
    }

    pub fn ended(&self, session: &str, turn: u32, ending: StopReason) {
        let mut sessions = self.0.lock().unwrap();
        sessions.get_mut(session).expect("it was accepted")[turn as usize - 1] = Some(ending);
    }

    /// Closes each session, compares its journal with the ledger, and removes it.
    pub fn settle(&self, world: &World) -> Result<()> {
        let mut api = world.grpc();
        let mut outcome = Ok(());
        for (session, seen) in self.0.lock().unwrap().iter() {
            let audit = block_on(audit(&mut api, session, seen));
            outcome = outcome.and(audit.with_context(|| format!("session {session}")));
            let request = DeleteSessionRequest { session: session.clone(), force: true };
            block_on(api.delete_session(request))?;
        }
        let left = block_on(api.list_sessions(ListSessionsRequest::default()))?.into_inner();
        ensure!(left.sessions.is_empty(), "no client was told of {:?}", left.sessions);
        outcome
    }
}

async fn audit(api: &mut Client, session: &str, seen: &[Option<StopReason>]) -> Result<()> {
    api.close_session(CloseSessionRequest { session: session.into() }).await?;
    let follow = Follow::None.into();
    let request = AttachRequest { session: session.into(), follow, ..Default::default() };
    let mut events = api.attach(request).await?.into_inner();
    let (mut seq, mut endings, mut is_open) = (0, Vec::new(), false);
    while let Some(event) = events.message().await? {
        seq += 1;
        let starts = matches!(event.kind, Some(Kind::Started(_)));
        let in_place = (event.seq, event.turn as usize) == (seq, endings.len() + 1);
        ensure!(in_place && starts != is_open, "event {seq} is out of place: {event:?}");
        is_open = true;
        if let Some(Kind::Done(done)) = event.kind {
            endings.push(done.stop_reason());
            is_open = false;
        }
    }
    ensure!(!is_open, "its last turn has no `done`");
    let agree = endings.iter().zip(seen).all(|(stored, seen)| seen.is_none_or(|it| it == *stored));
    ensure!(agree && endings.len() == seen.len(), "it has {endings:?}, its client saw {seen:?}");
    Ok(())
}

impl fmt::Display for Ledger {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sessions = self.0.lock().unwrap();
        let mut endings = BTreeMap::<_, usize>::new();
        for ending in sessions.values().flatten() {
            *endings.entry(ending.unwrap_or_default()).or_default() += 1;
        }
        let turns: usize = endings.values().sum();
        write!(formatter, "{turns} turns in {} sessions: {endings:?}", sessions.len())
    }
}
