//! The entries of `.git/index`, versions 2 to 4. Extensions are not read.

use std::ops::Range;
use std::os::fd::BorrowedFd;

use gix_hash::Kind;
use rustix::fs::Statx;

use super::{Oid, distance, padded};
use crate::beneath;

/// Bounds the file, and apart from it the paths that it expands to.
const MAX_BYTES: usize = 1 << 30;
/// Ten numbers of four bytes: ctime, mtime (two each), device, inode, mode, user, group and size.
const STATUS_BYTES: usize = 40;
const ASSUME_VALID: u16 = 0x8000;
const EXTENDED: u16 = 0x4000;
const STAGE: u16 = 0x3000;

pub struct Index {
    bytes: Vec<u8>,
    paths: Vec<u8>,
    /// A range of `paths` and an offset in `bytes`, in the order of the paths.
    entries: Vec<(Range<u32>, u32)>,
    hash_bytes: usize,
    written: (i64, u32),
}

impl Index {
    pub fn read(root: BorrowedFd, hash: Kind) -> Option<Index> {
        let (file, status) = beneath::open_file(root, b".git/index").ok()?;
        if status.stx_size > MAX_BYTES as u64 {
            return None;
        }
        let bytes = beneath::read_up_to(file, status.stx_size).ok()?;
        Index::parse(
            bytes,
            hash.len_in_bytes(),
            (status.stx_mtime.tv_sec, status.stx_mtime.tv_nsec),
        )
    }

    /// The blob of a file that has not been touched since git last hashed it.
    pub fn clean(&self, path: &[u8], status: &Statx) -> Option<Oid> {
        let path_of = |range: &Range<u32>| &self.paths[range.start as usize..range.end as usize];
        let found = self.entries.binary_search_by(|(range, _)| path_of(range).cmp(path)).ok()?;
        let (fields, rest) = self.bytes[self.entries[found].1 as usize..].split_at(STATUS_BYTES);
        let field = |at: usize| u32::from_be_bytes(fields.as_chunks().0[at]);
        let (ctime, mtime) = (status.stx_ctime, status.stx_mtime);
        // Git keeps the low 32 bits of each.
        let same = [0, 1, 2, 3, 5].map(field)
            == [
                ctime.tv_sec as u32,
                ctime.tv_nsec,
                mtime.tv_sec as u32,
                mtime.tv_nsec,
                status.stx_ino as u32,
            ]
            && u64::from(field(9)) == status.stx_size;
        // A file as new as the index may have been written again after git read it.
        let settled = (ctime.tv_sec, ctime.tv_nsec) < self.written;
        (same && settled).then(|| padded(&rest[..self.hash_bytes]))
    }

    fn parse(bytes: Vec<u8>, hash_bytes: usize, written: (i64, u32)) -> Option<Index> {
        let mut rest = bytes.strip_prefix(b"DIRC")?;
        let version = u32::from_be_bytes(take(&mut rest)?);
        let count = u32::from_be_bytes(take(&mut rest)?);
        if !(2..=4).contains(&version) {
            return None;
        }
        let (mut paths, mut entries, mut path) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..count {
            let start = bytes.len() - rest.len();
            rest.split_off(..STATUS_BYTES + hash_bytes)?;
            let flags = u16::from_be_bytes(take(&mut rest)?);
            if flags & EXTENDED != 0 {
                rest.split_off(..2)?;
            }
            let dropped =
                if version == 4 { usize::try_from(distance(&mut rest)?).ok()? } else { path.len() };
            path.truncate(path.len().checked_sub(dropped)?);
            path.extend_from_slice(rest.split_off(..rest.iter().position(|&byte| byte == 0)?)?);
            let padding = if version == 4 { 1 } else { 8 - (bytes.len() - rest.len() - start) % 8 };
            rest.split_off(..padding)?;
            if paths.len() + path.len() > MAX_BYTES {
                return None;
            }
            if flags & (ASSUME_VALID | EXTENDED | STAGE) == 0 {
                entries.push((paths.len() as u32..(paths.len() + path.len()) as u32, start as u32));
                paths.extend_from_slice(&path);
            }
        }
        Some(Index { bytes, paths, entries, hash_bytes, written })
    }
}

fn take<const N: usize>(input: &mut &[u8]) -> Option<[u8; N]> {
    input.split_off(..N)?.try_into().ok()
}
