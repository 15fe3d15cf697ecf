//! Guards what no mount can: names that do not exist yet, and mounts that the host takes away.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use cavvy_beneath as beneath;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{self, AtFlags, Mode};

use super::leftovers::Leftovers;
use super::repository::{Repository, linked_checkout};
use super::shield::{Absent, Shield};
use super::{Identity, View, children, exists, has_name, identity};

/// Further findings of one turn are acted on, and not told.
const MAX_TOLD: usize = 32;

/// One turn's watch over a sandbox's [`View`].
pub struct Sentry {
    shield: Shield,
    /// The protected files in the folders that git may write.
    held: Vec<(PathBuf, Option<Identity>)>,
    leftovers: Option<Leftovers>,
}

#[derive(Debug, Default)]
pub struct Report {
    /// Why the turn has to end as a failure.
    pub breach: Option<String>,
    /// What was made harmless.
    pub disarmed: BTreeSet<String>,
}

impl Report {
    pub(super) fn tell(&mut self, message: String) {
        if self.disarmed.len() < MAX_TOLD {
            self.disarmed.insert(message);
        }
    }
}

impl View {
    /// Whether mounts alone leave something open.
    pub fn needs_sentry(&self) -> bool {
        self.open.is_some() || !self.shield.absent.is_empty()
    }
}

impl Sentry {
    /// Nothing may be running in the sandbox.
    pub fn post(view: &View) -> io::Result<Self> {
        let open = view.open.as_ref();
        let is_held =
            |path: &&PathBuf| open.is_some_and(|(open, _)| path.starts_with(&open.common));
        let held = view.shield.frozen.iter().filter(is_held).filter(|path| path.is_file());
        Ok(Self {
            shield: view.shield.clone(),
            held: held.map(|path| (path.clone(), identity(path))).collect(),
            leftovers: open
                .map(|(open, index)| Leftovers::before(open, index, &view.shield))
                .transpose()?,
        })
    }

    /// A descriptor that becomes readable when a patrol is due.
    pub fn alarm(&self) -> io::Result<OwnedFd> {
        let alarm = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let missing = self.shield.absent.iter().map(|absent| &absent.missing);
        let names = missing.chain(self.held.iter().map(|(path, _)| path));
        for folder in names.filter_map(|path| path.parent()).collect::<BTreeSet<_>>() {
            inotify::add_watch(
                &alarm,
                folder,
                WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::DONT_FOLLOW,
            )?;
        }
        Ok(alarm)
    }

    /// Deals with what the user's git would obey at once.
    pub fn patrol(&self, report: &mut Report) {
        for absent in self.shield.absent.iter().filter(|absent| !self.can_wait(absent)) {
            if let Some(path) = self.clear(absent, report) {
                report.breach.get_or_insert_with(|| {
                    format!("the turn was ended because {path:?} appeared, which your own git would have obeyed")
                });
            }
        }
        if let Some((path, _)) = self.held.iter().find(|(path, was)| identity(path) != *was) {
            report.breach.get_or_insert_with(|| {
                format!(
                    "the turn was ended because {path:?} was replaced from outside the sandbox, which lifts its \
                     protection; check that file, and resume"
                )
            });
        }
    }

    /// Deals with everything, once nothing runs in the sandbox.
    pub fn sweep(&self, report: &mut Report) {
        if let Some(Err(error)) = self.leftovers.as_ref().map(|it| it.disarm(&self.shield, report))
        {
            report.breach = Some(format!(
                "cannot check what the turn left in .git: {error}; inspect it before you run git"
            ));
        }
        self.patrol(report);
        for absent in self.shield.absent.iter().filter(|absent| self.can_wait(absent)) {
            if !self.holds_only_users_worktrees(&absent.missing) {
                self.clear(absent, report);
            }
        }
    }

    /// Nothing leads git to a new submodule or worktree by itself, and making one is no attack.
    fn can_wait(&self, absent: &Absent) -> bool {
        let folder = absent.missing.parent();
        self.leftovers
            .as_ref()
            .is_some_and(|it| folder.is_some_and(|folder| it.is_git_folder(folder)))
            && has_name(&absent.path(), &["modules", "worktrees"])
    }

    /// A worktree whose checkout lies where the sandbox cannot write was added by the user.
    fn holds_only_users_worktrees(&self, holder: &Path) -> bool {
        let is_users = |folder: &PathBuf| {
            let top = linked_checkout(folder).filter(|top| self.shield.root_of(top).is_none());
            let found = top.and_then(|top| Repository::at(&top));
            found.is_some_and(|it| it.folder == *folder && Some(&*it.common) == holder.parent())
                && !["config.worktree", "modules"].iter().any(|name| exists(&folder.join(name)))
        };
        holder.ends_with("worktrees")
            && children(holder, |_| true).is_ok_and(|all| all.iter().all(is_users))
    }

    /// Sets aside what has appeared at a name that had to stay free, and returns its path.
    fn clear(&self, absent: &Absent, report: &mut Report) -> Option<PathBuf> {
        let (mut path, mut ahead) = (absent.missing.clone(), absent.beyond.iter());
        loop {
            let found = in_parent(&self.shield, &path, |folder, name| {
                Ok(fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?)
            });
            match (
                found.map(|found| fs::FileType::from_raw_mode(found.st_mode).is_dir()),
                ahead.next(),
            ) {
                (Err(error), _) if error.kind() == ErrorKind::NotFound => return None,
                (Ok(true), Some(name)) if name != ".." => path.push(name),
                _ => break,
            }
        }
        if let Err(error) = set_aside(&self.shield, &path, report) {
            report.breach = Some(format!(
                "cannot take {path:?} out of git's way: {error}; remove it before you run git"
            ));
        }
        Some(path)
    }
}

/// Renames instead of removing, because the file may be the user's.
pub(super) fn set_aside(shield: &Shield, path: &Path, report: &mut Report) -> io::Result<()> {
    let suffix = format!(".disabled-{:08x}", fastrand::u32(..));
    let renamed = in_parent(shield, path, |folder, name| {
        let mut aside = name.to_owned();
        aside.push(&suffix);
        Ok(fs::renameat(folder, name, folder, aside)?)
    });
    match renamed {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        renamed => renamed?,
    }
    report.tell(format!("{path:?} was written during the turn and could turn your git against you, so {suffix} was added to its name"));
    Ok(())
}

/// Acts on a name through no link, even if the sandbox has closed the folders above it.
pub(super) fn in_parent<T>(
    shield: &Shield,
    path: &Path,
    act: impl Fn(&OwnedFd, &std::ffi::OsStr) -> io::Result<T>,
) -> io::Result<T> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    with_access(shield, parent, || act(&beneath::reach_root(parent)?, name))
}

/// If the act is refused, gives the owner back all rights to the folders on the way, and tries again.
pub(super) fn with_access<T>(
    shield: &Shield,
    folder: &Path,
    act: impl Fn() -> io::Result<T>,
) -> io::Result<T> {
    match act() {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
        done => return done,
    }
    let way: Vec<_> = folder.ancestors().filter(|it| shield.root_of(it).is_some()).collect();
    for folder in way.into_iter().rev() {
        let folder = beneath::reach_root(folder)?;
        let mode = Mode::from_raw_mode(fs::fstat(&folder)?.st_mode);
        if !mode.contains(Mode::RWXU) {
            fs::chmod(format!("/proc/self/fd/{}", folder.as_raw_fd()), mode | Mode::RWXU)?;
        }
    }
    act()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turn_is_told_of_32_findings() {
        let mut report = Report::default();
        (1..=33).for_each(|number| report.tell(number.to_string()));
        assert_eq!(["32", "33"].map(|it| report.disarmed.contains(it)), [true, false]);
    }
}
