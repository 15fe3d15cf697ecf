//! Turns inotify's events into hints about where to look.
//!
//! The kernel queues an event before the call that causes it returns, and the tracker's own thread reads the queue.
//! So an empty queue proves that every earlier change has been seen, and no marker file is needed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{FileName, components, join};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use crate::Limits;
use crate::file_state::{device, identity, identity_of};
use crate::hidden::HiddenPaths;
use crate::throttle::ReportThrottle;

/// Opens and reads are left out, so that neither a scan nor a build fills the queue by reading.
const EVENTS: WatchFlags = WatchFlags::CREATE
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::MODIFY)
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::CLOSE_WRITE)
    .union(WatchFlags::MOVE_SELF);
/// The wait after an event, in which the steps of one save come together.
const SETTLE: Duration = Duration::from_millis(4);
/// The wait for a file that seems to be still open.
const SETTLE_OPEN: Duration = Duration::from_millis(200);
const BUFFER_BYTES: usize = 64 << 10;

/// The names to look at, as a tree.
#[derive(Default)]
pub struct Hints {
    pub hint: Hint,
    pub children: BTreeMap<FileName, Hints>,
}

/// How closely a scan has to look at a name.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hint {
    /// Read it if its status has changed.
    #[default]
    Look,
    /// Read it in any case.
    Read,
    /// Read it, and if it is gone, suspect that the write reached another name of the same file.
    Written,
}

/// What has come in since the last look.
#[derive(Default)]
pub struct Batch {
    pub hints: Hints,
    /// Events were lost.
    pub overflow: bool,
    /// A hard link may have been made, written through and removed unseen, which only a full scan can show.
    pub doubt: bool,
    /// Files that were written and not closed, and can go on changing through a mapping.
    pub unclosed: Vec<Vec<u8>>,
    /// The files that were renamed, from and to, in order.
    pub moves: Vec<(Vec<u8>, Vec<u8>)>,
    /// When the latest event was read.
    pub latest: Option<Instant>,
}

/// An inotify instance for one folder tree, and the events that have not been taken yet.
pub struct Watcher {
    inotify: OwnedFd,
    /// Counts this instance towards [`Limits::max_watchers`].
    _permit: Arc<()>,
    limits: Limits,
    hidden: HiddenPaths,
    folders: HashMap<i32, FileName>,
    /// The device that was last found to be local.
    trusted: Option<u64>,
    dirty: HashMap<Vec<u8>, DirtyPath>,
    /// If present, a file that keeps changing is reported less and less often while the caller may wait.
    pub throttles: Option<HashMap<Vec<u8>, ReportThrottle>>,
    /// The written names of the last batch, which may have been replaced just before the look at them.
    in_flight: HashSet<Vec<u8>>,
    /// The first half of a rename, whether the file had been written, and its path.
    moving: Option<(u32, bool, Vec<u8>)>,
    /// The next batch, without the hints that `dirty` will add.
    batch: Batch,
    events: usize,
    due: Option<Instant>,
}

#[derive(Clone, Copy)]
struct DirtyPath {
    written: bool,
    open: bool,
    since: Instant,
}

impl Hints {
    pub fn names(&self) -> impl Iterator<Item = FileName> {
        self.children.keys().cloned()
    }

    pub fn add_all<'a>(&mut self, paths: impl IntoIterator<Item = &'a Vec<u8>>, hint: Hint) {
        paths.into_iter().for_each(|path| self.add(path, hint));
    }

    pub fn add(&mut self, path: &[u8], hint: Hint) {
        let node =
            components(path).fold(self, |node, name| node.children.entry(name.into()).or_default());
        node.hint = node.hint.max(hint);
    }
}

impl Watcher {
    /// The error tells the user why there can be no watch.
    pub fn new(permit: Arc<()>, limits: &Limits, hidden: &HiddenPaths) -> Result<Watcher, String> {
        if Arc::strong_count(&permit) - 1 > limits.max_watchers {
            return Err("the daemon is watching too many folders already".into());
        }
        let inotify =
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map_err(|errno| {
                format!(
                    "no inotify instance is left ({errno}); raise fs.inotify.max_user_instances"
                )
            })?;
        Ok(Watcher {
            inotify,
            _permit: permit,
            limits: limits.clone(),
            hidden: hidden.clone(),
            folders: HashMap::new(),
            trusted: None,
            dirty: HashMap::new(),
            throttles: None,
            in_flight: HashSet::new(),
            moving: None,
            batch: Batch::default(),
            events: 0,
            due: None,
        })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }

    /// When the next batch is worth taking.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Whether events were lost. Further events then add nothing until the next batch is taken.
    pub fn has_overflowed(&self) -> bool {
        self.batch.overflow
    }

    /// Watches an open folder, and says whether `known` has been watching it at this path all along.
    pub fn watch(
        &mut self,
        root: BorrowedFd,
        folder: BorrowedFd,
        path: &[u8],
        known: &mut Option<i32>,
    ) -> Result<bool, String> {
        const LIMIT: &str = "the inotify watch limit is reached; raise fs.inotify.max_user_watches";
        let failed = |errno| match errno {
            Errno::NOSPC => LIMIT.to_owned(),
            _ => format!("inotify failed ({errno})"),
        };
        // Going through the descriptor leaves no moment in which the name could be swapped for a link.
        let id = inotify::add_watch(&self.inotify, beneath::proc_path(&folder), EVENTS)
            .map_err(failed)?;
        let earlier = self.folders.get(&id);
        if *known == Some(id) && earlier.is_some_and(|earlier| **earlier == *path) {
            return Ok(true);
        }
        let status = beneath::status(folder, b"").map_err(failed)?;
        if let Some(earlier) = earlier.filter(|earlier| ***earlier != *path)
            && beneath::open_folder(root, earlier).and_then(identity_of) == Ok(identity(&status))
        {
            return Err("a folder is mounted in two places".into());
        }
        if self.trusted != Some(device(&status)) {
            let kind = rustix::fs::fstatfs(folder).map_err(failed)?.f_type as u32;
            if !self.limits.watched_file_systems.contains(&kind) {
                return Err(format!(
                    "inotify may not see every change on this file system (type {kind:#x})"
                ));
            }
            self.trusted = Some(device(&status));
        }
        if let Some(replaced) = known.replace(id).filter(|&replaced| replaced != id) {
            self.forget(replaced, path);
        }
        self.folders.insert(id, path.into());
        if self.folders.len() > self.limits.max_watches { Err(LIMIT.into()) } else { Ok(false) }
    }

    /// Ends a watch, unless its folder has been found under another path since.
    pub fn forget(&mut self, id: i32, path: &[u8]) {
        if self.folders.get(&id).is_some_and(|known| **known == *path) {
            self.folders.remove(&id);
            // It fails if the folder is deleted, which has ended the watch already.
            _ = inotify::remove_watch(&self.inotify, id);
        }
    }

    /// Reads the kernel's queue to its end, or until a flood counts as an overflow.
    pub fn drain(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); BUFFER_BYTES];
        let now = Instant::now();
        while self.events <= self.limits.max_events {
            let mut events = Vec::new();
            let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
            let end = loop {
                match reader.next() {
                    Ok(event) => events.push((
                        event.wd(),
                        event.events(),
                        event.cookie(),
                        event.file_name().map(|name| name.to_bytes().to_vec()),
                    )),
                    Err(errno) => break Some(errno),
                }
                if reader.is_buffer_empty() {
                    break None;
                }
            };
            for (id, flags, cookie, name) in events {
                self.note(id, flags, cookie, name.as_deref(), now);
            }
            if self.events > self.limits.max_events
                || end.is_some_and(|errno| !matches!(errno, Errno::AGAIN | Errno::INTR))
            {
                self.batch.overflow = true;
                self.schedule(now + SETTLE);
                break;
            }
            if end == Some(Errno::AGAIN) {
                break;
            }
        }
        self.batch.doubt |= self.moving.take().is_some();
        self.in_flight.clear();
    }

    /// Takes the hints. With `may_wait`, it leaves those for files that were opened a moment ago and are still open.
    pub fn take(&mut self, may_wait: bool) -> Batch {
        let now = Instant::now();
        let mut batch = std::mem::take(&mut self.batch);
        (self.events, self.due) = (0, None);
        for (path, dirty) in std::mem::take(&mut self.dirty) {
            let throttled =
                self.throttles.as_ref().and_then(|throttles| throttles.get(&path)?.next());
            let wait = throttled.max(dirty.open.then(|| dirty.since + SETTLE_OPEN));
            if let Some(until) = wait.filter(|until| may_wait && *until > now) {
                self.schedule(until);
                self.dirty.insert(path, dirty);
                continue;
            }
            if let Some(throttles) = self
                .throttles
                .as_mut()
                .filter(|it| dirty.written && it.len() < self.limits.max_events)
            {
                throttles.entry(path.clone()).or_default().count(now);
            }
            batch.hints.add(&path, if dirty.written { Hint::Written } else { Hint::Look });
            if dirty.written && dirty.open {
                batch.unclosed.push(path.clone());
            }
            if dirty.written {
                self.in_flight.insert(path);
            }
        }
        batch
    }

    fn note(&mut self, id: i32, flags: ReadFlags, cookie: u32, name: Option<&[u8]>, now: Instant) {
        self.batch.overflow |= flags.intersects(ReadFlags::QUEUE_OVERFLOW | ReadFlags::UNMOUNT);
        let path = self.folders.get(&id).map(|folder| join(folder, name.unwrap_or_default()));
        let Some(path) = path.filter(|path| !self.hidden.has_path(path)) else {
            if self.batch.overflow {
                self.schedule(now + SETTLE);
            }
            return;
        };
        self.events += 1;
        self.batch.latest = Some(now);
        let was_in_flight = self.in_flight.contains(&path);
        let dirty = self.dirty.entry(path.clone()).or_insert(DirtyPath {
            written: false,
            open: false,
            since: now,
        });
        let was_written = dirty.written || was_in_flight;
        if flags.contains(ReadFlags::ISDIR) || name.is_none() {
            // Anything can happen in a folder before it is watched, or while its path is out of date.
            self.batch.doubt |=
                flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_FROM | ReadFlags::MOVED_TO);
        } else if flags.contains(ReadFlags::MOVED_FROM) {
            self.batch.doubt |= self.moving.replace((cookie, was_written, path)).is_some();
            (dirty.written, dirty.open) = (false, false);
        } else if flags.intersects(ReadFlags::MOVED_TO | ReadFlags::DELETE) {
            self.batch.doubt |= was_written;
            let arrived = self.moving.take_if(|(first, ..)| *first == cookie);
            (dirty.written, dirty.open) =
                (arrived.as_ref().is_some_and(|(_, written, _)| *written), false);
            self.batch.moves.extend(arrived.map(|(.., from)| (from, path)));
        } else {
            dirty.written |= !flags.contains(ReadFlags::CREATE);
            dirty.open = flags.intersects(ReadFlags::CREATE | ReadFlags::MODIFY)
                || (dirty.open && flags.contains(ReadFlags::ATTRIB));
        }
        let due = if dirty.open { dirty.since + SETTLE_OPEN } else { now + SETTLE };
        self.schedule(due);
    }

    fn schedule(&mut self, time: Instant) {
        self.due = Some(self.due.map_or(time, |due| due.min(time)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Files;

    #[test]
    fn a_burst_may_have_as_many_events_as_the_limit() {
        let [store, work] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let limits = Limits { max_events: 3, ..Limits::default() };
        let files = Files::open(store.path(), Vec::new(), limits.clone()).unwrap();
        let root = beneath::open_root(&work.path().canonicalize().unwrap()).unwrap();
        let mut watcher = Watcher::new(Arc::default(), &limits, &files.shared.hidden).unwrap();
        watcher.watch(root.as_fd(), root.as_fd(), b"", &mut None).unwrap();
        let overflows = |count: usize| {
            for number in 0..count {
                std::fs::create_dir(work.path().join(format!("{count}-{number}"))).unwrap();
            }
            watcher.drain();
            watcher.take(false).overflow
        };
        assert_eq!([3, 4].map(overflows), [false, true]);
    }
}
