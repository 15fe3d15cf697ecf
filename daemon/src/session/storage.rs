//! Reports what the state folder holds, and frees what no session needs.

use std::cmp::Reverse;
use std::path::Path;

use cavvy_proto::v1::{Eviction, SessionStorage, Storage, StorageSizes};

use super::data::SessionData;
use super::registry::run_to_completion;
use super::{Sessions, cleanup, evictions};
use crate::blocking::blocking;
use crate::dir_tree::size;
use crate::request::{Account, Refusal, SessionId};

const LISTED_SESSIONS: usize = 1000;
const LISTED_EVICTIONS: u32 = 100;

impl Sessions {
    /// The totals are of the whole folder, and the rest is about the account's sessions.
    pub async fn storage(&self, account: &Account) -> Result<Storage, Refusal> {
        let data = self.data().clone();
        evictions::record_undos(&data).await;
        let (usage, rows) = (data.files.usage().await?, data.journal.row_bytes(account).await?);
        let (shared, session_count) = (data.clone(), rows.len() as u64);
        let (sizes, largest) = blocking(move || {
            let measure = |(session, journal): (SessionId, u64)| {
                let store = usage.sessions.get(&*session).copied().unwrap_or(0);
                (StorageSizes { journal, store, ..folders_of(&shared, &session) }, session)
            };
            let mut largest: Vec<_> = rows.into_iter().map(measure).collect();
            largest.sort_by_key(|(sizes, _)| Reverse(sizes.total()));
            largest.truncate(LISTED_SESSIONS);
            (StorageSizes { store: usage.total, ..folders(&shared) }, largest)
        })
        .await;
        let mut sessions = Vec::new();
        for (sizes, session) in largest {
            if let Some(record) = data.journal.session(session.clone()).await? {
                let workdir = evictions::short_workdir(&record);
                sessions.push(SessionStorage {
                    session: session.into(),
                    workdir,
                    sizes: Some(sizes),
                });
            }
        }
        let evictions = data.journal.latest_evictions(account, LISTED_EVICTIONS).await?;
        let evictions = evictions.into_iter().map(|it| Eviction {
            session: it.session.into(),
            turn: it.turn,
            time: Some(it.time.into()),
            message: it.message,
        });
        Ok(Storage {
            folder: data.state.root().to_string_lossy().into(),
            sizes: Some(sizes),
            free: data.state.free_bytes(),
            session_count,
            sessions,
            evictions: evictions.collect(),
        })
    }

    /// Frees package caches and unused file contents, and returns the sizes freed. The caches of
    /// sessions that the account does not see stay.
    pub async fn prune(&self, account: Account) -> Result<StorageSizes, Refusal> {
        let data = self.data().clone();
        run_to_completion(async move {
            let measure = async || {
                let caches = data.state.all_caches();
                let caches = blocking(move || size(&caches)).await;
                Ok::<_, Refusal>((caches, data.files.usage().await?.total))
            };
            let before = measure().await?;
            if account.sees_all {
                cleanup::shrink_caches(&data, 0).await;
            } else {
                let (own, shared) = (data.journal.row_bytes(&account).await?, data.clone());
                blocking(move || {
                    for (session, _) in own {
                        shared.caches.clear(&shared.state.caches(&session));
                    }
                })
                .await;
            }
            data.files.prune().await?;
            evictions::record_undos(&data).await;
            let after = measure().await?;
            let (caches, store) =
                (before.0.saturating_sub(after.0), before.1.saturating_sub(after.1));
            Ok(StorageSizes { caches, store, ..StorageSizes::default() })
        })
        .await
    }
}

/// The sizes of a session's own folders. It may block.
fn folders_of(data: &SessionData, session: &SessionId) -> StorageSizes {
    let state = &data.state;
    StorageSizes {
        conversations: size(&state.conversation(session))
            + size(&state.earlier_conversations(session)),
        caches: size(&state.caches(session)),
        stages: size(&state.stage(session)),
        uploads: data.config.get().host.upload(session).map_or(0, |folder| size(&folder)),
        ..StorageSizes::default()
    }
}

/// The sizes of everything but the store. It may block.
fn folders(data: &SessionData) -> StorageSizes {
    // With no id, this is the folder that holds all uploads.
    let uploads = data.config.get().host.upload("").map_or(0, |folder| size(&folder));
    let (state, mut sizes) = (&data.state, StorageSizes { uploads, ..StorageSizes::default() });
    let is_journal = |path: &Path| path.file_stem() == state.journal().file_stem();
    for entry in std::fs::read_dir(state.root()).into_iter().flatten().flatten() {
        let path = entry.path();
        let kind = match &path {
            path if *path == state.store() => continue,
            path if *path == state.all_conversations() => &mut sizes.conversations,
            path if *path == state.all_earlier_conversations() => &mut sizes.conversations,
            path if *path == state.all_caches() => &mut sizes.caches,
            path if *path == state.all_stages() => &mut sizes.stages,
            path if is_journal(path) => &mut sizes.journal,
            path if *path == state.fleet() => &mut sizes.uploads,
            path if *path == state.runtimes() => &mut sizes.runtimes,
            _ => &mut sizes.other,
        };
        *kind = kind.saturating_add(size(&path));
    }
    sizes
}
