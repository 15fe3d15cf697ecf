//! Requests and configurations that are refused before anything starts.

use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;

#[test]
fn a_bad_request_is_refused_with_its_reason_and_remedy() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let good = || world.run(Runtime::Codex, "Hello.");
    let file = world.write("a-file", "");

    good()
        .option("-C", "no-such-folder")
        .refused("WORKDIR_NOT_FOUND")
        .mentions(&["no-such-folder"]);
    good().option("-C", file).refused("WORKDIR_NOT_FOUND").mentions(&["a-file"]);
    world.exec("true").option("-C", "no-such-folder").refused("WORKDIR_NOT_FOUND");
    (world.cavvy(["run", "--harness", "kodex", "--model", "openai/gpt-5.5"]).operands(["Hello."]))
        .refused("UNKNOWN_HARNESS")
        .mentions(&["kodex", "codex", "opencode", "claude"]);
    (world.run_model(Runtime::Codex, "nowhere/gpt-5.5", "Hello."))
        .refused("UNKNOWN_PROVIDER")
        .mentions(&["nowhere"]);
    (good().without_env("OPENAI_API_KEY")).refused("MISSING_KEY").mentions(&[
        "OPENAI_API_KEY",
        "ChatGPT",
        "subscription",
    ]);
    good().option("--disable-tool", "bash").refused("CAPABILITY_UNSUPPORTED").mentions(&["codex"]);
    world.resume("0123456789abcdef", "Hello.").refused("SESSION_NOT_FOUND");
    world.cavvy(["cancel", "0123456789abcdef"]).refused("SESSION_NOT_FOUND");

    let for_people = good().without_env("OPENAI_API_KEY").output().exited(2);
    assert_eq!(for_people.out(), "");
    assert_mentions(&for_people.err(), &["OPENAI_API_KEY"]);

    assert_eq!(world.cavvy(["ls"]).json().output().exited(0).out(), "");
    assert_eq!(world.model.requests().len(), 0);
    world.assert_no_process_left();

    world.model.script([Reply::text("Hello.")]);
    good().turn().succeeded();
}

#[test]
fn a_claude_subscription_is_not_a_key() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    (world.run(Runtime::Claude, "Hello.").without_env("ANTHROPIC_API_KEY"))
        .refused("MISSING_KEY")
        .mentions(&["ANTHROPIC_API_KEY", "Claude", "subscription"]);
}

#[test]
fn a_bad_configuration_names_the_file_the_line_and_the_nearest_key() {
    let mut world = World::new(User::Unprivileged);
    let cases = [
        ("[defaults]\n\nharnes = \"codex\"\n", 3, "harness"),
        ("# Prices.\n[prics.m]\ninput = 1.0\n", 2, "prices"),
        (
            "[providers.local]\nbase_url = \"http://example.com\"\napi_key_evn = \"K\"\n",
            3,
            "api_key_env",
        ),
        ("[limits]\nretries = \"many\"\n", 2, "many"),
        ("[limits]\n[defaults\n", 2, "]"),
    ];
    for (config, line, hint) in cases {
        world.configure(config);
        let place = format!("{}:{line}", world.config().display());
        let daemon = Cli::new(world.command(world.binary("cavvyd")));
        for cli in [daemon, world.cavvy(["ls"]).autostart()] {
            assert_mentions(&cli.output().exited(2).err(), &[&place, hint]);
        }
    }
    for (config, is_named) in [
        ("[defaults]\nconfigured = 'x'", true),
        ("[profiles.a]\nconfigured = 'x'", true),
        ("[defaults]\nmodle = 'x'", false),
    ] {
        world.configure(config);
        let said = Cli::new(world.command(world.binary("cavvyd"))).output().exited(2).err();
        assert!(said.contains("unknown key") && said.contains("configured") == is_named, "{said}");
    }
    world.configure("[defaults]\n\nharness = \"codex\"\n");
    world.start();
    world.exec("true").turn().succeeded();
}
