//! Paths that begin at the user's home folder.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use nix::unistd::{User, geteuid};

/// Replaces a leading `~` with the user's home folder.
pub fn expand(path: &Path) -> PathBuf {
    match (path.strip_prefix("~"), cavvy_proto::paths::home()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path.into(),
    }
}

/// The canonical paths of the user's home folder, by `HOME` and by the user database, as they were
/// at the first call.
pub fn real_paths() -> &'static [PathBuf] {
    static HOMES: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
        let account = User::from_uid(geteuid()).ok().flatten().map(|user| user.dir);
        let homes = [cavvy_proto::paths::home(), account].into_iter().flatten();
        homes.filter_map(|home| home.canonicalize().ok()).collect()
    });
    &HOMES
}
