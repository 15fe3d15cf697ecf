//! A session's options, in the one form that requests, the configuration and the journal share.
//!
//! Each option is declared once, under what it does to a session's rights:
//!
//! - A neutral one changes no right.
//! - A limit is lowered to that of a parent, or of the host that imports the session.
//! - A restriction only adds up, and one in the configuration reaches every session.
//! - A grant widens what the session can do. An imported session loses it, and the host's ceiling
//!   has to say whether it bounds it.

pub mod api;
mod declare;
mod policy_file;
mod rules;
mod units;

use std::collections::BTreeMap;
use std::mem::take;

use cavvy_files::patterns::union;
use cavvy_proto::v1;
use serde::{Deserialize, Serialize};

use self::api::ApiValue;
use self::declare::declare_options;
pub use self::policy_file::PolicyFile;
use self::rules::Applies::{self, Always, Fixed, WithModel};
pub use self::rules::Excess;
use self::rules::ForSubagent::{self, Inherits, Narrows, Never, Own, Within};
use self::rules::{Choice, has_more, is_higher, is_on};
pub use self::units::{Size, Span};
use super::refusal::Refusal;
use crate::text;

// Each line is `name: type = [Applies, ForSubagent]`; see `rules.rs`. Add `in supervision` if the API
// has the field in that message. A restriction's second item is the function that joins two values.
// Do not reorder the restrictions: a stored digest depends on their order.
declare_options! {
    neutral {
        harness: Option<String> = [Fixed, Inherits];
        staged: Option<bool> = [Fixed, Never(is_on)];
        name: Option<String> = [Always, Own];
        meta: BTreeMap<String, String> = [Always, Own];
        track_all: Option<bool> = [Always, Inherits];
        on_ask: Option<OnAsk> = [Always, Inherits];
        model: Option<String> = [WithModel, Own];
        instructions: Option<String> = [WithModel, Own];
        user_config: Option<bool> = [WithModel, Inherits];
        output_schema: Option<String> = [WithModel, Own];
        native_options: BTreeMap<String, String> = [WithModel, Own];
        continuation: Option<bool> = [WithModel, Never(is_on)];
        attempt_group: Option<String> = [WithModel, Never(Option::is_some)];
        goal: Option<bool> = [WithModel, Own];
        repeat_guard: Option<bool> = [WithModel, Own];
        failure_guard: Option<bool> = [WithModel, Own];
        start_iterations: Option<u32> = [WithModel, Own, in supervision];
        iterations_per_task: Option<u32> = [WithModel, Own, in supervision];
        max_prose: Option<u32> = [WithModel, Own, in supervision];
        max_repeats: Option<u32> = [WithModel, Own, in supervision];
        max_failures: Option<u32> = [WithModel, Own, in supervision];
    }
    limits {
        permissions: Option<Permissions> = [Always, Within(is_higher)];
        timeout: Option<Span> = [Always, Own];
        memory: Option<Size> = [Always, Own];
        pids: Option<u32> = [Always, Own];
        cpus: Option<f64> = [Always, Own];
        max_iterations: Option<u32> = [WithModel, Own];
        max_cost: Option<f64> = [WithModel, Own];
        max_session_cost: Option<f64> = [WithModel, Own];
    }
    restrictions {
        hide: Vec<String> = [Always, |earlier, later: Vec<_>| union(earlier, &later)];
        policies: Vec<PolicyFile> = [Always, Choice::plus];
        deny_rules: Vec<String> = [Always, Choice::plus];
        disable_tools: Vec<String> = [WithModel, Choice::plus];
    }
    grants {
        repo: Option<String> = [Fixed, Narrows(|own, parent| own.is_some() && own != parent)];
        git: Option<GitAccess> = [Always, Narrows(is_higher)];
        mounts: Vec<String> = [Always, Narrows(has_more)];
        env: Vec<String> = [Always, Narrows(has_more)];
        show: Vec<String> = [Always, Narrows(has_more)];
        allow_hosts: Vec<String> = [Always, Narrows(has_more)];
        secrets: Vec<String> = [Always, Narrows(has_more)];
        forward_in: Vec<String> = [Always, Narrows(has_more)];
        forward_out: Vec<String> = [Always, Never(|ports| !ports.is_empty())];
        background: Option<bool> = [Always, Never(is_on)];
        no_undo: Vec<String> = [Always, Inherits];
        provider_tools: Vec<String> = [WithModel, Within(has_more)];
        // These run a command unasked, or can name another provider with its key.
        until: Option<String> = [WithModel, Own];
        tools: Vec<Tool> = [WithModel, Own];
        agents: Vec<SubAgent> = [WithModel, Own];
    }
}

impl Options {
    /// A new version of a policy file takes the place of the old one.
    fn drop_policies_replaced_by(&mut self, later: &Self) {
        self.policies.retain(|file| {
            later.policies.contains(file) || !later.policies.iter().any(|it| it.is_same_file(file))
        });
    }

    /// Drops the choice of the field with this name.
    pub fn reset(&mut self, name: &str) -> Result<(), Refusal> {
        let fields = || FIELDS.iter().filter(|(_, applies, _)| *applies != Fixed);
        let (.., clear) =
            fields().find(|(field, ..)| *field == name.replace('-', "_")).ok_or_else(|| {
                let known = fields().map(|(field, ..)| *field).collect::<Vec<_>>().join(", ");
                Refusal::invalid(format!(
                    "cannot reset {}: the settings that can be are {known}",
                    text::sample(name)
                ))
            })?;
        clear(self);
        Ok(())
    }

    /// The variables that its secrets name.
    pub fn secret_names(&self) -> impl Iterator<Item = &str> {
        self.secrets.iter().map(|entry| cavvy_proto::secret_name(entry))
    }

    /// Drops every choice that needs a model, and returns their names.
    pub fn drop_model_fields(&mut self) -> Vec<&'static str> {
        let mut dropped = Vec::new();
        for (name, _, clear) in FIELDS.iter().filter(|(_, applies, _)| *applies == WithModel) {
            let before = self.clone();
            clear(self);
            dropped.extend((before != *self).then_some(*name));
        }
        dropped
    }
}

/// The path in an entry of `mounts`, without its `:rw` or `:ro`.
pub fn mount_path(mount: &str) -> &str {
    mount.strip_suffix(":rw").or(mount.strip_suffix(":ro")).unwrap_or(mount)
}

/// What a request does to a session's options.
#[derive(Debug, Clone, Default)]
pub struct OptionChanges {
    pub options: Options,
    /// The names of the options to clear first.
    pub reset: Vec<String>,
    pub profiles: Vec<String>,
}

/// What an agent may do without asking, from the fewest rights to the most.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Permissions {
    ReadOnly,
    Ask,
    Edit,
    #[default]
    Full,
}

/// Whether an agent may change the repository's history.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum GitAccess {
    #[default]
    ReadOnly,
    Write,
}

/// What happens when a policy requires approval: the turn waits for an answer, or it is denied.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnAsk {
    #[default]
    Wait,
    Deny,
}

/// A tool that the caller, or a command in the sandbox, runs for the agent.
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

/// An agent to which a session's agent can hand tasks.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SubAgent {
    pub name: String,
    pub description: String,
    pub options: Options,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Options {
        toml::from_str(text).unwrap()
    }

    #[test]
    fn the_stored_digest_of_restrictions_has_the_released_form() {
        let mut options =
            parse("disable_tools = ['a']\ndeny_rules = ['b']\nhide = ['c']\npids = 1");
        options.policies.push(PolicyFile { name: "d".into(), text: "e".into() });
        assert_eq!(
            serde_json::to_string(&options.only_restrictions()).unwrap(),
            r#"{"hide":["c"],"policies":[{"name":"d","text":"e"}],"deny_rules":["b"],"disable_tools":["a"]}"#
        );
    }

    #[test]
    fn a_sub_agent_gets_no_more_than_its_parent() {
        let parent =
            parse("permissions = 'edit'\nenv = ['A']\nprovider_tools = ['t']\nuntil = 'x'");
        for (own, expected) in [
            ("", Ok(parse("env = ['A']"))),
            ("provider_tools = ['t']\nbackground = false", Ok(parse("env = ['A']"))),
            ("permissions = 'full'", Err(Excess::MoreThanParent("permissions"))),
            ("env = ['A', 'B']", Err(Excess::MoreThanParent("env"))),
            ("git = 'write'", Err(Excess::MoreThanParent("git"))),
            ("forward_out = ['1']", Err(Excess::Unsupported("forward_out"))),
        ] {
            assert_eq!(parent.inherited_by(&parse(own)), expected, "{own}");
        }
    }
}
