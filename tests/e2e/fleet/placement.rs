//! Where a turn goes, when it waits, and what a hub may not make a runner do.

use cavvy::v1::{RunRequest, SessionOptions};
use cavvy_tests::fixture::{KEY, assert_mentions, events};
use cavvy_tests::model::Reply;
use rustix::process::Signal;

use super::*;

#[test]
fn a_session_goes_where_it_fits_and_stays_there() {
    let mut fleet = small("", "");
    fleet.add("b", Runtime::Codex, "");
    let place = |cli: cavvy_tests::fixture::Cli| {
        let turn = cli.turn().succeeded();
        show(&fleet, turn.session())["runner"].as_str().unwrap().to_owned()
    };
    let upload = || fleet.exec("true").args(["--upload"]);
    assert_eq!(place(upload().option("--runner", "a")), "a");
    assert_eq!(place(upload().option("--label", "runtime=codex")), "b");
    for (at, name) in [(0, "a"), (1, "b"), (0, "a"), (1, "b")] {
        assert_eq!(place(fleet.at(at, fleet.exec("true"))), name, "only it has the path");
    }
    let mut busy = fleet.at(0, fleet.exec("cat")).live();
    let session = busy.session();
    assert_eq!([(); 4].map(|()| place(upload())), ["b"; 4], "it is the least loaded");

    fleet.operator(["runners", "drain", "a"]).output().exited(0);
    assert_eq!(
        (&fleet.listed("a")["state"], &fleet.listed("a")["running"]),
        (&"draining".into(), &1.into())
    );
    busy.finish().succeeded();
    assert_eq!(place(fleet.exec("true").option("--session", &session)), "a");
    let run = || fleet.run("hello").args(["--upload"]);
    for (options, cause) in [
        (["--runner", "c"], "no runner is called \"c\""),
        (["--label", "gpu=yes"], "gpu=yes"),
        (["--harness", "claude"], "can run \"claude\""),
    ] {
        run().args(options).refused("NO_RUNNER").mentions(&[cause]);
    }
    fleet
        .at(1, fleet.run("hello"))
        .option("--model", "nowhere/m")
        .refused("UNKNOWN_PROVIDER")
        .mentions(&["runner b"]);
    fleet.operator(["runners", "drain", "a", "--undo"]).output().exited(0);
    assert_eq!(place(upload().option("--runner", "a")), "a");
    assert_eq!(
        fleet.cavvy(["ls", "--all", "--json"]).output().json().len(),
        12,
        "a refusal leaves no session"
    );
}

#[test]
fn turns_wait_in_order_in_a_queue_that_outlasts_the_hub_and_its_nats() {
    let mut fleet = small("[limits]\nmax_queued = 3", "max_running = 1");
    let world = &fleet.runners[0].world;
    let start = |script: &str| fleet.at(0, fleet.exec(script)).args(["--detach", "--json"]);
    let session = |script: &str| {
        start(script).output().exited(0).json()[0]["session"].as_str().unwrap().to_owned()
    };
    let first = session("until [ -e go ]; do sleep 0.05; done; echo 0 >>order");
    let waiting = [1, 2, 3].map(|number| session(&format!("echo {number} >>order")));
    assert_eq!(show(&fleet, &waiting[0])["state"], "queued");
    assert_mentions(&start("true").output().exited(125).report(), &["max_queued"]);
    fleet.cavvy(["cancel", &waiting[1]]).output().exited(0);
    let wrong = fleet.run("hello").option("-C", world.workdir().join("absent"));
    wrong.refused("WORKDIR_NOT_FOUND");

    fleet.hubs[0].stop(Signal::KILL);
    fleet.runners[0].world.write("go", "");
    fleet.start_hub(0);
    fleet.cavvy(["attach", &waiting[2]]).output().exited(0);
    // Its first turn never reached a runner, and its second is the one that makes it there.
    fleet.exec("echo 4 >>order").option("--session", &waiting[1]).turn().succeeded();
    assert_eq!(fleet.runners[0].world.read("order").unwrap(), "0\n1\n3\n4\n");
    let ends = [&first, &waiting[0], &waiting[1], &waiting[2]]
        .map(|it| stop_reasons(&fleet, it).join(" "));
    assert_eq!(ends, ["done", "done", "cancelled done", "done"]);
    assert_eq!(log(&fleet, &waiting[0])[0]["code"], "queued");
}

#[test]
fn a_repeated_request_runs_once_whichever_hubs_get_it() {
    let mut fleet = Fleet::with(2, 3, "");
    fleet.add("a", Runtime::Builtin, "");
    fleet.world.model.script([Reply::shell("echo once >>ran"), Reply::text("fine")]);
    let workdir = fleet.runners[0].world.workdir().display().to_string();
    let request = RunRequest {
        prompt: "hello".into(),
        options: Some(SessionOptions { workdir, ..Default::default() }),
        idempotency_key: "key".into(),
        ..Default::default()
    };
    let streams = std::thread::scope(|scope| {
        let call = |at: usize| {
            let (mut api, request) = (fleet.hubs[at].grpc(), request.clone());
            scope.spawn(move || events(api.run(request)).0)
        };
        [0, 1, 0, 1].map(call).map(|thread| thread.join().unwrap())
    });
    assert!(streams.iter().all(|events| *events == streams[0]), "{streams:#?}");
    assert_eq!(fleet.runners[0].world.read("ran").unwrap(), "once\n");
    let other = RunRequest { prompt: "other".into(), ..request };
    let status = block_on(fleet.hubs[0].grpc().run(other)).unwrap_err();
    assert_eq!(status.code(), tonic::Code::AlreadyExists);
}

#[test]
fn the_runner_s_ceiling_binds_the_hub_and_keys_stay_where_they_are() {
    let mut fleet = small("", "max_permissions = 'edit'");
    let unlisted = fleet.candidate(Runtime::Builtin, "");
    let config = std::fs::read_to_string(unlisted.world.config()).unwrap();
    unlisted.world.configure(config.split("workdirs").next().unwrap());
    fleet.join("b", unlisted);
    let [a, b] = [0, 1].map(|at| &fleet.runners[at].world);
    let on = |name: &str| fleet.run("hello").option("--runner", name);
    on("b").option("-C", b.workdir()).refused("HOST_FORBIDS").mentions(&["lists no `workdirs`"]);
    fleet.cavvy(["watch", "--runner", "b"]).args([b.workdir()]).refused("HOST_FORBIDS");
    on("b")
        .args(["--upload", "--mount"])
        .args([b.home()])
        .refused("HOST_FORBIDS")
        .mentions(&["`mounts`"]);
    on("a").option("-C", a.home()).refused("HOST_FORBIDS");
    on("a").option("-C", a.workdir()).option("--permissions", "full").refused("HOST_FORBIDS");

    // At the hub's socket the CLI sends its keys, as it would to a daemon.
    let local = || fleet.at(0, fleet.operator(["run"]).operands(["hello"]));
    local()
        .option("--model", "openai/gpt-5.5")
        .refused("MISSING_KEY")
        .mentions(&["passes no key on"]);
    fleet.world.model.script([Reply::text("fine")]);
    local().env("OPENAI_API_KEY", "sk-the-clients").turn().succeeded();
    assert_eq!(fleet.world.model.last_request().key(), Some(KEY));
    let secret = fleet
        .exec("test $SECRET = $(echo xa1 | tr a b)-value")
        .args(["--upload", "--runner", "b", "--env", "SECRET"]);
    secret.env("SECRET", "xb1-value").turn().succeeded();
    let search = |text: &str| {
        fleet.hubs[0].shell(&format!("grep -rlF {text} ../.local/state/cavvy/nats || true"))
    };
    assert_eq!(["sk-the-clients", KEY, "xb1-value"].map(search), ["", "", ""]);
    assert_ne!(search("hello"), "", "the search can find what is stored");

    let own = b.exec("true").turn().succeeded();
    fleet.cavvy(["show", own.session()]).refused("SESSION_NOT_FOUND");
}

#[test]
fn a_hub_that_names_a_session_of_the_runner_s_owner_is_refused() {
    let fleet = small("", "");
    let runner = &fleet.runners[0].world;
    let turn = fleet.at(0, fleet.exec("echo secret > made")).turn().succeeded();
    let (session, fork) = (turn.session(), runner.create_folder("fork"));
    let reads = [vec!["diff", session], vec!["undo", "--dry-run", session]];
    for read in &reads {
        assert_mentions(&fleet.cavvy(read).output().exited(0).out(), &["made"]);
    }

    // Without this file the session is the owner's, while the hub goes on naming it.
    std::fs::remove_file(runner.state().join("fleet/sessions").join(session)).unwrap();
    for words in reads.into_iter().chain([vec!["undo", session], vec!["export", session, "file"]]) {
        fleet.cavvy(words).refused("SESSION_NOT_FOUND").mentions(&["on the runner a"]);
    }
    let again = || fleet.exec("touch again").option("--session", session);
    for exec in [again(), again().option("-C", fork)] {
        assert_mentions(&exec.output().exited(125).err(), &["on the runner a", "no session"]);
    }
    // This removes only the hub's record.
    fleet.cavvy(["rm", "--force", session]).output().exited(0);
    assert_mentions(&runner.cavvy(["diff", session]).output().exited(0).out(), &["+secret"]);
    assert_eq!(runner.shell("find . -type f"), "./made\n");
}
