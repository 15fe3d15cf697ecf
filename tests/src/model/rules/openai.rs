//! The rules that OpenAI's two formats share.
//!
//! The wording is from errors quoted in public bug reports.

use serde_json::Value;

use super::fields::{self, Fault, below, is_identifier, is_one_of, items, text, type_of};
use super::refusal::{Refusal, Verdict};
use crate::model::vendor::Name;

/// Checks an object's fields, as [`fields::fault`] lists them.
pub(super) fn shape(path: &str, object: &Value, list: &str) -> Verdict {
    fields::fault(object, list).map_or(Ok(()), |fault| Err(refusal(path, object, &fault)))
}

/// As [`shape`], for an object that may have further fields.
pub(super) fn open_shape(path: &str, object: &Value, list: &str) -> Verdict {
    let fault = fields::fault(object, list).filter(|fault| !matches!(fault, Fault::Unknown(_)));
    fault.map_or(Ok(()), |fault| Err(refusal(path, object, &fault)))
}

fn refusal(path: &str, object: &Value, fault: &Fault) -> Refusal {
    let (Fault::Missing(name) | Fault::Unknown(name) | Fault::Mistyped(name, _)) = *fault;
    let param = below(path, name);
    let (message, code) = match fault {
        Fault::Missing(_) => {
            (format!("Missing required parameter: '{param}'."), "missing_required_parameter")
        }
        Fault::Unknown(_) => (format!("Unknown parameter: '{param}'."), "unknown_parameter"),
        Fault::Mistyped(_, wanted) => {
            let [wanted, got] = [*wanted, type_of(&object[name])].map(|kind| {
                format!("{} {kind}", if kind.starts_with(['a', 'i', 'o']) { "an" } else { "a" })
            });
            let message =
                format!("Invalid type for '{param}': expected {wanted}, but got {got} instead.");
            (message, "invalid_type")
        }
    };
    Refusal::new(message).param(&param).code(code)
}

/// Checks that a value, if it is there, is one of these words.
pub(super) fn one_of(param: &str, value: &Value, words: &str) -> Verdict {
    if value.is_null() || is_one_of(value, words) {
        return Ok(());
    }
    let supported = words.split_whitespace().collect::<Vec<_>>().join("', '");
    let message = format!("Invalid value: '{}'. Supported values are: '{supported}'.", text(value));
    Err(Refusal::new(message).param(param).code("invalid_value"))
}

pub(super) fn length(param: &str, value: &Value, most: usize) -> Verdict {
    let (problem, code) = match value.as_str().map(|text| text.chars().count()) {
        Some(0) => (
            "empty string. Expected a string with minimum length 1, but got an empty string".into(),
            "empty_string",
        ),
        Some(length) if length > most => (
            format!(
                "string too long. Expected a string with maximum length {most}, but got a string \
                 with length {length}"
            ),
            "string_above_max_length",
        ),
        _ => return Ok(()),
    };
    Err(Refusal::new(format!("Invalid '{param}': {problem} instead.")).param(param).code(code))
}

/// Checks the `name` of a tool or of a call.
pub(super) fn name(path: &str, object: &Value, most: usize) -> Verdict {
    let param = below(path, "name");
    open_shape(path, object, "!name:string")?;
    length(&param, &object["name"], most)?;
    if is_identifier(text(&object["name"])) {
        return Ok(());
    }
    let message = format!(
        "Invalid '{param}': string does not match pattern. Expected a string that matches the \
         pattern '^[a-zA-Z0-9_-]+$'."
    );
    Err(Refusal::new(message).param(&param).code("invalid_value"))
}

/// Checks the schema of a function's parameters.
pub(super) fn parameters(path: &str, function: &Value) -> Verdict {
    open_shape(path, function, "parameters:object description:string strict:boolean")?;
    let schema = &function["parameters"];
    let mut properties = schema["properties"].as_object().into_iter().flat_map(|all| all.keys());
    let optional = properties.find(|name| !items(&schema["required"]).iter().any(|r| r == *name));
    let problem = if schema.as_object().is_none_or(serde_json::Map::is_empty) {
        return Ok(());
    } else if schema["type"] != "object" {
        let kind = schema["type"].as_str().unwrap_or("None");
        format!("schema must be a JSON Schema of 'type: \"object\"', got 'type: \"{kind}\"'.")
    } else if function["strict"] != true {
        return Ok(());
    } else if schema["additionalProperties"] != false {
        "In context=(), 'additionalProperties' is required to be supplied and to be false.".into()
    } else if let Some(name) = optional {
        format!(
            "In context=(), 'required' is required to be supplied and to be an array including \
             every key in properties. Missing '{name}'."
        )
    } else {
        return Ok(());
    };
    let message = format!("Invalid schema for function '{}': {problem}", text(&function["name"]));
    Err(Refusal::new(message).param(&below(path, "parameters")).code("invalid_function_parameters"))
}

/// Checks the effort, and that a model which is reasoning gets no temperature.
pub(super) fn sampling(body: &Value, param: &str, effort: &Value) -> Verdict {
    one_of(param, effort, "none minimal low medium high xhigh max")?;
    let is_set = body["temperature"].as_f64().is_some_and(|value| (value - 1.0).abs() > 1e-9);
    if is_set && Name::of(body).reasons() && effort != "none" {
        return Err(unsupported("temperature", ""));
    }
    Ok(())
}

pub(super) fn unsupported(param: &str, advice: &str) -> Refusal {
    let message =
        format!("Unsupported parameter: '{param}' is not supported with this model.{advice}");
    Refusal::new(message).param(param).code("unsupported_parameter")
}
