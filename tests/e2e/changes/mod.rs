//! Diff, undo, staged runs and watch, through the real CLI, daemon and sandbox.

macro_rules! in_both_modes {
    ($test:ident) => {
        cases!($test: with_namespaces(Mode::Namespaces), with_landlock(Mode::Landlock));
    };
}

mod bench;
mod calls;
mod cost;
mod diff;
mod generated;
mod in_use;
mod kept;
mod merges;
mod mess;
mod outside;
mod paths;
mod random;
mod rewind;
mod scope;
mod staged;
mod tree;
mod undo;
mod watch;

use std::time::Duration;

use cavvy_tests::fixture::{Cli, Live, Runtime, Turn, User, World, eventually, process_table};
use rustix::process::Signal;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Namespaces,
    Landlock,
}

/// An ordinary user's repository that ignores `data/` and `.env`.
fn project(mode: Mode) -> World {
    let world = match mode {
        Mode::Namespaces => World::started(User::Unprivileged),
        Mode::Landlock => {
            let config = "[host]\nisolation = 'landlock'\nunprotected_git = true";
            crate::landlock::world(Runtime::Builtin, User::Unprivileged, config)
        }
    };
    world.shell("printf 'data/\\n.env\\n' > .gitignore; mkdir -p data/deep; echo small > data/small; seq 9000 > data/deep/file");
    world.commit_all();
    world
}

/// Every name outside the workdir's own `.git` with its mode, and each file's checksum.
fn listing(world: &World) -> String {
    world.shell(
        "find . -path ./.git -prune -o -printf '%p %y %m %l\\n' | sort
        find . -path ./.git -prune -o -type f -exec cksum {} + | sort",
    )
}

/// Takes back the last turn of this turn's session.
#[track_caller]
fn undo(world: &World, turn: &Turn) -> Turn {
    world.cavvy(["undo", turn.session()]).turn().succeeded()
}

/// The seeds of one case of a property test.
fn seeds(case: u64) -> impl Iterator<Item = u64> {
    let count = std::env::var("CAVVY_TEST_SEEDS").map_or(4, |count| count.parse().unwrap());
    (0..count).map(move |number| number * 2 + case)
}

/// A world whose daemon has these lines under `[files]`.
fn limited(user: User, limits: &str) -> World {
    let mut world = World::new(user);
    world.configure(&format!("[files]\n{limits}\n"));
    world.start();
    world
}

/// Runs a script that has to succeed, as another turn of a session.
#[track_caller]
fn again(world: &World, session: &str, script: &str) -> Turn {
    world.exec(script).option("--session", session).turn().succeeded()
}

/// Runs a script that has to succeed, as the first turn of a staged session.
#[track_caller]
fn stage(world: &World, script: &str) -> Turn {
    world.exec(script).args(["--staged"]).turn().succeeded()
}

/// Starts a script and waits for its first output. Returns its session too.
#[track_caller]
fn running(cli: Cli) -> (Live, String) {
    let mut live = cli.live();
    let session = live.session();
    live.next("output");
    (live, session)
}

/// Stops the daemon, and waits until its main thread has stopped.
fn freeze(world: &World) {
    world.daemon().signal(Signal::STOP);
    eventually("the daemon has stopped", || process_table::is_paused(world.daemon().pid()));
}

/// Lets the daemon run a moment at a time, and leaves it stopped once something holds.
#[track_caller]
fn freeze_when(world: &World, what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || {
        world.daemon().signal(Signal::CONT);
        std::thread::sleep(Duration::from_millis(2));
        freeze(world);
        holds()
    });
}
