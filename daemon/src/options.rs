//! A session's settings, in the one form that requests, the configuration and the journal share.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::refusal::Refusal;
use crate::text;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Permissions {
    ReadOnly,
    #[default]
    Full,
}

/// An absent or empty field means "not chosen here". `SessionOptions` in the API explains each.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    pub harness: Option<String>,
    pub model: Option<String>,
    pub permissions: Option<Permissions>,
    pub timeout: Option<Span>,
    pub instructions: Option<String>,
    pub disable_tools: Vec<String>,
    pub provider_tools: Vec<String>,
    pub max_iterations: Option<u32>,
    pub max_cost: Option<f64>,
    pub max_session_cost: Option<f64>,
    pub output_schema: Option<String>,
    pub background: Option<bool>,
    pub staged: Option<bool>,
    pub track_all: Option<bool>,
    pub native_options: BTreeMap<String, String>,
}

type Clear = fn(&mut Options);

/// The fields that can be reset. Those from `MODEL_FIELDS` on mean something only with a model.
const FIELDS: [(&str, Clear); 13] = [
    ("permissions", |options| options.permissions = None),
    ("timeout", |options| options.timeout = None),
    ("background", |options| options.background = None),
    ("track_all", |options| options.track_all = None),
    ("model", |options| options.model = None),
    ("instructions", |options| options.instructions = None),
    ("disable_tools", |options| options.disable_tools.clear()),
    ("provider_tools", |options| options.provider_tools.clear()),
    ("max_iterations", |options| options.max_iterations = None),
    ("max_cost", |options| options.max_cost = None),
    ("max_session_cost", |options| options.max_session_cost = None),
    ("output_schema", |options| options.output_schema = None),
    ("native_options", |options| options.native_options.clear()),
];
const MODEL_FIELDS: usize = 4;

impl Options {
    /// These options, with whatever `changes` chooses in their place.
    pub fn with(self, changes: Self) -> Self {
        let list = |new: Vec<String>, old| if new.is_empty() { old } else { new };
        Self {
            harness: changes.harness.or(self.harness),
            model: changes.model.or(self.model),
            permissions: changes.permissions.or(self.permissions),
            timeout: changes.timeout.or(self.timeout),
            instructions: changes.instructions.or(self.instructions),
            disable_tools: list(changes.disable_tools, self.disable_tools),
            provider_tools: list(changes.provider_tools, self.provider_tools),
            max_iterations: changes.max_iterations.or(self.max_iterations),
            max_cost: changes.max_cost.or(self.max_cost),
            max_session_cost: changes.max_session_cost.or(self.max_session_cost),
            output_schema: changes.output_schema.or(self.output_schema),
            background: changes.background.or(self.background),
            staged: changes.staged.or(self.staged),
            track_all: changes.track_all.or(self.track_all),
            native_options: self.native_options.into_iter().chain(changes.native_options).collect(),
        }
    }

    /// These options, with no limit looser than that of `ceiling`.
    pub fn within(mut self, ceiling: &Self) -> Self {
        fn lower<T: PartialOrd + Copy>(limit: &mut Option<T>, ceiling: Option<T>) {
            *limit =
                limit.filter(|limit| ceiling.is_none_or(|ceiling| *limit < ceiling)).or(ceiling);
        }
        lower(&mut self.timeout, ceiling.timeout);
        lower(&mut self.max_iterations, ceiling.max_iterations);
        lower(&mut self.max_cost, ceiling.max_cost);
        lower(&mut self.max_session_cost, ceiling.max_session_cost);
        self.disable_tools.extend(ceiling.disable_tools.iter().cloned());
        self.disable_tools.sort();
        self.disable_tools.dedup();
        self
    }

    /// Drops the choice of the field with this name.
    pub fn reset(&mut self, name: &str) -> Result<(), Refusal> {
        let (_, clear) =
            FIELDS.iter().find(|(field, _)| *field == name.replace('-', "_")).ok_or_else(|| {
                let known = FIELDS.map(|(field, _)| field).join(", ");
                Refusal::invalid(format!(
                    "cannot reset {}: the settings that can be are {known}",
                    text::sample(name)
                ))
            })?;
        clear(self);
        Ok(())
    }

    /// Drops every choice that needs a model, and returns their names.
    pub fn drop_model_fields(&mut self) -> Vec<&'static str> {
        let mut dropped = Vec::new();
        for (name, clear) in &FIELDS[MODEL_FIELDS..] {
            let before = self.clone();
            clear(self);
            dropped.extend((before != *self).then_some(*name));
        }
        dropped
    }
}

/// A length of time, written as `30s`, `5m` or `1h 30m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(pub Duration);

impl Span {
    /// Longer spans are refused, so that adding one to a clock cannot overflow.
    pub const MAX: Duration = Duration::from_secs(100 * 365 * 86_400);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match humantime::parse_duration(&text) {
            Ok(duration) if duration <= Self::MAX => Ok(Self(duration)),
            Ok(_) => Err(format!("{text:?} is longer than a hundred years")),
            Err(_) => {
                Err(format!("{text:?} is not a length of time such as \"30s\", \"5m\" or \"2h\""))
            }
        }
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        humantime::format_duration(span.0).to_string()
    }
}
