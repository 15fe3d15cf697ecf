//! Sessions: one conversation in one workdir, and its turns.
//!
//! A request finds or makes its session (`intake`), is planned (`plan`) and is accepted by the
//! session's task (`actor`). The `worker` runs the turn, `drive` feeds its state machine (`turn`),
//! `log` journals the events, and each client reads them through a `cursor`.

mod actor;
mod ceiling;
mod changes;
mod checkpoint;
mod config_check;
mod credentials;
mod cursor;
mod deny_rules;
mod desk;
mod diff;
mod drive;
mod events;
mod evictions;
mod export;
mod family;
mod folders;
mod gate;
mod guards;
mod handle;
mod import;
mod intake;
mod landlock;
mod log;
mod memory;
mod meter;
mod network;
mod oversight;
mod plan;
mod queries;
mod recovery;
mod registry;
mod reload;
mod resources;
mod restore;
mod restrictions;
mod retention;
mod runtime;
mod schema;
mod settings;
mod storage;
mod toolbox;
mod turn;
mod vigil;
mod warm;
mod watch;
mod workdir;
mod worker;
mod writes;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock, RwLock, Weak};

use cavvy_files::{Files, Stage};
use cavvy_proto::v1::SessionState;
use cavvy_sandbox::Delegation;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

pub use self::actor::{MAX_TITLE, busy};
pub use self::ceiling::find as find_program;
pub use self::config_check::check as check_config;
pub use self::cursor::Cursor;
use self::desk::Desk;
pub use self::desk::{Answer, not_pending};
pub use self::events::{change_kind, notice};
use self::folders::Folders;
use self::guards::Precautions;
pub use self::intake::{HANDLE_VERSION, Source, Submitted, Token, check_command, check_prompt};
pub use self::queries::{Follow, Summary, page_after, page_size, page_start};
pub use self::registry::{SHORTEST_PREFIX, Sessions, to_the_end};
use self::restore::Operation;
pub use self::restore::Wish;
pub use self::settings::Changes;
use self::warm::WarmPool;
pub use self::watch::Watch;
pub use self::workdir::{admit as admit_workdir, find as find_workdir};
use crate::config::Loaded;
use crate::gateway::Clients;
use crate::git_guard::Provenance;
use crate::harness::command::Streams;
use crate::journal::{Action, Journal, Receipt, Record};
use crate::request::account::CallerId;
pub use crate::request::caller::Caller;
use crate::request::refusal::{Reason, Refusal};
use crate::state::State;
use crate::toolchains::Toolchains;

/// What all sessions share.
pub struct Services {
    config: RwLock<Arc<Loaded>>,
    pub state: State,
    pub journal: Journal,
    pub desk: Desk,
    /// For sub-agents, whose sessions are made from within a turn.
    registry: OnceLock<Weak<registry::Registry>>,
    pub sandboxes: cavvy_sandbox::Factory,
    files: Files,
    provenance: Provenance,
    /// The user's home folder, by `HOME` and by the user database.
    homes: Vec<PathBuf>,
    toolchains: Toolchains,
    clients: Clients,
    running: Arc<Semaphore>,
    queued: Arc<Semaphore>,
    open: Arc<Semaphore>,
    watches: Arc<Semaphore>,
    warm: WarmPool,
    folders: Folders,
    /// A session has added to the state.
    grown: Notify,
    /// No further turn starts.
    pub draining: CancellationToken,
    /// Running turns end now.
    pub halting: CancellationToken,
}

impl Services {
    /// It may block.
    pub fn open(config: Loaded, state: State, cgroup: Delegation) -> anyhow::Result<Self> {
        let journal = Journal::open(&state.journal())?;
        let account =
            nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.dir);
        let homes: Vec<_> = [cavvy_proto::paths::home(), account]
            .into_iter()
            .flatten()
            .filter_map(|home| home.canonicalize().ok())
            .collect();
        let permits = |count: usize| Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)));
        let [running, queued, open] = reload::sizes(&config).map(|size| permits(size as usize));
        let toolchains = Toolchains::open(state.workdirs(), homes.clone())?;
        let files =
            Files::open(&state.store(), config.really_hidden.clone(), config.files.limits())?;
        let (leases, caches) = (toolchains.leases.clone(), state.all_caches());
        files.on_shortage(move || leases.shrink(&caches, 0));
        Ok(Self {
            toolchains,
            files,
            provenance: Provenance::new(state.provenance()),
            journal,
            desk: Desk::default(),
            registry: OnceLock::new(),
            sandboxes: cavvy_sandbox::Factory::new(cgroup)
                .with(config.host.isolation, state.scratch()),
            homes,
            clients: Clients::default(),
            running,
            queued,
            open,
            warm: WarmPool::new(config.limits.max_warm.into()),
            watches: permits(watch::MAX_WATCHES),
            folders: Folders::default(),
            grown: Notify::new(),
            draining: CancellationToken::new(),
            halting: CancellationToken::new(),
            config: RwLock::new(Arc::new(config)),
            state,
        })
    }

    fn sessions(&self) -> Option<Sessions> {
        self.registry.get()?.upgrade().map(Sessions)
    }

    /// A stage to mount or to remove. Its files are read through [`Self::staged`].
    fn stage(&self, session: &str, workdir: &Path) -> Stage {
        self.files.stage(&self.state.stage(session), workdir)
    }

    fn staged(&self, record: &Record) -> Result<Stage, Refusal> {
        let files = Precautions::of(&record.options).files(self)?;
        Ok(files.stage(&self.state.stage(&record.id), record.workdir.as_ref()))
    }
}

/// A request to open a session, to run a turn in it, or both.
pub struct Request {
    pub source: Source,
    /// The workdir as the caller gave it.
    pub workdir: Option<String>,
    pub changes: Changes,
    pub caller: Caller,
    pub errand: Errand,
    /// Whether the session stays open afterwards. An errand on files leaves that as it is.
    pub keep: bool,
    pub receipt: Option<Receipt>,
    /// Cancelled if the caller stops waiting for the answer.
    pub abandoned: CancellationToken,
    /// What a hub has chosen for a new session or a fork.
    pub birth: Option<Birth>,
    /// Whether it is only planned, to see if it would be refused.
    pub is_trial: bool,
    pub is_from_hub: bool,
}

pub struct Birth {
    pub id: String,
    /// It differs from the caller if an admin's turn moves the session to this runner.
    pub creator: CallerId,
    /// Where the workdir should appear in the sandbox, if it can.
    pub first_path: Option<String>,
}

/// What a turn is asked to do.
pub enum Work {
    Prompt(String),
    Command(Vec<String>, Streams),
}

/// What a request adds to its session.
pub enum Errand {
    /// Nothing: it only opens the session.
    Open,
    Work(Work),
    Files(Wish),
}

/// What an accepted turn does.
enum Task {
    Work(Work),
    Files(Operation),
}

impl Task {
    fn action(&self) -> Action {
        match self {
            Self::Work(_) => Action::Run,
            Self::Files(operation) => operation.action,
        }
    }

    /// The text of the turn's first `user` event.
    fn describe(&self) -> String {
        match (self, self.action()) {
            (Self::Work(Work::Prompt(prompt)), _) => prompt.clone(),
            (Self::Work(Work::Command(argv, _)), _) => {
                let line = shlex::try_join(argv.iter().map(String::as_str)).unwrap_or_default();
                crate::text::head(&line, turn::MAX_TEXT).into()
            }
            (Self::Files(_), Action::Undo { turn, .. }) => format!("undo turn {turn}"),
            (Self::Files(_), Action::Apply) => "apply the staged changes".into(),
            (Self::Files(_), Action::Discard | Action::Run) => "discard the staged changes".into(),
        }
    }
}

/// What a session's clients wait on.
#[derive(Debug, Clone)]
struct Status {
    /// The latest turn that has called the model, and the session's cost with its calls.
    running_cost: (u32, crate::journal::Cost),
    state: SessionState,
    /// How many turns it has accepted, and how many have ended.
    turns: u32,
    finished: u32,
    /// The last event that clients may see.
    last_seq: u64,
    /// The rows up to there that were committed last, unless they are large. They spare the
    /// clients that keep up a query.
    recent: Arc<[crate::journal::Row]>,
    /// Why no more will come.
    gone: Option<Refusal>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Accepted {
    turn: u32,
    /// No event of the turn comes before this one.
    from_seq: u64,
}

#[derive(Debug, Default)]
pub struct Cancelled {
    pub ended: Vec<u32>,
    pub withdrawn: Vec<u32>,
}

pub fn not_found(id: &str) -> Refusal {
    let message = format!(
        "no session has the id {}; `cavvy ls` lists those that exist",
        crate::text::sample(id)
    );
    Refusal::new(Reason::SessionNotFound, message)
}

pub fn ambiguous(name: &str) -> Refusal {
    let name = crate::text::sample(name);
    Refusal::invalid(format!("several sessions' ids begin with {name}; give more of it"))
}

pub fn no_running_turn() -> Refusal {
    let message = "no turn of the session is running, so the message was not taken; send it with `cavvy resume`";
    Refusal::new(Reason::NoRunningTurn, message)
}

pub fn keeps_its_workdir() -> Refusal {
    Refusal::invalid("a session keeps its workdir; Resume or CreateSession make a fork in another")
}

pub fn runs_no_commands() -> Refusal {
    Refusal::invalid("this session has an agent and runs no commands; use `cavvy resume`")
}
