//! A request in terms that belong to no format, and the rules that hold for every provider.

use std::borrow::Cow;
use std::collections::HashMap;

use serde_json::{Value, json};

use crate::call::{CallForm, NativeCall};
use crate::family::Family;
use crate::json::{as_str, list, sample};
use crate::strict_json::{self, MAX_VALUES};
use crate::translate::Target;
use crate::translate::names::{FREEFORM_ARGUMENT, Names, digest, flat_name, takes_id};
use crate::translate::seal::{contents, unseal};

/// More kinds of loss in one request go unreported.
const MAX_LOST: usize = 16;
/// Fields that change a reply, and that no other format has.
const UNCARRIED: [&str; 10] = [
    "audio",
    "frequency_penalty",
    "functions",
    "logit_bias",
    "logprobs",
    "presence_penalty",
    "seed",
    "top_k",
    "top_logprobs",
    "web_search_options",
];
const NO_ARGUMENTS: &str = r#"{"type":"object","properties":{}}"#;

/// A request that has been read, with the model that it is for.
pub(super) struct Prompt<'a> {
    pub target: Target<'a>,
    pub family: Family,
    pub streams: bool,
    pub system: Vec<Cow<'a, str>>,
    /// The user's and the assistant's in turn.
    pub messages: Vec<Message<'a>>,
    pub tools: Vec<Tool>,
    pub tool_choice: Option<ToolChoice>,
    pub one_call_at_most: bool,
    pub max_output_tokens: Option<u64>,
    pub effort: Option<&'a str>,
    /// Whether the runtime sends this effort when its user has chosen none.
    pub effort_is_default: bool,
    pub wants_summary: bool,
    pub verbosity: Option<&'a str>,
    /// `temperature` and `top_p`, which have these names everywhere.
    pub sampling: Vec<(&'static str, &'a Value)>,
    pub stop: Vec<&'a str>,
    pub output: Option<Output<'a>>,
    pub cache_key: Option<String>,
    pub lost: Vec<String>,
    pub names: Names,
    /// How many more values may be parsed out of strings, where the screen has not counted them.
    values_left: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Role {
    User,
    Assistant,
}

pub(super) struct Message<'a> {
    pub role: Role,
    pub parts: Vec<Part<'a>>,
}

pub(super) enum Part<'a> {
    Text(Cow<'a, str>),
    /// A system message in the middle of the conversation.
    Instruction(&'a str),
    Media(Media<'a>),
    /// Reasoning in the provider's own form.
    Reasoning(Value),
    /// A call to a function, under the provider's name for it.
    Call(NativeCall),
    Result {
        id: String,
        content: Vec<Part<'a>>,
        is_error: bool,
    },
}

/// A picture or a document.
pub(super) struct Media<'a> {
    /// A `data:` URL or one that the provider fetches.
    pub url: Cow<'a, str>,
    /// The name of a document. A picture has none.
    pub filename: Option<&'a str>,
}

/// A function that is offered to the model.
pub(super) struct Tool {
    pub name: String,
    pub description: String,
    /// As JSON text.
    pub schema: String,
    pub strict: bool,
}

pub(super) enum ToolChoice {
    None,
    Required,
    Named(String),
}

/// The form that the reply's text must have.
pub(super) enum Output<'a> {
    AnyJson,
    Schema { name: &'a str, schema: &'a Value, strict: bool },
}

impl<'a> Part<'a> {
    pub fn text(text: &'a Value) -> Self {
        Self::Text(as_str(text).into())
    }

    /// The text of a part for a format that has no system messages in the conversation.
    pub fn as_text(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Text(text) => Some(Cow::Borrowed(text)),
            Self::Instruction(text) => {
                Some(format!("<system-reminder>\n{text}\n</system-reminder>").into())
            }
            _ => None,
        }
    }

    pub fn is_call(&self) -> bool {
        matches!(self, Self::Call(_))
    }

    pub fn is_result(&self) -> bool {
        matches!(self, Self::Result { .. })
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self, Self::Reasoning(_))
    }

    fn is_blank(&self) -> bool {
        match self {
            Self::Text(text) => text.trim().is_empty(),
            Self::Instruction(text) => text.trim().is_empty(),
            _ => false,
        }
    }
}

/// The text of all parts that have any.
pub(super) fn joined_text(parts: &[Part<'_>]) -> String {
    parts.iter().filter_map(Part::as_text).collect::<Vec<_>>().join("\n\n")
}

impl Tool {
    /// The fields that describe it, as JSON text without the braces.
    pub fn fields(&self, schema_key: &str) -> String {
        let (name, description) = (json!(self.name), json!(self.description));
        format!(r#""name":{name},"description":{description},"{schema_key}":{}"#, self.schema)
    }
}

impl<'a> Output<'a> {
    /// Reads either of OpenAI's formats, which differ in where the `details` are.
    pub fn read(kind: &Value, details: &'a Value) -> Option<Self> {
        let (name, schema) = (details["name"].as_str().unwrap_or("output"), &details["schema"]);
        match as_str(kind) {
            "json_object" => Some(Self::AnyJson),
            "json_schema" => Some(Self::Schema { name, schema, strict: details["strict"] == true }),
            _ => None,
        }
    }
}

impl<'a> Prompt<'a> {
    /// Reads the fields that mean the same in every format that has them.
    pub fn new(request: &'a Value, target: Target<'a>) -> Self {
        let sampling = ["temperature", "top_p"].map(|name| (name, &request[name]));
        let is_set = |(_, value): &(&str, &Value)| value.as_f64().is_some_and(|it| it != 1.0);
        let mut prompt = Self {
            target,
            family: Family::of(target.model),
            streams: request["stream"] == true,
            system: Vec::new(),
            messages: Vec::new(),
            tools: Vec::new(),
            tool_choice: None,
            one_call_at_most: request["parallel_tool_calls"] == false,
            max_output_tokens: None,
            effort: None,
            effort_is_default: false,
            wants_summary: false,
            verbosity: None,
            sampling: sampling.into_iter().filter(is_set).collect(),
            stop: Vec::new(),
            output: None,
            cache_key: request["prompt_cache_key"].as_str().map(str::to_owned),
            lost: Vec::new(),
            names: Names::default(),
            values_left: MAX_VALUES,
        };
        for name in UNCARRIED {
            let value = &request[name];
            if !(value.is_null() || *value == false || value.as_f64() == Some(0.0)) {
                prompt.lose("the field", name);
            }
        }
        if request["n"].as_u64() > Some(1) {
            prompt.lose("the field", "n");
        }
        prompt
    }

    /// Notes that something is left out. Its name may come from the sandbox.
    pub fn lose(&mut self, what: &str, name: &str) {
        let loss = format!("{what} {}", sample(name));
        if self.lost.len() < MAX_LOST && !self.lost.contains(&loss) {
            self.lost.push(loss);
        }
    }

    /// Reads content that is a text or a list of parts.
    pub fn read_content(
        &mut self,
        content: &'a Value,
        read: fn(&'a Value, &mut Self) -> Part<'a>,
    ) -> Vec<Part<'a>> {
        let Some(parts) = content.as_array() else { return vec![Part::text(content)] };
        parts.iter().map(|part| read(part, self)).collect()
    }

    /// Leaves out a part of a message, and gives the text that tells the model so.
    pub fn lose_part(&mut self, kind: &Value) -> Part<'a> {
        self.lose("content of the type", as_str(kind));
        Part::Text("[An attachment was left out here.]".into())
    }

    /// Leaves out a tool that is not a function. A model that is asked to use it should not pretend to.
    pub fn lose_tool(&mut self, kind: &str) {
        let known = self.lost.len();
        self.lose("the tool", kind);
        if self.lost.len() > known {
            let name = sample(kind);
            self.system
                .push(format!("The tool {name} is not available. Say so if you need it.").into());
        }
    }

    pub fn add(&mut self, role: Role, part: Part<'a>) {
        if part.is_blank() {
            return;
        }
        // Providers refuse a reply that has only reasoning, as one that was cut may.
        if role == Role::User {
            self.drop_empty_reply();
        }
        match (self.messages.last_mut(), part) {
            (None, Part::Instruction(text)) => self.system.push(text.into()),
            (Some(last), part) if last.role == role => last.parts.push(part),
            (_, part) => self.messages.push(Message { role, parts: vec![part] }),
        }
    }

    fn drop_empty_reply(&mut self) {
        self.messages.pop_if(|last| last.parts.iter().all(Part::is_reasoning));
    }

    /// Adds what the system says. Only its text has that standing.
    pub fn add_system(&mut self, part: Part<'a>) {
        match part {
            Part::Text(Cow::Borrowed(text)) => self.add(Role::User, Part::Instruction(text)),
            other => self.add(Role::User, other),
        }
    }

    /// Counts the values of JSON that came as a string, and says whether there is room for them.
    fn may_parse(&mut self, json: &str) -> bool {
        let values = strict_json::count(json).unwrap_or(json.len());
        let left = self.values_left.checked_sub(values);
        match left {
            Some(left) => self.values_left = left,
            None => self.lose("what passes a million values in", "arguments and reasoning"),
        }
        left.is_some()
    }

    /// Adds the reasoning in a seal, if it is this model's own.
    pub fn add_reasoning(&mut self, seal: &Value) {
        if let Some(json) = contents(seal)
            && self.may_parse(json)
            && let Some(data) = unseal(json, self.target.wire, self.target.model)
        {
            self.add(Role::Assistant, Part::Reasoning(data));
        }
    }

    pub fn add_call(&mut self, call: NativeCall) {
        let name = flat_name(call.namespace.as_deref(), &call.name);
        let arguments = match call.form {
            CallForm::Freeform => json!({FREEFORM_ARGUMENT: call.arguments}).to_string(),
            _ if !self.may_parse(&call.arguments) => "{}".into(),
            CallForm::Function | CallForm::Other => call.valid_arguments().into(),
        };
        let call = NativeCall { id: call.id, name, arguments, ..NativeCall::default() };
        self.add(Role::Assistant, Part::Call(call));
    }

    pub fn add_result(&mut self, id: String, mut content: Vec<Part<'a>>, is_error: bool) {
        content.retain(|part| !part.is_blank());
        self.add(Role::User, Part::Result { id, content, is_error });
    }

    /// Offers a tool as a function. `origin` is the runtime's form of a call to it.
    pub fn add_tool(&mut self, origin: NativeCall, spec: &Value, schema: Option<&str>) -> String {
        let name = flat_name(origin.namespace.as_deref(), &origin.name);
        match self.names.tools.get(&name) {
            Some(known) if *known == origin => {}
            Some(_) => self.lose("a second tool with the name", &name),
            None => {
                let mut description = as_str(&spec["description"]).to_owned();
                let schema = match origin.form {
                    CallForm::Freeform => freeform_schema(&spec["format"], &mut description),
                    CallForm::Function | CallForm::Other => object_schema(schema),
                };
                let strict = spec["strict"] == true;
                self.tools.push(Tool { name: name.clone(), description, schema, strict });
                self.names.tools.insert(name.clone(), origin);
            }
        }
        name
    }

    /// Applies the rules that hold for every provider, once all has been read.
    pub fn settle(&mut self) {
        self.drop_empty_reply();
        for message in &mut self.messages {
            // Results must follow their calls at once.
            message.parts.sort_by_key(|part| !part.is_result());
        }
        self.fit_ids();
        if !self.family.takes_sampling() {
            self.lose_sampling();
        }
        self.max_output_tokens = self.max_output_tokens.map(|asked| self.output_limit(asked));
        if matches!(&self.tool_choice, Some(ToolChoice::Named(name)) if !self.names.tools.contains_key(name))
        {
            self.tool_choice = None;
        }
    }

    /// For Claude and Gemini the user speaks first, and recent models want that last too.
    pub fn begin_and_end_with_user(&mut self) {
        let go_on = || Message { role: Role::User, parts: vec![Part::Text("Continue.".into())] };
        if self.messages.first().is_none_or(|first| first.role != Role::User) {
            self.messages.insert(0, go_on());
        }
        if self.messages.last().is_some_and(|last| last.role != Role::User) {
            self.messages.push(go_on());
        }
    }

    /// Some servers refuse a limit that does not fit in the window beside the input.
    pub fn output_limit(&self, asked: u64) -> u64 {
        let limits = [self.target.max_output_tokens, self.target.context_window.map(|it| it / 4)];
        limits.into_iter().flatten().fold(asked, u64::min)
    }

    pub fn lose_sampling(&mut self) {
        for (name, _) in std::mem::take(&mut self.sampling) {
            self.lose("the field", name);
        }
    }

    /// Replaces the ids that the model would refuse, and those that an earlier call has.
    fn fit_ids(&mut self) {
        // For each id, how many calls have had it and what the latest was given.
        let mut seen: HashMap<String, (usize, String)> = HashMap::new();
        for part in self.messages.iter_mut().flat_map(|message| &mut message.parts) {
            match part {
                Part::Call(NativeCall { id, .. }) => {
                    let (count, given) = seen.entry(id.clone()).or_default();
                    if *count > 0 || !takes_id(self.target.wire, self.family, id) {
                        *id = digest(&format!("{count} {id}"));
                    }
                    (*count, *given) = (*count + 1, id.clone());
                }
                Part::Result { id, .. } => {
                    if let Some((_, given)) = seen.get(id) {
                        id.clone_from(given);
                    }
                }
                _ => {}
            }
        }
        self.names.ids = seen.into_keys().collect();
    }

    /// The effort in the model's own terms.
    pub fn take_effort(&mut self) -> Option<&'static str> {
        let asked = self.effort.take()?;
        let effort = self.family.effort(asked);
        if effort.is_none() && !self.effort_is_default && asked != "none" {
            self.lose("the reasoning effort", asked);
        }
        effort
    }

    /// The fields of a request, with those for sampling.
    pub fn with_sampling(&self, mut fields: Value) -> Value {
        self.sampling.iter().for_each(|(name, value)| fields[*name] = (*value).clone());
        fields
    }
}

/// Providers want a schema that describes one object, so alternatives at its top are merged.
fn object_schema(schema: Option<&str>) -> String {
    const ALTERNATIVES: [&str; 3] = ["allOf", "anyOf", "oneOf"];
    let Some(text) = schema else { return NO_ARGUMENTS.into() };
    let Ok(Value::Object(mut fields)) = serde_json::from_str(text) else { return text.into() };
    let alternatives: Vec<_> = ALTERNATIVES.iter().filter_map(|key| fields.remove(*key)).collect();
    if alternatives.is_empty() && fields.get("type").is_some_and(|kind| kind == "object") {
        return text.into();
    }
    let mut schema = Value::from(fields);
    let all = alternatives.iter().flat_map(list).chain([&schema]);
    let properties = all.filter_map(|part| part["properties"].as_object()).flatten();
    schema["properties"] = properties.map(|(name, value)| (name.clone(), value.clone())).collect();
    schema["type"] = json!("object");
    schema.to_string()
}

/// The schema of the function that stands for a freeform tool. No provider enforces the grammar
/// there, so the description gives it.
fn freeform_schema(format: &Value, description: &mut String) -> String {
    *description += &format!(
        "\n\nHere this tool is a function. Whatever is said above about JSON, pass its whole text \
         as the string argument `{FREEFORM_ARGUMENT}`."
    );
    let grammar = format.get("grammar").unwrap_or(format);
    if let Some(definition) = grammar["definition"].as_str() {
        let syntax = as_str(&grammar["syntax"]);
        *description += &format!(" That text must match this {syntax} grammar:\n\n{definition}");
    }
    let schema = json!({
        "type": "object",
        "properties": {FREEFORM_ARGUMENT: {"type": "string"}},
        "required": [FREEFORM_ARGUMENT],
        "additionalProperties": false,
    });
    schema.to_string()
}
