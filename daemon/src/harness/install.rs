//! Fetches the tested version of a runtime with npm.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use tokio::sync::mpsc;

use super::descriptor::{Harness, NPM_ARCH};
use super::locate::{self, ProgramSearch, RIPGREP_PACKAGE};
use crate::request::{Reason, Refusal};
use crate::text;

const INSTALL_LIMIT: Duration = Duration::from_secs(30 * 60);
const PROGRESS_EVERY: Duration = Duration::from_millis(250);
const MAX_NPM_ERRORS: u64 = 1 << 20;

/// How much of an installation has been fetched so far.
pub struct DownloadProgress {
    pub message: String,
    pub bytes: u64,
}

/// One installation. Dropping its future ends npm and leaves nothing behind.
pub struct Installer<'a> {
    pub harness: &'a Harness,
    pub search: ProgramSearch<'a>,
    /// A private folder on the same file system as the runtimes.
    pub scratch: &'a Path,
    pub env: HashMap<String, String>,
}

impl Installer<'_> {
    /// Returns the program. A slow reader of `progress` misses some of it.
    pub async fn run(self, progress: &mpsc::Sender<DownloadProgress>) -> Result<PathBuf, Refusal> {
        if self.harness.is_builtin {
            return Ok(self.search.runtime(self.harness, None)?.on_host);
        }
        let Harness { name, package, .. } = self.harness;
        if package.name.is_empty() {
            return Err(Refusal::invalid(format!(
                "cannot install {name}, because [harnesses.{name}] has no `packages`; install it yourself"
            )));
        }
        if let Some(program) = locate::installed(self.search.runtimes, self.harness) {
            return Ok(program);
        }
        let failed = |why: String| {
            Refusal::new(Reason::InstallFailed, format!("cannot install {name}: {why}"))
        };
        let stage =
            tempfile::tempdir_in(self.scratch).map_err(|error| failed(error.to_string()))?;
        let fetch = tokio::time::timeout(INSTALL_LIMIT, self.fetch(stage.path()));
        let message = format!("fetching {}@{}", package.name, package.version);
        tokio::select! {
            fetched = fetch => fetched.unwrap_or_else(|_| Err("npm took more than 30 minutes".into())).map_err(failed)?,
            () = report_progress(stage.path(), &message, progress) => {}
        }
        if locate::in_prefix(stage.path(), package).is_none() {
            return Err(failed(format!("npm fetched no program for linux-{NPM_ARCH}; try again")));
        }
        let prefix = locate::prefix(self.search.runtimes, self.harness);
        let moved = std::fs::create_dir_all(self.search.runtimes.join(name))
            .and_then(|()| std::fs::rename(&stage, &prefix));
        // If another installation finished first, its program serves.
        locate::installed(self.search.runtimes, self.harness).ok_or_else(|| {
            let cause = moved.err().map(|error| error.to_string()).unwrap_or_default();
            failed(format!("cannot move it to {}: {cause}; remove that folder", prefix.display()))
        })
    }

    async fn fetch(&self, stage: &Path) -> Result<(), String> {
        let package = &self.harness.package;
        let npm = self
            .search
            .on_path("npm")
            .ok_or("npm is not on PATH; install Node.js and npm first")?;
        let own = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let env =
            own.chain(self.env.clone()).filter(|(name, _)| cavvy_proto::is_npm_variable(name));
        let mut child = tokio::process::Command::new(npm)
            // Install scripts would run outside any sandbox, and the native programs need none.
            .args(["install", "--ignore-scripts", "--include=optional", "--no-global"])
            .args(["--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error"])
            .arg("--prefix")
            .arg(stage)
            .arg(format!("{}@{}", package.name, package.version))
            .args(&package.others)
            .args(package.needs_ripgrep.then_some(RIPGREP_PACKAGE))
            .env_clear()
            .envs(env)
            .envs(cavvy_proto::paths::home().map(|home| ("HOME", home)))
            .env("PATH", self.search.path)
            .current_dir(stage)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| format!("cannot run npm: {error}"))?;
        let errors =
            text::read_lossy(child.stderr.take().expect("it is piped"), MAX_NPM_ERRORS).await;
        let status = child.wait().await.map_err(|error| format!("cannot wait for npm: {error}"))?;
        if status.success() {
            return Ok(());
        }
        Err(format!("npm ended with {status}: {}", text::without_middle(errors.trim(), 2000)))
    }
}

/// npm shows no progress without a terminal, but it unpacks as it downloads.
async fn report_progress(stage: &Path, message: &str, progress: &mpsc::Sender<DownloadProgress>) {
    loop {
        let folder = stage.to_owned();
        let bytes =
            tokio::task::spawn_blocking(move || crate::dir_tree::size(&folder)).await.unwrap_or(0);
        let _ = progress.try_send(DownloadProgress { message: message.to_owned(), bytes });
        tokio::time::sleep(PROGRESS_EVERY).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::codex;

    #[tokio::test(start_paused = true)]
    async fn an_installation_may_take_30_minutes() {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path();
        // A script that this process had written could still be open in another test's fork.
        let write = r"printf '#!/bin/sh\nexec /bin/sleep 600\n' > npm; chmod +x npm";
        let written =
            std::process::Command::new("sh").args(["-c", write]).current_dir(root).status();
        assert!(written.unwrap().success());
        let search = ProgramSearch { path: root.to_str().unwrap(), runtimes: root, workdir: None };
        let harness = &codex::descriptor();
        let install = Installer { harness, search, scratch: root, env: HashMap::new() };
        let (progress, _) = mpsc::channel(1);
        let late = crate::testing::given_up_at(Duration::from_secs(1800), install.run(&progress));
        assert!(late.await.unwrap_err().message.contains("30 minutes"));
    }
}
