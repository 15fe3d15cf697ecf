//! Finds a file of the running `cavvyd` that a sandbox can mount, for the built-in harness.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::lock::lock;
use crate::request::Refusal;

/// This leads to the daemon's program even after its name has gone.
const RUNNING: &str = "/proc/self/exe";

/// The program itself, or else a copy of it below `runtimes`. It may block.
pub(super) fn find(
    runtimes: &Path,
    name: &str,
    workdir: Option<&Path>,
) -> Result<PathBuf, Refusal> {
    let identity = |path: &Path| path.metadata().ok().map(|found| (found.dev(), found.ino()));
    // An upgrade may have replaced the file, and an agent could replace one in its workdir.
    let in_place = std::env::current_exe().ok().filter(|path| {
        identity(path) == identity(RUNNING.as_ref())
            && !workdir.is_some_and(|workdir| path.starts_with(workdir))
    });
    in_place.map_or_else(|| copy(&runtimes.join(name)), Ok).map_err(|error| {
        let folder = runtimes.display();
        Refusal::storage(format!(
            "cannot copy the running cavvyd to {folder}, for the builtin harness: {error}"
        ))
    })
}

/// Copies the running program into a folder, unless this daemon has done so before.
fn copy(folder: &Path) -> io::Result<PathBuf> {
    static COPIED: Mutex<bool> = Mutex::new(false);
    let mut copied = lock(&COPIED);
    let path = folder.join("cavvyd");
    if !(*copied && path.exists()) {
        crate::state::private_folder(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        io::copy(&mut File::open(RUNNING)?, file.as_file_mut())?;
        file.as_file().set_permissions(PermissionsExt::from_mode(0o500))?;
        file.persist(&path)?;
        *copied = true;
    }
    Ok(path)
}
