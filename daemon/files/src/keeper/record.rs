//! What a keeper does before and after a change.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{as_path, join, split};
use rustix::fs::{FileType, Statx};
use rustix::io::{Errno, Result};

use super::links::Links;
use super::touch::{Origin, Touch, Touches, Writers, differ, entry_of};
use super::{Inner, Intent, Verdict, Writer};
use crate::areas::Areas;
use crate::attributes::Attributes;
use crate::class::Class;
use crate::entry::Stamp;
use crate::fresh::is_draft;
use crate::place::{Access, Place, names_in};
use crate::store::log::{self, FirstTouch, Log};
use crate::store::{Kept, Method, Unkept};
use crate::{Content, Entry, Error, Notice, Shared};

/// A removed file that needs no diff is kept by a link from this size on. Smaller ones are denser in a pack.
const LINK_BYTES: u64 = 16 << 10;
/// Moved files are not destroyed. So much of them is stored all the same, for diffs.
const MOVED_BYTES: u64 = 32 << 20;

/// The wait after a change, in which the steps of one save come together.
pub const SETTLE: Duration = Duration::from_millis(4);

pub struct Record {
    pub touches: Touches,
    /// The paths that have to be looked at, or reported.
    pub pending: HashMap<Vec<u8>, Pending>,
    /// Files that someone else wrote between two of the turn's own changes, by the name that an undo gives them.
    pub rescued: Vec<(Vec<u8>, FirstTouch)>,
    /// The large copies that it has made.
    pub copies: Vec<Stamp>,
    pub notices: Vec<Notice>,
    /// Absent once the recording has ended.
    pub log: Option<Log>,
    /// When the next sweep is due.
    pub due: Option<Instant>,
    /// The files that were open for writing when the turn began.
    held: HashSet<Vec<u8>>,
    links: Links,
    areas: Areas,
    /// Counts the intents.
    serial: u64,
    moved_bytes: u64,
}

pub struct Pending {
    pub reported: Option<Entry>,
    pub since: Instant,
    pub due: Instant,
}

/// What a call is expected to do, if it succeeds.
#[derive(Default)]
pub struct Affected {
    written: Vec<Vec<u8>>,
    restamped: Vec<Vec<u8>>,
    removed: Vec<Vec<u8>>,
    moves: Vec<(Vec<u8>, Vec<u8>)>,
    /// The file that the store has linked to. If it stays in the workdir, that link has to go.
    linked: Option<Stamp>,
    /// The file is first replaced by a copy, which stays even if the call then fails.
    is_copied: bool,
}

type Found = Option<(Place, Statx)>;

impl Record {
    pub fn new(
        shared: &Arc<Shared>,
        workdir: &Path,
        writer: &Writer,
        areas: Areas,
    ) -> std::result::Result<Record, Error> {
        Ok(Record {
            touches: BTreeMap::new(),
            pending: HashMap::new(),
            rescued: Vec::new(),
            copies: Vec::new(),
            notices: Vec::new(),
            log: Some(Log::create_for_turn(
                &shared.store,
                workdir,
                matches!(writer, Writer::Restore(_)),
            )?),
            due: None,
            held: match writer {
                Writer::Sandbox(keeping) => keeping
                    .held
                    .iter()
                    .map(|path| path.as_os_str().as_encoded_bytes().to_vec())
                    .collect(),
                Writer::Restore(_) => HashSet::new(),
            },
            links: Links::default(),
            areas,
            serial: 0,
            moved_bytes: 0,
        })
    }

    pub fn prepare(
        &mut self,
        keeper: &Inner,
        intent: &Intent,
        affected: &mut Affected,
    ) -> Result<Verdict> {
        self.log.as_ref().ok_or(Errno::ROFS)?;
        let _lease = keeper.ground.shared.store.lease();
        self.serial += 1;
        let verdict = match intent {
            Intent::Write(path) if path.is_empty() => Verdict::Proceed,
            Intent::Write(path) => {
                self.change_in_place(keeper, path, true, &mut affected.written)?
            }
            Intent::Attributes(path) => {
                let path = if path.is_empty() { b"." } else { &path[..] };
                self.change_in_place(keeper, path, false, &mut affected.restamped)?
            }
            Intent::Remove(path) | Intent::Replace(path) => {
                self.displace(keeper, path, affected)?;
                affected.removed.push(path.clone());
                affected.written.extend(matches!(intent, Intent::Replace(_)).then(|| path.clone()));
                Verdict::Proceed
            }
            Intent::Rename { from, to, exchange } => {
                self.rename(keeper, from, to, *exchange, affected)?;
                Verdict::Proceed
            }
            Intent::Link { from, to } => {
                if let Some((_, status)) = keeper.ground.locate(from, Access::Search)? {
                    self.links.add(&status, from);
                    self.links.add(&status, to);
                }
                self.touch(keeper, to, false)?;
                affected.written.push(to.clone());
                Verdict::Proceed
            }
        };
        affected.is_copied = verdict == Verdict::CopyFirst;
        self.flush().map(|()| verdict)
    }

    pub fn note_draft(&mut self, path: &[u8]) -> Result<()> {
        self.log.as_mut().ok_or(Errno::ROFS)?.add(&log::Record::Draft(path));
        self.flush()
    }

    /// The record is on disk before the change is, so that a crash loses neither.
    fn flush(&mut self) -> Result<()> {
        let flushed = self.log.as_mut().map_or(Ok(()), Log::flush);
        flushed.map_err(|error| self.refuse(Errno::NOSPC, &error.to_string()))
    }

    /// Says whether the sweeping thread has to be woken.
    pub fn conclude(&mut self, keeper: &Inner, affected: Affected, succeeded: bool) -> bool {
        if succeeded {
            self.apply(keeper, affected);
        } else if let Some(stamp) = affected.linked {
            keeper.ground.shared.store.unlink_kept(&stamp);
        } else if affected.is_copied {
            affected
                .written
                .iter()
                .chain(&affected.restamped)
                .for_each(|it| self.restamp(keeper, it));
        }
        let due = Instant::now() + SETTLE;
        let is_sooner = self.due.is_none_or(|known| due < known);
        if is_sooner {
            self.due = Some(due);
        }
        is_sooner
    }

    fn apply(&mut self, keeper: &Inner, affected: Affected) {
        let take = |touch: &mut Box<Touch>| {
            let closed = keeper.writer.closed();
            (
                touch.now.take(),
                std::mem::replace(&mut touch.writers, closed),
                std::mem::take(&mut touch.origin),
            )
        };
        affected.removed.iter().for_each(|path| _ = self.touches.get_mut(path).map(take));
        let moved: Vec<_> =
            affected.moves.iter().map(|(from, _)| self.touches.get_mut(from).map(take)).collect();
        for ((_, to), moved) in affected.moves.iter().zip(moved) {
            if let Some((touch, moved)) = self.touches.get_mut(to).zip(moved) {
                (touch.now, touch.writers, touch.origin) = moved;
                self.restamp(keeper, to);
            }
        }
        for path in &affected.restamped {
            self.touches.get_mut(path).into_iter().for_each(|touch| touch.set_attributes = true);
            self.restamp(keeper, path);
        }
        for path in &affected.written {
            if let Some(touch) = self.touches.get_mut(path) {
                (touch.writers, touch.origin) = (Writers::Open, Origin::Written);
            }
        }
    }

    pub fn note_contents(&mut self, keeper: &Inner, path: &[u8], like: &Entry) {
        if let Some(touch) = self.touches.get_mut(path)
            && let Ok(Some((_, status))) = keeper.ground.locate(path, Access::Search)
            && let Some(now) =
                entry_of(&status).filter(|it| (it.size, it.mtime) == (like.size, like.mtime))
        {
            self.serial += 1;
            touch.now = Some(Entry { content: like.content, ..now });
            (touch.origin, touch.serial) = (Origin::Exempt, self.serial);
        }
    }

    /// Takes a path's new status after a change that has left its contents alone.
    fn restamp(&mut self, keeper: &Inner, path: &[u8]) {
        let Some(touch) = self.touches.get_mut(path) else { return };
        if touch.writers != Writers::Closed && touch.origin == Origin::Written {
            return;
        }
        match (keeper.ground.locate(path, Access::Search), touch.now) {
            (Ok(Some((_, status))), Some(old))
                if old.is_folder() || old.size == status.stx_size =>
            {
                touch.now = entry_of(&status).map(|new| Entry { content: old.content, ..new });
            }
            _ => touch.writers = Writers::Open,
        }
    }

    /// Readies a file for a change that reaches it under all its names.
    fn change_in_place(
        &mut self,
        keeper: &Inner,
        path: &[u8],
        writes: bool,
        paths: &mut Vec<Vec<u8>>,
    ) -> Result<Verdict> {
        let found = self.touch(keeper, path, false)?;
        paths.push(path.to_vec());
        let Some((place, status)) = found else { return Ok(Verdict::Proceed) };
        if writes {
            self.keep(keeper, path, &place, &status, Method::Copy)?;
            self.touches
                .get_mut(path)
                .into_iter()
                .for_each(|it| it.note_writers(keeper, path, &place));
        }
        if status.stx_nlink == 1 || beneath::file_type(&status) != FileType::RegularFile {
            return Ok(Verdict::Proceed);
        }
        let may_search = self.touches[path].first.area_as_file().class != Class::Generated;
        let Some(names) = self.links.all_names(&keeper.ground, path, &status, may_search) else {
            return self.note_draft(path).map(|()| Verdict::CopyFirst);
        };
        for name in names.into_iter().filter(|name| name != path) {
            if let Some((place, status)) = self.touch(keeper, &name, false)?.filter(|_| writes) {
                self.keep(keeper, &name, &place, &status, Method::Copy)?;
            }
            paths.push(name);
        }
        Ok(Verdict::Proceed)
    }

    /// Keeps the file that is about to lose its name.
    fn displace(&mut self, keeper: &Inner, path: &[u8], affected: &mut Affected) -> Result<()> {
        let Some((place, status)) = self.touch(keeper, path, false)? else { return Ok(()) };
        let needs_diff = self.touches[path].first.area_as_file().is_ordinary()
            && status.stx_size <= keeper.ground.shared.limits.file_bytes.into();
        let method = match status.stx_size {
            // It could still be written through its other names.
            _ if status.stx_nlink > 1 => Method::Copy,
            LINK_BYTES.. if !needs_diff => Method::LinkOrCopy,
            _ => Method::CopyOrLink,
        };
        affected.linked = self.keep(keeper, path, &place, &status, method)?;
        Ok(())
    }

    fn rename(
        &mut self,
        keeper: &Inner,
        from: &[u8],
        to: &[u8],
        exchange: bool,
        affected: &mut Affected,
    ) -> Result<()> {
        // A restore removes a draft without keeping it, and a move has not kept the file either.
        if is_draft(split(to).1) || (exchange && is_draft(split(from).1)) {
            return Err(Errno::PERM);
        }
        let source = self.touch(keeper, from, false)?;
        let target = self.touch(keeper, to, false)?;
        let identity =
            |found: &Found| found.as_ref().map(|(_, status)| Entry::new(status).identity);
        // The kernel does nothing for two names of one file, and refuses to move a folder into itself.
        if identity(&source) == identity(&target) || as_path(to).starts_with(as_path(from)) {
            return Ok(());
        }
        drop((source, target));
        if exchange {
            self.follow(keeper, to, from, affected)?;
        } else {
            self.displace(keeper, to, affected)?;
        }
        self.follow(keeper, from, to, affected)
    }

    /// Touches all that a rename moves, at both ends.
    fn follow(
        &mut self,
        keeper: &Inner,
        from: &[u8],
        to: &[u8],
        affected: &mut Affected,
    ) -> Result<()> {
        let carried = self.touches[from].first.area_as_file().class != Class::Generated;
        let mut waiting = vec![(from.to_vec(), to.to_vec())];
        while let Some((from, to)) = waiting.pop() {
            let found = self.touch(keeper, &from, carried)?;
            self.touch(keeper, &to, carried)?;
            match found {
                Some((place, status)) if beneath::file_type(&status) == FileType::Directory => {
                    // The agent cannot reach into a folder that its user may not list, either.
                    let names =
                        names_in(&keeper.ground, &place, Access::Search).unwrap_or_default();
                    let inner = names.iter().map(|name| (join(&from, name), join(&to, name)));
                    waiting.extend(inner.filter(|(from, _)| !keeper.ground.hidden.has_path(from)));
                }
                Some((place, status)) => self.note_moved(keeper, &from, &to, &place, &status),
                None => {}
            }
            affected.moves.push((from, to));
        }
        Ok(())
    }

    fn note_moved(
        &mut self,
        keeper: &Inner,
        from: &[u8],
        to: &[u8],
        place: &Place,
        status: &Statx,
    ) {
        if status.stx_nlink > 1 {
            self.links.add(status, to);
        }
        let (shared, touch) = (&keeper.ground.shared, &self.touches[from]);
        let is_listed =
            [touch, &self.touches[to]].iter().any(|it| it.first.area_as_file().is_ordinary());
        let may_store = touch.origin == Origin::Precious
            || touch.first.area_as_file().class == Class::Generated;
        if let Some(entry) = touch.now.filter(|_| is_listed && may_store)
            && entry.size <= shared.limits.file_bytes.into()
            && self.moved_bytes < MOVED_BYTES
        {
            self.moved_bytes += entry.size;
            _ = shared.store.keep(place, &entry, Method::CopyIfRoomy);
        }
    }

    /// Stores a path's contents if they are precious. Gives their stamp if that was done by a link.
    fn keep(
        &mut self,
        keeper: &Inner,
        path: &[u8],
        place: &Place,
        status: &Statx,
        method: Method,
    ) -> Result<Option<Stamp>> {
        let touch = &self.touches[path];
        let Some(entry @ Entry { content: Content::Stamped(stamp), .. }) =
            touch.now.filter(|_| touch.origin == Origin::Precious)
        else {
            return Ok(None);
        };
        let (errno, why) = match keeper.ground.shared.store.keep(place, &entry, method) {
            Ok(Kept::Linked) => return Ok(Some(stamp)),
            Ok(Kept::Copied) => {
                self.copies.push(stamp);
                return Ok(None);
            }
            Ok(Kept::Packed | Kept::Already) => return Ok(None),
            Err(Unkept::NoRoom) => (
                Errno::NOSPC,
                format!(
                    "the store has no room for its {} bytes; free space or raise files.max_store_mb",
                    status.stx_size
                ),
            ),
            Err(Unkept::Failed(cause)) => {
                (Errno::from_io_error(&cause).unwrap_or(Errno::IO), cause.to_string())
            }
        };
        Err(self.refuse(errno, &format!("{:?} cannot be kept for undo: {why}", as_path(path))))
    }

    fn refuse(&mut self, errno: Errno, why: &str) -> Errno {
        let message = format!(
            "A change was refused, because {why}. `--no-undo GLOB` lets files be changed without being kept."
        );
        self.notices = vec![Notice { code: "not_kept", message }];
        errno
    }

    /// Notes that a path is about to change, and gives what is there.
    fn touch(&mut self, keeper: &Inner, path: &[u8], carried: bool) -> Result<Found> {
        let found = keeper.ground.locate(path, Access::Search)?;
        let current = found.as_ref().and_then(|(_, status)| entry_of(status));
        let mut touch = match self.touches.remove(path) {
            None if self.touches.len() >= 2 * keeper.ground.shared.limits.max_files => {
                return Err(self.refuse(
                    Errno::NOSPC,
                    "the turn has touched twice as many names as files.max_files allows",
                ));
            }
            None => self.first_touch(keeper, path, &found, carried).into(),
            Some(touch) if touch.writers == Writers::Closed && differ(touch.now, current) => {
                self.after_outsider(keeper, path, *touch, &found).into()
            }
            Some(mut touch) => {
                touch.update(current);
                touch.first.carried |= carried;
                touch
            }
        };
        touch.serial = self.serial;
        let now = Instant::now();
        match self.pending.get_mut(path) {
            Some(pending) => pending.due = pending.due.min(now),
            None => {
                _ = self
                    .pending
                    .insert(path.to_vec(), Pending { reported: touch.now, since: now, due: now })
            }
        }
        self.touches.insert(path.to_vec(), touch);
        Ok(found)
    }

    fn first_touch(&mut self, keeper: &Inner, path: &[u8], found: &Found, carried: bool) -> Touch {
        let mut before = found.as_ref().and_then(|(_, status)| entry_of(status));
        let is_folder = before.is_some_and(|entry| entry.is_folder());
        let areas = self.areas.of(path, is_folder);
        let mut origin = Origin::Written;
        if let Some(entry) = before.as_mut().filter(|_| !is_folder) {
            let is_exempt = matches!(&keeper.writer, Writer::Sandbox(keeping)
                if areas[0].class == Class::Generated || keeping.exempt.contains(as_path(path), false));
            (entry.content, origin) = match keeper.ground.hidden.secrets.has_file(path) {
                true => (Content::Hidden, Origin::Exempt),
                false if is_exempt => (Content::Stamped(entry.stamp()), Origin::Exempt),
                false if self.held.contains(path) => {
                    (stamp_held(entry, keeper.ground.shared.limits.file_bytes), Origin::Precious)
                }
                false => (Content::Stamped(entry.stamp()), Origin::Precious),
            };
        }
        let attributes = found.as_ref().filter(|_| origin != Origin::Exempt);
        let attributes = attributes
            .map(|(place, status)| Attributes::of(&place.folder, &place.name, status).into());
        let first = FirstTouch { before, attributes, areas, carried };
        self.log.iter_mut().for_each(|log| log.add(&log::Record::Touch(path, first.clone())));
        Touch { first, now: before, writers: keeper.writer.closed(), origin, ..Touch::default() }
    }

    /// Someone else has changed a path since the turn last did. What they wrote is as precious as what was there first.
    fn after_outsider(
        &mut self,
        keeper: &Inner,
        path: &[u8],
        earlier: Touch,
        found: &Found,
    ) -> Touch {
        let theirs = self.first_touch(keeper, path, found, earlier.first.carried);
        if !earlier.has_changed(&keeper.ground.shared.store) {
            self.pending.remove(path);
            return Touch { shared: true, ..theirs };
        }
        let log = self.log.iter_mut();
        log.for_each(|log| log.add(&log::Record::Touch(path, earlier.first.clone())));
        if theirs.origin == Origin::Precious {
            let name = rescue_name(path, self.rescued.len());
            self.log
                .iter_mut()
                .for_each(|log| log.add(&log::Record::Rescue(&name, theirs.first.clone())));
            self.rescued.push((name, theirs.first.clone()));
        }
        Touch { first: earlier.first, shared: true, pace: earlier.pace, ..theirs }
    }
}

/// A write to a mapped page may leave the file's status as it is, so no other turn may give it the same stamp.
fn stamp_held(entry: &mut Entry, file_bytes: u32) -> Content {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64;
    let renewed = Entry { ctime: now, ..*entry };
    // A large file has no hash. With this status it counts as changed unless it equals its copy.
    if entry.size > file_bytes.into() {
        *entry = renewed;
    }
    Content::Stamped(renewed.stamp())
}

pub fn rescue_name(path: &[u8], earlier: usize) -> Vec<u8> {
    const MAX_STEM: usize = 200;
    let (folder, name) = split(path);
    let suffix = format!(".outside-{}", earlier + 1);
    join(folder, &[&name[..name.len().min(MAX_STEM)], suffix.as_bytes()].concat())
}
