//! What a tree adds to `cavvy exec`, in time and in memory.

use std::path::Path;
use std::time::Duration;

use super::few;
use super::tree::{Git, SCRATCH, Tree};
use crate::bench::{Contest, Row, Target, alternate, memory, sample, time_of};
use crate::fixture::{Turn, User, World};

const BYTES_PER_FILE: f64 = 250.0;

pub(super) fn first_in_git(files: usize, runs: usize) -> Vec<Row> {
    FirstTurn::rows(files, Git::Clean, few(runs, files, 11_000_000), Target::Times(1.5))
}

pub(super) fn first_outside_git(files: usize, runs: usize) -> Vec<Row> {
    FirstTurn::rows(files, Git::Absent, few(runs, files, 11_000_000), Target::Times(1.5))
}

pub(super) fn later(files: usize, runs: usize) -> Vec<Row> {
    let (tree, world) = (Tree::open(files, Git::Clean), World::started(User::current()));
    world.create_folder(SCRATCH);
    let workdirs = [world.workdir(), tree.path.clone()];
    let sessions = workdirs.map(|workdir| exec(&world, &workdir).1.session().to_owned());
    let mut contest = LaterTurn { world, sessions, turns: 0 };
    vec![alternate(&mut contest, runs, Target::PlusMilliseconds(10.0))]
}

/// A new daemon's first turn in the tree, less its first in an empty folder, beside `git status`
/// on the same files.
struct FirstTurn {
    tree: Tree,
    /// How much the daemon's resident size grew in each run, in bytes.
    growth: Vec<f64>,
}

impl FirstTurn {
    fn rows(files: usize, git: Git, runs: usize, target: Target) -> Vec<Row> {
        let mut contest = Self { tree: Tree::open(files, git), growth: Vec::new() };
        let [baseline, cavvy] = sample(&mut contest, runs);
        let per_file = contest.growth.iter().map(|bytes| bytes / files as f64);
        let memory = Target::AtMost(BYTES_PER_FILE, "bytes a file");
        vec![
            Row::of("/first-turn", &baseline, &cavvy, target),
            Row::alone("/memory", per_file, memory),
        ]
    }
}

impl Contest for FirstTurn {
    fn baseline(&mut self) -> Duration {
        self.tree.status(&World::new(User::current()))
    }

    fn cavvy(&mut self) -> Duration {
        let world = World::started(User::current());
        // The very first turn also pays for what a daemon sets up only once.
        exec(&world, &world.create_folder("first"));
        let (empty, _) = exec(&world, &world.create_folder("second"));
        let before = resident(&world);
        let (full, _) = exec(&world, &self.tree.path);
        self.growth.push(resident(&world) - before);
        full.saturating_sub(empty)
    }
}

/// A turn that changes one file in the tree, beside the same in an empty folder.
struct LaterTurn {
    world: World,
    sessions: [String; 2],
    turns: usize,
}

impl LaterTurn {
    fn turn(&mut self, side: usize) -> Duration {
        self.turns += 1;
        let exec = self.world.exec(&format!("echo {} > {SCRATCH}/file", self.turns));
        let (time, output) = time_of(exec.option("--session", &self.sessions[side]).json());
        assert_eq!(Turn::new(output).files().len(), 1);
        time
    }
}

impl Contest for LaterTurn {
    fn baseline(&mut self) -> Duration {
        self.turn(0)
    }

    fn cavvy(&mut self) -> Duration {
        self.turn(1)
    }
}

/// Times a turn that changes nothing.
pub(super) fn exec(world: &World, workdir: &Path) -> (Duration, Turn) {
    let (time, output) = time_of(world.exec("true").option("-C", workdir).json());
    let turn = Turn::new(output).succeeded();
    assert_eq!(turn.files(), [""; 0]);
    (time, turn)
}

fn resident(world: &World) -> f64 {
    memory::bytes(world.daemon().pid(), "Rss")
}
