//! An agent that speaks the Agent Client Protocol, with the settings of its shipped descriptor.

use std::fs;

use serde_json::{Value, json};

use super::{Driver, SYSTEM_PATH, Setting, receive, send};
use crate::fixture::{AcpAgent, Process, node};

pub struct Acp {
    process: Process,
    session: Value,
}

impl Acp {
    /// The setting's program is the folder of the agent's programs.
    pub fn start(agent: AcpAgent, model: &str, setting: &Setting) -> Self {
        let path = format!(
            "{}/../daemon/src/harness/acp/{}.toml",
            env!("CARGO_MANIFEST_DIR"),
            agent.name()
        );
        let descriptor: Value = toml::from_str(&fs::read_to_string(path).expect("it is shipped"))
            .expect("it is well-formed");
        let entries = |key: &str| descriptor[key].as_object().into_iter().flatten();
        let tools = |is_off: bool| {
            let tools =
                entries("tools").filter(|(_, role)| (*role == "off" || *role == "web") == is_off);
            json!(tools.map(|(name, _)| name).collect::<Vec<_>>()).to_string()
        };
        let values = [
            ("GATEWAY", setting.model.origin()),
            ("MODEL", model.into()),
            ("HOME", setting.home.display().to_string()),
            ("PROGRAM:pi", setting.program.join("pi").display().to_string()),
            ("CONTEXT_WINDOW", "400000".into()),
            ("CONTEXT_WINDOW*0.0000005", "0.2".into()),
            ("MAX_OUTPUT_TOKENS*0.6", "19200".into()),
            ("MAX_OUTPUT_TOKENS", "32000".into()),
            ("ENABLED_TOOLS", tools(false)),
            ("DISABLED_TOOLS", tools(true)),
            ("HAS_PTY", "true".into()),
            ("MCP_SERVERS", "{}".into()),
        ];
        let fill = |text: &Value| {
            let text = text.as_str().expect("it is a text").to_owned();
            values
                .iter()
                .fold(text, |text, (name, value)| text.replace(&format!("${{{name}}}"), value))
        };
        for (path, content) in entries("files") {
            setting.folder(path.rsplit_once('/').expect("it is in a folder").0);
            setting.write(path, fill(content));
        }
        let program = setting.program.join(fill(&descriptor["command"]));
        let mut command = Setting { program: &program, ..*setting }.command();
        command.args(descriptor["args"].as_array().into_iter().flatten().map(fill));
        command.envs(entries("env").map(|(name, value)| (name, fill(value))));
        command.env("PATH", format!("{}:{SYSTEM_PATH}", node().display()));

        let mut acp = Self { process: Process::spawn(command), session: Value::Null };
        acp.request("initialize", json!({"protocolVersion": 1, "clientCapabilities": {}}));
        let params = json!({"cwd": setting.workdir, "mcpServers": []});
        acp.session = acp.request("session/new", params).0["result"]["sessionId"].take();
        acp
    }

    /// The answer, and the text that came before it.
    fn request(&mut self, method: &str, params: Value) -> (Value, String) {
        let request = json!({"jsonrpc": "2.0", "id": method, "method": method, "params": params});
        send(&mut self.process, &request);
        let mut text = String::new();
        loop {
            let message = receive(&mut self.process);
            let update = &message["params"]["update"];
            if message["id"] == method {
                return (message, text);
            } else if update["sessionUpdate"] == "agent_message_chunk" {
                text += update["content"]["text"].as_str().unwrap_or_default();
            }
        }
    }
}

impl Driver for Acp {
    fn try_turn(&mut self, prompt: &str) -> Result<String, String> {
        let params =
            json!({"sessionId": self.session, "prompt": [{"type": "text", "text": prompt}]});
        let (answer, text) = self.request("session/prompt", params);
        if answer["error"].is_null() { Ok(text) } else { Err(answer.to_string()) }
    }
}
