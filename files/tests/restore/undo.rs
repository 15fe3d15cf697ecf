//! What undo restores, refuses and leaves.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use cavvy_files::{Error, Files, Force, Limits, Restored, Root, Scope};
use rustix::fs::{Mode, OFlags};

use crate::fixture::{Fixture, finish};
use crate::scene::{after, left, small_store, steps};

/// Undoes a turn and then the undo, and returns the first plan.
async fn round_trip(setup: &str, turn: &str) -> Vec<String> {
    let fixture = Fixture::with(small_store(), setup);
    let first = fixture.tree();
    fixture.kept_turn(1, turn).await;
    let (second, plan) = (fixture.tree(), steps(&fixture.plan(1).await));
    assert_eq!(fixture.tree(), second);
    for (turn, tree) in [(1, first), (2, second)] {
        assert_eq!(fixture.undo(turn, Force::No).await.unwrap(), Restored::default());
        assert_eq!(fixture.tree(), tree);
    }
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
    let mut recording = fixture.begin().await;
    fixture.sh("rm d/a");
    crate::fixture::next_change(&mut recording).await;
    fixture.sh("chmod 0 b d");
    fixture.files.keep("s", 1, &finish(recording).await).await.unwrap();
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
    assert!(matches!(plan.run(Force::No, || false).await, Err(Error::Conflict { .. })));
    fixture.sh("grep 2 a; echo 2 > b");
    let b = fixture.work.join("b");
    let run = fixture.plan(1).await.run(Force::No, move || fs::write(&b, "4\n").is_err());
    assert_eq!(left(&run.await.unwrap()), ["b"]);
    fixture.sh("grep 1 a; grep 4 b; test $(ls -A | wc -l) = 2");
}

#[tokio::test]
async fn force_spares_what_could_not_be_brought_back() {
    forced(
        "echo 1 | tee big f pipe",
        "echo 2 > big; rm f pipe; mkdir -p f/node_modules n/node_modules; touch f/x f/node_modules/m",
        "seq 1000 > big; mkfifo pipe; touch n/node_modules/m",
        &["Modified!? big", "Created!? f", "Deleted f/x", "Modified!? pipe"],
        &["big", "f", "pipe"],
    )
    .await
    .sh("seq 1000 | cmp - big; test -p pipe; ls f/node_modules/m n/node_modules/m");
}

#[tokio::test]
async fn what_cannot_come_back_keeps_its_remains() {
    let fixture = Fixture::with(small_store(), "echo first > a; seq 1000 > big; seq 2000 > gone");
    fixture.kept_turn(1, "echo 2 > a; mv big new; echo more >> new; rm gone; touch x").await;
    fixture.sh("sed -i s/first/worst/ ../store/packs/0.pack");
    let restored = fixture.plan(1).await.run(Force::No, || false).await.unwrap();
    assert_eq!(left(&restored), ["a", "big", "gone", "new"]);
    fixture.sh("grep 2 a; grep more new; test ! -e x");
}

#[tokio::test]
async fn nothing_is_written_through_a_link() {
    let setup =
        "mkdir d ../out; echo 1 | tee a b d/f; echo safe > ../out/f; seq 999 | tee big ../out/big";
    let intact = "grep safe ../out/f; test $(stat -c %a ../out/big) = 600; test ! -L d; grep 1 d/f";
    let fixture = Fixture::with(small_store(), setup);
    let first = fixture.tree();
    let turn = "rm -r a b d; ln -s ../out d; ln -s ../out/f a; ln ../out/f b; ln -f ../out/big big";
    fixture.kept_turn(1, &format!("{turn}; chmod 600 big")).await;
    fixture.undo(1, Force::No).await.unwrap();
    assert_eq!(fixture.tree(), first);
    fixture.sh(intact);

    let later = "rmdir d; ln -s ../out d; chmod 600 ../out/big";
    let fixture = forced(setup, "rm d/f", later, &["Deleted! d", "Created d/f"], &[]).await;
    fixture.sh(intact);
    fixture.sh("ln -s work ../alias");
    assert!(fixture.files.plan_undo("s", 1, Root::Path(fixture.base.join("alias"))).await.is_err());
}

#[tokio::test]
async fn hidden_paths_and_untracked_repositories_are_not_touched() {
    let mut fixture = Fixture::new("mkdir -p .git d; echo 1 | tee .git/HEAD d/a b");
    fixture.kept_turn(1, "rm -r .git d/a b").await;
    let hidden = vec![fixture.work.join("d")];
    fixture.files = Files::open(&fixture.base.join("store"), hidden, Limits::default()).unwrap();
    assert_eq!(left(&fixture.undo(1, Force::Yes).await.unwrap()), ["d/a"]);
    fixture.sh("test ! -e .git; test ! -e d/a; grep 1 b; mkdir .git; echo 1 > .git/HEAD");

    let (recording, ..) = fixture.start(Scope::All).await;
    fixture.sh("rm -r .git");
    fixture.files.keep("s", 3, &finish(recording).await).await.unwrap();
    fixture.undo(3, Force::No).await.unwrap();
    fixture.sh("grep 1 .git/HEAD");
}

#[tokio::test]
async fn restored_files_are_new_and_never_setuid() {
    let fixture =
        Fixture::with(small_store(), "echo 1 > a; seq 999 > b; chmod 6755 a b; touch -d @1 a b");
    fixture.kept_turn(1, "rm a; mv b c").await;
    fixture.undo(1, Force::No).await.unwrap();
    fixture.sh("test $(find a b -perm 755 -mmin -10 | wc -l) = 2");
    assert!(fixture.plan(1).await.steps().is_empty());
}

#[tokio::test]
async fn what_a_kill_leaves_is_cleared_by_the_next_run() {
    let fixture = Fixture::with(small_store(), "mkdir d; echo 1 > a; seq 999 > d/big");
    let first = fixture.tree();
    fixture.kept_turn(1, "echo 2 > a; mv d/big b; rmdir d; mkdir n").await;
    assert!(fixture.plan(1).await.run(Force::No, after(0)).await.unwrap().stopped);
    let (draft, parked) = (tag("a"), tag("d/big"));
    fixture.sh(&format!(
        "touch .cavvy-draft-{draft} n/.cavvy-draft-{draft}; mv b .cavvy-moving-{parked}"
    ));
    assert_eq!(steps(&fixture.plan(1).await), ["Modified a", "Created d/big"]);
    fixture.undo(1, Force::No).await.unwrap();
    assert_eq!(fixture.tree(), first);
}

#[tokio::test]
async fn an_overlay_in_another_namespace_is_restored() {
    let fixture =
        Fixture::new("mkdir d ../upper ../spare ../merged; echo 1 | tee a d/b; ln -s a l");
    fixture.kept_turn(1, "echo 2 > a; rm -r d l; mkdir n; echo 3 > n/c").await;
    let second = fixture.tree();
    let script = "cd ..; exec unshare -Urm sh -ec '
        mount -t overlay -o userxattr,lowerdir=work,upperdir=upper,workdir=spare none merged
        cd merged; echo mounted; read -r _ || :
        grep -q 1 a; grep -q 1 d/b; test -L l; test $(ls -A | wc -l) = 3'";
    let mut command = fixture.command(script);
    let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(holder.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let root = rustix::fs::open(format!("/proc/{}/cwd", holder.id()), OFlags::PATH, Mode::empty());
    let plan = fixture.files.plan_undo("s", 1, Root::Open(root.unwrap())).await.unwrap();
    assert_eq!(plan.run(Force::No, || false).await.unwrap(), Restored::default());
    assert!(holder.wait().unwrap().success());
    assert_eq!(fixture.tree(), second);
    fixture.sh("chmod -R u+rwx ../spare");
}

#[tokio::test]
async fn the_last_copy_of_a_file_is_never_removed() {
    let setup = "mkdir data; seq 1000 > data/set; echo data/ > .gitignore";
    let fixture = Fixture::with(small_store(), setup);
    fixture.kept_turn(1, "mv data dataset").await;
    assert!(matches!(fixture.undo(1, Force::No).await, Err(Error::Conflict { .. })));
    assert_eq!(left(&fixture.undo(1, Force::Yes).await.unwrap()), ["dataset/set"]);
    fixture.sh("seq 1000 | cmp - dataset/set");
}
