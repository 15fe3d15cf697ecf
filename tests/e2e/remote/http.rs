//! The API as JSON and gRPC-Web, with curl as the client.

use cavvy::v1;
use cavvy_tests::fixture::{Cli, Fleet, Runtime, World, assert_mentions};
use cavvy_tests::model::Reply;
use prost::Message;
use serde_json::{Value, json};

use super::Server;

pub(super) fn curl(world: &World, url: &str) -> Cli {
    let cli = Cli::new(world.command("curl")).args(["-sS", "-w", "\n%{http_code}"]);
    cli.option("--cacert", world.home().join("ca.pem")).operands([url])
}

/// The HTTP status, and each line of the answer.
#[track_caller]
pub(super) fn post(curl: Cli, secret: &str, body: impl Into<Vec<u8>>) -> (u16, Vec<Value>) {
    let curl = curl.option("-H", format!("authorization: Bearer {secret}"));
    let out = curl.args(["--data-binary", "@-"]).input(body).output().exited(0).out();
    let (lines, status) = out.rsplit_once('\n').unwrap();
    let lines = lines.lines().map(|line| serde_json::from_str(line).expect(line));
    (status.parse().unwrap(), lines.collect())
}

#[track_caller]
pub(super) fn assert_refused((status, lines): (u16, Vec<Value>), code: u16, words: &[&str]) {
    assert_mentions(&json!(lines).to_string(), words);
    assert_eq!((status, lines.len()), (code, 1), "{lines:?}");
}

fn method(world: &World, url: &str, name: &str) -> Cli {
    curl(world, &format!("{url}/cavvy.v1.Cavvy/{name}"))
}

#[test]
fn curl_runs_a_turn_as_its_token_s_holder() {
    let server = Server::start("");
    let (world, [token, other, viewer]) =
        (&server.world, ["ci", "other", "viewer --view"].map(|words| server.token(words)));
    let call = |name: &str| method(world, &server.url, name);
    world.model.script([Reply::shell("echo hello > made.txt"), Reply::text("Fertig ✓")]);
    let options = json!({ "workdir": world.workdir(), "on_ask": "ON_ASK_DENY", "timeout": "90s" });
    let run = json!({ "prompt": "Go.", "options": options }).to_string();
    let (status, events) = post(call("Run").args(["--http1.1"]), &token, run.clone());
    let (session, done) = (&events[0]["session"], &events.last().unwrap()["done"]);
    assert_eq!((status, &done["stopReason"]), (200, &json!("STOP_REASON_DONE")));
    assert_eq!(
        (&done["text"], &done["files"][0]["path"]),
        (&json!("Fertig ✓"), &json!("made.txt"))
    );

    // As Notepad and PowerShell save it.
    let named = json!({ "session": session }).to_string();
    let utf16 = format!("\u{feff}{named}\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for body in [format!("\u{feff}{named}\r\n").into_bytes(), utf16] {
        assert_eq!(post(call("GetSession"), &token, body).1[0]["creator"], "token:ci");
    }
    assert_refused(post(call("Attach"), &other, named.clone()), 404, &["SESSION_NOT_FOUND"]);
    assert_eq!(post(call("ListSessions"), &other, ""), (200, vec![json!({})]));
    assert_eq!(post(call("Attach"), &viewer, named.clone()).1, events);
    assert_refused(post(call("Run"), &viewer, run.clone()), 403, &["VIEW_ONLY"]);
    assert_refused(post(call("Run"), "wrong", run.clone()), 401, &["UNAUTHENTICATED"]);
    assert_refused(post(call("Run"), &token, r#"{"promt": ""}"#), 400, &["promt", "RunRequest"]);
    assert_refused(post(call("Run"), &token, "{} {}"), 400, &["trailing"]);
    assert_refused(post(call("Run"), &token, " ".repeat((8 << 20) + 1)), 400, &["8192 KiB"]);
    assert_refused(post(call("Attach"), &viewer, " ".repeat(16385)), 400, &["16 KiB"]);
    assert_refused(post(call("Later"), &token, ""), 404, &["ListSessions"]);
    let foreign = call("Run").args(["--http1.1", "-H", "origin: https://example.com"]);
    assert_refused(post(foreign, &token, run), 403, &["another origin"]);

    // At the socket, with a stream of requests.
    let at_socket =
        || method(world, "http://localhost", "Exec").option("--unix-socket", world.socket());
    let from_page = at_socket().args(["-H", "origin: http://localhost"]);
    assert_refused(post(from_page, "", "{}"), 403, &["no web page"]);
    assert_refused(post(at_socket(), "", "{}".repeat(4097)), 400, &["4096 messages"]);
    let start = json!({ "start": { "command": ["cat"], "session": session } });
    let (_, events) = post(at_socket(), "", format!("{start}\n{}", json!({ "stdin": "aGk=" })));
    assert!(events.iter().any(|event| event["output"]["data"] == "aGk="), "{events:?}");

    let message =
        v1::GetSessionRequest { session: session.as_str().unwrap().into() }.encode_to_vec();
    let frame = [&[0, 0, 0, 0, message.len() as u8], &*message].concat();
    let web = call("GetSession").args(["-H", "content-type: application/grpc-web+proto"]);
    let web = web.option("-H", format!("authorization: Bearer {token}")).args(["-o", "../answer"]);
    web.args(["--http1.1", "--data-binary", "@-"]).input(frame).output().exited(0);
    let answer = std::fs::read(world.home().join("answer")).unwrap();
    let length = u32::from_be_bytes(answer[1..5].try_into().unwrap()) as usize;
    let (message, trailers) = answer[5..].split_at(length);
    assert_eq!(v1::Session::decode(message).unwrap().turns, 2);
    assert_mentions(&String::from_utf8_lossy(trailers), &["grpc-status:0"]);
}

#[test]
fn a_hub_serves_json_and_a_login_holds_on_every_hub() {
    let mut fleet = Fleet::with(2, 1, "");
    fleet.add("one", Runtime::Builtin, "");
    let (world, token) = (&fleet.world, fleet.access().1);
    let at = |hub, path: &str| curl(world, &format!("https://{}{path}", fleet.hub_address(hub)));
    let link = fleet.cavvy(["web", "--json"]).output().exited(0).json().remove(0);
    let (url, code) = link["url"].as_str().unwrap().split_once("/#login=").unwrap();
    assert_eq!(url, fleet.access().0);
    let code = json!({ "code": code }).to_string();
    let secret = post(at(0, "/login"), "", code.clone()).1[0]["secret"].take();
    let secret = secret.as_str().unwrap();
    assert_eq!(post(at(1, "/login"), "", code).0, 401);

    let runners = || post(at(1, "/cavvy.v1.Fleet/ListRunners"), secret, "");
    cavvy_tests::fixture::eventually("the other hub knows the login", || runners().0 == 200);
    assert_eq!(runners().1[0]["name"], "one");
    world.model.script([Reply::text("Done.")]);
    let options = json!({ "workdir": fleet.runners[0].world.workdir(), "harness": "builtin" });
    let run = json!({ "prompt": "Go.", "options": options }).to_string();
    let (_, events) = post(at(1, "/cavvy.v1.Cavvy/Run"), secret, run);
    assert_eq!(events.last().unwrap()["done"]["text"], "Done.");
    let (_, listed) = post(at(0, "/cavvy.v1.Cavvy/ListSessions"), token, "");
    assert_eq!(listed[0]["sessions"][0]["creator"], "token:tester");

    fleet.operator(["token", "revoke", "tester"]).output().exited(0);
    assert_eq!(runners().0, 401);
}
