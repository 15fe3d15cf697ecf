//! Finds and hides the credentials that a sandbox would see in its workdir and in mounted folders.
//! Files that Claude Code's `Read` deny rules name are hidden in the same way.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cavvy_files::patterns::escape;
use cavvy_files::{Cover, Files, FoundSecrets, Globs, SearchingSession, is_in_private_folder};
use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::{Access, Isolation, Replacement, Spec};

use super::workspace::WorkspaceFolder;
use super::{deny_rules, restrictions};
use crate::config::Loaded;
use crate::events::notice;
use crate::harness::COMMAND;
use crate::journal::Record;
use crate::request::{Options, Reason, Refusal};

/// How many files a notice names.
const NAMED_FILES: usize = 25;

type Covers = BTreeMap<PathBuf, Cover>;

/// The inputs of the search for credentials that one session's sandbox could read.
#[derive(Debug, Clone, PartialEq)]
pub struct CredentialSearch {
    author: SearchingSession,
    show: Vec<String>,
    mounts: Vec<String>,
    pub(super) deny_rules: Vec<String>,
    /// The workdir's path inside the sandbox.
    first_path: String,
    /// What the sandbox sees of the workspaces around the workdir.
    pub(super) workspace: Vec<WorkspaceFolder>,
}

/// The files that a search found and that the sandbox must not read, by their paths on the host.
#[derive(Debug, Default, PartialEq)]
pub struct Credentials {
    workdir: PathBuf,
    covers: Covers,
    /// Whether a `Read` rule names some of them.
    has_denied: bool,
    /// The patterns of `show` that name nothing.
    unmatched: Vec<String>,
    /// Env files with real keys that git tracks, which stay readable.
    in_git: Vec<PathBuf>,
    /// The folders of version control systems in the rest of a workspace, which may hold logins.
    histories: Vec<PathBuf>,
}

impl CredentialSearch {
    pub fn of(record: &Record, options: &Options) -> Self {
        let author = SearchingSession { session: record.id.to_string(), since: record.created };
        let has_agent = options.harness.as_deref() != Some(COMMAND);
        Self {
            author,
            show: options.show.clone(),
            mounts: options.mounts.clone(),
            deny_rules: if has_agent { options.deny_rules.clone() } else { Vec::new() },
            first_path: record.first_path.clone(),
            workspace: Vec::new(),
        }
    }

    /// It may block.
    pub fn run(
        &self,
        files: &Files,
        config: &Loaded,
        workdir: &Path,
    ) -> Result<Credentials, Refusal> {
        let Credentials { mut covers, mut in_git, histories, .. } =
            self.by_default(files, config, workdir)?;
        // A pattern may be for a mounted folder, and matters only while something is hidden.
        let unmatched = match Globs::new(&self.show) {
            Ok(show) if self.mounts.is_empty() && !covers.is_empty() => {
                files.shown_in_vain(workdir, show)?
            }
            _ => Vec::new(),
        };
        let denied = self.by_rules(files, config, workdir)?;
        let is_in_denied = |path: &Path| {
            let inside = path.strip_prefix(workdir);
            inside.is_ok_and(|it| it.ancestors().skip(1).any(|it| denied.contains_key(it)))
        };
        covers.retain(|path, _| !is_in_denied(path));
        let has_denied = !denied.is_empty();
        for (path, cover) in denied {
            let path = workdir.join(path);
            if !path.ancestors().any(|it| covers.contains_key(it)) {
                covers.insert(path, cover);
            }
        }
        for folder in &self.workspace {
            covers.extend(hidden_in(folder, files, workdir)?);
        }
        in_git.retain(|path| !covers.contains_key(path));
        in_git.sort();
        in_git.dedup();
        Ok(Credentials {
            workdir: workdir.to_owned(),
            covers,
            has_denied,
            unmatched,
            in_git,
            histories,
        })
    }

    /// The files that deny rules forbid to read, by their paths relative to the workdir.
    fn by_rules(&self, files: &Files, config: &Loaded, workdir: &Path) -> Result<Covers, Refusal> {
        // Without mounts the rules still bind the calls that name a file, as in Claude Code itself.
        if self.deny_rules.is_empty() || config.host.isolation == Isolation::Landlock {
            return Ok(Covers::new());
        }
        let (home, path) = (cavvy_proto::paths::home(), workdir.to_string_lossy());
        let base = restrictions::pattern_base(&path, &self.first_path, home.as_deref());
        let globs = deny_rules::unreadable(&self.deny_rules, base)?;
        Ok(files.find_unreadable(workdir, globs)?)
    }

    /// What is hidden by default, and the env files that stay readable because git tracks them.
    fn by_default(
        &self,
        files: &Files,
        config: &Loaded,
        workdir: &Path,
    ) -> Result<Credentials, Refusal> {
        let show = |folder: &Path, asked: &[PathBuf]| {
            let asked = asked.iter().filter_map(|it| it.strip_prefix(folder).ok()?.to_str());
            let asked = asked.map(|path| format!("/{}", escape(path)));
            Globs::new(&self.show.iter().cloned().chain(asked).collect::<Vec<_>>())
                .map_err(|error| Refusal::invalid(format!("cannot use `show`: {error}")))
        };
        let mut in_git = Vec::new();
        let mut find = |folder: &Path, asked: &[PathBuf]| -> Result<_, Refusal> {
            let (found, tracked) =
                files.find_credentials(folder, show(folder, asked)?, &self.author)?;
            in_git.extend(tracked.iter().map(|path| folder.join(path)));
            Ok(Vec::from_iter(found.into_iter().map(|(path, cover)| (folder.join(path), cover))))
        };
        let mut covers = BTreeMap::new();
        // An upload has no repository to tell what is tracked, and its sender has left the credentials out.
        let upload = workdir.file_name().and_then(|name| config.host.upload(name.to_str()?));
        if upload.as_deref() != Some(workdir) {
            covers.extend(find(workdir, &[])?);
        }
        // A user who mounts a file, or a folder such as `~/.aws`, wants the sandbox to read it.
        let mounts = self.mounts.iter().filter_map(|text| crate::toolchains::mounted_path(text));
        let (asked, folders): (Vec<_>, Vec<_>) =
            mounts.partition(|path| !path.is_dir() || is_in_private_folder(path));
        let is_searched = |folder: &&PathBuf| {
            !folder.starts_with(workdir)
                && !cavvy_sandbox::is_system_path(folder)
                && config.host.allows_mount(folder)
        };
        let workspace = self.workspace.iter().map(|folder| &folder.path);
        for folder in folders.iter().filter(is_searched).chain(workspace.clone()) {
            let found = find(folder, &asked)?.into_iter();
            covers.extend(found.filter(|(path, _)| !path.starts_with(workdir)));
        }
        let mut histories = Vec::new();
        for folder in workspace {
            let is_asked = |path: &Path| {
                folders.iter().any(|it| path.starts_with(it) && it.starts_with(folder))
            };
            let found = files.find_histories(folder, show(folder, &asked)?)?.into_iter();
            histories.extend(found.filter(|it| {
                !it.starts_with(workdir) && !workdir.starts_with(it) && !is_asked(it)
            }));
        }
        Ok(Credentials { covers, in_git, histories, ..Credentials::default() })
    }
}

/// What the session's patterns name in a workspace, beside the workdir.
fn hidden_in(folder: &WorkspaceFolder, files: &Files, workdir: &Path) -> Result<Covers, Refusal> {
    let WorkspaceFolder { path: root, hide, denied } = folder;
    let FoundSecrets { paths, closed, .. } = files.find_secrets(root, hide.clone())?;
    let hidden = paths.into_iter().chain(closed).map(|path| (path, Cover::Unreadable));
    let all = files.find_unreadable(root, denied.clone())?.into_iter().chain(hidden);
    // What a link leads to is among the paths under its real name.
    let is_beside = |path: &Path| {
        let is_real = path.canonicalize().is_ok_and(|real| real == path);
        is_real && !path.starts_with(workdir) && !workdir.starts_with(path)
    };
    Ok(all.map(|(path, cover)| (root.join(path), cover)).filter(|it| is_beside(&it.0)).collect())
}

impl Credentials {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.covers.keys().map(PathBuf::as_path)
    }

    /// The hidden files that are in the workdir, by their relative paths.
    pub fn in_workdir(&self) -> impl Iterator<Item = PathBuf> {
        self.paths().filter_map(|path| Some(path.strip_prefix(&self.workdir).ok()?.into()))
    }

    /// Leaves out those that `--hide` covers anyway.
    pub fn without(mut self, hidden: &cavvy_files::Secrets) -> Self {
        let workdir = &self.workdir;
        let is_open = |path: &PathBuf| {
            !path.strip_prefix(workdir).is_ok_and(|inside| hidden.contains(inside, path.is_dir()))
        };
        self.covers.retain(|path, _| is_open(path));
        self.in_git.retain(is_open);
        self
    }

    /// The spec has to have the mounts that git needs.
    pub fn apply(&self, isolation: Isolation, spec: &mut Spec) -> Result<(), Refusal> {
        let histories =
            self.histories.iter().filter(|it| spec.mounts.iter().all(|mount| mount.source != **it));
        spec.guards
            .replaced
            .extend(histories.map(|it| (it.clone(), Replacement::Text(String::new()))));
        for (path, cover) in &self.covers {
            match (isolation, cover) {
                (Isolation::Landlock, _) => {
                    self.check_read_only(path, spec)?;
                    spec.covers.push((path.clone(), String::new()));
                }
                (Isolation::Namespaces, Cover::Unreadable) => {
                    spec.guards.concealed.push(path.clone())
                }
                (Isolation::Namespaces, Cover::Masked(text)) => {
                    // Otherwise the agent could move its folder to where the next search does not look.
                    spec.guards.frozen.push(path.clone());
                    let real = path.canonicalize().ok();
                    spec.guards
                        .replaced
                        .extend(real.map(|it| (it, Replacement::Text(text.clone()))));
                }
            }
        }
        Ok(())
    }

    /// Landlock cannot take a right back inside a writable folder.
    fn check_read_only(&self, path: &Path, spec: &Spec) -> Result<(), Refusal> {
        let mut mounts = spec.mounts.iter().chain([&spec.workdir]);
        if !mounts.any(|it| it.access == Access::Writable && path.starts_with(&it.source)) {
            return Ok(());
        }
        let message = format!(
            "isolation = \"landlock\" cannot hide secrets in a writable folder: {}; move them away, use \
             --permissions read-only, or let the agent read them with --show GLOB",
            self.names(self.paths())
        );
        Err(Refusal::new(Reason::SandboxUnavailable, message))
    }

    pub fn notices(&self) -> impl Iterator<Item = Kind> {
        let hidden = (!self.covers.is_empty()).then(|| {
            let unmatched = match &self.unmatched[..] {
                [] => String::new(),
                patterns => format!(". No secret matches --show {patterns:?}"),
            };
            let message = format!(
                "secrets are hidden from the sandbox: {}; `--show GLOB` lets it read and change one{}{unmatched}",
                self.names(self.paths()),
                self.exception()
            );
            notice("secrets_hidden", message)
        });
        let tracked = (!self.in_git.is_empty()).then(|| {
            let message = format!(
                "the sandbox can read the keys in {}, because git tracks them; `git rm --cached FILE` \
                 has one hidden, and `--show GLOB` ends this notice",
                self.names(self.in_git.iter().map(PathBuf::as_path))
            );
            notice("secrets_in_git", message)
        });
        hidden.into_iter().chain(tracked)
    }

    /// A note for the model, which would otherwise take a placeholder for an error, or try to
    /// replace the file.
    pub fn note(&self) -> Option<String> {
        (!self.covers.is_empty()).then(|| {
            format!(
                "These files hold the user's secrets: {}. Each is unreadable, or shown with placeholders for its \
                 secret values. The real files are intact. You cannot change, move or remove them or their folders. \
                 If your task needs that, tell the user, who can run again with `--show NAME`{}.",
                self.names(self.paths()),
                self.exception()
            )
        })
    }

    fn exception(&self) -> &'static str {
        if self.has_denied { ", unless a Read rule in Claude Code's settings names it" } else { "" }
    }

    fn names<'a>(&self, paths: impl Iterator<Item = &'a Path>) -> String {
        let mut paths: Vec<_> =
            paths.map(|path| path.strip_prefix(&self.workdir).unwrap_or(path)).collect();
        paths.sort_by_key(|path| path.iter().count());
        let named: Vec<_> =
            paths.iter().take(NAMED_FILES).map(|path| format!("{path:?}")).collect();
        match paths.len() - named.len() {
            0 => named.join(", "),
            more => format!("{} and {more} more", named.join(", ")),
        }
    }
}
