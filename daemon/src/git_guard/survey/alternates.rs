//! Shows the folders that a repository takes objects from, unless an agent may have chosen them.

use std::path::{Path, PathBuf};

use cavvy_sandbox::Access;

use super::Survey;
use crate::git_guard::{exists, read};

/// The most folders of borrowed objects that one repository brings.
const MAX_ALTERNATES: usize = 16;

impl Survey<'_> {
    pub(super) fn borrow_objects(&mut self, common: &Path) {
        let mut stores = vec![common.join("objects")];
        for next in 0..MAX_ALTERNATES {
            let Some(store) = stores.get(next).cloned() else { break };
            let file = store.join("info/alternates");
            let Ok(text) = read(&file) else { continue };
            let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
            let mut inside = String::new();
            for line in lines.take(MAX_ALTERNATES) {
                match self.lend(&store.join(line), &file) {
                    Ok((lender, shown)) => {
                        inside += &format!("{}\n", shown.display());
                        let is_new = self.inside(&lender).is_some() && !stores.contains(&lender);
                        stores.extend(is_new.then_some(lender));
                    }
                    // The line stays as it is, so that it does not tell what the host has.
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

    /// The canonical path of a lender and its path inside, or why it has none.
    fn lend(
        &mut self,
        named: &Path,
        alternates: &Path,
    ) -> Result<(PathBuf, PathBuf), &'static str> {
        let (provenance, may_show) = (self.site.provenance, self.site.may_show);
        let is_users = alternates.canonicalize().is_ok_and(|real| real == alternates)
            && provenance.predates_agents(alternates).unwrap_or(false);
        let route = cavvy_sandbox::route(named);
        let is_open = |path: &Path| {
            self.inside(path).is_some() || self.is_mounted(path) || (is_users && may_show(path))
        };
        // A way through another folder and back would tell whether that one exists.
        let is_direct = |end: &PathBuf| {
            route.through.iter().all(|step| {
                is_open(step)
                    || end.starts_with(step)
                    || alternates.starts_with(step)
                    || step.is_symlink()
            })
        };
        let Some(lender) = route.end.clone().filter(|end| is_open(end) && is_direct(end)) else {
            return Err(if is_users {
                "which does not exist, or which this host does not allow in a sandbox; see `mounts` under [host]"
            } else {
                "and an agent could have written that; if you trust it, --mount shows that folder"
            });
        };
        let is_planted = |step: &PathBuf| {
            step.is_symlink()
                && step.parent().is_none_or(|folder| provenance.was_given(folder).unwrap_or(true))
        };
        let why = if let Some(inside) = self.inside(&lender) {
            return Ok((lender, inside));
        } else if !lender.ends_with("objects") || !exists(&lender.join("pack")) {
            "which is no folder of git's objects"
        } else if !is_users || !may_show(&lender) || route.through.iter().any(is_planted) {
            "which leads through a link that an agent may have made; if you trust it, --mount shows that folder"
        } else {
            let inside = self.mount(&lender, Access::ReadOnly);
            return Ok((lender, inside));
        };
        if self.is_mounted(&lender) { Ok((lender.clone(), lender)) } else { Err(why) }
    }
}
