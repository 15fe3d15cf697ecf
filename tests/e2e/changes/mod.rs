//! Diff, undo, staged runs and watch, through the real CLI, daemon and sandbox.

mod bench;
mod diff;
mod random;
mod scope;
mod staged;
mod tree;
mod undo;
mod watch;

use std::time::Duration;

use cavvy_tests::fixture::{Cli, Live, Turn, User, World, eventually, process_table};
use rustix::process::Signal;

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
