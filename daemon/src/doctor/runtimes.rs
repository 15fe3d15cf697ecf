//! Checks each runtime's version, by running it in a sandbox.

use std::sync::Arc;

use cavvy_proto::v1::Check;
use cavvy_sandbox::{Error, OWN, Spec};
use futures_util::future::join_all;

use super::scratch::ScratchSandbox;
use super::{ok, untried, warning};
use crate::blocking::blocking;
use crate::harness::{COMMAND, Harness, ProgramSearch};
use crate::plan::programs;
use crate::request::{Caller, Refusal};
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
        _ if tested.is_empty() => format!("install it, or correct [harnesses.{}]", harness.name),
        Some(_) => format!("correct or remove `command` under [harnesses.{}]", harness.name),
        None => format!("run `cavvy install {}`", harness.name),
    };
    let prefix = format!("runtimes/{}/{tested}", harness.name);
    let is_described = harness.described.is_some();
    let (shared, harness) = (launcher.clone(), harness.clone());
    let found = blocking(move || {
        let config = shared.config.get();
        let (path, runtimes) = (config.host.search_path(path), shared.state.runtimes());
        let search = ProgramSearch { path: &path, runtimes: &runtimes, workdir: None };
        let find = |search: &ProgramSearch<'_>| search.runtime(&harness, command.as_deref());
        let mut program = programs::find(&config.host, &search, find)?;
        let rules = shared.toolchains.mount_rules(&config);
        program.mounts.extend(programs::described_mounts(&harness, rules)?);
        Ok::<_, Refusal>(program)
    });
    let program = match found.await {
        Ok(program) => program,
        Err(refusal) => {
            // The cause of an agent with a descriptor may be its Node.js or a mount.
            let cause = refusal.message.rsplit_once("; ").filter(|_| is_described);
            let (detail, remedy) = cause.unwrap_or(("not found", &install));
            return (warning(&name, detail, remedy), None);
        }
    };
    let place = program.on_host.display();
    if !sandboxed {
        let detail = format!("{place} was not run, because no sandbox can be built");
        return (untried(&name, detail), None);
    }
    let outcome = async {
        let scratch = ScratchSandbox::new(launcher)?;
        let spec = Spec { mounts: program.mounts.clone(), ..scratch.spec()? };
        // An adapter has a version of its own, and the agent is the program that it starts.
        let argv = program.others.values().next().unwrap_or(&program).argv(OWN.as_ref());
        let argv: Vec<_> = argv.iter().map(String::as_str).chain(["--version"]).collect();
        scratch.run(spec, &argv).await
    };
    let replace = format!("{install}, and keep this one off PATH");
    let said = match outcome.await.map_err(|error: Error| error.to_string()).flatten() {
        Ok(said) => said,
        // Its interpreter may be among the caller's toolchains, which only a turn has.
        Err(problem) if tested.is_empty() => {
            let detail = format!("{place} gave no version without your toolchains: {problem}");
            let remedy = "if its turns fail too, add what it needs to `mounts`";
            return (warning(&name, detail, remedy), Some("unknown".into()));
        }
        Err(problem) => {
            let detail = format!("{place} does not run in a sandbox: {problem}");
            return (warning(&name, detail, replace), None);
        }
    };
    if tested.is_empty() {
        let found = version(&said).unwrap_or("unknown");
        return (ok(&name, format!("version {found}, at {place}")), Some(found.into()));
    }
    let is_fetched = program.on_host.ancestors().any(|folder| folder.ends_with(&prefix));
    let check = match version(&said) {
        // A package need not have the version of the program in it.
        Some(found) if found != tested && is_fetched => {
            ok(&name, format!("{found}, from the tested package, at {place}"))
        }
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
    let mut words =
        said.split_whitespace().map(|word| word.trim_start_matches('v').trim_end_matches('.'));
    words.find(|word| {
        word.len() <= 64 && word.starts_with(|c: char| c.is_ascii_digit()) && word.contains('.')
    })
}
