//! Undo, rewind, apply, rebase and discard: turns in which the daemon itself changes files.
//!
//! Each is tracked like any other turn. That is what lets an undo be undone, and what lists the
//! files of one that a crash cut short.

mod guards;
mod resolve;

use std::collections::HashSet;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;

use cavvy_files::{
    ChangedFile, ChosenPaths, Extent, Files, Force, Globs, Recording, Restore, RestoreRoot, Stage,
    Step, UndoOptions, Update,
};
use cavvy_policy::{FileChange, Phase, Subject};
use cavvy_proto::v1::StopReason;
use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::Sandbox;
use tokio_util::sync::CancellationToken;

use super::Executor;
use super::leases::WorkdirLease;
use super::rebase::Rebase;
use super::rewind;
use super::turn_loop::judge_without_runtime;
use super::worker::{TurnResult, Worker, stopped};
use crate::blocking::blocking;
use crate::events;
use crate::history::Progress;
use crate::journal::{Action, PastTurn, Record};
use crate::plan::Plan;
use crate::request::{OnAsk, Reason, Refusal, SessionId};
use crate::runtime;
use crate::turn::Ending;

/// How many files a refusal or a note names.
const NAMED_FILES: usize = 20;
/// The changes of a larger operation are journaled as it goes, and do not wait in memory for its end.
const MANY_FILES: usize = 10_000;
const OVERLAP: &str =
    "the turn overlapped another in the same folder, so this change may be the other's";
const CRASH: &str = "the turn was cut short, so this change may have been made by someone else";
const NO_RECORDER: &str = "the recording has no recorder";
const BUSY: &str = "nothing was touched, because another session's turn is writing to this folder; wait for it, or use --force";

/// A client's request for a turn that the daemon carries out by itself.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FileRequest {
    /// Undoes this turn, or the last one that has changes to take back.
    Undo {
        turn: Option<u32>,
        force: bool,
    },
    Apply {
        force: bool,
        /// Whether to include generated folders.
        all: bool,
        on_ask: Option<OnAsk>,
        paths: ChosenPaths,
    },
    Discard,
    /// Goes back to the end of a turn.
    Rewind {
        to: u32,
        force: bool,
        conversation: bool,
    },
    /// With the user's files, if the session works on an upload.
    Rebase(Arc<[ChangedFile]>),
}

/// A [`FileRequest`] that has been resolved against the session's past turns.
#[derive(Debug, Clone)]
pub struct FileOperation {
    pub action: Action,
    force: bool,
    extent: Extent,
    /// For an undo, the turns to take back: any unfinished attempts at the target, and then the
    /// target. For a rewind, all the later turns that changed something.
    targets: Vec<PastTurn>,
    /// What an apply is limited to.
    paths: ChosenPaths,
    /// The user's files, for the rebase of an upload.
    sent: Option<Arc<[ChangedFile]>>,
    session: SessionId,
    has_agent: bool,
}

/// The file changes that an undo or an apply would make.
#[derive(Default)]
pub struct Preview {
    pub steps: Vec<Step>,
    /// The folders whose changes it leaves out.
    pub withheld: Vec<PathBuf>,
}

impl FileOperation {
    /// The turn to whose end it takes the conversation back.
    fn conversation_to(&self) -> Option<u32> {
        let Action::Rewind { to, conversation: true } = self.action else { return None };
        self.has_agent.then_some(to)
    }

    /// Whether all that it takes back was written by background processes, which may still write.
    pub fn undoes_only_background(&self) -> bool {
        !self.targets.is_empty() && self.targets.iter().all(|target| !target.changed)
    }

    /// What it would do now. No turn of the session may be running.
    pub async fn preview(
        &self,
        executor: &Executor,
        record: &Record,
        plan: &Plan,
    ) -> Result<Preview, Refusal> {
        if self.action == Action::Rebase {
            return Ok(Preview::default());
        }
        let mut sandbox = None;
        if self.action.is_staged(record.is_staged()) {
            let spec = runtime::with_stage(&executor.launcher, &record.id, &plan.launch).await?;
            let unavailable = |error| Refusal::new(Reason::SandboxUnavailable, error);
            sandbox = Some(Sandbox::start(spec).await.map_err(unavailable)?);
        }
        let restore = self.plan(executor, &record.id, plan, sandbox.as_ref()).await;
        let preview = restore.map(|restore| Preview {
            steps: self.steps(restore.as_ref()),
            withheld: restore.as_ref().map(Restore::withheld).unwrap_or_default().into(),
        });
        if let Some(sandbox) = sandbox {
            sandbox.stop().await.map_err(Refusal::storage)?;
        }
        let mut preview = preview?;
        guards::withhold_secrets(&mut preview.steps, executor, plan).await;
        Ok(preview)
    }

    /// Refuses steps that need force which was not given.
    pub fn check(&self, steps: &[Step]) -> Result<(), Refusal> {
        let objection = |step: &Step| {
            let lost = step
                .unrestorable
                .then_some("It cannot be restored: its contents were not kept, or are hidden.");
            Some(format!("{:?}: {}", step.path, step.conflict.as_deref().or(lost)?))
        };
        let objections: Vec<_> = steps.iter().filter_map(objection).collect();
        if self.force || objections.is_empty() {
            return Ok(());
        }
        let why = if steps.iter().any(|step| step.unrestorable) {
            "because some files would have to be left as they are; --force does the rest"
        } else {
            "because of conflicts; --force goes ahead anyway"
        };
        let (names, hunks) = (list(&objections), cavvy_files::first_hunks(steps));
        let mut message = format!("nothing was touched, {why}:{names}{hunks}");
        if self.action == Action::Apply
            && steps.iter().any(|it| it.conflict.is_some() && !it.unrestorable)
        {
            message += &cavvy_proto::status::rebase_advice(&self.session, self.has_agent);
        }
        Err(Refusal::new(Reason::Conflict, message))
    }

    /// Plans the writes, or returns `None` if there are none. `sandbox` has the stage mounted, if
    /// the operation needs that.
    async fn plan(
        &self,
        executor: &Executor,
        session: &SessionId,
        plan: &Plan,
        sandbox: Option<&Sandbox>,
    ) -> Result<Option<Restore>, Refusal> {
        let workdir = &plan.launch.spec.workdir;
        let (files, past) = self.files(executor, plan).await?;
        if self.action == Action::Apply {
            let stage = files.stage(&executor.state.stage(session), &workdir.source);
            return Ok(Some(stage.plan_apply_of(self.extent, self.paths.clone()).await?));
        }
        self.check_lost(&files, &past, plan, sandbox).await?;
        let (root, below) = (root(plan, sandbox).await?, sandbox.map(|_| workdir.source.clone()));
        // A turn that changed nothing has a record only if its processes went on to change something.
        let changed = self.targets.iter().any(|target| target.changed);
        let kept = self.targets.iter().filter(|target| target.changed || !changed);
        let turns: Vec<_> = kept.map(|target| target.turn).collect();
        let restore = match files.plan_undo(session, &turns, root, below).await {
            _ if turns.is_empty() => return Ok(None),
            Err(cavvy_files::Error::NotKept { .. }) if !changed => return Ok(None),
            planned => planned?,
        };
        // The undo of an apply is in the real folder, which a rebase does not touch.
        if self.action.is_staged(plan.launch.staged) == plan.launch.staged {
            self.check_rebases(&files, &past, restore.steps()).await?;
        }
        Ok(Some(restore))
    }

    fn steps(&self, restore: Option<&Restore>) -> Vec<Step> {
        let overlap = self.targets.iter().find(|target| target.overlapped).map(|target| {
            if target.stop == StopReason::Interrupted { CRASH } else { OVERLAP }.to_owned()
        });
        let step = |step: &Step| Step {
            conflict: step.conflict.clone().or(overlap.clone()),
            ..step.clone()
        };
        restore.map(Restore::steps).unwrap_or_default().iter().map(step).collect()
    }

    /// Runs as the worker's current turn.
    pub async fn run(
        self,
        worker: &mut Worker,
        plan: &mut Plan,
        cancel: &CancellationToken,
        lease: &WorkdirLease,
    ) -> TurnResult {
        let mut result = TurnResult::default();
        result.ending = if lease.overlapped.is_cancelled() && !self.force {
            Ending::error(BUSY)
        } else {
            self.perform(worker, plan, cancel, &mut result).await.unwrap_or_else(|ending| ending)
        };
        result
    }

    async fn perform(
        &self,
        worker: &mut Worker,
        plan: &mut Plan,
        cancel: &CancellationToken,
        result: &mut TurnResult,
    ) -> Result<Ending, Ending> {
        worker.publish().await.map_err(Ending::error)?;
        let (executor, earlier) = (worker.executor.clone(), worker.log.note.clone());
        let stage = executor.launcher.stage(&worker.session, worker.workdir.as_ref());
        let discarded = match self.action {
            Action::Discard => Some((
                "The user",
                Ending::new(StopReason::Done, "the staged changes were discarded"),
            )),
            Action::Apply if plan.policy.policies.gates(Phase::Files) => {
                let planned = stage
                    .plan_apply_of(self.extent, self.paths.clone())
                    .await
                    .map_err(Ending::error)?;
                let changes: Vec<_> = planned.steps().iter().map(judged).collect();
                let judged = if changes.is_empty() {
                    Ok(())
                } else {
                    judge_without_runtime(worker, plan, Subject::Files(changes), cancel).await?
                };
                match judged {
                    // A policy that has seen only some of the changes must not drop the others.
                    Err(denial) if !denial.by_rule || !self.paths.is_everything() => {
                        let text = format!("{} The changes are still staged.", denial.marker());
                        return Ok(Ending::new(StopReason::Denied, text));
                    }
                    judged => judged.err().map(|denial| ("A policy", denial.ending())),
                }
            }
            Action::Rebase => return self.rebase(worker, plan, cancel, result).await,
            Action::Apply
            | Action::Undo { .. }
            | Action::Rewind { .. }
            | Action::Run
            | Action::Compact => None,
        };
        if let Some((who, ending)) = discarded {
            let note =
                "discarded all your staged changes, so the files are as in the real folder again.";
            worker.log.save_note(&format!("{earlier}{who} {note}\n"));
            stage.clear().await.map_err(Ending::error)?;
            return Ok(ending);
        }
        let Some(to) = self.conversation_to() else {
            return self.restore(worker, plan, cancel, result).await;
        };
        let conversation = rewind::Prepared::new(worker, to).await?;
        let mut ending = self.restore(worker, plan, cancel, result).await?;
        conversation.install(worker).await?;
        let back = if to == 0 { "the start".into() } else { format!("the end of turn {to}") };
        ending.text = format!("the conversation is back at {back}, and {}", ending.text);
        Ok(ending)
    }

    async fn rebase(
        &self,
        worker: &mut Worker,
        plan: &Plan,
        cancel: &CancellationToken,
        result: &mut TurnResult,
    ) -> Result<Ending, Ending> {
        let planned = async {
            let (files, _) = self.files(&worker.executor, plan).await?;
            let runtime = worker.runtime.as_ref().filter(|_| plan.launch.staged);
            let root = root(plan, runtime.map(|it| &it.sandbox)).await?;
            Rebase::plan(worker, &files, root, self.sent.clone()).await
        };
        let (restore, rebase) = planned.await.map_err(Ending::error)?;
        self.check(restore.steps()).map_err(Ending::error)?;
        let (files, turn) = (&worker.executor.files, worker.log.turn());
        files.keep_rebased(&self.session, turn, rebase.paths()).await.map_err(Ending::error)?;
        let recording = result.recording.insert(record(worker, plan, self.action, cancel).await?);
        let recorder = recording.recorder().ok_or_else(|| Ending::untracked(NO_RECORDER))?;
        if let Some(note) = rebase.note() {
            worker.log.save_note(&format!("{}{note}", worker.log.note));
        }
        // It is not stopped half-way, since a second rebase would merge the same changes again.
        result.left = restore.run(Force::No, recorder, || false).await.map_err(Ending::error)?.left;
        if plan.launch.staged {
            result.rebased = rebase.merged(&result.left);
        }
        if !result.left.is_empty() {
            return Ok(Ending::error(format!(
                "these files changed meanwhile:{}",
                list(&quoted(&result.left))
            )));
        }
        Ok(Ending::new(StopReason::Done, rebase.summary()))
    }

    /// Writes the files of an undo, a rewind or an apply.
    async fn restore(
        &self,
        worker: &mut Worker,
        plan: &Plan,
        cancel: &CancellationToken,
        result: &mut TurnResult,
    ) -> Result<Ending, Ending> {
        let (executor, earlier) = (worker.executor.clone(), worker.log.note.clone());
        let staged = self.action.is_staged(plan.launch.staged);
        let sandbox = worker.runtime.as_ref().filter(|_| staged).map(|runtime| &runtime.sandbox);
        let restore =
            self.plan(&executor, &worker.session, plan, sandbox).await.map_err(Ending::error)?;
        let mut steps = self.steps(restore.as_ref());
        guards::withhold_secrets(&mut steps, &executor, plan).await;
        self.check(&steps).map_err(Ending::error)?;
        let Some(restore) = restore else {
            let is_rewind = matches!(self.action, Action::Rewind { .. });
            let text =
                if is_rewind { "no later turn changed a file" } else { "the turn changed no file" };
            return Ok(Ending::new(StopReason::Done, text));
        };

        // What the agent left running would go on writing to the files that are replaced.
        let held = worker.runtime.iter().filter(|_| !staged).flat_map(|runtime| &runtime.held);
        let held: HashSet<_> = held.collect();
        if steps.iter().any(|step| held.contains(&step.path)) {
            worker.stop_runtime().await;
        }
        let recording = result.recording.insert(record(worker, plan, self.action, cancel).await?);
        let recorder = recording.recorder().ok_or_else(|| Ending::untracked(NO_RECORDER))?;
        let merged = steps.iter().filter(|step| step.is_merged).count();
        let applied = (!self.paths.is_everything()).then(|| restore.paths());
        // There may be very many, and the note names only a few.
        let (count, paths) = (steps.len(), steps.into_iter().map(|step| step.path));
        let mut first: Vec<_> = paths.take(NAMED_FILES).collect();
        first.shrink_to_fit();
        if !restore.withheld().is_empty() {
            worker.log.push(withheld_notice(self.action, restore.withheld()));
        }
        let tell = |worker: &mut Worker, how: &str, left: &[PathBuf]| {
            let (undone, when) = match (self.action, count) {
                (Action::Undo { turn, .. }, 1..) => (format!("turn {turn}"), "it"),
                (Action::Rewind { to, .. }, 1..) => (format!("the turns after turn {to}"), "them"),
                _ => return,
            };
            let but = if merged > 0 { ", apart from the user's own edits" } else { "" };
            let named = quoted(first.iter().filter(|path| !left.contains(path)));
            let names = lines(with_rest(named, count.saturating_sub(left.len())));
            worker.log.save_note(&format!("{earlier}The user undid {undone}, so these files {how} as they were before {when}{but}:{names}\n"));
        };
        tell(worker, "may be", &[]);
        worker.publish().await.map_err(Ending::error)?;

        let stop = [cancel.clone(), executor.shutdown.halting.clone()];
        let force = if self.force { Force::Yes } else { Force::No };
        let mut run = pin!(
            restore.run(force, recorder, move || stop.iter().any(CancellationToken::is_cancelled))
        );
        let mut reports = count > MANY_FILES;
        let restored = loop {
            tokio::select! {
                restored = &mut run => break restored.map_err(Ending::error)?,
                // A failure comes up again at the turn's end, and must not cut the restore short.
                update = recording.next(), if reports => reports = match update {
                    Ok(update) => worker.push_batched(update).await.is_ok(),
                    Err(_) => false,
                },
            }
        };
        result.left = restored.left;
        if restored.stopped {
            return Err(if cancel.is_cancelled() {
                Ending::cancelled()
            } else {
                Ending::interrupted()
            });
        }
        tell(worker, "are", &result.left);
        // A file that was left out has no other copy.
        if self.action == Action::Apply && result.left.is_empty() {
            let stage = executor.launcher.stage(&worker.session, worker.workdir.as_ref());
            clear(&stage, applied).await.map_err(Ending::error)?;
        }
        Ok(summary(self.action, count, merged, &result.left))
    }
}

/// Drops what has been applied from a stage: these paths, or everything.
async fn clear(stage: &Stage, applied: Option<Vec<Vec<u8>>>) -> Result<(), cavvy_files::Error> {
    if let Some(paths) = applied {
        stage.forget(paths).await?;
        if !stage.is_empty(Extent::All).await? {
            return Ok(());
        }
    }
    stage.clear().await
}

/// The session's own files: the overlay that `sandbox` has mounted, or else the workdir.
async fn root(plan: &Plan, sandbox: Option<&Sandbox>) -> Result<RestoreRoot, Refusal> {
    let workdir = &plan.launch.spec.workdir;
    let Some(sandbox) = sandbox else { return Ok(RestoreRoot::Path(workdir.source.clone())) };
    let overlay = sandbox.control().open(workdir.target.clone()).await;
    Ok(RestoreRoot::Open(overlay.map_err(Refusal::storage)?))
}

/// A tracker that leaves out the workdir's hidden files. In an undo, a link that the session made
/// hides only itself and not its target, or an agent could keep its changes from being undone.
async fn files_for(
    action: Action,
    executor: &Executor,
    session: &SessionId,
    plan: &Plan,
) -> Result<Files, Refusal> {
    let workdir = plan.launch.spec.workdir.source.clone();
    let (files, session) = (executor.files.clone(), session.to_owned());
    let globs = plan.launch.protection.globs()?;
    let find = move || match action {
        Action::Apply | Action::Rebase => files.find_secrets(&workdir, globs),
        Action::Undo { .. }
        | Action::Rewind { .. }
        | Action::Discard
        | Action::Run
        | Action::Compact => files.find_secrets_despite(&session, &workdir, globs),
    };
    let found = blocking(find).await?;
    Ok(executor.files.hiding(found.secrets))
}

fn judged(step: &Step) -> FileChange {
    let kind = cavvy_proto::word(events::change_kind(&step.kind).as_str_name(), "CHANGE_KIND_");
    FileChange { path: step.path.to_string_lossy().into(), kind }
}

/// Starts the recording that saves every file before it is replaced, and journals its bookmark for
/// crash recovery.
async fn record(
    worker: &mut Worker,
    plan: &Plan,
    action: Action,
    cancel: &CancellationToken,
) -> Result<Recording, Ending> {
    let (executor, session, workdir) =
        (worker.executor.clone(), worker.session.clone(), PathBuf::from(&worker.workdir));
    let files = files_for(action, &executor, &session, plan).await.map_err(Ending::error)?;
    let undo_options =
        UndoOptions { exempt: Globs::default(), ..worker.undo_options(&plan.settings) };
    let mut recording = if action.is_staged(plan.launch.staged) {
        files.stage(&executor.state.stage(&session), &workdir).begin(undo_options)
    } else {
        files.begin_restore(&workdir, undo_options.scope)
    };
    loop {
        let update = tokio::select! {
            update = recording.next() => update.map_err(Ending::untracked)?,
            ending = stopped(cancel, &worker.executor) => return Err(ending),
        };
        if let Update::Ready(bookmark) = update {
            worker.log.save_progress(&Progress { bookmark: Some(bookmark), ..Progress::default() });
            return Ok(recording);
        }
        worker.log.push_update(update);
        worker.publish().await.map_err(Ending::error)?;
    }
}

/// Tells the user of the folders that an undo or an apply leaves out.
fn withheld_notice(action: Action, folders: &[PathBuf]) -> Kind {
    let (code, what) = match action {
        Action::Apply => {
            ("not_applied", "Without --all, the staged changes in these folders are discarded")
        }
        _ => (
            "not_undone",
            "An undo leaves generated folders and git's history alone, so these stay changed",
        ),
    };
    let names = first_few(&quoted(folders)).join(", ");
    events::notice(code, format!("{what}: {names}"))
}

fn summary(action: Action, steps: usize, merged: usize, left: &[PathBuf]) -> Ending {
    let verb = if action == Action::Apply { "applied" } else { "restored" };
    let count = steps.saturating_sub(left.len());
    let mut done = format!("{count} {} {verb}", if count == 1 { "file was" } else { "files were" });
    if merged > 0 {
        done += &format!(" ({merged} merged)");
    }
    if !left.is_empty() {
        return Ending::error(format!("{done}, and these could not be:{}", list(&quoted(left))));
    }
    Ending::new(StopReason::Done, done)
}

fn quoted<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Vec<String> {
    paths.into_iter().map(|path| format!("{path:?}")).collect()
}

fn list(items: &[String]) -> String {
    lines(first_few(items))
}

fn lines(items: Vec<String>) -> String {
    items.iter().map(|item| format!("\n  {item}")).collect()
}

fn first_few(items: &[String]) -> Vec<String> {
    with_rest(items.iter().take(NAMED_FILES).cloned().collect(), items.len())
}

fn with_rest(mut named: Vec<String>, total: usize) -> Vec<String> {
    let rest = total.saturating_sub(named.len());
    named.extend((rest > 0).then(|| format!("and {rest} more")));
    named
}
