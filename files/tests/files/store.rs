//! The store: recovery, format, privacy, deduplication, the cap and collection.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use cavvy_files::{Error, Files, Limits, Scope};

use crate::fixture::{Fixture, codes, finish, line, lines, next_change, skipped, snapshot};

#[tokio::test]
async fn a_new_daemon_recovers_a_turn_from_its_bookmark() {
    let mut fixture = Fixture::new(
        "mkdir out; echo out > .gitignore; echo 1 > a; echo 2 > b; echo 3 > c; echo 4 > d",
    );
    fixture.turn("echo earlier >> a; rm d; mkdir e; echo 5 > e/f").await;
    let (mut recording, bookmark, _) = fixture.start(Scope::Default).await;
    let journalled = serde_json::to_string(&bookmark).unwrap();
    fixture.sh("echo seen >> a");
    next_change(&mut recording).await;
    // The copy holds what a kill would leave: only what has been written, and half of one more record.
    fixture.sh(
        "cp -a ../store ../killed; for log in ../killed/logs/*; do printf '\\77\\0' >> $log; done",
    );
    fixture.sh("mv b z; rm c; echo e > .gitignore; echo 6 > out/f; echo 7 >> e/f");
    let expected = finish(recording).await;
    fixture.files =
        Files::open(&fixture.base.join("killed"), Vec::new(), Limits::default()).unwrap();
    fixture.files.collect().await.unwrap();
    let outcome = fixture.files.recover(&serde_json::from_str(&journalled).unwrap()).await.unwrap();
    assert_eq!(lines(&outcome), ["M .gitignore", "M a", "D c", "M e/f", "R b -> z"]);
    assert_eq!(skipped(&outcome), ["out"]);
    assert!(
        outcome
            .files
            .iter()
            .map(|change| &change.diff)
            .eq(expected.files.iter().map(|change| &change.diff))
    );
}

#[tokio::test]
async fn damage_is_an_error_or_a_missing_diff() {
    let mut fixture = Fixture::new("echo one > a");
    let (_, bookmark, _) = fixture.start(Scope::Default).await;
    fixture.sh("printf X | dd of=../store/packs/0.pack conv=notrunc; echo two > a");
    fixture.reopen(Limits::default());
    assert_eq!(lines(&fixture.files.recover(&bookmark).await.unwrap()), ["M a (limit)"]);
    fixture.sh("sed -i s/work/walk/ ../store/logs/*");
    assert!(matches!(fixture.files.recover(&bookmark).await, Err(Error::BaselineLost)));
}

#[tokio::test]
async fn a_newer_format_is_refused() {
    let fixture = Fixture::new("echo 2 > ../store/format");
    let opened = Files::open(&fixture.base.join("store"), Vec::new(), Limits::default());
    assert!(matches!(opened, Err(Error::Format { found, .. }) if found == "2"));
}

#[tokio::test]
async fn contents_are_private_and_stored_once() {
    let mut fixture = Fixture::new("echo same > a; echo same > b");
    fixture.turn("echo same > c").await;
    fixture.reopen(Limits::default());
    fixture.turn("").await;
    assert_eq!(fixture.pack_bytes(), 5);
    let mode = |path: &str| fixture.base.join(path).metadata().unwrap().mode() & 0o777;
    assert_eq!((mode("store"), mode("store/packs/0.pack")), (0o700, 0o600));
}

#[tokio::test]
async fn a_full_store_still_lists_every_change() {
    let fixture = Fixture::with(Limits { store_bytes: 4000, ..Limits::default() }, "");
    let outcome = fixture.turn("seq 2000 > big; echo x > small").await;
    assert_eq!(
        (lines(&outcome).join(", ").as_str(), codes(&outcome.late)),
        ("A big (limit), A small", vec!["store_full"])
    );
    let outcome = fixture.turn("rm big").await;
    assert_eq!(
        (line(&outcome.files[0]).as_str(), outcome.files[0].restorable, fixture.pack_bytes()),
        ("D big (limit)", false, 2)
    );
}

#[tokio::test]
async fn collection_frees_the_old_and_spares_what_is_in_use() {
    let mut fixture = Fixture::new("echo old contents > a; echo kept > b");
    let (_, old, _) = fixture.start(Scope::Default).await;
    fixture.reopen(Limits { keep: Duration::ZERO, ..Limits::default() });
    fixture.sh("echo new > a");
    let (before, recording) = (snapshot(&fixture.work), fixture.begin().await);
    fixture.files.collect().await.unwrap();
    assert_eq!(fixture.pack_bytes(), 9);
    assert!(matches!(fixture.files.recover(&old).await, Err(Error::BaselineLost)));
    fixture.sh("rm a b");
    fixture.verify(&before, &[], &finish(recording).await).await;
}

#[tokio::test]
async fn the_oldest_turns_make_room() {
    let mut fixture = Fixture::new("");
    let mut bookmarks = Vec::new();
    for round in 0..4 {
        fixture.sh(&format!("printf '%010000d' {round} > f; sleep 0.02"));
        bookmarks.push(fixture.start(Scope::Default).await.1);
        fixture.reopen(Limits::default());
    }
    fixture.reopen(Limits { store_bytes: 32_000, ..Limits::default() });
    fixture.files.collect().await.unwrap();
    assert_eq!(fixture.pack_bytes(), 20_000);
    assert!(matches!(fixture.files.recover(&bookmarks[1]).await, Err(Error::BaselineLost)));
    assert_eq!(lines(&fixture.files.recover(&bookmarks[2]).await.unwrap()), ["M f"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_tracker_stays_under_the_cap_and_loses_nothing_to_collection() {
    let fixture =
        Fixture::with(Limits { store_bytes: 400_000, ..Limits::default() }, "echo kept > k");
    for round in 0..60 {
        let (before, recording) = (snapshot(&fixture.work), fixture.begin().await);
        let files = fixture.files.clone();
        let collection = tokio::spawn(async move { files.collect().await });
        fs::write(fixture.work.join("f"), format!("{round:020000}")).unwrap();
        fixture.verify(&before, &[], &finish(recording).await).await;
        collection.await.unwrap().unwrap();
    }
    assert!(fixture.pack_bytes() <= 400_000);
    assert_eq!(lines(&fixture.checked_turn("rm k").await), ["D k"]);
}
