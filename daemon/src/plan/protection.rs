//! Checks the options `hide` and `git`, and makes file trackers that leave hidden files out.

use cavvy_files::{Files, Globs};

use crate::request::{GitAccess, Options, Permissions, Refusal};

/// The options that decide what a sandbox may not read or change in its workdir.
#[derive(Debug, Clone, PartialEq)]
pub struct ProtectionOptions {
    hide: Vec<String>,
    pub commits: bool,
}

impl ProtectionOptions {
    pub fn of(options: &Options) -> Self {
        let writable = options.permissions != Some(Permissions::ReadOnly);
        Self {
            hide: options.hide.clone(),
            commits: writable && options.git == Some(GitAccess::Write),
        }
    }

    /// Refuses bad patterns, and `--git write` with an option that conflicts with it.
    pub fn check(options: &Options) -> Result<(), Refusal> {
        let protection = Self::of(options);
        protection.globs()?;
        let clash = [
            (options.staged, "--staged, because an apply brings files and no commits"),
            (options.background, "--background, because .git is checked when the turn ends"),
        ];
        match clash.iter().find(|(chosen, _)| protection.commits && *chosen == Some(true)) {
            Some((_, why)) => {
                Err(Refusal::invalid(format!("--git write does not go with {why}; leave one out")))
            }
            None => Ok(()),
        }
    }

    pub fn globs(&self) -> Result<Globs, Refusal> {
        Globs::new(&self.hide)
            .map_err(|error| Refusal::invalid(format!("cannot hide files: {error}")))
    }

    /// A tracker for files that a sandbox has written. The patterns are enough here, because a
    /// sandbox cannot make a link to a hidden file.
    pub fn files(&self, files: &Files) -> Result<Files, Refusal> {
        Ok(files.hiding(self.globs()?.into()))
    }
}
