//! Where a tracker's findings go: its log, and each of its recordings.

use std::sync::Arc;

use crate::feed::{STORE_FULL, Sender, Wish};
use crate::ledger::{Ledger, Sieve};
use crate::rules::Rules;
use crate::scan::Listener;
use crate::store::log::Log;
use crate::{Bookmark, Entry, Error};

#[derive(Default)]
pub struct Audience {
    /// A tracker that reads no file has no contents to name, and reports nothing live.
    pub log: Option<Log>,
    /// Recordings that wait for their baseline.
    pub waiting: Vec<Sender>,
    pub members: Vec<Member>,
    /// The edits of the pass under way, each with the end of its path in `paths`. They are held back, so that the
    /// halves of a rename arrive together, and in two blocks, so that they leave no gaps in the index's memory.
    edits: Vec<(usize, Option<Entry>, Option<Entry>)>,
    paths: Vec<u8>,
}

/// A recording that has its baseline.
pub struct Member {
    pub sender: Sender,
    pub sieve: Sieve,
    /// Everything since the baseline, unless it is reported live.
    pub net: Ledger,
    told_store_full: bool,
}

impl Audience {
    pub fn new(log: Option<Log>) -> Audience {
        Audience { log, ..Audience::default() }
    }

    /// Gives the waiting recordings the index as it stands for their baseline.
    pub fn admit(&mut self, rules: &Arc<Rules>) {
        for sender in self.waiting.drain(..) {
            sender.post(|mail| mail.ready = Some(Bookmark::default()));
            self.members.push(Member {
                sender,
                sieve: Sieve::new(Arc::clone(rules)),
                net: Ledger::default(),
                told_store_full: false,
            });
        }
    }

    pub fn publish(&mut self) -> Result<(), Error> {
        self.log.as_mut().map(Log::flush).transpose()?;
        let (edits, paths) = (std::mem::take(&mut self.edits), std::mem::take(&mut self.paths));
        for member in &mut self.members {
            let (mut fresh, mut start) = (Ledger::default(), 0);
            for &(end, before, after) in &edits {
                let path = &paths[std::mem::replace(&mut start, end)..end];
                if member.sieve.admits(path, before.or(after)) {
                    fresh.add(path, before, after);
                }
            }
            match self.log {
                _ if fresh.is_empty() => {}
                Some(_) => member.sender.post(|mail| mail.deliver(fresh)),
                None if member.net.is_empty() => member.net = fresh,
                None => member.net.append(&fresh),
            }
        }
        Ok(())
    }

    pub fn tell_members(&self, code: &'static str, message: &str) {
        self.members.iter().for_each(|member| member.sender.notice(code, message));
    }

    pub fn tell_store_full(&mut self) {
        let untold = self.members.iter_mut().filter_map(|member| {
            (!std::mem::replace(&mut member.told_store_full, true)).then_some(&member.sender)
        });
        for sender in untold.chain(&self.waiting) {
            sender.notice("store_full", STORE_FULL);
        }
    }

    pub fn into_senders(self) -> impl Iterator<Item = Sender> {
        self.waiting.into_iter().chain(self.members.into_iter().map(|member| member.sender))
    }
}

impl Listener for Audience {
    fn edit(
        &mut self,
        path: &[u8],
        before: Option<Entry>,
        after: Option<Entry>,
    ) -> Result<(), Error> {
        if !self.members.is_empty() {
            self.paths.extend(path);
            self.edits.push((self.paths.len(), before, after));
        }
        self.log.as_mut().map_or(Ok(()), |log| log.edit(path, before, after))
    }

    fn progress(&mut self, seen: usize) -> Result<(), Error> {
        let mut senders =
            self.waiting.iter().chain(self.members.iter().map(|member| &member.sender));
        if senders.all(|sender| sender.wish() == Wish::Abandon) {
            return Err(Error::Stopped);
        }
        let message = format!("Scanning the workdir: {seen} files and folders so far.");
        self.waiting.iter().for_each(|sender| sender.notice("scanning", &message));
        Ok(())
    }
}
