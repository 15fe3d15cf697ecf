//! Gives a sandbox its caller's toolchains, their caches, and the session's mounts and variables.
//!
//! `discovery` finds the host's files that a PATH needs, within the `mount_rules`, and its result
//! is cached until the host changes. `layout` arranges those files around a workdir. The result is
//! plain data.

mod agent_folders;
mod caches;
mod discovery;
mod host_reader;
mod known;
mod known_caches;
mod layout;
mod mount_rules;
mod mounts;
mod project;
mod scripts;
mod variables;
mod workspace;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cavvy_proto::{is_locale_variable, is_toolchain_variable};
use cavvy_sandbox::{Access, HOME, Mount, OWN, Spec};

use self::agent_folders::AgentFolders;
pub use self::caches::{CacheLease, CacheLeases, SandboxCaches};
use self::discovery::{Discovery, DiscoveryInput};
use self::host_reader::{HostReader, HostStamps};
use self::layout::MountLayout;
pub use self::mount_rules::MountRules;
pub use self::mounts::mounted_path;
use self::project::ProjectNeeds;
pub use self::workspace::Workspace;
use crate::config::Loaded;
use crate::harness::{Harness, Program, RuntimeConfig, StartSpec};
use crate::lock::lock;
use crate::request::{Caller, Options, Reason, Refusal};

const MAX_CACHED: usize = 32;
/// A cached discovery misses some changes, such as that of a symlink between system folders.
const CACHE_LIFETIME: Duration = Duration::from_secs(300);
/// The limit on a caller's variable that is passed on without `--env`.
const MAX_VALUE: usize = 32 << 10;

/// A notice's code and its message.
type Notice = (&'static str, String);

/// Works out the toolchain mounts and the environment of each sandbox, and caches what it finds on
/// the host.
pub struct Toolchains {
    agent_folders: AgentFolders,
    homes: Vec<PathBuf>,
    user: String,
    /// The newest last.
    discoveries: Mutex<VecDeque<Arc<CachedDiscovery>>>,
    pub leases: CacheLeases,
}

/// A discovery, with what is needed to tell whether it is still valid.
struct CachedDiscovery {
    input: DiscoveryInput,
    /// The generation of the configuration whose mount rules it followed.
    generation: u64,
    discovery: Arc<Discovery>,
    stamps: HostStamps,
    made: Instant,
}

/// A sandbox's environment variables and package caches, which its [`Spec`] does not hold.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SandboxEnv {
    /// The whole environment, except what a harness adds.
    pub env: BTreeMap<String, String>,
    pub caches: SandboxCaches,
}

/// The caller, options and harness that a sandbox's environment is made for.
pub struct EnvRequest<'a> {
    pub caller: &'a Caller,
    pub options: &'a Options,
    pub agent: Option<(&'a Harness, &'a RuntimeConfig)>,
    /// The workspaces around the workdir that the sandbox may read.
    pub workspaces: &'a [Workspace],
}

/// Refuses the mounts and variables that would be refused for every caller. It may block.
pub fn check_options(options: &Options, config: &Loaded, workdir: &Path) -> Result<(), Refusal> {
    let homes = Vec::from_iter(cavvy_proto::paths::home().and_then(|it| it.canonicalize().ok()));
    let agent_folders = AgentFolders::default();
    let rules = MountRules::new(config, &agent_folders, &homes);
    mounts::check(options, &Mount::read_only(workdir, workdir), rules)?;
    match variables::resolve(&options.env, &BTreeMap::new(), None) {
        Err(refusal) if refusal.reason != Reason::MissingVariable => Err(refusal),
        _ => Ok(()),
    }
}

impl Toolchains {
    /// `record` is the file that lists agents' folders. The paths are canonical. It may block.
    pub fn open(record: PathBuf, homes: Vec<PathBuf>) -> io::Result<Self> {
        let account = nix::unistd::User::from_uid(nix::unistd::geteuid()).ok().flatten();
        let plain = |name: &String| !name.is_empty() && !name.contains([':', '\n']);
        let name = account.map(|account| account.name).or_else(|| std::env::var("USER").ok());
        let user = name.filter(plain).unwrap_or_else(|| "agent".into());
        let (discoveries, leases) = Default::default();
        Ok(Self { agent_folders: AgentFolders::load(record)?, homes, user, discoveries, leases })
    }

    pub fn mount_rules<'a>(&'a self, config: &'a Loaded) -> MountRules<'a> {
        MountRules::new(config, &self.agent_folders, &self.homes)
    }

    /// Whether a path exists, and no agent could have written it or a link on its way. It may block.
    pub fn is_out_of_reach(&self, path: &Path) -> bool {
        HostReader::new(&self.agent_folders).resolve(path).is_some_and(|resolved| {
            let mut steps = resolved.links.iter().map(|(link, _)| link).chain([&resolved.end]);
            steps.all(|step| self.agent_folders.containing(step).is_none())
        })
    }

    /// Adds the toolchains and mounts to a spec that has the workdir and the runtime. It also
    /// returns the notices for the user. It may block.
    pub fn prepare(
        &self,
        spec: &mut Spec,
        EnvRequest { caller, options, agent, workspaces }: EnvRequest<'_>,
        config: &Loaded,
    ) -> Result<(SandboxEnv, Vec<Notice>), Refusal> {
        let chosen = variables::resolve(&options.env, &caller.env, agent)?;
        let workdir = spec.workdir.clone();
        let roots = workspaces.iter().map(|workspace| &*workspace.root);
        let project = ProjectNeeds::of([&*workdir.source].into_iter().chain(roots));
        let input = discovery_input(caller, project);
        let mut homes = self.homes.clone();
        if let Some(home) = input.env.get("HOME").map(PathBuf::from)
            && home.is_absolute()
            && !homes.contains(&home)
        {
            homes.extend(home.canonicalize());
        }
        let rules = MountRules { homes: &homes, ..self.mount_rules(config) };

        // A workdir that holds the daemon's home is read-only.
        if !self.mount_rules(config).holds_a_home(&workdir.source) {
            self.record_writable(&workdir.source)?;
        }
        let asked = mounts::check(options, &workdir, rules)?;
        for mount in asked.mounts.iter().filter(|mount| mount.access == Access::Writable) {
            self.record_writable(&mount.source)?;
        }
        let discovery = self.discover(&input, rules, config.generation);
        let mut layout = MountLayout::new(&discovery, &asked, workspaces, workdir.clone(), rules);
        layout.apply(spec, workspaces, &input.project, &reserved_in_home(agent));
        spec.user = Some(self.user.clone());

        let mut notices: Vec<_> =
            layout.left_out().map(|text| ("toolchain_left_out", text)).collect();
        for path in &asked.in_writable_workdir {
            let message = format!("{} is in the workdir, so it stays writable", path.display());
            notices.push(("mount_in_workdir", message));
        }
        if let Some(path) = &layout.over_home {
            let message = format!(
                "$HOME is {HOME} in this sandbox, because {} would cover cavvy's own files in the home; \
                 for the real path, show only the folders in it that are needed, with --mount",
                path.display()
            );
            notices.push(("home_moved", message));
        }
        if !layout.withheld.is_empty() {
            let message = format!(
                "your settings in {} do not apply in the sandbox; `--mount FILE` shows one, with any login in it",
                layout.withheld.join(" and ")
            );
            notices.push(("settings_withheld", message));
        }
        let path = sandbox_path(input.path.split(':').map(|entry| layout.inside(entry)));
        let mut env = self.base_env(path);
        env.append(&mut layout.env);
        if env.contains_key("MISE_DATA_DIR") {
            env.insert("MISE_TRUSTED_CONFIG_PATHS".into(), discovery::text(&workdir.target));
        }
        env.extend(select_variables(caller.env.clone(), is_locale_variable));
        env.extend(chosen);
        if workdir.target.parent().is_none() {
            // Only then is the host's /etc/profile there, which sets a login shell's PATH anew.
            let line =
                format!("export PATH={}\n", shlex::try_quote(&env["PATH"]).unwrap_or_default());
            spec.files.push((Path::new(HOME).join(".profile"), line));
        }
        Ok((SandboxEnv { env, caches: layout.caches }, notices))
    }

    fn base_env(&self, path: String) -> BTreeMap<String, String> {
        let fixed = [
            ("PATH", &*path),
            ("USER", &self.user),
            ("LOGNAME", &self.user),
            ("LANG", "C.UTF-8"),
            // With an empty home these would ask their registry at every start, and be refused.
            ("npm_config_update_notifier", "false"),
            ("pnpm_config_update_notifier", "false"),
        ];
        // Root's tar restores owners, and the sandbox has no other.
        let tar =
            rustix::process::geteuid().is_root().then_some(("TAR_OPTIONS", "--no-same-owner"));
        fixed.into_iter().chain(tar).map(|(name, value)| (name.into(), value.into())).collect()
    }

    fn record_writable(&self, folder: &Path) -> Result<(), Refusal> {
        let is_new = self.agent_folders.add(folder).map_err(|error| {
            Refusal::storage(format!("cannot add to the state folder's list of workdirs: {error}"))
        })?;
        if is_new {
            lock(&self.discoveries).retain(|kept| !kept.stamps.include(folder));
        }
        Ok(())
    }

    fn discover(
        &self,
        input: &DiscoveryInput,
        rules: MountRules<'_>,
        generation: u64,
    ) -> Arc<Discovery> {
        let kept = lock(&self.discoveries).iter().find(|kept| kept.input == *input).cloned();
        let kept =
            kept.filter(|it| it.generation == generation && it.made.elapsed() < CACHE_LIFETIME);
        if let Some(kept) = kept.filter(|kept| kept.stamps.are_current()) {
            return kept.discovery.clone();
        }
        let (discovery, stamps) = discovery::discover(input, rules);
        let (discovery, made) = (Arc::new(discovery), Instant::now());
        let kept = stamps.map(|stamps| CachedDiscovery {
            input: input.clone(),
            generation,
            discovery: discovery.clone(),
            stamps,
            made,
        });
        let mut discoveries = lock(&self.discoveries);
        discoveries.retain(|kept| kept.input != *input);
        discoveries.extend(kept.map(Arc::new));
        if discoveries.len() > MAX_CACHED {
            discoveries.pop_front();
        }
        discovery
    }
}

/// The paths in the home that git's settings and the runtime need for themselves.
fn reserved_in_home(agent: Option<(&Harness, &RuntimeConfig)>) -> Vec<String> {
    let mut paths = vec![".gitconfig".to_owned()];
    if let Some((harness, setup)) = agent {
        paths.push(harness.conversation_folder.clone());
        paths.extend(harness.state_folders.iter().cloned());
        let StartSpec { files, read_only, .. } = harness.driver.start_spec(setup, None);
        paths.extend(files.into_iter().map(|it| it.0).chain(read_only.into_iter().map(|it| it.0)));
    }
    paths
}

fn discovery_input(caller: &Caller, project: ProjectNeeds) -> DiscoveryInput {
    // A remote caller's paths are those of another machine.
    let env = if caller.remote || (caller.path.is_none() && caller.env.is_empty()) {
        let own = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        select_variables(own, is_toolchain_variable)
    } else {
        select_variables(caller.env.clone(), is_toolchain_variable)
    };
    DiscoveryInput { path: caller.search_path(), env, project }
}

fn select_variables(
    variables: impl IntoIterator<Item = (String, String)>,
    wanted: fn(&str) -> bool,
) -> BTreeMap<String, String> {
    let usable = |value: &str| (1..=MAX_VALUE).contains(&value.len()) && !value.contains('\0');
    variables.into_iter().filter(|(name, value)| wanted(name) && usable(value)).collect()
}

/// The caller's entries in their order, after cavvy's own and before the system's.
fn sandbox_path(callers: impl Iterator<Item = String>) -> String {
    let mut entries = vec![format!("{OWN}/bin")];
    let (mut length, system) = (0, Program::sandbox_path());
    let callers = callers.take_while(|entry| {
        length += entry.len() + 1;
        length <= MAX_VALUE
    });
    for entry in callers.chain(system.split(':').map(String::from)) {
        if !entry.is_empty() && !entry.contains('\0') && !entries.contains(&entry) {
            entries.push(entry);
        }
    }
    entries.join(":")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remote_callers_path_and_toolchain_variables_are_ignored() {
        let env = [("PYENV_ROOT", "/theirs/pyenv"), ("OTHER", "x")];
        let env: BTreeMap<_, _> =
            env.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let local = Caller { path: Some("/theirs/bin".into()), env, ..Caller::default() };
        let asked = |caller: &Caller| discovery_input(caller, ProjectNeeds::default());

        let theirs = BTreeMap::from([("PYENV_ROOT".to_owned(), "/theirs/pyenv".to_owned())]);
        let expected = DiscoveryInput {
            path: "/theirs/bin".into(),
            env: theirs,
            project: ProjectNeeds::default(),
        };
        assert_eq!(asked(&local), expected);
        let remote = asked(&Caller { remote: true, ..local });
        assert_eq!(remote, asked(&Caller::default()));
        assert!(!format!("{remote:?}").contains("/theirs"));
    }

    #[test]
    fn a_callers_path_and_variables_may_have_32_kib() {
        for past in [0, 1] {
            let value = "x".repeat((32 << 10) + past);
            // An entry counts with its colon.
            let path = sandbox_path([value[1..].to_owned()].into_iter());
            let taken = select_variables([("A".into(), value)], |_| true);
            assert_eq!([path.contains("xxx"), taken.contains_key("A")], [past == 0; 2]);
        }
    }
}
