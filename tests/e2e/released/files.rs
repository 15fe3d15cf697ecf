//! Kept turns, stages, and turns that a crash cut short.

use cavvy_tests::fixture::User;
use cavvy_tests::model::Reply;
use cavvy_tests::released::{Machine, Session};

use super::{assert_remembers, changes, upgraded};

/// Runs a command on the session, and asserts the files that it leaves.
#[track_caller]
fn check(machine: &Machine, name: &str, words: &str, session: &Session, expected: &str) {
    machine.cavvy(name, words).args([&session.id]).turn().succeeded();
    assert_eq!(machine.listing(name), expected, "after `{words}`");
    assert_eq!(machine.shell(name, "cat build/earlier"), "build/earlier\n");
}

cases!(the_last_turn_is_undone_and_redone:
    in_git("git", User::Unprivileged),
    in_git_as_root("git", User::Root),
    outside_git("plain", User::Unprivileged),
    an_undo("undone", User::Unprivileged),
    an_apply("applied", User::Unprivileged),
);
fn the_last_turn_is_undone_and_redone(name: &str, user: User) {
    for (machine, session) in upgraded(name, user) {
        assert_ne!(session.before, session.after);
        machine.json(&format!("undo {} --dry-run", session.id));
        assert_eq!(machine.listing(name), session.after);
        check(&machine, name, "undo", &session, &session.before);
        check(&machine, name, "undo", &session, &session.after);
    }
}

cases!(the_patch_gives_the_tree: in_git("git"), outside_git("plain"), staged("staged"));
fn the_patch_gives_the_tree(name: &str) {
    for (machine, session) in upgraded(name, User::Unprivileged) {
        let patch = machine.cavvy(name, &format!("diff {}", session.id)).output().exited(0);
        machine.world.write("../patch", patch.stdout);
        if name != "staged" {
            check(&machine, name, "undo", &session, &session.before);
        }
        // A release may have no diff for a large file.
        machine.shell(name, "git apply --exclude=large ../patch");
        let small = |listing: &str| {
            Vec::from_iter(listing.lines().filter(|it| !it.contains("./large")).map(String::from))
        };
        assert_eq!(small(&machine.listing(name)), small(&session.after));
    }
}

cases!(a_new_turn_adds_to_a_released_one: in_git("git"), outside_git("plain"));
fn a_new_turn_adds_to_a_released_one(name: &str) {
    for (machine, session) in upgraded(name, User::Unprivileged) {
        let exec = machine.exec(name, "echo four >> src/edited; rm large");
        let turn = exec.option("--session", &session.id).turn().succeeded();
        assert_eq!(turn.files(), ["deleted large", "modified src/edited"]);
        let patch = machine.cavvy(name, &format!("diff {}", session.id)).output().exited(0).out();
        assert!(patch.contains(" one\n two\n+three\n+four\n"), "the turns are not one diff");
        check(&machine, name, "undo --turn 2", &session, &session.after);
        check(&machine, name, "undo --turn 1", &session, &session.before);
    }
}

cases!(a_later_edit_is_a_conflict: undo("plain", "undo"), apply("staged", "apply"));
fn a_later_edit_is_a_conflict(name: &str, verb: &str) {
    for (machine, session) in upgraded(name, User::Unprivileged) {
        machine.shell(name, "echo mine >> src/edited");
        let listing = machine.listing(name);
        let cli = machine.cavvy(name, &format!("{verb} {}", session.id));
        cli.refused("CONFLICT").mentions(&["src/edited"]);
        assert_eq!(machine.listing(name), listing);
    }
}

as_both_users!(a_stage_is_applied_and_undone);
fn a_stage_is_applied_and_undone(user: User) {
    for (machine, session) in upgraded("staged", user) {
        machine.json(&format!("apply {} --dry-run", session.id));
        assert_eq!(machine.listing("staged"), session.before);
        check(&machine, "staged", "apply", &session, &session.after);
        check(&machine, "staged", "undo", &session, &session.before);
    }
}

#[test]
fn a_stage_takes_another_turn() {
    for (machine, session) in upgraded("staged", User::Unprivileged) {
        let script = "cat build/output; ls redone; test ! -e gone; test ! -e old; echo 1 > later";
        let exec = machine.exec("staged", script).option("--session", &session.id);
        let turn = exec.turn().succeeded();
        assert_eq!(turn.joined("output", "data"), "output\nsecond\n");
        assert_eq!(turn.files(), ["created later"]);
        assert_eq!(machine.listing("staged"), session.before);

        machine.cavvy("staged", &format!("apply {}", session.id)).turn().succeeded();
        assert_eq!(machine.shell("staged", "cat later; rm later"), "1\n");
        assert_eq!(machine.listing("staged"), session.after);
    }
}

#[test]
fn a_stage_is_dropped_only_by_a_discard() {
    for (machine, session) in upgraded("staged", User::Unprivileged) {
        let remove = || machine.cavvy("staged", &format!("rm {}", session.id)).output();
        remove().exited(2);
        check(&machine, "staged", "discard", &session, &session.before);
        assert_eq!(machine.json(&format!("apply {} --dry-run", session.id)).len(), 0);
        remove().exited(0);
    }
}

/// Asserts that the first turn has ended, with the changes of the `whole` one but for `large`.
#[track_caller]
fn assert_recovered(machine: &Machine, session: &Session, whole: &str) {
    let turn = machine.cavvy(".", &format!("log {}", session.id)).turn().ended("interrupted", 0);
    let mut expected = changes(&machine.record().sessions[whole].diff);
    expected.retain(|change| !change.contains("large"));
    assert_eq!(changes(turn.done()["files"].as_array().unwrap()), expected);
}

#[test]
fn an_interrupted_turn_is_ended_undone_and_resumed() {
    for (machine, session) in upgraded("interrupted", User::Unprivileged) {
        assert_recovered(&machine, &session, "git");
        // The unpacked files are newer than the crash, so they could be a person's edits.
        check(&machine, "interrupted", "undo --force", &session, &session.before);
        machine.world.model.script([Reply::text("I am back.")]);
        machine.cavvy("interrupted", &format!("resume {} Back?", session.id)).turn().succeeded();
        assert_remembers(&machine.world.model.last_request());
    }
}

#[test]
fn an_interrupted_staged_turn_is_ended_and_applied() {
    for (machine, session) in upgraded("interrupted-staged", User::Unprivileged) {
        assert_recovered(&machine, &session, "plain");
        assert_eq!(machine.listing("interrupted-staged"), session.before);
        // The unpacked files are newer than the turn's start, so they could be a person's edits.
        check(&machine, "interrupted-staged", "apply --force", &session, &session.after);
    }
}
