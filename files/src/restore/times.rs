//! Decides which restored files keep their own time.
//!
//! A source file gets the current time, so that builds see it as changed. Build output must not, or it would seem
//! newer than sources that it was not made from.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use super::place::{Ground, ancestors};
use crate::Scope;
use crate::class::Classifier;
use crate::rules::Rules;

/// How ELF files, static libraries, Java classes and WebAssembly modules begin.
const COMPILED: [&[u8; 4]; 4] = [b"\x7fELF", b"!<ar", b"\xca\xfe\xba\xbe", b"\0asm"];

/// The ignore rules of a folder, which are read as they are needed.
pub struct Ignores<'a> {
    ground: &'a Ground,
    rules: Rules,
    classifier: Classifier,
    learnt: HashSet<Vec<u8>>,
}

impl<'a> Ignores<'a> {
    pub fn of(ground: &'a Ground) -> Self {
        let rules = Rules::above(ground.path(), Scope::Default);
        Self { ground, rules, classifier: Classifier::new(ground.path()), learnt: HashSet::new() }
    }

    pub fn has_file(&mut self, path: &[u8]) -> bool {
        for folder in [&b""[..]].into_iter().chain(ancestors(path)) {
            if self.learnt.insert(folder.to_vec())
                && let Ok(open) = self.ground.folder(folder)
            {
                self.rules.learn_from(open.as_fd(), folder);
            }
        }
        // A stage has no path at which to find the index.
        self.rules.ignores_file(path)
            && (self.ground.is_overlay() || !self.classifier.is_tracked(&self.rules, path, path))
    }
}

pub fn is_compiled(file: &File) -> bool {
    let mut start = [0; 4];
    file.read_exact_at(&mut start, 0).is_ok() && COMPILED.contains(&&start)
}
