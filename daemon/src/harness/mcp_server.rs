//! The MCP servers of the configuration: how a runtime starts one, and what the user is told if it
//! does not start.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use cavvy_sandbox::{Command, Control};
use serde::Deserialize;

use super::command::capture;
use crate::text;

/// How long a server gets to start. It is less than the usual limit on a runtime's silence.
pub const START_LIMIT: Duration = Duration::from_secs(30);
/// How much of the end of a server's error output is shown, and how long reading it may take.
const ERROR_TAIL: usize = 2000;
const READ_LIMIT: Duration = Duration::from_secs(5);
const MAX_REASON: usize = 500;
/// Hiding a shorter value would only garble the output.
const MIN_SECRET: usize = 8;

/// Runs its arguments with their error output in the file `$0`, which starts anew whenever it has
/// 1,024 blocks of 512 bytes, or of 1 KiB in some shells.
const LOGGED: &str = r#"command -p rm -f "$0.pipe" && command -p mkfifo "$0.pipe" || exec "$@" 2>>"$0"
( (trap '' XFSZ; ulimit -f 1024; until command -p cat; do : >"$0"; done) >>"$0" 2>/dev/null <"$0.pipe" & )
exec "$@" 2>"$0.pipe""#;

/// An `[mcp_servers.NAME]` table: a program that the runtime starts inside the sandbox, or a URL that
/// the gateway calls from outside.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct McpServer {
    #[serde(default)]
    pub command: String,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Other files and folders that it needs, shown read-only at their own paths.
    #[serde(default)]
    pub mounts: Vec<PathBuf>,
    pub url: Option<String>,
    /// A value may name variables as `${NAME}`.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
}

impl McpServer {
    /// Refuses a table that is of neither kind, or of both.
    pub fn check(&self) -> Result<(), &'static str> {
        let has_program = !(self.command.is_empty()
            && self.args.is_empty()
            && self.env.is_empty()
            && self.mounts.is_empty());
        match &self.url {
            None if self.command.is_empty() => Err("an MCP server needs a `command` or a `url`"),
            None if !self.headers.is_empty() => Err("`headers` are for an MCP server with a `url`"),
            None => Ok(()),
            Some(_) if has_program => {
                Err("an MCP server with a `url` has no `command`, `args`, `env` or `mounts`")
            }
            Some(url) => crate::gateway::HttpServer::check(url, self.headers.keys()),
        }
    }

    /// The same server with its error output in a file, because no runtime passes that on.
    pub(super) fn logged(&self, home: &str, name: &str) -> Self {
        // A shell drops the variables whose names it cannot spell.
        if !self.env.keys().all(|name| text::is_variable_name(name)) {
            return self.clone();
        }
        let start = ["-c".into(), LOGGED.into(), log(home, name), self.command.clone()];
        let args = start.into_iter().chain(self.args.clone()).collect();
        Self { command: "/bin/sh".into(), args, ..self.clone() }
    }

    /// Takes the values of its variables out of a text, since they are often keys.
    pub(super) fn redact(&self, text: String) -> String {
        let secrets = self.env.iter().filter(|(_, value)| value.len() >= MIN_SECRET);
        secrets.fold(text, |text, (name, value)| text.replace(value, &format!("${name}")))
    }
}

fn log(home: &str, name: &str) -> String {
    format!("{home}/.mcp-{name}.log")
}

/// Words a server's failure, given the runtime's `reason`, which may be empty.
pub(super) async fn failure(sandbox: &Control, home: &str, name: &str, reason: &str) -> String {
    let script = format!(r#"command -p tail -c {ERROR_TAIL} "$0""#);
    let argv = vec!["/bin/sh".into(), "-c".into(), script, log(home, name)];
    let command = Command { argv, env: Default::default(), cwd: "/".into() };
    let read = capture(sandbox.clone(), command, Default::default(), 2 * ERROR_TAIL);
    let read = tokio::time::timeout(READ_LIMIT, read).await.ok().and_then(Result::ok);
    let mut message = format!("the MCP server {name} did not start");
    if !reason.is_empty() {
        message += &format!(" ({})", text::without_middle(reason, MAX_REASON));
    }
    message += &format!(", so the agent lacks its tools; correct it under [mcp_servers.{name}]");
    match read.as_ref().map_or("", |read| read.stdout.trim()) {
        "" => message,
        errors => format!("{message}. Its error output ends with: {errors}"),
    }
}
