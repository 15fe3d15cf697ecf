//! Reads the beginning of a script on the PATH.

use std::path::Path;

use crate::harness::HarnessRegistry;

const SECRET_NAMES: [&str; 4] = ["KEY=", "TOKEN=", "SECRET=", "PASSWORD="];
/// A shorter value is taken for a setting, such as `SORT_KEY=name`.
const SHORTEST_SECRET: usize = 12;

/// The programs that it names by absolute path as its interpreter, or after `exec`.
pub(super) fn started(head: &str) -> impl Iterator<Item = &Path> {
    let lines = head.lines().take_while(|_| head.starts_with("#!"));
    let commands = lines.filter_map(|line| {
        let line = line.trim_start().trim_start_matches('\'');
        line.strip_prefix("#!").or_else(|| line.strip_prefix("exec"))
    });
    let words = commands
        .filter_map(|rest| rest.split([' ', '\t', '"', '\'']).find(|word| !word.is_empty()));
    words.map(Path::new).filter(|program| program.is_absolute())
}

/// Whether it sets a variable to what looks like a credential. A runtime's wrapper is likely to.
pub(super) fn has_secret(harnesses: &HarnessRegistry, path: &Path, head: &str) -> bool {
    let wraps_a_runtime = harnesses.iter().any(|harness| path.ends_with(&harness.name));
    let shortest = if wraps_a_runtime { 1 } else { SHORTEST_SECRET };
    let mut values = SECRET_NAMES.iter().flat_map(|name| head.split(name).skip(1));
    values.any(|value| {
        let literal = |c: &char| c.is_ascii_alphanumeric() || "-_.+".contains(*c);
        value.trim_start_matches(['"', '\'']).chars().take_while(literal).count() >= shortest
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_interpreter_and_what_replaces_the_script_are_followed() {
        let head = "#! /a/sh -e\ncat /b/notes\n'''exec' \"/c/python\" \"$0\"\n  exec /d/tool /e/file\nexec tool";
        assert_eq!(
            started(head).collect::<Vec<_>>(),
            ["/a/sh", "/c/python", "/d/tool"].map(Path::new)
        );
        assert_eq!(started("exec /d/tool").count(), 0);
    }

    #[test]
    fn a_secret_is_a_long_literal_or_any_in_a_runtimes_wrapper() {
        let holds = |name: &str, line| has_secret(&HarnessRegistry::default(), name.as_ref(), line);
        assert!(holds("deploy", "export API_TOKEN='0123456789abcdef'"));
        assert!(!holds("deploy", "SORT_KEY=name API_TOKEN=\"$(pass show deploy/token)\""));
        assert!(holds("codex", "API_KEY=x"));
    }
}
