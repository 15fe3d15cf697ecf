//! `cavvyd --check`.

use cavvy_tests::fixture::{Cli, User, World, assert_mentions};

use super::denying;

#[test]
fn it_refuses_what_every_run_would() {
    let world = World::new(User::Unprivileged);
    world.write("../good.toml", denying("rm"));
    world.write("../bad.toml", denying("rm").replace("['rm']", "['rm:*']"));
    world.write("../skill/SKILL.md", "");
    let check = |config: &str| {
        world.configure(config);
        Cli::new(world.command(world.binary("cavvyd"))).args(["--check"]).output()
    };
    // Each text is right with the first word in place of its `@`, and wrong with the second.
    for (config, right, wrong, said) in [
        ("defaults.harness = '@'", "codex", "Codex", "did you mean codex?"),
        ("defaults.model = '@'", "openai/gpt-5.5", "gpt-5.5", "PROVIDER/NAME"),
        ("defaults.model = '@/gpt-5.5'", "openai", "opnai", "unknown provider"),
        ("[defaults]\nmodel = 'openai/@'\nmax_cost = 1", "gpt-5.5", "new", "price"),
        ("defaults.hide = ['@']", "~/.ssh", "*.pem,*.key", "by itself"),
        ("defaults.show = ['@']", ".env", ".env,.env.test", "by itself"),
        ("defaults.no_undo = ['@']", "[a]", "[a", "no_undo"),
        ("defaults.policies = ['~/@.toml']", "good", "bad", "bad.toml:4"),
        ("defaults.mounts = ['~/@']", "skill", "absent", "does not exist"),
        ("defaults.allow_hosts = ['@example.com']", "", "https://", "no scheme"),
        ("defaults.env = ['@']", "TOKEN", "A B", "NAME=VALUE"),
        ("defaults.max_iterations = @", "1", "0", "1 or more"),
        ("defaults.disable_tools = ['@']", "web", "webb", "webb"),
        ("defaults.mounts = ['~/skill']\nhost.mounts = [@]", "'~'", "", "does not allow"),
        (
            "[profiles.p]\npermissions = 'read-only'\nmounts = ['~/skill@']",
            "",
            ":rw",
            "[profiles.p]",
        ),
        (
            "harnesses.claude.native_options.reasoning_effort = '@'",
            "low",
            "lo",
            "[harnesses.claude]",
        ),
        ("skills.s.path = '~/@'", "skill", "project", "SKILL.md"),
        ("mcp_servers.m.command = '@'", "/bin/sh", "/absent/server", "[mcp_servers.m]"),
    ] {
        check(&config.replace('@', right)).exited(0);
        assert_mentions(&check(&config.replace('@', wrong)).exited(2).err(), &[said]);
    }
}
