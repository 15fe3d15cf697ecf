//! Where inotify fails, the tracker says so and stays exact.

use std::fs;
use std::mem::MaybeUninit;
use std::time::Duration;

use cavvy_files::{Error, Limits, Scope};
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::fixture::{Fixture, MODES, Mode, codes, is_blank, line, lines, names};

#[tokio::test]
async fn an_overflow_is_announced_and_loses_nothing() {
    let script = "for n in $(seq 50); do echo $n > f$n; done; mkdir d; echo x > d/f";
    for (max_events, expected) in [(1, vec!["rescan"]), (1000, vec![])] {
        let fixture = Fixture::with(Limits { max_events, ..Limits::default() }, "");
        let outcome = fixture.checked(Mode::Watch, script).await;
        assert_eq!((outcome.files.len(), codes(&outcome.late)), (51, expected));
        assert_eq!(lines(&fixture.checked(Mode::Watch, "echo y >> d/f").await), ["M d/f"]);
    }
}

#[tokio::test]
async fn an_overflow_of_the_kernels_queue_between_turns_is_not_the_turns() {
    let fixture = Fixture::new("echo 1 > a; echo 2 > b; echo 3 > c; sleep 0.05");
    fixture.watch("").await;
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
    assert_eq!(
        lines(&fixture.checked(Mode::Watch, "echo 4 >> c; echo 5 > d/e").await),
        ["M c", "A d/e"]
    );
    assert_eq!(lines(&fixture.checked(Mode::Turn, "echo 6 >> c").await), ["M c"]);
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
        let mut run = fixture.begin(Mode::Watch).await;
        fixture.sh("echo x > ../f; mv ../f b/f");
        assert_eq!(line(&run.next_change().await), "A b/f");
        assert_eq!(run.notices, expected);
        assert_eq!(run.finish().await.files, []);

        let mut run = fixture.begin(Mode::Turn).await;
        fixture.sh("echo y >> b/f");
        run.sh("echo z > a/g").await;
        assert_eq!(line(&run.next_change().await), "A a/g");
        let outcome = run.finish().await;
        assert_eq!(lines(&outcome), ["A a/g"]);
        assert_eq!(names(&outcome.outside), ["b/f"]);
    }
}

#[tokio::test]
async fn the_watch_limit_can_come_during_a_watch() {
    let fixture = Fixture::with(Limits { max_watches: 2, ..Limits::default() }, "echo 0 > z");
    let outcome =
        fixture.checked(Mode::Watch, "mkdir a b c; sleep 0.03; echo 1 > c/f; echo 2 >> z").await;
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
    for mode in MODES {
        assert!(is_blank(&fixture.record(mode, "cat a").await));
    }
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
        for mode in MODES {
            assert_eq!(fixture.begin(mode).await.notices.contains(&"scanning"), expected);
        }
    }
}

#[tokio::test]
async fn a_tree_past_the_limit_is_refused_before_it_is_copied() {
    let limits = Limits { max_files: 6, progress_interval: Duration::ZERO, ..Limits::default() };
    let fixture = Fixture::with(
        limits,
        "mkdir a b node_modules; for f in a/1 a/2 b/1 b/2 node_modules/1; do echo $f > $f; done",
    );
    // A watch counts the names once it has had to read a file.
    for (mode, copied) in [(Mode::Turn, 0), (Mode::Watch, 4)] {
        let mut recording = fixture.recording(mode, &fixture.work, Scope::Default);
        let refused = recording.ready().await.err();
        assert!(matches!(refused, Some(Error::TooManyFiles { limit: 6, .. })), "{refused:?}");
        assert_eq!(fixture.pack_bytes(), copied);
    }
    fixture.sh("rm b/2");
    let (watch, turn) = (fixture.begin(Mode::Watch).await, fixture.begin(Mode::Turn).await);
    turn.sh("touch b/2").await;
    assert!(matches!(watch.recording.finish().await, Err(Error::TooManyFiles { .. })));
    // A turn's own changes are known without the index.
    let outcome = turn.finish().await;
    assert_eq!(lines(&outcome), ["A b/2"]);
    assert_eq!(codes(&outcome.late), ["unreadable"]);
}

#[tokio::test]
async fn a_missing_workdir_is_an_error() {
    let fixture = Fixture::new("");
    for mode in MODES {
        let mut recording = fixture.recording(mode, &fixture.work.join("missing"), Scope::Default);
        let error = recording.next().await.unwrap_err();
        assert!(error.to_string().contains("missing\": No such file"), "{error}");
    }
}
