//! The record of one session's applies and undos on this machine, with all that they replaced.
//!
//! Its folder holds the file `ledger` and a file store. Each operation is kept in that store as a session of
//! one turn, so that a further attempt adds to it, and so that it can be forgotten alone.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cavvy_beneath::paths::as_path;
use cavvy_files::{
    FileShape, Files, Force, Limits, Outcome, RecoveryPoint, Restore, RestoreRoot, Restored, Scope,
};
use serde::{Deserialize, Serialize};

use crate::{Error, Name, off_thread};

const FORMAT: u8 = 1;
const MAX_OPERATIONS: usize = 100;
const MAX_IDLE: Duration = Duration::from_secs(30 * 24 * 3600);
const EXTENSION: &str = "kept";
const TURN: u32 = 1;

/// The folder that holds a session's [`Ledger`].
#[derive(Clone, Debug)]
pub struct LedgerDir(PathBuf);

/// How far a session had come: its turns and its events.
pub type SessionProgress = (u32, u64);

/// The open record of a session's applies. No other process can open it until it is dropped.
pub struct Ledger {
    pub files: Files,
    pub state: State,
    dir: PathBuf,
    _lock: File,
}

/// What the file `ledger` holds.
#[derive(Default, Serialize, Deserialize)]
pub struct State {
    pub operations: Vec<Operation>,
    /// The paths that have been applied to the session's own folder.
    pub paths: BTreeMap<Vec<u8>, PathHistory>,
}

/// An apply or an undo, with all its attempts.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Operation {
    pub number: u32,
    pub folder: Vec<u8>,
    pub undoes: Option<u32>,
    /// It takes the session's changes out of the folder.
    pub withdraws: bool,
    /// For the session's own folder, the trees that it is taken to hold before and after.
    pub trees: Option<(Name, Name)>,
    pub moment: SessionProgress,
    pub is_finished: bool,
    pub has_changes: bool,
    /// The attempt that has begun and is not yet kept.
    pub attempt: Option<RecoveryPoint>,
}

/// What earlier applies found at one path.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PathHistory {
    /// What it was before each apply.
    pub earlier: Vec<Option<FileShape>>,
    pub is_undone: bool,
    /// The folder had it already, though it was never uploaded.
    pub is_foreign: bool,
}

impl LedgerDir {
    /// Nothing, if the id cannot be part of a file's name.
    pub fn of(records: &Path, session: &str) -> Option<LedgerDir> {
        let is_plain = !session.is_empty() && session.bytes().all(|it| it.is_ascii_alphanumeric());
        is_plain.then(|| LedgerDir(records.join(session).with_extension(EXTENSION)))
    }

    pub(crate) fn exists(&self) -> bool {
        self.0.exists()
    }

    /// Removes it, once no apply or undo is running.
    pub async fn remove(self) -> Result<(), Error> {
        off_thread(move || {
            if !self.exists() {
                return Ok(());
            }
            let remove = |lock: File| lock.lock().and_then(|()| fs::remove_dir_all(&self.0));
            match File::open(&self.0).and_then(remove) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
                removed => removed.map_err(Error::io("remove", &self.0)),
            }
        })
        .await
    }

    fn lock(&self) -> io::Result<File> {
        loop {
            DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
            let lock = File::open(&self.0)?;
            lock.lock()?;
            // It may have been removed during the wait.
            if lock.metadata()?.nlink() > 0 {
                return Ok(lock);
            }
        }
    }
}

impl Ledger {
    /// Waits for the lock, and recovers the changes of an attempt that was killed.
    pub async fn open(kept: &LedgerDir) -> Result<Ledger, Error> {
        let kept = kept.clone();
        let mut ledger = off_thread(move || {
            let failed = || Error::io::<io::Error>("keep what an apply replaces in", &kept.0);
            let lock = kept.lock().map_err(failed())?;
            let dir = kept.0.canonicalize().map_err(failed())?;
            let state = read(&dir.join("ledger")).map_err(failed())?;
            let records = Vec::from_iter(dir.parent().map(Path::to_owned));
            let files = Files::open(&dir.join("store"), records, Limits::default())?;
            Ok(Ledger { files, state, dir, _lock: lock })
        })
        .await?;
        if let Some(Operation { attempt: Some(point), folder, .. }) = ledger.state.operations.last()
        {
            let outcome = match ledger.files.recover(point).await {
                Err(cavvy_files::Error::BaselineLost) => Outcome::default(),
                Err(_) if !as_path(folder).exists() => Outcome::default(),
                outcome => outcome?,
            };
            ledger.end_attempt(outcome).await?;
        }
        Ok(ledger)
    }

    pub fn operation(&self, number: u32) -> Result<&Operation, Error> {
        let found = self.state.operations.iter().find(|it| it.number == number);
        found.ok_or(Error::NoSuchApply(number))
    }

    pub async fn plan_undo(&self, number: u32) -> Result<Restore, Error> {
        let root = RestoreRoot::Path(as_path(&self.operation(number)?.folder).into());
        let files = self.after_attempts(|it| it.undoes == Some(number));
        match files.plan_undo(&number.to_string(), &[TURN], root, None).await {
            Err(cavvy_files::Error::NotKept { .. }) => Err(Error::NoSuchApply(number)),
            planned => Ok(planned?),
        }
    }

    /// The store, for a restore that must not merge again what these operations wrote, unless they are undone.
    pub fn after_attempts(&self, is_attempt: impl Fn(&Operation) -> bool) -> Files {
        let (mut undone, mut attempts) = (HashSet::new(), Vec::new());
        for operation in self.state.operations.iter().rev() {
            if !undone.contains(&operation.number) {
                undone.extend(operation.undoes.filter(|_| operation.is_finished));
                attempts
                    .extend(is_attempt(operation).then(|| (operation.number.to_string(), TURN)));
            }
        }
        attempts.reverse();
        self.files.after_attempts(attempts)
    }

    /// Runs a restore and keeps all that it replaces. It gives the operation's number, unless nothing changed.
    pub async fn run(
        &mut self,
        operation: Operation,
        restore: Restore,
        force: Force,
        stop: impl Fn() -> bool + Send + 'static,
    ) -> Result<(Restored, Option<u32>), Error> {
        let folder = as_path(&operation.folder).to_owned();
        let operation = self.join(operation, &restore).await?;
        let (number, is_undo) = (operation.number, operation.undoes.is_some());
        let mut recording = self.files.begin_restore(&folder, Scope::Default);
        let attempt = loop {
            if let cavvy_files::Update::Ready(point) = recording.next().await? {
                break Some(point);
            }
        };
        let recorder = recording.recorder().ok_or(Error::Stopped)?;
        self.state.operations.push(Operation { attempt, ..operation });
        self.save().await?;

        let restored = restore.run(force, recorder, stop).await;
        let outcome = recording.finish().await?;
        if outcome.has_changes() || self.operation(number)?.has_changes {
            sync(folder).await?;
        }
        // An apply goes on with what it left. An undo that left something can itself be undone.
        let is_finished =
            restored.as_ref().is_ok_and(|it| !it.stopped && (is_undo || it.left.is_empty()));
        self.state.operations.last_mut().into_iter().for_each(|it| it.is_finished = is_finished);
        self.end_attempt(outcome).await?;
        Ok((restored?, self.operation(number).ok().map(|it| it.number)))
    }

    /// Numbers an operation. It takes the place of an unfinished one that it completes.
    async fn join(&mut self, new: Operation, restore: &Restore) -> Result<Operation, Error> {
        let Some(last) = self.state.operations.last().cloned() else {
            return Ok(Operation { number: 1, ..new });
        };
        let mut completes =
            !last.is_finished && (&last.folder, last.undoes) == (&new.folder, new.undoes);
        // An undo of both would not bring back what someone wrote over the first attempt's files.
        let conflicts =
            restore.steps().iter().filter(|it| it.conflict.is_some() && !it.unrestorable);
        let conflicts: HashSet<_> = conflicts.map(|it| &it.path).collect();
        if completes && !conflicts.is_empty() {
            let written = self.plan_undo(last.number).await;
            completes =
                written.is_ok_and(|it| it.steps().iter().all(|it| !conflicts.contains(&it.path)));
        }
        if !completes {
            return Ok(Operation { number: last.number + 1, ..new });
        }
        self.state.operations.pop();
        Ok(Operation { number: last.number, has_changes: last.has_changes, ..new })
    }

    async fn end_attempt(&mut self, mut outcome: Outcome) -> Result<(), Error> {
        let operations = &mut self.state.operations;
        let Some(mut last) = operations.pop() else { return Ok(()) };
        (last.attempt, last.has_changes) = (None, last.has_changes || outcome.has_changes());
        let logs = self.files.keep(&last.number.to_string(), TURN, &mut outcome).await?;
        if last.has_changes {
            operations.push(last);
            sync(self.dir.clone()).await?;
        }
        let excess = operations.len().saturating_sub(MAX_OPERATIONS);
        for old in operations.drain(..excess).collect::<Vec<_>>() {
            self.files.forget(&old.number.to_string()).await?;
        }
        self.save().await?;
        drop(logs);
        Ok(())
    }

    pub async fn save(&self) -> Result<(), Error> {
        let bytes =
            postcard::to_extend(&self.state, vec![FORMAT]).expect("a vector takes any state");
        let (draft, path) = (self.dir.join("ledger.new"), self.dir.join("ledger"));
        off_thread(move || {
            let write = || {
                let mut file = File::create(&draft)?;
                file.write_all(&bytes)?;
                file.sync_data()?;
                fs::rename(&draft, &path)
            };
            write().map_err(Error::io("write", &path))
        })
        .await
    }

    /// Frees what no operation needs, and the ledgers of sessions that have been idle for long.
    /// What fails is tried again after the next apply.
    pub async fn tidy(&self) {
        self.files.collect().await.ok();
        let records = self.dir.with_file_name("");
        let remove_if_idle = |dir: PathBuf| {
            let lock = File::open(&dir).ok()?;
            lock.try_lock().ok()?;
            let idle = lock.metadata().ok()?.modified().ok()?.elapsed().ok()?;
            (idle > MAX_IDLE).then(|| fs::remove_dir_all(dir))
        };
        let sweep = move || {
            let all = fs::read_dir(records).into_iter().flatten().flatten().map(|it| it.path());
            all.filter(|dir| dir.extension().is_some_and(|it| it == EXTENSION))
                .for_each(|dir| _ = remove_if_idle(dir));
        };
        tokio::task::spawn_blocking(sweep).await.ok();
    }
}

/// Writes out the file system that holds a folder.
async fn sync(folder: PathBuf) -> Result<(), Error> {
    off_thread(move || {
        let synced = File::open(&folder).and_then(|it| Ok(rustix::fs::syncfs(it)?));
        synced.map_err(Error::io("write out", &folder))
    })
    .await
}

fn read(path: &Path) -> io::Result<State> {
    let bytes = match fs::read(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(State::default()),
        bytes => bytes?,
    };
    let state = bytes.strip_prefix(&[FORMAT]).and_then(|rest| postcard::from_bytes(rest).ok());
    let unknown =
        "its ledger is damaged or of a newer release; upgrade cavvy, or remove that folder";
    state.ok_or_else(|| io::Error::other(unknown))
}
