//! Mounts the object folders that a repository's `alternates` file names, unless an agent may have
//! chosen them.

use std::path::{Path, PathBuf};

use cavvy_sandbox::Access;

use super::Inspector;
use crate::git_guard::{exists, read};

/// The most folders of borrowed objects that one repository brings.
const MAX_ALTERNATES: usize = 16;

impl Inspector<'_> {
    pub(super) fn add_alternates(&mut self, common: &Path) {
        let mut stores = vec![common.join("objects")];
        for next in 0..MAX_ALTERNATES {
            let Some(store) = stores.get(next).cloned() else { break };
            let file = store.join("info/alternates");
            let Ok(text) = read(&file) else { continue };
            let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
            let mut inside = String::new();
            for line in lines.take(MAX_ALTERNATES) {
                match self.resolve_alternate(&store.join(line), &file) {
                    Ok((alternate, shown)) => {
                        inside += &format!("{}\n", shown.display());
                        let is_new =
                            self.inside(&alternate).is_some() && !stores.contains(&alternate);
                        stores.extend(is_new.then_some(alternate));
                    }
                    // The line stays as it is, so that it reveals nothing about the host.
                    Err(why) => {
                        inside += &format!("{line}\n");
                        self.unavailable(&format!("{file:?} names {line:?}, {why}"));
                    }
                }
            }
            if inside != text {
                self.replace(&file, inside);
            }
        }
    }

    /// The canonical path of an alternate and its path inside, or why it has none.
    fn resolve_alternate(
        &mut self,
        named: &Path,
        alternates: &Path,
    ) -> Result<(PathBuf, PathBuf), &'static str> {
        let (writable_since, may_show) = (self.input.writable_since, self.input.may_show);
        let is_users = alternates.canonicalize().is_ok_and(|real| real == alternates)
            && writable_since.predates_agents(alternates).unwrap_or(false);
        let route = cavvy_sandbox::route(named);
        let is_visible = |path: &Path| {
            self.inside(path).is_some() || self.is_mounted(path) || (is_users && may_show(path))
        };
        // A path into another folder and back out would reveal whether that folder exists.
        let is_direct = |end: &PathBuf| {
            route.through.iter().all(|step| {
                is_visible(step)
                    || end.starts_with(step)
                    || alternates.starts_with(step)
                    || step.is_symlink()
            })
        };
        let Some(alternate) = route.end.clone().filter(|end| is_visible(end) && is_direct(end))
        else {
            return Err(if is_users {
                "which does not exist, or which this host does not allow in a sandbox; see `mounts` under [host]"
            } else {
                "and an agent could have written that; if you trust it, --mount shows that folder"
            });
        };
        let is_planted = |step: &PathBuf| {
            step.is_symlink()
                && step
                    .parent()
                    .is_none_or(|folder| writable_since.was_writable(folder).unwrap_or(true))
        };
        let why = if let Some(inside) = self.inside(&alternate) {
            return Ok((alternate, inside));
        } else if !alternate.ends_with("objects") || !exists(&alternate.join("pack")) {
            "which is no folder of git's objects"
        } else if !is_users || !may_show(&alternate) || route.through.iter().any(is_planted) {
            "which leads through a link that an agent may have made; if you trust it, --mount shows that folder"
        } else {
            let inside = self.mount(&alternate, Access::ReadOnly);
            return Ok((alternate, inside));
        };
        if self.is_mounted(&alternate) { Ok((alternate.clone(), alternate)) } else { Err(why) }
    }
}
