//! Works out which parts of the host the programs on a PATH need.
//!
//! A PATH and its variables are the user's word. So are the links and scripts that they lead to,
//! except in a folder that an agent has been given.

mod python;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cavvy_files::{Cover, SecretFormat};

use super::bounds::Bounds;
use super::known::{self, Below, Cache};
use super::scripts;
use super::view::{Route, Stamps, View};

const MAX_PATH_ENTRIES: usize = 256;
/// Each is a mount.
const MAX_SHOWN: usize = 512;
const MAX_SCRIPT_HEAD: u64 = 8192;
const MAX_SETTINGS: u64 = 64 << 10;
/// Past the size of any file that is judged by its contents.
const MAX_SCREENED: u64 = 2 << 20;
/// How many programs may start one another in a row.
const MAX_CHAIN: usize = 8;

/// All that a survey depends on, beside the host's files.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Question {
    pub path: String,
    /// Only the toolchains' variables.
    pub env: BTreeMap<String, String>,
    /// The virtual environments in the workdir.
    pub environments: Vec<PathBuf>,
}

/// Every path of the host in it is canonical.
#[derive(Default)]
pub(super) struct Survey {
    pub shown: BTreeSet<PathBuf>,
    pub links: BTreeMap<PathBuf, PathBuf>,
    pub covers: BTreeMap<PathBuf, String>,
    /// By their path inside.
    pub files: Vec<(PathBuf, String)>,
    pub env: BTreeMap<&'static str, String>,
    pub certificates: Vec<(&'static str, PathBuf)>,
    /// Each with the user's own, if there is one that may be shown.
    pub caches: Vec<(&'static Cache, Option<PathBuf>)>,
    pub cargo_home: Option<PathBuf>,
    /// What was left out, and why.
    pub left_out: BTreeMap<PathBuf, Why>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Why {
    Ceiling,
    Planted,
    TooMany,
    Crowded,
}

pub(super) fn survey(question: &Question, bounds: Bounds<'_>) -> (Survey, Option<Stamps>) {
    let mut surveyor = Surveyor {
        question,
        bounds,
        view: View::new(bounds.written),
        found: Survey::default(),
        visited: BTreeSet::new(),
        screened: BTreeSet::new(),
        environments: question.environments.clone(),
        chain: 0,
    };
    surveyor.run();
    (surveyor.found, surveyor.view.finish())
}

struct Surveyor<'a> {
    question: &'a Question,
    bounds: Bounds<'a>,
    view: View<'a>,
    found: Survey,
    /// The folders of programs, and the programs, that have been dealt with.
    visited: BTreeSet<PathBuf>,
    screened: BTreeSet<PathBuf>,
    /// Virtual environments that an agent may have changed.
    environments: Vec<PathBuf>,
    chain: usize,
}

impl Surveyor<'_> {
    fn run(&mut self) {
        let Question { path, env, .. } = self.question;
        let named = known::INSTALLATIONS.iter().filter_map(|name| env.get(*name));
        let entries = std::env::split_paths(path).take(MAX_PATH_ENTRIES);
        let entries = entries.chain(named.map(|root| Path::new(root).join("bin")));
        let folders: Vec<_> = entries
            .filter(|entry| entry.is_absolute() && !is_on_windows(entry))
            .filter_map(|entry| self.enter(&entry).filter(|route| route.found.is_dir()))
            .collect();
        let listings: Vec<_> = folders.iter().map(|route| self.view.list(&route.end)).collect();
        let has = |name: &str| listings.iter().any(|names| names.contains_key(OsStr::new(name)));

        for manager in &known::MANAGERS {
            let Some(root) = self.place(manager.variable, manager.default) else { continue };
            let Some(route) = self.reach(&root).filter(|route| route.found.is_dir()) else {
                continue;
            };
            let entered = folders.iter().any(|folder| folder.end.starts_with(&route.end));
            if (entered || has(manager.program)) && self.whole(&route.end) {
                self.found.env.insert(manager.variable, text(&root));
                self.found.links.extend(route.links);
            }
        }
        for route in folders {
            if self.programs(&route.end, true) {
                self.found.links.extend(route.links);
            }
        }
        for environment in std::mem::take(&mut self.environments) {
            self.base_interpreter(&environment);
        }
        for cache in known::CACHES.iter().filter(|cache| cache.programs.iter().any(|p| has(p))) {
            self.cache(cache);
        }
        self.settings();
        self.certificates();
    }

    /// Follows an entry of the PATH. One beyond the ceiling is left out whether or not it exists.
    fn enter(&mut self, entry: &Path) -> Option<Route> {
        let is_system = self.bounds.is_always_shown(entry) && entry.iter().all(|name| name != "..");
        let is_in_a_workdir = || {
            self.bounds.written.around(entry).is_some()
                && entry.canonicalize().is_ok_and(|real| real == entry)
        };
        if is_system || self.bounds.host.reaches_mount(entry) || is_in_a_workdir() {
            return self.reach(entry);
        }
        self.found.left_out.insert(entry.into(), Why::Ceiling);
        None
    }

    /// Follows a path, unless an agent may have chosen where it leads.
    fn reach(&mut self, path: &Path) -> Option<Route> {
        let route = self.view.route(path)?;
        if route.planted && !self.bounds.is_always_shown(&route.end) {
            self.found.left_out.insert(path.into(), Why::Planted);
            return None;
        }
        Some(route)
    }

    fn place(&self, variable: &str, default: Below) -> Option<PathBuf> {
        let absolute = |name: &str| {
            self.question.env.get(name).map(PathBuf::from).filter(|path| path.is_absolute())
        };
        let (base, in_home, rest) = match default {
            Below::Home(rest) => (None, "", rest),
            Below::Data(rest) => (absolute("XDG_DATA_HOME"), ".local/share", rest),
            Below::Cache(rest) => (absolute("XDG_CACHE_HOME"), ".cache", rest),
            Below::Config(rest) => (absolute("XDG_CONFIG_HOME"), ".config", rest),
            Below::Go(rest) => {
                (absolute("GOPATH").and_then(|all| std::env::split_paths(&all).next()), "go", rest)
            }
        };
        let home = || absolute("HOME").or_else(|| self.bounds.homes.first().cloned());
        absolute(variable)
            .or_else(|| Some(base.or_else(|| Some(home()?.join(in_home)))?.join(rest)))
    }

    fn is_shown(&self, path: &Path) -> bool {
        self.bounds.is_always_shown(path)
            || path.ancestors().any(|folder| self.found.shown.contains(folder))
    }

    fn is_allowed(&mut self, path: &Path) -> bool {
        let allowed = self.bounds.host.allows_mount(path);
        if !allowed {
            self.found.left_out.insert(path.into(), Why::Ceiling);
        }
        allowed
    }

    /// Says whether the path is visible afterwards.
    fn show(&mut self, path: &Path) -> bool {
        if self.is_shown(path) {
            return true;
        }
        if self.bounds.is_closed(path) || !self.is_allowed(path) {
            return false;
        }
        if self.found.shown.len() >= MAX_SHOWN {
            self.found.left_out.insert(path.into(), Why::TooMany);
            return false;
        }
        self.found.shown.insert(path.into())
    }

    /// Shows a folder without its credentials.
    fn whole(&mut self, folder: &Path) -> bool {
        let shown = self.show(folder);
        if shown && !self.bounds.is_always_shown(folder) {
            self.screen(folder);
        }
        shown
    }

    fn screen(&mut self, folder: &Path) {
        if !self.screened.insert(folder.into()) {
            return;
        }
        // uv's folder of Pythons is itself a shelf.
        if self
            .view
            .list(folder)
            .keys()
            .any(|name| name.as_encoded_bytes().starts_with(b"cpython-"))
        {
            self.shelf(folder, 0);
        }
        for (name, kind) in self.view.list(folder).iter() {
            let path = folder.join(name);
            let among = |names: &[&str]| kind.is_dir() && names.iter().any(|known| name == *known);
            if let Some((_, content)) = known::PRIVATE.iter().find(|(known, _)| name == *known) {
                self.found.covers.extend((!kind.is_symlink()).then(|| (path, (*content).into())));
            } else if kind.is_file() {
                self.screen_file(folder, name);
            } else if among(&known::SETTINGS) {
                self.screen(&path);
            } else if among(&known::SHELVES) {
                self.shelf(&path, 1);
            }
        }
    }

    /// Covers a file that would be hidden in a workdir too, such as an `activate` that sets a key.
    fn screen_file(&mut self, folder: &Path, name: &OsStr) {
        let form = SecretFormat::of(folder, name.as_encoded_bytes()).filter(|form| form.is_named());
        let path = folder.join(name);
        let Some((form, text)) =
            form.and_then(|it| Some((it, self.view.text(&path, MAX_SCREENED)?)))
        else {
            return;
        };
        match form.cover(text.len() as u64, || Some(text.into())) {
            Some(Cover::Masked(text)) => _ = self.found.covers.entry(path).or_insert(text),
            Some(Cover::Unreadable) => _ = self.found.covers.insert(path, String::new()),
            None => {}
        }
    }

    /// Deals with the installations in a folder, which may be sorted into `levels` more.
    fn shelf(&mut self, shelf: &Path, levels: u8) {
        if self.view.is_crowded(shelf) {
            self.found.covers.insert(shelf.into(), String::new());
            self.found.left_out.insert(shelf.into(), Why::Crowded);
        }
        for (name, kind) in self.view.list(shelf).iter() {
            let path = shelf.join(name);
            if kind.is_symlink() {
                // Managers adopt an installation elsewhere by a link.
                if let Some(route) = self.reach(&path.join("bin"))
                    && self.programs(&route.end, false)
                {
                    self.found.links.extend(route.links);
                }
            } else if kind.is_dir() {
                self.screen(&path);
                if levels > 0 && !self.view.has(&path, "bin") {
                    self.shelf(&path, levels - 1);
                }
            }
        }
    }

    /// Shows a folder of programs and the installation that it is part of. Of one that is not
    /// itself on the PATH, no program is followed further.
    fn programs(&mut self, folder: &Path, on_path: bool) -> bool {
        let system = self.bounds.is_always_shown(folder);
        if self.bounds.is_closed(folder) && !system {
            return false;
        }
        let local = |root: &&Path| root.parent() == Some(Path::new("/usr/local"));
        if let Some(root) = folder.parent().filter(local).filter(|_| system) {
            self.screen(root);
        }
        let complete = system || self.installation(folder);
        if !self.whole(folder) {
            return false;
        }
        if on_path && self.visited.insert(folder.into()) {
            for (name, kind) in self.view.list(folder).iter() {
                let path = folder.join(name);
                // Most links of a system or an installation stay in it, and need no closer look.
                let leaves = || path.canonicalize().is_ok_and(|real| !self.is_shown(&real));
                if if complete { kind.is_symlink() && leaves() } else { !kind.is_dir() } {
                    self.program(&path);
                }
            }
        }
        true
    }

    /// Shows what lies around a folder of programs, and says whether that is all of a toolchain.
    fn installation(&mut self, programs: &Path) -> bool {
        let modules = programs.ancestors().filter(|above| above.ends_with("node_modules")).last();
        if let Some(modules) = modules {
            return self.whole(modules);
        }
        let planted = self.bounds.written.around(programs).is_some();
        let in_opt = programs.ancestors().find(|above| above.parent() == Some(Path::new("/opt")));
        let named = known::PROGRAM_FOLDERS.iter().any(|name| programs.ends_with(name));
        let Some(root) = programs.parent().filter(|_| named) else {
            return in_opt.is_some_and(|root| !planted && self.whole(root));
        };
        if self.bounds.holds_a_home(root) {
            return false;
        }
        let is_environment = self.view.has(root, "pyvenv.cfg");
        if is_environment && planted {
            self.environments.push(root.into());
        }
        let mut marks = known::MARKS.iter();
        let marked = marks.any(|mark| mark.iter().all(|path| self.view.has(root, path)));
        let all = if marked { Some(root) } else { in_opt };
        if all.is_some_and(|all| !planted && self.whole(all)) {
            self.whole(root);
            if is_environment {
                self.interpreters(root).iter().for_each(|path| self.program(path));
            }
            return true;
        }
        for part in known::PARTS {
            if self.view.has(root, part)
                && let Some(route) = self.reach(&root.join(part))
                && self.whole(&route.end)
            {
                self.found.links.extend(route.links);
            }
        }
        false
    }

    /// Shows a program, wherever its links lead, and the one that it starts if it is a script.
    fn program(&mut self, path: &Path) {
        let executable = |route: &Route| route.found.is_file() && route.found.mode() & 0o111 != 0;
        let Some(route) = self.view.route(path).filter(|route| !route.planted && executable(route))
        else {
            return;
        };
        let (real, folder) = (&route.end, route.end.parent().unwrap_or(&route.end));
        if self.bounds.is_always_shown(real) {
            return self.found.links.extend(route.links);
        }
        if self.chain < MAX_CHAIN && self.visited.insert(real.clone()) {
            self.chain += 1;
            if !self.bounds.is_closed(folder) {
                self.installation(folder);
            }
            if self.show(real) {
                self.script(real);
            }
            self.chain -= 1;
        }
        if self.is_shown(real) {
            self.found.links.extend(route.links);
        }
    }

    fn script(&mut self, path: &Path) {
        let Some(head) = self.view.text(path, MAX_SCRIPT_HEAD) else { return };
        if scripts::holds_a_secret(path, &head) {
            self.found.covers.insert(path.into(), String::new());
        } else if self.bounds.written.around(path).is_none() {
            scripts::started(&head).for_each(|program| self.program(program));
        }
    }
}

/// WSL adds the folders of Windows to the PATH. They are slow to read, and of no use here.
fn is_on_windows(entry: &Path) -> bool {
    entry.strip_prefix("/mnt").is_ok_and(|rest| {
        rest.iter().next().is_some_and(|drive| drive.len() == 1)
            && Path::new("/proc/sys/fs/binfmt_misc/WSLInterop").exists()
    })
}

pub(super) fn text(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}
