//! Staged runs on a real unprivileged overlay.

mod apply;
mod keeping;
mod random;
mod turns;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use cavvy_files::{
    Bookmark, Extent, Force, Limits, Outcome, Recording, Restored, Scope, Stage, Update,
};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::fixture::{Fixture, finish, line, next, snapshot};

/// A fixture whose `work` is the overlay while one is mounted, and the real folder otherwise.
struct Staged {
    fixture: Fixture,
    real: PathBuf,
    dir: PathBuf,
    /// It holds the mount namespace, until its input is closed.
    mount: Option<Child>,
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
        Staged { real: fixture.work.clone(), dir: fixture.base.join("stage"), fixture, mount: None }
    }

    fn stage(&self) -> Stage {
        self.fixture.files.stage(&self.dir, &self.real)
    }

    async fn mount(&mut self) {
        let layers = self.stage().prepare().await.unwrap();
        let script = r#"exec unshare -Urm sh -ec '
            mount -t overlay -o "userxattr,lowerdir=$PWD,upperdir=$UPPER,workdir=$WORK" overlay "$PWD"
            echo mounted; read -r _'"#;
        let mut command = self.fixture.command(script);
        command.env("UPPER", layers.upper).env("WORK", layers.work);
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let child = self.mount.insert(child);
        let mut answer = String::new();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut answer).unwrap();
        assert_eq!(answer, "mounted\n", "this test needs unprivileged overlay mounts");
        self.fixture.work = format!("/proc/{}/root{}", child.id(), self.real.display()).into();
    }

    fn unmount(&mut self) {
        self.fixture.work = self.real.clone();
        if let Some(mut child) = self.mount.take() {
            child.wait().unwrap();
        }
    }

    async fn start(&mut self, scope: Scope) -> (Recording, Bookmark) {
        self.mount().await;
        let mut recording = self.stage().begin(scope);
        loop {
            if let Update::Ready(bookmark) = next(&mut recording).await {
                return (recording, bookmark);
            }
        }
    }

    async fn end(&mut self, recording: Recording) -> Outcome {
        self.unmount();
        finish(recording).await
    }

    async fn turn(&mut self, script: &str) -> Outcome {
        let (recording, _) = self.start(Scope::Default).await;
        self.fixture.sh(script);
        self.end(recording).await
    }

    /// Runs a turn, and checks it against scans of the overlay.
    async fn checked_turn(&mut self, script: &str) -> Outcome {
        let (recording, _) = self.start(Scope::Default).await;
        let before = snapshot(&self.fixture.work);
        self.fixture.sh(script);
        let outcome = self.end(recording).await;
        self.mount().await;
        self.fixture.verify(&before, &[], &outcome).await;
        self.unmount();
        outcome
    }

    /// Edits the real folder, mounted or not.
    fn person(&self, script: &str) {
        assert!(self.fixture.command(script).current_dir(&self.real).status().unwrap().success());
    }

    async fn pending(&self) -> Vec<String> {
        self.stage().pending(Extent::All).await.unwrap().iter().map(line).collect()
    }

    async fn conflicts(&self) -> Vec<String> {
        let plan = self.stage().plan_apply().await.unwrap();
        let steps = plan.steps().iter().filter(|step| step.conflict.is_some());
        steps.map(|step| step.path.display().to_string()).collect()
    }

    async fn apply(&self) {
        let plan = self.stage().plan_apply().await.unwrap();
        assert_eq!(plan.run(Force::No, || false).await.unwrap(), Restored::default());
    }

    /// Applies the stage, and checks that the real folder has become what the overlay showed.
    async fn checked_apply(&mut self) {
        self.mount().await;
        let merged = (snapshot(&self.fixture.work), folders(&self.fixture.work));
        self.unmount();
        self.apply().await;
        assert_eq!((snapshot(&self.real), folders(&self.real)), merged);
        assert_eq!(self.stage().plan_apply().await.unwrap().steps(), []);
        self.stage().clear().await.unwrap();
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        self.unmount();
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
