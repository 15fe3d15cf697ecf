//! Finds the mistakes in patterns that only the workdir's files give away.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;

use super::{PatternBase, plain_start};
use crate::BadGlobs;
use crate::rules::{GIT, has_generated_name};

/// In a larger workdir the case of an ending is not checked.
const MAX_NAMES: usize = 20_000;
/// How many endings of one list are checked.
const MAX_ENDINGS: usize = 4;

impl PatternBase<'_> {
    /// Checks a list that has been resolved. It may block.
    pub fn check(&self, globs: &[String]) -> Result<(), BadGlobs> {
        let mut endings = 0;
        for glob in globs.iter().filter(|glob| !glob.starts_with('!')) {
            let wrong = |why| BadGlobs::Malformed(glob.clone(), why);
            self.check_words(glob).map_err(wrong)?;
            // A list with both spellings means both.
            if globs.contains(&glob.to_lowercase()) {
                continue;
            }
            let start = plain_start(glob.trim_start_matches('/'));
            let is_ending = |it: &&str| it.starts_with('.') && plain_start(it) == *it;
            let found = match glob.strip_prefix('*').filter(is_ending) {
                // An upload's sender has checked, and has left out the files that match.
                Some(ending) if self.alias.is_none() && endings < MAX_ENDINGS => {
                    endings += 1;
                    self.has_only_lower_case(ending).then(|| glob.to_lowercase())
                }
                _ => Some(start.to_lowercase()).filter(|it| self.has(it) && !self.has(start)),
            };
            if let Some(lower) = found {
                return Err(wrong(format!(
                    "case matters, and the workdir has {lower}; write that, or begin with **/"
                )));
            }
        }
        Ok(())
    }

    /// Refuses a pattern that is no name in the workdir, while each of its words is one.
    pub fn check_words(&self, glob: &str) -> Result<(), String> {
        if glob.contains(' ') && !self.has(glob) && glob.split_whitespace().all(|it| self.has(it)) {
            return Err("it looks like a list; give each pattern by itself, or put a backslash \
                        before a space that is part of the name"
                .into());
        }
        Ok(())
    }

    /// Whether some names have this ending in lower case, and none has it as it is.
    fn has_only_lower_case(&self, ending: &str) -> bool {
        let (lower, mut found, mut seen) = (ending.to_lowercase(), false, 0);
        let mut waiting = VecDeque::from([self.workdir.to_owned()]);
        while let Some(folder) = waiting.pop_front() {
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                let name = entry.file_name();
                let name = name.as_bytes();
                seen += 1;
                if seen > MAX_NAMES || name.ends_with(ending.as_bytes()) {
                    return false;
                }
                found |= name.ends_with(lower.as_bytes());
                let is_folder = entry.file_type().is_ok_and(|kind| kind.is_dir());
                if is_folder && name != GIT && !has_generated_name(name) {
                    waiting.push_back(entry.path());
                }
            }
        }
        found
    }
}
