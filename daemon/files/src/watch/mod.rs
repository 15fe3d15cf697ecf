//! A watch as a client sees it: changes in batches, each change with a cursor to go on from.
//!
//! A tracker's recording keeps the ignore rules of its first moment, and knows nothing of the time
//! before. So a watch that goes on from a cursor, or whose rules have changed, begins a new recording
//! and compares its baseline with what the client knows.

mod cursors;
mod subject;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use self::cursors::Cursor;
use self::cursors::CursorFile;
pub use self::subject::Subject;
use crate::file_state::{alike, file};
use crate::net_edits::{Delta, NetEdits};
use crate::outcome::{self, Renderer};
use crate::rules::{RuleSources, ScopeRules};
use crate::{Change, Diff, Error, Notice, Omitted, Recording, Update, off_thread};

/// How often the rules are checked that lie outside the tracked folders.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// Changes that never pause are held for this many times the debounce.
const MAX_DEBOUNCES: u32 = 10;
/// Tokio's timers fire up to this much late. So a batch is made this much early, and the thread that
/// prepares it sleeps the rest.
const TIMER_SLACK: Duration = Duration::from_millis(2);
/// How many changes get their diffs at a time.
const CHUNK_CHANGES: usize = 32;

const MUST_RESCAN: &str = "The changes since that cursor are not known: it is too old, or from \
    another daemon, or from a watch with other paths, patterns, --track-all or --skip-ignored, which \
    a command implies. Rescan the files; changes from now on are reported.";

/// One step of a [`Watch`].
pub enum WatchEvent {
    /// `more` says that the batch goes on.
    Change {
        change: Change,
        more: bool,
    },
    Notice(Notice),
    /// It comes every few seconds, for the caller's own checks.
    Tick,
}

/// The changes to some files from one moment on, which may lie before the daemon's start.
pub struct Watch {
    subject: Arc<Subject>,
    debounce: Duration,
    source: Source,
    /// It is away while it is being written.
    file: Option<CursorFile>,
    /// The edits that wait for a pause, and when the first and the last were made.
    held: NetEdits,
    held_times: Option<(Instant, Instant)>,
    /// The rest of the batch that is being reported.
    batch: VecDeque<Delta>,
    batch_due: Option<Instant>,
    ready: VecDeque<(WatchEvent, Cursor)>,
    cursor: Cursor,
    next_check: Instant,
}

/// A recording that has its baseline.
struct Source {
    recording: Recording,
    rules: Arc<ScopeRules>,
    above: RuleSources,
}

/// A new recording, and how its baseline relates to a cursor.
struct Start {
    source: Source,
    file: CursorFile,
    /// Absent if the cursor is not known.
    missed: Option<NetEdits>,
    notices: Vec<Notice>,
}

impl Start {
    async fn at(subject: &Arc<Subject>, since: Option<Cursor>) -> Result<Start, Error> {
        let its_subject = Arc::clone(subject);
        let above = off_thread(move || Ok(its_subject.rules_above())).await?;
        let (mut recording, mut notices) = (subject.record(), Vec::new());
        while let Update::Notice(notice) = recording.next().await? {
            // The scan's progress is out of date by the time that it could be sent.
            notices.extend((notice.code != "scanning").then_some(notice));
        }
        let baseline = recording.feed().mail().baseline.take().ok_or(Error::Stopped)?;
        let (subject, rules) = (Arc::clone(subject), Arc::clone(&baseline.rules));
        off_thread(move || {
            let now = subject.files_of(baseline);
            let (file, missed) = match since.and_then(|cursor| subject.known_at(cursor)) {
                Some(known) => {
                    (subject.new_file(&known)?, Some(subject.missed(&known, now, &rules)))
                }
                None => (subject.new_file(&now)?, None),
            };
            Ok(Start { source: Source { recording, rules, above }, file, missed, notices })
        })
        .await
    }
}

impl Watch {
    pub(crate) async fn start(
        subject: Subject,
        since: Option<Cursor>,
        debounce: Duration,
    ) -> Result<Watch, Error> {
        let subject = Arc::new(subject);
        let Start { source, file, missed, notices } = Start::at(&subject, since).await?;
        let mut watch = Watch {
            subject,
            debounce,
            source,
            // A client that leaves before it has had `must_rescan` has to be told again.
            cursor: since.filter(|_| missed.is_none()).unwrap_or(file.end),
            file: Some(file),
            held: NetEdits::default(),
            held_times: None,
            batch: VecDeque::new(),
            batch_due: None,
            ready: VecDeque::new(),
            next_check: Instant::now() + CHECK_INTERVAL,
        };
        watch.catch_up(missed.or(since.is_none().then(NetEdits::default)), notices)?;
        watch.release();
        Ok(watch)
    }

    /// The place after the last event.
    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    /// The next event. After an error, or if the future is dropped, the watch is of no further use.
    pub async fn next(&mut self) -> Result<WatchEvent, Error> {
        loop {
            if let Some((event, cursor)) = self.ready.pop_front() {
                self.cursor = cursor;
                return Ok(event);
            } else if !self.batch.is_empty() {
                self.report().await?;
                continue;
            }
            let is_stale = self.take_mail()?;
            let (now, due) =
                (Instant::now(), self.due().map(|due| due.checked_sub(TIMER_SLACK).unwrap_or(due)));
            if is_stale || self.file.as_ref().is_some_and(CursorFile::is_outgrown) {
                self.start_again().await?;
            } else if due.is_some_and(|due| due <= now) {
                self.release();
            } else if self.next_check <= now {
                self.next_check = now + CHECK_INTERVAL;
                let Source { rules, above, .. } = &self.source;
                let (subject, rules, above) =
                    (Arc::clone(&self.subject), Arc::clone(rules), above.clone());
                if !off_thread(move || Ok(subject.still_has(&rules, &above))).await? {
                    self.start_again().await?;
                }
                return Ok(WatchEvent::Tick);
            } else if self.ready.is_empty() {
                let until = due.map_or(self.next_check, |due| due.min(self.next_check));
                let arrived = self.source.recording.feed().arrived.notified();
                _ = tokio::time::timeout_at(until.into(), arrived).await;
            }
        }
    }

    /// Takes what the tracker has found, and says whether the rules have changed.
    fn take_mail(&mut self) -> Result<bool, Error> {
        let mut mail = self.source.recording.feed().mail();
        if let Some(Err(error)) = &mail.end {
            return Err(error.clone());
        }
        let (notices, mut edits) =
            (std::mem::take(&mut mail.notices), std::mem::take(&mut mail.changes));
        let (changed, is_stale) = (mail.changed, mail.rules_changed);
        drop(mail);
        self.tell(notices)?;
        let Watch { subject, source, .. } = &*self;
        edits.retain(|path, _| subject.covers(&source.rules, path));
        self.held.append(&edits);
        // What the patterns leave out may be one half of a rename, but does not put the batch off.
        edits.retain(|path, &(before, after)| {
            self.subject.selects(path) && !alike(file(before), file(after))
        });
        if let Some(changed) = changed.filter(|_| !edits.is_empty()) {
            self.note_change(changed);
        } else if self.held_times.is_none() {
            self.held = NetEdits::default();
        }
        Ok(is_stale)
    }

    fn note_change(&mut self, time: Instant) {
        self.held_times = Some((self.held_times.map_or(time, |(first, _)| first), time));
    }

    fn due(&self) -> Option<Instant> {
        let (first, last) = self.held_times?;
        Some((last + self.debounce).min(first + self.debounce * MAX_DEBOUNCES))
    }

    /// Makes a batch of the held edits.
    fn release(&mut self) {
        (self.batch_due, self.held_times) = (self.due(), None);
        let deltas = std::mem::take(&mut self.held).into_replayable().into_iter();
        self.batch =
            deltas.filter(|it| it.sides().any(|it| self.subject.selects(&it.path))).collect();
    }

    async fn start_again(&mut self) -> Result<(), Error> {
        let Start { source, file, missed, notices } =
            Start::at(&self.subject, Some(self.end()?)).await?;
        (self.source, self.file) = (source, Some(file));
        self.note_change(Instant::now());
        self.catch_up(missed, notices)
    }

    fn catch_up(&mut self, missed: Option<NetEdits>, notices: Vec<Notice>) -> Result<(), Error> {
        let lost =
            missed.is_none().then(|| Notice { code: "must_rescan", message: MUST_RESCAN.into() });
        self.held = missed.unwrap_or_default();
        self.tell(lost.into_iter().chain(notices))
    }

    fn tell(&mut self, notices: impl IntoIterator<Item = Notice>) -> Result<(), Error> {
        let cursor = self.end()?;
        self.ready.extend(notices.into_iter().map(|notice| (WatchEvent::Notice(notice), cursor)));
        Ok(())
    }

    fn end(&self) -> Result<Cursor, Error> {
        self.file.as_ref().map(|file| file.end).ok_or(Error::Stopped)
    }

    /// Gives the batch's next changes their diffs and their cursors.
    async fn report(&mut self) -> Result<(), Error> {
        let chunk: Vec<_> = self.batch.drain(..self.batch.len().min(CHUNK_CHANGES)).collect();
        let (subject, mut left) = (Arc::clone(&self.subject), self.batch.len() + chunk.len());
        let (mut file, due) = (self.file.take().ok_or(Error::Stopped)?, self.batch_due.take());
        let report = move || {
            let folders = std::slice::from_ref(&subject.folder);
            let mut renderer =
                (!subject.filter.no_diffs).then(|| Renderer::new(&subject.shared, folders));
            let mut events = VecDeque::new();
            for delta in &chunk {
                write(&mut file, &subject, delta).map_err(|cause| subject.unwritable(cause))?;
                let change = match &mut renderer {
                    Some(renderer) => renderer.change(delta),
                    None => outcome::change(delta, Diff::Omitted(Omitted::NotAsked)),
                };
                left -= 1;
                events.push_back((WatchEvent::Change { change, more: left > 0 }, file.end));
            }
            file.flush().map_err(|cause| subject.unwritable(cause))?;
            if let Some(due) = due {
                std::thread::sleep(due.saturating_duration_since(Instant::now()));
            }
            Ok((Some(file), events))
        };
        let events;
        (self.file, events) = off_thread(report).await?;
        self.ready.extend(events);
        Ok(())
    }
}

fn write(file: &mut CursorFile, subject: &Subject, delta: &Delta) -> std::io::Result<()> {
    let gone = delta.before.iter().map(|side| (&side.path, None));
    let come = delta.after.iter().map(|side| (&side.path, Some(side.entry)));
    let mut sides = gone.chain(come).filter(|(path, _)| subject.selects(path));
    sides.try_for_each(|(path, state)| file.set(path, state))
}
