//! What every harness has to do, with the same steps and the same assertions for each.

use cavvy_tests::fixture::process_table::Sleeper;
use cavvy_tests::fixture::{AcpAgent, Runtime, Turn, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use rustix::process::Signal;

use super::Stage;
use crate::policies::{answer, verdicts, waiting, with_policy};

const POLICY: &str = "
[[policy]]
name = 'never'
on = ['tool_call:bash']
matches = 'forbidden'
action = 'deny'
reason = 'not that one'

[[policy]]
name = 'careful'
on = ['tool_call:bash']
matches = 'delicate'
action = 'ask'
reason = 'it is delicate'
";

cases!(conforms:
    gemini(Stage::of(AcpAgent::Gemini)),
    qwen(Stage::of(AcpAgent::Qwen)),
    pi(Stage::of(AcpAgent::Pi)),
    goose(Stage::of(AcpAgent::Goose)),
    codex(Stage::of_runtime(Runtime::Codex)),
    opencode(Stage::of_runtime(Runtime::Opencode)),
    claude(Stage::of_runtime(Runtime::Claude)),
    builtin(Stage::of_runtime(Runtime::Builtin)),
);
/// The steps are turns of one session, since each start of an agent takes seconds.
fn conforms(mut stage: Stage) {
    let session = &changes_a_file(&stage);
    obeys_a_denial_and_an_approval(&stage, session);
    reports_a_providers_error(&stage, session);
    is_cancelled_in_a_command(&stage, session);
    stage.world.stop(Signal::TERM).exited(0);
    stage.world.start();
    // The last step shows what the model remembers after it.
    let rewind = stage.world.cavvy(["rewind", session, "--to", "2"]).turn().succeeded();
    assert_eq!(rewind.files(), ["deleted begun"]);
    resumes_and_is_read_only(&stage, session);
    assert_eq!(stage.world.model.refusals(), []);
}

/// Each call as `NAME COMMAND`, or without a command as its name.
fn calls(turn: &Turn) -> Vec<String> {
    let describe = |call: &&serde_json::Value| {
        let command = call["input"]["command"].as_str().unwrap_or_default();
        format!("{} {command}", call["name"].as_str().unwrap()).trim().to_owned()
    };
    turn.all("tool_call").iter().map(describe).collect()
}

fn errors(turn: &Turn) -> Vec<bool> {
    turn.all("tool_result").iter().map(|result| result["is_error"] == true).collect()
}

fn changes_a_file(stage: &Stage) -> String {
    let Stage { world, .. } = stage;
    world.write("old", "one\n");
    let path = world.workdir().join("new");
    stage.script([
        Reply::of([Item::text("I will write it."), Item::write(path.to_str().unwrap(), "made\n")]),
        Reply::shell("echo two >> old; echo result-$((6 * 7)); exit 3"),
        Reply::text("The answer."),
    ]);
    let turn = stage.run("Remember the number 7341.").args(["--keep"]).turn().succeeded();
    let report = turn.output.report();
    assert_eq!(turn.files(), ["created new", "modified old"], "{report}");
    assert_eq!([world.read("new").unwrap(), world.read("old").unwrap()], ["made\n", "one\ntwo\n"]);
    assert_eq!(turn.done()["text"], "The answer.");
    let calls = calls(&turn);
    assert!(matches!(&*calls[0], "write" | "edit"), "{report}");
    assert_eq!(calls[1..], ["bash echo two >> old; echo result-$((6 * 7)); exit 3"]);
    assert_eq!(errors(&turn), [false, true], "{report}");
    assert_mentions(&turn.tool_output(), &["result-42"]);

    let kinds = turn.events.iter().map(|event| event["type"].as_str().unwrap());
    let mut kinds: Vec<_> =
        kinds.filter(|kind| *kind == "text" || kind.starts_with("tool_")).collect();
    kinds.dedup();
    assert_eq!(kinds, ["text", "tool_call", "tool_result", "tool_call", "tool_result", "text"]);
    let requests = world.model.requests().len();
    assert_eq!(turn.done()["usage"]["input_tokens"], 100 * requests, "{report}");
    turn.session().into()
}

fn obeys_a_denial_and_an_approval(stage: &Stage, session: &str) {
    let Stage { world, .. } = stage;
    stage.script([
        Reply::of([Item::text("First this."), Item::shell("touch forbidden")]),
        Reply::shell("touch delicate"),
        Reply::text("One of two."),
    ]);
    let resume = with_policy(world, world.resume(session, "Touch both.").args(["--keep"]), POLICY);
    let mut live = waiting(resume);
    let approval = answer(world, &mut live, "approve");
    assert_eq!(approval["preview"].as_str().unwrap().lines().next(), Some("touch delicate"));
    let turn = live.finish().succeeded();
    assert_eq!(
        (turn.files(), verdicts(&turn)),
        (vec!["created delicate".into()], vec!["approved"])
    );
    assert_eq!(calls(&turn), ["bash touch forbidden", "bash touch delicate"]);
    assert_eq!((errors(&turn), &turn.done()["text"]), (vec![true, false], &"One of two.".into()));
    let request = stage.last_request();
    assert!(request.mentions("[Denied by policy: not that one]") && request.mentions("forbidden"));
    assert!(!request.mentions("cavvy_denied"));
}

fn reports_a_providers_error(stage: &Stage, session: &str) {
    stage.script([Reply::error(402, "the credit is spent")]);
    stage.world.resume(session, "Spend the credit.").turn().failed_with(&["the credit is spent"]);
}

fn is_cancelled_in_a_command(stage: &Stage, session: &str) {
    let (Stage { world, .. }, sleeper) = (stage, Sleeper::unique());
    stage.script([Reply::shell(format!("touch begun; {}", sleeper.command()))]);
    let live = world.resume(session, "Wait for the sleeper.").live();
    sleeper.wait_until_running();
    world.cavvy(["cancel", session]).output().exited(0);
    let turn = live.finish().ended("cancelled", 1);
    assert_eq!((turn.files(), sleeper.pid()), (vec!["created begun".into()], None));
    world.assert_no_process_left();
}

fn resumes_and_is_read_only(stage: &Stage, session: &str) {
    let Stage { world, .. } = stage;
    stage.script([Reply::shell("cat old; rm old; touch more"), Reply::text("It was 7341.")]);
    let resume = world.resume(session, "Which number?").args(["--permissions", "read-only"]);
    let turn = resume.turn().succeeded();
    assert_eq!(turn.joined("text", "delta"), "It was 7341.");
    assert_mentions(&turn.tool_output(), &["two", "Read-only file system"]);
    assert_eq!((turn.files(), world.read("more")), (vec![], None));
    assert_eq!(world.read("old").unwrap(), "one\ntwo\n");
    let request = stage.last_request();
    for earlier in ["Remember the number 7341.", "result-42", "One of two.", "not that one"] {
        assert!(request.mentions(earlier), "{earlier} is not in {}", request.body);
    }
    for rewound in ["Spend the credit.", "Wait for the sleeper.", "touch begun"] {
        assert!(!request.mentions(rewound), "{rewound} is in {}", request.body);
    }
}
