//! Programs that read a release's `--json` output can read this build's.

use std::collections::{BTreeMap, BTreeSet};

use cavvy_tests::released::{Release, Step, current_binaries, tour};
use serde_json::Value;

/// Fields that have a value only on some hosts, or only while a kind of file gets no diff.
const MAY_BE_NULL: [&str; 3] = ["done.peak_memory", "done.cpu_seconds", "file_change.diff_omitted"];
/// The items of a list that is empty if no folder is skipped.
const MAY_BE_ABSENT: &str = "done.skipped[]";

/// The types other than null that each field has, by paths such as `done.files[].size`.
type Shape = BTreeMap<String, BTreeSet<&'static str>>;

fn shape(step: &Step) -> Shape {
    let mut shape = Shape::new();
    // Which notices a turn gets depends on the host. A watch always has one.
    for line in step.lines.iter().filter(|it| it["type"] != "notice" || step.name == "watch") {
        add(&mut shape, line["type"].as_str().unwrap_or("handle").to_owned(), line);
    }
    shape
}

fn add(shape: &mut Shape, path: String, value: &Value) {
    let kind = match value {
        Value::Null => None,
        Value::Bool(_) => Some("boolean"),
        Value::Number(number) => Some(if number.is_f64() { "fraction" } else { "integer" }),
        Value::String(_) => Some("string"),
        Value::Array(items) => {
            items.iter().for_each(|item| add(shape, format!("{path}[]"), item));
            Some("array")
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(name, field)| add(shape, format!("{path}.{name}"), field));
            Some("object")
        }
    };
    shape.entry(path).or_default().extend(kind);
}

#[test]
fn every_field_is_still_there_with_its_type() {
    let steps = tour(current_binaries());
    let mut faults = Vec::new();
    for released in Release::all().iter().flat_map(Release::output) {
        let name = &released.name;
        let now = shape(steps.iter().find(|step| step.name == *name).expect("no step is removed"));
        for (path, was) in shape(&released) {
            match now.get(&path) {
                None if path == MAY_BE_ABSENT => {}
                None => faults.push(format!("`{name}` has lost {path}")),
                Some(is) if was.is_empty() || *is == was => {}
                Some(is) if is.is_empty() && MAY_BE_NULL.contains(&&*path) => {}
                Some(is) => faults.push(format!("`{name}` has {path} as {is:?}, not {was:?}")),
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
