//! The methods of `cavvy.v1.Fleet`.

use std::sync::Arc;
use std::time::Duration;

use cavvy_link::state::{RunnerRecord, SessionRecord};
use cavvy_proto::v1::{self, fleet_server};
use futures_util::{StreamExt, stream};
use tonic::codegen::BoxStream;
use tonic::{Request, Response};

use super::enrolment::RunnerAcceptor;
use super::{Hub, record};
use crate::grpc::Reply;
use crate::request::{Reason, Refusal};

const USUAL_LIFETIME: Duration = Duration::from_secs(15 * 60);
const LONGEST_LIFETIME: Duration = Duration::from_secs(24 * 3600);

/// The gRPC service for managing runners, which only a hub has.
pub struct Service {
    pub hub: Arc<Hub>,
    pub acceptor: Arc<RunnerAcceptor>,
}

impl Service {
    async fn change(
        &self,
        name: &str,
        change: impl Fn(&mut RunnerRecord),
    ) -> Result<RunnerRecord, Refusal> {
        let mut entry = self.hub.runner(name).await?;
        if entry.record.id.is_empty() || entry.record.revoked {
            let message = format!("no runner is called {name}; `cavvy runners` lists them");
            return Err(Refusal::new(Reason::NoRunner, message));
        }
        self.hub.edit(&mut entry, change).await?;
        Ok(entry.record)
    }
}

#[tonic::async_trait]
impl fleet_server::Fleet for Service {
    type ListRunnersStream = BoxStream<v1::Runner>;

    async fn create_join_token(
        &self,
        request: Request<v1::CreateJoinTokenRequest>,
    ) -> Reply<v1::JoinToken> {
        let lifetime = request.into_inner().lifetime.map_or(Ok(USUAL_LIFETIME), Duration::try_from);
        let lifetime = lifetime.ok().filter(|span| !span.is_zero() && *span <= LONGEST_LIFETIME);
        let lifetime = lifetime.ok_or_else(|| {
            Refusal::invalid("a join token lasts for more than 0 and up to 24 hours")
        })?;
        Ok(Response::new(self.acceptor.invite(lifetime).await?))
    }

    async fn drain_runner(&self, request: Request<v1::DrainRunnerRequest>) -> Reply<v1::Runner> {
        let v1::DrainRunnerRequest { name, undo } = request.into_inner();
        let record = self.change(&name, |record| record.draining = !undo).await?;
        Ok(Response::new(self.hub.view().describe(&name, &record)))
    }

    async fn revoke_runner(
        &self,
        request: Request<v1::RevokeRunnerRequest>,
    ) -> Reply<v1::RevokeRunnerResponse> {
        let name = request.into_inner().name;
        self.change(&name, |record| (record.revoked, record.report) = (true, None)).await?;
        tracing::info!(runner = name, "revoked a runner");
        Ok(Response::new(v1::RevokeRunnerResponse {}))
    }

    async fn list_runners(
        &self,
        _: Request<v1::ListRunnersRequest>,
    ) -> Reply<Self::ListRunnersStream> {
        Ok(Response::new(stream::iter(self.hub.runners()).map(Ok).boxed()))
    }

    async fn mark_applied(
        &self,
        request: Request<v1::MarkAppliedRequest>,
    ) -> Reply<v1::MarkAppliedResponse> {
        let account = crate::grpc::account(request.extensions());
        let v1::MarkAppliedRequest { session, tree } = request.into_inner();
        let tree: cavvy_snapshot::Name =
            tree.parse().map_err(|_| Refusal::invalid("`tree` must be 64 hexadecimal digits"))?;
        let mut session = self.hub.session_for(&account, &session).await?;
        // A later turn may have taken its place since the client read it.
        if !record::roots(&session.record).contains(&tree) {
            let chunks = self.hub.chunks.in_namespace(record::chunk_namespace(&session.record));
            cavvy_snapshot::check(tree, &chunks).await?;
        }
        let mark = |record: &mut SessionRecord| {
            record::upload(record)
                .ok_or_else(|| Refusal::invalid("the session's workdir was not uploaded"))?;
            record.applied = tree.to_string();
            Ok(())
        };
        self.hub.change(&mut session, mark).await?;
        Ok(Response::new(v1::MarkAppliedResponse {}))
    }
}

#[cfg(test)]
mod tests {
    use fleet_server::Fleet;

    use super::*;
    use crate::fleet::hub::fixture::TestHub;

    #[tokio::test]
    async fn a_join_token_lasts_for_up_to_24_hours() {
        let TestHub { hub, acceptor, nats, .. } = TestHub::start("").await;
        let service = Service { hub, acceptor: acceptor.into() };
        for (seconds, nanos, is_made) in
            [(0, 0, false), (0, 1, true), (86_400, 0, true), (86_400, 1, false)]
        {
            let lifetime = Some(prost_types::Duration { seconds, nanos });
            let request = Request::new(v1::CreateJoinTokenRequest { lifetime });
            let code = service.create_join_token(request).await.err().map(|status| status.code());
            assert_eq!(code, (!is_made).then_some(tonic::Code::InvalidArgument));
        }
        nats.stop().await;
    }
}
