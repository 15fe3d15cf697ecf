//! Changes as they happen, and the lives of recordings and trackers.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use cavvy_files::{Diff, Limits, Scope};

use crate::agent::exchange;
use crate::fixture::{
    ACTIVITY_SETUP, Fixture, MODES, Mode, PATIENCE, changes, finish, is_blank, line, lines,
    snapshot,
};

#[tokio::test]
async fn each_change_is_relative_to_the_last_one_reported() {
    for mode in MODES {
        let fixture = Fixture::new("");
        let mut run = fixture.begin(mode).await;
        for (script, expected, diff) in [
            (
                "echo hi > f",
                "A f",
                "diff --git a/f b/f\nnew file mode 100644\n--- /dev/null\n+++ b/f\n@@ -0,0 +1 @@\n+hi\n",
            ),
            (
                "echo ho >> f",
                "M f",
                "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1 +1,2 @@\n hi\n+ho\n",
            ),
            ("mv f g", "R f -> g", "diff --git a/f b/g\nrename from f\nrename to g\n"),
            (
                "rm g",
                "D g",
                "diff --git a/g b/g\ndeleted file mode 100644\n--- a/g\n+++ /dev/null\n@@ -1,2 +0,0 @@\n-hi\n-ho\n",
            ),
        ] {
            run.sh(script).await;
            let change = run.next_change().await;
            assert_eq!((line(&change).as_str(), change.diff), (expected, Diff::Text(diff.into())));
        }
        assert!(is_blank(&run.finish().await));
    }
}

#[tokio::test]
async fn the_activity_counter_moves_with_changes_alone() {
    for mode in MODES {
        let fixture = Fixture::new(ACTIVITY_SETUP);
        let run = fixture.begin(mode).await;
        run.check_activity().await;
        let outliving = run.recording.activity();
        assert_eq!(lines(&run.finish().await), ["M f"]);
        _ = tokio::time::timeout(PATIENCE, outliving).await.unwrap();
        let failed = fixture.recording(mode, &fixture.work.join("missing"), Scope::Default);
        assert!(failed.activity().await.is_err());
    }
}

#[tokio::test]
async fn a_file_that_stays_open_is_reported() {
    let fixture = Fixture::new("");
    let mut runs = [fixture.begin(Mode::Turn).await, fixture.begin(Mode::Watch).await];
    let script = "exec 3> log; read -r _; echo; read -r _";
    let mut writer = runs[0].agent.as_ref().unwrap().spawn(script).await;
    exchange(&mut writer, "").await;
    for run in &mut runs {
        assert_eq!(line(&run.next_change().await), "A log");
    }
}

#[tokio::test]
async fn a_stalled_recording_holds_up_no_other_and_merges_its_changes() {
    let fixture = Fixture::new("");
    let stalled = fixture.begin(Mode::Watch).await;
    fixture.sh("echo early > e");
    let mut lively = fixture.begin(Mode::Watch).await;
    drop(fixture.begin(Mode::Watch).await);
    for round in 0..10 {
        fixture.sh(&format!("echo {round} >> f"));
        assert_eq!(lively.next_change().await.size, 2 * (round + 1));
    }
    assert!(is_blank(&lively.finish().await));
    fixture.sh("echo late > l");
    let outcome = stalled.finish().await;
    assert_eq!(changes(&outcome.late).map(line).collect::<Vec<_>>(), ["A e", "A f", "A l"]);
}

#[tokio::test]
async fn a_burst_survives_cancelled_calls() {
    let fixture = Fixture::new("");
    let before = snapshot(&fixture.work);
    let (mut turn, mut watch) = (fixture.begin(Mode::Turn).await, fixture.begin(Mode::Watch).await);
    let script = "for n in $(seq 3000); do echo $n > f$n; done";
    let mut writer = turn.agent.as_ref().unwrap().spawn(script).await;
    let (mut told, mut seen, deadline) = (Vec::new(), Vec::new(), Instant::now() + PATIENCE);
    while told.len().min(seen.len()) < 1500 {
        assert!(Instant::now() < deadline);
        tokio::select! {
            update = turn.recording.next() => told.push(update.unwrap()),
            update = watch.recording.next() => seen.push(update.unwrap()),
            () = tokio::task::yield_now() => {}
        }
    }
    assert!(writer.exit.wait().await.success());
    let outcome = turn.finish().await;
    assert_eq!(outcome.files.len(), 3000);
    fixture.verify(&before, &told, &outcome).await;
    fixture.verify_live(&before, &seen, &watch.finish().await).await;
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
        finish(fixture.recording(Mode::Turn, folder, Scope::Default)).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    until_unwatched(&a).await;
    // A watch's tracker does not linger.
    finish(fixture.recording(Mode::Watch, &c, Scope::Default)).await;
    until_unwatched(&c).await;
    assert!(is_watched(&b));
    fixture.reopen(Limits { linger: Duration::from_millis(10), ..Limits::default() });
    until_unwatched(&b).await;
    finish(fixture.recording(Mode::Turn, &c, Scope::Default)).await;
    until_unwatched(&c).await;
}

#[tokio::test]
async fn a_recording_can_arrive_while_its_tracker_is_ending() {
    let fixture = Fixture::with(Limits { linger: Duration::ZERO, ..Limits::default() }, "");
    for round in 0..30 {
        let run = fixture.begin(Mode::Watch).await;
        fs::write(fixture.work.join("f"), round.to_string()).unwrap();
        assert_eq!(run.finish().await.files.len(), 1);
    }
}
