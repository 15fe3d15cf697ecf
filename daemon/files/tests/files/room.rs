//! What gives way when the store reaches its cap, or its disk fills.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cavvy_files::{Limits, Outcome};

use crate::fixture::{Fixture, MODES, Mode, codes, exempting, lines, names};

fn capped(bytes: u64) -> Limits {
    Limits { store_bytes: Some(bytes), ..Limits::default() }
}

/// Whether the store has the earlier side of a turn's first change, and the later.
async fn sides(fixture: &Fixture, outcome: &Outcome) -> [bool; 2] {
    let has =
        async |side: Option<_>| fixture.files.contents(&side.unwrap()).await.unwrap().is_some();
    [
        has(outcome.files[0].before.as_deref().copied()).await,
        has(outcome.files[0].after.as_deref().copied()).await,
    ]
}

/// Runs a test again with its scratch folders on a disk of 128 MiB. Says whether this is that run.
fn is_on_small_disk(test: &str) -> bool {
    if std::env::var_os("CAVVY_TEST_SMALL_DISK").is_some() {
        return true;
    }
    let disk = tempfile::tempdir().unwrap();
    let script = r#"mount -t tmpfs -o size=128m none "$TMPDIR"; exec "$0" --exact "$1""#;
    let mut again = Command::new("unshare");
    again.args(["-Urm", "sh", "-ec", script]).arg(std::env::current_exe().unwrap()).arg(test);
    again.env_clear().env("PATH", "/usr/bin:/bin").env("TMPDIR", disk.path());
    let output = again.env("CAVVY_TEST_SMALL_DISK", "1").output().unwrap();
    let report = [output.stdout, output.stderr].concat();
    let report = String::from_utf8_lossy(&report);
    assert!(report.contains("ok. 1 passed"), "{report}");
    false
}

#[tokio::test]
async fn a_full_store_still_lists_every_change() {
    for mode in MODES {
        let fixture = Fixture::with(capped(4000), "");
        let outcome = fixture.record(mode, "seq 2000 > big; echo x > small").await;
        // The diff is made from the file itself.
        assert_eq!(lines(&outcome), ["A big", "A small"]);
        assert_eq!((codes(&outcome.late), fixture.pack_bytes()), (vec!["store_full"], 2));
        let outcome = fixture.record(mode, "rm big").await;
        let told = if mode == Mode::Turn { "D big" } else { "D big (limit)" };
        assert_eq!((lines(&outcome), outcome.unrestorable), (vec![told.into()], vec![]));
    }
}

#[tokio::test]
async fn a_write_that_cannot_be_kept_is_refused_unless_the_file_is_exempt() {
    let fixture = Fixture::with(capped(4000), "seq 2000 > big");
    let outcome = fixture.turn("(echo x > big) 2>&1 | grep 'No space'; seq 2000 | cmp - big").await;
    assert_eq!((codes(&outcome.late), outcome.has_changes()), (vec!["not_kept"], false));
    let run = fixture.start_turn(exempting(&["big"])).await;
    run.sh("echo x > big").await;
    assert_eq!(names(&run.finish().await.unrestorable), ["big"]);
}

#[tokio::test]
async fn what_only_diffs_need_goes_first_and_then_the_oldest_undo() {
    let mut fixture = Fixture::new("for n in 1 2 3; do printf %010000d $n > $n; done");
    let mut outcomes = Vec::new();
    for turn in 1..=3 {
        outcomes.push(fixture.kept_turn(turn, &format!("printf %010000d 9{turn} > {turn}")).await);
        fixture.sh(&format!("touch -d @{turn} ../store/turns/s/{turn}.turn"));
    }
    for (cap, kept, lost) in [
        (200_000, [[true, true]; 3], vec![]),
        (80_000, [[true, false], [true, false], [true, true]], vec![]),
        (35_000, [[true, false]; 3], vec![]),
        (25_000, [[false, false], [true, false], [true, false]], vec![("s".into(), 1)]),
    ] {
        fixture.reopen(capped(cap));
        fixture.files.collect().await.unwrap();
        for (outcome, kept) in outcomes.iter().zip(kept) {
            assert_eq!(sides(&fixture, outcome).await, kept, "{cap}");
        }
        assert_eq!(fixture.files.take_evicted(), lost);
        // A loss is told once.
        fixture.files.collect().await.unwrap();
        assert_eq!(fixture.files.take_evicted(), []);
    }
}

#[tokio::test]
async fn a_running_turn_takes_the_room_of_the_oldest_but_never_in_vain() {
    let setup = "for n in 1 2 3; do printf %010000d $n > $n; done; printf %030000d 4 > big";
    let fixture = Fixture::with(capped(25_000), setup);
    for turn in 1..=2 {
        fixture.kept_turn(turn, &format!(": > {turn}")).await;
        fixture.sh(&format!("touch -d @{turn} ../store/turns/s/{turn}.turn"));
    }
    assert_eq!(codes(&fixture.turn("! (: > big)").await.late), ["not_kept"]);
    assert_eq!(fixture.files.take_evicted(), []);
    fixture.checked(Mode::Turn, ": > 3").await;
    assert_eq!(fixture.files.take_evicted(), [("s".into(), 1)]);
}

#[tokio::test]
async fn a_tenth_of_the_disk_stays_free() {
    if !is_on_small_disk("room::a_tenth_of_the_disk_stays_free") {
        return;
    }
    let fixture = Fixture::new("for f in a b ../cache; do yes | head -c 30M > $f; done");
    let (cache, was_asked) = (fixture.base.join("cache"), Arc::new(AtomicBool::new(false)));
    let asked = Arc::clone(&was_asked);
    fixture.files.on_shortage(move || {
        asked.store(true, Ordering::Relaxed);
        _ = std::fs::remove_file(&cache);
    });
    let write = |name: &str| format!("date +%N | dd of={name} conv=notrunc");
    // A copy would fit into the 38 MiB that are free, but leave too little.
    fixture.kept_turn(1, &write("a")).await;
    assert_eq!((was_asked.load(Ordering::Relaxed), fixture.files.take_evicted()), (true, vec![]));
    fixture.kept_turn(2, &write("b")).await;
    assert_eq!(fixture.files.take_evicted(), [("s".into(), 1)]);
    // Most of the last undo's room is needed now, and then more than all of it.
    fixture.sh("yes | head -c 15M > ../other");
    fixture.kept_turn(3, &write("a")).await;
    assert_eq!(fixture.files.take_evicted(), [("s".into(), 2)]);
    fixture.sh("yes | head -c 15M >> ../other");
    assert_eq!(codes(&fixture.turn(&format!("! {{ {}; }}", write("a"))).await.late), ["not_kept"]);
    assert_eq!((fixture.files.take_evicted(), fixture.stored("copies").len()), (vec![], 1));
}
