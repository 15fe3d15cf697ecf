//! A real sandbox whose changes wait for recorders, as a turn's do in the daemon.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use cavvy_files::{Layers, UndoRecorder, WriteVerdict};
use cavvy_sandbox::{Access, Command, Mount, OverlayDirs, Process, Sandbox, Spec, WriteRequests};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::{PATIENCE, environment};

/// Where the sandbox has this program, which makes random changes when it is run by that name.
const OPERATOR: &str = "/.cavvy/operator";

pub struct Agent {
    sandbox: Sandbox,
    /// Each of them hears of every change.
    pub recorders: Arc<Mutex<Vec<UndoRecorder>>>,
    work: PathBuf,
    operator: Option<Process>,
}

#[ctor::ctor(unsafe)]
fn serve_if_not_a_test() {
    cavvy_sandbox::serve_if_helper();
    if std::env::args_os().next().is_some_and(|name| name == OPERATOR) {
        let work = std::env::current_dir().unwrap();
        for seed in io::stdin().lines() {
            let mut random = fastrand::Rng::with_seed(seed.unwrap().parse().unwrap());
            _ = crate::random::operate(&mut random, &work);
            io::stdout().write_all(b"\n").unwrap();
        }
        std::process::exit(0);
    }
}

impl Agent {
    /// It can write the folder above `work` too, which is another mount.
    pub async fn start(
        work: &Path,
        layers: Option<Layers>,
        recorder: Option<UndoRecorder>,
    ) -> Agent {
        let writable = |path| Mount { access: Access::Writable, ..Mount::read_only(path, path) };
        let program = Mount::read_only(std::env::current_exe().unwrap(), OPERATOR);
        if let Some(Layers { work, .. }) = &layers {
            // The last mount left a mark there that would make the kernel refuse this one.
            crate::fixture::sh(work, "chmod -R u+rwx .; rm -rf work");
        }
        let spec = Spec {
            stage: layers.map(|Layers { upper, work }| OverlayDirs { upper, work }),
            mounts: vec![writable(work.parent().unwrap()), program],
            announce_writes: true,
            ..Spec::of(writable(work))
        };
        let mut sandbox = Sandbox::start(spec).await.unwrap();
        let recorders = Arc::new(Mutex::new(Vec::from_iter(recorder)));
        let (writes, its_keepers) = (sandbox.take_writes().unwrap(), Arc::clone(&recorders));
        std::thread::spawn(move || serve(&writes, &its_keepers));
        Agent { sandbox, recorders, work: work.into(), operator: None }
    }

    pub async fn spawn(&self, script: &str) -> Process {
        let env = environment(self.work.parent().unwrap());
        let command = Command {
            argv: vec!["/bin/sh".into(), "-ec".into(), format!("umask 022\n{script}")],
            env: env.map(|(name, value)| (name.into(), value.into())).into(),
            cwd: self.work.clone(),
        };
        self.sandbox.control().spawn(command).await.unwrap()
    }

    pub async fn sh(&self, script: &str) {
        let (mut process, mut errors) = (self.spawn(script).await, Vec::new());
        drop(process.stdin);
        let read = tokio::time::timeout(PATIENCE, process.stderr.read_to_end(&mut errors));
        read.await.expect(script).unwrap();
        let errors = String::from_utf8_lossy(&errors);
        assert!(process.exit.wait().await.success(), "{script}: {errors}");
    }

    /// Makes the random change that the seed stands for.
    pub async fn operate(&mut self, seed: u64) {
        if self.operator.is_none() {
            self.operator = Some(self.spawn(&format!("exec {OPERATOR}")).await);
        }
        exchange(self.operator.as_mut().unwrap(), &seed.to_string()).await;
    }

    /// The workdir as the sandbox sees it.
    pub async fn open(&self) -> OwnedFd {
        self.sandbox.control().open(self.work.clone()).await.unwrap()
    }

    pub async fn stop(self) {
        self.sandbox.stop().await.unwrap();
    }
}

/// Gives a process a line, and waits for the empty line that answers it.
pub async fn exchange(process: &mut Process, line: &str) {
    process.stdin.write_all(format!("{line}\n").as_bytes()).await.unwrap();
    let answer = tokio::time::timeout(PATIENCE, process.stdout.read_u8()).await;
    assert_eq!(answer.unwrap().unwrap(), b'\n');
}

fn serve(writes: &WriteRequests, recorders: &Mutex<Vec<UndoRecorder>>) {
    while let Some(intent) = writes.next() {
        let recorders = recorders.lock().unwrap().clone();
        let permits: Vec<_> = recorders.iter().map(|recorder| recorder.prepare(&intent)).collect();
        let verdict = permits.iter().map(|permit| permit.verdict).max();
        let refusal = WriteVerdict::Refuse(rustix::io::Errno::ROFS.raw_os_error());
        let succeeded = writes.answer(verdict.unwrap_or(refusal));
        permits.into_iter().for_each(|permit| permit.finish(succeeded));
    }
}
