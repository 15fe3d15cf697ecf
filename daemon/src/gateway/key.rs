//! A provider's key, which a file or a command can give again when it has expired.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Mutex;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};

use crate::lock::lock;
use crate::request::Secret;

/// How long a key's file or command may take.
const KEY_LIMIT: Duration = Duration::from_secs(30);
const MAX_KEY: u64 = 16 << 10;
/// How many keys are remembered, to be taken out of errors. Only calls in flight have old ones.
const MAX_KEYS: usize = 16;

/// Where a key that can change comes from.
#[derive(Debug)]
pub(super) enum KeySource {
    File(PathBuf),
    Command(String),
}

impl KeySource {
    pub(super) async fn read(&self) -> Result<Secret, String> {
        let read = async {
            match self {
                Self::File(path) => read_key(tokio::fs::File::open(path).await?).await,
                Self::Command(command) => run_key_command(command).await,
            }
        };
        let key = tokio::time::timeout(KEY_LIMIT, read).await;
        key.unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into())).map_err(|error| match self
        {
            Self::File(path) => format!("cannot get it from {}: {error}", path.display()),
            Self::Command(_) => format!("cannot get it from api_key_command: {error}"),
        })
    }
}

/// The key that the calls of a turn share, and those that it has replaced.
#[derive(Debug, Default)]
pub(super) struct SharedKey {
    /// The newest first.
    keys: Mutex<VecDeque<Secret>>,
    /// It is locked while it is read, so that calls which fail together run one command.
    source: Option<tokio::sync::Mutex<KeySource>>,
}

impl SharedKey {
    pub(super) fn new(key: Option<Secret>, source: Option<KeySource>) -> Result<Self, String> {
        if key.as_ref().is_some_and(|key| !fits_a_header(key)) {
            return Err("its key has a space, a line break or a character that is not ASCII".into());
        }
        Ok(Self { keys: Mutex::new(key.into_iter().collect()), source: source.map(Into::into) })
    }

    pub(super) fn current(&self) -> Option<Secret> {
        lock(&self.keys).front().cloned()
    }

    pub(super) fn all(&self) -> Vec<Secret> {
        lock(&self.keys).iter().cloned().collect()
    }

    /// Reads the source again, unless another call has replaced the key that was refused. Says
    /// whether the key is now another. A failure keeps the key.
    pub(super) async fn refresh(&self, refused: Option<Secret>) -> bool {
        let Some(source) = &self.source else { return false };
        let source = source.lock().await;
        if self.current() == refused {
            match source.read().await {
                Ok(key) if fits_a_header(&key) && Some(&key) != refused.as_ref() => {
                    let mut keys = lock(&self.keys);
                    keys.push_front(key);
                    keys.truncate(MAX_KEYS);
                }
                Ok(_) => {}
                Err(why) => tracing::warn!("a provider refused its key: {why}"),
            }
        }
        self.current() != refused
    }
}

pub(super) fn fits_a_header(key: &Secret) -> bool {
    key.expose().bytes().all(|byte| byte.is_ascii_graphic())
}

async fn read_key(source: impl AsyncRead + Unpin) -> std::io::Result<Secret> {
    let mut bytes = Vec::new();
    source.take(MAX_KEY).read_to_end(&mut bytes).await?;
    let text = cavvy_proto::text::decode(&bytes)?;
    Secret::new(&text).ok_or_else(|| std::io::Error::other("it gave nothing"))
}

async fn run_key_command(command: &str) -> std::io::Result<Secret> {
    let mut child = tokio::process::Command::new("/bin/sh")
        .args(["-c", command])
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .kill_on_drop(true)
        .spawn()?;
    let mut output = child.stdout.take().expect("its output is piped");
    let key = read_key(&mut output).await;
    // A closed pipe would kill a command that prints more.
    tokio::io::copy(&mut output, &mut tokio::io::sink()).await?;
    let status = child.wait().await?;
    if status.success() {
        key
    } else {
        Err(std::io::Error::other(format!("it ended with {status}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_key_is_read_up_to_16_kib() {
        // The last is more than a pipe holds.
        for size in [16 << 10, (16 << 10) + 1, 1 << 20] {
            let command = format!("head -c {size} /dev/zero | tr '\\0' k");
            let key = run_key_command(&command).await.unwrap();
            assert_eq!(key.expose().len(), 16 << 10);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_keys_command_may_take_30_seconds() {
        let source = KeySource::Command("exec sleep 600".into());
        let key = crate::testing::given_up_at(Duration::from_secs(30), source.read());
        assert!(key.await.unwrap_err().contains("timed out"));
    }

    #[tokio::test]
    async fn calls_that_fail_together_share_one_new_key() {
        let folder = tempfile::tempdir().unwrap();
        let command = format!("cd '{}'; echo >>runs; wc -l <runs", folder.path().display());
        let key = SharedKey::new(Secret::new("0"), Some(KeySource::Command(command))).unwrap();
        let refresh = || key.refresh(Secret::new("0"));
        assert_eq!(tokio::join!(refresh(), refresh()), (true, true));
        assert_eq!(key.current(), Secret::new("1"));
    }
}
