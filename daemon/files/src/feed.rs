//! The mailbox between a recording and the thread that feeds it. The thread never waits: unread changes are
//! merged.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use cavvy_beneath::paths::as_path;
use tokio::sync::{Notify, watch};

use crate::net_edits::NetEdits;
use crate::outcome::Summary;
use crate::rules::ScopeRules;
use crate::store::turns::TurnEdit;
use crate::{Error, FileState, Notice, RecoveryPoint, lock};

pub const STORE_FULL: &str =
    "The file store or its disk is full: changes are listed, but some have no diff.";

pub const OVERFLOWED: &str =
    "Changes came faster than they could be followed, so the workdir is being scanned.";

/// A mailbox, and the signal that something has arrived in it.
#[derive(Default)]
pub struct Feed {
    mail: Mutex<Mailbox>,
    pub arrived: Notify,
}

/// The messages between a recording and its thread that have not been taken yet.
#[derive(Default)]
pub struct Mailbox {
    /// At most one for each code.
    pub notices: Vec<Notice>,
    pub ready: Option<RecoveryPoint>,
    /// For a watch, it comes with `ready`.
    pub baseline: Option<WatchBaseline>,
    pub changes: NetEdits,
    /// For a watch, about when the latest of `changes` was made.
    pub changed: Option<Instant>,
    /// The ignore rules may no longer be those of the baseline.
    pub rules_changed: bool,
    pub end: Option<Result<Summary, Error>>,
    pub demand: Demand,
    /// The changes that the index saw, from which a recorder tells what others changed. It is set at the end.
    pub observed: Option<Vec<TurnEdit>>,
    /// How many passes have found a change.
    pub activity: u64,
    /// Shared by all who wait for a reading of `activity`, until the tracker takes it.
    question: Option<ActivityQuery>,
    /// Why there will be no more readings.
    end_error: Option<Error>,
}

/// The files and links that a watch begins with, and the rules that it found.
pub struct WatchBaseline {
    pub files: Vec<(Vec<u8>, FileState)>,
    pub rules: Arc<ScopeRules>,
}

type ActivityQuery = watch::Sender<ActivityReading>;
/// The answer to a request for the activity counter. It is `None` until the thread has answered.
pub type ActivityReading = Option<Result<u64, Error>>;

impl Mailbox {
    /// Adds the edits of one pass.
    pub fn deliver(&mut self, fresh: NetEdits) {
        self.activity += u64::from(fresh.has_changes());
        if self.changes.is_empty() { self.changes = fresh } else { self.changes.append(&fresh) }
    }

    pub fn ask(&mut self) -> watch::Receiver<ActivityReading> {
        match &self.end_error {
            Some(error) => watch::channel(Some(Err(error.clone()))).1,
            None => self.question.get_or_insert_default().subscribe(),
        }
    }

    fn close(&mut self, result: Result<Summary, Error>) {
        let error = result.as_ref().err().cloned().unwrap_or(Error::Stopped);
        self.question.take().inspect(|question| _ = question.send(Some(Err(error.clone()))));
        (self.end_error, self.end) = (Some(error), Some(result));
    }
}

/// What a recording asks its thread to do.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Demand {
    #[default]
    Record,
    Finish,
    Abandon,
}

/// The thread's end of a [`Feed`]. If it is dropped without a result, as in a panic, the recording fails.
pub struct FeedSender(Option<Arc<Feed>>);

impl Feed {
    pub fn mail(&self) -> MutexGuard<'_, Mailbox> {
        lock(&self.mail)
    }
}

impl FeedSender {
    pub fn new(feed: &Arc<Feed>) -> FeedSender {
        FeedSender(Some(Arc::clone(feed)))
    }

    pub fn demand(&self) -> Demand {
        self.0.as_ref().map_or(Demand::Abandon, |feed| feed.mail().demand)
    }

    pub fn post(&self, write: impl FnOnce(&mut Mailbox)) {
        if let Some(feed) = &self.0 {
            write(&mut feed.mail());
            feed.arrived.notify_one();
        }
    }

    /// Takes the open question, which may be answered only after a pass that starts later.
    pub fn question(&self) -> Option<ActivityQuery> {
        self.0.as_ref()?.mail().question.take()
    }

    pub fn answer(&self, question: &ActivityQuery) {
        _ = question.send(self.0.as_ref().map(|feed| Ok(feed.mail().activity)));
    }

    pub fn notice(&self, code: &'static str, message: &str) {
        self.post(|mail| {
            mail.notices.retain(|earlier| earlier.code != code);
            mail.notices.push(Notice { code, message: message.to_owned() });
        });
    }

    pub fn end(mut self, result: Result<Summary, Error>) {
        self.post(|mail| mail.close(result));
        self.0 = None;
    }
}

impl Drop for FeedSender {
    fn drop(&mut self) {
        self.post(|mail| mail.close(Err(Error::Stopped)));
    }
}

pub fn unreadable(path: &[u8]) -> String {
    format!(
        "The folder {:?} can no longer be read, so changes in it may be missing.",
        as_path(path)
    )
}

pub fn scanning_instead(reason: &str) -> String {
    format!("The workdir is scanned instead of watched, which is slower but as exact: {reason}.")
}
