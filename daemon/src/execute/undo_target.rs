//! Chooses the turns that an undo takes back, from what a session's past turns did.

use cavvy_proto::v1::StopReason;

use crate::journal::{Action, PastTurn};

/// The turn that an undo takes back if it names none: the latest that has changes to take back. That
/// may be an undo, so a second undo redoes.
pub fn by_default(past: &[PastTurn], has_changes: impl Fn(&PastTurn) -> bool) -> Option<PastTurn> {
    // What came before a discard is not what the user means.
    let last = past.iter().rfind(|it| {
        it.action == Action::Discard
            || (it.was_cut_short() && !it.action.uses_runtime())
            || has_changes(it)
    });
    // Undoing a turn that changed nothing is no fault.
    let last = last.or_else(|| past.iter().rfind(|it| it.action == Action::Run))?;
    let Some(unfinished) = undone_by(last).filter(|_| last.was_cut_short()) else {
        return Some(*last);
    };
    // If it was cut short only after its last change, a later turn completed it with no change.
    let completes = |it: &&PastTurn| {
        it.turn > last.turn && it.action == last.action && it.stop == StopReason::Done
    };
    past.iter().find(completes).copied().or_else(|| find(past, unfinished))
}

/// The turn that last made `target`'s changes: itself, or the undo of its undo, which has the saved
/// contents now.
pub fn redone(past: &[PastTurn], mut target: PastTurn) -> PastTurn {
    let undo_of = |undone: &PastTurn| {
        let undoes = |it: &&PastTurn| undone_by(it) == Some(undone.turn);
        past.iter().filter(undoes).rfind(|it| it.changed && it.stop == StopReason::Done)
    };
    while let Some(redo) = undo_of(&target).and_then(undo_of) {
        target = *redo;
    }
    target
}

/// The unfinished attempts at the same undo or apply that came just before `target`, and then
/// `target`.
pub fn with_attempts(past: &[PastTurn], target: PastTurn, staged: bool) -> Vec<PastTurn> {
    if target.action.uses_runtime() {
        return vec![target];
    }
    // A turn in the stage may come between two attempts at an apply.
    let is_in_same_place =
        |it: &&PastTurn| it.action.is_staged(staged) == target.action.is_staged(staged);
    let is_attempt = |it: &&PastTurn| it.action == target.action && it.stop != StopReason::Done;
    let earlier = past.iter().rev().filter(|it| it.turn < target.turn && it.changed);
    let mut turns: Vec<_> =
        earlier.filter(is_in_same_place).take_while(is_attempt).copied().collect();
    turns.reverse();
    turns.push(target);
    turns
}

/// The turns after `to` that changed the session's own files, which are the stage's if it is `staged`. What a rebase
/// brought in is the user's, and stays.
///
/// If the stage has lost changes since, so that taking these back would not give the files of that time, the error is
/// the turn that dropped them.
pub fn after(past: &[PastTurn], to: u32, staged: bool) -> Result<Vec<PastTurn>, u32> {
    let is_own = |it: &&PastTurn| it.changed && it.action.is_staged(staged) == staged;
    let mut later = &past[past.partition_point(|it| it.turn <= to)..];
    let in_workdir = later.iter().rfind(|it| staged && it.changed && !it.action.is_staged(staged));
    // An undo of an undo of an apply has brought the changes back.
    let undos = std::iter::successors(in_workdir.copied(), |it| {
        find(past, undone_by(it).filter(|turn| *turn < it.turn)?)
    });
    if let Some(undo) = in_workdir.filter(|_| undos.count().is_multiple_of(2)) {
        return Err(undo.turn);
    }
    if let Some(at) = later.iter().rposition(|it| it.action == Action::Discard) {
        let before =
            past.iter().rev().skip(later.len()).take_while(|it| it.action != Action::Discard);
        let mut before =
            before.take_while(|it| !(it.action == Action::Apply && it.stop == StopReason::Done));
        if before.any(|it| is_own(&it))
            || later[..at].iter().any(|it| it.changed && it.action == Action::Apply)
        {
            return Err(later[at].turn);
        }
        later = &later[at..];
    }
    Ok(later.iter().filter(is_own).filter(|it| it.action != Action::Rebase).copied().collect())
}

/// The last turn after `to` by which a stage may have lost changes, and the turns that tell what its files were
/// at the end of `to`.
pub fn dropped_since(past: &[PastTurn], to: u32) -> Option<(u32, Vec<u32>)> {
    let (earlier, later) = past.split_at(past.partition_point(|it| it.turn <= to));
    let dropped = later.iter().rfind(|it| match it.action {
        Action::Discard => true,
        Action::Apply => it.stop == StopReason::Denied,
        Action::Undo { staged, .. } => it.changed && !staged,
        Action::Run | Action::Compact | Action::Rewind { .. } | Action::Rebase => false,
    })?;
    let discard = earlier.iter().rfind(|it| it.action == Action::Discard).map_or(0, |it| it.turn);
    let counts = |it: &&PastTurn| it.changed && (it.turn > discard || !it.action.is_staged(true));
    Some((dropped.turn, earlier.iter().filter(counts).map(|it| it.turn).collect()))
}

/// The turns that may have written already what `action` is to write. `target` is the turn that an undo takes back.
pub fn attempts(past: &[PastTurn], action: Action, target: u32, staged: bool) -> Vec<u32> {
    let mut turns = Vec::new();
    for it in past.iter().filter(|it| it.turn > target && it.changed) {
        let is_done = it.stop == StopReason::Done;
        match (action, it.action) {
            (Action::Apply | Action::Rebase, Action::Apply) if !is_done => turns.push(it.turn),
            (Action::Undo { .. }, other) if other == action => turns.push(it.turn),
            (Action::Undo { .. }, Action::Rewind { to, .. })
                if action.is_staged(staged) == staged =>
            {
                if to < target {
                    turns.push(it.turn);
                } else if is_done {
                    turns.retain(|turn| *turn <= to);
                }
            }
            _ => {}
        }
    }
    turns
}

/// `past` is in the order of the turns' numbers.
pub fn find(past: &[PastTurn], number: u32) -> Option<PastTurn> {
    past.binary_search_by_key(&number, |it| it.turn).ok().map(|at| past[at])
}

fn undone_by(turn: &PastTurn) -> Option<u32> {
    if let Action::Undo { turn, .. } = turn.action { Some(turn) } else { None }
}
