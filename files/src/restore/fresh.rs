//! New files and links, which get their name only when they are whole.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, CWD, Gid, Mode, OFlags, RenameFlags, SeekFrom, Statx, Uid};
use rustix::io::Errno;

use super::place::{Place, proc_path};
use crate::beneath;

/// Starts the name that a file has on its way into place. Such a file is never the only copy of anything.
const DRAFT_PREFIX: &str = ".cavvy-draft-";
/// Starts the name of a file that is being moved back. It may be the only copy, so it is never removed.
const PARKED_PREFIX: &str = ".cavvy-moving-";
const TAG_DIGITS: usize = 24;

/// A file or link that is to take a place. Dropping it leaves nothing behind.
pub struct Fresh<'a> {
    place: &'a Place,
    /// Absent for a link.
    file: Option<File>,
    draft: Vec<u8>,
    is_named: bool,
}

impl<'a> Fresh<'a> {
    pub fn link(place: &'a Place, target: &[u8]) -> io::Result<Fresh<'a>> {
        let draft = draft_name(&place.name);
        fs::symlinkat(target, &place.folder, &*draft)?;
        Ok(Fresh { place, file: None, draft, is_named: true })
    }

    pub fn with_bytes(place: &'a Place, bytes: &[u8]) -> io::Result<Fresh<'a>> {
        Fresh::file(place, |mut file| file.write_all(bytes))
    }

    /// Holes stay holes.
    pub fn copy(place: &'a Place, from: &Place) -> io::Result<Fresh<'a>> {
        let (mut input, status) = match beneath::open_file(&from.folder, &from.name) {
            Err(Errno::LOOP) => return Fresh::link(place, &from.target()?),
            opened => opened?,
        };
        Fresh::file(place, |mut output| {
            let (size, mut end) = (status.stx_size, 0);
            while let start = next_data(&input, end, size)?
                && start < size
            {
                end = fs::seek(&input, SeekFrom::Hole(start))?.clamp(start + 1, size);
                input.seek(io::SeekFrom::Start(start))?;
                output.seek(io::SeekFrom::Start(start))?;
                if io::copy(&mut (&input).take(end - start), &mut output)? < end - start {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            output.set_len(size)
        })
    }

    fn file(place: &'a Place, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<Fresh<'a>> {
        let draft = draft_name(&place.name);
        let open = |name: &[u8], flags| {
            let flags = flags | OFlags::WRONLY | OFlags::CLOEXEC;
            fs::openat(&place.folder, name, flags, Mode::RUSR | Mode::WUSR)
        };
        let (file, is_named) = match open(b".", OFlags::TMPFILE) {
            Err(Errno::OPNOTSUPP) => (open(&draft, OFlags::CREATE | OFlags::EXCL)?, true),
            opened => (opened?, false),
        };
        let mut fresh = Fresh { place, file: None, draft, is_named };
        fill(fresh.file.insert(file.into()))?;
        Ok(fresh)
    }

    /// Takes the place of the file with the status `old`, or a free one. `EEXIST` means that it was not free.
    pub fn install(mut self, mode: u32, old: Option<&Statx>) -> io::Result<()> {
        let Place { folder, name, .. } = self.place;
        match &self.file {
            Some(file) => {
                adopt(file, self.place, old);
                fs::fchmod(file, Mode::from_raw_mode(mode & 0o1777))?;
                if !self.is_named {
                    let first_name = if old.is_some() { &self.draft } else { name };
                    fs::linkat(
                        CWD,
                        proc_path(file),
                        folder,
                        &**first_name,
                        AtFlags::SYMLINK_FOLLOW,
                    )?;
                    self.is_named = old.is_some();
                }
            }
            None => {
                let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let link = fs::openat(folder, &*self.draft, flags, Mode::empty())?;
                let status = beneath::status(&link, b"")?;
                if beneath::file_type(&status) == fs::FileType::Symlink && status.stx_nlink == 1 {
                    adopt(link, self.place, old);
                }
            }
        }
        if self.is_named {
            rename(folder, &self.draft, self.place, old)?;
            self.is_named = false;
        }
        Ok(())
    }
}

impl Drop for Fresh<'_> {
    fn drop(&mut self) {
        if self.is_named {
            // If this fails too, the next restore removes the draft.
            _ = fs::unlinkat(&self.place.folder, &*self.draft, AtFlags::empty());
        }
    }
}

/// Replaces something only if `old` says that something is there.
pub fn rename(
    folder: impl AsFd,
    name: &[u8],
    to: &Place,
    old: Option<&Statx>,
) -> Result<(), Errno> {
    let flags = if old.is_some() { RenameFlags::empty() } else { RenameFlags::NOREPLACE };
    match fs::renameat_with(&folder, name, &to.folder, &*to.name, flags) {
        // NFS and some others take no flags.
        Err(Errno::INVAL) if to.status()?.is_none() => {
            fs::renameat(&folder, name, &to.folder, &*to.name)
        }
        result => result,
    }
}

/// Gives something new the owner of what it replaces, or else of its folder, where the daemon may do that.
pub fn adopt(new: impl AsFd, place: &Place, old: Option<&Statx>) {
    let (Ok(own), Ok(folder)) = (beneath::status(&new, b""), beneath::status(&place.folder, b""))
    else {
        return;
    };
    let model = old.unwrap_or(if folder.stx_uid == own.stx_uid { &own } else { &folder });
    if (model.stx_uid, model.stx_gid) != (own.stx_uid, own.stx_gid) {
        let (user, group) = (Uid::from_raw(model.stx_uid), Gid::from_raw(model.stx_gid));
        _ = fs::chownat(new, "", Some(user), Some(group), AtFlags::EMPTY_PATH);
    }
}

/// Where the next data starts, or `size` if only a hole is left.
pub fn next_data(file: &File, offset: u64, size: u64) -> io::Result<u64> {
    match fs::seek(file, SeekFrom::Data(offset)) {
        Err(Errno::NXIO) => Ok(size),
        found => Ok(found?.min(size)),
    }
}

/// It follows from the final name, so that the next restore finds a leftover without listing the folder.
pub fn draft_name(name: &[u8]) -> Vec<u8> {
    tagged(DRAFT_PREFIX, name)
}

pub fn is_draft(name: &[u8]) -> bool {
    name.strip_prefix(DRAFT_PREFIX.as_bytes())
        .is_some_and(|tag| tag.len() == TAG_DIGITS && tag.iter().all(u8::is_ascii_hexdigit))
}

pub fn parked_name(destination: &[u8]) -> Vec<u8> {
    tagged(PARKED_PREFIX, destination)
}

fn tagged(prefix: &str, subject: &[u8]) -> Vec<u8> {
    [prefix, &blake3::hash(subject).to_hex()[..TAG_DIGITS]].concat().into_bytes()
}
