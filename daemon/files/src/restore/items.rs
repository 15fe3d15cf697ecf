//! What a survey has found at each path, and what is to be done there.

use std::collections::BTreeMap;
use std::path::Path;

use super::Goal;
use super::compare::ContentKey;
use crate::FileState;
use crate::file_state::{file, folder};

/// The items of a survey, by path.
pub type PlanItems<'a> = BTreeMap<&'a [u8], PlanItem<'a>>;

/// One path: what it holds, and what is to be done.
pub struct PlanItem<'a> {
    pub goal: &'a Goal,
    /// The status of what is there now.
    pub found: Option<FileState>,
    /// Where a wanted file comes from.
    pub supply: Option<ContentSource<'a>>,
    /// Nothing is to be done.
    pub is_settled: bool,
    /// It cannot be restored without losing something, so it is left alone.
    pub is_blocked: bool,
    /// It is a folder that is wanted only to hold others.
    pub is_implied: bool,
    /// What is there is not what was expected.
    pub has_changed: bool,
    /// An interrupted restore left a draft for it.
    pub has_draft: bool,
    /// The room that the wanted file will take, unless it exists already.
    pub new_bytes: u64,
    pub conflict: Option<&'static str>,
    /// A process that has the file open for writing.
    pub writer: Option<u32>,
}

/// Where the contents of a restored file come from.
pub enum ContentSource<'a> {
    Store,
    /// What a merge has made.
    Bytes(&'a [u8]),
    /// With the status that it had when it was verified.
    Source(&'a Path, Box<ContentKey>),
    /// The start of the file that is there.
    Start,
    /// The file at this path, which is not wanted there.
    Moved(&'a [u8]),
    /// The file that an interrupted restore left at this path.
    Parked(Vec<u8>),
    /// The file itself, of which only the mode or the attributes are wrong.
    Itself,
}

impl PlanItem<'_> {
    pub fn is_due(&self) -> bool {
        !self.is_settled && !self.is_blocked
    }

    pub fn add_conflict(&mut self, conflict: &'static str) {
        self.has_changed = true;
        self.conflict.get_or_insert(conflict);
    }

    pub fn block(&mut self, conflict: &'static str) {
        (self.is_blocked, self.conflict) = (true, Some(conflict));
    }

    pub fn replaces_folder(&self) -> bool {
        self.is_due() && file(self.goal.wanted).is_some() && folder(self.found).is_some()
    }
}

/// Each file that is to be moved, and where to.
pub fn moves<'a>(items: &PlanItems<'a>) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
    items.iter().filter_map(|(to, item)| match &item.supply {
        Some(ContentSource::Moved(from)) if item.is_due() => Some((*from, *to)),
        Some(_) | None => None,
    })
}
