//! Daily use: commands with no id, the turn that an undo chooses, and pictures.

mod images;
mod latest;
mod undo;

use cavvy_tests::fixture::{Cli, Runtime, Turn, User, World};
use cavvy_tests::model::Reply;

fn world() -> World {
    let config = "[defaults]\nharness = 'builtin'\nmodel = 'openai/gpt-5.5'";
    World::configured(Runtime::Builtin, User::Unprivileged, config)
}

/// Runs a turn in which the agent runs this script.
#[track_caller]
fn acting(world: &World, cli: Cli, script: &str) -> Turn {
    world.model.script([Reply::shell(script), Reply::text("Done.")]);
    cli.turn().succeeded()
}

/// One field of each object that a command prints.
#[track_caller]
fn column(cli: Cli, field: &str) -> Vec<String> {
    let objects = cli.json().output().exited(0).json();
    objects.iter().map(|object| object[field].as_str().unwrap().to_owned()).collect()
}
