//! Sub-agents, each a child session.

use cavvy_proto::v1::{SessionOptions, StopReason, SubAgent, Tool};
use cavvy_tests::fixture::{Cli, User, eventually};
use serde_json::json;

use super::*;
use crate::policies::{answer, verdicts, waiting};

fn with_agents(world: &World, runtime: Runtime, agents: &str) -> Cli {
    world.run(runtime, "hand it over").option("--agent", world.write("../agent.toml", agents))
}

fn delegate(runtime: Runtime, agent: &str) -> Reply {
    host_reply(runtime, "delegate", json!({"agent": agent, "task": "the small part"}))
}

#[test]
fn codex_hands_work_to_opencode_whose_call_is_approved_at_the_root() {
    let mut world = World::new(User::Unprivileged);
    [Runtime::Codex, Runtime::Opencode].into_iter().for_each(|runtime| world.install(runtime));
    world.configure("[host]\nmax_running = 1\n[prices.'gpt-5.5']\ninput = 1000\noutput = 0");
    world.start();
    let agents = "[[policy]]\nname = 'shell'\non = ['tool_call:bash']\naction = 'ask'\nset_labels = { shell = '1' }\n\
                  [[agent]]\nname = 'coder'\ndescription = 'Writes code.'\nharness = 'opencode'\ninstructions = 'Be brief.'";
    world.model.script([
        delegate(Runtime::Codex, "coder"),
        Reply::shell("touch by-child"),
        Reply::text("child's answer"),
        Reply::text("all done"),
    ]);
    let mut live = waiting(with_agents(&world, Runtime::Codex, agents));
    let approval = answer(&world, &mut live, "approve");
    let turn = live.finish().succeeded();
    assert_eq!(
        (&approval["agent"], verdicts(&turn), turn.files()),
        (&json!("coder"), vec!["approved"], vec!["created by-child".to_owned()])
    );
    assert_eq!(
        (&turn.done()["usage"]["calls"], &turn.done()["iterations"], &turn.done()["overlapped"]),
        (&json!(4), &json!(2), &json!(false))
    );
    turn.assert_cost("cost", 0.4);

    let requests = world.model.requests();
    assert!(
        requests[1].header("user-agent").unwrap().contains("opencode")
            && requests[1].mentions("Be brief.")
    );
    assert!(requests[1].mentions("the small part") && !requests[1].mentions("hand it over"));
    assert!(requests[3].tool_results()[0].contains("child's answer"));
    let child = turn.notices("sub_agent")[0].rsplit(' ').next().unwrap();
    let show = |session| world.cavvy(["show", "--json", session]).output().json().remove(0);
    assert_eq!(
        (&show(child)["parent"], &show(turn.session())["labels"]),
        (&turn.session().into(), &json!({"shell": "1"}))
    );
    world.assert_no_process_left();
}

#[test]
fn a_child_has_no_more_rights_or_money_and_ends_with_its_parent() {
    let runtime = Runtime::Builtin;
    let world = World::configured(
        runtime,
        User::Unprivileged,
        "[prices.'gpt-5.5']\ninput = 1000\noutput = 0",
    );
    let run = |more: &str| {
        with_agents(&world, runtime, &format!("[[agent]]\nname = 'a'\ndescription = 'd'\n{more}"))
    };
    run("permissions = 'full'")
        .args(["--permissions", "read-only"])
        .refused("INVALID_REQUEST")
        .mentions(&["permissions"]);
    run("allow_hosts = ['example.com']").refused("INVALID_REQUEST").mentions(&["allow_hosts"]);
    run("harness = 'codex'").refused("RUNTIME_NOT_FOUND").mentions(&["sub-agent a"]);
    run("").args(["--staged"]).refused("CAPABILITY_UNSUPPORTED");
    let deep: String = (2..=4)
        .map(|depth| {
            format!("[[{}]]\nname = 'a'\ndescription = 'd'\n", vec!["agent"; depth].join("."))
        })
        .collect();
    assert_eq!(run(&deep).output().code, 2);

    world.model.script([delegate(runtime, "a"), Reply::shell("touch x"), Reply::shell("touch y")]);
    let turn =
        run("").args(["--permissions", "read-only", "--max-cost", "0.3"]).turn().ended("budget", 1);
    assert_eq!((world.model.requests().len(), world.shell("ls")), (3, String::new()));
    turn.assert_cost("cost", 0.3);

    world.model.script([delegate(runtime, "a"), Reply::shell("touch begun; sleep 600")]);
    let mut live = run("").live();
    let session = live.session();
    eventually("the child works", || world.read("begun").is_some());
    world.cavvy(["cancel", &session]).output().exited(0);
    let sessions = world.cavvy(["ls", "--json", "-n", "2"]).output().json();
    assert!(
        sessions.iter().all(|session| session["last_stop_reason"] == "cancelled"),
        "{sessions:?}"
    );
    assert_eq!(live.finish().files(), ["created begun"]);
    world.assert_no_process_left();
}

#[test]
fn a_childs_policy_cannot_unlock_what_its_parents_has_locked() {
    let runtime = Runtime::Builtin;
    let world = World::with(runtime, User::Unprivileged);
    let lock = "[[policy]]\nname = 'taint'\non = ['tool_call:delegate']\naction = 'allow'\nset_labels = { tainted = '1' }\n\
                [[policy]]\nname = 'lock'\non = ['tool_call:bash']\nif_labels = { tainted = '1' }\naction = 'deny'";
    world.write("../lock.toml", lock);
    world.write("../copy.toml", lock);
    let run = |table: &str, label: &str| {
        let agents = format!(
            "policies = ['lock.toml']\n[[agent]]\nname = 'a'\ndescription = 'd'\npolicies = ['copy.toml']\n\
             [[agent.agent]]\nname = 'b'\ndescription = 'd'\n\
             [[{table}.policy]]\nname = 'own'\non = ['input']\naction = 'allow'\nset_labels = {{ {label} = '0' }}"
        );
        with_agents(&world, runtime, &agents)
    };
    for (table, name) in [("agent", "sub-agent a"), ("agent.agent", "sub-agent b")] {
        let words = [name, "agent.toml:13", "\"tainted\"", "policy taint"];
        run(table, "tainted").refused("INVALID_POLICY").mentions(&words);
    }

    world.model.script([
        delegate(runtime, "a"),
        Reply::shell("touch by-child"),
        Reply::text("denied"),
        Reply::text("done"),
    ]);
    let turn = run("agent", "other").turn().succeeded();
    assert!(world.model.requests()[2].tool_results()[0].contains("Denied by policy"));
    assert_eq!(world.read("by-child"), None);
    let shown = world.cavvy(["show", "--json", turn.session()]).output().json().remove(0);
    assert_eq!(shown["labels"], json!({"other": "0", "tainted": "1"}));
}

#[test]
fn a_grandchilds_own_tool_is_run_by_the_roots_caller() {
    let runtime = Runtime::Builtin;
    let world = World::with(runtime, User::Unprivileged);
    let agent = |name: &str, options| {
        vec![SubAgent { name: name.into(), description: String::new(), options: Some(options) }]
    };
    let tools = vec![Tool { name: "ask".into(), ..Tool::default() }];
    let inner = agent("b", SessionOptions { tools, ..Default::default() });
    let mut request = world.run_request(runtime, "go");
    request.options.as_mut().unwrap().agents =
        agent("a", SessionOptions { agents: inner, ..Default::default() });
    world.model.script([
        delegate(runtime, "a"),
        delegate(runtime, "b"),
        host_reply(runtime, "ask", json!({})),
    ]);
    world.model.respond(|request| Reply::text(format!("({})", request.tool_results()[0])));
    let (_, done) = serve(&world, world.grpc().run(request), |kind| {
        if let Kind::ToolRequest(request) = kind { Some(Ok(request.agent.clone())) } else { None }
    });
    assert_eq!((done.stop_reason(), &*done.text), (StopReason::Done, "(((a/b)))"));
}

#[test]
fn after_a_refusal_no_child_calls_the_model() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let task = host_call(Runtime::Builtin, "delegate", json!({"agent": "a", "task": "work"}));
    world.model.script([Reply::of([Item::shell("touch refused"), task])]);
    let agents = "[[policy]]\nname = 'p'\non = ['tool_call:bash']\naction = 'ask'\n[[agent]]\nname = 'a'\ndescription = 'd'";
    with_agents(&world, Runtime::Builtin, agents).turn().ended("denied", 1);
    assert_eq!(world.model.requests().len(), 1);
}
