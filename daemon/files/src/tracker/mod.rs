//! The thread that keeps one workdir's index, and decides when and how far to look.
//!
//! For a watch it reads the files that change, as they do. For a turn it takes only their statuses, at the start and
//! at the end, which shows what others have changed meanwhile.
//!
//! Without a recording it sleeps and leaves events in the kernel's queue. If that overflows, the next baseline
//! costs a full scan.

pub mod registry;
mod subscribers;

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use cavvy_beneath as beneath;

use self::registry::Registration;
use self::subscribers::Subscribers;
use crate::feed::{Demand, OVERFLOWED, scanning_instead, unreadable};
use crate::file_index::FileIndex;
use crate::file_state::identity;
use crate::git::Objects;
use crate::hidden::HiddenPaths;
use crate::outcome::Summary;
use crate::reader::ReadDepth;
use crate::rules::{RuleSources, ScopeRules};
use crate::scan::{self, Scan, ScanReport};
use crate::store::log::Log;
use crate::watcher::{Batch, Hint, Hints, Watcher};
use crate::{Content, Error, Scope, Shared, WatchFilter};

/// A full scan is followed by a pause this many times as long, so that it cannot take up a processor.
pub const REST_FACTOR: u32 = 4;

struct Tracker<'a> {
    registration: &'a Registration,
    shared: &'a Shared,
    workdir: &'a Path,
    scope: Scope,
    filter: Option<&'a WatchFilter>,
    hidden: HiddenPaths,
    tree: FileIndex,
    subscribers: Subscribers,
    /// The error tells why the tracker scans instead.
    watcher: Result<Watcher, String>,
    /// The rules of the last baseline, and their part from above the workdir.
    rules: Option<(Arc<ScopeRules>, RuleSources)>,
    rules_changed: bool,
    /// The identity of `.git` at the last baseline.
    repository: Option<u64>,
    is_first: bool,
    /// See [`Batch::doubt`].
    doubt: bool,
    /// Files to read at the next baseline or end, whatever their status says.
    suspects: HashSet<Vec<u8>>,
    /// No live pass starts before this.
    rest_until: Instant,
}

/// Why a pass is made.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PassPurpose {
    Live,
    /// The index must be exact afterwards, for a baseline, a reading or an end.
    Exact,
}

pub fn run(registration: &Registration) {
    loop {
        let mut tracker = match Tracker::new(registration) {
            Ok(tracker) => tracker,
            Err(error) => {
                let waiting = registration.leave();
                return waiting.into_iter().for_each(|sender| sender.end(Err(error.clone())));
            }
        };
        let Err(error) = tracker.serve() else { return };
        tracker.subscribers.into_senders().for_each(|sender| sender.end(Err(error.clone())));
        // Recordings that have only just arrived had no part in the failure, and get a fresh start.
        if registration.leave_unless_wanted() {
            return;
        }
    }
}

impl<'a> Tracker<'a> {
    fn new(registration: &'a Registration) -> Result<Tracker<'a>, Error> {
        let (shared, (workdir, scope, filter, ..)) = (&*registration.shared, &registration.key);
        let (hidden, tree) = (shared.hidden.within(workdir)?, FileIndex::default());
        Ok(Tracker {
            registration,
            shared,
            workdir,
            scope: *scope,
            filter: filter.as_ref(),
            subscribers: Subscribers::new(
                filter.as_ref().map(|_| Log::create(&shared.store, workdir, &tree)).transpose()?,
            ),
            watcher: Watcher::new(Arc::clone(&shared.registry.watchers), &shared.limits, &hidden),
            hidden,
            tree,
            rules: None,
            rules_changed: false,
            repository: None,
            is_first: true,
            doubt: false,
            suspects: HashSet::new(),
            rest_until: Instant::now(),
        })
    }

    fn serve(&mut self) -> Result<(), Error> {
        loop {
            self.registration.waker.reset();
            self.subscribers.waiting = self.registration.arrivals();
            if !self.subscribers.waiting.is_empty() {
                self.begin()?;
            }
            self.answer()?;
            self.finish()?;
            let until = if self.subscribers.active.is_empty() {
                let Some(until) = self.registration.linger() else { return Ok(()) };
                Some(until)
            } else {
                if let Ok(watcher) = &mut self.watcher {
                    watcher.drain();
                }
                if self.due().is_some_and(|due| due <= Instant::now()) {
                    self.pass(PassPurpose::Live, Vec::new(), None)?;
                }
                self.due()
            };
            self.sleep(until)?;
        }
    }

    fn due(&self) -> Option<Instant> {
        self.filter?;
        match &self.watcher {
            Ok(watcher) => watcher.due().map(|due| due.max(self.rest_until)),
            Err(_) => Some(self.rest_until),
        }
    }

    fn sleep(&self, until: Option<Instant>) -> Result<(), Error> {
        let watcher = self.watcher.as_ref().ok().filter(|_| !self.subscribers.active.is_empty());
        self.registration
            .waker
            .wait(watcher, until)
            .map_err(Error::io("wait for changes in", self.workdir))
    }

    fn begin(&mut self) -> Result<(), Error> {
        let root = beneath::open_root(self.workdir).map_err(Error::io("open", self.workdir))?;
        let repository = self.filter.and_then(|_| repository(root.as_fd()));
        if !self.is_first {
            self.pass(PassPurpose::Exact, self.orphans(repository), None)?;
        }
        self.repository = repository;
        let mut above = ScopeRules::above(self.workdir, self.scope);
        above.named = self.filter.map(|it| it.named.clone()).unwrap_or_default();
        if let Some(filter) = self.filter.filter(|it| it.skip_ignored) {
            above.add_global(filter.global_ignores.as_bytes());
            let top = above.top(self.workdir).filter(|_| self.scope == Scope::Default);
            if let Some(index) = top.and_then(crate::git::repository::index_of) {
                above.add_tracked(index.paths());
            }
        }
        let rules = match &self.rules {
            Some((rules, known))
                if !self.rules_changed
                    && *known == above.sources
                    && rules.are_current(root.as_fd()) =>
            {
                Arc::clone(rules)
            }
            Some(_) | None => self.learn(above)?,
        };
        if let Err(reason) = &self.watcher {
            self.subscribers.notify_waiting("rescan", &scanning_instead(reason));
        }
        self.subscribers.admit(&rules, &self.tree);
        Ok(())
    }

    /// Finds the rules as they stand, in a full scan that also enters what only they would enter.
    fn learn(&mut self, above: ScopeRules) -> Result<Arc<ScopeRules>, Error> {
        let known = above.sources.clone();
        (self.rules, self.rules_changed) = (None, false);
        let rules = Arc::new(
            self.pass(PassPurpose::Exact, Vec::new(), Some(above))?.ok_or(Error::Stopped)?,
        );
        self.rules = Some((Arc::clone(&rules), known));
        Ok(rules)
    }

    /// The files whose only copy was in a repository that has been removed or replaced, or has
    /// passed a limit.
    fn orphans(&self, repository: Option<u64>) -> Vec<Vec<u8>> {
        if self.repository == repository {
            return Vec::new();
        }
        self.tree.find(|entry| matches!(entry.content, Content::Git(_)))
    }

    fn answer(&mut self) -> Result<(), Error> {
        let questions: Vec<_> =
            self.subscribers.active.iter().map(|subscriber| subscriber.sender.question()).collect();
        if questions.iter().any(Option::is_some) {
            self.pass(PassPurpose::Exact, Vec::new(), None)?;
            for (subscriber, question) in self.subscribers.active.iter().zip(questions) {
                question.inspect(|question| subscriber.sender.answer(question));
            }
        }
        Ok(())
    }

    fn finish(&mut self) -> Result<(), Error> {
        self.subscribers.active.retain(|subscriber| subscriber.sender.demand() != Demand::Abandon);
        // A request that comes during the pass needs a pass of its own.
        let senders = self.subscribers.active.iter().map(|subscriber| &subscriber.sender);
        let ending: Vec<_> = senders.map(|sender| sender.demand() == Demand::Finish).collect();
        if !ending.contains(&true) {
            return Ok(());
        }
        self.pass(PassPurpose::Exact, Vec::new(), None)?;
        let mut ending = ending.into_iter();
        for subscriber in self.subscribers.active.extract_if(.., |_| ending.next() == Some(true)) {
            subscriber.sender.end(Ok(Summary {
                skipped: self.tree.skipped(subscriber.scope_filter.rules.id),
                edits: subscriber.net.into_edits(),
                ..Summary::default()
            }));
        }
        Ok(())
    }

    /// Brings the index up to date, reading the files in `reread` in any case. Returns the rules that it learnt.
    fn pass(
        &mut self,
        purpose: PassPurpose,
        reread: Vec<Vec<u8>>,
        learning: Option<ScopeRules>,
    ) -> Result<Option<ScopeRules>, Error> {
        let (began, _lease) = (Instant::now(), self.shared.store.lease());
        let (mut hints, mut deep, latest_event) = self.plan(purpose);
        hints.add_all(&reread, Hint::Read);
        deep |= learning.is_some();
        let in_use =
            self.subscribers.active.iter().map(|subscriber| &subscriber.scope_filter.rules);
        let mut rules: Vec<_> =
            in_use.chain(self.rules.iter().map(|(rules, _)| rules)).cloned().collect();
        rules.sort_by_key(|rules| rules.id);
        rules.dedup_by_key(|rules| rules.id);

        let root = scan::open_workdir(self.workdir)?;
        let mut scan = Scan::new(
            self.shared,
            self.workdir,
            &self.hidden,
            root.as_ref(),
            &mut self.subscribers,
        );
        (scan.watcher, scan.learning, scan.reader.live) =
            (self.watcher.as_mut().ok(), learning, purpose == PassPurpose::Live);
        scan.reader.selection = self.filter;
        scan.reader.reading = match self.filter {
            None => ReadDepth::Status,
            Some(filter) if filter.no_diffs && self.is_first => ReadDepth::Status,
            Some(filter) if filter.no_diffs => ReadDepth::Hashed,
            Some(_) if self.is_first => ReadDepth::Ahead,
            Some(_) => ReadDepth::Stored,
        };
        if std::mem::take(&mut self.is_first) {
            scan.first(self.scope);
        }
        scan.run(&mut self.tree, &rules, &hints, deep)?;
        // A written name that has gone shows only during the pass.
        if purpose == PassPurpose::Exact
            && std::mem::take(&mut scan.findings.doubt)
            && !deep
            && self.filter.is_some()
        {
            scan.run(&mut self.tree, &rules, &Hints::default(), true)?;
        }
        let (findings, learnt, store_full) = (scan.findings, scan.learning, scan.reader.store_full);
        self.suspects.extend(scan.reader.deferred);
        if store_full {
            self.subscribers.tell_store_full();
        }
        let lost_watcher = self.report(findings);
        self.subscribers.publish(latest_event.unwrap_or(began))?;
        if let Ok(watcher) = &mut self.watcher {
            watcher.drain();
        }
        let rest = if deep && purpose == PassPurpose::Live {
            began.elapsed() * REST_FACTOR
        } else {
            Default::default()
        };
        self.rest_until = Instant::now()
            + if self.watcher.is_ok() { rest } else { rest.max(self.shared.limits.scan_interval) };
        if self.subscribers.log.as_ref().is_some_and(|log| log.is_outgrown(&self.tree)) {
            let mut log = Log::create(&self.shared.store, self.workdir, &self.tree)?;
            log.flush()?;
            self.subscribers.log = Some(log);
        }
        self.shared.store.collect_if_urgent();
        if lost_watcher && !deep && purpose == PassPurpose::Exact {
            self.pass(purpose, Vec::new(), None)?;
        }
        Ok(learnt)
    }

    /// Where a pass is to look, whether it must look everywhere, and when the latest event came.
    fn plan(&mut self, purpose: PassPurpose) -> (Hints, bool, Option<Instant>) {
        let batch = self.watcher.as_mut().map(|watcher| {
            watcher.drain();
            watcher.take(purpose == PassPurpose::Live)
        });
        let Batch { mut hints, overflow, doubt, unclosed, latest, .. } = batch.unwrap_or_default();
        if overflow {
            self.subscribers.notify_active("rescan", OVERFLOWED);
        }
        self.doubt |= doubt;
        self.suspects.extend(unclosed);
        let mut deep = overflow || self.watcher.is_err();
        if purpose == PassPurpose::Exact {
            // A turn's own writes are announced, under whatever name.
            deep |= std::mem::take(&mut self.doubt) && self.filter.is_some();
            hints.add_all(&std::mem::take(&mut self.suspects), Hint::Read);
            if self.tree.counts.linked > 0 && !deep {
                hints.add_all(&self.tree.find(|entry| entry.linked), Hint::Look);
            }
        }
        (hints, deep, latest)
    }

    /// Acts on what a pass found, and says whether it cost the tracker its watcher.
    fn report(&mut self, findings: ScanReport) -> bool {
        self.doubt |= findings.doubt;
        self.rules_changed |= findings.rules_changed;
        for subscriber in self.subscribers.active.iter().filter(|_| findings.rules_changed) {
            subscriber.sender.post(|mail| mail.rules_changed = true);
        }
        if let Some(path) = findings.unreadable {
            self.subscribers.notify_active("unreadable", &unreadable(&path));
        }
        let Some(reason) = findings.watch_failure else { return false };
        self.subscribers.notify_active("rescan", &scanning_instead(&reason));
        // Closing it takes some milliseconds, and gives the user's other programs its watches.
        self.watcher = Err(reason);
        true
    }
}

/// The repository, for as long as contents can be taken from it.
fn repository(root: BorrowedFd) -> Option<u64> {
    Objects::open(root)?;
    beneath::status(root, b".git").ok().map(|status| identity(&status))
}
