//! Tools that the caller runs, or that are a command in the sandbox.

use cavvy_proto::v1::{
    AttachRequest, Permissions, PolicyFile, RunRequest, SessionOptions, StopReason, Tool,
};
use cavvy_tests::fixture::{User, events};
use serde_json::json;

use super::*;

fn tool(name: &str, command: &[&str], seconds: u64) -> Tool {
    Tool {
        name: name.into(),
        description: format!("What {name} does."),
        input_schema: json!({"properties": {"key": {"type": "string"}}, "required": ["key"]})
            .to_string(),
        command: command.iter().copied().map(String::from).collect(),
        timeout: std::time::Duration::from_secs(seconds).try_into().ok(),
        repeatable: false,
    }
}

fn request(world: &World, runtime: Runtime, tools: Vec<Tool>) -> RunRequest {
    let request = world.run_request(runtime, "use them");
    RunRequest {
        options: Some(SessionOptions { tools, ..request.options.clone().unwrap() }),
        ..request
    }
}

fn host_tools_run_under_read_only_and_policies(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let tools = vec![
        tool("look-up", &[], 60),
        tool("silent", &[], 1),
        tool("shout", &["tr", "a-z", "A-Z"], 60),
        tool("nap", &["sleep", "600"], 1),
    ];
    let mut request = request(&world, runtime, tools);
    let options = request.options.as_mut().unwrap();
    options.set_permissions(Permissions::ReadOnly);
    let text = "[[policy]]\nname = 'p'\non = ['tool_call:look-up']\nmatches = 'forbidden'\naction = 'deny'\nreason = 'no'";
    options.policies = vec![PolicyFile { name: "p".into(), text: text.into() }];
    if runtime == Runtime::Codex {
        options.model = "openai/gpt-6.3-astra".into();
    }
    let calls = [
        ("look-up", json!({"key": "good"}), "value of good", false),
        ("look-up", json!({"key": "bad"}), "not found", true),
        ("look-up", json!({"other": 1}), "key", true),
        ("look-up", json!({"key": "forbidden"}), "[Denied by policy: no]", true),
        ("silent", json!({"key": "a"}), "no result in 1s", true),
        ("shout", json!({"key": "it's $(quiet)"}), "IT'S $(QUIET)", false),
        ("nap", json!({"key": "a"}), "no result in 1s", true),
    ];
    world
        .model
        .script(calls.iter().map(|(name, input, ..)| host_reply(runtime, name, input.clone())));
    world.model.script([Reply::text("fine")]);
    let mut asked = Vec::new();
    let (events, done) = serve(&world, world.grpc().run(request), |kind| {
        let Kind::ToolRequest(request) = kind else { return None };
        asked.push(format!("{} {}", request.name, request.input_json));
        let result = if request.input_json.contains("good") {
            "value of good"
        } else {
            r#"{"error": "not found"}"#
        };
        (request.name == "look-up").then(|| Ok(result.into()))
    });
    assert_eq!(done.stop_reason(), StopReason::Done, "{done:?}");
    assert_eq!(
        asked,
        [r#"look-up {"key":"good"}"#, r#"look-up {"key":"bad"}"#, r#"silent {"key":"a"}"#]
    );
    assert!(world.model.requests()[0].mentions("What shout does."));

    let told = world.model.last_request().tool_results();
    let kinds = || events.iter().filter_map(|event| event.kind.as_ref());
    let names = kinds()
        .filter_map(|kind| if let Kind::ToolCall(call) = kind { Some(&*call.name) } else { None });
    let errors = kinds().filter_map(|kind| {
        if let Kind::ToolResult(result) = kind { Some(result.is_error) } else { None }
    });
    assert_eq!(
        names.zip(errors).collect::<Vec<_>>(),
        calls.clone().map(|(name, .., failed)| (name, failed))
    );
    assert!(
        told.len() == calls.len()
            && calls.iter().zip(&told).all(|((.., part, _), told)| told.contains(part)),
        "{told:#?}"
    );
}
on_every_runtime!(host_tools_run_under_read_only_and_policies);

#[test]
fn a_command_cannot_call_a_tool_by_itself_and_a_caller_that_is_gone_is_an_error() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let call = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "mark", "arguments": {"key": "a"}}});
    let knock = Reply::shell(format!("curl -s -d '{call}' http://127.0.0.1:47801/mcp"));
    let calls = ["mark", "ask"].map(|name| host_reply(Runtime::Builtin, name, json!({"key": "a"})));
    let [mark, ask] = calls;
    world.model.script([knock.clone(), mark, knock, ask, Reply::text("fine")]);
    let tools = vec![tool("mark", &["sh", "-c", "echo ran >> marks"], 60), tool("ask", &[], 600)];
    let accepted = block_on(world.grpc().run(request(&world, Runtime::Builtin, tools))).unwrap();
    let session = accepted.metadata().get("cavvy-session").unwrap().to_str().unwrap().to_owned();
    drop(accepted);
    events(world.grpc().attach(AttachRequest { session, turn: 1, ..Default::default() }));
    let told = world.model.last_request().tool_results();
    assert!(
        [0, 2].iter().all(|at| told[*at].contains("no such call")) && told[3].contains("is gone"),
        "{told:?}"
    );
    assert_eq!(world.read("marks").as_deref(), Some("ran\n"));
}

#[test]
fn tools_that_cannot_work_are_refused() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let schema = |text: &str| vec![Tool { input_schema: text.into(), ..tool("a", &[], 1) }];
    for (tools, cause) in [
        (vec![tool("Bash", &[], 1)], "a runtime has a tool"),
        (vec![tool("a b", &[], 1)], "its name"),
        (vec![tool("a-b", &[], 1), tool("A_b", &[], 1)], "two tools"),
        (vec![tool("a", &[], 0)], "timeout"),
        (schema("{"), "not JSON"),
        (schema(r#"{"type": "array"}"#), "an object"),
        (schema(r#"{"required": 1}"#), "the schema of the tool a"),
    ] {
        let status =
            block_on(world.grpc().run(request(&world, Runtime::Builtin, tools))).unwrap_err();
        assert!(status.message().contains(cause), "{status}");
    }
}
