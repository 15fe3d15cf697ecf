//! Keeps the programs that a caller's PATH leads to within the host's ceiling.

use cavvy_sandbox::Mount;

use crate::config::Host;
use crate::harness::{Program, ProgramSearch};

/// What `look` finds. If a link or a wrapper on the caller's PATH would bring in more than the
/// ceiling allows, it is what the daemon's own PATH has instead. It may block.
pub fn find<E>(
    host: &Host,
    search: &ProgramSearch<'_>,
    look: impl Fn(&ProgramSearch<'_>) -> Result<Program, E>,
) -> Result<Program, E> {
    let allowed = |Mount { source, .. }: &Mount| {
        host.allows_mount(source)
            || source.starts_with(search.runtimes)
            || cavvy_sandbox::is_system_path(source)
    };
    match look(search) {
        Ok(program) if !program.mounts.iter().all(allowed) => {
            look(&ProgramSearch { path: &std::env::var("PATH").unwrap_or_default(), ..*search })
        }
        found => found,
    }
}
