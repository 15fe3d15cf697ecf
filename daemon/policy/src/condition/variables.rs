//! The variables that a condition sees.

use std::collections::HashMap;
use std::sync::Arc;

use cel::extractors::This;
use cel::{ExecutionError, Value};
use serde_json::Value as Json;

use super::{ENV, Regexes};
use crate::{Context, FileChange, Subject};

/// What the checker knows of a value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Boolean,
    Number,
    String,
    /// Of strings, where it is a variable.
    List,
    Map,
    Unknown,
}

/// Every variable but `labels`, and whether it grows with the subject. `Variables::new` must give
/// a value to each.
pub(super) const DECLARED: &[(&str, Kind, bool)] = &[
    ("phase", Kind::String, false),
    ("text", Kind::String, true),
    ("turn.number", Kind::Number, false),
    ("turn.calls", Kind::Number, false),
    ("turn.cost", Kind::Number, false),
    ("session.cost", Kind::Number, false),
    ("session.harness", Kind::String, false),
    ("session.model", Kind::String, false),
    ("session.agent", Kind::String, false),
    ("tool.name", Kind::String, false),
    ("tool.names", Kind::List, false),
    ("tool.input", Kind::Unknown, true),
    ("tool.paths", Kind::List, true),
    ("tool.typed", Kind::Boolean, false),
    ("files.count", Kind::Number, false),
    ("files.paths", Kind::List, true),
    ("files.created", Kind::List, true),
    ("files.modified", Kind::List, true),
    ("files.deleted", Kind::List, true),
];

/// The values that conditions can read, for one subject.
pub(crate) struct Variables {
    pub(super) context: cel::Context<'static, 'static>,
    /// The size of the subject, and the length of its longest list or map.
    pub(super) bytes: u64,
    pub(super) items: u64,
}

impl Variables {
    pub(crate) fn new(
        subject: &Subject,
        context: &Context,
        text: &str,
        paths: &[String],
        patterns: &Regexes,
    ) -> Self {
        let mut all = Self {
            context: cel::Context::with_env(ENV.clone()),
            bytes: (text.len() + paths.iter().map(String::len).sum::<usize>()) as u64,
            items: paths.len().max(context.labels.len()) as u64,
        };
        let cost = |cost: Option<f64>| cost.map(|cost| ("cost", cost.into()));
        let turn = [
            ("number", i64::from(context.turn).into()),
            ("calls", i64::from(context.calls).into()),
        ];
        let session = [
            ("harness", context.harness.as_str().into()),
            ("model", context.model.as_str().into()),
            ("agent", context.agent.as_str().into()),
        ];
        let call = subject.call();
        let (changes, changed, named): (&[FileChange], &[String], &[String]) = match subject {
            Subject::Files(changes) => (changes, paths, &[]),
            _ => (&[], &[], paths),
        };
        let tool = map([
            ("name", subject.tool().unwrap_or_default().into()),
            ("names", list(call.iter().flat_map(|call| &call.names))),
            ("input", call.map_or_else(|| map([]), |call| all.json(&call.input))),
            ("paths", list(named)),
            ("typed", Value::Bool(call.is_some_and(|call| call.typed))),
        ]);
        let of = |kind| (kind, list(changes.iter().filter(|c| c.kind == kind).map(|c| &c.path)));
        let files = [("count", (changes.len() as i64).into()), ("paths", list(changed))];
        let kinds = ["created", "modified", "deleted"].map(of);
        let labels =
            context.labels.iter().map(|(key, value)| (key.as_str(), value.as_str().into()));
        for (name, value) in [
            ("phase", subject.phase().word().into()),
            ("text", text.into()),
            ("labels", map(labels)),
            ("turn", map(turn.into_iter().chain(cost(context.turn_cost)))),
            ("session", map(session.into_iter().chain(cost(context.session_cost)))),
            ("tool", tool),
            ("files", map(files.into_iter().chain(kinds))),
        ] {
            all.context.add_variable_from_value(name, value);
        }
        let patterns = patterns.clone();
        let matches = move |This(text): This<Arc<String>>, pattern: Arc<String>| {
            let regex = patterns.get(pattern.as_str());
            let found = regex.map(|regex| regex.is_match(&text));
            found.ok_or_else(|| ExecutionError::function_error("matches", "not compiled"))
        };
        // This fails if another crate turns on the interpreter's own `matches`, which then serves.
        all.context.add_function("matches", matches).ok();
        all
    }

    /// Converts and measures. `serde_json` has limited the depth.
    fn json(&mut self, json: &Json) -> Value {
        self.bytes += size_of::<Value>() as u64;
        match json {
            Json::Null => Value::Null,
            Json::Bool(value) => Value::Bool(*value),
            Json::Number(number) => {
                number.as_i64().map_or_else(|| number.as_f64().into(), Value::Int)
            }
            Json::String(text) => {
                self.bytes += text.len() as u64;
                text.as_str().into()
            }
            Json::Array(items) => {
                self.items = self.items.max(items.len() as u64);
                items.iter().map(|item| self.json(item)).collect::<Vec<_>>().into()
            }
            Json::Object(fields) => {
                self.items = self.items.max(fields.len() as u64);
                self.bytes += fields.keys().map(String::len).sum::<usize>() as u64;
                map(fields.iter().map(|(key, value)| (key.as_str(), self.json(value))))
            }
        }
    }
}

fn map<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect::<HashMap<_, _>>().into()
}

fn list<'a>(items: impl IntoIterator<Item = &'a String>) -> Value {
    items.into_iter().map(String::as_str).collect::<Vec<_>>().into()
}
