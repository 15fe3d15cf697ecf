//! What one caller brings is never used for another, even for an admin in that caller's session.

use cavvy::v1::{self, Reason, SessionOptions};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{User, World, events};
use cavvy_tests::model::{Item, Reply};
use serde_json::json;

use super::{Server, Site};

#[test]
fn a_key_is_spent_only_by_the_caller_that_brought_it() {
    let world = World::new(User::Unprivileged);
    let (url, below) = (world.model.url(), world.create_folder("below"));
    let host = format!("[host]\nworkdirs = ['~/project']\nbase_urls = [{url:?}]");
    let server = Server::start_in(world, &host);
    let (model, first) = (&server.world.model, server.token("first"));
    let [second, admin] = ["second", "boss --admin"].map(|it| server.token(it));
    let bringing = |key: &str| {
        let (provider, base_url, api_key) = ("openai".into(), url.clone(), key.into());
        let providers =
            vec![v1::ProviderAccess { provider, base_url, api_key, ..Default::default() }];
        (!key.is_empty()).then(|| v1::Caller { providers, ..Default::default() })
    };
    let agents = vec![v1::SubAgent { name: "a".into(), description: "d".into(), options: None }];
    let options =
        SessionOptions { model: "openai/gpt-5.5".into(), agents, ..server.world.options() };
    let (options, caller) = (Some(options), bringing("first-key"));
    let create = v1::CreateSessionRequest { options, caller, ..Default::default() };
    let session =
        block_on(server.client(&first).api().create_session(create)).unwrap().into_inner().id;
    let reason = |status| cavvy_proto::status::reason(&status).unwrap().0;
    let send = |token: &str, key: &str| {
        let (session, prompt, caller) = (session.clone(), "Go.".into(), bringing(key));
        let request = v1::SendTurnRequest { session, prompt, caller, ..Default::default() };
        block_on(server.client(token).api().send_turn(request))
            .map(|it| it.get_ref().turn)
            .map_err(reason)
    };

    // The later turns are queued behind the first, and the admin's starts a sub-agent.
    let delegate = Reply::of([Item::call("delegate", json!({"agent": "a", "task": "A part."}))]);
    let held = Reply::of([Item::gate("first"), Item::text("One.")]);
    model.script([
        held,
        delegate,
        Reply::text("Child."),
        Reply::text("Two."),
        Reply::text("Three."),
    ]);
    assert_eq!(send(&first, ""), Ok(1));
    model.wait_at("first");
    assert_eq!(send(&second, ""), Err(Reason::SessionNotFound));
    assert_eq!(send(&admin, ""), Err(Reason::MissingKey));
    assert_eq!(send(&admin, "admin-key"), Ok(2));
    assert_eq!(send(&first, ""), Ok(3));
    model.release("first");
    let last = v1::AttachRequest { session: session.clone(), turn: 3, ..Default::default() };
    assert_eq!(events(server.client(&first).api().attach(last)).1.text, "Three.");

    // Neither the owner at the socket nor a fork gets a key from the warm session.
    let owners = v1::ResumeRequest { caller: None, ..server.world.resume_request(&session, "Go.") };
    assert_eq!(
        reason(block_on(server.world.grpc().resume(owners.clone())).unwrap_err()),
        Reason::MissingKey
    );
    let options =
        Some(SessionOptions { workdir: below.display().to_string(), ..Default::default() });
    let fork =
        block_on(server.client(&admin).api().resume(v1::ResumeRequest { options, ..owners }));
    assert_eq!(reason(fork.unwrap_err()), Reason::MissingKey);

    let keys: Vec<_> = model.requests().iter().map(|it| it.key().unwrap().to_owned()).collect();
    assert_eq!(keys, ["first-key", "admin-key", "admin-key", "admin-key", "first-key"]);
    // The sub-agent's session belongs with its parent.
    let listed = |token: &str| server.cavvy(token, "ls --json").output().exited(0).json().len();
    assert_eq!([listed(&first), listed(&second)], [2, 0]);
}

cases!(variables_and_warm_sandboxes_stay_with_their_caller: daemon(Site::daemon()), hub(Site::hub()));
fn variables_and_warm_sandboxes_stay_with_their_caller(site: Site) {
    let [first, admin] = ["first", "boss --admin"].map(|it| site.token(it));
    let opening = site.exec(&first, "echo warm > /tmp/mark").args(["--keep", "--env", "SECRET"]);
    let session = opening.env("SECRET", "same").turn().succeeded().session().to_owned();
    let look = |token: &str| {
        let cli = site.cavvy(token, &format!("exec --keep --session {session}"));
        cli.operands(["--", "sh", "-c", "echo $SECRET; cat /tmp/mark 2>/dev/null; true"])
    };
    // A request with no variables at all falls back on the caller's earlier ones.
    let bare = |token: &str| {
        let (command, session) = (vec!["true".into()], session.clone());
        let start = v1::ExecStart { command, session, keep: true, ..Default::default() };
        let request = v1::ExecRequest { kind: Some(v1::exec_request::Kind::Start(start)) };
        let answer = block_on(site.client(token).api().exec(futures_util::stream::iter([request])));
        answer.err().map(|status| cavvy_proto::status::reason(&status).unwrap().0)
    };
    assert_eq!([bare(&admin), bare(&first)], [Some(Reason::MissingVariable), None]);
    let seen = |token: &str| {
        let cli = look(token).args(["--env", "SECRET"]).env("SECRET", "same");
        cli.turn().succeeded().joined("output", "data")
    };
    assert_eq!([seen(&first), seen(&admin)], ["same\nwarm\n", "same\n"]);
}
