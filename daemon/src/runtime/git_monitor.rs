//! Runs the git tamper check during one turn, and warns before `done` of what it could not prevent.

use std::io;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cavvy_files::Outcome;
use cavvy_proto::v1::StopReason;
use cavvy_sandbox::Control;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::protections::Protections;
use crate::blocking::blocking;
use crate::events::notice;
use crate::git_guard::{self, ControlFileSnapshot, GitTamperCheck, TamperReport};
use crate::history::{EventLog, TurnChanges};
use crate::turn::Ending;

/// How often to check without an event. The watcher may have failed, and it does not see into
/// folders that are created during the turn.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_NAMED: usize = 20;

/// One turn's checks on git's hooks and configuration.
pub struct GitMonitor {
    /// Cancelled with the turn, or when tampering has to end it.
    pub cancel: CancellationToken,
    protections: Option<Arc<Protections>>,
    staged: bool,
    began: SystemTime,
    exposed: Option<ControlFileSnapshot>,
    watch: Option<(JoinHandle<TamperReport>, DropGuard)>,
}

impl GitMonitor {
    /// Without a sandbox there is nothing to watch. Nothing may be running in it yet.
    pub async fn begin(
        sandbox: Option<(Arc<Protections>, Control)>,
        staged: bool,
        cancel: &CancellationToken,
    ) -> Result<Self, Ending> {
        let protections = sandbox.as_ref().map(|(protections, _)| protections.clone());
        let (cancel, began, mut watch) = (cancel.child_token(), SystemTime::now(), None);
        if let Some((protections, control)) =
            sandbox.filter(|(it, _)| !staged && it.git.needs_tamper_check())
        {
            let changed = Arc::new(Notify::new());
            let notifier = changed.clone();
            let (watcher, check) = blocking(move || {
                let check = GitTamperCheck::begin(&protections.git)?;
                Ok::<_, io::Error>((check.watch(move || notifier.notify_one()).ok(), check))
            })
            .await
            .map_err(|error| Ending::error(format!("cannot take stock of .git: {error}")))?;
            let over = CancellationToken::new();
            let checking = run(Arc::new(check), changed, control, cancel.clone(), over.clone());
            let task = tokio::spawn(async move {
                // Dropping it closes its inotify instance, which takes milliseconds, on its own thread.
                let _watcher = watcher;
                checking.await
            });
            watch = Some((task, over.drop_guard()));
        }
        let mut exposed = None;
        if let Some(protections) = protections.clone().filter(|protections| protections.exposed) {
            exposed = Some(blocking(move || ControlFileSnapshot::of(&protections.git)).await);
        }
        Ok(Self { cancel, protections, staged, began, exposed, watch })
    }

    /// Ends the watch, once the sandbox is dead or paused.
    pub async fn end(&mut self, log: &mut EventLog, ending: &mut Ending) {
        let Some((task, over)) = self.watch.take() else { return };
        drop(over);
        let failed = |_| TamperReport {
            failure: Some("the watch over .git failed; inspect it before you run git".into()),
            ..TamperReport::default()
        };
        let TamperReport { failure, notices } = task.await.unwrap_or_else(failed);
        notices.into_iter().for_each(|message| log.push(notice("git_disarmed", message)));
        match (failure, ending.reason) {
            (Some(failure), StopReason::Done | StopReason::Cancelled) => {
                *ending = Ending::error(failure)
            }
            (Some(failure), _) => ending.text += &format!("; also, {failure}"),
            (None, _) => {}
        }
    }

    /// Flags the repositories that were not protected.
    pub async fn review(self, log: &mut EventLog, changes: &TurnChanges) {
        let Self { protections: Some(protections), staged, began, exposed, .. } = self else {
            return;
        };
        if let Some(exposed) = exposed
            && let Some(message) = blocking(move || exposed.review()).await
        {
            log.push(notice("git_unprotected", message));
        }
        let Outcome { files, skipped, .. } = &changes.outcome;
        if !changes.any && skipped.is_empty() && !protections.git.needs_tamper_check() {
            return;
        }
        let files: Vec<_> = files.iter().map(|change| change.path.clone()).collect();
        let skipped = skipped.clone();
        let changed = blocking(move || {
            let Protections { git, workdir, .. } = &*protections;
            git_guard::unprotected_changes(git, workdir, [&files, &skipped], began, staged)
        })
        .await;
        if !changed.is_empty() {
            let paths = changed.iter().map(|path| format!("{path:?}"));
            let message = format!(
                "the turn may have written git's hooks or configuration, which run outside the sandbox; before you run \
                 git there, inspect {}",
                git_guard::list_some(paths, MAX_NAMED)
            );
            log.push(notice("git_unprotected", message));
        }
    }
}

/// Checks the urgent paths until `over`, and then everything.
async fn run(
    check: Arc<GitTamperCheck>,
    changed: Arc<Notify>,
    sandbox: Control,
    turn: CancellationToken,
    over: CancellationToken,
) -> TamperReport {
    let round = |mut report: TamperReport, step: fn(&GitTamperCheck, &mut TamperReport)| {
        let check = check.clone();
        blocking(move || {
            step(&check, &mut report);
            report
        })
    };
    let mut report = TamperReport::default();
    let is_due = || tokio::time::timeout(POLL_INTERVAL, changed.notified());
    while over.run_until_cancelled(is_due()).await.is_some() {
        report = round(report, GitTamperCheck::check_urgent).await;
        if report.failure.is_some() && !turn.is_cancelled() {
            // A runtime may get time to shut down, in which the name could be made again.
            let _ = sandbox.pause().await;
            turn.cancel();
        }
    }

    round(report, GitTamperCheck::check_all).await
}
