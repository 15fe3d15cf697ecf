//! What a watch covers, and how that differs from what its client knows.

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{as_path, split};

use super::cursors::{Cursor, CursorFile, Key, Known};
use crate::contents::Contents;
use crate::feed::WatchBaseline;
use crate::net_edits::NetEdits;
use crate::reader::FileReader;
use crate::rules::{RuleSources, ScopeRules};
use crate::{Content, Error, FileState, Recording, Scope, Shared, WatchFilter};

/// What a watch was asked for. Its methods may block.
pub struct Subject {
    pub shared: Arc<Shared>,
    pub folder: PathBuf,
    pub scope: Scope,
    pub filter: WatchFilter,
}

impl Subject {
    pub fn record(&self) -> Recording {
        let (shared, filter) = (Arc::clone(&self.shared), self.filter.clone());
        Recording::of_tracker(shared, &self.folder, self.scope, Some(filter))
    }

    pub fn rules_above(&self) -> RuleSources {
        ScopeRules::above(&self.folder, self.scope).sources
    }

    /// Checks the rules whose files no tracker sees change.
    pub fn still_has(&self, rules: &ScopeRules, above: &RuleSources) -> bool {
        let root = beneath::open_root(&self.folder).ok();
        root.is_none_or(|root| rules.are_current(root.as_fd()) && self.rules_above() == *above)
    }

    /// Whether a file is watched, the user's patterns aside.
    pub fn covers(&self, rules: &ScopeRules, file: &[u8]) -> bool {
        let (folder, name) = split(file);
        let is_skipped = self.filter.skip_ignored
            && (is_editors(name) || rules.ignores_file(file) || rules.is_beside_tracked(file))
            && !self.filter.named.iter().any(|named| named == as_path(file));
        self.filter.reaches(as_path(file)) && !is_skipped && rules.covers(folder)
    }

    pub fn selects(&self, file: &[u8]) -> bool {
        self.filter.selects(as_path(file))
    }

    pub fn files_of(&self, baseline: WatchBaseline) -> Known {
        let WatchBaseline { files, rules } = baseline;
        let is_reported = |path: &[u8]| self.selects(path) && self.covers(&rules, path);
        files.into_iter().filter(|(path, _)| is_reported(path)).collect()
    }

    /// The edits that lead from `known` to `now`. A file that is ignored by now has not been deleted.
    pub fn missed(&self, known: &Known, mut now: Known, rules: &ScopeRules) -> NetEdits {
        let (shared, root) = (&self.shared, beneath::open_root(&self.folder).ok());
        let contents = Contents::new(&shared.store, std::slice::from_ref(&self.folder));
        let (mut reader, mut edits) =
            (FileReader::new(shared, &shared.hidden), NetEdits::default());
        for (path, &before) in known.iter().filter(|(path, _)| self.covers(rules, path)) {
            let (mut before, after) = (before, now.remove(path));
            if after.is_some_and(|after| is_unchanged(&contents, path, before, after)) {
                continue;
            }
            if !self.filter.no_diffs {
                reader.rescue(root.as_ref().map(AsFd::as_fd), &mut before);
            }
            // Two writes within a tick of the clock leave one status, and must not count as alike.
            edits.add(path, Some(FileState { ctime: 0, ..before }), after);
        }
        now.into_iter().for_each(|(path, after)| edits.add(&path, None, Some(after)));
        edits
    }

    pub fn known_at(&self, cursor: Cursor) -> Option<Known> {
        let known = |skip_ignored| cursor.known(&self.dir(), &self.key(skip_ignored));
        // A client that was told of ignored files knows more than is needed.
        self.filter.skip_ignored.then(|| known(true)).flatten().or_else(|| known(false))
    }

    pub fn new_file(&self, known: &Known) -> Result<CursorFile, Error> {
        let key = self.key(self.filter.skip_ignored);
        CursorFile::create(&self.dir(), &key, known, self.shared.limits.keep)
            .map_err(|cause| self.unwritable(cause))
    }

    pub fn unwritable(&self, cause: std::io::Error) -> Error {
        Error::io("keep a watch's cursors in", &self.dir())(cause)
    }

    fn dir(&self) -> PathBuf {
        self.shared.store.dir().join("cursors")
    }

    fn key(&self, skip_ignored: bool) -> Key {
        let WatchFilter { include, exclude, named, .. } = &self.filter;
        let paths = [&self.folder].into_iter().chain(named).map(|it| it.as_os_str().as_bytes());
        let all =
            (Vec::from_iter(paths), include.texts(), exclude.texts(), skip_ignored, self.scope);
        blake3::hash(&postcard::to_stdvec(&all).expect("plain values can be serialised")).into()
    }
}

fn is_unchanged(contents: &Contents, path: &[u8], before: FileState, after: FileState) -> bool {
    if (before.mode, before.size) != (after.mode, after.size) {
        return false;
    }
    match (before.content, after.content) {
        (Content::Git(old), Content::Git(new)) => old == new,
        // A first scan leaves many files unread.
        (Content::Hashed(hash), Content::Unknown | Content::Git(_))
            if before.racy || !before.same_status(&after) =>
        {
            contents.read(path, &after).is_some_and(|bytes| blake3::hash(&bytes) == hash)
        }
        _ => before.same_content(&after),
    }
}

/// Whether it is the name of a swap, lock or backup file of Vim, Emacs, Kate or a JetBrains editor.
fn is_editors(name: &[u8]) -> bool {
    matches!(name, [.., b'~'] | [b'#', .., b'#'] | [b'.', b'#', ..] | b"4913")
        || matches!(name, [b'.', .., b'.', b's', b'w', b'a'..=b'p' | b'x'])
        || [&b".kate-swp"[..], b"___jb_tmp___", b"___jb_old___"].iter().any(|it| name.ends_with(it))
}
