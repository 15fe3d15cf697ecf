//! Which sessions are the hub's. The owner's own are out of its reach.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use cavvy_link::Holding;

use crate::blocking::blocking;
use crate::lock::lock;
use crate::request::refusal::{Refusal, not_found};
use crate::session::Sessions;

/// A hub stores a session that it opens or imports only after the runner has.
const NEWBORN: Duration = Duration::from_secs(600);

pub struct Holdings {
    folder: PathBuf,
    /// The latest turn of each session, until it is seen to have ended.
    running: Mutex<HashMap<String, Holding>>,
}

impl Holdings {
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
    pub async fn add(&self, holding: &Holding) -> Result<(), Refusal> {
        let (file, session) = (self.file(&holding.local)?, holding.session.clone());
        self.file(&session)?;
        blocking(move || std::fs::write(file, session)).await.map_err(failed)
    }

    pub async fn remove(&self, local: &str) -> Result<(), Refusal> {
        tokio::fs::remove_file(self.file(local)?).await.map_err(failed)
    }

    pub async fn all(&self) -> Result<Vec<Holding>, Refusal> {
        let read = |entry: std::fs::DirEntry| {
            let age = entry.metadata().ok()?.modified().ok()?.elapsed().ok()?;
            let session = std::fs::read_to_string(entry.path()).ok().filter(|_| age > NEWBORN)?;
            Some(Holding { local: entry.file_name().into_string().ok()?, session, turn: 0 })
        };
        let folder = self.folder.clone();
        let list = move || Ok(std::fs::read_dir(folder)?.flatten().filter_map(read).collect());
        blocking(list).await.map_err(failed)
    }

    pub fn began(&self, holding: Holding) {
        self.turns().insert(holding.local.clone(), holding);
    }

    pub fn running(&self, sessions: &Sessions) -> Vec<Holding> {
        let mut turns = self.turns();
        turns.retain(|local, holding| sessions.is_unfinished(local, holding.turn));
        turns.values().cloned().collect()
    }

    fn turns(&self) -> MutexGuard<'_, HashMap<String, Holding>> {
        lock(&self.running)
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
        let (holdings, id) = (Holdings::new(folder.path().into()), "0123456789abcdef");
        holdings.add(&Holding { local: id.into(), session: id.into(), turn: 1 }).await.unwrap();
        assert_eq!(holdings.check(id).await, Ok(()));
        for other in ["fedcba9876543210", &id[..15], "", "././././././././", &format!("./{id}")] {
            assert_eq!(holdings.check(other).await, Err(not_found(other)));
        }
        holdings.remove(id).await.unwrap();
        assert_eq!(holdings.check(id).await, Err(not_found(id)));
    }
}
