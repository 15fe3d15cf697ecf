//! Starts several tries at one prompt, and follows them to their ends.

use std::collections::HashSet;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tonic::Streaming;

use crate::turn::with_caller;
use crate::v1::attempt_update::Kind;
use crate::v1::{Attempt, AttemptUpdate, FollowAttemptsRequest, RunAttemptsRequest, RunRequest};
use crate::{Client, Error, TurnOptions};

impl Client {
    /// Starts `count` tries at a prompt, each a new session that is staged or has its own copy of an
    /// upload. They take the `models` in turn, if there are any, and share the cost limits.
    ///
    /// Keys are sent as by [`Self::run`]. A tool that runs in this process, or a continuation, is
    /// refused. The attempts go on until they end or each is [cancelled](Self::cancel).
    pub async fn run_attempts(
        &self,
        prompt: &str,
        count: u32,
        models: &[String],
        options: TurnOptions,
    ) -> Result<Vec<Attempt>, Error> {
        let (settings, _) = options.prepare(self)?;
        let run = options.run_request(prompt, settings).await?;
        let model = if models.is_empty() { options.model() } else { "" };
        let response = with_caller(self, &options, Some(model), |caller| {
            let run = Some(RunRequest { caller: Some(caller), ..run.clone() });
            let request = RunAttemptsRequest { run, count, models: models.to_vec() };
            async move { self.api().run_attempts(request).await }
        });
        Ok(response.await?.into_inner().attempts)
    }

    /// Streams the approvals and the results of the attempts with these sessions, each once, until
    /// all have ended. It reconnects as [`crate::Events`] does.
    pub async fn follow_attempts(
        &self,
        sessions: Vec<String>,
    ) -> Result<BoxStream<'static, Result<Kind, Error>>, Error> {
        let request = FollowAttemptsRequest { sessions };
        let stream = self.api().follow_attempts(request.clone()).await?.into_inner();
        let (ended, given) = Default::default();
        let followed = Followed { client: self.clone(), request, stream, ended, given };
        let next = |mut it: Followed| async { Ok(it.next().await?.map(|kind| (kind, it))) };
        Ok(stream::try_unfold(followed, next).boxed())
    }
}

/// A stream that begins anew after a break, and what has been given of it.
struct Followed {
    client: Client,
    request: FollowAttemptsRequest,
    stream: Streaming<AttemptUpdate>,
    ended: HashSet<u32>,
    given: HashSet<(String, u64)>,
}

impl Followed {
    async fn next(&mut self) -> Result<Option<Kind>, Error> {
        while self.ended.len() < self.request.sessions.len() {
            let error = match self.stream.message().await {
                Ok(Some(AttemptUpdate { kind })) => {
                    let is_new = match &kind {
                        Some(Kind::Ended(attempt)) => self.ended.insert(attempt.number),
                        Some(Kind::Event(it)) => self.given.insert((it.session.clone(), it.seq)),
                        None => false,
                    };
                    if is_new {
                        return Ok(kind);
                    }
                    continue;
                }
                Ok(None) => Error::Disconnected("the stream ended before the attempts did".into()),
                Err(status) => status.into(),
            };
            let (client, request) = (&self.client, &self.request);
            let call = || async move { client.api().follow_attempts(request.clone()).await };
            self.stream = client.call_again(error, call).await?;
        }
        Ok(None)
    }
}
