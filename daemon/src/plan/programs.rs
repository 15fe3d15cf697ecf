//! Finds the programs of runtimes and MCP servers on a caller's PATH, without
//! mounting anything that `[host]` forbids.

use std::collections::BTreeMap;
use std::path::PathBuf;

use cavvy_sandbox::Mount;

use super::{Plan, Planner};
use crate::config::HostCeiling;
use crate::harness::{Harness, McpServer, Program, ProgramSearch};
use crate::request::{Reason, Refusal};
use crate::toolchains::MountRules;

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

impl Plan {
    /// Finds the MCP servers that the runtime starts, and mounts what they need.
    pub(super) fn mcp_servers(
        &mut self,
        planner: &Planner,
        search: &ProgramSearch<'_>,
    ) -> Result<BTreeMap<String, McpServer>, Refusal> {
        let (mut servers, config) = (BTreeMap::new(), self.config.clone());
        let mount_rules = planner.toolchains.mount_rules(&config);
        for (name, server) in config.mcp_servers().filter(|(_, server)| server.url.is_none()) {
            let table = format!("[mcp_servers.{name}]");
            self.launch.spec.mounts.extend(mounts(&server.mounts, mount_rules, &table)?);
            let program = find(&config.host, search, |search| {
                mount_rules.find(search, &server.command, |search| {
                    search.program(&server.command).ok_or_else(|| missing(&server.command, &table))
                })
            })?;
            self.launch.spec.mounts.extend(program.mounts);
            let command = program.inside.to_string_lossy().into();
            servers.insert(name.into(), McpServer { command, ..server.clone() });
        }
        Ok(servers)
    }
}

/// What a harness's descriptor mounts. It may block.
pub fn described_mounts(harness: &Harness, rules: MountRules<'_>) -> Result<Vec<Mount>, Refusal> {
    let paths = harness.described.as_ref().map_or(&[][..], |described| &described.mounts);
    mounts(paths, rules, &format!("[harnesses.{}]", harness.name))
}

/// The `mounts` of a table of the configuration.
fn mounts(paths: &[PathBuf], rules: MountRules<'_>, table: &str) -> Result<Vec<Mount>, Refusal> {
    let mount = |path: PathBuf| {
        let shown = path.display();
        if !path.is_absolute() || !path.exists() {
            return Err(missing(shown, table));
        }
        let source = rules.follow(&path).map_err(|error| {
            Refusal::invalid(format!(
                "cannot mount {shown}: {error}; name the real path under {table}"
            ))
        })?;
        Ok(Mount::read_only(source, path))
    };
    paths.iter().map(|path| crate::home::expand(path)).map(mount).collect()
}

fn missing(what: impl std::fmt::Display, table: &str) -> Refusal {
    Refusal::new(Reason::RuntimeNotFound, format!("cannot find {what}; correct it under {table}"))
}
