//! Reads the deny rules of Claude Code's settings, and nothing else of them.
//!
//! A session keeps each rule that it has seen, because its agent can edit the repository's files.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::path::Path;

use cavvy_beneath::{self as beneath, Follow};
use cavvy_files::Globs;
use cavvy_files::patterns::{Outside, PatternBase, SEPARATOR, escape};
use cavvy_policy::DenyRule;
use cavvy_proto::claude_settings;
use cavvy_proto::paths::up_to_repository;

use crate::config::Loaded;
use crate::request::{Options, Reason, Refusal};
use crate::text::sample;

const MAX_RULES: usize = 2000;
const MAX_FILE: u64 = 1 << 20;
/// Users deny these to keep them out of the model's context, but builds need them, so they are not
/// hidden.
const NEEDED_BY_BUILDS: [&str; 21] = [
    "*.lock",
    "*.pyc",
    ".git",
    ".next",
    ".venv",
    "Cargo.lock",
    "__pycache__",
    "build",
    "coverage",
    "dist",
    "go.sum",
    "node_modules",
    "out",
    "package-lock.json",
    "pnpm-lock.yaml",
    "poetry.lock",
    "target",
    "uv.lock",
    "vendor",
    "venv",
    "yarn.lock",
];
/// A pattern such as `*token*` is not meant for the files of installed packages.
const PACKAGES: [&str; 2] = ["!**/node_modules/**", "!**/site-packages/**"];
/// A pattern such as `.*` is not meant for `.git`.
const NOT_GIT: &str = "!.git";

/// Adds the deny rules from the user's and the repository's settings files. It may block.
pub fn add_from_settings(
    options: &mut Options,
    config: &Loaded,
    base: PatternBase<'_>,
) -> Result<(), Refusal> {
    let allows = |path: &Path| config.host.allows_repository(base.workdir, path);
    let mut found = Vec::new();
    if let Some(file) = claude_settings::of_user() {
        found.extend(read(&file, base, |_| true)?);
    }
    for folder in up_to_repository(base.workdir).into_iter().filter(|folder| allows(folder)) {
        for file in claude_settings::IN_PROJECT {
            let rules = read(&folder.join(file), base, allows)?;
            let root = format!("/{}", escape(&folder.to_string_lossy()));
            let anchored = rules.iter().filter_map(|rule| claude_settings::anchored(rule, &root));
            found.extend(anchored.filter(|_| folder != base.workdir).collect::<Vec<_>>());
            found.extend(rules);
        }
    }
    let mut seen = HashSet::new();
    options.deny_rules.extend(found);
    options.deny_rules.retain(|rule| seen.insert(rule.clone()));

    let rules = compile(&options.deny_rules, base.alias.unwrap_or(base.workdir))?;
    if rules.iter().any(DenyRule::forbids_web_search)
        && options.provider_tools.iter().any(|tool| tool == "web_search")
    {
        return Err(invalid(
            "Claude Code's settings deny WebSearch; leave out --provider-tool web_search",
        ));
    }
    Ok(())
}

/// The patterns for the files that these rules forbid to read, and that no build needs. It may block.
pub fn unreadable(rules: &[String], base: PatternBase<'_>) -> Result<Globs, Refusal> {
    let rules = compile(rules, base.alias.unwrap_or(base.workdir))?;
    let globs = base.resolve(&to_hide(&rules), Outside::Skip).and_then(|it| Globs::new(&it));
    globs.map_err(|error| {
        invalid(format!("cannot hide what Claude Code's settings deny to read: {error}"))
    })
}

/// `cwd` is the workdir's path inside the sandbox.
pub fn compile(rules: &[String], cwd: &Path) -> Result<Vec<DenyRule>, Refusal> {
    if rules.len() > MAX_RULES {
        return Err(invalid(format!(
            "a session may have {MAX_RULES} deny rules; --reset deny-rules drops the earlier ones"
        )));
    }
    let home = cavvy_proto::paths::home();
    let parse = |rule: &String| {
        DenyRule::parse(rule, cwd, home.as_deref()).map_err(|why| {
            invalid(format!("cannot use Claude Code's deny rule {}: {why}", sample(rule)))
        })
    };
    rules.iter().map(parse).collect()
}

fn read(
    file: &Path,
    base: PatternBase<'_>,
    allows: impl Fn(&Path) -> bool,
) -> Result<Vec<String>, Refusal> {
    let load = || {
        let real = file.canonicalize()?;
        if !allows(&real) {
            return Err(io::Error::other("it is a link to a place that this host does not allow"));
        }
        let opened = beneath::open_path(&real, Follow::Never)?;
        claude_settings::deny_rules(&beneath::read_all(opened, MAX_FILE)?)
    };
    let rules = match load() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        rules => rules.map_err(|error| invalid(claude_settings::complaint(file, &error)))?,
    };
    for rule in rules.iter().take(MAX_RULES) {
        DenyRule::parse(rule, base.workdir, base.home).map_err(|why| {
            invalid(format!("{}: cannot use the deny rule {}: {why}", file.display(), sample(rule)))
        })?;
    }
    Ok(rules)
}

fn to_hide(rules: &[DenyRule]) -> Vec<String> {
    fn name(glob: &str) -> &str {
        glob.rsplit('/').find(|name| !name.trim_matches('*').is_empty()).unwrap_or_default()
    }
    let globs = rules
        .iter()
        .flat_map(DenyRule::unreadable)
        .filter(|it| !NEEDED_BY_BUILDS.contains(&name(it)));
    let (mut wide, mut narrow): (Vec<_>, Vec<_>) =
        globs.cloned().partition(|it| it.contains("**/"));
    if !wide.is_empty() {
        wide.extend(PACKAGES.into_iter().chain([NOT_GIT, SEPARATOR]).map(String::from));
    }
    narrow.extend((!narrow.is_empty()).then(|| NOT_GIT.into()));
    [wide, narrow].concat()
}

fn invalid(message: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::InvalidPolicy, message)
}
