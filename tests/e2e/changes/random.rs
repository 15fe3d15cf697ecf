//! Seeded sequences of file operations in the sandbox, against an independent full scan.
//!
//! `CAVVY_TEST_SEEDS` sets how many seeds each case tries.

use std::fs;

use cavvy_tests::fixture::{Cli, Turn, User, World, assert_mentions};
use rustix::process::Signal;

use super::tree::{PYTHON, Tree};
use super::{freeze, limited, running, seeds};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Mode {
    Direct,
    Staged,
}

cases!(random_turns_are_exact_and_can_be_undone:
    direct_as_root(Mode::Direct, User::Root, ""),
    direct_unprivileged(Mode::Direct, User::Unprivileged, ""),
    direct_with_overflows(Mode::Direct, User::Unprivileged, "max_events = 3"),
    direct_past_the_watch_limit(Mode::Direct, User::Root, "max_watches = 2"),
    staged_as_root(Mode::Staged, User::Root, ""),
    staged_unprivileged(Mode::Staged, User::Unprivileged, ""),
    staged_with_overflows(Mode::Staged, User::Root, "max_events = 3"),
    staged_past_the_watch_limit(Mode::Staged, User::Unprivileged, "max_watches = 2"),
);
fn random_turns_are_exact_and_can_be_undone(mode: Mode, user: User, limits: &str) {
    let world = limited(user, limits);
    let (mut files, mut rescans) = (0, 0);
    for number in seeds(0).map(|seed| seed / 2) {
        let seed = format!("{mode:?} {user:?} {limits} {number}");
        println!("seed {seed}");
        // The daemon's tracker lingers, and so has to follow all this between two turns.
        world.shell("find . -mindepth 1 -delete");
        Tree::after(&world, &[&format!("change:{seed} committed:40")]);
        if number % 2 == 1 {
            world.commit_all();
        }
        let first = Tree::after(&world, &[&format!("change:{seed} uncommitted:8")]);
        for turn in check(&world, mode, &seed, &first) {
            files += turn.files().len();
            rescans += turn.notices("rescan").len();
        }
    }
    assert!(files > 0, "no turn changed anything");
    assert_eq!(rescans > 0, !limits.is_empty(), "there were {rescans} `rescan` notices");
}

/// Runs two random turns from the tree `first`, and takes them back in each way.
fn check(world: &World, mode: Mode, seed: &str, first: &Tree) -> [Turn; 2] {
    let change = |options: &[&str], number: u32| {
        let steps = [&format!("change:{seed} {number}:60"), "scan"];
        let turn = python(world, &steps).args(options).turn().succeeded();
        let tree = Tree::seen_by(&turn);
        (turn, tree)
    };
    let (one, second) = change(if mode == Mode::Staged { &["--staged"] } else { &[] }, 1);
    first.assert_turn(&one, &second);
    let session = one.session();
    let (two, third) = change(&["--session", session], 2);
    second.assert_turn(&two, &third);
    first.assert_net(&world.cavvy(["diff", session]).json().output().exited(0).json(), &third);

    let act = |words: &[&str], from: &Tree, to: &Tree, workdir: &Tree| {
        from.assert_turn(&world.cavvy(words).operands([session]).turn().succeeded(), to);
        Tree::of(world).assert_is(workdir, &format!("the workdir after {words:?}"));
    };
    if mode == Mode::Direct {
        act(&["undo"], &third, &second, &second);
        act(&["undo"], &second, &third, &third);
        act(&["undo", "--turn", "2"], &third, &second, &second);
        act(&["undo", "--turn", "1"], &second, first, first);
    } else {
        act(&["undo"], &third, &second, first);
        let look = python(world, &["scan"]).option("--session", session).turn().succeeded();
        Tree::seen_by(&look).assert_is(&second, "the stage after an undo");
        act(&["undo", "--turn", "3"], &second, &third, first);
        act(&["apply"], first, &third, &third);
        act(&["undo"], &third, first, first);
    }
    [one, two]
}

fn python(world: &World, steps: &[&str]) -> Cli {
    world.cavvy(["exec"]).operands(["--"]).operands(PYTHON).operands(steps)
}

#[test]
fn an_overflow_of_the_kernels_queue_is_announced_and_loses_nothing() {
    let world = World::started(User::Unprivileged);
    Tree::after(&world, &["change:first:40"]);
    let queue = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    let flood = format!("flood:{}", queue.trim().parse::<u64>().unwrap() + 100);
    let cli = world.exec("set -e; echo ready; read go; \"$@\"").operands(["sh"]).operands(PYTHON);
    let (mut live, session) = running(cli.operands(["change:unseen:60"]));

    freeze(&world);
    Tree::after(&world, &[&flood]);
    world.daemon().signal(Signal::CONT);
    let first = Tree::of(&world);
    live.process.send("\n");

    let turn = live.finish().succeeded();
    assert_mentions(&turn.notices("rescan").concat(), &["faster than they could be followed"]);
    assert_eq!(turn.done()["outside"], serde_json::json!(["flood0", "flood1"]));
    first.assert_turn(&turn, &Tree::of(&world));
    world.cavvy(["undo", &session]).turn().succeeded();
    Tree::of(&world).assert_is(&first, "the workdir after the undo");
}
