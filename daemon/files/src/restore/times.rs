//! Decides which restored files keep their own time.
//!
//! A source file gets the current time, so that builds see it as changed. Build output must not, or it would seem
//! newer than sources that it was not made from.

use crate::Scope;
use crate::areas::Areas;
use crate::place::Ground;

/// The ignore rules of a folder.
pub struct Ignores {
    areas: Areas,
    /// A stage has no path at which to find the index.
    has_index: bool,
}

impl Ignores {
    pub fn of(ground: &Ground) -> Self {
        let roots = Vec::from_iter(ground.folder(b""));
        // The empty path guards every folder, so that the rules in generated ones are read too.
        let areas = Areas::new(ground.path(), roots, Scope::Default, [Vec::new()].into());
        Self { areas, has_index: !ground.is_overlay() }
    }

    pub fn has_file(&mut self, path: &[u8]) -> bool {
        self.areas.ignores_file(path) && !(self.has_index && self.areas.is_tracked(path))
    }
}
