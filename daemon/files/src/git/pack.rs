//! One pack and its index of version 2, read in small pieces at the offsets needed.

use std::cell::RefCell;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use flate2::bufread::ZlibDecoder;
use flate2::{Decompress, FlushDecompress};

use super::{byte, distance};
use crate::beneath;

const SIGNATURE: &[u8] = b"\xfftOc\0\0\0\x02";
const NAMES_AT: u64 = 8 + 256 * 4;
const LARGE_OFFSET: u32 = 1 << 31;
/// Git makes no longer chain of deltas.
const MAX_CHAIN: usize = 4095;
const MAX_OBJECT_BYTES: u64 = 128 << 20;
/// Bounds all the bytes that are inflated and copied for one object.
const MAX_WORK_BYTES: u64 = 4 << 30;
/// Holds an object's header, and enough of a delta to inflate its two sizes.
const HEAD_BYTES: usize = 512;
/// The search for a name narrows down by halves to this many, which are then read at once.
const NAMES_PER_READ: u64 = 64;

pub struct Pack {
    index: File,
    data: File,
    /// For each first byte, how many names start with it or a lower one.
    fan_out: Vec<u32>,
    hash_bytes: u64,
    inflater: RefCell<Decompress>,
}

struct Header {
    /// The offset of the object that this one is a delta against.
    base: Option<u64>,
    size: u64,
    data_at: u64,
    /// The first compressed bytes.
    head: Vec<u8>,
}

impl Pack {
    pub fn open(folder: &OwnedFd, stem: &[u8], hash_bytes: usize) -> Option<Pack> {
        let open =
            |suffix: &[u8]| Some(beneath::open_file(folder, &[stem, suffix].concat()).ok()?.0);
        let (index, data) = (open(b".idx")?, open(b".pack")?);
        let start: [u8; NAMES_AT as usize] = read_at(&index, 0)?;
        let fan_out = start
            .strip_prefix(SIGNATURE)?
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u32::from_be_bytes)
            .collect();
        Some(Pack {
            index,
            data,
            fan_out,
            hash_bytes: hash_bytes as u64,
            inflater: RefCell::new(Decompress::new(true)),
        })
    }

    pub fn size(&self, name: &[u8]) -> Option<u64> {
        let header = self.header(self.offset(name)?)?;
        if header.base.is_none() {
            return Some(header.size);
        }
        let mut sizes = [0; 20];
        let mut inflater = self.inflater.borrow_mut();
        inflater.reset(true);
        inflater.decompress(&header.head, &mut sizes, FlushDecompress::None).ok()?;
        let mut sizes = sizes.get(..inflater.total_out() as usize)?;
        size(&mut sizes).and_then(|_base| size(&mut sizes))
    }

    /// The object that the index lists under this name. The caller verifies it.
    pub fn read(&self, name: &[u8]) -> Option<Vec<u8>> {
        let mut chain = vec![self.header(self.offset(name)?)?];
        while let Some(base) = chain.last()?.base {
            if chain.len() > MAX_CHAIN {
                return None;
            }
            chain.push(self.header(base)?);
        }
        let mut object = self.inflate(&chain.pop()?)?;
        let mut work = 0;
        for delta in chain.iter().rev() {
            object = apply(&object, &self.inflate(delta)?)?;
            work += delta.size + object.len() as u64;
            if work > MAX_WORK_BYTES {
                return None;
            }
        }
        Some(object)
    }

    fn offset(&self, name: &[u8]) -> Option<u64> {
        let first = usize::from(*name.first()?);
        let mut low = first.checked_sub(1).map_or(0, |before| u64::from(self.fan_out[before]));
        let mut high = u64::from(self.fan_out[first]);
        let names = |from: u64, count: u64| {
            let mut names = vec![0; (count * self.hash_bytes) as usize];
            self.index
                .read_exact_at(&mut names, NAMES_AT + from * self.hash_bytes)
                .ok()
                .map(|()| names)
        };
        while high.checked_sub(low)? > NAMES_PER_READ {
            let middle = low.midpoint(high);
            if *names(middle, 1)? <= *name { low = middle } else { high = middle }
        }
        let at = low
            + names(low, high - low)?.chunks(name.len()).position(|found| found == name)? as u64;
        let count = u64::from(self.fan_out[255]);
        let offsets_at = NAMES_AT + count * (self.hash_bytes + 4);
        let offset = u32::from_be_bytes(read_at(&self.index, offsets_at + at * 4)?);
        if offset & LARGE_OFFSET == 0 {
            return Some(offset.into());
        }
        read_at(&self.index, offsets_at + count * 4 + u64::from(offset ^ LARGE_OFFSET) * 8)
            .map(u64::from_be_bytes)
    }

    fn header(&self, offset: u64) -> Option<Header> {
        const BLOB: u8 = 3;
        const DELTA_BY_DISTANCE: u8 = 6;
        const DELTA_BY_NAME: u8 = 7;
        let mut head = [0; HEAD_BYTES];
        let length = self.data.read_at(&mut head, offset).ok()?;
        let mut rest = &head[..length];
        let first = byte(&mut rest)?;
        let high_bits = if first & 0x80 == 0 { 0 } else { size(&mut rest)? };
        let base = match first >> 4 & 7 {
            BLOB => None,
            DELTA_BY_DISTANCE => Some(offset.checked_sub(distance(&mut rest)?)?),
            DELTA_BY_NAME => Some(self.offset(rest.split_off(..self.hash_bytes as usize)?)?),
            _ => return None,
        };
        let size = high_bits.checked_mul(16)? | u64::from(first & 15);
        let data_at = offset + (length - rest.len()) as u64;
        (size <= MAX_OBJECT_BYTES).then(|| Header { base, size, data_at, head: rest.to_vec() })
    }

    fn inflate(&self, header: &Header) -> Option<Vec<u8>> {
        let mut data = &self.data;
        data.seek(SeekFrom::Start(header.data_at)).ok()?;
        let input = BufReader::new(data.take(header.size * 2 + HEAD_BYTES as u64));
        beneath::read_up_to(ZlibDecoder::new(input), header.size).ok()
    }
}

fn apply(base: &[u8], mut delta: &[u8]) -> Option<Vec<u8>> {
    let length = size(&mut delta)
        .and_then(|_base| size(&mut delta))
        .filter(|&size| size <= MAX_OBJECT_BYTES)? as usize;
    let mut object = Vec::with_capacity(length);
    while let Some(command) = byte(&mut delta) {
        let piece = if command & 0x80 == 0 {
            delta.split_off(..usize::from(command))?
        } else {
            // Seven bits tell which bytes follow, of four for the offset and three for the length.
            let mut fields = 0_u64;
            for bit in (0..7).filter(|bit| command & 1 << bit != 0) {
                fields |= u64::from(byte(&mut delta)?) << (8 * bit);
            }
            let count = if fields >> 32 == 0 { 0x1_0000 } else { (fields >> 32) as usize };
            base.get(fields as u32 as usize..)?.get(..count)?
        };
        if object.len() + piece.len() > length {
            return None;
        }
        object.extend_from_slice(piece);
    }
    Some(object)
}

/// Takes a number in groups of seven bits, lowest first.
fn size(input: &mut &[u8]) -> Option<u64> {
    let mut sum = 0;
    for shift in (0..63).step_by(7) {
        let byte = byte(input)?;
        sum |= u64::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(sum);
        }
    }
    None
}

fn read_at<const N: usize>(file: &File, offset: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}
