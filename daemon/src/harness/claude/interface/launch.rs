//! The commands that start Claude Code's interface. They are made from the headless command.

use std::time::Duration;

use cavvy_sandbox::Command;
use serde_json::{Value, json};

use super::files::SHELL_OUTPUT;
use crate::harness::command::capture;
use crate::harness::interface::InterfaceProcesses;
use crate::harness::{REPLY_TIMEOUT_MS, RuntimeConfig, strings};

pub(super) const HOOK_PATH: &str = "/hook";
pub(super) const SHELL_PATH: &str = "/shell";

const HOOKS: [&str; 7] = [
    "UserPromptSubmit",
    "Stop",
    "StopFailure",
    "PreCompact",
    "PostCompact",
    "PermissionRequest",
    "PreModelSwitch",
];

const HEADLESS_FLAGS: [&str; 5] =
    ["--print", "--verbose", "--input-format", "--output-format", "--include-partial-messages"];

/// The second keeps the usual mode among those that the user can switch to.
const PLAN_FLAGS: [&str; 2] = ["--permission-mode=plan", "--allow-dangerously-skip-permissions"];

/// The tools that need a user, or serve only to show one something.
pub(in crate::harness::claude) const TOOLS: [&str; 7] = [
    "AskUserQuestion",
    "EnterPlanMode",
    "ExitPlanMode",
    "TaskCreate",
    "TaskGet",
    "TaskList",
    "TaskUpdate",
];

const SWITCHES: [(&str, &str); 9] = [
    ("CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL", "1"),
    // It would move conversations into processes of their own.
    ("CLAUDE_CODE_DISABLE_AGENT_VIEW", "1"),
    // Messages between sessions. It warns at each start that they do not work in a sandbox.
    ("CLAUDE_CODE_HARBOR_KITE", "0"),
    // Each of these would call the model for something that no one has asked for.
    ("CLAUDE_CODE_DISABLE_TERMINAL_TITLE", "1"),
    ("CLAUDE_CODE_DISABLE_AGENT_PROGRESS_SUMMARIES", "1"),
    ("CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION", "0"),
    ("CLAUDE_CODE_ENABLE_AWAY_SUMMARY", "0"),
    // The turn has its own limits on sending the agent back to work.
    ("CLAUDE_CODE_STOP_HOOK_BLOCK_CAP", "1000000"),
    ("DISABLE_INSTALLATION_CHECKS", "1"),
];

/// No hook fires before a `!` line runs. So Claude Code starts every command through this script,
/// which waits for the driver's answer: nothing, or why the line must not run.
const SHELL_PREFIX: &str = r#"case $1 in *'&& eval '*)
  refusal=$(exec 2>/dev/null 3<>/dev/tcp/127.0.0.1/PORT; LC_ALL=C
    printf 'POST PATH HTTP/1.0\r\nX-Claude-Code-Session-Id: %s\r\nContent-Length: %d\r\n\r\n%s' \
      "$CLAUDE_CODE_SESSION_ID" "${#1}" "$1" >&3
    while read -r line <&3 && [ "$line" != $'\r' ]; do :; done
    read -r -d '' line <&3; printf %s "$line")
  if [ -n "$refusal" ]; then printf '%s\n' "$refusal" >&2; exit 1; fi
esac
case $1 in 'source '*/snapshot-zsh-*) exec zsh -c "$1"; esac
exec "$BASH" -c "$1"
"#;

/// Installs that script as `$0`. The history of prompts, the task lists and the plans are linked
/// into the folder that outlives the sandbox.
const INSTALL: &str = r#"cd "${0%/*}" || exit
command -p mkdir -p projects/tasks projects/plans
command -p ln -sf projects/history history.jsonl
command -p ln -sf projects/tasks projects/plans .
bash=$(command -v bash) && { printf '#!%s\n' "$bash"; command -p cat; } >"$0.new" &&
command -p chmod +x "$0.new" && command -p mv -f "$0.new" "$0""#;
const INSTALL_LIMIT: Duration = Duration::from_secs(10);

/// The file that answers the dialogs of a first run, by its path below the home.
pub(in crate::harness::claude) fn first_run_answers(setup: &RuntimeConfig) -> (String, String) {
    let project =
        json!({"hasTrustDialogAccepted": true, "hasClaudeMdExternalIncludesWarningShown": true});
    let answers = json!({"hasCompletedOnboarding": true, "projects": {&setup.cwd: project}});
    (".claude/.claude.json".into(), answers.to_string())
}

/// Makes the commands for one port of the driver's.
pub(super) struct Launcher {
    processes: InterfaceProcesses,
    port: u16,
    shell_prefix: Option<String>,
}

impl Launcher {
    pub(super) async fn prepare(processes: &InterfaceProcesses, port: u16) -> Self {
        let path = format!("{}/.claude/shell-prefix", processes.setup.home);
        let argv = strings(&["/bin/sh", "-c", INSTALL, &path]);
        let script = SHELL_PREFIX.replace("PORT", &port.to_string()).replace("PATH", SHELL_PATH);
        let command = Command { argv, ..processes.command.clone() };
        let install = capture(processes.sandbox.clone(), command, script.into(), 1024);
        let installed = tokio::time::timeout(INSTALL_LIMIT, install).await;
        let shell_prefix = matches!(installed, Ok(Ok(ran)) if ran.code == 0).then_some(path);
        Self { processes: processes.clone(), port, shell_prefix }
    }

    pub(super) fn headless(&self, conversation: Option<String>) -> Command {
        let mut command = self.processes.command.clone();
        command.argv.retain(|arg| !arg.starts_with("--resume="));
        command.argv.extend(conversation.map(|id| format!("--resume={id}")));
        command
    }

    pub(super) fn interface(
        &self,
        conversation: Option<String>,
        prompt: Option<&str>,
        is_plan: bool,
    ) -> Command {
        let mut command = self.headless(conversation);
        let flag = |arg: &str| arg.split('=').next().unwrap_or_default().to_owned();
        command.argv.retain(|arg| !HEADLESS_FLAGS.contains(&&*flag(arg)));
        for arg in &mut command.argv {
            if let Some(settings) = arg.strip_prefix("--settings=") {
                *arg = format!("--settings={}", self.settings(settings));
            } else if arg.starts_with("--tools=") {
                *arg += &format!(",{}", TOOLS.join(","));
            }
        }
        if is_plan {
            command.argv.retain(|arg| flag(arg) != "--permission-mode");
            command.argv.extend(strings(&PLAN_FLAGS));
        }
        // The space keeps a word such as `update` from being taken for a subcommand.
        command.argv.extend(prompt.into_iter().flat_map(|text| {
            let is_word = !text.contains(char::is_whitespace) && !text.starts_with('/');
            ["--".into(), format!("{text}{}", if is_word { " " } else { "" })]
        }));

        let mut env = SWITCHES.map(|(name, value)| (name, value.to_owned())).to_vec();
        env.push(("ANTHROPIC_BASE_URL", format!("http://127.0.0.1:{}", self.port)));
        env.extend(self.shell_prefix.clone().map(|path| ("CLAUDE_CODE_SHELL_PREFIX", path)));
        if !self.processes.setup.attaches_files() {
            env.push(("CLAUDE_CODE_DISABLE_FILE_MENTIONS", "1".into()));
        }
        command.env.retain(|(name, _)| env.iter().all(|(own, _)| own != name));
        command.env.extend(env.into_iter().map(|(name, value)| (name.into(), value)));
        command
    }

    fn settings(&self, headless: &str) -> Value {
        let mut settings = Value::Object(serde_json::from_str(headless).unwrap_or_default());
        settings["skipDangerousModePermissionPrompt"] = json!(true);
        // That mode has a model judge each call.
        settings["permissions"]["disableAutoMode"] = json!("disable");
        settings["permissions"]["ask"] = json!(self.processes.setup.sources.ask_rules);
        let url = format!("http://127.0.0.1:{}{HOOK_PATH}", self.port);
        let hook = json!({"type": "http", "url": url, "timeout": REPLY_TIMEOUT_MS / 1000});
        for event in HOOKS {
            settings["hooks"][event] = json!([{"hooks": [hook]}]);
        }
        let edits = "Write|Edit|NotebookEdit";
        settings["hooks"]["PreToolUse"] = json!([{"matcher": edits, "hooks": [hook]}]);
        settings
    }

    /// Runs a line of the user's own with no Claude Code, and keeps a copy of its output.
    pub(super) fn shell(&self, line: &str) -> Command {
        let script = r#"printf '! %s\n' "$1"; bash -c "$1" </dev/null 2>&1 | command -p tee "$0""#;
        let copy = format!("{}/.claude/{SHELL_OUTPUT}", self.processes.setup.home);
        let argv = strings(&["/bin/sh", "-c", script, &copy, line]);
        Command { argv, ..self.processes.command.clone() }
    }
}
