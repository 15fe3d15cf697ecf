//! Refuses the writes of a sandbox that no mount can prevent, and notes what its git does.
//!
//! Nothing can be mounted on a name that does not exist, and a mount is lost when the user's own git
//! replaces its file. The guard goes by names, and never sees the user's writes.

use std::collections::{HashMap, HashSet};
use std::fs::Metadata;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use cavvy_beneath::paths::as_path;
use cavvy_files::WriteIntent;
use rustix::io::{Errno, Result};

use super::activity::{Base, GitActivity, MAX_REMEMBERED};
use super::cleanup::state_files;
use super::config::GitConfig;
use super::protected::ProtectedPaths;
use super::repository::{self, Repository};
use super::view::GitView;
use super::writable_since::changed;
use super::{exists, folded, has_name, settings};
use crate::lock::lock;

/// git writes one of these before it makes a commit.
const MESSAGES: [&str; 3] = ["COMMIT_EDITMSG", "MERGE_MSG", "rebase-apply"];
/// Beyond this many protected paths, a changed configuration adds none.
const MAX_RULES: usize = 200_000;

/// Judges each write of one sandbox, before the broker makes it.
pub struct WriteGuard {
    workdir: PathBuf,
    /// By their folded paths. The nearest one at or above a path holds for it.
    rules: HashMap<PathBuf, Rule>,
    /// The folded paths of the folders and links that lead to protected paths.
    way: HashSet<PathBuf>,
    /// The workdir's repository, with the time at which its configuration last changed.
    own: Option<(Repository, Option<u64>)>,
    home: Option<PathBuf>,
    commit_target: Option<Repository>,
    /// The state files of unfinished commands, by their folded paths.
    state_files: HashMap<PathBuf, PathBuf>,
    activity: Arc<GitActivity>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Rule {
    Writable,
    Protected,
    /// git's own message explains this refusal.
    Lock,
}

impl WriteGuard {
    /// If the sandbox is `exposed`, only the names that do not exist are protected.
    pub fn new(view: &GitView, workdir: &Path, exposed: bool, activity: Arc<GitActivity>) -> Self {
        let commit_target = view.commit_target.as_ref().map(|(repository, _)| repository.clone());
        let state_files = commit_target.iter().flat_map(state_files);
        let writable = view.protected.writable.iter().map(|it| (folded(it), Rule::Writable));
        let mut guard = Self {
            workdir: workdir.to_owned(),
            rules: writable.collect(),
            way: HashSet::new(),
            own: view.own.clone().filter(|_| !exposed).map(|repository| (repository, None)),
            home: view.home.clone(),
            state_files: state_files.map(|path| (folded(&path), path)).collect(),
            commit_target,
            activity,
        };
        if exposed {
            let absent = view.protected.absent.clone();
            guard.add(&ProtectedPaths { absent, ..ProtectedPaths::default() });
        } else {
            guard.add(&view.protected);
        }
        guard
    }

    /// The error is the one that the call has to fail with.
    pub fn check(&mut self, intent: &WriteIntent) -> Result<()> {
        self.follow_config();
        let whole = |path: &[u8]| self.workdir.join(as_path(path));
        match intent {
            WriteIntent::Attributes(path) => self.allow(&whole(path)),
            WriteIntent::Write(path) | WriteIntent::Replace(path) => {
                let path = whole(path);
                self.allow(&path).map(|()| self.note(&path))
            }
            WriteIntent::Remove(path) => {
                let path = whole(path);
                self.allow(&path)?;
                refuse_if(self.is_on_way(&path) && may_be(&path, Metadata::is_symlink), Errno::BUSY)
            }
            // git writes through a link, to a file that could be a hook or a shell's profile.
            WriteIntent::Special(path) => {
                let path = whole(path);
                self.allow(&path)?;
                refuse_if(self.is_on_way(&path) || self.is_in_git(&path), Errno::PERM)
            }
            WriteIntent::Link { from, to } => self.allow_move(&whole(from), &whole(to)),
            WriteIntent::Rename { from, to, exchange } => {
                let (from, to) = (whole(from), whole(to));
                if *exchange {
                    self.allow_move(&to, &from)?;
                }
                self.allow_move(&from, &to).map(|()| self.note_update(&from, &to))
            }
        }
    }

    fn add(&mut self, protected: &ProtectedPaths) {
        let locks = protected.locks.iter().map(|path| (path.clone(), Rule::Lock));
        for (path, rule) in protected.all().map(|path| (path, Rule::Protected)).chain(locks) {
            let path = folded(&path);
            self.way.extend(path.ancestors().skip(1).map(Path::to_owned));
            self.rules.entry(path).or_insert(rule);
        }
        self.way.extend(protected.way.iter().map(|path| folded(path)));
    }

    /// Protects what the user's own `git config` names during a turn.
    fn follow_config(&mut self) {
        let Some((repository, seen)) = &mut self.own else { return };
        let now = repository.common.join("config").metadata().ok().map(|it| changed(&it));
        if std::mem::replace(seen, now) == now || self.rules.len() > MAX_RULES {
            return;
        }
        let (home, mut named) = (self.home.as_deref(), ProtectedPaths::default());
        let config = GitConfig::read(home, Some(repository));
        config.files.iter().for_each(|file| named.protect_config(file.path.clone()));
        let hooks = settings::hook_folders(&config, &repository.top, home);
        let scripts = settings::scripts(&config, &repository.top, home);
        hooks.into_iter().chain(scripts).for_each(|path| named.protect(path));
        self.add(&named);
    }

    fn allow(&self, path: &Path) -> Result<()> {
        let rule = self.rule(path);
        if rule == Rule::Protected && !exists(path) {
            let refused = &mut lock(&self.activity.turn).refused;
            refused.extend((refused.len() < MAX_REMEMBERED).then(|| path.to_owned()));
        }
        let is_unchecked =
            self.activity.is_between_turns.load(Ordering::SeqCst) && self.is_in_git(path);
        refuse_if(
            rule != Rule::Writable || is_unchecked || self.is_users_pointer(path),
            Errno::ROFS,
        )
    }

    /// After `EXDEV`, programs copy, and so each file of a folder is judged by itself.
    fn allow_move(&self, from: &Path, to: &Path) -> Result<()> {
        self.allow(from)?;
        self.allow(to)?;
        refuse_if(self.is_on_way(from), Errno::BUSY)?;
        let is_file = || !may_be(from, |found| !found.is_file());
        let brings_more = self.is_in_git(to) && !(self.is_in_git(from) && is_file());
        refuse_if(brings_more || self.is_on_way(to), Errno::XDEV)?;
        self.note(from);
        self.note(to);
        Ok(())
    }

    fn rule(&self, path: &Path) -> Rule {
        let nearest = folded(path).ancestors().find_map(|above| self.rules.get(above).copied());
        nearest.unwrap_or(Rule::Writable)
    }

    fn is_on_way(&self, path: &Path) -> bool {
        self.way.contains(&folded(path))
    }

    /// Whether this is the `.git` of a worktree or a submodule that the user has just added.
    fn is_users_pointer(&self, path: &Path) -> bool {
        let name = folded(path.file_name().unwrap_or_default().as_ref());
        let Some(top) = path.parent().filter(|_| name.ends_with(".git")) else { return false };
        Repository::at(top).is_some_and(|Repository { folder, .. }| {
            let back = repository::linked_checkout(&folder);
            self.rule(&folder) == Rule::Protected
                && back.or_else(|| repository::checkout_of(&folder)).is_some_and(|it| it == top)
        })
    }

    /// Whether this lies in the git folder that the sandbox commits to. A bare one may hold the
    /// checkout.
    fn is_in_git(&self, path: &Path) -> bool {
        self.commit_target.as_ref().is_some_and(|Repository { top, common, .. }| {
            let path = folded(path);
            path.starts_with(folded(common))
                && !(top.starts_with(common) && path.starts_with(folded(top)))
        })
    }

    fn note(&self, path: &Path) {
        let Some(target) = &self.commit_target else { return };
        if let Some(file) = self.state_files.get(&folded(path)) {
            lock(&self.activity.state_files).insert(file.clone());
        } else if path.parent() == Some(&target.folder) && has_name(path, &MESSAGES) {
            let base = Base(target.head());
            lock(&self.activity.turn).first_message.get_or_insert(base);
        }
    }

    /// git updates the index and each reference by renaming a lock file.
    fn note_update(&self, from: &Path, to: &Path) {
        let Some(Repository { folder, common, .. }) = &self.commit_target else { return };
        let is_in = |name| to.starts_with(common.join(name));
        if to == folder.join("index") {
            lock(&self.activity.marks).iter_mut().for_each(|marks| marks.mark_next(from));
        } else if let Ok(tag) = to.strip_prefix(common.join("refs/tags")) {
            let tags = &mut lock(&self.activity.turn).tags;
            tags.extend((tags.len() < MAX_REMEMBERED).then(|| tag.to_owned()));
        } else if to == folder.join("HEAD") || is_in("refs/heads") || is_in("reftable") {
            let mut turn = lock(&self.activity.turn);
            turn.has_committed = turn.first_message.is_some();
        }
    }
}

/// A sandbox can still reach a file whose path it has made too long or closed to the daemon.
fn may_be(path: &Path, is_kind: fn(&Metadata) -> bool) -> bool {
    path.symlink_metadata().map_or_else(|it| it.kind() != ErrorKind::NotFound, |it| is_kind(&it))
}

fn refuse_if(is_refused: bool, errno: Errno) -> Result<()> {
    if is_refused { Err(errno) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::git_guard::view::IndexFile;

    /// The guard of a repository in which only `hooks` is protected, which does not exist.
    fn guarded() -> (tempfile::TempDir, WriteGuard) {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        std::fs::create_dir(top.join(".git")).unwrap();
        let (repository, mut view) = (Repository::at(&top).unwrap(), GitView::default());
        view.protected.protect(top.join("hooks"));
        view.commit_target = Some((repository.clone(), IndexFile::of(&repository, "")));
        view.own = Some(repository);
        (folder, WriteGuard::new(&view, &top, false, Arc::default()))
    }

    #[test]
    fn a_turn_remembers_32_refused_paths_and_32_tags() {
        let (_folder, mut guard) = guarded();
        for count in 1..=33 {
            guard.check(&WriteIntent::Write(format!("hooks/{count}").into())).unwrap_err();
            let [from, to] = [".lock", ""].map(|end| format!(".git/refs/tags/{count}{end}").into());
            guard.check(&WriteIntent::Rename { from, to, exchange: false }).unwrap();
            let turn = lock(&guard.activity.turn);
            assert_eq!([turn.refused.len(), turn.tags.len()], [count.min(32); 2]);
        }
    }

    #[test]
    fn a_changed_configuration_adds_to_at_most_200_000_paths() {
        let is_protected = |paths: usize| {
            let (folder, mut guard) = guarded();
            let more = guard.rules.len()..paths;
            guard.rules.extend(more.map(|it| (it.to_string().into(), Rule::Protected)));
            std::fs::write(folder.path().join(".git/config"), "[core]hooksPath = new").unwrap();
            guard.check(&WriteIntent::Write(b"new".into())).is_err()
        };
        assert_eq!([200_000, 200_001].map(is_protected), [true, false]);
    }
}
