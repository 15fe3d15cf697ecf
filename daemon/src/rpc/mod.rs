//! The gRPC server. A handler converts its request, makes one call and converts the result.

mod convert;
mod exec;
mod files;
mod runtimes;
mod service;
pub mod socket;

use cavvy_proto::v1::cavvy_server::CavvyServer;
use tokio::net::UnixListener;
use tonic::service::InterceptorLayer;
use tonic::transport::Server;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Status};

use self::service::Service;
use crate::refusal::{Reason, Refusal};
use crate::session::Sessions;

/// A client's further calls on one connection wait.
const MAX_STREAMS: u32 = 1024;
/// What a client may send ahead on one call, and on one connection. The second is larger so that
/// input which a command does not read cannot keep a `Cancel` from getting through.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 64 << 20;

/// Serves until `stop` resolves and the clients have what they asked for.
pub async fn serve(
    listener: UnixListener,
    sessions: Sessions,
    stop: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let (health, health_service) = tonic_health::server::health_reporter();
    health.set_serving::<CavvyServer<Service>>().await;
    let draining = sessions.services().draining.clone();
    tokio::spawn(async move {
        draining.cancelled().await;
        health.set_not_serving::<CavvyServer<Service>>().await;
        health.set_service_status("", tonic_health::ServingStatus::NotServing).await;
    });
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(cavvy_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    Server::builder()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .layer(InterceptorLayer::new(only_the_owner))
        .add_service(CavvyServer::new(Service { sessions }))
        .add_service(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .serve_with_incoming_shutdown(socket::connections(listener), stop)
        .await?;
    Ok(())
}

/// The socket's mode says the same, but a mode can be changed, and does not bind root.
fn only_the_owner(request: Request<()>) -> Result<Request<()>, Status> {
    let peer = request.extensions().get::<UdsConnectInfo>().and_then(|info| info.peer_cred);
    if peer.is_some_and(|peer| peer.uid() == rustix::process::geteuid().as_raw()) {
        return Ok(request);
    }
    Err(Refusal::new(
        Reason::NotOwner,
        "this daemon serves only the user who started it; start your own",
    )
    .into())
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        // A status travels in headers, which clients limit to 8 KiB, and it is there twice.
        let message = crate::text::without_middle(&refusal.message, 1500).into_owned();
        cavvy_proto::status::refusal(refusal.reason, message, refusal.metadata)
    }
}
