//! Carries out what a survey decided.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, Statx, Timespec, Timestamps};
use rustix::io::Errno;

use super::compare::{self, Likeness};
use super::fresh::{self, Fresh};
use super::place::{Access, Ground, HIDDEN, Place, ancestors, proc_path, set_mode};
use super::survey::{Item, Items, Supply, file, folder, moves, names_in};
use super::{Force, Restored};
use crate::tree::{as_path, join, split};
use crate::{Content, Entry, Error, beneath};

/// Stands for a path that someone has changed since the survey. It is left and named.
const CHANGED: Errno = Errno::EXIST;

struct Performance<'a> {
    ground: &'a Ground,
    items: &'a Items<'a>,
    force: Force,
    left: BTreeSet<&'a [u8]>,
}

pub fn perform(
    ground: &Ground,
    items: &Items,
    force: Force,
    stop: &dyn Fn() -> bool,
) -> Result<Restored, Error> {
    let held = items.iter().filter(|(_, item)| item.is_held && !item.is_settled);
    let left = held.map(|(path, _)| &path[..]).collect();
    let mut performance = Performance { ground, items, force, left };
    let stopped = !performance.run(stop)?;
    Ok(Restored {
        stopped,
        left: performance.left.iter().map(|path| as_path(path).into()).collect(),
    })
}

impl<'a> Performance<'a> {
    /// Says whether it got to the end.
    fn run(&mut self, stop: &dyn Fn() -> bool) -> Result<bool, Error> {
        let items = self.items;
        let due = || items.iter().filter(|(_, item)| item.is_due());
        for (path, _) in items.iter().filter(|(_, item)| item.has_draft) {
            let draft = join(split(path).0, &fresh::draft_name(split(path).1));
            self.attempt(path, |this| this.unlink(&draft))?;
        }
        let moving: HashSet<_> = moves(items).map(|(from, _)| from).collect();
        for (path, item) in due().filter(|(path, _)| !moving.contains(&path[..])) {
            if file(item.found).is_some() && file(item.wanted).is_none() {
                if stop() {
                    return Ok(false);
                }
                self.attempt(path, |this| this.remove_file(path, item))?;
            }
        }
        if !moving.is_empty() && stop() {
            return Ok(false);
        }
        self.rearrange()?;
        for (path, item) in due() {
            if let Some(wanted) = file(item.wanted)
                && !matches!(item.supply, Some(Supply::Moved(_) | Supply::Parked(_)))
            {
                if stop() {
                    return Ok(false);
                }
                self.attempt(path, |this| this.write(path, item, &wanted))?;
            }
        }
        for (path, item) in due().rev().filter(|(_, item)| !item.is_implied) {
            // A folder's mode has no step to carry a conflict, so a later change to it stands unless forced.
            let stands =
                item.has_changed && folder(item.found).is_some() && self.force == Force::No;
            if let Some(wanted) = folder(item.wanted).filter(|_| !stands) {
                self.attempt(path, |this| this.set_folder_mode(path, wanted.mode))?;
            }
        }
        Ok(true)
    }

    /// Removes and makes folders, and moves files back. It does not stop while a file is parked.
    ///
    /// Parking lets files swap names, and lets a file take the name of the folder that it is in.
    fn rearrange(&mut self) -> Result<(), Error> {
        let items = self.items;
        let due = || items.iter().filter(|(_, item)| item.is_due());
        let mut parked = HashMap::new();
        for (from, to) in moves(items) {
            match self.attempt(to, |this| this.park(from, to))? {
                Some(path) => _ = parked.insert(to, path),
                None => _ = self.left.insert(from),
            }
        }
        for (path, item) in due().rev() {
            if folder(item.found).is_some() && folder(item.wanted).is_none() {
                self.attempt(path, |this| this.remove_folder(path))?;
            }
        }
        for (path, item) in due() {
            if let Some(wanted) = folder(item.wanted).filter(|_| folder(item.found).is_none()) {
                self.attempt(path, |this| this.make_folder(path, wanted.mode))?;
            }
        }
        for (path, item) in due() {
            let from = match &item.supply {
                Some(Supply::Parked(from)) => Some(from),
                Some(_) | None => parked.get(&path[..]),
            };
            if let Some((from, wanted)) = from.zip(item.wanted) {
                self.attempt(path, |this| this.unpark(from, path, item, &wanted))?;
            }
        }
        Ok(())
    }

    /// Does one thing for a path, unless the path has been left. A change by someone else leaves it.
    fn attempt<T>(
        &mut self,
        path: &'a [u8],
        work: impl FnOnce(&Self) -> io::Result<T>,
    ) -> Result<Option<T>, Error> {
        if self.left.contains(path) {
            return Ok(None);
        }
        let cause = match work(self) {
            Ok(value) => return Ok(Some(value)),
            Err(cause) => cause,
        };
        match Errno::from_io_error(&cause) {
            Some(CHANGED | HIDDEN | Errno::ISDIR) => {}
            Some(errno) if beneath::is_gone(errno) => {}
            Some(_) | None => return Err(self.ground.failure("restore", path, cause)),
        }
        self.left.insert(path);
        Ok(None)
    }

    /// The last look before a name is replaced or removed. It gives the status of what may go.
    fn check(&self, place: &Place, item: &Item) -> io::Result<Option<Statx>> {
        let Some(status) = place.status()? else { return Ok(None) };
        let now = Entry::new(&status);
        if self.ground.hidden.has_file(&status)
            || !matches!(now.file_type(), FileType::RegularFile | FileType::Symlink)
        {
            return Err(CHANGED.into());
        }
        let is_as_surveyed = item.found.is_some_and(|found| !found.racy && found.same_status(&now));
        let is_expected = |was| compare::matches(self.ground, place, &status, &was);
        if (is_as_surveyed && !item.has_changed) || file(item.expected).is_some_and(is_expected) {
            return Ok(Some(status));
        }
        // Force destroys only what the store has, from where the undo of this restore can take it.
        let is_kept = self.force == Force::Yes
            && compare::bytes(self.ground, place, &status).is_some_and(|all| {
                self.ground.shared.store.put(blake3::hash(&all).as_bytes(), &all)
            });
        if is_kept { Ok(Some(status)) } else { Err(CHANGED.into()) }
    }

    fn unlink(&self, path: &[u8]) -> io::Result<()> {
        let place = self.ground.place(path, Access::Write)?;
        Ok(fs::unlinkat(&place.folder, &*place.name, AtFlags::empty())?)
    }

    fn remove_file(&self, path: &[u8], item: &Item) -> io::Result<()> {
        let place = self.ground.place(path, Access::Write)?;
        if self.check(&place, item)?.is_some() {
            fs::unlinkat(&place.folder, &*place.name, AtFlags::empty())?;
        }
        Ok(())
    }

    /// A folder that holds anything but drafts stays.
    fn remove_folder(&self, path: &[u8]) -> io::Result<()> {
        let place = self.ground.place(path, Access::Write)?;
        let remove = || fs::unlinkat(&place.folder, &*place.name, AtFlags::REMOVEDIR);
        let mut result = remove();
        if result == Err(Errno::NOTEMPTY) {
            let names = names_in(self.ground, &place, Access::Search).unwrap_or_default();
            for name in names.iter().filter(|name| fresh::is_draft(name)) {
                self.unlink(&join(path, name))?;
                result = remove();
            }
        }
        match result {
            Ok(()) | Err(Errno::NOTEMPTY | Errno::EXIST | Errno::NOENT | Errno::BUSY) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn make_folder(&self, path: &[u8], mode: u32) -> io::Result<()> {
        let place = self.ground.place(path, Access::Write)?;
        let made =
            fs::mkdirat(&place.folder, &*place.name, Mode::from_raw_mode(mode & 0o777 | 0o700));
        if made != Err(Errno::EXIST) {
            made?;
        }
        let handle = self.folder_handle(&place)?;
        if made.is_ok() {
            fresh::adopt(handle, &place, None);
        }
        Ok(())
    }

    fn set_folder_mode(&self, path: &[u8], mode: u32) -> io::Result<()> {
        Ok(set_mode(self.folder_handle(&self.ground.place(path, Access::Search)?)?, mode)?)
    }

    fn folder_handle(&self, place: &Place) -> io::Result<std::os::fd::OwnedFd> {
        let (handle, status) = place.handle()?;
        let is_fit = Entry::new(&status).is_folder() && !self.ground.hidden.has_file(&status);
        if is_fit { Ok(handle) } else { Err(CHANGED.into()) }
    }

    fn write(&self, path: &[u8], item: &Item, wanted: &Entry) -> io::Result<()> {
        let place = self.ground.place(path, Access::Write)?;
        let fresh = match &item.supply {
            Some(Supply::Itself) => return self.finish_in_place(&place, item.found, wanted),
            Some(Supply::Source(source, verified)) => {
                let (source, _, _loan) = Place::source(source)?;
                let fresh = Fresh::copy(&place, &source)?;
                let now = source.status()?.map(|now| Likeness::by_status(&Entry::new(&now)));
                (now == Some(*verified)).then_some(fresh).ok_or(CHANGED)?
            }
            Some(Supply::Store | Supply::Moved(_) | Supply::Parked(_)) | None => {
                let bytes = self.ground.shared.store.contents(wanted).ok_or(Errno::NOENT)?;
                if wanted.file_type() == FileType::Symlink {
                    Fresh::link(&place, &bytes)?
                } else {
                    Fresh::with_bytes(&place, &bytes)?
                }
            }
        };
        fresh.install(wanted.mode, self.check(&place, item)?.as_ref())
    }

    /// Moves a file to the deepest folder that exists above its destination, and returns its path there.
    fn park(&self, from: &[u8], to: &[u8]) -> io::Result<Vec<u8>> {
        let (giver, name) = (&self.items[from], fresh::parked_name(to));
        let source = self.ground.place(from, Access::Write)?;
        let status = source.status()?.ok_or(CHANGED)?;
        let is_as_surveyed =
            giver.found.is_some_and(|found| !found.racy && found.same_status(&Entry::new(&status)));
        let holds = |wanted| compare::holds(self.ground, &source, &status, &wanted);
        if !is_as_surveyed && !self.items[to].wanted.is_some_and(holds) {
            return Err(CHANGED.into());
        }
        for path in ancestors(to).rev().chain([&b""[..]]).map(|above| join(above, &name)) {
            let place = match self.ground.place(&path, Access::Write) {
                Err(errno) if beneath::is_gone(errno) => continue,
                place => place?,
            };
            match fresh::rename(&source.folder, &source.name, &place, None) {
                Err(Errno::XDEV) => {
                    Fresh::copy(&place, &source)?.install(status.stx_mode.into(), None)?;
                    fs::unlinkat(&source.folder, &*source.name, AtFlags::empty())?;
                }
                moved => moved?,
            }
            return Ok(path);
        }
        Err(CHANGED.into())
    }

    fn unpark(&self, from: &[u8], path: &[u8], item: &Item, wanted: &Entry) -> io::Result<()> {
        let source = self.ground.place(from, Access::Write)?;
        let place = self.ground.place(path, Access::Write)?;
        let moved = source.status()?.as_ref().map(Entry::new);
        fresh::rename(&source.folder, &source.name, &place, self.check(&place, item)?.as_ref())?;
        self.finish_in_place(&place, moved, wanted)
    }

    /// Gives the file that was `verified` to have the wanted contents its mode and the current time.
    fn finish_in_place(
        &self,
        place: &Place,
        verified: Option<Entry>,
        wanted: &Entry,
    ) -> io::Result<()> {
        let (handle, status) = place.handle()?;
        let now = Entry::new(&status);
        if verified.as_ref().map(Likeness::by_status) != Some(Likeness::by_status(&now)) {
            return Err(CHANGED.into());
        }
        let mode = compare::safe_mode(wanted);
        if now.file_type() != FileType::RegularFile || (now.linked && now.mode == mode) {
            return Ok(());
        }
        // The mode would change under its other names too, which may be anywhere.
        if now.linked {
            return Fresh::copy(place, place)?.install(mode, Some(&status));
        }
        if now.mode != mode {
            set_mode(&handle, mode)?;
        }
        // A file without a hash is known by its time alone, so it keeps it.
        if matches!(wanted.content, Content::Hashed(_) | Content::Large(_)) {
            let time = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW };
            let times = Timestamps { last_access: time, last_modification: time };
            // Another user's file can be moved but not touched.
            _ = fs::utimensat(CWD, proc_path(&handle), &times, AtFlags::empty());
        }
        Ok(())
    }
}
