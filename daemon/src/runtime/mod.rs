//! A session's sandbox with what runs in it, which may stay warm from one turn to the next.

mod agent_start;
mod git_monitor;
mod home;
mod job_sandbox;
mod meter;
mod network;
mod pool;
mod protections;
mod sources;
mod view;
mod writes;

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_egress::Egress;
use cavvy_files::Files;
use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::{Access, Command, Factory, HOME, Mount, OverlayDirs, Sandbox, Spec};
use tokio::sync::{mpsc, oneshot};

use self::agent_start::AgentStart;
pub use self::git_monitor::GitMonitor;
use self::home::HomeNames;
pub use self::job_sandbox::JobSandbox;
use self::meter::ResourceMeter;
pub use self::pool::{WarmPool, WarmSlot};
pub use self::protections::Protections;
pub use self::view::{OpenView, SandboxView};
use self::writes::WriteBarrier;
use crate::blocking::blocking;
use crate::config::CurrentConfig;
use crate::gateway::Gateway;
use crate::git_guard::{GitActivity, LogCopy, WritableSince};
use crate::harness::{AgentProcess, Harness, InterfaceLink, RuntimeConfig, StartSpec};
use crate::plan::{AgentLaunch, Launch, Plan, landlock};
use crate::request::{Reason, Refusal, SessionId};
use crate::state::State;
use crate::toolchains::{CacheLease, Toolchains};
use crate::turn::Ending;

/// Alerts that wait for a turn.
const QUEUED_ALERTS: usize = 256;

/// A message to the running turn from the egress proxy or the resource meter.
pub enum Alert {
    Event(Kind),
    /// The turn has to end.
    End(Ending),
    /// A connection to this host needs approval. Dropping the sender denies it.
    AskHost {
        host: String,
        port: u16,
        allowed: oneshot::Sender<bool>,
    },
}

/// The shared resources that are needed to start a sandbox.
pub struct Launcher {
    pub config: CurrentConfig,
    pub state: Arc<State>,
    pub files: Files,
    pub writable_since: WritableSince,
    pub sandboxes: Arc<Factory>,
    pub toolchains: Arc<Toolchains>,
}

impl Launcher {
    /// A session's stage, to mount or to empty. It does not leave hidden files out.
    pub fn stage(&self, session: &SessionId, workdir: &Path) -> cavvy_files::Stage {
        self.files.stage(&self.state.stage(session), workdir)
    }
}

/// How far a sandbox has been used. It never goes back.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Activity {
    Fresh,
    /// It has had work, so it is paused between turns.
    Prompted,
    /// A tool or a command may have run in it, and left processes that write.
    RanTools,
}

/// A live sandbox, with the agent in it and the gateway, proxy and meter around it.
pub struct Runtime {
    pub alerts: mpsc::Receiver<Alert>,
    pub sandbox: Sandbox,
    pub egress: Egress,
    pub meter: ResourceMeter,
    pub writes: WriteBarrier,
    /// The files of the workdir that its processes could still write when the last turn ended.
    pub held: Vec<PathBuf>,
    /// Absent in a session that runs commands.
    pub agent: Option<(AgentProcess, Gateway)>,
    /// Present if the agent runs with its own interface. The sandbox then runs on between turns.
    pub interface: Option<InterfaceLink>,
    activity: Activity,
    /// Whether its processes are paused until the next turn.
    pub is_paused: bool,
    /// What the first turn should tell the user about this start.
    pub notices: Vec<Kind>,
    pub protections: Arc<Protections>,
    pub view: Arc<SandboxView>,
    git_logs: Vec<LogCopy>,
    home_names: HomeNames,
    launch: Launch,
    mount_ids: MountIds,
    /// It is dropped after the sandbox.
    _caches: CacheLease,
    /// So is this folder, from which its runtime's skills and commands are mounted.
    _sources: Option<tempfile::TempDir>,
}

/// The device and inode of each mount's source. If the user has replaced one since the sandbox was
/// built, it no longer protects what it should.
type MountIds = Vec<Option<(u64, u64)>>;

impl Runtime {
    /// `conversation` names the one to resume.
    pub async fn start(
        launcher: &Launcher,
        session: &SessionId,
        launch: Launch,
        protections: Arc<Protections>,
        git: Arc<GitActivity>,
        conversation: Option<String>,
        interface: Option<InterfaceLink>,
    ) -> Result<Self, Refusal> {
        let mount_ids = mount_ids(&launch);
        let mut spec = with_stage(launcher, session, &launch).await?;
        let (leases, folder) = (&launcher.toolchains.leases, launcher.state.caches(session));
        let caches = leases.take(folder, &launch.sandbox_env.caches, &mut spec).await?;
        let folder = launcher.state.conversation(session);
        let own = launcher.sandboxes.own();
        let relocated = launch.agent.as_ref().map(|agent| RuntimeConfig {
            interface: interface.is_some(),
            programs: agent
                .program
                .others
                .iter()
                .map(|(name, it)| (name.clone(), it.argv(&own)))
                .collect(),
            ..landlock::relocated(&agent.setup, &own)
        });
        let mut start_spec = StartSpec::default();
        let (mut argv, mut notices) = (Vec::new(), Vec::new());
        if let Some((AgentLaunch { harness, program, .. }, setup)) =
            launch.agent.as_ref().zip(relocated.as_ref())
        {
            add_conversation(harness, folder, &mut spec)?;
            start_spec = harness.driver.start_spec(setup, conversation.as_deref());
            argv = program.argv(&own);
            argv.append(&mut start_spec.args);
            let home = Path::new(HOME);
            spec.files.extend(
                start_spec.files.drain(..).map(|(name, content)| (home.join(name), content)),
            );
            let masks = harness.masks.iter();
            spec.masks = masks.map(|(name, content)| (name.into(), content.clone())).collect();
        }

        let sources = sources::add(
            launcher,
            &launch,
            &protections,
            start_spec.read_only,
            &mut spec,
            &mut notices,
        )
        .await?;
        let git_copies = protections.apply(launcher, &mut spec).await?;
        notices.extend(protections.notices());
        let tls = network::prepare_tls(&launcher.toolchains, &launch, &mut spec).await?;
        landlock::adapt(&launcher.config.get().host, &mut spec, &own);

        let home_names = HomeNames::of(&spec);
        let unavailable = |error| Refusal::new(Reason::SandboxUnavailable, error);
        let empty = caches.create_empty(&launch.sandbox_env.caches);
        let (sandbox, empty) = tokio::join!(launcher.sandboxes.start_at(spec, own), empty);
        let mut sandbox = empty.and(sandbox.map_err(unavailable))?;
        let writes = WriteBarrier::serve(sandbox.take_writes(), protections.write_guard(git))
            .map_err(|error| unavailable(error.into()))?;
        let (alert_sender, alerts) = mpsc::channel(QUEUED_ALERTS);
        let (config, rules) = (launcher.config.get(), &launch.network);
        let egress = network::start(&config, &sandbox, rules, tls, alert_sender.clone()).await?;
        let meter =
            ResourceMeter::new(sandbox.usage_reader(), launch.spec.limits, alert_sender.clone());
        let mut agent = None;
        if let Some(((own, setup), listener)) =
            launch.agent.as_ref().zip(relocated).zip(sandbox.take_listener())
        {
            let servers = sources::connect(own.http_servers.clone(), &mut notices).await;
            let start = AgentStart {
                launch: own,
                setup: Arc::new(setup),
                command: command(&launch, &protections, &egress, argv, start_spec.env),
                generated_file: start_spec.generated_file,
                conversation,
                interface: interface.clone(),
            };
            let process = start.run(sandbox.control().clone()).await?;
            agent = Some((process, Gateway::serve(listener, own.tool_specs.clone(), servers)));
        }
        Ok(Self {
            view: SandboxView::new(&launch, sandbox.control(), protections.clone()),
            alerts,
            sandbox,
            egress,
            meter,
            writes,
            is_paused: false,
            held: Vec::new(),
            agent,
            activity: if interface.is_some() { Activity::RanTools } else { Activity::Fresh },
            interface,
            notices,
            protections,
            git_logs: git_copies.logs,
            home_names,
            launch,
            mount_ids,
            _caches: caches,
            _sources: sources,
        })
    }

    /// Whether this sandbox can be reused for a turn with this launch and these protections.
    pub fn is_reusable_for(&mut self, launch: &Launch, protections: &Protections) -> bool {
        self.launch == *launch
            && *self.protections == *protections
            && self.mount_ids == mount_ids(launch)
            && self.sandbox.is_alive()
            && self.agent.as_mut().is_none_or(|(agent, _)| agent.is_ready())
    }

    /// Opens its network for a turn. A sandbox of another launch gets none of that turn's secrets.
    pub fn open_network(&mut self, plan: &Plan) {
        self.egress.begin_turn();
        if !plan.launch.network.secrets().is_empty() && self.launch == plan.launch {
            self.egress.lend(&plan.secrets);
        }
    }

    /// Prepares it for a turn's work, and resumes its processes if an earlier turn paused them.
    pub async fn wake(&mut self) -> Result<(), cavvy_sandbox::Error> {
        if self.activity == Activity::Fresh {
            self.activity = Activity::Prompted;
            return Ok(());
        }
        self.is_paused = false;
        self.sandbox.control().resume().await
    }

    pub fn note_tools_ran(&mut self) {
        self.activity = Activity::RanTools;
    }

    pub fn may_have_run_tools(&self) -> bool {
        self.activity == Activity::RanTools
    }

    /// A notice if the turn has left files in the home.
    pub async fn check_home(&mut self) -> Option<Kind> {
        self.home_names.check(self.sandbox.control()).await
    }

    pub fn command(&self, argv: Vec<String>) -> Command {
        command(&self.launch, &self.protections, &self.egress, argv, Vec::new())
    }

    /// Returns once every process is gone.
    pub async fn stop(mut self) -> Result<(), cavvy_sandbox::Error> {
        self.egress.shut().await;
        if let Some((agent, _gateway)) = self.agent.filter(|_| !self.is_paused) {
            agent.shut_down().await;
        }
        let stopped = self.sandbox.stop().await;
        write_back(self.git_logs).await;
        stopped
    }

    /// Appends to git's real reflogs what the turn has added to their copies.
    pub async fn write_back_git_logs(&mut self) {
        self.git_logs = write_back(std::mem::take(&mut self.git_logs)).await;
    }
}

/// Shows the session's conversation folder where its runtime expects it.
fn add_conversation(harness: &Harness, folder: PathBuf, spec: &mut Spec) -> Result<(), Refusal> {
    let failed = |error| Refusal::storage(format!("cannot create {}: {error}", folder.display()));
    crate::state::private_folder(&folder).map_err(failed)?;
    let target = Path::new(HOME).join(&harness.conversation_folder);
    for (name, path) in &harness.conversation_links {
        // The agent may have put a link in its place, so only the sandbox follows this name.
        match std::fs::create_dir(folder.join(name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(failed(error)),
            _ => spec.links.push((spec.home.join(path), spec.placed(&target.join(name)))),
        }
    }
    spec.mounts.push(Mount { source: folder, target, access: Access::Writable });
    Ok(())
}

async fn write_back(mut logs: Vec<LogCopy>) -> Vec<LogCopy> {
    if logs.is_empty() {
        return logs;
    }
    blocking(move || {
        for error in logs.iter_mut().filter_map(|log| log.write_back().err()) {
            tracing::warn!("cannot add a turn's entries to git's reflog: {error}");
        }
        logs
    })
    .await
}

/// A launch's spec, with the session's stage made ready for a new mount if it has one.
pub async fn with_stage(
    launcher: &Launcher,
    session: &SessionId,
    launch: &Launch,
) -> Result<Spec, Refusal> {
    if !launch.staged {
        return Ok(launch.spec.clone());
    }
    let layers = launcher.stage(session, &launch.spec.workdir.source).prepare().await?;
    let work = layers.work.clone();
    // The previous overlay mount left a marker in the work folder, which would make the kernel
    // refuse this one.
    blocking(move || crate::state::empty_folder(&work)).await.map_err(|error| {
        Refusal::storage(format!("cannot empty {}: {error}", layers.work.display()))
    })?;
    let stage = Some(OverlayDirs { upper: layers.upper, work: layers.work });
    Ok(Spec { stage, ..launch.spec.clone() })
}

/// A command with the sandbox's variables. Those of git and of the proxy come after its `own`.
fn command(
    launch: &Launch,
    protections: &Protections,
    egress: &Egress,
    argv: Vec<String>,
    own: Vec<(String, String)>,
) -> Command {
    let base = launch.sandbox_env.env.clone().into_iter();
    let mut env = base.chain(own).chain(protections.git.variables.clone()).collect();
    egress.set_variables(&mut env);
    Command { argv, env, cwd: launch.spec.workdir.target.clone() }
}

fn mount_ids(launch: &Launch) -> MountIds {
    let Spec { workdir, hidden, mounts, covers, .. } = &launch.spec;
    let paths = std::iter::once(&workdir.source)
        .chain(hidden)
        .chain(mounts.iter().map(|mount| &mount.source))
        .chain(launch.sandbox_env.caches.layered.iter().map(|cache| &cache.source))
        .chain(covers.iter().map(|(path, _)| path));
    paths.map(|path| path.metadata().ok().map(|found| (found.dev(), found.ino()))).collect()
}
