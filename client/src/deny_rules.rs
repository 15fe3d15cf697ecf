//! Sends the deny rules of Claude Code's settings that a daemon may be unable to read.

use std::path::Path;

use cavvy_proto::claude_settings::{self, IN_PROJECT};

use crate::Error;
use crate::v1::SessionOptions;

/// Adds the user's rules, and those of a folder that is uploaded without its ignored files.
pub(crate) fn with_deny_rules(mut settings: SessionOptions) -> Result<SessionOptions, Error> {
    let folder = (!settings.upload.is_empty()).then(|| Path::new(&settings.workdir));
    let uploaded = folder.into_iter().flat_map(|folder| IN_PROJECT.map(|file| folder.join(file)));
    for file in claude_settings::of_user().into_iter().chain(uploaded).filter(|file| file.is_file())
    {
        match std::fs::read(&file).and_then(|bytes| claude_settings::deny_rules(&bytes)) {
            Ok(rules) => settings.deny_rules.extend(rules),
            Err(error) => return Err(Error::Invalid(claude_settings::complaint(&file, &error))),
        }
    }
    Ok(settings)
}
