//! `claude -p` with stream-json.

use std::process::Command;

use serde_json::json;

use super::{Driver, Setting, receive, send};
use crate::fixture::{KEY, Process, Runtime};

const SWITCHED_OFF: [&str; 3] = ["NONESSENTIAL_TRAFFIC", "BACKGROUND_TASKS", "ATTACHMENTS"];

pub(super) struct Claude {
    process: Process,
}

impl Claude {
    pub fn start(setting: &Setting) -> Self {
        let mut command = setting.command();
        command
            .args(["-p", "--input-format", "stream-json", "--output-format", "stream-json"])
            .args(["--verbose", "--include-partial-messages", "--strict-mcp-config"])
            .args(["--setting-sources", "", "--permission-mode", "bypassPermissions"])
            .args(["--tools", "Bash,Read,Edit,Write,Glob,Grep"])
            .args(["--model", Runtime::Claude.model_name()])
            .env("CLAUDE_CONFIG_DIR", setting.folder(".claude"))
            .env("ANTHROPIC_BASE_URL", setting.model.origin())
            .env("ANTHROPIC_AUTH_TOKEN", KEY);
        quicken(&mut command);
        Self { process: Process::spawn(command) }
    }
}

/// Turns off its side requests and slow extras.
pub(crate) fn quicken(command: &mut Command) {
    // Without this it refuses to bypass permissions as root.
    command.env("IS_SANDBOX", "1");
    command.envs(SWITCHED_OFF.map(|name| (format!("CLAUDE_CODE_DISABLE_{name}"), "1")));
}

impl Driver for Claude {
    fn try_turn(&mut self, prompt: &str) -> Result<String, String> {
        let message = json!({"role": "user", "content": prompt});
        send(&mut self.process, &json!({"type": "user", "message": message}));
        loop {
            let message = receive(&mut self.process);
            if message["type"] == "result" {
                let text = message["result"].as_str().unwrap_or_default().to_owned();
                return if message["is_error"] == false {
                    Ok(text)
                } else {
                    Err(message.to_string())
                };
            }
        }
    }
}
