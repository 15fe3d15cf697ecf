//! Finished turns, kept for a session's diff and for undo.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::PathBuf;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::as_path;
use rustix::fs::{CWD, FileType};

use crate::class::Class;
use crate::diff::MAX_SIDE_BYTES;
use crate::file_state::alike;
use crate::merge::{Adjacent, is_text, merge, merge_modes};
use crate::place::PathResolver;
use crate::recorder::rescue_name;
use crate::restore::Goal;
use crate::store::Store;
use crate::store::log::Log;
use crate::store::turns::TurnEdit;
use crate::{Content, Error, FileState, Files, Outcome, Restore, RestoreRoot, off_thread};

const CONTESTED: &str = "Someone else changed it during the turn too.";

/// The logs from which a stored turn could be recovered again. Dropping it deletes them, so hold it until the
/// turn's end is in the journal.
#[derive(Default)]
pub struct RecoveryLogs(#[expect(dead_code, reason = "dropping a log removes it")] Vec<Log>);

impl Files {
    /// Takes a finished turn's net changes out of its outcome, and stores them. What they name is then safe from
    /// collection as far as there is room. `session` is a short alphanumeric id.
    ///
    /// If that turn is kept already, they are added to it, unless a recovery has only found them again.
    pub async fn keep(
        &self,
        session: &str,
        turn: u32,
        outcome: &mut Outcome,
    ) -> Result<RecoveryLogs, Error> {
        let (shared, session) = (self.shared(), session.to_owned());
        let (mut edits, mut logs) =
            (std::mem::take(&mut outcome.edits), std::mem::take(&mut outcome.logs));
        let keep = move || {
            let store = &shared.store;
            let numbers = Vec::from_iter(logs.iter().map(Log::number));
            if !edits.is_empty() && !store.has_kept_log(&session, turn, &numbers) {
                if let Ok(earlier) = store.kept_turn(&session, turn) {
                    edits = compose(store, [earlier, edits], Gaps::Contest);
                }
                store.keep_turn(&session, turn, &numbers, &edits).or_else(|error| match error {
                    Error::Io { cause, .. } if cause.kind() == ErrorKind::StorageFull => {
                        logs.iter().for_each(Log::empty);
                        store.keep_turn(&session, turn, &numbers, &edits)
                    }
                    error => Err(error),
                })?;
            }
            logs.iter_mut().for_each(|log| log.outlasts = false);
            if store.is_overfull() {
                store.collect().unwrap_or_else(|error| tracing::warn!(%error));
            }
            Ok(RecoveryLogs(logs))
        };
        off_thread(keep).await
    }

    /// Drops all of a session's kept turns. The next collection removes their contents.
    pub async fn forget(&self, session: &str) -> Result<(), Error> {
        let (shared, session) = (self.shared(), session.to_owned());
        off_thread(move || shared.store.forget_turns(&session)).await
    }

    /// Compares the folder as it is now with what taking these turns back as one needs. It only reads.
    ///
    /// `below` is the real folder under a stage, which still has the files that the stage has not changed.
    pub async fn plan_undo(
        &self,
        session: &str,
        turns: &[u32],
        root: RestoreRoot,
        below: Option<PathBuf>,
    ) -> Result<Restore, Error> {
        let (shared, session, turns) = (self.shared(), session.to_owned(), turns.to_vec());
        off_thread(move || {
            let (store, _lease) = (&shared.store, shared.store.transient_lease());
            let kept = turns.iter().map(|turn| store.kept_turn(&session, *turn));
            let mut kept = kept.collect::<Result<Vec<_>, _>>()?;
            let edits =
                if kept.len() == 1 { kept.remove(0) } else { compose(store, kept, Gaps::Merge) };
            let (edits, staying): (Vec<_>, Vec<_>) =
                edits.into_iter().partition(|edit| edit.undone);
            let reverse = |edit: TurnEdit| {
                let [wanted, expected] =
                    [edit.before, edit.after].map(|side| side.map(|it| store.resolve(it)));
                let is_lacking = wanted.is_some_and(|it| !it.is_folder() && !store.has(&it));
                let source = below
                    .as_ref()
                    .filter(|_| is_lacking)
                    .map(|below| below.join(as_path(&edit.path)));
                let has_it = |source: &PathBuf| {
                    let found = beneath::status(CWD, source.as_os_str().as_encoded_bytes());
                    found.is_ok_and(|found| {
                        wanted.is_some_and(|it| it.same_version(&FileState::new(&found)))
                    })
                };
                Goal {
                    source: source.filter(has_it),
                    conflict: edit.contested.then_some(CONTESTED),
                    attributes: edit.attributes,
                    keeps_time: edit.class != Class::Ordinary,
                    ..Goal::new(edit.path, expected, wanted)
                }
            };
            let resolver = PathResolver::open(shared.clone(), root)?;
            let workdir = below.clone().unwrap_or_else(|| resolver.path().into());
            let mut restore =
                Restore::new(resolver, Some(&workdir), edits.into_iter().map(reverse))?;
            restore.leave_out(&staying);
            Ok(restore)
        })
        .await
    }

    /// Whether an undo of the turn would take anything back, or `None` if it is not kept. It blocks.
    pub fn can_undo_any(&self, session: &str, turn: u32) -> Option<bool> {
        self.shared.store.has_undone_edit(session, turn)
    }

    pub fn has_turn(&self, session: &str, turn: u32) -> bool {
        self.shared.store.has_turn(session, turn)
    }
}

/// What a sum of turns makes of someone else's edit between two of them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Gaps {
    /// The path is a conflict.
    Contest,
    /// If it can, the edit counts as made before the first turn, so that an undo leaves it.
    Merge,
}

/// The sum of turns that followed each other.
pub(crate) fn compose(
    store: &Store,
    turns: impl IntoIterator<Item = Vec<TurnEdit>>,
    gaps: Gaps,
) -> Vec<TurnEdit> {
    let mut sum = BTreeMap::<Vec<u8>, TurnEdit>::new();
    for edit in turns.into_iter().flatten() {
        let Some(first) = sum.get_mut(&edit.path) else {
            sum.insert(edit.path.clone(), edit);
            continue;
        };
        let [left, found] = [first.after, edit.before].map(|side| side.map(|it| store.resolve(it)));
        let follows =
            alike(left, found) || left.zip(found).is_some_and(|(a, b)| a.same_version(&b));
        if !follows && gaps == Gaps::Merge && !first.contested && !edit.contested {
            let before = first.before.map(|it| store.resolve(it));
            let is_unchanged = alike(before, left).then_some(found);
            if let Some(before) =
                is_unchanged.or_else(|| merged(store, [left?, found?, before?]).map(Some))
            {
                *first = TurnEdit { before, undone: first.undone || edit.undone, ..edit };
                continue;
            }
        }
        first.contested |= edit.contested || !follows;
        (first.after, first.undone) = (edit.after, first.undone || edit.undone);
        let Some(found) = found.filter(|it| !it.is_folder() && store.has(it)) else { continue };
        if !follows {
            let mut names = (0..).map(|earlier| rescue_name(&edit.path, earlier));
            let name = names.find(|name| !sum.contains_key(name)).unwrap_or_default();
            let theirs = TurnEdit::new(name.clone(), Some(found), None);
            sum.insert(
                name,
                TurnEdit { class: Class::Ignored, attributes: edit.attributes, ..theirs },
            );
        } else if let Some(before) = first.before.as_mut().filter(|it| store.is_start_only(it)) {
            // The file had only grown, so the later copy begins with the earlier contents.
            // With its own status it would be taken for the start-only entry again.
            (before.content, before.ctime) = (found.content, found.ctime);
        }
    }
    sum.into_values().filter(|edit| edit.before.or(edit.after).is_some()).collect()
}

/// Merges two edits of a base, and puts the result in the store until its next collection.
fn merged(store: &Store, states: [FileState; 3]) -> Option<FileState> {
    let [base, ours, theirs] = states.map(|state| {
        let fits = state.file_type() == FileType::RegularFile && state.size <= MAX_SIDE_BYTES;
        fits.then(|| store.contents(&state))?.filter(|bytes| is_text(bytes))
    });
    let merged = merge(&base?, &ours?, &theirs?, Adjacent::Conflict);
    let (hash, [base, ours, theirs]) = (blake3::hash(&merged.text).into(), states);
    (merged.is_clean() && store.put(&hash, &merged.text)).then(|| FileState {
        mode: merge_modes(base.mode, ours.mode, theirs.mode),
        size: merged.text.len() as u64,
        content: Content::Hashed(hash),
        ..FileState::default()
    })
}
