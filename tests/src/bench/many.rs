//! Turns that change very many files.

use std::time::Duration;

use super::{Benchmark, LONG_DEADLINE, Row, Target, memory, rounds, time_of};
use crate::fixture::{Cli, User, World};

const UNPACKED: usize = 20_000;
const CHANGED: usize = 200_000;
const MAX_RUNS: usize = 7;

pub(super) fn benchmarks() -> [Benchmark; 2] {
    [Benchmark::new("many/tar", unpack), Benchmark::new("many/memory", peak)]
}

/// A script that writes small files into folders of a hundred.
fn create(files: usize) -> String {
    format!(
        "for d in $(seq {}); do mkdir -p made/$d; for f in $(seq 100); do echo $d $f > made/$d/$f; done; done",
        files / 100
    )
}

/// `tar x` under `cavvy exec` and outside: the whole command, and `tar` alone.
fn unpack(runs: usize) -> Vec<Row> {
    let world = World::started(User::current());
    world.shell(&format!("{}; tar cf all.tar made; rm -r made", create(UNPACKED)));
    let script = "start=$(date +%s%N); tar xf all.tar --no-same-owner --no-same-permissions; echo $(($(date +%s%N) - start))";
    let mut alone = [Vec::new(), Vec::new()];
    let [outside, inside] = rounds(runs.min(MAX_RUNS), |side| {
        let cli = if side == 0 {
            Cli::new(world.command("sh")).args(["-c", script])
        } else {
            world.exec(script)
        };
        let (time, output) = time_of(cli);
        alone[side]
            .push(Duration::from_nanos(output.out().trim().parse().expect("it prints a time")));
        world.shell("rm -r made; sync");
        time
    });
    vec![
        Row::of("/command", &alone[0], &alone[1], Target::Times(2.0)),
        Row::of("/turn", &outside, &inside, Target::None),
    ]
}

/// The daemon's resident size while the files are created, listed and removed again, and afterwards.
fn peak(_runs: usize) -> Vec<Row> {
    let world = World::started(User::current());
    let run = |cli: Cli| cli.spawn().deadline(LONG_DEADLINE).finish().exited(0);
    let session = world.exec("true").turn().succeeded().session().to_owned();
    run(world.exec(&create(CHANGED)).option("--session", &session));
    run(world.cavvy(["diff", &session]));
    run(world.cavvy(["undo", &session]));
    std::thread::sleep(memory::QUIET_AFTER);
    let pid = world.daemon().pid();
    let status =
        std::fs::read_to_string(format!("/proc/{pid}/status")).expect("the daemon is running");
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    let peak: f64 = peak.and_then(|kilobytes| kilobytes.parse().ok()).expect("the kernel tells it");
    vec![
        Row::alone("/peak", [peak * 1024.0 / 1e6], Target::AtMost(300.0, "MB")),
        Row::alone("/afterwards", [memory::bytes(pid, "Rss") / 1e6], Target::AtMost(100.0, "MB")),
    ]
}
