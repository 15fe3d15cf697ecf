//! Tables of how known toolchains and their caches are laid out.

/// Where a folder is if no variable names it: a base folder, and the path below that.
#[derive(Clone, Copy)]
pub(super) enum DefaultPath {
    Home(&'static str),
    /// `XDG_DATA_HOME`.
    Data(&'static str),
    /// `XDG_CACHE_HOME`.
    Cache(&'static str),
    /// `XDG_CONFIG_HOME`.
    Config(&'static str),
    /// The first folder of `GOPATH`.
    Go(&'static str),
}

/// A version manager, such as pyenv. Its folder is shown whole if the PATH leads into it.
pub(super) struct VersionManager {
    /// It names the folder, for the caller and in the sandbox.
    pub variable: &'static str,
    pub default: DefaultPath,
    /// A program that needs the folder, wherever on the PATH it is.
    pub program: &'static str,
}

const fn manager(
    variable: &'static str,
    default: DefaultPath,
    program: &'static str,
) -> VersionManager {
    VersionManager { variable, default, program }
}

pub(super) const MANAGERS: [VersionManager; 11] = [
    manager("RUSTUP_HOME", DefaultPath::Home(".rustup"), "rustup"),
    manager("PYENV_ROOT", DefaultPath::Home(".pyenv"), "pyenv"),
    manager("RBENV_ROOT", DefaultPath::Home(".rbenv"), "rbenv"),
    manager("NODENV_ROOT", DefaultPath::Home(".nodenv"), "nodenv"),
    manager("GOENV_ROOT", DefaultPath::Home(".goenv"), "goenv"),
    manager("NVM_DIR", DefaultPath::Home(".nvm"), "nvm"),
    manager("VOLTA_HOME", DefaultPath::Home(".volta"), "volta"),
    manager("SDKMAN_DIR", DefaultPath::Home(".sdkman"), "sdk"),
    manager("ASDF_DATA_DIR", DefaultPath::Home(".asdf"), "asdf"),
    manager("MISE_DATA_DIR", DefaultPath::Data("mise"), "mise"),
    manager("UV_PYTHON_INSTALL_DIR", DefaultPath::Data("uv/python"), "uv"),
];

/// Variables that name an installation, whose `bin` counts as if it were on the PATH.
pub(super) const INSTALLATIONS: [&str; 4] = ["JAVA_HOME", "GOROOT", "VIRTUAL_ENV", "CONDA_PREFIX"];

/// Variables that reach the sandbox as they are, beside `INSTALLATIONS`.
pub(super) const CHOICES: [&str; 13] = [
    "RUSTUP_TOOLCHAIN",
    "PYENV_VERSION",
    "RBENV_VERSION",
    "NODENV_VERSION",
    "GOENV_VERSION",
    "GOTOOLCHAIN",
    "ASDF_DIR",
    "CONDA_DEFAULT_ENV",
    "CONDA_EXE",
    "MAMBA_ROOT_PREFIX",
    "DOTNET_ROOT",
    "HOMEBREW_PREFIX",
    "HOMEBREW_CELLAR",
];

/// Variables that name the certificates to trust.
pub(super) const CERTIFICATES: [&str; 10] = [
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "NODE_EXTRA_CA_CERTS",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "NIX_SSL_CERT_FILE",
];

/// The names of an installation's folder of programs.
pub(super) const PROGRAM_FOLDERS: [&str; 4] = ["bin", "sbin", "shims", "condabin"];

/// A folder that has all the paths in one of these lists holds a toolchain and nothing else.
pub(super) const MARKERS: [&[&str]; 10] = [
    &["pyvenv.cfg"],
    &["conda-meta"],
    &["Cellar"],
    &["shims", "versions"],
    &["shims", "installs"],
    &["bin/go", "pkg/tool"],
    &["bin/java", "release"],
    &["bin/node", "include/node"],
    &["bin/m2.conf"],
    &["bin/rustc", "lib/rustlib"],
];

/// The parts that are shown of any other folder above a `bin`.
pub(super) const PARTS: [&str; 6] = ["lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"];

/// Folders of further installations, which lie one or two levels down.
pub(super) const VERSION_FOLDERS: [&str; 7] =
    ["versions", "installs", "candidates", "envs", "toolchains", "image", "Cellar"];

/// An installation's folders that are searched for `PRIVATE` names too.
pub(super) const SETTINGS: [&str; 9] =
    ["etc", "conf", "pkgs", "tools", "libexec", "bin", "conda", "activate.d", "conda-meta"];

/// Names in an installation that may hold credentials or a service's data, each with what a
/// program can read in its place.
pub(super) const PRIVATE: [(&str, &str); 27] = [
    (".aws", ""),
    (".condarc", ""),
    (".env", ""),
    (".git", ""),
    (".git-credentials", ""),
    (".mambarc", ""),
    (".netrc", ""),
    (".npmrc", ""),
    (".pypirc", ""),
    (".ssh", ""),
    (".yarnrc", ""),
    (".yarnrc.yml", ""),
    ("auth.json", "{}\n"),
    ("condarc", ""),
    ("condarc.d", ""),
    ("credentials", ""),
    ("credentials.json", "{}\n"),
    ("credentials.toml", ""),
    ("gradle.properties", ""),
    ("npmrc", ""),
    ("pip.conf", ""),
    ("settings-security.xml", "<settingsSecurity/>\n"),
    ("settings.xml", "<settings/>\n"),
    ("urls", ""),
    ("urls.txt", ""),
    ("uv.toml", ""),
    ("var", ""),
];

/// Folders that hold all kinds of things, so that no toolchain brings one in whole.
pub(super) const SHARED: [&str; 9] =
    ["/home", "/opt", "/srv", "/mnt", "/media", "/tmp", "/var/tmp", "/var/lib", "/root"];
pub(super) const SHARED_IN_HOME: [&str; 9] = [
    ".local/share",
    ".local/state",
    ".config",
    ".cache",
    ".cargo",
    ".m2",
    ".gradle",
    ".docker",
    ".kube",
];

/// Folders of which no toolchain brings in any part.
pub(super) const CLOSED: [&str; 7] =
    ["/proc", "/sys", "/dev", "/etc", "/boot", "/usr/etc", "/usr/local/etc"];
pub(super) const CLOSED_IN_HOME: [&str; 3] = [".ssh", ".gnupg", ".aws"];

/// How a package manager in the sandbox is pointed to its cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CacheRedirect {
    /// By the cache's own variable.
    Variable,
    /// By a link at this path in the sandbox's home.
    Link(&'static str),
    /// By a `CARGO_HOME` at the caller's path. At any other, cargo would rebuild every dependency
    /// that the user has built, and the user's cargo would do so again.
    CargoHome,
}

/// A package manager's cache, and how to find it.
pub(super) struct KnownCache {
    /// Its name in a session's folder.
    pub name: &'static str,
    /// It is set up if one of these is on the PATH.
    pub programs: &'static [&'static str],
    pub variable: &'static str,
    pub default: DefaultPath,
    /// The cache's place in that folder, if the rest may hold credentials or logs.
    pub part: &'static str,
    pub redirect: CacheRedirect,
}

const fn cache(
    name: &'static str,
    programs: &'static [&'static str],
    (variable, default, part): (&'static str, DefaultPath, &'static str),
    redirect: CacheRedirect,
) -> KnownCache {
    KnownCache { name, programs, variable, default, part, redirect }
}

pub(super) const CACHES: [KnownCache; 12] = {
    use CacheRedirect::{CargoHome, Link, Variable};
    use DefaultPath::{Cache, Data, Go, Home};
    let (gradle, pnpm) = ("GRADLE_USER_HOME", ".local/share/pnpm/store");
    [
        cache("cargo", &["cargo"], ("CARGO_HOME", Home(".cargo"), "registry"), CargoHome),
        cache("cargo-git", &["cargo"], ("CARGO_HOME", Home(".cargo"), "git"), CargoHome),
        cache(
            "npm",
            &["npm"],
            ("npm_config_cache", Home(".npm"), "_cacache"),
            Link(".npm/_cacache"),
        ),
        cache("pnpm", &["pnpm"], ("PNPM_HOME", Data("pnpm"), "store"), Link(pnpm)),
        cache("yarn", &["yarn"], ("YARN_CACHE_FOLDER", Cache("yarn"), ""), Link(".cache/yarn")),
        cache("pip", &["python3", "python"], ("PIP_CACHE_DIR", Cache("pip"), ""), Variable),
        cache("uv", &["uv"], ("UV_CACHE_DIR", Cache("uv"), ""), Variable),
        cache("go", &["go"], ("GOMODCACHE", Go("pkg/mod"), ""), Variable),
        cache("go-build", &["go"], ("GOCACHE", Cache("go-build"), ""), Variable),
        cache(
            "maven",
            &["java"],
            ("MAVEN_USER_HOME", Home(".m2"), "repository"),
            Link(".m2/repository"),
        ),
        cache(
            "gradle",
            &["java"],
            (gradle, Home(".gradle"), "caches/modules-2"),
            Link(".gradle/caches/modules-2"),
        ),
        cache(
            "gradle-wrapper",
            &["java"],
            (gradle, Home(".gradle"), "wrapper"),
            Link(".gradle/wrapper"),
        ),
    ]
};

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_sends_every_variable_that_is_read_here() {
        let managers = MANAGERS.iter().map(|manager| manager.variable);
        let caches = CACHES.iter().map(|cache| cache.variable);
        for name in managers.chain(caches).chain(INSTALLATIONS).chain(CHOICES).chain(CERTIFICATES) {
            assert!(cavvy_proto::is_toolchain_variable(name), "{name}");
        }
    }
}
