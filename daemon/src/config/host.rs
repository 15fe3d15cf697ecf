//! The host's ceiling: the limits under `[host]`, which no request can loosen. A list that is
//! absent allows a local caller anything, and a remote caller or a hub nothing.

use std::fmt::Display;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};

use cavvy_egress::{Ceiling, HostPattern, NetworkRules, SecretRule};
use cavvy_sandbox::Isolation;
use reqwest::Url;
use serde::Deserialize;

use super::roots::Roots;
use crate::request::options::{Grants, Options, Permissions, mount_path};
use crate::request::{Caller, Dollars, Reason, Refusal};
use crate::text::sample;

/// The `[host]` table: the most that any session on this machine may do.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HostCeiling {
    pub max_running: NonZeroUsize,
    pub isolation: Isolation,
    /// Whether a sandbox without namespaces may have a workdir whose `.git` it can then write to.
    pub unprotected_git: bool,
    /// For a turn with its sub-agents, or for the attempts at one prompt.
    pub max_cost: Option<Dollars>,
    /// For all turns in a UTC day.
    pub max_daily_cost: Option<Dollars>,
    max_permissions: Permissions,
    workdirs: Roots,
    mounts: Roots,
    base_urls: Option<Vec<BaseUrl>>,
    forward_ports: Option<Vec<NonZeroU16>>,
    allow_hosts: Option<Vec<HostPattern>>,
    policies: Vec<PathBuf>,
    /// The canonical folder that holds uploaded and cloned workdirs, which `workdirs` need not list.
    #[serde(skip)]
    pub(super) uploads: Option<PathBuf>,
}

impl Default for HostCeiling {
    fn default() -> Self {
        Self {
            max_running: const { NonZeroUsize::new(32).unwrap() },
            isolation: Isolation::default(),
            unprotected_git: false,
            max_cost: None,
            max_daily_cost: None,
            max_permissions: Permissions::Full,
            workdirs: Roots::default(),
            mounts: Roots::default(),
            base_urls: None,
            forward_ports: None,
            allow_hosts: None,
            policies: Vec::new(),
            uploads: None,
        }
    }
}

impl HostCeiling {
    pub fn policy_files(&self) -> impl Iterator<Item = PathBuf> {
        self.policies.iter().map(|path| crate::home::expand(path))
    }

    /// A new session's defaults, brought under the ceiling.
    pub fn lower(&self, defaults: Options) -> Options {
        let permissions = Some(self.max_permissions).filter(|most| *most < Permissions::Full);
        defaults.within(&Options { permissions, ..Options::default() })
    }

    /// Refuses options that exceed the ceiling, including those of sub-agents. It may block.
    pub fn check(&self, options: &Options) -> Result<(), Refusal> {
        self.check_below(options, Permissions::default())
    }

    fn check_below(&self, options: &Options, inherited: Permissions) -> Result<(), Refusal> {
        let permissions = options.permissions.unwrap_or(inherited);
        if permissions > self.max_permissions {
            let message = "this host does not allow those permissions; ask for fewer with \
                           --permissions, or raise `max_permissions` under [host]";
            return Err(Refusal::new(Reason::HostForbids, message));
        }
        // Every grant is named here, so that a new one does not compile until it is considered.
        // `mounts` and `agents` are checked below, hosts, secrets and ports by `network`, and the host
        // of `repo` as one of those, for each clone and push. The others give access only to the workdir
        // and the provider, which are checked elsewhere.
        #[rustfmt::skip]
        let Grants {
            mounts, agents, allow_hosts: _, secrets: _, forward_in: _, forward_out: _, repo: _,
            git: _, env: _, show: _, background: _, no_undo: _, provider_tools: _, until: _, tools: _,
        } = options.grants();
        for mount in mounts {
            let path = mount_path(mount);
            if !self.mounts.reaches(&crate::home::expand(path.as_ref())) {
                return Err(forbids(format!("the mount {}", sample(path)), "mounts"));
            }
            if mount.ends_with(":rw") {
                self.check_writing("a writable mount")?;
            }
        }
        self.network(options)?;
        agents.iter().try_for_each(|agent| self.check_below(&agent.options, permissions))
    }

    /// Refuses something that changes the host's files, on a host that lets nothing do so.
    pub fn check_writing(&self, what: &str) -> Result<(), Refusal> {
        allow(self.max_permissions > Permissions::ReadOnly, what, "max_permissions")
    }

    /// What a sandbox with these options may reach.
    pub fn network(&self, options: &Options) -> Result<NetworkRules, Refusal> {
        let ports = self.forward_ports.as_ref();
        let ceiling = Ceiling {
            hosts: self.allow_hosts.clone(),
            ports: ports.map(|ports| ports.iter().map(|port| port.get()).collect()),
        };
        let Options { allow_hosts, secrets, forward_in, forward_out, .. } = options;
        let rules = NetworkRules::new(allow_hosts, forward_in, forward_out, ceiling)
            .and_then(|rules| rules.with_secrets(secrets))
            .map_err(Refusal::invalid)?;
        rules.excess().map_or(Ok(rules), |(what, key)| Err(forbids(what, key)))
    }

    /// Follows the links of a workdir as a caller gave it. A path outside the ceiling is refused
    /// in the same words whether it exists or not. It may block.
    pub fn resolve_workdir(&self, path: &str) -> Result<std::io::Result<PathBuf>, Refusal> {
        let reaches = self.is_upload(path.as_ref()) || self.workdirs.reaches(path.as_ref());
        let real = reaches.then(|| std::fs::canonicalize(path));
        real.filter(|real| real.as_ref().map_or(true, |real| self.holds_workdir(real)))
            .ok_or_else(|| forbidden_workdir(path))
    }

    /// Refuses a stored session's workdir, which need not exist any more.
    pub fn check_workdir(&self, path: &str) -> Result<(), Refusal> {
        self.holds_workdir(path.as_ref()).then_some(()).ok_or_else(|| forbidden_workdir(path))
    }

    fn holds_workdir(&self, path: &Path) -> bool {
        self.is_upload(path) || self.workdirs.contains(path)
    }

    /// Where a session's workdir is, if it was uploaded or cloned.
    pub fn upload(&self, session: &str) -> Option<PathBuf> {
        Some(self.uploads.as_ref()?.join(session))
    }

    fn is_upload(&self, path: &Path) -> bool {
        path.file_name().is_some()
            && path.parent().is_some_and(|up| Some(up) == self.uploads.as_deref())
    }

    /// Whether a caller's paths have to pass [`HostCeiling::check_named_workdir`]. A member of the group
    /// whom no list bounds can reach all that the daemon's user can anyway.
    pub fn binds(&self, caller: &Caller) -> bool {
        caller.remote || (self.workdirs.is_set() && !caller.account.sees_all)
    }

    /// Refuses a workdir that is not listed, or that leads to other callers' uploads. It may block.
    pub fn check_named_workdir(&self, path: &str) -> Result<(), Refusal> {
        if !self.workdirs.is_set() {
            let message = "this host lists no `workdirs` under [host], so a remote caller can name no \
                           folder there; use --repo or a hub's --upload, or list some in the daemon's \
                           configuration";
            return Err(Refusal::new(Reason::HostForbids, message));
        }
        let is_allowed = !Path::new(path).is_absolute()
            || (self.workdirs.reaches(path.as_ref()) && !self.shows_uploads(path.as_ref()));
        is_allowed.then_some(()).ok_or_else(|| forbidden_workdir(path))
    }

    fn shows_uploads(&self, path: &Path) -> bool {
        self.uploads.as_ref().filter(|it| it.exists()).is_some_and(|uploads| {
            let real = path.canonicalize().unwrap_or_else(|_| path.into());
            real.starts_with(uploads) || uploads.starts_with(real)
        })
    }

    /// Refuses mounts that lead to other callers' uploads, and for a remote caller the mounts, hosts
    /// and ports whose list is absent. Entries that the `configured` defaults and profiles have are
    /// the host's own choice. It may block.
    pub fn check_named<'a>(
        &self,
        caller: &Caller,
        options: &Options,
        configured: impl Iterator<Item = &'a Options> + Clone,
    ) -> Result<(), Refusal> {
        let named = |list: fn(&Options) -> &Vec<String>| -> Vec<String> {
            let is_named = |entry: &&String| !configured.clone().any(|it| list(it).contains(entry));
            list(options).iter().filter(is_named).cloned().collect()
        };
        for mount in named(|it| &it.mounts).iter().filter(|_| self.binds(caller)) {
            let path = mount_path(mount);
            let what = format!("the mount {}", sample(path));
            if caller.remote && !self.mounts.is_set() {
                return Err(unlisted(what, "mounts"));
            }
            allow(!self.shows_uploads(&crate::home::expand(path.as_ref())), what, "mounts")?;
        }
        if !caller.remote {
            return Ok(());
        }
        let mut hosts = named(|it| &it.allow_hosts);
        for entry in named(|it| &it.secrets) {
            hosts.push(entry.parse::<SecretRule>().map_err(Refusal::invalid)?.place());
        }
        if let Some(host) = hosts.first().filter(|_| self.allow_hosts.is_none()) {
            return Err(unlisted(format!("the host {}", sample(host)), "allow_hosts"));
        }
        if self.forward_ports.is_none() {
            let (inward, outward) = (named(|it| &it.forward_in), named(|it| &it.forward_out));
            let no_ports = Ceiling { hosts: None, ports: Some(Default::default()) };
            let rules =
                NetworkRules::new(&hosts, &inward, &outward, no_ports).map_err(Refusal::invalid)?;
            return rules.excess().map_or(Ok(()), |(what, key)| Err(unlisted(what, key)));
        }
        Ok(())
    }

    /// Whether a request may bring this canonical path into a sandbox.
    pub fn allows_mount(&self, path: &Path) -> bool {
        self.mounts.contains(path)
    }

    /// The same for any path, with an answer that does not tell whether it exists. It may block.
    pub fn reaches_mount(&self, path: &Path) -> bool {
        self.mounts.reaches(path)
    }

    /// As [`HostCeiling::allows_mount`], for a part of the workdir's repository that lies outside the workdir. An absent
    /// `mounts` does not open the rest of the host to a workdir that names it as its repository.
    pub fn allows_repository(&self, workdir: &Path, path: &Path) -> bool {
        if self.is_upload(workdir) {
            return path.starts_with(workdir);
        }
        match (self.workdirs.is_set(), self.mounts.is_set()) {
            (true, true) => self.workdirs.contains(path) || self.mounts.contains(path),
            (true, false) => self.workdirs.contains(path),
            (false, _) => true,
        }
    }

    /// Where runtimes are looked for: the folders of a caller's PATH that may be brought into a
    /// sandbox, and then the daemon's own PATH. It may block.
    pub fn search_path(&self, callers: String) -> String {
        if !self.mounts.is_set() {
            return callers;
        }
        let own = std::env::var("PATH").unwrap_or_default();
        let allowed = callers.split(':').filter(|folder| self.mounts.reaches(folder.as_ref()));
        allowed.chain([own.as_str()]).collect::<Vec<_>>().join(":")
    }

    /// Whether a caller may choose a program that runs outside any sandbox, and its variables.
    /// Such a program could do all that the ceiling forbids.
    pub fn trusts_callers(&self) -> bool {
        let limits = [
            self.max_permissions < Permissions::Full,
            self.workdirs.is_set(),
            self.mounts.is_set(),
            self.base_urls.is_some(),
            self.forward_ports.is_some(),
            self.allow_hosts.is_some(),
            !self.policies.is_empty(),
            self.max_cost.or(self.max_daily_cost).is_some(),
        ];
        !limits.contains(&true)
    }

    /// Refuses the URL of a provider that a request brings.
    pub fn check_brought_url(&self, caller: &Caller, url: &Url) -> Result<(), Refusal> {
        if caller.remote && self.base_urls.is_none() {
            return Err(unlisted("a provider's key or URL", "base_urls"));
        }
        self.check_base_url(url)
    }

    fn check_base_url(&self, url: &Url) -> Result<(), Refusal> {
        let allowed =
            self.base_urls.as_ref().is_none_or(|all| all.iter().any(|base| base.has(url)));
        // A URL's user and query may hold a key.
        let shown = format!("{}{}", url.origin().ascii_serialization(), url.path());
        allow(allowed, format!("the base URL {}", sample(&shown)), "base_urls")
    }
}

/// A URL, and those below it.
#[derive(Debug, Deserialize)]
#[serde(try_from = "String")]
struct BaseUrl(Url);

impl TryFrom<String> for BaseUrl {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.map(Self).ok_or("a base URL must begin with http:// or https://")
    }
}

impl BaseUrl {
    fn has(&self, url: &Url) -> bool {
        let rest = |url: &Url| {
            let (password, query) =
                (url.password().map(String::from), url.query().map(String::from));
            (url.origin(), url.username().to_owned(), password, query)
        };
        let below = url.path().strip_prefix(self.0.path().trim_end_matches('/'));
        // Some servers decode `..%2f`, or drop the `;` of `..;`, and so would leave the path.
        let plain = |below: &str| {
            below.is_empty() || (below.starts_with('/') && !below.contains(['%', ';']))
        };
        rest(url) == rest(&self.0) && below.is_some_and(plain)
    }
}

fn allow(allowed: bool, what: impl Display, key: &str) -> Result<(), Refusal> {
    if allowed { Ok(()) } else { Err(forbids(what, key)) }
}

fn forbidden_workdir(path: &str) -> Refusal {
    forbids(format!("the workdir {}", sample(path)), "workdirs")
}

fn unlisted(what: impl Display, key: &str) -> Refusal {
    let message = format!(
        "this host lists no `{key}` under [host], so a remote caller cannot have {what}; do without \
         it, or add that list to the daemon's configuration"
    );
    Refusal::new(Reason::HostForbids, message)
}

fn forbids(what: impl Display, key: &str) -> Refusal {
    let message = format!(
        "this host does not allow {what}; do without it, or widen `{key}` under [host] in the \
         daemon's configuration"
    );
    Refusal::new(Reason::HostForbids, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn base_urls_are_compared_as_urls() {
        let host: HostCeiling = toml::from_str("base_urls = ['https://example.com/v1/']").unwrap();
        for (url, allowed) in [
            ("https://example.com/v1", true),
            ("HTTPS://EXAMPLE.com:443/v1/team/", true),
            ("http://example.com/v1", false),
            ("https://example.com:444/v1", false),
            ("https://example.com.example.org/v1", false),
            ("https://example.com@example.org/v1", false),
            ("https://me@example.com/v1", false),
            ("https://example.com/v10", false),
            ("https://example.com/v1/%2e%2e/admin", false),
            ("https://example.com/v1/..%2fadmin", false),
            ("https://example.com/v1?api_base=x", false),
        ] {
            assert_eq!(host.check_base_url(&url.parse().unwrap()).is_ok(), allowed, "{url}");
        }
    }

    #[test]
    fn sub_agents_are_bound_at_any_depth() {
        let ceiling =
            "max_permissions = 'edit'\nmounts = ['/srv/a']\nallow_hosts = ['example.com']";
        let host: HostCeiling = toml::from_str(ceiling).unwrap();
        for (refused, allowed) in [
            ("permissions = 'full'", "permissions = 'ask'"),
            ("mounts = ['/srv/b:rw']", "mounts = ['/srv/a:rw']"),
            ("allow_hosts = ['example.org']", "allow_hosts = ['example.com']"),
        ] {
            let check = |inner: &str| {
                let text = format!(
                    "permissions = 'edit'\n[[agents]]\n[[agents.options.agents]]\noptions.{inner}"
                );
                host.check(&toml::from_str(&text).unwrap()).map_err(|refusal| refusal.reason)
            };
            assert_eq!([check(refused), check(allowed)], [Err(Reason::HostForbids), Ok(())]);
        }
    }
}
