//! A sandbox's own folder on the host, with its home and its temporary folder. Links in it stand
//! for what would be mounted there.

use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::layout::{OWN, Spec};
use crate::plan::Command;

/// The folders in it that the sandbox can write to.
pub(super) const WRITABLE: [&str; 2] = ["home", "tmp"];
/// Claude Code ignores the first.
const TEMPORARY: [&str; 2] = ["TMPDIR", "CLAUDE_CODE_TMPDIR"];
/// The host's `/etc/profile` sets a login shell's PATH anew.
const PROFILE: &str = "export PATH=\"$CAVVY_PATH\"\n";

/// The folder on the host that takes the place of [`OWN`] in Landlock mode, and the files and links
/// to create in it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct PrivateDirs {
    root: PathBuf,
    files: Vec<(PathBuf, String)>,
    links: Vec<(PathBuf, PathBuf)>,
}

/// Where a path below [`OWN`] is in a sandbox whose own folder is `own`. Others stay as they are.
pub fn relocate(path: &Path, own: &Path) -> PathBuf {
    path.strip_prefix(OWN).map_or_else(|_| path.into(), |rest| own.iter().chain(rest).collect())
}

impl PrivateDirs {
    pub(super) fn of(spec: &Spec, root: PathBuf) -> Self {
        let moved = |path: &PathBuf| relocate(path, &root);
        let mounts = spec.mounts.iter().map(|mount| (&mount.target, &mount.source));
        // Any other link is a copy of one that the host has.
        let links = mounts.chain(spec.links.iter().map(|(link, to)| (link, to)));
        let links = links.filter(|(link, _)| link.starts_with(OWN));
        let files = spec.files.iter().map(|(path, content)| (moved(path), content.clone()));
        Self {
            files: files.chain([(root.join("home/.profile"), PROFILE.into())]).collect(),
            links: links.map(|(link, to)| (moved(link), moved(to))).collect(),
            root,
        }
    }

    /// The same folder, for [`PrivateDirs::adapt`] alone.
    pub(crate) fn bare(&self) -> Self {
        Self { root: self.root.clone(), files: Vec::new(), links: Vec::new() }
    }

    /// Leads a command to this folder: its program, and each path in its variables.
    pub(crate) fn adapt(&self, command: &mut Command) {
        let moved = |text: &str| relocate(text.as_ref(), &self.root).to_string_lossy().into_owned();
        command.argv.iter_mut().take(1).for_each(|program| *program = moved(program));
        for (_, value) in &mut command.env {
            *value = value.split(':').map(moved).collect::<Vec<_>>().join(":");
        }
        let path = command.env.iter().rfind(|(name, _)| name == "PATH");
        let path = path.map(|(_, path)| ("CAVVY_PATH", path.clone()));
        let temporary = TEMPORARY.map(|name| (name, moved(&format!("{OWN}/tmp"))));
        // git gives up on a file of settings that it can see and not read.
        let git = ["GIT_CONFIG_NOSYSTEM", "GIT_ATTR_NOSYSTEM"].map(|name| (name, "1".into()));
        let ours = temporary.into_iter().chain(git).chain(path);
        // They come first, so that the command's own win.
        command.env.splice(..0, ours.map(|(name, value)| (name.into(), value)));
    }

    /// Nothing runs in the sandbox yet, so the only links are those made here.
    pub(crate) fn create(&self) -> io::Result<()> {
        std::fs::DirBuilder::new().mode(0o700).create(&self.root)?;
        WRITABLE.iter().try_for_each(|name| std::fs::create_dir(self.root.join(name)))?;
        for (path, content) in &self.files {
            self.make_way(path)?;
            std::fs::write(path, content)?;
        }
        for (link, to) in &self.links {
            self.make_way(link)?;
            std::os::unix::fs::symlink(to, link)?;
        }
        Ok(())
    }

    fn make_way(&self, path: &Path) -> io::Result<()> {
        let mut inside = path.ancestors().take_while(|step| *step != self.root);
        if !path.starts_with(&self.root) || inside.any(Path::is_symlink) {
            return Err(io::Error::other(format!("{} is not in it", path.display())));
        }
        std::fs::create_dir_all(path.parent().unwrap_or(path))
    }

    /// Nothing may be running in the sandbox any more.
    pub(crate) fn remove(&self) -> io::Result<()> {
        std::fs::remove_dir_all(&self.root).or_else(|_| {
            // Go, for one, makes its folders read-only.
            let mut closed = vec![self.root.clone()];
            while let Some(folder) = closed.pop() {
                std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o700))?;
                for entry in folder.read_dir()?.flatten() {
                    closed.extend(entry.file_type()?.is_dir().then(|| entry.path()));
                }
            }
            std::fs::remove_dir_all(&self.root)
        })
    }
}
