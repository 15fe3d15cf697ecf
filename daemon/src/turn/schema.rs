//! Structured output. The answer is asked for in words and checked here, because codex does not
//! validate its own mode and opencode's breaks the session's history.

use std::sync::Arc;

use jsonschema::Validator;
use serde_json::Value;

use crate::request::Refusal;
use crate::text;

const MAX_SCHEMA: usize = 256 << 10;
const SHOWN_PROBLEMS: usize = 5;

/// A compiled JSON Schema, for a turn's answer or a host tool's arguments.
#[derive(Clone)]
pub struct Schema {
    text: String,
    validator: Arc<Validator>,
}

impl Schema {
    pub fn compile(text: &str) -> Result<Self, Refusal> {
        Self::of("the output schema", text)
    }

    /// `what` names the schema in an error.
    pub fn of(what: &str, text: &str) -> Result<Self, Refusal> {
        let wrong = |why: String| {
            Refusal::invalid(format!("cannot use {what}: {}", text::head(&why, 1000)))
        };
        if text.len() > MAX_SCHEMA {
            return Err(wrong(format!("it is larger than {} KiB", MAX_SCHEMA >> 10)));
        }
        let schema: Value = serde_json::from_str(&cavvy_proto::text::decode_lossy(text.as_bytes()))
            .map_err(|error| wrong(format!("it is not JSON: {error}")))?;
        // The crate is built without its resolvers, so a `$ref` reaches no file or URL.
        let validator =
            jsonschema::validator_for(&schema).map_err(|error| wrong(error.to_string()))?;
        Ok(Self { text: schema.to_string(), validator: validator.into() })
    }

    /// A prompt, with the request for a matching answer.
    pub fn ask(&self, prompt: &str) -> String {
        format!(
            "{prompt}\n\nWhen you are done, your final message must be only a JSON value that matches this JSON \
             Schema, with no text around it:\n{}",
            self.text
        )
    }

    /// The same in goal mode, where the answer is the report.
    pub fn ask_for_report(&self, prompt: &str) -> String {
        format!(
            "{prompt}\n\nThe `report` that you give to `finish` must match this JSON Schema:\n{}",
            self.text
        )
    }

    pub fn correction(problem: &str) -> String {
        format!(
            "Your final message does not match the JSON Schema: {problem}\nReply again, with only the corrected JSON."
        )
    }

    /// The JSON in an answer, or what is wrong with it.
    pub fn check(&self, answer: &str) -> Result<String, String> {
        let parse =
            |json: &str| Some((json.trim().to_owned(), serde_json::from_str::<Value>(json).ok()?));
        let (json, value) = candidates(answer).find_map(parse).ok_or("it is not JSON")?;
        self.validate(&value).map(|()| json)
    }

    /// Says what is wrong with a value, if anything is.
    pub fn validate(&self, value: &Value) -> Result<(), String> {
        let describe = |error: jsonschema::ValidationError<'_>| {
            let (place, what) = (error.instance_path().to_string(), error.to_string());
            format!(
                "at /{}: {}",
                text::head(place.trim_start_matches('/'), 200),
                text::without_middle(&what, 400)
            )
        };
        let problems: Vec<_> =
            self.validator.iter_errors(value).take(SHOWN_PROBLEMS).map(describe).collect();
        if problems.is_empty() { Ok(()) } else { Err(problems.join("; ")) }
    }
}

/// Models wrap JSON in a code fence or a sentence, however they are asked.
fn candidates(answer: &str) -> impl Iterator<Item = &str> {
    let between = |open: &str, close: &str| {
        answer.get(answer.find(open)?..answer.rfind(close)? + close.len())
    };
    let fenced = between("```", "```")
        .and_then(|block| Some(block.strip_suffix("```")?.split_once('\n')?.1));
    let mut bracketed = [between("{", "}"), between("[", "]")];
    bracketed.sort_by_key(|json| std::cmp::Reverse(json.map(str::len)));
    [Some(answer), fenced].into_iter().chain(bracketed).flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_found_in_a_fence_or_a_sentence_and_then_validated() {
        let schema =
            Schema::compile(r#"{"properties":{"n":{"type":"integer"}},"required":["n"]}"#).unwrap();
        for answer in [" {\"n\":1} ", "So:\n```json\n{\"n\":1}\n```\n{}", "It is {\"n\":1}."] {
            assert_eq!(schema.check(answer).as_deref(), Ok("{\"n\":1}"));
        }
        assert_eq!(
            schema.check(r#"{"n":"1"}"#),
            Err(r#"at /n: "1" is not of type "integer""#.into())
        );
        assert_eq!(schema.check("} ``` {"), Err("it is not JSON".into()));
    }

    #[test]
    fn a_schema_cannot_refer_to_a_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "{}").unwrap();
        assert!(
            Schema::compile(&format!(r#"{{"$ref":"file://{}"}}"#, file.path().display())).is_err()
        );
        assert!(Schema::compile(r##"{"$ref":"#/$defs/a","$defs":{"a":{}}}"##).is_ok());
    }
}
