//! The policy engine. It does no I/O: a subject and a context go in, and a decision comes out.
//!
//! `docs/reference/policies.md` describes the policy file.

mod builtin;
mod condition;
mod decision;
mod deny_rule;
mod edits;
mod file;
mod mistakes;
mod paths;
mod rule;
mod shell;
mod spelling;
mod subject;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod tests_reading;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::builtin::Builtin;
use self::condition::Regexes;
pub use self::decision::{Action, Always, Ask, Decision};
pub use self::deny_rule::DenyRule;
pub use self::edits::FileText;
use self::rule::{DEFAULT_TIMEOUT, Effect, Facts, Rule};
use self::shell::Match;
pub use self::shell::waits;
pub use self::subject::{Call, Context, FileChange, Phase, Subject};

/// The name under which a call that cannot be understood is asked about.
const OPAQUE: &str = "cavvy:unreadable-call";
/// The name under which Claude Code's deny rules act.
const DENY_RULES: &str = "claude:deny";
/// A line that reads more paths than this needs approval.
const MAX_READS: usize = 256;

/// Who supplied a policy file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Host,
    Session,
}

/// Why a policy file is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{file}:{line}: {message}")]
pub struct Error {
    file: String,
    line: usize,
    message: String,
}

/// The policies of a session. Clones share what is compiled.
#[derive(Debug, Clone, Default)]
pub struct Policies {
    /// The host's come first.
    rules: Arc<[Arc<Rule>]>,
    patterns: Regexes,
    builtins: Vec<Builtin>,
    deny_rules: Arc<[DenyRule]>,
}

impl Policies {
    /// Appends the policies in `text`, or none of them. `file` is what errors call it.
    pub fn load(&mut self, origin: Origin, file: &str, text: &str) -> Result<(), Error> {
        let mut patterns = self.patterns.clone();
        let mut rules = self.rules.to_vec();
        rules.extend(file::read(origin, file, text, &mut patterns)?.into_iter().map(Arc::new));
        rules.sort_by_key(|rule| rule.origin == Origin::Session);
        let (host, session) = rules.split_at(rules.partition_point(|r| r.origin == Origin::Host));
        session.iter().try_for_each(|rule| check_labels("a session", rule, host))?;
        (self.rules, self.patterns) = (rules.into(), patterns);
        Ok(())
    }

    /// Refuses a sub-agent's file that sets a label which these, its parent's policies, use. A
    /// family shares its labels, so the child could otherwise lift a policy that binds it.
    pub fn check_child(&self, file: &str, text: &str) -> Result<(), Error> {
        let rules = file::read(Origin::Session, file, text, &mut self.patterns.clone())?;
        rules.iter().try_for_each(|rule| check_labels("a sub-agent", rule, &self.rules))
    }

    pub fn add(&mut self, builtin: Builtin) {
        if !self.builtins.contains(&builtin) {
            self.builtins.push(builtin);
        }
    }

    /// Sets the rules from Claude Code's settings.
    pub fn deny(&mut self, rules: Vec<DenyRule>) {
        self.deny_rules = rules.into();
    }

    /// Refuses a session's policy on a tool that is none of cavvy's, and that `exists` denies too.
    pub fn check_tools(&self, exists: impl Fn(&str) -> bool) -> Result<(), Error> {
        for rule in self.rules.iter().filter(|rule| rule.origin == Origin::Session) {
            let mut tools = rule.on.iter().filter(|on| !on.is_exact).flat_map(|on| &on.tool);
            if let Some(tool) =
                tools.find(|it| !mistakes::TOOLS.contains(&it.as_str()) && !exists(it))
            {
                let message = format!(
                    "the policy {} is on the tool {tool:?}, which this session lacks; name one of \
                     {} or of its own tools, or write \"={tool}\" for one that only other sessions have",
                    rule.name,
                    mistakes::TOOLS.join(", ")
                );
                return Err(Error { file: rule.file.clone(), line: rule.line, message });
            }
        }
        Ok(())
    }

    /// Refuses a policy with a glob in `paths` for which `check` gives a cause and a remedy.
    pub fn check_paths(&self, check: impl Fn(&str) -> Result<(), String>) -> Result<(), Error> {
        for rule in self.rules.iter() {
            for glob in rule.paths.iter().flat_map(|paths| &paths.globs) {
                check(glob).map_err(|why| Error {
                    file: rule.file.clone(),
                    line: rule.line,
                    message: format!("the policy {} has {glob:?} in `paths`: {why}", rule.name),
                })?;
            }
        }
        Ok(())
    }

    pub fn names(&self) -> Vec<String> {
        let denies = (!self.deny_rules.is_empty()).then_some(DENY_RULES);
        let builtins = self.builtins.iter().map(|it| it.name()).chain(denies).map(String::from);
        self.rules.iter().map(|rule| rule.name.clone()).chain(builtins).collect()
    }

    /// Whether any policy is on this phase. If none is, nothing needs to be held.
    pub fn gates(&self, phase: Phase) -> bool {
        self.may_ask(phase) || phase == Phase::ToolCall && !self.deny_rules.is_empty()
    }

    /// The same without the built-in policies, which ask about a call whatever it says.
    pub fn has_rules_on(&self, phase: Phase) -> bool {
        Self { builtins: Vec::new(), ..self.clone() }.gates(phase)
    }

    /// Claude Code's deny rules never ask.
    fn may_ask(&self, phase: Phase) -> bool {
        self.builtins.iter().any(|builtin| builtin.phase() == phase)
            || self.rules.iter().flat_map(|rule| &rule.on).any(|target| target.phase == phase)
    }

    /// Any deny wins, then any ask. It may compute for seconds on a hostile subject, so call it off
    /// the async threads.
    pub fn evaluate(&self, subject: &Subject, context: &Context) -> Decision {
        let facts = Facts::new(subject, context, &self.patterns);
        let (mut denial, mut asks, mut labels) = (None, Vec::new(), BTreeMap::new());
        for rule in self.rules.iter() {
            let deny = |reason| Some(Action::Deny { policy: rule.name.clone(), reason });
            let found = match rule.test(&facts) {
                Ok(Match::No) => continue,
                Ok(found) => found,
                Err(why) => {
                    let reason = format!("The policy {} cannot be evaluated: {why}.", rule.name);
                    denial = denial.or(deny(reason));
                    continue;
                }
            };
            labels.extend(rule.set_labels.clone());
            match rule.effect {
                Effect::Allow => {}
                Effect::Deny if found == Match::Yes => {
                    denial = denial.or(deny(rule.reason.clone()))
                }
                Effect::Deny | Effect::Ask => asks.push(rule.ask(found, &facts)),
            }
        }
        let denial = denial.or_else(|| {
            let reason = self.deny_rules.iter().find_map(|rule| rule.denial(&facts))?;
            Some(Action::Deny { policy: DENY_RULES.into(), reason })
        });
        if let Some(action) = denial {
            return Decision { action, labels };
        }
        for ask in self.builtins.iter().filter_map(|builtin| builtin.ask(&facts)) {
            asks.push(Ask { only_reads_with: self.only_reads_with(&facts, context), ..ask });
        }
        if let Subject::ToolCall(Call { opaque: Some(why), .. }) = subject
            && self.may_ask(Phase::ToolCall)
        {
            let reason = format!("The policies cannot judge this call: {why}");
            asks.push(Ask {
                policy: OPAQUE.into(),
                reason,
                timeout: DEFAULT_TIMEOUT,
                always: None,
                only_reads_with: None,
            });
        }
        Decision { action: if asks.is_empty() { Action::Allow } else { Action::Ask(asks) }, labels }
    }

    /// Whether a built-in policy asks about commands, and so lets those pass that only read.
    pub fn lets_reading_pass(&self) -> bool {
        self.builtins.iter().any(|builtin| builtin.phase() == Phase::ToolCall)
    }

    /// The programs of a line that only reads, if no policy would match the file tools that read
    /// the same.
    fn only_reads_with(&self, facts: &Facts, context: &Context) -> Option<Vec<String>> {
        let reading = facts.line()?.reading(facts.subject.call()?, facts.workdir())?;
        let is_watched = |(tool, path): &(&str, Option<String>)| {
            let call = Call {
                names: vec![(*tool).into()],
                input: serde_json::json!({ "path": path }),
                paths: path.iter().map(|path| facts.relative(path)).collect(),
                ..Call::default()
            };
            let subject = Subject::ToolCall(call);
            let facts = Facts::new(&subject, context, &self.patterns);
            let is_known = path.is_some();
            self.rules.iter().any(|rule| rule.watches(tool, is_known.then_some(&facts)))
                || self.deny_rules.iter().any(|rule| {
                    rule.denial(&facts).is_some() || !is_known && rule.names_unreadable_files()
                })
        };
        let is_free = reading.reads.len() <= MAX_READS && !reading.reads.iter().any(is_watched);
        is_free.then_some(reading.programs)
    }
}

/// Refuses a policy of `whom` that sets a label which one of the policies `above` it uses.
fn check_labels(whom: &str, rule: &Rule, above: &[Arc<Rule>]) -> Result<(), Error> {
    for label in rule.set_labels.keys() {
        if let Some(owner) = above.iter().find(|owner| owner.uses(label)) {
            let whose = match owner.origin {
                Origin::Host => "the host's",
                Origin::Session => "its parent's",
            };
            let message = format!(
                "{whom} cannot set the label {label:?}, which {whose} policy {} uses; choose \
                 another label",
                owner.name
            );
            return Err(Error { file: rule.file.clone(), line: rule.line, message });
        }
    }
    Ok(())
}
