//! The certificate authority (CA) of a daemon or of a fleet.
//!
//! The CA is stored, so that clients go on trusting it. A server's certificate is issued at each
//! start, for the names that the server has then.

use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::state::save;

/// A CA that issues certificates to servers and runners.
pub struct CertificateAuthority {
    issuer: Issuer<'static, KeyPair>,
    pub pem: String,
}

impl CertificateAuthority {
    /// Without `pem`, its certificate is made too.
    pub fn new(key: KeyPair, pem: Option<String>) -> Result<Self, rcgen::Error> {
        let mut ca = CertificateParams::default();
        let id = blake3::hash(key.public_key_raw()).to_hex();
        ca.distinguished_name.push(DnType::CommonName, format!("cavvy CA {}", &id[..12]));
        ca.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let pem = pem.map_or_else(|| ca.self_signed(&key).map(|own| own.pem()), Ok)?;
        Ok(Self { issuer: Issuer::new(ca, key), pem })
    }

    /// Reads it from a folder, or makes it there. It may block.
    pub fn open(folder: &Path) -> anyhow::Result<Self> {
        let (key_file, ca_file) = (folder.join("ca.key"), folder.join("ca.pem"));
        let read = |file: &Path| match std::fs::read_to_string(file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            text => text.map(Some),
        };
        let open = || {
            crate::state::private_folder(folder)?;
            let key = match read(&key_file)? {
                Some(text) => {
                    KeyPair::from_pem(&text).context("ca.key is damaged; remove it for a new CA")?
                }
                None => {
                    if ca_file.exists() {
                        std::fs::remove_file(&ca_file)?;
                    }
                    let key = KeyPair::generate()?;
                    save(&key_file, key.serialize_pem().as_bytes())?;
                    key
                }
            };
            let authority = Self::new(key, read(&ca_file)?)?;
            if !ca_file.exists() {
                save(&ca_file, authority.pem.as_bytes())?;
            }
            anyhow::Ok(authority)
        };
        open().with_context(|| format!("cannot generate a certificate in {}", folder.display()))
    }

    pub fn issue_to_server(
        &self,
        names: Vec<String>,
    ) -> Result<(CertificateDer<'static>, PrivateKeyDer<'static>), rcgen::Error> {
        let (own, key) = (CertificateParams::new(names)?, KeyPair::generate()?);
        let certificate = self.sign(own, "cavvyd", ExtendedKeyUsagePurpose::ServerAuth, &key)?;
        Ok((certificate, PrivateKeyDer::Pkcs8(key.serialize_der().into())))
    }

    pub fn issue_to_runner(
        &self,
        name: &str,
        key: &impl PublicKeyData,
        lifetime: Duration,
    ) -> Result<CertificateDer<'static>, rcgen::Error> {
        let mut own = CertificateParams::default();
        own.not_after = (SystemTime::now() + lifetime).into();
        self.sign(own, name, ExtendedKeyUsagePurpose::ClientAuth, key)
    }

    fn sign(
        &self,
        mut own: CertificateParams,
        name: &str,
        purpose: ExtendedKeyUsagePurpose,
        key: &impl PublicKeyData,
    ) -> Result<CertificateDer<'static>, rcgen::Error> {
        own.distinguished_name.push(DnType::CommonName, name);
        own.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        own.extended_key_usages = vec![purpose];
        own.use_authority_key_identifier_extension = true;
        Ok(own.signed_by(key, &self.issuer)?.into())
    }
}
