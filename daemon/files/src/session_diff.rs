//! The sum of a session's kept turns, without what others changed between them.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use cavvy_beneath::paths::split;
use rustix::fs::FileType;

use crate::class::Class;
use crate::contents::Contents;
use crate::diff::MAX_SIDE_BYTES;
use crate::file_state::{Sides, alike};
use crate::merge::{Adjacent, is_text, merge, merge_modes};
use crate::net_edits::{Delta, NetEdits, Side, replayable};
use crate::outcome::Renderer;
use crate::{
    Change, Content, Error, FileState, Files, Patch, PatchOptions, Secrets, Shared, off_thread,
};

/// Which files a diff has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    Ordinary,
    /// Those in ignored folders too.
    WithIgnored,
    /// Those in ignored and generated folders too.
    All,
}

impl Extent {
    pub(crate) fn has(self, class: Class) -> bool {
        match class {
            Class::Ordinary => true,
            Class::Ignored => self != Self::Ordinary,
            Class::Generated | Class::Repository => self == Self::All,
        }
    }

    /// The changes that a patch has. Contents are for a commit, which takes in a folder that has stopped being
    /// ignored.
    pub(crate) fn of_patch(
        self,
        options: &PatchOptions,
        deltas: impl Fn(Self) -> Result<Vec<Delta>, Error>,
    ) -> Result<Vec<Delta>, Error> {
        let (found, is_rule) = (deltas(self)?, |side: &Side| split(&side.path).1 == b".gitignore");
        let has_new_rules = found.iter().flat_map(Delta::sides).any(is_rule);
        if options.contents && self == Self::Ordinary && has_new_rules {
            deltas(Self::WithIgnored)
        } else {
            Ok(found)
        }
    }
}

/// The changes of the turns so far.
struct Sum<'a> {
    contents: Contents<'a>,
    secrets: &'a Secrets,
    /// What each path first held, and what the turns alone have made of that.
    open: BTreeMap<Vec<u8>, Sides>,
    /// Changes that a later one could not be added to, oldest first.
    closed: Vec<Delta>,
}

impl Files {
    /// Composes kept turns, in this order, into net changes with diffs, sorted by path.
    ///
    /// What someone else did to a file between two of them is left out. Where that overlaps with the later turn's
    /// edit, the path has one change for the turns before, and one for those after.
    pub async fn net(
        &self,
        session: &str,
        turns: &[u32],
        extent: Extent,
        folders: Vec<PathBuf>,
    ) -> Result<Vec<Change>, Error> {
        let (shared, session, turns) = (self.shared(), session.to_owned(), turns.to_vec());
        off_thread(move || {
            let _lease = shared.store.transient_lease();
            let deltas = compose(&shared, &session, &turns, extent)?;
            let mut renderer = Renderer::new(&shared, &folders);
            Ok(deltas.into_iter().map(|delta| renderer.change(&delta)).collect())
        })
        .await
    }

    /// The changes of [`Files::net`] as a whole patch. Contents that the store lacks are looked for in `folders`.
    pub async fn patch(
        &self,
        session: &str,
        turns: &[u32],
        extent: Extent,
        folders: Vec<PathBuf>,
        options: PatchOptions,
    ) -> Result<Patch, Error> {
        let (shared, session, turns) = (self.shared(), session.to_owned(), turns.to_vec());
        let asked = options.clone();
        let deltas = off_thread(move || {
            let _lease = shared.store.transient_lease();
            extent.of_patch(&asked, |extent| compose(&shared, &session, &turns, extent))
        });
        Patch::start(self.shared(), deltas.await?, folders, options)
    }
}

fn compose(
    shared: &Shared,
    session: &str,
    turns: &[u32],
    extent: Extent,
) -> Result<Vec<Delta>, Error> {
    let mut sum = Sum {
        contents: Contents::new(&shared.store, &[]),
        secrets: &shared.hidden.secrets,
        open: BTreeMap::new(),
        closed: Vec::new(),
    };
    for &turn in turns {
        let mut net_edits = NetEdits::default();
        for edit in shared.store.kept_turn(session, turn)? {
            if extent.has(edit.class) && edit.class != Class::Repository {
                let [before, after] =
                    [edit.before, edit.after].map(|side| side.map(|it| shared.store.resolve(it)));
                net_edits.add(&edit.path, before, after);
            }
        }
        let mut deltas = net_edits.into_replayable();
        sum.carry_stamps(&mut deltas);
        deltas.into_iter().for_each(|delta| sum.add(delta));
    }
    Ok(sum.into_sorted())
}

impl Sum<'_> {
    /// A move, a link or a new mode gives an unwritten file another stamp in the next turn. The first one is kept.
    fn carry_stamps(&self, deltas: &mut [Delta]) {
        let earlier = |delta: &Delta| {
            let found = delta.before.as_ref()?;
            let left = self.open.get(&found.path)?.1.filter(|it| it.same_version(&found.entry))?;
            found.entry.content.stamp().zip(left.content.stamp())
        };
        let known: HashMap<_, _> = deltas.iter().filter_map(earlier).collect();
        for side in deltas.iter_mut().flat_map(|it| [&mut it.before, &mut it.after]).flatten() {
            if let Some(first) = side.entry.content.stamp().and_then(|own| known.get(&own)) {
                side.entry.content = Content::Stamped(*first);
            }
        }
    }

    fn add(&mut self, Delta { before, mut after }: Delta) {
        if let Some(found) = &before {
            if let Some(left) = self.left_otherwise(&found.path, Some(found.entry)) {
                let merged =
                    left.zip(after.as_ref()).and_then(|(left, now)| self.merge(left, found, now));
                match after.as_mut().zip(merged) {
                    Some((after, merged)) => after.entry = merged,
                    None => self.close(&found.path),
                }
            }
            self.open.entry(found.path.clone()).or_insert((Some(found.entry), None)).1 = None;
        }
        if let Some(Side { path, entry }) = after {
            if self.left_otherwise(&path, None).is_some() {
                self.close(&path);
            }
            self.open.entry(path).or_default().1 = Some(entry);
        }
    }

    /// What the earlier turns left at a path, if a turn found something else there.
    fn left_otherwise(
        &mut self,
        path: &[u8],
        found: Option<FileState>,
    ) -> Option<Option<FileState>> {
        let &(first, left) = self.open.get(path)?;
        if alike(left, found) {
            return None;
        }
        // Turns that cancel out, as with an undo, leave nothing to merge with.
        if alike(first, left) {
            self.open.remove(path);
            return None;
        }
        Some(left)
    }

    fn close(&mut self, path: &[u8]) {
        let (before, after) = self.open.remove(path).unwrap_or_default();
        let side =
            |entry: Option<FileState>| entry.map(|entry| Side { path: path.to_vec(), entry });
        self.closed.push(Delta { before: side(before), after: side(after) });
    }

    /// Makes the edit from `found` to `now` in what the earlier turns `left`.
    fn merge(&self, left: FileState, found: &Side, now: &Side) -> Option<FileState> {
        let entries = [left, found.entry, now.entry];
        if entries.iter().any(|entry| entry.file_type() != left.file_type() || entry.is_secret())
            || [found, now].iter().any(|side| self.secrets.has_file(&side.path))
        {
            return None;
        }
        let mode = merge_modes(found.entry.mode, left.mode, now.entry.mode);
        if found.entry.same_content(&left) {
            return Some(FileState { mode, ..now.entry });
        } else if found.entry.same_content(&now.entry) {
            return Some(FileState { mode, ..left });
        }
        let text = |path: &[u8], entry: &FileState| {
            let fits = entry.file_type() == FileType::RegularFile && entry.size <= MAX_SIDE_BYTES;
            fits.then(|| self.contents.read(path, entry))?.filter(|bytes| is_text(bytes))
        };
        let (base, ours) = (text(&found.path, &found.entry)?, text(&found.path, &left)?);
        let theirs = text(&now.path, &now.entry)?;
        let merged = merge(&base, &ours, &theirs, Adjacent::Merge);
        let bytes = merged.is_clean().then_some(merged.text)?;
        // No turn names the result, so the store drops it at a later collection.
        let hash = blake3::hash(&bytes).into();
        let merged =
            FileState { mode, size: bytes.len() as u64, content: Content::Hashed(hash), ..left };
        self.contents.store.put(&hash, &bytes).then_some(merged)
    }

    fn into_sorted(self) -> Vec<Delta> {
        let mut deltas = self.closed;
        deltas.extend(replayable(self.open.into_iter()));
        // The sort is stable, so the changes of one path stay in their order.
        deltas.sort_by(|a, b| a.latest().path.cmp(&b.latest().path));
        deltas
    }
}
