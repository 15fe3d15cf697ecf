//! Makes git work in a sandbox, and keeps the sandbox from making the user's own git run a program.
//!
//! `repository` follows a workdir's pointers and checks them, `config` reads git's settings, and
//! `survey` turns both into a sandbox's `view`. What no mount can hold is left to the `sentry`
//! during a turn, and to `strays` after it. git itself is never run, and every file read here may
//! be an agent's. Everything may block.

mod config;
mod exposure;
mod leftovers;
mod logins;
mod nested;
mod provenance;
mod repository;
mod sentry;
mod settings;
mod shield;
mod strays;
mod survey;
pub mod syntax;
mod view;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cavvy_beneath::{self as beneath, Follow};

pub use self::exposure::Exposure;
pub use self::logins::LogCopy;
pub use self::provenance::Provenance;
pub use self::sentry::{Report, Sentry};
pub use self::strays::strays;
pub use self::survey::Site;
pub use self::view::View;

/// The limit on a configuration, a list of steps or any other text of git's.
const MAX_TEXT: u64 = 1 << 20;
/// The most names that are read from one folder.
const MAX_NAMES: usize = 4096;

/// Tells a file from one that has taken its place. Inode numbers are reused, so its birth is a part.
pub type Identity = (u64, u64, Option<SystemTime>);

pub fn identity(path: &Path) -> Option<Identity> {
    path.symlink_metadata().ok().map(|found| (found.dev(), found.ino(), found.created().ok()))
}

/// The text of a regular file. The kernel's files claim to be empty, and so are never opened.
fn read(path: &Path) -> io::Result<String> {
    let found = path.metadata()?;
    if !found.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    } else if found.len() == 0 {
        return Ok(String::new());
    }
    let file = beneath::open_path(path, Follow::All)?;
    // git knows no UTF-16, and these files must mean here what they mean to git.
    Ok(encoding_rs::UTF_8.decode_with_bom_removal(&beneath::read_all(file, MAX_TEXT)?).0.into())
}

/// What a folder holds, in order, of the types that `wanted` accepts. If it has too many names,
/// the error is the part that was read.
fn children(
    folder: &Path,
    wanted: impl Fn(std::fs::FileType) -> bool,
) -> Result<Vec<PathBuf>, Vec<PathBuf>> {
    let mut all = folder.read_dir().into_iter().flatten().flatten();
    let entries = all.by_ref().take(MAX_NAMES).filter(|it| it.file_type().is_ok_and(&wanted));
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    if all.next().is_none() { Ok(paths) } else { Err(paths) }
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn has_name(path: &Path, names: &[&str]) -> bool {
    path.file_name().is_some_and(|name| names.iter().any(|known| name == *known))
}
