//! The thread that follows a recorder's touched paths: it sees each file closed, and reports its change.
//!
//! It reads without the record's lock, so that the sandbox does not wait for it. What it saw of a path counts only
//! if no intent has touched the path meanwhile.

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use cavvy_beneath as beneath;
use rustix::fs::FileType;

use super::record::{Pending, SETTLE};
use super::touch::{ContentOrigin, Touch, Writers, differ, entry_of};
use super::{ChangeSource, RecorderState, UndoRecorder, WriteIntent};
use crate::feed::{Demand, FeedSender};
use crate::file_state::alike;
use crate::net_edits::NetEdits;
use crate::outcome::Summary;
use crate::place::{FolderAccess, NameInFolder};
use crate::reader::{FileReader, ReadDepth};
use crate::store::log::LogRecord;
use crate::waker::Waker;
use crate::{Content, Error, FileState, Shared, lock};

/// A file that stays open is first reported after this long, and is looked at as often.
const OPEN_WAIT: Duration = Duration::from_millis(200);
/// A sweep is followed by a pause this many times as long, which leaves the processor to a busy sandbox.
const REST_FACTOR: u32 = 8;
const MAX_REST: Duration = Duration::from_secs(1);

/// Why a sweep is made.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SweepPurpose {
    Live,
    /// The activity counter must be exact afterwards.
    Question,
    End,
}

struct Sweeper<'a> {
    recorder: &'a RecorderState,
    sender: &'a FeedSender,
    told_store_full: bool,
}

/// Puts the recorder into `handle` before it reports that the recording is ready.
pub fn run(
    shared: &Arc<Shared>,
    layers: &[PathBuf],
    writer: ChangeSource,
    waker: &Arc<Waker>,
    sender: FeedSender,
    handle: &OnceLock<UndoRecorder>,
) {
    let result =
        UndoRecorder::open(shared, layers, writer, Arc::clone(waker)).and_then(|recorder| {
            let mut sweeper =
                Sweeper { recorder: &recorder.0, sender: &sender, told_store_full: false };
            sweeper.touch_held_files(&recorder);
            handle.get_or_init(|| recorder.clone());
            let result = sweeper.serve();
            let mut record = lock(&recorder.0.record);
            if let Some(mut log) = record.log.take() {
                // With nothing touched, a recovery would find nothing in it.
                log.outlasts = !record.touches.is_empty();
            }
            result
        });
    sender.end(result);
}

impl Sweeper<'_> {
    fn serve(&mut self) -> Result<Summary, Error> {
        let recovery_point =
            lock(&self.recorder.record).log.as_ref().map(|log| log.recovery_point());
        self.sender.post(|mail| mail.ready = recovery_point);
        let mut rest_until = Instant::now();
        loop {
            self.recorder.waker.reset();
            if let Some(question) = self.sender.question() {
                self.sweep(SweepPurpose::Question);
                self.sender.answer(&question);
            }
            match self.sender.demand() {
                Demand::Record => {}
                Demand::Finish => return self.finish(),
                Demand::Abandon => return Err(Error::Stopped),
            }
            let (began, due) = (Instant::now(), || lock(&self.recorder.record).due);
            if due().is_some_and(|due| due.max(rest_until) <= began) {
                self.sweep(SweepPurpose::Live);
                rest_until = Instant::now() + (began.elapsed() * REST_FACTOR).min(MAX_REST);
            }
            let waited = self.recorder.waker.wait(None, due().map(|due| due.max(rest_until)));
            waited.map_err(Error::io("wait for changes in", self.recorder.resolver.path()))?;
        }
    }

    /// Touches the files that the sandbox can write without a further call.
    fn touch_held_files(&self, handle: &UndoRecorder) {
        for path in self.recorder.writer.held() {
            handle.prepare(&WriteIntent::Write(path.to_vec())).finish(true);
            if let Some(touch) = lock(&self.recorder.record).touches.get_mut(path) {
                // Only the first write to a mapped page sets the file's times.
                touch.now.iter_mut().for_each(|entry| entry.racy = true);
                (touch.writers, touch.origin) = (Writers::Open, ContentOrigin::Written);
            }
        }
    }

    fn finish(&mut self) -> Result<Summary, Error> {
        let log = {
            let mut record = lock(&self.recorder.record);
            let record = &mut *record;
            let unsure =
                record.touches.iter().filter(|(_, touch)| touch.writers != Writers::Closed);
            for (path, touch) in unsure {
                record.pending.entry(path.clone()).or_insert_with(|| Pending::new(touch.now));
            }
            // Without its log the record refuses further changes.
            record.log.take().ok_or(Error::Stopped)?
        };
        let lease = self.recorder.resolver.shared.store.lease();
        self.sweep(SweepPurpose::End);
        let mut observed = None;
        self.sender.post(|mail| observed = mail.observed.take());
        let summary = super::summary::summarize(self.recorder, log, observed, self.sender);
        drop(lease);
        Ok(summary)
    }

    fn sweep(&mut self, purpose: SweepPurpose) {
        let (now, shared) = (Instant::now(), &self.recorder.resolver.shared);
        let _lease = shared.store.lease();
        let mut paths: Vec<_> = {
            let mut record = lock(&self.recorder.record);
            record.due = None;
            for notice in record.notices.drain(..) {
                self.sender.notice(notice.code, &notice.message);
            }
            let due = record
                .pending
                .iter()
                .filter(|(_, it)| purpose != SweepPurpose::Live || it.due <= now);
            due.map(|(path, _)| path.clone()).collect()
        };
        paths.sort_unstable();
        let mut reader = FileReader::new(shared, &self.recorder.resolver.hidden);
        let (mut fresh, mut is_active) = (NetEdits::default(), false);
        for path in paths {
            is_active |= self.follow(&path, purpose, &mut reader, &mut fresh);
        }
        {
            let mut record = lock(&self.recorder.record);
            let next = record.pending.values().map(|pending| pending.due).min();
            let next = next.map(|next| next.max(Instant::now() + SETTLE));
            record.due = next.into_iter().chain(record.due).min();
            record.pending.shrink_to(1024);
            // The contents are only for diffs, so a failure to name them is no reason to stop.
            record.log.iter_mut().for_each(|log| _ = log.flush());
        }
        if reader.store_full && !std::mem::replace(&mut self.told_store_full, true) {
            self.sender.notice("store_full", crate::feed::STORE_FULL);
        }
        if is_active || !fresh.is_empty() {
            self.sender.post(|mail| {
                mail.activity += u64::from(is_active);
                mail.deliver(fresh);
            });
        }
    }

    /// Looks at one path, and reports it if that is due. Says whether it saw a change that it did not report.
    fn follow(
        &self,
        path: &[u8],
        purpose: SweepPurpose,
        reader: &mut FileReader,
        fresh: &mut NetEdits,
    ) -> bool {
        let (now, store) = (Instant::now(), &self.recorder.resolver.shared.store);
        let (mut touch, since) = {
            let record = lock(&self.recorder.record);
            let (Some(touch), Some(pending)) = (record.touches.get(path), record.pending.get(path))
            else {
                return false;
            };
            (Touch::clone(touch), pending.since)
        };
        let earlier = touch.now;
        let access =
            if purpose == SweepPurpose::End { FolderAccess::Search } else { FolderAccess::Look };
        let place = self.look(path, &mut touch, access);
        let is_open = touch.writers == Writers::Open;
        let wait =
            [is_open.then(|| since + OPEN_WAIT), touch.throttle.next()].into_iter().flatten().max();
        let wait = wait.filter(|until| purpose != SweepPurpose::End && *until > now);
        let is_listed = touch.first.area_as_file().is_ordinary();
        if let Some(place) = place.filter(|_| wait.is_none() || purpose == SweepPurpose::Question) {
            reader.reading = if wait.is_none() { ReadDepth::Stored } else { ReadDepth::Hashed };
            read(reader, path, &place, &mut touch, is_listed);
        }

        let mut guard = lock(&self.recorder.record);
        let record = &mut *guard;
        let (Some(known), Some(pending)) =
            (record.touches.get_mut(path), record.pending.get_mut(path))
        else {
            return false;
        };
        if known.serial != touch.serial {
            return false;
        }
        let resolve = |side: Option<FileState>| side.map(|entry| store.resolve(entry));
        let next_look = now + ((now - since) / 2).clamp(SETTLE, OPEN_WAIT);
        if let Some(until) = wait {
            pending.due = if is_open { next_look } else { until };
            **known = touch;
            return is_listed
                && purpose == SweepPurpose::Question
                && !alike(resolve(earlier), resolve(known.now));
        }
        let (before, after) = (resolve(pending.reported), resolve(touch.now));
        let is_shown =
            |side: &FileState| !side.is_folder() || touch.first.area_as_folder().is_ordinary();
        let (before, after) = (before.filter(is_shown), after.filter(is_shown));
        if is_listed && !alike(before, after) {
            fresh.add(path, before, after);
            touch.throttle.count(now);
            record.log.iter_mut().for_each(|log| log.add(&LogRecord::Set(path, after)));
        }
        if is_open && purpose != SweepPurpose::End {
            (pending.reported, pending.due) = (touch.now, now + OPEN_WAIT);
        } else {
            record.pending.remove(path);
        }
        // A temporary file leaves no trace.
        if touch.first.before.is_none()
            && touch.now.is_none()
            && !is_open
            && touch.throttle.is_unused()
        {
            record.touches.remove(path);
        } else {
            **known = touch;
        }
        false
    }

    /// Brings a touch up to date. Gives its place if what is there is the turn's own work.
    fn look(&self, path: &[u8], touch: &mut Touch, access: FolderAccess) -> Option<NameInFolder> {
        let Ok(found) = self.recorder.resolver.locate(path, access) else {
            if touch.writers == Writers::Open {
                touch.writers = Writers::Unknown;
            }
            return None;
        };
        let mut current = found.as_ref().and_then(|(_, status)| entry_of(status));
        if touch.writers == Writers::Closed {
            return found.filter(|_| !differ(touch.now, current)).map(|(place, _)| place);
        }
        let mut writers = self.recorder.writer.closed();
        if let (ChangeSource::Sandbox(options), Some((place, status))) =
            (&self.recorder.writer, &found)
            && beneath::file_type(status) == FileType::RegularFile
        {
            let file = place.open().ok();
            writers = match file.as_ref().and_then(|(file, _)| (options.has_writers)(file.as_fd()))
            {
                Some(false) => Writers::Closed,
                Some(true) => Writers::Open,
                None => Writers::Unknown,
            };
            // The last write may have come since the status was taken.
            let status = file.and_then(|(file, _)| beneath::status(file, b"").ok());
            current = status.as_ref().and_then(entry_of).or(current);
        }
        touch.update(current);
        if writers != Writers::Closed && touch.origin == ContentOrigin::Written {
            touch.now.iter_mut().for_each(|entry| entry.racy = !entry.is_folder());
        }
        touch.writers = writers;
        found.map(|(place, _)| place)
    }
}

/// Hashes a written file that is small enough, and stores it for diffs.
fn read(
    reader: &mut FileReader,
    path: &[u8],
    place: &NameInFolder,
    touch: &mut Touch,
    is_listed: bool,
) {
    let Some(old) = touch.now.filter(|entry| !entry.is_folder()) else { return };
    let is_link = old.file_type() == FileType::Symlink;
    let is_wanted = match old.content {
        Content::Unknown => is_listed || is_link,
        Content::Hashed(_) => reader.reading == ReadDepth::Stored && !reader.store.has(&old),
        Content::Large(_) | Content::Git(_) | Content::Hidden | Content::Stamped(_) => false,
    };
    if reader.hidden.secrets.has_file(path) {
        touch.now = Some(FileState { content: Content::Hidden, ..old });
    } else if is_wanted
        && (is_link || old.size <= reader.file_bytes)
        && let Ok(Some(status)) = place.status()
        && let Ok(Some(new)) = reader.examine(place.folder.as_fd(), path, &status, None)
        && (touch.writers != Writers::Closed || !differ(Some(old), Some(new)))
    {
        touch.now = Some(FileState { racy: old.racy, ..new });
    }
}
