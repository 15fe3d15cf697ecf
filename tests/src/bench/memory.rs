//! What a daemon costs while nothing happens, and what each open session adds.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use super::{ANSWER, Benchmark, PROMPT, Row, Target, time_of};
use crate::fixture::{Runtime, User, World, process_table};
use crate::model::Reply;

const MAX_RUNS: usize = 3;
/// How long a daemon's spare threads stay after their last work, and a little more.
pub(super) const QUIET_AFTER: Duration = Duration::from_secs(12);
const WATCHED: Duration = Duration::from_secs(5);
/// The sessions that are open before the count begins, and those that are counted.
const FIRST_SESSIONS: usize = 10;
const FURTHER_SESSIONS: usize = 100;
const MB: f64 = 1e6;

pub(super) fn benchmarks() -> [Benchmark; 2] {
    [Benchmark::new("idle", idle), Benchmark::new("open-session", sessions)]
}

/// Daemons that have answered `cavvy ls`, and others that have also run a codex turn.
fn idle(runs: usize) -> Vec<Row> {
    let start = |_| {
        let world = World::with(Runtime::Codex, User::current());
        time_of(world.cavvy(["ls"]));
        world
    };
    let [new, used] = [(); 2].map(|()| Vec::from_iter((0..runs.min(MAX_RUNS)).map(start)));
    for world in &used {
        world.model.script([Reply::shell("echo hello > hello.txt"), Reply::text(ANSWER)]);
        assert_eq!(world.run(Runtime::Codex, PROMPT).turn().files(), ["created hello.txt"]);
    }
    sleep(QUIET_AFTER);
    let cpu = || Vec::from_iter(used.iter().map(|world| cpu_time(world.daemon().pid())));
    let before = cpu();
    sleep(WATCHED);
    let spent = cpu().into_iter().zip(before).map(|(after, before)| after.abs_diff(before));
    let resident = |world: &World| bytes(world.daemon().pid(), "Rss") / MB;
    let private = |world: &World| bytes(world.daemon().pid(), "Anonymous") / MB;
    let limit = Target::AtMost(12.0, "MB");
    vec![
        Row::alone("/resident", new.iter().map(resident), limit),
        Row::alone("/resident-after-a-turn", used.iter().map(resident), limit),
        Row::alone("/anonymous", new.iter().map(private), Target::None),
        Row::alone("/anonymous-after-a-turn", used.iter().map(private), Target::None),
        Row::alone("/cpu", spent.map(|time| time.as_nanos() as f64), Target::AtMost(0.0, "ns")),
    ]
}

/// Sessions that have run a command, each in a folder of its own, and keep their sandbox.
fn sessions(runs: usize) -> Vec<Row> {
    let sample = |_| {
        // An init is not dumpable, so only the owner of its user namespace may read its memory map.
        let mut world = World::new(User::Root);
        let all = FIRST_SESSIONS + FURTHER_SESSIONS;
        world.configure(&format!("limits.max_warm = {all}"));
        world.start();
        let [first, further] = [0..FIRST_SESSIONS, FIRST_SESSIONS..all].map(|sessions| {
            for session in sessions.clone() {
                let workdir = world.create_folder(session.to_string());
                time_of(world.exec("true").args(["--keep"]).option("-C", workdir));
            }
            sleep(Duration::from_secs(1));
            let daemon = world.daemon().pid();
            let below = process_table::below(daemon);
            assert_eq!(below.len(), sessions.end + 1, "each has an init, and one is spare");
            below.iter().map(|(pid, _)| bytes(*pid, "Pss")).sum::<f64>() + bytes(daemon, "Pss")
        });
        (further - first) / FURTHER_SESSIONS as f64 / MB
    };
    vec![Row::alone("/pss", (0..runs.min(MAX_RUNS)).map(sample), Target::AtMost(1.0, "MB"))]
}

/// A process's `Rss`, `Pss` or `Anonymous` memory.
pub(super) fn bytes(pid: u32, field: &str) -> f64 {
    let sums = process_table::read(pid, "smaps_rollup").expect("the process is running");
    let size = |line: &str| -> Option<f64> {
        line.strip_prefix(field)?.strip_prefix(':')?.strip_suffix("kB")?.trim().parse().ok()
    };
    sums.lines().find_map(size).expect("the process has memory") * 1024.0
}

/// The time for which the threads that it has now have run.
pub(super) fn cpu_time(pid: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).expect("the process is running");
    let time = |thread: fs::DirEntry| {
        let figures = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        Some(Duration::from_nanos(figures.split(' ').next()?.parse().ok()?))
    };
    threads.flatten().map(|thread| time(thread).expect("the kernel counts its time")).sum()
}
