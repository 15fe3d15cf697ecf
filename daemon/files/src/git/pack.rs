//! One pack and its index of version 2, read in small pieces at the offsets needed.

use std::cell::RefCell;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use cavvy_beneath as beneath;
use flate2::bufread::ZlibDecoder;
use flate2::{Decompress, FlushDecompress};

use super::{byte, distance};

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

/// One of git's pack files, with its index.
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
        let (counts, _) = start.strip_prefix(SIGNATURE)?.as_chunks();
        let fan_out = counts.iter().copied().map(u32::from_be_bytes).collect();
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

#[cfg(test)]
mod tests {
    use super::*;

    use std::io::Write;

    use flate2::Compression;
    use flate2::write::ZlibEncoder;

    const NAME: [u8; 20] = [0; 20];

    /// A pack of these bytes, whose index has one name, for the object at this offset.
    fn pack(bytes: &[u8], offset: usize) -> Pack {
        let [index, data] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        index.write_all_at(&(offset as u32).to_be_bytes(), NAMES_AT + 24).unwrap();
        data.write_all_at(bytes, 0).unwrap();
        let inflater = RefCell::new(Decompress::new(true));
        Pack { index, data, fan_out: vec![1; 256], hash_bytes: 20, inflater }
    }

    fn object(header: &[u8], content: &[u8]) -> Vec<u8> {
        let mut encoder = ZlibEncoder::new(header.to_vec(), Compression::none());
        encoder.write_all(content).unwrap();
        encoder.finish().unwrap()
    }

    #[test]
    fn an_object_may_have_128_mib() {
        // A blob, whose size is 16 times 2^23 and the low bits of the first byte.
        let size = |low: u8| pack(&[0xb0 | low, 0x80, 0x80, 0x80, 0x04], 0).size(&NAME);
        assert_eq!([0, 1].map(size), [Some(128 << 20), None]);
    }

    #[test]
    fn an_object_may_have_4095_deltas() {
        // Each object is 20 bytes after its base, and inserts one byte.
        let padded = |mut bytes: Vec<u8>| {
            bytes.resize(20, 0);
            bytes
        };
        let blob = padded(object(&[0x31], b"a"));
        let bytes = [blob, padded(object(&[0x64, 20], b"\x01\x01\x01b")).repeat(4096)].concat();
        let read = |deltas: usize| pack(&bytes, 20 * deltas).read(&NAME);
        assert_eq!([4095, 4096].map(read), [Some(b"b".to_vec()), None]);
    }

    #[test]
    #[ignore = "slow: `make test-slow` runs it"]
    fn an_objects_deltas_may_inflate_and_copy_4_gib() {
        const STEP: usize = 2 << 20;
        // Two sizes of three bytes, of which the first is not read, and one copy from the start.
        let delta = |length: usize| {
            let size = [length as u8 | 0x80, (length >> 7) as u8 | 0x80, (length >> 14) as u8];
            [&size[..], &size, &[0xf0], &length.to_le_bytes()[..3]].concat()
        };
        let length = STEP - delta(0).len();
        let read = |past: usize| {
            // A blob of 2 MiB. Each delta follows its base, and the first does the extra work.
            let mut bytes = object(&[0xb0, 0x80, 0x80, 0x08], &vec![0; STEP]);
            let mut last = 0;
            for number in 0..(4 << 30) / STEP {
                let back = std::mem::replace(&mut last, bytes.len());
                let header = [vec![0x6a], encoded_distance(last - back)].concat();
                bytes.extend(object(&header, &delta(length + if number == 0 { past } else { 0 })));
            }
            pack(&bytes, last).read(&NAME).map(|object| object.len())
        };
        assert_eq!([0, 1].map(read), [Some(length), None]);
    }

    fn encoded_distance(mut distance: usize) -> Vec<u8> {
        let mut bytes = vec![distance as u8 & 0x7f];
        while distance >= 0x80 {
            distance = (distance >> 7) - 1;
            bytes.insert(0, distance as u8 | 0x80);
        }
        bytes
    }
}
