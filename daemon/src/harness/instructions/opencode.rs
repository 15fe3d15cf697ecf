//! What opencode gets. With the repository's configuration off, it loads only the instruction files
//! beside those that the agent reads.

use std::path::{Path, PathBuf};

use cavvy_files::Globs;
use cavvy_proto::v1::UserConfig;
use cavvy_wire::json::list;
use serde_json::{Map, Value, json};

use super::front_matter::{
    Dialect, INLINE_SHELL, OPENCODE_KEYS, RESTRICTIONS, without_inline_shell,
};
use super::reader::{MAX_DEPTH, PERSONAL};
use super::{Instructions, model_in, own_settings};
use crate::gateway::is_listed;

const OWN: &str = ".config/opencode";
const SETTINGS: [&str; 4] = ["opencode.json", "opencode.jsonc", "tui.json", "tui.jsonc"];
const SHARED_SKILLS: [&str; 2] = [".agents/skills", ".claude/skills"];
const MAX_PATTERNS: usize = 256;

pub fn gather(it: &mut Instructions) {
    it.add_first(&[PERSONAL.into()], &[".config/opencode/AGENTS.md", ".claude/CLAUDE.md"]);
    let scope = &it.reader.scope;
    // Outside a repository it looks in every folder above.
    let is_repository = scope.folders.first().is_some_and(|top| it.reader.has(top, ".git"));
    let parents = scope.parents.iter().filter(|_| !is_repository);
    let folders: Vec<_> = parents.chain(&scope.folders).cloned().collect();
    it.add_first(&folders, &["AGENTS.md", "CLAUDE.md", "CONTEXT.md"]);

    for folder in it.personal_and_repository().iter().rev() {
        let own = own_folder(folder);
        for kind in ["agent", "command", "mode"] {
            for from in [format!("{own}/{kind}"), format!("{own}/{kind}s")] {
                it.add_definitions(folder, &from, &format!("{OWN}/{kind}s"), Dialect::Opencode);
            }
        }
        for kind in ["skill", "skills"] {
            it.add_skills(
                folder,
                format!("{own}/{kind}"),
                &format!("{OWN}/{kind}"),
                Dialect::Opencode,
            );
        }
        for skills in SHARED_SKILLS {
            it.add_skills(folder, skills, skills, Dialect::Opencode);
        }
        for kind in ["plugin", "plugins", "tool", "tools"] {
            it.leave_out_whole(folder, &[&format!("{own}/{kind}")]);
        }
        let themes = Path::new(own).join("themes");
        for theme in it.reader.list(folder, &themes, 1) {
            it.add_text_copy(
                folder,
                &themes.join(&theme),
                Path::new(OWN).join("themes").join(theme),
            );
        }
    }
    add_settings(it);
}

pub fn preferred_model(config: &UserConfig) -> Option<String> {
    let names = ["opencode.jsonc", "opencode.json", "config.json"];
    let files = Vec::from_iter(
        names.iter().filter_map(|name| own_settings(config, &format!("{OWN}/{name}"))),
    );
    let model = files.iter().find_map(model_in)?;
    // An unknown name may be one that the user has declared, at another URL.
    let has_providers = files.iter().any(|file| file.left_out.contains(&"provider"));
    (!has_providers || is_listed(model)).then(|| model.into())
}

fn own_folder(folder: &Path) -> &'static str {
    if folder == Path::new(PERSONAL) { OWN } else { ".opencode" }
}

fn add_settings(it: &mut Instructions) {
    let (mut config, mut interface, mut patterns) = (json!({}), Map::new(), Vec::new());
    for folder in it.personal_and_repository() {
        let own = SETTINGS.map(|name| format!("{}/{name}", own_folder(&folder)));
        let first = match folder == Path::new(PERSONAL) {
            true => vec![format!("{OWN}/config.json")],
            false => SETTINGS.map(String::from).into(),
        };
        for name in first.iter().chain(&own) {
            let file = folder.join(name);
            for (key, value) in it.settings(&folder, name) {
                match &*key {
                    "instructions" => {
                        patterns.extend(
                            list(&value)
                                .filter_map(|it| Some((file.clone(), it.as_str()?.to_owned()))),
                        );
                    }
                    "agent" | "mode" | "command" => {
                        for (name, fields) in value.as_object().into_iter().flatten() {
                            let mut kept = definition(it, &file, fields);
                            let own = &mut config[&key][name];
                            let mut all = own.as_object().cloned().unwrap_or_default();
                            all.append(&mut kept);
                            *own = all.into();
                        }
                    }
                    "default_agent" | "username" => config[&key] = value,
                    _ => _ = interface.insert(key, value),
                }
            }
        }
    }
    for (file, pattern) in patterns.iter().take(MAX_PATTERNS) {
        add_matching(it, file, pattern);
    }
    let sources = &mut it.found.sources;
    let has = |folder: &&str| sources.read_only.keys().any(|path| path.starts_with(folder));
    let paths = Vec::from_iter(SHARED_SKILLS.into_iter().filter(has).map(|it| format!("~/{it}")));
    if !paths.is_empty() {
        config["skills"]["paths"] = json!(paths);
    }
    for (name, value) in [("opencode.json", config), ("tui.json", interface.into())] {
        if value != json!({}) {
            sources.texts.insert(Path::new(OWN).join(name), literal_json(&value));
        }
    }
}

/// What passes of an agent or a command that a file of settings defines.
fn definition(it: &mut Instructions, file: &Path, fields: &Value) -> Map<String, Value> {
    let (mut kept, mut left_out) = (Map::new(), Vec::new());
    for (key, value) in fields.as_object().into_iter().flatten() {
        if let ("prompt" | "template", Some(text)) = (&**key, value.as_str()) {
            let text = with_files(it, file, text);
            let plain = without_inline_shell(&text, Dialect::Opencode);
            left_out.extend(text.contains("!`").then_some(INLINE_SHELL));
            kept.insert(key.clone(), plain.into());
        } else if let Some((name, wanted)) = RESTRICTIONS.iter().find(|(name, _)| name == key) {
            let mut entries = value.as_object().cloned().unwrap_or_default();
            entries.retain(|tool, given| {
                crate::text::is_word(tool) && given.to_string().trim_matches('"') == *wanted
            });
            let entries = Value::from(entries);
            left_out.extend((*name == "permission" && entries != *value).then_some(*name));
            kept.insert(key.clone(), entries);
        } else if OPENCODE_KEYS.contains(&&**key) {
            kept.insert(key.clone(), value.clone());
        }
    }
    it.leave_out(file, &left_out);
    kept
}

/// Replaces each `{file:PATH}` by that file's text.
fn with_files(it: &mut Instructions, file: &Path, mut text: &str) -> String {
    let mut whole = String::new();
    while let Some((before, rest)) = text.split_once("{file:")
        && let Some((path, rest)) = rest.split_once('}')
    {
        whole.extend([before, it.referred_text(file, path).unwrap_or_default().trim()]);
        text = rest;
    }
    whole + text
}

/// Adds the files that an entry of `instructions` names. A relative one starts at the workdir, and at
/// each folder above it in the repository.
fn add_matching(it: &mut Instructions, settings: &Path, pattern: &str) {
    if pattern.contains("://") {
        return it.leave_out(settings, &["instructions from a URL"]);
    }
    let pattern = cavvy_proto::paths::lexical(pattern.as_ref());
    let is_plain = |name: &&std::ffi::OsStr| !name.to_string_lossy().contains(['*', '?', '[', '{']);
    let start: PathBuf = pattern.iter().take_while(is_plain).collect();
    let rest = pattern.strip_prefix(&start).unwrap_or(&pattern);
    let glob = (start != pattern).then(|| format!("/{}", rest.display()));
    let glob = Globs::new(glob.as_slice()).unwrap_or_default();
    let depth = if rest.iter().any(|name| name == "**") { MAX_DEPTH } else { rest.iter().count() };
    let matches = |path: &Path| path.strip_prefix(&start).is_ok_and(|it| glob.names(it, false));
    let mut paths: Vec<PathBuf> = Vec::new();
    if pattern.is_absolute() || pattern.starts_with(PERSONAL) {
        paths.extend(it.reader.personal_paths().filter(|path| matches(path)).map(PathBuf::from));
        paths.extend((start == pattern).then(|| pattern.clone()));
    } else {
        for folder in &it.reader.scope.folders {
            let listed = (start != pattern).then(|| it.reader.list(folder, &start, depth));
            let listed = listed.into_iter().flatten().map(|file| start.join(file));
            let named = it.reader.has(folder, &pattern.to_string_lossy()).then(|| pattern.clone());
            paths.extend(
                listed.filter(|path| matches(path)).chain(named).map(|path| folder.join(path)),
            );
        }
    }
    for path in paths {
        if it.seen.insert(path.clone())
            && let Some(text) = it.referred_text(settings, &path.to_string_lossy())
        {
            it.found
                .parts
                .push(format!("# Instructions from {}\n\n{text}", it.reader.shown(&path)));
        }
    }
}

/// JSON in which opencode finds nothing to expand. It replaces `{env:…}` and `{file:…}` in the text
/// before it parses that.
pub fn literal_json(value: &Value) -> String {
    value.to_string().replace("{env:", "\\u007benv:").replace("{file:", "\\u007bfile:")
}
