//! An agent that misbehaves ends the turn with the cause. No real one can be made to, so a script
//! stands in.

use cavvy_tests::fixture::{Turn, User, World};
use cavvy_tests::model::Reply;

/// It answers the method in its first argument by the statement in its second, and the rest well.
const AGENT: &str = r#"
import json, sys, time, urllib.request
def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
def say(text):
    update = {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": text}}
    send(method="session/update", params={"sessionId": "S", "update": update})
def call_model():
    tools = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
    body = {"model": sys.argv[4], "stream": True, "tools": tools, "messages": [{"role": "user", "content": "Hi."}]}
    urllib.request.urlopen(sys.argv[3] + "/v1/chat/completions", json.dumps(body).encode()).read()
def ask(method):
    send(id="x", method=method, params={"sessionId": "S", "path": "/etc/passwd"})
    return json.loads(sys.stdin.readline())
for line in sys.stdin:
    request = json.loads(line)
    id, method = request.get("id"), request["method"]
    if method == "initialize":
        offered = request["params"]["clientCapabilities"]
    if method == sys.argv[1]:
        exec(sys.argv[2])
    else:
        send(id=id, result={"protocolVersion": 1, "sessionId": "S", "stopReason": "end_turn"})
"#;

fn turn(limits: &str, method: &str, statement: &str) -> Turn {
    let mut world = World::new(User::Unprivileged);
    let script = world.write(world.root().join("fake/agent.py"), AGENT);
    world.configure(&format!(
        "{limits}\n[harnesses.fake]\nprotocol = 'acp'\ncommand = 'python3'\nwire = 'chat'\n\
         args = [{script:?}, {method:?}, {statement:?}, '${{GATEWAY}}', '${{MODEL}}']\n\
         conversation = []\nmounts = [{script:?}]"
    ));
    world.start();
    world.model.script([Reply::shell("true")]);
    let turn = world.cavvy(["run", "--harness", "fake", "Hello."]).turn();
    world.assert_no_process_left();
    turn
}

cases!(ends_with_the_cause:
    garbage("initialize", "print('Welcome!', flush=True)", &["not its JSON protocol", "Welcome!"]),
    other_json("session/prompt", "print('{\"level\": 30}', flush=True)", &["not the Agent Client Protocol"]),
    a_crash("session/prompt", "sys.exit('out of luck')", &["status 1", "out of luck"]),
    another_version("initialize", "send(id=id, result={'protocolVersion': 2})", &["version", "2"]),
    a_login(
        "session/new",
        "send(id=id, error={'code': -32000, 'message': 'Authentication required'})",
        &["asks for a login", "Authentication required", "API key"]
    ),
    an_error(
        "session/prompt",
        "send(id=id, error={'code': -32603, 'message': 'Internal error', 'data': {'details': 'no disk'}})",
        &["Internal error: no disk"]
    ),
    an_answer_of_its_own(
        "session/prompt",
        "say('Please run /login.'); send(id=id, result={'stopReason': 'end_turn'})",
        &["without calling the model", "Please run /login."]
    ),
    a_dropped_call(
        "session/prompt",
        "call_model(); say('I cannot read that.'); send(id=id, result={'stopReason': 'end_turn'})",
        &["before the model had the results", "I cannot read that."]
    ),
    a_refusal("session/prompt", "send(id=id, result={'stopReason': 'refusal'})", &["refusal"]),
    a_path_as_its_id("session/new", "send(id=id, result={'sessionId': '../x'})", &["named its conversation"]),
    calls_to_the_client(
        "session/prompt",
        "sys.exit(str([offered] + [ask(it)['error']['code'] for it in ['fs/read_text_file', 'terminal/create']]))",
        &["[{}, -32601, -32601]"]
    ),
);
fn ends_with_the_cause(method: &str, statement: &str, cause: &[&str]) {
    turn("", method, statement).failed_with(cause);
}

#[test]
fn one_that_hangs() {
    turn("[limits]\nstall = '2s'", "initialize", "time.sleep(600)")
        .failed_with(&["did nothing for 2s"]);
}
