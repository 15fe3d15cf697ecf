//! `opencode serve`.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use super::{Driver, SYSTEM_PATH, Setting, ripgrep_folder};
use crate::fixture::{KEY, Process, Runtime};

const SWITCHES: [&str; 10] = [
    "DISABLE_AUTOUPDATE",
    "DISABLE_CLAUDE_CODE",
    "DISABLE_DEFAULT_PLUGINS",
    "DISABLE_EXTERNAL_SKILLS",
    "DISABLE_FFF",
    "DISABLE_LSP_DOWNLOAD",
    "DISABLE_MODELS_FETCH",
    "DISABLE_PROJECT_CONFIG",
    "EXPERIMENTAL_DISABLE_FILEWATCHER",
    "PURE",
];

pub(super) struct Opencode {
    process: Process,
    address: SocketAddr,
    session: String,
}

impl Opencode {
    pub fn start(setting: &Setting) -> Self {
        // It takes port 0 to mean its usual port, which someone's own opencode may have.
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|port| port.local_addr());
        let address = free.expect("a loopback port is free");
        let mut command = setting.command();
        command
            .args(["serve", "--port", &address.port().to_string()])
            .env("PATH", format!("{}:{SYSTEM_PATH}", ripgrep_folder().display()))
            .env("OPENCODE_CONFIG_CONTENT", config(&setting.model.url()).to_string());
        quicken(&mut command, &setting.home.join(".config/opencode"));
        let process = Process::spawn(command);
        process.expect(&format!("listening on http://{address}"));

        let mut opencode = Self { process, address, session: String::new() };
        let session = opencode.post("/session", &json!({}));
        opencode.session = session["id"].as_str().expect("a session has an id").to_owned();
        opencode
    }

    fn post(&self, path: &str, body: &Value) -> Value {
        let response = crate::http::post(self.address, path, body);
        let accepted = response.as_ref().is_ok_and(|response| response.status().is_success());
        assert!(accepted, "{path} failed: {response:?}\n{}", self.process.report());
        serde_json::from_str(response.unwrap().body()).expect("opencode answers in JSON")
    }
}

impl Driver for Opencode {
    fn try_turn(&mut self, prompt: &str) -> Result<String, String> {
        let body = json!({"parts": [{"type": "text", "text": prompt}]});
        let message = self.post(&format!("/session/{}/message", self.session), &body);
        if !message["info"]["error"].is_null() {
            return Err(message.to_string());
        }
        let parts = message["parts"].as_array().expect("a message has parts").iter();
        Ok(parts.filter(|part| part["type"] == "text").filter_map(|p| p["text"].as_str()).collect())
    }
}

/// Turns off its side requests and slow extras. `config` is its folder of configuration.
pub(crate) fn quicken(command: &mut Command, config: &Path) {
    // With the first two in place it does not ask npm for its plugin package.
    fs::create_dir_all(config.join("node_modules")).expect("the home is writable");
    let lock = json!({"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}});
    for (name, content) in [("package-lock.json", lock), ("models.json", json!({}))] {
        fs::write(config.join(name), content.to_string()).expect("the home is writable");
    }
    command
        .env("BUN_JSC_useFTLJIT", "0")
        .env("OPENCODE_MODELS_PATH", config.join("models.json"))
        .envs(SWITCHES.map(|name| (format!("OPENCODE_{name}"), "1")));
}

fn config(url: &str) -> Value {
    let name = Runtime::Opencode.model_name();
    let model = format!("scripted/{name}");
    // It sends `max_tokens`, which this model takes only under the name that a router gives it.
    let id = Runtime::Opencode.model();
    json!({
        "provider": {"scripted": {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": url, "apiKey": KEY},
            "models": {name: {"id": id, "limit": {"context": 100_000, "output": 8_000}}},
        }},
        "enabled_providers": ["scripted"], "model": model, "small_model": model,
        "autoupdate": false, "share": "disabled", "snapshot": false, "lsp": false,
        "formatter": false, "agent": {"title": {"disable": true}},
        "permission": {"*": "allow", "question": "deny", "webfetch": "deny"},
    })
}
