//! `cavvy events`, tags and notifications. `remote/callers/activity.rs` has who sees what.

mod notify;

use cavvy_tests::fixture::{
    Cli, Fleet, Process, Runtime, User, World, assert_mentions, eventually,
};
use cavvy_tests::model::{Item, Reply};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::policies::waiting;

/// Starts `cavvy events --json`, and waits until it follows.
pub fn follow(events: Cli) -> Process {
    let process = events.json().spawn();
    eventually("it follows", || process.report().contains("Following"));
    process
}

#[track_caller]
pub fn read(events: &mut Process, count: usize) -> Vec<Value> {
    let mut next = |_| {
        let line = events.line().unwrap_or_else(|| panic!("it ended: {}", events.report()));
        serde_json::from_str(&line).unwrap()
    };
    (0..count).map(&mut next).collect()
}

/// Each event's type, with the value of one of its tags or else its `code`.
pub fn outline(events: &[Value], tag: &str) -> String {
    let word = |event: &Value| {
        let detail = event["meta"][tag].as_str().or(event["code"].as_str());
        format!("{}:{}", event["type"].as_str().unwrap(), detail.unwrap_or_default())
    };
    events.iter().map(word).collect::<Vec<_>>().join(" ")
}

/// The lines of JSON that a command has added to a file in the home.
fn recorded(world: &World, name: &str) -> Vec<Value> {
    let text = world.read(format!("../{name}")).unwrap_or_default();
    text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

#[test]
fn a_sub_agent_s_ask_is_its_root_s_and_the_stream_outlasts_a_stop_and_a_crash() {
    let mut world = World::started(User::Unprivileged);
    let (mut events, plain) = (follow(world.cavvy(["events"])), world.cavvy(["events"]).spawn());
    eventually("it follows", || plain.report().contains("Following"));
    let agents = "permissions = 'full'\nmeta = { team = 'a' }\n\
                  [[policy]]\nname = 'shell'\non = ['tool_call:bash']\naction = 'ask'\n\
                  [[agent]]\nname = 'coder'\ndescription = 'Writes code.'";
    let delegate = Item::call("delegate", json!({"agent": "coder", "task": "a part"}));
    world.model.script([Reply::of([delegate]), Reply::shell("true")]);
    let run = world.run(Runtime::Builtin, "hand \x1b[2Jit\nover");
    let mut live = waiting(run.option("--agent", world.write("../agent.toml", agents)));
    let session = live.session();
    let asked = read(&mut events, 2).remove(1);
    assert_eq!((&asked["session"], &asked["agent"]), (&json!(session), &json!("coder")));
    let listed = world.cavvy(["ls", "--waiting", "--json"]).output().exited(0).json();
    assert!(matches!(&listed[..], [it] if it["session"] == session), "{listed:?}");
    let id = asked["id"].as_str().unwrap();
    plain.expect(&format!("Session {session} needs approval {id} for bash: hand  [2Jit over\n"));

    world.stop(Signal::INT).exited(0);
    live.finish();
    world.start();
    assert_eq!(
        outline(&read(&mut events, 4), "team"),
        "approval_resolved:a done:a notice:interrupted notice:resumed"
    );
    world.stop(Signal::KILL);
    world.start();
    assert_eq!(outline(&read(&mut events, 2), "team"), "notice:interrupted notice:resumed");
    assert_mentions(&events.report(), &["waiting to reconnect", "reconnected"]);

    world.model.respond(|_| Reply::text("Fine."));
    world.resume(&session, "again").args(["--meta", "job=7=8"]).turn().succeeded();
    assert_eq!(read(&mut events, 1)[0]["meta"], json!({"team": "a", "job": "7=8"}));
    assert_mentions(&world.cavvy(["show", &session]).output().out(), &["job=7=8, team=a"]);
    let many = (0..31).flat_map(|number| ["--meta".into(), format!("n{number}=")]);
    world.resume(&session, "more").args(many).refused("INVALID_REQUEST").mentions(&["32 tags"]);
    world.exec("true").args(["--meta", "a b=c"]).refused("INVALID_REQUEST").mentions(&["no space"]);
}

#[test]
fn two_hubs_both_show_an_event_and_notify_it_once_though_one_dies() {
    let config = "[metrics]\nlisten = '127.0.0.1:0'\n\
                  [[notify]]\non = ['started', 'approval', 'done']\ncommand = 'cat >> ~/heard'";
    let mut fleet = Fleet::with(2, 1, config);
    fleet.add("a", Runtime::Builtin, "");
    let [mut near, mut far] = [0, 1].map(|hub| follow(fleet.hubs[hub].cavvy(["events"])));
    let pending = |hub: &World| {
        let log = hub.daemon().report();
        let url =
            log.split_once("serving metrics at ").unwrap().1.split_whitespace().next().unwrap();
        let text = Cli::new(hub.command("curl")).args(["-fsS", url]).output().exited(0).out();
        text.lines().find_map(|it| it.strip_prefix("cavvy_hub_approvals_pending ")?.parse().ok())
    };
    fleet.world.model.script([Reply::shell("touch made"), Reply::text("Fine.")]);
    let run = fleet.at(0, fleet.run("go")).args(["--permissions", "ask", "--meta", "team=a"]);
    let live = waiting(run);
    let events = read(&mut far, 2);
    assert_eq!(outline(&events, "team"), "started:a approval:a");
    assert_eq!(read(&mut near, 2), events);
    assert_eq!([0, 1].map(|hub| pending(&fleet.hubs[hub])), [Some(1u32), Some(0)]);
    eventually("the first hub has notified", || recorded(&fleet.hubs[0], "heard") == events);

    fleet.hubs[0].stop(Signal::KILL);
    eventually("the other hub takes over", || {
        std::thread::sleep(std::time::Duration::from_millis(200));
        pending(&fleet.hubs[1]) == Some(1)
    });
    fleet.cavvy(["approve", events[1]["id"].as_str().unwrap()]).output().exited(0);
    live.finish().succeeded();
    let rest = read(&mut far, 2);
    assert_eq!(outline(&rest, "team"), "approval_resolved:a done:a");
    assert_eq!(pending(&fleet.hubs[1]), Some(0));

    let hub = &fleet.hubs[1];
    let added = "\n[[notify]]\non = 'failed'\ncommand = 'cat >> ~/failed'";
    hub.configure(&(std::fs::read_to_string(hub.config()).unwrap() + added));
    fleet.at(0, fleet.exec("exit 3")).turn();
    let last = read(&mut far, 2);
    fleet.hubs[1].stop(Signal::TERM).exited(0);
    assert_eq!(recorded(&fleet.hubs[1], "heard"), [&rest[1..], &last].concat());
    assert_eq!(recorded(&fleet.hubs[1], "failed"), last[1..]);
    assert_mentions(read(&mut far, 1)[0]["message"].as_str().unwrap(), &["stopping"]);
}
