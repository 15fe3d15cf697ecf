//! Makes git work in a sandbox, and keeps the sandbox from making the user's own git run a program.
//!
//! `repository` finds a workdir's git folders, `config` reads git's settings, and `inspect` turns
//! both into a `view`: what to mount and what to make read-only. `write_guard` refuses the writes
//! that no mount can prevent, and notes the others in `activity`. `index_marks` keeps the files that
//! the sandbox cannot change out of its commits, `cleanup` disables what a turn left in a writable
//! git folder, and `unprotected` lists the changes to warn of. git itself is never run, and an agent
//! may have written any file that is read here. Everything may block.

mod activity;
mod cleanup;
mod config;
mod config_file;
mod control_files;
mod index_marks;
mod inspect;
mod logs;
mod nested;
mod other_systems;
mod protected;
mod quarantine;
mod repository;
mod sandbox_config;
mod settings;
pub mod syntax;
mod turn;
mod unprotected;
mod view;
mod writable_since;
mod write_guard;

use std::fs::FileType;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cavvy_beneath::{self as beneath, Follow};

pub use self::activity::GitActivity;
pub use self::cleanup::is_out_of_reach;
pub use self::config::{config_files, global_ignores};
pub use self::control_files::ControlFileSnapshot;
pub use self::inspect::GitViewInput;
pub use self::logs::LogCopy;
pub use self::repository::Repository;
pub use self::turn::GitTurn;
pub use self::unprotected::unprotected_changes;
pub use self::view::GitView;
pub use self::writable_since::WritableSince;
pub use self::write_guard::WriteGuard;

/// The limit on a configuration, a list of steps or any other text of git's.
const MAX_TEXT: u64 = 1 << 20;
/// The most names that are read from one folder.
const MAX_NAMES: usize = 4096;

/// A file's device, inode and creation time, which tell it from a file that has replaced it. The
/// time is needed because inode numbers are reused.
pub type FileIdentity = (u64, u64, Option<SystemTime>);

pub fn identity(path: &Path) -> Option<FileIdentity> {
    path.symlink_metadata().ok().map(|found| (found.dev(), found.ino(), found.created().ok()))
}

/// The text of a regular file. Files in /proc report a size of 0, and so are never opened.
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

/// The sorted entries of a folder, of the types that `wanted` accepts. If it has too many names,
/// the error holds those that were read.
fn children(folder: &Path, wanted: fn(&FileType) -> bool) -> Result<Vec<PathBuf>, Vec<PathBuf>> {
    let mut all = folder.read_dir().into_iter().flatten().flatten();
    let entries =
        all.by_ref().take(MAX_NAMES).filter(|it| it.file_type().as_ref().is_ok_and(wanted));
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    if all.next().is_none() { Ok(paths) } else { Err(paths) }
}

/// The first `most` of these for a message, and "and more" if there are others.
pub fn list_some(mut items: impl Iterator<Item = String>, most: usize) -> String {
    let named = items.by_ref().take(most).collect::<Vec<_>>().join(", ");
    if items.next().is_some() { named + " and more" } else { named }
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

fn has_name(path: &Path, names: &[&str]) -> bool {
    path.file_name().is_some_and(|name| names.iter().any(|known| name == *known))
}

fn is_in_dot_git(path: &Path) -> bool {
    path.iter().any(|name| name == ".git")
}

/// One spelling for all the paths that a file system which ignores case could take for the same.
fn folded(path: &Path) -> PathBuf {
    let text = path.to_string_lossy();
    if text.is_ascii() {
        return text.to_ascii_lowercase().into();
    }
    let is_invisible = |c: &char| {
        matches!(c, '\u{ad}' | '\u{34f}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
            || matches!(c, '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{e0000}'..='\u{e0fff}')
    };
    let visible = text.chars().filter(|c| !is_invisible(c)).flat_map(char::to_lowercase);
    visible.flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect::<String>().into()
}
