//! Decides which restored files keep their own time.
//!
//! A source file gets the current time, so that builds see it as changed. Build output must not, or it would seem
//! newer than sources that it was not made from.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::place::Ground;
use crate::Scope;
use crate::areas::Areas;

/// How ELF files, static libraries, Java classes and WebAssembly modules begin.
const COMPILED: [&[u8; 4]; 4] = [b"\x7fELF", b"!<ar", b"\xca\xfe\xba\xbe", b"\0asm"];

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

pub fn is_compiled(file: &File) -> bool {
    let mut start = [0; 4];
    file.read_exact_at(&mut start, 0).is_ok() && COMPILED.contains(&&start)
}
