//! What the policies say.

use std::collections::BTreeMap;
use std::time::Duration;

/// The result of evaluating all policies on one subject.
#[derive(Debug, Clone, PartialEq)]
pub struct Decision {
    pub action: Action,
    /// The label writes of all matching policies. They are to be dropped if an ask is refused.
    pub labels: BTreeMap<String, String>,
}

/// Whether a subject is allowed, denied, or needs a person's approval.
#[derive(Debug, Clone, PartialEq)]
pub enum Action {
    Allow,
    Deny {
        policy: String,
        reason: String,
    },
    /// One or more asks, to be put as one question.
    Ask(Vec<Ask>),
}

/// One policy's request for a person's approval.
#[derive(Debug, Clone, PartialEq)]
pub struct Ask {
    pub policy: String,
    pub reason: String,
    /// No answer in this time is a refusal.
    pub timeout: Duration,
    /// `None` if an answer of "always" is forbidden or would have no clear meaning.
    pub always: Option<Always>,
    /// For a line that only reads, its programs. The ask is to be dropped if the agent cannot have
    /// put something else in their place, which takes a look at the sandbox's files.
    pub only_reads_with: Option<Vec<String>>,
}

/// What an answer of "always" gives.
#[derive(Debug, Clone, PartialEq)]
pub struct Always {
    /// Stable strings to store with the session, never none. An ask is approved without a
    /// question when the session holds all of them.
    pub grants: Vec<String>,
    /// The same, for people.
    pub covers: String,
}
