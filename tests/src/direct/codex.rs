//! `codex app-server`.

use serde_json::{Value, json};

use super::{Driver, Setting, receive, send};
use crate::fixture::{Process, Runtime};

pub(super) struct Codex {
    process: Process,
    thread: Value,
    requests: u64,
}

impl Codex {
    pub fn start(setting: &Setting) -> Self {
        let mut command = setting.command();
        command.arg("app-server").env("CODEX_HOME", setting.folder(".codex"));
        setting.write(".codex/config.toml", config(&setting.model.url()));
        let mut codex = Self { process: Process::spawn(command), thread: Value::Null, requests: 0 };
        codex.call("initialize", json!({"clientInfo": {"name": "direct", "version": "0"}}));
        send(&mut codex.process, &json!({"method": "initialized"}));
        codex.thread = codex.call("thread/start", json!({}))["thread"]["id"].take();
        codex
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.requests += 1;
        send(&mut self.process, &json!({"id": self.requests, "method": method, "params": params}));
        loop {
            let mut message = receive(&mut self.process);
            if message["id"] == self.requests {
                assert!(message["error"].is_null(), "{method} failed: {message}");
                return message["result"].take();
            }
        }
    }
}

impl Driver for Codex {
    fn try_turn(&mut self, prompt: &str) -> Result<String, String> {
        let input = json!([{"type": "text", "text": prompt}]);
        self.call("turn/start", json!({"threadId": self.thread, "input": input}));
        let mut text = String::new();
        loop {
            let message = receive(&mut self.process);
            let (method, params) = (&message["method"], &message["params"]);
            if method == "item/completed" && params["item"]["type"] == "agentMessage" {
                text = params["item"]["text"].as_str().unwrap_or_default().to_owned();
            } else if method == "turn/completed" {
                let is_done = params["turn"]["status"] == "completed";
                return if is_done { Ok(text) } else { Err(message.to_string()) };
            }
        }
    }
}

fn config(url: &str) -> String {
    let model = Runtime::Codex.model_name();
    format!(
        r#"
model = "{model}"
model_provider = "scripted"
approval_policy = "never"
sandbox_mode = "danger-full-access"
web_search = "disabled"
analytics.enabled = false
agents.enabled = false
skills.include_instructions = false
skills.bundled.enabled = false

[model_providers.scripted]
name = "scripted"
base_url = "{url}"
env_key = "MODEL_KEY"
wire_api = "responses"

[features]
apps = false
goals = false
model_catalog_lookup = false
plugins = false
unbounded_connection_retries = false
"#
    )
}
