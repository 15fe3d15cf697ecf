//! The tokens of remote clients. Only their hashes are kept, in memory and on disk.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::blocking::blocking;
use crate::lock::lock;
use crate::random::secret;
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

/// The set of tokens that are in force.
#[derive(Default)]
pub struct Tokens {
    /// Absent for a hub's, which are kept in JetStream.
    file: Option<PathBuf>,
    entries: Mutex<Vec<HashedToken>>,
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
    /// A secret has 256 random bits, so a fast hash with no salt is enough.
    #[serde(with = "hexadecimal")]
    hash: blake3::Hash,
    #[serde(skip)]
    revoked: CancellationToken,
}

#[derive(Serialize, Deserialize)]
struct TokenFile<T> {
    version: u32,
    tokens: T,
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
        let entries = read(&file).with_context(|| {
            format!("cannot read {}; without that file no token works", file.display())
        })?;
        Ok(Self { file: Some(file), entries: entries.into(), ..Self::default() })
    }

    /// Tokens that are only in memory, from what [`Self::encode`] gave or from nothing.
    pub fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        let entries = if bytes.is_empty() { Vec::new() } else { parse(bytes)? };
        Ok(Self { entries: entries.into(), ..Self::default() })
    }

    pub fn encode(&self) -> Vec<u8> {
        encode(&self.entries())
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
        let hash = blake3::hash(secret);
        // Hashes of this type are compared in constant time, and all of them are compared.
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
        budget_after: impl FnOnce(Option<Dollars>) -> Option<Dollars>,
    ) -> Result<(Token, String), Refusal> {
        let _writing = lock(&self.writing);
        let mut entries = self.entries().clone();
        let entry = named(&mut entries, name)?;
        let token = Token {
            grant: grant.unwrap_or(entry.token.grant),
            expires: lifetime.map(|span| SystemTime::now() + span),
            daily_budget: budget_after(entry.token.daily_budget),
            ..entry.token.clone()
        };
        let (renewed, secret) = HashedToken::issue(token.clone());
        let old = std::mem::replace(entry, renewed);
        self.replace(entries).map_err(Refusal::storage)?;
        old.revoked.cancel();
        Ok((token, secret))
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

    fn replace(&self, mut tokens: Vec<HashedToken>) -> Result<(), String> {
        tokens.retain(|entry| !entry.revoked.is_cancelled());
        if let Some(file) = &self.file {
            save(file, &encode(&tokens))
                .map_err(|error| format!("cannot write {}: {error}", file.display()))?;
        }
        *self.entries() = tokens;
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
        let secret = format!("{PREFIX}{}", blake3::Hash::from_bytes(secret()));
        let (hash, revoked) = (blake3::hash(secret.as_bytes()), CancellationToken::new());
        (Self { token, hash, revoked }, secret)
    }
}

fn named<'a>(entries: &'a mut [HashedToken], name: &str) -> Result<&'a mut HashedToken, Refusal> {
    entries.iter_mut().find(|entry| entry.token.name == name).ok_or_else(|| {
        let message = format!("no token is called {}; `cavvy token ls` lists them", sample(name));
        Refusal::new(Reason::TokenNotFound, message)
    })
}

impl TokenLease {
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

fn read(file: &Path) -> anyhow::Result<Vec<HashedToken>> {
    let bytes = match std::fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    parse(&bytes)
}

fn encode(tokens: &[HashedToken]) -> Vec<u8> {
    serde_json::to_vec_pretty(&TokenFile { version: FORMAT, tokens }).expect("times are after 1970")
}

fn parse(bytes: &[u8]) -> anyhow::Result<Vec<HashedToken>> {
    let TokenFile { version, tokens } =
        serde_json::from_slice::<TokenFile<serde_json::Value>>(bytes)?;
    ensure!(version <= FORMAT, "a newer release wrote it, so upgrade cavvyd");
    let mut entries: Vec<HashedToken> = serde_json::from_value(tokens)?;
    if version == 1 {
        entries.iter_mut().for_each(|entry| entry.token.inherits = true);
    }
    Ok(entries)
}

mod hexadecimal {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(hash: &blake3::Hash, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(hash)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<blake3::Hash, D::Error> {
        String::deserialize(input)?.parse().map_err(serde::de::Error::custom)
    }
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
