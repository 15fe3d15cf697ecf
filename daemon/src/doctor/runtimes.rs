//! Checks each runtime's version, by running it in a sandbox.

use std::sync::Arc;

use cavvy_proto::v1::Check;
use cavvy_sandbox::{Error, Spec};
use futures_util::future::join_all;

use super::scratch::ScratchSandbox;
use super::{ok, untried, warning};
use crate::blocking::blocking;
use crate::harness::{COMMAND, Harness, ProgramSearch};
use crate::plan::programs;
use crate::request::Caller;
use crate::runtime::Launcher;
use crate::text;

pub(super) async fn checks(
    launcher: &Arc<Launcher>,
    caller: &Caller,
    sandboxed: bool,
) -> Vec<Check> {
    let (config, mut checks) = (launcher.config.get(), Vec::new());
    for harness in config.harness_registry.iter().filter(|harness| !harness.is_builtin) {
        checks.push(runtime(launcher, harness, caller.search_path(), sandboxed));
    }
    join_all(checks).await.into_iter().map(|(check, _)| check).collect()
}

pub(super) async fn versions(launcher: &Arc<Launcher>) -> Vec<(String, String)> {
    let own = || Some(env!("CARGO_PKG_VERSION").to_owned());
    let config = launcher.config.get();
    let mut tried = Vec::new();
    for harness in config.harness_registry.iter() {
        tried.push(async move {
            let version = if harness.is_builtin {
                own()
            } else {
                runtime(launcher, harness, Caller::default().search_path(), true).await.1
            };
            Some((harness.name.clone(), version?))
        });
    }
    let command = own().map(|version| (COMMAND.to_owned(), version));
    join_all(tried).await.into_iter().flatten().chain(command).collect()
}

/// The check, and the version that the runtime gave.
async fn runtime(
    launcher: &Arc<Launcher>,
    harness: &Arc<Harness>,
    path: String,
    sandboxed: bool,
) -> (Check, Option<String>) {
    let (name, tested) = (format!("runtime.{}", harness.name), &harness.package.version);
    let command = launcher.config.get().harness(&harness.name).and_then(|own| own.command.clone());
    let install = match command {
        Some(_) => format!("correct or remove `command` under [harnesses.{}]", harness.name),
        None => format!("run `cavvy install {}`", harness.name),
    };
    let (shared, harness) = (launcher.clone(), harness.clone());
    let found = blocking(move || {
        let config = shared.config.get();
        let (path, runtimes) = (config.host.search_path(path), shared.state.runtimes());
        let search = ProgramSearch { path: &path, runtimes: &runtimes, workdir: None };
        programs::find(&config.host, &search, |search| search.runtime(&harness, command.as_deref()))
    });
    let Ok(program) = found.await else { return (warning(&name, "not found", install), None) };
    let place = program.on_host.display();
    if !sandboxed {
        let detail = format!("{place} was not run, because no sandbox can be built");
        return (untried(&name, detail), None);
    }
    let outcome = async {
        let scratch = ScratchSandbox::new(launcher)?;
        let spec = Spec { mounts: program.mounts.clone(), ..scratch.spec()? };
        scratch.run(spec, &[&program.inside.to_string_lossy(), "--version"]).await
    };
    let replace = format!("{install}, and keep this one off PATH");
    let said = match outcome.await.map_err(|error: Error| error.to_string()).flatten() {
        Ok(said) => said,
        Err(problem) => {
            let detail = format!("{place} does not run in a sandbox: {problem}");
            return (warning(&name, detail, replace), None);
        }
    };
    let check = match version(&said) {
        Some(found) if found != tested => warning(
            &name,
            format!("{found} at {place}, where {tested} is the tested version"),
            format!("if it misbehaves, {replace}"),
        ),
        Some(_) if program.lacks_ripgrep => warning(
            &name,
            format!("{tested} at {place}, without `rg` for its glob and grep tools"),
            "install ripgrep",
        ),
        Some(_) => ok(&name, format!("{tested}, the tested version, at {place}")),
        None => {
            warning(&name, format!("{place} gives {} as its version", text::sample(&said)), replace)
        }
    };
    (check, version(&said).map(String::from))
}

fn version(said: &str) -> Option<&str> {
    let mut words = said.split_whitespace().map(|word| word.trim_start_matches('v'));
    words.find(|word| {
        word.len() <= 64 && word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.')
    })
}
