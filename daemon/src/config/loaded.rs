//! The configuration in force, with what it names already read. A reload makes a new one, and
//! whoever holds the old one keeps it.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use cavvy_policy::{Origin, Policies};

use super::sources::Sources;
use super::{Config, Presence};
use crate::request::{Options, PolicyFile, Reason, Refusal};

/// The keys that are read only at the start.
const FIXED: [&str; 7] = [
    "host.isolation",
    "socket_group",
    "remote",
    "metrics",
    "files",
    "resources.cgroup",
    "runner.uploads",
];

/// A [`Config`] with the policy files that it names read and compiled.
pub struct Loaded {
    config: Config,
    /// The host's policies.
    pub policies: Policies,
    pub policy_files: Vec<PolicyFile>,
    /// The daemon's own files, which no sandbox may see.
    pub hidden: Vec<PathBuf>,
    /// The same files, with their links followed.
    pub really_hidden: Vec<PathBuf>,
    /// How many reloads came before it.
    pub generation: u64,
    /// All generations share it, so that no two reloads overlap.
    pub reloading: Arc<tokio::sync::Mutex<()>>,
    file: Option<(PathBuf, Presence)>,
    sources: Sources,
    /// The values of [`FIXED`] that the daemon started with.
    fixed: Vec<Option<toml::Value>>,
}

impl Loaded {
    /// `hidden` are the daemon's files that the configuration does not name. It may block.
    pub fn read(file: Option<(PathBuf, Presence)>, hidden: Vec<PathBuf>) -> anyhow::Result<Self> {
        let mut sources = Sources::default();
        let mut config = match &file {
            Some((path, presence)) => sources.config(path, *presence)?,
            None => Config::default(),
        };
        let (mut policies, mut policy_files) = (Policies::default(), Vec::new());
        for path in config.host.policy_files() {
            let file = sources.policy(&path, "[host] policies")?;
            policies.load(Origin::Host, &file.name, &file.text)?;
            policy_files.push(file);
        }
        refuse_internal_key(&config.defaults, "[defaults]")?;
        sources.fill(&mut config.defaults, "[defaults] policies")?;
        for (name, profile) in &mut config.profiles {
            refuse_internal_key(profile, &format!("[profiles.{name}]"))?;
            sources.fill(profile, &format!("[profiles.{name}] policies"))?;
        }
        let named = config.providers().filter_map(|(_, provider)| provider.key_file());
        let named = named.chain(config.notify().filter_map(super::Notify::secret_file));
        let certificates = config.remote().into_iter().flat_map(|remote| remote.files());
        let named = named.chain(sources.policies.iter().cloned()).chain(certificates);
        let hidden = Vec::from_iter(hidden.into_iter().chain(named).collect::<BTreeSet<_>>());
        let real = |path: &PathBuf| path.canonicalize().unwrap_or_else(|_| path.clone());
        Ok(Self {
            policies,
            policy_files,
            really_hidden: hidden.iter().map(real).collect(),
            hidden,
            generation: 0,
            reloading: Arc::default(),
            file,
            sources,
            fixed: FIXED.iter().map(|key| config.written(key).cloned()).collect(),
            config,
        })
    }

    /// Reads the file again. A file that was hidden stays so while it exists, since it still holds
    /// its key. It may block.
    pub fn read_again(&self) -> anyhow::Result<Self> {
        let own = self.file.as_ref().map(|(path, _)| path);
        let kept = self.hidden.iter().filter(|path| path.exists() || Some(*path) == own);
        // A file that had settings must still exist, so that deleting it by mistake does not lift
        // its limits.
        let file = self.file.clone().map(|(path, presence)| {
            (path, if self.text.is_empty() { presence } else { Presence::Required })
        });
        let mut next = Self::read(file, kept.cloned().collect())?;
        next.file = self.file.clone();
        // Turns are planned for the kind of sandbox that the daemon started with.
        next.config.host.isolation = self.host.isolation;
        next.config.host.uploads = self.host.uploads.clone();
        let (fixed, reloading) = (self.fixed.clone(), self.reloading.clone());
        Ok(Self { generation: self.generation + 1, fixed, reloading, ..next })
    }

    /// Whether the file, or a policy file that it names, has been edited since. It may block.
    pub fn is_outdated(&self) -> bool {
        self.sources.have_changed()
    }

    /// Allows the folders directly inside this canonical path as workdirs, for uploads and clones.
    pub fn admit_uploads(&mut self, folder: PathBuf) {
        self.config.host.uploads = Some(folder);
    }

    /// The keys whose new value waits for a restart.
    pub fn pending(&self) -> Vec<&'static str> {
        let keys = FIXED.into_iter().zip(&self.fixed);
        keys.filter(|(key, first)| self.written(key) != first.as_ref()).map(|pair| pair.0).collect()
    }
}

impl Deref for Loaded {
    type Target = Config;

    fn deref(&self) -> &Config {
        &self.config
    }
}

/// `Options` has a field for the journal alone, which its parser cannot tell from a setting.
fn refuse_internal_key(options: &Options, table: &str) -> anyhow::Result<()> {
    anyhow::ensure!(options.configured.is_none(), "{table}: unknown key `configured`; remove it");
    options.agents.iter().try_for_each(|agent| refuse_internal_key(&agent.options, table))
}

/// What a caller is told while the files cannot be read again.
pub fn refusal(error: anyhow::Error) -> Refusal {
    let is_policy = error.is::<cavvy_policy::Error>();
    let reason = if is_policy { Reason::InvalidPolicy } else { Reason::InvalidRequest };
    Refusal::new(reason, format!("the daemon's configuration has to be corrected first: {error:#}"))
}
