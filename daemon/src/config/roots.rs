//! The lists of allowed folders under `[host]`.

use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

/// As many as the kernel follows.
const MAX_LINKS: usize = 40;

/// A list of allowed folders, such as `workdirs`. An absent list allows every path.
#[derive(Debug, Default, Deserialize)]
pub struct Roots(Option<Vec<Root>>);

/// One allowed folder. Its symlinks are resolved once, when the configuration is read, so that a
/// link which an agent puts in its place later allows nothing new.
#[derive(Debug, Deserialize)]
#[serde(try_from = "PathBuf")]
struct Root(PathBuf);

impl TryFrom<PathBuf> for Root {
    type Error = String;

    fn try_from(given: PathBuf) -> Result<Self, String> {
        let path = crate::home::expand(&given);
        if path.is_relative() || path.components().any(|part| part == Component::ParentDir) {
            return Err(format!("{given:?} must be absolute or begin with ~/, and have no `..`"));
        }
        let real = path.ancestors().find_map(|existing| {
            Some(existing.canonicalize().ok()?.join(path.strip_prefix(existing).ok()?))
        });
        Ok(Self(real.unwrap_or(path)))
    }
}

impl Roots {
    pub fn is_set(&self) -> bool {
        self.0.is_some()
    }

    /// Whether a canonical path is in one of the folders.
    pub fn contains(&self, path: &Path) -> bool {
        self.0.as_ref().is_none_or(|roots| roots.iter().any(|Root(root)| path.starts_with(root)))
    }

    /// Whether a path, which need not be canonical, resolves into one of the folders while passing
    /// only through their ancestors. So the answer does not reveal whether any other folder exists.
    /// It may block, and the canonical path that is then used has to pass [`Roots::contains`] as
    /// well.
    pub fn reaches(&self, path: &Path) -> bool {
        let Some(roots) = &self.0 else { return true };
        let (mut here, mut rest, mut links) = (PathBuf::from("/"), path.to_owned(), 0);
        loop {
            let mut parts = rest.components();
            let Some(part) = parts.next() else { return self.contains(&here) };
            let mut after = parts.as_path().to_owned();
            match part {
                Component::RootDir => here = "/".into(),
                Component::ParentDir => _ = here.pop(),
                Component::CurDir | Component::Prefix(_) => {}
                Component::Normal(name) => match here.join(name).read_link() {
                    Ok(_) if links == MAX_LINKS => return false,
                    Ok(target) => (after, links) = (target.join(after), links + 1),
                    Err(_) => here.push(name),
                },
            }
            if !self.contains(&here) && !roots.iter().any(|Root(root)| root.starts_with(&here)) {
                return false;
            }
            rest = after;
        }
    }
}
