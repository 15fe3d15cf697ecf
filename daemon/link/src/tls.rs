//! TLS between a runner and a hub. It shares the clients' port, and ALPN tells clients, enrolments
//! and links apart.

use std::sync::Arc;

use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{CryptoProvider, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, TrustAnchor, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{
    ClientConfig, DigitallySignedStruct, DistinguishedName, Error, RootCertStore, ServerConfig,
    SignatureScheme,
};

use crate::Anchor;

pub const ENROL: &[u8] = b"cavvy-enrol/1";
pub const LINK: &[u8] = b"cavvy-link/1";
/// A hub's first byte on a link. After any other, it closes the connection.
pub const ACCEPTED: u8 = 1;
/// Runners know a hub by its CA, so its certificate has this name whatever its address is.
pub const HUB_NAME: &str = "hub.cavvy.invalid";

pub(crate) fn hub_name() -> ServerName<'static> {
    HUB_NAME.try_into().expect("it is a name")
}

/// The cryptography of every TLS configuration that `cavvyd` serves, and of a runner's link.
pub fn provider() -> Arc<CryptoProvider> {
    #[expect(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but is a much lighter build"
    )]
    Arc::new(rustls::crypto::ring::default_provider())
}

impl Anchor {
    pub fn of(ca: &CertificateDer<'_>) -> Result<Self, webpki::Error> {
        let anchor = webpki::anchor_from_trusted_cert(ca)?;
        Ok(Self { subject: anchor.subject.to_vec(), key: anchor.subject_public_key_info.to_vec() })
    }

    fn roots(self) -> RootCertStore {
        let (subject, subject_public_key_info) = (self.subject.into(), self.key.into());
        let anchor = TrustAnchor { subject, subject_public_key_info, name_constraints: None };
        RootCertStore { roots: vec![anchor] }
    }
}

pub(crate) fn client(
    anchor: Anchor,
    protocol: &[u8],
    certificate: Vec<u8>,
    key: PrivateKeyDer<'static>,
) -> Result<Arc<ClientConfig>, Error> {
    let mut config = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(anchor.roots())
        .with_client_auth_cert(vec![certificate.into()], key)?;
    config.alpn_protocols = vec![protocol.into()];
    Ok(config.into())
}

/// A hub's configuration for [`ENROL`] or [`LINK`].
pub fn server(
    protocol: &[u8],
    anchor: Anchor,
    certificate: CertificateDer<'static>,
    key: PrivateKeyDer<'static>,
) -> Result<Arc<ServerConfig>, Error> {
    let verifier = if protocol == ENROL {
        Arc::new(AnyKey(provider()))
    } else {
        WebPkiClientVerifier::builder_with_provider(anchor.roots().into(), provider())
            .build()
            .map_err(|error| Error::General(error.to_string()))?
    };
    let mut config = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_single_cert(vec![certificate], key)?;
    config.alpn_protocols = vec![protocol.into()];
    (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    Ok(config.into())
}

/// Proves that the client has the key of its certificate, and believes nothing else in it.
#[derive(Debug)]
struct AnyKey(Arc<CryptoProvider>);

impl ClientCertVerifier for AnyKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.0.signature_verification_algorithms;
        verify_tls12_signature(message, certificate, signature, algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let algorithms = &self.0.signature_verification_algorithms;
        verify_tls13_signature(message, certificate, signature, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256]
    }
}
