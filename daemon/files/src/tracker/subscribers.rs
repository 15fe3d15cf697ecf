//! Delivers a tracker's edits to its log and to each of its recordings.

use std::sync::Arc;
use std::time::Instant;

use cavvy_beneath::paths::join;

use crate::feed::{Demand, FeedSender, STORE_FULL, WatchBaseline};
use crate::file_index::FileIndex;
use crate::file_state::Sides;
use crate::net_edits::{NetEdits, ScopeFilter};
use crate::rules::ScopeRules;
use crate::scan::ScanListener;
use crate::store::log::Log;
use crate::{Error, FileState, RecoveryPoint};

/// The recordings that one tracker serves, and its log.
#[derive(Default)]
pub struct Subscribers {
    /// A tracker that reads no file has no contents to name, and reports nothing live.
    pub log: Option<Log>,
    /// Recordings that wait for their baseline.
    pub waiting: Vec<FeedSender>,
    pub active: Vec<Subscriber>,
    /// The edits of the pass under way, each with the end of its path in `paths`. They are held back, so that the
    /// halves of a rename arrive together, and in two blocks, so that they leave no gaps in the index's memory.
    edits: Vec<(usize, Option<FileState>, Option<FileState>)>,
    paths: Vec<u8>,
}

/// A recording that has its baseline.
pub struct Subscriber {
    pub sender: FeedSender,
    pub scope_filter: ScopeFilter,
    /// Everything since the baseline, unless it is reported live.
    pub net: NetEdits,
    told_store_full: bool,
}

impl Subscribers {
    pub fn new(log: Option<Log>) -> Subscribers {
        Subscribers { log, ..Subscribers::default() }
    }

    /// Gives the waiting recordings the index as it stands for their baseline.
    pub fn admit(&mut self, rules: &Arc<ScopeRules>, tree: &FileIndex) {
        for sender in self.waiting.drain(..) {
            let baseline = self.log.is_some().then(|| {
                let mut files = Vec::new();
                tree.walk(|path, folder| {
                    files.extend(folder.files.iter().map(|(name, it)| (join(path, name), *it)));
                });
                WatchBaseline { files, rules: Arc::clone(rules) }
            });
            sender.post(|mail| {
                (mail.ready, mail.baseline) = (Some(RecoveryPoint::default()), baseline)
            });
            self.active.push(Subscriber {
                sender,
                scope_filter: ScopeFilter::new(Arc::clone(rules)),
                net: NetEdits::default(),
                told_store_full: false,
            });
        }
    }

    pub fn publish(&mut self, made: Instant) -> Result<(), Error> {
        self.log.as_mut().map(Log::flush).transpose()?;
        let (edits, paths) = (std::mem::take(&mut self.edits), std::mem::take(&mut self.paths));
        for subscriber in &mut self.active {
            let (mut fresh, mut start) = (NetEdits::default(), 0);
            for &(end, before, after) in &edits {
                let path = &paths[std::mem::replace(&mut start, end)..end];
                if subscriber.scope_filter.admits(path, before.or(after)) {
                    fresh.add(path, before, after);
                }
            }
            match self.log {
                _ if fresh.is_empty() => {}
                Some(_) => subscriber.sender.post(|mail| {
                    mail.deliver(fresh);
                    mail.changed = Some(made);
                }),
                None if subscriber.net.is_empty() => subscriber.net = fresh,
                None => subscriber.net.append(&fresh),
            }
        }
        Ok(())
    }

    pub fn notify_waiting(&self, code: &'static str, message: &str) {
        self.waiting.iter().for_each(|sender| sender.notice(code, message));
    }

    pub fn notify_active(&self, code: &'static str, message: &str) {
        self.active.iter().for_each(|subscriber| subscriber.sender.notice(code, message));
    }

    pub fn tell_store_full(&mut self) {
        for subscriber in self.active.iter_mut().filter(|it| !it.told_store_full) {
            subscriber.told_store_full = true;
            subscriber.sender.notice("store_full", STORE_FULL);
        }
        self.notify_waiting("store_full", STORE_FULL);
    }

    pub fn into_senders(self) -> impl Iterator<Item = FeedSender> {
        self.waiting.into_iter().chain(self.active.into_iter().map(|subscriber| subscriber.sender))
    }
}

impl ScanListener for Subscribers {
    fn edit(&mut self, path: &[u8], (before, after): Sides) -> Result<(), Error> {
        if !self.active.is_empty() {
            self.paths.extend(path);
            self.edits.push((self.paths.len(), before, after));
        }
        self.log.as_mut().map_or(Ok(()), |log| log.edit(path, (before, after)))
    }

    fn progress(&mut self, seen: usize) -> Result<(), Error> {
        let mut senders =
            self.waiting.iter().chain(self.active.iter().map(|subscriber| &subscriber.sender));
        if senders.all(|sender| sender.demand() == Demand::Abandon) {
            return Err(Error::Stopped);
        }
        let message = format!("Scanning the workdir: {seen} files and folders so far.");
        self.notify_waiting("scanning", &message);
        Ok(())
    }
}
