//! Reads and changes the stored records, and keeps the hub's view of them current.

use std::sync::Arc;
use std::time::Duration;

use cavvy_link::state::gossip::Kind;
use cavvy_link::state::{FleetDrain, RunnerRecord, SessionRecord};
use futures_util::future::try_join_all;
use prost::Message;
use tokio::time::{Instant, sleep, timeout};

use super::store::{StoredMessage, decode};
use super::view::{KnownRunner, SessionDigest};
use super::{Hub, lock, record};
use crate::auth::tokens::Tokens;
use crate::request::{Account, Reason, Refusal, ambiguous, check_prefix, not_found};

/// Gossip can be lost, so JetStream is asked this often anyway.
const POLL: Duration = Duration::from_millis(500);
/// How many parts of the state are read at once at the start.
const READERS: u64 = 16;
/// How long a change may go on losing to those of others.
const CONTENTION_LIMIT: Duration = Duration::from_secs(30);

/// A record with the revision at which it was read. A removed one is empty, and has the revision of
/// its removal.
#[derive(Debug, Clone, Default)]
pub struct Versioned<T> {
    subject: String,
    pub revision: u64,
    pub record: T,
}

/// A session's record, as it was read from JetStream.
pub type StoredSession = Versioned<SessionRecord>;

impl StoredSession {
    /// One that has never been stored.
    pub fn blank(id: &str) -> Self {
        Self { subject: format!("session.{id}"), ..Self::default() }
    }

    pub fn exists(&self) -> bool {
        !self.record.id.is_empty()
    }
}

/// Limits how long a compare-and-swap is tried again after it has lost to another writer.
pub struct CasRetry(Instant);

impl CasRetry {
    pub fn begin() -> Self {
        Self(Instant::now())
    }

    /// Fails if there is no time for another attempt.
    pub fn check(&self) -> Result<(), Refusal> {
        if self.0.elapsed() < CONTENTION_LIMIT {
            return Ok(());
        }
        Err(Refusal::new(Reason::Unreachable, "too many requests change this at once; try again"))
    }
}

impl Hub {
    pub async fn read<T: Message + Default>(
        &self,
        subject: String,
    ) -> Result<Versioned<T>, Refusal> {
        let stored = self.state.last(&subject).await?;
        self.update_view(&stored);
        Ok(Versioned { subject, revision: stored.revision, record: decode(&stored)? })
    }

    /// Applies `change` to the record, and to a newer one for as long as others get there first.
    /// It may find its own work done already. An empty record stands for a removed one.
    pub async fn change<T: Message + Default + Clone + PartialEq, R>(
        &self,
        entry: &mut Versioned<T>,
        mut change: impl FnMut(&mut T) -> Result<R, Refusal>,
    ) -> Result<R, Refusal> {
        let retry = CasRetry::begin();
        loop {
            let mut record = entry.record.clone();
            let outcome = change(&mut record)?;
            if record == entry.record {
                return Ok(outcome);
            }
            if let Some(revision) =
                self.write(&entry.subject, entry.revision, record.encode_to_vec()).await?
            {
                (entry.revision, entry.record) = (revision, record);
                return Ok(outcome);
            }
            retry.check()?;
            self.refresh(entry).await?;
        }
    }

    /// [`Self::change`], for a change that cannot be refused.
    pub async fn edit<T: Message + Default + Clone + PartialEq>(
        &self,
        entry: &mut Versioned<T>,
        mut edit: impl FnMut(&mut T),
    ) -> Result<(), Refusal> {
        let change = |record: &mut T| {
            edit(record);
            Ok(())
        };
        self.change(entry, change).await
    }

    pub async fn refresh<T: Message + Default>(
        &self,
        entry: &mut Versioned<T>,
    ) -> Result<(), Refusal> {
        *entry = self.read(entry.subject.clone()).await?;
        Ok(())
    }

    pub async fn write(
        &self,
        subject: &str,
        after: u64,
        bytes: Vec<u8>,
    ) -> Result<Option<u64>, Refusal> {
        let bytes = bytes::Bytes::from(bytes);
        let Some(revision) = self.state.append(subject, after, bytes.clone()).await? else {
            return Ok(None);
        };
        self.update_view(&StoredMessage { subject: subject.into(), revision, bytes });
        self.broadcast(Kind::State(revision));
        Ok(Some(revision))
    }

    /// Any caller's session. A name from a request has to go through [`Self::session_for`] first.
    pub async fn session(&self, id: &str) -> Result<StoredSession, Refusal> {
        self.session_for(&Account::owner(), id).await
    }

    /// The account's session with this id, or with an id that begins so. Another's session is
    /// refused exactly as one that does not exist.
    pub async fn session_for(
        &self,
        account: &Account,
        name: &str,
    ) -> Result<StoredSession, Refusal> {
        check_prefix(name)?;
        if name.len() > 16 || !name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(not_found(name));
        }
        let found: Vec<_> = {
            let view = self.view();
            let from = view.sessions.range(name.to_owned()..);
            let matching = from.take_while(|(id, _)| id.starts_with(name));
            let seen = matching.filter(|(_, session)| account.sees(&session.creator));
            seen.take(2).map(|(id, _)| id.clone()).collect()
        };
        if found.len() > 1 {
            return Err(ambiguous(name));
        }
        let session: StoredSession =
            self.read(format!("session.{}", found.first().map_or(name, |id| id))).await?;
        let is_seen = session.exists() && account.sees(&record::creator(&session.record));
        if is_seen { Ok(session) } else { Err(not_found(name)) }
    }

    pub async fn runner(&self, name: &str) -> Result<Versioned<RunnerRecord>, Refusal> {
        crate::config::check_runner_name(name)?;
        self.read(format!("runner.{name}")).await
    }

    fn update_view(&self, stored: &StoredMessage) {
        if let Err(error) = self.try_update_view(stored) {
            tracing::error!("{error:#}");
        }
    }

    fn try_update_view(&self, stored: &StoredMessage) -> anyhow::Result<()> {
        let revision = stored.revision;
        match stored.subject.split_once('.').unwrap_or((&stored.subject, "")) {
            ("session", id) => {
                let record: SessionRecord = decode(stored)?;
                let digest = (!record.id.is_empty()).then(|| SessionDigest::of(&record, revision));
                if !self.view().set_session(id, revision, digest) {
                    return Ok(());
                }
                self.notifiers.notify(id, None);
            }
            ("runner", name) => {
                let (record, mut view) = (decode(stored)?, self.view());
                if view.runners.get(name).is_some_and(|known| known.revision >= revision) {
                    return Ok(());
                }
                view.runners.insert(name.into(), KnownRunner { revision, record });
                self.links.close_unless(name, |id| view.member(name, id).is_some());
            }
            ("drain", _) => {
                let (FleetDrain { draining }, mut view) = (decode(stored)?, self.view());
                if view.drain_revision < revision {
                    (view.is_draining, view.drain_revision) = (draining, revision);
                }
            }
            ("tokens", _) => {
                let mut known = lock(&self.tokens_revision);
                if *known < revision {
                    *known = revision;
                    // Tokens that cannot be read must not leave the old ones in force.
                    let tokens = Tokens::decode(&stored.bytes);
                    let Ok(tokens) = tokens else {
                        self.tokens.adopt(Tokens::default());
                        return tokens.map(drop);
                    };
                    self.tokens.adopt(tokens);
                }
            }
            _ => return Ok(()),
        }
        self.changed.send_replace(());
        Ok(())
    }

    /// Reads all the state, and gives the task that keeps up with it.
    pub async fn follow_state(self: Arc<Self>) -> Result<impl Future<Output = ()>, Refusal> {
        let end = self.state.end().await?;
        let part = async |number: u64| {
            let (mut at, last) = (end * number / READERS, end * (number + 1) / READERS);
            while at < last
                && let Some(stored) = self.state.next(">", at).await?
            {
                self.update_view(&stored);
                at = stored.revision;
            }
            Ok::<_, Refusal>(())
        };
        try_join_all((0..READERS).map(part)).await?;
        self.view().set_healthy(true);
        Ok(self.poll_state(end))
    }

    async fn poll_state(self: Arc<Self>, mut at: u64) {
        loop {
            let next = self.state.try_next(">", at).await;
            let was_healthy = self.view().is_healthy();
            self.view().set_healthy(next.is_ok());
            match next {
                Ok(Some(stored)) => {
                    self.update_view(&stored);
                    at = stored.revision;
                    continue;
                }
                Ok(None) if was_healthy => drop(timeout(POLL, self.stale.notified()).await),
                Ok(None) => tracing::info!("JetStream answers again"),
                Err(refusal) => {
                    if was_healthy {
                        tracing::warn!("{refusal}");
                    }
                    sleep(POLL).await;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::runtime::Handle;

    use super::*;
    use crate::fleet::hub::fixture::{SECOND, TestHub};

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "slow: `make test-slow` runs it"]
    async fn a_change_may_lose_to_others_for_30_seconds() {
        let TestHub { hub, nats, .. } = TestHub::start("").await;
        let contested = async |hub: Arc<Hub>, seconds: u32| {
            let (name, began) = (format!("r{seconds}"), Instant::now());
            let rival = async || {
                sleep(SECOND / 10).await;
                let rename = |record: &mut RunnerRecord| {
                    record.id = crate::random::id();
                    Ok(())
                };
                hub.change(&mut hub.runner(&name).await.unwrap(), rename).await.unwrap();
            };
            let revoke = |record: &mut RunnerRecord| {
                if began.elapsed() < seconds * SECOND {
                    tokio::task::block_in_place(|| Handle::current().block_on(rival()));
                }
                record.revoked = true;
                Ok(())
            };
            let outcome = hub.change(&mut hub.runner(&name).await.unwrap(), revoke).await;
            (outcome.err().map(|it| it.reason), hub.runner(&name).await.unwrap().record.revoked)
        };
        let [below, above] = [29, 31].map(|seconds| tokio::spawn(contested(hub.clone(), seconds)));
        assert_eq!(below.await.unwrap(), (None, true));
        assert_eq!(above.await.unwrap(), (Some(Reason::Unreachable), false));
        nats.stop().await;
    }
}
