//! Policies and approvals on the real runtimes.

mod asks;
mod calls;
mod holding;
mod labels;
mod phases;
mod results;

use cavvy_tests::fixture::{Cli, Live, Turn, World};
use serde_json::Value;

/// What happens to something that a policy matches. Each is also the word that makes it match.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Case {
    Approve,
    Refuse,
    Deny,
    Timeout,
}

impl Case {
    const ALL: [Self; 4] = [Self::Approve, Self::Refuse, Self::Deny, Self::Timeout];

    fn marker(self) -> String {
        format!("[Denied by policy: because of {self:?}]")
    }

    /// The verdicts that a turn with one such case has.
    fn verdicts(self) -> &'static [&'static str] {
        match self {
            Self::Approve => &["approved"],
            Self::Refuse => &["refused"],
            Self::Deny => &[],
            Self::Timeout => &["expired"],
        }
    }
}

/// A policy for each phase and case, which matches `PHASE-CASE`.
fn every_case(phases: &[&str]) -> String {
    let policy = |phase: &str, case: Case| {
        let action = match case {
            Case::Approve | Case::Refuse => "action = 'ask'",
            Case::Deny => "action = 'deny'",
            Case::Timeout => "action = 'ask'\ntimeout = '1s'",
        };
        format!(
            "[[policy]]\nname = '{phase}_{case:?}'\non = ['{phase}']\nmatches = '{phase}-{case:?}'\nreason = 'because of {case:?}'\n{action}\n"
        )
    };
    phases.iter().flat_map(|phase| Case::ALL.map(|case| policy(phase, case))).collect()
}

pub fn with_policy(world: &World, cli: Cli, policy: &str) -> Cli {
    cli.option("--policy", world.write("../policy.toml", policy))
}

pub fn waiting(cli: Cli) -> Live {
    cli.option("--on-ask", "wait").live()
}

/// Answers the next ask with `approve` or `deny` and any flags, from another client.
#[track_caller]
pub fn answer(world: &World, live: &mut Live, words: &str) -> Value {
    let approval = live.next("approval");
    world.cavvy(words.split(' ')).args([approval["id"].as_str().unwrap()]).output().exited(0);
    approval
}

pub fn verdicts(turn: &Turn) -> Vec<&str> {
    turn.all("approval_resolved").iter().map(|event| event["verdict"].as_str().unwrap()).collect()
}

/// Runs a turn that meets one case, and checks its ask.
#[track_caller]
fn meet(world: &World, cli: Cli, phase: &str, case: Case) -> Turn {
    let mut live = waiting(cli);
    let approval = match case {
        Case::Approve => Some(answer(world, &mut live, "approve")),
        Case::Refuse => Some(answer(world, &mut live, "deny")),
        Case::Deny | Case::Timeout => None,
    };
    if let Some(approval) = approval {
        assert_eq!(
            (&approval["phase"], &approval["policy"]),
            (&phase.into(), &format!("{phase}_{case:?}").into())
        );
        assert!(
            approval["preview"].as_str().unwrap().contains(&format!("{phase}-{case:?}")),
            "{approval}"
        );
    }
    let turn = live.finish();
    assert_eq!(verdicts(&turn), case.verdicts(), "{}", turn.output.report());
    turn
}
