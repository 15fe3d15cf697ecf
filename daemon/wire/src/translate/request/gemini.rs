//! Reads and writes a request in Gemini's format.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::prompt::{Media, Message, Output, Part, Prompt, Role, ToolChoice, joined_text};
use crate::call::NativeCall;
use crate::formats::gemini::history::{
    BUDGETS, add_part, inline_data, response_text, result_part, sign_calls, thinking,
};
use crate::formats::gemini::{CALL, RESULT, SIGNATURE, function_call};
use crate::json::{as_str, list, string};
use crate::translate::names::flat_name;
use crate::translate::seal::from_signature;

/// Gemini CLI sends these whatever the model is, so they are no choice of its user's.
const USUAL: [(&str, f64); 4] =
    [("temperature", 1.0), ("topP", 1.0), ("topP", 0.95), ("topK", 64.0)];
/// Fields that change a reply, and that the neutral form lacks.
const UNCARRIED: [&str; 6] =
    ["topK", "seed", "presencePenalty", "frequencyPenalty", "logprobs", "responseLogprobs"];
const OUTPUT_SCHEMAS: [&str; 2] = ["responseJsonSchema", "responseSchema"];
const RESPELT: [(&str, &str); 7] = [
    ("any_of", "anyOf"),
    ("min_items", "minItems"),
    ("max_items", "maxItems"),
    ("min_length", "minLength"),
    ("max_length", "maxLength"),
    ("min_properties", "minProperties"),
    ("max_properties", "maxProperties"),
];
const TYPES: [&str; 7] = ["object", "array", "string", "integer", "number", "boolean", "null"];

/// Turns the schema for the reply into JSON Schema, before the request is read.
pub(super) fn convert_output_schema(request: &mut Value) {
    for key in OUTPUT_SCHEMAS {
        let schema = request.get_mut("generationConfig").and_then(|config| config.get_mut(key));
        schema.into_iter().for_each(|schema| convert_schema(schema, true));
    }
}

/// Google's own schemas have types in capitals and `nullable`. A reply has only the properties that
/// are listed, and other providers want that said: `closes` says it.
fn convert_schema(schema: &mut Value, closes: bool) {
    let Some(fields) = schema.as_object_mut() else { return };
    fields.retain(|key, _| key != "propertyOrdering" && key != "property_ordering");
    for (snake, camel) in RESPELT {
        // Google writes a count as a string.
        let number =
            |it: Value| it.as_str().and_then(|it| it.parse::<u64>().ok()).map_or(it, Value::from);
        let value = fields.remove(snake).or_else(|| fields.remove(camel));
        fields.extend(value.map(|value| (camel.to_owned(), number(value))));
    }
    let is_nullable = fields.remove("nullable") == Some(json!(true));
    for (key, null) in [("enum", Value::Null), ("anyOf", json!({"type": "null"}))] {
        if let Some(Value::Array(choices)) = fields.get_mut(key).filter(|_| is_nullable) {
            choices.push(null);
        }
    }
    if let Some(kind) = fields.get_mut("type")
        && let Some(known) = TYPES.into_iter().find(|it| it.eq_ignore_ascii_case(as_str(kind)))
    {
        *kind = if is_nullable { json!([known, "null"]) } else { json!(known) };
    }
    if closes && fields.contains_key("properties") {
        fields.entry("additionalProperties").or_insert(json!(false));
    }
    for (key, value) in fields {
        match (key.as_str(), value) {
            ("properties" | "$defs", Value::Object(all)) => {
                all.values_mut().for_each(|inner| convert_schema(inner, closes));
            }
            ("anyOf", Value::Array(all)) => {
                all.iter_mut().for_each(|it| convert_schema(it, closes))
            }
            ("items", inner) => convert_schema(inner, closes),
            _ => {}
        }
    }
}

pub(super) fn read<'a>(request: &'a Value, prompt: &mut Prompt<'a>) {
    prompt.streams = prompt.target.streams;
    for part in list(&request["systemInstruction"]["parts"]) {
        let part = read_part(part, prompt);
        prompt.add_system(part);
    }
    for content in list(&request["contents"]) {
        let role = if content["role"] == "model" { Role::Assistant } else { Role::User };
        list(&content["parts"]).for_each(|part| read_history(part, role, prompt));
    }
    for (kind, value) in list(&request["tools"]).filter_map(Value::as_object).flatten() {
        match kind.as_str() {
            "functionDeclarations" => list(value).for_each(|it| read_function(it, prompt)),
            other if !value.is_null() => prompt.lose_tool(other),
            _ => {}
        }
    }
    if !request["cachedContent"].is_null() {
        prompt.lose("the field", "cachedContent");
    }
    let calling = &request["toolConfig"]["functionCallingConfig"];
    let names = &calling["allowedFunctionNames"];
    let only = names.as_str().or(names[0].as_str().filter(|_| names[1].is_null()));
    prompt.tool_choice = match (as_str(&calling["mode"]).to_ascii_uppercase().as_str(), only) {
        ("NONE", _) => Some(ToolChoice::None),
        ("ANY", Some(name)) => Some(ToolChoice::Named(flat_name(None, name))),
        ("ANY", None) => Some(ToolChoice::Required),
        _ => None,
    };
    if !names[1].is_null() {
        prompt.lose("the field", "allowedFunctionNames");
    }
    read_config(&request["generationConfig"], prompt);
}

fn read_function(function: &Value, prompt: &mut Prompt<'_>) {
    let own = function["parameters"].is_object().then(|| {
        let mut schema = function["parameters"].clone();
        convert_schema(&mut schema, false);
        schema.to_string()
    });
    let origin = NativeCall { name: string(&function["name"]), ..NativeCall::default() };
    prompt.add_tool(origin, function, function["parametersJsonSchema"].as_str().or(own.as_deref()));
}

fn read_config<'a>(config: &'a Value, prompt: &mut Prompt<'a>) {
    let is_set = |key: &str| {
        let value = &config[key];
        let is_usual = value.as_f64().is_some_and(|number| USUAL.contains(&(key, number)));
        !(value.is_null() || *value == false || is_usual)
    };
    let sampling = [("temperature", "temperature"), ("top_p", "topP")].into_iter();
    prompt.sampling =
        sampling.filter(|(_, key)| is_set(key)).map(|(name, key)| (name, &config[key])).collect();
    UNCARRIED.into_iter().filter(|key| is_set(key)).for_each(|key| prompt.lose("the field", key));
    prompt.max_output_tokens = config["maxOutputTokens"].as_u64();
    let stop = &config["stopSequences"];
    prompt.stop = list(stop).chain([stop]).filter_map(Value::as_str).collect();

    let thinking = &config["thinkingConfig"];
    let level = as_str(&thinking["thinkingLevel"]);
    let by_level =
        ["minimal", "low", "medium", "high"].into_iter().find(|it| it.eq_ignore_ascii_case(level));
    let by_budget = thinking["thinkingBudget"].as_u64().map(|budget| match budget {
        0 => "none",
        _ => BUDGETS.into_iter().find(|(_, most)| budget <= *most).map_or("high", |it| it.0),
    });
    (prompt.effort, prompt.effort_is_default) = (by_level.or(by_budget), true);
    prompt.wants_summary = thinking["includeThoughts"] == true;

    let schema = OUTPUT_SCHEMAS.into_iter().map(|key| &config[key]).find(|it| it.is_object());
    prompt.output = match schema {
        Some(schema) => Some(Output::Schema { name: "output", schema, strict: false }),
        None => (config["responseMimeType"] == "application/json").then_some(Output::AnyJson),
    };
}

fn read_history<'a>(part: &'a Value, role: Role, prompt: &mut Prompt<'a>) {
    from_signature(&part[SIGNATURE]).iter().for_each(|seal| prompt.add_reasoning(seal));
    let (call, result) = (&part[CALL], &part[RESULT]);
    if call.is_object() {
        prompt.add_call(NativeCall::function(&call["id"], &call["name"], &call["args"]));
    } else if result.is_object() {
        let response = &result["response"];
        let mut content = vec![Part::Text(response_text(response).into())];
        content.extend(list(&result["parts"]).map(|part| read_part(part, prompt)));
        prompt.add_result(string(&result["id"]), content, !response["error"].is_null());
    } else if part["thought"] != true {
        let part = read_part(part, prompt);
        prompt.add(role, part);
    }
}

fn read_part<'a>(part: &'a Value, prompt: &mut Prompt<'a>) -> Part<'a> {
    let (blob, file) = (&part["inlineData"], &part["fileData"]);
    let kind = if blob.is_object() { &blob["mimeType"] } else { &file["mimeType"] };
    let url = match (blob["data"].as_str(), file["fileUri"].as_str()) {
        (Some(data), _) => format!("data:{};base64,{data}", as_str(kind)).into(),
        (_, Some(uri)) => uri.into(),
        _ => {
            let lost = ["executableCode", "codeExecutionResult", "toolCall", "toolResponse"];
            let lost = lost.into_iter().find(|key| !part[key].is_null());
            return lost.map_or(Part::text(&part["text"]), |key| prompt.lose_part(&json!(key)));
        }
    };
    match as_str(kind) {
        "application/pdf" => Part::Media(Media { url, filename: Some("document.pdf") }),
        image if image.starts_with("image/") => Part::Media(Media { url, filename: None }),
        _ => prompt.lose_part(kind),
    }
}

pub(super) fn write(prompt: &mut Prompt<'_>) -> (Value, Vec<String>) {
    prompt.begin_and_end_with_user();
    let (mut contents, mut names) = (Vec::new(), HashMap::new());
    for message in &std::mem::take(&mut prompt.messages) {
        write_message(message, &mut names, prompt, &mut contents);
    }
    sign_calls(&mut contents, prompt.family);
    if prompt.one_call_at_most && !prompt.tools.is_empty() {
        prompt.lose("the field", "parallel_tool_calls");
    }
    let calling = prompt.tool_choice.as_ref().map(|choice| match choice {
        ToolChoice::None => json!({"mode": "NONE"}),
        ToolChoice::Required => json!({"mode": "ANY"}),
        ToolChoice::Named(name) => json!({"mode": "ANY", "allowedFunctionNames": [name]}),
    });
    let system = (!prompt.system.is_empty()).then(|| prompt.system.join("\n\n"));
    let mut fields = json!({
        "systemInstruction": system.map(|text| json!({"parts": [{"text": text}]})),
        "toolConfig": calling.map(|calling| json!({"functionCallingConfig": calling})),
        "generationConfig": write_config(prompt),
    });
    fields["contents"] = contents.into();
    let functions =
        prompt.tools.iter().map(|it| format!("{{{}}}", it.fields("parametersJsonSchema")));
    let functions = Some(Vec::from_iter(functions).join(",")).filter(|all| !all.is_empty());
    (fields, Vec::from_iter(functions.map(|all| format!(r#"{{"functionDeclarations":[{all}]}}"#))))
}

fn write_config(prompt: &mut Prompt<'_>) -> Value {
    let mut config = json!({
        "thinkingConfig": thinking(prompt.family, prompt.take_effort(), prompt.wants_summary),
        "maxOutputTokens": prompt.max_output_tokens,
        "stopSequences": Some(&prompt.stop).filter(|stop| !stop.is_empty()),
        "responseMimeType": prompt.output.as_ref().map(|_| "application/json"),
    });
    if let Some(Output::Schema { schema, .. }) = prompt.output {
        config["responseJsonSchema"] = schema.clone();
    }
    for (name, value) in &prompt.sampling {
        config[if *name == "top_p" { "topP" } else { name }] = (*value).clone();
    }
    config.as_object_mut().into_iter().for_each(|it| it.retain(|_, value| !value.is_null()));
    config
}

/// `names` has the name of each call so far, which its result has to repeat.
fn write_message(
    message: &Message<'_>,
    names: &mut HashMap<String, String>,
    prompt: &mut Prompt<'_>,
    contents: &mut Vec<Value>,
) {
    let (mut parts, mut attached, mut signature) = (Vec::new(), Vec::new(), None);
    for part in &message.parts {
        match part {
            // The sandbox could have written the seal, so only a text is taken from it.
            Part::Reasoning(data) => signature = signature.or(data[SIGNATURE].as_str()),
            Part::Call(call) => {
                names.insert(call.id.clone(), call.name.clone());
                let mut part = json!({CALL: function_call(call)});
                signature.take().into_iter().for_each(|it| part[SIGNATURE] = json!(it));
                parts.push(part);
            }
            Part::Result { id, content, is_error } => {
                let name = names.remove(id).unwrap_or("unknown".into());
                parts.push(result_part(id, &name, &joined_text(content), *is_error));
                let mut media = content.iter().filter(|it| matches!(it, Part::Media(_))).peekable();
                let label = format!("The attachments of the result of the call {id}:");
                attached.extend(media.peek().map(|_| json!({"text": label})));
                attached.extend(media.map(|part| write_part(part, prompt)));
            }
            other => {
                parts.append(&mut attached);
                parts.push(write_part(other, prompt));
            }
        }
    }
    let role = if message.role == Role::User { "user" } else { "model" };
    parts.into_iter().chain(attached).for_each(|part| add_part(contents, role, part));
}

fn write_part(part: &Part<'_>, prompt: &mut Prompt<'_>) -> Value {
    let Part::Media(Media { url, .. }) = part else { return json!({"text": part.as_text()}) };
    match url.strip_prefix("data:").map(|rest| rest.split_once(";base64,")) {
        Some(Some((kind, data))) => inline_data(kind, data),
        Some(None) => write_part(&prompt.lose_part(&json!("file")), prompt),
        None => json!({"fileData": {"fileUri": url}}),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn googles_schema_becomes_json_schema() {
        let mut schema = json!({"properties": {
            "max_items": {"type": "ARRAY", "max_items": 3, "minItems": "1"},
            "either": {"any_of": [{"type": "STRING"}], "nullable": true},
            "one": {"type": "STRING", "enum": ["x"], "nullable": true},
        }});
        convert_schema(&mut schema, false);
        let expected = json!({"properties": {
            "max_items": {"type": "array", "maxItems": 3, "minItems": 1},
            "either": {"anyOf": [{"type": "string"}, {"type": "null"}]},
            "one": {"type": ["string", "null"], "enum": ["x", null]},
        }});
        assert_eq!(schema, expected);
    }
}
