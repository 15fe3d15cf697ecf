//! The web console's server side: its pages, its logins, and when it is on.
//!
//! A listener serves the console for as long as a login for it is valid. The port on loopback is open
//! only then.

mod pages;
pub(super) mod peer;

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cavvy_proto::v1;
use hyper::{Method, Request, Response};
use nix::unistd::geteuid;
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio::sync::{Notify, mpsc};
use tonic::body::Body;

use super::access::{Browser, Identity, Principal, Role};
use super::authorize::Authenticated;
use super::{audit, http, socket};
use crate::auth::logins::{self, Holder, Login, Loopback, SecretHash, signed_out};
use crate::auth::tokens::{LoginStore, TokenLease};
use crate::lock::lock;
use crate::request::{Reason, Refusal};

const MAX_LOGIN_BODY: usize = 1 << 10;
/// How soon the port closes after its last login has expired.
const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// What the listeners and the handlers share of the console.
pub struct Console {
    store: Arc<dyn LoginStore>,
    settings: Settings,
    /// The port on loopback while it is open. It is locked until the login that opens it is stored.
    port: tokio::sync::Mutex<Option<u16>>,
    /// No second port is opened before the first has been served.
    opened: mpsc::Sender<TcpListener>,
    listeners: tokio::sync::Mutex<mpsc::Receiver<TcpListener>>,
    signed_out: Notify,
    /// What each local user's last `cavvy web` brought.
    callers: Mutex<HashMap<u32, Arc<v1::Caller>>>,
}

/// What the console needs to know of its server.
#[derive(Default)]
pub struct Settings {
    /// See [`Loopback::server`].
    pub server: String,
    /// The remote listener's, or empty.
    pub url: String,
    /// `console` under `[remote]`.
    pub on_remote: Option<bool>,
    pub has_group: bool,
}

/// Where a browser has connected.
#[derive(Clone, Copy)]
pub(super) enum Site {
    Remote,
    Loopback { uid: u32 },
}

impl Console {
    pub fn new(store: impl LoginStore, settings: Settings) -> Arc<Self> {
        let (opened, listeners) = mpsc::channel(1);
        Arc::new(Self {
            store: Arc::new(store),
            settings,
            port: None.into(),
            opened,
            listeners: listeners.into(),
            signed_out: Notify::new(),
            callers: Mutex::default(),
        })
    }

    pub(super) async fn create_login(
        &self,
        who: &Principal,
        request: v1::CreateLoginRequest,
    ) -> Result<v1::Login, Refusal> {
        let holder = self.holder(who)?;
        let mut open_port = self.port.lock().await;
        let (url, loopback) = match who.identity {
            Identity::User(uid) if !request.remote => {
                let port = self.open(&mut open_port, request.port)?;
                let server = self.settings.server.clone();
                (format!("http://127.0.0.1:{port}"), Some(Loopback { server, port, uid }))
            }
            _ => (self.remote_url(who, request.port)?, None),
        };
        let brought = loopback.as_ref().map(|it| it.uid).zip(request.caller);
        let (login, code) = Login::link(holder, loopback);
        let expires = Some(login.expires.into());
        self.store.change_logins(Box::new(move |all| logins::add(all, login.clone()))).await?;
        lock(&self.callers).extend(brought.map(|(uid, caller)| (uid, caller.into())));
        Ok(v1::Login { url: format!("{url}/#login={code}"), expires })
    }

    fn holder(&self, who: &Principal) -> Result<Holder, Refusal> {
        match &who.identity {
            Identity::User(_) if who.role == Role::Owner => Ok(Holder::Owner),
            Identity::User(uid) => Ok(Holder::Member(*uid)),
            Identity::Token(token) => (self.store.tokens().hash_of(token).map(Holder::Token))
                .ok_or_else(|| signed_out("the token has been revoked")),
            // Nothing would end its login with the certificate.
            Identity::Certificate(_) => {
                Err(Refusal::invalid("the console takes no client certificate; use a token"))
            }
        }
    }

    fn remote_url(&self, who: &Principal, port: u32) -> Result<String, Refusal> {
        let Settings { url, on_remote, .. } = &self.settings;
        Refusal::check([
            (url.is_empty(), "there is no remote listener; set `listen` under [remote]"),
            (port != 0, "--port is for a console on loopback; leave it out"),
        ])?;
        if *on_remote == Some(false) {
            let message = "`console = false` under [remote] keeps the console off that listener";
            return Err(Refusal::new(Reason::HostForbids, message));
        } else if who.role == Role::Member {
            let message = "a member of the group needs a token to use the remote listener";
            return Err(Refusal::new(Reason::NotOwner, message));
        }
        Ok(url.clone())
    }

    /// Opens the port on loopback, unless it is open.
    fn open(&self, open: &mut Option<u16>, wanted: u32) -> Result<u16, Refusal> {
        let wanted =
            u16::try_from(wanted).map_err(|_| Refusal::invalid("a port is at most 65535"))?;
        match *open {
            Some(port) if wanted == 0 || wanted == port => return Ok(port),
            Some(port) => {
                return Err(Refusal::invalid(format!(
                    "the console has the port {port}; use that, or first sign all its browsers out \
                     with `cavvy web --logout`"
                )));
            }
            None => {}
        }
        let failed = |error| Refusal::invalid(format!("{error:#}; choose another --port"));
        let listener = socket::bind_tcp((Ipv4Addr::LOCALHOST, wanted).into()).map_err(failed)?;
        let port = listener.local_addr().map_err(|error| failed(error.into()))?.port();
        let _ = self.opened.try_send(listener);
        Ok(*open.insert(port))
    }

    pub(super) async fn end_logins(&self, who: &Principal, everyone: bool) -> Result<u32, Refusal> {
        if everyone {
            who.require(Role::Admin)?;
        }
        let (holder, browser) = (self.holder(who)?, who.browser.as_ref().map(|it| it.secret));
        self.end(move |login| {
            everyone || browser.map_or(login.holder == holder, |secret| login.is_browser(secret))
        })
        .await
    }

    async fn end(
        &self,
        ends: impl Fn(&Login) -> bool + Send + Sync + 'static,
    ) -> Result<u32, Refusal> {
        let count = self.store.tokens().logins().iter().filter(|login| ends(login)).count();
        let remove = move |all: &mut Vec<Login>| {
            all.retain(|login| !ends(login));
            Ok(())
        };
        self.store.change_logins(Box::new(remove)).await?;
        self.signed_out.notify_one();
        Ok(count as u32)
    }

    fn loopback<'a>(&self, login: &'a Login) -> Option<&'a Loopback> {
        login.loopback.as_ref().filter(|it| it.server == self.settings.server)
    }

    /// The port at which this server's logins on loopback work, if there are any.
    fn stored_port(&self) -> Option<u16> {
        self.store.tokens().logins().iter().find_map(|login| Some(self.loopback(login)?.port))
    }

    fn has_login_of(&self, uid: u32) -> bool {
        let all = self.store.tokens().logins();
        all.iter().any(|login| self.loopback(login).is_some_and(|it| it.uid == uid))
    }

    /// Opens the port of the browsers that were signed in when the server last stopped.
    pub(super) async fn reopen(&self) {
        let Some(port) = self.stored_port() else { return };
        let Err(refusal) = self.open(&mut *self.port.lock().await, port.into()) else { return };
        // Their secrets go to whichever program has the port now.
        tracing::warn!("the console's browsers are signed out: {refusal}");
        let server = self.settings.server.clone();
        let ends =
            move |login: &Login| login.loopback.as_ref().is_some_and(|it| it.server == server);
        let _ = self.end(ends).await.inspect_err(|refusal| tracing::warn!("{refusal}"));
    }

    /// The next port that is opened on loopback.
    pub(super) async fn opened(&self) -> TcpListener {
        self.listeners.lock().await.recv().await.expect("this holds the sender")
    }

    /// Resolves when the port on loopback is no longer needed. Meanwhile it drops the keys of users
    /// whose logins have ended.
    pub(super) async fn unused(&self) {
        loop {
            let mut port = self.port.lock().await;
            lock(&self.callers).retain(|&uid, _| self.has_login_of(uid));
            if self.stored_port().is_none() {
                return *port = None;
            }
            drop(port);
            let _ = tokio::time::timeout(EXPIRY_CHECK_INTERVAL, self.signed_out.notified()).await;
        }
    }

    /// Root counts as any user, since it relays the browser's connections on WSL.
    fn works_at(&self, login: &Login, site: Site) -> bool {
        let is_admitted = self.settings.has_group || !matches!(login.holder, Holder::Member(_));
        is_admitted
            && match site {
                Site::Remote => login.loopback.is_none() && self.settings.on_remote != Some(false),
                Site::Loopback { uid } => {
                    self.loopback(login).is_some_and(|it| it.uid == uid || uid == 0)
                }
            }
    }

    pub(super) fn authenticate(&self, secret: &[u8], site: Site) -> Result<Authenticated, Refusal> {
        let (secret, tokens) = (SecretHash::of(secret), self.store.tokens());
        let is_found = |login: &Login| login.is_browser(secret) && self.works_at(login, site);
        let login = tokens.logins().into_iter().find(is_found);
        let login = login.ok_or_else(|| signed_out("this browser is not signed in"))?;
        let user = |role, uid| Principal::new(role, Identity::User(uid));
        let (principal, expires) = match login.holder {
            Holder::Owner => (user(Role::Owner, geteuid().as_raw()), None),
            Holder::Member(uid) => (user(Role::Member, uid), None),
            Holder::Token(hash) => {
                let (token, lease) = tokens.with_hash(hash)?;
                let expires = token.expires;
                (Authenticated::by_token((token, lease)).principal, expires)
            }
        };
        let caller =
            login.loopback.as_ref().and_then(|it| lock(&self.callers).get(&it.uid).cloned());
        let browser = Browser { secret, caller, is_remote: login.loopback.is_none() };
        let expires = expires.unwrap_or(login.expires).min(login.expires);
        Ok(Authenticated {
            principal: Principal { browser: Some(browser), ..principal },
            lease: Some(TokenLease::new(login.ended, expires)),
        })
    }

    /// Whether a request is for [`Self::serve`], and needs no credential.
    pub(super) fn serves<T>(request: &Request<T>) -> bool {
        match *request.method() {
            Method::GET | Method::HEAD => pages::exists(request.uri().path()),
            Method::POST => request.uri().path() == "/login",
            _ => false,
        }
    }

    /// Answers with a page, or trades a link's code for a secret.
    pub(super) async fn serve(
        &self,
        request: Request<Body>,
        site: Site,
        peer: SocketAddr,
    ) -> Result<Response<Body>, Refusal> {
        #[derive(Deserialize)]
        struct Link {
            code: String,
        }
        let all = self.store.tokens().logins();
        let is_asked_for = || all.iter().any(|login| login.loopback.is_none());
        let is_on = match site {
            Site::Remote => self.settings.on_remote.unwrap_or_else(is_asked_for),
            Site::Loopback { .. } => all.iter().any(|login| self.works_at(login, site)),
        };
        if !is_on {
            let message = "the console is off; `cavvy web` makes a link to it";
            return Ok(http::refusal(tonic::Status::not_found(message)));
        } else if let Some(page) = pages::serve(&request) {
            return Ok(page);
        }
        let body = http::read_body(request.into_body(), MAX_LOGIN_BODY).await?;
        let link = serde_json::from_str::<Link>(&body).map_err(Refusal::invalid)?;
        let (code, (hash, secret)) = (SecretHash::of(link.code), SecretHash::issue(logins::PREFIX));
        match all.iter().find(|login| login.is_link(code)) {
            Some(login) if self.works_at(login, site) => {}
            Some(_) => return Err(signed_out("this link is for another user or address")),
            None => return Err(logins::spent_link()),
        }
        self.store.change_logins(Box::new(move |all| logins::redeem(all, code, hash))).await?;
        audit::record(
            &self.authenticate(secret.as_bytes(), site)?.principal.account(),
            "login",
            peer,
        );
        Ok(http::reply(&serde_json::json!({ "secret": secret })))
    }
}
