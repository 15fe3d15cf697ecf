//! A runner's side: its key, its certificate, and dialling a hub with them.

use std::io;
use std::time::{Duration, SystemTime};

use hyper::Uri;
use prost::Message;
use rcgen::{CertificateParams, KeyPair};
use rustls::pki_types::PrivateKeyDer;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::enrolment_client::EnrolmentClient;
use crate::{EnrolRequest, Invitation, Membership, tls, transport};

const FORMAT: u32 = 1;
/// How long a hub may take for a handshake, and for its answer.
const HUB_TIMEOUT: Duration = Duration::from_secs(20);

/// Why a runner cannot join a hub, or open a link to it.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("that is not a whole join token; `cavvy token join` prints one at the hub's socket")]
    Token,
    #[error("{0} was written by a newer release; upgrade cavvyd")]
    Newer(&'static str),
    #[error("the runner's key or certificate is damaged ({0}); join again with a new token")]
    Damaged(String),
    #[error("cannot reach the hub at {url}: {cause}")]
    Unreachable { url: String, cause: String },
    #[error("the server at {url} is not the hub that made the join token ({cause})")]
    WrongHub { url: String, cause: String },
    #[error("the hub does not accept the runner's certificate")]
    CertificateRejected,
    #[error("the hub refuses: {0}")]
    Refused(String),
}

fn damaged(error: impl ToString) -> Error {
    Error::Damaged(error.to_string())
}

fn unreachable(url: &str, cause: impl ToString) -> Error {
    Error::Unreachable { url: url.into(), cause: cause.to_string() }
}

impl Membership {
    /// A new key, which the hub has yet to certify.
    pub fn new(invitation: &Invitation, name: String) -> Result<Self, Error> {
        Ok(Self {
            format: FORMAT,
            name,
            anchor: invitation.anchor.clone(),
            key_pem: KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
                .map_err(damaged)?
                .serialize_pem(),
            hubs: vec![invitation.url.clone()],
            invitation: blake3::hash(&invitation.encode_to_vec()).as_bytes().to_vec(),
            ..Self::default()
        })
    }

    pub fn read(bytes: &[u8]) -> Result<Self, Error> {
        let found = Self::decode(bytes).map_err(damaged)?;
        if found.format > FORMAT {
            return Err(Error::Newer("the runner's membership"));
        }
        KeyPair::from_pem(&found.key_pem).map_err(damaged)?;
        Ok(found)
    }

    pub fn is_from(&self, invitation: &Invitation) -> bool {
        self.invitation == blake3::hash(&invitation.encode_to_vec()).as_bytes()
    }

    /// How long it is until the certificate should be renewed.
    pub fn renewal_in(&self) -> Duration {
        let due = self.renew_at.and_then(|time| SystemTime::try_from(time).ok());
        due.and_then(|due| due.duration_since(SystemTime::now()).ok()).unwrap_or_default()
    }

    /// Gets a certificate: the first with a token's secret, and later ones with the key alone.
    pub async fn enrol(&mut self, url: &str, request: EnrolRequest) -> Result<(), Error> {
        let key = KeyPair::from_pem(&self.key_pem).map_err(damaged)?;
        let proof = CertificateParams::default().self_signed(&key).map_err(damaged)?;
        let stream = self.dial(url, tls::ENROL, proof.der().to_vec()).await?;
        let call = async {
            let (route, connection) = transport::call(stream, HUB_TIMEOUT).await?;
            let mut hub = EnrolmentClient::new(route);
            tokio::select! {
                biased;
                answer = hub.enrol(request) => answer,
                () = connection => Err(tonic::Status::unavailable("it closed the connection")),
            }
        };
        let answer = timeout(HUB_TIMEOUT, call).await.map_err(|late| unreachable(url, late))?;
        let enrolled = answer.map_err(|status| match status.code() {
            tonic::Code::Unauthenticated | tonic::Code::InvalidArgument => {
                Error::Refused(status.message().into())
            }
            _ => unreachable(url, status.message()),
        })?;
        let enrolled = enrolled.into_inner();
        let lifetime = enrolled.lifetime.and_then(|span| Duration::try_from(span).ok());
        let due = SystemTime::now().checked_add(lifetime.unwrap_or_default() / 2);
        (self.name, self.certificate) = (enrolled.name, enrolled.certificate);
        self.renew_at = due.map(Into::into);
        Ok(())
    }

    /// A connection that the hub has accepted, on which the runner has to serve.
    pub async fn link(&self, url: &str) -> Result<TlsStream<TcpStream>, Error> {
        let mut stream = self.dial(url, tls::LINK, self.certificate.clone()).await?;
        // In TLS 1.3 a server judges the certificate after the client's handshake has ended.
        match timeout(HUB_TIMEOUT, stream.read_u8()).await.map_err(|late| unreachable(url, late))? {
            Ok(tls::ACCEPTED) => Ok(stream),
            Ok(_) => Err(Error::CertificateRejected),
            Err(error) if tls_error(&error).is_some() => Err(Error::CertificateRejected),
            Err(error) => Err(unreachable(url, error)),
        }
    }

    async fn dial(
        &self,
        url: &str,
        protocol: &[u8],
        certificate: Vec<u8>,
    ) -> Result<TlsStream<TcpStream>, Error> {
        let key = KeyPair::from_pem(&self.key_pem).map_err(damaged)?.serialize_der();
        let anchor = self.anchor.clone().unwrap_or_default();
        let config = tls::client(anchor, protocol, certificate, PrivateKeyDer::Pkcs8(key.into()));
        let connector = TlsConnector::from(config.map_err(damaged)?);
        let uri = url.parse::<Uri>().map_err(|error| unreachable(url, error))?;
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let handshake = async {
            let stream = TcpStream::connect((host, uri.port_u16().unwrap_or(443))).await?;
            stream.set_nodelay(true)?;
            connector.connect(tls::hub_name(), stream).await
        };
        let stream =
            timeout(HUB_TIMEOUT, handshake).await.map_err(|late| unreachable(url, late))?;
        stream.map_err(|error| match tls_error(&error) {
            Some(cause) => Error::WrongHub { url: url.into(), cause: cause.to_string() },
            None => unreachable(url, error),
        })
    }
}

fn tls_error(error: &io::Error) -> Option<&rustls::Error> {
    error.get_ref()?.downcast_ref()
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_hub_has_20_seconds_for_its_handshake() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("https://{}", silent.local_addr().unwrap());
        let mut member = Membership::new(&Invitation::default(), "a".into()).unwrap();
        let began = Instant::now();
        let error = member.enrol(&url, EnrolRequest::default()).await.unwrap_err();
        assert!(matches!(error, Error::Unreachable { .. }), "{error}");
        assert_eq!(began.elapsed(), Duration::from_secs(20));
    }
}
