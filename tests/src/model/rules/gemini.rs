//! What Google's Gemini API refuses.
//!
//! The fields are those that the SDK `google-genai` 3.12 sends there, and the wording is that of
//! errors in the issues of Gemini CLI. Google also takes keys in snake case and an object for a
//! list. This model does not, so a test notices if the gateway passes those on.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use serde_json::Value;

use super::fields::{Fault, fault, is_one_of, items, text};
use super::issued::Issued;
use super::refusal::{Refusal, Verdict, require};
use crate::model::vendor::Name;
use crate::model::{Request, Wire};

const REQUEST: &str = "!contents:array systemInstruction:object tools:array toolConfig:object \
    generationConfig:object safetySettings:array cachedContent:string model:string labels:object \
    serviceTier:string store:boolean";
const PART: &str = "text:string thought:boolean thoughtSignature:string inlineData:object \
    fileData:object functionCall:object functionResponse:object executableCode:object \
    codeExecutionResult:object mediaResolution videoMetadata partMetadata";
const DATA: &str =
    "text inlineData fileData functionCall functionResponse executableCode codeExecutionResult";
const TOOL: &str = "functionDeclarations:array googleSearch googleSearchRetrieval urlContext \
    codeExecution googleMaps fileSearch computerUse mcpServers";
const FUNCTION: &str = "!name:string description:string parameters:object behavior:string \
    parametersJsonSchema response:object responseJsonSchema";
const CONFIG: &str = "temperature:number topP:number topK:number maxOutputTokens:integer \
    stopSequences:array candidateCount:integer seed:integer presencePenalty:number \
    frequencyPenalty:number responseMimeType:string responseSchema:object responseJsonSchema \
    responseModalities:array responseLogprobs:boolean logprobs:integer thinkingConfig:object \
    mediaResolution:string";
const UNSIGNED: &str = "skip_thought_signature_validator";

pub(super) fn check(request: &Request, issued: &Issued) -> Verdict {
    let body = &request.body;
    // It takes a bearer token for one of OAuth's.
    if request.header("authorization").is_some() {
        return Err(Refusal::new("Request had invalid authentication credentials.").status(401));
    }
    fields("", body, REQUEST)?;
    let config = &body["generationConfig"];
    fields("generation_config", config, CONFIG)?;
    let thinking = &config["thinkingConfig"];
    let known = "includeThoughts:boolean thinkingBudget:integer thinkingLevel:string";
    fields("generation_config.thinking_config", thinking, known)?;
    require!(
        thinking["thinkingBudget"].is_null() || thinking["thinkingLevel"].is_null(),
        "You can only set only one of thinking budget and thinking level."
    );
    for (index, tool) in items(&body["tools"]).iter().enumerate() {
        fields(&format!("tools[{index}]"), tool, TOOL)?;
        for (at, function) in items(&tool["functionDeclarations"]).iter().enumerate() {
            fields(&format!("tools[{index}].function_declarations[{at}]"), function, FUNCTION)?;
        }
    }
    require!(
        body["toolConfig"]["functionCallingConfig"].is_null() || !items(&body["tools"]).is_empty(),
        "Function calling config is set without function_declarations."
    );
    let contents = items(&body["contents"]);
    require!(!contents.is_empty(), "* GenerateContentRequest.contents: contents is not specified");
    contents.iter().enumerate().try_for_each(|(index, it)| content(index, it, issued))?;
    pairs(contents)?;
    if Name::in_path(&request.path).signs_calls() { signatures(contents) } else { Ok(()) }
}

fn fields(path: &str, object: &Value, known: &str) -> Verdict {
    let message = match fault(object, known).filter(|_| !object.is_null()) {
        None => return Ok(()),
        Some(Fault::Missing(name)) => {
            format!("* GenerateContentRequest.{path}: {name} is not specified")
        }
        Some(Fault::Mistyped(name, kind)) => format!("Invalid value at '{path}.{name}' ({kind})"),
        Some(Fault::Unknown(name)) => format!(
            "Invalid JSON payload received. Unknown name \"{name}\" at '{path}': Cannot find field."
        ),
    };
    Err(Refusal::new(message))
}

fn content(index: usize, content: &Value, issued: &Issued) -> Verdict {
    let path = format!("contents[{index}]");
    fields(&path, content, "role:string parts:array")?;
    require!(
        content["role"].is_null() || is_one_of(&content["role"], "user model"),
        "Please use a valid role: user, model."
    );
    require!(
        !items(&content["parts"]).is_empty(),
        "* GenerateContentRequest.{path}.parts: contents.parts must not be empty."
    );
    for (at, part) in items(&content["parts"]).iter().enumerate() {
        let path = format!("{path}.parts[{at}]");
        fields(&path, part, PART)?;
        fields(&path, &part["functionCall"], "!name:string id:string args:object")?;
        fields(
            &path,
            &part["functionResponse"],
            "!name:string !response:object id:string parts:array",
        )?;
        fields(&path, &part["inlineData"], "!mimeType:string !data:string")?;
        require!(
            DATA.split(' ').filter(|key| !part[key].is_null()).count() == 1,
            "* GenerateContentRequest.{path}.data: required oneof field 'data' must have one \
             initialized field"
        );
        if let Some(signature) = part["thoughtSignature"].as_str().filter(|it| *it != UNSIGNED) {
            // It is bytes, which may come in either alphabet.
            let bytes = BASE64_URL_SAFE.decode(signature).map(|it| BASE64_STANDARD.encode(it));
            let spellings = [signature, bytes.as_deref().unwrap_or_default()];
            let is_own = spellings.iter().any(|it| !issued.seals(Wire::Gemini, it).is_empty());
            require!(is_own, "Corrupted thought signature.");
        }
    }
    Ok(())
}

/// The names of the calls or the results in a content.
fn names<'a>(content: &'a Value, key: &str) -> Vec<&'a str> {
    let found = items(&content["parts"]).iter().filter_map(|part| part.get(key));
    let mut names: Vec<_> = found.map(|it| text(&it["name"])).collect();
    names.sort_unstable();
    names
}

fn pairs(contents: &[Value]) -> Verdict {
    require!(
        names(&contents[0], "functionCall").is_empty(),
        "Please ensure that function call turn comes immediately after a user turn or after a \
         function response turn."
    );
    let mut calls = Vec::new();
    for content in contents {
        let results = names(content, "functionResponse");
        require!(
            results.is_empty() || !calls.is_empty(),
            "Please ensure that function response turn comes immediately after a function call turn."
        );
        require!(
            results == calls,
            "Please ensure that the number of function response parts is equal to the number of \
             function call parts of the function call turn."
        );
        calls = names(content, "functionCall");
    }
    Ok(())
}

/// Since the user last spoke, the first call of each reply needs its signature.
fn signatures(contents: &[Value]) -> Verdict {
    let is_prompt = |content: &Value| {
        content["role"] != "model" && names(content, "functionResponse").is_empty()
    };
    let turn = contents.iter().rposition(is_prompt).unwrap_or(0);
    for (index, content) in contents.iter().enumerate().skip(turn) {
        let first = items(&content["parts"]).iter().find(|part| part["functionCall"].is_object());
        require!(
            first.is_none_or(|part| part["thoughtSignature"].is_string()),
            "Function call is missing a thought_signature in functionCall parts. Position {index}."
        );
    }
    Ok(())
}
