//! Carries out what a survey decided.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{ancestors, as_path, join};
use rustix::fs::{self, AtFlags, FileType, Mode, Statx};
use rustix::io::Errno;

use super::compare::{self, ContentKey};
use super::items::{ContentSource, PlanItem, PlanItems, moves};
use super::times::Ignores;
use super::{Force, Restored};
use crate::attributes::Attributes;
use crate::file_state::{file, folder};
use crate::new_file::{Metadata, NewFile};
use crate::place::{FolderAccess, HIDDEN, NameInFolder, PathResolver, set_mode};
use crate::store::Stored;
use crate::{Content, Error, FileState, UndoRecorder, WriteIntent, new_file};

/// Stands for a path that someone has changed since the survey. It is left and named.
const CHANGED: Errno = Errno::EXIST;

struct Executor<'a> {
    resolver: &'a PathResolver,
    items: &'a PlanItems<'a>,
    force: Force,
    recorder: &'a UndoRecorder,
    left: BTreeSet<&'a [u8]>,
    ignores: RefCell<Ignores>,
}

pub fn perform(
    resolver: &PathResolver,
    items: &PlanItems,
    force: Force,
    recorder: &UndoRecorder,
    stop: &dyn Fn() -> bool,
) -> Result<Restored, Error> {
    let blocked = items.iter().filter(|(_, item)| item.is_blocked && !item.is_settled);
    let left = blocked.map(|(path, _)| &path[..]).collect();
    let ignores = Ignores::of(resolver).into();
    let mut executor = Executor { resolver, items, force, recorder, left, ignores };
    let stopped = !executor.run(stop)?;
    Ok(Restored { stopped, left: executor.left.iter().map(|path| as_path(path).into()).collect() })
}

impl<'a> Executor<'a> {
    /// Says whether it got to the end.
    fn run(&mut self, stop: &dyn Fn() -> bool) -> Result<bool, Error> {
        let items = self.items;
        let due = || items.iter().filter(|(_, item)| item.is_due());
        for (path, _) in items.iter().filter(|(_, item)| item.has_draft) {
            self.attempt(path, |this| Ok(this.resolver.unlink(&new_file::draft_path(path))?))?;
        }
        let moving: HashSet<_> = moves(items).map(|(from, _)| from).collect();
        for (path, item) in due().filter(|(path, _)| !moving.contains(&path[..])) {
            if file(item.found).is_some() && file(item.goal.wanted).is_none() {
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
            if let Some(wanted) = file(item.goal.wanted)
                && !matches!(item.supply, Some(ContentSource::Moved(_) | ContentSource::Parked(_)))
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
            if let Some(wanted) = folder(item.goal.wanted).filter(|_| !stands) {
                self.attempt(path, |this| this.finish_folder(path, item, wanted.mode))?;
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
            if folder(item.found).is_some() && folder(item.goal.wanted).is_none() {
                self.attempt(path, |this| this.remove_folder(path))?;
            }
        }
        for (path, item) in due() {
            if let Some(wanted) = folder(item.goal.wanted).filter(|_| folder(item.found).is_none())
            {
                self.attempt(path, |this| this.make_folder(path, wanted.mode))?;
            }
        }
        for (path, item) in due() {
            let from = match &item.supply {
                Some(ContentSource::Parked(from)) => Some(from),
                Some(_) | None => parked.get(&path[..]),
            };
            if let Some(from) = from {
                self.attempt(path, |this| this.unpark(from, path, item))?;
            }
        }
        Ok(())
    }

    /// Runs one step for a path, unless the path is in `left`. If someone else has changed it, it is added there.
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
            Some(_) | None => return Err(self.resolver.failure("restore", path, cause)),
        }
        self.left.insert(path);
        Ok(None)
    }

    /// Checks a name once more just before it is replaced or removed, and returns the status of what is there.
    fn check(&self, place: &NameInFolder, item: &PlanItem) -> io::Result<Option<Statx>> {
        let Some(status) = place.status()? else { return Ok(None) };
        let now = FileState::new(&status);
        match now.file_type() {
            _ if self.resolver.hidden.has_file(&status) => return Err(CHANGED.into()),
            FileType::RegularFile | FileType::Symlink => {}
            // It has no contents to lose.
            FileType::Fifo | FileType::Socket if self.force == Force::Yes => {
                return Ok(Some(status));
            }
            _ => return Err(CHANGED.into()),
        }
        let is_as_surveyed = item.found.is_some_and(|found| found.is_current(&status));
        let is_expected = |was| self.resolver.matches(place, &status, &was);
        if (is_as_surveyed && !item.has_changed)
            || file(item.goal.expected).is_some_and(is_expected)
        {
            return Ok(Some(status));
        }
        if self.force == Force::Yes { Ok(Some(status)) } else { Err(CHANGED.into()) }
    }

    fn metadata<'w>(
        &self,
        path: &[u8],
        item: &PlanItem<'w>,
        wanted: &FileState,
        is_compiled: bool,
    ) -> Metadata<'w> {
        let is_known_by_time = !matches!(wanted.content, Content::Hashed(_) | Content::Large(_));
        let is_large = wanted.size > self.resolver.shared.limits.file_bytes.into();
        let keeps_time = item.goal.keeps_time
            || is_known_by_time
            || is_large
            || is_compiled
            || self.ignores.borrow_mut().has_file(path);
        let mtime = (wanted.mtime != 0 && keeps_time).then_some(wanted.mtime);
        Metadata { mode: wanted.mode, mtime, attributes: item.goal.attributes.as_deref() }
    }

    /// Gives a new file its name, once the recorder has what is there.
    fn install(
        &self,
        path: &[u8],
        place: &NameInFolder,
        item: &PlanItem,
        fresh: NewFile,
        metadata: Metadata,
    ) -> io::Result<()> {
        let old = self.check(place, item)?;
        self.recorder
            .change(&WriteIntent::Replace(path.into()), || fresh.install(metadata, old.as_ref()))?;
        item.goal.wanted.iter().for_each(|wanted| self.recorder.note_contents(path, wanted));
        Ok(())
    }

    fn rename(
        &self,
        (from, source): (&[u8], &NameInFolder),
        (to, target): (&[u8], &NameInFolder),
        old: Option<&Statx>,
    ) -> io::Result<()> {
        let intent = WriteIntent::Rename { from: from.into(), to: to.into(), exchange: false };
        self.recorder
            .change(&intent, || Ok(new_file::rename(&source.folder, &source.name, target, old)?))
    }

    fn remove(&self, path: &[u8], place: &NameInFolder, flags: AtFlags) -> io::Result<()> {
        self.recorder.change(&WriteIntent::Remove(path.into()), || {
            Ok(fs::unlinkat(&place.folder, &*place.name, flags)?)
        })
    }

    fn remove_file(&self, path: &[u8], item: &PlanItem) -> io::Result<()> {
        let place = self.resolver.place(path, FolderAccess::Write)?;
        if self.check(&place, item)?.is_some() {
            self.remove(path, &place, AtFlags::empty())?;
        }
        Ok(())
    }

    /// A folder that holds anything but drafts stays.
    fn remove_folder(&self, path: &[u8]) -> io::Result<()> {
        let place = self.resolver.place(path, FolderAccess::Write)?;
        let remove = || {
            self.remove(path, &place, AtFlags::REMOVEDIR)
                .map_err(|it| Errno::from_io_error(&it).unwrap_or(Errno::IO))
        };
        let mut result = remove();
        if result == Err(Errno::NOTEMPTY) {
            let names = self.resolver.names_in(&place, FolderAccess::Search).unwrap_or_default();
            for name in names.iter().filter(|name| new_file::is_draft(name)) {
                self.resolver.unlink(&join(path, name))?;
                result = remove();
            }
        }
        match result {
            Ok(()) | Err(Errno::NOTEMPTY | Errno::EXIST | Errno::NOENT | Errno::BUSY) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn make_folder(&self, path: &[u8], mode: u32) -> io::Result<()> {
        let place = self.resolver.place(path, FolderAccess::Write)?;
        let make = || {
            Ok(fs::mkdirat(&place.folder, &*place.name, Mode::from_raw_mode(mode & 0o777 | 0o700))?)
        };
        match self.recorder.change(&WriteIntent::Write(path.into()), make) {
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {
                self.folder_handle(&place).map(drop)
            }
            made => made
                .and_then(|()| self.folder_handle(&place))
                .map(|handle| new_file::adopt(handle, &place)),
        }
    }

    fn finish_folder(&self, path: &[u8], item: &PlanItem, mode: u32) -> io::Result<()> {
        let handle = self.folder_handle(&self.resolver.place(path, FolderAccess::Search)?)?;
        self.recorder.change(&WriteIntent::Attributes(path.into()), || {
            item.goal.attributes.iter().for_each(|attributes| attributes.apply(&handle));
            Ok(set_mode(&handle, mode)?)
        })
    }

    fn folder_handle(&self, place: &NameInFolder) -> io::Result<std::os::fd::OwnedFd> {
        let (handle, status) = place.handle()?;
        let is_fit = FileState::new(&status).is_folder() && !self.resolver.hidden.has_file(&status);
        if is_fit { Ok(handle) } else { Err(CHANGED.into()) }
    }

    fn write(&self, path: &[u8], item: &PlanItem, wanted: &FileState) -> io::Result<()> {
        let place = self.resolver.place(path, FolderAccess::Write)?;
        let store = &self.resolver.shared.store;
        let metadata = |fresh: &NewFile| self.metadata(path, item, wanted, fresh.is_compiled());
        self.recorder.note_draft(path)?;
        let fresh = match &item.supply {
            Some(ContentSource::Itself) => {
                return self.finish_in_place(path, &place, item, item.found);
            }
            Some(ContentSource::Source(source, verified)) => {
                let (source, status, _override) = NameInFolder::source(source)?;
                let fresh = NewFile::copy(&place, &source)?;
                let now = source.status()?.map(|now| ContentKey::by_status(&FileState::new(&now)));
                (now == Some(**verified)).then_some(()).ok_or(CHANGED)?;
                let owner = place.status()?.unwrap_or(status);
                let own = Some(Attributes::of(&source, &owner)).filter(Attributes::has_extended);
                let metadata = Metadata { attributes: own.as_ref(), ..metadata(&fresh) };
                return self.install(path, &place, item, fresh, metadata);
            }
            Some(ContentSource::Bytes(bytes)) => NewFile::with_bytes(&place, bytes)?,
            Some(ContentSource::Start) => {
                let (file, status) = place.open()?;
                item.found.filter(|it| it.same_version(&FileState::new(&status))).ok_or(CHANGED)?;
                NewFile::with_start_of(&place, &file, wanted.size)?
            }
            Some(ContentSource::Store | ContentSource::Moved(_) | ContentSource::Parked(_))
            | None => {
                if let Some((stamp, link)) = store.link_of(wanted)
                    && let Ok(fresh) = NewFile::kept(&place, &link)
                {
                    let metadata = metadata(&fresh);
                    self.install(path, &place, item, fresh, metadata)?;
                    store.unlink_kept(&stamp);
                    return Ok(());
                }
                match store.get(wanted).ok_or(Errno::NOENT)? {
                    Stored::Bytes(target) if wanted.file_type() == FileType::Symlink => {
                        NewFile::link(&place, &target)?
                    }
                    Stored::Bytes(bytes) => NewFile::with_bytes(&place, &bytes)?,
                    Stored::File(file) => NewFile::with_start_of(&place, &file, wanted.size)?,
                }
            }
        };
        let metadata = metadata(&fresh);
        self.install(path, &place, item, fresh, metadata)
    }

    /// Moves a file to the deepest folder that exists above its destination, and returns its path there.
    fn park(&self, from: &[u8], to: &[u8]) -> io::Result<Vec<u8>> {
        let (giver, name) = (&self.items[from], new_file::parked_name(to));
        let source = self.resolver.place(from, FolderAccess::Write)?;
        let status = source.status()?.ok_or(CHANGED)?;
        let is_as_surveyed = giver.found.is_some_and(|found| found.is_current(&status));
        let holds = |wanted| self.resolver.resembles(&source, &status, &wanted);
        if !is_as_surveyed && !self.items[to].goal.wanted.is_some_and(holds) {
            return Err(CHANGED.into());
        }
        for path in ancestors(to).rev().chain([&b""[..]]).map(|above| join(above, &name)) {
            let place = match self.resolver.place(&path, FolderAccess::Write) {
                Err(errno) if beneath::is_gone(errno) => continue,
                place => place?,
            };
            match self.rename((from, &source), (&path, &place), None) {
                Err(cause) if cause.kind() == io::ErrorKind::CrossesDevices => {
                    let attributes = Attributes::of(&source, &status);
                    self.recorder.note_draft(&path)?;
                    let fresh = NewFile::copy(&place, &source)?;
                    let install = || fresh.install(Metadata::of(&status, Some(&attributes)), None);
                    self.recorder.change(&WriteIntent::Replace(path.clone()), install)?;
                    self.remove(from, &source, AtFlags::empty())?;
                }
                moved => moved?,
            }
            return Ok(path);
        }
        Err(CHANGED.into())
    }

    fn unpark(&self, from: &[u8], path: &[u8], item: &PlanItem) -> io::Result<()> {
        let source = self.resolver.place(from, FolderAccess::Write)?;
        let place = self.resolver.place(path, FolderAccess::Write)?;
        let moved = source.status()?.as_ref().map(FileState::new);
        self.rename((from, &source), (path, &place), self.check(&place, item)?.as_ref())?;
        self.finish_in_place(path, &place, item, moved)
    }

    /// Gives the file that was `verified` to have the wanted contents the rest of what is wanted.
    fn finish_in_place(
        &self,
        path: &[u8],
        place: &NameInFolder,
        item: &PlanItem,
        verified: Option<FileState>,
    ) -> io::Result<()> {
        let (handle, status) = place.handle()?;
        let now = FileState::new(&status);
        let is_verified = verified.is_some_and(|it| it.same_version(&now));
        let wanted = item.goal.wanted.filter(|_| is_verified).ok_or(CHANGED)?;
        let metadata = self.metadata(path, item, &wanted, false);
        let is_right = now.mode == compare::safe_mode(&wanted)
            && metadata.attributes.is_none_or(|it| *it == Attributes::of(place, &status));
        if is_right && (now.linked || metadata.mtime.is_some()) {
            return Ok(());
        }
        // The change would reach its other names too, which may be anywhere.
        if now.linked {
            self.recorder.note_draft(path)?;
            let fresh = NewFile::copy(place, place)?;
            self.recorder.change(&WriteIntent::Replace(path.into()), || {
                fresh.install(metadata, Some(&status))
            })?;
            self.recorder.note_contents(path, &wanted);
            return Ok(());
        }
        self.recorder.change(&WriteIntent::Attributes(path.into()), || metadata.apply(&handle))
    }
}
