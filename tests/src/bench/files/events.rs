//! How fast and how completely live events reach `cavvy exec --json`.

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::tree::{Git, SCRATCH, Tree};
use super::turns;
use crate::bench::{Contest, LONG_DEADLINE, Row, Target, quantile, sample, time_of};
use crate::fixture::{Cli, Live, Turn, User, World};

/// The writes in one sample of latency, on a tree that has as many files.
const WRITES: usize = 200;
const LATENCY_RUNS: usize = 3;
/// The files in a burst, on a tree that has as many.
const BURST: usize = 50_000;

pub(super) fn latency(files: usize, runs: usize) -> Vec<Row> {
    let (tree, world) = (Tree::open(files, Git::Clean), World::started(User::current()));
    world.create_folder(SCRATCH);
    let sides = [world.workdir(), tree.path.clone()].map(|workdir| {
        let script =
            format!("echo ready; while read name; do printf $name > {SCRATCH}/$name; done");
        let process = world.exec(&script).option("-C", &workdir).json().spawn();
        let mut live = Live { process: process.deadline(LONG_DEADLINE) };
        live.next("output");
        live
    });
    let mut contest = Latency { sides, writes: WRITES.min(files), written: 0 };
    let [empty, full] = sample(&mut contest, runs.min(LATENCY_RUNS));
    vec![Row::of("", &empty, &full, Target::AtMost(25.0, "ms"))]
}

/// The 99th percentile from asking a running turn for a write to its event in the tree, beside an
/// empty folder.
struct Latency {
    sides: [Live; 2],
    writes: usize,
    written: usize,
}

impl Latency {
    fn percentile(&mut self, side: usize) -> Duration {
        let live = &mut self.sides[side];
        let write = |_| {
            self.written += 1;
            let name = format!("{}.txt", self.written);
            let asked = Instant::now();
            live.process.send(format!("{name}\n"));
            // A file may be reported once while it is still empty.
            let path = format!("{SCRATCH}/{name}");
            let is_whole = |event: Value| event["path"] == path && event["size"] == name.len();
            while !is_whole(live.next("file_change")) {}
            asked.elapsed()
        };
        quantile(&Vec::from_iter((0..self.writes).map(write)), 0.99)
    }
}

impl Contest for Latency {
    fn baseline(&mut self) -> Duration {
        self.percentile(0)
    }

    fn cavvy(&mut self) -> Duration {
        self.percentile(1)
    }
}

/// One turn that creates many files, beside the same command with no cavvy. A file is lost if
/// either the live events or `done` lack it.
pub(super) fn burst(files: usize, _runs: usize) -> Vec<Row> {
    let (tree, world) = (Tree::open(files, Git::Clean), World::started(User::current()));
    let count = BURST.min(files);
    let script = format!("for n in $(seq {count}); do echo $n > {SCRATCH}/$n; done");
    world.create_folder(SCRATCH);
    let (bare, _) = time_of(Cli::new(world.command("sh")).args(["-c", &script]));
    turns::exec(&world, &tree.path);
    let (tracked, output) = time_of(world.exec(&script).option("-C", &tree.path).json());

    let turn = Turn::new(output).succeeded();
    let net = turn.done()["files"].as_array().expect("`done` has a list of files");
    let lists = [created(turn.all("file_change")), created(net)];
    let is_lost = |number: &usize| {
        let path = Path::new(SCRATCH).join(number.to_string());
        lists.iter().any(|list| !list.contains(path.as_path()))
    };
    let lost = (1..=count).filter(is_lost).count() as f64;
    vec![
        Row::of("/time", &[bare], &[tracked], Target::None),
        Row::alone("/lost", [lost], Target::AtMost(0.0, "files")),
    ]
}

fn created<'a>(changes: impl IntoIterator<Item = &'a Value>) -> HashSet<&'a Path> {
    let created = changes.into_iter().filter(|change| change["kind"] == "created");
    created.filter_map(|change| change["path"].as_str()).map(Path::new).collect()
}
