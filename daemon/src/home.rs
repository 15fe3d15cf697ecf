//! Paths that begin at the user's home folder.

use std::path::{Path, PathBuf};

/// Replaces a leading `~` with the user's home folder.
pub fn expand(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), cavvy_proto::paths::home()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}
