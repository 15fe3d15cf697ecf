//! What a tree adds to `cavvy exec`, in time and in memory.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::few;
use super::tree::{Git, SCRATCH, Tree};
use crate::bench::{Contest, Row, Target, alternate, memory, sample, time_of};
use crate::fixture::{Turn, User, World};

const BYTES_PER_FILE: f64 = 250.0;
/// 1.5 for the index of the files, and 0.5 for the search for secrets.
const FIRST_TURN: Target = Target::Times(2.0);

pub(super) fn first_in_git(files: usize, runs: usize) -> Vec<Row> {
    FirstTurn::rows(files, Git::Clean, few(runs, files, 11_000_000), FIRST_TURN)
}

pub(super) fn first_outside_git(files: usize, runs: usize) -> Vec<Row> {
    FirstTurn::rows(files, Git::Absent, few(runs, files, 11_000_000), FIRST_TURN)
}

pub(super) fn hiding(files: usize, runs: usize) -> Vec<Row> {
    let mut contest = Hiding(Tree::open(files, Git::Clean));
    vec![alternate(&mut contest, few(runs, files, 11_000_000), Target::Times(0.5))]
}

pub(super) fn later(files: usize, runs: usize) -> Vec<Row> {
    let (tree, world) = (Tree::open(files, Git::Clean), World::started(User::current()));
    world.create_folder(SCRATCH);
    let workdirs = [world.workdir(), tree.path.clone()];
    workdirs.iter().for_each(|workdir| drop(plant_secret(workdir)));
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

/// What the search for secrets adds to a new daemon's first turn in a tree that has one, beside
/// `git status`. `--show '*'` leaves the search out.
struct Hiding(Tree);

impl Contest for Hiding {
    fn baseline(&mut self) -> Duration {
        self.0.status(&World::new(User::current()))
    }

    fn cavvy(&mut self) -> Duration {
        let secret = plant_secret(&self.0.path);
        let [with, without] = [&[][..], &["--show", "*"]].map(|flags| {
            let world = World::started(User::current());
            exec(&world, &world.create_folder("first"));
            let turn = world.exec("true").option("-C", &self.0.path).args(flags).json();
            let (time, output) = time_of(turn);
            let notices = Turn::new(output).succeeded().notices("secrets_hidden").len();
            assert_eq!(notices, usize::from(flags.is_empty()));
            time
        });
        std::fs::remove_file(secret).expect("it was just written");
        with.saturating_sub(without)
    }
}

/// With a secret, the search has to read git's index too.
fn plant_secret(workdir: &Path) -> PathBuf {
    let path = workdir.join(SCRATCH).join(".env");
    std::fs::write(&path, "API_KEY=made-up\n").expect("the folder is writable");
    path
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
