//! Calls to a runner, whichever hub has its link.

use std::sync::Arc;
use std::time::Duration;

use cavvy_link::runner_client::RunnerClient;
use cavvy_link::transport::Route;
use cavvy_link::{ImportPiece, MAX_MESSAGE, TerminalInput};
use cavvy_proto::v1::chunks_client::ChunksClient;
use cavvy_proto::v1::{Output, Session};
use cavvy_snapshot::RemoteStore;
use futures_util::Stream;
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep, timeout};
use tonic::{Response, Status, Streaming};

use super::record::RunnerRef;
use super::{Hub, from_runner, runner_unreachable};
use crate::request::{Reason, Refusal};

/// How long a client's call waits for a runner that is not lost to dial again.
const RECONNECT_LIMIT: Duration = Duration::from_secs(10);
const RECONNECT_POLL: Duration = Duration::from_millis(50);
/// How long a runner may take to answer a call that its link has carried.
pub const CALL_LIMIT: Duration = Duration::from_secs(600);

/// A gRPC channel to one runner, over this hub's link or through another hub.
#[derive(Clone)]
pub struct Channel {
    pub name: String,
    pub route: Route,
}

impl Channel {
    pub fn api(&self) -> RunnerClient<Route> {
        RunnerClient::new(self.route.clone()).max_decoding_message_size(MAX_MESSAGE)
    }

    pub fn chunks(&self) -> RemoteStore {
        RemoteStore::new(ChunksClient::new(self.route.clone()))
    }

    pub async fn call<T>(
        &self,
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Result<T, Refusal> {
        let answer = timeout(CALL_LIMIT, call).await;
        let answer = answer.map_err(|_| runner_unreachable(&self.name, "it does not answer"))?;
        answer.map(Response::into_inner).map_err(|status| self.refusal(status))
    }

    // The compiler cannot prove these two calls `Send` inside their callers.
    pub fn terminal(
        self,
        input: impl Stream<Item = TerminalInput> + Send + 'static,
    ) -> BoxFuture<'static, Result<Streaming<Output>, Refusal>> {
        Box::pin(async move { self.call(self.api().terminal(input)).await })
    }

    pub fn import(
        self,
        file: impl Stream<Item = ImportPiece> + Send + 'static,
    ) -> BoxFuture<'static, Result<Session, Refusal>> {
        Box::pin(async move { self.call(self.api().import(file)).await })
    }

    pub fn refusal(&self, status: impl Into<Status>) -> Refusal {
        from_runner(&self.name, status.into())
    }
}

impl Hub {
    /// A channel to a runner, if it is connected now.
    pub async fn channel(self: &Arc<Self>, name: &str, id: &str) -> Result<Channel, Refusal> {
        let hub = {
            let view = self.view();
            view.member(name, id).and(view.hub_of(id)).map(String::from)
        };
        let route = match hub {
            Some(hub) if hub == self.id => self.links.route(id),
            Some(hub) => self.route_through(&hub, id).await.ok(),
            None => None,
        };
        route
            .map(|route| Channel { name: name.into(), route })
            .ok_or_else(|| runner_unreachable(name, "it has no link"))
    }

    /// The same for a session's runner, which is given a moment to come back.
    pub async fn wait_for_channel(
        self: &Arc<Self>,
        runner: &RunnerRef,
    ) -> Result<Channel, Refusal> {
        let (RunnerRef { name, id }, deadline) = (runner, Instant::now() + RECONNECT_LIMIT);
        loop {
            match self.channel(name, id).await {
                Err(_) if self.view().is_lost(name, id) => {
                    let message =
                        format!("this needs the session's runner {name}, which is lost or revoked");
                    return Err(Refusal::new(Reason::NoRunner, message));
                }
                Err(_) if Instant::now() < deadline => sleep(RECONNECT_POLL).await,
                outcome => return outcome,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_runner_has_10_minutes_to_answer() {
        let channel = crate::fleet::hub::fixture::silent();
        for (pause, expected) in [(599_999, Ok(())), (600_001, Err(Reason::Unreachable))] {
            let call = async {
                sleep(Duration::from_millis(pause)).await;
                Ok(Response::new(()))
            };
            assert_eq!(channel.call(call).await.map_err(|refusal| refusal.reason), expected);
        }
    }
}
