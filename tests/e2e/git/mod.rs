//! The real git inside a sandbox, and the user's own git afterwards.

mod branches;
mod candidates;
mod checkouts;
mod commits;
mod filters;
mod hide;
mod layouts;
mod meanwhile;
mod other_systems;
mod planted;
mod protection;
mod user_config;

use std::path::PathBuf;

use cavvy_tests::fixture::{Cli, Runtime, Turn, User, World};
use cavvy_tests::model::Reply;

/// Makes the user's git leave the file `ran` in the home, if git obeys it.
const TRAP: &str = "[core]\\nfsmonitor = touch ~/ran\\n";

/// A world whose user has a git identity, and whose workdir is a repository with one commit.
fn repository(user: User) -> World {
    configured(user, "")
}

fn configured(user: User, config: &str) -> World {
    let mut world = World::new(user);
    world.configure(&config.replace("HOME", world.home().to_str().unwrap()));
    world.start();
    world.write(
        "../.gitconfig",
        "[user]\nname = Ada\nemail = ada@example.com\n[init]\ndefaultBranch = main\n\
         [protocol \"file\"]\nallow = always\n",
    );
    world
        .shell("mkdir src; echo one | tee top src/a; git init -q; git add .; git commit -qm First");
    world
}

/// A script that stops at its first failure, in a folder named from the workdir.
fn exec_in(world: &World, folder: &str, script: &str) -> Cli {
    world.exec(&format!("set -e; {script}")).option("-C", real(world, folder))
}

fn real(world: &World, folder: &str) -> PathBuf {
    world.workdir().join(folder).canonicalize().unwrap()
}

/// Starts a conversation in a folder, whose path its forks keep.
fn converse(world: &World, folder: &str) -> Turn {
    world.model.script([Reply::text("Hello.")]);
    world.run(Runtime::Builtin, "Hello.").option("-C", real(world, folder)).turn().succeeded()
}

/// What a script prints in a fork of a conversation into another folder.
fn in_fork(world: &World, first: &Turn, folder: &str, flags: &[&str], script: &str) -> String {
    world.model.script([Reply::shell(script), Reply::text("Done.")]);
    let fork = world.resume(first.session(), "Look.").option("-C", real(world, folder));
    fork.args(flags).turn().succeeded().tool_output()
}

fn writing(world: &World, folder: &str, script: &str) -> Cli {
    exec_in(world, folder, script).option("--git", "write")
}

fn printed(turn: &Turn) -> String {
    let stdout = turn.all("output").into_iter().filter(|output| output["stream"] == "stdout");
    stdout.filter_map(|output| output["data"].as_str()).collect()
}

/// Whether the user's git sprang the trap while it did this.
fn springs(world: &World, script: &str) -> bool {
    world.shell(&format!("rm -f ~/ran; ({script}) >/dev/null 2>&1 || true"));
    world.read("../ran").is_some()
}

/// A turn with `--git write` whose script runs once the user's has.
fn after_the_user(world: &World, users: &str, agents: &str) -> Turn {
    let script = format!("echo ready; until [ -e go ]; do sleep 0.02; done; rm go; {agents}");
    let mut live = writing(world, ".", &script).live();
    live.next("output");
    world.shell(&format!("({users})\ntouch go"));
    live.finish()
}

#[track_caller]
fn assert_no_notice(turn: &Turn) {
    assert_eq!(turn.all("notice").len(), 0, "{}", turn.output.report());
}
