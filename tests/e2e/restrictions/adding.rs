//! Restrictions from every source add up.

use cavvy_tests::fixture::{Fleet, Runtime, User, World};
use cavvy_tests::model::Reply;

use super::{LOOK, denied, denying, look, project, started};

#[test]
fn hidden_patterns_add_up_until_a_reset() {
    let world = started("[defaults]\nhide = ['a.txt']\n[profiles.p]\nhide = ['b.txt']");
    let (seen, session) = look(world.exec(LOOK).args(["--hide", "c.*", "--profile", "p"]));
    assert_eq!(seen, "de");
    let next = |flags: &[&str]| look(world.exec(LOOK).option("--session", &session).args(flags)).0;
    assert_eq!(next(&["--hide", "d.txt"]), "e");
    assert_eq!(next(&[]), "e");
    assert_eq!(next(&["--reset", "hide", "--hide", "plans"]), "abcd");
    assert_eq!(next(&[]), "abcd");
    assert_eq!(look(world.exec(LOOK)).0, "bcde");
}

#[test]
fn an_exception_takes_back_no_pattern_of_another_source() {
    let world = started("[defaults]\nhide = ['[ab].txt', '!b.txt']");
    let hiding = |patterns: &[&str]| {
        patterns.iter().fold(world.exec(LOOK), |cli, pattern| cli.option("--hide", pattern))
    };
    hiding(&["!a.txt"]).refused("INVALID_REQUEST").mentions(&["!a.txt", "--reset"]);
    assert_eq!(look(hiding(&[])).0, "bcde");
    assert_eq!(look(hiding(&["*.txt", "![ac].txt"])).0, "c");
}

#[test]
fn policies_add_up_and_one_given_again_replaces_its_text() {
    let mut world = World::new(User::Unprivileged);
    world.write("../default.toml", denying("id"));
    world.configure("[defaults]\npolicies = ['~/default.toml']");
    world.start();
    let first = world.write("../first.toml", denying("ls"));
    let (_, session) = look(world.exec("true").option("--policy", "../first.toml"));
    let next = |script: &str| world.exec(script).option("--session", &session);
    assert_eq!(denied(next), ["id", "ls"]);
    look(next("true").option("--policy", world.write("../other/first.toml", denying("pwd"))));
    assert_eq!(denied(next), ["id", "ls", "pwd"]);
    world.write(&first, denying("uname"));
    look(next("true").option("--policy", &first));
    assert_eq!(denied(next), ["id", "pwd", "uname"]);
    look(next("true").args(["--reset", "policies"]));
    assert_eq!(denied(next), [""; 0]);
}

#[test]
fn an_agent_file_adds_to_the_configuration_and_flags_to_both() {
    let world = started("[defaults]\nhide = ['a.txt']\ndisable_tools = ['glob']");
    let file = world.write("../agent.toml", "hide = ['b.txt']\ndisable_tools = ['grep']");
    let run = || world.run(Runtime::Builtin, "Look.").option("--agent", &file);
    run().args(["--hide", "!b.txt"]).refused("INVALID_REQUEST").mentions(&["!b.txt"]);
    world.model.script([Reply::shell(LOOK), Reply::text("Seen."), Reply::text("Again.")]);
    let turn = run().args(["--hide", "c.txt", "--disable-tool", "edit"]).turn().succeeded();
    assert_eq!(turn.tool_output().trim(), "de");
    world.resume(turn.session(), "Again.").args(["--disable-tool", "write"]).turn().succeeded();
    assert_eq!(world.model.last_request().tool_names(), ["bash", "read"]);
}

#[test]
fn they_add_up_through_a_hub() {
    let mut fleet = Fleet::start("[defaults]\nhide = ['a.txt']");
    let file = fleet.hubs[0].write("../hub.toml", denying("id"));
    fleet.add("a", Runtime::Builtin, "");
    let (hub, runner) = (&fleet.hubs[0], &fleet.runners[0].world);
    let edit = |world: &World, old: &str, new: &str| {
        world.configure(&world.read(world.config()).unwrap().replace(old, new));
    };
    edit(hub, "[defaults]", &format!("[host]\npolicies = [{file:?}]\n[defaults]"));
    edit(runner, "[defaults]", "[defaults]\nhide = ['b.txt']");
    project(&fleet.world);
    let plans = fleet.world.workdir().join("plans/*");
    let policy = |program| fleet.world.write(format!("../{program}.toml"), denying(program));

    let first = fleet.exec(LOOK).args(["--upload"]).option("--policy", policy("ls"));
    let (seen, session) = look(first.option("--hide", plans));
    assert_eq!(seen, "cd");
    let next = |script: &str| fleet.exec(script).option("--session", &session);
    assert_eq!(look(next("find . -name e.txt")).0, "", "it was not uploaded");
    assert_eq!(look(next(LOOK).args(["--hide", "c.txt"]).option("--policy", policy("pwd"))).0, "d");
    assert_eq!(denied(next), ["id", "ls", "pwd"]);
    assert_eq!(look(next(LOOK).args(["--reset", "hide", "--reset", "policies"])).0, "abcd");
    assert_eq!(denied(next), ["id"]);
    assert_eq!(look(next(LOOK)).0, "abcd");
    edit(hub, "['a.txt']", "['d.txt']");
    assert_eq!(look(next(LOOK)).0, "abc", "an edit ends the reset");
    assert_eq!(look(next(LOOK).args(["--reset", "hide"])).0, "abcd");
    assert_eq!(look(next(LOOK)).0, "abcd");

    hub.write(&file, "[[policy]");
    next("true").refused("INVALID_POLICY").mentions(&["hub.toml:1"]);
}

#[test]
fn a_session_cannot_set_a_label_of_the_hubs_policy() {
    let mut fleet = Fleet::start("[defaults]");
    fleet.add("a", Runtime::Builtin, "");
    let labelling = |label: &str| format!("{}set_labels = {{ {label} = 'no' }}", denying("ls"));
    let own = |label: &str| fleet.world.write(format!("../{label}.toml"), labelling(label));
    let first = fleet.exec("true").args(["--upload"]).option("--policy", own("tainted"));
    let (_, session) = look(first);
    let next = || fleet.exec("true").option("--session", &session);

    let hub = &fleet.hubs[0];
    let file = hub.write("../hub.toml", labelling("tainted"));
    let host = format!("[host]\npolicies = [{file:?}]\n[defaults]");
    hub.configure(&hub.read(hub.config()).unwrap().replace("[defaults]", &host));
    next().refused("INVALID_POLICY").mentions(&["tainted.toml", "the host's policy no_ls"]);
    look(next().args(["--reset", "policies"]));
    next().option("--policy", own("tainted")).refused("INVALID_POLICY");
    look(next().option("--policy", own("other")));
}

#[test]
fn read_only_does_not_go_with_a_writable_mount() {
    let world = started("");
    world.create_folder("../out");
    let exec = |permissions, mount| {
        world.exec("touch ../out/new").args(["--permissions", permissions, "--mount", mount])
    };
    exec("read-only", "~/out:rw").refused("INVALID_REQUEST").mentions(&["~/out:rw", "read-only"]);
    exec("read-only", "~/out").output().exited(1);
    assert_eq!(world.read("../out/new"), None);
    let (_, session) = look(exec("full", "~/out:rw"));
    assert_eq!(world.read("../out/new").as_deref(), Some(""));
    let later = || world.exec("true").args(["--session", &session, "--permissions", "read-only"]);
    later().refused("INVALID_REQUEST").mentions(&["--reset mounts"]);
    look(later().args(["--reset", "mounts"]));
}

#[test]
fn a_read_only_sub_agent_cannot_write_to_its_parents_mount() {
    let world = started("");
    world.create_folder("../out");
    let agent = "mounts = ['~/out:rw']\n[[agent]]\nname = 'reader'\npermissions = 'read-only'";
    let task = serde_json::json!({"agent": "reader", "task": "Try."});
    world.model.script([
        Reply::of([cavvy_tests::model::Item::call("delegate", task)]),
        Reply::shell("touch ../out/child"),
        Reply::text("Tried."),
        Reply::shell("touch ../out/parent"),
        Reply::text("Done."),
    ]);
    let file = world.write("../agent.toml", agent);
    world.run(Runtime::Builtin, "Go.").option("--agent", file).turn().succeeded();
    assert_eq!(world.shell("ls ../out"), "parent\n");
}
