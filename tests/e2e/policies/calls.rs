//! A refused call stays undone, however it is made.

use std::time::Duration;

use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::{Item, Reply};
use rustix::process::Signal;
use serde_json::json;

use super::{answer, verdicts, waiting, with_policy};

const NO_RM: &str = "[[policy]]\nname = 'no_rm'\non = ['tool_call:bash']\nruns = ['rm']\naction = 'deny'\nreason = 'no rm'\n";

fn mixed_verdicts_a_bare_redirection_and_a_killed_daemon(runtime: Runtime) {
    let mut world = World::with(runtime, User::Unprivileged);
    world.write("kept", "text");
    let calls = ["touch approved", "> kept", "true && sh -c 'rm kept'"].map(Item::shell);
    world.model.script([Reply::of(calls)]);
    let run = world.run(runtime, "go").args(["--keep", "--permissions", "ask"]);
    let mut live = waiting(with_policy(&world, run, NO_RM));
    answer(&world, &mut live, "approve --always");
    answer(&world, &mut live, "deny");
    let turn = live.finish().ended("denied", 1);
    assert_eq!(verdicts(&turn), ["approved_always", "refused"]);
    assert_eq!(
        (turn.files(), world.model.requests().len()),
        (vec!["created approved".to_owned()], 1)
    );

    let session = turn.session();
    world.model.script([Reply::shell("touch again"), Reply::shell("mkdir never")]);
    let mut live = waiting(world.resume(session, "more"));
    assert_eq!(live.next("approval_resolved")["verdict"], "auto_approved");
    let ask = live.next("approval");
    let listed = world.cavvy(["approvals", "--json"]).output().json();
    assert_eq!(
        (listed.len(), &listed[0]["id"], &listed[0]["session"]),
        (1, &ask["id"], &session.into())
    );
    world.stop(Signal::KILL);
    drop(live);
    world.start();
    world.cavvy(["approve", ask["id"].as_str().unwrap()]).refused("NOT_PENDING");
    let log = world.cavvy(["log", "--json", session]).output().json();
    assert_eq!(
        (&log[log.len() - 2]["verdict"], &log[log.len() - 1]["stop_reason"]),
        (&json!("expired"), &json!("interrupted"))
    );

    world.model.script([Reply::shell("touch third"), Reply::text("fine")]);
    let resumed = world.resume(session, "go on").turn().succeeded();
    assert_eq!(verdicts(&resumed), ["auto_approved"], "`always` outlives the daemon");
    let told = world.model.last_request().tool_results();
    assert_eq!(
        told.iter().filter(|result| result.starts_with("[Denied by policy: ")).count(),
        2,
        "{told:?}"
    );
    assert_eq!(world.shell("ls; cat kept"), "again\napproved\nkept\nthird\ntext");
}
on_every_runtime!(mixed_verdicts_a_bare_redirection_and_a_killed_daemon);

fn a_call_of_a_runtimes_own_sub_agent_is_asked_about(runtime: Runtime, tool: &str, kind: &str) {
    let world = World::with(runtime, User::Unprivileged);
    let task =
        Item::call(tool, json!({"description": "help", "prompt": "do it", "subagent_type": kind}));
    world.model.script([Reply::of([task]), Reply::shell("touch by-helper")]);
    let policy = "[[policy]]\nname = 'shell'\non = ['tool_call:bash']\naction = 'ask'\n";
    let mut live = waiting(with_policy(&world, world.run(runtime, "delegate"), policy));
    assert_eq!(answer(&world, &mut live, "deny")["tool"], "bash");
    let turn = live.finish().ended("denied", 1);
    assert_eq!((turn.files().len(), world.model.requests().len()), (0, 2));
    assert_eq!(turn.joined("tool_call", "name"), "agentbash");
}
cases!(a_call_of_a_runtimes_own_sub_agent_is_asked_about:
    opencode(Runtime::Opencode, "task", "general"),
    claude(Runtime::Claude, "Agent", "general-purpose"),
);

fn edit_runs_file_tools_and_one_policy_names_them_all(runtime: Runtime, model: &str, wire: &str) {
    let mut world = World::new(User::Unprivileged);
    world.install(runtime);
    world.configure(&format!(
        "[providers.local]\nbase_url = '{}'\nwire = '{wire}'",
        world.model.url()
    ));
    world.start();
    let policy = "[[policy]]\nname = 'p'\non = ['tool_call:write']\npaths = ['*.lock']\naction = 'deny'\nreason = 'locked'\n";
    let path = |name: &str| world.workdir().join(name).display().to_string();
    let writes = [Item::write(&path("a.lock"), "a\n"), Item::write(&path("b.txt"), "b\n")];
    world.model.script([Reply::of(writes), Reply::shell("touch c")]);
    let run =
        world.run_model(runtime, &format!("local/{model}"), "go").args(["--permissions", "edit"]);
    let turn = with_policy(&world, run, policy).turn().ended("denied", 1);
    assert_eq!(
        (turn.files(), verdicts(&turn)),
        (vec!["created b.txt".to_owned()], vec!["refused"])
    );
    assert_eq!(turn.all("approval_resolved")[0]["by"], "on-ask", "with no terminal, nothing waits");
    let request = world.model.last_request();
    assert!(
        request.tool_results().contains(&"[Denied by policy: locked]".into())
            && request.mentions("a.lock")
    );
    assert!(!request.tool_names().contains(&"exec") && !request.mentions("cavvy_denied"));
}
cases!(edit_runs_file_tools_and_one_policy_names_them_all:
    codex_in_code_mode(Runtime::Codex, "gpt-6.3-astra", "responses"),
    claude(Runtime::Claude, "claude-sonnet-4-5", "messages"),
    opencode_responses(Runtime::Opencode, "gpt-5.5", "responses"),
    opencode_messages(Runtime::Opencode, "claude-sonnet-4-5", "messages"),
    opencode_with_short_ids(Runtime::Opencode, "mistral-large", "chat"),
    builtin_responses(Runtime::Builtin, "gpt-5.5", "responses"),
    builtin_messages(Runtime::Builtin, "claude-sonnet-4-5", "messages"),
);

#[test]
fn typed_input_and_a_script_are_gated_on_codex() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let typed = Item::call("write_stdin", json!({"session_id": 1, "chars": "rm kept\n"}));
    let script = json!({"type": "custom_tool_call", "call_id": "s", "name": "exec", "input": "await tools.exec_command({cmd: 'touch by-script'})"});
    world.model.script([Reply::of([typed]), Reply::of([Item::Native(script)])]);
    let run = world.run_model(Runtime::Codex, "openai/gpt-6.3-astra", "go");
    let turn = with_policy(&world, run, NO_RM).turn().ended("denied", 1);
    assert_eq!(world.model.last_request().tool_results(), ["[Denied by policy: no rm]"]);
    assert_eq!((verdicts(&turn), turn.files().len()), (vec!["refused"], 0));
}

#[test]
fn a_wait_for_a_person_is_not_the_turns_time_and_the_first_answer_wins() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.model.script([Reply::shell("touch late"), Reply::text("fine")]);
    let run = world.run(Runtime::Builtin, "go").args([
        "--permissions",
        "ask",
        "--timeout",
        "5s",
        "--detach",
        "--json",
    ]);
    let session = run.output().exited(0).json()[0]["session"].as_str().unwrap().to_owned();
    let mut attached = world.cavvy(["attach", &session]).live();
    let id = attached.next("approval")["id"].as_str().unwrap().to_owned();
    std::thread::sleep(Duration::from_secs(6));
    world.cavvy(["approve", &id]).output().exited(0);
    world.cavvy(["deny", &id]).refused("NOT_PENDING");
    assert_eq!(attached.finish().succeeded().files(), ["created late"]);
}

#[test]
fn the_hosts_policy_binds_agents_and_commands_and_may_forbid_always() {
    let mut world = World::new(User::Unprivileged);
    let ask = "[[policy]]\nname = 'push'\non = ['tool_call:bash']\nruns = ['git', 'push']\naction = 'ask'\nalways = false\n";
    let file = world.write("host.toml", format!("{NO_RM}{ask}"));
    world.configure(&format!("[host]\npolicies = [{file:?}]"));
    world.start();
    world.write("kept", "");
    world.exec("rm kept").turn().ended("denied", 125);
    world.cavvy(["exec"]).operands(["sh"]).input("rm kept\n").turn().ended("denied", 125);
    world.exec("! grep -q no_rm host.toml && ! echo > host.toml").turn().succeeded();

    world.model.script([Reply::shell("rm kept"), Reply::shell("git push")]);
    let allow = "[[policy]]\nname = 'no_rm'\non = ['tool_call']\naction = 'allow'\n";
    let mut live = waiting(with_policy(&world, world.run(Runtime::Builtin, "go"), allow));
    let id = live.next("approval")["id"].as_str().unwrap().to_owned();
    world.cavvy(["approve", "--always", &id]).refused("INVALID_REQUEST").mentions(&["always"]);
    world.cavvy(["deny", &id]).output().exited(0);
    live.finish().ended("denied", 1);
    assert!(world.read("kept").is_some());

    with_policy(
        &world,
        world.run(Runtime::Builtin, "go"),
        "[[policy]]\nname = 'a'\non = ['inptu']\naction = 'deny'",
    )
    .refused("INVALID_POLICY")
    .mentions(&["policy.toml:3"]);
}

#[test]
fn a_host_that_is_not_allowed_can_be_approved() {
    let world = World::started(User::Unprivileged);
    let script =
        format!("curl -s -o /dev/null -w '%{{http_code}}' --noproxy '' {}/x", world.model.origin());
    let mut live = waiting(world.exec(&script).args(["--allow-host", "ask"]));
    assert_eq!(answer(&world, &mut live, "deny")["phase"], "network");
    let refused = live.finish().succeeded();
    let again = || waiting(world.exec(&script).option("--session", refused.session()));
    let mut live = again();
    answer(&world, &mut live, "approve --always");
    let turns = [live.finish(), again().finish()];
    assert_eq!(verdicts(&turns[1]), ["auto_approved"]);
    let codes = [&refused, &turns[0], &turns[1]].map(|turn| turn.joined("output", "data"));
    assert_eq!((codes.join(" "), world.model.requests().len()), ("403 404 404".into(), 2));
}
