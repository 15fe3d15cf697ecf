//! Checks the names and types of an object's fields against a list.

use serde_json::Value;

/// What is wrong with a field.
pub(super) enum Fault<'a> {
    Missing(&'a str),
    Unknown(&'a str),
    /// The field, and the first of the types that it may have.
    Mistyped(&'a str, &'a str),
}

/// The first fault of an object. `fields` has a word `NAME:TYPE|TYPE` for each field, with a `!`
/// before one that is required. A name alone takes any type, and null counts as absent.
pub(super) fn fault<'a>(object: &'a Value, fields: &'a str) -> Option<Fault<'a>> {
    let mut known = Vec::new();
    for field in fields.split_whitespace() {
        let (name, types) = field.split_once(':').unwrap_or((field, ""));
        let (required, name) = (name.starts_with('!'), name.trim_start_matches('!'));
        let value = &object[name];
        if value.is_null() && required {
            return Some(Fault::Missing(name));
        }
        let fits = |kind| kind == type_of(value) || (kind == "number" && value.is_number());
        if !value.is_null() && !types.is_empty() && !types.split('|').any(fits) {
            return Some(Fault::Mistyped(name, types.split('|').next().unwrap_or(types)));
        }
        known.push(name);
    }
    let mut names = object.as_object().into_iter().flat_map(|fields| fields.keys());
    names.find(|name| !known.contains(&name.as_str())).map(|name| Fault::Unknown(name))
}

pub(super) fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// The path of a field of the object at `path`.
pub(super) fn below(path: &str, name: &str) -> String {
    if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") }
}

pub(super) fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub(super) fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub(super) fn is_one_of(value: &Value, words: &str) -> bool {
    words.split_whitespace().any(|word| value == word)
}

/// Whether it matches `^[a-zA-Z0-9_-]+$`.
pub(super) fn is_identifier(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
}
