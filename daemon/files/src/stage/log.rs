//! A stage's records on disk: the index in `journal`, and the contents of its bases in `bases`.
//!
//! Each turn starts a new log with the index as it stands, and appends to it. A record that is cut short or
//! damaged ends the log, and the next look at the upper layer finds again what followed it.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::index::{StageIndex, StagedPath};
use crate::error::unless_missing;
use crate::rules::RuleSources;
use crate::{Error, FileState};

const CHECK_BYTES: usize = 8;

/// One record of a stage's log.
#[derive(Serialize, Deserialize)]
pub enum StageRecord<'a> {
    Set(&'a [u8], Option<StagedPath>),
    /// A turn began at this time, under these rules.
    Began(i64, Box<RuleSources>),
    /// It ended, and had learnt these rules by then.
    Ended(Box<RuleSources>),
}

/// The writer of a stage's `journal` and `bases`.
pub struct StageLog {
    dir: PathBuf,
    records: BufWriter<File>,
    bases: File,
    bases_length: u64,
}

/// A stage's index and latest turn, as read back from its log.
#[derive(Default)]
pub struct SavedStage {
    pub index: StageIndex,
    pub turn: Option<SavedTurn>,
    length: u64,
}

/// The latest turn.
pub struct SavedTurn {
    pub began: i64,
    /// The index when it began.
    pub start: StageIndex,
    pub sources: RuleSources,
    /// The paths whose rules are among the sources.
    pub learnt: HashSet<Vec<u8>>,
    pub ended: bool,
}

impl SavedStage {
    pub fn read(dir: &Path) -> Result<SavedStage, Error> {
        let path = dir.join("journal");
        let bytes =
            unless_missing(fs::read(&path)).map_err(Error::io("read", &path))?.unwrap_or_default();
        let (mut saved, mut rest) = (SavedStage::default(), &bytes[..]);
        let paths = |index: &StageIndex| index.iter().map(|(path, _)| path).collect();
        while let Some((record, after)) = decode(rest) {
            rest = after;
            match record {
                StageRecord::Set(path, slot) => saved.index.set(path, slot),
                StageRecord::Began(began, sources) => {
                    let (start, learnt) = (saved.index.clone(), paths(&saved.index));
                    saved.turn =
                        Some(SavedTurn { began, start, sources: *sources, learnt, ended: false });
                }
                StageRecord::Ended(sources) => {
                    if let Some(turn) = &mut saved.turn {
                        (turn.sources, turn.learnt) = (*sources, paths(&saved.index));
                        turn.ended = true;
                    }
                }
            }
        }
        saved.length = (bytes.len() - rest.len()) as u64;
        Ok(saved)
    }
}

impl StageLog {
    /// Goes on from the last whole record. The caller has the stage's lock.
    pub fn open(dir: &Path, saved: &SavedStage) -> Result<StageLog, Error> {
        let open = || -> io::Result<_> {
            let bases = append_to(&dir.join("bases"), None)?;
            let records = append_to(&dir.join("journal"), Some(saved.length))?;
            Ok(StageLog {
                dir: dir.to_owned(),
                records: BufWriter::new(records),
                bases_length: bases.metadata()?.len(),
                bases,
            })
        };
        open().map_err(Error::io("open the stage in", dir))
    }

    /// Replaces the log with the index and the start of a turn.
    pub fn renew(&mut self, index: &StageIndex, began: &StageRecord) -> Result<(), Error> {
        let draft = self.dir.join("journal.new");
        self.records = BufWriter::new(append_to(&draft, Some(0)).map_err(self.failure())?);
        index
            .iter()
            .try_for_each(|(path, slot)| self.write(&StageRecord::Set(&path, Some(*slot))))?;
        self.write(began)?;
        self.flush()?;
        fs::rename(draft, self.dir.join("journal")).map_err(self.failure())
    }

    pub fn write(&mut self, record: &StageRecord) -> Result<(), Error> {
        let body = postcard::to_stdvec(record).expect("a vector takes any record");
        let hash = blake3::hash(&body);
        let parts = [&(body.len() as u32).to_le_bytes(), &hash.as_bytes()[..CHECK_BYTES], &body];
        self.records.write_all(&parts.concat()).map_err(self.failure())
    }

    pub fn flush(&mut self) -> Result<(), Error> {
        self.records.flush().map_err(self.failure())
    }

    /// Keeps a base's contents where the store's collection does not reach, and says where.
    pub fn keep(&mut self, bytes: &[u8]) -> Result<u64, Error> {
        self.bases.write_all(bytes).map_err(self.failure())?;
        self.bases_length += bytes.len() as u64;
        Ok(self.bases_length - bytes.len() as u64)
    }

    fn failure(&self) -> impl FnOnce(io::Error) -> Error {
        Error::io("write to the stage in", &self.dir)
    }
}

/// The bytes that were kept for a base. The caller checks them against its hash.
pub fn kept(dir: &Path, base: &FileState, offset: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; base.size as usize];
    File::open(dir.join("bases"))?.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

fn append_to(path: &Path, length: Option<u64>) -> io::Result<File> {
    let file = File::options().append(true).create(true).mode(0o600).open(path)?;
    length.map_or(Ok(()), |length| file.set_len(length))?;
    Ok(file)
}

fn decode(bytes: &[u8]) -> Option<(StageRecord<'_>, &[u8])> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (check, rest) = rest.split_at_checked(CHECK_BYTES)?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    blake3::hash(body).as_bytes().starts_with(check).then_some(())?;
    Some((postcard::from_bytes(body).ok()?, rest))
}
