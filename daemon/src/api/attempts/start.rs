//! Starts attempts: all of them, or none.
//!
//! Every session is opened before any gets its turn, so that a model or a key that is wrong for one
//! costs nothing. A daemon binds their costs by `attempt_group`, so a hub has to keep attempts that
//! have a cost limit on one runner.

use cavvy_link::order::Work;
use cavvy_proto::v1::{self, SessionOptions};

use super::check_count;
use crate::api::access::Principal;
use crate::api::convert;
use crate::request::backend::{Backend, Result};
use crate::request::submission::{Source, Submission, check_idempotency_key, check_prompt};
use crate::request::{Caller, Reason, Refusal};
use crate::session::registry::run_to_completion;

/// A request that has been checked, and the sessions that it has so far.
struct Start<B> {
    backend: B,
    caller: Caller,
    run: v1::RunRequest,
    /// What every session is opened with, but for the model.
    options: SessionOptions,
    sessions: Vec<v1::Session>,
}

pub async fn run(
    backend: impl Backend,
    who: &Principal,
    v1::RunAttemptsRequest { run, count, models }: v1::RunAttemptsRequest,
) -> Result<Vec<v1::Attempt>> {
    let (mut run, count) = (run.unwrap_or_default(), count as usize);
    let mut options = run.options.take().unwrap_or_default();
    check_count(count)?;
    check_prompt(&run.prompt)?;
    check_idempotency_key(&run.idempotency_key)?;
    crate::request::prompt::check_images(&run.images)?;
    Refusal::check([
        (models.len() > count, "there are more models than attempts; ask for one attempt for each"),
        (
            options.staged == Some(false) && !has_own_copy(&options),
            "attempts are always staged; leave `staged` out",
        ),
        (
            needs_caller(&options),
            "attempts have no continuation, and only tools that have a command",
        ),
    ])?;
    if !has_own_copy(&options) {
        options.staged = Some(true);
    }
    options.attempt_group = match &*run.idempotency_key {
        "" => crate::random::id(),
        key => digest(&format!("{key:?} {count} {models:?}")),
    };
    let caller = convert::caller(who, run.caller.take());
    let mut start = Start { backend, caller, run, options, sessions: Vec::new() };
    run_to_completion(async move {
        let started = start.all(count, &models).await;
        if started.is_err() {
            start.remove_new().await;
        }
        started
    })
    .await
}

impl<B: Backend> Start<B> {
    async fn all(&mut self, count: usize, models: &[String]) -> Result<Vec<v1::Attempt>> {
        let mut models = models.iter().cycle();
        for number in 1..=count {
            let model = models.next().unwrap_or(&self.options.model).clone();
            let options = Some(SessionOptions { model, ..self.options.clone() });
            let base = self.submission(Source::New, None, &format!("open {number}"));
            let session =
                self.backend.create_session(Submission { options, keep: true, ..base }).await?;
            self.sessions.push(session.clone());
            self.note(session)?;
        }
        let mut attempts = Vec::new();
        for (number, session) in (1..).zip(&self.sessions) {
            let source = Source::Exactly(session.id.clone());
            let work = Some(Work::Prompt(self.run.prompt.clone()));
            let attempt_group = self.options.attempt_group.clone();
            let submission = Submission {
                options: Some(SessionOptions { attempt_group, ..SessionOptions::default() }),
                images: self.run.images.clone(),
                keep: self.run.keep,
                ..self.submission(source, work, &format!("turn {number}"))
            };
            let session_id = self.backend.send_turn(submission).await?.session;
            let model = session.options.as_ref().map(|it| it.model.clone()).unwrap_or_default();
            attempts.push(v1::Attempt { number, session: session_id, model, ..Default::default() });
        }
        Ok(attempts)
    }

    /// Keeps the later attempts on this one's runner, if they need its folder or share its limit.
    fn note(&mut self, session: v1::Session) -> Result<()> {
        let stored = session.options.unwrap_or_default();
        let is_limited = stored.max_cost.or(stored.max_session_cost).is_some();
        if is_limited && session.turns == 0 && stored.attempt_group.is_empty() {
            let message = format!(
                "the runner {} cannot bind the costs of attempts together; upgrade it",
                session.runner
            );
            return Err(Refusal::new(Reason::CapabilityUnsupported, message));
        }
        if is_limited || !has_own_copy(&self.options) {
            self.options.runner = session.runner;
        }
        Ok(())
    }

    fn submission(&self, source: Source, work: Option<Work>, step: &str) -> Submission {
        let idempotency_key = match &*self.run.idempotency_key {
            "" => String::new(),
            key => format!("attempts {} {step}", digest(key)),
        };
        Submission {
            call: "RunAttempts",
            idempotency_key,
            ..Submission::new(self.caller.clone(), source, work)
        }
    }

    /// A session that had a turn when it was opened is an earlier request's, and stays.
    async fn remove_new(&self) {
        for session in self.sessions.iter().filter(|session| session.turns == 0) {
            let removed = match self.backend.find(&self.caller.account, &session.id).await {
                Ok(found) => self.backend.delete_session(found, true).await,
                Err(refusal) => Err(refusal),
            };
            if let Err(refusal) = removed {
                tracing::warn!(session = session.id, "cannot remove a refused attempt: {refusal}");
            }
        }
    }
}

/// Whether each session works in a folder of its own, and so needs no stage.
fn has_own_copy(options: &SessionOptions) -> bool {
    !(options.upload.is_empty() && options.repo.is_empty())
}

/// Whether a turn would send requests to its caller, who does not get an attempt's events.
fn needs_caller(options: &SessionOptions) -> bool {
    options.continuation()
        || options.tools.iter().any(|tool| tool.command.is_empty())
        || options.agents.iter().flat_map(|agent| &agent.options).any(needs_caller)
}

fn digest(text: &str) -> String {
    blake3::hash(text.as_bytes()).to_hex()[..32].into()
}
