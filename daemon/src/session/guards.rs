//! What a sandbox must not read or change in its workdir: hidden files, and what git obeys.
//!
//! It is worked out before every turn, and a warm sandbox serves only if nothing differs.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_files::{Files, Findings, Globs, Secrets};
use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::{Access, Spec, StandIn};
use tempfile::{NamedTempFile, TempPath};

use super::Services;
use super::credentials::Credentials;
use super::events::notice;
use super::plan::Launch;
use crate::blocking::blocking;
use crate::git_guard::{self, Identity, LogCopy, Site, View};
use crate::request::options::{GitAccess, Options, Permissions};
use crate::request::refusal::Refusal;

/// What a session's options ask for.
#[derive(Debug, Clone, PartialEq)]
pub struct Precautions {
    hide: Vec<String>,
    commits: bool,
}

impl Precautions {
    pub fn of(options: &Options) -> Self {
        let writable = options.permissions != Some(Permissions::ReadOnly);
        Self {
            hide: options.hide.clone(),
            commits: writable && options.git == Some(GitAccess::Write),
        }
    }

    /// Refuses options that cannot be kept.
    pub fn check(options: &Options) -> Result<(), Refusal> {
        let precautions = Self::of(options);
        precautions.globs()?;
        let clash = [
            (options.staged, "--staged, because an apply brings files and no commits"),
            (options.background, "--background, because .git is checked when the turn ends"),
        ];
        match clash.iter().find(|(chosen, _)| precautions.commits && *chosen == Some(true)) {
            Some((_, why)) => {
                Err(Refusal::invalid(format!("--git write does not go with {why}; leave one out")))
            }
            None => Ok(()),
        }
    }

    fn globs(&self) -> Result<Globs, Refusal> {
        Globs::new(&self.hide)
            .map_err(|error| Refusal::invalid(format!("cannot hide files: {error}")))
    }

    /// The tracker for what a sandbox has written, which cannot be another name of a secret.
    pub fn files(&self, services: &Services) -> Result<Files, Refusal> {
        Ok(services.files.hiding(self.globs()?.into()))
    }

    /// The secrets in a workdir, with all their names. It may block.
    pub fn secrets(&self, services: &Services, workdir: &Path) -> Result<Secrets, Refusal> {
        Ok(services.files.find_secrets(workdir, self.globs()?)?.secrets)
    }

    /// The tracker for the workdir itself, as it is now.
    pub async fn files_in(&self, services: &Services, workdir: &Path) -> Result<Files, Refusal> {
        let (files, globs, workdir) = (services.files.clone(), self.globs()?, workdir.to_owned());
        let found = blocking(move || files.find_secrets(&workdir, globs)).await?;
        Ok(services.files.hiding(found.secrets))
    }
}

#[derive(Debug, PartialEq)]
pub struct Guards {
    pub workdir: PathBuf,
    pub hidden: Findings,
    pub git: View,
    /// The names in the workdir that the runtime must not see, and that exist.
    pub masked: Vec<&'static str>,
    credentials: Credentials,
    /// Whether nothing keeps the sandbox from what git obeys.
    pub exposed: bool,
    /// The paths of the host to conceal.
    concealed: Vec<PathBuf>,
    /// A mount goes with the file that it lies on, if the user replaces that.
    anchors: Vec<Option<Identity>>,
}

/// The files that a sandbox has in place of git's.
pub struct StandIns {
    _indexes: Vec<TempPath>,
    pub logs: Vec<LogCopy>,
}

impl Guards {
    pub async fn survey(services: &Arc<Services>, launch: &Launch) -> Result<Arc<Self>, Refusal> {
        let (services, launch) = (services.clone(), launch.clone());
        blocking(move || Self::look(&services, &launch).map(Arc::new)).await
    }

    fn look(services: &Services, launch: &Launch) -> Result<Self, Refusal> {
        let Launch { spec, precautions, .. } = launch;
        let workdir = spec.workdir.source.clone();
        let hidden = services.files.find_secrets(&workdir, precautions.globs()?)?;
        let credentials = launch.credentials.run(services, &workdir)?.without(&hidden.secrets);
        let masks = launch.agent.iter().flat_map(|agent| agent.harness.masks).map(|mask| mask.0);
        let masked: Vec<_> =
            masks.filter(|name| workdir.join(name).symlink_metadata().is_ok()).collect();
        // git would fail on these, or commit their placeholders.
        let paths = hidden.paths.iter().cloned().chain(credentials.in_workdir());
        let paths = paths.chain(masked.iter().map(PathBuf::from)).collect();
        let is_private = |path: &Path| {
            services
                .config()
                .hidden
                .iter()
                .filter_map(|it| it.canonicalize().ok())
                .any(|it| path.starts_with(it))
        };
        let git = View::of(&Site {
            spec,
            commits: precautions.commits,
            hidden: &Findings { paths, ..hidden.clone() },
            masked: &masked,
            homes: &services.homes,
            provenance: &services.provenance,
            may_show: &|path| {
                services.config().host.allows_repository(&workdir, path) && !is_private(path)
            },
        })?;
        for folder in &git.shield.writable {
            // The folders in the daemon's state hold no repository of the user's.
            if *folder == workdir || !is_private(folder) {
                services.provenance.record(folder).map_err(|error| {
                    Refusal::storage(format!(
                        "cannot record that {folder:?} is given to a sandbox: {error}"
                    ))
                })?;
            }
        }

        // A link with a matching name must not take away what the sandbox runs on.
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
        let covered = git
            .replaced
            .keys()
            .chain(git.logs.keys())
            .chain(git.indexes.iter().map(|index| &index.file));
        let targets = concealed.iter().map(PathBuf::as_path).chain(credentials.paths());
        let targets: Vec<_> = targets.filter_map(|path| path.canonicalize().ok()).collect();
        let anchors = shown.chain(covered).chain(&git.shield.frozen).chain(&targets);
        let anchors = anchors.map(|path| git_guard::identity(path)).collect();
        let exposed = super::landlock::exposes_git(&services.config().host);
        Ok(Self { workdir, hidden, git, masked, credentials, exposed, concealed, anchors })
    }

    /// Adds these to a spec.
    pub async fn apply(
        self: &Arc<Self>,
        services: &Services,
        spec: &mut Spec,
    ) -> Result<StandIns, Refusal> {
        let Self { git, concealed, credentials, .. } = &**self;
        credentials.apply(services.config().host.isolation, spec)?;
        spec.mounts.extend(git.mounts.iter().cloned());
        spec.files.extend(git.files.iter().cloned());
        let is_writable =
            spec.mounts.iter().chain([&spec.workdir]).any(|it| it.access == Access::Writable);
        spec.guards.frozen.extend(git.shield.named.iter().filter(|_| is_writable).cloned());
        spec.guards.concealed.extend(concealed.iter().cloned());
        let texts =
            git.replaced.iter().map(|(path, text)| (path.clone(), StandIn::Text(text.clone())));
        spec.guards.replaced.extend(texts);
        let mut indexes = Vec::new();
        for index in git.indexes.iter().cloned() {
            let (guards, scratch, path) =
                (self.clone(), services.state.scratch(), index.file.clone());
            let write = move || {
                let is_covered = |path: &Path| {
                    guards.hidden.secrets.contains(path, false)
                        || guards.masked.iter().any(|name| path.starts_with(name))
                };
                let Some(bytes) = index.stand_in(&guards.workdir, is_covered) else {
                    return Ok(None);
                };
                let mut file = NamedTempFile::new_in(scratch)?;
                file.write_all(&bytes).map(|()| Some(file.into_temp_path()))
            };
            let written = blocking(write).await;
            if let Some(file) = written
                .map_err(|error| Refusal::storage(format!("cannot copy {path:?}: {error}")))?
            {
                spec.guards
                    .replaced
                    .push((path, StandIn::File(file.to_path_buf(), Access::ReadOnly)));
                indexes.push(file);
            }
        }
        let (guards, scratch) = (self.clone(), services.state.scratch());
        let copy = move || {
            let logs = guards.git.logs.iter();
            logs.map(|(path, text)| LogCopy::new(path, text, &scratch))
                .collect::<Result<Vec<_>, _>>()
        };
        let logs = blocking(copy)
            .await
            .map_err(|error| Refusal::storage(format!("cannot copy git's logs: {error}")))?;
        for (path, copy) in git.logs.keys().zip(&logs) {
            spec.guards.frozen.push(path.clone());
            spec.guards
                .replaced
                .push((path.clone(), StandIn::File(copy.path().into(), Access::Writable)));
        }
        Ok(StandIns { _indexes: indexes, logs })
    }

    pub fn notices(&self) -> impl Iterator<Item = Kind> {
        let closed = self.hidden.closed.first().map(|folder| {
            notice(
                "hidden_closed",
                format!("folders that cannot be searched, such as {folder:?}, are hidden whole"),
            )
        });
        self.git
            .notices
            .iter()
            .map(|(code, message)| notice(code, message))
            .chain(closed)
            .chain(self.credentials.notices())
    }
}
