//! The variables that a session asks for.

use std::collections::BTreeMap;

use crate::harness::{Harness, RuntimeConfig};
use crate::request::{Reason, Refusal};
use crate::text::{is_variable_name, sample};

const MAX_VARIABLES: usize = 256;
/// The kernel takes 128 KiB for one variable, with its name.
const MAX_VARIABLE: usize = 100 << 10;
const MAX_TOTAL: usize = 512 << 10;

/// These would move a runtime's configuration, or its calls to the gateway.
const RUNTIME_VARIABLES: [&str; 7] = [
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "ALL_PROXY",
    "NO_PROXY",
    "BUN_OPTIONS",
];

/// Gives each of `NAME=VALUE` and `NAME` its value. No refusal quotes one.
pub(super) fn resolve(
    asked: &[String],
    callers: &BTreeMap<String, String>,
    agent: Option<(&Harness, &RuntimeConfig)>,
) -> Result<BTreeMap<String, String>, Refusal> {
    if asked.len() > MAX_VARIABLES {
        return Err(Refusal::invalid(format!("a session may set {MAX_VARIABLES} variables")));
    }
    let agent = agent.filter(|_| !asked.is_empty());
    let runtime =
        agent.map(|(harness, setup)| (&harness.name, harness.driver.start_spec(setup, None).env));
    let mut values = BTreeMap::new();
    for entry in asked {
        let (name, value) = match entry.split_once('=') {
            Some((name, value)) => (name, Some(value)),
            None => (entry.as_str(), callers.get(entry).map(String::as_str)),
        };
        let refused = |why: &str| Refusal::invalid(format!("cannot set {}: {why}", sample(name)));
        if !is_variable_name(name) {
            return Err(refused(
                "write NAME or NAME=VALUE, with letters, digits and `_` in the name",
            ));
        }
        let upper = name.to_ascii_uppercase();
        let managed = runtime.as_ref().is_some_and(|(runtime, set)| {
            upper.starts_with(&format!("{}_", runtime.to_ascii_uppercase()))
                || RUNTIME_VARIABLES.contains(&upper.as_str())
                || set.iter().any(|(own, _)| own == name)
        });
        if managed || name == "HOME" {
            return Err(refused("cavvy manages it; set it in the command that needs it"));
        }
        if value
            .is_some_and(|value| value.contains('\0') || name.len() + value.len() > MAX_VARIABLE)
        {
            return Err(refused(
                "a value may have 100 KiB and no zero byte; use a file and --mount",
            ));
        }
        values.insert(name, value);
    }
    let missing: Vec<_> =
        values.iter().filter(|(_, value)| value.is_none()).map(|(name, _)| *name).collect();
    if !missing.is_empty() {
        let message = format!(
            "the session takes {} from its caller, and this one has no value; export it, or drop \
             the session's variables with --reset env",
            missing.join(", ")
        );
        let mut refusal = Refusal::new(Reason::MissingVariable, message);
        refusal.metadata.insert("variables".into(), missing.join(","));
        return Err(refusal);
    }
    let values =
        values.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
    let values: BTreeMap<_, _> = values.collect();
    if values.iter().map(|(name, value)| name.len() + value.len()).sum::<usize>() > MAX_TOTAL {
        return Err(Refusal::invalid(
            "the variables are larger than 512 KiB; use a file and --mount",
        ));
    }
    Ok(values)
}
