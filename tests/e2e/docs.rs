//! The manual's examples load in the real programs, and its links resolve.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cavvy_tests::fixture::{Cli, Output, User, World, assert_mentions};

use crate::repository;

/// Where the packages install the manual.
const INSTALLED: &str = "/usr/share/doc/cavvy/";

/// What a TOML example is, which decides the command that loads it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kind {
    /// The configuration of a daemon or a hub.
    Config,
    Policy,
    Agent,
}

struct Example {
    source: PathBuf,
    kind: Kind,
    text: String,
}

/// A Markdown file, split at its code fences.
struct Page {
    path: PathBuf,
    prose: String,
    /// Each block's info string, such as `toml config`, and its text.
    blocks: Vec<(String, String)>,
}

impl Page {
    fn read(path: PathBuf) -> Self {
        let (mut prose, mut blocks) = (String::new(), Vec::new());
        let mut open: Option<(String, String)> = None;
        for line in fs::read_to_string(&path).unwrap().split_inclusive('\n') {
            if let Some(info) = line.trim().strip_prefix("```") {
                match open.take() {
                    Some(block) => blocks.push(block),
                    None => open = Some((info.to_owned(), String::new())),
                }
            } else if let Some((_, text)) = &mut open {
                text.push_str(line);
            } else {
                prose.push_str(line);
            }
        }
        assert!(open.is_none(), "a code block in {path:?} is not closed");
        Self { path, prose, blocks }
    }

    fn relative_links(&self) -> Vec<&str> {
        let targets = self.prose.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        targets.filter(|target| !target.contains("://")).collect()
    }

    /// Whether a heading has this anchor, as GitHub derives it.
    fn has_anchor(&self, anchor: &str) -> bool {
        self.prose.lines().filter(|line| line.starts_with('#')).any(|heading| {
            let mut slug = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
            slug.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
            slug == anchor
        })
    }
}

fn files_below(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] }).collect()
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|found| found == extension)
}

fn pages(root: &Path) -> Vec<Page> {
    let mut paths = files_below(&root.join("docs"));
    paths.extend([root.join("README.md"), root.join("CHANGELOG.md")]);
    paths.into_iter().filter(|path| has_extension(path, "md")).map(Page::read).collect()
}

/// Each link whose target is missing or outside `root`, as `PAGE: LINK`.
fn broken_links(root: &Path) -> Vec<String> {
    let root = root.canonicalize().unwrap();
    let mut broken = Vec::new();
    for page in pages(&root) {
        for link in page.relative_links() {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let folder = page.path.parent().unwrap();
            let target = if file.is_empty() { page.path.clone() } else { folder.join(file) };
            let exists = target.canonicalize().is_ok_and(|real| real.starts_with(&root));
            if !(exists && (anchor.is_empty() || Page::read(target).has_anchor(anchor))) {
                let name = page.path.strip_prefix(&root).unwrap();
                broken.push(format!("{}: {link}", name.display()));
            }
        }
    }
    broken
}

/// The TOML blocks of all pages, and the TOML files that are shipped.
fn examples() -> Vec<Example> {
    let root = repository();
    let mut examples = Vec::new();
    for page in pages(&root) {
        for (info, text) in page.blocks {
            let kind = match info.as_str() {
                "toml config" => Kind::Config,
                "toml policy" => Kind::Policy,
                "toml agent" => Kind::Agent,
                other if other.is_empty() || other.to_lowercase().starts_with("toml") => panic!(
                    "mark this block of {:?} with its language, and TOML as `toml config`, \
                     `toml policy` or `toml agent`:\n{text}",
                    page.path
                ),
                _ => continue,
            };
            examples.push(Example { source: page.path.clone(), kind, text });
        }
    }
    let files = [files_below(&root.join("docs")), files_below(&root.join("packaging"))].concat();
    for source in files.into_iter().filter(|path| has_extension(path, "toml")) {
        let kind = match source.parent().and_then(Path::file_name).and_then(|name| name.to_str()) {
            Some("packaging" | "system" | "harnesses") => Kind::Config,
            Some("policies") => Kind::Policy,
            Some("agents") => Kind::Agent,
            _ => panic!("the folder of {source:?} does not say what kind of file it is"),
        };
        let text = fs::read_to_string(&source).unwrap();
        examples.push(Example { source, kind, text });
    }
    examples
}

/// A running daemon, with the files that the examples name.
fn world() -> World {
    let mut world = World::new(User::Unprivileged);
    let (home, shipped) = (world.home(), repository().join("docs/examples"));
    for file in files_below(&shipped.join("agents")) {
        world.write(home.join(file.strip_prefix(&shipped).unwrap()), fs::read(&file).unwrap());
    }
    world.write(home.join("agents/fixer.md"), "Fix it.");
    world.write(home.join(".config/cavvy/careful.toml"), "policy = []");
    world.write(home.join("skills/release/SKILL.md"), "Makes a release.");
    world.write_script(home.join("bin/claude"), "true");
    for folder in ["datasets", "results", "docs-index"] {
        world.create_folder(home.join(folder));
    }
    world.start();
    world
}

fn load(world: &World, kind: Kind, text: &str) -> Output {
    let file = world.write(world.home().join("agents/example.toml"), text);
    let command = match kind {
        Kind::Config => {
            Cli::new(world.command(world.binary("cavvyd"))).args(["--check", "--config"])
        }
        Kind::Policy => world.cavvy(["policy", "check"]),
        // With no input, this creates the session and removes it again.
        Kind::Agent => world.cavvy(["chat", "--json", "--harness", "builtin", "--agent"]),
    };
    command.args([file]).output()
}

#[test]
fn every_toml_example_loads() {
    let (world, examples) = (world(), examples());
    for kind in [Kind::Config, Kind::Policy, Kind::Agent] {
        let mut in_pages = examples.iter().filter(|it| has_extension(&it.source, "md"));
        assert!(in_pages.any(|it| it.kind == kind), "no {kind:?} example was found");
    }
    for Example { source, kind, text } in examples {
        let loaded = load(&world, kind, &text);
        assert_eq!(loaded.code, 0, "an example in {source:?}:\n{text}\n{}", loaded.report());
        let spoilt = load(&world, kind, &format!("no_such_key = 1\n{text}"));
        assert_mentions(&spoilt.exited(2).err(), &["no_such_key"]);
    }
}

#[test]
fn every_link_resolves_in_the_repository() {
    assert_eq!(broken_links(&repository()), Vec::<String>::new());
}

#[test]
fn every_link_resolves_in_the_package() {
    let scratch = tempfile::tempdir().unwrap();
    let (root, packaging) = (scratch.path(), repository().join("packaging"));
    let status = Command::new(packaging.join("docs.sh")).arg(root).status().unwrap();
    assert!(status.success());
    assert_eq!(broken_links(root), Vec::<String>::new());

    for unit in files_below(&packaging.join("system")) {
        for rest in fs::read_to_string(&unit).unwrap().split(INSTALLED).skip(1) {
            let page = rest.split_whitespace().next().unwrap();
            assert!(root.join(page).is_file(), "{unit:?} names {page}, which is not installed");
        }
    }

    let links = "# A `b`, c\n[1](#a-b-c) [2](#d) [3](../README.md) [4](gone.md) [5](../..)\n";
    fs::write(root.join("docs/new.md"), links).unwrap();
    let broken = ["docs/new.md: #d", "docs/new.md: gone.md", "docs/new.md: ../.."];
    assert_eq!(broken_links(root), broken);
}
