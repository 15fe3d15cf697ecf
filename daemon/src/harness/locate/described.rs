//! Finds the programs of an agent that has a descriptor.

use std::path::{Path, PathBuf};

use cavvy_sandbox::Mount;

use super::{
    NPM_PROGRAMS, Program, ProgramSearch, behind_shim, node, paths_in, prefix, script_head,
};
use crate::harness::descriptor::{Harness, Package};
use crate::request::{Reason, Refusal};

impl ProgramSearch<'_> {
    /// Finds the agent's program, and the others that it starts.
    pub(super) fn described(
        &self,
        harness: &Harness,
        configured: Option<&str>,
    ) -> Result<Program, Refusal> {
        let Harness { name, package, .. } = harness;
        let own = package.command.as_deref().unwrap_or(name);
        let installed = prefix(self.runtimes, harness).join(NPM_PROGRAMS);
        let find = |command: &str, beside: Option<&Path>| {
            let installed = (!package.name.is_empty()).then(|| installed.join(command));
            let on_path = self.candidates(command).filter_map(|path| behind_shim(path, package));
            // What `install` has fetched goes together.
            let first = installed
                .clone()
                .filter(|_| beside.is_some_and(|it| it.starts_with(self.runtimes)));
            let candidates = first.into_iter().chain(on_path).chain(installed);
            self.first(candidates, |path| self.packaged(path, harness, command)).ok_or_else(|| {
                let remedy = match package.name.is_empty() || configured.is_some_and(|it| it != own)
                {
                    true => {
                        format!("put it on PATH, or correct `command` under [harnesses.{name}]")
                    }
                    false => format!("run `cavvy install {name}`, or put it on PATH"),
                };
                let message = format!("{name} needs {command:?}, which is not installed; {remedy}");
                Refusal::new(Reason::RuntimeNotFound, message)
            })
        };
        let mut program = find(configured.unwrap_or(own), None)?;
        self.add_node(harness, &mut program)?;
        for command in &package.programs {
            let mut other = find(command, Some(&program.on_host))?;
            self.add_node(harness, &mut other)?;
            other.mounts.retain(|mount| !program.mounts.contains(mount));
            program.mounts.append(&mut other.mounts);
            program.others.insert(command.clone(), other);
        }
        Ok(program)
    }

    /// A program with its packages, if it is a script for Node.js or pnpm's launcher of one.
    fn packaged(&self, path: &Path, harness: &Harness, command: &str) -> Option<Program> {
        let Some(head) = script_head(path) else { return Some(Program::at_own_path(path)) };
        let is_for_node = |path: &PathBuf| {
            script_head(path).is_some_and(|it| {
                it.lines().next().is_some_and(|it| it.starts_with("#!") && it.contains("node"))
            })
        };
        let named = paths_in(path, &head).into_iter().filter(|_| head.contains("$basedir/"));
        let script = [path.to_owned()].into_iter().chain(named).find(is_for_node);
        let name = Path::new(command).file_name()?.to_str()?;
        let Some([folder, place, inside]) = script.and_then(|it| node::packages_of(&it, name))
        else {
            return self.runtime_at(path, harness);
        };
        let (mounts, node) = (vec![Mount::read_only(folder, place)], Some("node".into()));
        Some(Program { on_host: path.into(), inside, node, mounts, ..Program::default() })
    }

    /// Takes the first Node.js on PATH that is no agent's work, if the program needs one.
    fn add_node(&self, harness: &Harness, program: &mut Program) -> Result<(), Refusal> {
        if program.node.is_none() {
            return Ok(());
        }
        let (name, (major, minor)) = (&harness.name, harness.package.node);
        let refused = |found: String| {
            let needed =
                if major > 0 { format!(" {major}.{minor} or later") } else { String::new() };
            let message =
                format!("{name} needs Node.js{needed}, and {found}; put one first on PATH");
            Refusal::new(Reason::RuntimeNotFound, message)
        };
        let candidates =
            self.candidates("node").filter_map(|it| behind_shim(it, &Package::default()));
        let is_foreign =
            |path: &Path| self.workdir.is_none_or(|workdir| !path.starts_with(workdir));
        let binary = |path: &Path| {
            (is_foreign(path) && script_head(path).is_none()).then(|| Program::at_own_path(path))
        };
        let mut found =
            self.first(candidates, binary).ok_or_else(|| refused("there is none".into()))?;
        if let Some((own, part)) = node::version(&found.on_host).filter(|it| *it < (major, minor)) {
            return Err(refused(format!("{} is {own}.{part}", found.on_host.display())));
        }
        node::libraries(&found.on_host).iter().for_each(|folder| found.show(folder, folder));
        program.mounts.append(&mut found.mounts);
        program.node = Some(found.on_host);
        Ok(())
    }
}
