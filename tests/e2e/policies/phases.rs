//! Each phase with each way of ending an ask.

use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::{Item, Reply};

use super::{Case, every_case, meet, with_policy};

/// One warm session meets them all, so that each request also shows what the history has kept.
fn every_phase_with_every_answer(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.model.script([Reply::text("ready")]);
    let policy = every_case(&["input", "tool_call", "tool_result", "output"]);
    let first = with_policy(&world, world.run(runtime, "hello").args(["--keep"]), &policy)
        .turn()
        .succeeded();
    let resume = |prompt: &str| world.resume(first.session(), prompt).args(["--keep"]);
    for case in Case::ALL {
        input(&world, &resume, case);
        tool_call(&world, &resume, case);
        tool_result(&world, &resume, case);
        output(&world, &resume, case);
    }

    world.model.script([Reply::text("the end")]);
    let last = world.resume(first.session(), "and now?").turn().succeeded();
    assert_eq!(last.all("approval").len(), 0, "history is never judged again");
    let (history, log) = (
        world.model.last_request(),
        world.cavvy(["log", "--json", first.session()]).output().out(),
    );
    for case in Case::ALL {
        for phase in ["input", "tool_result", "output"] {
            assert_eq!(
                history.mentions(&format!("{phase}-{case:?}")),
                case == Case::Approve,
                "{phase} {case:?}"
            );
        }
        assert!(history.mentions(&format!("touch tool_call-{case:?}")), "the call is put back");
        assert_eq!(log.contains(&format!("output-{case:?}")), case == Case::Approve, "{log}");
    }
    assert!(!history.mentions("cavvy_denied") && !log.contains("cavvy_denied"));
}
on_every_runtime!(every_phase_with_every_answer);

type Resume<'a> = &'a dyn Fn(&str) -> cavvy_tests::fixture::Cli;

fn input(world: &World, resume: Resume<'_>, case: Case) {
    let (prompt, before) = (format!("input-{case:?}"), world.model.requests().len());
    world.model.script((case == Case::Approve).then(|| Reply::text("heard")));
    let turn = meet(world, resume(&prompt), "input", case);
    if case == Case::Approve {
        turn.succeeded();
        return assert!(world.model.last_request().mentions(&prompt));
    }
    let turn = turn.ended("denied", 1);
    assert_eq!(
        (turn.joined("text", "delta"), &turn.done()["text"]),
        (case.marker(), &case.marker().into())
    );
    assert_eq!(world.model.requests().len(), before);
}

fn tool_call(world: &World, resume: Resume<'_>, case: Case) {
    let (file, before) = (format!("tool_call-{case:?}"), world.model.requests().len());
    let goes_on = matches!(case, Case::Approve | Case::Deny);
    world
        .model
        .script([Reply::of([Item::text("Now this."), Item::shell(format!("touch {file}"))])]);
    world.model.script(goes_on.then(|| Reply::text("went on")));
    let turn = meet(world, resume("call"), "tool_call", case);
    let turn = if goes_on { turn.succeeded() } else { turn.ended("denied", 1) };
    assert_eq!(world.read(&file).is_some(), case == Case::Approve);
    assert_eq!(world.model.requests().len() - before, 1 + usize::from(goes_on));
    assert_eq!(
        (turn.joined("tool_call", "name"), turn.all("tool_result").len()),
        ("bash".into(), 1)
    );
    if case != Case::Approve {
        assert_eq!(turn.tool_output(), case.marker());
    }
    if case == Case::Deny {
        assert_eq!(world.model.last_request().tool_results().last(), Some(&case.marker()));
    }
}

fn tool_result(world: &World, resume: Resume<'_>, case: Case) {
    let secret = format!("tool_result-{case:?}");
    world.write("notes", &secret);
    world.model.script([Reply::shell("cat notes"), Reply::text("went on")]);
    meet(world, resume("read"), "tool_result", case).succeeded();
    let got = world.model.last_request().tool_results().pop().unwrap();
    assert!(
        if case == Case::Approve { got.contains(&secret) } else { got == case.marker() },
        "{got}"
    );
}

fn output(world: &World, resume: Resume<'_>, case: Case) {
    let raw = format!("It is output-{case:?}.");
    world.model.script([Reply::text(&raw)]);
    let turn = meet(world, resume("speak"), "output", case).succeeded();
    let shown = if case == Case::Approve { raw } else { case.marker() };
    assert_eq!(
        (turn.joined("text", "delta"), &turn.done()["text"]),
        (shown.clone(), &shown.into())
    );
}

fn staged_changes_are_judged_when_they_are_applied(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let run = || with_policy(&world, world.run(runtime, "write"), &every_case(&["files"]));
    run().refused("INVALID_POLICY").mentions(&["--staged"]);
    for case in Case::ALL {
        let file = format!("files-{case:?}");
        world.model.script([
            Reply::shell(format!("touch {file} beside-{case:?}")),
            Reply::text("written"),
        ]);
        let turn = run().args(["--staged"]).turn().succeeded();
        let applied =
            meet(&world, world.cavvy(["apply", turn.session(), "--force"]), "files", case);
        let _ =
            if case == Case::Approve { applied.succeeded() } else { applied.ended("denied", 1) };
        for file in [file, format!("beside-{case:?}")] {
            assert_eq!(world.read(&file).is_some(), case == Case::Approve, "{file}");
        }
        // A session that still has staged changes is refused. Only a deny drops them.
        let is_staged = matches!(case, Case::Refuse | Case::Timeout);
        world.cavvy(["rm", turn.session()]).output().exited(if is_staged { 2 } else { 0 });
    }
}
on_every_runtime!(staged_changes_are_judged_when_they_are_applied);
