//! `cavvy drain`, on a daemon, a hub and a runner.

use cavvy_tests::fixture::{Cli, Process, Runtime, User, World, assert_mentions, eventually};
use cavvy_tests::model::{Item, Reply};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fleet::small;

/// Starts a drain, and gives its first report.
fn draining(cli: Cli) -> (Process, Value) {
    let mut drain = cli.json().spawn();
    let progress = serde_json::from_str(&drain.line().unwrap()).unwrap();
    (drain, progress)
}

fn last(cli: Cli) -> Value {
    cli.json().output().exited(0).json().pop().unwrap()
}

#[test]
fn accepted_turns_finish_with_their_asks_and_sub_agents_and_new_ones_are_refused() {
    let mut world = World::with(Runtime::Builtin, User::Unprivileged);
    let agents = "[[policy]]\nname = 'first'\non = ['tool_call:delegate']\naction = 'ask'\n\
                  [[agent]]\nname = 'helper'\ndescription = 'Helps.'";
    world.model.script([
        Reply::of([Item::call("delegate", json!({"agent": "helper", "task": "help"}))]),
        Reply::text("the helper's answer"),
        Reply::text("first done"),
        Reply::text("second done"),
    ]);
    let run = world.run(Runtime::Builtin, "go").option("--agent", world.write("../a.toml", agents));
    let mut live = run.args(["--on-ask", "wait"]).live();
    let (session, approval) = (live.session(), live.next("approval"));
    last(world.resume(&session, "and then").args(["--detach"]));

    let mut left = world.cavvy(["drain"]).spawn();
    eventually("it says what it waits for", || left.report().contains("2 turns"));
    left.signal(Signal::INT);
    left.feed(Vec::new());
    assert_mentions(&left.finish().exited(130).err(), &[&session, "1 ask", "stays on", "--undo"]);
    world.exec("true").refused("DRAINING").mentions(&["cavvy drain --undo"]);
    world.resume(&session, "more").refused("DRAINING");

    let (undone, _) = draining(world.cavvy(["drain"]));
    last(world.cavvy(["drain", "--undo"]));
    assert_eq!(undone.finish().exited(1).json().pop().unwrap()["reason"], "CONFLICT");
    world.exec("true").turn().succeeded();

    let (drain, progress) = draining(world.cavvy(["drain"]));
    assert_eq!(
        progress,
        json!({"type": "draining", "running": 2, "waiting_approvals": 1, "sessions": [session], "waits_for_hub": false})
    );
    last(world.cavvy(["approve", approval["id"].as_str().unwrap()]));
    assert_eq!(drain.finish().exited(0).json().pop().unwrap()["draining"], true);
    world.stop(Signal::INT).exited(0);
    assert_mentions(&live.finish().succeeded().tool_output(), &["the helper's answer"]);
    world.start();
    assert_eq!(last(world.cavvy(["log", &session]))["text"], "second done");
    world.exec("true").turn().succeeded();
}

#[test]
fn a_fleets_drain_waits_for_its_runners_turns_and_outlasts_the_hub() {
    let mut fleet = small("", "");
    let mut busy = fleet.at(0, fleet.exec("cat")).live();
    let session = busy.session();
    fleet.cavvy(["drain"]).refused("NOT_OWNER");
    let (drain, progress) = draining(fleet.operator(["drain"]));
    assert_eq!(progress["sessions"], json!([session]));
    fleet.at(0, fleet.exec("true")).refused("DRAINING").mentions(&["fleet"]);
    assert!(!drain.has_exited());
    busy.finish().succeeded();
    drain.finish().exited(0);

    fleet.hubs[0].stop(Signal::TERM);
    fleet.start_hub(0);
    fleet.at(0, fleet.exec("true")).refused("DRAINING");
    last(fleet.operator(["drain", "--undo"]));
    fleet.at(0, fleet.exec("true")).output().exited(0);
}

#[test]
fn a_hub_queues_work_while_its_runner_drains_and_restarts() {
    let mut fleet = small("", "");
    let bound = fleet.at(0, fleet.exec("true")).turn().succeeded();
    let queued = |cli: Cli| {
        let mut live = cli.live();
        assert_mentions(live.next("notice")["message"].as_str().unwrap(), &["draining"]);
        live
    };
    let is_done = |mut live: cavvy_tests::fixture::Live| live.next("done")["exit_code"] == 0;

    last(fleet.operator(["runners", "drain", "a"]));
    let new = queued(fleet.at(0, fleet.exec("true")));
    fleet.exec("true").option("--session", bound.session()).turn().succeeded();
    last(fleet.operator(["runners", "drain", "a", "--undo"]));
    assert!(is_done(new));

    last(fleet.runners[0].world.cavvy(["drain"]));
    assert_eq!(fleet.listed("a")["state"], "draining");
    let old = queued(fleet.exec("echo old >>ran").option("--session", bound.session()));
    fleet.runners[0].world.stop(Signal::TERM).exited(0);
    let new = queued(fleet.at(0, fleet.exec("echo new >>ran")));
    assert_eq!(fleet.runners[0].world.read("ran"), None);
    fleet.runners[0].world.start();
    assert!(is_done(old) && is_done(new));
    assert_eq!(fleet.runners[0].world.read("ran").unwrap().lines().count(), 2);
}

#[test]
fn an_upload_moves_off_a_runner_that_has_left_unless_files_would_stay_behind() {
    let mut fleet = small("lost_after = '10m'", "");
    let upload = |script| fleet.exec(script).args(["--upload"]);
    let partial = upload("mkdir node_modules; echo a >node_modules/a").turn().succeeded();
    let later =
        "(until [ -e go ]; do sleep 0.02; done; echo later >file; sleep 99) >/dev/null 2>&1 &";
    let open = upload(later).args(["--keep", "--background"]).turn().succeeded();
    let copy = fleet.runners[0].world.state().with_file_name("cavvy-uploads").join(open.session());
    fleet.runners[0].world.write(copy.join("go"), "");
    eventually("it writes after its turn", || {
        fleet.runners[0].world.read(copy.join("file")).is_some_and(|it| !it.is_empty())
    });
    let mut running = upload("cat; echo last >file").live();
    let last_session = running.session();
    fleet.add("b", Runtime::Builtin, "");

    fleet.runners[0].world.daemon().signal(Signal::TERM);
    fleet.await_state("a", "draining");
    running.finish().succeeded();
    fleet.runners[0].world.wait_for_exit().exited(0);
    for (session, word) in [(open.session(), "later"), (&last_session, "last")] {
        fleet.exec(&format!("grep -x {word} file")).option("--session", session).turn().succeeded();
        assert_eq!(last(fleet.cavvy(["show", session]))["runner"], "b");
    }
    let mut waiting =
        fleet.exec("cat node_modules/a").option("--session", partial.session()).live();
    assert_eq!(waiting.next("notice")["code"], "queued");
    fleet.runners[0].world.start();
    assert_eq!(waiting.next("done")["exit_code"], 0);
}
