//! `cavvy acp`, as an editor drives it. Every message is checked against the protocol's schema.

mod approvals;
mod clients;
mod endings;
mod sessions;
mod updates;

use std::path::Path;
use std::process::Command;

use cavvy_tests::fixture::{Cli, Output, Process, Runtime, User, World, acp_python, acp_schema};
use serde_json::{Value, json};

/// The editor's end of one `cavvy acp`.
struct Editor {
    process: Process,
    /// The method of each request. Its place is its id.
    methods: Vec<&'static str>,
    received: Vec<Value>,
    /// How many of those [`Editor::updates`] has passed.
    seen: usize,
}

fn world() -> World {
    World::with(Runtime::Builtin, User::Unprivileged)
}

fn acp(world: &World, runtime: Runtime) -> Cli {
    world.cavvy(["acp", "--harness", runtime.name(), "--model", runtime.model()])
}

impl Editor {
    fn start(cli: Cli) -> Self {
        let (methods, received) = Default::default();
        let mut editor = Self { process: cli.spawn(), methods, received, seen: 0 };
        let agent = editor.call("initialize", json!({"protocolVersion": 1}));
        assert_eq!(agent["result"]["protocolVersion"], 1);
        editor
    }

    /// An editor with a new session of the built-in agent.
    fn with_session(world: &World, options: &[&str]) -> (Self, String) {
        let mut editor = Self::start(acp(world, Runtime::Builtin).args(options));
        let session = editor.open(&world.workdir());
        (editor, session)
    }

    fn open(&mut self, folder: &Path) -> String {
        let opened = self.call("session/new", json!({"cwd": folder, "mcpServers": []}));
        opened["result"]["sessionId"].as_str().unwrap_or_else(|| panic!("{opened}")).into()
    }

    fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.process.send(format!("{message}\n"));
    }

    fn request(&mut self, method: &'static str, params: Value) -> usize {
        let id = self.methods.len();
        self.methods.push(method);
        self.send(json!({"id": id, "method": method, "params": params}));
        id
    }

    /// Reads on to the next message that is wanted.
    #[track_caller]
    fn next(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            let Some(line) = self.process.line() else { panic!("{}", self.process.report()) };
            let message: Value = serde_json::from_str(&line).unwrap();
            self.received.push(message.clone());
            if is_wanted(&message) {
                return message;
            }
        }
    }

    #[track_caller]
    fn response(&mut self, id: usize) -> Value {
        let is_it = |message: &Value| message["id"] == id && message["method"].is_null();
        self.received.iter().find(|it| is_it(it)).cloned().unwrap_or_else(|| self.next(is_it))
    }

    #[track_caller]
    fn call(&mut self, method: &'static str, params: Value) -> Value {
        let id = self.request(method, params);
        self.response(id)
    }

    fn prompt(&mut self, session: &str, text: &str) -> usize {
        let prompt = json!([{"type": "text", "text": text}]);
        self.request("session/prompt", json!({"sessionId": session, "prompt": prompt}))
    }

    #[track_caller]
    fn ended(&mut self, prompt: usize, stop_reason: &str) {
        let response = self.response(prompt);
        assert_eq!(response["result"], json!({"stopReason": stop_reason}), "{response}");
    }

    #[track_caller]
    fn turn(&mut self, session: &str, text: &str, stop_reason: &str) -> Vec<Value> {
        let prompt = self.prompt(session, text);
        self.ended(prompt, stop_reason);
        self.updates()
    }

    fn cancel(&mut self, session: &str) {
        self.send(json!({"method": "session/cancel", "params": {"sessionId": session}}));
    }

    #[track_caller]
    fn question(&mut self) -> Value {
        self.next(|message| message["method"] == "session/request_permission")
    }

    fn choose(&mut self, question: &Value, option: &str) {
        let outcome = json!({"outcome": "selected", "optionId": option});
        self.send(json!({"id": question["id"], "result": {"outcome": outcome}}));
    }

    /// The updates since the last call.
    fn updates(&mut self) -> Vec<Value> {
        let new = &self.received[std::mem::replace(&mut self.seen, self.received.len())..];
        new.iter().filter_map(|message| message["params"].get("update")).cloned().collect()
    }

    /// Closes the agent's input, and checks all that it has written.
    #[track_caller]
    fn finish(self, code: i32) -> Output {
        let output = self.process.finish().exited(code);
        let lines = output.json().into_iter().map(|message| {
            let answered = message["id"].as_u64().and_then(|id| self.methods.get(id as usize));
            format!("{}\n", json!([message["method"].as_str().or(answered.copied()), message]))
        });
        let mut python = Command::new(acp_python());
        python.env_clear().args(["-c", include_str!("validate.py")]).arg(acp_schema());
        Cli::new(python).input(lines.collect::<String>()).output().exited(0);
        output
    }
}

/// The text of all chunks of a kind, such as `agent_message`.
fn text(updates: &[Value], kind: &str) -> String {
    let chunks = updates.iter().filter(|it| it["sessionUpdate"] == format!("{kind}_chunk"));
    chunks.map(|chunk| chunk["content"]["text"].as_str().unwrap()).collect()
}

/// The tool calls as the editor shows them after these updates, without their ids.
fn cards(updates: &[Value]) -> Vec<Value> {
    let mut cards: Vec<Value> = Vec::new();
    for update in updates {
        let known = cards.iter_mut().find(|card| card["toolCallId"] == update["toolCallId"]);
        match (update["sessionUpdate"].as_str().unwrap(), known) {
            ("tool_call", None) => cards.push(update.clone()),
            ("tool_call_update", Some(card)) => {
                card.as_object_mut().unwrap().extend(update.as_object().unwrap().clone());
            }
            (kind, _) => assert!(!kind.starts_with("tool_call"), "its id is wrong: {update}"),
        }
    }
    for card in &mut cards {
        card.as_object_mut()
            .unwrap()
            .retain(|key, _| key != "toolCallId" && key != "sessionUpdate");
    }
    cards
}

fn diff(path: &Path, old: Option<&str>, new: &str) -> Value {
    json!({"type": "diff", "path": path, "oldText": old, "newText": new})
}

fn code(text: &str) -> Value {
    json!({"type": "content", "content": {"type": "text", "text": format!("```\n{text}\n```")}})
}

/// What `cavvy show` says.
fn shown(world: &World, session: &str) -> Value {
    world.cavvy(["show", session]).json().output().exited(0).json().remove(0)
}
