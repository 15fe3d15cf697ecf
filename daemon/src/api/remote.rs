//! The TCP listeners. The remote one has TLS, and takes a token, a client certificate or a login. The
//! console's on loopback has no TLS, and takes only a login.

mod connections;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::Context;
use cavvy_proto::v1;
use rustls::ServerConfig;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub(super) use self::connections::Front;
use self::connections::Shared;
use super::{socket, tls};
use crate::auth::alpn::AlpnHandler;
use crate::auth::authority::CertificateAuthority;
use crate::config::Remote;

/// The bound TLS port for remote clients.
pub struct RemoteListener {
    socket: TcpListener,
    tls: Arc<ServerConfig>,
    pub(super) config: Remote,
    pub description: v1::Listener,
}

impl RemoteListener {
    /// It may block.
    pub fn open(
        config: &Remote,
        authority: impl FnOnce() -> anyhow::Result<CertificateAuthority>,
    ) -> anyhow::Result<Self> {
        let names = names(config);
        let host = names[0].clone();
        let (tls, ca_pem) = tls::configure(config, names, authority)?;
        let socket = socket::bind_tcp(config.listen).context("[remote] cannot be served")?;
        let port = socket.local_addr()?.port();
        let url = match host.parse() {
            Ok(address) => format!("https://{}", SocketAddr::new(address, port)),
            Err(_) => format!("https://{host}:{port}"),
        };
        let (tls, description) = (Arc::new(tls), v1::Listener { url, ca_pem });
        Ok(Self { socket, tls, config: config.clone(), description })
    }

    /// Serves until `stop`, and then until the calls in progress have ended.
    pub(super) async fn serve(
        self,
        front: Front,
        alpn: Option<Arc<dyn AlpnHandler>>,
        stop: CancellationToken,
    ) {
        let Self { socket, tls, config, description } = self;
        tracing::info!("serving remote clients at {}", description.url);
        Arc::new(Shared::new(Some(tls), config, front, alpn, stop)).serve(socket).await;
    }
}

/// Serves the console's port on loopback whenever that is open, until `stop`.
pub(super) async fn serve_loopback(front: Front, stop: CancellationToken) {
    while let Some(socket) = stop.run_until_cancelled(front.console.opened()).await {
        let Ok(address) = socket.local_addr() else { continue };
        tracing::info!("serving the console at http://{address}");
        let closing = stop.child_token();
        let shared = Shared::new(None, Remote::at(address), front.clone(), None, closing.clone());
        let close = async {
            closing.run_until_cancelled(front.console.unused()).await;
            closing.cancel();
        };
        tokio::join!(Arc::new(shared).serve(socket), close);
    }
}

/// The names for a generated certificate. The first is the one that clients are told.
fn names(config: &Remote) -> Vec<String> {
    let address = Some(config.listen.ip()).filter(|address| !address.is_unspecified());
    let host = nix::unistd::gethostname().ok().and_then(|name| name.into_string().ok());
    let host = host.filter(|name| rustls::pki_types::ServerName::try_from(name.as_str()).is_ok());
    let own = address.as_ref().map(IpAddr::to_string).into_iter().chain(host);
    let loopback = ["localhost", "127.0.0.1", "::1"].map(String::from);
    config.names.iter().cloned().chain(own).chain(loopback).collect()
}
