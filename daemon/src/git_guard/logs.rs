//! Hides the credentials in git's logs from a sandbox. `git pull https://me:TOKEN@…` writes its URL
//! to the reflog.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use cavvy_beneath::{self as beneath, Follow};
use tempfile::NamedTempFile;

use super::settings::without_logins;
use super::{children, has_name};

/// The most names that are looked at in one git folder.
const MAX_NAMES: usize = 100_000;
/// A larger log with a login is shown empty, and a turn adds no more to one.
const MAX_BYTES: u64 = 4 << 20;
/// A larger file is not read, and is shown empty.
const MAX_READ_BYTES: u64 = 64 << 20;
/// The files beside the logs that have no URL, or are dealt with elsewhere.
const OTHERS: [&str; 4] = ["index", "packed-refs", "config", "config.worktree"];
/// The reflog entries that begin so hold only a commit's subject, which `git log` shows anyway.
const SUBJECTS: [&str; 7] = ["commit", "cherry-pick", "revert", "rebase", "am:", "WIP on ", "On "];

/// The logs and notes in a git folder that hold a login, each with its text without that.
pub fn masked_files(folder: &Path) -> impl Iterator<Item = (PathBuf, String)> + use<> {
    let mut files = children(folder, |kind| kind.is_file()).unwrap_or_else(|part| part);
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        // git must be able to write a message, such as COMMIT_EDITMSG, anew.
        !has_name(file, &OTHERS) && !name.starts_with("sharedindex.") && !name.ends_with("MSG")
    });
    for logs in ["logs", "lfs/logs"].map(|name| folder.join(name)) {
        let mut waiting =
            Vec::from_iter(logs.symlink_metadata().is_ok_and(|it| it.is_dir()).then_some(logs));
        let mut left = MAX_NAMES;
        while let Some(folder) = waiting.pop() {
            for entry in folder.read_dir().into_iter().flatten().flatten().take(left) {
                left -= 1;
                match entry.file_type() {
                    Ok(kind) if kind.is_dir() => waiting.push(entry.path()),
                    Ok(kind) if kind.is_file() => files.push(entry.path()),
                    Ok(_) | Err(_) => {}
                }
            }
        }
    }
    files.into_iter().filter_map(|file| masked(&file).map(|text| (file, text)))
}

fn masked(path: &Path) -> Option<String> {
    let file = beneath::open_path(path, Follow::Folders).ok()?;
    let mut bytes = Vec::new();
    if file.take(MAX_READ_BYTES + 1).read_to_end(&mut bytes).ok()? as u64 > MAX_READ_BYTES {
        return Some(String::new());
    }
    let text = String::from_utf8_lossy(&bytes);
    let masked = || text.split_inclusive('\n').map(masked_line).collect::<String>();
    let masked = text.contains("://").then(masked).filter(|it| *it != text)?;
    Some(if masked.len() as u64 > MAX_BYTES { String::new() } else { masked })
}

fn masked_line(line: &str) -> String {
    let entry = line.split_once('\t').map_or("", |(_, entry)| entry);
    if SUBJECTS.iter().any(|it| entry.starts_with(it)) { line.into() } else { without_logins(line) }
}

/// A writable copy of a git log without its credentials. git must be able to append to a log when
/// it commits.
pub struct LogCopy {
    real: OwnedFd,
    copy: NamedTempFile,
    /// How much of the copy the real log has.
    length: u64,
}

impl LogCopy {
    pub fn new(real: &Path, text: &str, scratch: &Path) -> io::Result<Self> {
        let real = beneath::reach_path(real)?;
        let mut copy = NamedTempFile::new_in(scratch)?;
        copy.write_all(text.as_bytes())?;
        Ok(Self { real, copy, length: text.len() as u64 })
    }

    pub fn path(&self) -> &Path {
        self.copy.path()
    }

    /// Adds to the real log what the sandbox has added to the copy.
    pub fn write_back(&mut self) -> io::Result<()> {
        if self.copy.as_file().metadata()?.len() > self.length {
            let path = beneath::proc_path(&self.real);
            self.copy.seek(SeekFrom::Start(self.length))?;
            let mut added = self.copy.as_file().take(MAX_BYTES);
            self.length += io::copy(&mut added, &mut File::options().append(true).open(path)?)?;
        }
        Ok(())
    }
}
