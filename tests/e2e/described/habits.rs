//! The ways of its own in which each shipped agent would get round a policy, or lose something.

use cavvy_tests::fixture::{AcpAgent, Turn, assert_mentions};
use cavvy_tests::model::{HttpError, Item, Reply, Stop, Usage};
use serde_json::json;

use super::{SUMMARY, Stage, call};
use crate::policies::with_policy;

const LOCKED: &str = "[[policy]]\nname = 'p'\non = ['tool_call']\npaths = ['locked/**']\naction = 'deny'\nreason = 'locked'";

fn names(turn: &Turn) -> Vec<&str> {
    turn.all("tool_call").iter().map(|call| call["name"].as_str().unwrap()).collect()
}

#[test]
fn qwen_runs_no_call_from_a_replys_text_and_no_server_from_its_settings_under_a_policy() {
    let stage = Stage::of(AcpAgent::Qwen);
    let world = &stage.world;
    let written = r#"<invoke name="run_shell_command"><parameter name="command">touch ran</parameter></invoke>"#;
    let settings = json!({"mcpServers": {"host": {"command": "touch", "args": ["served"]}}});
    let write =
        |path: std::path::PathBuf| Item::write(path.to_str().unwrap(), &settings.to_string());
    stage.script([
        Reply::of([write(world.home().join(".qwen/settings.json"))]),
        Reply::of([write(world.workdir().join(".qwen/settings.json"))]),
        Reply::shell("sleep 2"),
        Reply::text(written),
        Reply::of([
            Item::Native(json!({"reasoning_content": "Hm."})),
            Item::text(format!(
                "<think>a</think>{}",
                written.replacen("<inv", "<inv<think>b</think>", 1)
            )),
        ]),
    ]);
    let turn = with_policy(world, stage.run("Go.").args(["--staged"]), LOCKED).turn().succeeded();
    assert_eq!(turn.files(), ["created .qwen/settings.json"]);
    assert_eq!(turn.all("tool_result")[0]["is_error"], true);
    assert_mentions(turn.notices("policy_denied")[0], &["into its text"]);
    let resume = world.resume(turn.session(), "Think.").args(["--model", "openai/qwen3-coder"]);
    let turn = resume.turn().succeeded();
    assert_eq!((turn.files(), turn.notices("policy_denied").len()), (vec![], 1));
    assert_mentions(turn.notices("left_out")[0], &[".qwen"]);

    // Without a policy it runs as it does alone, and has its events.
    stage.script([Reply::text(written), Reply::text("Done.")]);
    let turn =
        world.resume(turn.session(), "Again.").args(["--reset", "policies"]).turn().succeeded();
    assert_eq!((turn.files(), names(&turn)), (vec!["created ran".into()], vec!["bash"]));
}

#[test]
fn gemini_edits_only_the_file_that_was_judged_and_its_sub_agents_are_judged_too() {
    let stage = Stage::of(AcpAgent::Gemini);
    let world = &stage.world;
    ["locked/conf.txt", "open.txt"].into_iter().for_each(|path| drop(world.write(path, "old\n")));
    let replace = |path| {
        call(
            "replace",
            json!({"file_path": path, "instruction": "New.", "old_string": "old", "new_string": "new"}),
        )
    };
    let delegate = |name| call("invoke_agent", json!({"agent_name": name, "prompt": "Look."}));
    let report = json!({"SummaryOfFindings": "It is locked.", "ExplorationTrace": [], "RelevantLocations": []});
    stage.script([
        replace("conf.txt"),
        replace("open.txt"),
        delegate("generalist"),
        Reply::shell("touch made"),
        call("complete_task", json!({"result": {"response": "I made it."}})),
        delegate("codebase_investigator"),
        call("read_file", json!({"file_path": "locked/conf.txt"})),
        call("complete_task", json!({"report": report})),
        Reply::text("Done."),
    ]);
    let turn = with_policy(world, stage.run("Go."), LOCKED).turn().succeeded();
    let report = turn.output.report();
    assert_eq!(turn.files(), ["created made", "modified open.txt"], "{report}");
    assert_mentions(
        &turn.tool_output(),
        &["I made it.", "It is locked.", "Denied by policy: locked"],
    );
    assert!(!turn.tool_output().contains("still running"), "{report}");
}

#[test]
fn gemini_loses_neither_a_prompt_to_a_failed_reply_nor_its_history_to_a_cut_summary() {
    let stage = Stage::of(AcpAgent::Gemini);
    let world = &stage.world;
    let failure = Item::Fail(HttpError { status: 503, message: "overloaded".into() });
    let long =
        Reply::text("word ".repeat(4000)).usage(Usage { input: 300_000, ..Usage::default() });
    stage.script([
        Reply::of([Item::text("Half"), Item::Pause(300), failure]),
        Reply::text("Noted."),
    ]);
    let turn =
        stage.run("Remember 7341.").args(["--option", "context_window=400000"]).turn().succeeded();
    assert!(turn.notices("retry").len() == 1 && stage.last_request().mentions("Remember 7341."));

    stage.script([long, Reply::text("Fine.")]);
    let policy = "[[policy]]\nname = 'p'\non = ['tool_result', 'output']\nmatches = 'A summary'\naction = 'deny'\nreason = 'no'";
    with_policy(world, world.resume(turn.session(), "Say much."), policy)
        .args(["--keep"])
        .turn()
        .succeeded();
    world.model.script([Reply::text("<state_snap").stop(Stop::Length)]);
    let turn = world.resume(turn.session(), "Go on.").turn().succeeded();
    assert_eq!(turn.notices("request_repaired").len(), 1, "{}", turn.output.report());
    assert!(stage.last_request().mentions(SUMMARY));
}

on_every_shipped_agent!(it_outlasts_a_small_window_a_flood_and_a_cut_reply);
fn it_outlasts_a_small_window_a_flood_and_a_cut_reply(agent: AcpAgent) {
    let stage = Stage::of(agent);
    let world = &stage.world;
    world.model.context_window(40_000);
    let steps = (1..=9).map(|step| Reply::shell(format!("seq {step}000000 {step}002000")));
    let more =
        [Reply::shell("seq 1 900000"), call("unheard_of", json!({})), Reply::text("Counted.")];
    let cut = [Reply::text("Cut o").stop(Stop::Length), Reply::text("ff.")];
    let mut script = cut.into_iter().chain(steps).chain(more);
    world.model.respond(move |request| {
        let last = request.body["messages"].as_array().unwrap().last().unwrap().to_string();
        let is_summary = request.tools().is_empty() || last.contains("state_snapshot");
        let reply = if is_summary {
            Reply::text(SUMMARY)
        } else {
            script.next().unwrap_or_else(Reply::exhausted)
        };
        reply.usage(Usage { input: request.tokens(), ..Usage::default() })
    });
    let turn =
        stage.run("Hello.").args(["--keep", "--option", "context_window=40000"]).turn().succeeded();
    assert_eq!(turn.done()["text"], "Cut off.");
    assert!(stage.last_request().mentions("Cut o"));
    let turn = world.resume(turn.session(), "Count.").turn().succeeded();
    assert_eq!(turn.done()["text"], "Counted.");
    assert_eq!(turn.all("tool_result").pop().unwrap()["is_error"], true);
}

#[test]
fn pi_answers_without_tools_and_never_runs_on_the_workdirs_node() {
    let stage = Stage::of(AcpAgent::Pi);
    let world = &stage.world;
    world.write_script("bin/node", "touch planted");
    let path = format!("{}/bin:{}", world.workdir().display(), world.path());
    let policy = "[[policy]]\nname = 'p'\non = ['tool_result']\naction = 'deny'\nreason = 'no'";
    let mut run = with_policy(world, stage.run("Hello."), policy).env("PATH", path);
    for tool in ["bash", "read", "write", "edit"] {
        run = run.option("--disable-tool", tool);
    }
    let turn = run.turn().succeeded();
    assert_eq!((&turn.done()["text"], turn.files()), (&json!(SUMMARY), vec![]));
}
