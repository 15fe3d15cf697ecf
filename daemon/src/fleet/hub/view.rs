//! What a hub knows of the fleet without asking: a digest of the stored state, and who has been
//! heard from. It does no I/O, and may lag, so nothing is decided for good by it alone.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, SystemTime};

use cavvy_link::state::{PresenceReport, RunnerRecord, SessionRecord};
use cavvy_proto::v1::{self, RunnerState, SessionKind};
use cavvy_snapshot::Name;
use tokio::time::Instant;

use super::requirements::Requirements;
use crate::harness::COMMAND;
use crate::request::meta::{self, Meta};
use crate::request::{CallerId, SessionFilter};

/// A hub that has been silent for this long has its turns taken over.
pub const HUB_TIMEOUT: Duration = Duration::from_secs(3);

/// A hub's in-memory copy of the fleet's state.
#[derive(Default)]
pub struct FleetView {
    lost_after: Duration,
    /// Since when JetStream has answered without a break. Silence before that proves nothing.
    healthy_since: Option<Instant>,
    pub runners: BTreeMap<String, KnownRunner>,
    presence: HashMap<String, Presence>,
    hubs: HashMap<String, (String, Instant)>,
    pub sessions: BTreeMap<String, SessionDigest>,
    /// Sessions in the order of their use, the latest last.
    pub by_use: BTreeSet<(SystemTime, String)>,
    /// The sessions that have a pending turn, and those whose next turn waits for a runner.
    pub active: BTreeSet<String>,
    pub waiting: BTreeSet<(SystemTime, String)>,
    /// The turns that each runner has been sent, or is about to be.
    load: HashMap<String, u32>,
    pub queued: usize,
    /// Whether the whole fleet is draining, and the revision that says so.
    pub is_draining: bool,
    pub drain_revision: u64,
    /// Sessions that were removed, with the revision that says so and when that was seen.
    pub removed: HashMap<String, (u64, Instant)>,
}

/// A runner's record, with its revision.
pub struct KnownRunner {
    pub revision: u64,
    pub record: RunnerRecord,
}

struct Presence {
    /// The hub that has its link.
    hub: Option<String>,
    report: PresenceReport,
    seen: Instant,
}

/// What a hub keeps in memory of a session's record.
#[derive(Debug, Clone)]
pub struct SessionDigest {
    pub revision: u64,
    pub creator: CallerId,
    pub updated: SystemTime,
    pub workdir: String,
    /// Empty until a request or a runner has named it.
    pub harness: String,
    pub meta: Meta,
    /// Empty unless it has a pending turn.
    pub title: String,
    pub runner: String,
    pub runner_id: String,
    pub local: String,
    pub native_id: String,
    pub finished: u32,
    pub is_closed: bool,
    /// Whether its processes may run between turns.
    pub has_background: bool,
    pub pending: Vec<PendingDigest>,
    /// The trees and the export that it needs of the chunks.
    pub roots: Vec<Name>,
    pub chunk_namespace: String,
    /// What its next turn needs of a runner, while that waits for one.
    pub requirements: Option<Box<Requirements>>,
}

/// What a hub keeps in memory of a pending turn.
#[derive(Debug, Clone)]
pub struct PendingDigest {
    pub ticket: u64,
    pub driver: String,
    pub sent: bool,
    pub cancelled: bool,
    pub accepted: SystemTime,
}

pub fn time(timestamp: Option<prost_types::Timestamp>) -> SystemTime {
    timestamp.and_then(|time| time.try_into().ok()).unwrap_or(SystemTime::UNIX_EPOCH)
}

impl SessionDigest {
    pub fn matches(&self, id: &str, filter: &SessionFilter) -> bool {
        let kind = if self.harness == COMMAND { SessionKind::Command } else { SessionKind::Agent };
        filter.account.sees(&self.creator)
            && filter.has_kind(kind)
            && filter.workdir.as_ref().is_none_or(|workdir| *workdir == self.workdir)
            && filter.harness.as_ref().is_none_or(|harness| *harness == self.harness)
            && filter.waiting.as_ref().is_none_or(|waiting| waiting.contains(id))
            && meta::has_all(&filter.meta, |name| self.meta.get(name))
    }

    pub fn of(record: &SessionRecord, revision: u64) -> Self {
        let binding = record.binding.clone().unwrap_or_default();
        let description = record.description.as_ref();
        let digest = |pending: &cavvy_link::state::Pending| PendingDigest {
            ticket: pending.ticket,
            driver: pending.driver.clone(),
            sent: pending.sent,
            cancelled: pending.cancelled,
            accepted: time(pending.accepted),
        };
        let handle = description.and_then(|session| session.handle.as_ref());
        let waits = record.pending.first().is_some_and(|next| !next.sent);
        Self {
            revision,
            creator: super::record::creator(record),
            updated: time(description.and_then(|session| session.updated)),
            workdir: super::record::workdir(record).into(),
            harness: Requirements::of(record).harness,
            meta: super::record::meta(record),
            title: description
                .filter(|_| !record.pending.is_empty())
                .map(|it| it.title.clone())
                .unwrap_or_default(),
            runner: binding.runner,
            runner_id: binding.runner_id,
            local: binding.local,
            native_id: handle.map(|handle| handle.native_session_id.clone()).unwrap_or_default(),
            finished: record.finished,
            is_closed: record.pending.is_empty()
                && !description.is_some_and(super::record::is_open),
            has_background: description
                .and_then(|session| session.options.as_ref())
                .is_some_and(v1::SessionOptions::background),
            pending: record.pending.iter().map(digest).collect(),
            roots: super::record::roots(record),
            chunk_namespace: super::record::chunk_namespace(record).into(),
            requirements: waits.then(|| Requirements::of(record).into()),
        }
    }
}

impl FleetView {
    pub fn new(lost_after: Duration) -> Self {
        Self { lost_after, ..Self::default() }
    }

    pub fn set_healthy(&mut self, is_healthy: bool) {
        self.healthy_since = is_healthy.then(|| self.healthy_since.unwrap_or_else(Instant::now));
    }

    pub fn is_healthy(&self) -> bool {
        self.healthy_since.is_some()
    }

    fn has_timed_out(&self, seen: Option<Instant>, limit: Duration) -> bool {
        self.healthy_since.is_some_and(|since| since.max(seen.unwrap_or(since)).elapsed() > limit)
    }

    /// Takes in a session's record, or its removal. Returns false if the view has that revision or
    /// a later one.
    pub fn set_session(&mut self, id: &str, revision: u64, digest: Option<SessionDigest>) -> bool {
        let known = self.sessions.get(id).map(|known| known.revision);
        if known.or(self.removed.get(id).map(|removed| removed.0)) >= Some(revision) {
            return false;
        }
        if let Some(old) = self.sessions.remove(id) {
            self.by_use.remove(&(old.updated, id.into()));
            self.active.remove(id);
            self.queued -= old.pending.iter().filter(|turn| !turn.sent).count();
            match old.pending.first() {
                Some(next) if next.sent => self.add_load(&old.runner_id, -1),
                Some(next) => _ = self.waiting.remove(&(next.accepted, id.into())),
                None => {}
            }
        }
        let Some(new) = digest else {
            self.removed.insert(id.into(), (revision, Instant::now()));
            return true;
        };
        self.removed.remove(id);
        self.by_use.insert((new.updated, id.into()));
        self.queued += new.pending.iter().filter(|turn| !turn.sent).count();
        if let Some(next) = new.pending.first() {
            self.active.insert(id.into());
            if next.sent {
                self.add_load(&new.runner_id, 1);
            } else {
                self.waiting.insert((next.accepted, id.into()));
            }
        }
        self.sessions.insert(id.into(), new);
        true
    }

    pub fn add_load(&mut self, runner_id: &str, change: i32) {
        let load = self.load.entry(runner_id.into()).or_default();
        *load = load.saturating_add_signed(change);
        if *load == 0 {
            self.load.remove(runner_id);
        }
    }

    pub fn has_turns_on(&self, runner_id: &str) -> bool {
        self.load.contains_key(runner_id)
    }

    pub fn load(&self, runner_id: &str) -> u32 {
        let foreign = self.presence.get(runner_id).map_or(0, |seen| seen.report.foreign);
        self.load.get(runner_id).unwrap_or(&0).saturating_add(foreign)
    }

    /// Says whether this changes where turns can go.
    pub fn runner_seen(&mut self, hub: &str, report: PresenceReport) -> bool {
        let (id, foreign) = (report.runner_id.clone(), report.foreign);
        let presence = Presence { hub: Some(hub.into()), report, seen: Instant::now() };
        let old = self.presence.insert(id, presence);
        old.is_none_or(|old| old.hub.as_deref() != Some(hub) || old.report.foreign != foreign)
    }

    pub fn unlinked(&mut self, hub: &str, runner_id: &str) {
        if let Some(presence) = self.presence.get_mut(runner_id) {
            presence.hub.take_if(|linked| linked == hub);
        }
    }

    pub fn reports_by(&self, hub: &str) -> Vec<PresenceReport> {
        let own = self.presence.values().filter(|seen| seen.hub.as_deref() == Some(hub));
        own.map(|seen| seen.report.clone()).collect()
    }

    pub fn hub_alive(&mut self, hub: String, url: String) {
        self.hubs.retain(|_, (_, seen)| seen.elapsed() < 100 * HUB_TIMEOUT);
        self.hubs.insert(hub, (url, Instant::now()));
    }

    pub fn is_hub_gone(&self, hub: &str) -> bool {
        self.has_timed_out(self.hubs.get(hub).map(|hub| hub.1), HUB_TIMEOUT)
    }

    /// The hubs that are up, each with its URL.
    pub fn hubs(&self) -> BTreeMap<&str, &str> {
        let up = self.hubs.iter().filter(|(id, _)| !self.is_hub_gone(id));
        up.map(|(id, (url, _))| (id.as_str(), url.as_str())).collect()
    }

    /// The hub through which a runner can be called now.
    pub fn hub_of(&self, runner_id: &str) -> Option<&str> {
        let hub = self.presence.get(runner_id)?.hub.as_deref()?;
        (!self.is_hub_gone(hub)).then_some(hub)
    }

    /// The record of a runner that has not been revoked or replaced.
    pub fn member(&self, name: &str, id: &str) -> Option<&RunnerRecord> {
        let record = &self.runners.get(name)?.record;
        (record.id == id && !record.revoked).then_some(record)
    }

    pub fn members(&self) -> impl Iterator<Item = (&str, &RunnerRecord)> {
        let all = self.runners.iter().map(|(name, runner)| (name.as_str(), &runner.record));
        all.filter(|(_, record)| !record.revoked)
    }

    pub fn is_lost(&self, name: &str, id: &str) -> bool {
        let seen = self.presence.get(id).map(|presence| presence.seen);
        self.member(name, id).is_none() || self.has_timed_out(seen, self.lost_after)
    }

    pub fn describe(&self, name: &str, record: &RunnerRecord) -> v1::Runner {
        let presence = self.presence.get(&record.id);
        let state = match () {
            () if presence.is_none() || self.is_lost(name, &record.id) => RunnerState::Lost,
            () if record.draining || record.drains_itself => RunnerState::Draining,
            () => RunnerState::Online,
        };
        let running = self.load(&record.id);
        v1::Runner {
            name: name.into(),
            state: state.into(),
            report: Some(v1::RunnerReport { running, ..record.report.clone().unwrap_or_default() }),
            seen: presence.map(|presence| (SystemTime::now() - presence.seen.elapsed()).into()),
            joined: record.joined,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_hub_is_gone_after_3_seconds_and_a_runner_after_60() {
        let mut view = FleetView::new(crate::config::Hub::default().lost_after.0);
        let record = RunnerRecord { id: "a".into(), ..RunnerRecord::default() };
        view.runners.insert("a".into(), KnownRunner { revision: 1, record });
        view.set_healthy(true);
        view.hub_alive("hub".into(), String::new());
        view.runner_seen("hub", PresenceReport { runner_id: "a".into(), foreign: 0 });
        let began = Instant::now();
        for (silence, expected) in [
            (3_000, (false, false)),
            (3_001, (true, false)),
            (60_000, (true, false)),
            (60_001, (true, true)),
        ] {
            tokio::time::sleep_until(began + Duration::from_millis(silence)).await;
            assert_eq!((view.is_hub_gone("hub"), view.is_lost("a", "a")), expected, "{silence}");
        }
    }
}
