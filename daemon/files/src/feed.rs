//! The mailbox between a tracker and one recording. The tracker never waits on it: what is not taken is merged.

use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::Notify;

use crate::ledger::Ledger;
use crate::outcome::Summary;
use crate::{Bookmark, Error, Notice, lock};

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
    /// Files that the recording wants read at its end.
    pub recheck: Vec<Vec<u8>>,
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

    pub fn notice(&self, code: &'static str, message: &str) {
        self.post(|mail| {
            mail.notices.retain(|earlier| earlier.code != code);
            mail.notices.push(Notice { code, message: message.to_owned() });
        });
    }

    pub fn end(mut self, result: Result<Summary, Error>) {
        self.post(|mail| mail.end = Some(result));
        self.0 = None;
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.post(|mail| mail.end = Some(Err(Error::Stopped)));
    }
}
