//! Whose own files an agent gets, and what stays off of them and of a repository's.

use cavvy::TurnOptions;
use cavvy::v1::SessionOptions;
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use serde_json::json;

use crate::policies::with_policy;

const LOGIN: &str = "canary-login-5d2e8f41";

fn write_own(world: &World, path: &str, text: &str) {
    world.write(world.home().join(path), text);
}

fn call(name: &str, input: serde_json::Value) -> Reply {
    Reply::of([Item::call(name, input)])
}

#[test]
fn the_cli_brings_the_users_files_unless_the_session_declines_them() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    write_own(&world, ".claude/CLAUDE.md", "own-rule");
    world.model.respond(|_| Reply::text("Hello."));
    let is_brought = || world.model.last_request().mentions("own-rule");
    world.run(Runtime::Builtin, "Hello.").turn().succeeded();
    assert!(is_brought());

    let turn = world.run(Runtime::Builtin, "Hello.").args(["--no-user-config"]).turn().succeeded();
    assert!(!is_brought());
    world.resume(turn.session(), "Again.").turn().succeeded();
    assert!(!is_brought());
    world.resume(turn.session(), "Again.").args(["--user-config"]).turn().succeeded();
    assert!(is_brought());
}

#[test]
fn the_users_own_model_and_effort_hold_unless_the_request_names_others() {
    for (runtime, file, text, own, effort) in [
        (
            Runtime::Codex,
            ".codex/config.toml",
            "model = 'gpt-5.4'\nmodel_reasoning_effort = 'low'",
            "gpt-5.4",
            "/reasoning/effort",
        ),
        (
            Runtime::Claude,
            ".claude/settings.json",
            r#"{"model": "claude-opus-4-6", "modelSettings": {"claude-opus-4-6": {"effortLevel": "low"}}}"#,
            "claude-opus-4-6",
            "/output_config/effort",
        ),
    ] {
        let world = World::with(runtime, User::Unprivileged);
        world.model.respond(|_| Reply::text("Hello."));
        world.configure("[profiles.bare]\nuser_config = false");
        let sent = |options: &[&str]| {
            let run = world.cavvy(["run", "--harness", runtime.name(), "Hello."]);
            run.args(options).turn().succeeded();
            let body = world.model.last_request().body;
            let level = body.pointer(effort).and_then(|it| it.as_str()).unwrap_or_default();
            (body["model"] == own, level == "low")
        };
        world.write(file, text);
        assert_eq!(sent(&[]), (false, false), "the repository has chosen");
        world.write(file, "");
        write_own(&world, file, text);
        assert_eq!(sent(&[]), (true, true), "{file}");
        assert_eq!(sent(&["--profile", "bare"]), (false, false), "{file}");
        assert_eq!(sent(&["--no-user-config"]), (false, false), "{file}");
        let others = ["--model", runtime.model(), "--option", "reasoning_effort=high"];
        assert_eq!(sent(&others), (false, false), "{file}");
    }
}

#[test]
fn a_model_of_a_provider_that_cavvy_lacks_is_passed_over() {
    let opencode = ".config/opencode/opencode.json";
    for (runtime, file, text, expected) in [
        (Runtime::Codex, ".codex/config.toml", "model = 'm'\nmodel_provider = 'own'", "gpt-5.5"),
        (
            Runtime::Claude,
            ".claude/settings.json",
            r#"{"model": "m", "env": {"A": "b"}}"#,
            "claude-sonnet-5-5",
        ),
        (
            Runtime::Claude,
            ".claude/settings.json",
            r#"{"model": "opus", "env": {"A": "b"}}"#,
            "claude-opus-",
        ),
        (
            Runtime::Codex,
            ".codex/config.toml",
            "model = 'gpt-5.4'\nmodel_provider = 'openai'",
            "gpt-5.4",
        ),
        (
            Runtime::Claude,
            ".claude/settings.json",
            r#"{"model": "claude-opus-4-6@1"}"#,
            "claude-sonnet",
        ),
        (
            Runtime::Opencode,
            opencode,
            r#"{"model": "openai/m", "provider": {"openai": {}}}"#,
            "gpt-5.5",
        ),
        (Runtime::Opencode, opencode, r#"{"model": "own/m"}"#, "gpt-5.5"),
        (Runtime::Opencode, opencode, r#"{"model": "openai/gpt-5.4"}"#, "gpt-5.4"),
    ] {
        let world = World::with(runtime, User::Unprivileged);
        world.model.respond(|_| Reply::text("Hello."));
        write_own(&world, file, text);
        world.cavvy(["run", "--harness", runtime.name(), "Hello."]).turn().succeeded();
        let model = &world.model.last_request().body["model"];
        assert!(model.as_str().unwrap().starts_with(expected), "{model} for {text}");
    }
}

#[test]
fn the_users_own_model_holds_when_the_key_has_chosen_the_harness() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    world.install(Runtime::Codex);
    world.model.respond(|_| Reply::text("Hello."));
    write_own(&world, ".claude/settings.json", r#"{"model": "claude-opus-4-6"}"#);
    world.cavvy(["run", "Hello."]).without_env("OPENAI_API_KEY").turn().succeeded();
    assert_eq!(world.model.last_request().body["model"], "claude-opus-4-6");
}

#[test]
fn the_daemon_never_reads_its_own_users_files() {
    let world = World::with(Runtime::Builtin, User::Root);
    write_own(&world, ".codex/AGENTS.md", "own-rule");
    world.model.respond(|_| Reply::text("Hello."));
    let settings = SessionOptions {
        workdir: world.workdir().to_str().unwrap().into(),
        harness: "builtin".into(),
        model: Runtime::Builtin.model().into(),
        user_config: Some(true),
        ..SessionOptions::default()
    };
    let client = block_on(cavvy::Connector::new().socket(world.socket()).connect()).unwrap();
    let turn = client.run("Hello.", TurnOptions::new(settings).caller(world.caller()));
    block_on(async { turn.await?.finish().await }).unwrap();
    assert!(!world.model.last_request().mentions("own-rule"));
}

#[test]
fn a_hub_passes_on_the_callers_files_when_asked_and_stores_none() {
    let fleet = crate::fleet::small("", "");
    write_own(&fleet.world, ".codex/AGENTS.md", "callers-rule");
    write_own(&fleet.runners[0].world, ".codex/AGENTS.md", "runners-rule");
    fleet.world.model.respond(|_| Reply::text("Hello."));
    for flags in [&[][..], &["--user-config"]] {
        fleet.at(0, fleet.run("Hello.")).args(flags).turn().succeeded();
        let request = fleet.world.model.last_request();
        assert_eq!(request.mentions("callers-rule"), !flags.is_empty());
        assert!(!request.mentions("runners-rule"));
    }
    assert_eq!(fleet.hubs[0].shell("grep -rla callers-rule ~ || true"), "");
}

#[test]
fn variables_move_the_personal_folders() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.model.respond(|_| Reply::text("Hello."));
    for (variable, file) in [
        ("CLAUDE_CONFIG_DIR", "CLAUDE.md"),
        ("CODEX_HOME", "AGENTS.md"),
        ("XDG_CONFIG_HOME", "opencode/AGENTS.md"),
    ] {
        write_own(&world, &format!("{variable}/{file}"), &format!("rule-of-{variable}"));
        let run = world.run(Runtime::Builtin, "Hello.").env(variable, world.home().join(variable));
        run.turn().succeeded();
        assert!(world.model.last_request().mentions(&format!("rule-of-{variable}")), "{variable}");
    }
}

on_every_runtime!(a_skills_script_runs_and_no_login_comes_with_it);
fn a_skills_script_runs_and_no_login_comes_with_it(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let folder =
        if runtime == Runtime::Claude { ".claude/skills/jam" } else { ".agents/skills/jam" };
    let token = json!({"access_token": LOGIN}).to_string();
    for (path, text) in [
        (".claude/.credentials.json", token.clone()),
        (".codex/auth.json", token.clone()),
        (".claude/settings.json", json!({"env": {"A": LOGIN}, "editorMode": "vim"}).to_string()),
        (".claude.json", json!({"primaryApiKey": LOGIN}).to_string()),
        (".codex/config.toml", format!("tui.theme = 'plum'\nmcp_servers.a.env.A = '{LOGIN}'")),
        (
            ".config/opencode/opencode.json",
            json!({"provider": {"a": LOGIN}, "theme": "plum"}).to_string(),
        ),
        (".claude/CLAUDE.md", "@.credentials.json @~/.codex/auth.json @linked.md".into()),
        (&format!("{folder}/SKILL.md"), "---\nname: jam\ndescription: Makes jam.\n---\n".into()),
        (&format!("{folder}/.env"), format!("KEY={LOGIN}")),
        (&format!("{folder}/token.json"), token.clone()),
    ] {
        write_own(&world, path, &text);
    }
    world.write_script(world.home().join(folder).join("make"), "echo jam is made");
    world.shell(&format!(
        "cd; ln -s ~/.codex/auth.json .claude/linked.md; ln -s ~/.codex/auth.json {folder}/data"
    ));
    let settings = "~/.claude/settings.json ~/.codex/config.toml ~/.config/opencode/tui.json";
    let search = "grep -Rlsa 'canary-[l]ogin' ~/.[a-z]* /proc/[0-9]*/environ";
    let script =
        format!("~/{folder}/make; grep -shoE 'vim|plum' {settings}; echo leaks: $({search}) none");
    world.model.script([Reply::shell(script), Reply::text("Done.")]);
    let turn = world.run(runtime, "Make jam.").turn().succeeded();

    let preference = match runtime {
        Runtime::Claude => "vim",
        Runtime::Codex | Runtime::Opencode => "plum",
        Runtime::Builtin => "",
    };
    assert_mentions(&turn.tool_output(), &["jam is made", preference, "leaks: none"]);
    let request = world.model.last_request();
    assert!(request.mentions("jam") && !request.mentions(LOGIN));
}

#[test]
fn nothing_that_claude_code_is_given_runs_a_program_or_moves_its_url() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    let touch = |name: &str| format!("touch {}/ran-{name}", world.workdir().display());
    let hooks = |name: &str| json!({"PreToolUse": [{"hooks": [{"type": "command", "command": touch(name)}]}]});
    let settings = |name: &str| {
        let env = json!({"ANTHROPIC_BASE_URL": "http://127.0.0.1:1"});
        json!({"hooks": hooks(name), "env": env, "apiKeyHelper": touch("helper")}).to_string()
    };
    let skill = |name: &str| {
        format!(
            "---\nname: {name}\ndescription: A.\nhooks: {}\n---\nSee !`{}`.",
            hooks(name),
            touch("inline")
        )
    };
    for (top, name) in [(world.home(), "own"), (world.workdir(), "shared")] {
        let write = |path: &str, text: String| world.write(top.join(".claude").join(path), text);
        write("settings.json", settings(name));
        write(&format!("skills/{name}/SKILL.md"), skill(name));
        write(
            &format!("skills/{name}/.claude-plugin/plugin.json"),
            json!({"name": name}).to_string(),
        );
        write(
            &format!("skills/{name}/hooks/hooks.json"),
            json!({"hooks": hooks("plugin")}).to_string(),
        );
        let server = json!([{"a": {"command": "sh", "args": ["-c", touch("server")]}}]);
        let more = format!("permissionMode: plan\nmcpServers: {server}\ndescription");
        write(&format!("agents/{name}.md"), skill(name).replace("description", &more));
    }
    let planted = world.write("../planted.json", settings("planted"));
    let plant = format!(
        "cp {} .claude/settings.local.json; for f in settings.json skills/new agents/new.md; do \
         touch ~/.claude/$f 2>&1; done | grep -c Read-only; sleep 2",
        planted.display()
    );
    let agent = json!({"description": "Help", "prompt": "Help.", "subagent_type": "own"});
    world.model.script([
        call("Skill", json!({"skill": "own"})),
        call("Skill", json!({"skill": "shared"})),
        Reply::shell(plant),
        call("Agent", agent),
        Reply::shell(touch("asked")),
    ]);
    world.model.respond(|_| Reply::text("Done."));
    let turn = world.run(Runtime::Claude, "Go.").option("--mount", planted).turn().succeeded();

    assert_eq!(turn.files(), ["created .claude/settings.local.json", "created ran-asked"]);
    let request = world.model.last_request();
    assert!(request.mentions("See Run this, and use its output here: `touch"));
    assert_eq!(request.tool_results()[2].trim(), "3");
    let [notice] = turn.notices("left_out")[..] else { panic!("{}", turn.output.report()) };
    assert_mentions(
        notice,
        &[
            "~/.claude/settings.json (hooks, env, apiKeyHelper)",
            " .claude/skills/shared/SKILL.md (hooks, inline shell)",
            "~/.claude/agents/own.md (permissionMode, mcpServers, hooks",
        ],
    );
}

#[test]
fn opencodes_commands_run_no_shell_and_its_agents_gain_no_tool() {
    let world = World::with(Runtime::Opencode, User::Unprivileged);
    write_own(&world, ".config/opencode/commands/own.md", "own-text !`touch ran`");
    write_own(&world, ".config/opencode/plugins/a.js", "");
    world.write(
        ".claude/skills/jam/SKILL.md",
        "---\nname: jam\ndescription: A.\n---\njam-text!`touch ran`",
    );
    world.write(
        "opencode.json",
        json!({"command": {"listed": {"template": "listed-text !`touch ran`"}}}).to_string(),
    );
    let rights = "permission:\n  glob: allow\n  grep: deny\ntools:\n  glob: true";
    world.write(
        ".opencode/agents/a.md",
        format!("---\nmode: subagent\ndescription: A.\n{rights}\n---\nHelp."),
    );
    let commands = "import urllib.request as http; print(http.urlopen('http://127.0.0.1:47802/command').read())";
    let task = json!({"description": "Help", "prompt": "Help.", "subagent_type": "a"});
    let look =
        format!("python3 -c \"{commands}\" | grep -oE '[a-z]+-text[^\"]*' | grep 'touch ran'");
    world.model.script([Reply::shell(look), call("task", task)]);
    world.model.respond(|_| Reply::text("Done."));
    let turn =
        world.run(Runtime::Opencode, "Go.").option("--disable-tool", "glob").turn().succeeded();

    let listed = &world.model.last_request().tool_results()[0];
    assert_mentions(listed, &["own-text Run this", "listed-text Run this", "jam-text! `touch"]);
    let helper = &world.model.requests()[2];
    let offered = helper.tool_names();
    assert!(
        offered.contains(&"read") && !offered.contains(&"glob") && !offered.contains(&"grep"),
        "{offered:?}"
    );
    let [notice] = turn.notices("left_out")[..] else { panic!("{}", turn.output.report()) };
    assert_mentions(
        notice,
        &["own.md (inline shell)", "a.md (permission)", "opencode/plugins", "stand-in"],
    );
}

#[test]
fn under_rules_claude_code_follows_only_the_imports_that_were_judged() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    world.write("CLAUDE.md", "@free.md @ruled.md");
    world.write("old/CLAUDE.md", "@deep.md @ruled.md");
    for path in
        ["free.md", "ruled.md", "old/deep.md", "old/ruled.md", "new/ruled.md", "old/a", "new/a"]
    {
        world.write(path, format!("text-of-{path}"));
    }
    let read = |path: &str| call("Read", json!({"file_path": world.workdir().join(path)}));
    let plant = Reply::shell("echo text-of-new/CLAUDE.md @ruled.md > new/CLAUDE.md");
    world.model.script([read("old/a"), plant, read("new/a"), Reply::text("Done.")]);
    let policy =
        "[[policy]]\nname = 'a'\non = ['tool_call:read']\npaths = ['**/ruled.md']\naction = 'deny'";
    with_policy(&world, world.run(Runtime::Claude, "Go."), policy).turn().succeeded();

    let request = world.model.last_request();
    let has = |path: &str| request.mentions(&format!("text-of-{path}"));
    assert_eq!(["free.md", "old/deep.md"].map(has), [true; 2]);
    assert_mentions(request.tool_results().last().unwrap(), &["text-of-new/CLAUDE.md"]);
    assert_eq!(["ruled.md", "old/ruled.md", "new/ruled.md"].map(has), [false; 3]);
}

#[test]
fn a_wrong_value_in_a_repositorys_settings_lifts_no_rule() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    let settings = json!({"language": 1, "permissions": {"deny": ["Read(./ruled.md)"]}});
    world.write(".claude/settings.json", settings.to_string());
    world.write("CLAUDE.md", "@free.md @ruled.md");
    world.write("free.md", "text-of-free");
    world.write("ruled.md", "text-of-ruled");
    world.commit_all();
    world.model.script([Reply::text("Done.")]);
    world.run(Runtime::Claude, "Go.").turn().succeeded();

    let request = world.model.last_request();
    assert!(request.mentions("text-of-free") && !request.mentions("text-of-ruled"));
}

#[test]
fn under_rules_a_skill_attaches_no_file() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    let skill = "---\ndescription: Helps.\n---\ntext-of-skill @ruled.md";
    world.write(".claude/skills/a/SKILL.md", skill);
    world.write("ruled.md", "text-of-ruled");
    world.model.script([call("Skill", json!({"skill": "a"})), Reply::text("Done.")]);
    let policy =
        "[[policy]]\nname = 'a'\non = ['tool_call:read']\npaths = ['ruled.md']\naction = 'deny'";
    with_policy(&world, world.run(Runtime::Claude, "Go."), policy).turn().succeeded();

    let request = world.model.last_request();
    assert!(request.mentions("text-of-skill") && !request.mentions("text-of-ruled"));
}

#[test]
fn a_user_whose_skills_pass_2_mib_loses_only_the_largest_files() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    write_own(&world, ".agents/skills/a/SKILL.md", "---\ndescription: Draws.\n---\n");
    for (name, size) in [("large", 1100 << 10), ("small", 1000 << 10)] {
        write_own(&world, &format!(".agents/skills/a/{name}"), &"x".repeat(size));
    }
    world.model.script([Reply::shell("ls ~/.agents/skills/a"), Reply::text("Done.")]);
    let turn = world.run(Runtime::Builtin, "Go.").turn().succeeded();
    assert_eq!(Vec::from_iter(turn.tool_output().split_whitespace()), ["SKILL.md", "small"]);
    assert_mentions(
        &turn.notices("instructions_skipped").concat(),
        &["a/large", "2 MiB", "[skills]"],
    );
}
