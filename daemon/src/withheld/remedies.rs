//! Decides whether a failure on a path was the sandbox's doing, and which option would prevent it.
//!
//! The agent chooses these paths. So one is looked up only if the caller could mount it, and appears
//! in a message only as a quoted word.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_files::patterns::escape;
use cavvy_sandbox::{Access, OWN, RefusedWrite, Spec, is_system_path};
use rustix::fs::access;

use super::errors::{Cause, PrintedError};
use crate::config::Loaded;
use crate::plan::Settings;
use crate::request::{Caller, GitAccess, Options, Permissions};
use crate::runtime::Protections;
use crate::toolchains::{self, Workspace};

const OBEYED: &str =
    "is read-only, because programs outside the sandbox obey it; change it yourself";
/// How many of the paths in a turn's error messages are looked up, the latest first.
const MAX_LOOKUPS: usize = 128;
/// A longer path is not named.
const MAX_PATH: usize = 512;
/// What the sandbox has its own of, or no mount can show.
const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/dev", OWN];
/// What stays read-only in a git folder under `--git write`.
const GIT_SETTINGS: [&str; 4] = ["config", "config.lock", "hooks", "info"];

/// What a turn's sandbox was made from. Its methods may block.
pub struct Remedies {
    pub config: Arc<Loaded>,
    pub caller: Caller,
    pub settings: Arc<Settings>,
    pub spec: Spec,
    pub protections: Arc<Protections>,
    /// The workspaces of which the sandbox can read the rest.
    pub workspaces: Vec<Workspace>,
}

impl Remedies {
    pub(super) fn for_writes(
        &self,
        writes: &[RefusedWrite],
        errors: &[PrintedError],
    ) -> Vec<String> {
        let names = |error: &PrintedError, write: &RefusedWrite| {
            let name = write.path.file_name().unwrap_or_default().to_string_lossy();
            // git names the file that it wanted to lock.
            let name = name.trim_end_matches(".lock");
            let fits = |cause| (cause == Cause::Missing) == write.lacks_folder;
            error.cause.is_some_and(fits) && error.text.contains(name)
        };
        // Some programs give the cause alone.
        let is_bare = |error: &PrintedError| {
            let has_name = error.text.contains('/') || writes.iter().any(|it| names(error, it));
            error.cause == Some(Cause::ReadOnly) && !has_name
        };
        let unnamed = writes.last().filter(|_| errors.iter().any(is_bare));
        let mounts = self.options().mounts.iter().filter(|text| !text.ends_with(":rw"));
        let mounts: Vec<_> = mounts.filter_map(|text| toolchains::mounted_path(text)).collect();
        let remedy = |write: &RefusedWrite| {
            let is_printed = unnamed == Some(write) || errors.iter().any(|it| names(it, write));
            // Mercurial names the checkout, and not the file that it could not lock.
            let is_printed = is_printed
                || (write.path.ends_with(".hg/wlock")
                    && errors.iter().any(|it| it.cause == Some(Cause::ReadOnly)));
            self.for_write(write, is_printed, &mounts)
        };
        writes.iter().filter_map(remedy).collect()
    }

    /// Outside the workdir, the repository and the user's mounts, programs try many writes that they
    /// can do without. There a refusal counts only if the program has complained of it.
    fn for_write(
        &self,
        write: &RefusedWrite,
        is_printed: bool,
        mounts: &[PathBuf],
    ) -> Option<String> {
        let path = self.on_host(&write.path);
        if write.lacks_folder {
            let folder = path.parent().filter(|it| is_printed && self.is_missing_inside(it))?;
            return self.writable_mount(folder);
        } else if path.ancestors().any(is_git_folder) {
            return self.for_git(&path, is_printed);
        } else if let Some(message) = self.hidden().find(|it| path.starts_with(&it.0)) {
            return Some(message.1);
        } else if let Ok(inner) = path.strip_prefix(&self.spec.workdir.source)
            && self.spec.workdir.source.parent().is_some()
        {
            if self.spec.workdir.access == Access::ReadOnly {
                return Some(format!("the workdir is read-only; {}", self.permissions("")));
            }
            return Some(format!("{} {OBEYED}", word(inner)?)).filter(|_| is_printed);
        } else if let Some(Workspace { root, .. }) =
            self.workspaces.iter().find(|it| it.parts.iter().any(|part| path.starts_with(part)))
        {
            return Some(format!(
                "the rest of the workspace is read-only; -C {} makes all of it the workdir",
                word(root)?
            ));
        } else if let Some(mount) = mounts.iter().filter(|it| path.starts_with(it)).max() {
            return self.writable_mount(mount);
        } else if self
            .spec
            .mounts
            .iter()
            .any(|it| it.access == Access::Writable && path.starts_with(&it.source))
        {
            return Some(format!("{} {OBEYED}", word(&path)?)).filter(|_| is_printed);
        } else if !is_printed || KERNEL_FOLDERS.iter().any(|folder| path.starts_with(folder)) {
            return None;
        }
        let mut places = path.ancestors().take(2).filter(|place| self.may_look_at(place));
        places.find(|place| place.exists()).and_then(|place| self.writable_mount(place)).or_else(
            || {
                let rule = "only the workdir and what `--mount PATH:rw` names can be";
                Some(format!("{} cannot be written; {rule}", word(&path)?))
            },
        )
    }

    /// What no option gives back counts only if git has complained of it.
    fn for_git(&self, path: &Path, is_printed: bool) -> Option<String> {
        let for_good = |what: &str| {
            is_printed.then(|| {
                format!("{what}, and no option changes that; run the command outside the sandbox")
            })
        };
        let folder = path.ancestors().find(|it| is_git_folder(it)).unwrap_or(path);
        // A submodule's lie deeper, and a branch may have any name.
        let inner = path.strip_prefix(folder).unwrap_or(path).iter();
        if inner
            .take_while(|name| *name != "refs")
            .any(|name| GIT_SETTINGS.iter().any(|it| name == *it))
        {
            return for_good("git's configuration and hooks are read-only");
        }
        // A linked worktree or a submodule has a `.git` file, which names a folder elsewhere.
        let workdir = &self.spec.workdir.source;
        let dot_git = workdir.join(".git");
        let is_own = dot_git == folder || (dot_git.is_file() && !folder.starts_with(workdir));
        let is_own = is_own && !(dot_git.is_dir() && path.starts_with(dot_git.join("modules")));
        let Options { git, staged, background, .. } = self.options();
        let remedy = if !is_own {
            "--git write allows commits, with the top folder of that repository as the workdir"
                .into()
        } else if self.spec.workdir.access == Access::ReadOnly {
            self.permissions(" --git write")
        } else if *git == Some(GitAccess::Write) {
            return for_good("a part of the git folder is read-only");
        } else if *staged == Some(true) || *background == Some(true) {
            "--git write allows commits, in a session without --staged and --background".into()
        } else {
            "--git write allows commits".into()
        };
        Some(format!("the git repository is read-only; {remedy}"))
    }

    fn permissions(&self, also: &str) -> String {
        let levels =
            [(Permissions::Full, "full"), (Permissions::Edit, "edit"), (Permissions::Ask, "ask")];
        let is_allowed = |level| {
            self.config.host.check(&Options { permissions: Some(level), ..Options::default() })
        };
        match levels.into_iter().find(|(level, _)| is_allowed(*level).is_ok()) {
            Some((_, name)) => format!("--permissions {name}{also} allows changes"),
            None => "`max_permissions` under [host] allows no more".into(),
        }
    }

    fn writable_mount(&self, path: &Path) -> Option<String> {
        let (name, option) = (word(path)?, format!("{}:rw", path.to_str()?));
        if !self.would_mount(&option) {
            return (self.may_look_at(path) && path.exists())
                .then(|| format!("{name} cannot be written, and cannot be mounted with :rw"));
        }
        let is_read_only = self.spec.workdir.access == Access::ReadOnly;
        let unless = if is_read_only { ", without --permissions read-only" } else { "" };
        Some(format!("{name} cannot be written; --mount {name}:rw allows that{unless}"))
    }

    pub(super) fn for_reads(
        &self,
        writes: &[RefusedWrite],
        errors: &[PrintedError],
    ) -> Vec<String> {
        let mut messages = Vec::new();
        for (path, message) in self.hidden() {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let is_refused = |error: &PrintedError| {
                error.cause == Some(Cause::Forbidden) && error.text.contains(&*name)
            };
            messages.extend(errors.iter().any(is_refused).then_some(message));
        }
        // Without mounts, what the sandbox lacks exists and cannot be opened.
        let has_mounts = self.config.host.isolation == cavvy_sandbox::Isolation::Namespaces;
        let lacking = if has_mounts { Cause::Missing } else { Cause::Forbidden };
        let errors = errors.iter().rev().filter(|error| error.cause == Some(lacking));
        let names = errors.flat_map(PrintedError::names);
        let (outer, inner): (Vec<_>, Vec<_>) =
            names.partition(|name| ["/", "~/", "../"].iter().any(|start| name.starts_with(start)));
        let outer = outer.into_iter().take(MAX_LOOKUPS).filter_map(|name| self.absolute(name));
        // Node names a package, which `npm install FOLDER` and `npm link` make a link.
        let inner = inner.into_iter().take(MAX_LOOKUPS).flat_map(|name| {
            ["", "node_modules"].map(|folder| self.spec.workdir.target.join(folder).join(name))
        });
        let paths = outer.chain(inner).map(|path| self.through_links(self.on_host(&path)));
        let is_written = |path: &Path| writes.iter().any(|it| self.on_host(&it.path) == path);
        let missed = paths.filter(|path| self.is_missing_inside(path) && !is_written(path));
        messages.extend(missed.filter_map(|path| self.readable_mount(&path)));
        messages
    }

    /// Where the first link on a path in the workdir leads, if there is one.
    fn through_links(&self, path: PathBuf) -> PathBuf {
        let workdir = &self.spec.workdir.source;
        let steps =
            path.ancestors().take_while(|step| step.starts_with(workdir) && step != workdir);
        let mut steps = steps.collect::<Vec<_>>().into_iter().rev();
        let target = steps.find_map(|step| Some(step.parent()?.join(step.read_link().ok()?)));
        target.map_or(path, |target| self.on_host(&target))
    }

    /// The servers on the host's loopback that a command looked for on the sandbox's.
    pub(super) fn for_ports(&self, errors: &[PrintedError]) -> Vec<String> {
        let errors = errors.iter().filter(|error| error.cause == Some(Cause::Refused));
        let mut ports: Vec<_> = errors.flat_map(PrintedError::ports).take(MAX_LOOKUPS).collect();
        ports.retain(|port| {
            let (forward_in, permissions) = (vec![port.to_string()], Some(Permissions::ReadOnly));
            !self.options().forward_in.contains(&forward_in[0])
                && self.host_allows(&Options { forward_in, permissions, ..Options::default() })
        });
        let tables = ["/proc/net/tcp", "/proc/net/tcp6"].iter().filter(|_| !ports.is_empty());
        let sockets: String = tables.filter_map(|it| std::fs::read_to_string(it).ok()).collect();
        // The columns are a number, the local and the remote address, and the state.
        let listens = |port: &&u16| {
            let mut rows = sockets.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
            rows.any(|row| matches!(row[..], [_, local, _, "0A", ..] if local.ends_with(&format!(":{port:04X}"))))
        };
        let remedy = |port| {
            format!(
                "port {port} of your machine is not in the sandbox; --forward-in {port} lets the agent reach it"
            )
        };
        ports.iter().filter(listens).map(remedy).collect()
    }

    fn readable_mount(&self, path: &Path) -> Option<String> {
        let name = word(path)?;
        if !self.may_look_at(path) || access(path, rustix::fs::Access::READ_OK).is_err() {
            None
        } else if self.would_mount(path.to_str()?) {
            Some(format!("{name} is not in the sandbox; --mount {name} lets the agent read it"))
        } else {
            // The daemon's own files are not the caller's business.
            let is_private = crate::dir_tree::any_holds(&self.config.hidden, path);
            (!is_private).then(|| format!("{name} is not in the sandbox, and cannot be mounted"))
        }
    }

    /// Each hidden file and folder of the host, with what the user is told of it.
    fn hidden(&self) -> impl Iterator<Item = (PathBuf, String)> {
        let workdir = &self.spec.workdir.source;
        let by_option = self.protections.hidden.paths.iter().filter_map(move |path| {
            let message = format!("{} is hidden by --hide; --reset hide shows it", word(path)?);
            Some((workdir.join(path), message))
        });
        let unless =
            if self.options().deny_rules.is_empty() { "" } else { ", unless a deny rule names it" };
        let secrets = self.protections.secrets().filter_map(move |path| {
            let (name, pattern) = match path.strip_prefix(workdir) {
                Ok(inner) => (word(inner)?, inner.as_os_str()),
                Err(_) => (word(path)?, path.file_name()?),
            };
            let option = word(escape(pattern.to_str()?).as_ref())?;
            let message = format!("{name} is hidden as a secret; --show {option} shows it{unless}");
            Some((path.to_owned(), message))
        });
        by_option.chain(secrets)
    }

    /// Whether the path is neither in nor on the way to anything that the sandbox shows.
    fn is_missing_inside(&self, path: &Path) -> bool {
        let mounts = self.spec.mounts.iter().chain([&self.spec.workdir]);
        let mut shown = mounts.chain(&self.protections.git.mounts).map(|mount| &mount.source);
        !is_system_path(path)
            && !KERNEL_FOLDERS.iter().any(|folder| path.starts_with(folder))
            && !["/tmp", "/var/tmp", "/etc"].iter().any(|own| Path::new(own).starts_with(path))
            && !shown.any(|shown| path.starts_with(shown) || shown.starts_with(path))
    }

    /// Whether `[host]` would let this caller mount the path. The answer does not tell if it exists.
    fn may_look_at(&self, path: &Path) -> bool {
        path.to_str().is_some_and(|path| self.host_allows(&only_mount(path)))
    }

    fn host_allows(&self, options: &Options) -> bool {
        let host = &self.config.host;
        host.check(options).is_ok()
            && host.check_named(&self.caller, options, std::iter::empty()).is_ok()
    }

    fn would_mount(&self, option: &str) -> bool {
        let (options, workdir) = (only_mount(option), &self.spec.workdir.source);
        self.host_allows(&options)
            && toolchains::check_options(&options, &self.config, workdir).is_ok()
    }

    /// A relative path is taken to start at the workdir.
    fn absolute(&self, word: &str) -> Option<PathBuf> {
        Some(match word.strip_prefix("~/") {
            Some(rest) => self.spec.host_home.as_ref()?.join(rest),
            None => self.spec.workdir.target.join(word),
        })
    }

    /// The host's name, without `..`, for an absolute path in the sandbox.
    fn on_host(&self, inside: &Path) -> PathBuf {
        let path = cavvy_proto::paths::lexical(inside);
        let workdir = &self.spec.workdir;
        match path.strip_prefix(&workdir.target) {
            Ok(inner) => workdir.source.iter().chain(inner).collect(),
            Err(_) => path,
        }
    }

    fn options(&self) -> &Options {
        self.settings.options()
    }
}

fn only_mount(option: &str) -> Options {
    let permissions = Some(Permissions::ReadOnly);
    Options { mounts: vec![option.into()], permissions, ..Options::default() }
}

fn is_git_folder(path: &Path) -> bool {
    path.ends_with(".git") || path.extension().is_some_and(|extension| extension == "git")
}

/// A path as one word for a shell, unless it is too long or has characters that could not be seen.
fn word(path: &Path) -> Option<String> {
    let is_plain = |c: char| !c.is_control() && (c.is_ascii() || c.is_alphanumeric());
    let text = path.to_str().filter(|text| text.len() <= MAX_PATH && text.chars().all(is_plain))?;
    // A mount's option would end at such a colon.
    let text = Some(text).filter(|text| !text.ends_with(":rw") && !text.ends_with(":ro"))?;
    shlex::try_quote(text).ok().map(String::from)
}
