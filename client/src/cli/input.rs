//! Reads prompts, files and standard input.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cavvy::v1::PolicyFile;
use cavvy_proto::text;
use futures_util::stream::{self, BoxStream, StreamExt};
use rustix::event::PollFlags;
use rustix::fs::FileType;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::unix::pipe;

use crate::exit::Failure;
use crate::terminal;

/// The longest prompt that the API takes, and the limit of a schema or a handle too.
pub const TEXT_LIMIT: usize = 1 << 20;
/// How much of a command's standard input is read at once.
const STDIN_LIMIT: usize = 64 << 10;
/// How long a prompt waits for the first byte of piped input.
const SILENCE_LIMIT: Duration = Duration::from_secs(2);

/// What becomes of piped input beside a prompt.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Piped {
    Added,
    Ignored,
}

impl Piped {
    pub fn unless(ignored: bool) -> Self {
        if ignored { Self::Ignored } else { Self::Added }
    }
}

/// Whether a path stands for standard input or output.
pub fn is_dash(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// A file's name in messages.
pub fn name(path: &Path) -> &Path {
    if is_dash(path) { Path::new("standard input") } else { path }
}

/// Opens a file, or standard input for `-`.
pub async fn open(path: &Path) -> Result<Box<dyn AsyncRead + Send + Unpin>, Failure> {
    if is_dash(path) {
        return Ok(Box::new(tokio::io::stdin()));
    }
    Ok(Box::new(tokio::fs::File::open(path).await.map_err(|error| unreadable(path, error))?))
}

/// Reads a file of settings.
pub async fn text(path: &Path) -> Result<String, Failure> {
    text::decode(&bytes(path).await?).map_err(|error| unreadable(path, error))
}

async fn bytes(path: &Path) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    let read = open(path).await?.take(TEXT_LIMIT as u64 + 1).read_to_end(&mut bytes).await;
    if read.map_err(|error| unreadable(path, error))? > TEXT_LIMIT {
        return Err(unreadable(path, "it is longer than the limit of 1 MiB"));
    }
    Ok(bytes)
}

/// Standard input's text for `-`, and otherwise the argument's, followed by any piped input.
pub async fn prompt(argument: String, piped: Piped) -> Result<String, Failure> {
    let path = Path::new(&argument);
    if is_dash(path) {
        Ok(text::decode_lossy(&bytes(path).await?))
    } else if piped == Piped::Ignored || io::stdin().is_terminal() {
        Ok(argument)
    } else {
        with_piped(argument, forwarded()).await
    }
}

/// A pipe that has begun is read to its end, since a build or a test run pauses in its output.
async fn with_piped(prompt: String, mut chunks: BoxStream<'_, Vec<u8>>) -> Result<String, Failure> {
    let too_long = || {
        Failure::invalid(
            "the prompt and the piped input are longer than the limit of 1 MiB; pipe less, as with \
             `tail -c 100K`, or name the file in the prompt",
        )
    };
    let (mut bytes, mut has_told) = (Vec::new(), false);
    loop {
        match tokio::time::timeout(SILENCE_LIMIT, chunks.next()).await {
            Ok(Some(chunk)) => bytes.extend(chunk),
            Ok(None) => break,
            Err(_) if bytes.is_empty() => {
                terminal::complain(
                    "standard input was silent for 2 s, so it is not added to the prompt; write a \
                     slow command's output to a file first, or skip this wait with --no-stdin",
                );
                break;
            }
            Err(_) if std::mem::replace(&mut has_told, true) => {}
            Err(_) => terminal::complain("waiting for the end of standard input"),
        }
        if bytes.len() > TEXT_LIMIT {
            return Err(too_long());
        }
    }
    let piped = text::decode_lossy(&bytes);
    if piped.trim().is_empty() {
        return Ok(prompt);
    }
    let whole = format!("{prompt}\n\n<stdin>\n{}\n</stdin>", piped.trim_end_matches(['\r', '\n']));
    if whole.len() > TEXT_LIMIT { Err(too_long()) } else { Ok(whole) }
}

/// Reads policy files. The daemon calls each by the name that it was given here.
pub async fn policies(paths: &[PathBuf]) -> Result<Vec<PolicyFile>, Failure> {
    let mut files = Vec::new();
    for path in paths {
        files.push(PolicyFile { name: name(path).display().to_string(), text: text(path).await? });
    }
    Ok(files)
}

/// Refuses arguments of which more than one stands for standard input, and says whether one does.
pub fn reads_stdin_once<'a>(
    arguments: impl IntoIterator<Item = &'a Path>,
) -> Result<bool, Failure> {
    let is_stdin = |path: &&Path| is_dash(path) || *path == Path::new("/dev/stdin");
    match arguments.into_iter().filter(is_stdin).count() {
        2.. => Err(Failure::invalid("standard input can be read once, so only one `-` serves")),
        count => Ok(count == 1),
    }
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Failure {
    Failure::invalid(format!("cannot read {}: {cause}", name(path).display()))
}

/// A folder as the absolute path that the API takes. The default is the current folder.
pub fn workdir(folder: Option<&Path>) -> Result<String, Failure> {
    let folder = std::path::absolute(folder.unwrap_or(Path::new("."))).map_err(|error| {
        Failure::invalid(format!("cannot find the current folder: {error}; give a full path"))
    })?;
    folder.into_os_string().into_string().map_err(|name| {
        Failure::invalid(format!("the workdir {} has a name that is not UTF-8", name.display()))
    })
}

/// The current folder's real path, as a session that began here has it.
pub fn current_folder() -> Option<String> {
    std::env::current_dir().ok()?.into_os_string().into_string().ok()
}

/// Standard input for a command. It is read only as fast as the stream is.
pub fn forwarded() -> BoxStream<'static, Vec<u8>> {
    if has_nothing() {
        return stream::empty().boxed();
    }
    let chunks = stream::unfold((), |()| async {
        let read = tokio::task::spawn_blocking(read_chunk).await;
        match read.unwrap_or_else(|error| Err(error.into())) {
            Ok(bytes) => (!bytes.is_empty()).then_some((bytes, ())),
            Err(error) => {
                terminal::complain(&format!("cannot read standard input: {error}"));
                None
            }
        }
    });
    // Input that never comes needs no thread. Regular files cannot be waited for, and are ready.
    let first = async move {
        // Tokio's pipe type serves only to wait for input, so this need not be a pipe or
        // non-blocking. Setting that flag would change the input for every process that shares it.
        let copy = io::stdin().as_fd().try_clone_to_owned();
        if let Ok(stdin) = copy.and_then(pipe::Receiver::from_owned_fd_unchecked) {
            stdin.readable().await.ok();
        }
        chunks
    };
    stream::once(first).flatten().boxed()
}

/// Whether standard input is `/dev/null`, or a terminal that would stop this background job.
fn has_nothing() -> bool {
    let stdin = io::stdin();
    if stdin.is_terminal() {
        let foreground = rustix::termios::tcgetpgrp(&stdin);
        return foreground.is_ok_and(|group| group != rustix::process::getpgrp());
    }
    rustix::fs::fstat(&stdin).is_ok_and(|stat| {
        FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice
            && stat.st_rdev == rustix::fs::makedev(1, 3)
    })
}

fn read_chunk() -> io::Result<Vec<u8>> {
    let stdin = io::stdin();
    let mut bytes = Vec::with_capacity(STDIN_LIMIT);
    let read = || rustix::io::read(&stdin, rustix::buffer::spare_capacity(&mut bytes));
    terminal::blocking(&stdin, PollFlags::IN, read)?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read(bytes: &[u8]) -> Result<String, Failure> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        text(file.path()).await
    }

    /// The prompt `p` with a pipe that gives each piece after its pause in milliseconds.
    async fn piped(pieces: &[(u64, &str)]) -> Result<String, Failure> {
        let pieces = Vec::from_iter(pieces.iter().map(|(pause, text)| (*pause, text.to_string())));
        let chunks = stream::iter(pieces).then(|(pause, text)| async move {
            tokio::time::sleep(Duration::from_millis(pause)).await;
            text.into_bytes()
        });
        with_piped("p".into(), chunks.boxed()).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_pipe_has_2_seconds_to_begin_and_is_then_read_to_its_end() {
        let whole = piped(&[(1999, "a"), (60_000, "b\n")]).await;
        assert_eq!(whole.unwrap(), "p\n\n<stdin>\nab\n</stdin>");
        assert_eq!(piped(&[(2001, "a")]).await.unwrap(), "p");
        assert_eq!(piped(&[(0, " \n")]).await.unwrap(), "p");
    }

    #[tokio::test]
    async fn a_prompt_may_have_1_mib_with_its_piped_input() {
        let room = (1 << 20) - "p\n\n<stdin>\n\n</stdin>".len();
        assert_eq!(piped(&[(0, &"x".repeat(room))]).await.unwrap().len(), 1 << 20);
        assert!(piped(&[(0, &"x".repeat(room + 1))]).await.is_err());
        assert!(with_piped("p".into(), stream::repeat(vec![b'y'; 4096]).boxed()).await.is_err());
    }

    #[tokio::test]
    async fn a_text_file_is_bounded_and_decoded_by_its_byte_order_mark() {
        assert_eq!(read(b"\xef\xbb\xbf{}").await.unwrap(), "{}");
        assert_eq!(read(b"\xff\xfe{\0}\0").await.unwrap(), "{}");
        assert!(read(b"{\0}\0").await.is_err());
        assert!(read(&vec![b'x'; TEXT_LIMIT]).await.is_ok());
        assert!(read(&vec![b'x'; TEXT_LIMIT + 1]).await.is_err());
    }
}
