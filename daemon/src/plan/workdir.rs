//! Decides whether a folder may be a workdir.

use std::path::{Component, Path};
use std::sync::Arc;

use cavvy_sandbox::OWN;

use crate::config::Loaded;
use crate::journal::Record;
use crate::request::{Caller, Permissions, Reason, Refusal, RepoUrl, WorkdirPath};
use crate::text::sample;

/// The sandbox mounts its own file systems at these paths.
const RESERVED: [&str; 4] = ["/proc", "/sys", "/dev", OWN];

/// The canonical path of an existing folder. It may block.
pub fn resolve(path: &str, config: &Loaded) -> Result<WorkdirPath, Refusal> {
    if !Path::new(path).is_absolute() {
        return Err(Refusal::invalid(format!(
            "the workdir must be an absolute path, and is {}",
            sample(path)
        )));
    }
    let missing = |why: String| {
        let message =
            format!("cannot use {} as the workdir: {why}; name a folder that exists", sample(path));
        Refusal::new(Reason::WorkdirNotFound, message)
    };
    let real = config.host.resolve_workdir(path)?.map_err(|error| missing(error.to_string()))?;
    if !real.is_dir() {
        return Err(missing("it is not a folder".into()));
    }
    WorkdirPath::from_canonical(real)
        .ok_or_else(|| refused(path, "its path is not UTF-8; rename it"))
}

/// [`resolve`], off the async threads.
pub async fn find(path: String, config: Arc<Loaded>) -> Result<WorkdirPath, Refusal> {
    crate::blocking::blocking(move || resolve(&path, &config)).await
}

/// Refuses a folder that this caller may not use, though the daemon's owner could.
pub async fn admit(config: Arc<Loaded>, caller: &Caller, path: &str) -> Result<(), Refusal> {
    let path = path.to_owned();
    if !config.host.binds(caller) {
        return Ok(());
    }
    crate::blocking::blocking(move || config.host.check_named_workdir(&path)).await
}

/// Checks a stored workdir anew, since the host may have changed. It may block.
pub fn check(
    workdir: &WorkdirPath,
    permissions: Permissions,
    config: &Loaded,
) -> Result<(), Refusal> {
    config.host.check_workdir(workdir)?;
    let path = Path::new(&**workdir);
    let too_wide = path == Path::new("/")
        || crate::home::real_paths().iter().any(|home| home.starts_with(path));
    let why = if resolve(workdir, config)? != *workdir {
        "a link has taken its place; resume with -C to go on elsewhere"
    } else if is_reserved(path) {
        "the sandbox needs that path for itself; use a project's folder"
    } else if crate::dir_tree::any_holds(&config.hidden, path) {
        "it is part of the daemon's own state or configuration; use a project's folder"
    } else if too_wide && permissions != Permissions::ReadOnly {
        "the agent could change your whole home folder; use a project's folder, or --permissions read-only"
    } else {
        return Ok(());
    };
    Err(refused(workdir, why))
}

/// Whether a session's workdir is the daemon's copy of an upload or of a repository.
pub fn is_copy(config: &Loaded, record: &Record) -> bool {
    config.host.upload(&record.id).is_some_and(|it| it.as_os_str() == &record.workdir[..])
}

/// Where a session's workdir was cloned from. A fork and a sub-agent have the option, and no clone of
/// their own.
pub fn origin(config: &Loaded, record: &Record) -> Option<RepoUrl> {
    record.options.repo.as_ref().filter(|_| is_copy(config, record))?.parse().ok()
}

/// Whether a workdir can be mounted at this path without covering something that a sandbox needs.
pub fn can_mount_at(first_path: &str) -> bool {
    let path = Path::new(first_path);
    let plain = path.is_absolute()
        && path.components().skip(1).all(|part| matches!(part, Component::Normal(_)));
    let system = path.starts_with("/etc")
        || (cavvy_sandbox::is_system_path(path)
            && !(path.starts_with("/usr/src") && path.is_dir()));
    plain
        && path.parent().is_some()
        && !system
        && !is_reserved(path)
        && !first_path.contains('\0')
        && first_path.len() < 4096
}

fn is_reserved(path: &Path) -> bool {
    let shared_memory =
        path.strip_prefix("/dev/shm").is_ok_and(|rest| !rest.as_os_str().is_empty());
    RESERVED.iter().any(|reserved| path.starts_with(reserved)) && !shared_memory
}

fn refused(path: &str, why: &str) -> Refusal {
    let message = format!("cannot use {} as the workdir: {why}", sample(path));
    Refusal::new(Reason::WorkdirRefused, message)
}
