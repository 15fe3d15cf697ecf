//! Starts a daemon at the default socket, and waits for one to exit.

use std::fs::{DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use rustix::fs::Access;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

use crate::Error;
use crate::environment::Environment;
use crate::socket::dial;

/// How long a daemon may take to answer, including the wait for another client that starts it.
const START_LIMIT: Duration = Duration::from_secs(30);
const START_POLL: Duration = Duration::from_millis(1);
/// How long a daemon may take to exit once it has said that it will.
const EXIT_LIMIT: Duration = Duration::from_secs(30);
/// How much of the log's end is quoted when the daemon does not come up.
const LOG_LIMIT: u64 = 8 << 10;

/// Starts a daemon unless another client does so first, and connects to it.
pub(crate) async fn start(socket: &Path) -> Result<UnixStream, Error> {
    crate::systemd::check_start(socket)?;
    start_or_await(socket).await
}

async fn start_or_await(socket: &Path) -> Result<UnixStream, Error> {
    let deadline = Instant::now() + START_LIMIT;
    let lock_path = socket.with_file_name("start.lock");
    let lock = open_private(&lock_path)?;
    let mut daemon: Option<Daemon> = None;
    loop {
        // Both are read before connecting, so a failed connection is newer than both.
        let exit = daemon.as_mut().and_then(|daemon| daemon.child.try_wait().ok().flatten());
        let locked = match lock.try_lock() {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => false,
            Err(TryLockError::Error(error)) => return Err(failed("lock", &lock_path, &error)),
        };
        match dial(socket).await {
            Err(Error::NoDaemon { .. }) => {}
            other => return other,
        }
        let late = Instant::now() >= deadline;
        match (&daemon, exit) {
            (Some(daemon), Some(exit)) => return Err(daemon.failure(&format!("ended ({exit})"))),
            (Some(daemon), None) if late => {
                let (socket, seconds) = (socket.display(), START_LIMIT.as_secs());
                return Err(daemon.failure(&format!("is not at {socket} after {seconds} seconds")));
            }
            (Some(_), None) => {}
            (None, _) if late => {
                let path = lock_path.display();
                return Err(Error::Start(format!("another client holds {path} and starts none")));
            }
            (None, _) if locked => daemon = Some(Daemon::spawn()?),
            (None, _) => {}
        }
        sleep(START_POLL).await;
    }
}

/// A `cavvyd` that this process has spawned, and where its part of the log begins.
struct Daemon {
    child: Child,
    log: PathBuf,
    log_start: u64,
}

impl Daemon {
    fn spawn() -> Result<Self, Error> {
        let program = find_program()?;
        let environment = Environment::of_process();
        let variables =
            environment.for_daemon().map_err(|error| failed("resolve", Path::new("."), &error))?;
        let state = variables.get("CAVVY_STATE_DIR").map(PathBuf::from);
        let state = state.or_else(cavvy_proto::paths::default_state_dir).ok_or_else(|| {
            Error::Start("it has no state folder; set HOME or CAVVY_STATE_DIR".into())
        })?;
        let log = state.join("daemon.log");
        let stderr = open_private(&log)?;
        let log_start = stderr.metadata().map_err(|error| failed("read", &log, &error))?.len();
        // The daemon calls setsid, which fails in the leader of a process group.
        let child = Command::new(&program)
            .arg("--detached")
            .current_dir("/")
            .env_clear()
            .envs(variables)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(stderr)
            .spawn()
            .map_err(|error| failed("run", &program, &error))?;
        Ok(Self { child, log, log_start })
    }

    fn failure(&self, what: &str) -> Error {
        let log = self.log.display();
        Error::Start(match read_since(&self.log, self.log_start) {
            Ok(text) if text.is_empty() => format!("cavvyd {what} and wrote nothing to {log}"),
            Ok(text) => format!("cavvyd {what} and wrote to {log}:\n{text}"),
            Err(error) => format!("cavvyd {what}, and {log} cannot be read: {error}"),
        })
    }
}

fn read_since(log: &Path, start: u64) -> io::Result<String> {
    let mut file = File::open(log)?;
    let end = file.metadata()?.len();
    // A log that is shorter than before was emptied by the daemon, so all of it is new.
    let start = if end < start { 0 } else { start };
    file.seek(SeekFrom::Start(start.max(end.saturating_sub(LOG_LIMIT))))?;
    let mut bytes = Vec::new();
    file.take(LOG_LIMIT).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
}

fn find_program() -> Result<PathBuf, Error> {
    let beside = std::env::current_exe().ok().map(|own| own.with_file_name("cavvyd"));
    let path = std::env::var_os("PATH").unwrap_or_default();
    // A relative entry would find a program in the workdir, which an agent may have written.
    let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute());
    beside
        .into_iter()
        .chain(folders.map(|folder| folder.join("cavvyd")))
        .find(|file| file.is_file() && rustix::fs::access(file, Access::EXEC_OK).is_ok())
        .ok_or_else(|| {
            Error::Start("cavvyd is neither beside this program nor on PATH; install it".into())
        })
}

/// Opens a file for appending. It and its folders are created for this user alone.
fn open_private(path: &Path) -> Result<File, Error> {
    if let Some(folder) = path.parent() {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
        created.map_err(|error| failed("create", folder, &error))?;
    }
    let opened = OpenOptions::new().create(true).append(true).mode(0o600).open(path);
    opened.map_err(|error| failed("open", path, &error))
}

fn failed(verb: &str, path: &Path, error: &io::Error) -> Error {
    Error::Start(format!("cannot {verb} {}: {error}", path.display()))
}

/// Waits until a process has exited, whether or not its parent has reaped it.
pub(crate) async fn exited(pid: i32) -> Result<(), Error> {
    let unwatched =
        |cause: io::Error| Error::Stop(format!("cannot wait for process {pid}: {cause}"));
    let id = Pid::from_raw(pid.max(0)).ok_or_else(|| unwatched(Errno::INVAL.into()))?;
    let process = match rustix::process::pidfd_open(id, PidfdFlags::empty()) {
        Err(Errno::SRCH) => return Ok(()),
        other => other.map_err(|errno| unwatched(errno.into()))?,
    };
    // Tokio's pipe type serves only to wait for the pidfd to become readable.
    let process = pipe::Receiver::from_owned_fd_unchecked(process).map_err(unwatched)?;
    match timeout(EXIT_LIMIT, process.readable()).await {
        Ok(exit) => exit.map_err(unwatched),
        Err(_) => Err(Error::Stop(format!(
            "process {pid} is still there after {} seconds; see its log",
            EXIT_LIMIT.as_secs()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn the_log_is_private_and_only_its_new_end_is_quoted() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state/daemon.log");
        let mut log = open_private(&path).unwrap();
        let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
        assert_eq!((mode(&path), mode(path.parent().unwrap())), (0o600, 0o700));

        log.write_all(b"old\nnew\n").unwrap();
        assert_eq!(read_since(&path, 4).unwrap(), "new");
        let flood = "x".repeat(LOG_LIMIT as usize);
        log.write_all(flood.as_bytes()).unwrap();
        assert_eq!(read_since(&path, 4).unwrap(), flood);
    }

    #[tokio::test]
    async fn a_process_counts_as_exited_before_it_is_reaped() {
        let mut child = std::process::Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let mut wait = std::pin::pin!(exited(child.id() as i32));
        assert!(tokio::time::timeout(Duration::from_millis(10), &mut wait).await.is_err());
        drop(child.stdin.take());
        wait.await.unwrap();
        assert!(child.try_wait().unwrap().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_daemon_has_30_seconds_to_exit() {
        let began = Instant::now();
        let error = exited(std::process::id().cast_signed()).await.unwrap_err();
        assert!(matches!(error, Error::Stop(_)), "{error}");
        assert_eq!(began.elapsed(), Duration::from_secs(30));
    }

    #[tokio::test(start_paused = true)]
    async fn a_daemon_has_30_seconds_to_start() {
        let folder = tempfile::tempdir().unwrap();
        // This is another client's, which is starting the daemon.
        let lock = open_private(&folder.path().join("start.lock")).unwrap();
        lock.lock().unwrap();
        let socket = folder.path().join("cavvy.sock");
        let mut start = std::pin::pin!(start_or_await(&socket));
        for pause in [29_990, 0] {
            assert!(timeout(Duration::from_millis(3), &mut start).await.is_err());
            tokio::time::advance(Duration::from_millis(pause)).await;
        }
        let error = timeout(Duration::from_millis(5), start).await.unwrap().unwrap_err();
        assert!(error.to_string().contains("another client holds"), "{error}");
    }
}
