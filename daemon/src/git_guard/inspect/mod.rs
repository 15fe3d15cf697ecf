//! Looks at the repositories in and around a workdir, and decides what to show and to protect.

mod alternates;
mod others;
#[cfg(test)]
mod tests;
mod user_config;

use std::collections::BTreeSet;
use std::fs::FileType;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cavvy_files::{FoundSecrets, GitIndex};
use cavvy_sandbox::{Access, Mount, OWN, Spec};
use tokio::time::Instant;

use super::config::GitConfig;
use super::config_file::ConfigFile;
use super::protected::{CONTROL_FILES, DATA_FOLDERS};
use super::repository::{self, Repository};
use super::view::{GitView, IndexFile};
use super::{
    MAX_NAMES, WritableSince, children, exists, has_name, is_in_dot_git, list_some, logs, nested,
    settings,
};
use crate::request::{Reason, Refusal};

/// Further repositories in a workdir are not protected, and a change to one is flagged.
const MAX_NESTED: usize = 512;
/// Only repositories that were made to exhaust the daemon reach these, and the turn is refused.
const MAX_TIME: Duration = Duration::from_secs(30);
const MAX_BYTES: usize = 16 << 20;
const NAMED_FILES: usize = 5;

/// The facts about a sandbox from which its [`GitView`] is worked out.
pub struct GitViewInput<'a> {
    pub spec: &'a Spec,
    /// Whether git may write.
    pub commits: bool,
    /// Whether nothing can be made read-only, as under `unprotected_git`.
    pub is_exposed: bool,
    pub hidden: &'a FoundSecrets,
    /// The names in the workdir that a runtime sees empty.
    pub masked: &'a [String],
    pub homes: &'a [PathBuf],
    pub writable_since: &'a WritableSince,
    /// Whether the host lets a sandbox see this canonical path.
    pub may_show: &'a dyn Fn(&Path) -> bool,
}

impl GitView {
    pub fn of(input: &GitViewInput) -> Result<Self, Refusal> {
        let refused = |message| Refusal::new(Reason::WorkdirRefused, message);
        let mut inspector = Inspector::begin(input);
        let Inspector { workdir, home, .. } = inspector;
        let top = match workdir.join(".git").symlink_metadata() {
            Ok(_) => Some(workdir),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                repository::enclosing(workdir, input.homes)
            }
            Err(error) => {
                let message = format!(
                    "cannot look for .git in {workdir:?}: {error}; check the folder's mode"
                );
                return Err(refused(message));
            }
        };
        let config = top.map_or(Ok(None), |top| inspector.add_own(top)).map_err(refused)?;
        inspector.add_nested(top);
        if inspector.is_over_budget() {
            let message = format!(
                "the repositories in {workdir:?} have too much configuration to check; remove those that you do not know"
            );
            return Err(refused(message));
        }
        if let Some((folder, top)) = &inspector.oversized {
            let message = format!(
                "{folder:?} holds over {MAX_NAMES} names, too many to check for what the git of {top:?} obeys; inspect \
                 that repository's .git and its core.hooksPath, and remove its .git if you do not know it"
            );
            return Err(refused(message));
        }
        inspector.add_user_config(top, &config.unwrap_or_else(|| GitConfig::read(home, None)));
        let mut view = inspector.view;
        view.notices.extend(hiding_notices(input.hidden));
        let mounts =
            [&input.spec.workdir].into_iter().chain(&input.spec.mounts).chain(&view.mounts);
        let writable = mounts.filter(|mount| mount.access == Access::Writable);
        view.protected.writable = writable.map(|mount| mount.source.clone()).collect();
        view.protected.drop_uncreatable();
        Ok(view)
    }
}

/// Builds a [`GitView`], one repository at a time.
struct Inspector<'a> {
    input: &'a GitViewInput<'a>,
    workdir: &'a Path,
    home: Option<&'a Path>,
    view: GitView,
    /// The checkouts in the workdir that git folders name as theirs.
    inner: BTreeSet<PathBuf>,
    began: Instant,
    /// The size of the stand-ins and protected paths so far.
    bytes: usize,
    /// A folder that had to be read whole, and has too many names, with the checkout that uses it.
    oversized: Option<(PathBuf, PathBuf)>,
    /// Whether a repository that the sandbox cannot commit to has files in Git LFS.
    has_read_only_lfs: bool,
}

impl<'a> Inspector<'a> {
    fn begin(input: &'a GitViewInput<'a>) -> Self {
        Self {
            input,
            workdir: &input.spec.workdir.source,
            home: input.homes.first().map(PathBuf::as_path),
            view: GitView::default(),
            inner: BTreeSet::new(),
            began: Instant::now(),
            bytes: 0,
            oversized: None,
            has_read_only_lfs: false,
        }
    }

    /// Adds the repository that the workdir belongs to, and returns its settings.
    fn add_own(&mut self, top: &Path) -> Result<Option<GitConfig>, String> {
        let repository = Repository::at(top);
        (self.view.own, self.view.home) = (repository.clone(), self.home.map(Path::to_owned));
        if self.hides_git() {
            return Ok(self.protect_checkout(top, repository, false));
        }
        let shown = match &repository {
            Some(repository) => self.show(repository),
            None => Err(format!("{:?} leads to no repository", top.join(".git"))),
        };
        self.view.shown = shown.clone().map(|()| repository.clone()).transpose();
        match shown {
            Err(why) if self.input.commits => return Err(format!("cannot use --git write: {why}")),
            Err(why) => self.unavailable(&why),
            Ok(()) => {}
        }
        Ok(self.protect_checkout(top, repository, self.input.commits))
    }

    fn add_nested(&mut self, own: Option<&Path>) {
        let own = own.and_then(Repository::at).map(|own| own.common);
        let mut held = BTreeSet::new();
        let found = nested::search(self.workdir);
        self.inner.extend(found.checkouts);
        self.add_other_systems(found.others);
        for _ in 0..MAX_NESTED {
            let next = self.inner.difference(&self.view.checkouts).next().cloned();
            let Some(top) = next.filter(|_| !self.is_over_budget()) else { break };
            let repository = Repository::at(&top);
            let is_own = repository.as_ref().is_some_and(|it| Some(&it.common) == own.as_ref());
            // Starting from an empty set shows what this repository alone adds.
            let earlier = std::mem::take(&mut self.view.protected);
            self.protect_checkout(&top, repository, false);
            let added = std::mem::replace(&mut self.view.protected, earlier);
            if !is_own {
                let vacant = nested::vacant_submodules(&top);
                held.extend(added.all().filter(|path| !vacant.contains(path)).filter_map(|path| {
                    let path = path.strip_prefix(self.workdir).ok()?;
                    (path.file_name().is_some() && !is_in_dot_git(path))
                        .then(|| (path.to_owned(), top.clone()))
                }));
            }
            self.view.protected.extend(added);
        }
        let name = |(path, top): &(PathBuf, PathBuf)| format!("{path:?} for {top:?}");
        let named = list_some(held.iter().map(name), NAMED_FILES);
        if !named.is_empty() {
            let message = format!(
                "the agent cannot change or create what the git of a nested repository obeys: {named}; if you do \
                 not know that repository, remove its .git"
            );
            self.view.notices.push(("git_frozen", message));
        }
    }

    /// Brings in the parts of a repository that lie outside the workdir, or says why not.
    fn show(&mut self, repository: &Repository) -> Result<(), String> {
        let Repository { top, folder, common } = repository;
        let (commits, is_subfolder) = (self.input.commits, top != self.workdir);
        if commits && is_subfolder {
            return Err(format!(
                "the workdir is a part of the repository {top:?}, and a commit would delete the files that the \
                 agent cannot see; use the whole repository as the workdir"
            ));
        } else if !repository.is_genuine(self.workdir) {
            let mounted = !commits && self.is_mounted(folder) && self.is_mounted(common);
            return mounted.then_some(()).ok_or_else(|| {
                format!(
                    "{:?} leads to {common:?}, which does not link back to it; if you moved a worktree, run \
                     `git worktree repair`, and if you trust the link, --mount shows that folder",
                    top.join(".git")
                )
            });
        } else if common.starts_with(self.workdir) {
            return Ok(());
        } else if !(self.input.may_show)(common) {
            return Err(format!(
                "this host does not allow {common:?} in a sandbox; add it to `mounts` under [host]"
            ));
        } else if self.may_be_forged(common) {
            let mounted = !commits && self.is_mounted(common);
            return mounted.then_some(()).ok_or_else(|| {
                format!(
                    "an agent could have made {common:?} look like a git folder; if you trust it, --mount shows \
                     that folder"
                )
            });
        }
        if is_subfolder {
            self.show_top(top)?;
        }
        let access = if commits { Access::Writable } else { Access::ReadOnly };
        let inside = self.inside(common).unwrap_or_else(|| self.mount(common, access));
        // It lies in `worktrees`, which is read-only.
        if let Some(rest) = folder.strip_prefix(common).ok().filter(|_| commits && folder != common)
        {
            self.view.mounts.push(Mount {
                source: folder.clone(),
                target: inside.join(rest),
                access,
            });
        }
        // A bare repository may hold its checkouts.
        let foreign = self.foreign_folders(top, common);
        self.view.replaced.extend(foreign.map(|path| (path, String::new())));
        Ok(())
    }

    /// An agent that could write above the workdir could forge both ends of the link, and so pass
    /// off an ordinary folder as a git folder. The age of `HEAD` shows whether it did, since a bare
    /// repository's `HEAD` hardly ever changes.
    fn may_be_forged(&self, common: &Path) -> bool {
        let is_named = common.iter().any(|name| name.as_encoded_bytes().ends_with(b".git"))
            || common.ends_with(".bare");
        (self.workdir.starts_with(common) || !is_named)
            && !self.input.writable_since.predates_agents(&common.join("HEAD")).unwrap_or(false)
    }

    /// Shows a `.git` above the workdir, and the rules for ignoring and converting on the way down.
    fn show_top(&mut self, top: &Path) -> Result<(), String> {
        let target = &self.input.spec.workdir.target;
        let fits = |inside: &Path| !(self.is_moved() && cavvy_sandbox::is_system_path(inside));
        if !self
            .workdir
            .strip_prefix(top)
            .is_ok_and(|prefix| target.ends_with(prefix) && fits(target))
        {
            return Err(format!(
                "the workdir appears at {target:?}, which does not end in its path in the repository {top:?}; \
                 start a new session here"
            ));
        }
        // The folders above the workdir are the sandbox's own, on another file system.
        self.view.variables.push(("GIT_DISCOVERY_ACROSS_FILESYSTEM".into(), "1".into()));
        for (folder, inside) in self.workdir.ancestors().zip(target.ancestors()).skip(1) {
            for name in [".gitignore", ".gitattributes"] {
                let file = folder.join(name);
                if file.symlink_metadata().is_ok_and(|it| it.is_file())
                    && (self.input.may_show)(&file)
                {
                    self.view.mounts.push(Mount::read_only(file, inside.join(name)));
                }
            }
            if folder == top {
                let source = top.join(".git").canonicalize().map_err(|error| error.to_string())?;
                self.view.mounts.push(Mount::read_only(source, inside.join(".git")));
                break;
            }
        }
        Ok(())
    }

    /// Protects one checkout's repository, and adapts its visible files to the sandbox.
    fn protect_checkout(
        &mut self,
        top: &Path,
        repository: Option<Repository>,
        commits: bool,
    ) -> Option<GitConfig> {
        self.view.checkouts.insert(top.to_owned());
        let (dot_git, named) = (top.join(".git"), repository::named_folder(top));
        if !commits || named != dot_git {
            self.protect_unless_commit_target(dot_git);
        }
        if !commits {
            self.protect_unless_commit_target(named);
        }
        let repository = repository?;
        let config = GitConfig::read(self.home, Some(&repository));
        let index = IndexFile::of(&repository, config.object_format());
        if commits {
            for folder in [&repository.common, &repository.folder] {
                let obeyed = CONTROL_FILES.iter().map(|name| folder.join(name));
                obeyed
                    .chain(self.foreign_folders(top, folder))
                    .for_each(|path| self.view.protected.protect(path));
            }
            self.view.protected.protect_config(repository.common.join("config.worktree"));
            // Protecting a file in the folder also protects the path to the folder.
            self.view.protected.protect(repository::named_folder(top).join("config"));
            self.view.commit_target = Some((repository.clone(), index.clone()));
        } else {
            self.protect_unless_commit_target(repository.common.clone());
            self.has_read_only_lfs |=
                !self.commits_to(&repository.common) && exists(&repository.common.join("lfs"));
        }
        self.protect_programs(&repository, &config);
        if self.inside(&repository.common).is_some() {
            self.rewrite_pointers(&repository);
            self.add_alternates(&repository.common);
            self.check_index(index, commits);
        }
        config.files.iter().filter(|file| !file.is_users).for_each(|file| self.mask_config(file));
        self.mask_config(&ConfigFile::read(repository.common.join("config.worktree"), false));
        self.mask_logs(&repository.common);
        for folder in nested::inner_folders(&repository.common) {
            if self.is_over_budget() {
                break;
            }
            self.add_inner(&folder);
        }
        Some(config)
    }

    /// Adds the git folder of a submodule or of another worktree.
    fn add_inner(&mut self, folder: &Path) {
        for name in ["config", "config.worktree"] {
            self.mask_config(&ConfigFile::read(folder.join(name), false));
        }
        self.mask_logs(folder);
        let is_present = |top: &PathBuf| {
            !top.join(".git")
                .symlink_metadata()
                .is_err_and(|error| error.kind() == ErrorKind::NotFound)
        };
        let top = repository::checkout_of(folder);
        self.inner.extend(top.filter(|top| top.starts_with(self.workdir) && is_present(top)));
    }

    fn mask_logs(&mut self, folder: &Path) {
        if self.inside(folder).is_none() && !self.is_mounted(folder) {
            return;
        }
        let is_commit_target = self.commits_to(folder);
        for (file, text) in logs::masked_files(folder) {
            let is_added_to = file.starts_with(folder.join("logs")) || file.ends_with("FETCH_HEAD");
            self.bytes += text.len();
            if self.is_over_budget() {
                return;
            }
            let view = &mut self.view;
            if is_commit_target && is_added_to { &mut view.logs } else { &mut view.replaced }
                .insert(file, text);
        }
    }

    /// Keeps a configuration file's credentials out of sight. An include can name any file at all.
    fn mask_config(&mut self, file: &ConfigFile) {
        let Some(text) = settings::stand_in(file, self.is_moved()) else { return };
        let Ok(real) = file.path.canonicalize() else { return };
        let is_gits = real.strip_prefix(self.workdir).is_ok_and(is_in_dot_git)
            || self
                .view
                .mounts
                .iter()
                .any(|it| real.starts_with(&it.source) && !real.starts_with(self.workdir))
            || (has_name(&real, &["config", "config.worktree"])
                && exists(&real.with_file_name("HEAD")));
        if is_gits || settings::has_credentials(file) {
            self.replace(&real, text);
        }
    }

    /// A worktree inside the workdir shares the folder that the sandbox commits to.
    fn protect_unless_commit_target(&mut self, path: PathBuf) {
        let commits = self.view.commit_target.is_some();
        if !(commits && path.canonicalize().is_ok_and(|real| self.commits_to(&real))) {
            self.view.protected.protect(path);
        }
    }

    /// Protects the configuration, and the hooks and scripts that it names, wherever they lie.
    fn protect_programs(
        &mut self,
        Repository { top, common, .. }: &Repository,
        config: &GitConfig,
    ) {
        let mut hooks = settings::hook_folders(config, top, self.home);
        hooks.push(common.join("hooks"));
        let links: Vec<_> =
            hooks.iter().flat_map(|it| self.children(top, it, FileType::is_symlink)).collect();
        for file in &config.files {
            self.bytes += size_of::<PathBuf>() + file.path.as_os_str().len();
            if !self.is_over_budget() {
                self.view.protected.protect_config(file.path.clone());
            }
        }
        let scripts = settings::scripts(config, top, self.home);
        for path in
            hooks.into_iter().chain(links).chain(scripts).chain(nested::vacant_submodules(top))
        {
            self.bytes += size_of::<PathBuf>() + path.as_os_str().len();
            if self.is_over_budget() {
                break;
            }
            self.view.protected.protect(path);
        }
    }

    /// Makes the pointers between a checkout and its git folders name the paths inside.
    fn rewrite_pointers(&mut self, Repository { top, folder, common }: &Repository) {
        if !self.is_moved() && folder.starts_with(self.workdir) {
            return;
        }
        let dot_git = top.join(".git");
        let pointers = [
            (dot_git.clone(), "gitdir: ", folder),
            (folder.join("commondir"), "", common),
            (folder.join("gitdir"), "", &dot_git),
        ];
        for (file, prefix, to) in pointers {
            if let Some(inside) = self.inside(to).filter(|_| file.is_file()) {
                self.replace(&file, format!("{prefix}{}\n", inside.display()));
            }
        }
    }

    /// Notes an index that lists siblings of the workdir, or hidden files.
    fn check_index(&mut self, index: IndexFile, commits: bool) {
        let secrets = &self.input.hidden.secrets;
        let listed = (!secrets.is_empty() && !self.hides_git())
            .then(|| GitIndex::read(&index.file, &index.object_format))
            .flatten();
        let tracked = listed.iter().flat_map(GitIndex::paths).filter_map(|path| {
            let path = index.top.join(path).strip_prefix(self.workdir).ok()?.to_owned();
            secrets.contains(&path, false).then_some(path)
        });
        let tracked: Vec<_> = tracked.take(NAMED_FILES).collect();
        if !tracked.is_empty() {
            let message = format!(
                "git tracks hidden files, such as {tracked:?}, so the agent can read what was committed or staged of \
                 them; take them out of the history, or add --hide .git"
            );
            self.view.notices.push(("hidden_in_git", message));
        }
        let has_covers = !tracked.is_empty() || !self.input.masked.is_empty();
        if !commits && (has_covers || !index.top.starts_with(self.workdir)) {
            self.view.indexes.push(index);
        }
    }

    /// Shows `text` in place of a file, unless that is a system file or a symlink to another name.
    fn replace(&mut self, file: &Path, text: String) {
        if let Ok(real) = file.canonicalize()
            && real.is_file()
            && real.file_name() == file.file_name()
            && (!cavvy_sandbox::is_system_path(&real) || self.inside(&real).is_some())
        {
            self.bytes += text.len();
            self.view.replaced.insert(real, text);
        }
    }

    /// Returns the path inside. If the workdir appears at another path, the folder's own path may
    /// be in use, so it is mounted elsewhere.
    fn mount(&mut self, source: &Path, access: Access) -> PathBuf {
        let elsewhere = || format!("{OWN}/git/{}", self.view.mounts.len()).into();
        let target = if self.is_moved() { elsewhere() } else { source.to_owned() };
        self.view.mounts.push(Mount { source: source.to_owned(), target: target.clone(), access });
        target
    }

    /// Where a canonical path appears, if it lies in the workdir or in what git has brought.
    fn inside(&self, path: &Path) -> Option<PathBuf> {
        [&self.input.spec.workdir].into_iter().chain(&self.view.mounts).find_map(|mount| {
            Some(mount.target.iter().chain(path.strip_prefix(&mount.source).ok()?).collect())
        })
    }

    /// The folders in a git folder that are not git's.
    fn foreign_folders(
        &mut self,
        top: &Path,
        folder: &Path,
    ) -> impl Iterator<Item = PathBuf> + use<> {
        let folders = self.children(top, folder, FileType::is_dir).into_iter();
        folders.filter(|path| !has_name(path, &CONTROL_FILES) && !has_name(path, &DATA_FOLDERS))
    }

    fn children(
        &mut self,
        top: &Path,
        folder: &Path,
        wanted: fn(&FileType) -> bool,
    ) -> Vec<PathBuf> {
        children(folder, wanted).unwrap_or_else(|_| {
            self.oversized = Some((folder.to_owned(), top.to_owned()));
            Vec::new()
        })
    }

    /// Whether this is a git folder of the repository that the sandbox can commit to.
    fn commits_to(&self, folder: &Path) -> bool {
        let target = self.view.commit_target.as_ref();
        target.is_some_and(|(target, _)| target.common == folder || target.folder == folder)
    }

    fn is_mounted(&self, path: &Path) -> bool {
        let mut mounts = self.input.spec.mounts.iter().chain([&self.input.spec.workdir]);
        mounts.any(|mount| path.starts_with(&mount.source))
    }

    fn is_over_budget(&self) -> bool {
        self.bytes > MAX_BYTES || self.began.elapsed() > MAX_TIME
    }

    fn hides_git(&self) -> bool {
        self.input.hidden.secrets.contains(Path::new(".git"), true)
    }

    fn is_moved(&self) -> bool {
        self.input.spec.workdir.target != self.workdir
    }

    fn unavailable(&mut self, why: &str) {
        self.view
            .notices
            .push(("git_unavailable", format!("git may not work in the sandbox: {why}")));
    }
}

/// Notices for the cases in which `--hide` covers less or more than the user may expect.
fn hiding_notices(hidden: &FoundSecrets) -> impl Iterator<Item = (&'static str, String)> {
    let unmatched = (!hidden.unmatched.is_empty()).then(|| {
        ("hidden_nothing", format!("nothing in the workdir matches --hide {:?}", hidden.unmatched))
    });
    let linked = hidden.linked_folders.first().map(|(link, folder)| {
        let message = format!(
            "folders that hidden links lead to are hidden too, such as {folder:?} for {link:?}; remove a link \
             that you do not know"
        );
        ("hidden_by_link", message)
    });
    unmatched.into_iter().chain(linked)
}
