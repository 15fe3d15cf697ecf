//! Turns while hubs, NATS servers, cables and runners fail.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;

use cavvy_tests::fixture::{Live, Turn, eventually};
use cavvy_tests::model::{Item, Reply, Request};
use rustix::process::Signal;

use super::*;

/// Answers the last `task-NAME` with a call that adds the name to `ran`. It then waits at the gate
/// of that name, makes a second call, and ends.
fn worker(request: &Request) -> Reply {
    let body = request.body.to_string();
    let at = body.rfind("task-").expect("a prompt names a task");
    let name: String = body[at + 5..].chars().take_while(char::is_ascii_alphanumeric).collect();
    let has = |step: u8| body[at..].contains(&format!("echo {name}{step} "));
    let call = |step: u8| Item::shell(format!("echo {name}{step} >>ran"));
    match (has(1), has(2)) {
        (false, _) => Reply::of([call(1)]),
        (true, false) => Reply::of([Item::text("half way"), Item::gate(&name), call(2)]),
        (true, true) => Reply::text(format!("finished {name}")),
    }
}

/// Waits until the turn's first call has run, and its client has seen that.
fn half_way(fleet: &Fleet, cli: cavvy_tests::fixture::Cli, name: &str) -> Live {
    let mut live = cli.live();
    live.next("tool_result");
    fleet.world.model.wait_at(name);
    live
}

/// The client's events are those that the hubs have, and each call ran once.
#[track_caller]
fn assert_whole(fleet: &Fleet, turn: &Turn, calls: usize) {
    let stored = log(fleet, turn.session());
    let own = stored.iter().filter(|event| event["turn"] == turn.done()["turn"]);
    assert_eq!(Vec::from_iter(own.cloned()), turn.events);
    assert_eq!(turn.all("tool_call").len(), calls);
}

/// The number of the NATS server that leads the stream of events.
fn leader(fleet: &Fleet) -> usize {
    let mut nats = std::net::TcpStream::connect(fleet.nats_address(0)).unwrap();
    nats.set_read_timeout(Some(cavvy_tests::DEADLINE)).unwrap();
    write!(
        nats,
        "CONNECT {{}}\r\nSUB reply 1\r\nPUB $JS.API.STREAM.INFO.cavvy_events reply 0\r\n\r\n"
    )
    .unwrap();
    let mut lines = BufReader::new(nats).lines().map(Result::unwrap);
    let info: Value = lines.find_map(|line| serde_json::from_str(&line).ok()).unwrap();
    assert_eq!(info["config"]["num_replicas"], 3);
    info["cluster"]["leader"].as_str().unwrap()[1..].parse().unwrap()
}

fn uploaded(fleet: &Fleet, runner: usize, session: &str) -> PathBuf {
    let mut folder = fleet.runners[runner].world.state().into_os_string();
    folder.push("-uploads");
    PathBuf::from(folder).join(session)
}

#[test]
fn codex_turns_outlast_a_hub_a_nats_server_a_cable_and_a_runner() {
    let mut fleet = Fleet::with(2, 3, "lost_after = '12s'");
    for name in ["a", "b", "c"] {
        fleet.add(name, Runtime::Codex, "");
    }
    fleet.world.model.respond(worker);
    fleet.world.write("ran", "");
    let on = |fleet: &Fleet, runner: &str, task: &str| {
        let run = fleet.run(&format!("task-{task}")).args(["--upload", "--runner", runner]);
        half_way(fleet, run, task)
    };
    let [a, mut b, c] =
        [("a", "a"), ("b", "b"), ("c", "c")].map(|(runner, task)| on(&fleet, runner, task));

    let session = b.next("text")["session"].as_str().unwrap().to_owned();

    // The clients and the turns' tasks are on the first hub, and the links on the second.
    fleet.hubs[0].stop(Signal::KILL);
    fleet.world.model.release("a");
    let a = a.finish().succeeded();
    fleet.start_hub(0);

    let leader = leader(&fleet);
    fleet.nats[leader].signal(Signal::KILL);
    fleet.world.model.release("c");
    let c = c.finish().succeeded();

    // The turn ends while its runner is cut off, and its events catch up.
    fleet.runners[1].cable.cut();
    fleet.world.model.release("b");
    let ran = |at, session: &str| {
        std::fs::read_to_string(uploaded(&fleet, at, session).join("ran")).unwrap()
    };
    eventually("the turn goes on", || ran(1, &session) == "b1\nb2\n");
    fleet.runners[1].cable.mend();
    let b = b.finish().succeeded();
    for (at, (turn, name)) in [(&a, "a"), (&b, "b"), (&c, "c")].into_iter().enumerate() {
        assert_whole(&fleet, turn, 2);
        assert_eq!(ran(at, turn.session()), format!("{name}1\n{name}2\n"));
    }

    let lost = half_way(&fleet, fleet.resume(c.session(), "task-lost"), "lost");
    fleet.runners[2].world.stop(Signal::KILL);
    assert_whole(&fleet, &lost.finish().ended("interrupted", 1), 1);
    assert_eq!(fleet.listed("c")["state"], "lost");
    fleet.world.model.release("moved");
    let moved = fleet.resume(c.session(), "task-moved").turn().succeeded();
    assert_whole(&fleet, &moved, 2);
    assert_ne!(show(&fleet, c.session())["runner"], "c");
    let history = fleet.world.model.last_request();
    assert!(history.mentions("finished c") && !history.mentions("task-lost"));
    fleet.cavvy(["apply", c.session()]).output().exited(0);
    assert_eq!(fleet.world.read("ran").unwrap(), "c1\nc2\nmoved1\nmoved2\n");
    assert_eq!(stop_reasons(&fleet, c.session()), ["done", "interrupted", "done"]);
}

#[test]
fn a_runner_that_comes_back_is_fenced_off_and_keeps_what_it_did() {
    let mut fleet = small("lost_after = '6s'", "");
    fleet.add("b", Runtime::Builtin, "");
    let model = &fleet.world.model;
    model.respond(worker);
    model.release("first");
    let narrow = ["--upload", "--runner", "a", "--env", "KEPT=yes", "--max-iterations", "9"];
    let first = fleet.run("task-first").args(narrow).turn().succeeded();
    let session = first.session();
    let second = half_way(&fleet, fleet.resume(session, "task-second"), "second");
    let staying = half_way(&fleet, fleet.at(0, fleet.run("task-path")), "path");
    fleet.resume(session, "task-third").args(["--detach"]).output().exited(0);

    fleet.runners[0].cable.cut();
    second.finish().ended("interrupted", 1);
    let staying = staying.finish().ended("interrupted", 1);
    fleet.resume(staying.session(), "more").refused("NO_RUNNER").mentions(&["runner a is lost"]);
    model.release("third");
    fleet.cavvy(["attach", session]).output().exited(0);
    let moved = show(&fleet, session);
    assert_eq!(
        (&moved["runner"], &moved["env"], &moved["max_iterations"]),
        (&"b".into(), &serde_json::json!(["KEPT=yes"]), &9.into())
    );

    fleet.runners[0].cable.mend();
    let old = &fleet.runners[0].world;
    for id in [session, staying.session()] {
        let is_over = || old.cavvy(["show", "--json", id]).output().json()[0]["state"] == "closed";
        eventually("the old turn is stopped", is_over);
    }
    let kept = std::fs::read_to_string(uploaded(&fleet, 0, session).join("ran")).unwrap();
    assert_eq!(kept, "first1\nfirst2\nsecond1\n");
    assert!(!old.state().join("fleet/sessions").join(session).exists());
    fleet.cavvy(["apply", session]).output().exited(0);
    assert_eq!(fleet.world.read("ran").unwrap(), "first1\nfirst2\nthird1\nthird2\n");
    assert_eq!(stop_reasons(&fleet, session), ["done", "interrupted", "done"]);

    model.release("again");
    assert_whole(&fleet, &fleet.resume(staying.session(), "task-again").turn().succeeded(), 2);
    assert_eq!(old.read("ran").unwrap(), "path1\nagain1\nagain2\n");
}

#[test]
fn a_move_loosens_nothing_and_one_that_is_refused_changes_nothing() {
    let careful = "[profiles.careful]\npermissions = 'read-only'";
    let mut fleet = small("lost_after = '6s'", careful);
    fleet.add("b", Runtime::Builtin, &format!("max_permissions = 'edit'\n{careful}"));
    let on_a = |options: [&str; 2]| {
        let exec = fleet.exec("true").args(["--upload", "--runner", "a"]).args(options);
        exec.turn().succeeded().session().to_owned()
    };
    let [careful, full] = [["--profile", "careful"], ["--permissions", "full"]].map(on_a);
    let again = |session: &str| fleet.exec("true").option("--session", session);
    let local = fleet.runners[0].world.exec("true").option("--session", &full);
    assert!(local.output().exited(125).err().contains("the session is a hub's"));

    fleet.runners[0].cable.cut();
    fleet.await_state("a", "lost");
    assert_eq!(again(&careful).turn().succeeded().events[0]["permissions"], "read-only");
    assert!(again(&full).output().exited(125).err().contains("max_permissions"));
    fleet.cavvy(["undo", &full]).refused("NO_RUNNER");
    fleet.runners[0].cable.mend();
    fleet.await_state("a", "online");
    again(&full).turn().succeeded();
    assert_eq!([&careful, &full].map(|it| show(&fleet, it)["runner"].clone()), ["b", "a"]);
}

#[test]
fn files_are_saved_without_the_runner_s_cache_and_after_they_were_gone_for_a_turn() {
    let fleet = small("", "");
    fleet.world.write("built", "old");
    let first =
        fleet.exec("rm built; echo built >.gitignore").args(["--upload"]).turn().succeeded();
    fleet.runners[0].world.shell("find ../.local/state/cavvy/fleet/chunks -type f -name '??????????*' -delete -print | grep -q .");
    let second = fleet.exec("echo new >built").option("--session", first.session());
    assert_eq!(second.turn().succeeded().notices("not_saved"), [""; 0]);
    fleet.cavvy(["apply", first.session()]).output().exited(0);
    assert_eq!(fleet.world.read("built").unwrap(), "new\n");
}

#[test]
fn a_runner_that_is_stopping_takes_no_new_session() {
    let mut fleet = small("", "max_running = 100\n[limits]\ndrain = '10m'");
    fleet.add("b", Runtime::Builtin, "max_running = 2");
    let mut busy = [0, 1].map(|at| fleet.at(at, fleet.exec("cat")).live());
    busy.iter_mut().for_each(|turn| drop(turn.session()));
    let stopping = fleet.runners[0].world.daemon();
    stopping.signal(Signal::TERM);
    eventually("it drains", || stopping.report().contains("stopping"));
    let turn = fleet.exec("true").args(["--upload"]).turn().succeeded();
    assert_eq!(show(&fleet, turn.session())["runner"], "b");
    assert_eq!(busy.map(|turn| turn.finish().done()["stop_reason"].clone()), ["done"; 2]);
}

#[test]
fn an_ask_waits_through_the_death_of_every_hub_and_of_its_nats() {
    let mut fleet = small("", "");
    fleet.world.model.script([Reply::shell("echo once >>ran"), Reply::text("fine")]);
    let run = fleet.at(0, fleet.run("go")).args(["--permissions", "ask", "--on-ask", "wait"]);
    let mut live = run.live();
    let id = live.next("approval")["id"].as_str().unwrap().to_owned();
    fleet.hubs[0].stop(Signal::KILL);
    fleet.start_hub(0);

    let ports = fleet.hubs[0].state().join("nats/ports");
    let server = || {
        let name = std::fs::read_dir(&ports).ok()?.next()?.ok()?.file_name().into_string().ok()?;
        name.strip_prefix("nats-server_")?.strip_suffix(".ports")?.parse().ok()
    };
    let old: i32 = server().unwrap();
    rustix::process::kill_process(rustix::process::Pid::from_raw(old).unwrap(), Signal::KILL)
        .unwrap();
    fleet.cavvy(["approve", &id]).output().exited(0);
    assert_whole(&fleet, &live.finish().succeeded(), 1);
    assert_eq!(fleet.runners[0].world.read("ran").unwrap(), "once\n");

    let new = server().unwrap();
    assert_ne!(new, old);
    fleet.hubs[0].stop(Signal::KILL);
    let is_gone = || std::fs::read(format!("/proc/{new}/cmdline")).unwrap_or_default().is_empty();
    eventually("the private server ends with its hub", is_gone);
}

#[test]
fn a_runner_that_restarts_ends_its_own_turn() {
    let mut fleet = small("", "");
    fleet.world.model.respond(worker);
    let live = half_way(&fleet, fleet.at(0, fleet.run("task-cut")), "cut");
    fleet.runners[0].world.stop(Signal::KILL);
    fleet.runners[0].world.start();
    let turn = live.finish().ended("interrupted", 1);
    assert_eq!(turn.files(), ["created ran"]);
    assert_whole(&fleet, &turn, 1);
}
