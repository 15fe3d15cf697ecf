//! What the targets in `tests/fuzz` reach. It is in no other build.

use std::path::Path;

use crate::config::Loaded;
pub use crate::git_guard::syntax as git_config;
pub use crate::harness::Report;
pub use crate::harness::fuzzing::*;
pub use crate::request::Account;
pub use crate::request::backend::Backend;
pub use crate::session::Sessions;
use crate::state::State;

/// The sessions of a daemon that has the default configuration and no socket.
pub async fn sessions(state: &Path) -> anyhow::Result<Sessions> {
    let config = Loaded::read(None, vec![state.into()])?;
    let state = State::open(state, Default::default())?;
    let sessions = Sessions::open(config, state, cavvy_sandbox::Delegation::Off)?;
    sessions.start().await?;
    Ok(sessions)
}
