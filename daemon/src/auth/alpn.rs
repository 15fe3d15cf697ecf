//! Lets other protocols share the API's TLS port.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use rustls::ServerConfig;
use tokio::net::TcpStream;
use tokio_rustls::server::TlsStream;

use super::pending::PendingSlot;

/// Serves the protocols that a client chooses by ALPN, with authentication of their own.
pub trait AlpnHandler: Send + Sync {
    /// The TLS configuration for a protocol, if it is one of these.
    fn tls(&self, protocol: &[u8]) -> Option<Arc<ServerConfig>>;
    /// The slot has to be held until the client has shown a credential.
    fn serve_connection(
        self: Arc<Self>,
        stream: TlsStream<TcpStream>,
        slot: PendingSlot,
    ) -> BoxFuture<'static, ()>;
}
