//! Detects daemons that systemd runs, so that a client uses them and starts none beside them.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use cavvy_proto::paths::{self, SYSTEM_SOCKET};
use rustix::process::{getegid, getgroups};

use crate::Error;
use crate::socket::dial;

/// The link that `systemctl --user enable cavvyd.socket` makes.
const ENABLED: &str = "systemd/user/sockets.target.wants/cavvyd.socket";

/// The system daemon's socket, if this user is in its group and has neither set up nor started a
/// daemon of their own. Its policies are not the user's, so it never stands in for a configured one.
pub(crate) async fn system_socket_to_use() -> Option<PathBuf> {
    let system = usable_system_socket()?;
    let Some(own) = paths::default_socket() else { return Some(system) };
    matches!(dial(&own).await, Err(Error::NoDaemon { .. })).then_some(system)
}

/// Whether a process is systemd, which is the peer of a socket that it made for the daemon.
pub(crate) fn is_manager(pid: i32) -> bool {
    std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"systemd\n")
}

fn usable_system_socket() -> Option<PathBuf> {
    let found = Path::new(SYSTEM_SOCKET).metadata().ok()?;
    let mut groups = getgroups().ok()?.into_iter().chain([getegid()]);
    let is_member = found.file_type().is_socket() && groups.any(|gid| gid.as_raw() == found.gid());
    let is_set = |name| cavvy_proto::variable(name).is_some();
    let has_own = ["CAVVY_CONFIG", "CAVVY_STATE_DIR"].into_iter().any(is_set)
        || paths::default_config().is_some_and(|file| file.exists())
        || has_user_unit();
    (is_member && !has_own).then(|| SYSTEM_SOCKET.into())
}

/// Refuses to start a daemon where the user's systemd is meant to. It would have none of the
/// unit's keys, and would keep the unit's daemon from starting.
pub(crate) fn check_start(socket: &Path) -> Result<(), Error> {
    // Without a runtime folder, as under cron, the user's systemd may not be running at all.
    let runtime = std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    if runtime.is_some_and(|folder| folder.join("systemd").is_dir()) && has_user_unit() {
        return Err(Error::Start(format!(
            "the unit cavvyd.socket is enabled, but does not listen at {}; see `journalctl --user \
             -u cavvyd`, and run `systemctl --user restart cavvyd`",
            socket.display()
        )));
    }
    Ok(())
}

fn has_user_unit() -> bool {
    let link =
        paths::default_config().and_then(|file| Some(file.ancestors().nth(2)?.join(ENABLED)));
    link.is_some_and(|link| link.exists())
}
