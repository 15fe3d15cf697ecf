//! Kept turns: `turns/SESSION/N.turn` holds the net edits of one turn, and `N.rebased` the paths of a rebase.

use std::collections::HashSet;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::{Store, create_private};
use crate::attributes::Attributes;
use crate::class::Class;
use crate::error::unless_missing;
use crate::{Error, FileState};

const VERSION: u8 = 2;
const REBASED: &str = "rebased";
const MAX_SESSION_BYTES: usize = 64;

/// What was at one path before a turn and after it. Either side may be a folder.
#[derive(Serialize, Deserialize)]
pub struct TurnEdit {
    pub path: Vec<u8>,
    pub before: Option<FileState>,
    pub after: Option<FileState>,
    pub class: Class,
    /// Whether an undo takes it back.
    pub undone: bool,
    /// Someone else changed the path during the turn too.
    pub contested: bool,
    /// Those of `before`, if they are known.
    pub attributes: Option<Box<Attributes>>,
}

/// An edit in a record of version 1.
type OlderEdit = (Vec<u8>, Option<FileState>, Option<FileState>);

impl TurnEdit {
    pub fn new(path: Vec<u8>, before: Option<FileState>, after: Option<FileState>) -> TurnEdit {
        TurnEdit {
            path,
            before,
            after,
            class: Class::Ordinary,
            undone: true,
            contested: false,
            attributes: None,
        }
    }
}

impl Store {
    /// `logs` are the numbers of the logs from which the latest of the edits came.
    pub fn keep_turn(
        &self,
        session: &str,
        turn: u32,
        logs: &[u64],
        edits: &[TurnEdit],
    ) -> Result<(), Error> {
        self.keep_edits(&self.turn_path(session, turn)?, logs, edits)
    }

    pub fn keep_rebased(&self, session: &str, turn: u32, paths: &[PathBuf]) -> Result<(), Error> {
        let edit = |path: &PathBuf| TurnEdit::new(path.as_os_str().as_bytes().into(), None, None);
        let edits: Vec<_> = paths.iter().map(edit).collect();
        self.keep_edits(&self.turn_path(session, turn)?.with_extension(REBASED), &[], &edits)
    }

    /// The paths of a rebase, unless they are no longer kept.
    pub fn rebased(&self, session: &str, turn: u32) -> Option<HashSet<Vec<u8>>> {
        let path = self.turn_path(session, turn).ok()?.with_extension(REBASED);
        Some(read(&path).ok()??.map(|edit| edit.path).collect())
    }

    fn keep_edits(&self, path: &Path, logs: &[u64], edits: &[TurnEdit]) -> Result<(), Error> {
        let mut bytes =
            postcard::to_extend(&(logs, edits), vec![VERSION]).expect("a vector takes any edit");
        bytes.extend(blake3::hash(&bytes).as_bytes());
        let _lease = self.transient_lease();
        replace(path, &bytes).map_err(Error::io("write", path))?;
        self.used_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        // A collection that is under way has not seen this turn, and must spare what it names.
        for entry in edits.iter().flat_map(|edit| [&edit.before, &edit.after]).flatten() {
            self.has(entry);
        }
        Ok(())
    }

    /// The edits, in the order of their paths.
    pub fn kept_turn(&self, session: &str, turn: u32) -> Result<Vec<TurnEdit>, Error> {
        let path = self.turn_path(session, turn)?;
        read(&path)
            .map_err(Error::io("read", &path))?
            .map(Vec::from_iter)
            .ok_or_else(|| Error::NotKept { session: session.into(), turn })
    }

    /// Whether the turn holds the edits of one of these logs.
    pub fn has_kept_log(&self, session: &str, turn: u32, logs: &[u64]) -> bool {
        let kept = self.turn_path(session, turn).ok().and_then(|path| read(&path).ok()?);
        kept.is_some_and(|kept| kept.logs.iter().any(|log| logs.contains(log)))
    }

    /// Whether an undo takes back any of the turn's edits, or `None` if they cannot be read.
    pub fn has_undone_edit(&self, session: &str, turn: u32) -> Option<bool> {
        Some(read(&self.turn_path(session, turn).ok()?).ok()??.any(|edit| edit.undone))
    }

    pub fn has_turn(&self, session: &str, turn: u32) -> bool {
        self.turn_path(session, turn).is_ok_and(|path| path.exists())
    }

    /// The edits of all of a session's kept turns that can be read, in no order.
    pub fn kept_edits(
        &self,
        session: &str,
    ) -> Result<impl Iterator<Item = TurnEdit> + use<>, Error> {
        let files = files_in(&self.session_dir(session)?);
        Ok(files.into_iter().filter_map(|(path, _)| read(&path).ok().flatten()).flatten())
    }

    pub fn forget_turns(&self, session: &str) -> Result<(), Error> {
        let dir = self.session_dir(session)?;
        let size = files_in(&dir).iter().map(|(_, metadata)| metadata.len()).sum();
        unless_missing(fs::remove_dir_all(&dir)).map_err(Error::io("remove", &dir))?;
        self.release(size);
        Ok(())
    }

    pub(super) fn turn_files(&self) -> io::Result<Vec<(PathBuf, fs::Metadata)>> {
        let mut files = Vec::new();
        for session in fs::read_dir(self.turns())? {
            files.extend(files_in(&session?.path()));
        }
        Ok(files)
    }

    pub(super) fn turns(&self) -> PathBuf {
        self.dir.join("turns")
    }

    fn turn_path(&self, session: &str, turn: u32) -> Result<PathBuf, Error> {
        Ok(self.session_dir(session)?.join(format!("{turn}.turn")))
    }

    fn session_dir(&self, session: &str) -> Result<PathBuf, Error> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
        if (1..=MAX_SESSION_BYTES).contains(&session.len()) && session.bytes().all(is_plain) {
            Ok(self.turns().join(session))
        } else {
            Err(Error::invalid("keep turns under", Path::new(session), "it is not a session id"))
        }
    }
}

/// The edits of a record, which are decoded one at a time.
#[derive(Default)]
pub(super) struct Edits {
    logs: Vec<u64>,
    bytes: Vec<u8>,
    /// How many of the bytes at the end are still to be decoded.
    left: usize,
}

impl Iterator for Edits {
    type Item = TurnEdit;

    fn next(&mut self) -> Option<TurnEdit> {
        let rest = &self.bytes[self.bytes.len() - self.left..];
        let (edit, rest) = if *self.bytes.first()? == VERSION {
            postcard::take_from_bytes(rest).ok()?
        } else {
            let ((path, before, after), rest): (OlderEdit, _) =
                postcard::take_from_bytes(rest).ok()?;
            (TurnEdit::new(path, before, after), rest)
        };
        self.left = rest.len();
        Some(edit)
    }
}

/// Gives nothing if the file is missing, damaged or of an unknown version.
pub(super) fn read(path: &Path) -> io::Result<Option<Edits>> {
    let check = |mut bytes: Vec<u8>| {
        let (body, hash) = bytes.split_last_chunk::<32>()?;
        (blake3::hash(body) == *hash).then_some(())?;
        let (logs, list) = match body.split_first()? {
            (1, list) => (Vec::new(), list),
            (&VERSION, rest) => postcard::take_from_bytes(rest).ok()?,
            _ => return None,
        };
        let (_count, edits) = postcard::take_from_bytes::<usize>(list).ok()?;
        let (length, left) = (body.len(), edits.len());
        bytes.truncate(length);
        Some(Edits { logs, bytes, left })
    };
    Ok(unless_missing(fs::read(path))?.and_then(check))
}

/// The session and the turn whose record has this path.
pub(super) fn identify(path: &Path) -> Option<(String, u32)> {
    let session = path.parent()?.file_name()?.to_str()?;
    Some((session.into(), path.file_stem()?.to_str()?.parse().ok()?))
}

fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = create_private(&draft).or_else(|_| {
        DirBuilder::new().recursive(true).mode(0o700).create(path.with_file_name(""))?;
        unless_missing(fs::remove_file(&draft))?;
        create_private(&draft)
    })?;
    file.write_all(bytes)?;
    fs::rename(draft, path)
}

/// A session can be forgotten at any moment, so what cannot be listed counts as gone.
fn files_in(dir: &Path) -> Vec<(PathBuf, fs::Metadata)> {
    let files = fs::read_dir(dir).into_iter().flatten().flatten();
    files.filter_map(|file| Some((file.path(), file.metadata().ok()?))).collect()
}
