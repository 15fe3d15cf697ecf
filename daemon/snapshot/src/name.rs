//! The name of a chunk.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The BLAKE3 hash of a chunk, written as 64 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name(pub(crate) [u8; 32]);

/// Bytes or text that are not the name of a chunk.
#[derive(Debug, thiserror::Error)]
#[error("a chunk or tree is named by 32 bytes, or 64 hexadecimal digits")]
pub struct BadName;

impl Name {
    pub fn of(chunk: &[u8]) -> Name {
        Name(blake3::hash(chunk).into())
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl TryFrom<&[u8]> for Name {
    type Error = BadName;

    fn try_from(bytes: &[u8]) -> Result<Name, BadName> {
        bytes.try_into().map(Name).map_err(|_| BadName)
    }
}

impl FromStr for Name {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Name, BadName> {
        blake3::Hash::from_hex(text).map(|hash| Name(hash.into())).map_err(|_| BadName)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&blake3::Hash::from_bytes(self.0).to_hex())
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}
