//! The Rust library's closures, against the real daemon.

use std::convert::Infallible;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cavvy::v1::event::Kind;
use cavvy::v1::{Permissions, SessionOptions, StopReason, SubAgent};
use cavvy::{Client, Connector, Decision, HostTool, TurnOptions};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Barrier, Notify};

fn connected() -> (World, Client) {
    let world = World::with(Runtime::Builtin, User::current());
    let client = block_on(Connector::new().socket(world.socket()).connect()).unwrap();
    (world, client)
}

fn options(world: &World, settings: SessionOptions) -> TurnOptions {
    let usual = world.run_request(Runtime::Builtin, "").options.unwrap();
    let (workdir, harness, model) = (usual.workdir, usual.harness, usual.model);
    TurnOptions::new(SessionOptions { workdir, harness, model, ..settings }).caller(world.caller())
}

fn tool<Work>(name: &str, run: impl Fn(Value) -> Work + Send + Sync + 'static) -> HostTool
where
    Work: Future<Output = Result<Value, &'static str>> + Send + 'static,
{
    HostTool::new(name, "A tool.", json!({"type": "object"}), run)
}

/// The built-in harness makes one call at a time, and opencode does not.
#[test]
fn tools_run_side_by_side() {
    let (world, client) = connected();
    world.install(Runtime::Opencode);
    world.model.respond(|request| {
        let name = request.tool_names().into_iter().find(|name| name.ends_with("meet"));
        match name.filter(|_| request.tool_results().is_empty()) {
            Some(name) => Reply::of([1, 2].map(|n| Item::call(name, json!({"n": n})))),
            None => Reply::text("Met."),
        }
    });
    let both = Arc::new(Barrier::new(2));
    let meet = tool("meet", move |_| {
        let both = both.clone();
        async move {
            both.wait().await;
            Ok("the other came".into())
        }
    });
    let settings = world.run_request(Runtime::Opencode, "").options.unwrap();
    let options = TurnOptions::new(settings).caller(world.caller()).tool(meet);
    block_on(async { client.run("Begin.", options).await?.finish().await }).unwrap();
    assert_eq!(world.model.last_request().tool_results(), ["the other came"; 2]);
}

#[test]
fn tools_answer_their_own_agent_and_a_continuation_sends_the_agent_back() {
    let (world, client) = connected();
    let calls =
        [("meet", 1), ("meet", 2), ("fail", 3)].map(|(name, n)| Item::call(name, json!({"n": n})));
    let task = Item::call("delegate", json!({"agent": "helper", "task": "Help."}));
    world.model.script([
        Reply::of(calls),
        Reply::text("Half."),
        Reply::of([task]),
        Reply::of([Item::call("meet", json!({}))]),
        Reply::text("Helped."),
        Reply::text("Whole."),
    ]);
    let answers = Arc::new(Mutex::new(Vec::new()));
    let heard = answers.clone();
    let agents = vec![SubAgent { name: "helper".into(), ..Default::default() }];
    let options = options(&world, SessionOptions { agents, ..Default::default() })
        .tool(tool("meet", |input| async move { Ok(json!({"met": input["n"]})) }))
        .tool(tool("fail", |_| async { Err("out of order") }))
        .tool(tool("meet", |_| async { Ok("the helper's own".into()) }).of_agent("helper"))
        .continuation(move |answer| {
            heard.lock().unwrap().push(answer.clone());
            async move { Ok::<_, Infallible>((answer == "Half.").then(|| "Go on.".into())) }
        });
    let turn = block_on(client.run("Begin.", options)).unwrap();
    let session = turn.session().to_owned();
    let done = block_on(turn.finish()).unwrap();
    assert_eq!((done.stop_reason(), &done.text[..]), (StopReason::Done, "Whole."));
    assert_eq!(*answers.lock().unwrap(), ["Half.", "Whole."]);
    let requests = world.model.requests();
    assert_mentions(
        &requests[1].tool_results().concat(),
        &["{\"met\":1}", "{\"met\":2}", "out of order"],
    );
    assert!(requests[2].mentions("Go on.") && requests[4].mentions("the helper's own"));

    // The command has no closures, and says so at once.
    world.model.script([Reply::of([Item::call("fail", json!({}))]), Reply::text("A pity.")]);
    let turn = world.resume(&session, "Again.").turn().succeeded();
    assert_mentions(&turn.tool_output(), &["this client does not run the tool fail"]);
}

#[test]
fn a_caller_answers_and_steers() {
    let (world, client) = connected();
    world.model.script([Reply::shell("touch made"), Reply::text("Made.")]);
    let settings = SessionOptions { permissions: Permissions::Ask.into(), ..Default::default() };
    let options = options(&world, settings).continuation(|_| async { Err("no judge") });
    let done = block_on(async {
        let mut turn = client.run("Begin.", options).await?;
        while !matches!(turn.next().await?.unwrap().kind, Some(Kind::Approval(_))) {}
        let waiting: Vec<_> = client.approvals(Some(turn.session())).await?.try_collect().await?;
        assert_eq!(client.say(turn.session(), "Be quick.").await?, 1);
        client.answer(&waiting[0].approval.as_ref().unwrap().id, Decision::Approve).await?;
        turn.finish().await
    });
    let done = done.unwrap();
    assert_eq!(done.stop_reason(), StopReason::RuntimeError);
    assert_mentions(&done.text, &["no judge"]);
    assert!(world.read("made").is_some() && world.model.last_request().mentions("Be quick."));
}

#[test]
fn a_tool_runs_once_across_a_broken_connection_and_a_repeated_request() {
    let (world, _) = connected();
    let (relay, daemon, cut) =
        (world.root().join("relay"), world.socket(), Arc::new(Notify::new()));
    let (runs, scissors) = (Arc::new(AtomicUsize::new(0)), cut.clone());
    let count = runs.clone();
    let slow = tool("slow", move |_| {
        count.fetch_add(1, Ordering::SeqCst);
        scissors.notify_waiters();
        // The daemon gives a request up after 5 s without a caller that serves.
        async {
            tokio::time::sleep(Duration::from_secs(7)).await;
            Ok("worth the wait".into())
        }
    });
    let options = options(&world, SessionOptions::default()).tool(slow).idempotency_key("once");
    world.model.script([Reply::of([Item::call("slow", json!({}))]), Reply::text("Done.")]);
    block_on(async {
        let listener = UnixListener::bind(&relay).unwrap();
        let relaying = tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let (mut far, cut) = (UnixStream::connect(&daemon).await.unwrap(), cut.clone());
                tokio::spawn(async move {
                    tokio::select! {
                        _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                        () = cut.notified() => {}
                    }
                });
            }
        });
        let client = Connector::new().socket(relay).connect().await.unwrap();
        for _ in 0..2 {
            let turn = client.run("Begin.", options.clone()).await.unwrap();
            assert_eq!(turn.finish().await.unwrap().text, "Done.");
        }
        relaying.abort();
    });
    assert_eq!(runs.load(Ordering::SeqCst), 1);
    assert_eq!(world.model.last_request().tool_results(), ["worth the wait"]);
}
