//! The checked names of a session and of its workdir.

use std::ffi::OsStr;
use std::fmt::{self, Display};
use std::ops::Deref;
use std::path::{Path, PathBuf};

use rusqlite::types::{Assign, FromSql, FromSqlResult, ToSql, ValueRef};

use super::refusal::{Refusal, not_found};

/// A session's whole id, as opposed to a prefix that a user has typed. It is safe as a file's name.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct SessionId(String);

impl SessionId {
    pub fn random() -> Self {
        Self(crate::random::id())
    }

    /// No session has an id that is not one word.
    pub fn parse(text: &str) -> Result<Self, Refusal> {
        crate::text::is_word(text).then(|| Self(text.into())).ok_or_else(|| not_found(text))
    }
}

/// A workdir's path on the host: absolute, UTF-8, and free of links when its session began.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct WorkdirPath(String);

impl WorkdirPath {
    /// Nothing, if the path is not UTF-8.
    pub fn from_canonical(path: PathBuf) -> Option<Self> {
        path.into_os_string().into_string().ok().map(Self)
    }
}

impl AsRef<OsStr> for WorkdirPath {
    fn as_ref(&self) -> &OsStr {
        self.0.as_ref()
    }
}

impl AsRef<Path> for WorkdirPath {
    fn as_ref(&self) -> &Path {
        self.0.as_ref()
    }
}

/// Lets these types be read as text and stored in the journal, which holds only checked ones.
macro_rules! as_text {
    ($($name:ident)*) => {$(
        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl From<$name> for String {
            fn from(checked: $name) -> Self {
                checked.0
            }
        }

        #[cfg(test)]
        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl ToSql for $name {
            fn to_sql(&self, to: Assign) -> rusqlite::Result<()> {
                self.0.to_sql(to)
            }
        }

        impl FromSql for $name {
            fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
                String::column_result(value).map(Self)
            }
        }
    )*};
}

as_text!(SessionId WorkdirPath);
