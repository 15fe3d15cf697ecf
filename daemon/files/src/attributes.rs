//! A file's owner and extended attributes, which include its ACLs.

use std::os::fd::AsFd;

use cavvy_beneath::proc_path;
use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, Gid, Statx, Uid, XattrFlags};
use serde::{Deserialize, Serialize};

use crate::place::NameInFolder;

/// The kernel's limit on a list of names, and on one value.
const MAX_BYTES: usize = 64 << 10;
/// A file's attributes are not recorded beyond this size in all.
const MAX_TOTAL_BYTES: usize = 1 << 20;
/// An overlay's own marks, and those that grant capabilities as a setuid bit does.
const NEVER_COPIED: [&[u8]; 2] = [b"user.overlay.", b"security.capability"];

/// A file's owner, group and extended attributes, as they are kept for an undo.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attributes {
    user: u32,
    group: u32,
    /// Names and values, in order.
    extended: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Attributes {
    /// Reads the attributes of a name in a folder. What cannot be read is left out.
    pub fn of(place: &NameInFolder, status: &Statx) -> Attributes {
        let path = [proc_path(&place.folder).as_bytes(), b"/", &place.name].concat();
        let mut names = Vec::with_capacity(MAX_BYTES);
        _ = fs::llistxattr(&path, spare_capacity(&mut names));
        let mut room = MAX_TOTAL_BYTES;
        let read = |name: &[u8]| {
            let mut value = Vec::with_capacity(MAX_BYTES);
            fs::lgetxattr(&path, name, spare_capacity(&mut value)).ok()?;
            room = room.checked_sub(name.len() + value.len())?;
            Some((name.to_vec(), value.as_slice().to_vec()))
        };
        let mut extended: Vec<_> = copied(&names).filter_map(read).collect();
        extended.sort();
        Attributes { user: status.stx_uid, group: status.stx_gid, extended }
    }

    /// Gives them to an open file, folder or link in place of its own, as far as this user may.
    pub fn apply(&self, handle: impl AsFd) {
        let (user, group) = (Some(Uid::from_raw(self.user)), Some(Gid::from_raw(self.group)));
        let chown = |user| fs::chownat(&handle, "", user, group, AtFlags::EMPTY_PATH);
        _ = chown(user).or_else(|_| chown(None));
        let (path, mut names) = (proc_path(&handle), Vec::with_capacity(MAX_BYTES));
        _ = fs::listxattr(&path, spare_capacity(&mut names));
        for name in copied(&names).filter(|name| self.extended.iter().all(|own| own.0 != *name)) {
            _ = fs::removexattr(&path, name);
        }
        // An ACL can take away the right to set the others, so it comes last.
        for (name, value) in self.extended.iter().rev() {
            _ = fs::setxattr(&path, &name[..], value, XattrFlags::empty());
        }
    }

    pub fn has_extended(&self) -> bool {
        !self.extended.is_empty()
    }
}

fn copied(names: &[u8]) -> impl Iterator<Item = &[u8]> {
    let is_copied =
        |name: &&[u8]| !name.is_empty() && !NEVER_COPIED.iter().any(|it| name.starts_with(it));
    names.split(|&byte| byte == 0).filter(is_copied)
}
