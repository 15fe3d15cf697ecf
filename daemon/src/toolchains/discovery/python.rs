//! Finds the Python that a virtual environment was made from.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::{Discoverer, MAX_SETTINGS};

impl Discoverer<'_> {
    /// The paths by which a virtual environment finds the Python that it was made from.
    pub(super) fn interpreters(&mut self, environment: &Path) -> Vec<PathBuf> {
        let settings = self.reader.text(&environment.join("pyvenv.cfg"), MAX_SETTINGS);
        let mut pairs =
            settings.iter().flat_map(|text| text.lines()).filter_map(|line| line.split_once('='));
        let home =
            pairs.find(|(key, _)| key.trim() == "home").map(|(_, home)| Path::new(home.trim()));
        let beside =
            home.into_iter().flat_map(|home| ["python3", "python"].map(|name| home.join(name)));
        beside.chain([environment.join("bin/python")]).collect()
    }

    /// An agent may have chosen where this environment points. So that can only be a Python
    /// that no agent made, and it comes without the packages that the user has installed in it.
    pub(super) fn add_base_interpreter(&mut self, environment: &Path) {
        let agent_folders = self.rules.agent_folders;
        for path in self.interpreters(environment) {
            let Some(resolved) = self.reader.resolve(&path) else { continue };
            let chosen =
                resolved.links.iter().filter(|(link, _)| agent_folders.containing(link).is_some());
            let climbs = |path: &PathBuf| path.iter().any(|name| name == "..");
            if climbs(&path) || chosen.map(|(_, target)| target).any(climbs) {
                continue;
            }
            let usable =
                resolved.found.is_file() && agent_folders.containing(&resolved.end).is_none();
            if usable && (self.is_shown(&resolved.end) || self.bare_python(&resolved.end).is_some())
            {
                self.found.links.extend(resolved.links);
            }
        }
    }

    fn bare_python(&mut self, program: &Path) -> Option<()> {
        let name = program.file_name()?.to_str()?;
        let root = program.parent().filter(|folder| folder.ends_with("bin"))?.parent()?;
        let is_python = |name: &str| name.starts_with("python") || name.starts_with("pypy");
        (is_python(name) && self.reader.text(program, 4).is_none()).then_some(())?;
        let (lib, names) = (root.join("lib"), self.reader.list(&root.join("lib")));
        let names = names.keys().filter(|name| name.to_str().is_some_and(is_python));
        let mut libraries: Vec<_> = names.map(|name| lib.join(name)).collect();
        libraries.retain(|library| self.reader.has(library, "os.py"));
        (!libraries.is_empty() && self.show(program)).then_some(())?;
        for packages in libraries.iter().map(|library| library.join("site-packages")) {
            let exists = packages.symlink_metadata().is_ok_and(|found| found.is_dir());
            if exists && !self.is_shown(&packages) {
                self.found.covers.insert(packages, String::new());
            }
        }
        if !self.rules.is_shared(root) {
            libraries = vec![lib];
            let headers =
                self.reader.list(root).get(OsStr::new("include")).is_some_and(|kind| kind.is_dir());
            libraries.extend(headers.then(|| root.join("include")));
        }
        libraries.iter().all(|folder| self.show_folder(folder)).then_some(())
    }
}
