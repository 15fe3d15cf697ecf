//! Finds the workspaces of npm, pnpm, Cargo, uv and Go that list a workdir as a member.
//!
//! The workspace's own manifest has to list the workdir, and lies outside it. So an agent can make its
//! folder a member only where a pattern there already names it.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cavvy_files::Globs;
use cavvy_files::patterns::escape;
use serde::Deserialize;
use serde_json::Value;

use super::mount_rules::MountRules;
use super::project::{read, yaml_values};

/// How many modules of a `go.work` are shown, and how many of Cargo's manifests are read.
const MAX_MEMBERS: usize = 256;

/// A workspace around the workdir.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Workspace {
    pub tool: &'static str,
    pub root: PathBuf,
    /// The canonical paths that belong to it. There are none if its manifest cannot be parsed.
    pub parts: Vec<PathBuf>,
    /// The folder at its root to which the tool writes, and the variable that moves that.
    pub(super) output: Option<(&'static str, &'static str)>,
}

/// One kind of workspace.
struct Kind {
    tool: &'static str,
    /// The file that every member has.
    member: &'static str,
    manifest: &'static str,
    /// The patterns of the members, if this text, in this folder, defines a workspace.
    members: fn(&str, &Path) -> Option<Vec<String>>,
    output: Option<(&'static str, &'static str)>,
}

#[rustfmt::skip]
const KINDS: [Kind; 5] = [
    Kind { tool: "pnpm", member: "package.json", manifest: "pnpm-workspace.yaml", members: pnpm, output: Some(("node_modules", "")) },
    Kind { tool: "npm", member: "package.json", manifest: "package.json", members: npm, output: Some(("node_modules", "")) },
    Kind { tool: "Cargo", member: "Cargo.toml", manifest: "Cargo.toml", members: cargo, output: Some(("target", "CARGO_TARGET_DIR")) },
    Kind { tool: "uv", member: "pyproject.toml", manifest: "pyproject.toml", members: uv, output: Some((".venv", "UV_PROJECT_ENVIRONMENT")) },
    Kind { tool: "Go", member: "go.mod", manifest: "go.work", members: go, output: None },
];

impl MountRules<'_> {
    /// The workspaces of which this canonical folder is a member.
    pub fn workspaces(&self, workdir: &Path) -> Vec<Workspace> {
        let owner = |path: &Path| path.symlink_metadata().ok().map(|found| found.uid());
        let is_ours = |folder: &&Path| {
            owner(folder) == owner(workdir)
                && !self.is_closed(folder)
                && !self.is_always_shown(folder)
        };
        let mut found: Vec<Workspace> = Vec::new();
        for kind in KINDS.iter().filter(|kind| owner(&workdir.join(kind.member)).is_some()) {
            // As for the tools themselves, the nearest definition counts, the workdir's own included.
            let nearest = workdir.ancestors().take_while(is_ours).find_map(|folder| {
                let text = read(&folder.join(kind.manifest))?;
                match (kind.members)(&text, folder) {
                    Some(members) => Some(kind.around(workdir, folder, &members)),
                    None => (folder != workdir && is_broken(&text)).then(|| {
                        Some(Workspace {
                            tool: kind.tool,
                            root: folder.into(),
                            parts: Vec::new(),
                            output: None,
                        })
                    }),
                }
            });
            let is_new = |it: &Workspace| {
                !found.iter().any(|old| (&old.root, old.output) == (&it.root, it.output))
            };
            let new = nearest.flatten().filter(is_new);
            found.extend(new);
        }
        found
    }
}

impl Kind {
    fn around(&self, workdir: &Path, root: &Path, members: &[String]) -> Option<Workspace> {
        let member = workdir.strip_prefix(root).ok().filter(|it| it.file_name().is_some())?;
        let mut parts = vec![root.to_owned()];
        if self.output.is_some() {
            is_listed(member, members).then_some(())?;
        } else {
            // A `go.work` often lies above projects that have nothing to do with it.
            let names = members.iter().take(MAX_MEMBERS).map(String::as_str);
            let names = names.chain(["go.work", "go.work.sum", "vendor"]);
            parts = names.filter_map(|name| within(root, root, name)).collect();
            parts.contains(&workdir.into()).then_some(())?;
            parts.retain(|it| {
                !it.starts_with(workdir) && it.canonicalize().is_ok_and(|real| real == *it)
            });
            parts.sort();
            parts.dedup_by(|inner, outer| inner.starts_with(outer));
        }
        Some(Workspace { tool: self.tool, root: root.into(), parts, output: self.output })
    }
}

/// Whether a manifest seems meant to define a workspace, and is neither JSON nor TOML.
fn is_broken(text: &str) -> bool {
    text.contains("workspace")
        && serde_json::from_str::<Value>(text).is_err()
        && parse_toml(text).is_none()
}

fn is_listed(member: &Path, patterns: &[String]) -> bool {
    let matches = |pattern: &str| {
        let pattern = pattern.trim_start_matches("./").trim_matches('/');
        Globs::new(&[format!("/{pattern}")]).is_ok_and(|glob| glob.names(member, true))
    };
    patterns.iter().any(|it| !it.starts_with('!') && matches(it))
        && !patterns.iter().any(|it| it.strip_prefix('!').is_some_and(matches))
}

/// Where a relative path leads from a folder, unless it leaves the root.
fn within(root: &Path, from: &Path, path: &str) -> Option<PathBuf> {
    let plain = cavvy_proto::paths::lexical(&from.join(path));
    plain.starts_with(root).then_some(plain)
}

fn strings(list: &Value) -> impl Iterator<Item = String> {
    list.as_array().into_iter().flatten().filter_map(|it| Some(it.as_str()?.to_owned()))
}

fn parse_toml(text: &str) -> Option<Value> {
    Value::deserialize(text.parse::<toml::Table>().ok()?).ok()
}

/// The `members` of a table, and its `exclude` as exceptions.
fn listed(table: &Value) -> Vec<String> {
    strings(&table["members"])
        .chain(strings(&table["exclude"]).map(|it| format!("!{it}")))
        .collect()
}

fn pnpm(text: &str, _: &Path) -> Option<Vec<String>> {
    Some(yaml_values(text, "packages"))
}

/// Yarn and Bun read the same field.
fn npm(text: &str, _: &Path) -> Option<Vec<String>> {
    let manifest: Value = serde_json::from_str(text).ok()?;
    let field = manifest.get("workspaces")?;
    Some(strings(field.get("packages").unwrap_or(field)).collect())
}

fn uv(text: &str, _: &Path) -> Option<Vec<String>> {
    parse_toml(text)?.pointer("/tool/uv/workspace").map(listed)
}

/// A crate on which a member depends by its path is a member too.
fn cargo(text: &str, root: &Path) -> Option<Vec<String>> {
    let mut members = listed(parse_toml(text)?.get("workspace")?);
    let mut folders = vec![root.to_owned()];
    let named = members.iter().filter(|it| !it.contains(['*', '!']));
    folders.extend(named.filter_map(|name| within(root, root, name)));
    for next in 0..MAX_MEMBERS {
        let Some(folder) = folders.get(next).cloned() else { break };
        let manifest = read(&folder.join("Cargo.toml")).and_then(|text| parse_toml(&text));
        let tables = [
            "/dependencies",
            "/dev-dependencies",
            "/build-dependencies",
            "/workspace/dependencies",
        ];
        let tables = tables.iter().filter_map(|name| manifest.as_ref()?.pointer(name)?.as_object());
        let paths = tables.flat_map(|table| table.values()).filter_map(|it| it["path"].as_str());
        for path in paths.filter_map(|path| within(root, &folder, path)).take(MAX_MEMBERS) {
            if !folders.contains(&path) && folders.len() < MAX_MEMBERS {
                members.push(escape(path.strip_prefix(root).ok()?.to_str()?));
                folders.push(path);
            }
        }
    }
    Some(members)
}

fn go(text: &str, _: &Path) -> Option<Vec<String>> {
    let (mut modules, mut is_in_block) = (Vec::new(), false);
    for line in text.lines().map(|line| line.split("//").next().unwrap_or_default().trim()) {
        let rest = if is_in_block { Some(line) } else { line.strip_prefix("use") };
        let Some(rest) = rest.map(str::trim) else { continue };
        is_in_block = (is_in_block || rest.starts_with('(')) && !rest.ends_with(')');
        let path = rest.trim_matches(['(', ')', ' ', '\t', '"', '`']);
        modules.extend((!path.is_empty()).then(|| path.to_owned()));
    }
    Some(modules)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::HostCeiling;

    /// What a workdir at `packages/a` gets, below a folder with this file.
    fn parts(member: &str, manifest: &str, text: &str) -> Vec<String> {
        let folder = tempfile::tempdir().unwrap();
        let root = folder.path().canonicalize().unwrap();
        for name in ["packages/a", "packages/b", "other"] {
            std::fs::create_dir_all(root.join(name)).unwrap();
        }
        std::fs::write(root.join("packages/a").join(member), "").unwrap();
        std::fs::write(root.join("packages/b/Cargo.toml"), "dependencies.a.path = '../a'").unwrap();
        std::fs::write(root.join(manifest), text).unwrap();
        let rules = MountRules {
            host: &HostCeiling::default(),
            harnesses: &Default::default(),
            agent_folders: &Default::default(),
            homes: &[],
            hidden: &[],
        };
        let parts = rules.workspaces(&root.join("packages/a")).into_iter().flat_map(|it| it.parts);
        parts.map(|it| it.strip_prefix(&root).unwrap().display().to_string()).collect()
    }

    #[test]
    fn a_member_is_one_that_the_manifest_lists() {
        let (node, pnpm, cargo, uv) =
            ("package.json", "pnpm-workspace.yaml", "Cargo.toml", "pyproject.toml");
        for (member, manifest, text, is_member) in [
            (node, node, r#"{"workspaces": ["packages/*"]}"#, true),
            (node, node, "\u{feff}{\"workspaces\": {\"packages\": [\"./packages/a/\"]}}\r\n", true),
            (node, node, r#"{"workspaces": ["packages/*", "!packages/a"]}"#, false),
            (node, node, r#"{"workspaces": ["*"]}"#, false),
            (node, node, r#"{"name": "packages/a"}"#, false),
            (cargo, node, r#"{"workspaces": ["packages/*"]}"#, false),
            (
                node,
                pnpm,
                "# ours\r\ncatalog:\r\n  a: 1\r\npackages:\r\n- 'packages/**' # all\r\n",
                true,
            ),
            (node, pnpm, "linked: true\npackages: [apps/*, \"packages/{a,b}\"]", true),
            (node, pnpm, "packages: [apps/*]\nhoist: [packages/a]", false),
            (node, pnpm, "nested:\n  packages: [packages/a]", false),
            (cargo, cargo, "[workspace]\nmembers = ['packages/*']", true),
            (
                cargo,
                cargo,
                "[workspace]\nmembers = ['packages/*']\nexclude = ['packages/a']",
                false,
            ),
            (cargo, cargo, "[workspace]\n[dependencies]\na.path = 'packages/a'", true),
            (cargo, cargo, "[workspace]\nmembers = ['packages/b']", true),
            (cargo, cargo, "[workspace]\nmembers = ['other']", false),
            (cargo, cargo, "[dependencies]\na.path = 'packages/a'", false),
            (uv, uv, "[tool.uv.workspace]\nmembers = ['packages/*']", true),
            (uv, uv, "[tool.uv.workspace]\nmembers = ['packages/*']\nexclude = ['*/a']", false),
        ] {
            let expected = if is_member { vec![""] } else { Vec::new() };
            assert_eq!(parts(member, manifest, text), expected, "{text}");
        }
    }

    #[test]
    fn of_a_go_workspace_only_the_modules_are_shown() {
        let parts = |text| parts("go.mod", "go.work", text);
        let listed = "go 1.22\nuse (\n\t./packages/a // ours\n\t\"./packages/b\"\n\t..\n)\nreplace x => ./other\n";
        assert_eq!(parts(listed), ["go.work", "packages/b"]);
        assert_eq!(parts("use .\r\nuse ./packages/a\r\n"), [""]);
        assert_eq!(parts("use ./packages/b"), [""; 0]);
    }
}
