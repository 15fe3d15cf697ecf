//! The table of a session's options, by which agent files are read and sessions are shown.
//!
//! A new option needs a row here, and a flag in `args/settings.rs`. The name, the workdir, the
//! harness and the model are not in the table, because they head every description of a session.
//! Nor are `deny_rules` and `continuation`, which the library sets, and `attempt_group`.

use std::collections::HashMap;

use cavvy::v1::{GitAccess, OnAsk, Permissions, PolicyFile, SessionOptions, SubAgent, Tool};

/// The words for the values of one of the API's enums.
pub type Choices = &'static [(&'static str, i32)];

pub const PERMISSIONS: Choices = &[
    ("read-only", Permissions::ReadOnly as i32),
    ("ask", Permissions::Ask as i32),
    ("edit", Permissions::Edit as i32),
    ("full", Permissions::Full as i32),
];
const GIT: Choices =
    &[("read-only", GitAccess::ReadOnly as i32), ("write", GitAccess::Write as i32)];
const ON_ASK: Choices = &[("wait", OnAsk::Wait as i32), ("deny", OnAsk::Deny as i32)];

/// An option's field in `SessionOptions`. The variant decides how it is read and shown.
pub enum Field<'a> {
    Switch(&'a mut Option<bool>),
    Choice(&'a mut i32, Choices),
    Count(&'a mut Option<u32>),
    Amount(&'a mut Option<f64>),
    Dollars(&'a mut Option<f64>),
    Bytes(&'a mut Option<u64>),
    Time(&'a mut Option<prost_types::Duration>),
    Text(&'a mut Option<String>),
    Schema(&'a mut Option<String>),
    Words(&'a mut Vec<String>),
    /// In an agent file, these are relative to that file.
    Paths(&'a mut Vec<String>),
    Pairs(&'a mut HashMap<String, String>),
    Policies(&'a mut Vec<PolicyFile>),
    Tools(&'a mut Vec<Tool>),
    Agents(&'a mut Vec<SubAgent>),
}

/// Each option's key in agent files and JSON, its label in `cavvy show`, and its field.
pub fn table(it: &mut SessionOptions) -> Vec<(&'static str, &'static str, Field<'_>)> {
    use Field::*;
    let numbers = it.supervision.get_or_insert_default();
    vec![
        ("permissions", "permissions", Choice(&mut it.permissions, PERMISSIONS)),
        ("staged", "staged", Switch(&mut it.staged)),
        ("track_all", "track all", Switch(&mut it.track_all)),
        ("timeout", "timeout", Time(&mut it.timeout)),
        ("instructions", "instructions", Text(&mut it.instructions)),
        ("user_config", "user config", Switch(&mut it.user_config)),
        ("disable_tools", "disabled tools", Words(&mut it.disable_tools)),
        ("provider_tools", "provider tools", Words(&mut it.provider_tools)),
        ("max_iterations", "max iterations", Count(&mut it.max_iterations)),
        ("max_cost", "max cost", Dollars(&mut it.max_cost)),
        ("max_session_cost", "max session cost", Dollars(&mut it.max_session_cost)),
        ("output_schema", "output schema", Schema(&mut it.output_schema)),
        ("background", "background", Switch(&mut it.background)),
        ("native_options", "options", Pairs(&mut it.native_options)),
        ("meta", "meta", Pairs(&mut it.meta)),
        ("mounts", "mounts", Paths(&mut it.mounts)),
        ("env", "variables", Words(&mut it.env)),
        ("hide", "hidden", Words(&mut it.hide)),
        ("show", "shown", Words(&mut it.show)),
        ("no_undo", "no undo", Words(&mut it.no_undo)),
        ("git", "git", Choice(&mut it.git, GIT)),
        ("allow_hosts", "allowed hosts", Words(&mut it.allow_hosts)),
        ("secrets", "secrets", Words(&mut it.secrets)),
        ("forward_in", "forward in", Words(&mut it.forward_in)),
        ("forward_out", "forward out", Words(&mut it.forward_out)),
        ("memory", "memory", Bytes(&mut it.memory)),
        ("pids", "pids", Count(&mut it.pids)),
        ("cpus", "cpus", Amount(&mut it.cpus)),
        ("policies", "policies", Policies(&mut it.policies)),
        ("on_ask", "on ask", Choice(&mut it.on_ask, ON_ASK)),
        ("tools", "tools", Tools(&mut it.tools)),
        ("agents", "sub-agents", Agents(&mut it.agents)),
        ("until", "until", Text(&mut it.until)),
        ("goal", "goal mode", Switch(&mut it.goal)),
        ("repeat_guard", "repeat guard", Switch(&mut it.repeat_guard)),
        ("failure_guard", "failure guard", Switch(&mut it.failure_guard)),
        ("start_iterations", "start iterations", Count(&mut numbers.start_iterations)),
        ("iterations_per_task", "more per task", Count(&mut numbers.iterations_per_task)),
        ("max_prose", "max prose", Count(&mut numbers.max_prose)),
        ("max_repeats", "max repeats", Count(&mut numbers.max_repeats)),
        ("max_failures", "max failures", Count(&mut numbers.max_failures)),
    ]
}
