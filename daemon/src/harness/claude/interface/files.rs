//! Reads what Claude Code writes about itself in its folder. An agent can write all of it too.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use cavvy_beneath as beneath;
use serde_json::Value;

use crate::blocking::blocking;
use crate::harness::Fault;
use crate::harness::interface::InterfaceProcesses;
use crate::harness::interface_server::is_id;
use crate::text;

pub(super) const SHELL_OUTPUT: &str = "shell-output";
/// How much of a line's output the model gets, which is Claude Code's own limit.
const MAX_OUTPUT: usize = 30_000;
/// How many names of a folder are looked at, and how much of a file is read.
const MAX_NAMES: usize = 64;
const MAX_STATUS: u64 = 16 << 10;
const MAX_READ: u64 = 1 << 20;
/// How long it gets to store its conversation after a hang-up.
const EXIT_LIMIT: Duration = Duration::from_millis(1800);
const EXIT_POLL: Duration = Duration::from_millis(20);

/// Claude Code's folder in the sandbox's home, and the conversations that are mounted in it.
#[derive(Clone)]
pub(super) struct Files {
    folder: Arc<OwnedFd>,
    projects: Arc<OwnedFd>,
}

impl Files {
    pub(super) async fn open(processes: &InterfaceProcesses) -> Result<Self, Fault> {
        let open = async |name: &str| {
            let path = format!("{}/{name}", processes.setup.home);
            let opened = processes.sandbox.open(path.into()).await;
            opened.map(Arc::new).map_err(|error| Fault::Other(format!("did not start: {error}")))
        };
        Ok(Self { folder: open(".claude").await?, projects: open(".claude/projects").await? })
    }

    /// The same conversation, unless it has no message yet. Claude Code cannot resume such a one.
    pub(super) async fn resumable(&self, conversation: Option<String>) -> Option<String> {
        let (id, projects) = (conversation.filter(|id| is_id(id))?, self.projects.clone());
        blocking(move || {
            let has_message = |project: &[u8]| {
                let path = [project, b"/", id.as_bytes(), b".jsonl"].concat();
                let start = read_start(&projects, &path);
                start.len() as u64 == MAX_READ
                    || memchr::memmem::find(&start, br#""type":"user""#).is_some()
            };
            names(&projects, b"").iter().any(|project| has_message(project)).then_some(id)
        })
        .await
    }

    /// What each running Claude Code says of its state. It removes its file as it exits.
    async fn statuses(&self) -> Vec<Value> {
        let folder = self.folder.clone();
        blocking(move || {
            let read = |name: Vec<u8>| {
                let path = [b"sessions/", &name[..]].concat();
                serde_json::from_slice(&beneath::read(&*folder, &path, MAX_STATUS).ok()?).ok()
            };
            let names = names(&folder, b"sessions").into_iter();
            names.filter(|name| name.ends_with(b".json")).filter_map(read).collect()
        })
        .await
    }

    /// Whether it has gone back to waiting for a prompt since this time, in milliseconds of the
    /// Unix epoch. Nothing else tells of Esc.
    pub(super) async fn is_idle_since(&self, conversation: &str, time: u64) -> bool {
        self.statuses().await.iter().any(|status| {
            status["sessionId"] == conversation
                // `shell` is idle with a command in the background.
                && matches!(status["status"].as_str(), Some("idle" | "shell"))
                && status["statusUpdatedAt"].as_u64().is_some_and(|updated| updated >= time)
        })
    }

    pub(super) async fn wait_for_exit(&self) {
        let waiting = async {
            while !self.statuses().await.is_empty() {
                tokio::time::sleep(EXIT_POLL).await;
            }
        };
        let _ = tokio::time::timeout(EXIT_LIMIT, waiting).await;
    }

    pub(super) async fn shell_output(&self) -> String {
        let folder = self.folder.clone();
        let output = blocking(move || read_start(&folder, SHELL_OUTPUT.as_bytes())).await;
        text::without_middle(String::from_utf8_lossy(&output).trim_end(), MAX_OUTPUT).into()
    }
}

fn names(parent: &OwnedFd, path: &[u8]) -> Vec<Vec<u8>> {
    let listed = beneath::open_folder(parent, path).and_then(|it| beneath::list(it, MAX_NAMES));
    listed.unwrap_or_default().into_iter().map(|(name, _)| name.to_vec()).collect()
}

fn read_start(parent: &OwnedFd, path: &[u8]) -> Vec<u8> {
    let file = beneath::open_file(parent, path).ok();
    file.and_then(|(file, _)| beneath::read_up_to(file, MAX_READ).ok()).unwrap_or_default()
}
