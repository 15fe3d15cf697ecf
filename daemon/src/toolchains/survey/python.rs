//! Finds the Python that a virtual environment was made from.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::{MAX_SETTINGS, Surveyor};

impl Surveyor<'_> {
    /// The paths by which a virtual environment finds the Python that it was made from.
    pub(super) fn interpreters(&mut self, environment: &Path) -> Vec<PathBuf> {
        let settings = self.view.text(&environment.join("pyvenv.cfg"), MAX_SETTINGS);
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
    pub(super) fn base_interpreter(&mut self, environment: &Path) {
        let written = self.bounds.written;
        for path in self.interpreters(environment) {
            let Some(route) = self.view.route(&path) else { continue };
            let chosen = route.links.iter().filter(|(link, _)| written.around(link).is_some());
            let climbs = |path: &PathBuf| path.iter().any(|name| name == "..");
            if climbs(&path) || chosen.map(|(_, target)| target).any(climbs) {
                continue;
            }
            let usable = route.found.is_file() && written.around(&route.end).is_none();
            if usable && (self.is_shown(&route.end) || self.bare_python(&route.end).is_some()) {
                self.found.links.extend(route.links);
            }
        }
    }

    fn bare_python(&mut self, program: &Path) -> Option<()> {
        let name = program.file_name()?.to_str()?;
        let root = program.parent().filter(|folder| folder.ends_with("bin"))?.parent()?;
        let is_python = |name: &str| name.starts_with("python") || name.starts_with("pypy");
        (is_python(name) && self.view.text(program, 4).is_none()).then_some(())?;
        let (lib, names) = (root.join("lib"), self.view.list(&root.join("lib")));
        let names = names.keys().filter(|name| name.to_str().is_some_and(is_python));
        let mut libraries: Vec<_> = names.map(|name| lib.join(name)).collect();
        libraries.retain(|library| self.view.has(library, "os.py"));
        (!libraries.is_empty() && self.show(program)).then_some(())?;
        for packages in libraries.iter().map(|library| library.join("site-packages")) {
            let exists = packages.symlink_metadata().is_ok_and(|found| found.is_dir());
            if exists && !self.is_shown(&packages) {
                self.found.covers.insert(packages, String::new());
            }
        }
        if !self.bounds.is_shared(root) {
            libraries = vec![lib];
            let headers =
                self.view.list(root).get(OsStr::new("include")).is_some_and(|kind| kind.is_dir());
            libraries.extend(headers.then(|| root.join("include")));
        }
        libraries.iter().all(|folder| self.whole(folder)).then_some(())
    }
}
