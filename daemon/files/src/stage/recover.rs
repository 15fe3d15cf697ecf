//! The result of a staged turn that a crash cut short.
//!
//! The baseline is in the stage's own log. The recovery point's log only points there, with a mark in place
//! of a workdir.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Stage;
use super::folder::Lock;
use super::state::StageState;
use crate::file_index::FileIndex;
use crate::net_edits::NetEdits;
use crate::outcome::{Renderer, Summary};
use crate::store::log::{Log, LogRecord};
use crate::{Error, Outcome, Shared};

/// The workdir, the stage's folder and the turn's start, parted by NULs, which no real path holds.
pub fn mark(stage: &Stage, began: i64) -> PathBuf {
    let began = began.to_string();
    let parts = [stage.workdir.as_os_str(), stage.dir.as_os_str(), began.as_ref()];
    OsString::from_vec(parts.map(OsStr::as_bytes).join(&0)).into()
}

/// Gives nothing if the log is not a stage's. The caller has a lease.
pub fn recover(shared: &Arc<Shared>, mark: &Path) -> Option<Result<Outcome, Error>> {
    let mut parts = mark.as_os_str().as_bytes().split(|&byte| byte == 0).map(OsStr::from_bytes);
    let (workdir, dir) = (parts.next()?.into(), parts.next()?.into());
    let began = parts.next()?.to_str()?.parse().ok()?;
    Some(compare(&Stage { shared: Arc::clone(shared), dir, workdir }, began))
}

fn compare(stage: &Stage, began: i64) -> Result<Outcome, Error> {
    let store = &stage.shared.store;
    let mut state = StageState::load(stage, Lock::wait(&stage.dir)?)?
        .filter(|state| state.turn.as_ref().is_some_and(|(latest, _)| *latest == began))
        .ok_or(Error::BaselineLost)?;
    state.catch_up()?;
    state.end()?;
    let (_, start) = state.turn.take().unwrap_or_default();
    let mut log = Log::create(store, &mark(stage, began), &FileIndex::default())?;
    let (mut net_edits, inodes) = (NetEdits::default(), state.index.inodes());
    let released = start.iter().filter(|(path, _)| state.index.get(path).is_none());
    for (path, slot) in state.index.iter().chain(released) {
        let before = start.get(&path).map_or(slot.base, |slot| slot.now);
        let after = state.index.get(&path).and_then(|slot| slot.now);
        if before != after {
            state.revive(slot);
            log.write(&LogRecord::Set(&path, before))?;
            log.write(&LogRecord::Set(&path, after))?;
            net_edits.add(&path, inodes.trace(before), inodes.trace(after));
        }
    }
    log.flush()?;
    let summary = Summary { log: Some(log), ..state.summary(net_edits) };
    Ok(Renderer::new(&stage.shared, &stage.folders()).outcome(summary))
}
