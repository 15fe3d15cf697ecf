//! What differs on the command line when the daemon is on another machine.

use std::path::Path;

use crate::args::{Command, SettingArgs};
use crate::exit::Failure;

/// Refuses paths that would be completed with this machine's current folder.
pub(super) fn check_paths(command: &Command) -> Result<(), Failure> {
    match command {
        Command::Run(run) => settings(&run.turn.settings, run.session.as_deref()),
        Command::Exec(exec) => settings(&exec.turn.settings, exec.session.as_deref()),
        Command::Shell(shell) => settings(&shell.turn.settings, shell.session.as_deref()),
        Command::Chat(chat) => settings(&chat.settings, chat.session.as_deref()),
        Command::Acp(acp) => settings(&acp.settings, None),
        Command::Codex(it) | Command::Claude(it) | Command::Opencode(it) => {
            settings(&it.settings, it.session.as_deref().or(it.latest.then_some("")))
        }
        Command::Resume(resume) => {
            settings(&resume.turn.settings, Some(resume.first.as_deref().unwrap_or_default()))
        }
        Command::Import { workdir, .. } => absolute(workdir.as_deref(), "-C"),
        Command::Watch(watch) => {
            watch.paths.iter().try_for_each(|it| absolute(Some(it), "each path"))
        }
        _ => Ok(()),
    }
}

fn settings(settings: &SettingArgs, session: Option<&str>) -> Result<(), Failure> {
    if !settings.fleet.upload
        && settings.repo.is_none()
        && (session.is_none() || settings.workdir.is_some())
    {
        let or_upload = |_| {
            Failure::invalid(
                "with a server, give -C as an absolute path on its machine; a hub also takes \
                 --upload for a folder of this one, and --repo clones a repository there",
            )
        };
        absolute(settings.workdir.as_deref(), "-C").map_err(or_upload)?;
    }
    // The daemon expands `~`.
    let mut mounts = settings.sandbox.mount.iter().filter(|mount| !mount.starts_with('~'));
    mounts.try_for_each(|mount| absolute(Some(mount.as_ref()), "--mount"))
}

fn absolute(path: Option<&Path>, what: &str) -> Result<(), Failure> {
    path.filter(|path| path.is_absolute()).map(drop).ok_or_else(|| {
        Failure::invalid(format!("with a server, give {what} as an absolute path on its machine"))
    })
}
