//! The stage's folder as a whole: its making, its lock and its removal.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use cavvy_beneath as beneath;
use rustix::fs::{AtFlags, CWD, Mode};
use rustix::io::Errno;

use super::Layers;
use crate::error::unless_missing;
use crate::file_state::identity_of;
use crate::{Error, FileState};

const FORMAT: &str = "stage 1";
/// How long a caller waits for a stage that another is using.
const MAX_WAIT: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_millis(1);
/// More than the kernel's clock tick, in retries.
const MAX_TICK_RETRIES: usize = 25;
/// How many names are removed for each reading of a folder.
const REMOVAL_BATCH: usize = 65_536;

/// The exclusive lock that a writer of a stage's records holds.
pub struct Lock(File);

pub fn layers(dir: &Path) -> Layers {
    Layers { upper: dir.join("upper"), work: dir.join("work") }
}

/// Makes whatever is missing. The format is written last, so a stage that has one is whole.
pub fn create(dir: &Path, workdir: &Path) -> Result<(), Error> {
    if created_at(dir)?.is_some() {
        return Ok(());
    }
    let failed = || Error::io::<io::Error>("set up the stage in", dir);
    remove_tree(&trash(dir)).map_err(failed())?;
    let Layers { upper, work } = layers(dir);
    for folder in [&upper, &work] {
        DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(failed())?;
    }
    copy_mode(dir, workdir)?;
    fs::write(dir.join("format"), format!("{FORMAT}\n")).map_err(failed())
}

/// The overlay's root takes its mode from the upper folder.
pub fn copy_mode(dir: &Path, workdir: &Path) -> Result<(), Error> {
    let status = beneath::open_root(workdir).and_then(|root| beneath::status(root, b""));
    let mode = status.map_err(Error::io("open", workdir))?.stx_mode;
    fs::set_permissions(layers(dir).upper, Permissions::from_mode(u32::from(mode) & 0o7777))
        .map_err(Error::io("set up the stage in", dir))
}

/// When the stage was made, if it exists.
pub fn created_at(dir: &Path) -> Result<Option<i64>, Error> {
    let path = dir.join("format");
    match fs::read_to_string(&path) {
        Ok(found) if found.trim() == FORMAT => {
            let status = beneath::status(CWD, path.as_os_str().as_bytes());
            Ok(Some(FileState::new(&status.map_err(Error::io("read", &path))?).mtime))
        }
        Ok(found) if found.is_empty() => Ok(None),
        Ok(found) => Err(Error::Format { dir: dir.to_owned(), found: found.trim().into() }),
        Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::io("read", &path)(cause)),
    }
}

pub fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as i64
}

/// Takes the stage out of sight in one step, and then removes it.
pub fn remove(dir: &Path) -> Result<(), Error> {
    let _lock = Lock::wait(dir)?;
    let trash = trash(dir);
    let remove = || {
        remove_tree(&trash)?;
        let Some(()) = unless_missing(fs::rename(dir, &trash))? else { return Ok(()) };
        // Without this, a power cut could bring back a stage that has lost some of its files.
        File::open(trash.parent().unwrap_or(dir))?.sync_all()?;
        remove_tree(&trash)
    };
    remove().map_err(Error::io("remove the stage in", dir))
}

impl Lock {
    /// Gives nothing if the stage is in use or does not exist.
    pub fn try_take(dir: &Path) -> Result<Option<Lock>, Error> {
        match Lock::attempt(dir) {
            Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::NotFound) => {
                Ok(None)
            }
            taken => taken.map(Some).map_err(Error::io("lock the stage in", dir)),
        }
    }

    /// Gives nothing if the stage does not exist.
    pub fn wait(dir: &Path) -> Result<Option<Lock>, Error> {
        let deadline = Instant::now() + MAX_WAIT;
        loop {
            match Lock::attempt(dir) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
                Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
                taken => return taken.map(Some).map_err(Error::io("lock the stage in", dir)),
            }
            if Instant::now() > deadline {
                let cause = io::Error::other("a turn is using it; try again when that has ended");
                return Err(Error::io("lock the stage in", dir)(cause));
            }
            std::thread::sleep(RETRY);
        }
    }

    /// Returns once every new write gets a later time than `moment`. File times lag the clock by up to a tick.
    pub fn outlast(&self, moment: i64) {
        let touch = || {
            self.0.set_modified(SystemTime::now()).ok()?;
            Some(FileState::new(&beneath::status(&self.0, b"").ok()?).ctime)
        };
        for _ in 0..MAX_TICK_RETRIES {
            // Newer kernels give a precise time to a file whose time has just been read.
            if touch().and(touch()).is_some_and(|time| time > moment) {
                return;
            }
            std::thread::sleep(RETRY);
        }
    }

    fn attempt(dir: &Path) -> io::Result<Lock> {
        let file = File::open(dir)?;
        file.try_lock()?;
        let lock = Lock(file);
        let is_in_place = identity_of(&lock.0)? == identity_of(File::open(dir)?)?;
        if is_in_place { Ok(lock) } else { Err(ErrorKind::WouldBlock.into()) }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being started shares the descriptor.
        _ = self.0.unlock();
    }
}

fn trash(dir: &Path) -> PathBuf {
    dir.with_added_extension("cleared")
}

/// Removes a tree of any depth and any modes. Folders are moved to the top, so two descriptors are enough.
fn remove_tree(top: &Path) -> io::Result<()> {
    let Some(root) = unless_missing(File::open(top))? else { return Ok(()) };
    loop {
        let names = beneath::list(beneath::open_folder(&root, b".")?, REMOVAL_BATCH)?;
        if names.is_empty() {
            return fs::remove_dir(top);
        }
        for (name, _) in names {
            if unlink(&root, &name)? {
                continue;
            }
            let folder = beneath::open_folder(&root, &name)?;
            for (child, _) in beneath::list(&folder, REMOVAL_BATCH)? {
                if !unlink(&folder, &child)? {
                    let free = beneath::status(&folder, &child)?.stx_ino.to_string();
                    rustix::fs::renameat(&folder, &*child, &root, free)?;
                }
            }
            match rustix::fs::unlinkat(&root, &*name, AtFlags::REMOVEDIR) {
                Ok(()) | Err(Errno::NOTEMPTY) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }
}

/// Removes a name and says so, unless it is a folder, which it opens up to its owner.
fn unlink(folder: impl AsFd, name: &[u8]) -> io::Result<bool> {
    match rustix::fs::unlinkat(&folder, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {
            rustix::fs::chmodat(&folder, name, Mode::RWXU, AtFlags::empty())?;
            Ok(false)
        }
        removed => Ok(removed.map(|()| true)?),
    }
}
