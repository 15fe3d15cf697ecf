//! Builds the parts of the daemon's core, and gives each what it needs of the others.

use std::sync::Arc;

use cavvy_files::Files;
use cavvy_sandbox::{Delegation, Factory};
use tokio::sync::{Notify, mpsc};

use super::capacity::Capacity;
use super::data::SessionData;
use super::{Sessions, cleanup, retention, subagents};
use crate::activity::Feed;
use crate::budget::Ledger;
use crate::config::{CurrentConfig, Loaded};
use crate::execute::recovery::BetweenTurns;
use crate::execute::{Executor, Shutdown};
use crate::gateway::HttpClients;
use crate::git_guard::WritableSince;
use crate::journal::Journal;
use crate::plan::Planner;
use crate::request::Refusal;
use crate::runtime::Launcher;
use crate::state::State;
use crate::toolchains::Toolchains;

/// Tasks of sub-agents that wait to be started. After that, their turns wait.
const QUEUED_SUBAGENT_TASKS: usize = 16;

impl Sessions {
    /// It may block.
    pub fn open(config: Loaded, state: State, cgroup: Delegation) -> anyhow::Result<Self> {
        let journal = Journal::open(&state.journal())?;
        let toolchains =
            Arc::new(Toolchains::open(state.workdirs(), crate::home::real_paths().into())?);
        let files =
            Files::open(&state.store(), config.really_hidden.clone(), config.files.limits())?;
        let caches = toolchains.leases.clone();
        let (leases, folder) = (caches.clone(), state.all_caches());
        files.on_shortage(move || leases.shrink(&folder, 0));
        let sandboxes = Arc::new(Factory::new(cgroup).with(config.host.isolation, state.scratch()));
        let capacity = Capacity::new(&config);
        let activity = Arc::new(Feed::new(&config, Some(toolchains.clone())));
        let (config, state) = (CurrentConfig::new(config), Arc::new(state));
        let (subagent_tasks, received_tasks) = mpsc::channel(QUEUED_SUBAGENT_TASKS);

        let planner = Planner {
            config: config.clone(),
            runtimes: state.runtimes(),
            files: files.clone(),
            toolchains: toolchains.clone(),
            clients: HttpClients::default(),
            sandboxes: sandboxes.clone(),
            writable_since: WritableSince::new(state.writable_since()),
        };
        let launcher = Launcher {
            config: config.clone(),
            state: state.clone(),
            files: files.clone(),
            writable_since: WritableSince::new(state.writable_since()),
            sandboxes,
            toolchains,
        };
        let executor = Executor {
            config: config.clone(),
            state: state.clone(),
            journal: journal.clone(),
            files: files.clone(),
            launcher: launcher.into(),
            pending: Arc::default(),
            subagent_tasks,
            running: capacity.running.clone(),
            leases: Default::default(),
            ledger: Ledger::new(config.clone(), journal.clone()).into(),
            shared_costs: Default::default(),
            shutdown: Shutdown::default(),
        };
        let data =
            SessionData { config, state, journal, files, caches, activity, grown: Notify::new() };
        let sessions = Self::new(data, capacity, planner, executor);
        tokio::spawn(subagents::serve(sessions.clone(), received_tasks));
        Ok(sessions)
    }

    /// Cleans up after the last daemon, however that ended, and starts to remove old sessions.
    pub async fn start(&self) -> Result<(), Refusal> {
        // A daemon that cannot do these, say on a full disk, must still start, so that `rm` works.
        for id in self.journal().sessions_with_unfinished_turns().await? {
            if let Err(refusal) = self.handle(&id).await {
                tracing::error!(session = &*id, "cannot end its interrupted turn: {refusal}");
            }
        }
        for file in
            std::fs::read_dir(self.state().all_between_turns()).into_iter().flatten().flatten()
        {
            let id = file.file_name().to_string_lossy().into_owned();
            if let Ok(record) = self.record(&id).await
                && let Err(error) =
                    BetweenTurns::recover(file.path(), &self.data().files, &record).await
            {
                tracing::error!(
                    session = id,
                    "cannot keep what it wrote after its last turn: {error}"
                );
            }
            let _ = std::fs::remove_file(file.path());
        }
        for id in self.journal().marked_removed().await? {
            if let Err(refusal) = cleanup::purge(self.data(), &id).await {
                tracing::error!(session = &*id, "{refusal}");
            }
        }
        self.ledger().count_earlier_turns().await;
        tokio::spawn(retention::run(self.clone()));
        Ok(())
    }
}
