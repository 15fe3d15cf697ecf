//! `cavvy doctor`, on a machine that works and on ones that do not.

use std::collections::BTreeMap;

use cavvy_tests::fixture::{Cli, KEY, Runtime, User, World, assert_mentions};

/// Each check by its name, as `HEALTH: DETAIL -> REMEDY`.
fn findings(cli: Cli, code: i32) -> BTreeMap<String, String> {
    let output = cli.json().output().exited(code);
    assert!(!output.out().contains(KEY), "{}", output.out());
    let finding = |check: &serde_json::Value| {
        let [name, health, detail, remedy] =
            ["name", "health", "detail", "remedy"].map(|key| check[key].as_str().unwrap_or(""));
        assert_eq!(health == "ok", remedy.is_empty(), "{check}");
        (name.to_owned(), format!("{health}: {detail} -> {remedy}"))
    };
    output.json().iter().map(finding).collect()
}

#[test]
fn it_tries_the_sandbox_the_runtimes_and_the_keys() {
    let mut world = World::new(User::Unprivileged);
    world.install(Runtime::Codex);
    // It answers only where the user's home is out of sight.
    let script = format!("[ ! -e {} ] && echo '0.0.1 (Claude Code)'", world.config().display());
    let claude = world.write_script(world.root().join("bin/claude"), &script);
    let url = world.model.url();
    world.configure(&format!(
        "harnesses.claude.command = {claude:?}
         [providers]
         brought = {{ base_url = '{url}', api_key_env = 'BROUGHT_KEY' }}
         unset = {{ base_url = '{url}', api_key_env = 'UNSET_KEY' }}
         filed = {{ base_url = '{url}', api_key_file = '~/key', query = {{ key = '{KEY}' }} }}
         lost = {{ base_url = '{url}', api_key_file = '~/lost' }}"
    ));
    world.write(world.home().join("key"), KEY);
    world.start();
    let doctor = || {
        let doctor = world.cavvy(["doctor"]).env("BROUGHT_KEY", KEY).env("GOOGLE_API_KEY", KEY);
        let unset = [
            "ANTHROPIC_API_KEY",
            "GEMINI_API_KEY",
            "OLLAMA_API_KEY",
            "XAI_API_KEY",
            "XAI_API_BASE",
        ];
        unset.into_iter().fold(doctor, |doctor, name| doctor.without_env(name))
    };

    let found = findings(doctor(), 0);
    for name in ["daemon", "namespaces", "root", "init", "seccomp", "overlayfs", "state"] {
        assert!(found[name].starts_with("ok: "), "{found:#?}");
    }
    let expected: [(_, &[_]); 14] = [
        ("landlock", &["ABI "]),
        ("inotify", &[" watches"]),
        ("cgroup.pids", &["ok: ", "RLIMIT_NPROC"]),
        ("runtime.codex", &["ok: ", "the tested version"]),
        ("runtime.claude", &["warning: 0.0.1 ", "is the tested version"]),
        ("runtime.opencode", &["warning: not found", "cavvy install opencode"]),
        ("provider.openai", &["ok: OPENAI_API_KEY"]),
        ("provider.anthropic", &["warning: ", "set ANTHROPIC_API_KEY"]),
        ("provider.gemini", &["ok: GOOGLE_API_KEY"]),
        ("provider.ollama", &["ok: no key is needed"]),
        ("provider.brought", &["ok: BROUGHT_KEY"]),
        ("provider.unset", &["warning: ", "set UNSET_KEY"]),
        ("provider.filed", &["ok: "]),
        ("provider.lost", &["warning: ", "home/lost"]),
    ];
    for (name, parts) in expected {
        assert_mentions(&found[name], parts);
    }
    assert!(!found.contains_key("provider.xai"));
    assert_mentions(&doctor().output().exited(0).out(), &["→ set UNSET_KEY", "Turns can run"]);
    assert_eq!(world.model.requests().len(), 0);
    assert_eq!(world.state().join("cavvy-scratch").read_dir().unwrap().count(), 0);
    world.assert_no_process_left();
}

#[test]
fn it_names_what_keeps_a_sandbox_from_being_built_and_reports_the_rest() {
    // The limits belong to the user namespace that is made here, and not to the machine.
    let limit = "echo 0 >/proc/sys/user/max_user_namespaces";
    let cover = "mount --bind /dev/null /proc/uptime";
    for (sabotage, layer, cure) in
        [(limit, "namespaces", "user.max_user_namespaces="), (cover, "root", "systempaths")]
    {
        let mut world = World::new(User::Unprivileged);
        let mut daemon = world.command("/usr/bin/unshare");
        daemon.args(["--map-root-user", "--mount", "sh", "-ec", &format!("{sabotage}; exec $0")]);
        daemon.arg(world.binary("cavvyd"));
        world.start_as(daemon);

        let found = findings(world.cavvy(["doctor"]), 1);
        assert_mentions(&found[layer], &["failed: ", cure]);
        assert_mentions(&found["seccomp"], &["not tried"]);
        assert_mentions(&found["landlock"], &["ABI "]);
        assert_mentions(&found["provider.openai"], &["ok: "]);
        world.exec("true").refused("SANDBOX_UNAVAILABLE").mentions(&[cure]);
    }
}

#[test]
fn it_says_why_the_daemon_does_not_start() {
    let world = World::new(User::Unprivileged);
    world.configure("[resources]\nscratch = 0\n");
    let found = findings(world.cavvy(["doctor"]).autostart(), 1);
    assert_mentions(&found["daemon"], &["failed: ", "config.toml:2", "scratch must be"]);
}
