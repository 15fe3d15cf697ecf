//! A daemon on another machine: its URL, the credentials for it, and TLS.

use std::fmt;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cavvy_proto::{text, variable};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::{CertificateError, ClientConfig, RootCertStore};
use tokio::io::AsyncBufReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Uri;

use crate::Error;

/// How long a server may take to accept a connection and finish its handshake.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(15);
/// How long to listen for a refusal of the client's certificate from a server that is silent.
const REJECTION_LIMIT: Duration = Duration::from_secs(1);

/// A client's token and certificate, and the CA that it trusts. The paths name PEM files.
#[derive(Clone, Default)]
#[must_use]
pub struct Credentials {
    token: Option<String>,
    token_file: Option<PathBuf>,
    ca_cert: Option<PathBuf>,
    client_cert: Option<PathBuf>,
    client_key: Option<PathBuf>,
}

impl Credentials {
    /// Reads `CAVVY_TOKEN` or else `CAVVY_TOKEN_FILE`, `CAVVY_CA_CERT`, `CAVVY_CLIENT_CERT` and
    /// `CAVVY_CLIENT_KEY`.
    pub fn from_env() -> Self {
        let path = |name| variable(name).map(PathBuf::from);
        Self {
            token: variable("CAVVY_TOKEN").map(|token| token.to_string_lossy().into()),
            token_file: path("CAVVY_TOKEN_FILE"),
            ca_cert: path("CAVVY_CA_CERT"),
            client_cert: path("CAVVY_CLIENT_CERT"),
            client_key: path("CAVVY_CLIENT_KEY"),
        }
    }

    /// Sends this token with every call.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Trusts the certificates in this file, instead of the system's.
    pub fn ca_cert(self, file: impl Into<PathBuf>) -> Self {
        Self { ca_cert: Some(file.into()), ..self }
    }

    /// Authenticates with this client certificate and its key.
    pub fn client_cert(self, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        Self { client_cert: Some(cert.into()), client_key: Some(key.into()), ..self }
    }

    fn authorization(&self) -> Result<Option<AsciiMetadataValue>, Error> {
        let token = match (&self.token, &self.token_file) {
            (Some(token), _) => text::decode_lossy(token.as_bytes()),
            (None, Some(file)) => {
                text::read(file).map_err(|error| unreadable("a token", file, error))?
            }
            (None, None) => return Ok(None),
        };
        let token = Some(token.trim()).filter(|token| !token.is_empty());
        let value = token.and_then(|token| format!("Bearer {token}").parse().ok());
        let mut value: AsciiMetadataValue =
            value.ok_or_else(|| Error::Invalid("a token is one line of text".into()))?;
        value.set_sensitive(true);
        Ok(Some(value))
    }

    fn tls(&self) -> Result<ClientConfig, Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca_cert {
            Some(file) => certificates(file)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but is a much lighter build"
        )]
        let provider = rustls::crypto::ring::default_provider().into();
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("ring serves the default versions")
            .with_root_certificates(roots);
        let mut config = match (&self.client_cert, &self.client_key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(cert), Some(file)) => {
                let key = PrivateKeyDer::from_pem_slice(&pem("a PEM key", file)?)
                    .map_err(|error| unreadable("a PEM key", file, error))?;
                builder
                    .with_client_auth_cert(certificates(cert)?, key)
                    .map_err(|error| unreadable("the certificate's key", file, error))?
            }
            _ => {
                let message = "set both CAVVY_CLIENT_CERT and CAVVY_CLIENT_KEY, or neither";
                return Err(Error::Invalid(message.into()));
            }
        };
        config.alpn_protocols = vec![b"h2".into()];
        Ok(config)
    }
}

// The token is left out.
impl fmt::Debug for Credentials {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Credentials");
        fields.field("ca_cert", &self.ca_cert).field("client_cert", &self.client_cert);
        fields.finish_non_exhaustive()
    }
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, Error> {
    let pem = pem("a PEM certificate", file)?;
    match CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>() {
        Ok(all) if all.is_empty() => Err(unreadable("a PEM certificate", file, "it has none")),
        all => all.map_err(|error| unreadable("a PEM certificate", file, error)),
    }
}

fn pem(what: &str, file: &Path) -> Result<Vec<u8>, Error> {
    text::read(file).map(String::into_bytes).map_err(|error| unreadable(what, file, error))
}

fn unreadable(what: &str, file: &Path, cause: impl fmt::Display) -> Error {
    Error::Invalid(format!("cannot read {what} from {}: {cause}", file.display()))
}

/// A daemon on another machine: its address, and the TLS settings and token for it.
#[derive(Debug)]
pub(crate) struct RemoteServer {
    pub origin: Uri,
    pub authorization: Option<AsciiMetadataValue>,
    name: ServerName<'static>,
    port: u16,
    tls: Arc<ClientConfig>,
    has_certificate: bool,
}

impl RemoteServer {
    pub fn new(url: &str, credentials: &Credentials) -> Result<Self, Error> {
        let (origin, name, port) = parse(url)?;
        Ok(Self {
            origin,
            name,
            port,
            authorization: credentials.authorization()?,
            tls: credentials.tls()?.into(),
            has_certificate: credentials.client_cert.is_some(),
        })
    }

    pub async fn dial(&self) -> Result<TlsStream<TcpStream>, Error> {
        let handshake = async {
            let stream = TcpStream::connect((&*self.name.to_str(), self.port)).await?;
            stream.set_nodelay(true)?;
            let connector = TlsConnector::from(self.tls.clone());
            let mut stream = connector.connect(self.name.clone(), stream).await?;
            // In TLS 1.3 the server judges a certificate after the client's handshake has ended.
            if self.has_certificate
                && let Ok(Err(error)) = timeout(REJECTION_LIMIT, stream.fill_buf()).await
            {
                return Err(error);
            }
            Ok(stream)
        };
        let stream = timeout(HANDSHAKE_LIMIT, handshake).await;
        stream.unwrap_or_else(|_| Err(io::ErrorKind::TimedOut.into())).map_err(|error| {
            let server = self.origin.to_string().trim_end_matches('/').to_owned();
            match error.get_ref().and_then(|inner| inner.downcast_ref()) {
                Some(tls) => Error::Tls { server, cause: format!("{tls}; {}", self.remedy(tls)) },
                None => Error::NoServer { server, cause: error },
            }
        })
    }

    fn remedy(&self, error: &rustls::Error) -> &'static str {
        match error {
            rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            ) => "use one of those names, or add this one to `names` under [remote] on the server",
            rustls::Error::InvalidCertificate(_) => {
                "set CAVVY_CA_CERT to a file with the server's CA, which `cavvy token ca` prints there"
            }
            rustls::Error::AlertReceived(_) if self.has_certificate => {
                "check that CAVVY_CLIENT_CERT is valid, and signed by the server's `client_ca`"
            }
            _ => "check that this is the port that [remote] names on the server",
        }
    }
}

/// No error quotes the URL, in which someone may have put a token.
fn parse(url: &str) -> Result<(Uri, ServerName<'static>, u16), Error> {
    let uri = url.parse::<Uri>().ok();
    if uri.as_ref().is_some_and(|uri| uri.scheme_str() == Some("http")) {
        let message = "a server is reached only with TLS; its URL must begin with https://";
        return Err(Error::Invalid(message.into()));
    }
    let parts = uri.and_then(|uri| {
        let (authority, host) = (uri.authority()?.as_str(), uri.host()?);
        let port = match authority.strip_prefix(host).filter(|_| !authority.contains('@'))? {
            "" => 443,
            port => port.strip_prefix(':')?.parse().ok()?,
        };
        let name = ServerName::try_from(host.trim_matches(['[', ']'])).ok()?.to_owned();
        let is_bare =
            uri.scheme_str() == Some("https") && uri.path() == "/" && uri.query().is_none();
        is_bare.then_some((uri, name, port))
    });
    parts.ok_or_else(|| Error::Invalid("a server's URL is https://HOST:PORT, and no more".into()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_is_a_host_and_a_port_behind_tls() {
        let parts =
            |url| parse(url).ok().map(|(_, name, port)| format!("{} {port}", name.to_str()));
        assert_eq!(parts("https://example.com:7443").unwrap(), "example.com 7443");
        assert_eq!(parts("https://example.com/").unwrap(), "example.com 443");
        assert_eq!(parts("https://[::1]:1").unwrap(), "::1 1");
        for url in [
            "http://example.com:1",
            "example.com:1",
            "https://example.com:70000",
            "https://example.com:1@example.org",
            "https://example.com/path",
            "https://example.com?token=a",
            "",
        ] {
            assert_eq!(parts(url), None, "{url}");
        }
    }

    #[test]
    fn a_token_is_in_no_debug_output() {
        let credentials = Credentials::default().token("cavvy_secret");
        let shown = format!("{credentials:?} {:?}", credentials.authorization().unwrap().unwrap());
        assert!(!shown.contains("cavvy_secret"), "{shown}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_server_has_15_seconds_for_its_handshake() {
        let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let ca = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&ca, "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
            .unwrap();
        let url = format!("https://{}", silent.local_addr().unwrap());
        let server = RemoteServer::new(&url, &Credentials::default().ca_cert(ca.path())).unwrap();
        let began = tokio::time::Instant::now();
        let error = server.dial().await.unwrap_err();
        assert!(matches!(error, Error::NoServer { .. }), "{error}");
        assert_eq!(began.elapsed(), Duration::from_secs(15));
    }
}
