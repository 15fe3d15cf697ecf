//! A scratch workdir with its store, and the checks that every turn must pass.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use cavvy_files::{Bookmark, Change, Diff, Files, Kind, Limits, Outcome, Recording, Scope, Update};
use tempfile::TempDir;

/// Only a test that is failing waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The workdir for [`Fixture::check_activity`].
pub const ACTIVITY_SETUP: &str = "echo 0 > f; mkdir out; echo out/ > .gitignore";

/// Each file's mode and bytes, or a link's mode and target.
pub type Snapshot = BTreeMap<PathBuf, (u32, Vec<u8>)>;

pub struct Fixture {
    pub files: Files,
    pub work: PathBuf,
    pub base: PathBuf,
    _scratch: TempDir,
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
        let files = Files::open(&base.join("store"), Vec::new(), limits).unwrap();
        let fixture = Fixture { files, work, base, _scratch: scratch };
        fixture.sh(setup);
        fixture
    }

    /// Replaces the store's owner, as a restart of the daemon would.
    pub fn reopen(&mut self, limits: Limits) {
        self.files = Files::open(&self.base.join("store"), Vec::new(), limits).unwrap();
    }

    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-ec", &format!("umask 022\n{script}")]).current_dir(&self.work).env_clear();
        command
            .env("PATH", "/usr/local/bin:/usr/bin:/bin")
            .env("HOME", &self.base)
            .env("GIT_CONFIG_NOSYSTEM", "1");
        command.env("GIT_CEILING_DIRECTORIES", &self.base);
        command
    }

    pub fn sh(&self, script: &str) {
        let output = self.command(script).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    }

    pub async fn begin(&self) -> Recording {
        self.start(Scope::Default).await.0
    }

    /// A recording that has its baseline, with the codes of the notices that came first.
    pub async fn start(&self, scope: Scope) -> (Recording, Bookmark, Vec<&'static str>) {
        let mut recording = self.files.begin(&self.work, scope);
        let mut codes = Vec::new();
        loop {
            match next(&mut recording).await {
                Update::Ready(bookmark) => return (recording, bookmark, codes),
                Update::Notice(notice) => codes.push(notice.code),
                Update::Change(change) => panic!("{change:?} came before the baseline"),
            }
        }
    }

    pub async fn turn(&self, script: &str) -> Outcome {
        let recording = self.begin().await;
        self.sh(script);
        finish(recording).await
    }

    /// Runs a turn, and checks its net list and its live changes against a scan.
    pub async fn checked_turn(&self, script: &str) -> Outcome {
        let before = snapshot(&self.work);
        let outcome = self.turn(script).await;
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
        assert!(outcome.files.is_sorted_by_key(|change| change.path.as_os_str()));
        for change in &outcome.files {
            let old = before.get(source(change).unwrap_or(&change.path));
            let kept = match &change.before {
                Some(entry) => {
                    Some((entry.mode, self.files.contents(entry).await.unwrap().unwrap()))
                }
                None => None,
            };
            assert_eq!((kept.as_ref(), change.restorable), (old, true), "{change:?}");
        }
        assert_eq!(self.replay(before, outcome.files.iter()).await, after, "the net list");
        assert_eq!(
            self.replay(before, changes(live).chain(changes(&outcome.late))).await,
            after,
            "the live changes"
        );
    }

    async fn replay(&self, before: &Snapshot, changes: impl Iterator<Item = &Change>) -> Snapshot {
        let mut tree = before.clone();
        for change in changes {
            let existed = tree.remove(&change.path).is_some();
            assert_eq!(
                existed,
                matches!(change.kind, Kind::Modified | Kind::Deleted),
                "{change:?}"
            );
            assert!(source(change).is_none_or(|from| tree.remove(from).is_some()), "{change:?}");
            if let Some(entry) = &change.after {
                let bytes = self.files.contents(entry).await.unwrap().unwrap();
                assert_eq!(change.size, bytes.len() as u64);
                tree.insert(change.path.clone(), (change.mode, bytes));
            }
        }
        tree
    }

    /// Checks a recording's counter, in a workdir that has the file `f` and ignores `out/`.
    pub async fn check_activity(&self, recording: &Recording) {
        let read = || async { tokio::spawn(recording.activity()).await.unwrap().unwrap() };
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
            self.sh(script);
            let now = tokio::time::timeout(PATIENCE, read()).await.unwrap();
            assert_eq!(now != last, is_change, "{script}");
            last = now;
        }
    }

    pub fn pack_bytes(&self) -> u64 {
        let files =
            fs::read_dir(self.base.join("store/packs")).unwrap().map(|file| file.unwrap().path());
        files
            .filter(|path| path.extension().unwrap() == "pack")
            .map(|path| path.metadata().unwrap().len())
            .sum()
    }
}

pub async fn next(recording: &mut Recording) -> Update {
    tokio::time::timeout(PATIENCE, recording.next()).await.unwrap().unwrap()
}

pub async fn next_change(recording: &mut Recording) -> Change {
    loop {
        if let Update::Change(change) = next(recording).await {
            return change;
        }
    }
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
        Kind::Created => format!("A {path}"),
        Kind::Modified => format!("M {path}"),
        Kind::Deleted => format!("D {path}"),
        Kind::Renamed { from } => format!("R {} -> {path}", from.display()),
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
    outcome.skipped.iter().map(|path| path.to_str().unwrap()).collect()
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
    if let Kind::Renamed { from } = &change.kind { Some(from) } else { None }
}
