//! Gets a daemon that a client has started a cgroup of its own, from the user's systemd.

use std::ffi::OsStr;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

/// How long systemd may take to make the scope. A client waits for twice as long.
const SCOPE_LIMIT: Duration = Duration::from_secs(15);
const SCOPE_POLL: Duration = Duration::from_millis(5);
/// The status of `systemd-run` when it fails. The daemon never exits with it.
const NO_SCOPE: i32 = 1;

/// Runs this program again in a delegated scope, and gives its exit code. With `None`, no daemon
/// ran, and the caller has to be it.
///
/// This process stays behind in the login's session. Without one there, systemd would stop the
/// user's manager at logout, and the daemon with it.
pub fn run_in_scope() -> Option<u8> {
    let manager = PathBuf::from(std::env::var_os("XDG_RUNTIME_DIR")?).join("systemd/private");
    let launcher = ["/usr/bin", "/bin", "/run/current-system/sw/bin"]
        .map(|folder| Path::new(folder).join("systemd-run"))
        .into_iter()
        .find(|program| manager.exists() && program.exists())?;
    let own = std::env::current_exe().ok()?;
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    // Newer versions expand variables in the command line.
    let mut words = arguments.iter().map(OsStr::new).chain([own.as_os_str()]);
    if words.any(|word| word.as_encoded_bytes().contains(&b'$')) {
        return None;
    }
    let mut child = Command::new(&launcher)
        .args(["--user", "--scope", "--quiet", "--collect", "--description=cavvyd"])
        // Each sandbox has its own limit. A shared one would let one sandbox starve the others.
        .args(["--property=Delegate=yes", "--property=TasksMax=infinity", "--"])
        .arg(&own)
        .args(&arguments)
        .arg("--delegated")
        .spawn()
        .ok()?;
    if is_stuck(&mut child, &launcher) {
        let _ = child.kill().and_then(|()| child.wait());
        return None;
    }
    let status = child.wait().ok()?;
    let code = status.code().or(status.signal().map(|signal| 128 + signal))?;
    u8::try_from(code).ok().filter(|_| code != NO_SCOPE)
}

/// Waits until the launcher has become the daemon or has exited.
fn is_stuck(child: &mut Child, launcher: &Path) -> bool {
    let (program, launcher) = (format!("/proc/{}/exe", child.id()), launcher.canonicalize().ok());
    let deadline = Instant::now() + SCOPE_LIMIT;
    while matches!(child.try_wait(), Ok(None)) && std::fs::read_link(&program).ok() == launcher {
        if Instant::now() > deadline {
            return true;
        }
        std::thread::sleep(SCOPE_POLL);
    }
    false
}
