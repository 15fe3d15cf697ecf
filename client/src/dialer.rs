//! Makes a client's connections, to a socket or to a server, and the gRPC channels on them.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use rustix::event::{PollFd, PollFlags, Timespec};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::Instant;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Status};

use crate::remote::RemoteServer;
use crate::socket::dial;
use crate::v1::cavvy_client::CavvyClient;
use crate::{Error, launch};

/// A daemon that is silent for this long during a call is pinged. If it then stays silent for
/// as long again, the connection counts as broken.
const SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// A server drops a connection that stays without a call, so a spare one is used only this soon.
const SPARE_LIMIT: Duration = Duration::from_millis(500);

/// The generated gRPC client, on a connection that [`crate::Connector`] has made.
pub type Api = CavvyClient<Transport>;

/// A gRPC channel that adds the token to each call.
pub(crate) type Transport = InterceptedService<Channel, Authorization>;

/// Adds the token, if there is one, to each call.
#[derive(Debug, Clone)]
pub struct Authorization(Option<AsciiMetadataValue>);

impl Interceptor for Authorization {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

/// Makes the connections of one client.
#[derive(Debug)]
pub(crate) struct Dialer {
    target: Target,
    /// The connection that showed that the daemon answers. The next channel to dial takes it.
    spare: Mutex<Option<(Stream, Instant)>>,
}

/// Where a daemon is, and whether a client may start it.
#[derive(Debug)]
pub(crate) enum Target {
    Local { socket: PathBuf, may_start: bool },
    Remote(RemoteServer),
}

type Stream = Either<UnixStream, Box<TlsStream<TcpStream>>>;

impl Dialer {
    pub(crate) fn new(target: Target) -> Self {
        Self { target, spare: Mutex::new(None) }
    }

    pub(crate) fn is_remote(&self) -> bool {
        matches!(self.target, Target::Remote(_))
    }

    pub(crate) fn socket(&self) -> Option<&Path> {
        match &self.target {
            Target::Local { socket, .. } => Some(socket),
            Target::Remote(_) => None,
        }
    }

    /// Makes sure that a daemon answers, starting one where that is allowed.
    pub(crate) async fn reach(&self) -> Result<(), Error> {
        let stream = match (self.dial().await, &self.target) {
            (Err(Error::NoDaemon { .. }), Target::Local { socket, may_start: true }) => {
                Either::Left(launch::start(socket).await?)
            }
            (other, _) => other?,
        };
        *self.spare.lock().unwrap_or_else(PoisonError::into_inner) = Some((stream, Instant::now()));
        Ok(())
    }

    async fn dial(&self) -> Result<Stream, Error> {
        Ok(match &self.target {
            Target::Local { socket, .. } => Either::Left(dial(socket).await?),
            Target::Remote(server) => Either::Right(Box::pin(server.dial()).await?.into()),
        })
    }

    async fn stream(&self) -> Result<Stream, Error> {
        let spare = self.spare.lock().unwrap_or_else(PoisonError::into_inner).take();
        match spare {
            Some((Either::Left(stream), _)) if is_open(&stream) => Ok(Either::Left(stream)),
            Some((stream @ Either::Right(_), made)) if made.elapsed() < SPARE_LIMIT => Ok(stream),
            _ => self.dial().await,
        }
    }

    /// The process that made the socket, if it is on this machine.
    pub(crate) async fn pid(&self) -> Result<Option<i32>, Error> {
        Ok(match self.stream().await? {
            Either::Left(stream) => stream.peer_cred().ok().and_then(|peer| peer.pid()),
            Either::Right(_) => None,
        })
    }

    /// A channel with a connection of its own, made on first use and again after a break.
    pub(crate) fn transport(self: &Arc<Self>) -> Transport {
        let dialer = Arc::clone(self);
        let connector = tower::service_fn(move |_| {
            let dialer = Arc::clone(&dialer);
            async move { dialer.stream().await.map(TokioIo::new) }
        });
        let mut endpoint = Endpoint::from_static("http://localhost")
            .http2_keep_alive_interval(SILENCE_LIMIT)
            .keep_alive_timeout(SILENCE_LIMIT);
        let mut authorization = None;
        if let Target::Remote(server) = &self.target {
            endpoint = endpoint.origin(server.origin.clone());
            authorization.clone_from(&server.authorization);
        }
        let channel = endpoint.connect_with_connector_lazy(connector);
        InterceptedService::new(channel, Authorization(authorization))
    }
}

fn is_open(stream: &UnixStream) -> bool {
    let mut hangup = [PollFd::new(stream, PollFlags::RDHUP)];
    rustix::event::poll(&mut hangup, Some(&Timespec::default())) == Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_spare_connection_is_dropped_once_its_daemon_has_gone() {
        let (ours, theirs) = UnixStream::pair().unwrap();
        assert!(is_open(&ours));
        drop(theirs);
        assert!(!is_open(&ours));
    }
}
