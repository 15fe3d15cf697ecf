//! Finds programs on a caller's PATH without mounting anything that `[host]` forbids.

use cavvy_sandbox::Mount;

use crate::config::HostCeiling;
use crate::harness::{Program, ProgramSearch};

/// Finds a program with `lookup`. If a link or a wrapper on the caller's PATH would need a mount
/// that the host forbids, the daemon's own PATH is searched instead. It may block.
pub fn find<E>(
    host: &HostCeiling,
    search: &ProgramSearch<'_>,
    lookup: impl Fn(&ProgramSearch<'_>) -> Result<Program, E>,
) -> Result<Program, E> {
    let allowed = |Mount { source, .. }: &Mount| {
        host.allows_mount(source)
            || source.starts_with(search.runtimes)
            || cavvy_sandbox::is_system_path(source)
    };
    match lookup(search) {
        Ok(program) if !program.mounts.iter().all(allowed) => {
            lookup(&ProgramSearch { path: &std::env::var("PATH").unwrap_or_default(), ..*search })
        }
        found => found,
    }
}
