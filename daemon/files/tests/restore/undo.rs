//! What undo restores, refuses and leaves.

use std::fs;

use cavvy_files::{Error, Files, Force, Limits, RestoreRoot, Restored, Scope};

use crate::agent::Agent;
use crate::fixture::{Fixture, Mode, Run, exempting, finish, keeping, names, sh};
use crate::scene::{after, left, small_store, steps};

/// Undoes a turn and then the undo, and returns the first plan.
pub async fn round_trip(setup: &str, turn: &str) -> Vec<String> {
    let fixture = Fixture::with(small_store(), setup);
    let first = fixture.tree();
    fixture.kept_turn(1, turn).await;
    let (second, plan) = (fixture.tree(), steps(&fixture.plan(1).await));
    assert_eq!(fixture.tree(), second);
    fixture.undo_and_redo(first).await;
    fixture.sh("chmod -R u+w .");
    plan
}

/// Checks that an undo is refused without force, then forces it.
async fn forced(setup: &str, turn: &str, later: &str, plan: &[&str], stays: &[&str]) -> Fixture {
    let fixture = Fixture::with(small_store(), setup);
    fixture.kept_turn(1, turn).await;
    fixture.sh(later);
    let tree = fixture.tree();
    assert_eq!(steps(&fixture.plan(1).await), plan);
    assert!(matches!(fixture.undo(1, Force::No).await, Err(Error::Conflict { .. })));
    assert_eq!(fixture.tree(), tree);
    assert_eq!(left(&fixture.undo(1, Force::Yes).await.unwrap()), stays);
    fixture
}

fn tag(subject: &str) -> String {
    blake3::hash(subject.as_bytes()).to_hex()[..24].to_owned()
}

#[tokio::test]
async fn contents_modes_links_and_folders_come_back() {
    let plan = round_trip(
        "echo 1 > a; echo 2 > b; ln -s a l; mkdir -p d e/f; chmod 750 e; echo 3 > d/x; echo 4 > g",
        "echo 5 > a; chmod 700 b; ln -sf b l; rm -r d e g; echo 6 > d; mkdir -p g/h; echo 7 > g/i",
    );
    let files =
        ["Modified a", "Modified b", "Deleted d", "Created d/x", "Created g", "Deleted g/i"];
    assert_eq!(plan.await, [&files[..], &["Modified l"]].concat());
    let plan = round_trip("mkdir gone kept same", "rmdir gone; chmod 700 kept; mkdir new");
    assert_eq!(plan.await, [""; 0]);
}

#[tokio::test]
async fn large_files_move_back() {
    for turn in [
        "mv a x; mv b a; mv x b",
        "mv a x; mkdir a; mv x a/a",
        "mv a small",
        "cp a x; rm a",
        "chmod 600 a; mv b x; chmod 700 x",
    ] {
        round_trip("seq 1000 > a; seq 2000 > b; echo 1 > small", turn).await;
    }
}

#[tokio::test]
async fn a_file_too_large_to_hash_moves_back() {
    let fixture = Fixture::with(small_store(), "fallocate -l 1025M a; stat -c %i a > ../inode");
    fixture.kept_turn(1, "mv a b").await;
    assert_eq!(fixture.undo(1, Force::No).await.unwrap(), Restored::default());
    fixture.sh("stat -c %i a | cmp - ../inode; test ! -e b");
    assert!(fixture.plan(1).await.steps().is_empty());
}

#[tokio::test]
async fn read_only_files_and_folders_are_restored() {
    round_trip(
        "mkdir -p d/e; echo 1 > d/e/a; echo 2 > d/b; chmod -R a-w .",
        "chmod -R u+w .; echo 3 > d/e/a; rm d/b; mkdir -p n/m; echo 4 > n/m/c; chmod -R a-w .",
    )
    .await;
    let fixture = Fixture::new("mkdir d; echo 1 > d/a; echo 2 > b");
    let first = fixture.tree();
    fixture.kept_turn(1, "rm d/a; chmod 0 b d").await;
    assert_eq!(fixture.undo(1, Force::No).await.unwrap(), Restored::default());
    assert_eq!(fixture.tree(), first);
}

#[tokio::test]
async fn later_changes_need_force_which_can_be_undone() {
    let fixture = forced(
        "echo 1 | tee a b c d",
        "echo 2 | tee a b d n; rm c",
        "echo mine | tee a c n; rm b",
        &["Modified! a", "Created! b", "Modified! c", "Modified d", "Deleted! n"],
        &[],
    )
    .await;
    fixture.sh("test $(cat a b c d | tr -d '\n') = 1111; test ! -e n");
    fixture.undo(2, Force::No).await.unwrap();
    fixture.sh("test $(cat a c d n | tr -d '\n') = minemine2mine; test ! -e b");
}

#[tokio::test]
async fn changes_after_the_plan_and_during_the_run_are_not_lost() {
    let fixture = Fixture::new("echo 1 | tee a b");
    fixture.kept_turn(1, "echo 2 | tee a b").await;
    let plan = fixture.plan(1).await;
    fixture.sh("echo 3 > b");
    assert!(matches!(fixture.run(plan, 2, Force::No, || false).await, Err(Error::Conflict { .. })));
    fixture.sh("grep 2 a; echo 2 > b");
    let b = fixture.work.join("b");
    let run =
        fixture.run(fixture.plan(1).await, 2, Force::No, move || fs::write(&b, "4\n").is_err());
    assert_eq!(left(&run.await.unwrap()), ["b"]);
    fixture.sh("grep 1 a; grep 4 b; test $(ls -A | wc -l) = 2");
}

#[tokio::test]
async fn force_keeps_what_it_replaces_and_spares_what_it_cannot_keep() {
    let fixture = forced(
        "echo 1 | tee big f g pipe",
        "echo 2 > big; rm f g pipe; mkdir -p f/node_modules g n/node_modules; touch f/x f/node_modules/m",
        "seq 1000 > big; mkfifo pipe; touch g/mine n/node_modules/m",
        &["Modified! big", "Created f", "Deleted f/node_modules/m", "Deleted f/x", "Created!? g", "Modified! pipe"],
        &["g"],
    )
    .await;
    fixture.sh("grep -x 1 f; test $(cat big) = 1; grep -x 1 pipe; ls g/mine n/node_modules/m");
    fixture.undo(2, Force::No).await.unwrap();
    fixture.sh("seq 1000 | cmp - big; ls f/node_modules/m");
}

#[tokio::test]
async fn what_cannot_come_back_needs_force_and_keeps_its_remains() {
    let fixture = Fixture::with(small_store(), "echo first > a; seq 1000 > big; seq 2000 > gone");
    let run = fixture.start_turn(exempting(&["big", "gone"])).await;
    run.sh("echo 2 > a; mv big new; echo more >> new; rm gone; touch x").await;
    let outcome = fixture.keep(1, run.finish().await).await;
    assert_eq!(names(&outcome.unrestorable), ["big", "gone"]);
    fixture.sh("sed -i s/first/worst/ ../store/packs/0.pack");
    let tree = fixture.tree();
    assert!(matches!(fixture.undo(1, Force::No).await, Err(Error::Conflict { .. })));
    assert_eq!(fixture.tree(), tree);
    let restored = fixture.undo(1, Force::Yes).await.unwrap();
    assert_eq!(left(&restored), ["a", "big", "gone", "new"]);
    fixture.sh("grep 2 a; grep more new; test ! -e x");
}

#[tokio::test]
async fn nothing_is_written_through_a_link() {
    let setup =
        "mkdir d ../out; echo 1 | tee a b d/f; echo safe > ../out/f; seq 999 | tee big ../out/big
         chmod 600 ../out/big; ln ../out/f x; ln ../out/big y";
    let intact = "grep safe ../out/f; test $(stat -c %a ../out/big) = 600; test ! -L d; grep 1 d/f";
    let fixture = Fixture::with(small_store(), setup);
    let first = fixture.tree();
    let turn = "rm -r a b d; ln -s ../out d; ln -s ../out/f a; mv x b; mv y big";
    fixture.kept_turn(1, turn).await;
    fixture.undo(1, Force::No).await.unwrap();
    assert_eq!(fixture.tree(), first);
    fixture.sh(intact);

    let later = "rmdir d; ln -s ../out d";
    let fixture = forced(setup, "rm d/f", later, &["Deleted! d", "Created d/f"], &[]).await;
    fixture.sh(intact);
    fixture.sh("ln -s work ../alias");
    assert!(
        fixture
            .files
            .plan_undo("s", &[1], RestoreRoot::Path(fixture.base.join("alias")), None)
            .await
            .is_err()
    );
}

#[tokio::test]
async fn hidden_paths_are_not_touched() {
    let mut fixture = Fixture::new("mkdir d; echo 1 | tee d/a b");
    fixture.kept_turn(1, "rm d/a b").await;
    let hidden = vec![fixture.work.join("d")];
    fixture.files = Files::open(&fixture.store, hidden, Limits::default()).unwrap();
    assert_eq!(left(&fixture.undo(1, Force::Yes).await.unwrap()), ["d/a"]);
    fixture.sh("test ! -e d/a; grep 1 b");
}

#[tokio::test]
async fn what_someone_else_wrote_during_the_turn_is_not_lost() {
    let fixture = Fixture::new("echo 1 | tee a b");
    let mut run = fixture.begin(Mode::Turn).await;
    run.sh("echo agent > a").await;
    run.next_change().await;
    fixture.sh("echo mine | tee a b");
    run.sh("echo again > a").await;
    fixture.keep(1, run.finish().await).await;
    assert_eq!(steps(&fixture.plan(1).await), ["Modified! a", "Created a.outside-1"]);
    fixture.undo(1, Force::Yes).await.unwrap();
    fixture.sh(r#"test "$(cat a a.outside-1 b | xargs)" = "1 mine mine""#);
}

#[tokio::test]
async fn restored_files_are_never_setuid_and_only_small_ones_are_new() {
    let fixture =
        Fixture::with(small_store(), "echo 1 > a; seq 999 > b; chmod 6755 a b; touch -d @1 a b");
    fixture.kept_turn(1, "rm a; mv b c").await;
    fixture.undo(1, Force::No).await.unwrap();
    fixture.sh("test $(find a b -perm 755 | wc -l) = 2");
    fixture.sh("test $(find a b -mmin -10) = a");
    assert!(fixture.plan(1).await.steps().is_empty());
}

#[tokio::test]
async fn what_a_kill_leaves_is_cleared_by_the_next_run() {
    let fixture = Fixture::with(small_store(), "mkdir d; echo 1 > a; seq 999 > d/big");
    let first = fixture.tree();
    fixture.kept_turn(1, "echo 2 > a; mv d/big b; rmdir d; mkdir n").await;
    assert!(fixture.run(fixture.plan(1).await, 2, Force::No, after(0)).await.unwrap().stopped);
    let (draft, parked) = (tag("a"), tag("d/big"));
    fixture.sh(&format!(
        "touch .cavvy-draft-{draft} n/.cavvy-draft-{draft}; mv b .cavvy-moving-{parked}"
    ));
    assert_eq!(steps(&fixture.plan(1).await), ["Modified a", "Created d/big"]);
    fixture.undo(1, Force::No).await.unwrap();
    assert_eq!(fixture.tree(), first);
}

#[tokio::test]
async fn the_drafts_of_a_killed_restore_go_even_if_their_paths_never_changed() {
    let mut fixture = Fixture::new("echo 1 > a; ln -s a link");
    fixture.kept_turn(1, "echo 2 > a; ln -sf b link").await;
    let run =
        Run::of(fixture.files.begin_restore(&fixture.work, Scope::Default), &fixture.work).await;
    // Each draft is made, and then finds that its place has been taken.
    let work = fixture.work.clone();
    let interfere = move || {
        sh(&work, "echo mine > a; ln -sf mine link");
        false
    };
    let restored =
        fixture.plan(1).await.run(Force::No, run.recording.recorder().unwrap(), interfere);
    assert_eq!(left(&restored.await.unwrap()), ["a", "link"]);
    fixture.crash(&run, Limits::default()).await;
    let (file, link) = (tag("a"), tag("link"));
    fixture.sh(&format!("echo 1 > .cavvy-draft-{file}; ln -s a .cavvy-draft-{link}"));
    assert!(!fixture.files.recover(&run.recovery_point).await.unwrap().has_changes());
    fixture.sh(r#"test "$(ls -A | xargs)" = "a link"; grep -q mine a"#);
}

#[tokio::test]
async fn the_draft_of_a_killed_turns_copy_goes_but_not_a_file_of_the_agents() {
    let mut fixture = Fixture::new("echo 1 | tee a > b; ln a ../a; ln b ../b");
    let run = fixture.begin(Mode::Turn).await;
    let (left, own) = (tag("a"), tag("b"));
    run.sh(&format!("echo 2 | tee a > b; echo own > .cavvy-draft-{own}")).await;
    fixture.crash(&run, Limits::default()).await;
    fixture.sh(&format!("echo 1 > .cavvy-draft-{left}"));
    fixture.files.recover(&run.recovery_point).await.unwrap();
    fixture.sh(&format!(r#"test "$(echo .cavvy-*)" = .cavvy-draft-{own}"#));
}

#[tokio::test]
async fn an_overlay_in_another_namespace_is_restored() {
    let fixture = Fixture::new("mkdir d; echo 1 | tee a d/b; ln -s a l");
    fixture.kept_turn(1, "echo 2 > a; rm -r d l; mkdir n; echo 3 > n/c").await;
    let second = fixture.tree();
    let stage = fixture.files.stage(&fixture.base.join("stage"), &fixture.work);
    let agent = Agent::start(&fixture.work, Some(stage.prepare().await.unwrap()), None).await;
    let mut recording = stage.begin(keeping(Scope::Default));
    let recorder = recording.ready().await.unwrap();
    let plan = fixture
        .files
        .plan_undo("s", &[1], RestoreRoot::Open(agent.open().await), None)
        .await
        .unwrap();
    assert_eq!(plan.run(Force::No, recorder, || false).await.unwrap(), Restored::default());
    agent.sh("grep -q 1 a; grep -q 1 d/b; test -L l; test $(ls -A | wc -l) = 3").await;
    agent.stop().await;
    finish(recording).await;
    assert_eq!(fixture.tree(), second);
    stage.clear().await.unwrap();
}

#[tokio::test]
async fn the_last_copy_of_a_file_is_never_removed() {
    let setup = "mkdir data; seq 1000 > data/set; echo data/ > .gitignore";
    let fixture = Fixture::with(small_store(), setup);
    fixture.kept_turn(1, "mv data dataset").await;
    assert_eq!(fixture.undo(1, Force::No).await.unwrap(), Restored::default());
    fixture.sh("seq 1000 | cmp - data/set; test ! -e dataset");
}
