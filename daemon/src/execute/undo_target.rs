//! Chooses the turn that an undo takes back, from what a session's past turns did.

use cavvy_proto::v1::StopReason;

use crate::journal::{Action, PastTurn};

/// The turn that an undo takes back if it names none.
///
/// That is the latest that has changes to take back, is no undo and is not undone, so repeated undos
/// walk back. A session with a single such turn has nowhere to walk, and its second undo redoes.
pub fn by_default(
    past: &[PastTurn],
    staged: bool,
    has_changes: impl Fn(&PastTurn) -> bool,
) -> Option<PastTurn> {
    if let Some(turn) = unfinished_undo(past) {
        return find(past, turn);
    }
    let History { standing, undone } = History::of(past, staged);
    // What came before a discard is not what the user means.
    let latest = standing.iter().rfind(|it| it.action == Action::Discard || has_changes(it));
    let last_undo = past.iter().rfind(|it| is_undo(it) && it.stop == StopReason::Done);
    // Undoing a turn that changed nothing is no fault.
    let unchanged = standing.iter().rfind(|it| it.action == Action::Run);
    let unchanged = unchanged.filter(|it| last_undo.is_none_or(|undo| undo.turn < it.turn));
    let redo = if let [(_, undo)] = &undone[..] { Some(undo) } else { None };
    latest.or(unchanged).or(redo).copied()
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

/// `past` is in the order of the turns' numbers.
pub fn find(past: &[PastTurn], number: u32) -> Option<PastTurn> {
    past.binary_search_by_key(&number, |it| it.turn).ok().map(|at| past[at])
}

/// Which of a session's turns are in effect, after all its undos. Neither list has an undo as a turn.
#[derive(Default)]
struct History {
    /// In the order in which they took effect.
    standing: Vec<PastTurn>,
    /// Each with the undo that took its changes back.
    undone: Vec<(PastTurn, PastTurn)>,
}

impl History {
    fn of(past: &[PastTurn], staged: bool) -> Self {
        let mut history = Self::default();
        for turn in past {
            match turn.action {
                Action::Undo { .. } if turn.stop == StopReason::Done => {
                    history.take_in(past, *turn, staged);
                }
                Action::Undo { .. } => {}
                Action::Apply | Action::Discard if turn.stop == StopReason::Done => {
                    // The stage is empty now.
                    history.standing.retain(|it| !it.action.is_staged(staged));
                    history.undone.retain(|(it, _)| !it.action.is_staged(staged));
                    history.standing.push(*turn);
                }
                Action::Run | Action::Compact | Action::Apply | Action::Discard => {
                    history.standing.push(*turn);
                }
            }
        }
        history
    }

    fn take_in(&mut self, past: &[PastTurn], undo: PastTurn, staged: bool) {
        let (mut first, mut is_redo) = (undo, true);
        while let Some(number) = undone_by(&first) {
            // An imported session may claim anything.
            let Some(earlier) = find(past, number).filter(|it| it.turn < first.turn) else {
                return;
            };
            (first, is_redo) = (earlier, !is_redo);
        }
        let parts = with_attempts(past, first, staged);
        let was_standing = self.standing.iter().rev().any(|it| it.turn == first.turn);
        self.standing.retain(|it| parts.iter().all(|part| part.turn != it.turn));
        if is_redo {
            self.undone.retain(|(it, _)| it.turn != first.turn);
            self.standing.extend(parts);
        } else if was_standing && with_attempts(past, undo, staged).iter().any(|it| it.changed) {
            self.undone.push((first, undo));
        }
    }
}

/// What the last undo was taking back, if it was cut short and nothing else has run since.
fn unfinished_undo(past: &[PastTurn]) -> Option<u32> {
    let last = past.iter().rfind(|it| {
        matches!(it.action, Action::Run | Action::Discard) || it.changed || it.was_cut_short()
    })?;
    // If it was cut short only after its last change, a later turn completed it with no change.
    let completes = |it: &PastTurn| {
        it.turn > last.turn && it.action == last.action && it.stop == StopReason::Done
    };
    undone_by(last).filter(|_| last.was_cut_short() && !past.iter().any(completes))
}

fn undone_by(turn: &PastTurn) -> Option<u32> {
    if let Action::Undo { turn, .. } = turn.action { Some(turn) } else { None }
}

fn is_undo(turn: &PastTurn) -> bool {
    undone_by(turn).is_some()
}
