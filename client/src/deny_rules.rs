//! Sends the deny rules of Claude Code's settings that a daemon may be unable to read.

use std::path::Path;

use cavvy_proto::claude_settings::{self, IN_PROJECT, anchored};

use crate::Error;
use crate::v1::SessionOptions;

/// Adds the user's rules, and those of a folder that is uploaded without its ignored files and
/// without the rest of its repository.
pub(crate) fn with_deny_rules(mut settings: SessionOptions) -> Result<SessionOptions, Error> {
    if let Some(file) = claude_settings::of_user() {
        settings.deny_rules.extend(read(&file)?);
    }
    if settings.upload.is_empty() {
        return Ok(settings);
    }
    let folders = cavvy_proto::paths::up_to_repository(settings.workdir.as_ref());
    for (height, folder) in folders.into_iter().enumerate() {
        let up = vec![".."; height].join("/");
        for file in IN_PROJECT {
            let rules = read(&folder.join(file))?;
            let from_there = rules.iter().filter(|_| height > 0).filter_map(|it| anchored(it, &up));
            settings.deny_rules.extend(from_there);
            settings.deny_rules.extend(rules);
        }
    }
    Ok(settings)
}

fn read(file: &Path) -> Result<Vec<String>, Error> {
    if !file.is_file() {
        return Ok(Vec::new());
    }
    let rules = std::fs::read(file).and_then(|bytes| claude_settings::deny_rules(&bytes));
    rules.map_err(|error| Error::Invalid(claude_settings::complaint(file, &error)))
}
