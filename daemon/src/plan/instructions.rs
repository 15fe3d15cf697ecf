//! Puts together what the model is told, from files that are read with the sandbox's own rights.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cavvy_files::{FoundSecrets, is_history};
use cavvy_proto::paths::up_to_repository;
use cavvy_proto::v1::UserConfig;

use super::{AgentLaunch, Credentials, Plan, Planner, landlock, sandbox_note};
use crate::dir_tree::any_holds;
use crate::events::notice;
use crate::git_guard::{self, GitView, GitViewInput};
use crate::harness::instructions::{Gathered, Instructions, Scope, configured_skills};
use crate::home::real_paths;
use crate::request::Refusal;
use crate::turn::Goal;

impl Plan {
    /// It comes last, because it has to know all that the sandbox covers.
    pub(super) fn add_instructions(&mut self, planner: &Planner) -> Result<(), Refusal> {
        let Some(agent) = &self.launch.agent else { return Ok(()) };
        let workdir = &self.launch.spec.workdir.source;
        let found = planner.files.find_secrets(workdir, self.launch.protection.globs()?)?;
        let credentials = self.launch.credentials.run(&planner.files, &self.config, workdir)?;
        let credentials = credentials.without(&found.secrets);
        let Gathered { mut parts, mut warnings, sources } =
            self.gather(planner, agent, &found, &credentials);
        if self.options().user_config == Some(true) && self.user_config().is_none() {
            let message = "this turn's caller has not brought its own instructions and skills; ask for \
                           them again, with --user-config";
            warnings.push(message.into());
        }

        let mount_rules = planner.toolchains.mount_rules(&self.config);
        let (list, mounts) =
            configured_skills(self.config.skills(), |path| mount_rules.follow(path))?;
        parts.extend(list);
        parts.push(sandbox_note::text(&self.config.host, self.options()));
        let is_landlock = self.config.host.isolation == cavvy_sandbox::Isolation::Landlock;
        parts.extend(is_landlock.then(|| landlock::NOTE.into()));
        parts.push(self.launch.network.describe());
        parts.extend(self.workspace.note().into_iter().chain(credentials.note()));
        parts.extend((self.options().goal == Some(true)).then(|| Goal::INSTRUCTIONS.into()));
        parts.extend(self.options().instructions.clone());

        self.notices.extend(warnings.iter().map(|warning| notice("instructions_skipped", warning)));
        self.launch.spec.mounts.extend(mounts);
        if let Some(setup) = self.launch.agent.as_mut().map(|agent| Arc::make_mut(&mut agent.setup))
        {
            (setup.instructions, setup.sources) = (parts.join("\n\n"), sources.into());
        }
        Ok(())
    }

    fn user_config(&self) -> Option<&UserConfig> {
        self.caller.user_config.as_deref().filter(|_| self.options().user_config != Some(false))
    }

    fn gather(
        &self,
        planner: &Planner,
        AgentLaunch { harness, setup, .. }: &AgentLaunch,
        found: &FoundSecrets,
        credentials: &Credentials,
    ) -> Gathered {
        let (spec, config) = (&self.launch.spec, &self.config);
        let workdir = &*spec.workdir.source;
        let secrets = found.secrets.clone().and(credentials.in_workdir());
        // A hidden link in the workdir hides its target too.
        let covered = found.paths.iter().cloned().chain(credentials.paths().map(PathBuf::from));
        let covered = covered.chain(git_guard::config_files(workdir, real_paths()));
        // A runtime's masks keep it from running plugins, and hide nothing from the model.
        let is_mask = |path: &PathBuf| harness.masks.iter().any(|(name, _)| path.ends_with(name));
        let covers = spec.covers.iter().map(|(path, _)| path.clone());
        let covered = covered.chain(covers.filter(|path| !is_mask(path)));
        let covered = covered.filter_map(|path| workdir.join(path).canonicalize().ok());
        let covered: HashSet<_> = covered.filter(|path| !workdir.starts_with(path)).collect();
        let is_hidden = |real: &Path| {
            // A version control system's own files can hold credentials.
            let mut inner = real.ancestors().take_while(|above| !workdir.starts_with(above));
            any_holds(&config.hidden, real)
                || real.strip_prefix(workdir).is_ok_and(|path| secrets.contains(path, false))
                || inner.any(|it| it.file_name().is_some_and(is_history) || covered.contains(it))
        };
        let allows = |path: &Path| config.host.allows_repository(workdir, path);
        let git = LazyCell::new(|| {
            GitView::of(&GitViewInput {
                spec,
                commits: false,
                is_exposed: landlock::exposes_git(&config.host),
                hidden: found,
                masked: &[],
                homes: real_paths(),
                writable_since: &planner.writable_since,
                may_show: &|path| allows(path) && !any_holds(&config.hidden, path),
            })
        });
        let is_replaced = |real: &Path| {
            git.as_ref()
                .map_or(true, |git| real.ancestors().any(|it| git.replaced.contains_key(it)))
        };

        let repository = up_to_repository(workdir);
        // What lies above a repository is the user's own, and only a local caller can be that user.
        let is_own =
            self.user_config().is_some() && !self.caller.remote && self.caller.account.sees_all;
        let owner = |path: &Path| path.metadata().ok().map(|found| found.uid());
        let parents = workdir.ancestors().skip(repository.len());
        let parents = parents.take_while(|it| is_own && owner(it) == owner(workdir));
        let listed = |folders: Vec<&Path>| {
            folders.into_iter().rev().filter(|it| allows(it)).map(PathBuf::from).collect()
        };
        let may_read = |path: &Path, text: &str| self.policy.lets_read(path, text);
        let mut instructions = Instructions::new(Scope {
            workdir,
            cwd: &spec.workdir.target,
            parents: listed(parents.collect()),
            folders: listed(repository),
            homes: real_paths().iter().chain([&spec.home]).cloned().collect(),
            workspace: self.workspace.folders.iter().map(|it| it.path.clone()).collect(),
            user_config: self.user_config(),
            is_hidden: &is_hidden,
            is_replaced: &is_replaced,
            may_read: &may_read,
            deny_rules: &self.options().deny_rules,
            rules_on_calls: setup.rules_on_calls,
            rules_on_results: setup.rules_on_results,
        });
        harness.driver.gather(&mut instructions);
        instructions.finish()
    }
}
