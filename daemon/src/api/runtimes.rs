//! `ListHarnesses` and `Install`.

use cavvy_proto::v1::{self, Capabilities, InstallProgress, InstallRequest};
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

use super::access::{Principal, Role};
use super::convert;
use crate::harness::install::{Install, Progress};
use crate::harness::{self, COMMAND, HARNESSES, Harness, Search};
use crate::plan::programs;
use crate::request::caller::Caller;
use crate::request::refusal::Refusal;
use crate::session::Sessions;

/// It may block.
pub fn list(sessions: &Sessions, caller: &Caller) -> Vec<v1::Harness> {
    let path = sessions.config().host.search_path(caller.search_path());
    let search = Search { path: &path, runtimes: &sessions.state().runtimes(), workdir: None };
    let strings = |names: &[&str]| names.iter().copied().map(String::from).collect();
    let describe = |harness: &Harness| {
        let config = &sessions.config();
        let own = config.harness(harness.name);
        let program = programs::find(&config.host, &search, |search| {
            search.runtime(harness, own.and_then(|own| own.command.as_deref()))
        });
        let model = own.and_then(|own| own.model.as_deref()).or(config.defaults.model.as_deref());
        v1::Harness {
            name: harness.name.into(),
            tested_version: harness.package.version.into(),
            program: program
                .map(|program| program.on_host.to_string_lossy().into())
                .unwrap_or_default(),
            default_model: model.unwrap_or(harness.default_model).into(),
            capabilities: Some(Capabilities {
                model: true,
                resume: true,
                read_only: true,
                disable_tools: strings(harness.disable_tools),
                provider_tools: strings(harness.provider_tools),
            }),
            native_options: harness
                .native_options
                .iter()
                .map(|option| option.name.into())
                .collect(),
        }
    };
    let capabilities = Some(Capabilities { read_only: true, ..Capabilities::default() });
    let command = v1::Harness { name: COMMAND.into(), capabilities, ..v1::Harness::default() };
    HARNESSES.into_iter().map(describe).chain([command]).collect()
}

pub type Installation = BoxStream<'static, Result<InstallProgress, Status>>;

/// The installation is part of the stream, so it ends if the client leaves.
pub fn install(
    sessions: Sessions,
    who: Principal,
    mut request: InstallRequest,
) -> Result<Installation, Refusal> {
    let harness = harness::named(&request.harness)?;
    if who.role != Role::Owner || !sessions.config().host.trusts_callers() {
        // npm runs on the host, and what it fetches then serves every caller.
        (request.caller, request.env) = Default::default();
    }
    let (progress, updates) = mpsc::channel(4);
    let work = async move {
        let (path, runtimes) =
            (convert::caller(&who, request.caller).search_path(), sessions.state().runtimes());
        let search = Search { path: &path, runtimes: &runtimes, workdir: None };
        let install =
            Install { harness, search, scratch: &sessions.state().scratch(), env: request.env };
        let program =
            sessions.shutdown().draining.run_until_cancelled(install.run(&progress)).await;
        let program = program.ok_or_else(Refusal::shutting_down)??;
        let message = format!("{} {} is installed", harness.name, harness.package.version);
        Ok(InstallProgress { message, bytes: 0, program: program.to_string_lossy().into() })
    };
    let updates = ReceiverStream::new(updates).map(|Progress { message, bytes }| {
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
