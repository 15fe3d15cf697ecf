//! Moves a stage's bases forward, once the real folder and the stage have the same changes in a path.

use std::os::unix::ffi::OsStrExt;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{ancestors, split};
use rustix::fs::{AtFlags, FileType};

use super::folder;
use super::index::StagedPath;
use super::state::StageState;
use crate::diff::MAX_SIDE_BYTES;
use crate::{ChangedFile, Content, Error, FileState};

/// Takes sorted paths that have been applied out of the stage. The overlay must not be mounted.
pub fn forget(state: &mut StageState, paths: &[Vec<u8>]) -> Result<(), Error> {
    let upper = folder::layers(&state.stage.dir).upper;
    let upper = std::fs::File::open(&upper).map_err(Error::io("open", &upper))?;
    for path in paths.iter().rev() {
        let Some(slot) = state.index.get(path) else { continue };
        // Beneath a folder that hides the real one, the agent would no longer see the file.
        let is_masked = ancestors(path).any(|it| state.index.get(it).is_some_and(|it| it.masks));
        let is_folder = slot.now.is_some_and(|now| now.is_folder());
        let (parent, name) = split(path);
        let flags = if is_folder { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let remove = || rustix::fs::unlinkat(beneath::open_folder(&upper, parent)?, name, flags);
        let stays = is_masked || remove().is_err();
        let small = slot.now.filter(|now| stays && !is_folder && now.size <= MAX_SIDE_BYTES);
        let bytes = small.and_then(|now| state.stage.shared.store.contents(&now));
        set(state, path, slot.now, bytes.as_deref())?;
    }
    state.catch_up()
}

/// Makes the user's versions the bases of files into which they have been merged.
pub fn advance(state: &mut StageState, files: &[ChangedFile]) -> Result<(), Error> {
    for file in files {
        let path = file.path.as_os_str().as_bytes();
        // A rebase leaves modes alone, so the earlier one stays the base for them.
        let slot = state.index.get(path).unwrap_or_default();
        let [earlier, own] = [slot.base, slot.now].map(|side| {
            side.filter(|it| it.file_type() == FileType::RegularFile).map(|it| it.mode)
        });
        // If both made the file, the session's mode is no change, but for the right to run what can be read.
        let own = own.map(|own| own & !(0o111 & !file.mode & (file.mode >> 2)));
        let base = file.current.as_ref().map(|bytes| FileState {
            mode: earlier.or(own).unwrap_or(file.mode),
            ctime: folder::now(),
            size: bytes.len() as u64,
            content: Content::Hashed(blake3::hash(bytes).into()),
            ..FileState::default()
        });
        set(state, path, base, file.current.as_deref())?;
    }
    state.log.as_mut().map_or(Ok(()), |log| log.flush())
}

fn set(
    state: &mut StageState,
    path: &[u8],
    base: Option<FileState>,
    bytes: Option<&[u8]>,
) -> Result<(), Error> {
    let Some(slot) = state.index.get(path) else { return Ok(()) };
    let kept_at = state.log.as_mut().zip(bytes).map(|(log, bytes)| log.keep(bytes)).transpose()?;
    state.set(path, Some(StagedPath { base, kept_at, doubted: false, copy_identity: None, ..slot }))
}
