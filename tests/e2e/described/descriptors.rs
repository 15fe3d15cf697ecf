//! A descriptor that is wrong, and an option that it cannot honour.

use cavvy_tests::fixture::{Cli, User, World, assert_mentions};

const LEAST: &str = r#"[harnesses.mine]
protocol = "acp"
command = "true"
wire = "chat"
args = ["${GATEWAY}/v1", "${MODEL}"]
conversation = [".mine/sessions"]
"#;

#[test]
fn a_wrong_descriptor_is_refused_with_its_line() {
    let world = World::new(User::Unprivileged);
    let check = |text: &str| {
        world.configure(text);
        Cli::new(world.command(world.binary("cavvyd"))).args(["--check"]).output()
    };
    check(LEAST).exited(0);
    check(&format!("\u{feff}{}", LEAST.replace('\n', "\r\n"))).exited(0);
    let changed = [
        ("\"acp\"", "\"apc\"", 2, "did you mean `acp`?"),
        ("protocol = \"acp\"", "", 1, "needs protocol = \"acp\""),
        ("command = \"true\"", "", 1, "needs `command`"),
        ("\"chat\"", "\"chta\"", 4, "did you mean `chat`?"),
        ("${GATEWAY}", "${GATEWAY_URL}", 5, "did you mean ${GATEWAY}?"),
        ("${GATEWAY}", "http://example.com", 1, "needs ${GATEWAY}"),
        ("${MODEL}", "${MODEL", 5, "lacks its `}`"),
        (".mine/sessions", "../.ssh", 6, "without `..`"),
        (".mine/sessions", "/var/mine", 6, "relative path"),
        (".mine/sessions", ".mine/state.json", 6, "takes folders"),
        ("mine]", "codex]", 1, "choose another name"),
        ("mine]", "\"my agent\"]", 1, "only letters"),
    ];
    let added = [
        ("argz = []", "did you mean `args`?"),
        ("env = { 'A B' = '' }", "a variable's name"),
        ("env = { HOME = '/' }", "cavvy sets HOME"),
        ("files = { '.mine/sessions/x' = '' }", "overlaps"),
        ("files = { 'a.json' = '{\"m\": ${MODEL}}' }", "not JSON"),
        ("tools = { shell = 'bsh' }", "did you mean `bash`?"),
        ("tools = { shell = { iz = 'bash' } }", "did you mean `is`?"),
        ("masks = ['a/../..']", "without `..`"),
        ("mounts = ['opt']", "absolute path"),
        ("packages = ['--registry=x@1.0.0']", "NAME@1.2.3"),
        ("failed_command = '('", "unclosed group"),
        ("mcp = { prefix = 'mcp_' }", "needs ${SERVER}"),
        ("node = 'new'", "a version"),
    ];
    let changed = changed.map(|(old, new, line, why)| (LEAST.replace(old, new), line, why));
    let added = added.map(|(line, why)| (format!("{LEAST}{line}\n"), 7, why));
    for (text, line, why) in changed.into_iter().chain(added) {
        let output = check(&text);
        assert_ne!(output.code, 0, "{text}");
        assert_mentions(&output.err(), &[&format!("config.toml:{line}: "), why]);
    }
}

#[test]
fn an_option_that_the_agent_cannot_honour_is_refused_before_the_start() {
    let mut world = World::new(User::Unprivileged);
    world.configure(LEAST);
    world.start();
    let tool =
        world.write("../tool.toml", "[[tool]]\nname = 'a'\ndescription = 'b'\ncommand = ['true']");
    for (option, cause) in [
        (&["--instructions", "Be brief."][..], "no `instructions`"),
        (&["--goal"], "a goal"),
        (&["--agent", tool.to_str().unwrap()], "no `mcp`"),
        (&["--disable-tool", "bash"], "${DISABLED_TOOLS}"),
        (&["--provider-tool", "web_search"], "no provider tool"),
        (&["--option", "context_window=9000"], "no option"),
    ] {
        let run = world.cavvy(["run", "--harness", "mine"]).args(option).operands(["Hello."]);
        run.refused("CAPABILITY_UNSUPPORTED").mentions(&["mine", cause]);
    }
    assert_mentions(&world.cavvy(["install", "mine"]).output().exited(1).err(), &["`packages`"]);
    assert_eq!(world.cavvy(["ls"]).json().output().exited(0).out(), "");
}
