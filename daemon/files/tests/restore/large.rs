//! How large files are kept, and how they come back.

use std::os::unix::fs::MetadataExt;

use cavvy_files::{Content, Force, Limits};

use crate::fixture::{Fixture, lines};
use crate::scene::small_store;
use crate::undo::round_trip;

#[tokio::test]
async fn large_files_come_back_after_any_change() {
    for turn in [
        "echo 1 > a",
        "printf X | dd of=a conv=notrunc",
        "truncate -s 2000 a",
        "rm a; seq 3000 > b",
        "mv b a",
        "mv a c; echo more >> c",
        "echo more >> a; sed -i 1d b",
        "ln a c; rm a; echo 1 > c",
    ] {
        println!("{turn}");
        round_trip("seq 1000 > a; seq 9000 > b", turn).await;
    }
}

#[tokio::test]
async fn a_removed_file_is_kept_by_a_link_and_moved_back() {
    // The cap has no room for a copy.
    let limits = Limits { store_bytes: Some(10_000), ..small_store() };
    let fixture = Fixture::with(limits, "seq 9000 > a; touch -d @1 a");
    let inode = fixture.work.join("a").metadata().unwrap().ino();
    fixture.kept_turn(1, "rm a").await;
    fixture.files.collect().await.unwrap();
    let links = fixture.stored("links").into_iter().map(|link| link.metadata().unwrap().ino());
    assert_eq!((links.collect(), fixture.stored("copies")), (vec![inode], vec![]));
    fixture.undo(1, Force::No).await.unwrap();
    let back = fixture.work.join("a").metadata().unwrap();
    assert_eq!((back.ino(), back.nlink(), back.mtime()), (inode, 1, 1));
    fixture.sh("seq 9000 | cmp - a");
}

#[tokio::test]
async fn an_append_is_kept_as_the_old_length_and_hash() {
    let fixture = Fixture::with(small_store(), "seq 9000 > log");
    let (first, old) = (fixture.tree(), std::fs::read(fixture.work.join("log")).unwrap());
    let outcome = fixture.kept_turn(1, "echo more >> log").await;
    let before = outcome.files[0].before.clone().unwrap();
    assert_eq!(before.content, Content::Hashed(blake3::hash(&old).into()));
    assert_eq!((before.size, outcome.unrestorable), (old.len() as u64, vec![]));
    assert!(fixture.files.usage().await.unwrap().total < 1000);
    fixture.undo_and_redo(first).await;
}

#[tokio::test]
async fn a_file_that_was_opened_and_not_changed_leaves_no_copy() {
    let fixture = Fixture::with(small_store(), "seq 9000 | tee a b");
    let outcome = fixture.turn(": >> a; seq 9000 > b; touch c").await;
    assert_eq!((lines(&outcome), fixture.stored("copies")), (vec!["A c".into()], vec![]));
}

#[tokio::test]
async fn the_versions_of_a_growing_file_share_their_pieces() {
    let fixture = Fixture::new("seq 170000 > log");
    let (first, size) = (fixture.tree(), fixture.work.join("log").metadata().unwrap().len());
    for turn in 1..=8 {
        fixture.kept_turn(turn, "seq 100 >> log").await;
    }
    fixture.files.collect().await.unwrap();
    assert!((size..size + size / 20).contains(&fixture.pack_bytes()), "{}", fixture.pack_bytes());
    for turn in (1..=8).rev() {
        fixture.run(fixture.plan(turn).await, 20 - turn, Force::No, || false).await.unwrap();
    }
    assert!(fixture.tree() == first);
}

#[tokio::test]
async fn a_file_that_was_moved_over_its_equal_goes_back() {
    round_trip("seq 1000 | tee a b", "mv a b").await;
}
