//! Packs: `N.pack` holds contents end to end, and `N.list` a record for each that tells where it lies.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::{create_private, numbered};
use crate::error::unless_missing;

/// A pack takes nothing more once it is this large, which bounds the cost of rewriting one.
const FULL_BYTES: u32 = 8 << 20;
/// A key, then an offset and a length of four bytes each, lowest byte first.
const RECORD_BYTES: usize = 24;

/// The first half of a hash. The whole is checked on reading.
pub type Key = [u8; 16];

/// Where a record lies in the packs.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PackRange {
    pub pack: u32,
    offset: u32,
    length: u32,
}

/// The pack that is open for appending.
pub struct PackWriter {
    pub number: u32,
    data: File,
    list: File,
    length: u32,
    records: u64,
}

impl PackRange {
    pub fn read(&self, dir: &Path) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.length as usize];
        File::open(paths(dir, self.pack).1)?.read_exact_at(&mut bytes, self.offset.into())?;
        Ok(bytes)
    }

    /// The bytes that it takes on disk.
    pub fn cost(&self) -> u64 {
        u64::from(self.length) + RECORD_BYTES as u64
    }
}

impl PackWriter {
    pub fn create(dir: &Path) -> io::Result<PackWriter> {
        let number = numbers(dir)?.last().map_or(0, |last| last + 1);
        let (list, data) = paths(dir, number);
        Ok(PackWriter {
            number,
            data: create_private(&data)?,
            list: create_private(&list)?,
            length: 0,
            records: 0,
        })
    }

    pub fn is_full(&self) -> bool {
        self.length >= FULL_BYTES
    }

    /// The record is written last, so a crash leaves none that points at nothing.
    pub fn append(&mut self, key: &Key, bytes: &[u8]) -> io::Result<PackRange> {
        let end = u32::try_from(self.length as usize + bytes.len()).map_err(io::Error::other)?;
        let place = PackRange { pack: self.number, offset: self.length, length: end - self.length };
        self.data.write_all_at(bytes, place.offset.into())?;
        let record = [&key[..], &place.offset.to_le_bytes(), &place.length.to_le_bytes()].concat();
        self.list.write_all_at(&record, self.records * RECORD_BYTES as u64)?;
        self.length = end;
        self.records += 1;
        Ok(place)
    }
}

pub fn key(hash: &[u8; 32]) -> Key {
    hash.as_chunks().0[0]
}

pub fn numbers(dir: &Path) -> io::Result<Vec<u32>> {
    numbered(dir, "pack")
}

/// Every record, oldest first. What cannot be read counts as not kept.
pub fn read_places(dir: &Path) -> impl Iterator<Item = (Key, PackRange)> {
    numbers(dir).unwrap_or_default().into_iter().flat_map(|pack| {
        let list = fs::read(paths(dir, pack).0).unwrap_or_default();
        let decode = |record: &[u8; RECORD_BYTES]| {
            let field = |at: usize| u32::from_le_bytes(record.as_chunks().0[at]);
            (record.as_chunks().0[0], PackRange { pack, offset: field(4), length: field(5) })
        };
        list.as_chunks().0.iter().map(decode).collect::<Vec<_>>()
    })
}

pub fn size(dir: &Path, pack: u32) -> u64 {
    let (list, data) = paths(dir, pack);
    [list, data].iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum()
}

pub fn sync(dir: &Path, pack: u32) -> io::Result<()> {
    let (list, data) = paths(dir, pack);
    [&data, &list, dir].into_iter().try_for_each(|path| File::open(path)?.sync_all())
}

pub fn remove(dir: &Path, pack: u32) -> io::Result<()> {
    let (list, data) = paths(dir, pack);
    unless_missing(fs::remove_file(list)).and_then(|_| fs::remove_file(data))
}

fn paths(dir: &Path, pack: u32) -> (PathBuf, PathBuf) {
    (dir.join(format!("{pack}.list")), dir.join(format!("{pack}.pack")))
}
