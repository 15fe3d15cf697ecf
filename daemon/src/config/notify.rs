//! The `[[notify]]` entries: which events go to which command or URL.

use std::path::PathBuf;

use reqwest::Url;
use serde::Deserialize;

use crate::request::Span;
use crate::request::meta::{self, Meta};
use crate::text::{is_variable_name, sample};

const MAX_ENTRIES: usize = 32;
const TRIGGERS: [(&str, Trigger); 5] = [
    ("started", Trigger::Started),
    ("approval", Trigger::Approval),
    ("approval_resolved", Trigger::ApprovalResolved),
    ("done", Trigger::Done),
    ("failed", Trigger::Failed),
];

/// One `[[notify]]` entry. Once checked, it has either a command or a URL.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Notify {
    on: Triggers,
    /// The tags that a session must have.
    #[serde(default)]
    pub meta: Meta,
    command: Option<Words>,
    url: Option<String>,
    #[serde(default)]
    pub format: BodyFormat,
    secret_file: Option<PathBuf>,
    pub secret_env: Option<String>,
    pub secret_credential: Option<String>,
    pub timeout: Option<Span>,
}

/// A word of `on`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Started,
    Approval,
    ApprovalResolved,
    Done,
    /// A `done` that is neither a success nor a cancel.
    Failed,
}

/// What a notification holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BodyFormat {
    /// The line of `cavvy events --json`.
    #[default]
    Event,
    /// Only a summary under `text`, for chat services.
    #[serde(alias = "slack")]
    Text,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(untagged, expecting = "write a string, or a list of strings")]
enum Words {
    One(String),
    Several(Vec<String>),
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "Words")]
struct Triggers(Vec<Trigger>);

impl TryFrom<Words> for Triggers {
    type Error = String;

    fn try_from(words: Words) -> Result<Self, String> {
        let words = match words {
            Words::One(word) => vec![word],
            Words::Several(words) => words,
        };
        let known = TRIGGERS.map(|(word, _)| word).join(", ");
        if words.is_empty() {
            return Err(format!("`on` is empty; name one or more of {known}"));
        }
        let trigger = |word: &String| {
            let found = TRIGGERS.iter().find(|(name, _)| name == word).map(|found| found.1);
            found.ok_or_else(|| format!("`on` has no event {}; use {known}", sample(word)))
        };
        words.iter().map(trigger).collect::<Result<_, _>>().map(Self)
    }
}

impl Notify {
    /// `place` counts the entries before it. No message quotes the URL, whose path may be a secret.
    pub(super) fn check(&self, place: usize) -> Result<(), String> {
        let secrets = [
            self.secret_file.is_some(),
            self.secret_env.is_some(),
            self.secret_credential.is_some(),
        ];
        let secrets = secrets.into_iter().filter(|is_given| *is_given).count();
        let is_blank = |command: &Words| match command {
            Words::One(line) => line.trim().is_empty(),
            Words::Several(words) => words.first().is_none_or(String::is_empty),
        };
        let faults = [
            (place >= MAX_ENTRIES, "may be given 32 times; have one command call the others"),
            (self.command.is_some() == self.url.is_some(), "needs either `command` or `url`"),
            (self.command.as_ref().is_some_and(is_blank), "has an empty `command`; name a program"),
            (
                self.url.is_some() && self.url().is_none(),
                "needs a `url` that begins with https:// or http://, and a host",
            ),
            (secrets > 1, "takes only one of secret_file, secret_env and secret_credential"),
            (
                secrets > 0 && self.url.is_none(),
                "signs only what goes to a `url`; remove the secret",
            ),
            (
                self.secret_file().is_some_and(|path| path.is_relative()),
                "needs a secret_file that is an absolute path, or begins with ~/",
            ),
            (
                self.secret_env
                    .as_deref()
                    .is_some_and(|name| !is_variable_name(name) || name.starts_with("whsec_")),
                "takes a variable's name as secret_env, not its value",
            ),
            (
                self.secret_credential
                    .as_deref()
                    .is_some_and(|name| !crate::systemd_credentials::is_name(name)),
                "takes a credential's name as secret_credential, not a path",
            ),
            (self.timeout.is_some_and(|span| span.0.is_zero()), "needs a timeout of more than 0"),
        ];
        match faults.into_iter().find(|(is_wrong, _)| *is_wrong) {
            Some((_, fault)) => Err(format!("[[notify]] {fault}")),
            None => meta::check(&self.meta).map_err(|refusal| refusal.message),
        }
    }

    pub fn is_on(&self, trigger: Trigger) -> bool {
        self.on.0.contains(&trigger)
    }

    /// The program and its arguments. One string is a line for the shell.
    pub fn command(&self) -> Option<Vec<String>> {
        Some(match self.command.clone()? {
            Words::One(line) => vec!["/bin/sh".into(), "-c".into(), line],
            Words::Several(words) => words,
        })
    }

    pub fn url(&self) -> Option<Url> {
        let url = Url::parse(self.url.as_deref()?).ok()?;
        (matches!(url.scheme(), "http" | "https") && url.has_host()).then_some(url)
    }

    pub fn secret_file(&self) -> Option<PathBuf> {
        self.secret_file.as_deref().map(crate::home::expand)
    }
}
