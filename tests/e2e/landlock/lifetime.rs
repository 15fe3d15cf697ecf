//! Without a PID namespace, processes still pause and end, and no others with them.

use cavvy_tests::fixture::process_table::{self, Sleeper};
use cavvy_tests::fixture::{Runtime, User, World, eventually};
use rustix::process::{Signal, kill_process};

use super::{MODE, daemon, outside, world};

/// A script that leaves it running, and waits until it does.
fn leave(sleeper: &Sleeper) -> String {
    format!("{}; until pgrep -xf '{}'; do sleep 0.02; done", sleeper.detached(), sleeper.command())
}

/// Leaves a process behind in a kept session.
fn keep(world: &World) -> (String, Sleeper) {
    let sleeper = Sleeper::unique();
    let turn = world.exec(&leave(&sleeper)).args(["--keep"]).turn().succeeded();
    (turn.session().to_owned(), sleeper)
}

as_both_users!(processes_pause_and_end_with_their_sandbox_alone);
fn processes_pause_and_end_with_their_sandbox_alone(user: User) {
    let world = world(Runtime::Builtin, user, MODE);
    let (bystander, left) = (Sleeper::unique(), Sleeper::unique());
    outside(&world, &leave(&bystander));
    world.exec(&format!("{}; mkdir ~/a; chmod 0 ~/a ~", leave(&left))).output().exited(0);
    assert_eq!(left.pid(), None);
    let scratch = world.state().join("cavvy-scratch");
    eventually("its folder is removed", || scratch.read_dir().unwrap().next().is_none());

    let (session, kept) = keep(&world);
    world.exec("true").option("--session", &session).args(["--keep"]).output().exited(0);
    assert!(process_table::is_paused(kept.pid().unwrap()));
    assert!(!process_table::is_paused(bystander.pid().unwrap()));

    let cancelled = Sleeper::unique();
    let mut live = world.exec(&format!("{}; sleep 200", leave(&cancelled))).live();
    let session = live.session();
    cancelled.wait_until_running();
    world.cavvy(["cancel", &session]).output().exited(0);
    assert_eq!(live.finish().done()["stop_reason"], "cancelled");
    assert_eq!(cancelled.pid(), None);

    // The shell's parent is the starter, whose parent is init.
    let init = "$(cut -d' ' -f4 /proc/$PPID/stat)";
    world.exec(&format!("! kill -KILL {init} && ! kill -STOP {init}")).output().exited(0);
    world.exec("trap '' TERM; kill 0; sleep 0.2").output().exited(0);
    for signal in ["KILL", "STOP"] {
        let orphan = Sleeper::unique();
        let script = format!("{}; kill -{signal} $PPID; sleep 200", leave(&orphan));
        assert_ne!(world.exec(&script).turn().output.code, 0);
        orphan.wait_until_gone();
    }

    let (_, last) = keep(&world);
    // The oldest starter is that of the first kept session.
    outside(&world, "kill -KILL $(cut -d' ' -f4 /proc/$(pgrep -ox cavvy-starter)/stat)");
    kept.wait_until_gone();
    assert!(last.pid().is_some());
    kill_process(daemon(&world), Signal::KILL).unwrap();
    last.wait_until_gone();
    assert!(bystander.pid().is_some());
}
