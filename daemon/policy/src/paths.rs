//! The globs of a policy's `paths`.

use std::path::Path;

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

/// The compiled globs of a policy or a deny rule.
///
/// As in `.gitignore`, a glob without an inner slash matches at any depth, and a folder stands for
/// all that is in it. One slash at the start means the workdir or the root, and two mean the root.
#[derive(Debug)]
pub(crate) struct PathGlobs {
    pub globs: Vec<String>,
    pub(crate) spares_workdir: bool,
    /// For a path as the subject has it, which is relative if it is in the workdir.
    given: GlobSet,
    from_root: GlobSet,
}

impl PathGlobs {
    /// The globs have been through [`cavvy_files::patterns::expand`].
    pub(crate) fn new(globs: &[String]) -> Result<Self, String> {
        let (mut given, mut from_root) = (Vec::new(), Vec::new());
        for glob in globs {
            let glob = glob.trim_end_matches('/');
            match glob.strip_prefix('/') {
                Some(path) if path.starts_with('/') => from_root.push(path.to_owned()),
                Some(path) => {
                    given.push(path.to_owned());
                    // `/tmp/*` is not meant to cover a workdir that happens to be in /tmp.
                    let is_deep = path.split('/').nth(1).is_some_and(|name| !name.contains('*'));
                    if is_deep { &mut from_root } else { &mut given }.push(glob.to_owned());
                }
                None if glob == "." => given.push("[!/]*".into()),
                None if glob.contains('/') => given.push(glob.trim_start_matches("./").into()),
                None => given.push(format!("**/{glob}")),
            }
        }
        Ok(Self {
            globs: globs.to_vec(),
            spares_workdir: false,
            given: compile(given)?,
            from_root: compile(from_root)?,
        })
    }

    pub(crate) fn has(&self, path: &str, workdir: &Path) -> bool {
        let is_spared = self.spares_workdir && !path.starts_with('/') && !path.starts_with("../");
        !is_spared && (self.given.is_match(path) || self.from_root.is_match(workdir.join(path)))
    }
}

fn compile(globs: Vec<String>) -> Result<GlobSet, String> {
    let mut set = GlobSetBuilder::new();
    for glob in globs {
        for form in [&glob, &format!("{glob}/**")] {
            let built = GlobBuilder::new(form).literal_separator(true).build();
            let shown = glob.trim_start_matches("**/");
            set.add(built.map_err(|error| format!("{}; correct {shown:?}", error.kind()))?);
        }
    }
    set.build().map_err(|error| format!("{}; use fewer patterns", error.kind()))
}
