//! Checks the mounts that a session asks for.

use std::path::{Path, PathBuf};

use cavvy_sandbox::{Access, Mount, OWN};

use super::bounds::Bounds;
use super::view::{Route, View};
use crate::request::options::Options;
use crate::request::refusal::{Reason, Refusal};
use crate::text::sample;

const MAX_MOUNTS: usize = 64;
const MAX_GIT_FILE: u64 = 4096;
/// The sandbox has its own of these. Of the first, no part can be replaced either.
const KERNELS: [&str; 4] = ["/proc", "/sys", "/dev", OWN];
const PRIVATE: [&str; 3] = ["/tmp", "/var/tmp", "/etc"];

#[derive(Default)]
pub(super) struct Asked {
    pub mounts: Vec<Mount>,
    /// The links on the ways to them.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Those that were to be read-only, and lie in a workdir that is not.
    pub in_vain: Vec<PathBuf>,
}

pub(super) fn check(
    options: &Options,
    workdir: &Mount,
    bounds: Bounds<'_>,
) -> Result<Asked, Refusal> {
    if options.mounts.len() > MAX_MOUNTS {
        return Err(Refusal::invalid(format!("a session may have {MAX_MOUNTS} mounts")));
    }
    let (mut asked, mut view) = (Asked::default(), View::new(bounds.written));
    for text in &options.mounts {
        let (path, access) = parse(text);
        let refused = |reason, why: &str| {
            Refusal::new(reason, format!("cannot mount {}: {why}", sample(text)))
        };
        let invalid = |why| refused(Reason::InvalidRequest, why);
        if !path.is_absolute() {
            return Err(invalid("the path must be absolute, or begin with ~"));
        }
        let route = view.route(&path).ok_or_else(|| {
            invalid(
                "it does not exist, or cannot be reached; write PATH, PATH:ro or PATH:rw, or drop \
                 a session's mounts with --reset mounts",
            )
        })?;
        // The ceiling was checked with the other options, but a link may have changed since.
        if !bounds.host.allows_mount(&route.end) {
            let why = "this host does not allow it; see `mounts` under [host]";
            return Err(refused(Reason::HostForbids, why));
        }
        let hides = !options.hide.is_empty()
            || options.deny_rules.iter().any(|rule| rule.to_lowercase().contains("read("));
        if let Some(why) = objection(&route, workdir, hides, bounds) {
            return Err(invalid(why));
        }
        if access == Access::Writable
            && let Some(why) = objection_to_writing(&route.end, workdir, &mut view, bounds)
        {
            return Err(invalid(why));
        }
        asked.links.extend(route.links);
        if route.end.starts_with(&workdir.source) && workdir.source.parent().is_some() {
            asked.in_vain.extend((workdir.access == Access::Writable).then_some(route.end));
        } else if access == Access::Writable || !bounds.is_always_shown(&route.end) {
            asked.mounts.retain(|earlier| earlier.source != route.end);
            asked.mounts.push(Mount { access, ..Mount::read_only(&route.end, &route.end) });
        }
    }
    Ok(asked)
}

/// The canonical path that a mount's text names. It may block.
pub fn mounted_path(text: &str) -> Option<PathBuf> {
    parse(text).0.canonicalize().ok()
}

fn parse(text: &str) -> (PathBuf, Access) {
    let (path, access) = match text.strip_suffix(":rw") {
        Some(path) => (path, Access::Writable),
        None => (text.strip_suffix(":ro").unwrap_or(text), Access::ReadOnly),
    };
    (crate::home::expand(path.as_ref()), access)
}

fn objection(
    route: &Route,
    workdir: &Mount,
    hides: bool,
    bounds: Bounds<'_>,
) -> Option<&'static str> {
    let path = &route.end;
    let shared_memory = path.parent().is_some_and(|parent| parent.starts_with("/dev/shm"));
    let forked = workdir.source != workdir.target;
    let objections = [
        (route.planted, "it leads through a link that an agent may have made; name the real path"),
        (
            (KERNELS.iter().any(|own| path.starts_with(own)) && !shared_memory)
                || PRIVATE.iter().any(|own| Path::new(own).starts_with(path)),
            "the sandbox needs that path for itself; name the files or folders that are needed",
        ),
        (
            !route.found.is_dir() && !route.found.is_file(),
            "only files and folders can be mounted; for a service, use --forward-in",
        ),
        (bounds.is_hidden(path), "it is part of the daemon's own state or configuration"),
        (
            forked && path.starts_with(&workdir.target),
            "this fork sees its own workdir at that path; drop it with --reset mounts",
        ),
        (
            forked && hides && workdir.source.starts_with(path),
            "it would show this fork's hidden files at another path; name a folder beside the workdir",
        ),
    ];
    objections.into_iter().find_map(|(found, why)| found.then_some(why))
}

fn objection_to_writing(
    path: &Path,
    workdir: &Mount,
    view: &mut View<'_>,
    bounds: Bounds<'_>,
) -> Option<&'static str> {
    let overlaps = |other: &PathBuf| other.starts_with(path) || path.starts_with(other);
    let objections = [
        (
            bounds.holds_a_home(path),
            "the agent could change your whole home folder; name a folder in it, or leave out :rw",
        ),
        (
            bounds.is_always_shown(path) && path.components().count() <= 3,
            "the agent could change the system's programs; name a folder of your own",
        ),
        (
            overlaps(&workdir.source),
            "it is in the workdir or holds it, and only --permissions says what can be written there",
        ),
        (
            path.iter().any(|name| name == ".git")
                || git_folders(&workdir.source, view).iter().any(overlaps),
            "the agent could change git's hooks and configuration; for commits, use --git write",
        ),
        (
            bounds.hidden.iter().any(overlaps),
            "it holds the daemon's own state or configuration; name a folder beside that, or leave out :rw",
        ),
    ];
    objections.into_iter().find_map(|(found, why)| found.then_some(why))
}

/// Where the repositories around a workdir keep their data.
fn git_folders(workdir: &Path, view: &mut View<'_>) -> Vec<PathBuf> {
    let mut folders = Vec::new();
    for top in workdir.ancestors() {
        let Ok(dot_git) = top.join(".git").canonicalize() else { continue };
        let mut named = |file: &Path, from: &Path| {
            let text = view.text(file, MAX_GIT_FILE)?;
            from.join(text.trim_start_matches("gitdir:").trim()).canonicalize().ok()
        };
        let own = named(&dot_git, top).unwrap_or(dot_git);
        folders.extend(named(&own.join("commondir"), &own));
        folders.push(own);
    }
    folders
}
