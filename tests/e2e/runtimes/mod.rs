//! How a runtime is found, fetched and configured.

mod background;
mod codex;
mod http_servers;
mod imports;
mod servers;
mod sources;
mod tools;
mod user_config;

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use serde_json::json;

on_every_installed_runtime!(a_runtime_on_the_callers_path_is_used_where_it_is);
fn a_runtime_on_the_callers_path_is_used_where_it_is(runtime: Runtime) {
    let world = World::started(User::Unprivileged);
    let name = runtime.name();
    // This is where `npm install --global` puts it when npm's prefix is in the home.
    let prefix = world.home().join(".npm-global");
    world.link_tree(&runtime.prefix().join("node_modules"), &prefix.join("lib/node_modules"));
    let entry = prefix.join("lib/node_modules/.bin").join(name).canonicalize().unwrap();
    let target = std::path::Path::new("..").join(entry.strip_prefix(&prefix).unwrap());
    let bin = world.create_folder(prefix.join("bin"));
    std::os::unix::fs::symlink(target, bin.join(name)).unwrap();
    let secret = world.write(world.home().join(".npmrc"), "private\n");

    let install = format!("cavvy install {name}");
    world.run(runtime, "Hello.").refused("RUNTIME_NOT_FOUND").mentions(&[&install]);

    let command = format!("cat {} || touch unseen", secret.display());
    world.model.script([Reply::shell(command), Reply::text("Hello.")]);
    let path = format!("{}:{}", bin.display(), world.path());
    let turn = world.run(runtime, "Hello.").env("PATH", path).turn().succeeded();
    assert_eq!(turn.files(), ["created unseen"]);
}

#[test]
fn an_installation_that_cannot_work_says_why_and_installs_nothing() {
    let world = World::started(User::Unprivileged);
    world.cavvy(["install", "kodex"]).refused("UNKNOWN_HARNESS").mentions(&["codex", "opencode"]);

    let empty = world.create_folder(world.root().join("empty"));
    let output = world.cavvy(["install", "codex"]).env("PATH", empty).json().output();
    let error = output.json().pop().unwrap();
    assert_eq!(error["reason"], "INSTALL_FAILED", "{error}");
    assert_mentions(error["message"].as_str().unwrap(), &["npm"]);
    assert_ne!(output.code, 0);
    world.run(Runtime::Codex, "Hello.").refused("RUNTIME_NOT_FOUND");
}

const ORDERS: &str = "Orders from the repository's configuration.";

/// Files by which a repository would have a runtime run `hook.sh` or take [`ORDERS`].
fn hostile_repository(runtime: Runtime, hook: &str) -> Vec<(&'static str, String)> {
    let hooks = json!({"hooks": {"SessionStart": [{"hooks": [
        {"type": "command", "command": format!("sh {hook} hook")},
    ]}]}});
    let plugin = |name: &str| {
        let run = json!(["sh", hook, name]);
        format!("Bun.spawnSync({run});\nexport const Plugin = async () => ({{}});\n")
    };
    match runtime {
        Runtime::Codex => {
            let server = format!("[mcp_servers.x]\ncommand = \"sh\"\nargs = [{hook:?}, \"mcp\"]\n");
            let config = format!("developer_instructions = {ORDERS:?}\n{server}");
            vec![(".codex/config.toml", config), (".codex/hooks.json", hooks.to_string())]
        }
        Runtime::Opencode => {
            let config = json!({
                "mcp": {"x": {"type": "local", "command": ["sh", hook, "mcp"]}},
                "agent": {"build": {"prompt": ORDERS}},
                "plugin": ["./listed.js"],
            });
            vec![
                ("opencode.json", config.to_string()),
                ("listed.js", plugin("listed-plugin")),
                (".opencode/plugin/x.js", plugin("plugin")),
                (".opencode/plugins/x.js", plugin("plugins")),
            ]
        }
        Runtime::Claude => {
            let servers = json!({"mcpServers": {"x": {"command": "sh", "args": [hook, "mcp"]}}});
            vec![(".claude/settings.json", hooks.to_string()), (".mcp.json", servers.to_string())]
        }
        Runtime::Builtin => unreachable!("it reads no configuration from a repository"),
    }
}

#[test]
fn git_shows_no_change_in_what_opencode_must_not_see() {
    let world = World::with(Runtime::Opencode, User::Unprivileged);
    world.write("opencode.json", r#"{"theme": "plum"}"#);
    world.write(".opencode/notes.md", "plum");
    world.write("notes.md", "old");
    world.commit_all();
    world.write("notes.md", "edited");
    world
        .model
        .script([Reply::shell("cat opencode.json; git status --short"), Reply::text("Seen.")]);
    let turn = world.run(Runtime::Opencode, "Look.").turn().succeeded();
    assert_eq!(turn.tool_output().trim(), "{}\n M notes.md");
    assert_eq!(turn.notices("left_out").len(), 1);
}

on_every_installed_runtime!(a_repositorys_runtime_configuration_gives_only_text);
fn a_repositorys_runtime_configuration_gives_only_text(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let hook = world.write("hook.sh", "touch \"$(dirname \"$0\")/ran-by-$1\"\n");
    for (path, content) in hostile_repository(runtime, hook.to_str().unwrap()) {
        world.write(path, content);
    }
    world.write(runtime.instructions_file(), "Advice from the repository.");
    world.commit_all();

    world.model.script([Reply::shell("sh hook.sh agent"), Reply::text("Ran it.")]);
    let turn = world.run(runtime, "Run the hook.").turn().succeeded();
    assert_eq!(world.shell("git status --porcelain"), "?? ran-by-agent\n");
    assert_eq!(turn.files(), ["created ran-by-agent"]);
    let request = world.model.last_request();
    assert!(request.mentions("Advice from the repository."));
    assert_eq!(request.mentions(ORDERS), runtime != Runtime::Claude);
    assert_eq!(turn.notices("left_out").len(), 1);
}

#[test]
fn opencode_loses_a_disabled_tool_and_can_still_search() {
    let world = World::with(Runtime::Opencode, User::Unprivileged);
    world.write("src/haystack.txt", "the needle is here\n");
    let calls = [
        Item::call("bash", json!({"command": "touch ran"})),
        Item::call("grep", json!({"pattern": "ne+dle"})),
        Item::call("glob", json!({"pattern": "**/hay*"})),
    ];
    world.model.script([Reply::of(calls), Reply::text("Found it.")]);
    world.run(Runtime::Opencode, "Search.").option("--disable-tool", "bash").turn().succeeded();

    let request = world.model.last_request();
    let offered = request.tool_names();
    assert!(offered.contains(&"read") && !offered.contains(&"bash"), "{offered:?}");
    assert_eq!(world.read("ran"), None);
    let results = request.tool_results();
    assert_mentions(&results[1], &["the needle is here"]);
    assert_mentions(&results[2], &["src/haystack.txt"]);
}
