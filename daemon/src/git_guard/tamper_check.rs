//! Detects the changes to git that no mount can prevent: a protected path that did not exist is
//! created, or the host replaces a protected file, which removes the mount on it.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, WatchPathConfig, Watcher};
use rustix::fs::{self, AtFlags};

use super::cleanup::GitCleanup;
use super::protected::{MissingPath, ProtectedPaths};
use super::quarantine::{TamperReport, in_parent, set_aside};
use super::repository::{Repository, linked_checkout};
use super::{FileIdentity, GitView, children, exists, has_name, identity};

/// Finds changes to the files that git obeys, during a turn and after it. It moves them aside, and
/// cleans up the git folder.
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
        let target = view.commit_target.as_ref();
        let is_writable = |path: &&PathBuf| {
            target.is_some_and(|(repository, _)| path.starts_with(&repository.common))
        };
        let files = view.protected.frozen.iter().filter(is_writable).filter(|path| path.is_file());
        Ok(Self {
            protected: view.protected.clone(),
            files: files.map(|path| (path.clone(), identity(path))).collect(),
            cleanup: target
                .map(|(repository, index)| GitCleanup::begin(repository, index, &view.protected))
                .transpose()?,
        })
    }

    /// Calls `on_change` whenever a name appears beside a checked path, until the watcher is
    /// dropped.
    pub fn watch(
        &self,
        on_change: impl Fn() + Send + 'static,
    ) -> notify::Result<RecommendedWatcher> {
        let kinds = EventKindMask::CREATE | EventKindMask::MODIFY_NAME;
        let config = notify::Config::default().with_event_kinds(kinds);
        // An overflow or an error is a reason to check as well.
        let mut watcher = RecommendedWatcher::new(move |_| on_change(), config)?;
        let missing = self.protected.absent.iter().map(|absent| &absent.missing);
        let names = missing.chain(self.files.iter().map(|(path, _)| path));
        for folder in names.filter_map(|path| path.parent()).collect::<BTreeSet<_>>() {
            // `update_paths` would buffer the events meanwhile, without a limit.
            let config = WatchPathConfig::new(RecursiveMode::NonRecursive);
            watcher.watch_with(folder, config.with_dereference_symlinks(false))?;
        }
        Ok(watcher)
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
        self.cleanup.as_ref().zip(folder).is_some_and(|(it, folder)| it.is_git_folder(folder))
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
            let is_folder = in_parent(&self.protected, &path, |folder, name| {
                let found = fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
                Ok(fs::FileType::from_raw_mode(found.st_mode).is_dir())
            });
            match (is_folder, ahead.next()) {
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

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_watch_tells_when_a_protected_name_appears_and_not_before() {
        let create: fn(&Path, &Path) -> io::Result<()> = |_, to| std::fs::write(to, "");
        for appear in [create, |from, to| std::fs::rename(from, to)] {
            let folder = tempfile::tempdir().unwrap();
            let root = folder.path().canonicalize().unwrap();
            let (outside, hooks) = (root.join("outside"), root.join("git/hooks"));
            std::fs::create_dir(root.join("git")).unwrap();
            std::fs::write(&outside, "").unwrap();
            let mut view = GitView::default();
            view.protected.protect(hooks.clone());

            let (sender, changes) = mpsc::sync_channel(8);
            let check = GitTamperCheck::begin(&view).unwrap();
            let _watcher = check.watch(move || _ = sender.try_send(())).unwrap();
            assert_eq!(changes.try_iter().count(), 0);
            appear(&outside, &hooks).unwrap();
            changes.recv_timeout(Duration::from_secs(60)).unwrap();
        }
    }
}
