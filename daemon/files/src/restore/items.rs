//! What a survey has found at each path, and what is to be done there.

use std::collections::BTreeMap;
use std::path::Path;

use super::Want;
use super::compare::Likeness;
use crate::Entry;
use crate::entry::{file, folder};

pub type Items<'a> = BTreeMap<&'a [u8], Item<'a>>;

/// One path: what it holds, and what is to be done.
pub struct Item<'a> {
    pub want: &'a Want,
    /// The status of what is there now.
    pub found: Option<Entry>,
    /// Where a wanted file comes from.
    pub supply: Option<Supply<'a>>,
    /// Nothing is to be done.
    pub is_settled: bool,
    /// Nothing can be done without a loss.
    pub is_held: bool,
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

pub enum Supply<'a> {
    Store,
    /// With the status that it had when it was verified.
    Source(&'a Path, Box<Likeness>),
    /// The start of the file that is there.
    Start,
    /// The file at this path, which is not wanted there.
    Moved(&'a [u8]),
    /// The file that an interrupted restore left at this path.
    Parked(Vec<u8>),
    /// The file itself, of which only the mode or the attributes are wrong.
    Itself,
}

impl Item<'_> {
    pub fn is_due(&self) -> bool {
        !self.is_settled && !self.is_held
    }

    pub fn object(&mut self, conflict: &'static str) {
        self.has_changed = true;
        self.conflict.get_or_insert(conflict);
    }

    pub fn block(&mut self, conflict: &'static str) {
        (self.is_held, self.conflict) = (true, Some(conflict));
    }

    pub fn replaces_folder(&self) -> bool {
        self.is_due() && file(self.want.wanted).is_some() && folder(self.found).is_some()
    }
}

/// Each file that is to be moved, and where to.
pub fn moves<'a>(items: &Items<'a>) -> impl Iterator<Item = (&'a [u8], &'a [u8])> {
    items.iter().filter_map(|(to, item)| match &item.supply {
        Some(Supply::Moved(from)) if item.is_due() => Some((*from, *to)),
        Some(_) | None => None,
    })
}
