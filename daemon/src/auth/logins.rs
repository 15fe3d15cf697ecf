//! The web console's logins. Each begins as a one-time link, which a browser trades for a secret.
//! They are stored with the tokens, so they survive a restart and hold on every hub.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::random::secret;
use crate::request::{Reason, Refusal};

/// It tells a browser's secret from a token.
pub const PREFIX: &str = "cavvy_web_";
const LINK_LIFETIME: Duration = Duration::from_mins(10);
const BROWSER_LIFETIME: Duration = Duration::from_hours(7 * 24);
/// A further one takes the place of the holder's oldest.
const MAX_FOR_HOLDER: usize = 16;
const MAX_LOGINS: usize = 512;

/// One link, or the browser that has used it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Login {
    pub holder: Holder,
    /// Absent for a login at the remote listener.
    pub loopback: Option<Loopback>,
    pub expires: SystemTime,
    is_link: bool,
    /// Of the link's code, and then of the browser's secret.
    pub hash: SecretHash,
    #[serde(skip)]
    pub ended: CancellationToken,
}

/// Whose rights a login has.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Holder {
    Owner,
    /// A member of the socket's group.
    Member(u32),
    /// The login ends with this secret.
    Token(SecretHash),
}

/// The port at which a login works, and the user whose programs may connect with it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Loopback {
    /// Tells apart the hubs of a fleet.
    pub server: String,
    pub port: u16,
    pub uid: u32,
}

/// A secret has 256 random bits, so a fast hash with no salt is enough. It is compared in constant
/// time.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SecretHash(blake3::Hash);

impl SecretHash {
    pub fn of(secret: impl AsRef<[u8]>) -> Self {
        Self(blake3::hash(secret.as_ref()))
    }

    /// A new secret's hash, and that secret.
    pub fn issue(prefix: &str) -> (Self, String) {
        let secret = format!("{prefix}{}", blake3::Hash::from_bytes(secret()));
        (Self::of(&secret), secret)
    }
}

impl TryFrom<String> for SecretHash {
    type Error = blake3::HexError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse().map(Self)
    }
}

impl From<SecretHash> for String {
    fn from(hash: SecretHash) -> Self {
        hash.0.to_string()
    }
}

impl Login {
    /// A link, and its code.
    pub fn link(holder: Holder, loopback: Option<Loopback>) -> (Self, String) {
        let ((hash, code), expires) = (SecretHash::issue(""), SystemTime::now() + LINK_LIFETIME);
        (Self { holder, loopback, expires, is_link: true, hash, ended: Default::default() }, code)
    }

    pub fn is_valid(&self) -> bool {
        !self.ended.is_cancelled() && SystemTime::now() < self.expires
    }

    pub fn is_link(&self, code: SecretHash) -> bool {
        self.is_link && self.hash == code
    }

    pub fn is_browser(&self, secret: SecretHash) -> bool {
        !self.is_link && self.hash == secret
    }
}

pub fn add(logins: &mut Vec<Login>, new: Login) -> Result<(), Refusal> {
    let is_own = |login: &Login| login.holder == new.holder;
    if logins.iter().filter(|login| is_own(login)).count() >= MAX_FOR_HOLDER {
        // A link ends sooner than a browser, so unused links sign no browser out.
        let own = logins.iter().enumerate().filter(|(_, login)| is_own(login));
        let first = own.min_by_key(|(_, login)| login.expires).map(|(at, _)| at);
        first.map(|at| logins.remove(at));
    }
    if logins.len() >= MAX_LOGINS {
        let remedy = "an admin can end them with `cavvy web --logout --everyone`";
        return Err(Refusal::new(
            Reason::QueueFull,
            format!("{MAX_LOGINS} logins exist; {remedy}"),
        ));
    }
    logins.push(new);
    Ok(())
}

/// Makes the link with this code the login of the browser with this secret.
pub fn redeem(logins: &mut [Login], code: SecretHash, secret: SecretHash) -> Result<(), Refusal> {
    let login = logins.iter_mut().find(|login| login.is_link(code)).ok_or_else(spent_link)?;
    (login.is_link, login.hash, login.ended) = (false, secret, Default::default());
    login.expires = SystemTime::now() + BROWSER_LIFETIME;
    Ok(())
}

pub fn spent_link() -> Refusal {
    signed_out("this link has been used, or has expired")
}

pub fn signed_out(cause: &str) -> Refusal {
    Refusal::new(Reason::Unauthenticated, format!("{cause}; sign in with `cavvy web`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_has_16_logins_and_unused_links_sign_no_browser_out() {
        let (mut logins, secret) = (Vec::new(), SecretHash::of("secret"));
        let (link, code) = Login::link(Holder::Owner, None);
        add(&mut logins, link).unwrap();
        redeem(&mut logins, SecretHash::of(&code), secret).unwrap();
        assert!(redeem(&mut logins, SecretHash::of(&code), secret).is_err());
        for _ in 0..20 {
            add(&mut logins, Login::link(Holder::Owner, None).0).unwrap();
        }
        assert_eq!(logins.len(), 16);
        assert!(logins[0].is_browser(secret));
        let added = (0..1000)
            .take_while(|&uid| add(&mut logins, Login::link(Holder::Member(uid), None).0).is_ok());
        assert_eq!(added.count(), 512 - 16);
    }
}
