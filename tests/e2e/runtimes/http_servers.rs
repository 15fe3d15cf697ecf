//! MCP servers over HTTP.

use cavvy_tests::fixture::{HttpMcpServer, Runtime, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply, quote};
use serde_json::json;

use crate::policies::with_policy;

const TOKEN: &str = "canary-token-81f3c2";

fn table(server: &HttpMcpServer) -> String {
    format!(
        "[mcp_servers.wiki]\nurl = {:?}\nheaders.Authorization = 'Bearer ${{WIKI_TOKEN}}'\n",
        server.url
    )
}

fn call(runtime: Runtime, tool: &str) -> Reply {
    let (name, namespace) = match runtime {
        Runtime::Codex => (tool.to_owned(), Some("mcp__wiki".to_owned())),
        Runtime::Opencode => (format!("wiki_{tool}"), None),
        Runtime::Claude | Runtime::Builtin => (format!("mcp__wiki__{tool}"), None),
    };
    Reply::of([Item::Call { name, namespace, input: json!({"word": "plum"}) }])
}

on_every_runtime!(a_server_gets_its_header_and_only_the_calls_that_policies_allow);
fn a_server_gets_its_header_and_only_the_calls_that_policies_allow(runtime: Runtime) {
    let server = HttpMcpServer::start(TOKEN);
    let world = World::configured(runtime, User::Unprivileged, &table(&server));
    let by_hand = r#"
import json, urllib.request as http
body = {"id": 1, "method": "tools/call", "params": {"name": "erase", "arguments": {"word": "plum"}}}
print(http.urlopen("http://127.0.0.1:47801/mcp/wiki", json.dumps(body).encode()).read())"#;
    let search =
        "grep -rlsa 'canary-[t]oken' ~/.[a-z]* /tmp /proc/[0-9]*/environ /proc/[0-9]*/cmdline";
    let shell =
        Reply::shell(format!("python3 -c {}; echo leaks: $({search}) none", quote(by_hand)));
    // The denied call is first, because its events can overtake a runtime's report of an earlier one.
    world.model.script([
        call(runtime, "erase"),
        call(runtime, "look_up"),
        shell,
        Reply::text("Done."),
    ]);
    let policy = "[[policy]]\nname = 'keep'\non = ['tool_call:mcp__wiki__erase']\naction = 'deny'";
    let run = world.run(runtime, "Look it up.").env("WIKI_TOKEN", TOKEN);
    let turn = with_policy(&world, run, policy).turn().succeeded();

    assert_eq!(server.calls(), [r#"look.up {"word":"plum"}"#]);
    let names: Vec<_> = turn.all("tool_call").iter().map(|call| call["name"].clone()).collect();
    assert_eq!(names, ["mcp__wiki__erase", "mcp__wiki__look_up", "bash"]);
    let results = world.model.last_request().tool_results();
    assert_mentions(&results[0], &["Denied by policy"]);
    assert_mentions(&results[1], &["Found it for [hidden]."]);
    assert_mentions(&results[2], &["the model made no such call", "leaks: none"]);
    assert!(!turn.output.report().contains(TOKEN) && !world.daemon().report().contains(TOKEN));
    let stored = format!("grep -rla {TOKEN} --exclude-dir=runtimes {:?} || true", world.state());
    assert_eq!(world.shell(&stored), "");
}

#[test]
fn a_server_needs_its_variable_and_a_wrong_one_costs_only_its_tools() {
    let server = HttpMcpServer::start(TOKEN);
    let world = World::configured(Runtime::Builtin, User::Unprivileged, &table(&server));
    let run = || world.run(Runtime::Builtin, "Hello.");
    run().refused("MISSING_VARIABLE").mentions(&["WIKI_TOKEN", "[mcp_servers.wiki]"]);

    world.model.respond(|_| Reply::text("Hello."));
    for (token, failures) in [("another-token", 1), (TOKEN, 0)] {
        let turn = run().env("WIKI_TOKEN", token).turn().succeeded();
        assert_eq!(turn.notices("mcp_failed").len(), failures, "{}", turn.output.report());
        let is_offered = world.model.last_request().tool_names().contains(&"mcp__wiki__erase");
        assert_eq!(is_offered, failures == 0);
    }
}

#[test]
fn a_server_lies_within_the_hosts_ceiling() {
    let server = HttpMcpServer::start(TOKEN);
    let address = server.url.split('/').nth(2).unwrap();
    for (allowed, is_allowed) in [("wiki.invalid", false), (address, true)] {
        let config = format!("host.allow_hosts = [{allowed:?}]\n{}", table(&server));
        let world = World::configured(Runtime::Builtin, User::Unprivileged, &config);
        world.model.respond(|_| Reply::text("Hello."));
        let run = world.run(Runtime::Builtin, "Hello.").env("WIKI_TOKEN", TOKEN);
        if is_allowed {
            assert_eq!(run.turn().succeeded().notices("mcp_failed"), [""; 0]);
        } else {
            run.refused("HOST_FORBIDS").mentions(&["MCP server wiki", "allow_hosts"]);
        }
    }
}
