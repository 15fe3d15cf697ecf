//! A session's settings, in the one form that requests, the configuration and the journal share.

mod policy_file;
mod units;

use std::collections::BTreeMap;
use std::mem::take;

use cavvy_files::patterns::union;
use serde::{Deserialize, Serialize};

pub use self::policy_file::PolicyFile;
pub use self::units::{Size, Span};
use crate::request::refusal::Refusal;
use crate::text;

/// From the fewest rights to the most.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Permissions {
    ReadOnly,
    Ask,
    Edit,
    #[default]
    Full,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GitAccess {
    #[default]
    ReadOnly,
    Write,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnAsk {
    #[default]
    Wait,
    Deny,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tool {
    pub name: String,
    pub description: String,
    pub input_schema: String,
    pub repeatable: bool,
    pub command: Vec<String>,
    pub timeout: Option<Span>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SubAgent {
    pub name: String,
    pub description: String,
    pub options: Options,
}

/// A field that can be left unchosen.
trait Choice: Default + PartialEq {
    fn is_unchosen(&self) -> bool {
        *self == Self::default()
    }

    /// This choice, unless a later one replaces it.
    fn then(self, later: Self) -> Self {
        if later.is_unchosen() { self } else { later }
    }

    /// The same, except that lists add up.
    fn plus(self, later: Self) -> Self {
        self.then(later)
    }
}

impl<T: PartialEq> Choice for Option<T> {}

impl<T: PartialEq> Choice for Vec<T> {
    fn plus(mut self, mut later: Self) -> Self {
        later.retain(|item| !self.contains(item));
        self.append(&mut later);
        self
    }
}

impl Choice for BTreeMap<String, String> {
    fn then(self, later: Self) -> Self {
        self.into_iter().chain(later).collect()
    }
}

type Clear = fn(&mut Options);

macro_rules! options {
    (
        fixed { $($fixed:ident: $fixed_type:ty,)* }
        any { $($any:ident: $any_type:ty,)* }
        with_a_model { $($model:ident: $model_type:ty,)* }
    ) => {
        options!(@define $($fixed: $fixed_type,)* $($any: $any_type,)* $($model: $model_type,)*);
        /// The fields that can be reset, beside `MODEL_FIELDS`.
        const FIELDS: &[(&str, Clear)] = options!(@table $($any)*);
        /// The fields that mean something only with a model.
        const MODEL_FIELDS: &[(&str, Clear)] = options!(@table $($model)*);
    };
    (@table $($field:ident)*) => {
        &[$((stringify!($field), |options| options.$field = Default::default())),*]
    };
    (@define $($field:ident: $type:ty,)*) => {
        /// An absent or empty field means "not chosen here". `SessionOptions` in the API explains
        /// each.
        #[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Options {
            $(#[serde(skip_serializing_if = "Choice::is_unchosen")] pub $field: $type,)*
        }

        impl Options {
            /// These options, with whatever `changes` chooses in their place. Restrictions add up.
            pub fn with(mut self, mut changes: Self) -> Self {
                self.take_restrictions(&mut changes);
                Self { $($field: Choice::then(self.$field, changes.$field),)* }
            }

            /// The same, except that all lists add up.
            pub fn plus(mut self, mut changes: Self) -> Self {
                self.take_restrictions(&mut changes);
                Self { $($field: self.$field.plus(changes.$field),)* }
            }
        }
    };
}

options! {
    fixed {
        harness: Option<String>,
        staged: Option<bool>,
        // A digest of the configured restrictions that the session last took in.
        configured: Option<String>,
    }
    any {
        name: Option<String>,
        permissions: Option<Permissions>,
        timeout: Option<Span>,
        background: Option<bool>,
        track_all: Option<bool>,
        no_undo: Vec<String>,
        mounts: Vec<String>,
        env: Vec<String>,
        hide: Vec<String>,
        show: Vec<String>,
        git: Option<GitAccess>,
        allow_hosts: Vec<String>,
        forward_in: Vec<String>,
        forward_out: Vec<String>,
        memory: Option<Size>,
        pids: Option<u32>,
        cpus: Option<f64>,
        policies: Vec<PolicyFile>,
        deny_rules: Vec<String>,
        on_ask: Option<OnAsk>,
    }
    with_a_model {
        model: Option<String>,
        instructions: Option<String>,
        disable_tools: Vec<String>,
        provider_tools: Vec<String>,
        max_iterations: Option<u32>,
        max_cost: Option<f64>,
        max_session_cost: Option<f64>,
        output_schema: Option<String>,
        native_options: BTreeMap<String, String>,
        tools: Vec<Tool>,
        agents: Vec<SubAgent>,
        continuation: Option<bool>,
        until: Option<String>,
        goal: Option<bool>,
        repeat_guard: Option<bool>,
        failure_guard: Option<bool>,
        start_iterations: Option<u32>,
        iterations_per_task: Option<u32>,
        max_prose: Option<u32>,
        max_repeats: Option<u32>,
        max_failures: Option<u32>,
    }
}

impl Options {
    fn take_restrictions(&mut self, later: &mut Self) {
        self.hide = union(take(&mut self.hide), &take(&mut later.hide));
        self.disable_tools = take(&mut self.disable_tools).plus(take(&mut later.disable_tools));
        self.deny_rules = take(&mut self.deny_rules).plus(take(&mut later.deny_rules));
        self.policies.retain(|file| {
            later.policies.contains(file) || !later.policies.iter().any(|it| it.is_same_file(file))
        });
        self.policies = take(&mut self.policies).plus(take(&mut later.policies));
    }

    /// These options, with no limit looser than that of `ceiling`, and with its restrictions.
    pub fn within(mut self, ceiling: &Self) -> Self {
        fn lower<T: PartialOrd + Copy>(limit: &mut Option<T>, ceiling: Option<T>) {
            *limit =
                limit.filter(|limit| ceiling.is_none_or(|ceiling| *limit < ceiling)).or(ceiling);
        }
        lower(&mut self.permissions, ceiling.permissions);
        lower(&mut self.timeout, ceiling.timeout);
        lower(&mut self.max_iterations, ceiling.max_iterations);
        lower(&mut self.max_cost, ceiling.max_cost);
        lower(&mut self.max_session_cost, ceiling.max_session_cost);
        lower(&mut self.memory, ceiling.memory);
        lower(&mut self.pids, ceiling.pids);
        lower(&mut self.cpus, ceiling.cpus);
        self.disable_tools = ceiling.disable_tools.clone().plus(self.disable_tools);
        self.policies = ceiling.policies.clone().plus(self.policies);
        self.deny_rules = ceiling.deny_rules.clone().plus(self.deny_rules);
        self.hide = union(ceiling.hide.clone(), &self.hide);
        self
    }

    /// These options without those that reach beyond the workdir.
    pub fn without_reach(self) -> Self {
        Self {
            mounts: Vec::new(),
            env: Vec::new(),
            show: Vec::new(),
            git: None,
            allow_hosts: Vec::new(),
            forward_in: Vec::new(),
            forward_out: Vec::new(),
            provider_tools: Vec::new(),
            background: None,
            ..self
        }
    }

    /// Drops the choice of the field with this name.
    pub fn reset(&mut self, name: &str) -> Result<(), Refusal> {
        let fields = || FIELDS.iter().chain(MODEL_FIELDS);
        let (_, clear) =
            fields().find(|(field, _)| *field == name.replace('-', "_")).ok_or_else(|| {
                let known = fields().map(|(field, _)| *field).collect::<Vec<_>>().join(", ");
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
        for (name, clear) in MODEL_FIELDS {
            let before = self.clone();
            clear(self);
            dropped.extend((before != *self).then_some(*name));
        }
        dropped
    }
}
