//! Finds the credentials that a sandbox would see, in its workdir and in mounted folders, and covers them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cavvy_files::{Author, Cover, Globs, is_in_private_folder};
use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::{Access, Isolation, Spec, StandIn};

use super::Services;
use super::events::notice;
use crate::journal::Record;
use crate::options::Options;
use crate::refusal::{Reason, Refusal};

/// How many files a notice names.
const NAMED: usize = 25;

/// What a session's search depends on, beside its sandbox's mounts.
#[derive(Debug, Clone, PartialEq)]
pub struct CredentialSearch {
    author: Author,
    show: Vec<String>,
    mounts: Vec<String>,
}

/// The files to cover, by their paths on the host.
#[derive(Debug, Default, PartialEq)]
pub struct Credentials {
    workdir: PathBuf,
    covers: BTreeMap<PathBuf, Cover>,
    /// Env files with real keys that git tracks, which stay readable.
    in_git: Vec<PathBuf>,
}

impl CredentialSearch {
    pub fn of(record: &Record, options: &Options) -> Self {
        let author = Author { session: record.id.clone(), since: record.created };
        Self { author, show: options.show.clone(), mounts: options.mounts.clone() }
    }

    /// It may block.
    pub fn run(&self, services: &Services, workdir: &Path) -> Result<Credentials, Refusal> {
        let mut in_git = Vec::new();
        let mut find = |folder: &Path, asked: &[PathBuf]| -> Result<_, Refusal> {
            let asked = asked.iter().filter_map(|it| pattern(it.strip_prefix(folder).ok()?));
            let show = Globs::new(&self.show.iter().cloned().chain(asked).collect::<Vec<_>>())
                .map_err(|error| Refusal::invalid(format!("cannot use `show`: {error}")))?;
            let (found, tracked) = services.files.find_credentials(folder, show, &self.author)?;
            in_git.extend(tracked.iter().map(|path| folder.join(path)));
            Ok(found
                .into_iter()
                .map(|(path, cover)| (folder.join(path), cover))
                .collect::<Vec<_>>())
        };
        let mut covers = BTreeMap::new();
        // An upload has no repository to tell what is tracked, and its sender has left the credentials out.
        let config = services.config();
        let upload = workdir.file_name().and_then(|name| config.host.upload(name.to_str()?));
        if upload.as_deref() != Some(workdir) {
            covers.extend(find(workdir, &[])?);
        }
        // To mount a file, or a folder such as `~/.aws`, is to ask for it.
        let mounts = self.mounts.iter().filter_map(|text| crate::toolchains::mounted_path(text));
        let (asked, folders): (Vec<_>, Vec<_>) =
            mounts.partition(|path| !path.is_dir() || is_in_private_folder(path));
        let is_searched = |folder: &&PathBuf| {
            !folder.starts_with(workdir)
                && !cavvy_sandbox::is_system_path(folder)
                && config.host.allows_mount(folder)
        };
        for folder in folders.iter().filter(is_searched) {
            let found = find(folder, &asked)?.into_iter();
            covers.extend(found.filter(|(path, _)| !path.starts_with(workdir)));
        }
        Ok(Credentials { workdir: workdir.to_owned(), covers, in_git })
    }
}

/// The pattern that matches only this path from a folder.
fn pattern(path: &Path) -> Option<String> {
    let escaped = |c: char| "*?[{} \\".contains(c).then_some('\\').into_iter().chain([c]);
    Some(format!("/{}", path.to_str()?.chars().flat_map(escaped).collect::<String>()))
}

impl Credentials {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.covers.keys().map(PathBuf::as_path)
    }

    /// Those in the workdir, by their paths from there.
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

    pub fn apply(&self, isolation: Isolation, spec: &mut Spec) -> Result<(), Refusal> {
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
                    spec.guards.replaced.extend(real.map(|it| (it, StandIn::Text(text.clone()))));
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
            let message = format!(
                "secrets are hidden from the sandbox: {}; `--show GLOB` lets it read and change one",
                self.names(self.paths())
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

    /// For the model, which would otherwise take a placeholder for a fault, or try to remove the cover.
    pub fn note(&self) -> Option<String> {
        (!self.covers.is_empty()).then(|| {
            format!(
                "These files hold the user's secrets: {}. Each is unreadable, or shown with placeholders for its \
                 secret values. The real files are intact. You cannot change, move or remove them or their folders. \
                 If your task needs that, tell the user, who can run again with `--show NAME`.",
                self.names(self.paths())
            )
        })
    }

    fn names<'a>(&self, paths: impl Iterator<Item = &'a Path>) -> String {
        let mut paths: Vec<_> =
            paths.map(|path| path.strip_prefix(&self.workdir).unwrap_or(path)).collect();
        paths.sort_by_key(|path| path.iter().count());
        let named: Vec<_> = paths.iter().take(NAMED).map(|path| format!("{path:?}")).collect();
        match paths.len() - named.len() {
            0 => named.join(", "),
            more => format!("{} and {more} more", named.join(", ")),
        }
    }
}
