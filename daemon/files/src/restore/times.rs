//! Decides which restored files keep their own time.
//!
//! A source file gets the current time, so that builds see it as changed. Build output must not, or it would seem
//! newer than sources that it was not made from.

use crate::Scope;
use crate::lazy_classifier::LazyClassifier;
use crate::place::PathResolver;

/// The ignore rules of a folder.
pub struct Ignores {
    areas: LazyClassifier,
    /// A stage has no path at which to find the index.
    has_index: bool,
}

impl Ignores {
    pub fn of(resolver: &PathResolver) -> Self {
        let roots = Vec::from_iter(resolver.folder(b""));
        // The empty path guards every folder, so that the rules in generated ones are read too.
        let areas =
            LazyClassifier::new(resolver.path(), roots, Scope::Default, [Vec::new()].into());
        Self { areas, has_index: !resolver.is_overlay() }
    }

    pub fn has_file(&mut self, path: &[u8]) -> bool {
        self.areas.ignores_file(path) && !(self.has_index && self.areas.is_tracked(path))
    }
}
