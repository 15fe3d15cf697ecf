//! The tokens of remote clients. Only their hashes are kept, in memory and on disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::logins::{Holder, Login, SecretHash};
use crate::blocking::blocking;
use crate::lock::lock;
use crate::request::{CallerId, Dollars, Reason, Refusal};
use crate::state::save;
use crate::text::sample;

/// Format 2 has admin tokens, and tokens that see only their own sessions.
const FORMAT: u32 = 2;
const MAX_TOKENS: usize = 1024;
const MAX_NAME: usize = 64;
/// It lets people and scanners tell what a leaked secret is for.
const PREFIX: &str = "cavvy_";

/// Where the tokens are kept: in a daemon's file, or in JetStream for all hubs of a fleet.
#[tonic::async_trait]
pub trait TokenStore: Send + Sync + 'static {
    fn current(&self) -> &Tokens;
    /// Makes a change and stores it. It is made again if another hub's change got there first.
    async fn update<T: Send + 'static>(
        &self,
        change: impl for<'a> Fn(&'a Tokens) -> Result<T, Refusal> + Send + Sync + 'static,
    ) -> Result<T, Refusal>;
}

/// A change to the valid logins. It may be made more than once.
pub type LoginChange = Box<dyn Fn(&mut Vec<Login>) -> Result<(), Refusal> + Send + Sync>;

/// The part of a [`TokenStore`] that the console needs.
#[tonic::async_trait]
pub trait LoginStore: Send + Sync + 'static {
    fn tokens(&self) -> &Tokens;
    async fn change_logins(&self, change: LoginChange) -> Result<(), Refusal>;
}

#[tonic::async_trait]
impl<S: TokenStore> LoginStore for S {
    fn tokens(&self) -> &Tokens {
        self.current()
    }

    async fn change_logins(&self, change: LoginChange) -> Result<(), Refusal> {
        self.update(move |tokens| {
            let _writing = lock(&tokens.writing);
            let (mut logins, entries) = (tokens.logins(), tokens.entries().clone());
            change(&mut logins)?;
            tokens.replace_with_logins(entries, logins).map_err(Refusal::storage)
        })
        .await
    }
}

/// The set of tokens that are in force.
#[derive(Default)]
pub struct Tokens {
    /// Absent for a hub's, which are kept in JetStream.
    file: Option<PathBuf>,
    entries: Mutex<Vec<HashedToken>>,
    logins: Mutex<Vec<Login>>,
    /// Held while the file is replaced, so that authentication never waits for the disk.
    writing: Mutex<()>,
}

/// What is known of a bearer token, apart from its secret.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub name: String,
    pub grant: TokenAccess,
    /// With the name, it identifies the token as the creator of sessions.
    pub created: SystemTime,
    pub expires: Option<SystemTime>,
    /// See [`crate::request::Account::inherits`].
    #[serde(default)]
    pub inherits: bool,
    pub daily_budget: Option<Dollars>,
}

impl Token {
    pub fn caller_id(&self) -> CallerId {
        let serial = self.created.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        format!("token:{}#{:x}", self.name, serial.as_nanos()).into()
    }
}

/// The access that a token gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TokenAccess {
    View,
    Full,
    Admin,
}

#[derive(Clone, Serialize, Deserialize)]
struct HashedToken {
    #[serde(flatten)]
    token: Token,
    hash: SecretHash,
    #[serde(skip)]
    revoked: CancellationToken,
}

#[derive(Serialize, Deserialize)]
struct TokenFile<T> {
    version: u32,
    tokens: T,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    logins: Vec<Login>,
}

/// Tells whether a token that was accepted has since expired or been revoked.
#[derive(Clone)]
pub struct TokenLease {
    revoked: CancellationToken,
    expires: Option<SystemTime>,
}

impl Tokens {
    /// It may block.
    pub fn open(file: PathBuf) -> anyhow::Result<Self> {
        let stored = read(&file).with_context(|| {
            format!("cannot read {}; without that file no token works", file.display())
        })?;
        Ok(Self { file: Some(file), ..stored })
    }

    /// Tokens that are only in memory, from what [`Self::encode`] gave or from nothing.
    pub fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        if bytes.is_empty() { Ok(Self::default()) } else { parse(bytes) }
    }

    pub fn encode(&self) -> Vec<u8> {
        encode(&self.entries(), self.logins())
    }

    /// Becomes the same as `other`, and ends the leases of the tokens that it lacks.
    pub fn adopt(&self, other: Self) {
        let (mut entries, mut next) = (self.entries(), other.entries().clone());
        for old in entries.drain(..) {
            match next.iter_mut().find(|entry| entry.hash == old.hash) {
                Some(entry) => entry.revoked = old.revoked,
                None => old.revoked.cancel(),
            }
        }
        *entries = next;
        let mut logins = other.logins();
        self.end_logins_not_in(&mut logins);
        *lock(&self.logins) = logins;
    }

    /// Those of `next` that exist already keep their leases.
    fn end_logins_not_in(&self, next: &mut [Login]) {
        for old in lock(&self.logins).iter() {
            match next.iter_mut().find(|login| login.hash == old.hash) {
                Some(login) => login.ended = old.ended.clone(),
                None => old.ended.cancel(),
            }
        }
    }

    /// The console's valid logins.
    pub fn logins(&self) -> Vec<Login> {
        lock(&self.logins).iter().filter(|login| login.is_valid()).cloned().collect()
    }

    pub fn hash_of(&self, token: &Token) -> Option<SecretHash> {
        self.entries().iter().find(|entry| entry.token == *token).map(|entry| entry.hash)
    }

    fn entries(&self) -> MutexGuard<'_, Vec<HashedToken>> {
        lock(&self.entries)
    }

    pub fn list(&self) -> Vec<Token> {
        self.entries().iter().map(|entry| entry.token.clone()).collect()
    }

    /// The caller's token, unless it has none or that is revoked.
    pub fn of_caller(&self, caller: &CallerId) -> Option<Token> {
        let (name, _) = caller.as_str().strip_prefix("token:")?.split_once('#')?;
        let token = named(&mut self.entries(), name).ok()?.token.clone();
        (token.caller_id() == *caller).then_some(token)
    }

    pub fn authenticate(&self, secret: &[u8]) -> Result<(Token, TokenLease), Refusal> {
        self.with_hash(SecretHash::of(secret))
    }

    pub fn with_hash(&self, hash: SecretHash) -> Result<(Token, TokenLease), Refusal> {
        // All hashes are compared, so that the time tells nothing.
        let matches: Vec<_> =
            self.entries().iter().filter(|entry| entry.hash == hash).cloned().collect();
        let Some(HashedToken { token, revoked, .. }) = matches.into_iter().next() else {
            return Err(unauthenticated("the token is wrong, or has been revoked"));
        };
        let lease = TokenLease { revoked, expires: token.expires };
        lease.check()?;
        Ok((token, lease))
    }

    /// Returns the token and its secret. It may block.
    pub fn create(
        &self,
        name: String,
        grant: TokenAccess,
        lifetime: Option<Duration>,
        daily_budget: Option<Dollars>,
    ) -> Result<(Token, String), Refusal> {
        if name.len() > MAX_NAME || !crate::text::is_word(&name) {
            return Err(Refusal::invalid(format!(
                "a token's name has up to {MAX_NAME} letters, digits, `-` and `_`"
            )));
        }
        let _writing = lock(&self.writing);
        let mut entries = self.entries().clone();
        if entries.iter().any(|entry| entry.token.name == name) {
            return Err(Refusal::invalid(format!(
                "a token is called {name} already; choose another name, or give it a new secret with --renew"
            )));
        }
        if entries.len() >= MAX_TOKENS {
            return Err(Refusal::invalid(format!("there are {MAX_TOKENS} tokens; revoke some")));
        }
        let created = SystemTime::now();
        let expires = lifetime.map(|span| created + span);
        let token = Token { name, grant, created, expires, inherits: false, daily_budget };
        let (entry, secret) = HashedToken::issue(token.clone());
        entries.push(entry);
        self.replace(entries).map_err(Refusal::storage)?;
        Ok((token, secret))
    }

    /// Gives a token a new secret and lifetime, and ends the calls of the old secret. It may block.
    pub fn renew(
        &self,
        name: &str,
        grant: Option<TokenAccess>,
        lifetime: Option<Duration>,
        daily_budget: Option<Dollars>,
    ) -> Result<(Token, String), Refusal> {
        let _writing = lock(&self.writing);
        let mut entries = self.entries().clone();
        let entry = named(&mut entries, name)?;
        let token = Token {
            grant: grant.unwrap_or(entry.token.grant),
            expires: lifetime.map(|span| SystemTime::now() + span),
            daily_budget: daily_budget.or(entry.token.daily_budget),
            ..entry.token.clone()
        };
        let (renewed, secret) = HashedToken::issue(token.clone());
        let old = std::mem::replace(entry, renewed);
        self.replace(entries).map_err(Refusal::storage)?;
        old.revoked.cancel();
        Ok((token, secret))
    }

    /// It may block.
    pub fn set_budget(&self, name: &str, budget: Option<Dollars>) -> Result<Token, Refusal> {
        let _writing = lock(&self.writing);
        let mut entries = self.entries().clone();
        let token = &mut named(&mut entries, name)?.token;
        token.daily_budget = budget;
        let token = token.clone();
        self.replace(entries).map_err(Refusal::storage)?;
        Ok(token)
    }

    /// The token stops working even if the disk is full. It may block.
    pub fn revoke(&self, name: &str) -> Result<(), Refusal> {
        let _writing = lock(&self.writing);
        let mut entries = self.entries().clone();
        named(&mut entries, name)?.revoked.cancel();
        self.replace(entries).map_err(|error| {
            Refusal::storage(format!(
                "the token is refused now, but would work again after a restart, because cavvyd \
                 {error}; mend that, and revoke it again"
            ))
        })
    }

    fn replace(&self, tokens: Vec<HashedToken>) -> Result<(), String> {
        self.replace_with_logins(tokens, self.logins())
    }

    /// The logins that are left out end even if the disk is full.
    fn replace_with_logins(
        &self,
        mut tokens: Vec<HashedToken>,
        mut logins: Vec<Login>,
    ) -> Result<(), String> {
        tokens.retain(|entry| !entry.revoked.is_cancelled());
        logins.retain(|login| match login.holder {
            Holder::Token(hash) => tokens.iter().any(|entry| entry.hash == hash),
            Holder::Owner | Holder::Member(_) => true,
        });
        self.end_logins_not_in(&mut logins);
        if let Some(file) = &self.file {
            save(file, &encode(&tokens, logins.clone()))
                .map_err(|error| format!("cannot write {}: {error}", file.display()))?;
        }
        *self.entries() = tokens;
        *lock(&self.logins) = logins;
        Ok(())
    }
}

#[tonic::async_trait]
impl TokenStore for Arc<Tokens> {
    fn current(&self) -> &Tokens {
        self
    }

    async fn update<T: Send + 'static>(
        &self,
        change: impl for<'a> Fn(&'a Tokens) -> Result<T, Refusal> + Send + Sync + 'static,
    ) -> Result<T, Refusal> {
        let tokens = self.clone();
        blocking(move || change(&tokens)).await
    }
}

impl HashedToken {
    /// An entry with a new secret, and that secret.
    fn issue(token: Token) -> (Self, String) {
        let (hash, secret) = SecretHash::issue(PREFIX);
        (Self { token, hash, revoked: CancellationToken::new() }, secret)
    }
}

fn named<'a>(entries: &'a mut [HashedToken], name: &str) -> Result<&'a mut HashedToken, Refusal> {
    entries.iter_mut().find(|entry| entry.token.name == name).ok_or_else(|| {
        let message = format!("no token is called {}; `cavvy token ls` lists them", sample(name));
        Refusal::new(Reason::TokenNotFound, message)
    })
}

impl TokenLease {
    pub fn new(revoked: CancellationToken, expires: SystemTime) -> Self {
        Self { revoked, expires: Some(expires) }
    }

    pub fn check(&self) -> Result<(), Refusal> {
        if self.revoked.is_cancelled() {
            Err(unauthenticated("the token has been revoked"))
        } else if self.expires.is_some_and(|expires| expires <= SystemTime::now()) {
            Err(unauthenticated("the token has expired"))
        } else {
            Ok(())
        }
    }

    /// Resolves when the token is revoked or expires.
    pub async fn ended(&self) -> Refusal {
        loop {
            if let Err(refusal) = self.check() {
                return refusal;
            }
            let left = self.expires.map_or(Duration::MAX, |expires| {
                expires.duration_since(SystemTime::now()).unwrap_or_default()
            });
            let _ = tokio::time::timeout(left, self.revoked.cancelled()).await;
        }
    }
}

pub fn unauthenticated(cause: &str) -> Refusal {
    let remedy = "the server's owner makes a token with `cavvy token create`, for CAVVY_TOKEN";
    Refusal::new(Reason::Unauthenticated, format!("{cause}; {remedy}"))
}

fn read(file: &Path) -> anyhow::Result<Tokens> {
    let bytes = match std::fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Tokens::default()),
        other => other?,
    };
    parse(&bytes)
}

fn encode(tokens: &[HashedToken], logins: Vec<Login>) -> Vec<u8> {
    serde_json::to_vec_pretty(&TokenFile { version: FORMAT, tokens, logins })
        .expect("times are after 1970")
}

fn parse(bytes: &[u8]) -> anyhow::Result<Tokens> {
    let TokenFile { version, tokens, logins } =
        serde_json::from_slice::<TokenFile<serde_json::Value>>(bytes)?;
    ensure!(version <= FORMAT, "a newer release wrote it, so upgrade cavvyd");
    let mut entries: Vec<HashedToken> = serde_json::from_value(tokens)?;
    if version == 1 {
        entries.iter_mut().for_each(|entry| entry.token.inherits = true);
    }
    Ok(Tokens { entries: entries.into(), logins: logins.into(), ..Tokens::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revocation_that_cannot_be_stored_holds_and_can_be_repeated() {
        let root = tempfile::tempdir().unwrap();
        let (folder, away) = (root.path().join("state"), root.path().join("away"));
        std::fs::create_dir(&folder).unwrap();
        let open = || Tokens::open(folder.join("tokens.json")).unwrap();
        let works = |tokens: &Tokens, secret: &str| tokens.authenticate(secret.as_bytes()).is_ok();
        let tokens = open();
        let (_, secret) = tokens.create("a".into(), TokenAccess::Full, None, None).unwrap();
        assert!(works(&tokens, &secret) && works(&open(), &secret));

        std::fs::rename(&folder, &away).unwrap();
        assert_eq!(tokens.revoke("a").unwrap_err().reason, Reason::StorageFailed);
        assert!(!works(&tokens, &secret));
        std::fs::rename(&away, &folder).unwrap();
        tokens.revoke("a").unwrap();
        assert!(!works(&open(), &secret));
    }

    #[test]
    fn a_newer_or_damaged_file_is_not_taken_for_an_empty_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (text, expected) in [(r#"{"version":3,"tokens":{}}"#, "newer release"), ("{", "EOF")] {
            std::fs::write(&file, text).unwrap();
            let error = Tokens::open(file.path().into()).err().unwrap();
            assert!(format!("{error:#}").contains(expected), "{error:#}");
        }
    }

    #[test]
    fn there_may_be_1024_tokens_with_names_of_64_bytes() {
        let root = tempfile::tempdir().unwrap();
        let tokens = Tokens::open(root.path().join("tokens.json")).unwrap();
        let creates = |name: String| tokens.create(name, TokenAccess::View, None, None).is_ok();
        assert_eq!([64, 65].map(|size| creates("a".repeat(size))), [true, false]);
        let first = tokens.entries()[0].clone();
        tokens.entries().resize(1023, first);
        assert_eq!(["b", "c"].map(|name| creates(name.into())), [true, false]);
    }
}
