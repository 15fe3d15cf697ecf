//! Patterns as in `.gitignore`, given by a user.
//!
//! They are compiled by globset, as a policy's are, so no name that an agent chooses makes matching slow. Git's own
//! files go to git's matcher, in `rules`: they must mean what they mean to git, and may be too large to compile.

use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

pub(crate) const MAX_GLOBS: usize = 256;
const MAX_GLOB_BYTES: usize = 1024;

/// Ends a list within a list. An exception after it takes back no pattern before it.
pub const SEPARATOR: &str = "!";

/// Compiled patterns for relative paths. Two sets are equal if their texts are. What a user has
/// typed goes through [`crate::patterns::PatternBase::resolve`] first.
#[derive(Clone, Debug, Default)]
pub struct Globs(Option<Arc<(Vec<String>, Vec<Gitignore>)>>);

/// Why patterns cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum BadGlobs {
    #[error("there can be at most {MAX_GLOBS} patterns of {MAX_GLOB_BYTES} bytes each")]
    TooMany,
    #[error("cannot use the pattern {0:?}: {1}")]
    Malformed(String, String),
}

impl Globs {
    pub fn new(patterns: &[String]) -> Result<Globs, BadGlobs> {
        if patterns.is_empty() {
            return Ok(Globs(None));
        }
        check_size(patterns)?;
        let matchers = groups(patterns).map(compile).collect::<Result<_, _>>()?;
        Ok(Globs(Some(Arc::new((patterns.to_vec(), matchers)))))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Whether the path or a folder above it matches. As in git, `!` takes nothing out of a folder that matches.
    pub fn contains(&self, path: &Path, is_folder: bool) -> bool {
        let mut above = path.ancestors().skip(1).filter(|folder| folder.file_name().is_some());
        !self.is_empty()
            && (self.names(path, is_folder) || above.any(|folder| self.names(folder, true)))
    }

    /// Whether the path itself matches.
    pub fn names(&self, path: &Path, is_folder: bool) -> bool {
        self.matchers().any(|globs| globs.matched(path, is_folder).is_ignore())
    }

    /// Whether a file matches, where the pattern for the nearest name decides.
    pub fn selects(&self, file: &Path) -> bool {
        self.matchers().any(|globs| globs.matched_path_or_any_parents(file, false).is_ignore())
    }

    fn matchers(&self) -> impl Iterator<Item = &Gitignore> {
        self.0.iter().flat_map(|globs| &globs.1)
    }

    pub(crate) fn texts(&self) -> &[String] {
        self.0.as_ref().map_or(&[], |globs| &globs.0)
    }
}

pub(crate) fn check_size(patterns: &[String]) -> Result<(), BadGlobs> {
    let fits = patterns.len() <= MAX_GLOBS && patterns.iter().all(|it| it.len() <= MAX_GLOB_BYTES);
    fits.then_some(()).ok_or(BadGlobs::TooMany)
}

fn compile(patterns: &[String]) -> Result<Gitignore, BadGlobs> {
    let mut builder = GitignoreBuilder::new(".");
    builder.allow_unclosed_class(false);
    for pattern in patterns {
        let (sign, glob) = pattern.split_at(pattern.starts_with('!').into());
        // In a file of patterns these would be a path that matches nothing, and a comment.
        let line = match (glob.strip_prefix("./"), pattern.starts_with('#')) {
            (Some(rest), _) => format!("{sign}/{rest}"),
            (None, true) => format!("\\{pattern}"),
            (None, false) => pattern.clone(),
        };
        builder
            .add_line(None, &line)
            .map_err(|error| BadGlobs::Malformed(pattern.clone(), error.to_string()))?;
    }
    builder.build().map_err(|_| BadGlobs::TooMany)
}

impl PartialEq for Globs {
    fn eq(&self, other: &Globs) -> bool {
        self.texts() == other.texts()
    }
}

impl Eq for Globs {}

impl Hash for Globs {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.texts().hash(state);
    }
}

/// The files that a watch reports.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct WatchFilter {
    /// If empty, every file.
    pub include: Globs,
    pub exclude: Globs,
    /// If not empty, only these paths and what is beneath them. No ignore rule leaves them out.
    pub named: Vec<PathBuf>,
    /// Leave out ignored files too, and editors' swap and backup files.
    pub skip_ignored: bool,
    /// Lines as in the user's global ignore file.
    pub global_ignores: String,
    pub no_diffs: bool,
}

impl WatchFilter {
    pub fn selects(&self, file: &Path) -> bool {
        self.reaches(file)
            && (self.include.is_empty() || self.include.selects(file))
            && !self.exclude.selects(file)
    }

    pub(crate) fn reaches(&self, path: &Path) -> bool {
        self.named.is_empty() || self.named.iter().any(|named| path.starts_with(named))
    }
}

/// The lists that [`union`](crate::patterns::union) has joined.
pub fn groups(list: &[String]) -> impl Iterator<Item = &[String]> {
    list.split(|pattern| pattern == SEPARATOR).filter(|group| !group.is_empty())
}
