//! Drives each runtime with no cavvy in between, as fast as it can fairly go: the native binary
//! in its long-lived mode, with telemetry, updates and every other side request off. Its retries
//! are its own.

pub(crate) mod acp;
pub(crate) mod claude;
mod codex;
pub(crate) mod opencode;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::fixture::{KEY, Process, Runtime};
use crate::model::Model;

const SYSTEM_PATH: &str = "/usr/bin:/bin";

/// A runtime that is running and holds one conversation. Dropping it kills the runtime.
pub trait Driver {
    /// Sends a prompt, waits for the end of the turn and returns the last message or the error.
    fn try_turn(&mut self, prompt: &str) -> Result<String, String>;

    /// The same for a turn that has to succeed.
    fn turn(&mut self, prompt: &str) -> String {
        self.try_turn(prompt).unwrap_or_else(|error| panic!("the turn failed: {error}"))
    }
}

/// Where a runtime runs, and what it talks to.
pub struct Setting<'a> {
    pub program: &'a Path,
    /// An empty folder.
    pub home: &'a Path,
    pub workdir: &'a Path,
    pub model: &'a Model,
}

/// Writes the runtime's configuration into its home, and starts it.
pub fn start(runtime: Runtime, setting: &Setting) -> Box<dyn Driver> {
    match runtime {
        Runtime::Codex => Box::new(codex::Codex::start(setting)),
        Runtime::Opencode => Box::new(opencode::Opencode::start(setting)),
        Runtime::Claude => Box::new(claude::Claude::start(setting)),
        Runtime::Builtin => panic!("the built-in runtime does not run without cavvy"),
    }
}

/// Where `cavvy install` put `rg`. Without one on PATH, opencode's first turn tries to download it.
pub fn ripgrep_folder() -> PathBuf {
    let program = Runtime::Opencode.program();
    let scopes = program.ancestors().filter_map(|folder| folder.join("@vscode").read_dir().ok());
    let mut folders = scopes.flatten().flatten().map(|package| package.path().join("bin"));
    folders.find(|folder| folder.join("rg").exists()).expect("rg was installed with opencode")
}

impl Setting<'_> {
    /// The runtime's command, with nothing of this process's environment.
    fn command(&self) -> Command {
        let mut command = Command::new(self.program);
        command.env_clear().current_dir(self.workdir);
        command.env("HOME", self.home).env("PATH", SYSTEM_PATH).env("MODEL_KEY", KEY);
        command.env("TMPDIR", self.folder("tmp"));
        command
    }

    fn folder(&self, path: &str) -> PathBuf {
        let path = self.home.join(path);
        fs::create_dir_all(&path).expect("the home is writable");
        path
    }

    fn write(&self, path: &str, content: impl ToString) -> PathBuf {
        let path = self.home.join(path);
        fs::write(&path, content.to_string()).expect("the home is writable");
        path
    }
}

fn send(process: &mut Process, message: &Value) {
    process.send(format!("{message}\n"));
}

fn receive(process: &mut Process) -> Value {
    let line = process.line().unwrap_or_else(|| panic!("the runtime ended\n{}", process.report()));
    serde_json::from_str(&line).unwrap_or_else(|error| panic!("{error}: {line}"))
}
