//! What codex gets. In a folder that it does not trust, it loads only the repository's skills.

use std::path::Path;

use cavvy_proto::v1::UserConfig;
use serde_json::{Map, Value, json};

use super::front_matter::Dialect;
use super::reader::PERSONAL;
use super::sources::Sources;
use super::{Instructions, model_in, own_settings};

const SETTINGS: &str = ".codex/config.toml";
/// The setting that replaces codex's own instructions, and where its file is below the home.
const BASE_KEY: &str = "model_instructions_file";
const BASE_FILE: &str = ".codex/model-instructions.md";
const FILES: [&str; 2] = ["AGENTS.override.md", "AGENTS.md"];
const PROVIDER: &str = "model_provider";
const MAX_FALLBACKS: usize = 16;

pub fn gather(it: &mut Instructions) {
    let (mut settings, mut repository_names_fallbacks) = (Map::new(), false);
    for folder in it.personal_and_repository() {
        let mut own = it.settings(&folder, SETTINGS);
        // The effort and its kin were chosen for that provider's model.
        if has_other_provider(&own) {
            own.retain(|key, _| !key.contains("_reasoning_") && key != "model_verbosity");
        }
        own.remove(PROVIDER);
        // A wrong value of another key would keep codex from starting, and an agent can write this file.
        if folder != Path::new(PERSONAL) {
            own.retain(|key, value| {
                key == "project_doc_fallback_filenames"
                    || (value.is_string() && [BASE_KEY, "developer_instructions"].contains(&&**key))
            });
            repository_names_fallbacks |= own.contains_key("project_doc_fallback_filenames");
        }
        if let Some(Value::String(name)) = own.remove(BASE_KEY)
            && let Some(text) = it.referred_text(&folder.join(SETTINGS), &name)
        {
            it.found.sources.texts.insert(BASE_FILE.into(), text);
        }
        settings.append(&mut own);
        it.leave_out_whole(&folder, &[".codex/hooks.json", ".codex/rules", ".codex/agents"]);
    }
    let fallbacks = settings.remove("project_doc_fallback_filenames").unwrap_or_default();
    let fallbacks = cavvy_wire::json::list(&fallbacks).filter_map(Value::as_str);
    let fallbacks = fallbacks.filter(|name| !name.contains('/')).take(MAX_FALLBACKS);
    let mut names: Vec<&str> = FILES.to_vec();
    names.extend(fallbacks);
    it.add_first(&[PERSONAL.into()], &[".codex/AGENTS.override.md", ".codex/AGENTS.md"]);
    for folder in it.reader.scope.folders.clone() {
        // A repository could name any file, so its choice has to pass as an import.
        if repository_names_fallbacks
            && let Some(place) = names.iter().position(|name| it.reader.has(&folder, name))
            && place >= FILES.len()
            && let Err(error) = it.reader.imported(&folder.join(names[place]))
        {
            it.warn(format!("{} was not read: {error}", folder.join(names[place]).display()));
            continue;
        }
        it.add_first(&[folder], &names);
    }

    if let Some(skills) = settings.remove("skills") {
        settings.insert("skills".into(), json!({"config": skills["config"]}));
    }
    settings.retain(|key, value| toml::to_string(&json!({key: value})).is_ok());
    it.found.sources.settings = settings;
    for folder in it.personal_and_repository().iter().rev() {
        let scope = &it.reader.scope;
        if !(folder == scope.workdir || scope.workspace.iter().any(|top| folder.starts_with(top))) {
            for skills in [".codex/skills", ".agents/skills"] {
                it.add_skills(folder, skills, skills, Dialect::Plain);
            }
        }
    }
}

pub fn preferred_model(config: &UserConfig) -> Option<String> {
    let settings = own_settings(config, SETTINGS)?;
    let is_elsewhere =
        has_other_provider(&settings.kept) || settings.left_out.contains(&"openai_base_url");
    Some(format!("openai/{}", model_in(&settings).filter(|_| !is_elsewhere)?))
}

fn has_other_provider(settings: &Map<String, Value>) -> bool {
    settings.get(PROVIDER).is_some_and(|name| name != "openai")
}

/// Adds the settings that have passed to codex's configuration, except where that has a value.
pub fn configure(sources: &Sources, home: &str, config: &mut Value) {
    for (key, value) in &sources.settings {
        match (&mut config[key], value) {
            (own @ Value::Null, _) => *own = value.clone(),
            (Value::Object(own), Value::Object(more)) => {
                more.iter().for_each(|(key, value)| _ = own.entry(key).or_insert(value.clone()));
            }
            _ => {}
        }
    }
    if sources.texts.contains_key(Path::new(BASE_FILE)) {
        config[BASE_KEY] = json!(format!("{home}/{BASE_FILE}"));
    }
}
