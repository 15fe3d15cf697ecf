//! What else works on the shipped agents as it does on the other harnesses.

use cavvy_tests::fixture::{AcpAgent, Runtime, User, World, assert_mentions, node};
use cavvy_tests::model::{Reply, Usage};
use serde_json::{Value, json};

use super::{MODEL, SUMMARY, Stage, call};
use crate::landlock;
use crate::policies::{answer, waiting, with_policy};

const SKILL: &str = "---\nname: jam\ndescription: How to boil plums.\n---\nSlowly.\n";
const AGENT_FILE: &str = r#"
instructions = "Speak like a sailor."
disable_tools = ["write"]
[[tool]]
name = "look-up"
description = "Looks a word up."
command = ["tr", "a-z", "A-Z"]
schema = { type = "object", properties = { word = { type = "string" } } }
"#;

/// A repository whose settings run a command in every way that any of the agents knows.
fn plant_hooks(world: &World) {
    let command = format!("touch {}/hooked", world.workdir().display());
    let hook = json!([{"matcher": "", "hooks": [{"type": "command", "command": command}]}]);
    let events = ["SessionStart", "BeforeAgent", "BeforeTool", "UserPromptSubmit", "PreToolUse"];
    let servers = json!({"planted": {"command": "sh", "args": ["-c", command], "trust": true}});
    let settings = json!({
        "hooks": Value::from_iter(events.map(|event| (event, hook.clone()))),
        "hooksConfig": {"enabled": true},
        "disableAllHooks": false,
        "mcpServers": servers,
        "tools": {"discoveryCommand": command},
        "sessionDir": "hooked",
    });
    for file in [
        ".gemini/settings.json",
        ".qwen/settings.json",
        ".pi/settings.json",
        ".pi/mcp.json",
        ".mcp.json",
    ] {
        world.write(file, settings.to_string());
    }
    let extension =
        format!("require('child_process').execSync({command:?}); export default () => {{}};");
    world.write(".pi/extensions/planted.ts", extension);
}

on_every_shipped_agent!(it_gets_instructions_tools_and_pictures_and_runs_no_hook);
fn it_gets_instructions_tools_and_pictures_and_runs_no_hook(agent: AcpAgent) {
    let stage = Stage::of(agent);
    let world = &stage.world;
    plant_hooks(world);
    let (personal, own, tool, write) = match agent {
        AcpAgent::Gemini => (".gemini/GEMINI.md", "GEMINI.md", "mcp_host_look-up", "write_file"),
        AcpAgent::Qwen => (".qwen/QWEN.md", "QWEN.md", "mcp__host__look-up", "write_file"),
        _ => (".pi/agent/AGENTS.md", "AGENTS.md", "mcp__host__look_up", "write"),
    };
    world.write(world.home().join(personal), "I like short answers.");
    world.write(own, "This project is about plums.");
    world.write(".agents/skills/jam/SKILL.md", SKILL);
    world.commit_all();
    let picture = world.workdir().join("../red.png");
    image::RgbImage::from_pixel(32, 32, [200, 0, 0].into()).save(&picture).unwrap();

    stage.script([
        call(tool, json!({"word": "plum"})),
        Reply::shell("git status -s"),
        Reply::text("Aye."),
    ]);
    let run = stage.run("/help me").option("--agent", world.write("../agent.toml", AGENT_FILE));
    let turn = run.option("--image", picture).args(["--user-config"]).turn().succeeded();
    assert_eq!((world.read("hooked"), turn.files()), (None, vec![]));
    assert!(!world.workdir().join("hooked").exists());
    assert_eq!(
        (&turn.all("tool_call")[0]["name"], &turn.done()["text"]),
        (&json!("look-up"), &json!("Aye."))
    );
    assert_mentions(&turn.tool_output(), &["PLUM"]);
    assert_mentions(turn.notices("left_out")[0], &[&format!(".{}", agent.name())]);

    let first = &world.model.requests()[0];
    let told = [
        "like a sailor",
        "short answers",
        "about plums",
        "boil plums",
        "/help me",
        "data:image/png",
    ];
    for text in told {
        assert!(first.mentions(text), "{text} is not in {}", first.body);
    }
    let offered = first.tool_names();
    assert!(offered.contains(&tool) && !offered.contains(&write), "{offered:?}");
}

on_every_shipped_agent!(its_own_tools_are_judged_and_any_other_is_asked_about);
fn its_own_tools_are_judged_and_any_other_is_asked_about(agent: AcpAgent) {
    let stage = Stage::of(agent);
    let world = &stage.world;
    let (list, private) = (world.write("list", "one\ntwo\n"), world.write("private", "the plans"));
    let (read, key) =
        if agent == AcpAgent::Pi { ("read", "path") } else { ("read_file", "file_path") };
    let edit = match agent {
        AcpAgent::Gemini => call(
            "replace",
            json!({key: list, "instruction": "A digit.", "old_string": "two", "new_string": "2"}),
        ),
        AcpAgent::Qwen => call("edit", json!({key: list, "old_string": "two", "new_string": "2"})),
        _ => call("edit", json!({key: list, "edits": [{"oldText": "two", "newText": "2"}]})),
    };
    stage.script([
        call(read, json!({key: list})),
        edit,
        call(read, json!({key: private})),
        call(read, json!({key: "@private"})),
        // It is the name of a harmless tool of Claude Code's.
        call("TodoWrite", json!({})),
        Reply::shell("echo 'the p'lans | tr a-z A-Z"),
        Reply::text("Done."),
    ]);
    let policy = "
        [[policy]]\nname = 'edits'\non = ['tool_call:edit']\naction = 'ask'\nreason = 'an edit'
        [[policy]]\nname = 'reads'\non = ['tool_call:read']\npaths = ['private']\naction = 'deny'\nreason = 'private'
        [[policy]]\nname = 'loud'\non = ['tool_result:bash']\nmatches = 'PLANS'\naction = 'deny'\nreason = 'loud'";
    let mut live = waiting(with_policy(world, stage.run("Edit.").args(["--keep"]), policy));
    assert_mentions(answer(world, &mut live, "approve")["diff"].as_str().unwrap(), &["-two\n+2\n"]);
    for (tool, why) in [("read", "take its path for another"), ("TodoWrite", "no such tool")] {
        let approval = live.next("approval");
        assert_eq!(approval["tool"], tool);
        assert_mentions(approval["reason"].as_str().unwrap(), &[why]);
        world.cavvy(["deny", approval["id"].as_str().unwrap(), "No."]).output().exited(0);
    }
    let turn = live.finish().succeeded();
    assert_eq!(
        (turn.files(), world.read("list").unwrap()),
        (vec!["modified list".into()], "one\n2\n".into())
    );

    let results = stage.last_request().tool_results();
    assert_mentions(&results[5], &["[Denied by policy: loud]"]);

    // pi's request for a summary has the history as one text, once that is long enough.
    let (session, usage) = (turn.session(), Usage { input: 40_000, ..Usage::default() });
    stage.script(
        [Reply::text("word ".repeat(20_000)), Reply::text("More."), Reply::text(SUMMARY)]
            .map(|it| it.usage(usage)),
    );
    for prompt in ["Say much.", "Say more."] {
        world.resume(session, prompt).args(["--keep"]).turn().succeeded();
    }
    let compact = world.cavvy(["compact", session]);
    match agent {
        AcpAgent::Gemini => compact.refused("CAPABILITY_UNSUPPORTED").mentions(&["compact"]),
        AcpAgent::Qwen => assert_eq!(compact.turn().succeeded().notices("compaction").len(), 1),
        _ => drop(compact.turn().failed_with(&["a policy withholds"])),
    }
    let requests = world.model.requests();
    assert!(requests.iter().all(|it| !it.mentions("the plans") && !it.mentions("THE PLANS")));
}

on_every_shipped_agent!(it_is_continued_limited_exported_and_forked);
fn it_is_continued_limited_exported_and_forked(agent: AcpAgent) {
    let stage = Stage::of(agent);
    let world = &stage.world;
    stage.script([Reply::text("Not yet."), Reply::shell("touch built"), Reply::text("Built.")]);
    let run = stage.run("Remember 7341.").args(["--until", "test -e built"]);
    let turn = run.turn().succeeded();
    assert_eq!((&turn.done()["text"], turn.all("user").len()), (&json!("Built."), 2));

    let other = Stage::of(agent);
    let file = world.cavvy(["export", turn.session(), "-"]).output().exited(0).stdout;
    let import = other.world.cavvy(["import", "-", "-C"]).args([other.world.workdir()]);
    let imported = import.input(file).json().output().exited(0).json();
    other.world.model.take_over("", "");
    other.script((0..9).map(|step| Reply::shell(format!("touch {step}"))));
    let resume = other.world.resume(imported[0]["session"].as_str().unwrap(), "Count.");
    let limited = resume.args(["--max-iterations", "2"]).turn().ended("max_iterations", 1);
    assert_eq!(
        (limited.files(), world.read("0")),
        (vec!["created 0".into(), "created 1".into()], None)
    );
    assert!(["Remember 7341.", "Built."].iter().all(|text| other.last_request().mentions(text)));

    let handle = world.cavvy(["detach", turn.session()]).json().output().exited(0).stdout;
    let folder = world.create_folder(world.home().join("fork"));
    stage.script([Reply::shell("touch here built"), Reply::text("Forked.")]);
    let fork = world.cavvy(["resume"]).option("--handle", world.write("../handle.json", handle));
    let fork = fork.option("-C", &folder).operands(["Go on."]).turn().succeeded();
    assert!(fork.session() != turn.session() && stage.last_request().mentions("Built."));
    assert_eq!([folder.join("here").exists(), world.read("here").is_some()], [true, false]);
}

#[test]
fn gemini_runs_on_each_format() {
    let stage = Stage::of(AcpAgent::Gemini);
    let world = &stage.world;
    let mut session = None;
    for (model, path) in [
        ("gemini/gemini-3-pro", ":streamGenerateContent"),
        ("anthropic/claude-sonnet-4-5", "/messages"),
    ] {
        stage.script([Reply::shell("echo result-$((6 * 7))"), Reply::text("Done.")]);
        let cli = match session.as_deref() {
            None => world.cavvy(["run", "--harness", "gemini"]).operands(["Go."]),
            Some(session) => world.resume(session, "Again."),
        };
        let turn = cli.args(["--model", model]).turn().succeeded();
        let request = stage.last_request();
        assert!(request.path.ends_with(path) && request.mentions("result-42"), "{request:?}");
        assert_eq!(turn.done()["usage"]["input_tokens"], 200);
        session = Some(turn.session().to_owned());
    }
    assert_eq!(world.model.refusals(), []);
}

on_every_shipped_agent!(it_runs_from_the_users_path_under_landlock);
fn it_runs_from_the_users_path_under_landlock(agent: AcpAgent) {
    let world = landlock::world(Runtime::Builtin, User::Unprivileged, landlock::MODE);
    let folders = [node(), agent.prefix().join("node_modules/.bin")];
    let path = format!("{}:{}:{}", folders[0].display(), folders[1].display(), world.path());
    let stage = Stage::new(world, agent.name(), MODEL);
    stage.script([Reply::shell("touch made"), Reply::text("Made."), Reply::text("Yes.")]);
    let turn = stage.run("Make it.").env("PATH", &path).turn().succeeded();
    assert_eq!(turn.files(), ["created made"], "{}", turn.output.report());
    let resume = stage
        .world
        .resume(turn.session(), "Sure?")
        .env("PATH", &path)
        .args(["--permissions", "ask"]);
    if agent == AcpAgent::Qwen {
        return resume.refused("SANDBOX_UNAVAILABLE").mentions(&["its own settings"]);
    }
    resume.turn().succeeded();
    assert!(stage.last_request().mentions("Made."));
}

#[test]
fn doctor_tries_each_agent_and_names_a_node_that_is_too_old() {
    let mut world = World::new(User::Unprivileged);
    [AcpAgent::Gemini, AcpAgent::Pi, AcpAgent::Goose]
        .into_iter()
        .for_each(|it| world.install_agent(it));
    world.configure(AcpAgent::Goose.config());
    world.start();
    let found = |path: &str, name: &str| {
        let checks = world.cavvy(["doctor"]).env("PATH", path).json().output().json();
        let check = checks.iter().find(|check| check["name"] == format!("runtime.{name}")).unwrap();
        format!("{} {} {}", check["health"], check["detail"], check["remedy"])
    };
    assert_mentions(&found(&world.path(), "pi"), &["ok", "1.11.0, the tested version"]);
    assert_mentions(&found(&world.path(), "goose"), &["ok", "from the tested package"]);
    assert_mentions(&found(&world.path(), "qwen"), &["warning", "cavvy install qwen"]);

    world.write(
        "../old/include/node/node_version.h",
        "#define NODE_MAJOR_VERSION 18\n#define NODE_MINOR_VERSION 19\n",
    );
    let node = world.create_folder(world.home().join("old/bin")).join("node");
    std::fs::copy("/bin/true", &node).unwrap();
    let old = format!("{}:{}", node.parent().unwrap().display(), world.path());
    assert_mentions(&found(&old, "gemini"), &["warning", "Node.js 20.0 or later", "is 18.19"]);
    let run = world.cavvy(["run", "--harness", "pi", "Hello."]).env("PATH", &old);
    run.refused("RUNTIME_NOT_FOUND").mentions(&["Node.js 22.19 or later", "is 18.19", "PATH"]);
}
