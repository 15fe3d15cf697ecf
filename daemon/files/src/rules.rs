//! Which folders are entered. A recording keeps the rules of its first moment, whatever the agent does to them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use cavvy_beneath as beneath;
use cavvy_beneath::paths::{FileName, as_path, components, join, prefixes, push, split};
use gix_glob::Pattern;
use gix_glob::pattern::Case;
use gix_glob::wildmatch::Mode;
use rustix::fs::FileType;
use serde::{Deserialize, Serialize};

pub const GIT: &[u8] = b".git";
const IGNORE_FILE: &[u8] = b".gitignore";
pub const EXCLUDE_FILE: &[u8] = b".git/info/exclude";
/// Files that mark their folder as a virtual environment or a cache.
const MARKERS: [&[u8]; 2] = [b"pyvenv.cfg", b"CACHEDIR.TAG"];
const SKIPPED_NAMES: [&[u8]; 10] = [
    GIT,
    b"node_modules",
    b".venv",
    b".tox",
    b".nox",
    b".cache",
    b"__pycache__",
    b".mypy_cache",
    b".pytest_cache",
    b".ruff_cache",
];
/// Ignore files past either limit are not applied, so more is tracked and nothing is missed.
pub const MAX_IGNORE_FILE_BYTES: u64 = 256 << 10;
const MAX_IGNORE_BYTES: usize = 8 << 20;
/// Bounds the paths that [`ScopeRules::add_tracked`] keeps.
const MAX_TRACKED_BYTES: usize = 16 << 20;

/// How much of a workdir is tracked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Scope {
    /// All but `.git`, ignored folders, dependencies and caches.
    #[default]
    Default,
    /// Every folder.
    All,
}

/// The ignore files and markers that decide which folders of a workdir are tracked.
pub struct ScopeRules {
    pub id: u64,
    pub sources: RuleSources,
    /// Each folder's patterns, weakest first.
    patterns: HashMap<Vec<u8>, Vec<Pattern>>,
    /// Those of the user's global ignore file, which are weaker still.
    global: Vec<Pattern>,
    bytes: usize,
    /// What looks generated in these folders counts as ignored.
    pub guarded: BTreeSet<Vec<u8>>,
    /// See [`crate::WatchFilter::named`].
    pub named: Vec<PathBuf>,
    /// See [`ScopeRules::add_tracked`]. It has the files, and the folders from the generated one down.
    tracked: BTreeSet<Vec<u8>>,
}

/// Everything that the rules were made from.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RuleSources {
    scope: Scope,
    /// The workdir's path in a repository that holds it. The keys of the two maps start with it.
    prefix: Vec<u8>,
    /// Each folder's `.gitignore`.
    ignores: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The top folder of each repository, with its `info/exclude`.
    repositories: BTreeMap<Vec<u8>, Vec<u8>>,
    marked: BTreeSet<Vec<u8>>,
    /// These have no baseline, so nothing can be said of them even if they open up.
    unreadable: BTreeSet<Vec<u8>>,
}

impl ScopeRules {
    /// The rules that come from above the workdir. A scan adds the rest with [`ScopeRules::learn`].
    pub fn above(workdir: &Path, scope: Scope) -> ScopeRules {
        ScopeRules::above_with(workdir, scope, |top, path| {
            beneath::open_root(top).map(|top| ignore_file(top.as_fd(), path)).unwrap_or_default()
        })
    }

    /// The same, where `read` gives the bytes of a path beneath the repository's top.
    pub fn above_with(
        workdir: &Path,
        scope: Scope,
        read: impl Fn(&Path, &[u8]) -> Vec<u8>,
    ) -> ScopeRules {
        let none = RuleSources { scope, ..RuleSources::default() };
        let found = (scope == Scope::Default)
            .then(|| RuleSources::above(workdir, read))
            .flatten()
            .map(ScopeRules::new);
        // A workdir that its repository ignores is no part of it.
        let applies = |rules: &ScopeRules| {
            prefixes(&rules.sources.prefix).all(|path| !rules.ignores(path, true))
        };
        found.filter(applies).unwrap_or_else(|| ScopeRules::new(none))
    }

    pub fn new(sources: RuleSources) -> ScopeRules {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut patterns: HashMap<_, Vec<_>> = HashMap::new();
        for (folder, text) in sources.repositories.iter().chain(&sources.ignores) {
            patterns.entry(folder.clone()).or_default().extend(parse(text));
        }
        ScopeRules {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            sources,
            patterns,
            global: Vec::new(),
            bytes: 0,
            guarded: BTreeSet::new(),
            named: Vec::new(),
            tracked: BTreeSet::new(),
        }
    }

    pub fn add_global(&mut self, text: &[u8]) {
        self.global.extend(parse(text));
    }

    /// The top of the repository that the workdir is part of, or else the workdir.
    pub fn top<'a>(&self, workdir: &'a Path) -> Option<&'a Path> {
        workdir.ancestors().nth(components(&self.sources.prefix).count())
    }

    /// Enters folders with generated names as far as they hold these files, whose paths are from
    /// [`ScopeRules::top`]. `named` must be set.
    pub fn add_tracked<'a>(&mut self, files: impl Iterator<Item = &'a Path>) {
        let prefix = &self.sources.prefix;
        let (mut tracked, mut bytes) = (BTreeSet::new(), 0);
        for file in files {
            let Ok(file) = file.strip_prefix(as_path(prefix)) else { continue };
            let is_open = |path: &&[u8]| !has_generated_name(path) || self.leads_to_named(path);
            for path in prefixes(file.as_os_str().as_bytes()).skip_while(is_open) {
                if bytes < MAX_TRACKED_BYTES && tracked.insert(path.to_vec()) {
                    bytes += path.len();
                }
            }
        }
        self.tracked = tracked;
    }

    /// Whether git does not track a path whose folder is entered only for what git tracks.
    pub fn is_beside_tracked(&self, path: &[u8]) -> bool {
        self.tracked.contains(split(path).0) && !self.tracked.contains(path)
    }

    /// Takes in the rules that a folder holds, and says whether it is to be entered.
    pub fn learn(
        &mut self,
        folder: BorrowedFd,
        path: &[u8],
        names: &[(FileName, FileType)],
    ) -> bool {
        self.learn_with(path, |name| beneath::lists(names, name), |file| ignore_file(folder, file))
    }

    /// The same without a list of its names.
    pub fn learn_from(&mut self, folder: BorrowedFd, path: &[u8]) {
        // In a stage's upper folder, a device stands for a name that was removed.
        let is_there = |status| beneath::file_type(&status) != FileType::CharacterDevice;
        let has = |name: &[u8]| beneath::status(folder, name).is_ok_and(is_there);
        self.learn_with(path, has, |file| ignore_file(folder, file));
    }

    /// The same for a folder that is known by which names it has, and by the bytes of the files beneath it.
    pub fn learn_with(
        &mut self,
        path: &[u8],
        has: impl Fn(&[u8]) -> bool,
        read: impl Fn(&[u8]) -> Vec<u8>,
    ) -> bool {
        if self.sources.scope == Scope::All {
            return true;
        }
        if !path.is_empty() && MARKERS.iter().any(|it| has(it)) && !self.leads_to_named(path) {
            self.sources.marked.insert(path.to_vec());
            return false;
        }
        let key = join(&self.sources.prefix, path);
        if has(GIT) {
            let text = self.admit(&key, read(EXCLUDE_FILE));
            self.sources.repositories.insert(key.clone(), text);
        }
        if has(IGNORE_FILE) {
            let text = self.admit(&key, read(IGNORE_FILE));
            self.sources.ignores.insert(key, text);
        }
        true
    }

    /// Whether some ignore files were not applied, because there are too many.
    pub fn is_overfull(&self) -> bool {
        self.bytes > MAX_IGNORE_BYTES
    }

    pub fn scope(&self) -> Scope {
        self.sources.scope
    }

    pub fn learn_unreadable(&mut self, path: &[u8]) {
        self.sources.unreadable.insert(path.to_vec());
    }

    /// Whether a folder is entered, given that its parent is.
    pub fn enters(&self, path: &[u8]) -> bool {
        let skipped = || {
            (has_generated_name(path) && !self.tracked.contains(path))
                || self.sources.marked.contains(path)
                || self.is_beside_tracked(path)
                || self.ignores_folder(path)
        };
        let is_wanted = || {
            (self.named.is_empty() || self.named.iter().any(|it| as_path(path).starts_with(it)))
                && (self.sources.scope == Scope::All || !skipped())
        };
        !self.is_unreadable(path) && (self.leads_to_named(path) || is_wanted())
    }

    fn leads_to_named(&self, path: &[u8]) -> bool {
        self.named.iter().any(|named| named.starts_with(as_path(path)))
    }

    pub fn is_unreadable(&self, path: &[u8]) -> bool {
        self.sources.unreadable.contains(path)
    }

    pub fn is_generated(&self, path: &[u8]) -> bool {
        has_generated_name(path) || self.sources.marked.contains(path)
    }

    pub fn is_repository(&self, path: &[u8]) -> bool {
        self.sources.repositories.contains_key(&join(&self.sources.prefix, path))
    }

    pub fn is_guarded(&self, path: &[u8]) -> bool {
        let is_related = |it: &Vec<u8>| {
            as_path(path).starts_with(as_path(it)) || as_path(it).starts_with(as_path(path))
        };
        self.guarded.iter().any(is_related)
    }

    pub fn ignores_folder(&self, path: &[u8]) -> bool {
        self.ignores(&join(&self.sources.prefix, path), true)
    }

    /// The top of the nearest repository above `folder`, and the path from there of something in that folder.
    pub fn repository_of(
        &self,
        workdir: &Path,
        folder: &[u8],
        path: &[u8],
    ) -> Option<(PathBuf, Vec<u8>)> {
        let RuleSources { prefix, repositories, .. } = &self.sources;
        let (folder, path) = (join(prefix, folder), join(prefix, path));
        let above = std::iter::once(&b""[..]).chain(prefixes(split(&folder).0));
        let top = above.filter(|it| repositories.contains_key(*it)).last()?;
        let outermost = self.top(workdir)?;
        let inside = &path[top.len() + usize::from(!top.is_empty())..];
        Some((outermost.join(as_path(top)), inside.to_vec()))
    }

    /// Whether the patterns leave out a file or link, given that its folder is entered.
    pub fn ignores_file(&self, path: &[u8]) -> bool {
        self.ignores(&join(&self.sources.prefix, path), false)
    }

    /// Whether a folder and all above it are entered.
    pub fn covers(&self, path: &[u8]) -> bool {
        prefixes(path).all(|path| self.enters(path))
    }

    /// Whether a change to this name can change the rules.
    pub fn depend_on(path: &[u8]) -> bool {
        let name = split(path).1;
        name == GIT || name == IGNORE_FILE || MARKERS.contains(&name)
    }

    /// Checks the sources that lie where no watch reaches.
    pub fn are_current(&self, root: BorrowedFd) -> bool {
        let RuleSources { prefix, repositories, marked, unreadable, .. } = &self.sources;
        // What follows the prefix in a key begins with a slash.
        let open = |path: &[u8]| beneath::open_folder(root, &join(b".", path));
        let same_excludes = |(key, text): (&Vec<u8>, &Vec<u8>)| {
            let has_text = |top: OwnedFd| ignore_file(top.as_fd(), EXCLUDE_FILE) == *text;
            key.strip_prefix(&prefix[..]).is_none_or(|path| open(path).is_ok_and(has_text))
        };
        let is_shut = |path| {
            open(path)
                .and_then(|folder| beneath::status(folder, b"."))
                .is_err_and(|errno| !beneath::is_gone(errno))
        };
        marked.iter().all(|path| open(path).is_ok_and(|folder| has_marker(folder.as_fd())))
            && unreadable.iter().all(|path| is_shut(path))
            && repositories.iter().all(same_excludes)
    }

    fn admit(&mut self, key: &[u8], text: Vec<u8>) -> Vec<u8> {
        self.bytes += text.len();
        if self.bytes > MAX_IGNORE_BYTES {
            return Vec::new();
        }
        self.patterns.entry(key.to_vec()).or_default().extend(parse(&text));
        text
    }

    /// The last match in the nearest folder decides, and a repository's top ends the search.
    fn ignores(&self, path: &[u8], is_folder: bool) -> bool {
        let mut folder = path;
        while !folder.is_empty() {
            folder = split(folder).0;
            let mut patterns = self.patterns.get(folder).into_iter().flatten().rev();
            if let Some(pattern) =
                patterns.find(|pattern| matches(pattern, folder, path, is_folder))
            {
                return !pattern.is_negative();
            }
            if self.sources.repositories.contains_key(folder) {
                break;
            }
        }
        let mut global = self.global.iter().rev();
        global.find(|it| matches(it, folder, path, is_folder)).is_some_and(|it| !it.is_negative())
    }
}

impl RuleSources {
    fn above(workdir: &Path, read: impl Fn(&Path, &[u8]) -> Vec<u8>) -> Option<RuleSources> {
        let top =
            workdir.ancestors().find(|folder| folder.join(".git").symlink_metadata().is_ok())?;
        let prefix = workdir.strip_prefix(top).ok()?.as_os_str().as_bytes().to_vec();
        if prefix.is_empty() {
            return None;
        }
        let mut sources = RuleSources::default();
        sources.repositories.insert(Vec::new(), read(top, EXCLUDE_FILE));
        let mut folder = Vec::new();
        for name in components(&prefix) {
            sources.ignores.insert(folder.clone(), read(top, &join(&folder, IGNORE_FILE)));
            push(&mut folder, name);
        }
        Some(RuleSources { prefix, ..sources })
    }
}

pub fn is_marker(name: &[u8]) -> bool {
    MARKERS.contains(&name)
}

pub fn has_marker(folder: BorrowedFd) -> bool {
    MARKERS.iter().any(|marker| beneath::status(folder, marker).is_ok())
}

pub fn has_generated_name(path: &[u8]) -> bool {
    SKIPPED_NAMES.contains(&split(path).1)
}

/// Whether a folder lies in a repository above it that does not ignore it. It may block.
pub fn is_part_of_repository(folder: &Path) -> bool {
    !ScopeRules::above(folder, Scope::Default).sources.prefix.is_empty()
}

/// Whether a pattern from a file in `folder` matches a path beneath that folder.
pub fn matches(pattern: &Pattern, folder: &[u8], path: &[u8], is_folder: bool) -> bool {
    let relative = &path[folder.len() + usize::from(!folder.is_empty())..];
    let name_at = relative.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
    let (case, mode) = (Case::Sensitive, Mode::NO_MATCH_SLASH_LITERAL);
    pattern.matches_repo_relative_path(relative.into(), name_at, Some(is_folder), case, mode)
}

fn parse(text: &[u8]) -> impl Iterator<Item = Pattern> {
    gix_ignore::parse(text, false).map(|(pattern, ..)| pattern)
}

fn ignore_file(folder: BorrowedFd, path: &[u8]) -> Vec<u8> {
    beneath::read(folder, path, MAX_IGNORE_FILE_BYTES).unwrap_or_default()
}
