//! What of the host may be brought into a sandbox.

use std::io;
use std::path::{Path, PathBuf};

use cavvy_sandbox::{Mount, OWN, is_system_path};

use super::agent_folders::AgentFolders;
use super::host_reader::HostReader;
use super::known::{CLOSED, CLOSED_IN_HOME, SHARED, SHARED_IN_HOME};
use crate::config::{HostCeiling, Loaded};
use crate::harness::{HarnessRegistry, Program, ProgramSearch};

/// Decides which of the host's paths may be mounted in a sandbox. Its methods take canonical paths,
/// and may block.
#[derive(Clone, Copy)]
pub struct MountRules<'a> {
    pub(super) host: &'a HostCeiling,
    pub(super) harnesses: &'a HarnessRegistry,
    pub(super) agent_folders: &'a AgentFolders,
    pub(super) homes: &'a [PathBuf],
    pub(super) hidden: &'a [PathBuf],
}

impl<'a> MountRules<'a> {
    pub(super) fn new(
        config: &'a Loaded,
        agent_folders: &'a AgentFolders,
        homes: &'a [PathBuf],
    ) -> Self {
        let (host, harnesses) = (&config.host, &config.harness_registry);
        Self { host, harnesses, agent_folders, homes, hidden: &config.really_hidden }
    }

    /// Finds the program `name` with `look`. A PATH folder that an agent could write to is skipped
    /// if the program found there would mount anything from outside such folders.
    pub fn find<E>(
        &self,
        search: &ProgramSearch<'_>,
        name: &str,
        look: impl Fn(&ProgramSearch<'_>) -> Result<Program, E>,
    ) -> Result<Program, E> {
        let (mut reader, mut planted) = (HostReader::new(self.agent_folders), Vec::new());
        let mut trusted = |entry: &&str| {
            let before = planted.len();
            for path in [entry.into(), Path::new(entry).join(name)] {
                let Some(resolved) = reader.resolve(&path) else { continue };
                let steps = resolved.links.iter().map(|(link, _)| link).chain([&resolved.end]);
                planted.extend(
                    steps.filter_map(|step| self.agent_folders.containing(step).map(PathBuf::from)),
                );
            }
            planted.len() == before
        };
        let path =
            search.path.split(':').filter(|entry| trusted(entry)).collect::<Vec<_>>().join(":");
        let found = look(search)?;
        if planted.is_empty() {
            return Ok(found);
        }
        let without = look(&ProgramSearch { path: &path, ..*search });
        let harmless = |mount: &Mount| {
            planted.iter().any(|folder| mount.source.starts_with(folder))
                || without.as_ref().is_ok_and(|program| program.mounts.contains(mount))
        };
        if found.mounts.iter().all(harmless) { Ok(found) } else { without }
    }

    /// The canonical form of any path, unless an agent may have chosen where it leads.
    pub fn follow(&self, path: &Path) -> io::Result<PathBuf> {
        match HostReader::new(self.agent_folders).resolve(&std::path::absolute(path)?) {
            Some(resolved) if resolved.planted => {
                Err(io::Error::other("it leads through a link that an agent may have made"))
            }
            Some(resolved) => Ok(resolved.end),
            None => Err(io::Error::other("it does not exist, or cannot be reached")),
        }
    }

    pub(super) fn is_always_shown(&self, path: &Path) -> bool {
        // A sandbox covers a home that lies this deep in a system folder.
        let covered = |home: &PathBuf| home.components().count() > 3 && path.starts_with(home);
        is_system_path(path) && !self.homes.iter().any(covered)
    }

    pub(super) fn holds_a_home(&self, path: &Path) -> bool {
        path.parent().is_none() || self.homes.iter().any(|home| home.starts_with(path))
    }

    pub(super) fn is_hidden(&self, path: &Path) -> bool {
        self.hidden.iter().any(|hidden| path.starts_with(hidden))
    }

    /// Whether the path holds much more than a toolchain.
    pub(super) fn is_shared(&self, path: &Path) -> bool {
        let of_runtimes =
            self.harnesses.iter().filter_map(|harness| harness.home_folder.as_deref());
        let names = SHARED_IN_HOME.into_iter().chain(of_runtimes);
        let mut in_homes =
            names.flat_map(|name| self.homes.iter().map(move |home| home.join(name)));
        self.holds_a_home(path)
            || path.parent() == Some(Path::new("/home"))
            || SHARED.iter().any(|shared| Path::new(shared).starts_with(path))
            || in_homes.any(|shared| shared.starts_with(path))
    }

    /// Whether only an explicit mount may show the path, if anything.
    pub(super) fn is_closed(&self, path: &Path) -> bool {
        let mut in_homes =
            self.homes.iter().flat_map(|home| CLOSED_IN_HOME.map(|name| home.join(name)));
        self.is_shared(path)
            || self.is_hidden(path)
            || CLOSED.iter().chain(&[OWN, "/run"]).any(|closed| path.starts_with(closed))
            || in_homes.any(|closed| path.starts_with(closed))
    }
}
