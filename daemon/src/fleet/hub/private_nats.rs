//! Runs a NATS server for a hub that is not given a cluster.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::config::Hub;
use crate::home::expand;
use crate::state::save;

const START_LIMIT: Duration = Duration::from_secs(60);
const START_POLL: Duration = Duration::from_millis(10);
const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// Runs the server until it ends, or until its input does, as when the hub is killed.
const WRAPPER_SCRIPT: &str = r#"exec 3<&0; "$@" </dev/null & server=$!
(read -r _ <&3; kill "$server") >/dev/null 2>&1 & watcher=$!
wait "$server"; kill "$watcher" 2>/dev/null"#;

/// A supervised `nats-server` that only this hub uses. Dropping it stops the server.
pub struct PrivateNats(#[expect(dead_code, reason = "it is only held")] AbortOnDropHandle<()>);

impl PrivateNats {
    /// Also gives its port on loopback, where it asks for the token.
    pub async fn start(
        config: &Hub,
        folder: PathBuf,
        token: String,
    ) -> anyhow::Result<(Self, u16)> {
        let server = Server::new(config, folder, token).await?;
        let (child, port) = server.start(None).await?;
        Ok((Self(AbortOnDropHandle::new(tokio::spawn(server.supervise(child, port)))), port))
    }
}

struct Server {
    program: PathBuf,
    folder: PathBuf,
    token: String,
    /// The server inherits this lock, so the next hub waits for one that is still stopping.
    lock: File,
}

impl Server {
    async fn new(config: &Hub, folder: PathBuf, token: String) -> anyhow::Result<Self> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let places = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
        let mut programs = places.filter(|it| it.is_absolute()).map(|it| it.join("nats-server"));
        let program =
            config.nats_server.as_deref().map(expand).or_else(|| programs.find(|it| it.is_file()));
        let program = program.filter(|program| program.is_file()).context(
            "cannot find nats-server; install it (`apt install nats-server`), or name a NATS \
             cluster with --nats",
        )?;
        crate::state::private_folder(&folder)?;
        let (lock, deadline) = (File::create(folder.join("lock"))?, Instant::now() + START_LIMIT);
        while lock.try_lock().is_err() {
            ensure!(Instant::now() < deadline, "a nats-server still uses {}", folder.display());
            sleep(START_POLL).await;
        }
        Ok(Self { program, folder, token, lock })
    }

    async fn start(&self, port: Option<u16>) -> anyhow::Result<(Child, u16)> {
        let (ports, log) = (self.folder.join("ports"), self.folder.join("log"));
        crate::dir_tree::remove(&ports).and_then(|()| crate::state::private_folder(&ports))?;
        // Paths are relative, so that nothing in the file needs quoting.
        let config = format!(
            "host: 127.0.0.1\nport: {}\nmax_payload: 8MB\nports_file_dir: ports\n\
             authorization {{ token: \"{}\" }}\njetstream {{ store_dir: \"store\" }}\n",
            port.map_or(-1, i32::from),
            self.token
        );
        save(&self.folder.join("server.conf"), config.as_bytes())?;
        let mut child = Command::new("/bin/sh")
            .args(["-c", WRAPPER_SCRIPT, "nats-server"])
            .arg(&self.program)
            .args(["-c", "server.conf"])
            .current_dir(&self.folder)
            .env_clear()
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(self.lock.try_clone()?)
            .stderr(File::create(&log)?)
            .spawn()?;
        let deadline = Instant::now() + START_LIMIT;
        loop {
            if let Some(port) = announced_port(&ports) {
                return Ok((child, port));
            }
            let is_starting = child.try_wait()?.is_none() && Instant::now() < deadline;
            ensure!(is_starting, "nats-server did not start; {} says why", log.display());
            sleep(START_POLL).await;
        }
    }

    async fn supervise(self, mut child: Child, port: u16) {
        loop {
            // `wait` would close the child's input, and that stops the server.
            let _stdin = child.stdin.take();
            let _ = child.wait().await;
            tracing::error!("the private nats-server has ended, and is started again");
            child = loop {
                match self.start(Some(port)).await {
                    Ok((child, _)) => break child,
                    Err(error) => tracing::error!("{error:#}"),
                }
                sleep(RESTART_PAUSE).await;
            };
            sleep(RESTART_PAUSE).await;
        }
    }
}

fn announced_port(folder: &Path) -> Option<u16> {
    let file = std::fs::read_dir(folder).ok()?.next()?.ok()?.path();
    let ports: serde_json::Value = serde_json::from_slice(&std::fs::read(file).ok()?).ok()?;
    ports["nats"][0].as_str()?.rsplit(':').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_last_server_has_a_minute_to_stop() {
        for (pause, is_free) in [(59_990, true), (60_010, false)] {
            let (config, folder) = (Hub::default(), tempfile::tempdir().unwrap());
            let open = || Server::new(&config, folder.path().into(), String::new());
            let last = open().await.unwrap();
            let stop = async {
                sleep(Duration::from_millis(pause)).await;
                last.lock.unlock().unwrap();
            };
            assert_eq!(tokio::join!(open(), stop).0.is_ok(), is_free);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_has_a_minute_to_start() {
        let folder = tempfile::tempdir().unwrap();
        // If this process wrote it, another test's child could hold it open, and so unusable.
        let write = "printf '#!/bin/sh\nexec /bin/sleep 200' > slow; chmod +x slow";
        let mut shell = std::process::Command::new("/bin/sh");
        assert!(shell.args(["-c", write]).current_dir(&folder).status().unwrap().success());
        let config = Hub { nats_server: Some(folder.path().join("slow")), ..Hub::default() };
        for (pause, expected) in [(59_980, Some(4222)), (60_020, None)] {
            let own = folder.path().join(pause.to_string());
            let announce = async {
                sleep(Duration::from_millis(pause)).await;
                std::fs::write(own.join("ports/a"), r#"{"nats": ["127.0.0.1:4222"]}"#).unwrap();
            };
            let started =
                tokio::join!(PrivateNats::start(&config, own.clone(), "".into()), announce).0;
            assert_eq!(started.ok().map(|(_, port)| port), expected);
        }
    }
}
