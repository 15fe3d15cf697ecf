//! Foresees whether there is room for a restore: in the store for what it replaces, and in the folder for the rest.

use std::collections::HashSet;

use cavvy_beneath as beneath;
use rustix::fs::FileType;

use super::items::{ContentSource, PlanItems, moves};
use crate::Error;
use crate::file_state::{device, file};
use crate::place::{FolderAccess, PathResolver};
use crate::store::room_of;

/// Blocks each file that would be replaced although it cannot be kept, and says whether there was any.
pub fn block_unkeepable(
    resolver: &PathResolver,
    items: &mut PlanItems,
    access: FolderAccess,
) -> bool {
    let (store, linkable, user) =
        (&resolver.shared.store, resolver.linkable_device(), rustix::process::geteuid());
    let moving: HashSet<_> = moves(items).map(|(from, _)| from).collect();
    let due = items.values().filter(|item| item.is_due());
    let from_store = due.filter(|item| matches!(item.supply, Some(ContentSource::Store)));
    let spared = from_store.map(|item| item.new_bytes).sum();
    let (mut copied, mut bytes, mut any) = (Vec::new(), 0, false);
    for (path, item) in
        items.iter_mut().filter(|(_, item)| item.is_due() && file(item.found).is_some())
    {
        let is_stored = !item.has_changed && item.goal.expected.is_some_and(|it| store.has(&it));
        if is_stored || moving.contains(path) || matches!(item.supply, Some(ContentSource::Itself))
        {
            continue;
        }
        let Ok(Some((place, status))) = resolver.find(path, access) else { continue };
        let is_own = user.is_root() || user.as_raw() == status.stx_uid;
        let is_file = beneath::file_type(&status) == FileType::RegularFile;
        if is_file && is_own && status.stx_nlink == 1 && linkable == Some(device(&status)) {
            continue;
        } else if is_file && !is_own && place.open().is_err() {
            item.block("It cannot be read, and so cannot be kept.");
            any = true;
        } else {
            bytes += room_of(&status);
            copied.push(item);
        }
    }
    if store.could_take(bytes, spared) {
        return any;
    }
    copied.iter_mut().for_each(|item| item.block("The store has no room to keep it."));
    true
}

pub fn check_disk(resolver: &PathResolver, items: &PlanItems) -> Result<(), Error> {
    let needed = items.values().filter(|item| item.is_due()).map(|item| item.new_bytes).sum();
    match resolver.free_bytes() {
        Some(free) if free < needed => {
            Err(Error::NoRoom { folder: resolver.path().into(), needed, free })
        }
        Some(_) | None => Ok(()),
    }
}
