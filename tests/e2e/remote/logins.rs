//! When the console is on, and who can get in. The tests of its pages are in a browser.

use std::net::{TcpListener, TcpStream};

use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions, eventually};
use cavvy_tests::model::Reply;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::Server;
use super::http::{assert_refused, curl, post};

/// The console's address, and the body that redeems the link.
fn link(web: Cli) -> (String, String) {
    let link = web.json().output().exited(0).json().remove(0);
    let (url, code) = link["url"].as_str().unwrap().split_once("/#login=").unwrap();
    (url.into(), json!({ "code": code }).to_string())
}

fn sign_in(world: &World, url: &str, code: &str) -> String {
    let (_, answer) = post(curl(world, &format!("{url}/login")), "", code);
    answer[0]["secret"].as_str().unwrap_or_else(|| panic!("{answer:?}")).into()
}

fn call(world: &World, url: &str, name: &str, secret: &str, body: &str) -> (u16, Vec<Value>) {
    post(curl(world, &format!("{url}/cavvy.v1.Cavvy/{name}")), secret, body)
}

#[test]
fn a_link_signs_one_browser_of_this_user_in() {
    let mut world = World::with(Runtime::Builtin, User::Unprivileged);
    let (url, code) = link(world.cavvy(["web"]));
    let address = url.trim_start_matches("http://");
    let port = address.trim_start_matches("127.0.0.1:");
    let page = curl(&world, &url).args(["-i"]).output().exited(0).out();
    assert_mentions(&page, &["default-src 'none'", "frame-ancestors 'none'", "<title>"]);
    let login = || curl(&world, &format!("{url}/login"));
    let rebound = login().option("-H", format!("host: example.com:{port}"));
    assert_refused(post(rebound, "", &*code), 403, &["127.0.0.1"]);
    for origin in ["https://example.com", "http://127.0.0.1:1", "null"] {
        let foreign = login().option("-H", format!("origin: {origin}"));
        assert_refused(post(foreign, "", &*code), 403, &["another origin"]);
    }
    let bare_code = serde_json::from_str::<Value>(&code).unwrap()["code"].take();
    assert_eq!(call(&world, &url, "ListSessions", bare_code.as_str().unwrap(), "").0, 401);
    let secret = sign_in(&world, &url, &code);
    assert_refused(post(login(), "", code), 401, &["has been used", "cavvy web"]);
    for lasting in ["CreateLogin", "CreateToken", "Install"] {
        assert_refused(call(&world, &url, lasting, &secret, ""), 403, &["a browser's login"]);
    }
    let stored = world.read(world.state().join("tokens.json")).unwrap();
    assert!(!stored.contains(&secret));

    // The turn has the key of the shell that ran `cavvy web`.
    world.model.script([Reply::text("Done.")]);
    let options =
        json!({ "workdir": world.workdir(), "harness": "builtin", "model": "openai/gpt-5.5" });
    let run = json!({ "prompt": "Go.", "options": options }).to_string();
    let (_, events) = call(&world, &url, "Run", &secret, &run);
    assert_eq!(events.last().unwrap()["done"]["text"], "Done.", "{events:?}");

    // Even a sandbox that has the secret gets nowhere.
    let ask = format!(
        "curl -s -H 'authorization: Bearer {secret}' -d '' {url}/cavvy.v1.Cavvy/GetIdentity"
    );
    for (flag, value, script) in [
        ("--forward-in", port, format!("{ask}; curl -s {url}")),
        ("--allow-host", address, format!("{ask} --noproxy '' -x $http_proxy; curl -s {url}")),
    ] {
        let printed = world.exec(&script).option(flag, value).output().exited(0).out();
        assert_eq!(printed.matches("a sandbox may not reach the console").count(), 2, "{printed}");
    }

    let trail = world.cavvy(["audit", "--json"]).output().exited(0).json();
    let has = |action: &str, actor: &str| {
        let is_from_browser = |it: &&Value| it.to_string().contains("127.0.0.1");
        trail
            .iter()
            .filter(is_from_browser)
            .any(|it| it["action"] == action && it["actor"] == actor)
    };
    assert!(has("login", "owner") && has("run", "owner") && has("refused", "unknown"), "{trail:?}");

    world.stop(Signal::KILL);
    world.start();
    assert_eq!(call(&world, &url, "GetIdentity", &secret, "").1[0]["name"], "owner");
    assert_refused(call(&world, &url, "Run", &secret, &run), 400, &["MISSING_KEY"]);
    let (same, code) = link(world.cavvy(["web"]));
    let second = sign_in(&world, &same, &code);
    assert_eq!(call(&world, &url, "EndLogins", &second, "").1[0]["ended"], 1);
    let works = |secret| call(&world, &url, "GetIdentity", secret, "").0;
    assert_eq!([works(&secret), works(&second)], [200, 401]);
    world.cavvy(["web", "--port", "1"]).refused("INVALID_REQUEST").mentions(&[port]);
    world.cavvy(["web", "--remote"]).refused("INVALID_REQUEST").mentions(&["[remote]"]);
    world.cavvy(["web", "--logout"]).output().exited(0);
    eventually("the port is closed", || TcpStream::connect(address).is_err());
}

#[test]
fn a_login_is_useless_to_another_user_and_ends_if_its_port_is_taken() {
    let mut world = World::started(User::current());
    let (url, code) = link(world.cavvy(["web"]));
    let secret = sign_in(&world, &url, &code);
    world.stop(Signal::TERM);
    let taken = TcpListener::bind(url.trim_start_matches("http://")).unwrap();
    world.start();
    let (url, code) = link(world.cavvy(["web"]));
    drop(taken);
    assert_eq!(call(&world, &url, "GetIdentity", &secret, "").0, 401);

    // The stored login is made another user's, since a test need not be able to become one.
    let secret = sign_in(&world, &url, &code);
    world.stop(Signal::TERM);
    let file = world.state().join("tokens.json");
    let mut stored: Value = serde_json::from_str(&world.read(&file).unwrap()).unwrap();
    stored["logins"][0]["loopback"]["uid"] = 54321.into();
    world.write(&file, stored.to_string());
    world.start();
    let other = Cli::new(User::Unprivileged.command("/usr/bin/curl"));
    let other =
        other.args(["-qs", "-w", "\n%{http_code}", &format!("{url}/cavvy.v1.Cavvy/GetIdentity")]);
    assert_refused(post(other, &secret, ""), 401, &["not signed in"]);
}

#[test]
fn the_remote_listener_serves_the_console_only_when_asked() {
    let server = Server::start("");
    let (world, url, token) = (&server.world, &*server.url, server.token("viewer --view"));
    let page = || curl(world, url).output().exited(0).out();
    assert_mentions(&page(), &["the console is off"]);
    let (loopback, code) = link(world.cavvy(["web"]));
    let owner = sign_in(world, &loopback, &code);
    assert_mentions(&page(), &["the console is off"]);

    let viewer = sign_in(world, url, &link(server.cavvy(&token, "web")).1);
    assert_mentions(&page(), &["<title>"]);
    let works = |url, secret| call(world, url, "GetIdentity", secret, "").0;
    assert_eq!([&owner, &viewer, &token].map(|secret| works(url, secret)), [401, 200, 200]);
    assert_eq!([&owner, &viewer, &token].map(|secret| works(&loopback, secret)), [200, 401, 401]);
    assert_refused(call(world, url, "Run", &viewer, ""), 403, &["VIEW_ONLY"]);
    server.cavvy(&token, "web --logout --everyone").refused("NOT_OWNER");
    let forwarded = world.exec(&format!("curl -sk {url}"));
    let forwarded = forwarded.option("--forward-in", url.rsplit_once(':').unwrap().1);
    assert_mentions(&forwarded.output().exited(0).out(), &["a sandbox may not"]);
    server.token("viewer --renew");
    assert_eq!(works(url, &viewer), 401);
    assert_mentions(&page(), &["the console is off"]);

    let phone = sign_in(world, url, &link(world.cavvy(["web", "--remote"])).1);
    assert_eq!(call(world, url, "GetIdentity", &phone, "").1[0]["admin"], true);
    let outside =
        json!({ "prompt": "Go.", "options": { "workdir": world.create_folder("../other") } });
    assert_refused(call(world, url, "Run", &phone, &outside.to_string()), 403, &["HOST_FORBIDS"]);

    let always = Server::start("console = true");
    assert_mentions(&curl(&always.world, &always.url).output().out(), &["<title>"]);
    let never = Server::start("console = false");
    never.cavvy(&never.token("ci"), "web").refused("HOST_FORBIDS");
}
