//! Runs one short command in a sandbox of its own.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use cavvy_sandbox::{Access, Command, Error, HOME, Mount, Process, Sandbox, Spec, relocate};

use crate::harness::Program;
use crate::runtime::Launcher;
use crate::text;

/// How long the command may take. A runtime's first start reads hundreds of megabytes.
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// How much of each output is read.
const MAX_OUTPUT: u64 = 16 << 10;

/// A throwaway sandbox for one check. Its folder in the daemon's state is removed on drop.
pub(super) struct ScratchSandbox<'a> {
    launcher: &'a Launcher,
    root: PathBuf,
}

impl<'a> ScratchSandbox<'a> {
    pub(super) fn new(launcher: &'a Launcher) -> io::Result<Self> {
        let root = tempfile::tempdir_in(launcher.state.scratch())?.keep();
        Ok(Self { launcher, root })
    }

    pub(super) fn folder(&self, name: &str) -> io::Result<PathBuf> {
        let folder = self.root.join(name);
        crate::state::private_folder(&folder).map(|()| folder)
    }

    /// A sandbox with an empty workdir.
    pub(super) fn spec(&self) -> io::Result<Spec> {
        let source = self.folder("work")?;
        let workdir = Mount { target: source.clone(), source, access: Access::Writable };
        Ok(Spec { limits: self.launcher.config.get().resources.limits(), ..Spec::of(workdir) })
    }

    /// The outer error is the sandbox's. The inner result is the command's output, or how it
    /// failed.
    pub(super) async fn run(
        &self,
        spec: Spec,
        argv: &[&str],
    ) -> Result<Result<String, String>, Error> {
        let cwd = spec.workdir.target.clone();
        let own = self.launcher.sandboxes.own();
        let argv = argv.iter().map(|word| relocate(word.as_ref(), &own).to_string_lossy().into());
        let argv = argv.collect();
        let sandbox = self.launcher.sandboxes.start_at(spec, own).await?;
        let outcome = tokio::time::timeout(TIME_LIMIT, output(&sandbox, argv, cwd)).await;
        sandbox.stop().await?;
        Ok(outcome.unwrap_or_else(|_| Err(format!("it took over {} s", TIME_LIMIT.as_secs()))))
    }
}

impl Drop for ScratchSandbox<'_> {
    fn drop(&mut self) {
        // Whatever stays goes at the daemon's next start.
        let _ = crate::dir_tree::remove(&self.root);
    }
}

async fn output(sandbox: &Sandbox, argv: Vec<String>, cwd: PathBuf) -> Result<String, String> {
    let command = Command {
        argv,
        env: vec![("HOME".into(), HOME.into()), ("PATH".into(), Program::sandbox_path())],
        cwd,
    };
    let Process { stdin, stdout, stderr, mut exit } =
        sandbox.control().spawn(command).await.map_err(|error| error.to_string())?;
    drop(stdin);
    let [out, err] = [stdout, stderr].map(|pipe| text::read_lossy(pipe, MAX_OUTPUT));
    let (out, err, status) = tokio::join!(out, err, exit.wait());
    if status.success() {
        Ok(out)
    } else {
        Err(format!("it ended with {status}, and said {}", text::sample(err.trim())))
    }
}
