//! Detects the changes to git that no mount can prevent: a protected path that did not exist is
//! created, or the host replaces a protected file, which removes the mount on it.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};

use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{self, AtFlags};

use super::cleanup::GitCleanup;
use super::protected::{MissingPath, ProtectedPaths};
use super::quarantine::{TamperReport, in_parent, set_aside};
use super::repository::{Repository, linked_checkout};
use super::{FileIdentity, GitView, children, exists, has_name, identity};

/// Checks, during one turn and after it, that the sandbox has changed nothing that git obeys.
pub struct GitTamperCheck {
    protected: ProtectedPaths,
    /// The protected files in the git folder that the sandbox commits to. Replacing one from the
    /// host removes its read-only mount.
    files: Vec<(PathBuf, Option<FileIdentity>)>,
    cleanup: Option<GitCleanup>,
}

impl GitView {
    /// Whether the sandbox could change something that git obeys in spite of the mounts.
    pub fn needs_tamper_check(&self) -> bool {
        self.commit_target.is_some() || !self.protected.absent.is_empty()
    }
}

impl GitTamperCheck {
    /// Nothing may be running in the sandbox.
    pub fn begin(view: &GitView) -> io::Result<Self> {
        let open = view.commit_target.as_ref();
        let is_writable =
            |path: &&PathBuf| open.is_some_and(|(open, _)| path.starts_with(&open.common));
        let files = view.protected.frozen.iter().filter(is_writable).filter(|path| path.is_file());
        Ok(Self {
            protected: view.protected.clone(),
            files: files.map(|path| (path.clone(), identity(path))).collect(),
            cleanup: open
                .map(|(open, index)| GitCleanup::begin(open, index, &view.protected))
                .transpose()?,
        })
    }

    /// A descriptor that becomes readable when a patrol is due.
    pub fn alarm(&self) -> io::Result<std::os::fd::OwnedFd> {
        let alarm = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let missing = self.protected.absent.iter().map(|absent| &absent.missing);
        let names = missing.chain(self.files.iter().map(|(path, _)| path));
        for folder in names.filter_map(|path| path.parent()).collect::<BTreeSet<_>>() {
            inotify::add_watch(
                &alarm,
                folder,
                WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::DONT_FOLLOW,
            )?;
        }
        Ok(alarm)
    }

    /// Checks the paths that the user's git would obey right away. It runs during the turn.
    pub fn check_urgent(&self, report: &mut TamperReport) {
        for absent in self.protected.absent.iter().filter(|absent| !self.can_wait(absent)) {
            if let Some(path) = self.set_aside_if_created(absent, report) {
                report.failure.get_or_insert_with(|| {
                    format!("the turn was ended because {path:?} appeared, which your own git would have obeyed")
                });
            }
        }
        if let Some((path, _)) = self.files.iter().find(|(path, was)| identity(path) != *was) {
            report.failure.get_or_insert_with(|| {
                format!(
                    "the turn was ended because {path:?} was replaced from outside the sandbox, which lifts its \
                     protection; check that file, and resume"
                )
            });
        }
    }

    /// Checks and cleans up everything. Nothing may be running in the sandbox.
    pub fn check_all(&self, report: &mut TamperReport) {
        if let Some(Err(error)) = self.cleanup.as_ref().map(|it| it.run(&self.protected, report)) {
            report.failure = Some(format!(
                "cannot check what the turn left in .git: {error}; inspect it before you run git"
            ));
        }
        self.check_urgent(report);
        for absent in self.protected.absent.iter().filter(|absent| self.can_wait(absent)) {
            if !self.holds_only_users_worktrees(&absent.missing) {
                self.set_aside_if_created(absent, report);
            }
        }
    }

    /// Whether this can wait for the turn's end. git does not enter a new submodule or worktree by
    /// itself, and creating one is no attack.
    fn can_wait(&self, absent: &MissingPath) -> bool {
        let folder = absent.missing.parent();
        self.cleanup
            .as_ref()
            .is_some_and(|it| folder.is_some_and(|folder| it.is_git_folder(folder)))
            && has_name(&absent.path(), &["modules", "worktrees"])
    }

    /// A worktree whose checkout lies where the sandbox cannot write was added by the user.
    fn holds_only_users_worktrees(&self, holder: &Path) -> bool {
        let is_users = |folder: &PathBuf| {
            let top =
                linked_checkout(folder).filter(|top| self.protected.writable_root(top).is_none());
            let found = top.and_then(|top| Repository::at(&top));
            found.is_some_and(|it| it.folder == *folder && Some(&*it.common) == holder.parent())
                && !["config.worktree", "modules"].iter().any(|name| exists(&folder.join(name)))
        };
        holder.ends_with("worktrees")
            && children(holder, |_| true).is_ok_and(|all| all.iter().all(is_users))
    }

    /// Renames whatever has appeared at a path that must not exist, and returns that path.
    fn set_aside_if_created(
        &self,
        absent: &MissingPath,
        report: &mut TamperReport,
    ) -> Option<PathBuf> {
        let (mut path, mut ahead) = (absent.missing.clone(), absent.beyond.iter());
        loop {
            let found = in_parent(&self.protected, &path, |folder, name| {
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
        if let Err(error) = set_aside(&self.protected, &path, report) {
            report.failure = Some(format!(
                "cannot take {path:?} out of git's way: {error}; remove it before you run git"
            ));
        }
        Some(path)
    }
}
