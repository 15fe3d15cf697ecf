//! Classifies paths without a scan: a folder's rules are read when something in it is first asked about.

use std::collections::{BTreeSet, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{prefixes, split};

use crate::Scope;
use crate::class::{Area, Class, Classifier};
use crate::rules::{GIT, ScopeRules, has_marker};

/// A [`Classifier`] that reads each folder's ignore rules when they are first needed.
pub struct LazyClassifier {
    /// The folders that hold the rules: a workdir, and the upper folder of its stage.
    roots: Vec<OwnedFd>,
    rules: ScopeRules,
    classifier: Classifier,
    /// The folders whose rules are known. They are not read again.
    learnt: HashSet<Vec<u8>>,
}

impl LazyClassifier {
    pub fn new(
        workdir: &Path,
        roots: Vec<OwnedFd>,
        scope: Scope,
        guarded: BTreeSet<Vec<u8>>,
    ) -> LazyClassifier {
        let mut rules = ScopeRules::above(workdir, scope);
        rules.guarded = guarded;
        LazyClassifier {
            roots,
            rules,
            classifier: Classifier::new(workdir),
            learnt: HashSet::new(),
        }
    }

    /// A path's area as a file, and as a folder.
    pub fn of(&mut self, path: &[u8], is_folder: bool) -> [Area; 2] {
        self.learn(if is_folder { path } else { split(path).0 });
        [self.classifier.file(&self.rules, path), self.classifier.folder(&self.rules, path)]
    }

    pub fn ignores_file(&mut self, path: &[u8]) -> bool {
        self.learn(split(path).0);
        self.rules.ignores_file(path)
    }

    pub fn is_tracked(&mut self, path: &[u8]) -> bool {
        self.learn(split(path).0);
        self.classifier.is_tracked(&self.rules, path, path)
    }

    /// Takes in the rules of a folder and of those above it.
    fn learn(&mut self, path: &[u8]) {
        if self.learnt.contains(path) {
            return;
        }
        for path in std::iter::once(&b""[..]).chain(prefixes(path)) {
            if !self.learnt.insert(path.to_vec()) {
                continue;
            }
            for (index, root) in self.roots.iter().enumerate() {
                // A stage may have removed the marker that its workdir has.
                let is_uppermost = index + 1 == self.roots.len();
                if let Ok(folder) = beneath::open_folder(root, path)
                    && (is_uppermost || path.is_empty() || !has_marker(folder.as_fd()))
                    && (self.classifier.folder(&self.rules, path).class != Class::Generated
                        || beneath::status(&folder, GIT).is_ok())
                {
                    self.rules.learn_from(folder.as_fd(), path);
                }
            }
        }
    }
}
