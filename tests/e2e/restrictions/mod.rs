//! A restriction is in force, or it is refused.

mod adding;
mod check;
mod deny_rules;
mod edits;
mod slips;

use cavvy_tests::fixture::{Cli, User, World};

/// Prints the names of the files of [`project`] that can be read.
const LOOK: &str = "cat a.txt b.txt c.txt d.txt plans/e.txt 2>/dev/null; true";

fn project(world: &World) {
    world.shell(
        "mkdir plans; for n in a b c d; do printf $n > $n.txt; done; printf e > plans/e.txt",
    );
}

fn started(config: &str) -> World {
    let mut world = World::new(User::Unprivileged);
    project(&world);
    world.configure(config);
    world.start();
    world
}

/// What a command printed, and its session.
#[track_caller]
fn look(cli: Cli) -> (String, String) {
    let turn = cli.turn().succeeded();
    (turn.joined("output", "data"), turn.session().into())
}

/// A policy that denies this program.
fn denying(program: &str) -> String {
    format!(
        "[[policy]]\nname = 'no_{program}'\non = ['tool_call:bash']\nruns = ['{program}']\naction = 'deny'\n"
    )
}

/// Those of some harmless programs that a policy denies.
fn denied(exec: impl Fn(&str) -> Cli) -> Vec<&'static str> {
    let is_denied = |program: &&str| exec(program).turn().done()["stop_reason"] == "denied";
    ["id", "ls", "pwd", "uname"].into_iter().filter(is_denied).collect()
}
