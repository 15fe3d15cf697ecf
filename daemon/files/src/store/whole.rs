//! Files that are kept whole: as a copy, or as the last link to a file that was removed.
//!
//! Each is named `KEY-BYTES`, by its stamp and the room that it takes.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use rustix::fs::{AtFlags, CWD, Statx};

use super::pack::{self, Key};
use super::room::StorePurpose;
use super::{KeepError, KeptAs, Slot, Store, create_private};
use crate::FileState;
use crate::file_state::Stamp;
use crate::place::NameInFolder;
use crate::sparse::copy_data;

pub const COPIES: &str = "copies";
pub const LINKS: &str = "links";

/// A stored file that has a name of its own in `copies/` or `links/`.
#[derive(Clone, Copy)]
pub struct WholeFile {
    pub bytes: u64,
    pub is_link: bool,
    /// Only the recording that made it has asked for it to be kept.
    pub is_private: bool,
}

impl Store {
    /// The path of the link that holds an entry's bytes. It is the file itself, and can be moved back.
    pub fn link_of(&self, entry: &FileState) -> Option<(Stamp, PathBuf)> {
        let stamp = entry.content.stamp()?;
        let path = self.path_of(&pack::key(&stamp), self.whole(&stamp).filter(|it| it.is_link)?);
        // An entry may stand for only the start of the file.
        (path.symlink_metadata().ok()?.len() == entry.size).then_some((stamp, path))
    }

    /// Removes the link to a file that has a name in a workdir again, or still.
    pub fn unlink_kept(&self, stamp: &Stamp) {
        self.remove_whole(&pack::key(stamp), |slot| slot.place.is_link);
    }

    /// Makes a copy count against the cap, or removes it unless another recording relies on it.
    pub fn settle_copy(&self, stamp: &Stamp, is_needed: bool) {
        if is_needed {
            self.claim(stamp);
        }
        self.remove_whole(&pack::key(stamp), |slot| slot.place.is_private);
    }

    /// The size of the copies that may yet turn out not to be needed. No undo is evicted to make room for them.
    pub(super) fn provisional_bytes(&self) -> u64 {
        self.with_slots(|slots, _| {
            slots.whole.values().filter(|it| it.place.is_private).map(|it| it.place.bytes).sum()
        })
    }

    pub(super) fn link(&self, place: &NameInFolder, stamp: &Stamp) -> Result<KeptAs, KeepError> {
        let status = place.status().ok().flatten().ok_or(KeepError::NoRoom)?;
        let whole = WholeFile { bytes: room_of(&status), is_link: true, is_private: false };
        let path = self.path_of(&pack::key(stamp), whole);
        rustix::fs::linkat(&place.folder, &*place.name, CWD, path, AtFlags::empty())
            .map_err(KeepError::from_errno)?;
        self.add_whole(stamp, whole);
        Ok(KeptAs::Linked)
    }

    pub(super) fn copy_whole(
        &self,
        file: &File,
        status: &Statx,
        stamp: &Stamp,
        purpose: StorePurpose,
    ) -> Result<KeptAs, KeepError> {
        let whole = WholeFile { bytes: room_of(status), is_link: false, is_private: true };
        let path = self.path_of(&pack::key(stamp), whole);
        // A name that a crash left half-written would count as kept, so the copy has none until it is whole.
        let draft = tempfile::Builder::new().make_in(self.dir.join(COPIES), create_private)?;
        // A reflink takes no room.
        if rustix::fs::ioctl_ficlone(draft.as_file(), file).is_err() {
            if !self.find_provisional_room(whole.bytes, purpose) {
                return Err(KeepError::NoRoom);
            }
            copy_data(file, draft.as_file(), status.stx_size)?;
        }
        // It has no hash that would show damage, and the original is about to be overwritten.
        draft.as_file().sync_data()?;
        draft.persist(path).map_err(io::Error::from)?;
        self.used_bytes.fetch_add(whole.bytes, Ordering::Relaxed);
        self.add_whole(stamp, whole);
        Ok(KeptAs::Copied)
    }

    /// Says whether it is kept already, in which case it now has more than one user.
    pub(super) fn claim(&self, stamp: &Stamp) -> bool {
        self.with_slots(|slots, now| {
            let slot = slots.whole.get_mut(&pack::key(stamp));
            slot.map(|slot| (slot.used, slot.place.is_private) = (now, false)).is_some()
        })
    }

    /// Asking counts as a use.
    pub(super) fn whole(&self, stamp: &Stamp) -> Option<WholeFile> {
        self.with_slots(|slots, now| {
            let slot = slots.whole.get_mut(&pack::key(stamp))?;
            slot.used = now;
            Some(slot.place)
        })
    }

    pub(super) fn open_whole(&self, stamp: &Stamp) -> Option<File> {
        File::open(self.path_of(&pack::key(stamp), self.whole(stamp)?)).ok()
    }

    pub(super) fn remove_whole(&self, key: &Key, may_go: impl Fn(&Slot<WholeFile>) -> bool) {
        let taken = self.with_slots(|slots, _| {
            may_go(slots.whole.get(key)?).then(|| slots.whole.remove(key))?
        });
        let Some(Slot { place: whole, .. }) = taken else { return };
        match fs::remove_file(self.path_of(key, whole)) {
            Ok(()) => self.release(if whole.is_link { 0 } else { whole.bytes }),
            Err(error) => tracing::warn!(%error, "cannot remove a kept file"),
        }
    }

    /// Removes the unfinished copies that a crash has left. Nothing may be copying.
    pub(super) fn remove_drafts(&self) {
        let files = fs::read_dir(self.dir.join(COPIES)).into_iter().flatten().flatten();
        files
            .filter(|file| file.file_name().as_encoded_bytes().starts_with(b"."))
            .for_each(|file| _ = fs::remove_file(file.path()));
    }

    fn add_whole(&self, stamp: &Stamp, mut place: WholeFile) {
        let key = pack::key(stamp);
        self.with_slots(|slots, used| {
            // Two recordings may have copied it at once.
            place.is_private &= slots.whole.get(&key).is_none_or(|slot| slot.used == 0);
            slots.whole.insert(key, Slot { place, used })
        });
    }

    fn path_of(&self, key: &Key, whole: WholeFile) -> PathBuf {
        let name = format!("{:032x}-{}", u128::from_be_bytes(*key), whole.bytes);
        self.dir.join(if whole.is_link { LINKS } else { COPIES }).join(name)
    }
}

pub fn list(dir: &Path) -> impl Iterator<Item = (Key, WholeFile)> {
    list_in(dir, false).chain(list_in(dir, true))
}

pub fn list_in(dir: &Path, is_link: bool) -> impl Iterator<Item = (Key, WholeFile)> + use<> {
    let folder = dir.join(if is_link { LINKS } else { COPIES });
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    files.filter_map(move |file| {
        let name = file.file_name();
        let (key, bytes) = name.to_str()?.split_once('-')?;
        let whole = WholeFile { bytes: bytes.parse().ok()?, is_link, is_private: false };
        Some((u128::from_str_radix(key, 16).ok()?.to_be_bytes(), whole))
    })
}

/// The disk space that a copy of a file takes. Holes take none.
pub fn room_of(status: &Statx) -> u64 {
    status.stx_size.min(status.stx_blocks.saturating_mul(512))
}
