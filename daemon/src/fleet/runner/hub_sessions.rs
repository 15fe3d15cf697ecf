//! Records which sessions the hub has placed here. The hub cannot reach any other.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use cavvy_link::SessionRef;

use crate::blocking::blocking;
use crate::lock::lock;
use crate::request::{Refusal, not_found};
use crate::session::Sessions;

/// Younger sessions are not listed, because a hub stores a session that it opens or imports only
/// after the runner has.
const MIN_LISTED_AGE: Duration = Duration::from_secs(600);

/// The sessions that the hub has placed here: a file for each, which holds the hub's id for it.
pub struct HubSessions {
    folder: PathBuf,
    /// The latest turn of each session, until it is seen to have ended.
    running: Mutex<HashMap<String, SessionRef>>,
}

impl HubSessions {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, running: Mutex::default() }
    }

    /// Only a whole id has a file, so a prefix never leads to another session.
    fn file(&self, local: &str) -> Result<PathBuf, Refusal> {
        let is_id = local.len() == 16 && local.bytes().all(|byte| byte.is_ascii_hexdigit());
        is_id.then(|| self.folder.join(local)).ok_or_else(|| not_found(local))
    }

    /// Refuses a session that is not the hub's, as if it did not exist.
    pub async fn check(&self, local: &str) -> Result<(), Refusal> {
        let file = self.file(local)?;
        blocking(move || file.exists()).await.then_some(()).ok_or_else(|| not_found(local))
    }

    /// No session may have the id yet.
    pub async fn add(&self, session_ref: &SessionRef) -> Result<(), Refusal> {
        let (file, session) = (self.file(&session_ref.local)?, session_ref.session.clone());
        self.file(&session)?;
        blocking(move || std::fs::write(file, session)).await.map_err(failed)
    }

    pub async fn remove(&self, local: &str) -> Result<(), Refusal> {
        tokio::fs::remove_file(self.file(local)?).await.map_err(failed)
    }

    pub async fn all(&self) -> Result<Vec<SessionRef>, Refusal> {
        let read = |entry: std::fs::DirEntry| {
            let age = entry.metadata().ok()?.modified().ok()?.elapsed().ok()?;
            let session =
                std::fs::read_to_string(entry.path()).ok().filter(|_| age > MIN_LISTED_AGE)?;
            Some(SessionRef { local: entry.file_name().into_string().ok()?, session, turn: 0 })
        };
        let folder = self.folder.clone();
        let list = move || Ok(std::fs::read_dir(folder)?.flatten().filter_map(read).collect());
        blocking(list).await.map_err(failed)
    }

    pub fn began(&self, session_ref: SessionRef) {
        lock(&self.running).insert(session_ref.local.clone(), session_ref);
    }

    pub fn running(&self, sessions: &Sessions) -> Vec<SessionRef> {
        let mut turns = lock(&self.running);
        turns.retain(|local, session_ref| sessions.is_unfinished(local, session_ref.turn));
        turns.values().cloned().collect()
    }
}

fn failed(error: io::Error) -> Refusal {
    Refusal::storage(format!("cannot use the list of the hub's sessions: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_whole_id_of_a_session_that_the_hub_has_placed_passes() {
        let folder = tempfile::tempdir().unwrap();
        let (sessions, id) = (HubSessions::new(folder.path().into()), "0123456789abcdef");
        sessions.add(&SessionRef { local: id.into(), session: id.into(), turn: 1 }).await.unwrap();
        assert_eq!(sessions.check(id).await, Ok(()));
        for other in ["fedcba9876543210", &id[..15], "", "././././././././", &format!("./{id}")] {
            assert_eq!(sessions.check(other).await, Err(not_found(other)));
        }
        sessions.remove(id).await.unwrap();
        assert_eq!(sessions.check(id).await, Err(not_found(id)));
    }
}
