//! A policy file among a session's settings.

use serde::{Deserialize, Serialize};

/// The name and the TOML text of a policy file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Written")]
pub struct PolicyFile {
    pub name: String,
    /// Empty if the configuration gives a path, until that has been read.
    pub text: String,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a policy is a file's path, or a table with `name` and `text`"
)]
enum Written {
    Path(String),
    Whole { name: String, text: String },
}

impl From<Written> for PolicyFile {
    fn from(written: Written) -> Self {
        match written {
            Written::Path(name) => Self { name, text: String::new() },
            Written::Whole { name, text } => Self { name, text },
        }
    }
}

impl PolicyFile {
    /// Whether both are versions of the same file. Two that were read from pipes never are.
    pub fn is_same_file(&self, other: &Self) -> bool {
        let is_stream = ["", "standard input", "/dev/stdin"].contains(&self.name.as_str())
            || ["/dev/fd/", "/proc/"].iter().any(|folder| self.name.starts_with(folder));
        self.name == other.name && !is_stream
    }
}
