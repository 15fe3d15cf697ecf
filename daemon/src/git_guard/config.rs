//! Reads git's configuration with its includes.

use std::path::{Path, PathBuf};

use cavvy_files::Globs;

use super::config_file::ConfigFile;
use super::repository::{Repository, enclosing};
use super::syntax::{self, Setting};

/// git's own limit on includes within includes.
const MAX_DEPTH: usize = 10;
const MAX_FILES: usize = 64;

/// The settings that the user's git has in one repository.
#[derive(Default)]
pub struct GitConfig {
    /// Every file that git could read, whether or not it exists and its condition holds.
    pub files: Vec<ConfigFile>,
    /// The settings in force, weakest first, each with the place of its file in `files`.
    settings: Vec<(Setting, usize)>,
}

impl GitConfig {
    pub fn read(home: Option<&Path>, repository: Option<&Repository>) -> Self {
        let own = repository.into_iter().flat_map(|repository| {
            [repository.common.join("config"), repository.folder.join("config.worktree")]
        });
        let own: Vec<_> = own.map(|path| ConfigFile::read(path, false)).collect();
        let remotes = own.iter().flat_map(ConfigFile::settings);
        let urls = remotes.filter(|setting| setting.section == "remote" && setting.key == "url");
        let urls = urls.map(|setting| setting.text().to_owned()).collect();
        let mut reader = Reader { config: Self::default(), home, repository, urls, weight: 0 };
        for file in users_files(home).map(|path| ConfigFile::read(path, true)).chain(own) {
            reader.add(file, true, 0);
        }
        reader.config
    }

    fn of(folder: &Path, homes: &[PathBuf]) -> Self {
        let repository =
            Repository::at(folder).or_else(|| Repository::at(enclosing(folder, homes)?));
        Self::read(homes.first().map(PathBuf::as_path), repository.as_ref())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.settings.iter().rfind(|(setting, _)| setting.is(name)).map(|(it, _)| it.text())
    }

    pub fn object_format(&self) -> &str {
        self.get("extensions.objectformat").unwrap_or_default()
    }

    /// A setting as it would be without the repository's files, which an agent may have written.
    pub fn users(&self, name: &str) -> Option<&str> {
        let mut users = self.all().filter(|(_, is_users)| *is_users);
        users.rfind(|(setting, _)| setting.is(name)).map(|(setting, _)| setting.text())
    }

    /// The settings in force, weakest first, each with whether it is the user's or the system's.
    pub fn all(&self) -> impl DoubleEndedIterator<Item = (&Setting, bool)> {
        self.settings.iter().map(|(setting, file)| (setting, self.files[*file].is_users))
    }
}

/// The text of the user's global ignore file for a folder. It is empty if it cannot be read.
pub fn global_ignores(folder: &Path, homes: &[PathBuf]) -> String {
    let home = homes.first().map(PathBuf::as_path);
    let config = GitConfig::of(folder, homes);
    let named = config.users("core.excludesfile").map(|it| path(it, Path::new("/"), home));
    let file = named.or_else(|| Some(users_folder(home)?.join("ignore")));
    file.and_then(|file| super::read(&file).ok()).unwrap_or_default()
}

/// The files of settings that git could read in a workdir. A sandbox sees them without their logins.
pub fn config_files(workdir: &Path, homes: &[PathBuf]) -> Vec<PathBuf> {
    GitConfig::of(workdir, homes).files.into_iter().map(|file| file.path).collect()
}

/// The folder `git` in the user's configuration folder.
pub fn users_folder(home: Option<&Path>) -> Option<PathBuf> {
    let named = variable("XDG_CONFIG_HOME").or(home.map(|home| home.join(".config")));
    named.map(|folder| folder.join("git"))
}

/// The path that a setting means, if a relative one starts at `base`.
pub fn path(value: &str, base: &Path, home: Option<&Path>) -> PathBuf {
    let in_home = value.strip_prefix("~/").zip(home).map(|(rest, home)| home.join(rest));
    in_home.unwrap_or_else(|| base.join(value))
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute())
}

fn users_files(home: Option<&Path>) -> impl Iterator<Item = PathBuf> {
    let system = variable("GIT_CONFIG_SYSTEM").or(Some("/etc/gitconfig".into()));
    let global = match variable("GIT_CONFIG_GLOBAL") {
        Some(only) => [Some(only), None],
        None => {
            [users_folder(home).map(|it| it.join("config")), home.map(|it| it.join(".gitconfig"))]
        }
    };
    [system].into_iter().chain(global).flatten()
}

struct Reader<'a> {
    config: GitConfig,
    home: Option<&'a Path>,
    repository: Option<&'a Repository>,
    urls: Vec<String>,
    weight: usize,
}

impl Reader<'_> {
    fn add(&mut self, file: ConfigFile, in_force: bool, depth: usize) {
        let (place, is_users) = (self.config.files.len(), file.is_users);
        let folder = file.path.parent().unwrap_or(Path::new("/")).to_owned();
        let settings = file.settings().to_vec();
        self.config.files.push(file);
        self.weight += settings.iter().map(Setting::weight).sum::<usize>();
        for setting in settings {
            let holds = match (&*setting.section, &setting.subsection, &*setting.key) {
                ("include", None, "path") => Some(true),
                ("includeif", Some(condition), "path") => {
                    Some(self.has_room() && self.holds(condition, &folder))
                }
                _ => None,
            };
            match holds {
                Some(holds) if depth < MAX_DEPTH && self.has_room() => {
                    let included =
                        ConfigFile::read(path(setting.text(), &folder, self.home), is_users);
                    self.add(included, in_force && holds, depth + 1);
                }
                None if in_force => self.config.settings.push((setting, place)),
                Some(_) | None => {}
            }
        }
    }

    fn has_room(&self) -> bool {
        self.config.files.len() < MAX_FILES && self.weight < syntax::MAX_WEIGHT
    }

    /// Whether the condition of an `includeIf` in a file of this folder holds.
    fn holds(&self, condition: &str, folder: &Path) -> bool {
        let Some((repository, (kind, pattern))) = self.repository.zip(condition.split_once(':'))
        else {
            return false;
        };
        let git_folder = repository.folder.to_string_lossy();
        let anchored = || match pattern.strip_prefix("./") {
            Some(rest) => folder.join(rest).to_string_lossy().into_owned(),
            None if pattern.starts_with(['/', '~']) => {
                path(pattern, folder, self.home).to_string_lossy().into_owned()
            }
            None => format!("**/{pattern}"),
        };
        match kind {
            "gitdir" => matches(&anchored(), &git_folder),
            "gitdir/i" => matches(&anchored().to_lowercase(), &git_folder.to_lowercase()),
            "onbranch" => super::read(&repository.folder.join("HEAD")).is_ok_and(|head| {
                head.trim_end()
                    .strip_prefix("ref: refs/heads/")
                    .is_some_and(|it| matches(pattern, it))
            }),
            "hasconfig" => pattern
                .strip_prefix("remote.*.url:")
                .is_some_and(|pattern| self.urls.iter().any(|url| matches(pattern, url))),
            _ => false,
        }
    }
}

/// Whether a whole text matches. A pattern that ends in a slash stands for all that is beneath.
fn matches(pattern: &str, text: &str) -> bool {
    let beneath = if pattern.ends_with('/') { "**" } else { "" };
    let pattern = format!("/{}{beneath}", pattern.trim_start_matches('/'));
    Globs::new(&[pattern])
        .is_ok_and(|globs| globs.names(text.trim_start_matches('/').as_ref(), false))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a setting is read from the last of these files, which the first leads to.
    fn is_read(files: Vec<String>) -> bool {
        let root = tempfile::tempdir().unwrap();
        for (number, text) in files.into_iter().enumerate() {
            std::fs::write(root.path().join(number.to_string()), text).unwrap();
        }
        let (config, urls) = Default::default();
        let mut reader = Reader { config, home: None, repository: None, urls, weight: 0 };
        reader.add(ConfigFile::read(root.path().join("0"), false), true, 0);
        reader.config.get("a.b").is_some()
    }

    #[test]
    fn reading_stops_at_each_of_its_limits() {
        let (last, include) = (|| "[a]b\n".to_owned(), |n: usize| format!("[include]path={n}\n"));
        for past in [0, 1] {
            let large = vec![last() + &"#".repeat((1 << 20) - 5 + past)];
            let deep = (1..=10 + past).map(include).chain([last()]).collect();
            let mut wide = vec![String::new(); 64 + past];
            (wide[0], wide[63 + past]) = ((1..64 + past).map(include).collect(), last());
            assert_eq!([large, deep, wide].map(is_read), [past == 0; 3]);
        }
    }
}
