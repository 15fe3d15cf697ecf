//! A sandbox for programs that the daemon runs by itself, outside any turn.

use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::{Arc, Mutex};

use cavvy_egress::Egress;
use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::{Command, Process, Sandbox, Spec};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::sync::mpsc;

use super::protections::{GitCopies, Protections};
use super::{Alert, Launcher, network};
use crate::lock::lock;
use crate::plan::{Plan, landlock};
use crate::request::{Reason, Refusal};
use crate::text;

/// How much of a program's standard error is read, and how much of that is shown.
const MAX_ERRORS: u64 = 1 << 20;
const SHOWN_ERRORS: usize = 2 << 10;
const MAX_REFUSALS: usize = 3;

/// A sandbox whose writes are neither recorded nor kept for undo.
pub struct JobSandbox {
    sandbox: Sandbox,
    egress: Option<Egress>,
    pub env: Vec<(String, String)>,
    cwd: PathBuf,
    own: PathBuf,
    /// Why the proxy has turned connections down.
    refusals: Arc<Mutex<Vec<String>>>,
    _copies: Option<GitCopies>,
}

impl JobSandbox {
    /// Starts one with a plan's variables, and with no network.
    pub async fn start(
        launcher: &Launcher,
        plan: &Plan,
        mut spec: Spec,
        protections: Option<&Arc<Protections>>,
    ) -> Result<Self, Refusal> {
        let (mut env, mut copies) = (Vec::from_iter(plan.launch.sandbox_env.env.clone()), None);
        if let Some(protections) = protections {
            copies = Some(protections.apply(launcher, &mut spec).await?);
            env.extend(protections.git.variables.clone());
        }
        let (own, cwd) = (launcher.sandboxes.own(), spec.workdir.target.clone());
        landlock::adapt(&plan.config.host, &mut spec, &own);
        let sandbox = launcher.sandboxes.start_at(spec, own.clone()).await;
        let sandbox = sandbox.map_err(|error| Refusal::new(Reason::SandboxUnavailable, error))?;
        Ok(Self { sandbox, egress: None, env, cwd, own, refusals: Arc::default(), _copies: copies })
    }

    /// The same with the plan's hosts and secrets.
    pub async fn start_online(
        launcher: &Launcher,
        plan: &Plan,
        mut spec: Spec,
        protections: Option<&Arc<Protections>>,
    ) -> Result<Self, Refusal> {
        let tls = network::prepare_tls(&launcher.toolchains, &plan.launch, &mut spec).await?;
        let mut job = Self::start(launcher, plan, spec, protections).await?;
        let ((sender, mut alerts), refusals) = (mpsc::channel(1), job.refusals.clone());
        tokio::spawn(async move {
            while let Some(alert) = alerts.recv().await {
                let mut refusals = lock(&refusals);
                if let Alert::Event(Kind::Network(attempt)) = alert
                    && !attempt.reason.is_empty()
                    && refusals.len() < MAX_REFUSALS
                {
                    refusals.push(attempt.reason);
                }
            }
        });
        let rules = &plan.launch.network;
        let mut egress = network::start(&plan.config, &job.sandbox, rules, tls, sender).await?;
        egress.begin_turn();
        egress.lend(&plan.secrets);
        egress.set_variables(&mut job.env);
        job.egress = Some(egress);
        Ok(job)
    }

    /// What programs inside call a path that may be below the sandbox's own folder.
    pub fn inside(&self, path: &Path) -> String {
        cavvy_sandbox::relocate(path, &self.own).to_string_lossy().into()
    }

    /// Runs a program to its end. Returns its status, and what it and the proxy have complained of.
    pub async fn run(
        &self,
        argv: Vec<String>,
        mut input: impl AsyncRead + Unpin,
        mut output: impl AsyncWrite + Unpin,
    ) -> io::Result<(ExitStatus, String)> {
        let command = Command { argv, env: self.env.clone(), cwd: self.cwd.clone() };
        let Process { mut stdin, mut stdout, mut stderr, mut exit } =
            self.sandbox.control().spawn(command).await.map_err(io::Error::other)?;
        let feed = async move {
            match tokio::io::copy(&mut input, &mut stdin).await {
                // Its status tells why it has stopped reading.
                Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(0),
                fed => fed,
            }
        };
        let errors = async {
            let said = text::read_lossy((&mut stderr).take(MAX_ERRORS), MAX_ERRORS).await;
            tokio::io::copy(&mut stderr, &mut tokio::io::sink()).await.map(|_| said)
        };
        let (_, _, said) =
            tokio::try_join!(feed, tokio::io::copy(&mut stdout, &mut output), errors)?;
        let status = exit.wait().await;
        let mut lines = vec![text::without_middle(said.trim(), SHOWN_ERRORS).into_owned()];
        lines.append(&mut lock(&self.refusals));
        Ok((status, lines.join("\n")))
    }

    /// Returns once every process is gone.
    pub async fn stop(self) -> Result<(), Refusal> {
        if let Some(mut egress) = self.egress {
            egress.shut().await;
        }
        self.sandbox.stop().await.map_err(Refusal::storage)
    }
}
