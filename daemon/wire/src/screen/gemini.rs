//! Screens a Gemini request, and puts it into the one spelling that all else reads.
//!
//! Google takes a key in camel case or in snake case, and an object for a list of one. It also
//! refuses keys that it does not know, so the screen can list all that may pass.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::{Screen, other_model};
use crate::formats::gemini::history::parts_mut;
use crate::formats::gemini::{CALL, RESULT, bare};
use crate::json::{as_str, sample, string};
use crate::strict_json;

/// The keys of which a part may have only one. Policies would see one, and a proxy perhaps another.
const PAYLOADS: [&str; 5] = ["text", CALL, RESULT, "inlineData", "fileData"];

/// Gives the body that may leave, which has the same bytes unless it had another spelling or lacked
/// ids. `asked` is the model in the request's path.
pub fn check(
    body: Bytes,
    asked: &str,
    model: &str,
    provider_tools: &[String],
) -> Result<Bytes, String> {
    if bare(asked) != bare(model) {
        return Err(other_model(asked, model));
    }
    let mut json =
        strict_json::parse(&body).map_err(|error| format!("it is not plain JSON: {error}"))?;
    let is_changed = check_parsed(&mut json, model, provider_tools)?;
    Ok(if is_changed { json.to_string().into() } else { body })
}

/// Says whether it changed the request.
pub(crate) fn check_parsed(
    request: &mut Value,
    model: &str,
    provider_tools: &[String],
) -> Result<bool, String> {
    let mut walk = Walk { screen: Screen { provider_tools }, is_changed: false };
    walk.object(Shape::Request, "body", request)?;
    if let Some(asked) = request["model"].as_str().filter(|asked| bare(asked) != bare(model)) {
        return Err(other_model(asked, model));
    }
    let tier = as_str(&request["serviceTier"]).to_ascii_lowercase();
    if !matches!(tier.trim_start_matches("service_tier_"), "" | "standard" | "unspecified") {
        return Err("its field \"serviceTier\" would run the call at another price".into());
    }
    let kinds = &request["generationConfig"]["responseModalities"];
    let is_text = |kind: &Value| as_str(kind).eq_ignore_ascii_case("text");
    if !(kinds.is_null()
        || is_text(kinds)
        || kinds.as_array().is_some_and(|it| it.iter().all(is_text)))
    {
        return Err("it asks for more than text, which can be neither judged nor priced".into());
    }
    let candidates = &request["generationConfig"]["candidateCount"];
    if !(candidates.is_null() || *candidates == 1) {
        return Err("it asks for several candidates, and only one can be judged".into());
    }
    Ok(add_ids(request) || walk.is_changed)
}

/// The kinds of object in a request.
#[derive(Clone, Copy, PartialEq)]
enum Shape {
    Request,
    Content,
    Part,
    Blob,
    File,
    Call,
    Result,
    Attachment,
    Tool,
    Function,
    ToolConfig,
    Calling,
    Generation,
    Thinking,
}

/// What the value of a field may be.
enum Field {
    Text,
    /// Anything, because the provider does not act on it beyond the model.
    Inert,
    One(Shape),
    Many(Shape),
    /// Anything, if the session allows the provider's tool of this name.
    ProviderTool(String),
}

fn field(shape: Shape, key: &str) -> Option<Field> {
    use Field::{Inert, Many, One, ProviderTool, Text};
    use Shape::*;
    Some(match (shape, key) {
        (Request, "contents") => Many(Content),
        (Request, "systemInstruction") => One(Content),
        (Request, "tools") => Many(Tool),
        (Request, "toolConfig") => One(ToolConfig),
        (Request, "generationConfig") => One(Generation),
        (Request, "model" | "serviceTier") | (Content, "role") | (Part, "text") => Text,
        (Request, "safetySettings" | "labels" | "store") => Inert,
        (Request, "cachedContent") => ProviderTool("cached_content".into()),
        (Content, "parts") => Many(Part),
        (Part, CALL) => One(Call),
        (Part, RESULT) => One(Result),
        (Part | Attachment, "inlineData") => One(Blob),
        (Part | Attachment, "fileData") => One(File),
        (Part | Attachment, "mediaResolution" | "videoMetadata") => Inert,
        (Part, "thought" | "thoughtSignature" | "partMetadata") => Inert,
        // These record what the provider's tools did, and run nothing.
        (Part, "executableCode" | "codeExecutionResult" | "toolCall" | "toolResponse") => Inert,
        (Blob | File, "mimeType" | "displayName") | (Blob, "data") | (File, "fileUri") => Text,
        (Call | Result, "id" | "name") | (Function, "name" | "description") => Text,
        (Call, "args") | (Result, "response" | "willContinue" | "scheduling") => Inert,
        (Result, "parts") => Many(Attachment),
        (Tool, "functionDeclarations") => Many(Function),
        (Tool, "googleSearch" | "googleSearchRetrieval") => ProviderTool("web_search".into()),
        (Tool, "urlContext") => ProviderTool("web_fetch".into()),
        (Tool, other) => ProviderTool(snake_case(other)),
        (Function, "parameters" | "parametersJsonSchema" | "behavior") => Inert,
        (Function, "response" | "responseJsonSchema") => Inert,
        (ToolConfig, "functionCallingConfig") => One(Calling),
        (ToolConfig, "retrievalConfig" | "includeServerSideToolInvocations") => Inert,
        (Calling, "mode" | "allowedFunctionNames") => Inert,
        (Generation, "thinkingConfig") => One(Thinking),
        (Generation, "temperature" | "topP" | "topK" | "seed" | "candidateCount") => Inert,
        (Generation, "maxOutputTokens" | "stopSequences" | "mediaResolution") => Inert,
        (Generation, "presencePenalty" | "frequencyPenalty") => Inert,
        (Generation, "logprobs" | "responseLogprobs" | "responseModalities") => Inert,
        (Generation, "responseMimeType" | "responseSchema" | "responseJsonSchema") => Inert,
        (Thinking, "includeThoughts" | "thinkingBudget" | "thinkingLevel") => Inert,
        _ => return None,
    })
}

struct Walk<'a> {
    screen: Screen<'a>,
    is_changed: bool,
}

impl Walk<'_> {
    fn object(&mut self, shape: Shape, name: &str, value: &mut Value) -> Result<(), String> {
        let Value::Object(fields) = value else { return Err(format!("its {name} is no object")) };
        self.respell(fields)?;
        for (key, value) in fields.iter_mut().filter(|(_, value)| !value.is_null()) {
            match field(shape, key) {
                None => return Err(format!("its field {} is not known to be safe", sample(key))),
                Some(Field::Text) if !value.is_string() => {
                    return Err(format!("its field {} is not a string", sample(key)));
                }
                Some(Field::Text | Field::Inert) => {}
                Some(Field::ProviderTool(name)) => self.screen.provider_tool(&name)?,
                Some(Field::One(shape)) => self.object(shape, key, value)?,
                Some(Field::Many(shape)) => {
                    if !value.is_array() {
                        (*value, self.is_changed) = (vec![value.take()].into(), true);
                    }
                    let mut items = value.as_array_mut().into_iter().flatten();
                    items
                        .try_for_each(|item| self.object(shape, &format!("item of {key}"), item))?;
                }
            }
        }
        let has = |key: &&str| !value[*key].is_null() && value[*key] != "";
        match shape {
            Shape::File => self.screen.remote_input(),
            Shape::Blob => self.screen.inline(&value["data"]),
            Shape::Part if PAYLOADS.into_iter().filter(has).count() > 1 => {
                Err("one of its parts has several kinds of content".into())
            }
            _ => Ok(()),
        }
    }

    fn respell(&mut self, fields: &mut Map<String, Value>) -> Result<(), String> {
        if fields.keys().any(|key| key.contains('_')) {
            self.is_changed = true;
            for (key, value) in std::mem::take(fields) {
                if fields.insert(camel_case(&key), value).is_some() {
                    return Err(format!("its key {} is repeated in another case", sample(&key)));
                }
            }
        }
        Ok(())
    }
}

fn camel_case(key: &str) -> String {
    let mut words = key.split('_');
    let mut camel = words.next().unwrap_or_default().to_owned();
    for mut letters in words.map(str::chars) {
        camel.extend(
            letters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(letters),
        );
    }
    camel
}

fn snake_case(key: &str) -> String {
    let spell = |it: char| [it.is_ascii_uppercase().then_some('_'), Some(it.to_ascii_lowercase())];
    key.chars().flat_map(spell).flatten().collect()
}

/// Gives a call without an id one that follows from its place, and a result without one that of the
/// first unanswered call with its name. Says whether there were any.
fn add_ids(request: &mut Value) -> bool {
    let (mut open, mut is_changed) = (HashMap::<String, VecDeque<Value>>::new(), false);
    let contents = request.get_mut("contents").and_then(Value::as_array_mut).into_iter().flatten();
    for (at, content) in contents.enumerate() {
        if content["role"] == "model" && !open.is_empty() {
            open = HashMap::new();
        }
        for (index, part) in parts_mut(content).enumerate() {
            let Some(key) = [CALL, RESULT].into_iter().find(|key| part[key].is_object()) else {
                continue;
            };
            let calls = open.entry(string(&part[key]["name"])).or_default();
            let answered = (key == RESULT).then(|| calls.pop_front()).flatten();
            let id = &mut part[key]["id"];
            if as_str(id).is_empty() {
                (*id, is_changed) = (answered.unwrap_or(json!(format!("call_{at}_{index}"))), true);
            }
            calls.extend((key == CALL).then(|| id.clone()));
        }
    }
    is_changed
}

#[cfg(test)]
#[path = "gemini_tests.rs"]
mod tests;
