//! One caller's view of a tracker: a baseline, live changes, and the net result.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;

use crate::feed::{Demand, Feed, FeedSender};
use crate::net_edits::{Delta, NetEdits};
use crate::outcome::{Renderer, Summary};
use crate::recorder::{self, ChangeSource};
use crate::tracker::registry::TrackerRegistry;
use crate::waker::Waker;
use crate::{
    Change, Error, Notice, Outcome, RecoveryPoint, Scope, Shared, UndoRecorder, Update,
    WatchFilter, off_thread,
};

/// Live changes get their diffs a few at a time, which bounds both their memory and the wait for the first.
const CHUNK_CHANGES: usize = 32;
const CHUNK_TIME: Duration = Duration::from_millis(5);

/// The changes to a workdir from one moment on. Dropping it abandons them.
pub struct Recording {
    shared: Arc<Shared>,
    feed: Arc<Feed>,
    waker: Option<Arc<Waker>>,
    recorder: Arc<OnceLock<UndoRecorder>>,
    /// Where the files are.
    folders: Vec<PathBuf>,
    /// It runs beside this one, from before its start until its end.
    companion: Option<Companion>,
    /// Taken from the feed, and without diffs so far.
    waiting: VecDeque<Delta>,
    /// It is kept here and not in a future, which makes `next` safe to cancel.
    rendering: Option<JoinHandle<(VecDeque<Change>, VecDeque<Delta>)>>,
    rendered: VecDeque<Change>,
}

struct Companion {
    recording: Box<Recording>,
    /// It is the index, which sees everyone's changes. Otherwise it is the recorder of a stage's upper folder.
    is_index: bool,
    is_ready: bool,
}

impl Recording {
    pub(crate) fn of_tracker(
        shared: Arc<Shared>,
        workdir: &Path,
        scope: Scope,
        filter: Option<WatchFilter>,
    ) -> Recording {
        Recording::fed_by(Arc::clone(&shared), vec![workdir.into()], |sender| {
            TrackerRegistry::subscribe(&shared, workdir, scope, filter, sender)
        })
    }

    /// [`UndoRecorder::open`] says what the layers are.
    pub(crate) fn of_recorder(
        shared: Arc<Shared>,
        layers: Vec<PathBuf>,
        writer: ChangeSource,
    ) -> Recording {
        let (its_shared, folders) = (Arc::clone(&shared), layers.iter().rev().cloned().collect());
        let handle = Arc::new(OnceLock::new());
        let its_handle = Arc::clone(&handle);
        let mut recording = Recording::of_thread(shared, folders, move |waker, sender| {
            recorder::run(&its_shared, &layers, writer, waker, sender, &its_handle);
        });
        recording.recorder = handle;
        recording
    }

    /// `run` feeds it from a thread of its own.
    pub(crate) fn of_thread(
        shared: Arc<Shared>,
        folders: Vec<PathBuf>,
        run: impl FnOnce(&Arc<Waker>, FeedSender) + Send + 'static,
    ) -> Recording {
        // If the thread does not start, the dropped sender fails the recording.
        let start = |sender| {
            let waker = Arc::new(Waker::new()?);
            let (thread, its_waker) = (crate::scan::thread(), Arc::clone(&waker));
            thread.spawn(move || run(&its_waker, sender)).map(|_| waker)
        };
        Recording::fed_by(shared, folders, |sender| {
            start(sender)
                .inspect_err(|error| tracing::warn!(%error, "cannot start to record changes"))
                .ok()
        })
    }

    pub(crate) fn beside_index(self, index: Recording) -> Recording {
        self.beside(index, true)
    }

    pub(crate) fn beside_recorder(self, recorder: Recording) -> Recording {
        self.beside(recorder, false)
    }

    fn beside(mut self, other: Recording, is_index: bool) -> Recording {
        self.companion = Some(Companion { recording: Box::new(other), is_index, is_ready: false });
        self
    }

    /// `start` hands the sender to a thread, and returns the waker that wakes it.
    fn fed_by(
        shared: Arc<Shared>,
        folders: Vec<PathBuf>,
        start: impl FnOnce(FeedSender) -> Option<Arc<Waker>>,
    ) -> Recording {
        let feed = Arc::new(Feed::default());
        let waker = start(FeedSender::new(&feed));
        Recording {
            shared,
            feed,
            waker,
            recorder: Arc::default(),
            folders,
            companion: None,
            waiting: VecDeque::new(),
            rendering: None,
            rendered: VecDeque::new(),
        }
    }

    /// The next update. [`Update::Ready`] comes once, before any change. An error is final.
    ///
    /// It is safe to cancel.
    pub async fn next(&mut self) -> Result<Update, Error> {
        while let Some(companion) = self.companion.as_mut().filter(|it| !it.is_ready) {
            match Box::pin(companion.recording.next()).await? {
                Update::Ready(_) => companion.is_ready = true,
                update => return Ok(update),
            }
        }
        let beside = self.companion.as_ref().map(|it| Arc::clone(&it.recording.feed));
        loop {
            if let Some(notice) = beside.as_ref().and_then(|feed| feed.mail().notices.pop()) {
                return Ok(Update::Notice(notice));
            }
            self.join_rendering().await?;
            if let Some(change) = self.rendered.pop_front() {
                return Ok(Update::Change(change));
            }
            let changes = {
                let mut mail = self.feed.mail();
                if !mail.notices.is_empty() {
                    return Ok(Update::Notice(mail.notices.remove(0)));
                } else if let Some(recovery_point) = mail.ready.take() {
                    return Ok(Update::Ready(recovery_point));
                } else if let Some(Err(error)) = &mail.end {
                    return Err(error.clone());
                }
                if self.waiting.is_empty() {
                    std::mem::take(&mut mail.changes)
                } else {
                    NetEdits::default()
                }
            };
            if self.waiting.is_empty() && changes.is_empty() {
                tokio::select! {
                    () = self.feed.arrived.notified() => {}
                    () = beside.as_ref().unwrap_or(&self.feed).arrived.notified() => {}
                }
            } else {
                self.start_rendering(changes);
            }
        }
    }

    /// A counter that differs from an earlier reading if a tracked file or folder changed in between, and only then.
    ///
    /// It covers every write that ended before this call. It waits for the baseline, and fails once the recording
    /// has ended.
    pub fn activity(&self) -> impl Future<Output = Result<u64, Error>> + Send + 'static + use<> {
        let mut reading = self.feed.mail().ask();
        self.waker.iter().for_each(|waker| waker.wake());
        async move {
            let reading = reading.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
            reading.unwrap_or(Err(Error::Stopped))
        }
    }

    /// For a reader that takes the mail itself, in place of [`Recording::next`].
    pub(crate) fn feed(&self) -> &Feed {
        &self.feed
    }

    /// Through which a turn's changes have to be announced. It is there once [`Update::Ready`] has come.
    pub fn recorder(&self) -> Option<UndoRecorder> {
        let own = self.recorder.get().cloned();
        own.or_else(|| self.companion.as_ref()?.recording.recorder())
    }

    /// Waits for the recorder, for a caller that has no use for the recovery point or for notices.
    pub async fn ready(&mut self) -> Result<UndoRecorder, Error> {
        Ok(self.ready_to_recover().await?.0)
    }

    /// The same with the recovery point.
    pub async fn ready_to_recover(&mut self) -> Result<(UndoRecorder, RecoveryPoint), Error> {
        loop {
            if let Update::Ready(recovery_point) = self.next().await? {
                return Ok((self.recorder().ok_or(Error::Stopped)?, recovery_point));
            }
        }
    }

    /// Ends the recording, once the writers are dead or paused.
    pub async fn finish(mut self) -> Result<Outcome, Error> {
        let (mut skipped, mut log) = (Vec::new(), None);
        if let Some(Companion { mut recording, is_index, .. }) = self.companion.take() {
            let ended = recording.end().await;
            let (notices, mut mail) =
                (std::mem::take(&mut recording.feed.mail().notices), self.feed.mail());
            mail.notices.extend(notices);
            match ended {
                Ok(summary) if is_index => {
                    (mail.observed, skipped) = (Some(summary.edits), summary.skipped)
                }
                Ok(summary) => log = summary.log,
                Err(error) => {
                    let message =
                        format!("What others changed during the turn is not listed: {error}.");
                    mail.notices.extend(is_index.then_some(Notice { code: "unreadable", message }));
                }
            }
        }
        let mut summary = self.end().await?;
        summary.skipped.append(&mut skipped);
        self.join_rendering().await?;
        off_thread(move || {
            let mail = std::mem::take(&mut *self.feed.mail());
            let mut renderer = Renderer::new(&self.shared, &self.folders);
            self.rendered.iter().for_each(|change| renderer.charge(change));
            let mut outcome = renderer.outcome(summary);
            outcome.logs.extend(log);
            // There may be very many, so each takes the room of its delta.
            let mut deltas = mail.changes.into_replayable();
            deltas.splice(..0, self.waiting.drain(..));
            outcome.late =
                deltas.into_iter().map(|it| Update::Change(renderer.change(&it))).collect();
            let notices = mail.notices.into_iter().map(Update::Notice);
            outcome.late.splice(..0, notices.chain(self.rendered.drain(..).map(Update::Change)));
            Ok(outcome)
        })
        .await
    }

    async fn end(&mut self) -> Result<Summary, Error> {
        self.demand(Demand::Finish);
        loop {
            if let Some(end) = self.feed.mail().end.take() {
                self.waker = None;
                return end;
            }
            self.feed.arrived.notified().await;
        }
    }

    fn start_rendering(&mut self, changes: NetEdits) {
        let (shared, mut waiting) = (Arc::clone(&self.shared), std::mem::take(&mut self.waiting));
        let folders = self.folders.clone();
        self.rendering = Some(tokio::task::spawn_blocking(move || {
            waiting.extend(changes.into_replayable());
            let (mut renderer, mut rendered, began) =
                (Renderer::new(&shared, &folders), VecDeque::new(), Instant::now());
            while let Some(delta) = waiting.pop_front() {
                rendered.push_back(renderer.change(&delta));
                if rendered.len() == CHUNK_CHANGES || began.elapsed() > CHUNK_TIME {
                    break;
                }
            }
            (rendered, waiting)
        }));
    }

    async fn join_rendering(&mut self) -> Result<(), Error> {
        if let Some(rendering) = &mut self.rendering {
            let result = rendering.await;
            self.rendering = None;
            (self.rendered, self.waiting) = result.map_err(|_| Error::Stopped)?;
        }
        Ok(())
    }

    fn demand(&self, demand: Demand) {
        if let Some(waker) = &self.waker {
            self.feed.mail().demand = demand;
            waker.wake();
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.demand(Demand::Abandon);
    }
}
