//! Compares each path with what is expected and wanted, and decides what can be done about it.

use std::collections::{HashMap, HashSet};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{ancestors, as_path, join};
use rustix::fs::{FileType, Statx};
use rustix::io::Errno;

use super::compare::{self, Likeness};
use super::items::{Item, Items, Supply, moves};
use super::{Step, Want, Wants, writers};
use crate::attributes::Attributes;
use crate::entry::{alike, file, folder};
use crate::fresh::{draft_path, is_draft, parked_name};
use crate::place::{Access, Ground, HIDDEN, Place, names_in};
use crate::store::{Stored, room_of};
use crate::{Content, Entry, Error, Kind};

/// The mode of a folder that no want describes, before the umask.
const PLAIN_FOLDER: u32 = 0o040_755;

struct Survey<'a> {
    ground: &'a Ground,
    wants: &'a Wants,
    access: Access,
    /// The wanted contents that only a file in the folder can supply.
    scarce: HashSet<Likeness>,
    /// Whether a file that the store has linked to can be moved back.
    can_link: bool,
}

/// What an `earlier` plan called unrestorable stays so.
pub fn survey<'a>(
    ground: &'a Ground,
    wants: &'a Wants,
    access: Access,
    earlier: &[Step],
) -> Result<Items<'a>, Error> {
    let scarce = wants
        .values()
        .filter_map(|want| file(want.wanted).filter(|_| want.source.is_none()))
        .filter(|wanted| !ground.shared.store.has(wanted))
        .map(|wanted| Likeness::of(&wanted))
        .collect();
    let survey =
        Survey { ground, wants, access, scarce, can_link: ground.linkable_device().is_some() };
    let mut items = Items::new();
    for (path, want) in wants {
        let item = survey.item(path, want)?;
        if item.is_due() && item.want.wanted.is_some() && item.found.is_none() {
            survey.add_folders_above(path, &mut items)?;
        }
        items.insert(path, item);
    }
    for step in earlier.iter().filter(|step| step.unrestorable) {
        items
            .get_mut(step.path.as_os_str().as_bytes())
            .into_iter()
            .for_each(|item| item.is_held = true);
    }
    survey.hold_occupied_folders(&mut items);
    loop {
        survey.assign_moves(&mut items);
        if !spread_holds(&mut items) && !super::room::hold_unkeepable(ground, &mut items, access) {
            break;
        }
    }
    settle_needless_folders(&mut items);
    // Only the session's own sandbox can have the files of its stage open.
    if !ground.is_overlay() {
        note_writers(&mut items);
    }
    super::room::check_disk(ground, &items)?;
    // A map that is built at once takes half the room.
    Ok(items.into_iter().collect())
}

pub fn steps(items: &Items) -> Vec<Step> {
    let step = |(path, item): (&&[u8], &Item)| {
        let kind = match (file(item.found), file(item.want.wanted)) {
            (Some(_), Some(_)) => Kind::Modified,
            (None, Some(_)) => Kind::Created,
            (Some(_), None) => Kind::Deleted,
            (None, None) if item.conflict.is_none() && !item.is_held => return None,
            (None, None) if item.want.wanted.is_none() => Kind::Deleted,
            (None, None) if item.found.is_none() => Kind::Created,
            (None, None) => Kind::Modified,
        };
        let conflict = item.writer.map(writers::conflict).or(item.conflict.map(str::to_owned));
        Some(Step { path: as_path(path).into(), kind, conflict, unrestorable: item.is_held })
    };
    items.iter().filter(|(_, item)| !item.is_settled).filter_map(step).collect()
}

impl<'a> Survey<'a> {
    fn item(&self, path: &[u8], want: &'a Want) -> Result<Item<'a>, Error> {
        let (expected, wanted) = (want.expected, want.wanted);
        let mut item = Item {
            want,
            found: None,
            supply: None,
            is_settled: false,
            is_held: want.is_blocked,
            is_implied: false,
            has_changed: false,
            has_draft: false,
            new_bytes: 0,
            conflict: want.conflict,
            writer: None,
        };
        let is_secret = |side: &Entry| {
            side.is_secret() || self.ground.hidden.secrets.contains(as_path(path), side.is_folder())
        };
        if want.is_blocked {
            return Ok(item);
        } else if expected.iter().chain(&wanted).any(is_secret) {
            return Ok(Item { is_held: true, conflict: None, ..item });
        }
        match self.ground.find(path, self.access) {
            Ok(Some((place, status))) => self.judge(&mut item, want, &place, &status),
            Ok(None) => {
                item.is_settled = wanted.is_none();
                // A scarce file may have been moved back already.
                if file(wanted).is_some()
                    && file(expected).is_some_and(|was| !self.scarce.contains(&Likeness::of(&was)))
                {
                    item.object("It has been deleted since.");
                }
            }
            Err(HIDDEN) => item.is_held = true,
            // The run will open the folder and look.
            Err(Errno::ACCESS) if self.is_expected_closed(path) => item.found = expected,
            Err(Errno::ACCESS) => item.block("A folder above it can no longer be entered."),
            Err(errno) => return Err(self.ground.failure("read", path, errno.into())),
        }
        let needs_name = item.supply.is_none() && file(item.found).or(file(wanted)).is_some();
        if item.is_due() && needs_name && self.ground.is_read_only_at(path) {
            item.block("Its folder cannot be written.");
        }
        if let Some(wanted) = file(wanted) {
            item.has_draft =
                matches!(self.ground.find(&draft_path(path), self.access), Ok(Some(_)));
            if item.is_due() && item.supply.is_none() {
                (item.supply, item.new_bytes) =
                    self.supply(path, want, &wanted).map_or((None, 0), |it| (Some(it.0), it.1));
                item.is_held = item.supply.is_none() && want.source.is_some();
            }
        }
        Ok(item)
    }

    fn judge(&self, item: &mut Item, want: &Want, place: &Place, status: &Statx) {
        let found = *item.found.insert(Entry::new(status));
        let was_folder = want.expected.is_some_and(|expected| expected.is_folder());
        match (found.file_type(), want.wanted) {
            (FileType::Directory, None) => item.is_settled = !was_folder,
            (FileType::Directory, Some(wanted)) if wanted.is_folder() => {
                item.is_settled =
                    found.mode == wanted.mode && !lacks_attributes(want, place, status);
                // An interrupted restore may have left the owner's bits on.
                let is_near = |entry: Entry| entry.mode | 0o700 == found.mode | 0o700;
                item.has_changed =
                    was_folder && !want.expected.is_some_and(is_near) && !is_near(wanted);
            }
            (FileType::Directory, Some(_)) if was_folder => {}
            (FileType::Directory, Some(_)) => item.object("A folder is in the way."),
            (_, None) if was_folder => item.is_settled = true,
            (FileType::RegularFile | FileType::Symlink, _) => {
                self.judge_file(item, want, place, status);
            }
            (FileType::Fifo | FileType::Socket, Some(_)) => {
                item.object("A FIFO or a socket is in the way.")
            }
            _ => item.block("A FIFO, socket or device is in the way."),
        }
    }

    fn judge_file(&self, item: &mut Item, want: &Want, place: &Place, status: &Statx) {
        let (expected, mut is_half_moved) = (file(want.expected), false);
        if let Some(wanted) = file(want.wanted) {
            let is_expected_alike =
                expected.is_some_and(|expected| Likeness::of(&expected) == Likeness::of(&wanted));
            let is_only_copy = |was: Entry| {
                self.scarce.contains(&Likeness::of(&was))
                    && compare::holds(self.ground, place, status, &was)
            };
            let has_contents = match &want.source {
                // It has to move on, even if its bytes happen to be the wanted ones.
                _ if !is_expected_alike && expected.is_some_and(is_only_copy) => false,
                Some(source) if wanted.content == Content::Unknown => {
                    compare::equals_source(place, source).unwrap_or(false)
                }
                Some(_) | None => compare::holds(self.ground, place, status, &wanted),
            };
            if has_contents && lacks_attributes(want, place, status) {
                item.supply = Some(Supply::Itself);
                return;
            } else if has_contents && compare::has_mode(status, &wanted) {
                // If only `ctime` told of the change, nothing shows that the bytes are the earlier ones.
                item.is_held = is_expected_alike
                    && want.source.is_none()
                    && matches!(wanted.content, Content::Unknown | Content::Stamped(_))
                    && !self.ground.shared.store.has(&wanted)
                    && expected
                        .is_some_and(|it| it.mode == wanted.mode && it.content == Content::Unknown);
                item.is_settled = !item.is_held;
                return;
            }
            if has_contents && want.source.is_none() && self.scarce.contains(&Likeness::of(&wanted))
            {
                (item.supply, is_half_moved) = (Some(Supply::Itself), !is_expected_alike);
            }
        }
        if is_half_moved
            || expected.is_some_and(|was| compare::matches(self.ground, place, status, &was))
        {
            return;
        }
        item.object(match (expected, want.wanted) {
            (Some(_), _) => "It has changed since.",
            (None, Some(wanted)) if wanted.is_folder() => "It is in the way of a folder.",
            (None, _) => "It has been created since.",
        });
    }

    /// Verified contents from anywhere but another want's path, and the room that a copy takes.
    fn supply(&self, path: &[u8], want: &'a Want, wanted: &Entry) -> Option<(Supply<'a>, u64)> {
        if let Some(source) = &want.source {
            let (place, status, _loan) = Place::source(source).ok()?;
            let is_right = if wanted.content == Content::Unknown {
                (beneath::file_type(&status), status.stx_size) == (wanted.file_type(), wanted.size)
            } else {
                compare::holds(self.ground, &place, &status, wanted)
            };
            return is_right.then(|| {
                (
                    Supply::Source(source, Likeness::by_status(&Entry::new(&status)).into()),
                    room_of(&status),
                )
            });
        }
        // A parked file comes first, or it would stay behind once the store has its contents again.
        let name = parked_name(path);
        let mut parked = ancestors(path).chain([&b""[..]]).map(|folder| join(folder, &name));
        let store = &self.ground.shared.store;
        if let Some(parked) = parked.find(|parked| self.holds(parked, wanted)) {
            return Some((Supply::Parked(parked), 0));
        } else if store.link_of(wanted).is_some() && self.can_link {
            return Some((Supply::Store, 0));
        }
        match store.get(wanted) {
            Some(Stored::Bytes(_)) => Some((Supply::Store, wanted.size)),
            Some(Stored::File(file)) => {
                Some((Supply::Store, room_of(&beneath::status(file, b"").ok()?)))
            }
            None => {
                let (place, status) = self.ground.find(path, self.access).ok()??;
                let is_start = matches!(wanted.content, Content::Hashed(_))
                    && compare::begins_with(&place, &status, wanted);
                is_start.then(|| (Supply::Start, wanted.size.min(room_of(&status))))
            }
        }
    }

    fn holds(&self, path: &[u8], entry: &Entry) -> bool {
        matches!(self.ground.find(path, self.access),
            Ok(Some((place, status))) if compare::resembles(self.ground, &place, &status, entry))
    }

    fn is_expected_closed(&self, path: &[u8]) -> bool {
        let mut above = ancestors(path).filter_map(|folder| self.wants.get(folder)?.expected);
        self.access == Access::Look
            && above.any(|entry| entry.is_folder() && entry.mode & 0o100 == 0)
    }

    /// Wants the folders that a missing path needs, if nobody does.
    fn add_folders_above(&self, path: &'a [u8], items: &mut Items<'a>) -> Result<(), Error> {
        static FOLDER: std::sync::LazyLock<Want> = std::sync::LazyLock::new(|| {
            Want::new(Vec::new(), None, Some(Entry::folder(PLAIN_FOLDER)))
        });
        for folder in ancestors(path) {
            if items.get(folder).is_none_or(|item| item.want.wanted.is_none()) {
                let mut item = Item { is_implied: true, ..self.item(folder, &FOLDER)? };
                item.is_settled = item.found.is_some_and(|found| found.is_folder());
                items.insert(folder, item);
            }
        }
        Ok(())
    }

    /// A folder gives way to a file only if all that it holds is to be removed.
    fn hold_occupied_folders(&self, items: &mut Items) {
        let occupied: Vec<_> = items
            .iter()
            .filter(|(path, item)| item.replaces_folder() && !self.will_be_empty(path, items))
            .map(|(path, _)| *path)
            .collect();
        for path in occupied {
            items
                .entry(path)
                .and_modify(|item| item.block("A folder with other files is in the way."));
        }
    }

    fn will_be_empty(&self, top: &[u8], items: &Items) -> bool {
        let mut folders = vec![top.to_vec()];
        while let Some(folder) = folders.pop() {
            let names = match self.ground.place(&folder, self.access) {
                Ok(place) => names_in(self.ground, &place, self.access),
                Err(errno) => Err(errno),
            };
            let names = match names {
                Err(Errno::ACCESS) if self.is_expected_closed(&join(&folder, b".")) => continue,
                Err(_) => return false,
                Ok(names) => names,
            };
            for path in names.iter().filter(|name| !is_draft(name)).map(|name| join(&folder, name))
            {
                match items.get(&path[..]) {
                    Some(Item {
                        want: Want { wanted: None, .. },
                        found: Some(found),
                        is_settled: false,
                        ..
                    }) => {
                        folders.extend(found.is_folder().then_some(path));
                    }
                    Some(_) | None => return false,
                }
            }
        }
        true
    }

    /// Finds, for each file that the store lacks, one with its contents that has to go anyway.
    fn assign_moves(&self, items: &mut Items<'a>) {
        let taken: HashSet<_> = moves(items).map(|(from, _)| from).collect();
        let mut spare = HashMap::<_, Vec<_>>::new();
        for (path, item) in items.iter().rev() {
            if let Some(expected) = file(item.want.expected).filter(|_| item.is_due())
                && !taken.contains(path)
                && !matches!(item.supply, Some(Supply::Itself))
            {
                spare.entry(Likeness::of(&expected)).or_default().push(*path);
            }
        }
        for item in items.values_mut().filter(|item| item.is_due() && item.supply.is_none()) {
            let Some(wanted) = file(item.want.wanted) else { continue };
            let mut paths = std::iter::from_fn(|| spare.get_mut(&Likeness::of(&wanted))?.pop());
            item.supply = paths
                .find(|path| self.is_expected_closed(path) || self.holds(path, &wanted))
                .map(Supply::Moved);
            item.is_held = item.supply.is_none();
            if item.is_held && item.has_changed {
                item.block("It has changed since, and its earlier contents are not kept.");
            }
        }
    }
}

/// Holds whatever depends on something that is held, and says whether there was any.
fn spread_holds(items: &mut Items) -> bool {
    // What a file has become is not removed while the file itself cannot come back.
    let lost = items.values().filter(|item| item.is_held && !item.is_settled);
    let lost: Vec<_> = lost.filter_map(|item| file(item.want.wanted)).collect();
    let identities: HashSet<_> = lost.iter().map(|entry| entry.identity).collect();
    let contents: HashSet<_> = lost
        .iter()
        .filter(|entry| matches!(entry.content, Content::Large(_)))
        .map(Likeness::of)
        .collect();
    let taken: HashSet<_> = moves(items).map(|(from, _)| from).collect();
    let is_stuck = |path: &[u8], item: &Item| {
        let is_remnant = |was: Entry| {
            (was.identity != 0 && identities.contains(&was.identity) && !was.linked)
                || contents.contains(&Likeness::of(&was))
        };
        let is_no_folder = |above: &Item| {
            file(above.want.wanted).is_some() || (above.is_held && folder(above.found).is_none())
        };
        (file(item.want.expected).is_some_and(is_remnant) && !taken.contains(path))
            || matches!(&item.supply, Some(Supply::Moved(from)) if items[from].is_held)
            || (item.want.wanted.is_some()
                && ancestors(path).filter_map(|above| items.get(above)).any(is_no_folder))
            || (item.replaces_folder()
                && below(items, path).any(|item| item.is_held && !item.is_settled))
    };
    let stuck = items.iter().filter(|(path, item)| item.is_due() && is_stuck(path, item));
    let stuck: Vec<_> = stuck.map(|(path, _)| *path).collect();
    for path in &stuck {
        items.entry(path).and_modify(|item| item.is_held = true);
    }
    !stuck.is_empty()
}

fn note_writers(items: &mut Items) {
    let writers = writers::of_all_files();
    for item in
        items.values_mut().filter(|it| it.is_due() && !matches!(it.supply, Some(Supply::Itself)))
    {
        item.writer = file(item.found).and_then(|found| writers.get(&found.identity).copied());
    }
}

fn settle_needless_folders(items: &mut Items) {
    let is_reason = |item: &Item| item.is_due() && item.want.wanted.is_some() && !item.is_implied;
    let needless: Vec<_> = items
        .iter()
        .filter(|(_, item)| item.is_implied && (item.is_due() || item.conflict.is_none()))
        .filter(|(path, _)| !below(items, path).any(is_reason))
        .map(|(path, _)| *path)
        .collect();
    for path in needless {
        items.entry(path).and_modify(|item| item.is_settled = true);
    }
}

/// Whether the want is about nothing but the owner or the extended attributes, and those are not yet as wanted.
fn lacks_attributes(want: &Want, place: &Place, status: &Statx) -> bool {
    alike(want.expected, want.wanted)
        && want
            .attributes
            .as_ref()
            .is_some_and(|it| **it != Attributes::of(&place.folder, &place.name, status))
}

fn below<'a>(items: &'a Items, folder: &[u8]) -> impl Iterator<Item = &'a Item<'a>> + use<'a> {
    // A zero is the byte after a slash.
    let (first, end) = ([folder, b"/"].concat(), [folder, b"0"].concat());
    items
        .range::<[u8], _>((Bound::Included(&first[..]), Bound::Excluded(&end[..])))
        .map(|(_, item)| item)
}
