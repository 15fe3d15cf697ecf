//! A session's sandbox with what runs in it, which may stay warm from one turn to the next.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::{Access, Command, HOME, Mount, Sandbox, Spec, Stage};

use super::Services;
use super::events::notice;
use super::plan::{AgentLaunch, Launch};
use crate::blocking::blocking;
use crate::gateway::Gateway;
use crate::harness::{Agent, Program, Recipe};
use crate::refusal::{Reason, Refusal};

pub struct Runtime {
    pub sandbox: Sandbox,
    /// Absent in a session that runs commands.
    pub agent: Option<(Agent, Gateway)>,
    /// Whether it has had a turn, and so may hold processes that the turn left.
    pub used: bool,
    /// What the first turn should tell the user about this start.
    pub notices: Vec<Kind>,
    launch: Launch,
    anchors: Anchors,
}

/// The identity of what the sandbox's mounts lie on. If the user has replaced one since, or has
/// run `git init`, the sandbox no longer protects what it should.
type Anchors = Vec<Option<(u64, u64)>>;

impl Runtime {
    /// `conversation` names the one to resume.
    pub async fn start(
        services: &Services,
        session: &str,
        launch: Launch,
        conversation: Option<String>,
    ) -> Result<Self, Refusal> {
        let anchors = anchors(&launch);
        let mut spec = with_stage(services, session, &launch).await?;
        let folder = services.state.conversation(session);
        let mut recipe = Recipe::default();
        let mut notices = Vec::new();
        if let Some(AgentLaunch { harness, setup, .. }) = &launch.agent {
            crate::state::private_folder(&folder).map_err(|error| {
                Refusal::storage(format!("cannot create {}: {error}", folder.display()))
            })?;
            recipe = (harness.recipe)(setup, conversation.as_deref());
            let home = Path::new(HOME);
            spec.mounts.push(Mount {
                source: folder,
                target: home.join(harness.conversation_folder),
                access: Access::Writable,
            });
            spec.files =
                recipe.files.drain(..).map(|(name, content)| (home.join(name), content)).collect();
            spec.masks =
                recipe.masks.iter().map(|&(name, content)| (name.into(), content.into())).collect();
            notices.extend(mask_notice(harness.name, &recipe, &spec.workdir.source));
        }

        let unavailable = |error| Refusal::new(Reason::SandboxUnavailable, error);
        let mut sandbox = Sandbox::start(spec).await.map_err(unavailable)?;
        let mut agent = None;
        if let Some((AgentLaunch { harness, program, setup }, listener)) =
            launch.agent.clone().zip(sandbox.take_listener())
        {
            let argv = std::iter::once(program.inside.to_string_lossy().into())
                .chain(recipe.args)
                .collect();
            let mut command = command(&launch, argv);
            command.env.extend(recipe.env.into_iter().map(|(name, value)| (name.into(), value)));
            let process = sandbox.control().spawn(command).await.map_err(|error| {
                let (name, path) = (harness.name, program.on_host.display());
                let message = format!(
                    "{name} at {path} does not start in the sandbox: {error}; set `command` under \
                     [harnesses.{name}] to its native program, or to one from `cavvy install {name}`"
                );
                Refusal::new(Reason::RuntimeNotFound, message)
            })?;
            let supervised =
                Agent::supervise(harness, process, sandbox.control().clone(), setup, conversation);
            agent = Some((supervised, Gateway::serve(listener)));
        }
        Ok(Self { sandbox, agent, used: false, notices, launch, anchors })
    }

    /// Whether it can serve a turn that needs this launch.
    pub fn fits(&mut self, launch: &Launch) -> bool {
        self.launch == *launch
            && self.anchors == anchors(launch)
            && self.sandbox.is_alive()
            && self.agent.as_mut().is_none_or(|(agent, _)| agent.is_ready())
    }

    pub fn command(&self, argv: Vec<String>) -> Command {
        command(&self.launch, argv)
    }

    /// The files of the workdir that its processes can write through a mapping.
    pub async fn mapped_files(&self) -> Result<Vec<PathBuf>, cavvy_sandbox::Error> {
        let (mapped, workdir) =
            (self.sandbox.control().shared_mappings().await?, &self.launch.spec.workdir.target);
        Ok(mapped.iter().filter_map(|path| Some(path.strip_prefix(workdir).ok()?.into())).collect())
    }

    /// Returns once every process is gone.
    pub async fn stop(self) -> Result<(), cavvy_sandbox::Error> {
        if let Some((agent, _gateway)) = self.agent {
            agent.wind_down().await;
        }
        self.sandbox.stop().await
    }
}

/// A launch's spec, with the session's stage made ready for a new mount if it has one.
pub async fn with_stage(
    services: &Services,
    session: &str,
    launch: &Launch,
) -> Result<Spec, Refusal> {
    if !launch.staged {
        return Ok(launch.spec.clone());
    }
    let layers = services.stage(session, &launch.spec.workdir.source).prepare().await?;
    let work = layers.work.clone();
    // The last mount left a mark there that would make the kernel refuse this one.
    blocking(move || crate::tree::remove(&work).and_then(|()| crate::state::private_folder(&work)))
        .await
        .map_err(|error| {
            Refusal::storage(format!("cannot empty {}: {error}", layers.work.display()))
        })?;
    Ok(Spec {
        stage: Some(Stage { upper: layers.upper, work: layers.work }),
        ..launch.spec.clone()
    })
}

/// The whole environment of a sandbox. Nothing of the daemon's or the caller's is in it.
fn command(launch: &Launch, argv: Vec<String>) -> Command {
    let env =
        [("HOME", HOME.into()), ("PATH", Program::sandbox_path()), ("LANG", "C.UTF-8".into())];
    Command {
        argv,
        env: env.map(|(name, value)| (name.into(), value)).into(),
        cwd: launch.spec.workdir.target.clone(),
    }
}

fn anchors(launch: &Launch) -> Anchors {
    let workdir = &launch.spec.workdir.source;
    let paths = [workdir.clone(), workdir.join(".git")]
        .into_iter()
        .chain(launch.spec.hidden.iter().cloned());
    paths.map(|path| path.metadata().ok().map(|found| (found.dev(), found.ino()))).collect()
}

fn mask_notice(runtime: &str, recipe: &Recipe, workdir: &Path) -> Option<Kind> {
    let names = recipe.masks.iter().map(|(name, _)| *name);
    let masked: Vec<_> =
        names.filter(|name| workdir.join(name).symlink_metadata().is_ok()).collect();
    let message = format!(
        "{runtime} would run the plugins in {}, so the agent sees an empty stand-in, which its git shows as a \
         change; the real files are untouched",
        masked.join(" and ")
    );
    (!masked.is_empty()).then(|| notice("masked", message))
}
