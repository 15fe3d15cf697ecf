//! Limits and usage where the daemon has no cgroup. `make test-vm` tests those that need one.

use cavvy_tests::fixture::{Runtime, Turn, User, World, assert_mentions};
use cavvy_tests::model::Reply;

use crate::probes::python;

/// Tries to start 200 processes, says how many it got, and leaves them behind.
const BOMB: &str = "import time
count = 0
try:
    while count < 200:
        if os.fork() == 0:
            time.sleep(60)
            os._exit(0)
        count += 1
        open('count', 'a').write('x')
except BlockingIOError:
    pass";

/// The suite may itself run in a delegated cgroup, which the daemon must then leave alone.
fn world(user: User, resources: &str) -> World {
    let mut world = World::new(user);
    world.configure(&format!("[resources]\ncgroup = 'off'\n{resources}"));
    world.start();
    world
}

fn cause(turn: &Turn) -> &str {
    turn.done()["text"].as_str().unwrap()
}

#[test]
fn a_fork_bomb_is_held_and_ends_its_own_turn_alone() {
    let world = world(User::Unprivileged, "");
    let mut other = world.exec("read line; /bin/echo $line").option("--pids", "20").live();
    other.session();

    let bomb = world.exec(&python(BOMB)).args(["--pids", "20", "--keep"]).turn();
    let bomb = bomb.ended("runtime_error", 125);
    assert_mentions(cause(&bomb), &["20 processes", "--pids"]);
    let started = world.read("count").unwrap().len();
    assert!((19..28).contains(&started), "{started}");

    other.process.send("unharmed\n");
    assert_eq!(other.finish().succeeded().joined("output", "data"), "unharmed\n");
    world.assert_no_process_left();
    world
        .exec(&python(BOMB))
        .args(["--session", bomb.session(), "--pids", "250"])
        .turn()
        .succeeded();
    assert_eq!(world.read("count").unwrap().len(), started + 200);
}

as_both_users!(the_default_limit_ends_a_turn_that_goes_on);
fn the_default_limit_ends_a_turn_that_goes_on(user: User) {
    let world = world(user, "default_pids = 20");
    let turn = world.exec(&python(&format!("{BOMB}\ntime.sleep(600)"))).turn();
    assert_mentions(cause(&turn.ended("runtime_error", 125)), &["20 processes", "--pids"]);
    world.assert_no_process_left();
}

#[test]
fn an_agent_that_runs_a_fork_bomb_gets_the_same_cause() {
    let world = world(User::Unprivileged, "");
    world.install(Runtime::Codex);
    world.model.script([Reply::shell(python(&format!("{BOMB}\ntime.sleep(600)")))]);
    world.run(Runtime::Codex, "Fork.").option("--pids", "190").turn().failed_with(&["--pids"]);
}

#[test]
fn a_limit_that_is_wrong_or_cannot_be_enforced_is_refused() {
    let world = world(User::Root, "");
    let wrong = [
        ("--memory", "512"),
        ("--pids", "0"),
        ("--pids", "4194304"),
        ("--cpus", "0"),
        ("--cpus", "nan"),
        ("--cpus", "inf"),
    ];
    for (flag, value) in wrong {
        world.exec("touch ran").option(flag, value).refused("INVALID_REQUEST").mentions(&[flag]);
    }
    let mut unenforced = vec![("--memory", "1G"), ("--cpus", "1")];
    // Root in a user namespace is bound like its owner.
    unenforced.extend((User::current() == User::Root).then_some(("--pids", "100")));
    for (flag, value) in unenforced {
        let refusal = world.exec("touch ran").option(flag, value).refused("SANDBOX_UNAVAILABLE");
        refusal.mentions(&[flag, "[resources]"]);
    }
    assert_eq!(world.read("ran"), None);
}

#[test]
fn each_turn_of_a_warm_sandbox_has_its_own_processor_time() {
    let world = world(User::Unprivileged, "");
    let burn = python("import time\nwhile time.process_time() < 0.5: pass");
    let first = world.exec(&burn).args(["--keep"]).turn().succeeded();
    let second = world.exec("true").args(["--session", first.session()]).turn().succeeded();
    let seconds = [&first, &second].map(|turn| turn.done()["cpu_seconds"].as_f64().unwrap());
    assert!((0.45..0.9).contains(&seconds[0]) && seconds[1] < 0.2, "{seconds:?}");
    assert!(first.done()["peak_memory"].is_null());
}

#[test]
fn temporary_space_ends_at_its_configured_size() {
    let world = world(User::Unprivileged, "scratch = '2M'");
    let script = "for folder in /tmp /var/tmp /dev/shm ~; do
        head -c 1M /dev/zero >$folder/a && ! head -c 2M /dev/zero >$folder/b || exit 1
    done";
    assert_mentions(&world.exec(script).output().exited(0).err(), &["No space left"]);
}
