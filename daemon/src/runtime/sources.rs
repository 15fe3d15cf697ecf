//! Gives a starting runtime its skills, commands and preferences, and its MCP servers over HTTP.

use std::path::Path;

use cavvy_proto::v1::event::Kind;
use cavvy_sandbox::{HOME, Mount, Spec};
use tempfile::TempDir;

use super::{Launcher, Protections};
use crate::blocking::blocking;
use crate::events::notice;
use crate::gateway::{HttpServer, HttpServers};
use crate::git_guard::list_some;
use crate::harness::START_LIMIT;
use crate::harness::instructions::{Entry, Sources};
use crate::plan::{AgentLaunch, Launch};
use crate::request::Refusal;

/// How many files the notice names.
const MAX_NAMED: usize = 25;

/// Adds the files to a spec. The folder that it returns has to outlive the sandbox.
pub(super) async fn add(
    launcher: &Launcher,
    launch: &Launch,
    protections: &Protections,
    read_only: Vec<(String, Entry)>,
    spec: &mut Spec,
    notices: &mut Vec<Kind>,
) -> Result<Option<TempDir>, Refusal> {
    let Some(AgentLaunch { harness, setup, .. }) = &launch.agent else { return Ok(None) };
    let (sources, home) = (setup.sources.clone(), Path::new(HOME));
    notices.extend(left_out_notice(&harness.name, &sources.left_out, &protections.masked));
    spec.files.extend(sources.texts.iter().map(|(path, text)| (home.join(path), text.clone())));
    if sources.read_only.is_empty() && read_only.is_empty() {
        return Ok(None);
    }
    let scratch = launcher.state.scratch();
    let write = move || {
        let folder = TempDir::new_in(scratch)?;
        let mut tops = sources.write(folder.path())?;
        let read_only = read_only.into_iter().map(|(path, entry)| (path.into(), entry)).collect();
        let own = Sources { read_only, ..Sources::default() };
        own.write(folder.path())?;
        tops.extend(own.read_only.into_keys());
        Ok::<_, std::io::Error>((folder, tops))
    };
    let (folder, mut tops) = blocking(write).await.map_err(|error| {
        Refusal::storage(format!("cannot copy the skills and commands: {error}"))
    })?;
    // A document that the user has mounted is the original of such a copy.
    let is_mounted = |top: &Path| spec.mounts.iter().any(|it| it.target == spec.home.join(top));
    tops.retain(|top| !(cavvy_proto::user_config::is_document(top) && is_mounted(top)));
    let mount = |top| Mount::read_only(folder.path().join(top), home.join(top));
    spec.mounts.extend(tops.iter().map(mount));
    Ok(Some(folder))
}

fn left_out_notice(runtime: &str, left_out: &[String], masked: &[String]) -> Option<Kind> {
    let named = (!left_out.is_empty()).then(|| {
        format!(
            "{runtime} goes without these, which would run a program or get round the sandbox's rules: {}",
            list_some(left_out.iter().cloned(), MAX_NAMED)
        )
    });
    let covered = (!masked.is_empty()).then(|| {
        format!(
            "{runtime} would run any hook or plugin in {}, so the agent sees an empty stand-in; the real files are untouched",
            masked.join(" and ")
        )
    });
    let message = Vec::from_iter(named.into_iter().chain(covered)).join(". ");
    (!message.is_empty()).then(|| notice("left_out", message))
}

pub(super) async fn connect(servers: Vec<HttpServer>, notices: &mut Vec<Kind>) -> HttpServers {
    let (servers, failures) = HttpServers::connect(servers, START_LIMIT).await;
    notices.extend(failures.into_iter().map(|message| notice("mcp_failed", message)));
    servers
}
