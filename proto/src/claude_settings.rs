//! Finds `permissions.deny` in Claude Code's settings. A client reads its user's file, which a
//! daemon on another account or machine cannot.

use std::io;
use std::path::{Path, PathBuf};

use serde_json::Value;

/// The settings files of a project.
pub const IN_PROJECT: [&str; 2] = [".claude/settings.json", ".claude/settings.local.json"];

/// The settings file of this process's user.
pub fn of_user() -> Option<PathBuf> {
    let chosen = crate::variable("CLAUDE_CONFIG_DIR");
    let folder = chosen.map(PathBuf::from).or_else(|| Some(crate::paths::home()?.join(".claude")));
    Some(folder?.join("settings.json"))
}

/// Rewrites a rule whose path is relative to its project's folder so that the path starts with
/// `folder`. Other rules give `None`. The Python SDK's `_anchored` must do the same.
pub fn anchored(rule: &str, folder: &str) -> Option<String> {
    let (tool, path) = rule.split_once('(')?;
    let path = path.trim_start();
    let has_path = ["Read", "Edit", "Write"].iter().any(|it| it.eq_ignore_ascii_case(tool.trim()));
    // `../**` means everything outside the project. After `folder` it would match the project too.
    let is_outside =
        path.starts_with("..") && path.trim_matches(['.', '/', '*', ')', ' ']).is_empty();
    let stands_alone = is_outside || ["//", "~", "!", "$"].iter().any(|it| path.starts_with(it));
    (has_path && path.contains('/') && !stands_alone).then(|| format!("{tool}({folder}/{path}"))
}

/// The rules in a settings file. No error quotes the file, which may hold keys.
pub fn deny_rules(bytes: &[u8]) -> io::Result<Vec<String>> {
    let text = crate::text::decode(bytes)?;
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let settings: Value = serde_json::from_str(&text)
        .map_err(|error| io::Error::other(format!("it is not JSON: {error}")))?;
    let misshapen =
        || io::Error::other(r#"they belong in {"permissions": {"deny": ["Tool(pattern)"]}}"#);
    let permissions = &settings["permissions"];
    let is_misplaced = settings.get("deny").or(settings["permission"].get("deny")).is_some();
    if !settings.is_object() || is_misplaced || !(permissions.is_object() || permissions.is_null())
    {
        return Err(misshapen());
    }
    let rules: Result<Option<_>, _> = serde_json::from_value(permissions["deny"].clone());
    rules.map(Option::unwrap_or_default).map_err(|_| misshapen())
}

/// The message for a file whose rules cannot be read.
pub fn complaint(file: &Path, error: &io::Error) -> String {
    format!("cannot read the deny rules of {}: {error}; correct the file", file.display())
}
