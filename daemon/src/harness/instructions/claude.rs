//! What Claude Code gets. It loads the workdir's instruction files and rules by itself. It is given
//! a folder of cavvy's as the project's configuration, so everything else goes into the user's.

use std::path::{Path, PathBuf};

use cavvy_files::Globs;
use cavvy_files::patterns::escape;
use cavvy_policy::DenyRule;
use cavvy_proto::v1::UserConfig;
use cavvy_wire::json::list;
use serde_json::{Map, Value, json};

use super::front_matter::{self, Dialect};
use super::reader::{MAX_DEPTH, PERSONAL};
use super::sources::Entry;
use super::{Importer, Instructions, model_in, own_settings};
use crate::gateway::{EXTENDED_CONTEXT, resolve_alias};

/// That folder, below the home.
pub const NO_PROJECT: &str = ".claude/no-project";
const SKILLS: &str = ".claude/skills";
const COMMANDS: &str = ".claude/commands";
const AGENTS: &str = ".claude/agents";
const STYLES: &str = ".claude/output-styles";
const RULES: &str = ".claude/rules";
/// The read-only folders in the home.
pub const FOLDERS: [&str; 6] = [SKILLS, COMMANDS, AGENTS, STYLES, RULES, NO_PROJECT];
const SETTINGS: &str = ".claude/settings.json";
const GLOBAL: &str = ".claude/CLAUDE.md";
const FILES: [&str; 3] = ["CLAUDE.md", GLOBAL, "CLAUDE.local.md"];
const EXCLUDES: &str = "claudeMdExcludes";
const ASK: &str = "permissions.ask";
/// The bytes of all ask rules. They are a part of one argument, of which Linux allows 128 KiB.
const MAX_ASK_RULES: usize = 64 << 10;
/// The settings on which the session's rules rest.
const GUARDS: [&str; 3] = [EXCLUDES, "disableSkillShellExecution", "permissions"];
/// The settings that decide what a call costs, which are not a repository's to choose.
const EFFORT: [&str; 3] = ["effortLevel", "modelSettings", "alwaysThinkingEnabled"];
/// Claude Code's own commands of these names would change the conversation behind the turn's back.
const RESERVED: [&str; 6] = ["clear", "compact", "model", "new", "reset", "resume"];
/// How many of the workdir's folders are searched for skills, and under rules for imports.
const NESTED: usize = 512;
const NESTED_UNDER_RULES: usize = 4096;

pub fn gather(it: &mut Instructions) {
    let (home, workdir) = (Path::new(PERSONAL), it.reader.scope.workdir);
    let mut settings = read_settings(it);
    let excludes: Vec<_> =
        list(&settings[EXCLUDES]).filter_map(|it| Some(it.as_str()?.to_owned())).collect();
    let unwanted = Globs::new(&excludes).unwrap_or_default();

    if let Some(file) = it.read_once(home, GLOBAL) {
        it.add_file(home, GLOBAL.as_ref(), &file);
        it.add_imports(&file, Importer::Runtime);
    }
    for name in rules(it, home, "".as_ref()) {
        let Some(file) = it.read_once(home, &name) else { continue };
        let imported = it.imported_by(&file, Importer::Runtime, 1);
        it.add_copy(
            &file.real,
            name,
            Entry::text([vec![file.text], imported].concat().join("\n\n")),
        );
    }
    let scope = &it.reader.scope;
    let above: Vec<_> =
        scope.parents.iter().chain(&scope.folders).filter(|it| *it != workdir).cloned().collect();
    above.iter().for_each(|folder| add_above(it, folder, &unwanted));
    let mut imported = check_imports(it, "".as_ref());
    it.found.parts.append(&mut imported);

    let has_rules = it.reader.scope.rules_on_calls || it.reader.scope.rules_on_results;
    let nested = match has_rules {
        true => it
            .reader
            .nested(&[".claude", "CLAUDE.md", "CLAUDE.local.md", "AGENTS.md"], NESTED_UNDER_RULES),
        false => it.reader.nested(&[".claude"], NESTED),
    };
    for folder in nested.iter().filter(|_| has_rules) {
        check_imports(it, folder);
    }
    add_library(it, &nested);

    // Sub-agents get this file too, which they do not of an addition to the system prompt.
    let text = std::mem::take(&mut it.found.parts).join("\n\n");
    // An edit through `/memory` would be lost with the sandbox, so it has to fail.
    it.found.sources.read_only.insert(GLOBAL.into(), Entry::text(text));
    if it.reader.scope.rules_on_results {
        it.list_skills();
    }
    settings[EXCLUDES] = json!([excludes, excluded(it, has_rules)].concat());
    it.found.sources.read_only.insert(SETTINGS.into(), Entry::text(settings.to_string()));
    // Claude Code ignores a whole file for one wrong value, and a repository chooses values of that one.
    let guards = Value::Object(
        GUARDS.map(|key| (key.to_owned(), settings[key].clone())).into_iter().collect(),
    );
    let own_file = Path::new(NO_PROJECT).join(SETTINGS);
    it.found.sources.read_only.insert(own_file, Entry::text(guards.to_string()));
}

pub fn preferred_model(config: &UserConfig) -> Option<String> {
    let settings = own_settings(config, SETTINGS)?;
    // These are Vertex's and Bedrock's ways to write a name.
    let model = model_in(&settings).filter(|it| !it.contains('@') && !it.contains("anthropic."))?;
    let is_anthropics = model.starts_with("claude-")
        || resolve_alias(model.trim_end_matches(EXTENDED_CONTEXT)).is_some();
    // Another name is that of a provider which `env` leads to.
    (is_anthropics || !settings.left_out.contains(&"env")).then(|| format!("anthropic/{model}"))
}

fn read_settings(it: &mut Instructions) -> Value {
    let (mut settings, mut excludes) = (it.settings(PERSONAL.as_ref(), ".claude.json"), Vec::new());
    for folder in it.personal_and_repository() {
        for name in [SETTINGS, ".claude/settings.local.json"] {
            let mut own: Map<_, _> = it.settings(&folder, name);
            excludes.extend(list(&own.remove(EXCLUDES).unwrap_or_default()).cloned());
            add_ask_rules(it, &own.remove(ASK).unwrap_or_default(), &folder, name);
            own.retain(|key, _| folder == Path::new(PERSONAL) || !EFFORT.contains(&&**key));
            settings.append(&mut own);
        }
        it.leave_out_whole(&folder, &[".mcp.json"]);
    }
    let mut settings = Value::from(settings);
    settings[EXCLUDES] = excludes.into();
    settings["disableSkillShellExecution"] = json!(true);
    // Only Claude Code knows which skill a call is for.
    let is_native = |rule: &&String| rule.split('(').next() == Some("Skill");
    settings["permissions"]["deny"] =
        json!(Vec::from_iter(it.reader.scope.deny_rules.iter().filter(is_native)));
    settings
}

fn add_ask_rules(it: &mut Instructions, rules: &Value, folder: &Path, name: &str) {
    let (file, scope) = (folder.join(name), &it.reader.scope);
    // A path that begins with one `/` starts at the repository's folder that has the rule.
    let way = scope.workdir.strip_prefix(folder).ok();
    let base = way.and_then(|way| scope.cwd.ancestors().nth(way.iter().count()));
    let mut found = Vec::new();
    for rule in list(rules).filter_map(Value::as_str) {
        // Claude Code would not start until someone has dismissed its warning.
        let is_named = rule.starts_with(char::is_uppercase) || rule.starts_with("mcp__");
        if !is_named || DenyRule::parse(rule, folder, None).is_err() {
            let (rule, file) = (crate::text::sample(rule), file.display());
            it.warn(format!(
                "the ask rule {rule} in {file} was skipped; write it as Tool(pattern)"
            ));
            continue;
        }
        found.push(match (rule.split_once("(/"), base) {
            (Some((tool @ ("Read" | "Edit" | "Write"), path)), Some(base))
                if !path.starts_with('/') =>
            {
                format!("{tool}(/{}/{path}", escape(&base.to_string_lossy()))
            }
            _ => rule.into(),
        });
    }
    let all = [found, it.found.sources.ask_rules.clone()].concat();
    if json!(all).to_string().len() <= MAX_ASK_RULES {
        it.found.sources.ask_rules = all;
    } else {
        let limit = MAX_ASK_RULES >> 10;
        it.warn(format!("{ASK} in {} was not read: the rules pass {limit} KiB", file.display()));
    }
}

/// The rules in a folder's subfolder `inner`, by their paths from that folder.
fn rules(it: &Instructions, folder: &Path, inner: &Path) -> Vec<PathBuf> {
    let files = it.reader.list(folder, &inner.join(RULES), MAX_DEPTH).into_iter();
    let files = files.filter(|file| cavvy_proto::user_config::is_document(file));
    files.map(|file| inner.join(RULES).join(file)).collect()
}

/// The instruction files and the rules there.
fn files(it: &Instructions, folder: &Path, inner: &Path) -> Vec<PathBuf> {
    let has = |name: &&str| it.reader.has(folder, &inner.join(name).to_string_lossy());
    let fallback = (!FILES[..2].iter().any(has)).then_some("AGENTS.md");
    let names = fallback.into_iter().chain(FILES).filter(has).map(|name| inner.join(name));
    names.chain(rules(it, folder, inner)).collect()
}

/// Adds what a folder above the workdir has, since the sandbox may not see it.
fn add_above(it: &mut Instructions, folder: &Path, unwanted: &Globs) {
    for name in files(it, folder, "".as_ref()) {
        let path = folder.join(&name);
        let is_unwanted = unwanted.names(path.strip_prefix("/").unwrap_or(&path), false);
        it.excluded.push(path);
        let Some(file) = (!is_unwanted).then(|| it.read_once(folder, &name)).flatten() else {
            continue;
        };
        let patterns = front_matter::value(&file.text, "paths").filter(|_| name.starts_with(RULES));
        let Some(patterns) = patterns else {
            it.add_file(folder, &name, &file);
            it.add_imports(&file, Importer::Daemon);
            continue;
        };
        let way = it.reader.scope.workdir.strip_prefix(folder).unwrap_or(folder);
        let patterns: Vec<_> =
            split_patterns(&patterns).filter_map(|it| rebased(it, way)).collect();
        if !patterns.is_empty() {
            let head =
                format!("---\npaths: {}\n---\n{}", json!(patterns), front_matter::body(&file.text));
            let text =
                [vec![head], it.imported_by(&file, Importer::Daemon, 1)].concat().join("\n\n");
            let above = format!("{RULES}/above-{}", way.iter().count());
            let target = Path::new(&above).join(name.strip_prefix(RULES).unwrap_or(&name));
            it.add_copy(&file.real, target, Entry::text(text));
        }
    }
}

/// The patterns in the lines of a list or a string.
fn split_patterns<'a>(lines: &[&'a str]) -> impl Iterator<Item = &'a str> {
    let items = lines.iter().flat_map(|line| {
        let mut depth = 0;
        line.split(move |c| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            c == ',' && depth == 0
        })
    });
    let items = items.map(|item| {
        item.trim_start_matches("- ").trim_matches([' ', '[', ']']).trim_matches(['"', '\''])
    });
    items.filter(|item| !item.is_empty())
}

/// A pattern of `.gitignore`'s kind as it reads from the subfolder `way`, if it can match there.
fn rebased(pattern: &str, way: &Path) -> Option<String> {
    let matches = |glob: &str, name| {
        Globs::new(&[glob.into()]).is_ok_and(|it| it.names(Path::new(name), true))
    };
    if !pattern.trim_end_matches('/').contains('/') {
        return Some(
            if way.iter().any(|name| matches(pattern, name)) { "**/*" } else { pattern }.into(),
        );
    }
    let mut rest = pattern.trim_start_matches("./").trim_start_matches('/');
    for name in way {
        let (first, after) = rest.split_once('/').unwrap_or((rest, ""));
        match first {
            "" | "**" => break,
            _ if matches(first, name) => rest = after,
            _ => return None,
        }
    }
    Some(if ["", "**"].contains(&rest) { "**/*".into() } else { format!("/{rest}") })
}

/// Judges the imports of the files that Claude Code will load from the workdir's subfolder `inner`,
/// and returns the texts that it cannot see or decode.
fn check_imports(it: &mut Instructions, inner: &Path) -> Vec<String> {
    let workdir = it.reader.scope.workdir;
    let names = files(it, workdir, inner);
    let files: Vec<_> =
        names.iter().filter_map(|name| Some((name, it.read_once(workdir, name)?))).collect();
    let mut parts = Vec::new();
    for (name, file) in files {
        let importer = if file.is_utf8 { Importer::Runtime } else { Importer::Daemon };
        let paths = if file.is_utf8 { &mut it.followed } else { &mut it.excluded };
        paths.extend([workdir.join(name), file.real.clone()]);
        parts.extend((!file.is_utf8).then(|| format!("# {}\n\n{}", name.display(), file.text)));
        parts.extend(it.imported_by(&file, importer, 1));
    }
    parts
}

fn add_library(it: &mut Instructions, nested: &[PathBuf]) {
    let (home, workdir) = (Path::new(PERSONAL), it.reader.scope.workdir);
    let nearest_first: Vec<_> = it.personal_and_repository().into_iter().rev().collect();
    // The user's skill or command wins over the repository's, and the repository's sub-agent over the user's.
    for folder in
        [home].into_iter().chain(nearest_first.iter().map(|it| &**it).filter(|it| *it != home))
    {
        it.add_skills(folder, SKILLS, SKILLS, Dialect::Claude);
        for file in it.add_definitions(folder, COMMANDS, COMMANDS, Dialect::Claude) {
            it.found
                .sources
                .commands
                .insert(file.with_extension("").to_string_lossy().replace('/', ":"));
            it.found.sources.has_skills = true;
        }
    }
    for folder in &nearest_first {
        it.add_definitions(folder, AGENTS, AGENTS, Dialect::Claude);
        it.add_definitions(folder, STYLES, STYLES, Dialect::Claude);
    }
    nested
        .iter()
        .for_each(|inner| it.add_skills(workdir, inner.join(SKILLS), SKILLS, Dialect::Claude));

    // Instructions and commands refer to the other documents there.
    let others = it.reader.personal_paths().filter(|path| it.reader.is_shown(path));
    let others: Vec<_> = others.filter_map(|path| path.strip_prefix(home).ok()).collect();
    for name in others {
        let is_text =
            cavvy_proto::user_config::is_document(name) || name.ends_with("keybindings.json");
        let is_placed = FOLDERS.iter().chain(&[GLOBAL, SETTINGS]).any(|it| name.starts_with(it));
        if is_text
            && !is_placed
            && let Ok(file) = it.reader.text(home, name)
        {
            // A subfolder stays writable, since it may be one in which Claude Code keeps its state.
            if name.iter().count() > 2 {
                it.found.sources.texts.insert(name.into(), file.text);
            } else {
                it.found.sources.read_only.insert(name.into(), Entry::text(file.text));
            }
        }
    }
    let sources = &mut it.found.sources;
    sources.commands.retain(|name| !RESERVED.contains(&&**name));
    sources
        .read_only
        .extend([SKILLS, COMMANDS, AGENTS, NO_PROJECT].map(|it| (it.into(), Entry::Folder)));
}

/// The patterns of the files that Claude Code must not load. Under rules that is all but instruction
/// files and the imports that were judged, since an agent could add an import during its turn.
fn excluded(it: &Instructions, has_rules: bool) -> Vec<String> {
    let scope = &it.reader.scope;
    let pattern = |path: &PathBuf| {
        let inside = path.strip_prefix(scope.workdir).map_or(path.clone(), |it| scope.cwd.join(it));
        let escaped =
            |c: char| "\\*?[]{}()!+@|,".contains(c).then_some('\\').into_iter().chain([c]);
        path.is_absolute()
            .then(|| inside.to_string_lossy().chars().flat_map(escaped).collect::<String>())
    };
    let mut patterns: Vec<_> = it.excluded.iter().filter_map(pattern).collect();
    patterns.dedup();
    if has_rules {
        let usual = ["CLAUDE.md", "CLAUDE.local.md", "AGENTS.md", ".claude/**/*.md"]
            .map(|it| format!("**/{it}"));
        let allowed: Vec<_> =
            usual.into_iter().chain(it.followed.iter().filter_map(pattern)).collect();
        patterns.push(format!("!{{{}}}", allowed.join(",")));
    }
    patterns
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rules_paths_are_moved_down_to_the_workdir() {
        let lines = [r#"["*.rs", "apps/*/src/*.{a,b}", docs/**]"#, "- '**/x/*'", "apps/**, web"];
        let moved: Vec<_> =
            split_patterns(&lines).filter_map(|it| rebased(it, "apps/web".as_ref())).collect();
        assert_eq!(moved, ["*.rs", "/src/*.{a,b}", "/**/x/*", "**/*", "**/*"]);
    }
}
