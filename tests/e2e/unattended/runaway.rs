//! With no option given, a turn that loops, or whose terminal closes, stops by itself.

use std::fs::File;
use std::io::Write;
use std::process::{Child, Stdio};

use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions, eventually};
use cavvy_tests::model::{Item, Reply, Usage};
use rustix::process::Signal;
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use serde_json::{Value, json};

use super::host_reply;

const BUILTIN: [&str; 4] = ["--harness", "builtin", "--model", "openai/gpt-5.5"];

/// Runs a turn whose model gives these replies in a circle, 35 times and then an answer. Returns
/// its `done` and how many model calls it made.
fn circle(world: &World, cli: Cli, replies: &[Reply]) -> (Value, usize) {
    let mut replies = Vec::from_iter(replies.iter().cycle().take(35).cloned()).into_iter();
    world.model.respond(move |_| replies.next().unwrap_or(Reply::text("Enough.")));
    let before = world.model.requests().len();
    (cli.turn().done().clone(), world.model.requests().len() - before)
}

#[track_caller]
fn check(world: &World, cli: Cli, replies: &[Reply], stop_reason: &str, calls: usize) -> Value {
    let (done, made) = circle(world, cli, replies);
    let results = world.model.last_request().tool_results();
    assert_eq!((&done["stop_reason"], made), (&json!(stop_reason), calls), "{done}\n{results:#?}");
    done
}

on_every_runtime!(a_repeated_failing_call_blocks_the_turn_and_the_session_goes_on);
fn a_repeated_failing_call_blocks_the_turn_and_the_session_goes_on(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let failing = [Reply::shell("cat missing.txt")];
    let done = check(&world, world.run(runtime, "The word is quince."), &failing, "blocked", 30);
    assert_mentions(done["text"].as_str().unwrap(), &["bash", "30 identical calls"]);

    let resume = || world.resume(done["session"].as_str().unwrap(), "Go on.");
    let unknown = [Reply::of([Item::call("no_such_tool", json!({"a": 1}))])];
    check(&world, resume().option("--max-repeats", "3"), &unknown, "blocked", 3);
    check(&world, resume(), &[Reply::shell("echo sleep 5; grep -r wait .")], "blocked", 3);
    let flood = [Reply::shell("seq -f %015g 2500")];
    check(&world, resume(), &flood, "blocked", 3);
    let policy = "[[policy]]\nname = 'p'\non = ['tool_call:bash']\nruns = ['cat']\naction = 'deny'";
    let denying = resume().option("--policy", world.write("../policy.toml", policy));
    check(&world, denying, &failing, "blocked", 3);

    world.model.script([Reply::text("Yes.")]);
    resume().turn().succeeded();
    assert!(world.model.last_request().mentions("quince"));
}

on_every_runtime!(waiting_and_changing_results_are_no_loop);
fn waiting_and_changing_results_are_no_loop(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let status = "name = 'a'\n[[tool]]\nname = 'status'\ndescription = 'Polls.'\n\
                  command = ['echo', 'pending']\nrepeatable = true";
    let agent = world.write("../agent.toml", status);
    let mut kinds = vec![
        Reply::shell("sleep 0.01; cat missing.txt"),
        Reply::shell("echo >>count; wc -l count"),
        host_reply(runtime, "status", json!({})),
    ];
    if runtime == Runtime::Codex {
        kinds.push(Reply::of([Item::call("write_stdin", json!({"session_id": 1, "chars": ""}))]));
    }
    world.model.script(kinds.iter().flat_map(|reply| vec![reply.clone(); 4]));
    world.model.script([Reply::text("Enough.")]);
    let run = world.run(runtime, "Wait.").option("--agent", agent).option("--max-repeats", "3");
    run.turn().succeeded();
    assert_eq!(world.model.requests().len(), kinds.len() * 4 + 1);
}

// Codex is given no sub-agents.
cases!(a_runtimes_own_sub_agent_is_stopped_too:
    opencode(Runtime::Opencode, "task", "general"),
    claude(Runtime::Claude, "Agent", "general-purpose"),
);
fn a_runtimes_own_sub_agent_is_stopped_too(runtime: Runtime, tool: &str, kind: &str) {
    let world = World::with(runtime, User::Unprivileged);
    let task = json!({"description": "Read", "prompt": "Read it.", "subagent_type": kind});
    world.model.script([Reply::of([Item::call(tool, task)])]);
    let run = world.run(runtime, "Hand it to another.").option("--max-repeats", "3");
    check(&world, run, &[Reply::shell("cat missing.txt")], "blocked", 4);
}

#[test]
fn a_turn_ends_at_1000_model_calls_unless_it_may_make_more() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    // A full context at every 50th call keeps the requests short. A summary is a call too.
    let mut serial = 0..;
    world.model.respond(move |request| match serial.next().unwrap() {
        2001 => Reply::text("Enough."),
        _ if request.mentions("replaced by your summary") => Reply::text("A summary."),
        number => {
            let input = if number % 50 == 20 { 2_000_000 } else { 100 };
            let call = Item::call(["a", "b"][number % 2], json!({}));
            Reply::of([call]).usage(Usage { input, ..Usage::default() })
        }
    });
    let long = |cli: Cli| {
        let process = cli.json().spawn().deadline(cavvy_tests::DEADLINE * 10);
        cavvy_tests::fixture::Turn::new(process.finish())
    };
    let turn = long(world.run(Runtime::Builtin, "Never stop.")).ended("max_iterations", 1);
    assert_eq!(turn.done()["iterations"], 1000);
    let more = world.run(Runtime::Builtin, "Stop late.").option("--max-iterations", "1002");
    assert_eq!(long(more).succeeded().done()["iterations"], 1002);
    world.model.script([Reply::text("Back.")]);
    world.resume(turn.session(), "Go on.").turn().succeeded();
}

/// Starts a command on a pseudo-terminal, which closes when the returned file is dropped.
fn on_terminal(cli: Cli) -> (File, Child) {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = File::from(openpt(flags).unwrap());
    unlockpt(&master).unwrap();
    let slave = || Stdio::from(ioctl_tiocgptpeer(&master, flags).unwrap());
    // A dumb terminal gets no spinner, whose failing writes would end the turn too.
    let mut command = cli.env("TERM", "dumb").into_command();
    let child = command.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();
    (master, child)
}

fn last_stop_reason(world: &World) -> Value {
    let latest = || world.cavvy(["ls"]).json().output().exited(0).json().remove(0);
    eventually("the turn ends", || latest()["state"] == "closed");
    latest()["last_stop_reason"].clone()
}

cases!(a_closed_terminal_cancels_its_turn_unless_it_was_detached:
    with_sighup(&["setsid", "--ctty"], &["run", "Go."], "cancelled"),
    with_no_signal(&["setsid"], &["run", "Go."], "cancelled"),
    chat_with_sighup(&["setsid", "--ctty"], &["chat"], "cancelled"),
    chat_with_no_signal(&["setsid"], &["chat"], "cancelled"),
    detached(&["setsid", "--ctty"], &["run", "--detach", "Go."], "done"),
    under_nohup(&["setsid", "--ctty", "nohup"], &["run", "Go."], "done"),
);
fn a_closed_terminal_cancels_its_turn_unless_it_was_detached(
    wrapper: &[&str],
    arguments: &[&str],
    stop_reason: &str,
) {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.model.script([Reply::of([Item::gate("held"), Item::text("Late.")])]);
    let cli = world.client(world.command(wrapper[0])).args(&wrapper[1..]);
    let (mut terminal, mut child) =
        on_terminal(cli.args([world.binary("cavvy")]).args(arguments).args(BUILTIN));
    if arguments == ["chat"] {
        terminal.write_all(b"Go.\n").unwrap();
    }
    world.model.wait_at("held");
    drop(terminal);
    if stop_reason == "done" {
        world.model.release("held");
    }
    eventually("the client exits", || child.try_wait().unwrap().is_some());
    assert_eq!(last_stop_reason(&world), stop_reason);
}

#[test]
fn sighup_cancels_a_turn_but_not_one_that_is_only_watched() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.model.script([Reply::of([Item::Stall])]);
    let mut live = world.run(Runtime::Builtin, "Go.").live();
    let session = live.session();
    let mut watcher = world.cavvy(["attach", &session]).live();
    watcher.next("started");
    watcher.process.signal(Signal::HUP);
    watcher.process.finish().exited(129);
    assert_eq!(world.cavvy(["show", &session]).json().output().json()[0]["state"], "running");

    // A shell sends one, and the kernel another.
    live.process.signal(Signal::HUP);
    live.process.signal(Signal::HUP);
    live.finish().ended("cancelled", 129);
}
