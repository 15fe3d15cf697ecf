//! Authenticates runners: issues join tokens and certificates, and checks them in TLS handshakes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use cavvy_link::enrolment_server::{Enrolment, EnrolmentServer};
use cavvy_link::state::{JoinRecord, RunnerRecord};
use cavvy_link::transport::{self, Peer};
use cavvy_link::{Anchor, EnrolRequest, Enrolled, Invitation, tls};
use cavvy_proto::v1::JoinToken;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use rcgen::{PKCS_ECDSA_P256_SHA256, PublicKeyData, SignatureAlgorithm};
use rustls::ServerConfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tonic::{Request, Response, Status};

use super::Hub;
use super::state::Versioned;
use super::view::time;
use crate::audit::{self, Entry, Kind};
use crate::auth::alpn::AlpnHandler;
use crate::auth::authority::CertificateAuthority;
use crate::auth::certificate::common_name;
use crate::auth::pending::PendingSlot;
use crate::config::check_runner_name;
use crate::random::secret;
use crate::request::{Reason, Refusal};

const MAX_REQUEST: usize = 1 << 10;
/// An uncompressed point of P-256, which ends its SubjectPublicKeyInfo.
const KEY_BYTES: usize = 65;
/// How often a name may be taken by another runner in the moment before it is registered.
const MAX_ATTEMPTS: u32 = 32;

/// Accepts runners' connections: to enrol, or to open a link.
pub struct RunnerAcceptor {
    hub: Arc<Hub>,
    authority: CertificateAuthority,
    anchor: Anchor,
    enrol: Arc<ServerConfig>,
    link: Arc<ServerConfig>,
    /// How long a connection that is not a link may last.
    enrol_limit: Duration,
}

/// A public key whose private half the peer has proved to have. The handshake accepts only P-256.
#[derive(Clone)]
struct RunnerKey(Vec<u8>);

impl RunnerKey {
    fn of(certificate: &CertificateDer<'_>) -> Option<Self> {
        let info = webpki::EndEntityCert::try_from(certificate).ok()?.subject_public_key_info();
        let key = Self(info.get(info.len().checked_sub(KEY_BYTES)?..)?.into());
        (key.subject_public_key_info() == *info).then_some(key)
    }

    fn id(&self) -> String {
        blake3::hash(&self.0).to_hex()[..32].into()
    }
}

impl PublicKeyData for RunnerKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &PKCS_ECDSA_P256_SHA256
    }
}

impl RunnerAcceptor {
    pub fn new(
        hub: Arc<Hub>,
        authority: CertificateAuthority,
        enrol_limit: Duration,
    ) -> anyhow::Result<Self> {
        let anchor = Anchor::of(&CertificateDer::from_pem_slice(authority.pem.as_bytes())?)
            .map_err(|error| anyhow::anyhow!("the fleet's CA is damaged: {error}"))?;
        let (certificate, key) = authority.issue_to_server(vec![tls::HUB_NAME.into()])?;
        let config =
            |protocol| tls::server(protocol, anchor.clone(), certificate.clone(), key.clone_key());
        Ok(Self {
            enrol: config(tls::ENROL)?,
            link: config(tls::LINK)?,
            hub,
            authority,
            anchor,
            enrol_limit,
        })
    }

    pub async fn invite(&self, lifetime: Duration) -> Result<JoinToken, Refusal> {
        let (secret, expires) = (secret(), Some((SystemTime::now() + lifetime).into()));
        let mut entry = self.invitation(&secret).await?;
        self.hub.edit(&mut entry, |record| record.expires = expires).await?;
        let invitation =
            Invitation::new(self.hub.listener.url.clone(), self.anchor.clone(), secret);
        Ok(JoinToken { token: invitation.to_token(), expires })
    }

    async fn invitation(&self, secret: &[u8]) -> Result<Versioned<JoinRecord>, Refusal> {
        self.hub.read(format!("join.{}", blake3::hash(secret))).await
    }

    /// Gives the runner's name. The same key may repeat this, in case the answer was lost.
    async fn admit(&self, request: EnrolRequest, id: &str) -> Result<String, Refusal> {
        let mut invitation = self.invitation(&request.secret).await?;
        for _ in 0..MAX_ATTEMPTS {
            // The token is spent on one key and one name, so it never makes two runners.
            let spend = |record: &mut JoinRecord| {
                check(record, id)?;
                if record.name.is_empty() {
                    (record.used_by, record.name) = (id.into(), self.free_name(&request)?);
                }
                Ok(record.name.clone())
            };
            let name = self.hub.change(&mut invitation, spend).await?;
            let is_repeat = invitation.record.registered;
            let register = |record: &mut RunnerRecord| {
                if !is_repeat && (record.id.is_empty() || (record.revoked && record.id != id)) {
                    let joined = Some(SystemTime::now().into());
                    *record = RunnerRecord { id: id.into(), joined, ..Default::default() };
                }
                Ok(record.clone())
            };
            let runner = self.hub.change(&mut self.hub.runner(&name).await?, register).await?;
            match runner.id == id {
                true if !runner.revoked => {
                    self.hub.edit(&mut invitation, |record| record.registered = true).await?;
                    tracing::info!(runner = name, "a runner has joined");
                    return Ok(name);
                }
                // Another runner took the name meanwhile.
                false if !is_repeat => {
                    let release = |record: &mut JoinRecord| {
                        if record.name == name && !record.registered {
                            record.name.clear();
                        }
                    };
                    self.hub.edit(&mut invitation, release).await?;
                }
                _ => return Err(refused("the join token has been used")),
            }
        }
        Err(Refusal::new(Reason::Unreachable, "too many runners of that name join at once"))
    }

    fn free_name(&self, request: &EnrolRequest) -> Result<String, Refusal> {
        let (view, wanted) = (self.hub.view(), &request.name);
        let others =
            (2..).map(|number| format!("{wanted}-{number}")).take_while(|_| request.name_may_vary);
        let is_free = |name: &String| view.runners.get(name).is_none_or(|it| it.record.revoked);
        match [wanted.clone()].into_iter().chain(others).find(is_free) {
            Some(name) => check_runner_name(&name).map(|()| name),
            None => Err(Refusal::invalid(format!(
                "a runner is called {wanted} already; choose another with --name, or revoke that one"
            ))),
        }
    }
}

fn check(record: &JoinRecord, id: &str) -> Result<(), Refusal> {
    if record.expires.is_none() {
        Err(refused("this hub does not know the join token"))
    } else if !record.used_by.is_empty() && record.used_by != id {
        Err(refused("the join token has been used"))
    } else if time(record.expires) <= SystemTime::now() {
        Err(refused("the join token has expired"))
    } else {
        Ok(())
    }
}

fn refused(cause: &str) -> Refusal {
    Refusal::new(Reason::Unauthenticated, format!("{cause}; `cavvy token join` makes a new one"))
}

impl AlpnHandler for RunnerAcceptor {
    fn tls(&self, protocol: &[u8]) -> Option<Arc<ServerConfig>> {
        match protocol {
            tls::ENROL => Some(self.enrol.clone()),
            tls::LINK => Some(self.link.clone()),
            _ => None,
        }
    }

    fn serve_connection(
        self: Arc<Self>,
        stream: TlsStream<TcpStream>,
        slot: PendingSlot,
    ) -> BoxFuture<'static, ()> {
        let session = stream.get_ref().1;
        let certificate = session.peer_certificates().and_then(<[_]>::first);
        let (key, name) = (certificate.and_then(RunnerKey::of), certificate.and_then(common_name));
        let is_link = session.alpn_protocol() == Some(tls::LINK);
        async move {
            match (key, name) {
                (Some(key), Some(name)) if is_link => {
                    self.hub.serve_link(stream, slot, name, key.id()).await
                }
                (Some(key), _) if !is_link => {
                    let enrol_limit = self.enrol_limit;
                    let enrolment =
                        EnrolmentService { acceptor: self, key, has_tried: false.into() };
                    let service =
                        EnrolmentServer::new(enrolment).max_decoding_message_size(MAX_REQUEST);
                    let _ = timeout(
                        enrol_limit,
                        transport::serve(stream, service, Peer::Unauthenticated),
                    )
                    .await;
                }
                _ => {}
            }
        }
        .boxed()
    }
}

/// The enrolment service for one connection, whose peer has `key`.
struct EnrolmentService {
    acceptor: Arc<RunnerAcceptor>,
    key: RunnerKey,
    has_tried: AtomicBool,
}

fn record_refusal() {
    let entry = Entry::new(audit::UNKNOWN, "refused").with("call", "join");
    audit::record(Kind::Refusal, entry.with("reason", Reason::Unauthenticated.word()));
}

#[tonic::async_trait]
impl Enrolment for EnrolmentService {
    async fn enrol(&self, request: Request<EnrolRequest>) -> Result<Response<Enrolled>, Status> {
        if self.has_tried.swap(true, Ordering::Relaxed) {
            return Err(Status::resource_exhausted("a connection gets one attempt"));
        }
        let (request, id, hub) = (request.into_inner(), self.key.id(), &self.acceptor.hub);
        let name = if request.secret.is_empty() {
            // The key alone renews, however long ago its certificate expired.
            let record = hub.runner(&request.name).await?.record;
            if record.id != id || record.revoked {
                let message = "this runner has been revoked, or is not of this fleet; join again with a new token";
                record_refusal();
                return Err(Refusal::new(Reason::Unauthenticated, message).into());
            }
            request.name
        } else {
            let name = self.acceptor.admit(request, &id).await.inspect_err(|refusal| {
                if refusal.reason == Reason::Unauthenticated {
                    record_refusal();
                }
            })?;
            audit::record(Kind::Action, Entry::new(format!("runner:{name}"), "join"));
            name
        };
        let lifetime = hub.config.hub.certificate_lifetime.0;
        let certificate = self
            .acceptor
            .authority
            .issue_to_runner(&name, &self.key, lifetime)
            .map_err(Refusal::storage)?;
        Ok(Response::new(Enrolled {
            name,
            certificate: certificate.to_vec(),
            lifetime: lifetime.try_into().ok(),
        }))
    }
}

#[cfg(test)]
mod tests {
    use cavvy_link::{Error, Membership};
    use prost::Message;
    use tokio::net::TcpListener;
    use tokio::time::Instant;
    use tokio_rustls::TlsAcceptor;

    use super::*;
    use crate::fleet::hub::fixture::{SECOND, TestHub};
    use crate::testing::TICK;

    async fn invitation(acceptor: &RunnerAcceptor) -> Invitation {
        Invitation::from_token(&acceptor.invite(3600 * SECOND).await.unwrap().token).unwrap()
    }

    #[tokio::test]
    async fn a_runner_gets_32_attempts_at_a_name() {
        let TestHub { hub, acceptor, nats, .. } = TestHub::start("").await;
        for (name, taken, expected) in [("a", 31, Ok("a-32")), ("b", 32, Err(Reason::Unreachable))]
        {
            // As from another hub: this one learns of each only when it tries that name.
            for name in (2..=taken).map(|number| format!("{name}-{number}")).chain([name.into()]) {
                let record = RunnerRecord { id: "other".into(), ..Default::default() };
                let subject = format!("runner.{name}");
                hub.state.append(&subject, 0, record.encode_to_vec().into()).await.unwrap();
            }
            let secret = invitation(&acceptor).await.secret;
            let request = EnrolRequest { secret, name: name.into(), name_may_vary: true };
            let outcome = acceptor.admit(request, name).await;
            assert_eq!(outcome.as_deref().map_err(|refusal| refusal.reason), expected);
        }
        nats.stop().await;
    }

    #[tokio::test]
    async fn a_hub_has_20_seconds_to_answer_after_its_handshake() {
        let TestHub { hub, acceptor, nats, .. } = TestHub::start("").await;
        let mut member = Membership::new(&invitation(&acceptor).await, "a".into()).unwrap();
        let key = rcgen::KeyPair::from_pem(&member.key_pem).unwrap();
        member.certificate =
            acceptor.authority.issue_to_runner("a", &key, 3600 * SECOND).unwrap().to_vec();
        hub.nats.drain().await.unwrap();
        nats.stop().await;
        for protocol in [tls::ENROL, tls::LINK] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("https://{}", listener.local_addr().unwrap());
            let silent = async {
                let acceptor = TlsAcceptor::from(acceptor.tls(protocol).unwrap());
                let stream = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
                tokio::time::pause();
                (stream, Instant::now())
            };
            let dial = async {
                match protocol {
                    tls::ENROL => member.enrol(&url, EnrolRequest::default()).await,
                    _ => member.link(&url).await.map(drop),
                }
            };
            // The wait begins between these two moments.
            let before = Instant::now();
            let (outcome, (_stream, after)) = tokio::join!(dial, silent);
            assert!(matches!(outcome, Err(Error::Unreachable { .. })), "{outcome:?}");
            assert!(before.elapsed() >= 20 * SECOND && after.elapsed() <= 20 * SECOND + 2 * TICK);
            tokio::time::resume();
        }
    }
}
