//! Converts a session's options from and to the API's form.

use std::collections::{BTreeMap, HashMap};
use std::mem::take;
use std::time::Duration;

use cavvy_proto::v1;

use super::policy_file::PolicyFile;
use super::units::{Size, Span};
use super::{GitAccess, OnAsk, OptionChanges, Options, Permissions, SubAgent, Tool};
use crate::request::refusal::Refusal;
use crate::request::repo_url::RepoUrl;

pub fn changes(mut options: v1::SessionOptions) -> Result<OptionChanges, Refusal> {
    let (reset, profiles) = (take(&mut options.reset), take(&mut options.profiles));
    Ok(OptionChanges { options: from_api(options)?, reset, profiles })
}

fn from_api(options: v1::SessionOptions) -> Result<Options, Refusal> {
    no_fleet(
        options.runner.is_empty() && options.runner_labels.is_empty() && options.upload.is_empty(),
    )?;
    // A hub stores a request before a runner plans it, and a mistyped entry may hold the value.
    for entry in &options.secrets {
        entry.parse::<cavvy_egress::SecretRule>().map_err(Refusal::invalid)?;
    }
    if !options.repo.is_empty() {
        options.repo.parse::<RepoUrl>()?;
    }
    let options = Options::read_fields(options)?;
    crate::request::meta::check(&options.meta)?;
    Ok(options)
}

/// A daemon must not run where it was asked to choose a runner, or to work on a copy.
pub fn no_fleet(is_plain: bool) -> Result<(), Refusal> {
    let message = "a runner, its labels and an upload need a hub, and this is a daemon; name a \
                   hub with --server";
    is_plain.then_some(()).ok_or_else(|| Refusal::invalid(message))
}

/// Fails for a value from a later release, which must not be taken for "not chosen".
pub fn known<T: TryFrom<i32>>(value: i32, field: &str) -> Result<T, Refusal> {
    T::try_from(value).map_err(|_| {
        Refusal::invalid(format!(
            "this daemon does not know that value of `{field}`; upgrade cavvyd"
        ))
    })
}

pub fn policy_files(files: Vec<v1::PolicyFile>) -> Vec<PolicyFile> {
    files.into_iter().map(|v1::PolicyFile { name, text }| PolicyFile { name, text }).collect()
}

/// The settings for a client to see, with the defaults in place of what is not chosen.
pub fn to_api(options: Options) -> v1::SessionOptions {
    fn filled(mut options: Options) -> Options {
        options.permissions.get_or_insert_default();
        options.git.get_or_insert_default();
        options.on_ask.get_or_insert_default();
        let agent = |agent: SubAgent| SubAgent { options: filled(agent.options), ..agent };
        Options { agents: options.agents.into_iter().map(agent).collect(), ..options }
    }
    filled(options).into_api()
}

/// Leaves out the settings that can be large, as a list of sessions does.
pub fn slim(options: &mut v1::SessionOptions) {
    (options.instructions, options.output_schema) = (None, None);
    (options.policies, options.deny_rules, options.tools, options.agents) = Default::default();
}

/// The value of an option whose type in the API is `A`.
pub trait ApiValue<A>: Sized {
    fn from_api(api: A) -> Result<Self, Refusal>;
    fn into_api(self) -> A;
}

impl<T> ApiValue<T> for T {
    fn from_api(api: T) -> Result<T, Refusal> {
        Ok(api)
    }

    fn into_api(self) -> T {
        self
    }
}

/// Implements [`ApiValue`] for each pair of types, by its two functions.
macro_rules! convert {
    ($($own:ty, $api:ty: $from:expr, $into:expr;)*) => {$(
        impl ApiValue<$api> for $own {
            fn from_api(api: $api) -> Result<Self, Refusal> {
                ($from as fn($api) -> Result<Self, Refusal>)(api)
            }

            fn into_api(self) -> $api {
                ($into as fn(Self) -> $api)(self)
            }
        }
    )*};
}

convert! {
    Option<String>, String:
        |text| Ok(crate::text::non_empty(text)),
        Option::unwrap_or_default;
    Option<Size>, Option<u64>:
        |bytes| Ok(bytes.map(Size)),
        |size| size.map(|size| size.0);
    Option<Span>, Option<prost_types::Duration>:
        |timeout| timeout.map(span).transpose(),
        |span| span.and_then(|span| span.0.try_into().ok());
    BTreeMap<String, String>, HashMap<String, String>:
        |map| Ok(map.into_iter().collect()),
        |map| map.into_iter().collect();
    Vec<PolicyFile>, Vec<v1::PolicyFile>:
        |files| Ok(policy_files(files)),
        |files| files.into_iter().map(|PolicyFile { name, text }| v1::PolicyFile { name, text }).collect();
    Vec<Tool>, Vec<v1::Tool>:
        |tools| tools.into_iter().map(tool).collect(),
        |tools| tools.into_iter().map(api_tool).collect();
    Vec<SubAgent>, Vec<v1::SubAgent>:
        |agents| agents.into_iter().map(sub_agent).collect(),
        |agents| agents.into_iter().map(api_sub_agent).collect();
}

/// The same for enums whose variants have the same names in the API.
macro_rules! convert_enums {
    ($($name:ident, $field:literal: $($variant:ident)*;)*) => {convert! {$(
        Option<$name>, i32:
            |number| Ok(match known(number, $field)? {
                v1::$name::Unspecified => None,
                $(v1::$name::$variant => Some($name::$variant),)*
            }),
            |choice| i32::from(match choice {
                None => v1::$name::Unspecified,
                $(Some($name::$variant) => v1::$name::$variant,)*
            });
    )*}};
}

convert_enums! {
    Permissions, "permissions": ReadOnly Ask Edit Full;
    GitAccess, "git": ReadOnly Write;
    OnAsk, "on_ask": Wait Deny;
}

fn span(timeout: prost_types::Duration) -> Result<Span, Refusal> {
    let span = Duration::try_from(timeout).ok().filter(|timeout| *timeout <= Span::MAX);
    span.map(Span).ok_or_else(|| {
        Refusal::invalid("the timeout must be more than 0 and less than a hundred years")
    })
}

fn tool(tool: v1::Tool) -> Result<Tool, Refusal> {
    let v1::Tool { name, description, input_schema, repeatable, command, timeout } = tool;
    Ok(Tool {
        name,
        description,
        input_schema,
        repeatable,
        command,
        timeout: ApiValue::from_api(timeout)?,
    })
}

fn api_tool(
    Tool { name, description, input_schema, repeatable, command, timeout }: Tool,
) -> v1::Tool {
    v1::Tool { name, description, input_schema, repeatable, command, timeout: timeout.into_api() }
}

fn sub_agent(agent: v1::SubAgent) -> Result<SubAgent, Refusal> {
    let options = agent.options.unwrap_or_default();
    if !(options.workdir.is_empty() && options.profiles.is_empty() && options.reset.is_empty()) {
        return Err(Refusal::invalid("a sub-agent has no `workdir`, `profiles` or `reset`"));
    }
    Ok(SubAgent { name: agent.name, description: agent.description, options: from_api(options)? })
}

fn api_sub_agent(SubAgent { name, description, options }: SubAgent) -> v1::SubAgent {
    v1::SubAgent { name, description, options: Some(options.into_api()) }
}
