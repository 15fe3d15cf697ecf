//! One caller's view of a tracker: a baseline, live changes, and the net result.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStringExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinHandle;

use crate::feed::{Feed, Sender, Wish};
use crate::ledger::{Delta, Ledger};
use crate::outcome::Renderer;
use crate::registry::{Bell, Registry};
use crate::scan::MAX_DEPTH;
use crate::{Change, Error, Outcome, Scope, Shared, Update, off_thread};

/// Live changes get their diffs a few at a time, which bounds both their memory and the wait for the first.
const CHUNK_CHANGES: usize = 32;
const CHUNK_TIME: Duration = Duration::from_millis(5);
/// The most paths that [`Recording::recheck`] remembers.
const MAX_RECHECKED: usize = 65_536;

/// The changes to a workdir from one moment on. Dropping it abandons them.
pub struct Recording {
    shared: Arc<Shared>,
    feed: Arc<Feed>,
    bell: Option<Arc<Bell>>,
    /// Taken from the feed, and without diffs so far.
    waiting: VecDeque<Delta>,
    /// It is kept here and not in a future, which makes `next` safe to cancel.
    rendering: Option<JoinHandle<(VecDeque<Change>, VecDeque<Delta>)>>,
    rendered: VecDeque<Change>,
}

impl Recording {
    pub(crate) fn begin(shared: Arc<Shared>, workdir: &Path, scope: Scope) -> Recording {
        Recording::fed_by(Arc::clone(&shared), |sender| {
            Registry::enlist(&shared, workdir, scope, sender)
        })
    }

    /// `start` hands the sender to a thread, and returns the bell that wakes it.
    pub(crate) fn fed_by(
        shared: Arc<Shared>,
        start: impl FnOnce(Sender) -> Option<Arc<Bell>>,
    ) -> Recording {
        let feed = Arc::new(Feed::default());
        let bell = start(Sender::new(&feed));
        Recording {
            shared,
            feed,
            bell,
            waiting: VecDeque::new(),
            rendering: None,
            rendered: VecDeque::new(),
        }
    }

    /// The next update. [`Update::Ready`] comes once, before any change. An error is final.
    ///
    /// It is safe to cancel.
    pub async fn next(&mut self) -> Result<Update, Error> {
        loop {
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
                self.feed.arrived.notified().await;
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

    /// Has these files, named from the workdir, read at the end whatever their status says.
    ///
    /// A write through a shared mapping raises no event until the mapping ends, so this is for the files that a
    /// paused or surviving process has mapped.
    pub fn recheck(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        let is_inside = |path: &PathBuf| {
            path.components()
                .enumerate()
                .all(|(depth, name)| depth <= MAX_DEPTH && matches!(name, Component::Normal(_)))
        };
        let room = MAX_RECHECKED - self.feed.mail().recheck.len();
        let paths = paths.into_iter().filter(is_inside).take(room);
        let paths: Vec<_> = paths
            .map(|path| path.components().collect::<PathBuf>().into_os_string().into_vec())
            .collect();
        self.feed.mail().recheck.extend(paths);
    }

    /// Ends the recording, once the writers are dead or paused.
    pub async fn finish(mut self) -> Result<Outcome, Error> {
        self.wish(Wish::Finish);
        self.join_rendering().await?;
        let summary = loop {
            if let Some(end) = self.feed.mail().end.take() {
                break end?;
            }
            self.feed.arrived.notified().await;
        };
        self.bell = None;
        off_thread(move || {
            let mail = std::mem::take(&mut *self.feed.mail());
            let mut renderer = Renderer::new(&self.shared);
            self.rendered.iter().for_each(|change| renderer.charge(change));
            let mut outcome = renderer.outcome(summary);
            let deltas = self.waiting.drain(..).chain(mail.changes.into_replayable());
            let changes =
                self.rendered.drain(..).chain(deltas.map(|delta| renderer.change(&delta)));
            outcome.late = mail
                .notices
                .into_iter()
                .map(Update::Notice)
                .chain(changes.map(Update::Change))
                .collect();
            Ok(outcome)
        })
        .await
    }

    fn start_rendering(&mut self, changes: Ledger) {
        let (shared, mut waiting) = (Arc::clone(&self.shared), std::mem::take(&mut self.waiting));
        self.rendering = Some(tokio::task::spawn_blocking(move || {
            waiting.extend(changes.into_replayable());
            let (mut renderer, mut rendered, began) =
                (Renderer::new(&shared), VecDeque::new(), Instant::now());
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
