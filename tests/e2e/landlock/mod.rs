//! `isolation = "landlock"`, on a machine in miniature that really has no user namespaces.

mod containment;
mod lifetime;
mod limits;
mod refusals;
mod work;

use cavvy_tests::fixture::{Cli, Runtime, User, World};
use rustix::process::Pid;

pub const MODE: &str = "[host]\nisolation = 'landlock'\n";

/// A world whose daemon runs on the machine of `host.py`.
pub fn world(runtime: Runtime, user: User, config: &str) -> World {
    let mut world = World::new(user);
    world.install(runtime);
    world.configure(config);
    let mut host = world.command("python3");
    host.args(["-Ic", include_str!("host.py"), "outside"]);
    host.arg(world.model.address().port().to_string()).arg(world.binary("cavvyd"));
    world.start_as(host);
    world
}

fn daemon(world: &World) -> Pid {
    let socket = world.user.connect(&world.socket()).unwrap();
    rustix::net::sockopt::socket_peercred(socket).unwrap().pid
}

/// Runs a script on that machine, outside any sandbox.
#[track_caller]
fn outside(world: &World, script: &str) -> String {
    let enter = Cli::new(world.command("nsenter"));
    let enter = enter.option("--target", daemon(world).as_raw_pid().to_string());
    let enter = enter.args(["-U", "-p", "-m", "-n", "-i", "--preserve-credentials"]);
    enter.args(["sh", "-c", &format!("cd ~/project\n{script}")]).output().exited(0).out()
}
