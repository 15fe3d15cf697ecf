//! What a sandbox must not read or change in its workdir: hidden files, and the configuration and
//! hooks that git would run.
//!
//! These are computed before every turn, and a warm sandbox is reused only if they are unchanged.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_files::FoundSecrets;
use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::{Access, Replacement, Spec};
use tempfile::{NamedTempFile, TempPath};

use super::Launcher;
use crate::blocking::blocking;
use crate::events::notice;
use crate::git_guard::{
    self, FileIdentity, GitActivity, GitView, GitViewInput, LogCopy, WriteGuard,
};
use crate::plan::{Credentials, Launch, landlock};
use crate::request::{Refusal, SessionId};

/// The paths that are hidden from one sandbox or read-only in it, as found just before a turn.
#[derive(Debug, PartialEq)]
pub struct Protections {
    pub workdir: PathBuf,
    pub hidden: FoundSecrets,
    pub git: GitView,
    /// The names in the workdir that the runtime must not see, and that exist.
    pub masked: Vec<String>,
    credentials: Credentials,
    /// Whether the sandbox can write git's configuration and hooks, as under `unprotected_git`.
    pub exposed: bool,
    /// The paths of the host to conceal.
    concealed: Vec<PathBuf>,
    /// The identities of the files that are mounted over. If the user replaces one, its mount is
    /// lost, and the sandbox has to be rebuilt.
    mount_ids: Vec<Option<FileIdentity>>,
}

/// The copies of git's indexes and reflogs that are mounted in place of the real ones.
pub struct GitCopies {
    _indexes: Vec<TempPath>,
    pub logs: Vec<LogCopy>,
}

impl Protections {
    pub async fn inspect(
        launcher: &Arc<Launcher>,
        session: &SessionId,
        launch: &Launch,
    ) -> Result<Arc<Self>, Refusal> {
        let stage =
            launch.staged.then(|| launcher.stage(session, &launch.spec.workdir.source).upper());
        let (launcher, launch) = (launcher.clone(), launch.clone());
        blocking(move || Self::inspect_blocking(&launcher, &launch, stage).map(Arc::new)).await
    }

    fn inspect_blocking(
        launcher: &Launcher,
        launch: &Launch,
        stage: Option<PathBuf>,
    ) -> Result<Self, Refusal> {
        let Launch { spec, protection, .. } = launch;
        let (config, workdir) = (launcher.config.get(), spec.workdir.source.clone());
        let hidden = launcher.files.find_secrets(&workdir, protection.globs()?)?;
        let credentials = launch.credentials.run(&launcher.files, &config, &workdir)?;
        let credentials = credentials.without(&hidden.secrets);
        let masks =
            launch.agent.iter().flat_map(|agent| &agent.harness.masks).map(|mask| mask.0.clone());
        let layers = || stage.iter().chain([&workdir]);
        let exists = |name: &String| layers().any(|it| it.join(name).symlink_metadata().is_ok());
        let masked: Vec<_> = masks.filter(exists).collect();
        // git would fail on these, or commit their placeholders.
        let paths = hidden.paths.iter().cloned().chain(credentials.in_workdir());
        let paths = paths.chain(masked.iter().map(PathBuf::from)).collect();
        let is_private = |path: &Path| crate::dir_tree::any_holds(&config.hidden, path);
        let exposed = landlock::exposes_git(&config.host);
        let git = GitView::of(&GitViewInput {
            spec,
            commits: protection.commits,
            is_exposed: exposed,
            hidden: &FoundSecrets { paths, ..hidden.clone() },
            masked: &masked,
            homes: crate::home::real_paths(),
            writable_since: &launcher.writable_since,
            may_show: &|path| config.host.allows_repository(&workdir, path) && !is_private(path),
        })?;
        for folder in &git.protected.writable {
            // The folders in the daemon's state hold no repository of the user's.
            if *folder == workdir || !is_private(folder) {
                launcher.writable_since.record(folder).map_err(|error| {
                    Refusal::storage(format!(
                        "cannot record that {folder:?} is given to a sandbox: {error}"
                    ))
                })?;
            }
        }

        // A symlink that matches a pattern must not hide the workdir, a system folder or the
        // daemon's state.
        let is_vital = |path: &PathBuf| {
            path.canonicalize().is_ok_and(|real| {
                workdir.starts_with(&real)
                    || (!real.starts_with(&workdir)
                        && (cavvy_sandbox::is_system_path(&real) || is_private(&real)))
            })
        };
        let concealed = hidden.paths.iter().chain(&hidden.closed).map(|path| workdir.join(path));
        let concealed: Vec<_> = concealed.filter(|path| !is_vital(path)).collect();
        let shown = git.mounts.iter().map(|mount| &mount.source);
        let indexes = git.indexes.iter().map(|index| &index.file);
        let covered = git.replaced.keys().chain(git.logs.keys()).chain(indexes);
        let targets = concealed.iter().map(PathBuf::as_path).chain(credentials.paths());
        let targets: Vec<_> = targets.filter_map(|path| path.canonicalize().ok()).collect();
        let mount_ids = shown.chain(covered).chain(&git.protected.frozen).chain(&targets);
        let mount_ids = mount_ids.map(|path| git_guard::identity(path)).collect();
        Ok(Self { workdir, hidden, git, masked, credentials, exposed, concealed, mount_ids })
    }

    /// Adds the protections to a sandbox's spec, and writes the copies that they need.
    pub async fn apply(
        self: &Arc<Self>,
        launcher: &Launcher,
        spec: &mut Spec,
    ) -> Result<GitCopies, Refusal> {
        let Self { git, concealed, credentials, .. } = &**self;
        spec.mounts.extend(git.mounts.iter().cloned());
        credentials.apply(launcher.config.get().host.isolation, spec)?;
        spec.files.extend(git.files.iter().cloned());
        let is_writable =
            spec.mounts.iter().chain([&spec.workdir]).any(|it| it.access == Access::Writable);
        spec.guards.frozen.extend(git.protected.named.iter().filter(|_| is_writable).cloned());
        spec.guards.announced = git.protected.roots_outside(&self.workdir);
        let unchangeable = git.unchangeable.all().filter_map(|path| path.to_str());
        spec.guards.skipped_by_git = unchangeable.map(str::to_owned).collect();
        spec.guards.concealed.extend(concealed.iter().cloned());
        let texts =
            git.replaced.iter().map(|(path, text)| (path.clone(), Replacement::Text(text.clone())));
        spec.guards.replaced.extend(texts);
        let mut indexes = Vec::new();
        for index in git.indexes.iter().cloned() {
            let (protections, scratch, path) =
                (self.clone(), launcher.state.scratch(), index.file.clone());
            let write = move || {
                let is_covered = |path: &Path| {
                    protections.hidden.secrets.contains(path, false)
                        || protections.masked.iter().any(|name| path.starts_with(name))
                };
                let Some(bytes) = index.stand_in(&protections.workdir, is_covered) else {
                    return Ok(None);
                };
                let mut file = NamedTempFile::new_in(scratch)?;
                file.write_all(&bytes).map(|()| Some(file.into_temp_path()))
            };
            let failed = |error| Refusal::storage(format!("cannot copy {path:?}: {error}"));
            if let Some(file) = blocking(write).await.map_err(failed)? {
                let copy = Replacement::File(file.to_path_buf(), Access::ReadOnly);
                spec.guards.replaced.push((path, copy));
                indexes.push(file);
            }
        }
        let (protections, scratch) = (self.clone(), launcher.state.scratch());
        let copy = move || {
            let logs = protections.git.logs.iter();
            logs.map(|(path, text)| LogCopy::new(path, text, &scratch))
                .collect::<Result<Vec<_>, _>>()
        };
        let logs = blocking(copy)
            .await
            .map_err(|error| Refusal::storage(format!("cannot copy git's logs: {error}")))?;
        for (path, copy) in git.logs.keys().zip(&logs) {
            spec.guards.frozen.push(path.clone());
            let copy = Replacement::File(copy.path().into(), Access::Writable);
            spec.guards.replaced.push((path.clone(), copy));
        }
        Ok(GitCopies { _indexes: indexes, logs })
    }

    pub fn write_guard(&self, activity: Arc<GitActivity>) -> WriteGuard {
        WriteGuard::new(&self.git, &self.workdir, self.exposed, activity)
    }

    /// The host's paths of the credentials that are hidden.
    pub fn secrets(&self) -> impl Iterator<Item = &Path> {
        self.credentials.paths()
    }

    /// Whether the sandbox cannot read this path from the workdir.
    pub fn hides(&self, path: &Path) -> bool {
        let on_host = self.workdir.join(path);
        self.hidden.secrets.contains(path, false)
            || self.hidden.closed.iter().any(|folder| path.starts_with(folder))
            || self.secrets().any(|secret| on_host.starts_with(secret))
    }

    pub fn notices(&self) -> impl Iterator<Item = Kind> {
        let closed = self.hidden.closed.first().map(|folder| {
            notice(
                "hidden_closed",
                format!("folders that cannot be searched, such as {folder:?}, are hidden whole"),
            )
        });
        let git = self.git.notices.iter().map(|(code, message)| notice(code, message));
        git.chain(closed).chain(self.credentials.notices())
    }
}
