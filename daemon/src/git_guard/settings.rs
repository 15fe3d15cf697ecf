//! What git's settings mean for a sandbox: which are credentials, which name files that git runs,
//! and which of the user's are passed in.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cavvy_files::patterns::escape;
use cavvy_sandbox::{HOME, OWN};

use super::config::{self, GitConfig};
use super::config_file::ConfigFile;
use super::syntax::{self, Setting};

/// A key with one of these in its name holds a credential.
const SECRET_WORDS: [&str; 6] = ["extraheader", "pass", "token", "secret", "apikey", "api-key"];

/// The keys, in any section, whose value is a command.
const COMMANDS: [&str; 18] = [
    "askpass",
    "clean",
    "cmd",
    "command",
    "difffilter",
    "driver",
    "editor",
    "external",
    "fsmonitor",
    "gitproxy",
    "helper",
    "pager",
    "process",
    "program",
    "smudge",
    "sshcommand",
    "textconv",
    "uploadpack",
];

/// The user's settings without which `git status` would differ in the sandbox.
const LINE_ENDS: [&str; 2] = ["core.autocrlf", "core.eol"];
const IDENTITY: [&str; 6] =
    ["user.name", "user.email", "author.name", "author.email", "committer.name", "committer.email"];

/// A clean filter that fails for a cover, which is a read-only file in memory. Once a file's
/// placeholders were committed, the user's `git reset --hard` would put them over the real values.
const REFUSE_COVER: &str = "if [ -e %f ] && [ ! -w %f ] && [ \"$(stat -fc %%T -- %f)\" = tmpfs ]; \
    then echo %f is hidden by cavvy, and must stay out of git >&2; exit 1; fi; cat";

/// What a sandbox should see in place of a repository's file, unless it can see the file itself.
/// If the workdir has another path inside, `core.worktree` goes as well.
pub fn stand_in(file: &ConfigFile, is_moved: bool) -> Option<String> {
    let kept = file.settings().iter().filter(|setting| !(is_moved && setting.is("core.worktree")));
    let kept: Vec<_> = kept.filter_map(without_credentials).collect();
    (file.settings.as_ref() != Ok(&kept)).then(|| syntax::write(&kept))
}

/// Whether a file is a whole configuration, and has a credential in it.
pub fn has_credentials(file: &ConfigFile) -> bool {
    let is_secret = |setting: &Setting| without_credentials(setting).as_ref() != Some(setting);
    file.settings.as_ref().is_ok_and(|settings| settings.iter().any(is_secret))
}

fn without_credentials(setting: &Setting) -> Option<Setting> {
    let Setting { section, subsection, key, value } = setting;
    if section == "credential" || SECRET_WORDS.iter().any(|word| key.contains(word)) {
        return None;
    }
    let value = value.as_deref().map(|value| match value.rsplit_once('@') {
        // A proxy needs no scheme.
        Some((_, host)) if key == "proxy" && !value.contains("://") => host.to_owned(),
        _ => without_logins(value),
    });
    Some(Setting {
        subsection: subsection.as_deref().map(without_logins),
        value,
        ..setting.clone()
    })
}

/// Takes the user and password out of each URL. A token can stand in for either, but not for ssh.
pub fn without_logins(text: &str) -> String {
    let mut parts = text.split("://");
    let mut kept = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let authority = part.split(['/', ' ', '\t', '\n']).next().unwrap_or_default();
        let login = authority.rfind('@').map_or("", |at| &part[..=at]);
        let is_harmless = kept.ends_with("ssh") && !login.contains(':');
        kept += "://";
        kept += if is_harmless { part } else { &part[login.len()..] };
    }
    kept
}

/// The folders from which git could take hooks in the checkout at `top`, beside its own.
pub fn hook_folders(config: &GitConfig, top: &Path, home: Option<&Path>) -> Vec<PathBuf> {
    let settings = config.files.iter().flat_map(ConfigFile::settings);
    let named =
        settings.filter(|setting| setting.is("core.hookspath") && !setting.text().is_empty());
    let folders = named.map(|setting| config::path(setting.text(), top, home));
    // husky's hooks in `.husky/_` only call the scripts one folder up.
    let scripts =
        |folder: &Path| folder.parent().filter(|_| folder.ends_with("_")).map(Path::to_owned);
    folders.flat_map(|folder| [scripts(&folder), Some(folder)]).flatten().collect()
}

/// The existing files that the configured commands name.
pub fn scripts(config: &GitConfig, top: &Path, home: Option<&Path>) -> Vec<PathBuf> {
    let settings = config.files.iter().flat_map(ConfigFile::settings);
    let commands = settings.filter(|it| COMMANDS.contains(&&*it.key) || it.section == "pager");
    let words = commands.filter_map(|setting| shlex::split(setting.text().trim_start_matches('!')));
    words
        .flatten()
        .map(|word| config::path(&word, top, home))
        .filter(|path| path.is_file())
        .collect()
}

pub fn has_identity(config: &GitConfig) -> bool {
    let is_set = |name: &str| config.get(name).is_some();
    ["name", "email"]
        .iter()
        .all(|key| is_set(&format!("user.{key}")) || is_set(&format!("author.{key}")))
}

/// The files that stand for the user's configuration inside. `unlisted` are paths from the top of
/// the checkout that git should take for ignored, and refuse to add.
pub fn for_sandbox(
    config: &GitConfig,
    home: Option<&Path>,
    commits: bool,
    unlisted: impl Iterator<Item = PathBuf>,
) -> Vec<(PathBuf, String)> {
    // Whoever else owns a repository is `nobody` inside. Maintenance would be killed halfway at
    // `done`.
    let fixed = [("safe.directory", "*"), ("gc.auto", "0"), ("maintenance.auto", "false")];
    let line_ends = LINE_ENDS.iter().filter_map(|name| Some((*name, config.users(name)?)));
    let identity =
        IDENTITY.iter().filter(|_| commits).filter_map(|name| Some((*name, config.get(name)?)));
    let mut settings: Vec<_> = fixed
        .into_iter()
        .chain(line_ends)
        .chain(identity)
        .map(|(name, value)| Setting::new(name, value))
        .collect();

    let named = config.users("core.excludesfile").map(|it| config::path(it, Path::new("/"), home));
    let users = named.or(config::users_folder(home).map(|folder| folder.join("ignore")));
    let mut ignored = users.and_then(|path| super::read(&path).ok()).unwrap_or_default();
    let mut filtered = BTreeSet::new();
    for path in unlisted {
        ignored += &format!("\n/{}", pattern(&path, "\\ "));
        // By name, since a repository that the agent makes may have another top.
        let name = path.file_name().map(|name| pattern(name.as_ref(), "[[:space:]]"));
        filtered.extend(name.map(|name| format!("**/{name} filter=cavvy\n")));
    }
    let mut files = Vec::new();
    for (key, name, text) in [
        ("core.excludesfile", "ignore", ignored),
        ("core.attributesfile", "attributes", filtered.iter().map(String::as_str).collect()),
    ] {
        if !text.is_empty() {
            let path = format!("{OWN}/git/{name}");
            settings.push(Setting::new(key, &path));
            files.push((path.into(), text));
        }
    }
    if !filtered.is_empty() {
        let filter = [("clean", REFUSE_COVER), ("smudge", "cat"), ("required", "true")];
        settings.extend(filter.map(|(key, value)| Setting {
            subsection: Some("cavvy".into()),
            ..Setting::new(&format!("filter.{key}"), value)
        }));
    }
    files.push((Path::new(HOME).join(".gitconfig"), syntax::write(&settings)));
    files
}

/// A pattern for this path that fits into one line of git's files, where a space is written as `space`.
fn pattern(path: &Path, space: &str) -> String {
    let pattern = escape(&path.to_string_lossy()).replace("\\ ", space);
    ["\\\n", "\\\r", "\\\t"].iter().fold(pattern, |pattern, control| pattern.replace(control, "?"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_leave_urls_and_all_else_stays() {
        for (text, expected) in [
            ("https://token@example.com/a@b", "https://example.com/a@b"),
            (
                "!f http://u:p@ss@example.com https://t@example.com",
                "!f http://example.com https://example.com",
            ),
            ("ssh://u:p@example.com/a", "ssh://example.com/a"),
            ("ssh://git@example.com/a", "ssh://git@example.com/a"),
            ("git@example.com:a", "git@example.com:a"),
        ] {
            assert_eq!(without_logins(text), expected);
        }
    }
}
