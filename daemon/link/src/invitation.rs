//! Join tokens.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;

use crate::{Anchor, Error, Invitation};

const FORMAT: u32 = 1;
/// It lets people and scanners tell what a leaked token is for.
const PREFIX: &str = "cavvy_join_";

impl Invitation {
    pub fn new(url: String, anchor: Anchor, secret: [u8; 32]) -> Self {
        Self { format: FORMAT, url, anchor: Some(anchor), secret: secret.into() }
    }

    pub fn to_token(&self) -> String {
        format!("{PREFIX}{}", URL_SAFE_NO_PAD.encode(self.encode_to_vec()))
    }

    pub fn from_token(token: &str) -> Result<Self, Error> {
        let token = cavvy_proto::text::decode_lossy(token.as_bytes());
        let read = || {
            let text = token.trim().strip_prefix(PREFIX)?;
            Self::decode(&URL_SAFE_NO_PAD.decode(text).ok()?[..]).ok()
        };
        match read() {
            Some(Self { format, .. }) if format > FORMAT => Err(Error::Newer("the join token")),
            Some(found) if found.anchor.is_some() && found.secret.len() == 32 => Ok(found),
            _ => Err(Error::Token),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_read_whole_or_not_at_all() {
        let anchor = Anchor { subject: vec![1; 30], key: vec![2; 90] };
        let invitation = Invitation::new("https://example.com:1".into(), anchor, [3; 32]);
        let token = invitation.to_token();
        assert_eq!(Invitation::from_token(&format!("\u{feff}{token}\r\n")).unwrap(), invitation);
        for length in 0..token.len() {
            assert!(matches!(Invitation::from_token(&token[..length]), Err(Error::Token)));
        }
        let newer = Invitation { format: FORMAT + 1, ..invitation }.to_token();
        assert!(matches!(Invitation::from_token(&newer), Err(Error::Newer(_))));
    }
}
