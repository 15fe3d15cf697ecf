//! The CLI starts a daemon when there is none.

use cavvy_tests::fixture::process_table::{holders, read};
use cavvy_tests::fixture::{Cli, KEY, Runtime, User, World, assert_mentions, eventually};
use cavvy_tests::model::Reply;

fn daemons(world: &World) -> Vec<u32> {
    holders("cavvyd", world.root())
}

as_both_users!(racing_clients_start_one_daemon_and_shutdown_ends_it);
fn racing_clients_start_one_daemon_and_shutdown_ends_it(user: User) {
    let world = World::new(user);
    let racing: Vec<_> = (0..4).map(|_| world.exec("true").autostart().live()).collect();
    for live in racing {
        live.finish().succeeded();
    }
    eventually("one daemon is left", || daemons(&world).len() == 1);
    assert_eq!(world.cavvy(["ls"]).json().output().exited(0).json().len(), 4);

    world.cavvy(["shutdown"]).autostart().output().exited(0);
    eventually("the daemon has exited", || daemons(&world).is_empty());
    world.cavvy(["shutdown"]).autostart().output();
    assert_eq!(daemons(&world), [0; 0], "shutdown starts no daemon");
}

#[test]
fn a_started_daemon_inherits_no_key_pipe_or_folder() {
    let world = World::new(User::Root);
    world.install(Runtime::Codex);
    world.model.script([Reply::text("Hello.")]);
    // The CLI gets its output once more as descriptor 7. The run ends only when no process holds
    // that pipe any longer.
    let mut shell = world.command("/bin/sh");
    shell.args(["-c", "exec \"$0\" \"$@\" 7>&1"]).arg(world.binary("cavvy"));
    let run = ["run", "--harness", "codex", "--model", Runtime::Codex.model()];
    world.client(shell).args(run).operands(["Hello."]).autostart().turn().succeeded();

    eventually("one daemon is left", || daemons(&world).len() == 1);
    let pid = daemons(&world)[0];
    let inherited = read(pid, "environ").unwrap() + &read(pid, "cmdline").unwrap();
    assert!(inherited.contains("cavvyd") && !inherited.contains(KEY), "{inherited}");
    assert_ne!(std::fs::read_link(format!("/proc/{pid}/cwd")).unwrap(), world.workdir());
    world.run(Runtime::Codex, "Hello.").without_env("OPENAI_API_KEY").refused("MISSING_KEY");
}

#[test]
fn the_socket_of_a_killed_daemon_is_replaced() {
    let mut world = World::started(User::Unprivileged);
    world.stop(rustix::process::Signal::KILL);
    assert!(world.socket().exists());
    world.exec("true").autostart().turn().succeeded();
}

#[test]
fn a_socket_that_was_named_is_reported_and_not_started() {
    let world = World::new(User::Unprivileged);
    let socket = world.create_folder(world.root().join("run")).join("named.sock");
    let ls = || world.cavvy(["ls"]).env("CAVVY_SOCKET", &socket);
    assert_mentions(&ls().output().exited(2).err(), &[socket.to_str().unwrap()]);
    assert_eq!(daemons(&world), [0; 0]);

    let state = socket.with_file_name("state");
    let daemon = Cli::new(world.command(world.binary("cavvyd"))).option("--socket", &socket);
    let _daemon = daemon.option("--state-dir", &state).spawn();
    eventually("the daemon listens", || world.user.connect(&socket).is_ok());
    ls().output().exited(0);
    assert!(state.exists() && !world.state().exists());
}
