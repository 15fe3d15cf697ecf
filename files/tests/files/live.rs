//! Changes as they happen, and the lives of recordings and trackers.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use cavvy_files::{Diff, Limits, Scope};

use crate::fixture::{
    ACTIVITY_SETUP, Fixture, PATIENCE, changes, finish, line, lines, next_change, snapshot,
};

#[tokio::test]
async fn each_change_is_relative_to_the_last_one_reported() {
    let fixture = Fixture::new("");
    let mut recording = fixture.begin().await;
    for (script, expected, diff) in [
        (
            "echo hi > f",
            "A f",
            "diff --git a/f b/f\nnew file mode 100644\n--- /dev/null\n+++ b/f\n@@ -0,0 +1 @@\n+hi\n",
        ),
        ("echo ho >> f", "M f", "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1 +1,2 @@\n hi\n+ho\n"),
        ("mv f g", "R f -> g", "diff --git a/f b/g\nrename from f\nrename to g\n"),
        (
            "rm g",
            "D g",
            "diff --git a/g b/g\ndeleted file mode 100644\n--- a/g\n+++ /dev/null\n@@ -1,2 +0,0 @@\n-hi\n-ho\n",
        ),
    ] {
        fixture.sh(script);
        let change = next_change(&mut recording).await;
        assert_eq!((line(&change).as_str(), change.diff), (expected, Diff::Text(diff.into())));
    }
    assert_eq!(finish(recording).await, Default::default());
}

#[tokio::test]
async fn the_activity_counter_moves_with_changes_alone() {
    let fixture = Fixture::new(ACTIVITY_SETUP);
    let recording = fixture.files.begin(&fixture.work, Scope::Default);
    fixture.check_activity(&recording).await;
    let outliving = recording.activity();
    assert_eq!(lines(&finish(recording).await), ["M f"]);
    _ = tokio::time::timeout(PATIENCE, outliving).await.unwrap();
    let failed = fixture.files.begin(&fixture.work.join("missing"), Scope::Default);
    assert!(failed.activity().await.is_err());
}

#[tokio::test]
async fn a_file_that_stays_open_is_reported() {
    let fixture = Fixture::new("");
    let mut recording = fixture.begin().await;
    let _open = fs::File::create(fixture.work.join("log")).unwrap();
    assert_eq!(line(&next_change(&mut recording).await), "A log");
}

#[tokio::test]
async fn a_stalled_recording_holds_up_no_other_and_merges_its_changes() {
    let fixture = Fixture::new("");
    let stalled = fixture.begin().await;
    fixture.sh("echo early > e");
    let mut lively = fixture.begin().await;
    drop(fixture.begin().await);
    for round in 0..10 {
        fixture.sh(&format!("echo {round} >> f"));
        assert_eq!(next_change(&mut lively).await.size, 2 * (round + 1));
    }
    assert_eq!(lines(&finish(lively).await), ["A f"]);
    fixture.sh("echo late > l");
    let outcome = finish(stalled).await;
    assert_eq!(changes(&outcome.late).map(line).collect::<Vec<_>>(), ["A e", "A f", "A l"]);
}

#[tokio::test]
async fn a_burst_survives_cancelled_calls() {
    let fixture = Fixture::new("");
    let (before, mut recording) = (snapshot(&fixture.work), fixture.begin().await);
    let mut writer =
        fixture.command("for n in $(seq 3000); do echo $n > f$n; done").spawn().unwrap();
    let (mut live, deadline) = (Vec::new(), Instant::now() + PATIENCE);
    while live.len() < 1500 {
        assert!(Instant::now() < deadline);
        tokio::select! {
            update = recording.next() => live.push(update.unwrap()),
            () = tokio::task::yield_now() => {}
        }
    }
    assert!(writer.wait().unwrap().success());
    let outcome = finish(recording).await;
    assert_eq!(outcome.files.len(), 3000);
    fixture.verify(&before, &live, &outcome).await;
}

/// Whether any inotify instance of this process watches the folder.
fn is_watched(folder: &Path) -> bool {
    let inode = format!(" ino:{:x} ", folder.metadata().unwrap().ino());
    let mut descriptors = fs::read_dir("/proc/self/fdinfo").unwrap().flatten();
    descriptors.any(|info| fs::read_to_string(info.path()).is_ok_and(|text| text.contains(&inode)))
}

async fn until_unwatched(folder: &Path) {
    let deadline = Instant::now() + PATIENCE;
    while is_watched(folder) {
        assert!(Instant::now() < deadline, "{folder:?} is still watched");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

#[tokio::test]
async fn lingering_is_bounded_in_number_and_time() {
    let mut fixture =
        Fixture::with(Limits { max_lingering: 1, ..Limits::default() }, "mkdir a b c");
    let [a, b, c] = ["a", "b", "c"].map(|name| fixture.work.join(name));
    for folder in [&a, &b] {
        finish(fixture.files.begin(folder, Scope::Default)).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    until_unwatched(&a).await;
    assert!(is_watched(&b));
    fixture.reopen(Limits { linger: Duration::from_millis(10), ..Limits::default() });
    until_unwatched(&b).await;
    finish(fixture.files.begin(&c, Scope::Default)).await;
    until_unwatched(&c).await;
}

#[tokio::test]
async fn a_recording_can_arrive_while_its_tracker_is_ending() {
    let fixture = Fixture::with(Limits { linger: Duration::ZERO, ..Limits::default() }, "");
    for round in 0..30 {
        let recording = fixture.begin().await;
        fs::write(fixture.work.join("f"), round.to_string()).unwrap();
        assert_eq!(finish(recording).await.files.len(), 1);
    }
}
