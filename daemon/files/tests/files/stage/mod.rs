//! Staged runs on a real unprivileged overlay.

mod apply;
mod keeping;
mod random;
mod turns;

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cavvy_files::{Error, Extent, Force, Limits, Outcome, Restore, Restored, Scope, Stage};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::agent::Agent;
use crate::fixture::{Fixture, Run, Snapshot, finish, keeping, line, snapshot};

/// A fixture whose `work` is the overlay while one is mounted, and the real folder otherwise.
struct Staged {
    fixture: Fixture,
    real: PathBuf,
    dir: PathBuf,
    /// The sandbox that shows the overlay between turns, and its root.
    view: Option<(Agent, OwnedFd)>,
}

impl Staged {
    fn new(setup: &str) -> Staged {
        Staged::with(Limits::default(), setup)
    }

    /// The test's thread, and those that it starts, get only an ordinary user's rights to files.
    fn with(limits: Limits, setup: &str) -> Staged {
        let mut sets = capabilities(None).unwrap();
        sets.effective -= CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH;
        set_capabilities(None, sets).unwrap();
        let fixture = Fixture::with(limits, setup);
        Staged { real: fixture.work.clone(), dir: fixture.base.join("stage"), fixture, view: None }
    }

    fn stage(&self) -> Stage {
        self.fixture.files.stage(&self.dir, &self.real)
    }

    async fn mount(&mut self) {
        let agent =
            Agent::start(&self.real, Some(self.stage().prepare().await.unwrap()), None).await;
        let root = agent.open().await;
        self.fixture.work = format!("/proc/self/fd/{}", root.as_raw_fd()).into();
        self.view = Some((agent, root));
    }

    async fn unmount(&mut self) {
        self.fixture.work = self.real.clone();
        let (agent, root) = self.view.take().unwrap();
        drop(root);
        agent.stop().await;
    }

    /// The overlay's files, and the modes of its folders.
    async fn merged(&mut self) -> (Snapshot, BTreeMap<PathBuf, u32>) {
        self.mount().await;
        let merged = (snapshot(&self.fixture.work), folders(&self.fixture.work));
        self.unmount().await;
        merged
    }

    async fn start(&self, scope: Scope) -> Run {
        let layers = self.stage().prepare().await.unwrap();
        let mut run = Run::of(self.stage().begin(keeping(scope)), &self.real).await;
        run.agent = Some(Agent::start(&self.real, Some(layers), run.recording.recorder()).await);
        run
    }

    async fn turn(&self, script: &str) -> Outcome {
        let run = self.start(Scope::Default).await;
        run.sh(script).await;
        run.finish().await
    }

    /// Runs a turn, and checks it against scans of the overlay.
    async fn checked_turn(&mut self, script: &str) -> Outcome {
        let (before, _) = self.merged().await;
        let outcome = self.turn(script).await;
        self.mount().await;
        self.fixture.verify(&before, &[], &outcome).await;
        self.unmount().await;
        outcome
    }

    /// Edits the real folder.
    fn person(&self, script: &str) {
        self.fixture.sh(script);
    }

    async fn plan(&self) -> Restore {
        self.stage().plan_apply(Extent::Ordinary).await.unwrap()
    }

    async fn run(
        &self,
        plan: Restore,
        force: Force,
        stop: impl Fn() -> bool + Send + 'static,
    ) -> Result<Restored, Error> {
        let mut recording = self.fixture.files.begin_restore(&self.real, Scope::Default);
        let result = plan.run(force, recording.ready().await.unwrap(), stop).await;
        finish(recording).await;
        result
    }

    async fn apply_with(&self, force: Force) -> Result<Restored, Error> {
        self.run(self.plan().await, force, || false).await
    }

    async fn pending(&self) -> Vec<String> {
        self.stage().pending(Extent::All).await.unwrap().iter().map(line).collect()
    }

    async fn conflicts(&self) -> Vec<String> {
        let plan = self.plan().await;
        let steps = plan.steps().iter().filter(|step| step.conflict.is_some());
        steps.map(|step| step.path.display().to_string()).collect()
    }

    async fn apply(&self) {
        assert_eq!(self.apply_with(Force::No).await.unwrap(), Restored::default());
    }

    /// Applies the stage, and checks that the real folder has become what the overlay showed.
    async fn checked_apply(&mut self) {
        let merged = self.merged().await;
        self.apply().await;
        assert_eq!((snapshot(&self.real), folders(&self.real)), merged);
        assert_eq!(self.plan().await.steps(), []);
        self.stage().clear().await.unwrap();
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // The scratch folder's owner cannot remove the kernel's folder of mode 0.
        _ = self.fixture.command("chmod -R u+rwX ..").status();
    }
}

/// The mode of every folder beneath the root.
fn folders(root: &Path) -> BTreeMap<PathBuf, u32> {
    let (mut found, mut waiting) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = waiting.pop() {
        for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
            let status = path.symlink_metadata().unwrap();
            if status.is_dir() {
                found.insert(path.strip_prefix(root).unwrap().to_owned(), status.mode());
                waiting.push(path);
            }
        }
    }
    found
}
