//! Finds a runtime on the host, and the fewest mounts with which it runs in a sandbox.

mod described;
mod node;

use std::collections::BTreeMap;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use cavvy_beneath::{self as beneath, Follow};
use cavvy_sandbox::{Mount, OWN, is_system_path, relocate};

use super::descriptor::{Harness, NPM_ARCH, Package};
use super::own_program;
use crate::request::{Reason, Refusal};

/// The system's part of the sandbox's PATH.
const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Where npm links the programs of a prefix.
const NPM_PROGRAMS: &str = "node_modules/.bin";
/// How much of a wrapper script is searched for the programs that it starts.
const SCRIPT_HEAD: u64 = 8192;

/// The ripgrep that `install` adds. Its makers publish none on npm, and this is VS Code's build.
pub(super) const RIPGREP_PACKAGE: &str = "@vscode/ripgrep@1.18.0";

/// A program on the host, with its path in a sandbox and the mounts that it needs there.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Program {
    pub on_host: PathBuf,
    pub inside: PathBuf,
    /// The Node.js that runs it, if it is a script of a package. That keeps its own path.
    pub node: Option<PathBuf>,
    /// The other programs that it starts, by name. Its own mounts include theirs.
    pub others: BTreeMap<String, Program>,
    pub mounts: Vec<Mount>,
    /// It needs ripgrep, and there is none.
    pub lacks_ripgrep: bool,
}

impl Program {
    /// The PATH inside every sandbox.
    pub fn sandbox_path() -> String {
        format!("{OWN}/bin:{SYSTEM_PATH}")
    }

    /// The words that start it in a sandbox whose own folder is `own`.
    pub fn argv(&self, own: &Path) -> Vec<String> {
        let words = self.node.iter().cloned().chain([relocate(&self.inside, own)]);
        words.map(|word| word.to_string_lossy().into()).collect()
    }

    fn at_own_path(path: &Path) -> Self {
        let mut program = Self { on_host: path.into(), inside: path.into(), ..Self::default() };
        program.show(path, path);
        program
    }

    fn show(&mut self, source: &Path, target: &Path) {
        if source != target || !is_system_path(source) {
            self.mounts.push(Mount::read_only(source, target));
        }
    }
}

/// The places in which to look for a program. Its methods may block.
pub struct ProgramSearch<'a> {
    /// The caller's PATH.
    pub path: &'a str,
    /// The folder that `install` fills.
    pub runtimes: &'a Path,
    pub workdir: Option<&'a Path>,
}

impl ProgramSearch<'_> {
    /// Looks at the configured command if there is one; else on PATH, then at what was installed.
    pub fn runtime(&self, harness: &Harness, configured: Option<&str>) -> Result<Program, Refusal> {
        let Harness { name, package, .. } = harness;
        if harness.is_builtin && configured.is_none() {
            let on_host = own_program::find(self.runtimes, name, self.workdir)?;
            let inside = Path::new(OWN).join("runtime").join(name);
            let mounts = vec![Mount::read_only(&on_host, &inside)];
            return Ok(Program { on_host, inside, mounts, ..Program::default() });
        }
        if harness.described.is_some() {
            return self.described(harness, configured);
        }
        let command = configured.unwrap_or(name);
        let installed = || (command == name).then(|| installed(self.runtimes, harness)).flatten();
        let candidates = self.candidates(command).filter_map(|path| behind_shim(path, package));
        let found = self.first(candidates, |path| self.runtime_at(path, harness));
        let mut program = found.or_else(|| Some(native(&installed()?, package))).ok_or_else(|| {
            let message = match configured {
                Some(command) => format!(
                    "cannot find {command:?}, the configured command of {name}; correct `command` under \
                     [harnesses.{name}], or remove it and run `cavvy install {name}`"
                ),
                None => format!("{name} is not installed; run `cavvy install {name}`, or put it on PATH"),
            };
            Refusal::new(Reason::RuntimeNotFound, message)
        })?;
        if package.needs_ripgrep {
            let packaged = [format!("@vscode/ripgrep-linux-{NPM_ARCH}/bin/rg")];
            let beside = |path: &Path| in_node_modules(path, &packaged);
            let fallback =
                beside(&program.on_host).or_else(|| beside(&prefix(self.runtimes, harness)));
            program.lacks_ripgrep = !self.add_to_path("rg", fallback, &mut program);
        }
        Ok(program)
    }

    /// Finds another program, which keeps its own path in the sandbox.
    pub fn program(&self, command: &str) -> Option<Program> {
        self.first(self.candidates(command), |path| match script_head(path) {
            Some(head) => Some(self.script(path, &head, None)),
            None => Some(Program::at_own_path(path)),
        })
    }

    /// Finds a program to run on the host.
    pub fn on_path(&self, command: &str) -> Option<PathBuf> {
        self.candidates(command).find(|path| executable(path).is_some())
    }

    fn candidates(&self, command: &str) -> impl Iterator<Item = PathBuf> {
        let folders = if command.contains('/') { "" } else { self.path };
        let command = crate::home::expand(Path::new(command));
        // Joining an absolute path gives that path. A relative result would depend on our cwd.
        std::env::split_paths(folders)
            .map(move |folder| folder.join(&command))
            .filter(|path| path.is_absolute())
    }

    fn first(
        &self,
        mut candidates: impl Iterator<Item = PathBuf>,
        prepare: impl Fn(&Path) -> Option<Program>,
    ) -> Option<Program> {
        candidates.find_map(|path| {
            let program = prepare(&executable(&path)?)?;
            // An agent can plant a link or a script in its workdir, so one that is found there
            // may not bring anything else of the host into the sandbox.
            let Some(workdir) = self.workdir else { return Some(program) };
            let planted = path.starts_with(workdir)
                || path.parent()?.canonicalize().ok()?.starts_with(workdir);
            let contained = program.mounts.iter().all(|mount| mount.source.starts_with(workdir));
            (contained || !(planted || program.on_host.starts_with(workdir))).then_some(program)
        })
    }

    fn runtime_at(&self, path: &Path, Harness { name, package, .. }: &Harness) -> Option<Program> {
        let Some(head) = script_head(path) else { return Some(native(path, package)) };
        // npm's launchers only start the native program, at the cost of a Node process.
        let folder = Path::new("node_modules").join(&package.name);
        let launcher = std::iter::once(path.to_owned())
            .chain(paths_in(path, &head))
            .filter_map(|path| path.canonicalize().ok())
            .find(|path| path.ancestors().any(|above| above.ends_with(&folder)));
        match launcher.and_then(|launcher| in_node_modules(&launcher, &package.native)) {
            Some(program) => Some(native(&program, package)),
            // The agent could read such a script, so only the program that it starts is used.
            None if ["KEY=", "TOKEN=", "SECRET="].iter().any(|word| head.contains(word)) => {
                let mut named =
                    paths_in(path, &head).into_iter().filter(|named| named.ends_with(name));
                let wrapped =
                    named.find_map(|named| executable(&named).filter(|real| real != path))?;
                let packaged =
                    script_head(&wrapped).map(|_| in_node_modules(&wrapped, &package.native));
                Some(native(&packaged.unwrap_or(Some(wrapped))?, package))
            }
            None => Some(self.script(path, &head, Some(package))),
        }
    }

    /// A script needs its interpreter, and a wrapper the programs that it names.
    fn script(&self, path: &Path, head: &str, package: Option<&Package>) -> Program {
        let mut program = Program::at_own_path(path);
        let mut shebang = head.lines().next().unwrap_or_default().split_whitespace();
        if shebang.any(|word| word.ends_with("/env"))
            && let Some(interpreter) = shebang.find(|word| crate::text::is_word(word))
        {
            self.add_to_path(interpreter, None, &mut program);
        }
        for named in paths_in(path, head) {
            let Some(real) = executable(&named).filter(|real| real != path) else { continue };
            match package.and_then(|package| bundle(&real, package)) {
                Some(folder) if real == named => program.show(folder, folder),
                _ if is_system_path(&named) => {}
                _ => program.show(&real, &named),
            }
        }
        program
    }

    /// Puts a program on the sandbox's PATH if the system has none, and says whether one is there.
    fn add_to_path(&self, name: &str, fallback: Option<PathBuf>, program: &mut Program) -> bool {
        let system = ProgramSearch { path: SYSTEM_PATH, ..*self };
        let is_systems = |path: PathBuf| executable(&path).is_some_and(|it| is_system_path(&it));
        if system.candidates(name).any(is_systems) {
            return true;
        }
        let binary = |path: &Path| script_head(path).is_none().then(|| Program::at_own_path(path));
        let found = self.first(self.candidates(name), binary).map(|found| found.on_host);
        let Some(real) = found.or(fallback) else { return false };
        program.show(&real, &Path::new(OWN).join("bin").join(name));
        true
    }
}

/// A version manager's shim needs the manager and the user's home, which a sandbox lacks. This
/// gives the newest installation behind one of Volta's, mise's or asdf's, and any other path as
/// it is.
fn behind_shim(path: PathBuf, package: &Package) -> Option<PathBuf> {
    let (name, top) = (path.file_name()?, path.parent()?.parent().unwrap_or(&path));
    let mut installs = top.join("installs");
    if path.read_link().is_ok_and(|target| target.ends_with("volta-shim")) {
        if name != "node" {
            let installed = top.join("tools/image/packages").join(&package.name);
            return Some(installed.join("bin").join(name));
        }
        installs = top.join("tools/image");
    } else if !(path.parent()?.ends_with("shims") && installs.is_dir() && path.exists()) {
        return Some(path);
    }
    let inside = |folder: PathBuf| {
        std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
    };
    let versions = inside(installs).flat_map(inside);
    let programs =
        versions.flat_map(|version| [version.join("bin").join(name), version.join(name)]);
    programs
        .filter(|program| executable(program).is_some())
        .max_by_key(|program| program.symlink_metadata().and_then(|found| found.modified()).ok())
}

/// The npm prefix that `install` uses.
pub(super) fn prefix(runtimes: &Path, harness: &Harness) -> PathBuf {
    runtimes.join(&harness.name).join(&harness.package.version)
}

pub(super) fn installed(runtimes: &Path, harness: &Harness) -> Option<PathBuf> {
    in_prefix(&prefix(runtimes, harness), &harness.package)
}

pub(super) fn in_prefix(prefix: &Path, package: &Package) -> Option<PathBuf> {
    let native = package.native.iter().map(|place| prefix.join("node_modules").join(place));
    let command = package.command.iter().map(|name| prefix.join(NPM_PROGRAMS).join(name));
    native.chain(command).find_map(|path| executable(&path))
}

/// Looks as Node does, but never above the project that `from` belongs to: a `node_modules`
/// further up, such as one in `/tmp`, may be anyone's.
fn in_node_modules(from: &Path, places: &[String]) -> Option<PathBuf> {
    let in_project =
        |folder: &&Path| *folder == from || folder.iter().any(|name| name == "node_modules");
    from.ancestors().take_while(in_project).find_map(|folder| {
        let modules = if folder.ends_with("node_modules") {
            folder.to_owned()
        } else {
            folder.join("node_modules")
        };
        places.iter().find_map(|place| executable(&modules.join(place)))
    })
}

/// A native program moves to a fixed place, so that nothing of the folders around it shows.
fn native(path: &Path, package: &Package) -> Program {
    let place = Path::new(OWN).join("runtime");
    let whole = bundle(path, package);
    let folder = whole.or(path.parent()).unwrap_or(path);
    let inside = place.join(path.strip_prefix(folder).unwrap_or(path));
    let mut program =
        Program { on_host: path.into(), inside: inside.clone(), ..Program::default() };
    match whole {
        Some(whole) => program.show(whole, &place),
        None => {
            program.show(path, &inside);
            for name in &package.companions {
                if let Some(companion) = executable(&folder.join(name)) {
                    program.show(&companion, &place.join(name));
                }
            }
        }
    }
    program
}

fn bundle<'a>(program: &'a Path, package: &Package) -> Option<&'a Path> {
    let marker = package.bundle_marker.as_ref()?;
    program.ancestors().nth(2).filter(|folder| folder.join(marker).is_file())
}

/// The canonical path, if it leads to a file that can be executed.
fn executable(path: &Path) -> Option<PathBuf> {
    path.metadata()
        .ok()
        .filter(|found| found.is_file() && found.permissions().mode() & 0o111 != 0)?;
    path.canonicalize().ok()
}

/// The beginning of a program, unless it is a native one.
fn script_head(path: &Path) -> Option<String> {
    let file = beneath::open_path(path, Follow::Never).ok()?;
    let mut head = Vec::new();
    file.take(SCRIPT_HEAD).read_to_end(&mut head).ok()?;
    (!head.starts_with(b"\x7fELF")).then(|| String::from_utf8_lossy(&head).into_owned())
}

/// The absolute paths in a script. pnpm's shims write their own folder as `$basedir`.
fn paths_in(script: &Path, head: &str) -> Vec<PathBuf> {
    let words =
        head.trim_start_matches("#!").split(|c: char| c.is_whitespace() || "\"'=;()".contains(c));
    let path = |word: &str| match word.strip_prefix("$basedir/") {
        Some(rest) => script.parent()?.join(rest).canonicalize().ok(),
        None => (word.starts_with('/') && !word.contains("..")).then(|| word.into()),
    };
    let mut paths: Vec<PathBuf> = words.filter_map(path).collect();
    paths.sort();
    paths.dedup();
    paths
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;
    use crate::harness::codex;

    struct Host(tempfile::TempDir);

    impl Host {
        fn at(&self, name: &str) -> PathBuf {
            let path = self.0.path().canonicalize().unwrap().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        }

        fn program(&self, name: &str, content: &str) -> PathBuf {
            let path = self.at(name);
            std::fs::write(&path, content).unwrap();
            std::fs::set_permissions(&path, std::fs::Permissions::from_mode(0o755)).unwrap();
            path
        }

        /// The parts of the host that codex would bring in, with `folder` as the PATH.
        fn shown(&self, folder: &str) -> Option<Vec<PathBuf>> {
            let (path, runtimes, workdir) = (self.at(folder), self.at("runtimes"), self.at("work"));
            let search = ProgramSearch {
                path: path.to_str().unwrap(),
                runtimes: &runtimes,
                workdir: Some(&workdir),
            };
            Some(
                search
                    .runtime(&codex::descriptor(), None)
                    .ok()?
                    .mounts
                    .into_iter()
                    .map(|mount| mount.source)
                    .collect(),
            )
        }
    }

    #[test]
    fn each_way_of_installing_shows_only_the_runtime() {
        let host = Host(tempfile::tempdir().unwrap());
        let modules = "lib/node_modules/@openai/codex/node_modules";
        let binary = host
            .program(&format!("{modules}/{}", codex::descriptor().package.native[0]), "\x7fELF");
        let vendor = binary.ancestors().nth(2).unwrap().to_owned();
        std::fs::write(vendor.join("codex-package.json"), "{}").unwrap();
        let launcher =
            host.program("lib/node_modules/@openai/codex/bin/codex.js", "#!/usr/bin/env node");

        symlink(&launcher, host.at("npm/codex")).unwrap();
        assert_eq!(host.shown("npm"), Some(vec![vendor.clone()]));

        host.program(
            "pnpm/codex",
            "#!/bin/sh\nexec node \"$basedir/../lib/node_modules/@openai/codex/bin/codex.js\"",
        );
        assert_eq!(host.shown("pnpm"), Some(vec![vendor]));

        let alone = host.program("alone/codex", "\x7fELF");
        assert_eq!(host.shown("alone"), Some(vec![alone.clone()]));

        let wrapper =
            host.program("wrapper/codex", &format!("#!/bin/sh\nexec '{}' \"$@\"", alone.display()));
        assert_eq!(host.shown("wrapper"), Some(vec![wrapper, alone.clone()]));

        host.program(
            "keyed/codex",
            &format!("#!/bin/sh\nexport API_KEY=x\nexec {}", alone.display()),
        );
        assert_eq!(host.shown("keyed"), Some(vec![alone]));

        let managed = host.program("mise/installs/codex/1.0/bin/codex", "\x7fELF");
        symlink(host.program("bin/mise", "\x7fELF"), host.at("mise/shims/codex")).unwrap();
        assert_eq!(host.shown("mise/shims"), Some(vec![managed]));
        assert_eq!(host.shown("nothing"), None);
    }

    #[test]
    fn a_program_planted_in_the_workdir_brings_nothing_in() {
        let host = Host(tempfile::tempdir().unwrap());
        let private = host.program("private/tool", "\x7fELF");
        symlink(&private, host.at("work/link/codex")).unwrap();
        host.program("work/script/codex", &format!("#!/bin/sh\ncat {}", private.display()));
        let own = host.program("work/own/codex", "\x7fELF");
        assert_eq!([host.shown("work/link"), host.shown("work/script")], [None, None]);
        assert_eq!(host.shown("work/own"), Some(vec![own]));
    }
}
