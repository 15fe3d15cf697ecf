//! One caller's view of a tracker: a baseline, live changes, and the net result.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;

use crate::feed::{Feed, Sender, Wish};
use crate::keeper::{self, Writer};
use crate::ledger::{Delta, Ledger};
use crate::outcome::{Renderer, Summary};
use crate::tracker::registry::Registry;
use crate::waker::Bell;
use crate::{Change, Error, Filter, Keeper, Notice, Outcome, Scope, Shared, Update, off_thread};

/// Live changes get their diffs a few at a time, which bounds both their memory and the wait for the first.
const CHUNK_CHANGES: usize = 32;
const CHUNK_TIME: Duration = Duration::from_millis(5);

/// The changes to a workdir from one moment on. Dropping it abandons them.
pub struct Recording {
    shared: Arc<Shared>,
    feed: Arc<Feed>,
    bell: Option<Arc<Bell>>,
    keeper: Arc<OnceLock<Keeper>>,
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
    /// It is the index, which sees everyone's changes. Otherwise it is the keeper of a stage's upper folder.
    is_index: bool,
    is_ready: bool,
}

impl Recording {
    pub(crate) fn of_tracker(
        shared: Arc<Shared>,
        workdir: &Path,
        scope: Scope,
        filter: Option<Filter>,
    ) -> Recording {
        Recording::fed_by(Arc::clone(&shared), vec![workdir.into()], |sender| {
            Registry::enlist(&shared, workdir, scope, filter, sender)
        })
    }

    /// [`Keeper::open`] says what the layers are.
    pub(crate) fn of_keeper(
        shared: Arc<Shared>,
        layers: Vec<PathBuf>,
        writer: Writer,
    ) -> Recording {
        let (its_shared, folders) = (Arc::clone(&shared), layers.iter().rev().cloned().collect());
        let handle = Arc::new(OnceLock::new());
        let its_handle = Arc::clone(&handle);
        let mut recording = Recording::of_thread(shared, folders, move |bell, sender| {
            keeper::run(&its_shared, &layers, writer, bell, sender, &its_handle);
        });
        recording.keeper = handle;
        recording
    }

    /// `run` feeds it from a thread of its own.
    pub(crate) fn of_thread(
        shared: Arc<Shared>,
        folders: Vec<PathBuf>,
        run: impl FnOnce(&Arc<Bell>, Sender) + Send + 'static,
    ) -> Recording {
        // If the thread does not start, the dropped sender fails the recording.
        let start = |sender| {
            let bell = Arc::new(Bell::new()?);
            let (thread, its_bell) = (crate::scan::thread(), Arc::clone(&bell));
            thread.spawn(move || run(&its_bell, sender)).map(|_| bell)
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

    pub(crate) fn beside_keeper(self, keeper: Recording) -> Recording {
        self.beside(keeper, false)
    }

    fn beside(mut self, other: Recording, is_index: bool) -> Recording {
        self.companion = Some(Companion { recording: Box::new(other), is_index, is_ready: false });
        self
    }

    /// `start` hands the sender to a thread, and returns the bell that wakes it.
    fn fed_by(
        shared: Arc<Shared>,
        folders: Vec<PathBuf>,
        start: impl FnOnce(Sender) -> Option<Arc<Bell>>,
    ) -> Recording {
        let feed = Arc::new(Feed::default());
        let bell = start(Sender::new(&feed));
        Recording {
            shared,
            feed,
            bell,
            keeper: Arc::default(),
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
                } else if let Some(bookmark) = mail.ready.take() {
                    return Ok(Update::Ready(bookmark));
                } else if let Some(Err(error)) = &mail.end {
                    return Err(error.clone());
                }
                if self.waiting.is_empty() {
                    std::mem::take(&mut mail.changes)
                } else {
                    Ledger::default()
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
        self.bell.iter().for_each(|bell| bell.ring());
        async move {
            let reading = reading.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
            reading.unwrap_or(Err(Error::Stopped))
        }
    }

    /// Through which a turn's changes have to be announced. It is there once [`Update::Ready`] has come.
    pub fn keeper(&self) -> Option<Keeper> {
        let own = self.keeper.get().cloned();
        own.or_else(|| self.companion.as_ref()?.recording.keeper())
    }

    /// Waits for the keeper, for a caller that has no use for the bookmark or for notices.
    pub async fn ready(&mut self) -> Result<Keeper, Error> {
        while !matches!(self.next().await?, Update::Ready(_)) {}
        self.keeper().ok_or(Error::Stopped)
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
        self.wish(Wish::Finish);
        loop {
            if let Some(end) = self.feed.mail().end.take() {
                self.bell = None;
                return end;
            }
            self.feed.arrived.notified().await;
        }
    }

    fn start_rendering(&mut self, changes: Ledger) {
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

    fn wish(&self, wish: Wish) {
        if let Some(bell) = &self.bell {
            self.feed.mail().wish = wish;
            bell.ring();
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        self.wish(Wish::Abandon);
    }
}
