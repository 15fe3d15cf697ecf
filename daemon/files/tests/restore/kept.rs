//! Kept turns: their sum, their loss, and their hold on the store.

use std::time::Duration;

use cavvy_files::{Diff, Error, Extent, Force, Limits};

use crate::fixture::{Fixture, Mode, line};
use crate::scene::{small_store, steps};

#[tokio::test]
async fn turns_add_up_to_net_changes() {
    let mut fixture = Fixture::new("echo 1 > a; echo 2 > b; echo 3 > c");
    fixture.kept_turn(1, "echo x >> a; mv b m; echo t > t; rm c").await;
    fixture.kept_turn(3, "echo y >> a; mv m z; rm t; echo 3 > d").await;
    fixture.reopen(Limits::default());
    let net = fixture.files.net("s", &[1, 3], Extent::All, Vec::new()).await.unwrap();
    assert_eq!(net.iter().map(line).collect::<Vec<_>>(), ["M a", "R c -> d", "R b -> z"]);
    assert!(matches!(&net[0].diff, Diff::Text(text) if text.ends_with(" 1\n+x\n+y\n")));
}

#[tokio::test]
async fn missing_damaged_and_forgotten_turns_are_not_kept() {
    let fixture = Fixture::new("");
    for turn in 1..=3 {
        fixture.kept_turn(turn, "echo more >> a").await;
    }
    fixture.files.keep("other", 1, &mut fixture.turn("touch b").await).await.unwrap();
    fixture.sh("cd ../store/turns/s; : > 2.turn; printf X | dd of=3.turn bs=1 seek=3 conv=notrunc");
    for lost in 2..=4 {
        let net = fixture.files.net("s", &[1, lost], Extent::All, Vec::new()).await;
        assert!(matches!(net, Err(Error::NotKept { turn, .. }) if turn == lost));
    }
    for _ in 0..2 {
        fixture.files.forget("s").await.unwrap();
    }
    assert!(matches!(
        fixture.files.net("s", &[1], Extent::All, Vec::new()).await,
        Err(Error::NotKept { .. })
    ));
    for session in ["", "..", "../turns"] {
        assert!(fixture.files.forget(session).await.is_err());
    }
    assert_eq!(fixture.files.net("other", &[1], Extent::All, Vec::new()).await.unwrap().len(), 1);
}

#[tokio::test]
async fn kept_contents_outlast_expiry_until_they_are_forgotten() {
    let mut fixture = Fixture::new("echo old > a");
    fixture.kept_turn(1, "echo new > a").await;
    fixture.reopen(Limits { keep: Duration::ZERO, ..Limits::default() });
    fixture.files.collect().await.unwrap();
    fixture.undo(1, Force::No).await.unwrap();
    fixture.sh("grep old a");
    fixture.files.forget("s").await.unwrap();
    fixture.files.collect().await.unwrap();
    assert_eq!(fixture.pack_bytes(), 0);
}

#[tokio::test]
async fn the_oldest_turns_lose_their_contents_first() {
    let mut fixture = Fixture::new("for n in 1 2 3; do printf %010000d $n > $n; done");
    for turn in 1..=3 {
        fixture.kept_turn(turn, &format!("rm {turn}")).await;
        fixture.sh(&format!("touch -d @{turn} ../store/turns/s/{turn}.turn"));
    }
    fixture.reopen(Limits { store_bytes: Some(25_000), keep: Duration::ZERO, ..Limits::default() });
    fixture.files.collect().await.unwrap();
    assert_eq!(fixture.files.take_evicted(), [("s".into(), 1)]);
    assert_eq!(fixture.files.take_evicted(), []);
    for (turn, step) in [(1, "Created? 1"), (2, "Created 2"), (3, "Created 3")] {
        assert_eq!(steps(&fixture.plan(turn).await), [step]);
    }
}

#[tokio::test]
async fn a_turn_of_version_1_is_still_undone() {
    let mut fixture = Fixture::new("echo old > a; echo gone > b");
    let first = fixture.tree();
    let outcome = fixture.kept_turn(1, "echo new > a; rm b; echo made > c").await;
    let edits = outcome
        .files
        .iter()
        .map(|it| (it.path.as_os_str().as_encoded_bytes(), it.before.clone(), it.after.clone()));
    let mut record = postcard::to_extend(&edits.collect::<Vec<_>>(), vec![1]).unwrap();
    record.extend(blake3::hash(&record).as_bytes());
    std::fs::write(fixture.store.join("turns/s/1.turn"), record).unwrap();
    fixture.sh("cd ../store; echo 1 > format; rmdir copies links");
    fixture.reopen(Limits::default());
    fixture.files.collect().await.unwrap();
    fixture.undo_and_redo(first).await;
    fixture.sh("grep -x 2 ../store/format");
}

#[tokio::test]
async fn a_turn_and_its_undo_add_up_to_nothing() {
    for script in [
        "chmod +x small big",
        "mv big moved",
        "mv big small",
        "echo more >> big",
        "echo 1 > big",
        "rm big",
    ] {
        let fixture = Fixture::with(small_store(), "echo 1 > small; seq 9000 > big");
        fixture.kept_turn(1, script).await;
        fixture.undo(1, Force::No).await.unwrap();
        let net = fixture.files.net("s", &[1, 2], Extent::All, Vec::new()).await.unwrap();
        assert_eq!(net, [], "{script}");
    }
}

#[tokio::test]
async fn a_turn_that_was_kept_just_before_a_crash_is_not_added_to_itself() {
    let mut fixture = Fixture::new("echo 1 > a; echo 1 > b");
    let first = fixture.tree();
    let run = fixture.begin(Mode::Turn).await;
    run.sh("echo 2 > a; rm b; echo 2 > c").await;
    let recovery_point = run.recovery_point.clone();
    // A crash keeps the recovery logs from being dropped, and so from being removed.
    let recovery_logs = fixture.files.keep("s", 1, &mut run.finish().await).await.unwrap();
    fixture.kill(Limits::default());
    drop(recovery_logs);
    fixture.keep(1, fixture.files.recover(&recovery_point).await.unwrap()).await;
    assert_eq!(steps(&fixture.plan(1).await), ["Modified a", "Created b", "Deleted c"]);
    fixture.undo_and_redo(first).await;
}
