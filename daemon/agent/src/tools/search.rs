//! The `glob` and `grep` tools.

use std::path::{Path, PathBuf};
use std::time::Duration;

use globset::{GlobBuilder, GlobMatcher};
use ignore::WalkBuilder;
use regex_automata::meta::Regex;
use serde::Deserialize;
use tokio::time::Instant;

use super::cut::{self, MAX_OUTPUT};
use super::file::{self, Lines};

const MAX_FOUND: usize = 500;
/// The most that is shown of a line that matches.
const MAX_SHOWN: usize = 400;
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// How many lines are searched between two looks at the clock.
const LINES_PER_LOOK: u64 = 4096;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Glob {
    pattern: String,
    path: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Grep {
    pattern: String,
    path: Option<String>,
    include: Option<String>,
}

pub(super) fn glob(Glob { pattern, path }: Glob, workdir: &Path) -> Result<String, String> {
    // The walk begins below the pattern's plain folders, even if they are ignored or absolute.
    let plain = pattern.find(['*', '?', '[', '{', '\\']).unwrap_or(pattern.len());
    let (folder, rest) = pattern.split_at(pattern[..plain].rfind('/').map_or(0, |slash| slash + 1));
    let filter = Filter::new(rest, pattern.contains('/'))?;
    let root = root(path, workdir)?.join(folder);
    let depth = (pattern.contains('/') && !rest.contains("**")).then(|| rest.split('/').count());
    let mut found = Found::new(workdir);
    found.walk(&root, depth, |found, path| {
        if filter.passes(path, &root) {
            found.add(path, "");
        }
    });
    Ok(found.text("No files match."))
}

pub(super) fn grep(
    Grep { pattern, path, include }: Grep,
    workdir: &Path,
) -> Result<String, String> {
    let regex = Regex::new(&pattern).map_err(|error| {
        let why = error.syntax_error().map_or_else(|| error.to_string(), ToString::to_string);
        format!("The pattern is not a valid regular expression: {why}")
    })?;
    let include = include.filter(|glob| !glob.is_empty());
    let filter = include
        .map(|glob| Filter::new(glob.trim_start_matches("./"), glob.contains('/')))
        .transpose()?;
    let root = root(path, workdir)?;
    let mut found = Found::new(workdir);
    found.walk(&root, None, |found, path| {
        let wanted = |filter: &Filter| filter.passes(path, &root) || filter.passes(path, workdir);
        if !filter.as_ref().is_none_or(wanted) {
            return;
        }
        let Ok(Some(mut lines)) = Lines::open(path) else { return };
        for number in 1u64.. {
            let Ok(Some(line)) = lines.next() else { break };
            let matched = regex.find(line);
            if let Some(matched) = matched {
                found.add(
                    path,
                    &format!(":{number}:{}", cut::line(line, matched.start(), MAX_SHOWN)),
                );
            }
            if (matched.is_some() || number % LINES_PER_LOOK == 0) && found.is_over() {
                break;
            }
        }
    });
    Ok(found.text("No lines match."))
}

fn root(path: Option<String>, workdir: &Path) -> Result<PathBuf, String> {
    let path = path.unwrap_or_default();
    let root = workdir.join(&path);
    root.metadata().map_err(|error| file::explain("search", &path, workdir, &error))?;
    Ok(root.components().collect())
}

struct Filter {
    glob: GlobMatcher,
    /// It is for the path from the search's root, and not for the name alone.
    anchored: bool,
}

impl Filter {
    fn new(pattern: &str, anchored: bool) -> Result<Self, String> {
        let glob = GlobBuilder::new(pattern).literal_separator(true).build();
        let glob = glob.map_err(|error| format!("The glob is not valid: {error}."))?;
        Ok(Self { glob: glob.compile_matcher(), anchored })
    }

    fn passes(&self, path: &Path, root: &Path) -> bool {
        let part = if self.anchored {
            path.strip_prefix(root).ok()
        } else {
            path.file_name().map(Path::new)
        };
        part.is_some_and(|part| self.glob.is_match(part))
    }
}

/// A search's results, within its limits.
struct Found<'a> {
    workdir: &'a Path,
    text: String,
    count: usize,
    deadline: Instant,
    /// Why the search stopped early.
    stopped: Option<&'static str>,
}

impl<'a> Found<'a> {
    fn new(workdir: &'a Path) -> Self {
        Self {
            workdir,
            text: String::new(),
            count: 0,
            deadline: Instant::now() + TIME_LIMIT,
            stopped: None,
        }
    }

    /// Visits all but folders, in the order of their names. It enters no link to a folder.
    fn walk(&mut self, root: &Path, depth: Option<usize>, visit: impl Fn(&mut Self, &Path)) {
        let mut walk = WalkBuilder::new(root);
        // Outside a repository, a .gitignore still says what is not worth finding.
        let in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
        walk.hidden(false).git_global(false).require_git(in_repository).max_depth(depth);
        walk.sort_by_file_name(Ord::cmp).filter_entry(|entry| entry.file_name() != ".git");
        for entry in walk.build().flatten() {
            if self.is_over() {
                break;
            }
            if entry.file_type().is_some_and(|kind| !kind.is_dir()) {
                visit(self, entry.path());
            }
        }
    }

    fn add(&mut self, path: &Path, rest: &str) {
        if self.count == MAX_FOUND || self.text.len() >= MAX_OUTPUT {
            self.stopped = Some("there are more");
        } else {
            self.count += 1;
            self.text +=
                &format!("{}{rest}\n", path.strip_prefix(self.workdir).unwrap_or(path).display());
        }
    }

    fn is_over(&mut self) -> bool {
        self.stopped =
            self.stopped.or((Instant::now() > self.deadline).then_some("the search took too long"));
        self.stopped.is_some()
    }

    fn text(self, none: &str) -> String {
        match self.stopped {
            Some(why) => format!(
                "{}[stopped at {} results, and {why}; narrow the pattern or the path]",
                self.text, self.count
            ),
            None if self.count == 0 => none.into(),
            None => self.text,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_search_may_take_60_seconds() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("f"), "").unwrap();
        for (millis, expected) in [(60_000, "f\n"), (60_001, "took too long")] {
            let mut found = Found::new(folder.path());
            tokio::time::advance(Duration::from_millis(millis)).await;
            found.walk(folder.path(), None, |found, path| found.add(path, ""));
            assert!(found.text("").contains(expected), "{millis}");
        }
    }
}
