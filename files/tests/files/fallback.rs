//! Where inotify fails, the tracker says so and stays exact.

use std::fs;
use std::mem::MaybeUninit;
use std::time::Duration;

use cavvy_files::{Error, Limits, Scope};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::fixture::{Fixture, codes, finish, line, lines, next_change};

#[tokio::test]
async fn an_overflow_is_announced_and_loses_nothing() {
    let script = "for n in $(seq 50); do echo $n > f$n; done; mkdir d; echo x > d/f";
    for (max_events, expected) in [(1, vec!["rescan"]), (1000, vec![])] {
        let fixture = Fixture::with(Limits { max_events, ..Limits::default() }, "");
        let outcome = fixture.checked_turn(script).await;
        assert_eq!((outcome.files.len(), codes(&outcome.late)), (51, expected));
        assert_eq!(lines(&fixture.checked_turn("echo y >> d/f").await), ["M d/f"]);
    }
}

#[tokio::test]
async fn an_overflow_of_the_kernels_queue_between_turns_is_not_the_turns() {
    let fixture = Fixture::new("echo 1 > a; echo 2 > b; echo 3 > c; sleep 0.05");
    fixture.turn("").await;
    let queue: usize = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    for name in ["a", "b"].iter().cycle().take(queue + 2) {
        fs::File::options().append(true).open(fixture.work.join(name)).unwrap();
    }
    fixture.sh("echo lost >> c; mkdir d");
    assert_eq!(lines(&fixture.checked_turn("echo 4 >> c; echo 5 > d/e").await), ["M c", "A d/e"]);
}

#[tokio::test]
async fn without_a_watch_changes_still_come_live() {
    let quick = Limits { scan_interval: Duration::from_millis(10), ..Limits::default() };
    for (limits, expected) in [
        (Limits { max_watchers: 0, ..quick.clone() }, vec!["rescan"]),
        (Limits { max_watches: 2, ..quick.clone() }, vec!["rescan"]),
        (Limits { watched_file_systems: Vec::new(), ..quick.clone() }, vec!["rescan"]),
        (Limits { max_watchers: 1, max_watches: 3, ..quick }, vec![]),
    ] {
        let fixture = Fixture::with(limits, "mkdir a b");
        let (mut recording, _, notices) = fixture.start(Scope::Default).await;
        fixture.sh("echo x > ../f; mv ../f b/f");
        assert_eq!(
            (line(&next_change(&mut recording).await).as_str(), notices),
            ("A b/f", expected)
        );
        assert_eq!(lines(&finish(recording).await), ["A b/f"]);
    }
}

#[tokio::test]
async fn the_watch_limit_can_come_during_a_turn() {
    let fixture = Fixture::with(Limits { max_watches: 2, ..Limits::default() }, "echo 0 > z");
    let outcome = fixture.checked_turn("mkdir a b c; sleep 0.03; echo 1 > c/f; echo 2 >> z").await;
    assert_eq!(
        (lines(&outcome).join(", ").as_str(), codes(&outcome.late)),
        ("A c/f, M z", vec!["rescan"])
    );
}

#[tokio::test]
async fn tracking_changes_nothing_in_the_workdir() {
    let fixture = Fixture::new("echo 1 > a; mkdir d");
    let witness = inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).unwrap();
    let reads = WatchFlags::ACCESS | WatchFlags::OPEN | WatchFlags::CLOSE_NOWRITE;
    inotify::add_watch(&witness, &fixture.work, WatchFlags::ALL_EVENTS - reads).unwrap();
    assert_eq!(fixture.turn("cat a").await, Default::default());
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let mut events = inotify::Reader::new(&witness, &mut buffer);
    assert_eq!(events.next().map(|event| event.events()), Err(rustix::io::Errno::AGAIN));
    fixture.sh("rm a");
    assert_eq!(events.next().map(|event| event.events()), Ok(ReadFlags::DELETE));
}

#[tokio::test]
async fn a_slow_first_scan_shows_progress() {
    for (progress_interval, expected) in
        [(Duration::ZERO, true), (Duration::from_secs(3600), false)]
    {
        let fixture = Fixture::with(Limits { progress_interval, ..Limits::default() }, "touch a b");
        assert_eq!(fixture.start(Scope::Default).await.2.contains(&"scanning"), expected);
    }
}

#[tokio::test]
async fn a_tree_past_the_limit_is_refused_before_it_is_copied() {
    let limits = Limits { max_files: 6, progress_interval: Duration::ZERO, ..Limits::default() };
    let fixture = Fixture::with(
        limits,
        "mkdir a b node_modules; for f in a/1 a/2 b/1 b/2 node_modules/1; do echo $f > $f; done",
    );
    let refused = fixture.files.begin(&fixture.work, Scope::Default).finish().await;
    assert!(matches!(refused, Err(Error::TooManyFiles { limit: 6, .. })), "{refused:?}");
    assert_eq!(fixture.pack_bytes(), 0);
    fixture.sh("rm b/2");
    let recording = fixture.begin().await;
    fixture.sh("touch b/2");
    assert!(matches!(recording.finish().await, Err(Error::TooManyFiles { .. })));
}

#[tokio::test]
async fn a_missing_workdir_is_an_error() {
    let fixture = Fixture::new("");
    let error = fixture
        .files
        .begin(&fixture.work.join("missing"), Scope::Default)
        .next()
        .await
        .unwrap_err();
    assert!(error.to_string().contains("missing\": No such file"), "{error}");
}
