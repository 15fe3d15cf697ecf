//! The thread that follows the upper layer for one recording.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use cavvy_beneath as beneath;

use super::folder::{self, Lock};
use super::index::InodeMap;
use super::state::StageState;
use super::walk::{UpperWalk, WalkReport, Watch};
use super::{Stage, recover};
use crate::feed::{Demand, FeedSender, OVERFLOWED, STORE_FULL, scanning_instead, unreadable};
use crate::file_index::FileIndex;
use crate::file_state::identity_of;
use crate::net_edits::NetEdits;
use crate::outcome::Summary;
use crate::store::log::{Log, LogRecord};
use crate::tracker::REST_FACTOR;
use crate::waker::Waker;
use crate::watcher::{Batch, Hint, Hints, Watcher};
use crate::{Error, Scope};

struct StagedTurn<'a> {
    state: StageState<'a>,
    sender: &'a FeedSender,
    /// Without it, the upper layer is scanned.
    watch: Option<Watch>,
    /// It names both sides of each change, so that a collection keeps them.
    log: Log,
    /// The identity of the real folder.
    workdir: Option<u64>,
    net: NetEdits,
    inodes: InodeMap,
    /// For each file that was moved, the path where it started.
    origins: HashMap<Vec<u8>, Vec<u8>>,
    /// Files to read at the end, whatever their status says.
    suspects: HashSet<Vec<u8>>,
    /// Some events did not arrive.
    lossy: bool,
    /// The notices that are given only once.
    told: HashSet<String>,
    /// No live pass starts before this.
    rest_until: Instant,
}

pub fn run(stage: &Stage, scope: Scope, waker: &Waker, sender: FeedSender) {
    let mut watch = None;
    let result = StagedTurn::begin(stage, scope, &sender).and_then(|mut turn| {
        let summary = turn.serve(waker);
        watch = turn.watch.take();
        summary.map(|summary| Summary { log: Some(turn.log), ..summary })
    });
    // The lock is free by now, and the watcher, which takes some milliseconds to close, is still open.
    sender.end(result);
    drop(watch);
}

impl<'a> StagedTurn<'a> {
    fn begin(
        stage: &'a Stage,
        scope: Scope,
        sender: &'a FeedSender,
    ) -> Result<StagedTurn<'a>, Error> {
        let (shared, _lease) = (&stage.shared, stage.shared.store.lease());
        shared.hidden.within(&stage.workdir)?;
        folder::create(&stage.dir, &stage.workdir)?;
        let lock = Lock::wait(&stage.dir)?.ok_or(Error::Stopped)?;
        let mut state = StageState::load(stage, Some(lock))?.ok_or(Error::Stopped)?;
        state.reset(scope)?;
        let began = folder::now();
        let watcher =
            Watcher::new(Arc::clone(&shared.registry.watchers), &shared.limits, &state.hidden);
        let watcher =
            watcher.inspect_err(|reason| sender.notice("rescan", &scanning_instead(reason)));
        let mut watch = watcher.ok().map(|mut watcher| {
            watcher.throttles = Some(HashMap::new());
            Watch { watcher, ids: HashMap::new() }
        });
        let mut walk = UpperWalk::new(&mut state, watch.as_mut());
        walk.learning = true;
        let found = walk.run(&Hints::default(), true)?;
        state.begin(began)?;

        let mut log =
            Log::create(&shared.store, &recover::mark(stage, began), &FileIndex::default())?;
        log.flush()?;
        log.outlasts = true;
        let recovery_point = log.recovery_point();
        for (path, slot) in state.index.iter() {
            log.write(&LogRecord::Set(&path, slot.now))?;
        }
        log.flush()?;
        state.lock.iter().for_each(|lock| lock.outlast(began));
        let mut turn = StagedTurn {
            inodes: state.index.inodes(),
            state,
            sender,
            watch,
            log,
            workdir: identify(&stage.workdir),
            net: NetEdits::default(),
            origins: HashMap::new(),
            suspects: HashSet::new(),
            lossy: false,
            told: HashSet::new(),
            rest_until: Instant::now(),
        };
        turn.report(&found);
        sender.post(|mail| mail.ready = Some(recovery_point));
        Ok(turn)
    }

    fn serve(&mut self, waker: &Waker) -> Result<Summary, Error> {
        loop {
            waker.reset();
            if let Some(question) = self.sender.question() {
                let batch = self.batch(false);
                let deep = batch.overflow || batch.doubt || self.watch.is_none();
                self.pass(batch.hints, deep, true)?;
                self.sender.answer(&question);
            }
            match self.sender.demand() {
                Demand::Record => {}
                Demand::Finish => return self.finish(),
                Demand::Abandon => return Err(Error::Stopped),
            }
            if let Some(watch) = &mut self.watch {
                watch.watcher.drain();
            }
            if self.due().is_some_and(|due| due <= Instant::now()) {
                self.live_pass()?;
            }
            let watcher = self.watch.as_ref().map(|watch| &watch.watcher);
            waker
                .wait(watcher, self.due())
                .map_err(Error::io("wait for changes in", &self.state.stage.workdir))?;
        }
    }

    fn due(&self) -> Option<Instant> {
        match &self.watch {
            Some(watch) => watch.watcher.due().map(|due| due.max(self.rest_until)),
            None => Some(self.rest_until),
        }
    }

    fn live_pass(&mut self) -> Result<(), Error> {
        let (began, batch) = (Instant::now(), self.batch(true));
        let deep = batch.overflow || self.watch.is_none();
        self.pass(batch.hints, deep, true)?;
        let rest = if deep { began.elapsed() * REST_FACTOR } else { Default::default() };
        let interval = self.state.stage.shared.limits.scan_interval;
        self.rest_until =
            Instant::now() + if self.watch.is_some() { rest } else { rest.max(interval) };
        Ok(())
    }

    /// The last pass takes the status of everything in the upper layer, so no lost event can make it wrong.
    fn finish(&mut self) -> Result<Summary, Error> {
        let mut hints = self.batch(false).hints;
        // Only the first write to a mapped page sets the file's times, and the event for the rest may be lost.
        if self.lossy || self.watch.is_none() {
            self.suspects.extend(self.net.paths().map(<[u8]>::to_vec));
        }
        hints.add_all(&self.suspects, Hint::Read);
        self.pass(hints, true, false)?;
        self.state.end()?;
        Ok(self.state.summary(std::mem::take(&mut self.net)))
    }

    fn batch(&mut self, may_wait: bool) -> Batch {
        let Some(Watch { watcher, .. }) = &mut self.watch else { return Batch::default() };
        watcher.drain();
        let mut batch = watcher.take(may_wait);
        if batch.overflow {
            self.sender.notice("rescan", OVERFLOWED);
            self.lossy = true;
        }
        self.suspects.extend(batch.unclosed.drain(..));
        for (from, to) in batch.moves.drain(..) {
            let origin = self.origins.remove(&from).unwrap_or(from);
            if self.origins.len() < self.state.stage.shared.limits.max_events {
                self.origins.insert(to, origin);
            }
        }
        batch
    }

    fn pass(&mut self, hints: Hints, deep: bool, live: bool) -> Result<(), Error> {
        let workdir = &self.state.stage.workdir;
        if identify(workdir) != self.workdir {
            let reason = "it was moved or removed; put it back to apply the stage";
            return Err(Error::invalid("follow a stage over", workdir, reason));
        }
        let store = &self.state.stage.shared.store;
        let _lease = store.lease();
        let mut fresh = NetEdits::default();
        let linked = self.walk(&hints, deep, live, &mut fresh)?;
        // A write is reported under one name of a file only.
        if !linked.is_empty() {
            let mut others = Hints::default();
            for (path, slot) in self.state.index.iter() {
                if slot.now.is_some_and(|now| linked.contains(&now.identity)) {
                    others.add(&path, Hint::Read);
                }
            }
            self.walk(&others, false, live, &mut fresh)?;
        }
        self.log.flush()?;
        if !fresh.is_empty() {
            self.sender.post(|mail| mail.deliver(fresh));
        }
        store.collect_if_urgent();
        Ok(())
    }

    /// Adds what one walk finds to `fresh`, and returns the changed files that have other names.
    fn walk(
        &mut self,
        hints: &Hints,
        deep: bool,
        live: bool,
        fresh: &mut NetEdits,
    ) -> Result<HashSet<u64>, Error> {
        let mut walk = UpperWalk::new(&mut self.state, self.watch.as_mut());
        walk.live = live;
        let found = walk.run(hints, deep)?;
        self.report(&found);
        for (path, identity) in &found.copies {
            self.inherit(path, *identity)?;
        }
        for (path, before, after) in found.edits {
            self.log.edit(&path, (before, after))?;
            let [before, after] = [before, after].map(|side| self.inodes.trace(side));
            self.net.add(&path, before, after);
            if self.state.area(&path, [before, after]).is_ordinary() {
                fresh.add(&path, before, after);
            }
        }
        self.suspects.extend(found.deferred);
        Ok(found.linked)
    }

    /// Notes which lower file a copy was made from. An unprivileged overlay does not say, so the moves must.
    fn inherit(&mut self, path: &[u8], identity: u64) -> Result<(), Error> {
        let origin = self.origins.get(path).map_or(path, Vec::as_slice);
        if !self.inodes.knows(identity)
            && let Some(mut slot) =
                self.state.index.get(origin).filter(|slot| slot.copy_identity.is_none())
            && let Some(base) = slot.base.filter(|base| !base.is_folder())
        {
            slot.copy_identity = Some(identity);
            self.inodes.add(identity, base.identity);
            self.state.set(origin, Some(slot))?;
        }
        Ok(())
    }

    fn report(&mut self, found: &WalkReport) {
        let notices = [
            found.store_full.then(|| ("store_full", STORE_FULL.to_owned())),
            found.unreadable.as_ref().map(|path| ("unreadable", unreadable(path))),
            found.watch_failure.as_ref().map(|reason| ("rescan", scanning_instead(reason))),
        ];
        for (code, message) in notices.into_iter().flatten() {
            if self.told.insert(message.clone()) {
                self.sender.notice(code, &message);
            }
        }
        if found.watch_failure.is_some() {
            self.watch = None;
        }
    }
}

fn identify(folder: &Path) -> Option<u64> {
    beneath::open_root(folder).and_then(identity_of).ok()
}
