//! The store: recovery, format, privacy, deduplication and collection.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use cavvy_files::{Error, Files, Limits, Outcome, Usage};

use crate::fixture::{Fixture, Mode, counts, lines, snapshot};

/// The record in a pack that says which contents a kept file had.
const NOTE_BYTES: u64 = 32;

#[tokio::test]
async fn a_new_daemon_recovers_a_turn_from_its_recovery_point() {
    let mut fixture = Fixture::new(
        "mkdir out; echo out > .gitignore; echo 1 > a; echo 2 > b; echo 3 > c; echo 4 > d",
    );
    fixture.turn("echo earlier >> a; rm d; mkdir e; echo 5 > e/f").await;
    let mut run = fixture.begin(Mode::Turn).await;
    let journalled = serde_json::to_string(&run.recovery_point).unwrap();
    run.sh("echo seen >> a").await;
    run.next_change().await;
    run.sh("mv b z; rm c; echo e > .gitignore; echo 6 > out/f; echo 7 >> e/f").await;
    fixture.crash(&run, Limits::default()).await;
    // A kill may leave half of one more record.
    fixture.sh("for log in ../store.killed/logs/*; do printf '\\77\\0' >> $log; done; touch mine");
    let expected = run.finish().await;
    fixture.files.collect().await.unwrap();
    let outcome = fixture.files.recover(&serde_json::from_str(&journalled).unwrap()).await.unwrap();
    assert_eq!(lines(&outcome), ["M .gitignore", "M a", "D c", "M e/f", "R b -> z"]);
    assert_eq!(counts(&outcome), ["out +1 ~0 -0"]);
    let diffs = |outcome: Outcome| Vec::from_iter(outcome.files.into_iter().map(|it| it.diff));
    assert_eq!(diffs(outcome), diffs(expected));
}

#[tokio::test]
async fn damage_is_an_error_or_a_missing_diff() {
    let mut fixture = Fixture::new("echo one > a");
    let run = fixture.begin(Mode::Turn).await;
    run.sh("echo two > a").await;
    fixture.crash(&run, Limits::default()).await;
    fixture.sh("printf X | dd of=../store.killed/packs/0.pack conv=notrunc");
    assert_eq!(lines(&fixture.files.recover(&run.recovery_point).await.unwrap()), ["M a (limit)"]);
    fixture.sh("sed -i s/work/walk/ ../store.killed/logs/*");
    assert!(matches!(fixture.files.recover(&run.recovery_point).await, Err(Error::BaselineLost)));
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let fixture = Fixture::new("echo 3 > ../store/format");
    let opened = Files::open(&fixture.store, Vec::new(), Limits::default());
    assert!(matches!(opened, Err(Error::Format { found, .. }) if found == "3"));
}

#[tokio::test]
async fn a_turn_that_changes_nothing_stores_nothing() {
    let fixture = Fixture::new("echo key > .env; seq 900000 > big");
    fixture.kept_turn(1, "cat .env big > /dev/null; mkdir t; rmdir t").await;
    fixture.sh(r#"test "$(find ../store -type f)" = ../store/format"#);
    assert_eq!(fixture.files.usage().await.unwrap(), Usage::default());
}

#[tokio::test]
async fn contents_are_private_and_stored_once() {
    let mut fixture = Fixture::new("echo same > a; echo same > b; seq 900000 > big");
    fixture.turn("echo same > c; rm a; : > big").await;
    fixture.reopen(Limits::default());
    fixture.turn("rm b").await;
    assert_eq!(fixture.pack_bytes(), 5 + 2 * NOTE_BYTES);
    let private = [
        fixture.store.clone(),
        fixture.stored("packs").remove(0),
        fixture.stored("copies").remove(0),
    ];
    assert_eq!(private.map(|path| path.metadata().unwrap().mode() & 0o777), [0o700, 0o600, 0o600]);
}

#[tokio::test]
async fn collection_frees_the_old_and_spares_what_is_in_use() {
    let mut fixture = Fixture::new("echo old contents > a; echo kept > b");
    let old = fixture.begin(Mode::Turn).await;
    old.sh("rm a").await;
    fixture.crash(&old, Limits { keep: Duration::ZERO, ..Limits::default() }).await;
    let (before, run) = (snapshot(&fixture.work), fixture.begin(Mode::Turn).await);
    run.sh("rm b").await;
    run.recording.activity().await.unwrap();
    fixture.files.collect().await.unwrap();
    assert_eq!(fixture.pack_bytes(), 5 + NOTE_BYTES);
    assert!(matches!(fixture.files.recover(&old.recovery_point).await, Err(Error::BaselineLost)));
    fixture.verify(&before, &[], &run.finish().await).await;
}

#[tokio::test]
async fn pruning_drops_what_only_an_unused_record_names() {
    let mut fixture = Fixture::new("echo cut short > a; echo kept > b; echo running > c");
    fixture.kept_turn(1, "rm b").await;
    let old = fixture.begin(Mode::Turn).await;
    old.sh("rm a").await;
    fixture.crash(&old, Limits::default()).await;
    let (before, run) = (snapshot(&fixture.work), fixture.begin(Mode::Turn).await);
    run.sh("rm c").await;
    fixture.files.collect().await.unwrap();
    assert_eq!(fixture.pack_bytes(), 10 + 5 + 8 + 3 * NOTE_BYTES);
    fixture.files.prune().await.unwrap();
    assert_eq!(fixture.pack_bytes(), 5 + 8 + 2 * NOTE_BYTES);
    assert!(matches!(fixture.files.recover(&old.recovery_point).await, Err(Error::BaselineLost)));
    fixture.verify(&before, &[], &run.finish().await).await;
}

#[tokio::test]
async fn usage_counts_shared_contents_for_each_session_and_once_in_all() {
    let limits = Limits { file_bytes: 20_000, ..Limits::default() };
    let setup =
        "printf %010000d 1 | tee a b; printf %030000d 2 > copied; printf %050000d 3 > linked";
    let fixture = Fixture::with(limits, setup);
    fixture.kept_turn(1, "rm a linked; : > copied").await;
    fixture.files.keep("other", 1, &mut fixture.turn("rm b").await).await.unwrap();
    let Usage { total, sessions } = fixture.files.usage().await.unwrap();
    assert_eq!([total, sessions["s"], sessions["other"]].map(|bytes| bytes / 2000), [45, 45, 5]);
    fixture.files.forget("s").await.unwrap();
    fixture.files.prune().await.unwrap();
    let Usage { total, sessions } = fixture.files.usage().await.unwrap();
    assert_eq!((total / 2000, sessions.len()), (5, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_store_stays_under_the_cap_and_loses_nothing_to_collection() {
    let limits = Limits { store_bytes: Some(400_000), ..Limits::default() };
    let fixture = Fixture::with(limits, "echo kept > k");
    for round in 0..60 {
        let (before, run) = (snapshot(&fixture.work), fixture.begin(Mode::Turn).await);
        let files = fixture.files.clone();
        let collection = tokio::spawn(async move { files.collect().await });
        run.sh(&format!("printf %020000d {round} > f")).await;
        let outcome = run.finish().await;
        fixture.verify(&before, &[], &outcome).await;
        collection.await.unwrap().unwrap();
        fixture.keep(round, outcome).await;
        fixture.files.forget("s").await.unwrap();
    }
    assert!(fixture.pack_bytes() <= 400_000);
    assert_eq!(lines(&fixture.checked(Mode::Turn, "rm k").await), ["D k"]);
}
