//! Gives a sandbox its caller's toolchains, their caches, and the session's mounts and variables.
//!
//! A `survey` of the host finds what a PATH needs, within the `bounds`, and is kept until the host
//! changes. `fit` arranges that around a workdir. The result is plain data.

mod bounds;
mod caches;
mod fit;
mod known;
mod mounts;
mod scripts;
mod survey;
mod variables;
mod view;
mod written;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use cavvy_proto::{is_locale_variable, is_toolchain_variable};
use cavvy_sandbox::{Access, HOME, Mount, OWN, Spec};

pub use self::bounds::Bounds;
pub use self::caches::{Caches, Lease, Leases};
use self::fit::Fitting;
pub use self::mounts::mounted_path;
use self::survey::{Question, Survey};
use self::view::Stamps;
use self::written::Written;
use crate::config::Loaded;
use crate::harness::{Harness, Program, Setup};
use crate::lock::lock;
use crate::request::caller::Caller;
use crate::request::options::Options;
use crate::request::refusal::{Reason, Refusal};

const KEPT_SURVEYS: usize = 32;
/// A survey does not notice every change, such as that of a link between system folders.
const SURVEY_LIFE: Duration = Duration::from_secs(300);
/// Where projects keep a virtual environment that is used without being activated.
const ENVIRONMENTS: [&str; 2] = [".venv", "venv"];
/// The longest of the caller's values that is taken unasked.
const MAX_VALUE: usize = 32 << 10;

pub struct Toolchains {
    written: Written,
    homes: Vec<PathBuf>,
    user: String,
    /// The newest last.
    surveys: Mutex<VecDeque<Arc<Kept>>>,
    pub leases: Leases,
}

struct Kept {
    question: Question,
    /// That of the configuration whose bounds it was made within.
    generation: u64,
    survey: Arc<Survey>,
    stamps: Stamps,
    made: Instant,
}

/// What a sandbox needs beside its [`Spec`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Outfit {
    /// The whole environment, but for what a runtime adds.
    pub env: BTreeMap<String, String>,
    pub caches: Caches,
}

/// What a turn asks of its sandbox.
pub struct Wishes<'a> {
    pub caller: &'a Caller,
    pub options: &'a Options,
    pub agent: Option<(&'a Harness, &'a Setup)>,
}

/// A notice's code and message.
pub type Remark = (&'static str, String);

/// Refuses the mounts and variables that no caller could have. It may block.
pub fn check_options(options: &Options, config: &Loaded, workdir: &Path) -> Result<(), Refusal> {
    let homes = Vec::from_iter(cavvy_proto::paths::home().and_then(|it| it.canonicalize().ok()));
    let (host, hidden) = (&config.host, &config.really_hidden);
    let bounds = Bounds { host, written: &Written::default(), homes: &homes, hidden };
    mounts::check(options, &Mount::read_only(workdir, workdir), bounds)?;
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
        let (surveys, leases) = Default::default();
        Ok(Self { written: Written::load(record)?, homes, user, surveys, leases })
    }

    pub fn bounds<'a>(&'a self, config: &'a Loaded) -> Bounds<'a> {
        let (host, hidden) = (&config.host, &config.really_hidden);
        Bounds { host, written: &self.written, homes: &self.homes, hidden }
    }

    /// Completes a spec that holds the workdir and the runtime. It may block.
    pub fn equip(
        &self,
        spec: &mut Spec,
        Wishes { caller, options, agent }: Wishes<'_>,
        config: &Loaded,
    ) -> Result<(Outfit, Vec<Remark>), Refusal> {
        let chosen = variables::resolve(&options.env, &caller.env, agent)?;
        let workdir = spec.workdir.clone();
        let question = question(caller, &workdir.source);
        let mut homes = self.homes.clone();
        let callers = question
            .env
            .get("HOME")
            .map(Path::new)
            .filter(|home| !homes.iter().any(|own| own == home));
        homes.extend(
            callers.filter(|home| home.is_absolute()).and_then(|home| home.canonicalize().ok()),
        );
        let bounds = Bounds { homes: &homes, ..self.bounds(config) };

        // A workdir that holds the daemon's home is read-only.
        if !self.bounds(config).holds_a_home(&workdir.source) {
            self.distrust(&workdir.source)?;
        }
        let asked = mounts::check(options, &workdir, bounds)?;
        for mount in asked.mounts.iter().filter(|mount| mount.access == Access::Writable) {
            self.distrust(&mount.source)?;
        }
        let survey = self.survey(&question, bounds, config.generation);
        let mut fitting = Fitting::new(&survey, &asked, workdir.clone(), bounds);
        fitting.apply(spec);
        spec.user = Some(self.user.clone());

        let mut remarks: Vec<_> =
            fitting.left_out().map(|text| ("toolchain_left_out", text)).collect();
        remarks.extend(asked.in_vain.iter().map(|path| {
            (
                "mount_in_workdir",
                format!("{} is in the workdir, so it stays writable", path.display()),
            )
        }));
        let path = sandbox_path(question.path.split(':').map(|entry| fitting.inside(entry)));
        let mut env = self.basics(path);
        env.append(&mut fitting.env);
        if env.contains_key("MISE_DATA_DIR") {
            env.insert("MISE_TRUSTED_CONFIG_PATHS".into(), survey::text(&workdir.target));
        }
        env.extend(picked(caller.env.clone(), is_locale_variable));
        env.extend(chosen);
        if workdir.target.parent().is_none() {
            // Only then is the host's /etc/profile there, which sets a login shell's PATH anew.
            let line =
                format!("export PATH={}\n", shlex::try_quote(&env["PATH"]).unwrap_or_default());
            spec.files.push((Path::new(HOME).join(".profile"), line));
        }
        Ok((Outfit { env, caches: fitting.caches }, remarks))
    }

    fn basics(&self, path: String) -> BTreeMap<String, String> {
        let fixed = [
            ("HOME", HOME),
            ("PATH", &path),
            ("USER", &self.user),
            ("LOGNAME", &self.user),
            ("LANG", "C.UTF-8"),
            // The search for leaks needs ptrace.
            ("ASAN_OPTIONS", "detect_leaks=0"),
        ];
        // Root's tar restores owners, and the sandbox has no other.
        let tar =
            rustix::process::geteuid().is_root().then_some(("TAR_OPTIONS", "--no-same-owner"));
        fixed.into_iter().chain(tar).map(|(name, value)| (name.into(), value.into())).collect()
    }

    fn distrust(&self, folder: &Path) -> Result<(), Refusal> {
        let is_new = self.written.add(folder).map_err(|error| {
            Refusal::storage(format!("cannot add to the state folder's list of workdirs: {error}"))
        })?;
        if is_new {
            self.surveys().retain(|kept| !kept.stamps.concern(folder));
        }
        Ok(())
    }

    fn survey(&self, question: &Question, bounds: Bounds<'_>, generation: u64) -> Arc<Survey> {
        let kept = self.surveys().iter().find(|kept| kept.question == *question).cloned();
        let kept = kept.filter(|kept| kept.generation == generation);
        if let Some(kept) =
            kept.filter(|kept| kept.made.elapsed() < SURVEY_LIFE && kept.stamps.still_hold())
        {
            return kept.survey.clone();
        }
        let (survey, stamps) = survey::survey(question, bounds);
        let (survey, made) = (Arc::new(survey), Instant::now());
        let kept = stamps.map(|stamps| Kept {
            question: question.clone(),
            generation,
            survey: survey.clone(),
            stamps,
            made,
        });
        let mut surveys = self.surveys();
        surveys.retain(|kept| kept.question != *question);
        surveys.extend(kept.map(Arc::new));
        if surveys.len() > KEPT_SURVEYS {
            surveys.pop_front();
        }
        survey
    }

    fn surveys(&self) -> MutexGuard<'_, VecDeque<Arc<Kept>>> {
        lock(&self.surveys)
    }
}

fn question(caller: &Caller, workdir: &Path) -> Question {
    // A remote caller's paths are those of another machine.
    let env = if caller.remote || (caller.path.is_none() && caller.env.is_empty()) {
        let own = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        picked(own, is_toolchain_variable)
    } else {
        picked(caller.env.clone(), is_toolchain_variable)
    };
    let mut environments = ENVIRONMENTS.map(|name| workdir.join(name)).to_vec();
    environments.retain(|folder| folder.symlink_metadata().is_ok());
    Question { path: caller.search_path(), env, environments }
}

fn picked(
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
        let asked = |caller: &Caller| question(caller, "/missing".as_ref());

        let theirs = BTreeMap::from([("PYENV_ROOT".to_owned(), "/theirs/pyenv".to_owned())]);
        let expected = Question { path: "/theirs/bin".into(), env: theirs, environments: vec![] };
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
            let taken = picked([("A".into(), value)], |_| true);
            assert_eq!([path.contains("xxx"), taken.contains_key("A")], [past == 0; 2]);
        }
    }
}
