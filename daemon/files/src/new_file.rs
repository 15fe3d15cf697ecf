//! Writes new files and links, which get their final name only once they are complete.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use cavvy_beneath::paths::{join, split};
use cavvy_beneath::{self as beneath, proc_path};
use rustix::fs::{
    self, AtFlags, CWD, Gid, Mode, OFlags, RenameFlags, Statx, Timespec, Timestamps, Uid,
};
use rustix::io::Errno;

use crate::FileState;
use crate::attributes::Attributes;
use crate::place::{NameInFolder, set_mode};
use crate::sparse::copy_data;

/// Starts the name that a file has on its way into place. Such a file is never the only copy of anything.
const DRAFT_PREFIX: &str = ".cavvy-draft-";
/// Starts the name of a file that is being moved back. It may be the only copy, so it is never removed.
const PARKED_PREFIX: &str = ".cavvy-moving-";
const TAG_DIGITS: usize = 24;

/// How ELF files, static libraries, Java classes and WebAssembly modules begin.
const COMPILED: [&[u8; 4]; 4] = [b"\x7fELF", b"!<ar", b"\xca\xfe\xba\xbe", b"\0asm"];

/// A new file or link that is waiting to be installed at a [`NameInFolder`]. Dropping it removes it.
pub struct NewFile<'a> {
    place: &'a NameInFolder,
    /// Absent for a symbolic link, and for a file that exists already.
    file: Option<File>,
    draft: Vec<u8>,
    is_named: bool,
}

/// What a file is to have beside its contents.
#[derive(Clone, Copy)]
pub struct Metadata<'a> {
    pub mode: u32,
    /// In nanoseconds since 1970. Without it, the current time.
    pub mtime: Option<i64>,
    /// Without them, it gets those of the file that it replaces.
    pub attributes: Option<&'a Attributes>,
}

impl<'a> NewFile<'a> {
    /// A new hard link to the original file, which the store has kept at `link`.
    pub fn kept(place: &'a NameInFolder, link: &Path) -> io::Result<Self> {
        let draft = draft_name(&place.name);
        fs::linkat(CWD, link, &place.folder, &*draft, AtFlags::empty())?;
        Ok(NewFile { place, file: None, draft, is_named: true })
    }

    pub fn link(place: &'a NameInFolder, target: &[u8]) -> io::Result<Self> {
        let draft = draft_name(&place.name);
        fs::symlinkat(target, &place.folder, &*draft)?;
        Ok(NewFile { place, file: None, draft, is_named: true })
    }

    pub fn with_bytes(place: &'a NameInFolder, bytes: &[u8]) -> io::Result<Self> {
        NewFile::file(place, |mut file| file.write_all(bytes))
    }

    pub fn copy(place: &'a NameInFolder, from: &NameInFolder) -> io::Result<Self> {
        match from.open() {
            Err(Errno::LOOP) => NewFile::link(place, &from.target()?),
            Err(errno) => Err(errno.into()),
            Ok((file, status)) => NewFile::with_start_of(place, &file, status.stx_size),
        }
    }

    pub fn with_start_of(place: &'a NameInFolder, input: &File, size: u64) -> io::Result<Self> {
        NewFile::file(place, |output| copy_data(input, output, size))
    }

    fn file(
        place: &'a NameInFolder,
        fill: impl FnOnce(&File) -> io::Result<()>,
    ) -> io::Result<Self> {
        let draft = draft_name(&place.name);
        let open = |name: &[u8], flags| {
            let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
            fs::openat(&place.folder, name, flags, Mode::RUSR | Mode::WUSR)
        };
        let (file, is_named) = match open(b".", OFlags::TMPFILE) {
            Err(Errno::OPNOTSUPP) => (open(&draft, OFlags::CREATE | OFlags::EXCL)?, true),
            opened => (opened?, false),
        };
        let mut fresh = NewFile { place, file: None, draft, is_named };
        fill(fresh.file.insert(file.into()))?;
        Ok(fresh)
    }

    pub fn is_compiled(&self) -> bool {
        let mut start = [0; 4];
        self.file.as_ref().is_some_and(|file| file.read_exact_at(&mut start, 0).is_ok())
            && COMPILED.contains(&&start)
    }

    /// Takes the place of the file with the status `old`, or a free one. `EEXIST` means that it was not free.
    pub fn install(mut self, metadata: Metadata, old: Option<&Statx>) -> io::Result<()> {
        let NameInFolder { folder, name, .. } = self.place;
        let inherited = old
            .filter(|_| metadata.attributes.is_none())
            .map(|old| Attributes::of(self.place, old));
        let metadata =
            Metadata { attributes: metadata.attributes.or(inherited.as_ref()), ..metadata };
        match &self.file {
            Some(file) => {
                adopt(file, self.place);
                metadata.apply(file)?;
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
                let handle = beneath::reach_name(folder, &self.draft)?;
                let status = beneath::status(&handle, b"")?;
                // Anything else has been put in the draft's place.
                match (beneath::file_type(&status), status.stx_nlink) {
                    (fs::FileType::Symlink, 1) => adopt(&handle, self.place),
                    (fs::FileType::RegularFile, 2) => {}
                    _ => return Err(Errno::EXIST.into()),
                }
                metadata.apply(handle)?;
            }
        }
        if self.is_named {
            rename(folder, &self.draft, self.place, old)?;
            self.is_named = false;
        }
        Ok(())
    }
}

impl<'a> Metadata<'a> {
    /// What a copy needs in order to have the mode and time of the file with this status.
    pub fn of(status: &Statx, attributes: Option<&'a Attributes>) -> Metadata<'a> {
        let FileState { mode, mtime, .. } = FileState::new(status);
        Metadata { mode, mtime: Some(mtime), attributes }
    }

    /// Another user's file can be moved, but keeps its owner and its time.
    pub fn apply(&self, handle: impl AsFd) -> io::Result<()> {
        self.attributes.inspect(|attributes| attributes.apply(&handle));
        let status = beneath::status(&handle, b"")?;
        if beneath::file_type(&status) == fs::FileType::RegularFile
            && u32::from(status.stx_mode) != self.mode & !0o6000
        {
            set_mode(&handle, self.mode & 0o1777)?;
        }
        let now = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
        let exact = |time: i64| Timespec {
            tv_sec: time.div_euclid(1_000_000_000),
            tv_nsec: time.rem_euclid(1_000_000_000),
        };
        let times =
            Timestamps { last_access: now, last_modification: self.mtime.map_or(now, exact) };
        _ = fs::utimensat(CWD, proc_path(&handle), &times, AtFlags::empty());
        Ok(())
    }
}

/// Gives a name a copy of its file, so that a change to it does not reach the file's other names. Returns a handle
/// for the copy.
pub fn replace_with_copy(folder: OwnedFd, name: &[u8]) -> io::Result<OwnedFd> {
    let place = NameInFolder::new(folder, name);
    let status = place.status()?.ok_or(Errno::NOENT)?;
    let metadata = Metadata::of(&status, None);
    NewFile::copy(&place, &place)?.install(metadata, Some(&status))?;
    Ok(place.handle()?.0)
}

impl Drop for NewFile<'_> {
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
    to: &NameInFolder,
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

/// Gives something new the owner of its folder, if that is another user and the daemon may do it.
pub fn adopt(new: impl AsFd, place: &NameInFolder) {
    if let (Ok(own), Ok(folder)) = (beneath::status(&new, b""), beneath::status(&place.folder, b""))
        && folder.stx_uid != own.stx_uid
    {
        let (user, group) = (Uid::from_raw(folder.stx_uid), Gid::from_raw(folder.stx_gid));
        _ = fs::chownat(new, "", Some(user), Some(group), AtFlags::EMPTY_PATH);
    }
}

/// The temporary path of a new file. It follows from the final path, so that a leftover is found without
/// listing the folder.
pub fn draft_path(path: &[u8]) -> Vec<u8> {
    let (folder, name) = split(path);
    join(folder, &draft_name(name))
}

fn draft_name(name: &[u8]) -> Vec<u8> {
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
