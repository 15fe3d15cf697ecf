//! A daemon whose outages follow the paused clock, which a real one's cannot.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream;
use prost::Message;
use tokio::net::UnixListener;
use tokio::time::{Instant, sleep};
use tonic::server::Grpc;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;

use crate::v1::Reason;
use crate::{Client, Connector};

/// It keeps the number of attempts in an outage small.
const LATENCY: Duration = Duration::from_millis(400);

/// How a call fails.
#[derive(Debug, Clone, Copy)]
pub enum Fault {
    /// What a lost connection comes to.
    Broken,
    Unreachable,
}

/// Faults, each with the second until which it lasts.
pub type Faults = &'static [(Fault, u64)];

/// With whether a stream or a reply outlasts them.
pub const OUTAGES: [(Faults, bool); 5] = [
    (&[(Fault::Broken, 9)], true),
    (&[(Fault::Broken, 11)], false),
    (&[(Fault::Unreachable, 59)], true),
    (&[(Fault::Unreachable, 61)], false),
    (&[(Fault::Unreachable, 20), (Fault::Broken, 30)], true),
];

/// Faults that began when this was made.
#[derive(Clone, Copy)]
pub struct Outage {
    began: Instant,
    faults: Faults,
}

impl Outage {
    pub fn of(faults: Faults) -> Self {
        Self { began: Instant::now(), faults }
    }

    pub fn check(&self) -> Result<(), Status> {
        match self.faults.iter().find(|(_, end)| self.began.elapsed().as_secs() < *end) {
            None => Ok(()),
            Some((Fault::Broken, _)) => Err(Status::unavailable("it is gone")),
            Some((Fault::Unreachable, _)) => {
                let message = "its runner is away".into();
                Err(cavvy_proto::status::refusal(Reason::Unreachable, message, Default::default()))
            }
        }
    }
}

/// A gRPC server with one scripted answer, and a client of it.
pub struct FakeDaemon {
    pub client: Client,
    _folder: tempfile::TempDir,
}

impl FakeDaemon {
    /// Answers every method with a refusal, or with messages and perhaps an error after them.
    pub async fn start<In: Message + Default + 'static, Out: Message + 'static>(
        answer: impl Fn(In) -> Result<Vec<Result<Out, Status>>, Status> + Send + Sync + 'static,
    ) -> Self {
        pace_the_clock();
        let answer = Arc::new(answer);
        let method = tower::service_fn(move |request: Request<In>| {
            std::future::ready(answer(request.into_inner()).map(stream::iter).map(Response::new))
        });
        let service = tower::service_fn(move |request| {
            let (mut grpc, method) = (Grpc::new(ProstCodec::<Out, In>::default()), method.clone());
            async move {
                sleep(LATENCY).await;
                Ok::<_, Infallible>(grpc.server_streaming(method, request).await)
            }
        });
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("cavvy.sock");
        let incoming = stream::unfold(UnixListener::bind(&socket).unwrap(), |listener| async {
            Some((listener.accept().await.map(|(stream, _)| stream), listener))
        });
        tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(service, incoming));
        Self { client: Connector::new().socket(socket).connect().await.unwrap(), _folder: folder }
    }
}

/// The paused clock jumps to the next timer whenever all tasks wait for a socket, even one that is
/// ready. With this, each such wait takes a short time and not a whole timeout.
pub fn pace_the_clock() {
    tokio::spawn(async {
        loop {
            sleep(Duration::from_millis(25)).await;
        }
    });
}
