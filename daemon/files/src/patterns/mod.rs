//! Turns the patterns that a user has typed into those that [`Globs`] matches, and joins lists of them.

mod mistakes;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::path::Path;

pub use self::syntax::{escape, expand, invisible, pasted};
pub use crate::globs::{SEPARATOR, groups};
use crate::{BadGlobs, Globs};

/// The folders with which a path from the root usually begins.
const ROOTS: [&str; 12] =
    ["Users", "data", "etc", "home", "media", "mnt", "opt", "root", "srv", "tmp", "usr", "var"];
const EVERYTHING: &str = "./*";

/// The folder that a user's patterns are relative to, and what `~` stands for in them.
#[derive(Clone, Copy)]
pub struct PatternBase<'a> {
    /// A canonical path.
    pub workdir: &'a Path,
    /// Another path by which the user knows the same files, as that of an upload's original.
    pub alias: Option<&'a Path>,
    pub home: Option<&'a Path>,
}

/// What becomes of a pattern for a path outside the workdir.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outside {
    Refuse,
    /// It comes from a list that serves many workdirs.
    Skip,
}

impl PatternBase<'_> {
    /// The patterns from the workdir, or the first mistake and its remedy. It may block.
    pub fn resolve(&self, patterns: &[String], outside: Outside) -> Result<Vec<String>, BadGlobs> {
        crate::globs::check_size(patterns)?;
        let (mut resolved, mut follows_pattern) = (Vec::new(), false);
        for pattern in patterns {
            let wrong = |why| BadGlobs::Malformed(pattern.clone(), why);
            let (sign, text) = match pattern.trim_start().strip_prefix('!') {
                Some("") => {
                    resolved.push(SEPARATOR.into());
                    follows_pattern = false;
                    continue;
                }
                Some(_) if !follows_pattern && outside == Outside::Refuse => {
                    return Err(wrong(
                        "`!` makes an exception only to the patterns before it in the same list; \
                         give those with it, after --reset if they were given earlier"
                            .into(),
                    ));
                }
                Some(text) => ("!", text),
                None => ("", pattern.as_str()),
            };
            follows_pattern = true;
            let start = resolved.len();
            for glob in self.readings(text, outside).map_err(wrong)? {
                let glob = format!("{sign}{glob}");
                if !resolved[start..].contains(&glob) {
                    resolved.push(glob);
                }
            }
        }
        Globs::new(&resolved)?;
        if outside == Outside::Refuse {
            self.check(&resolved)?;
        }
        Ok(resolved)
    }

    /// Adds what the patterns mean from the folder `current`, where their start is not in the workdir.
    /// The result is for [`PatternBase::resolve`]. It may block.
    pub fn also_from(&self, current: &str, patterns: &[String]) -> Vec<String> {
        let is_other = current.starts_with('/') && Path::new(current) != self.workdir;
        if !is_other || crate::globs::check_size(patterns).is_err() {
            return patterns.to_vec();
        }
        let is_meant = |glob: &String| {
            glob.trim_end_matches('/').contains('/')
                && !glob.starts_with(['/', '~'])
                && !self.has(plain_start(glob))
        };
        let from_current = |glob: String| {
            let path = syntax::normalise(&format!("{}/{glob}", escape(current)));
            let inside = self.below(&path);
            if inside.is_empty() { Vec::from_iter(self.strip_workdir(&path)) } else { inside }
        };
        let mut all = Vec::new();
        for pattern in patterns {
            let (sign, text) = pattern.split_at(pattern.starts_with('!').into());
            let globs = expand(text).unwrap_or_default().into_iter().filter(is_meant);
            let more: Vec<_> = globs.flat_map(from_current).collect();
            // From the workdir, such a path may lead outside and be refused.
            if more.is_empty() || !text.starts_with("../") {
                all.push(pattern.clone());
            }
            all.extend(more.iter().map(|glob| format!("{sign}{glob}")));
        }
        all
    }

    /// Whether a pattern that starts at the root or at the home reaches into this folder.
    pub fn is_reached_by(&self, pattern: &str) -> bool {
        let reaches = |glob: &String| {
            let sure = self.absolute(glob).filter(|_| glob.starts_with(['/', '~']));
            let path = sure.or(self.looks_absolute(glob).then(|| glob.clone()));
            path.is_some_and(|path| !self.below(&path).is_empty())
        };
        expand(pattern).is_ok_and(|globs| globs.iter().any(reaches))
    }

    fn readings(&self, text: &str, outside: Outside) -> Result<Vec<String>, String> {
        let text = syntax::trim(text);
        let Some(relative) = self.strip_workdir(text) else { return self.relative(text, outside) };
        // In the workdir /app, which has a folder app, `/app/x` can mean either.
        if !self.has_first_name(text) {
            self.relative(&relative, outside)
        } else if relative.trim_matches(['.', '/', '*']).is_empty() {
            self.relative(&format!(".{text}"), outside)
        } else {
            Ok([self.relative(&relative, outside)?, self.relative(&format!(".{text}"), outside)?]
                .concat())
        }
    }

    fn relative(&self, text: &str, outside: Outside) -> Result<Vec<String>, String> {
        // A file's real name is no mistake, whatever it holds. The other readings stay, or an agent
        // could switch a pattern off by making a file of that name.
        let path = text.trim_start_matches('/');
        let literal = escape(text);
        let is_name = !path.is_empty()
            && !text.contains('*')
            && !path.split('/').any(|name| name == "..")
            && self.workdir.join(path).symlink_metadata().is_ok();
        let globs = match expand(text) {
            Err(_) if is_name => Vec::new(),
            globs => globs?,
        };
        let is_other = literal != text || globs.is_empty();
        let mut readings = Vec::from_iter((is_name && is_other).then_some(literal));
        for glob in globs {
            if outside == Outside::Refuse {
                readings.extend(self.typed_above(&glob));
            }
            readings.extend(self.place(glob, outside)?);
        }
        Ok(readings)
    }

    fn has(&self, path: &str) -> bool {
        let is_inside = !path.starts_with('/') && !path.split('/').any(|name| name == "..");
        is_inside && self.workdir.join(path).symlink_metadata().is_ok()
    }

    /// With `-C project`, the shell completes `project/keys` for the workdir's `keys`.
    fn typed_above(&self, glob: &str) -> Option<String> {
        let glob = glob.trim_start_matches("./");
        glob.match_indices('/').find_map(|(at, _)| {
            let (start, rest) = (&glob[..at], &glob[at + 1..]);
            let is_meant = !start.is_empty()
                && self.workdir.ends_with(start)
                && !self.has(plain_start(glob))
                && !plain_start(rest).is_empty()
                && self.has(plain_start(rest));
            is_meant.then(|| format!("./{rest}"))
        })
    }

    fn place(&self, glob: String, outside: Outside) -> Result<Vec<String>, String> {
        let elsewhere = |remedy: String| {
            format!("it is outside the workdir {}; {remedy}", self.workdir.display())
        };
        if let Some(path) = self.absolute(&glob) {
            let inside = self.below(&path);
            if inside.is_empty() && outside == Outside::Refuse {
                return Err(elsewhere("patterns apply only in there, so leave it out".into()));
            }
            return Ok(inside);
        }
        if !self.looks_absolute(&glob) {
            return Ok(vec![if glob == "./" { EVERYTHING.into() } else { glob }]);
        }
        let is_plain = glob.split('/').nth(2).is_some_and(|name| !name.contains(['*', '?', '[']));
        if is_plain && outside == Outside::Refuse {
            return Err(elsewhere(format!("for a path in there, write .{glob}")));
        }
        let mut inside = self.below(&glob);
        // `/tmp/*` is not meant to cover a workdir that happens to be in /tmp.
        inside.retain(|glob| is_plain || glob.contains(|c| !"./*".contains(c)));
        inside.push(format!(".{glob}"));
        Ok(inside)
    }

    /// The rest of a path that leads into the workdir, also by a link, as `$PWD` may.
    fn strip_workdir(&self, text: &str) -> Option<String> {
        let ends = text.match_indices('/').map(|(at, _)| at).chain([text.len()]).skip(1);
        ends.filter(|_| text.starts_with('/') && self.workdir.parent().is_some()).find_map(|end| {
            let (start, rest) = (Path::new(&text[..end]), &text[end..]);
            if Some(start) == self.alias {
                return Some(format!(".{rest}"));
            }
            let real = start.canonicalize().ok()?;
            Some(match real.strip_prefix(self.workdir).ok()?.to_str()? {
                "" => format!(".{rest}"),
                below => format!("./{}{rest}", escape(below)),
            })
        })
    }

    /// The path from the root, if the pattern cannot be one from the workdir.
    fn absolute(&self, glob: &str) -> Option<String> {
        let (from, rest) = match glob.split_once('/').unwrap_or((glob, "")) {
            ("~", rest) => {
                let home = self.home?;
                (home.canonicalize().unwrap_or_else(|_| home.into()), rest)
            }
            ("..", _) => (self.alias.unwrap_or(self.workdir).into(), glob),
            ("", rest) if rest.starts_with('/') => return Some(rest.into()),
            _ => return None,
        };
        Some(syntax::normalise(&format!("{}/{rest}", from.display())))
    }

    fn looks_absolute(&self, glob: &str) -> bool {
        let Some((first, rest)) = glob.strip_prefix('/').and_then(|path| path.split_once('/'))
        else {
            return false;
        };
        let is_above = |root: &Path| root.starts_with(Path::new("/").join(first));
        !rest.is_empty()
            && (ROOTS.contains(&first) || self.roots().chain(self.home).any(is_above))
            && !self.has_first_name(glob)
    }

    fn has_first_name(&self, path: &str) -> bool {
        let first = path.split('/').nth(1).filter(|name| !name.is_empty());
        first.is_some_and(|name| self.workdir.join(name).symlink_metadata().is_ok())
    }

    fn roots(&self) -> impl Iterator<Item = &Path> {
        [self.workdir].into_iter().chain(self.alias)
    }

    /// What a pattern from the root matches in the workdir.
    fn below(&self, path: &str) -> Vec<String> {
        let names: Vec<_> = path.split('/').filter(|name| !name.is_empty()).collect();
        let after = |root: &Path| {
            // How many of the pattern's names the folders so far can have used up.
            root.iter().skip(1).fold(BTreeSet::from([0]), |used, folder| {
                let folder = folder.to_string_lossy();
                let mut next = BTreeSet::new();
                for mut at in used {
                    while names.get(at) == Some(&"**") {
                        next.insert(at);
                        at += 1;
                    }
                    match names.get(at) {
                        Some(name) => next.extend(matches(name, &folder).then_some(at + 1)),
                        None => next.extend([at]),
                    }
                }
                next
            })
        };
        let slash = if path.ends_with('/') { "/" } else { "" };
        let rest = |at: usize| match &names[at..] {
            [] => EVERYTHING.into(),
            rest => format!("./{}{slash}", rest.join("/")),
        };
        self.roots().flat_map(after).map(rest).collect()
    }
}

/// The names before the first that has a wildcard.
fn plain_start(glob: &str) -> &str {
    let end = glob.find(['*', '?', '[']).map(|at| glob[..at].rfind('/').unwrap_or(0));
    glob[..end.unwrap_or(glob.len())].trim_end_matches('/')
}

fn matches(glob: &str, name: &str) -> bool {
    glob == name
        || Globs::new(&[format!("/{glob}")]).is_ok_and(|glob| glob.names(name.as_ref(), true))
}

/// A list that matches whatever either of two lists matches.
pub fn union(mut list: Vec<String>, more: &[String]) -> Vec<String> {
    // Such a list is refused wherever it is used, and comparing it would take long.
    if more.len() > crate::globs::MAX_GLOBS {
        return [&list, more].concat();
    }
    let has_exception = |patterns: &[String]| patterns.iter().any(|it| it.starts_with('!'));
    let holds = |list: &[String], part: &[String]| {
        groups(list).any(|group| match part {
            [one] => group.iter().rev().take_while(|it| !it.starts_with('!')).any(|it| it == one),
            _ => group.strip_prefix(part).is_some_and(|rest| !has_exception(rest)),
        })
    };
    for group in groups(more) {
        for part in group.chunks(if has_exception(group) { group.len() } else { 1 }) {
            if !holds(&list, part) {
                list.extend((has_exception(part) && !list.is_empty()).then(|| SEPARATOR.into()));
                list.extend_from_slice(part);
            }
        }
    }
    list
}
