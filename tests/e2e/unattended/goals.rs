//! Goal mode and the guards.

use cavvy_tests::fixture::{Turn, User};
use serde_json::json;

use super::*;

#[track_caller]
fn assert_blocked(turn: Turn, why: &str, calls: u64) -> Turn {
    let turn = turn.ended("blocked", 1);
    assert_eq!(
        (&turn.done()["text"], &turn.done()["iterations"]),
        (&format!("BLOCKED: {why}").into(), &calls.into())
    );
    turn
}

fn a_goal_ends_only_by_finish_or_a_rule_and_can_be_resumed(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let tool = |name, input| host_reply(runtime, name, input);
    let busy = |range: std::ops::Range<u32>| range.map(|step| Reply::shell(format!("echo {step}")));
    world.model.script([tool(
        "save_task_list",
        json!({"tasks": [{"title": "first"}, {"title": "second"}]}),
    )]);
    world.model.script(busy(0..4));
    let run =
        world.run(runtime, "build the thing").args(["--keep", "--goal", "--start-iterations", "5"]);
    let first = assert_blocked(run.turn(), "budget spent", 5);
    let resume = |prompt| world.resume(first.session(), prompt).args(["--keep"]);

    world.model.script([tool("update_task", json!({"index": 0, "done": true, "note": "easy"}))]);
    world.model.script(busy(4..13));
    assert_blocked(
        resume("go on").args(["--start-iterations", "3", "--max-iterations", "10"]).turn(),
        "budget spent",
        10,
    );
    assert!(
        world
            .model
            .last_request()
            .mentions("It is:\nbuild the thing\nYour task list:\n0. [ ] first")
    );

    world.model.script(["I", "will", "do", "it"].map(Reply::text));
    let prose = assert_blocked(
        resume("go on").args(["--start-iterations", "9"]).turn(),
        "stopped without finishing",
        4,
    );
    assert_eq!(
        prose.joined("user", "source"),
        "promptnudgenudgenudgenudge",
        "a reminder, and three nudges"
    );

    let finish = || {
        tool("finish", json!({"status": "done", "summary": "it is built", "report": {"files": 1}}))
    };
    world.model.script([finish(), Reply::shell("touch built"), finish()]);
    let turn = resume("go on").args(["--until", "test -e built"]).turn().succeeded();
    let tasks = json!([{"title": "first", "done": true, "note": "easy"}, {"title": "second", "done": false, "note": ""}]);
    let done = turn.done();
    assert_eq!(
        [&done["text"], &done["report"], &done["tasks"], &done["iterations"]],
        [&json!("DONE: it is built"), &json!({"files": 1}), &tasks, &json!(3)]
    );
    let shown = world.cavvy(["show", "--json", first.session()]).output().json().remove(0);
    assert_eq!((&shown["tasks"], &shown["goal"]), (&tasks, &json!("build the thing")));

    world.model.script([
        Reply::text("DONE: nothing to do"),
        tool("finish", json!({"status": "blocked", "summary": "no access"})),
    ]);
    let next = resume("another goal").turn().succeeded();
    assert_eq!(
        (&next.done()["text"], &next.done()["tasks"]),
        (&json!("DONE: nothing to do"), &json!([]))
    );
    assert_blocked(resume("a third").turn(), "no access", 1);
    assert_eq!(world.model.requests().len(), 24);
}
on_every_runtime!(a_goal_ends_only_by_finish_or_a_rule_and_can_be_resumed);

fn the_guards_work_without_a_goal(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let same = |count| std::iter::repeat_n(Reply::shell("echo ran >> /tmp/runs; echo same"), count);
    world.model.script(same(3).chain([Reply::shell("touch changed")]).chain(same(5)));
    let run = world.run(runtime, "work").args(["--keep", "--repeat-guard", "--failure-guard"]);
    let turn = assert_blocked(run.turn(), "stuck repeating bash", 9);
    assert_eq!((turn.all("tool_call").len(), turn.notices("repeated_call").len()), (5, 4));
    assert!(world.model.last_request().tool_results()[2].contains("already called bash"));

    let fails = |step: u32| match (runtime, step % 2) {
        (Runtime::Codex, 0) => Item::call("exec_command", json!({"wrong": step})),
        (Runtime::Opencode, 0) => {
            Item::call("read", json!({"filePath": format!("missing-{step}")}))
        }
        (Runtime::Claude, 0) => Item::call("Read", json!({"file_path": format!("missing-{step}")})),
        (Runtime::Builtin, 0) => Item::call("read", json!({"path": format!("missing-{step}")})),
        _ => Item::call("no_such_tool", json!({"step": step})),
    };
    let exits = (1..10).map(|code| Item::shell(format!("wc -l < /tmp/runs; exit {code}")));
    world.model.script([Reply::of(exits), Reply::of((0..7).map(fails)), Reply::of([fails(8)])]);
    let failing = assert_blocked(
        world.resume(turn.session(), "fail").turn(),
        "eight tool calls in a row failed",
        3,
    );
    assert!(failing.tool_output().contains('4'), "the refused calls did not run");
}
on_every_runtime!(the_guards_work_without_a_goal);

#[test]
fn what_finish_says_is_judged_as_a_reply() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let policy = "[[policy]]\nname = 'p'\non = ['output']\nmatches = 'PRIVATE'\naction = 'deny'\nreason = 'no'";
    for (report, text) in [("PRIVATE", "DONE: [Denied by policy: no]"), ("public", "DONE: so")] {
        let input = json!({"status": "done", "summary": "so", "report": {"word": report}});
        world.model.script([host_reply(Runtime::Builtin, "finish", input)]);
        let run = world.run(Runtime::Builtin, "work").args(["--goal"]);
        let turn = crate::policies::with_policy(&world, run, policy).turn().succeeded();
        assert!(
            turn.done()["text"] == text && !turn.output.out().contains("PRIVATE"),
            "{}",
            turn.output.report()
        );
    }
}
