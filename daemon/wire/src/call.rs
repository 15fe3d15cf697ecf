//! Tools, and the model's calls to them.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::{arguments, string};

/// A tool as it is described to a model. It serializes as MCP lists it.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolSpec {
    pub name: String,
    pub description: String,
    pub input_schema: Value,
}

/// A tool call as the model made it. It is stored, so its field names must not change.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NativeCall {
    pub id: String,
    pub name: String,
    pub namespace: Option<String>,
    /// As the model wrote them. A function's should be JSON, but may not be.
    pub arguments: String,
    pub form: CallForm,
}

/// How a tool call carries its input.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CallForm {
    #[default]
    Function,
    /// Its input is any text.
    Freeform,
    /// An item of another kind. The name is its type, and the arguments are all of it.
    Other,
}

impl NativeCall {
    pub(crate) fn function(id: &Value, name: &Value, input: &Value) -> Self {
        Self { id: string(id), name: string(name), arguments: arguments(input), ..Self::default() }
    }

    /// The arguments as an object, or what to tell the model about them.
    pub fn input(&self) -> Result<Value, String> {
        match serde_json::from_str(&self.arguments) {
            Ok(input @ Value::Object(_)) => Ok(input),
            Ok(_) => Err("The arguments must be a JSON object.".into()),
            Err(error) => Err(format!("The arguments are not valid JSON: {error}.")),
        }
    }

    /// Many servers parse the arguments in a history, and would refuse all of it for a bad one.
    pub(crate) fn valid_arguments(&self) -> &str {
        if self.input().is_ok() { &self.arguments } else { "{}" }
    }

    /// Makes it a call to a tool of this name, with no arguments.
    pub fn swap(&mut self, name: &str) {
        let form =
            if self.form == CallForm::Freeform { CallForm::Freeform } else { CallForm::Function };
        let id = std::mem::take(&mut self.id);
        *self = Self { id, name: name.into(), namespace: None, arguments: "{}".into(), form };
    }
}
