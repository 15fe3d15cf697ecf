//! Decides what Landlock lets a sandbox do on the host's own paths.
//!
//! A right on a folder holds for all that is in it, and cannot be taken back. A read-only folder
//! that holds something secret is therefore granted entry by entry. A writable one is refused.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::private_dirs::WRITABLE;
use crate::base::{DEVICES, SYSTEM};
use crate::host_files::{self, Etc, SYS};
use crate::layout::{self, OWN, Spec};
use crate::plan::{Access, Mount};
use crate::protection::{Replacement, route};

/// What a sandbox with mounts has its own copy of, or does without. Here programs would find
/// these, and complain that they cannot read them.
const HOSTS_OWN: [&str; 7] = [
    "/proc",
    "/etc/passwd",
    "/etc/group",
    "/etc/hosts",
    "/etc/nsswitch.conf",
    "/etc/profile",
    "/etc/bash.bashrc",
];

/// What Landlock lets a sandbox do at and beneath a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Right {
    /// The names in a folder and in those below it.
    List,
    Read,
    /// Reading and writing a device, whose mode and times stay the host's. Of its `ioctl`s, the
    /// seccomp filter leaves those of a terminal.
    Use,
    Write,
}

/// The Landlock rules of a sandbox: a right for each canonical path.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(crate) struct PathRules(pub Vec<(PathBuf, Right)>);

impl PathRules {
    /// The error says what cannot be enforced, and what to do.
    pub(super) fn of(spec: &Spec, own: &Path) -> Result<Self, String> {
        check(spec)?;
        let mounts = || spec.mounts.iter().chain([&spec.workdir]);
        let mut secrets = secrets(spec);
        for mount in mounts().filter(|mount| mount.access == Access::Writable) {
            check_writable(spec, &mount.source, &secrets)?;
        }

        let etc = Etc::list();
        secrets.extend(etc.secrets().iter().filter_map(|path| path.canonicalize().ok()));
        secrets.extend(host_files::serial_numbers());
        let system = SYSTEM.iter().chain(&SYS).chain(&HOSTS_OWN).map(PathBuf::from);
        let mut grants = Self::default();
        for path in system.chain(etc.shown()).filter_map(|path| path.canonicalize().ok()) {
            grants.read(path, &secrets);
        }
        for Mount { source, access, .. } in mounts() {
            match access {
                Access::ReadOnly => grants.read(source.clone(), &secrets),
                Access::Writable => grants.0.push((source.clone(), Right::Write)),
            }
        }
        grants.0.extend(DEVICES.map(|device| (device.into(), Right::Use)));
        grants.0.push((own.into(), Right::Read));
        grants.0.extend(WRITABLE.map(|name| (own.join(name), Right::Write)));
        Ok(grants)
    }

    fn read(&mut self, path: PathBuf, secrets: &[PathBuf]) {
        if secrets.contains(&path) {
            return;
        } else if !secrets.iter().any(|secret| secret.starts_with(&path)) {
            return self.0.push((path, Right::Read));
        }
        for entry in path.read_dir().into_iter().flatten().flatten() {
            if entry.file_type().is_ok_and(|kind| kind.is_dir() || kind.is_file()) {
                self.read(entry.path(), secrets);
            }
        }
        self.0.push((path, Right::List));
    }

    pub(crate) fn writable(&self) -> Vec<PathBuf> {
        self.0.iter().filter(|it| it.1 == Right::Write).map(|it| it.0.clone()).collect()
    }
}

/// Refuses what only a mount can do.
fn check(spec: &Spec) -> Result<(), String> {
    let Spec { workdir, masks, .. } = spec;
    let is_moved = |mount: &&Mount| {
        !mount.target.starts_with(OWN) && route(&mount.target).end.as_ref() != Some(&mount.source)
    };
    let mut masked = masks.iter().map(|(name, _)| workdir.source.join(name));
    let mut replaced = spec.guards.replaced.iter();
    Err(if spec.stage.is_some() || !spec.caches.is_empty() {
        "stage changes, which needs an overlay; leave out --staged".into()
    } else if let Some(path) = spec.guards.concealed.first() {
        format!("hide {path:?}; leave out --hide")
    } else if workdir.source.parent().is_none() {
        "have / as a workdir; choose a folder in it".into()
    } else if let Some(Mount { source, target, .. }) =
        [workdir].into_iter().chain(&spec.mounts).find(is_moved)
    {
        format!("show {source:?} at {target:?}; start a new session in that folder")
    } else if let Some(path) = masked.find(|path| path.symlink_metadata().is_ok()) {
        format!("keep the runtime from obeying {path:?}; move that away, or use another harness")
    } else if let Some((path, _)) =
        replaced.find(|(path, with)| matches!(with, Replacement::Text(_)) && !path.is_dir())
    {
        format!("keep the logins in {path:?} from the agent; remove them, or {GIT_REMEDY}")
    } else {
        return Ok(());
    })
}

const GIT_REMEDY: &str = "accept that with `unprotected_git = true` under [host]";

/// The canonical paths that must not be read.
fn secrets(spec: &Spec) -> Vec<PathBuf> {
    let covers = spec.covers.iter().map(|(path, _)| path.clone());
    let folders = spec.guards.replaced.iter().map(|(path, _)| path).filter(|path| path.is_dir());
    let system = layout::system_secrets(spec.host_home.as_deref()).map(PathBuf::from);
    let all = spec.hidden.iter().chain(folders).cloned().chain(covers).chain(system);
    all.map(|path| route(&path)).filter_map(|route| route.end).collect()
}

fn check_writable(spec: &Spec, folder: &Path, secrets: &[PathBuf]) -> Result<(), String> {
    // The sandbox could replace a link on the way to a path, or create a name that is missing.
    let leads_through = |path: &&PathBuf| {
        let route = route(path);
        let mut steps = route.through.iter().chain(&route.end).chain(&route.missing);
        steps.any(|step| step.starts_with(folder) && step != folder)
    };
    let secret = secrets.iter().find(|secret| secret.starts_with(folder));
    let read_only = spec.mounts.iter().filter(|mount| mount.access == Access::ReadOnly);
    let mut read_only = read_only
        .map(|mount| &mount.source)
        .filter(|source| source.starts_with(folder) && !source.starts_with(&spec.workdir.source));
    let mut frozen = spec.guards.frozen.iter().filter(|path| route(path).end.is_some());
    Err(if let Some(path) = secret.or_else(|| spec.hidden.iter().find(leads_through)) {
        format!(
            "hide {path:?} in the writable {folder:?}; choose another folder, or make it read-only"
        )
    } else if let Some(path) = read_only.next() {
        format!("keep {path:?} read-only in the writable {folder:?}; mount less")
    } else if let Some(path) = frozen.find(leads_through) {
        format!(
            "protect {path:?}, so the agent could plant a hook that your git runs outside the \
             sandbox; use --permissions read-only, or {GIT_REMEDY}"
        )
    } else {
        return Ok(());
    })
}
