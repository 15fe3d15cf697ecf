//! The TLS configuration of the remote listener: its certificate, and the CA of its clients.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{RootCertStore, ServerConfig};

use crate::auth::authority::CertificateAuthority;
use crate::config::Remote;
use crate::home::expand;

/// Returns the configuration, and the CA if it is the daemon's own. It may block.
pub fn configure(
    remote: &Remote,
    names: Vec<String>,
    authority: impl FnOnce() -> anyhow::Result<CertificateAuthority>,
) -> anyhow::Result<(ServerConfig, String)> {
    let (chain, key, ca_pem) = match remote.cert.as_deref().zip(remote.key.as_deref()) {
        Some((cert, key)) => {
            let chain = certificates(cert)?;
            let key = pem(key)
                .and_then(|pem| Ok(PrivateKeyDer::from_pem_slice(&pem)?))
                .with_context(|| format!("cannot read a PEM key from {}", key.display()))?;
            (chain, key, String::new())
        }
        None => {
            let authority = authority()?;
            let (certificate, key) = authority.issue_to_server(names)?;
            (vec![certificate], key, authority.pem)
        }
    };
    let provider = cavvy_link::tls::provider();
    let builder = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let builder = match &remote.client_ca {
        None => builder.with_no_client_auth(),
        Some(file) => {
            let mut roots = RootCertStore::empty();
            for certificate in certificates(file)? {
                roots.add(certificate).with_context(|| format!("{} is no CA", file.display()))?;
            }
            // A client with no certificate needs a token for each call.
            let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider);
            builder.with_client_cert_verifier(verifier.allow_unauthenticated().build()?)
        }
    };
    let mut config = builder
        .with_single_cert(chain, key)
        .context("`cert` and `key` under [remote] cannot be used together")?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    // A resumed session would skip the check that its client's certificate is still valid.
    (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    Ok((config, ca_pem))
}

fn pem(file: &Path) -> anyhow::Result<Vec<u8>> {
    Ok(cavvy_proto::text::read(expand(file))?.into_bytes())
}

fn certificates(file: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let all: Vec<_> = pem(file)
        .and_then(|pem| Ok(CertificateDer::pem_slice_iter(&pem).collect::<Result<_, _>>()?))
        .with_context(|| format!("cannot read certificates from {}", file.display()))?;
    ensure!(!all.is_empty(), "{} holds no PEM certificate", file.display());
    Ok(all)
}
