//! Checks a condition when it is loaded: its names, its types where they are plain, and its loops.

use std::sync::Arc;

use cel::IdedExpr;
use cel::common::ast::{
    CallExpr, ComprehensionExpr, EntryExpr, Expr, LiteralValue, operators as op,
};

use super::variables::{DECLARED, Kind};
use super::{Needs, Regexes, regex};
use crate::Phase;
use crate::spelling::unknown;
use crate::subject::Trigger;

/// Of the syntax tree. The interpreter recurses for each level.
const MAX_DEPTH: usize = 32;
/// Of loops over lists that are written out.
const MAX_ROUNDS: u64 = 256;

const ROOTS: &[&str] = &["phase", "text", "labels", "turn", "session", "tool", "files"];
/// Each function as it is called, with its result.
const FUNCTIONS: &[(&str, &str, Kind)] = &[
    ("contains", "x.contains(y)", Kind::Boolean),
    ("startsWith", "x.startsWith(y)", Kind::Boolean),
    ("endsWith", "x.endsWith(y)", Kind::Boolean),
    ("matches", "x.matches(y)", Kind::Boolean),
    ("size", "size(x)", Kind::Number),
    ("size", "x.size()", Kind::Number),
    ("int", "int(x)", Kind::Number),
    ("double", "double(x)", Kind::Number),
    ("string", "string(x)", Kind::String),
];

pub(super) fn check(
    root: &IdedExpr,
    on: &[Trigger],
    patterns: &mut Regexes,
) -> Result<Needs, String> {
    let needs = Needs::default();
    let mut checker =
        Checker { on, patterns, needs, locals: vec![], depth: 0, rounds: 1, looping: false };
    match checker.kind(root)? {
        Kind::Boolean | Kind::Unknown => Ok(checker.needs),
        other => {
            Err(format!("it gives a {}, not true or false; compare it to something", word(other)))
        }
    }
}

struct Checker<'a> {
    on: &'a [Trigger],
    patterns: &'a mut Regexes,
    needs: Needs,
    /// The variables of the enclosing loops.
    locals: Vec<(&'a str, Kind)>,
    depth: usize,
    /// How often the enclosing loops over written lists repeat this place.
    rounds: u64,
    /// This place is in a loop over the subject.
    looping: bool,
}

impl<'a> Checker<'a> {
    fn kind(&mut self, node: &'a IdedExpr) -> Result<Kind, String> {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err("it is nested too deeply; split it over several policies".into());
        }
        self.needs.item_steps += if self.looping { self.rounds } else { 0 };
        let kind = match &node.expr {
            Expr::Literal(LiteralValue::Boolean(_)) => Kind::Boolean,
            Expr::Literal(LiteralValue::String(_)) => Kind::String,
            Expr::Literal(LiteralValue::Bytes(_) | LiteralValue::Null) => Kind::Unknown,
            Expr::Literal(_) => Kind::Number,
            Expr::Ident(name) => self.variable(name, None)?,
            Expr::Select(select) => {
                let kind = self.field(&select.operand, &select.field)?;
                if select.test { Kind::Boolean } else { kind }
            }
            Expr::Call(call) => self.call(call)?,
            Expr::Comprehension(comprehension) => self.comprehension(comprehension)?,
            Expr::List(list) => {
                list.elements.iter().try_for_each(|item| self.kind(item).map(drop))?;
                Kind::List
            }
            Expr::Map(map) => {
                for entry in &map.entries {
                    let EntryExpr::MapEntry(entry) = &entry.expr else { return Err(no_messages()) };
                    self.kind(&entry.key).and_then(|_| self.kind(&entry.value))?;
                }
                Kind::Map
            }
            Expr::Struct(_) | Expr::Unspecified => return Err(no_messages()),
        };
        self.depth -= 1;
        Ok(kind)
    }

    fn field(&mut self, operand: &'a IdedExpr, field: &str) -> Result<Kind, String> {
        let kind = match &operand.expr {
            Expr::Ident(name) => return self.variable(name, Some(field)),
            _ => self.kind(operand)?,
        };
        field_of(kind, field)
    }

    fn variable(&mut self, name: &str, field: Option<&str>) -> Result<Kind, String> {
        if let Some(&(_, kind)) = self.locals.iter().rev().find(|(local, _)| *local == name) {
            // The items of a list together are no larger than the subject.
            self.needs.passes += self.rounds;
            return field.map_or(Ok(kind), |field| field_of(kind, field));
        }
        if name == "labels" {
            self.needs.all_labels |= field.is_none();
            self.needs.labels.extend(field.map(str::to_owned));
            return Ok(if field.is_some() { Kind::String } else { Kind::Map });
        }
        if !ROOTS.contains(&name) {
            return Err(unknown("variable", name, ROOTS));
        }
        let on = |phases: &[Phase]| self.on.iter().any(|target| phases.contains(&target.phase));
        if name == "tool" && !on(&[Phase::ToolCall, Phase::ToolResult])
            || name == "files" && !on(&[Phase::Files])
        {
            return Err(format!(
                "no phase of this policy has `{name}`; change `on` or the condition"
            ));
        }
        let find = |path: &str| DECLARED.iter().find(|(declared, ..)| *declared == path);
        let (kind, grows) = match (find(name), field) {
            (Some(&(_, kind, _)), Some(field)) => (field_of(kind, field)?, true),
            (Some(&(_, kind, grows)), None) => (kind, grows),
            (None, None) => (Kind::Map, true),
            (None, Some(field)) => {
                let path = format!("{name}.{field}");
                let known = DECLARED.iter().map(|(path, ..)| *path);
                let known: Vec<_> = known.filter(|path| path.starts_with(name)).collect();
                let &(_, kind, grows) =
                    find(&path).ok_or_else(|| unknown("field", &path, &known))?;
                (kind, grows)
            }
        };
        let passes =
            if self.looping { &mut self.needs.item_passes } else { &mut self.needs.passes };
        *passes += if grows { self.rounds } else { 0 };
        Ok(kind)
    }

    fn call(&mut self, call: &'a CallExpr) -> Result<Kind, String> {
        let name = call.func_name.as_str();
        match (name, call.args.as_slice()) {
            (op::INDEX, [map, key]) if let Some(key) = string(key) => return self.field(map, key),
            (op::IN, [key, map])
                if let (Some(key), Expr::Ident(name)) = (string(key), &map.expr)
                    && name == "labels" =>
            {
                return self.field(map, key).map(|_| Kind::Boolean);
            }
            _ => {}
        }
        let operands = call.target.as_deref().into_iter().chain(&call.args);
        let kinds = operands.map(|operand| self.kind(operand)).collect::<Result<Vec<_>, _>>()?;
        let all = |wanted: Kind| match kinds.iter().find(|k| ![wanted, Kind::Unknown].contains(k)) {
            Some(other) => Err(format!(
                "`{}` needs a {} and gets a {}; correct the types",
                name.trim_matches('_'),
                word(wanted),
                word(*other)
            )),
            None => Ok(wanted),
        };
        let alike =
            || all(*kinds.iter().find(|kind| **kind != Kind::Unknown).unwrap_or(&Kind::Unknown));
        match name {
            op::LOGICAL_AND | op::LOGICAL_OR | op::LOGICAL_NOT => all(Kind::Boolean),
            op::EQUALS
            | op::NOT_EQUALS
            | op::LESS
            | op::LESS_EQUALS
            | op::GREATER
            | op::GREATER_EQUALS => alike().map(|_| Kind::Boolean),
            op::ADD => alike(),
            op::SUBSTRACT | op::MULTIPLY | op::DIVIDE | op::MODULO | op::NEGATE => {
                all(Kind::Number)
            }
            op::IN if kinds.last() == Some(&Kind::String) => {
                Err("`in` needs a list or a map; for a string, use contains()".into())
            }
            op::IN | op::NOT_STRICTLY_FALSE => Ok(Kind::Boolean),
            op::INDEX | op::CONDITIONAL => Ok(Kind::Unknown),
            _ => {
                let kind = function(call)?;
                if kind == Kind::Boolean {
                    all(Kind::String)?;
                }
                if name == "matches" {
                    let source = call.args.first().and_then(string);
                    let source =
                        source.ok_or("the pattern is not fixed; give matches() a string")?;
                    crate::mistakes::regex(source, false)?;
                    Arc::make_mut(self.patterns).insert(source.to_owned(), regex(source, false)?);
                }
                Ok(kind)
            }
        }
    }

    fn comprehension(&mut self, it: &'a ComprehensionExpr) -> Result<Kind, String> {
        let outer = (self.rounds, self.looping, self.locals.len());
        let range = self.kind(&it.iter_range)?;
        let fixed = |item: &IdedExpr| matches!(item.expr, Expr::Literal(_));
        let mut item = Kind::Unknown;
        match &it.iter_range.expr {
            Expr::List(list) if list.elements.iter().all(fixed) => {
                self.rounds *= list.elements.len().max(1) as u64;
            }
            _ if !is_path(&it.iter_range)
                || ![Kind::List, Kind::Map, Kind::Unknown].contains(&range) =>
            {
                return Err(
                    "it loops over a computed value; loop over a list variable or constants".into(),
                );
            }
            _ if self.looping => return Err("it has a loop within a loop; keep only one".into()),
            _ => {
                self.looping = true;
                item = if range == Kind::Unknown { Kind::Unknown } else { Kind::String };
            }
        }
        if self.rounds > MAX_ROUNDS {
            return Err(format!("its loops take over {MAX_ROUNDS} rounds; use `in` or matches()"));
        }
        let accumulator = self.kind(&it.accu_init)?;
        self.locals.extend([(it.accu_var.as_str(), accumulator), (it.iter_var.as_str(), item)]);
        self.locals.extend(it.iter_var2.as_deref().map(|name| (name, Kind::Unknown)));
        self.kind(&it.loop_cond).and_then(|_| self.kind(&it.loop_step))?;
        let result = self.kind(&it.result);
        (self.rounds, self.looping) = (outer.0, outer.1);
        self.locals.truncate(outer.2);
        result
    }
}

fn function(call: &CallExpr) -> Result<Kind, String> {
    let name = call.func_name.as_str();
    let form = match (&call.target, call.args.len()) {
        (Some(_), 0) => format!("x.{name}()"),
        (Some(_), 1) => format!("x.{name}(y)"),
        (None, 1) => format!("{name}(x)"),
        _ => String::new(),
    };
    if let Some((.., kind)) = FUNCTIONS.iter().find(|(_, known, _)| *known == form) {
        return Ok(*kind);
    }
    if let Some((_, form, _)) = FUNCTIONS.iter().find(|(known, ..)| *known == name) {
        return Err(format!("{name} has the wrong arguments; write {form}"));
    }
    let mut known: Vec<_> = FUNCTIONS.iter().map(|(name, ..)| *name).collect();
    known.dedup();
    Err(unknown("function", name, &known))
}

fn field_of(kind: Kind, field: &str) -> Result<Kind, String> {
    match kind {
        Kind::Map | Kind::Unknown => Ok(Kind::Unknown),
        other => {
            Err(format!("a {} has no field {field:?}; use a function such as size()", word(other)))
        }
    }
}

/// Whether it only picks a part of a variable.
fn is_path(node: &IdedExpr) -> bool {
    match &node.expr {
        Expr::Ident(_) => true,
        Expr::Select(select) => is_path(&select.operand),
        Expr::Call(call) => call.func_name == op::INDEX && call.args.first().is_some_and(is_path),
        _ => false,
    }
}

fn string(node: &IdedExpr) -> Option<&str> {
    match &node.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

fn word(kind: Kind) -> String {
    format!("{kind:?}").to_lowercase()
}

fn no_messages() -> String {
    "it builds a message, and none is defined; use a map".into()
}
