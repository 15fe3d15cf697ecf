//! Sessions: one conversation in one workdir, and its turns.
//!
//! A request finds or makes its session (`intake`), is planned (`plan`) and is accepted by the
//! session's task (`actor`). The `worker` runs the turn, `drive` feeds its state machine (`turn`),
//! `log` journals the events, and each client reads them through a `cursor`.

mod actor;
mod changes;
mod checkpoint;
mod cursor;
mod drive;
mod events;
mod export;
mod folders;
mod handle;
mod import;
mod intake;
mod log;
mod plan;
mod queries;
mod recovery;
mod registry;
mod restore;
mod retention;
mod runtime;
mod schema;
mod settings;
mod turn;
mod warm;
mod watch;
mod workdir;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_files::{Files, Recording, Scope, Stage};
use cavvy_proto::v1::SessionState;
use tokio::sync::{Notify, Semaphore};
use tokio_util::sync::CancellationToken;

pub use self::cursor::Cursor;
pub use self::events::change_kind;
use self::folders::Folders;
pub use self::intake::{HANDLE_VERSION, Source, Submitted, Token};
pub use self::plan::Caller;
pub use self::queries::{Follow, Summary};
pub use self::registry::Sessions;
use self::restore::Operation;
pub use self::restore::Wish;
pub use self::settings::Changes;
use self::warm::WarmPool;
pub use self::watch::Watch;
use crate::config::Config;
use crate::gateway::Clients;
use crate::harness::command::Streams;
use crate::journal::{Action, Journal, Receipt};
use crate::refusal::{Reason, Refusal};
use crate::state::State;

/// What all sessions share.
pub struct Services {
    pub config: Config,
    pub state: State,
    pub journal: Journal,
    files: Files,
    /// The daemon's own files, which no sandbox may see.
    hidden: Vec<PathBuf>,
    /// The user's home folder, by `HOME` and by the user database.
    homes: Vec<PathBuf>,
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
    pub fn open(config: Config, state: State, hidden: Vec<PathBuf>) -> anyhow::Result<Self> {
        let journal = Journal::open(&state.journal())?;
        let real = hidden
            .iter()
            .map(|path| path.canonicalize().unwrap_or_else(|_| path.clone()))
            .collect();
        let account =
            nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten().map(|user| user.dir);
        let homes = [cavvy_proto::paths::home(), account]
            .into_iter()
            .flatten()
            .filter_map(|home| home.canonicalize().ok());
        let permits = |count: usize| Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)));
        Ok(Self {
            files: Files::open(&state.store(), real, config.files.limits())?,
            journal,
            hidden,
            homes: homes.collect(),
            clients: Clients::default(),
            running: permits(config.host.max_running.get()),
            queued: permits(config.limits.max_queued.into()),
            open: permits(config.limits.max_open.into()),
            warm: WarmPool::new(config.limits.max_warm.into()),
            watches: permits(watch::MAX_WATCHES),
            folders: Folders::default(),
            grown: Notify::new(),
            draining: CancellationToken::new(),
            halting: CancellationToken::new(),
            config,
            state,
        })
    }

    fn stage(&self, session: &str, workdir: &Path) -> Stage {
        self.files.stage(&self.state.stage(session), workdir)
    }

    /// Starts to record the changes to a session's stage, or to its workdir.
    fn record(&self, session: &str, workdir: &Path, staged: bool, scope: Scope) -> Recording {
        if staged {
            self.stage(session, workdir).begin(scope)
        } else {
            self.files.begin(workdir, scope)
        }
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
    state: SessionState,
    /// How many turns it has accepted, and how many have ended.
    turns: u32,
    finished: u32,
    /// The last event that clients may see.
    last_seq: u64,
    /// Why no more will come.
    gone: Option<Refusal>,
}

#[derive(Debug, Clone, Copy)]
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

fn not_found(id: &str) -> Refusal {
    let message = format!(
        "no session has the id {}; `cavvy ls` lists those that exist",
        crate::text::sample(id)
    );
    Refusal::new(Reason::SessionNotFound, message)
}
