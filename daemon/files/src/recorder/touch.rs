//! What a recorder knows of one touched path.

use std::collections::BTreeMap;
use std::os::fd::AsFd;

use cavvy_beneath::paths::as_path;
use rustix::fs::{FileType, Statx};

use super::ChangeSource;
use crate::FileState;
use crate::place::NameInFolder;
use crate::store::log::FirstTouch;
use crate::throttle::ReportThrottle;

/// Boxed, since a map that is filled in order leaves half of its room unused.
pub type Touches = BTreeMap<Vec<u8>, Box<Touch>>;

/// One path that the turn has changed, or has announced a change to.
#[derive(Clone, Default)]
pub struct Touch {
    pub first: FirstTouch,
    /// What the turn's own changes have made of it, as last seen.
    pub now: Option<FileState>,
    pub writers: Writers,
    pub origin: ContentOrigin,
    /// Someone else has changed it too.
    pub shared: bool,
    /// Someone else had it open for writing, so its changes cannot be told apart.
    pub was_open: bool,
    pub set_attributes: bool,
    /// The last intent that touched it.
    pub serial: u64,
    pub throttle: ReportThrottle,
}

/// Whether the sandbox may still have a file open for writing, and so can change it without
/// announcing that.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Writers {
    /// No: any difference from `now` is someone else's.
    Closed,
    Open,
    #[default]
    Unknown,
}

/// Where the contents that a path has now come from.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ContentOrigin {
    /// They are from before the turn, and must be stored before they are destroyed.
    MustKeep,
    /// They are from before the turn, and need not be.
    Exempt,
    #[default]
    Written,
}

impl Touch {
    /// Looks for a writer that has the file open before the sandbox does.
    pub(super) fn note_writers(
        &mut self,
        writer: &ChangeSource,
        path: &[u8],
        place: &NameInFolder,
    ) {
        if let ChangeSource::Sandbox(options) = writer
            && self.writers == Writers::Closed
            && self.origin == ContentOrigin::MustKeep
            && let Ok((file, _)) = place.open()
        {
            self.was_open |= (options.has_writers)(file.as_fd()) == Some(true)
                && !options.held.iter().any(|held| held == as_path(path));
        }
    }

    /// Takes in what is at the path now. It keeps what it knew of the contents, if they cannot have changed.
    pub fn update(&mut self, current: Option<FileState>) {
        let is_unwritten = self.origin != ContentOrigin::Written || self.writers == Writers::Closed;
        match (self.now, current) {
            (Some(old), Some(new))
                if old.is_secret()
                    || (old.same_version(&new)
                        && (is_unwritten || (old.ctime == new.ctime && !old.racy))) =>
            {
                self.now = Some(FileState { content: old.content, ..new });
            }
            _ => (self.now, self.origin) = (current, ContentOrigin::Written),
        }
    }

    /// Whether the turn has made a difference here, attributes aside.
    pub fn has_changed(&self, store: &crate::store::Store) -> bool {
        let [before, now] =
            [self.first.before, self.now].map(|side| side.map(|it| store.resolve(it)));
        !crate::file_state::alike(before, now)
    }
}

impl ChangeSource {
    /// The [`Writers`] of a path that is not open for writing. A restore changes folders' modes temporarily,
    /// so what is seen of its paths before its end proves nothing.
    pub(super) fn closed(&self) -> Writers {
        match self {
            ChangeSource::Sandbox(_) => Writers::Closed,
            ChangeSource::Restore(_) => Writers::Unknown,
        }
    }
}

/// FIFOs, sockets and devices count as absent.
pub fn entry_of(status: &Statx) -> Option<FileState> {
    let entry = FileState::new(status);
    match entry.file_type() {
        FileType::Directory => {
            Some(FileState { identity: entry.identity, ..FileState::folder(entry.mode) })
        }
        FileType::RegularFile | FileType::Symlink => Some(entry),
        _ => None,
    }
}

/// Whether their statuses show a change. A new or removed link changes only `ctime`, which does not count.
pub fn differ(one: Option<FileState>, other: Option<FileState>) -> bool {
    match (one, other) {
        (Some(a), Some(b)) if a.is_folder() => a.mode != b.mode,
        (Some(a), Some(b)) => a.mode != b.mode || !a.same_version(&b),
        (a, b) => a.is_some() || b.is_some(),
    }
}
