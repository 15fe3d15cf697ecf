//! Commits a session's changes, or those that a client brings from another machine.

use cavvy_policy::{Action, Context, FileChange, Phase, Subject};
use cavvy_proto::v1::commit_response::Kind;
use cavvy_proto::v1::{self, CommitRequest, CommitResponse, Committed};
use futures_util::{StreamExt, TryStreamExt, stream};

use super::registry::run_to_completion;
use super::{Sessions, read_file};
use crate::blocking::blocking;
use crate::harness::COMMAND;
use crate::history::memory::Memory;
use crate::journal::Record;
use crate::plan::{Plan, policies, workdir};
use crate::repo::{self, Changes, Commit, Outcome};
use crate::request::backend::Items;
use crate::request::{Caller, Options, Reason, Refusal, busy};

impl Sessions {
    pub(super) async fn commit_session(
        &self,
        caller: Caller,
        mut request: CommitRequest,
    ) -> Result<Items<CommitResponse>, Refusal> {
        repo::check_request(&request)?;
        let mut record = self.readable_record(&caller, &request.session).await?;
        if record.finished < record.turns {
            return Err(busy());
        }
        let is_running = self.keep_background_changes(&record).await?;
        let origin = workdir::origin(&self.config(), &record);
        let remote = origin.clone().filter(|_| request.push);
        let is_login = |secret: &String| remote.as_ref().is_some_and(|it| it.takes(secret));
        Refusal::check([
            (
                request.push && origin.is_none(),
                "only a session that --repo has cloned is pushed; commit without --push, and use `git push`",
            ),
            (
                !request.secrets.iter().all(is_login),
                "a commit takes --secret only with --push, as NAME@HOST with the host and port of --repo",
            ),
        ])?;
        if !request.secrets.is_empty() {
            record.options.secrets = std::mem::take(&mut request.secrets);
        }
        if request.message.trim().is_empty() {
            request.message =
                record.title.lines().next().unwrap_or("Change files").replace('\0', "");
        }
        let plan = Plan::for_git(self.planner(), &record, caller, remote).await?;
        let sessions = self.clone();
        run_to_completion(async move {
            let (session, approves) = (request.session.clone(), request.approve);
            let patch = Some(v1::PatchOptions { contents: true, ..Default::default() });
            let diff = v1::DiffRequest { session, patch, ..Default::default() };
            let launcher = sessions.launcher().clone();
            let mut commit = Commit::prepare(launcher, &record, plan, request, origin).await?;
            commit.was_undone = sessions.has_unpushed_undo(&record).await?;
            let changes = commit.receive(sessions.changes(diff).await?).await?;
            sessions.judge(&record, &changes, approves).await?;
            let Outcome { committed, bundle, has_all_work } = commit.run(&changes).await?;
            blocking(move || drop(changes)).await;

            let bundle = stream::iter(bundle).flat_map(read_file::pieces).map_ok(Kind::Bundle);
            let end = stream::once(async move {
                if has_all_work && !is_running {
                    sessions.mark_pushed(&record).await;
                }
            });
            let kinds = stream::iter([Ok(Kind::Committed(committed))]).chain(bundle);
            let kinds = kinds.chain(end.filter_map(async |()| None));
            Ok(kinds.map_ok(|kind| CommitResponse { kind: Some(kind) }).boxed())
        })
        .await
    }

    pub(super) async fn commit_brought(
        &self,
        caller: Caller,
        v1::CommitChangesStart { workdir, request }: v1::CommitChangesStart,
        diff: Items<v1::FileChange>,
    ) -> Result<Committed, Refusal> {
        let request = request.unwrap_or_default();
        repo::check_request(&request)?;
        Refusal::check([
            (request.message.trim().is_empty(), "the commit needs a message; add -m TEXT"),
            (
                request.push || request.bundle || !request.secrets.is_empty(),
                "the branch is made in your own repository, so use `git push` or `git bundle` there",
            ),
        ])?;
        let named = Options { harness: Some(COMMAND.into()), ..Options::default() };
        let workdir = workdir::find(workdir, self.config()).await?;
        let record = self.new_record(workdir, named, caller.clone()).await?;
        let plan = Plan::for_git(self.planner(), &record, caller, None).await?;
        let launcher = self.launcher().clone();
        run_to_completion(async move {
            let commit = Commit::prepare(launcher, &record, plan, request, None).await?;
            let changes = commit.receive(diff).await?;
            let outcome = commit.run(&changes).await;
            blocking(move || drop(changes)).await;
            Ok(outcome?.committed)
        })
        .await
    }

    /// A commit must not get round the policies that judge an apply.
    async fn judge(
        &self,
        record: &Record,
        changes: &Changes,
        approves: bool,
    ) -> Result<(), Refusal> {
        let (config, options) = (self.config(), record.options.clone());
        let policies = blocking(move || policies::policies(&config, &options)).await?;
        if !policies.gates(Phase::Files) {
            return Ok(());
        }
        let files = changes.kinds().map(|(path, kind)| FileChange { path, kind: kind.into() });
        let labels = Memory::load(self.journal(), &record.id).await?.state().labels.clone();
        let context = Context {
            labels,
            turn: record.turns,
            turn_cost: Some(0.0),
            session_cost: record.cost.total(),
            harness: record.options.harness.clone().unwrap_or_default(),
            model: record.options.model.clone().unwrap_or_default(),
            workdir: record.first_path.clone().into(),
            ..Context::default()
        };
        let subject = Subject::Files(files.collect());
        let message = match blocking(move || policies.evaluate(&subject, &context)).await.action {
            Action::Allow => return Ok(()),
            Action::Ask(_) if approves => return Ok(()),
            Action::Ask(asks) => {
                let reasons: Vec<_> = asks.into_iter().map(|ask| ask.reason).collect();
                format!("a policy asks first: {} --approve answers it", reasons.join(" "))
            }
            Action::Deny { policy, reason } => format!("the policy {policy} denies it: {reason}"),
        };
        Err(Refusal::new(Reason::Denied, format!("nothing was committed, because {message}")))
    }
}
