//! Runs a notification's command on the host, with the event on its standard input.

use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

use crate::blocking::blocking;
use crate::home::expand;
use crate::toolchains::Toolchains;

/// All that a command gets of the daemon's variables, beside PATH. The last four reach a desktop.
const VARIABLES: [&str; 9] = [
    "HOME",
    "USER",
    "LOGNAME",
    "LANG",
    "TZ",
    "DISPLAY",
    "WAYLAND_DISPLAY",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
];
const SYSTEM_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
/// How much of a script's first line the kernel reads.
const MAX_INTERPRETER_LINE: u64 = 256;

/// A running command. Dropping it before it has ended kills its process group.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(group) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) {
            let _ = kill_process_group(group, Signal::KILL);
        }
    }
}

/// Runs it once, since it may not be safe to repeat. What it prints is dropped.
pub async fn run(
    words: Vec<String>,
    toolchains: Option<Arc<Toolchains>>,
    input: &str,
    limit: Duration,
) -> Result<(), String> {
    let mut command = blocking(move || prepare(&words, toolchains.as_deref())).await?;
    let mut running =
        Running(command.spawn().map_err(|error| format!("cannot start it: {error}"))?);
    let mut stdin = running.0.stdin.take().expect("its input is piped");
    let feed = async move {
        // It need not read its input.
        let _ = stdin.write_all(input.as_bytes()).await;
    };
    let ended = tokio::time::timeout(limit, async { tokio::join!(feed, running.0.wait()).1 }).await;
    match ended {
        Ok(Ok(status)) if status.success() => Ok(()),
        Ok(Ok(status)) => Err(format!("it ended with {status}; try it by hand to see why")),
        Ok(Err(error)) => Err(format!("cannot wait for it: {error}")),
        Err(_) => Err(format!(
            "it was killed after {}; raise its `timeout`",
            humantime::format_duration(limit)
        )),
    }
}

/// Refuses a command whose program is missing. It may block.
pub fn check(words: &[String]) -> Result<(), String> {
    program(words, &search_path()).map(drop)
}

fn prepare(words: &[String], toolchains: Option<&Toolchains>) -> Result<Command, String> {
    let mut folders = search_path();
    if let Some(toolchains) = toolchains {
        folders.retain(|folder| toolchains.is_out_of_reach(folder));
        if let Some(path) = named_paths(words, &folders).find(|it| is_in_reach(toolchains, it)) {
            return Err(format!(
                "it was not run, because an agent could have written {}; move that out of every \
                 folder that has been a workdir or a writable mount",
                path.display()
            ));
        }
    }
    let mut command = Command::new(program(words, &folders)?);
    command
        .args(&words[1..])
        .env_clear()
        .envs(VARIABLES.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
        .env("PATH", std::env::join_paths(folders).unwrap_or_default())
        .current_dir("/")
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    Ok(command)
}

fn search_path() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| SYSTEM_PATH.into());
    std::env::split_paths(&path).filter(|folder| folder.is_absolute()).collect()
}

fn program(words: &[String], folders: &[PathBuf]) -> Result<PathBuf, String> {
    let name = words.first().map_or("", String::as_str);
    locate(name, folders).filter(|path| is_executable(path)).ok_or_else(|| {
        format!(
            "cannot find the program {}; name an executable file by its absolute path",
            crate::text::sample(name)
        )
    })
}

/// The path that a word means to a command which runs in `/`, if it may be one.
fn locate(word: &str, folders: &[PathBuf]) -> Option<PathBuf> {
    if word.contains('/') {
        return Some(Path::new("/").join(expand(word.as_ref())));
    }
    folders.iter().map(|folder| folder.join(word)).find(|path| is_executable(path))
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)
}

/// Every path that the command spells out, and the interpreters of those that are scripts. Any of
/// them may be run, as the argument of `python3` is.
fn named_paths(words: &[String], folders: &[PathBuf]) -> impl Iterator<Item = PathBuf> {
    let in_text = |text: &str| {
        let text = VARIABLES.iter().fold(text.to_owned(), |text, name| {
            let value = std::env::var(name).unwrap_or_default();
            text.replace(&format!("${{{name}}}"), &value).replace(&format!("${name}"), &value)
        });
        let quoted = shlex::split(&text).unwrap_or_default();
        let bare = text.split(|it: char| it.is_whitespace() || ";&|<>()`=:\"'".contains(it));
        let all = quoted.iter().map(String::as_str).chain(bare).chain([text.as_str()]);
        all.filter_map(|word| locate(word, folders)).collect::<Vec<_>>()
    };
    words.iter().flat_map(move |word| in_text(word)).flat_map(move |path| {
        let interpreters = in_text(&interpreter_line(&path).unwrap_or_default());
        std::iter::once(path).chain(interpreters)
    })
}

fn interpreter_line(path: &Path) -> Option<String> {
    let (mut head, path) = (Vec::new(), Some(path).filter(|path| is_executable(path))?);
    std::fs::File::open(path).ok()?.take(MAX_INTERPRETER_LINE).read_to_end(&mut head).ok()?;
    Some(String::from_utf8_lossy(head.strip_prefix(b"#!")?).lines().next()?.into())
}

/// Whether an agent could have written the path, or could create it.
fn is_in_reach(toolchains: &Toolchains, path: &Path) -> bool {
    // These lead through /proc to the daemon's own descriptors, and to other ones for the command.
    let is_stream = ["/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/fd"];
    let existing = path.ancestors().find(|step| step.symlink_metadata().is_ok());
    !is_stream.iter().any(|stream| path.starts_with(stream))
        && existing.is_none_or(|existing| !toolchains.is_out_of_reach(existing))
}
