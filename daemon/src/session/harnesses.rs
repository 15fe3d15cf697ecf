//! Lists the harnesses, and installs their runtimes.

use std::collections::HashMap;
use std::sync::Arc;

use cavvy_proto::v1::{self, Capabilities, InstallProgress};
use futures_util::StreamExt;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::Sessions;
use crate::harness::install::{DownloadProgress, Installer};
use crate::harness::{COMMAND, Harness, ProgramSearch};
use crate::plan::programs;
use crate::request::backend::Items;
use crate::request::{Caller, Refusal};

/// It may block.
pub fn list(sessions: &Sessions, caller: &Caller) -> Vec<v1::Harness> {
    let path = sessions.config().host.search_path(caller.search_path());
    let search =
        ProgramSearch { path: &path, runtimes: &sessions.state().runtimes(), workdir: None };
    let config = sessions.config();
    let describe = |harness: &Arc<Harness>| {
        let own = config.harness(&harness.name);
        let program = programs::find(&config.host, &search, |search| {
            search.runtime(harness, own.and_then(|own| own.command.as_deref()))
        });
        let model = own.and_then(|own| own.model.as_deref()).or(config.defaults.model.as_deref());
        v1::Harness {
            name: harness.name.clone(),
            tested_version: harness.package.version.clone(),
            program: program
                .map(|program| program.on_host.to_string_lossy().into())
                .unwrap_or_default(),
            default_model: model.unwrap_or(&harness.default_model).into(),
            capabilities: Some(Capabilities {
                model: true,
                resume: true,
                read_only: true,
                disable_tools: harness.disable_tools.clone(),
                provider_tools: harness.provider_tools.clone(),
            }),
            native_options: harness
                .native_options
                .iter()
                .map(|option| option.name.clone())
                .collect(),
        }
    };
    let capabilities = Some(Capabilities { read_only: true, ..Capabilities::default() });
    let command = v1::Harness { name: COMMAND.into(), capabilities, ..v1::Harness::default() };
    config.harness_registry.iter().map(describe).chain([command]).collect()
}

/// The installation is part of the stream, so it ends if the client leaves.
pub fn install(
    sessions: Sessions,
    mut caller: Caller,
    harness: &str,
    mut env: HashMap<String, String>,
) -> Result<Items<InstallProgress>, Refusal> {
    let harness = sessions.config().harness_registry.get(harness)?.clone();
    if !sessions.config().host.trusts_callers() {
        // npm runs on the host, and what it fetches then serves every caller.
        (caller.path, env) = Default::default();
    }
    let (progress, updates) = mpsc::channel(4);
    let work = async move {
        let (path, runtimes) = (caller.search_path(), sessions.state().runtimes());
        let search = ProgramSearch { path: &path, runtimes: &runtimes, workdir: None };
        let install =
            Installer { harness: &harness, search, scratch: &sessions.state().scratch(), env };
        let program =
            sessions.shutdown().stopping.run_until_cancelled(install.run(&progress)).await;
        let program = program.ok_or_else(Refusal::shutting_down)??;
        let message = format!("{} {} is installed", harness.name, harness.package.version);
        Ok(InstallProgress { message, bytes: 0, program: program.to_string_lossy().into() })
    };
    let updates = ReceiverStream::new(updates).map(|DownloadProgress { message, bytes }| {
        Ok(InstallProgress { message, bytes, program: String::new() })
    });
    // Updates are preferred, so that none follows the result.
    let prefer_updates = |(): &mut ()| futures_util::stream::PollNext::Left;
    Ok(futures_util::stream::select_with_strategy(
        updates,
        futures_util::stream::once(work),
        prefer_updates,
    )
    .boxed())
}
