//! Where a daemon keeps its socket, state and configuration when nothing says otherwise.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Component, Path, PathBuf};

/// The socket of the daemon that the system runs for a group of users.
pub const SYSTEM_SOCKET: &str = "/run/cavvy/cavvy.sock";

/// The user's home folder, if `HOME` names one.
pub fn home() -> Option<PathBuf> {
    absolute("HOME")
}

/// `$XDG_STATE_HOME/cavvy`. `CAVVY_STATE_DIR` overrides it.
pub fn default_state_dir() -> Option<PathBuf> {
    Some(xdg("XDG_STATE_HOME", ".local/state")?.join("cavvy"))
}

/// `$XDG_STATE_HOME/cavvy-uploaded`, where a client notes its uploads and their applies.
pub fn upload_records() -> Option<PathBuf> {
    Some(default_state_dir()?.with_file_name("cavvy-uploaded"))
}

/// `$XDG_CONFIG_HOME/cavvy/config.toml`. `CAVVY_CONFIG` overrides it.
pub fn default_config() -> Option<PathBuf> {
    Some(xdg("XDG_CONFIG_HOME", ".config")?.join("cavvy/config.toml"))
}

/// `$XDG_RUNTIME_DIR/cavvy/cavvy.sock`. `CAVVY_SOCKET` overrides it.
///
/// Without a runtime folder it is in the default state folder, never in a shared one such as
/// `/tmp`, where another user could listen first and be sent the keys.
pub fn default_socket() -> Option<PathBuf> {
    let folder =
        absolute("XDG_RUNTIME_DIR").map(|dir| dir.join("cavvy")).or_else(default_state_dir)?;
    Some(folder.join("cavvy.sock"))
}

/// A path to a socket that fits into the 107 bytes of a socket's address. It holds for as long as
/// the file is open.
pub fn socket_address(socket: &Path) -> io::Result<(PathBuf, Option<File>)> {
    let Some((folder, name)) =
        socket.parent().zip(socket.file_name()).filter(|_| socket.as_os_str().len() > 107)
    else {
        return Ok((socket.into(), None));
    };
    let folder = File::options().read(true).custom_flags(libc::O_PATH).open(folder)?;
    Ok((Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name), Some(folder)))
}

/// A path without `.` and `..`. Links are not followed.
pub fn lexical(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => _ = plain.pop(),
            Component::CurDir => {}
            part => plain.push(part),
        }
    }
    plain
}

fn xdg(variable: &str, below_home: &str) -> Option<PathBuf> {
    absolute(variable).or_else(|| Some(home()?.join(below_home)))
}

fn absolute(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// The workdir, then the folders above it as far as the top of its repository, if it is in one.
/// As in git, a repository counts only if it is the workdir's owner's.
pub fn up_to_repository(workdir: &Path) -> Vec<&Path> {
    use std::os::unix::fs::MetadataExt;
    let owner = |path: &Path| path.symlink_metadata().ok().map(|found| found.uid());
    let ours = workdir.ancestors().take_while(|folder| owner(folder) == owner(workdir));
    let depth = ours
        .map(|folder| owner(&folder.join(".git")))
        .position(|git| git.is_some() && git == owner(workdir));
    workdir.ancestors().take(depth.unwrap_or(0) + 1).collect()
}
