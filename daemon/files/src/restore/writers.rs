//! Finds the files that running programs have open for writing.
//!
//! Such a program would go on writing to the file that a restore has replaced, or mix two versions of a database.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::file_state::identity;

/// The id of one writer for each file's identity. Other users' processes cannot be seen, and the daemon's own
/// sandboxes are left to it.
pub fn of_all_files() -> HashMap<u64, u32> {
    let list = |folder: &str| fs::read_dir(folder).into_iter().flatten().flatten();
    let processes = list("/proc").filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut writers = HashMap::new();
    for process in processes.filter(|process| !is_own(*process)) {
        // A descriptor's link has the mode with which it was opened.
        let links = list(&format!("/proc/{process}/fd"))
            .filter(|link| link.metadata().is_ok_and(|it| it.mode() & 0o200 != 0));
        let wanted = StatxFlags::BASIC_STATS | StatxFlags::BTIME;
        let files =
            links.flat_map(|link| statx(CWD, link.path(), AtFlags::STATX_DONT_SYNC, wanted));
        writers.extend(files.map(|status| (identity(&status), process)));
    }
    writers
}

/// Whether it is this process or one of its descendants.
fn is_own(process: u32) -> bool {
    let parent = |process: &u32| {
        let status = fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(process), parent).any(|it| it == std::process::id())
}

pub fn conflict(process: u32) -> String {
    let name = fs::read_to_string(format!("/proc/{process}/comm")).unwrap_or_default();
    format!("Process {process}, {:?}, has it open for writing. Stop that first.", name.trim_end())
}
