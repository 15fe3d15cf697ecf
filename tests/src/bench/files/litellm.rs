//! A session's first and second codex turn in the tree, through cavvy, through litellm's
//! harness and on codex driven directly. The turns change nothing.

use std::time::Duration;

use tempfile::TempDir;

use super::few;
use super::tree::{Git, Tree};
use crate::bench::{ANSWER, PROMPT, Row, Target, peers, rounds, time_of, timed};
use crate::direct::{self, Setting};
use crate::fixture::{Cli, Runtime, Turn, User, World};
use crate::model::Reply;

const RUNTIME: Runtime = Runtime::Codex;

pub(super) fn turns(files: usize, runs: usize) -> Vec<Row> {
    let (tree, world) = (Tree::open(files, Git::Clean), World::new(User::current()));
    world.model.respond(|_| Reply::text(ANSWER));
    let mut litellm = peers::Harness::start(&world, RUNTIME);
    let [litellm, direct, cavvy] = rounds(few(runs, files, 500_000), |side| match side {
        0 => litellm.session(&tree.path),
        1 => directly(&world, &tree),
        _ => session(&tree),
    });
    let row = |part, baseline: &[[Duration; 2]], turn: usize, target| {
        let [baseline, cavvy] =
            [baseline, &cavvy].map(|side| Vec::from_iter(side.iter().map(|turns| turns[turn])));
        Row::of(part, &baseline, &cavvy, target)
    };
    vec![
        row("/first-turn", &litellm, 0, Target::None),
        row("/later-turn", &litellm, 1, Target::Faster(80.0)),
        row("/later-direct", &direct, 1, Target::None),
    ]
}

fn directly(world: &World, tree: &Tree) -> [Duration; 2] {
    let home = TempDir::new_in(world.root()).expect("the world is writable");
    let (program, model) = (&RUNTIME.program(), &world.model);
    let setting = Setting { program, home: home.path(), workdir: &tree.path, model };
    let (start, mut driver) = timed(|| direct::start(RUNTIME, &setting));
    let mut turn = || timed(|| assert_eq!(driver.turn(PROMPT), ANSWER)).0;
    [start + turn(), turn()]
}

/// Two turns on a new daemon, the second at once after the first.
fn session(tree: &Tree) -> [Duration; 2] {
    let world = World::with(RUNTIME, User::current());
    world.model.respond(|_| Reply::text(ANSWER));
    let turn = |cli: Cli| {
        let (time, output) = time_of(cli.args(["--keep"]).json());
        let turn = Turn::new(output);
        assert_eq!(turn.done()["text"], ANSWER);
        (time, turn)
    };
    let (time, first) = turn(world.run(RUNTIME, PROMPT).option("-C", &tree.path));
    [time, turn(world.resume(first.session(), PROMPT)).0]
}
