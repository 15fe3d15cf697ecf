//! Which environment variables a client passes on. The lists are in `variables.txt`, from which
//! the Python package is built too.

use std::ffi::OsString;
use std::sync::LazyLock;

/// A provider that works with no configuration, and the variables that hold its key and its URL.
#[derive(Debug, Clone, Copy)]
pub struct UsualProvider {
    pub name: &'static str,
    /// The usual spelling, for messages.
    pub key_variable: &'static str,
    pub url_variable: &'static str,
    /// Those that go with the key and the URL, such as for headers.
    pub further_variables: &'static [&'static str],
    keys: &'static str,
    urls: &'static str,
}

impl UsualProvider {
    pub fn named(name: &str) -> Option<&'static Self> {
        USUAL_PROVIDERS.iter().find(|usual| usual.name == name)
    }

    /// Every spelling of the key's variable. The first that is set wins.
    pub fn key_variables(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.keys.split(',')
    }

    /// The same for the URL.
    pub fn url_variables(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.urls.split(',')
    }
}

/// The providers whose keys and URLs a client takes from its environment.
pub static USUAL_PROVIDERS: LazyLock<Vec<UsualProvider>> = LazyLock::new(|| {
    let first = |names: &'static str| names.split(',').next().unwrap_or(names);
    let provider = |it: &'static [&'static str]| UsualProvider {
        name: it[0],
        key_variable: first(it[1]),
        url_variable: first(it[2]),
        further_variables: &it[3..],
        keys: it[1],
        urls: it[2],
    };
    lines("provider").map(provider).collect()
});

/// The value of one of this process's variables. An empty one counts as unset.
pub fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// The variable that an entry of `SessionOptions.secrets` names.
pub fn secret_name(entry: &str) -> &str {
    entry.split_once('@').map_or("", |(name, _)| name.trim())
}

/// Whether a variable says how to reach the network: a proxy, or the certificates to trust.
pub fn is_network_variable(name: &str) -> bool {
    is_listed("network", &name.to_ascii_uppercase())
}

/// Whether a variable belongs in `InstallRequest.env`.
pub fn is_npm_variable(name: &str) -> bool {
    is_network_variable(name) || name.to_ascii_lowercase().starts_with("npm_config_")
}

/// Whether a variable chooses the language, the time zone or the kind of terminal.
pub fn is_locale_variable(name: &str) -> bool {
    is_listed("locale", name)
}

/// Whether a variable belongs in `TerminalSettings.env`.
pub fn is_terminal_variable(name: &str) -> bool {
    is_listed("terminal", name)
}

/// Whether a variable says where a toolchain or its files are, or which version of it to use.
pub fn is_toolchain_variable(name: &str) -> bool {
    is_listed("toolchain", name)
}

/// Whether a daemon that a client starts inherits a variable.
pub fn is_daemon_variable(name: &str) -> bool {
    (is_listed("daemon", name) || is_network_variable(name)) && !is_listed("daemon_secret", name)
}

/// Whether a variable holds a path, which such a daemon needs in absolute form.
pub fn is_daemon_path_variable(name: &str) -> bool {
    is_listed("daemon_path", name)
}

fn is_listed(list: &str, name: &str) -> bool {
    let matches = |it: &&str| it.strip_suffix('*').map_or(*it == name, |it| name.starts_with(it));
    lines(list).flatten().any(matches)
}

/// The members on each of a list's lines.
fn lines(list: &str) -> impl Iterator<Item = &'static [&'static str]> {
    static LINES: LazyLock<Vec<Vec<&str>>> = LazyLock::new(|| {
        let lines = include_str!("../variables.txt").lines().filter(|it| !it.starts_with('#'));
        lines.map(|line| line.split_whitespace().collect()).collect()
    });
    LINES.iter().filter(move |words| words.first() == Some(&list)).map(|words| &words[1..])
}
