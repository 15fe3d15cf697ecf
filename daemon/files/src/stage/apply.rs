//! What the real workdir must do to become what the overlay shows.

use std::collections::{BTreeSet, HashSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{as_path, join, prefixes, split};

use super::index::StagedPath;
use super::state::StageState;
use super::{folder, layers};
use crate::class::{Class, Classifier};
use crate::file_state::file;
use crate::restore::Goal;
use crate::rules::{GIT, ScopeRules};
use crate::{ChosenPaths, Error, Extent, FileState};

const DOUBTED: &str = "It was changed in the real folder during the same turn.";
const CLOSED: &str = "The staged folder is closed or too deep, so what it holds cannot be applied.";

pub fn goals(state: &StageState, extent: Extent, chosen: &ChosenPaths) -> Result<Vec<Goal>, Error> {
    let (workdir, upper) = (&state.stage.workdir, folder::layers(&state.stage.dir).upper);
    let lower = beneath::open_root(workdir).map_err(Error::io("open", workdir))?;
    let upper_root = std::fs::File::open(&upper).map_err(Error::io("open", &upper))?;
    let pending: HashSet<_> = state
        .index
        .pending(extent)
        .map(|(path, _)| path)
        .filter(|it| chosen.contains(it))
        .collect();
    let slots: Vec<_> = state.index.iter().collect();
    let created = slots.iter().filter(|(_, slot)| slot.base.is_none() && slot.now.is_some());
    let unresolved = chosen.unresolved(&Vec::from_iter(created.map(|(path, _)| &path[..])));
    let (mut removed, mut needed, mut goals) = (HashSet::new(), HashSet::new(), Vec::new());
    // Whether a folder can go, or is needed, depends on what it holds, so that comes first.
    for (path, slot) in slots.into_iter().rev() {
        let is_needed = needed.contains(&path);
        let is_pending = pending.contains(&path);
        if is_needed || (is_pending && slot.now.is_some()) {
            needed.insert(split(&path).0.to_vec());
        }
        let real = || beneath::open_folder(&lower, &path);
        // A folder that a person removed has to come back for what the stage put in it.
        if !(is_pending || is_needed && real().is_err_and(beneath::is_gone)) {
            continue;
        }
        if slot.now.is_none() {
            // A folder stays if it holds what the stage did not delete: a person's new file, or a generated folder.
            let limit = state.stage.shared.limits.max_files;
            let names = real().and_then(|folder| beneath::list(folder, limit)).unwrap_or_default();
            if slot.base.is_some_and(|base| base.is_folder())
                && names.iter().any(|(name, _)| !removed.contains(&join(&path, name)))
            {
                continue;
            }
            removed.insert(path.clone());
        }
        // Only a file that is replaced can need its base, for a merge.
        if file(slot.now).is_some() {
            state.revive(slot);
        }
        goals.push(Goal {
            source: is_as_seen(upper_root.as_fd(), &path, slot).then(|| upper.join(as_path(&path))),
            conflict: slot.doubted.then_some(DOUBTED).or_else(|| unresolved(&path)),
            ..Goal::new(path, slot.base, slot.now)
        });
    }
    let closed = |path: &Vec<u8>| Goal {
        conflict: Some(CLOSED),
        is_blocked: true,
        ..Goal::new(path.clone(), None, None)
    };
    goals.extend(state.closed.iter().filter(|it| chosen.contains(it)).map(closed));
    goals.reverse();
    Ok(goals)
}

/// Whether the upper file is the one that was reported.
fn is_as_seen(upper: BorrowedFd, path: &[u8], slot: &StagedPath) -> bool {
    let (folder, name) = split(path);
    let status = || beneath::status(beneath::open_folder(upper, folder)?, name);
    slot.now.is_some_and(|now| {
        !now.is_folder() && status().is_ok_and(|status| now.same_status(&FileState::new(&status)))
    })
}

/// Includes in the apply the generated folders into which the stage has moved other files, and returns them.
pub fn admit_moves(state: &mut StageState) -> BTreeSet<Vec<u8>> {
    let pending = |extent| state.index.pending(extent).map(|(path, slot)| (path, *slot));
    let removed = pending(Extent::Ordinary);
    let removed: HashSet<_> =
        removed.filter_map(|(_, slot)| file(slot.base)).map(|it| (it.size, it.mtime)).collect();
    let upper = std::fs::File::open(folder::layers(&state.stage.dir).upper).ok();
    let Some(upper) = upper.filter(|_| !removed.is_empty()) else { return BTreeSet::new() };
    // `mv` copies a folder with its files' times. It renames a file, which the overlay then marks as a copy.
    let has_arrived = |path: &[u8], slot: &StagedPath| {
        let (folder, name) = split(path);
        let is_copy = || {
            beneath::open_folder(&upper, folder)
                .is_ok_and(|folder| layers::is_copy(folder.as_fd(), name))
        };
        file(slot.now).is_some_and(|now| {
            removed.contains(&(now.size, now.mtime)) || (slot.base.is_none() && is_copy())
        })
    };
    let withheld: Vec<_> = pending(Extent::All).filter(|(_, slot)| slot.withheld).collect();
    let arrivals = withheld.iter().filter(|(path, slot)| has_arrived(path, slot));
    let folders =
        arrivals.map(|(path, _)| withheld_folder(&mut state.classifier, &state.rules, path));
    let folders: BTreeSet<_> =
        folders.filter(|folder| split(folder).1 != GIT).map(<[u8]>::to_vec).collect();
    for (path, slot) in &withheld {
        if prefixes(path).any(|it| folders.contains(it)) {
            state.index.set(path, Some(StagedPath { withheld: false, ..*slot }));
        }
    }
    folders
}

/// The outermost generated folder or `.git` above a path.
fn withheld_folder<'a>(
    classifier: &mut Classifier,
    rules: &ScopeRules,
    path: &'a [u8],
) -> &'a [u8] {
    let is_withheld = |folder: &&[u8]| {
        matches!(classifier.folder(rules, folder).class, Class::Generated | Class::Repository)
    };
    prefixes(path).find(is_withheld).unwrap_or(path)
}

/// The folders whose changes are applied only on request.
pub fn withheld(state: &mut StageState) -> Vec<PathBuf> {
    let mut folders = BTreeSet::new();
    for (path, _) in state.index.pending(Extent::All).filter(|(_, slot)| slot.withheld) {
        let folder = withheld_folder(&mut state.classifier, &state.rules, &path);
        folders.insert(as_path(folder).to_owned());
    }
    folders.into_iter().collect()
}
