//! Blobs from `.git/objects`, checked against their names.

use std::io::{BufRead, BufReader, Read};
use std::os::fd::{BorrowedFd, OwnedFd};

use cavvy_beneath as beneath;
use flate2::read::ZlibDecoder;
use gix_hash::Kind;

use super::pack::Pack;
use super::{Config, Oid, padded};

/// Each pack holds two descriptors open. A repository with more is not used.
const MAX_PACKS: usize = 64;
const MAX_PACK_FOLDER_NAMES: usize = 4096;
const MAX_HEADER_BYTES: u64 = 32;
/// A stream can go on for ever without giving a byte, so its input is bounded too.
const MAX_LOOSE_BYTES: u64 = 1 << 30;

/// A repository's object store, loose and packed, from which blobs are read.
pub struct Objects {
    folder: OwnedFd,
    packs: Vec<Pack>,
    hash: Kind,
}

impl Objects {
    /// Gives nothing unless all of the repository's objects lie beneath the workdir.
    pub fn open(root: BorrowedFd) -> Option<Objects> {
        let folder = beneath::open_folder(root, b".git/objects").ok()?;
        if beneath::open_file(&folder, b"info/alternates").err() != Some(rustix::io::Errno::NOENT) {
            return None;
        }
        let hash = Config::read(root)?.hash;
        let pack_folder = beneath::open_folder(&folder, b"pack").ok()?;
        let names = beneath::list(&pack_folder, MAX_PACK_FOLDER_NAMES).ok()?;
        let stems: Vec<_> =
            names.iter().filter_map(|(name, _)| name.strip_suffix(b".idx")).collect();
        // A listing that was cut may lack a pack.
        if names.len() > MAX_PACK_FOLDER_NAMES || stems.len() > MAX_PACKS {
            return None;
        }
        let packs = stems
            .iter()
            .map(|stem| Pack::open(&pack_folder, stem, hash.len_in_bytes()))
            .collect::<Option<_>>()?;
        Some(Objects { folder, packs, hash })
    }

    /// The size that a blob claims.
    pub fn size(&self, oid: &Oid) -> Option<u64> {
        self.packs
            .iter()
            .find_map(|pack| pack.size(self.name(oid)))
            .or_else(|| Some(self.loose(oid)?.0))
    }

    /// The bytes of the file of `size` bytes that git stored as this blob.
    pub fn file(&self, oid: &Oid, size: u64) -> Option<Vec<u8>> {
        let loose = || {
            let (length, stream) = self.loose(oid).filter(|(length, _)| *length <= size)?;
            beneath::read_up_to(stream, length).ok()
        };
        let packed = self.packs.iter().filter_map(|pack| pack.read(self.name(oid)));
        let blob = packed
            .chain(std::iter::once_with(loose).flatten())
            .find(|blob| Objects::is_blob(blob, oid))?;
        if blob.len() as u64 == size {
            return Some(blob);
        }
        // The user's own configuration, which is not read, can convert line ends. If the size fits a return before
        // every newline, there is no other file that this blob could have come from.
        let mut file = Vec::new();
        for byte in blob {
            if byte == b'\n' {
                file.push(b'\r');
            }
            file.push(byte);
        }
        (file.len() as u64 == size).then_some(file)
    }

    fn name<'a>(&self, oid: &'a Oid) -> &'a [u8] {
        &oid[..self.hash.len_in_bytes()]
    }

    fn loose(&self, oid: &Oid) -> Option<(u64, impl Read + use<>)> {
        let mut path = gix_hash::oid::try_from_bytes(self.name(oid)).ok()?.to_hex().to_string();
        path.insert(2, '/');
        let (file, _) = beneath::open_file(&self.folder, path.as_bytes()).ok()?;
        let mut stream = BufReader::with_capacity(
            MAX_HEADER_BYTES as usize,
            ZlibDecoder::new(file.take(MAX_LOOSE_BYTES)),
        );
        let mut header = Vec::new();
        stream.by_ref().take(MAX_HEADER_BYTES).read_until(0, &mut header).ok()?;
        let digits = header.strip_prefix(b"blob ")?.strip_suffix(b"\0")?;
        Some((str::from_utf8(digits).ok()?.parse().ok()?, stream))
    }

    /// Whether these bytes are the blob of that name. It needs no repository, since the padding tells the hash.
    pub fn is_blob(bytes: &[u8], oid: &Oid) -> bool {
        let is_short = oid[Kind::Sha1.len_in_bytes()..].iter().all(|&byte| byte == 0);
        let mut hasher = gix_hash::hasher(if is_short { Kind::Sha1 } else { Kind::Sha256 });
        hasher.update(format!("blob {}\0", bytes.len()).as_bytes());
        hasher.update(bytes);
        hasher.try_finalize().is_ok_and(|found| padded(found.as_bytes()) == *oid)
    }
}
