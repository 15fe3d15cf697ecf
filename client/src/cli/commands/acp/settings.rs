//! Keeps the editor's settings from loosening a stored session.

use cavvy::v1::{Session, SessionOptions};
use clap::ValueEnum;

use crate::args::Permissions;

/// A session's mode.
pub fn permissions(session: &Session) -> i32 {
    let chosen = session.options.as_ref().map(|options| options.permissions);
    chosen.filter(|it| *it != 0).unwrap_or(Permissions::Full as i32)
}

/// The mode to send: this one if it is stricter than the session's, and otherwise none.
pub fn if_stricter(mode: i32, session: &Session) -> i32 {
    let all = Permissions::value_variants().iter().map(|it| *it as i32);
    all.take_while(|it| *it != permissions(session)).find(|it| *it == mode).unwrap_or_default()
}

/// The part of the command line's settings that a load applies. What is not named here stays the
/// session's own.
pub fn for_loading(given: SessionOptions, session: &Session) -> SessionOptions {
    let stored = session.options.clone().unwrap_or_default();
    let if_lower =
        |cost: Option<f64>, own: Option<f64>| cost.filter(|it| own.is_none_or(|own| *it < own));
    // A server is sent a value only by a call that names it.
    let if_same = |list: Vec<String>, own| if list == own { list } else { Vec::new() };
    let mut policies = given.policies;
    // A file would replace the stored one of its name. A pipe's name says nothing, so it replaces none.
    let is_pipe = |name: &str| name.starts_with("/dev/fd/") || name.starts_with("/proc/");
    policies.retain(|file| {
        is_pipe(&file.name) || stored.policies.iter().all(|own| own.name != file.name)
    });
    SessionOptions {
        // The daemon refuses a session that differs in these two.
        harness: given.harness,
        staged: given.staged,
        model: given.model,
        on_ask: given.on_ask,
        user_config: given.user_config.filter(|_| stored.user_config != Some(false)),
        permissions: if_stricter(given.permissions, session),
        max_cost: if_lower(given.max_cost, stored.max_cost),
        max_session_cost: if_lower(given.max_session_cost, stored.max_session_cost),
        env: if_same(given.env, stored.env),
        secrets: if_same(given.secrets, stored.secrets),
        hide: given.hide,
        deny_rules: given.deny_rules,
        disable_tools: given.disable_tools,
        policies,
        ..SessionOptions::default()
    }
}
