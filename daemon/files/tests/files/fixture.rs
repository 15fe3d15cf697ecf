//! A scratch workdir with its store, and the checks that every turn must pass.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use cavvy_files::{
    Change, ChangeKind, Diff, Files, Globs, Limits, Outcome, Recording, RecoveryPoint, Scope,
    UndoOptions, Update, WatchFilter,
};
use tempfile::TempDir;

use crate::agent::Agent;

/// Only a test that is failing waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub const MODES: [Mode; 2] = [Mode::Turn, Mode::Watch];

/// The workdir for [`Run::check_activity`].
pub const ACTIVITY_SETUP: &str = "echo 0 > f; mkdir out; echo out/ > .gitignore";

/// Each file's mode and bytes, or a link's mode and target.
pub type Snapshot = BTreeMap<PathBuf, (u32, Vec<u8>)>;

pub struct Fixture {
    pub files: Files,
    pub work: PathBuf,
    pub base: PathBuf,
    pub store: PathBuf,
    _scratch: TempDir,
}

/// What records a script's changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The script runs in a sandbox, which announces them.
    Turn,
    /// It runs outside any.
    Watch,
}

/// A recording that has its baseline.
pub struct Run {
    pub recording: Recording,
    pub recovery_point: RecoveryPoint,
    /// The codes of the notices that came first.
    pub notices: Vec<&'static str>,
    /// A watch has none.
    pub agent: Option<Agent>,
    work: PathBuf,
}

impl Fixture {
    pub fn new(setup: &str) -> Fixture {
        Fixture::with(Limits::default(), setup)
    }

    pub fn with(limits: Limits, setup: &str) -> Fixture {
        let scratch = TempDir::new().unwrap();
        let base = scratch.path().canonicalize().unwrap();
        let work = base.join("work");
        fs::create_dir(&work).unwrap();
        let store = base.join("store");
        let files = Files::open(&store, Vec::new(), limits).unwrap();
        let fixture = Fixture { files, work, base, store, _scratch: scratch };
        fixture.sh(setup);
        fixture
    }

    /// Replaces the store's owner, as a restart of the daemon would.
    pub fn reopen(&mut self, limits: Limits) {
        self.files = Files::open(&self.store, Vec::new(), limits).unwrap();
    }

    /// Goes on with a copy of the store, which has what a kill of the daemon would leave of the run.
    pub async fn crash(&mut self, run: &Run, limits: Limits) {
        run.recording.activity().await.unwrap();
        self.kill(limits);
    }

    /// Goes on with a copy of the store as it is now.
    pub fn kill(&mut self, limits: Limits) {
        let copy = self.store.with_added_extension("killed");
        self.sh(&format!("cp -a {} {}", self.store.display(), copy.display()));
        self.store = copy;
        self.reopen(limits);
    }

    pub fn command(&self, script: &str) -> Command {
        command(&self.base.join("work"), script)
    }

    /// To a turn, this is someone else.
    pub fn sh(&self, script: &str) {
        sh(&self.base.join("work"), script);
    }

    pub async fn begin(&self, mode: Mode) -> Run {
        self.start(mode, Scope::Default).await
    }

    pub async fn start(&self, mode: Mode, scope: Scope) -> Run {
        match mode {
            Mode::Turn => self.start_turn(keeping(scope)).await,
            Mode::Watch => Run::of(self.recording(mode, &self.work, scope), &self.work).await,
        }
    }

    pub async fn start_turn(&self, keeping: UndoOptions) -> Run {
        let mut run = Run::of(self.files.begin(&self.work, keeping), &self.work).await;
        run.agent = Some(Agent::start(&self.work, None, run.recording.recorder()).await);
        run
    }

    pub fn recording(&self, mode: Mode, folder: &Path, scope: Scope) -> Recording {
        match mode {
            Mode::Turn => self.files.begin(folder, keeping(scope)),
            Mode::Watch => self.files.watch(folder, scope, WatchFilter::default()),
        }
    }

    pub async fn turn(&self, script: &str) -> Outcome {
        self.record(Mode::Turn, script).await
    }

    pub async fn watch(&self, script: &str) -> Outcome {
        self.record(Mode::Watch, script).await
    }

    pub async fn record(&self, mode: Mode, script: &str) -> Outcome {
        let run = self.begin(mode).await;
        run.sh(script).await;
        run.finish().await
    }

    /// Runs a script, and checks its net list and its live changes against a scan.
    pub async fn checked(&self, mode: Mode, script: &str) -> Outcome {
        let before = snapshot(&self.work);
        let outcome = self.record(mode, script).await;
        self.verify(&before, &[], &outcome).await;
        outcome
    }

    pub async fn verify(&self, before: &Snapshot, live: &[Update], outcome: &Outcome) {
        let after = snapshot(&self.work);
        let mut differing: Vec<_> = before
            .keys()
            .chain(after.keys())
            .filter(|path| before.get(*path) != after.get(*path))
            .collect();
        differing.sort();
        differing.dedup();
        let mut listed: Vec<_> = outcome
            .files
            .iter()
            .flat_map(|change| [Some(&change.path), source(change)])
            .flatten()
            .collect();
        listed.sort();
        assert_eq!(listed, differing);
        assert_eq!([names(&outcome.outside), names(&outcome.unrestorable)], [[""; 0]; 2]);
        assert!(outcome.files.is_sorted_by_key(|change| change.path.as_os_str()));
        for change in &outcome.files {
            let old = before.get(source(change).unwrap_or(&change.path));
            let Some(entry) = &change.before else { continue };
            let (mode, bytes) = old.unwrap();
            assert_eq!(entry.mode, *mode, "{change:?}");
            match self.files.contents(entry).await.unwrap() {
                Some(kept) => assert_eq!(kept, *bytes, "{change:?}"),
                // What was not destroyed needs no copy.
                None => assert_eq!(&after[&change.path].1, bytes, "{change:?}"),
            }
        }
        assert_eq!(self.replay(before, outcome.files.iter()).await, after, "the net list");
        self.verify_live(before, live, outcome).await;
    }

    pub async fn verify_live(&self, before: &Snapshot, live: &[Update], outcome: &Outcome) {
        let replayed = self.replay(before, changes(live).chain(changes(&outcome.late))).await;
        assert_eq!(replayed, snapshot(&self.work), "the live changes");
    }

    async fn replay(&self, before: &Snapshot, changes: impl Iterator<Item = &Change>) -> Snapshot {
        let mut tree = before.clone();
        for change in changes {
            let mut old = tree.remove(&change.path);
            let existed = matches!(change.kind, ChangeKind::Modified | ChangeKind::Deleted);
            assert_eq!(old.is_some(), existed, "{change:?}");
            if let Some(from) = source(change) {
                old = tree.remove(from);
                assert!(old.is_some(), "{change:?}");
            }
            if let Some(entry) = &change.after {
                let is_unwritten =
                    change.before.as_ref().is_some_and(|it| it.content == entry.content);
                let unwritten = old.filter(|_| is_unwritten).map(|(_, bytes)| bytes);
                let bytes = self.files.contents(entry).await.unwrap().or(unwritten);
                let bytes = bytes.unwrap_or_else(|| panic!("{change:?} has no contents"));
                assert_eq!(change.size, bytes.len() as u64);
                tree.insert(change.path.clone(), (change.mode, bytes));
            }
        }
        tree
    }

    pub fn pack_bytes(&self) -> u64 {
        let packs = self.stored("packs").into_iter();
        let packs = packs.filter(|path| path.extension().unwrap() == "pack");
        packs.map(|path| path.metadata().unwrap().len()).sum()
    }

    /// The files in one of the store's folders.
    pub fn stored(&self, folder: &str) -> Vec<PathBuf> {
        fs::read_dir(self.store.join(folder)).unwrap().map(|file| file.unwrap().path()).collect()
    }

    /// Runs a script, and keeps that as a turn of the session `s`.
    pub async fn kept_turn(&self, turn: u32, script: &str) -> Outcome {
        self.keep(turn, self.turn(script).await).await
    }

    pub async fn keep(&self, turn: u32, mut outcome: Outcome) -> Outcome {
        self.files.keep("s", turn, &mut outcome).await.unwrap();
        outcome
    }
}

impl Run {
    pub async fn of(mut recording: Recording, work: &Path) -> Run {
        let mut notices = Vec::new();
        loop {
            match next(&mut recording).await {
                Update::Ready(recovery_point) => {
                    return Run {
                        recording,
                        recovery_point,
                        notices,
                        agent: None,
                        work: work.into(),
                    };
                }
                Update::Notice(notice) => notices.push(notice.code),
                Update::Change(change) => panic!("{change:?} came before the baseline"),
            }
        }
    }

    pub async fn sh(&self, script: &str) {
        match &self.agent {
            Some(agent) => agent.sh(script).await,
            None => sh(&self.work, script),
        }
    }

    /// Makes one random change.
    pub async fn operate(&mut self, random: &mut fastrand::Rng) {
        match &mut self.agent {
            Some(agent) => agent.operate(random.u64(..)).await,
            None => _ = crate::random::operate(random, &self.work),
        }
    }

    pub async fn next_change(&mut self) -> Change {
        loop {
            if let Update::Change(change) = next(&mut self.recording).await {
                return change;
            }
        }
    }

    /// Checks the counter, in a workdir that has the file `f` and ignores `out/`.
    pub async fn check_activity(&self) {
        let read = || async { tokio::spawn(self.recording.activity()).await.unwrap().unwrap() };
        let mut last = read().await;
        for (script, is_change) in [
            ("cat f", false),
            ("touch f", false),
            ("echo x > out/log", false),
            ("echo 1 > f", true),
            ("echo 2 > f", true),
            ("true", false),
            ("chmod +x f", true),
            ("mkdir -p a/b; echo 1 > a/b/g", true),
            ("mv a/b/g g", true),
            ("rm g", true),
            ("true", false),
        ] {
            self.sh(script).await;
            let now = tokio::time::timeout(PATIENCE, read()).await.unwrap();
            assert_eq!(now != last, is_change, "{script}");
            last = now;
        }
    }

    /// A watch has no net list. It gets the changes that were not taken live, which have been merged.
    pub async fn finish(self) -> Outcome {
        let is_watch = self.recording.recorder().is_none();
        if let Some(agent) = self.agent {
            agent.stop().await;
        }
        let mut outcome = finish(self.recording).await;
        if is_watch {
            outcome.files = changes(&outcome.late).cloned().collect();
            outcome.files.sort_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
        }
        outcome
    }
}

pub fn keeping(scope: Scope) -> UndoOptions {
    let has_writers = cavvy_sandbox::has_writers;
    UndoOptions { scope, exempt: Globs::default(), held: Vec::new(), has_writers }
}

/// For a turn that does not keep these files.
pub fn exempting(patterns: &[&str]) -> UndoOptions {
    let patterns: Vec<_> = patterns.iter().map(ToString::to_string).collect();
    UndoOptions { exempt: Globs::new(&patterns).unwrap(), ..keeping(Scope::Default) }
}

pub fn environment(base: &Path) -> [(&str, &str); 4] {
    let base = base.to_str().unwrap();
    [
        ("PATH", "/usr/local/bin:/usr/bin:/bin"),
        ("HOME", base),
        ("GIT_CONFIG_NOSYSTEM", "1"),
        ("GIT_CEILING_DIRECTORIES", base),
    ]
}

fn command(work: &Path, script: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    command.args(["-ec", &format!("umask 022\n{script}")]).current_dir(work);
    command.env_clear().envs(environment(work.parent().unwrap()));
    command
}

pub fn sh(work: &Path, script: &str) {
    let output = command(work, script).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}

async fn next(recording: &mut Recording) -> Update {
    tokio::time::timeout(PATIENCE, recording.next()).await.unwrap().unwrap()
}

pub async fn finish(recording: Recording) -> Outcome {
    tokio::time::timeout(PATIENCE, recording.finish()).await.unwrap().unwrap()
}

pub fn changes(updates: &[Update]) -> impl Iterator<Item = &Change> {
    updates
        .iter()
        .filter_map(|update| if let Update::Change(change) = update { Some(change) } else { None })
}

pub fn codes(updates: &[Update]) -> Vec<&'static str> {
    updates
        .iter()
        .filter_map(
            |update| if let Update::Notice(notice) = update { Some(notice.code) } else { None },
        )
        .collect()
}

/// A change in the manner of `git status --short`, with the reason if it has no diff.
pub fn line(change: &Change) -> String {
    let path = change.path.display();
    let line = match &change.kind {
        ChangeKind::Created => format!("A {path}"),
        ChangeKind::Modified => format!("M {path}"),
        ChangeKind::Deleted => format!("D {path}"),
        ChangeKind::Renamed { from } => format!("R {} -> {path}", from.display()),
    };
    match &change.diff {
        Diff::Text(_) => line,
        Diff::Omitted(reason) => format!("{line} ({})", reason.as_str()),
    }
}

pub fn lines(outcome: &Outcome) -> Vec<String> {
    outcome.files.iter().map(line).collect()
}

pub fn skipped(outcome: &Outcome) -> Vec<&str> {
    names(&outcome.skipped)
}

pub fn names(paths: &[PathBuf]) -> Vec<&str> {
    paths.iter().map(|path| path.to_str().unwrap()).collect()
}

/// Each counted folder, with the files that were created, modified and deleted in it.
pub fn counts(outcome: &Outcome) -> Vec<String> {
    let line = |it: &cavvy_files::FolderCount| {
        format!("{} +{} ~{} -{}", it.path.display(), it.created, it.modified, it.deleted)
    };
    outcome.folders.iter().map(line).collect()
}

/// Whether it reports nothing at all.
pub fn is_blank(outcome: &Outcome) -> bool {
    !outcome.has_changes() && outcome.late.is_empty() && outcome.outside.is_empty()
}

/// Reads every file outside `.git`, with nothing of the tracker's.
pub fn snapshot(root: &Path) -> Snapshot {
    let (mut found, mut folders) = (Snapshot::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let status = path.symlink_metadata().unwrap();
            let name = path.strip_prefix(root).unwrap().to_owned();
            if status.is_file() {
                found.insert(name, (status.mode(), fs::read(&path).unwrap()));
            } else if status.is_symlink() {
                found.insert(
                    name,
                    (status.mode(), path.read_link().unwrap().into_os_string().into_vec()),
                );
            } else if status.is_dir() && !path.ends_with(".git") {
                folders.push(path);
            }
        }
    }
    found
}

fn source(change: &Change) -> Option<&PathBuf> {
    if let ChangeKind::Renamed { from } = &change.kind { Some(from) } else { None }
}
