//! The order in which modules may import each other, as `docs/internals/architecture.md` shows it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use crate::repository;

/// The modules of `daemon/src`, a layer on each line. Each may import only those before it.
const ORDER: &str = "
    blocking future lock random text home dir_tree systemd_credentials
    request
    grpc state auth gateway terminal harness config audit toolchains journal git_guard metrics events
    activity turn history budget
    plan
    runtime doctor
    enforce withheld repo
    execute
    session
    fleet
    api
    systemd scope serve main
";

type Module = Vec<String>;
/// For each module, its siblings that it imports, with a file in which it does.
type Imports = BTreeMap<Module, BTreeMap<Module, PathBuf>>;

/// The paths that each module of a crate names, tests aside.
#[derive(Default)]
struct Crate(BTreeMap<Module, (PathBuf, Vec<Vec<String>>)>);

impl Crate {
    fn read(root: &Path) -> Self {
        let mut found = Self::default();
        found.add(root, &[]);
        found
    }

    fn add(&mut self, folder: &Path, parent: &[String]) {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
            if name.contains("test") || ["fixture", "fuzzing"].contains(&&*name) {
                continue;
            }
            let is_parent = ["mod", "lib"].contains(&&*name);
            let module: Module =
                parent.iter().cloned().chain((!is_parent).then_some(name)).collect();
            if path.is_dir() && !path.join("main.rs").exists() {
                self.add(&path, &module);
            } else if path.extension().is_some_and(|it| it == "rs") {
                let named = paths(&fs::read_to_string(&path).unwrap());
                self.0.insert(module, (path, named));
            }
        }
    }

    /// The module that defines what this path names, with re-exports followed.
    fn resolve(&self, from: &Module, path: &[String]) -> Module {
        let mut at = from.clone();
        for (depth, name) in path.iter().enumerate() {
            match &**name {
                "crate" => at.clear(),
                "super" => drop(at.pop()),
                "self" => {}
                _ if self.0.contains_key(&[&at[..], &path[depth..=depth]].concat()) => {
                    at.push(name.clone())
                }
                _ if depth == 0 => break,
                _ => {
                    let mut named = self.0.get(&at).into_iter().flat_map(|(_, named)| named);
                    let import = named.find(|other| other.last() == Some(name) && *other != path);
                    return import.map_or(at.clone(), |import| self.resolve(&at, import));
                }
            }
        }
        at
    }

    /// What a module's own ancestors define is no sibling's, so it does not count.
    fn imports(&self) -> Imports {
        let mut imports = Imports::new();
        for (from, (file, named)) in &self.0 {
            for to in named.iter().map(|path| self.resolve(from, path)) {
                if let Some(fork) = from.iter().zip(&to).position(|(own, other)| own != other) {
                    let siblings = imports.entry(from[..=fork].into()).or_default();
                    siblings.insert(to[..=fork].into(), file.clone());
                }
            }
        }
        imports
    }
}

/// Every `a::b` in a file's code, with `a::{b, c}` taken apart.
fn paths(source: &str) -> Vec<Vec<String>> {
    let code = source.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
    let code: Vec<_> = code.filter(|line| !line.trim_start().starts_with("//")).collect();
    let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
    let mut spaced = String::new();
    for c in code.join(" ").replace("::", "§").chars() {
        spaced.extend(if is_in_name(c) { vec![c] } else { vec![' ', c, ' '] });
    }
    let (mut found, mut groups, mut path) = (Vec::new(), Vec::<Vec<String>>::new(), Vec::new());
    let mut previous = "";
    for token in spaced.split_whitespace() {
        match token {
            "§" => {}
            "{" if previous == "§" => groups.push(path.clone()),
            _ if previous == "§" => path.push(token.to_owned()),
            _ => {
                found.extend((path.len() > 1).then(|| path.clone()));
                if token == "}" {
                    groups.pop();
                }
                let is_name = token.chars().all(is_in_name);
                path = groups.last().filter(|_| is_name).cloned().unwrap_or_default();
                path.push(token.to_owned());
            }
        }
        previous = token;
    }
    found
}

/// The imports that are part of a cycle.
fn cycles(imports: &Imports) -> Vec<String> {
    let leads_to = |from: &Module, goal: &Module| {
        let (mut seen, mut next) = (BTreeSet::new(), vec![from]);
        while let Some(module) = next.pop() {
            let further = imports.get(module).into_iter().flat_map(BTreeMap::keys);
            next.extend(further.filter(|it| seen.insert(*it)));
        }
        seen.contains(goal)
    };
    describe(imports, |from, to| leads_to(to, from))
}

fn describe(imports: &Imports, is_wrong: impl Fn(&Module, &Module) -> bool) -> Vec<String> {
    let all = imports.iter().flat_map(|(from, to)| to.iter().map(move |to| (from, to)));
    all.filter(|(from, (to, _))| is_wrong(from, to))
        .map(|(_, (to, file))| format!("{} imports {}", file.display(), to.join("::")))
        .collect()
}

#[test]
fn no_modules_import_each_other() {
    let top = repository();
    let crates = fs::read_dir(top.join("daemon")).unwrap().map(|it| it.unwrap().path().join("src"));
    let others = ["daemon/src", "proto/src", "client/src", "client/src/cli"].map(|it| top.join(it));
    let roots = crates.filter(|root| root.exists()).chain(others);
    let found: Vec<_> = roots.flat_map(|root| cycles(&Crate::read(&root).imports())).collect();
    assert!(found.is_empty(), "these are part of a cycle:\n{}", found.join("\n"));
}

#[test]
fn the_daemons_modules_import_only_from_lower_layers() {
    let daemon = Crate::read(&repository().join("daemon/src"));
    let modules: BTreeSet<_> = daemon.0.keys().filter_map(|it| Some(&**it.first()?)).collect();
    assert_eq!(modules, ORDER.split_whitespace().collect(), "each module needs a place in ORDER");
    let rank = |module: &Module| ORDER.split_whitespace().position(|name| name == module[0]);
    let upward = describe(&daemon.imports(), |from, to| rank(to) > rank(from));
    assert!(upward.is_empty(), "these import from a higher layer:\n{}", upward.join("\n"));
}

#[test]
fn the_client_depends_on_no_part_of_the_daemon_but_screens_and_snapshots() {
    let manifest = fs::read_to_string(repository().join("client/Cargo.toml")).unwrap();
    let names = manifest.lines().filter_map(|line| line.split(['.', ' ']).next());
    let own: Vec<_> = names.filter(|name| name.starts_with("cavvy")).collect();
    assert_eq!(own, ["cavvy-proto", "cavvy-screen", "cavvy-snapshot"]);
}

#[test]
fn a_cycle_is_found_through_a_group_a_re_export_and_a_path_in_code() {
    for (last, count) in [("fn f() { crate::a::g() }", 3), ("// crate::a::g", 0)] {
        let folder = tempfile::tempdir().unwrap();
        let files = [
            ("lib.rs", "pub use c::Thing;"),
            ("a.rs", "use crate::{Other, b::{self, Item}};"),
            ("b.rs", "use super::Thing;"),
            ("c.rs", last),
        ];
        files.iter().for_each(|(name, text)| fs::write(folder.path().join(name), text).unwrap());
        assert_eq!(cycles(&Crate::read(folder.path()).imports()).len(), count);
    }
}
