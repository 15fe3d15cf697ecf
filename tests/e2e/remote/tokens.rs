use std::os::unix::fs::PermissionsExt;

use cavvy::v1::{Follow, Reason};
use cavvy::{AttachOptions, TurnOptions};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Cli, KEY, assert_mentions, eventually};
use cavvy_tests::model::Reply;
use futures_util::{StreamExt, stream};
use rustix::process::Signal;

use super::Server;

#[test]
fn a_token_runs_a_turn_and_nothing_else_is_let_in() {
    let server = Server::start("");
    let (world, token) = (&server.world, server.token("ci"));
    world.model.script([Reply::shell("echo hello > made.txt"), Reply::text("Done.")]);
    let mut live = server.asking(server.cavvy(&token, "run Go.")).live();
    let approve = format!("approve {}", live.next("approval")["id"].as_str().unwrap());
    server.cavvy(&token, &approve).output().exited(0);
    let turn = live.finish().succeeded();
    assert_eq!(turn.all("approval_resolved")[0]["by"], "token:ci");
    assert_eq!(world.read("made.txt").unwrap(), "hello\n");

    let ls = |token: &str| server.cavvy(token, "ls");
    let file = world.write("../token", format!("{token}\n"));
    let by_flag = ls("").env("CAVVY_TOKEN_FILE", file).without_env("CAVVY_SERVER");
    let listed = by_flag.option("--server", &server.url).output().exited(0);
    assert_mentions(&listed.out(), &[turn.session()]);
    ls("").refused("UNAUTHENTICATED").mentions(&["no token"]);
    ls(&format!("{token}0")).refused("UNAUTHENTICATED").mentions(&["wrong"]);
    let brief = server.token("brief --expires 1ms");
    ls(&brief).refused("UNAUTHENTICATED").mentions(&["expired"]);
    let plain = format!("http://{}", server.address());
    ls(&token).env("CAVVY_SERVER", &plain).refused("INVALID_REQUEST").mentions(&["https://"]);
    for words in ["shutdown", "install codex", "token create x", "token ls", "token revoke ci"] {
        server.cavvy(&token, words).refused("NOT_OWNER");
    }
    for words in ["run Go.", "run -C . Go.", "exec -C /srv --mount data -- true", "watch ."] {
        let words = format!("--json {words}");
        assert_mentions(&server.cavvy(&token, &words).output().out(), &["absolute path"]);
    }

    // Another client, which also tries without TLS.
    let curl = |url: &str| {
        Cli::new(world.command("curl"))
            .args(["-sS", "--http2-prior-knowledge", "--dump-header", "-", "--data-binary", "@-"])
            .args(["-H", "content-type: application/grpc", "-H", "te: trailers", "-o", "/dev/null"])
            .option("-H", format!("authorization: bearer {token}"))
            .option("--cacert", &server.ca)
            .operands([format!("{url}/cavvy.v1.Cavvy/ListSessions")])
            .input([0; 5])
            .output()
    };
    assert_mentions(&curl(&server.url).exited(0).out(), &["grpc-status: 0"]);
    assert_eq!(curl(&plain).out(), "");

    world.cavvy(["token", "create", "ci"]).refused("INVALID_REQUEST").mentions(&["already"]);
    world.cavvy(["token", "create", "a b"]).refused("INVALID_REQUEST");
    world.cavvy(["token", "revoke", "other"]).refused("TOKEN_NOT_FOUND");
    let table = world.cavvy(["token", "ls"]).output().exited(0).out();
    assert_mentions(&table, &["ci     full", "never", "(expired)"]);
    for file in ["tokens.json", "tls/ca.key"].map(|name| world.state().join(name)) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(!world.read(file).unwrap().contains(&token["cavvy_".len()..]));
    }

    // The tokens, their revocation and the CA outlast the daemon.
    let gone = server.token("gone");
    world.cavvy(["token", "revoke", "gone"]).output().exited(0);
    let mut world = server.world;
    world.stop(Signal::KILL);
    let server = Server::start_in(world, "");
    server.cavvy(&token, "ls").output().exited(0);
    server.cavvy(&gone, "ls").refused("UNAUTHENTICATED");
}

#[test]
fn a_server_is_sent_only_the_variables_that_a_call_names() {
    let server = Server::start(
        "[providers.asks]\nbase_url = 'http://127.0.0.1:1'\napi_key_env = 'OPENAI_API_KEY'",
    );
    let (world, token) = (&server.world, server.token("ci"));
    let remote = |words: &str| server.in_workdir(server.cavvy(&token, words));
    for model in ["openai/gpt-5.5", "asks/gpt-5.5"] {
        let refusal = remote("run Go.").option("--model", model).refused("MISSING_KEY");
        refusal.mentions(&["No key is sent to a server"]);
    }
    let tools = world.write_script("../tools/mine", "true").parent().unwrap().to_owned();
    let path = format!("{}:{}", tools.display(), world.path());
    let script = ["--", "sh", "-c", "echo $NAMED; command -v mine || true"];
    let exec = |cli: Cli| cli.env("PATH", &path).env("NAMED", "value").operands(script);
    assert_mentions(&exec(world.cavvy(["exec"])).output().exited(0).out(), &["tools/mine"]);
    let turn = exec(remote("exec --env NAMED")).turn().succeeded();
    assert_eq!(turn.joined("output", "data"), "value\n");
    let again = format!("exec --session {}", turn.session());
    exec(server.cavvy(&token, &again)).refused("MISSING_VARIABLE").mentions(&["each call"]);

    // The daemon takes no PATH from a remote client that sends one all the same.
    let caller = cavvy::v1::Caller { path, ..Default::default() };
    let (client, options) = (server.client(&token), TurnOptions::new(world.options()));
    let command = ["sh", "-c", "command -v mine || exit 7"].map(String::from).into();
    let turn = block_on(client.exec(None, command, stream::empty(), options.caller(caller)));
    assert_eq!(block_on(turn.unwrap().finish()).unwrap().exit_code, Some(7));
    let checks = server.cavvy(&token, "doctor --json").output().out();
    assert!(
        checks.contains("give the server a key") && !checks.contains("caller's environment"),
        "{checks}"
    );
    assert!(world.model.requests().is_empty() && !world.daemon().report().contains(KEY));
}

#[test]
fn a_viewer_reads_and_cannot_act() {
    let server = Server::start("");
    let (world, viewer) = (&server.world, server.token("board --view"));
    world.model.script([Reply::text("Seen.")]);
    let mut live = server.asking(world.cavvy(["run", "--env", "A=hunter2", "Go."])).live();
    let (session, approval) = (live.session(), live.next("approval"));
    let (id, workdir) = (approval["id"].as_str().unwrap(), world.workdir().display().to_string());
    let view = |words: &str| server.cavvy(&viewer, words).json().output().exited(0).out();
    assert_mentions(&view("approvals"), &[id]);
    let show = format!("show {session}");
    assert_mentions(&world.cavvy(show.split(' ')).json().output().out(), &["A=hunter2"]);
    for shown in [view("ls"), view(&show)] {
        assert!(shown.contains("A=[hidden]") && !shown.contains("hunter2"), "{shown}");
    }
    for words in [
        format!("run -C {workdir} Go."),
        format!("exec -C {workdir} true"),
        format!("resume {session} Go."),
        format!("say {session} Stop."),
        format!("approve {id}"),
        format!("cancel {session}"),
        format!("rm --force {session}"),
        format!("undo {session}"),
        format!("export {session} exported"),
        format!("watch {workdir}"),
        "harnesses".into(),
        "storage".into(),
        "storage prune".into(),
    ] {
        let output = server.cavvy(&viewer, &format!("--json {words}")).output();
        assert_eq!(output.json()[0]["reason"], "VIEW_ONLY", "{words}");
    }
    assert_mentions(&server.cavvy(&viewer, "doctor").output().exited(1).out(), &["only view"]);
    let serving = block_on(server.client(&viewer).attach(&session, AttachOptions::new().serve()));
    assert_eq!(serving.unwrap_err().reason(), Some(Reason::ViewOnly));

    world.cavvy(["approve", id]).output().exited(0);
    live.finish().succeeded();
    assert_mentions(&view(&format!("log {session}")), &["Seen."]);
    view(&format!("diff {session}"));
}

#[test]
fn a_stream_ends_with_its_token_and_the_turn_goes_on() {
    let server = Server::start("");
    let (world, token, other) = (&server.world, server.token("ci"), server.token("other --view"));
    world.model.script([Reply::text("Done.")]);
    let mut live = server.asking(server.cavvy(&token, "run Go.")).live();
    let (session, approval) = (live.session(), live.next("approval"));
    let mut twin = server.cavvy(&other, &format!("attach {session}")).live();
    twin.next("approval");

    // This client reads nothing, so only the end of its connection takes its input away.
    let script = "yes & cat >/dev/null; touch cut; kill $!";
    let (client, options) = (server.client(&token), TurnOptions::new(world.options()));
    let command = ["sh", "-c", script].map(String::from).into();
    let _deaf = block_on(client.exec(None, command, stream::pending(), options)).unwrap();

    assert_eq!(world.read("cut"), None);
    world.cavvy(["token", "revoke", "ci"]).output().exited(0);
    let error = live.next("error");
    assert_eq!(error["reason"], "UNAUTHENTICATED");
    assert_mentions(error["message"].as_str().unwrap(), &["the token has been revoked"]);
    eventually("the command's input ends", || world.read("cut").is_some());
    server.cavvy(&token, "ls").refused("UNAUTHENTICATED");

    // On a slow machine a token may expire before its stream opens, so the next lasts longer.
    let follow = AttachOptions::new().follow(Follow::Session);
    let mut streams = (0..7).filter_map(|round| {
        let brief = server.token(&format!("brief{round} --view --expires {}s", 1 << round));
        block_on(server.client(&brief).attach(&session, follow.clone())).ok()
    });
    let last = block_on(streams.next().unwrap().collect::<Vec<_>>()).pop().unwrap();
    assert_mentions(&last.unwrap_err().to_string(), &["the token has expired"]);

    world.cavvy(["approve", approval["id"].as_str().unwrap()]).output().exited(0);
    assert_eq!(twin.next("done")["stop_reason"], "done");
}

#[test]
fn a_viewers_message_may_have_4_kib() {
    let server = Server::start("");
    let client = server.client(&server.token("board --view"));
    // A name takes three bytes more in its message.
    let is_read = |size: usize| {
        let error = block_on(client.session(&"a".repeat(size - 3))).unwrap_err();
        !error.to_string().contains("length limit")
    };
    assert_eq!([4 << 10, (4 << 10) + 1].map(is_read), [true, false]);
}
