//! A policy's `when`, which is CEL.

mod check;
mod variables;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, LazyLock};

use cel::{Env, ExecutionError, IdedExpr, Value};
use regex::{Regex, RegexBuilder};

use crate::subject::Trigger;

pub(crate) use self::variables::Variables;

const MAX_BYTES: usize = 2048;
/// Of parentheses, lists and arguments. The parser recurses for each.
const MAX_NESTING: u16 = 12;
/// About the number of bytes that one evaluation may touch. More is an error, and so a deny.
const MAX_WORK: u64 = 1 << 29;
/// What one step of the interpreter counts for.
const STEP: u64 = 128;
const MAX_REGEX_BYTES: usize = 4 << 20;

static ENV: LazyLock<Arc<Env>> =
    LazyLock::new(|| Arc::new(Env::stdlib().with_optional_support(false)));

/// The regular expressions of all conditions, compiled, by their text.
pub(crate) type Regexes = Arc<HashMap<String, Regex>>;

/// A parsed and checked CEL expression.
#[derive(Debug)]
pub(crate) struct Condition {
    expression: IdedExpr,
    needs: Needs,
}

/// What an expression reads, and how its work grows with the subject. The interpreter cannot be
/// stopped, so this is weighed before it starts.
#[derive(Debug, Default)]
struct Needs {
    labels: BTreeSet<String>,
    /// It uses `labels` in a way that does not name them.
    all_labels: bool,
    /// How often it may go through all of the subject.
    passes: u64,
    /// For each item of the subject's longest list: the steps, and further passes.
    item_steps: u64,
    item_passes: u64,
}

impl Condition {
    pub(crate) fn new(
        source: &str,
        on: &[Trigger],
        patterns: &mut Regexes,
    ) -> Result<Self, String> {
        if source.len() > MAX_BYTES {
            return Err(format!("it is over {MAX_BYTES} bytes; split it over several policies"));
        }
        crate::mistakes::condition(source)?;
        let parser = ENV.parser().max_recursion_depth(MAX_NESTING);
        let expression = parser.parse(source).map_err(|errors| {
            let cause = errors.errors.first().map(|error| {
                let message = error.source.as_ref().filter(|_| error.msg == "UNKNOWN");
                let message = message.map_or(error.msg.clone(), ToString::to_string);
                format!("{} at column {}", message.escape_debug(), error.pos.1).replace("\\'", "'")
            });
            format!("{}; correct the CEL", cause.unwrap_or_default())
        })?;
        let needs = check::check(&expression, on, patterns)?;
        Ok(Self { expression, needs })
    }

    pub(crate) fn reads(&self, label: &str) -> bool {
        self.needs.all_labels || self.needs.labels.contains(label)
    }

    pub(crate) fn holds(&self, variables: &Variables) -> Result<bool, String> {
        let Needs { passes, item_steps, item_passes, .. } = self.needs;
        let [bytes, items] = [variables.bytes, variables.items].map(u128::from);
        let each = u128::from(item_steps * STEP) + u128::from(item_passes) * bytes;
        if u128::from(passes) * bytes + items * each > MAX_WORK.into() {
            return Err("its condition needs too much work on something this large".into());
        }
        match variables.context.resolve(&self.expression) {
            Ok(Value::Bool(holds)) => Ok(holds),
            Ok(other) => Err(format!("its condition gives a {}, not a boolean", other.type_of())),
            Err(error) => Err(explain(&error)),
        }
    }
}

/// The interpreter's own messages quote values, which may be the very text to be withheld.
fn explain(error: &ExecutionError) -> String {
    match error {
        ExecutionError::NoSuchKey(key) if key.as_str() == "cost" => {
            "the cost is unknown; set the model's price, or test has(turn.cost) first".into()
        }
        ExecutionError::NoSuchKey(_) => {
            "its condition reads a label or an argument that is absent; test with has() first"
                .into()
        }
        ExecutionError::NoSuchOverload(overload) => overload.to_string(),
        ExecutionError::DivisionByZero(_) | ExecutionError::RemainderByZero(_) => {
            "its condition divides by zero".into()
        }
        ExecutionError::Overflow(..) => "a number in its condition overflows".into(),
        ExecutionError::IndexOutOfBounds(_) => "its condition reads past the end of a list".into(),
        _ => "its condition uses a value of the wrong type or form".into(),
    }
}

/// With `lines`, `^` and `$` match at each line.
pub(crate) fn regex(source: &str, lines: bool) -> Result<Regex, String> {
    let mut builder = RegexBuilder::new(source);
    builder.multi_line(lines).crlf(lines).size_limit(MAX_REGEX_BYTES).build().map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
        format!("{}; correct the regular expression", cause.trim_end_matches('.'))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    use crate::{Context, Subject};

    #[test]
    fn a_compiled_regular_expression_may_have_4_mib() {
        // Each of these classes takes about 50 kB.
        let compiles = |count: usize| regex(&format!(r"\w{{{count}}}"), false).is_ok();
        assert_eq!([83, 84].map(compiles), [true, false]);
    }

    #[test]
    fn a_condition_may_read_512_mib() {
        let (subject, mut patterns) = (Subject::Input("x".into()), Regexes::default());
        let twice = Condition::new("text == text", &[], &mut patterns).unwrap();
        let holds = |bytes| {
            let mut variables = Variables::new(&subject, &Context::default(), "x", &[], &patterns);
            variables.bytes = bytes;
            twice.holds(&variables).ok()
        };
        assert_eq!([256 << 20, (256 << 20) + 1].map(holds), [Some(true), None]);
    }
}
