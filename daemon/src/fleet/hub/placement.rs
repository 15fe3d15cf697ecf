//! Chooses a runner for a turn. It does no I/O.

use std::time::SystemTime;

use cavvy_link::state::{Binding, RunnerRecord};

use super::record::RunnerRef;
use super::requirements::Requirements;
use super::view::FleetView;
use crate::request::{Reason, Refusal};
use crate::text::sample;

impl Requirements {
    /// The binding to the runner that the turn has to go to, if it cannot choose.
    pub fn fixed_binding<'a>(&'a self, view: &FleetView) -> Option<&'a Binding> {
        let is_free = |Binding { runner, runner_id, .. }: &Binding| {
            let has_left = view.member(runner, runner_id).is_some_and(|record| record.has_left);
            self.can_move && (view.is_lost(runner, runner_id) || (has_left && self.is_stored_whole))
        };
        self.bound.as_ref().filter(|bound| !is_free(bound))
    }

    /// Whether a drain keeps it off a runner that fits. An admin's spares the runner's own sessions.
    fn is_kept_off(&self, record: &RunnerRecord) -> bool {
        let is_own = self.bound.as_ref().is_some_and(|bound| bound.runner_id == record.id);
        record.drains_itself || (record.draining && !is_own)
    }

    /// The candidates that no drain keeps it off.
    pub fn undrained_candidates(&self, view: &FleetView) -> Result<Vec<RunnerRef>, Refusal> {
        let mut all = self.candidates(view)?;
        all.retain(|it| view.member(&it.name, &it.id).is_some_and(|it| !self.is_kept_off(it)));
        Ok(all)
    }

    pub fn waits_for_a_drain(&self, view: &FleetView) -> bool {
        self.undrained_candidates(view).is_ok_and(|all| all.is_empty())
    }

    /// Why it cannot go to this runner, if it cannot.
    fn mismatch(&self, view: &FleetView, name: &str, record: &RunnerRecord) -> Option<Mismatch> {
        let is_lost = view.is_lost(name, &record.id);
        if let Some(bound) = self.fixed_binding(view) {
            return match () {
                () if bound.runner_id != record.id => Some(Mismatch::Name),
                () => is_lost.then_some(Mismatch::Lost),
            };
        }
        let report = record.report.as_ref();
        let has_label = |(key, value)| report.is_some_and(|it| it.labels.get(key) == Some(value));
        let has_harness = report.is_some_and(|report| {
            !report.isolation.is_empty()
                && (self.harness.is_empty() || report.harnesses.contains_key(&self.harness))
        });
        let mismatches = [
            (!self.runner.is_empty() && self.runner != name, Mismatch::Name),
            (!self.labels.iter().all(has_label), Mismatch::Labels),
            (!has_harness, Mismatch::Harness),
            (self.refused_by.contains(&record.id), Mismatch::Refused),
            (is_lost, Mismatch::Lost),
        ];
        mismatches.into_iter().find_map(|(holds, mismatch)| holds.then_some(mismatch))
    }

    /// The runners that it could go to, now or after a drain: those in reach first, and then the least loaded.
    pub fn candidates(&self, view: &FleetView) -> Result<Vec<RunnerRef>, Refusal> {
        let (mut fitting, mut nearest) = (Vec::new(), None);
        let only = self.fixed_binding(view).map(|bound| bound.runner.as_str());
        for (name, record) in view.members().filter(|(name, _)| only.is_none_or(|it| it == *name)) {
            match self.mismatch(view, name, record) {
                Some(mismatch) => nearest = nearest.max(Some(mismatch)),
                None => {
                    let share = (u64::from(view.load(&record.id)) << 20) / capacity(record).max(1);
                    // Ties are broken at random, so that several hubs do not all choose the same.
                    let rank = (view.hub_of(&record.id).is_none(), share, fastrand::u32(..));
                    fitting.push((rank, RunnerRef { name: name.into(), id: record.id.clone() }));
                }
            }
        }
        if fitting.is_empty() {
            return Err(Refusal::new(Reason::NoRunner, self.explain(view, nearest)));
        }
        fitting.sort_unstable_by_key(|(rank, _)| *rank);
        Ok(fitting.into_iter().map(|(_, candidate)| candidate).collect())
    }

    /// The first candidate that has room, after the turns that have waited longer have had theirs.
    pub fn choose(
        &self,
        view: &FleetView,
        since: SystemTime,
        session: &str,
    ) -> Result<Option<RunnerRef>, Refusal> {
        let has_room = |RunnerRef { name, id }: &RunnerRef| {
            let Some(record) = view.member(name, id).filter(|_| view.hub_of(id).is_some()) else {
                return false;
            };
            let free = capacity(record).saturating_sub(view.load(id).into()) as usize;
            let earlier = view.waiting.range(..(since, session.to_owned()));
            let waiting =
                earlier.filter_map(|(_, id)| view.sessions.get(id)?.requirements.as_ref());
            let ahead = waiting.filter(|other| {
                other.mismatch(view, name, record).is_none() && !other.is_kept_off(record)
            });
            ahead.take(free).count() < free
        };
        Ok(self.undrained_candidates(view)?.into_iter().find(has_room))
    }

    fn explain(&self, view: &FleetView, nearest: Option<Mismatch>) -> String {
        if let Some(Binding { runner, runner_id, .. }) = self.fixed_binding(view) {
            return match view.member(runner, runner_id) {
                Some(_) => {
                    format!("the session's runner {runner} is lost; try again once it is back")
                }
                None => format!("the session's runner {runner} was revoked; start a new session"),
            };
        }
        let mut labels: Vec<_> =
            self.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
        labels.sort();
        let cause = match nearest {
            None => {
                return "the hub has no runner; `cavvy token join` prints a token to add one"
                    .into();
            }
            Some(Mismatch::Name) => format!("no runner is called {}", sample(&self.runner)),
            Some(Mismatch::Labels) => {
                format!("no runner fits the labels {}", sample(&labels.join(",")))
            }
            Some(Mismatch::Harness) if self.harness.is_empty() => {
                "no runner that fits has shown that it can build a sandbox".into()
            }
            Some(Mismatch::Harness) => {
                format!("no runner that fits has shown that it can run {}", sample(&self.harness))
            }
            Some(Mismatch::Refused) => "every runner that fits has refused the turn".into(),
            Some(Mismatch::Lost) => "the runners that fit are lost".into(),
        };
        format!("{cause}; `cavvy runners` lists them")
    }
}

/// The more informative of two refusals. A runner that lacks the workdir says less than one that
/// has it and refuses.
pub fn more_informative(earlier: Option<Refusal>, next: Refusal) -> Refusal {
    let weight = |refusal: &Refusal| match refusal.reason {
        Reason::Unreachable => 0,
        Reason::HostForbids => 1,
        Reason::WorkdirNotFound => 2,
        _ => 3,
    };
    earlier.filter(|earlier| weight(earlier) >= weight(&next)).unwrap_or(next)
}

/// Why a runner does not fit. With a later variant it came nearer to fitting.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mismatch {
    Name,
    Labels,
    Harness,
    Refused,
    Lost,
}

fn capacity(record: &RunnerRecord) -> u64 {
    record.report.as_ref().map_or(0, |report| report.capacity.into())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use cavvy_link::state::{Pending, PresenceReport, SessionRecord};
    use cavvy_proto::v1::RunnerReport;

    use super::super::view::{KnownRunner, SessionDigest};
    use super::*;

    /// Each runner's id is its name, and its one label is `at=NAME`.
    fn fleet(runners: &[(&str, u32, i32)]) -> FleetView {
        let mut view = FleetView::new(Duration::from_secs(60));
        for &(name, capacity, load) in runners {
            let report = RunnerReport {
                capacity,
                labels: [("at".into(), name.into())].into(),
                isolation: vec!["root".into()],
                ..Default::default()
            };
            let record =
                RunnerRecord { id: name.into(), report: Some(report), ..Default::default() };
            view.runners.insert(name.into(), KnownRunner { revision: 1, record });
            view.runner_seen(
                "hub",
                PresenceReport { runner_id: name.into(), ..Default::default() },
            );
            view.add_load(name, load);
        }
        view
    }

    fn chosen(requirements: &Requirements, view: &FleetView) -> Result<Option<String>, String> {
        let choice = requirements
            .choose(view, SystemTime::now(), "me")
            .map_err(|refusal| refusal.message)?;
        Ok(choice.map(|candidate| candidate.name))
    }

    #[test]
    fn the_runner_with_the_least_share_in_use_is_chosen_and_a_full_one_never() {
        let view = fleet(&[("a", 2, 1), ("b", 10, 3), ("c", 1, 1)]);
        assert_eq!(chosen(&Requirements::default(), &view), Ok(Some("b".into())));
        assert_eq!(
            chosen(&Requirements { runner: "c".into(), ..Requirements::default() }, &view),
            Ok(None)
        );
    }

    #[test]
    fn an_earlier_turn_keeps_only_the_room_that_it_could_use() {
        let mut view = fleet(&[("a", 1, 0), ("b", 2, 1)]);
        let earlier = SessionRecord {
            wanted_labels: [("at".into(), "a".into())].into(),
            pending: vec![Pending::default()],
            ..Default::default()
        };
        assert_eq!(chosen(&Requirements::default(), &view), Ok(Some("a".into())));
        view.set_session("earlier", 1, Some(SessionDigest::of(&earlier, 1)));
        assert_eq!(chosen(&Requirements::default(), &view), Ok(Some("b".into())));
        assert_eq!(
            chosen(&Requirements { runner: "a".into(), ..Requirements::default() }, &view),
            Ok(None)
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_runner_is_lost_only_by_silence_while_jetstream_answers() {
        let mut view = fleet(&[("a", 1, 0), ("b", 1, 0)]);
        let bound = Binding { runner: "a".into(), runner_id: "a".into(), ..Default::default() };
        let stays = Requirements { bound: Some(bound), ..Requirements::default() };
        let moves = Requirements { can_move: true, ..stays.clone() };
        for is_healthy in [false, true] {
            view.set_healthy(is_healthy);
            tokio::time::advance(Duration::from_secs(61)).await;
            view.hub_alive("hub".into(), String::new());
            view.runner_seen("hub", PresenceReport { runner_id: "b".into(), ..Default::default() });
            assert_eq!(chosen(&stays, &view).is_err(), is_healthy);
            assert_eq!(chosen(&moves, &view), Ok(Some(if is_healthy { "b" } else { "a" }.into())));
        }
    }
}
