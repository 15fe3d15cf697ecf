//! The caller, a check or the owner sends the agent back to work.

use cavvy_proto::v1::{SessionOptions, StopReason, UserSource};
use cavvy_tests::fixture::User;

use super::*;
use crate::policies::with_policy;

fn the_caller_and_a_check_continue_a_turn(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.model.script(["one", "two"].map(Reply::text));
    let mut request = world.run_request(runtime, "begin");
    (request.keep, request.options.as_mut().unwrap().continuation) = (true, Some(true));
    let (events, done) = serve(&world, world.grpc().run(request), |kind| {
        let Kind::ContinuationRequest(request) = kind else { return None };
        Some(Ok(if request.text == "one" { "not yet" } else { "" }.into()))
    });
    assert_eq!((done.stop_reason(), &*done.text, done.iterations), (StopReason::Done, "two", 2));
    assert!(world.model.last_request().mentions("not yet"));
    let session = &events[0].session;

    world.model.script([Reply::text("sure"), Reply::shell("touch built"), Reply::text("really")]);
    let turn = world
        .resume(session, "build")
        .args(["--keep", "--until", "echo the end of it >&2; test -e built"])
        .turn()
        .succeeded();
    assert_eq!(
        (&turn.done()["text"], turn.all("user").len(), turn.files().len()),
        (&"really".into(), 2, 1)
    );
    assert!(world.model.last_request().mentions("output:\n\nthe end of it"));

    world.model.respond(|_| Reply::text("again"));
    for limit in [1, 3] {
        let (before, mut asked) = (world.model.requests().len(), 0);
        let mut request = world.resume_request(session, "for ever");
        let options = SessionOptions {
            continuation: Some(true),
            max_iterations: Some(limit),
            ..Default::default()
        };
        (request.keep, request.options) = (true, Some(options));
        let (events, done) = serve(&world, world.grpc().resume(request), |_| {
            asked += 1;
            Some(Ok("go on".into()))
        });
        let is_continuation = |event: &&Event| matches!(&event.kind, Some(Kind::User(user)) if user.source() == UserSource::Continuation);
        let counts = [
            world.model.requests().len() - before,
            asked,
            events.iter().filter(is_continuation).count(),
        ];
        assert_eq!((done.stop_reason(), counts), (StopReason::MaxIterations, [limit as usize; 3]));
    }
}
on_every_runtime!(the_caller_and_a_check_continue_a_turn);

fn what_the_owner_says_reaches_the_next_request_and_stays(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.model.script([
        Reply::of([Item::gate("tool"), Item::shell("echo BETWEEN")]),
        Reply::of([Item::gate("answer"), Item::text("FINISHED")]),
        Reply::text("heard that too"),
        Reply::text("later"),
    ]);
    let policy = "[[policy]]\nname = 'p'\non = ['input']\nmatches = 'rude'\naction = 'deny'\nreason = 'manners'";
    let mut live = with_policy(&world, world.run(runtime, "work"), policy).live();
    let session = live.session();
    for (gate, text) in [("tool", "use tabs"), ("answer", "and a test")] {
        world.model.wait_at(gate);
        world.cavvy(["say", &session, "rude words"]).refused("DENIED").mentions(&["manners"]);
        world.cavvy(["say", &session, text]).output().exited(0);
        world.model.release(gate);
    }
    let turn = live.finish().succeeded();
    assert_eq!(
        (turn.joined("user", "source"), &turn.done()["text"]),
        ("promptsaysay".into(), &"heard that too".into())
    );
    world.cavvy(["say", &session, "too late"]).refused("NO_RUNNING_TURN");

    world.resume(&session, "again").turn().succeeded();
    let counts = |text: &str| {
        world
            .model
            .requests()
            .iter()
            .map(|request| request.body.to_string().matches(text).count())
            .collect::<Vec<_>>()
    };
    assert_eq!(counts("The owner says: use tabs"), [0, 1, 1, 1]);
    assert_eq!(counts("The owner says: and a test"), [0, 0, 1, 1]);
    assert_eq!((counts("rude words"), counts("too late")), (vec![0; 4], vec![0; 4]));
    let history = world.model.last_request().body.to_string();
    assert!(
        history.rfind("BETWEEN") < history.find("use tabs")
            && history.find("use tabs") < history.rfind("FINISHED")
    );
}
on_every_runtime!(what_the_owner_says_reaches_the_next_request_and_stays);

#[test]
fn a_message_outlives_a_cancel_and_a_crash_and_an_error_is_not_continued() {
    let mut world = World::with(Runtime::Builtin, User::Unprivileged);
    for crash in [false, true] {
        let gate = format!("{crash}");
        world.model.script([Reply::of([Item::gate(&gate)]), Reply::error(401, "no key")]);
        let mut live =
            world.run(Runtime::Builtin, "work").args(["--until", "touch checked; false"]).live();
        let session = live.session();
        world.model.wait_at(&gate);
        world.cavvy(["say", &session, "remember this"]).output().exited(0);
        if crash {
            world.stop(rustix::process::Signal::KILL);
            world.start();
        } else {
            world.cavvy(["cancel", &session]).output().exited(0);
            assert_eq!(live.finish().notices("say_deferred").len(), 1);
        }
        world.resume(&session, "go on").turn().failed_with(&["no key"]);
        assert!(world.model.last_request().mentions("The owner says: remember this"));
        assert_eq!(world.read("checked"), None);
    }
}

#[test]
fn a_commands_own_request_does_not_take_a_message_away() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let body =
        r#"{"model":"gpt-5.5","stream":true,"messages":[{"role":"user","content":"aside"}]}"#;
    let knock = Item::shell(format!(
        "curl -s -o /dev/null -d '{body}' http://127.0.0.1:47801/v1/chat/completions"
    ));
    world.model.script([
        Reply::of([Item::gate("tool"), knock]),
        Reply::text("to curl"),
        Reply::text("fine"),
    ]);
    let mut live = world.run(Runtime::Builtin, "work").live();
    let session = live.session();
    world.model.wait_at("tool");
    world.cavvy(["say", &session, "use tabs"]).output().exited(0);
    world.model.release("tool");
    assert_eq!(live.finish().succeeded().done()["text"], "fine");
    assert!(world.model.last_request().mentions("The owner says: use tabs"));
}
