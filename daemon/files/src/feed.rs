//! The mailbox between a tracker and one recording. The tracker never waits on it: what is not taken is merged.

use std::sync::{Arc, Mutex, MutexGuard};

use cavvy_beneath::paths::as_path;
use tokio::sync::{Notify, watch};

use crate::ledger::Ledger;
use crate::outcome::Summary;
use crate::store::turns::Edit;
use crate::{Bookmark, Error, Notice, lock};

pub const STORE_FULL: &str =
    "The file store or its disk is full: changes are listed, but some have no diff.";

pub const OVERFLOWED: &str =
    "Changes came faster than they could be followed, so the workdir is being scanned.";

#[derive(Default)]
pub struct Feed {
    mail: Mutex<Mail>,
    pub arrived: Notify,
}

#[derive(Default)]
pub struct Mail {
    /// At most one for each code.
    pub notices: Vec<Notice>,
    pub ready: Option<Bookmark>,
    pub changes: Ledger,
    pub end: Option<Result<Summary, Error>>,
    pub wish: Wish,
    /// For a keeper's end: what the index has seen change, if it could tell.
    pub observed: Option<Vec<Edit>>,
    /// How many passes have found a change.
    pub activity: u64,
    /// Shared by all who wait for a reading of `activity`, until the tracker takes it.
    question: Option<Question>,
    /// Why there will be no more readings.
    silence: Option<Error>,
}

type Question = watch::Sender<Reading>;
pub type Reading = Option<Result<u64, Error>>;

impl Mail {
    /// Adds the edits of one pass.
    pub fn deliver(&mut self, fresh: Ledger) {
        self.activity += u64::from(fresh.has_changes());
        if self.changes.is_empty() { self.changes = fresh } else { self.changes.append(&fresh) }
    }

    pub fn ask(&mut self) -> watch::Receiver<Reading> {
        match &self.silence {
            Some(error) => watch::channel(Some(Err(error.clone()))).1,
            None => self.question.get_or_insert_default().subscribe(),
        }
    }

    fn close(&mut self, result: Result<Summary, Error>) {
        let error = result.as_ref().err().cloned().unwrap_or(Error::Stopped);
        self.question.take().inspect(|question| _ = question.send(Some(Err(error.clone()))));
        (self.silence, self.end) = (Some(error), Some(result));
    }
}

/// What the recording wants of the tracker.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Wish {
    #[default]
    Record,
    Finish,
    Abandon,
}

/// The tracker's side. If it is dropped without an end, as in a panic, the recording fails.
pub struct Sender(Option<Arc<Feed>>);

impl Feed {
    pub fn mail(&self) -> MutexGuard<'_, Mail> {
        lock(&self.mail)
    }
}

impl Sender {
    pub fn new(feed: &Arc<Feed>) -> Sender {
        Sender(Some(Arc::clone(feed)))
    }

    pub fn wish(&self) -> Wish {
        self.0.as_ref().map_or(Wish::Abandon, |feed| feed.mail().wish)
    }

    pub fn post(&self, write: impl FnOnce(&mut Mail)) {
        if let Some(feed) = &self.0 {
            write(&mut feed.mail());
            feed.arrived.notify_one();
        }
    }

    /// Takes the open question, which may be answered only after a pass that starts later.
    pub fn question(&self) -> Option<Question> {
        self.0.as_ref()?.mail().question.take()
    }

    pub fn answer(&self, question: &Question) {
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

impl Drop for Sender {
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
