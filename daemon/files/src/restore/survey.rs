//! Compares each path with what is expected and wanted, and decides what can be done about it.

use std::collections::{HashMap, HashSet};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{ancestors, as_path, join};
use rustix::fs::{FileType, Statx};
use rustix::io::Errno;

use super::compare::{self, ContentKey};
use super::items::{ContentSource, PlanItem, PlanItems, moves};
use super::{Goal, Goals, Step, writers};
use crate::attributes::Attributes;
use crate::file_state::{alike, file, folder};
use crate::new_file::{draft_path, is_draft, parked_name};
use crate::place::{FolderAccess, HIDDEN, NameInFolder, PathResolver};
use crate::store::{Stored, room_of};
use crate::{ChangeKind, Content, Error, FileState};

/// The mode of a folder that no goal describes, before the umask.
const PLAIN_FOLDER: u32 = 0o040_755;

struct Survey<'a> {
    resolver: &'a PathResolver,
    goals: &'a Goals,
    access: FolderAccess,
    /// The wanted contents that only a file in the folder can supply.
    unstored: HashSet<ContentKey>,
    /// Whether a file that the store has linked to can be moved back.
    can_link: bool,
}

/// What an `earlier` plan called unrestorable stays so.
pub fn survey<'a>(
    resolver: &'a PathResolver,
    goals: &'a Goals,
    access: FolderAccess,
    earlier: &[Step],
) -> Result<PlanItems<'a>, Error> {
    let unstored = goals
        .values()
        .filter_map(|goal| {
            file(goal.wanted).filter(|_| goal.source.is_none() && goal.bytes.is_none())
        })
        .filter(|wanted| !resolver.shared.store.has(wanted))
        .map(|wanted| ContentKey::of(&wanted))
        .collect();
    let can_link = resolver.linkable_device().is_some();
    let survey = Survey { resolver, goals, access, unstored, can_link };
    let mut items = PlanItems::new();
    for (path, goal) in goals {
        let item = survey.item(path, goal)?;
        if item.is_due() && item.goal.wanted.is_some() && item.found.is_none() {
            survey.add_folders_above(path, &mut items)?;
        }
        items.insert(path, item);
    }
    for step in earlier.iter().filter(|step| step.unrestorable) {
        if let Some(item) = items.get_mut(step.path.as_os_str().as_bytes()) {
            item.is_blocked = true;
        }
    }
    survey.block_occupied_folders(&mut items);
    loop {
        survey.assign_moves(&mut items);
        if !spread_blocks(&mut items)
            && !super::room::block_unkeepable(resolver, &mut items, access)
        {
            break;
        }
    }
    settle_needless_folders(&mut items);
    // Only the session's own sandbox can have the files of its stage open.
    if !resolver.is_overlay() {
        note_writers(&mut items);
    }
    super::room::check_disk(resolver, &items)?;
    // A map that is built at once takes half the room.
    Ok(items.into_iter().collect())
}

pub fn steps(items: &PlanItems) -> Vec<Step> {
    let step = |(path, item): (&&[u8], &PlanItem)| {
        let kind = match (file(item.found), file(item.goal.wanted)) {
            (Some(_), Some(_)) => ChangeKind::Modified,
            (None, Some(_)) => ChangeKind::Created,
            (Some(_), None) => ChangeKind::Deleted,
            (None, None) if item.conflict.is_none() && !item.is_blocked => return None,
            (None, None) if item.goal.wanted.is_none() => ChangeKind::Deleted,
            (None, None) if item.found.is_none() => ChangeKind::Created,
            (None, None) => ChangeKind::Modified,
        };
        let conflict = item.writer.map(writers::conflict).or(item.conflict.map(str::to_owned));
        Some(Step {
            path: as_path(path).into(),
            kind,
            conflict,
            unrestorable: item.is_blocked,
            is_merged: item.goal.bytes.is_some(),
            hunks: String::new(),
        })
    };
    items.iter().filter(|(_, item)| !item.is_settled).filter_map(step).collect()
}

impl<'a> Survey<'a> {
    fn item(&self, path: &[u8], goal: &'a Goal) -> Result<PlanItem<'a>, Error> {
        let (expected, wanted) = (goal.expected, goal.wanted);
        let mut item = PlanItem {
            goal,
            found: None,
            supply: None,
            is_settled: false,
            is_blocked: goal.is_blocked,
            is_implied: false,
            has_changed: false,
            has_draft: false,
            new_bytes: 0,
            conflict: goal.conflict,
            writer: None,
        };
        let is_secret = |side: &FileState| {
            side.is_secret()
                || self.resolver.hidden.secrets.contains(as_path(path), side.is_folder())
        };
        if goal.is_blocked {
            return Ok(item);
        } else if expected.iter().chain(&wanted).any(is_secret) {
            return Ok(PlanItem { is_blocked: true, conflict: None, ..item });
        }
        match self.resolver.find(path, self.access) {
            Ok(Some((place, status))) => self.judge(&mut item, goal, &place, &status),
            Ok(None) => {
                item.is_settled = wanted.is_none();
                // A file that the store lacks may have been moved back already.
                if file(wanted).is_some()
                    && file(expected)
                        .is_some_and(|was| !self.unstored.contains(&ContentKey::of(&was)))
                {
                    item.add_conflict("It has been deleted since.");
                }
            }
            Err(HIDDEN) => item.is_blocked = true,
            // The run will open the folder and look.
            Err(Errno::ACCESS) if self.is_expected_closed(path) => item.found = expected,
            Err(Errno::ACCESS) => item.block("A folder above it can no longer be entered."),
            Err(errno) => return Err(self.resolver.failure("read", path, errno.into())),
        }
        let needs_name = item.supply.is_none() && file(item.found).or(file(wanted)).is_some();
        if item.is_due() && needs_name && self.resolver.is_read_only_at(path) {
            item.block("Its folder cannot be written.");
        }
        if let Some(wanted) = file(wanted) {
            item.has_draft =
                matches!(self.resolver.find(&draft_path(path), self.access), Ok(Some(_)));
            if item.is_due() && item.supply.is_none() {
                (item.supply, item.new_bytes) =
                    self.supply(path, goal, &wanted).map_or((None, 0), |it| (Some(it.0), it.1));
                item.is_blocked = item.supply.is_none() && goal.source.is_some();
            }
        }
        Ok(item)
    }

    fn judge(&self, item: &mut PlanItem, goal: &Goal, place: &NameInFolder, status: &Statx) {
        let found = *item.found.insert(FileState::new(status));
        let was_folder = goal.expected.is_some_and(|expected| expected.is_folder());
        match (found.file_type(), goal.wanted) {
            (FileType::Directory, None) => item.is_settled = !was_folder,
            (FileType::Directory, Some(wanted)) if wanted.is_folder() => {
                item.is_settled =
                    found.mode == wanted.mode && !lacks_attributes(goal, place, status);
                // An interrupted restore may have left the owner's bits on.
                let is_near = |entry: FileState| entry.mode | 0o700 == found.mode | 0o700;
                item.has_changed =
                    was_folder && !goal.expected.is_some_and(is_near) && !is_near(wanted);
            }
            (FileType::Directory, Some(_)) if was_folder => {}
            (FileType::Directory, Some(_)) => item.add_conflict("A folder is in the way."),
            (_, None) if was_folder => item.is_settled = true,
            (FileType::RegularFile | FileType::Symlink, _) => {
                self.judge_file(item, goal, place, status);
            }
            (FileType::Fifo | FileType::Socket, Some(_)) => {
                item.add_conflict("A FIFO or a socket is in the way.")
            }
            _ => item.block("A FIFO, socket or device is in the way."),
        }
    }

    fn judge_file(&self, item: &mut PlanItem, goal: &Goal, place: &NameInFolder, status: &Statx) {
        let (expected, mut is_half_moved) = (file(goal.expected), false);
        if let Some(wanted) = file(goal.wanted) {
            let is_expected_alike = expected
                .is_some_and(|expected| ContentKey::of(&expected) == ContentKey::of(&wanted));
            let is_only_copy = |was: FileState| {
                self.unstored.contains(&ContentKey::of(&was))
                    && self.resolver.holds(place, status, &was)
            };
            let has_contents = match &goal.source {
                // It has to move on, even if its bytes happen to be the wanted ones.
                _ if !is_expected_alike && expected.is_some_and(is_only_copy) => false,
                Some(source) if wanted.content == Content::Unknown => {
                    compare::equals_source(place, source).unwrap_or(false)
                }
                Some(_) | None => self.resolver.holds(place, status, &wanted),
            };
            if has_contents && lacks_attributes(goal, place, status) {
                item.supply = Some(ContentSource::Itself);
                return;
            } else if has_contents && compare::has_mode(status, &wanted) {
                // If only `ctime` told of the change, nothing shows that the bytes are the earlier ones.
                item.is_blocked = is_expected_alike
                    && goal.source.is_none()
                    && matches!(wanted.content, Content::Unknown | Content::Stamped(_))
                    && !self.resolver.shared.store.has(&wanted)
                    && expected
                        .is_some_and(|it| it.mode == wanted.mode && it.content == Content::Unknown);
                item.is_settled = !item.is_blocked;
                return;
            }
            if has_contents
                && goal.source.is_none()
                && self.unstored.contains(&ContentKey::of(&wanted))
            {
                (item.supply, is_half_moved) = (Some(ContentSource::Itself), !is_expected_alike);
            }
        }
        if is_half_moved || expected.is_some_and(|was| self.resolver.matches(place, status, &was)) {
            return;
        }
        item.add_conflict(match (expected, goal.wanted) {
            (Some(_), _) => "It has changed since.",
            (None, Some(wanted)) if wanted.is_folder() => "It is in the way of a folder.",
            (None, _) => "It has been created since.",
        });
    }

    /// Verified contents from anywhere but another goal's path, and the room that a copy takes.
    fn supply(
        &self,
        path: &[u8],
        goal: &'a Goal,
        wanted: &FileState,
    ) -> Option<(ContentSource<'a>, u64)> {
        if let Some(bytes) = &goal.bytes {
            return Some((ContentSource::Bytes(bytes), wanted.size));
        } else if let Some(source) = &goal.source {
            let (place, status, _override) = NameInFolder::source(source).ok()?;
            let is_right = if wanted.content == Content::Unknown {
                (beneath::file_type(&status), status.stx_size) == (wanted.file_type(), wanted.size)
            } else {
                self.resolver.holds(&place, &status, wanted)
            };
            let verified = ContentKey::by_status(&FileState::new(&status)).into();
            return is_right.then(|| (ContentSource::Source(source, verified), room_of(&status)));
        }
        // A parked file comes first, or it would stay behind once the store has its contents again.
        let name = parked_name(path);
        let mut parked = ancestors(path).chain([&b""[..]]).map(|folder| join(folder, &name));
        let store = &self.resolver.shared.store;
        if let Some(parked) = parked.find(|parked| self.holds(parked, wanted)) {
            return Some((ContentSource::Parked(parked), 0));
        } else if store.link_of(wanted).is_some() && self.can_link {
            return Some((ContentSource::Store, 0));
        }
        match store.get(wanted) {
            Some(Stored::Bytes(_)) => Some((ContentSource::Store, wanted.size)),
            Some(Stored::File(file)) => {
                Some((ContentSource::Store, room_of(&beneath::status(file, b"").ok()?)))
            }
            None => {
                let (place, status) = self.resolver.find(path, self.access).ok()??;
                let is_start = matches!(wanted.content, Content::Hashed(_))
                    && compare::begins_with(&place, &status, wanted);
                is_start.then(|| (ContentSource::Start, wanted.size.min(room_of(&status))))
            }
        }
    }

    fn holds(&self, path: &[u8], entry: &FileState) -> bool {
        matches!(self.resolver.find(path, self.access),
            Ok(Some((place, status))) if self.resolver.resembles(&place, &status, entry))
    }

    fn is_expected_closed(&self, path: &[u8]) -> bool {
        let mut above = ancestors(path).filter_map(|folder| self.goals.get(folder)?.expected);
        self.access == FolderAccess::Look
            && above.any(|entry| entry.is_folder() && entry.mode & 0o100 == 0)
    }

    /// Adds the folders that a missing path needs, unless a goal has them.
    fn add_folders_above(&self, path: &'a [u8], items: &mut PlanItems<'a>) -> Result<(), Error> {
        static FOLDER: std::sync::LazyLock<Goal> = std::sync::LazyLock::new(|| {
            Goal::new(Vec::new(), None, Some(FileState::folder(PLAIN_FOLDER)))
        });
        for folder in ancestors(path) {
            if items.get(folder).is_none_or(|item| item.goal.wanted.is_none()) {
                let mut item = PlanItem { is_implied: true, ..self.item(folder, &FOLDER)? };
                item.is_settled = item.found.is_some_and(|found| found.is_folder());
                items.insert(folder, item);
            }
        }
        Ok(())
    }

    /// A folder gives way to a file only if all that it holds is to be removed.
    fn block_occupied_folders(&self, items: &mut PlanItems) {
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

    fn will_be_empty(&self, top: &[u8], items: &PlanItems) -> bool {
        let mut folders = vec![top.to_vec()];
        while let Some(folder) = folders.pop() {
            let place = self.resolver.place(&folder, self.access);
            let names = match place.and_then(|place| self.resolver.names_in(&place, self.access)) {
                Err(Errno::ACCESS) if self.is_expected_closed(&join(&folder, b".")) => continue,
                Err(_) => return false,
                Ok(names) => names,
            };
            for path in names.iter().filter(|name| !is_draft(name)).map(|name| join(&folder, name))
            {
                let removed =
                    items.get(&path[..]).filter(|it| it.goal.wanted.is_none() && !it.is_settled);
                let Some(found) = removed.and_then(|item| item.found) else { return false };
                folders.extend(found.is_folder().then_some(path));
            }
        }
        true
    }

    /// Finds, for each file that the store lacks, one with its contents that has to go anyway.
    fn assign_moves(&self, items: &mut PlanItems<'a>) {
        let taken: HashSet<_> = moves(items).map(|(from, _)| from).collect();
        let mut spare = HashMap::<_, Vec<_>>::new();
        for (path, item) in items.iter().rev() {
            if let Some(expected) = file(item.goal.expected).filter(|_| item.is_due())
                && !taken.contains(path)
                && !matches!(item.supply, Some(ContentSource::Itself))
            {
                spare.entry(ContentKey::of(&expected)).or_default().push(*path);
            }
        }
        for item in items.values_mut().filter(|item| item.is_due() && item.supply.is_none()) {
            let Some(wanted) = file(item.goal.wanted) else { continue };
            let mut paths = std::iter::from_fn(|| spare.get_mut(&ContentKey::of(&wanted))?.pop());
            item.supply = paths
                .find(|path| self.is_expected_closed(path) || self.holds(path, &wanted))
                .map(ContentSource::Moved);
            item.is_blocked = item.supply.is_none();
            if item.is_blocked && item.has_changed {
                item.block("It has changed since, and its earlier contents are not kept.");
            }
        }
    }
}

/// Blocks each item that depends on a blocked one, and says whether there was any.
fn spread_blocks(items: &mut PlanItems) -> bool {
    // What a file has become is not removed while the file itself cannot come back.
    let lost = items.values().filter(|item| item.is_blocked && !item.is_settled);
    let lost: Vec<_> = lost.filter_map(|item| file(item.goal.wanted)).collect();
    let identities: HashSet<_> = lost.iter().map(|entry| entry.identity).collect();
    let large = lost.iter().filter(|entry| matches!(entry.content, Content::Large(_)));
    let contents: HashSet<_> = large.map(ContentKey::of).collect();
    let taken: HashSet<_> = moves(items).map(|(from, _)| from).collect();
    let is_stuck = |path: &[u8], item: &PlanItem| {
        let is_remnant = |was: FileState| {
            (was.identity != 0 && identities.contains(&was.identity) && !was.linked)
                || contents.contains(&ContentKey::of(&was))
        };
        let is_no_folder = |above: &PlanItem| {
            file(above.goal.wanted).is_some() || (above.is_blocked && folder(above.found).is_none())
        };
        (file(item.goal.expected).is_some_and(is_remnant) && !taken.contains(path))
            || matches!(&item.supply, Some(ContentSource::Moved(from)) if items[from].is_blocked)
            || (item.goal.wanted.is_some()
                && ancestors(path).filter_map(|above| items.get(above)).any(is_no_folder))
            || (item.replaces_folder()
                && below(items, path).any(|item| item.is_blocked && !item.is_settled))
    };
    let stuck = items.iter().filter(|(path, item)| item.is_due() && is_stuck(path, item));
    let stuck: Vec<_> = stuck.map(|(path, _)| *path).collect();
    for path in &stuck {
        items.entry(path).and_modify(|item| item.is_blocked = true);
    }
    !stuck.is_empty()
}

fn note_writers(items: &mut PlanItems) {
    let writers = writers::of_all_files();
    for item in items
        .values_mut()
        .filter(|it| it.is_due() && !matches!(it.supply, Some(ContentSource::Itself)))
    {
        item.writer = file(item.found).and_then(|found| writers.get(&found.identity).copied());
    }
}

fn settle_needless_folders(items: &mut PlanItems) {
    let is_reason =
        |item: &PlanItem| item.is_due() && item.goal.wanted.is_some() && !item.is_implied;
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

/// Whether the goal is about nothing but the owner or the extended attributes, and those are not yet as wanted.
fn lacks_attributes(goal: &Goal, place: &NameInFolder, status: &Statx) -> bool {
    alike(goal.expected, goal.wanted)
        && goal.attributes.as_deref().is_some_and(|it| *it != Attributes::of(place, status))
}

fn below<'a>(
    items: &'a PlanItems,
    folder: &[u8],
) -> impl Iterator<Item = &'a PlanItem<'a>> + use<'a> {
    // A zero is the byte after a slash.
    let (first, end) = ([folder, b"/"].concat(), [folder, b"0"].concat());
    items
        .range::<[u8], _>((Bound::Included(&first[..]), Bound::Excluded(&end[..])))
        .map(|(_, item)| item)
}
