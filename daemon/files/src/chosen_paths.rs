//! The files and folders to which a diff or an apply is limited.

use std::collections::{BTreeSet, HashSet};

use cavvy_beneath::paths::{as_path, prefixes};

use crate::Error;
use crate::recorder::rescue_name;

const MAX_PATHS: usize = 10_000;
const MAX_PATH_BYTES: usize = 4096;

/// Paths from a workdir, each of which stands for all that is beneath it too. With none, everything is chosen.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ChosenPaths(BTreeSet<Vec<u8>>);

impl ChosenPaths {
    /// `.` is the workdir itself.
    pub fn new(paths: &[Vec<u8>]) -> Result<ChosenPaths, Error> {
        if paths.len() > MAX_PATHS {
            return Err(Error::BadPaths(format!(
                "at most {MAX_PATHS} paths can be given; name their folders"
            )));
        }
        let normal = |path: &Vec<u8>| {
            let names =
                path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
            let names: Vec<_> = names.collect();
            let is_relative = path.first().is_some_and(|first| *first != b'/');
            if is_relative && path.len() <= MAX_PATH_BYTES && !names.contains(&&b".."[..]) {
                return Ok(names.join(&b'/'));
            }
            let path = as_path(&path[..path.len().min(200)]);
            Err(Error::BadPaths(format!(
                "{path:?} is not a path from the workdir, such as src/main.rs"
            )))
        };
        let paths: BTreeSet<_> = paths.iter().map(normal).collect::<Result<_, _>>()?;
        Ok(if paths.contains(&b""[..]) { ChosenPaths::default() } else { ChosenPaths(paths) })
    }

    pub fn is_everything(&self) -> bool {
        self.0.is_empty()
    }

    pub fn contains(&self, path: &[u8]) -> bool {
        self.is_everything() || prefixes(path).any(|it| self.0.contains(it))
    }

    /// Refuses a chosen path that has none of the `changed` ones.
    pub fn check<'a>(&self, changed: impl IntoIterator<Item = &'a [u8]>) -> Result<(), Error> {
        let found: HashSet<_> =
            changed.into_iter().flat_map(prefixes).filter(|it| self.0.contains(*it)).collect();
        let Some(path) = self.0.iter().find(|path| !found.contains(&path[..])) else {
            return Ok(());
        };
        Err(Error::BadPaths(format!(
            "nothing was touched, because {:?} has no change; `cavvy diff --stat` lists the changes",
            as_path(&path[..path.len().min(200)])
        )))
    }

    /// Gives the conflict of a path if one of the `created` files is the user's version of it, which a rebase has
    /// put beside it, and is not chosen.
    pub fn unresolved(&self, created: &[&[u8]]) -> impl Fn(&[u8]) -> Option<&'static str> + use<> {
        // Each is known by the name that the first such file would have.
        let first = |path: &[u8]| {
            let digits = path.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
            let stem = &path[..path.len() - digits];
            (digits > 0 && stem.ends_with(b".outside-")).then(|| [stem, b"1"].concat())
        };
        let unchosen = created.iter().copied().filter(|path| !self.contains(path));
        let beside: HashSet<_> = unchosen.filter_map(first).collect();
        move |path| {
            (!beside.is_empty() && beside.contains(&rescue_name(path, 0)))
                .then_some("The session still has your version beside it, from a rebase.")
        }
    }

    /// Adds the other path of each rename that has one chosen, since half of a rename would lose or double a file.
    pub fn with_renames<'a>(
        &self,
        renames: impl IntoIterator<Item = [&'a [u8]; 2]>,
    ) -> ChosenPaths {
        let is_chosen =
            |both: &[&[u8]; 2]| !self.is_everything() && both.iter().any(|it| self.contains(it));
        let more = renames.into_iter().filter(is_chosen).flatten().map(<[u8]>::to_vec);
        ChosenPaths(self.0.iter().cloned().chain(more).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_chooses_what_is_beneath_it_and_must_stay_in_the_workdir() {
        let chosen = |path: &str| ChosenPaths::new(&[path.into()]);
        let has = ["src", "src/a/b", "src2", "lib/src"]
            .map(|it| chosen("./src/").unwrap().contains(it.as_bytes()));
        assert_eq!(has, [true, true, false, false]);
        assert!(chosen(".").unwrap().is_everything() && chosen(&"a".repeat(4096)).is_ok());
        for path in ["", "/etc", "../a", "a/../b", &"a".repeat(4097)] {
            assert!(chosen(path).is_err(), "{path}");
        }
        let many =
            [10_000, 10_001].map(|count| ChosenPaths::new(&vec![b"a".to_vec(); count]).is_ok());
        assert_eq!(many, [true, false]);
    }
}
