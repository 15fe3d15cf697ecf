//! The daemon's configuration file.

mod current;
mod explain;
mod fleet;
mod host;
mod loaded;
mod notify;
mod remote;
mod resources;
mod roots;
mod sources;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeTable, Deserializer};

pub use self::current::CurrentConfig;
pub use self::explain::Error;
pub use self::fleet::{Hub, HubUrl, check_runner_name, is_runner_name};
pub use self::host::HostCeiling;
pub use self::loaded::{Loaded, refusal};
pub use self::notify::{BodyFormat, Notify, Trigger};
pub use self::remote::Remote;
pub use self::resources::{MAX_PIDS, Resources};
use crate::gateway::{Price, ProviderConfig};
use crate::harness::{self, HarnessConfig, HarnessRegistry, McpServer};
use crate::home::expand;
use crate::request::{Options, Span};

/// The parsed configuration file.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// The group whose members may use the socket.
    pub socket_group: Option<String>,
    pub defaults: Options,
    pub profiles: BTreeMap<String, Options>,
    providers: BTreeMap<String, Spanned<ProviderConfig>>,
    prices: BTreeMap<String, Spanned<Price>>,
    harnesses: BTreeMap<Spanned<String>, HarnessConfig>,
    skills: BTreeMap<Spanned<String>, Skill>,
    mcp_servers: BTreeMap<Spanned<String>, McpServer>,
    notify: Vec<Spanned<Notify>>,
    pub host: HostCeiling,
    pub network: cavvy_egress::Upstream,
    pub limits: Limits,
    pub resources: Resources,
    pub retention: Retention,
    pub files: Files,
    remote: Option<Spanned<Remote>>,
    pub metrics: Option<remote::Metrics>,
    pub hub: Hub,
    pub runner: fleet::Runner,
    /// The harnesses that a session can choose.
    #[serde(skip)]
    pub harness_registry: HarnessRegistry,
    /// The file as it was written, for a reload to compare.
    #[serde(skip)]
    text: toml::Table,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Skill {
    /// A folder that holds a `SKILL.md`.
    path: PathBuf,
}

/// The `[limits]` table. `docs/reference/configuration.md` says what happens at each limit.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub max_queued: u16,
    pub max_warm: u16,
    pub max_open: u16,
    pub idle: Span,
    pub close_after: Span,
    pub drain: Span,
    pub stall: Span,
    pub tool_stall: Span,
    pub retries: Option<u32>,
    pub retry_wait: Span,
    pub provider_silence: Span,
    pub corrections: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_queued: 256,
            max_warm: 16,
            max_open: 4096,
            idle: Span::seconds(600),
            close_after: Span::seconds(24 * 3600),
            drain: Span::seconds(10),
            stall: Span::seconds(60),
            tool_stall: Span::seconds(2 * 3600),
            retries: None,
            retry_wait: Span::seconds(600),
            provider_silence: Span::seconds(600),
            corrections: 2,
        }
    }
}

/// The `[retention]` table: the age and the total size past which sessions are removed.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub max_age: Span,
    pub max_size_mb: u32,
    /// The same for the audit trail.
    pub audit_max_age: Span,
    pub audit_max_size_mb: std::num::NonZeroU16,
}

impl Default for Retention {
    fn default() -> Self {
        Self {
            max_age: Span::seconds(90 * 86_400),
            max_size_mb: 10_240,
            audit_max_age: Span::seconds(365 * 86_400),
            audit_max_size_mb: const { std::num::NonZeroU16::new(128).expect("it is not 0") },
        }
    }
}

/// The `[files]` table: the file tracker's limits. Those that are absent have the tracker's
/// default.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    max_files: Option<usize>,
    max_watches: Option<usize>,
    max_events: Option<usize>,
    max_store_mb: Option<u32>,
    max_file_mb: Option<u8>,
}

impl Files {
    pub fn limits(&self) -> cavvy_files::Limits {
        let default = cavvy_files::Limits::default();
        cavvy_files::Limits {
            max_files: self.max_files.unwrap_or(default.max_files),
            max_watches: self.max_watches.unwrap_or(default.max_watches),
            max_events: self.max_events.unwrap_or(default.max_events),
            store_bytes: self.max_store_mb.map(|mb| u64::from(mb) << 20),
            file_bytes: self.max_file_mb.map_or(default.file_bytes, |mb| u32::from(mb) << 20),
            ..default
        }
    }
}

/// Whether a configuration file has to exist.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Presence {
    Required,
    Optional,
}

impl Config {
    fn parse(path: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let text = &explain::decode(path, bytes)?;
        let wrong = |error| explain::parse_error(path, text, &error);
        let tree = DeTable::parse(text).map_err(wrong)?;
        let mut config = Self::deserialize(Deserializer::from(tree.clone())).map_err(wrong)?;
        config
            .check()
            .map_err(|(offset, message)| Error::at(path, text.as_bytes(), offset, message))?;
        config.text = toml::Table::deserialize(Deserializer::from(tree)).unwrap_or_default();
        Ok(config)
    }

    /// The value that the file gives a dotted key.
    fn written(&self, key: &str) -> Option<&toml::Value> {
        let mut names = key.split('.');
        let top = self.text.get(names.next()?)?;
        names.try_fold(top, |table, name| table.get(name))
    }

    /// Adds its harnesses. Finds what is well-formed but cannot work, and says at which byte.
    fn check(&mut self) -> Result<(), (usize, String)> {
        for provider in self.providers.values() {
            provider.get_ref().check().map_err(|message| (provider.span().start, message))?;
        }
        if let Some(remote) = &self.remote {
            remote.get_ref().check().map_err(|message| (remote.span().start, message))?;
        }
        for (at, entry) in self.notify.iter().enumerate() {
            entry.get_ref().check(at).map_err(|message| (entry.span().start, message))?;
        }
        for price in self.prices.values() {
            price.get_ref().check().map_err(|message| (price.span().start, message))?;
        }
        for (name, harness) in &self.harnesses {
            let configured = self.harness_registry.configure(name.get_ref(), harness);
            configured.map_err(|(at, message)| (at.unwrap_or(name.span().start), message))?;
        }
        let is_ours = |name: &&Spanned<String>| {
            harness::fold_name(name.get_ref()).split('_').next() == Some(harness::HOST_SERVER)
        };
        if let Some(name) = self.mcp_servers.keys().find(is_ours) {
            let message = "runtimes know cavvy's own tools as `host`; choose another name";
            return Err((name.span().start, message.into()));
        }
        for (name, server) in &self.mcp_servers {
            server.check().map_err(|message| (name.span().start, message.into()))?;
        }
        for name in self.skills.keys().chain(self.mcp_servers.keys()).chain(self.harnesses.keys()) {
            if !crate::text::is_word(name.get_ref()) {
                let message = "a name may have only letters, digits, `-` and `_`";
                return Err((name.span().start, message.into()));
            }
        }
        Ok(())
    }

    pub fn providers(&self) -> impl Iterator<Item = (&str, &ProviderConfig)> {
        self.providers.iter().map(|(name, provider)| (name.as_str(), provider.get_ref()))
    }

    pub fn notify(&self) -> impl Iterator<Item = &Notify> {
        self.notify.iter().map(Spanned::get_ref)
    }

    pub fn remote(&self) -> Option<&Remote> {
        self.remote.as_ref().map(Spanned::get_ref)
    }

    /// The configured price of a provider's model, or else the shipped one.
    pub fn price(&self, provider: &str, name: &str, shipped: Option<Price>) -> Option<Price> {
        match self.prices.get(&format!("{provider}/{name}")).or(self.prices.get(name)) {
            Some(configured) => Some(configured.get_ref().clone().with_limits_of(shipped)),
            None => shipped,
        }
    }

    pub fn harness(&self, name: &str) -> Option<&HarnessConfig> {
        self.harnesses.get(name)
    }

    pub fn skills(&self) -> impl Iterator<Item = (&str, PathBuf)> {
        self.skills.iter().map(|(name, skill)| (name.get_ref().as_str(), expand(&skill.path)))
    }

    pub fn mcp_servers(&self) -> impl Iterator<Item = (&str, &McpServer)> {
        self.mcp_servers.iter().map(|(name, server)| (name.get_ref().as_str(), server))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(text: &str, expected: &str) {
        let error = Config::parse(Path::new("c.toml"), text.as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{error}");
    }

    #[test]
    fn errors_name_the_line_and_the_nearest_valid_name() {
        check(
            "[defaults]\n\nmodle = 'a/b'",
            "c.toml:3: unknown key `modle`; did you mean `model`?",
        );
        check("[notify]\non = 'done'", "c.toml:1: this is a list; give a table of it double");
        check("max_daily_cost = 5", "c.toml:1: `max_daily_cost` is the host's to choose");
        check("[host]\ndaily_budget = 5", "c.toml:2: a token has a daily budget");
        check("[provider.x]", "c.toml:1: unknown key `provider`; did you mean `providers`?");
        check("[skills.a]\npth = 'x'", "c.toml:2: unknown key `pth`; did you mean `path`?");
        check(
            "[defaults]\npermissions = 'readonly'",
            "c.toml:2: unknown value `readonly`; did you mean `read-only`?",
        );
        check("\n[harnesses.codx]", "c.toml:2: unknown harness \"codx\"; did you mean codex?");
        for (entry, expected) in [
            ("workdirs = ['work']", "\"work\" must be absolute"),
            ("mounts = ['/a/../b']", "\"/a/../b\" must be absolute"),
            ("base_urls = ['example.com']", "a base URL must begin"),
            ("forward_ports = [0]", "invalid value"),
            ("allow_hosts = ['a/b']", "\"a/b\" is not a host"),
            ("[network]\nproxy = 'socks5://example.com'", "the proxy must be http://"),
        ] {
            let line = entry.lines().count() + 1;
            check(&format!("[host]\n{entry}"), &format!("c.toml:{line}: {expected}"));
        }
        check("[remote]\nlisten = '[::]:1'\ncert = '/a'", "c.toml:1: give both `cert` and `key`");
        check("[limits]\nidle = '5 parsecs'", "c.toml:2: \"5 parsecs\" is not a length of time");
        check("\n[prices.m]\ninput = -1\noutput = 1", "c.toml:2: a price must be 0 or more");
        check(
            "[providers.p]\nbase_url = 'example.com'",
            "c.toml:1: the base URL must begin with http",
        );
    }

    #[test]
    fn an_edited_descriptor_is_another_harness_so_that_no_warm_sandbox_keeps_the_old() {
        let goose = include_str!("../../../docs/examples/harnesses/goose.toml");
        let harness = |text: &str| {
            let config = Config::parse(Path::new("c.toml"), text.as_bytes()).unwrap();
            config.harness_registry.get("goose").unwrap().clone()
        };
        assert!(harness(goose) == harness(goose));
        assert!(harness(goose) != harness(&goose.replace("\"auto\"", "\"chat\"")));
    }

    #[test]
    fn the_example_loads_also_as_windows_saves_it() {
        let example = include_str!("../../../packaging/config.example.toml");
        for text in [example.to_owned(), format!("\u{feff}{}", example.replace('\n', "\r\n"))] {
            let config = Config::parse(Path::new("c.toml"), text.as_bytes()).unwrap();
            assert_eq!(config.defaults.model.as_deref(), Some("local/gpt-5.5"));
        }
    }

    /// Other tests try each of these limits at a value of their own.
    #[test]
    fn the_defaults_are_those_of_the_manual() {
        let page = include_str!("../../../docs/reference/configuration.md");
        let setting = |row: &str| {
            let mut cells = row.strip_prefix("| `")?.split('|');
            let key = cells.next()?.trim().strip_suffix('`').filter(|key| key.contains('.'))?;
            let value = cells.next()?.split_whitespace().next()?.replace(',', "").replace('`', "'");
            (!matches!(&*value, "The" | "None")).then(|| format!("{key} = {value}\n"))
        };
        let text: String =
            page.lines().skip_while(|it| *it != "## Limits").filter_map(setting).collect();
        assert_eq!(text.lines().count(), 21, "{text}");
        let written = Config::parse(Path::new("page.md"), text.as_bytes()).unwrap();
        let values = |it: &Config| {
            let (running, pids) = (it.host.max_running, it.resources.limits().pids);
            format!("{:#?}", (running, pids, &it.limits, &it.retention, it.files.limits()))
        };
        assert_eq!(values(&written), values(&Config::default()));
        assert_eq!(written.resources.limits().scratch, cavvy_sandbox::Limits::default().scratch);
    }

    #[test]
    fn a_kept_file_may_be_set_to_255_mb() {
        let loads = |size: u32| {
            Config::parse(Path::new("c.toml"), format!("files.max_file_mb = {size}").as_bytes())
                .is_ok()
        };
        assert_eq!([255, 256].map(loads), [true, false]);
    }
}
