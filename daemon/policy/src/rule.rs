//! One policy of a file, and whether it applies to a subject.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use regex::Regex;

use crate::condition::{Condition, Regexes, Variables};
use crate::paths::PathGlobs;
use crate::shell::{Access, CommandPattern, Match, ShellLine};
use crate::subject::Trigger;
use crate::{Always, Ask, Context, Origin, Phase, Subject};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

/// One `[[policy]]` table, compiled.
#[derive(Debug)]
pub(crate) struct Rule {
    pub name: String,
    pub origin: Origin,
    pub file: String,
    /// The line of its `set_labels`, or of its start.
    pub line: usize,
    /// Of all its keys and values, however they are laid out.
    pub digest: blake3::Hash,
    pub on: Vec<Trigger>,
    pub runs: Option<CommandPattern>,
    pub matches: Option<Regex>,
    pub paths: Option<PathGlobs>,
    pub when: Option<Condition>,
    pub if_labels: BTreeMap<String, String>,
    pub effect: Effect,
    pub reason: String,
    pub set_labels: BTreeMap<String, String>,
    pub timeout: Duration,
    pub always: bool,
}

/// A policy's `action`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    Allow,
    Ask,
    Deny,
}

/// What the policies look at. Each part is worked out once, when the first one needs it.
pub(crate) struct Facts<'a> {
    pub subject: &'a Subject,
    context: &'a Context,
    patterns: &'a Regexes,
    text: OnceCell<Cow<'a, str>>,
    paths: OnceCell<Vec<String>>,
    line: OnceCell<Option<ShellLine>>,
    files: OnceCell<Vec<(Access, String)>>,
    variables: OnceCell<Variables>,
}

impl Rule {
    /// `Err` says why its condition could not be evaluated.
    pub(crate) fn test(&self, facts: &Facts) -> Result<Match, String> {
        let applies = self.on.iter().any(|target| self.is_about(target, facts))
            && self.if_labels.iter().all(|(k, v)| facts.context.labels.get(k) == Some(v))
            && self.matches.as_ref().is_none_or(|regex| regex.is_match(facts.text()));
        let found = match &self.runs {
            _ if !applies => Match::No,
            Some(pattern) => facts.line().map_or(Match::No, |line| pattern.test(line)),
            None => Match::Yes,
        };
        match &self.when {
            Some(when) if found != Match::No && !when.holds(facts.variables())? => Ok(Match::No),
            _ => Ok(found),
        }
    }

    /// Some runtimes read and write through the shell alone, so a command that names one of `paths`
    /// counts as the file tool that does the same.
    fn is_about(&self, target: &Trigger, facts: &Facts) -> bool {
        let Some(paths) = &self.paths else { return target.covers(facts.subject) };
        let has = |path: &String| paths.has(path, facts.workdir());
        let stands_in = |access: &Access| match (target.tool.as_deref(), access) {
            (None, _) => true,
            // A condition may need the file tool's arguments.
            (Some("read"), Access::Read) | (Some("write" | "edit"), Access::Write) => {
                self.when.is_none()
            }
            _ => false,
        };
        target.covers(facts.subject) && facts.paths().iter().any(has)
            || target.phase == facts.subject.phase()
                && facts.files().iter().any(|(access, path)| stands_in(access) && has(path))
    }

    /// Whether a command that does the work of a file tool could get around this policy. `facts` are
    /// of that tool's call, and absent if its path is not known.
    pub(crate) fn watches(&self, tool: &str, facts: Option<&Facts>) -> bool {
        let is_on = |phase, tool: &str| {
            let mut targets = self.on.iter().filter(|target| target.phase == phase);
            targets.any(|target| target.tool.as_deref().is_none_or(|own| own == tool))
        };
        let sees_line = |phase| is_on(phase, "bash") && self.paths.is_none();
        let has_path = |paths: &PathGlobs| {
            facts.is_none_or(|it| it.paths().iter().any(|path| paths.has(path, it.workdir())))
        };
        let on_call = match facts {
            Some(facts) => self.test(facts) != Ok(Match::No),
            None => is_on(Phase::ToolCall, tool) && self.runs.is_none(),
        };
        let on_result = is_on(Phase::ToolResult, tool) && self.paths.as_ref().is_none_or(has_path);
        on_call && !sees_line(Phase::ToolCall) || on_result && !sees_line(Phase::ToolResult)
    }

    pub(crate) fn ask(&self, found: Match, facts: &Facts) -> Ask {
        let reason = match (&self.runs, found) {
            (Some(pattern), Match::Maybe) => {
                let doubt = facts.line().map(|line| pattern.doubt(line)).unwrap_or_default();
                format!("{doubt} {}", self.reason)
            }
            _ => self.reason.clone(),
        };
        let phase = facts.subject.phase().word();
        let origin = match self.origin {
            Origin::Host => "host",
            Origin::Session => "session",
        };
        // A policy that denies asks only when in doubt, and one answer cannot settle the next doubt.
        let always = (self.always && self.effect == Effect::Ask).then(|| Always {
            grants: vec![format!("{origin}:{}:{phase}:{}", self.name, self.digest)],
            covers: format!("all that the policy {} asks about in the phase {phase}", self.name),
        });
        Ask {
            policy: self.name.clone(),
            reason,
            timeout: self.timeout,
            always,
            only_reads_with: None,
        }
    }

    /// Whether the label decides anything for this policy, or is set by it.
    pub(crate) fn uses(&self, label: &str) -> bool {
        self.if_labels.contains_key(label)
            || self.set_labels.contains_key(label)
            || self.when.as_ref().is_some_and(|when| when.reads(label))
    }
}

impl<'a> Facts<'a> {
    pub(crate) fn new(subject: &'a Subject, context: &'a Context, patterns: &'a Regexes) -> Self {
        let (text, paths, line, files, variables) = Default::default();
        Self { subject, context, patterns, text, paths, line, files, variables }
    }

    /// `None` unless the subject is a call of `bash` or its result.
    pub(crate) fn line(&self) -> Option<&ShellLine> {
        self.line
            .get_or_init(|| self.subject.call().filter(|c| c.is("bash")).map(ShellLine::of))
            .as_ref()
    }

    /// The files that a shell line names, in the form of a file tool's paths.
    pub(crate) fn files(&self) -> &[(Access, String)] {
        self.files.get_or_init(|| {
            let named = self.line().into_iter().flat_map(ShellLine::files);
            named.map(|(access, path)| (access, self.relative(path))).collect()
        })
    }

    /// A path from the workdir if it lies in there, and otherwise from the root.
    pub(crate) fn relative(&self, path: &str) -> String {
        let path = crate::subject::normal(&self.workdir().join(path).to_string_lossy());
        let inside = Path::new(&path).strip_prefix(self.workdir());
        inside.map_or(path.clone(), |it| it.to_string_lossy().into())
    }

    pub(crate) fn workdir(&self) -> &Path {
        &self.context.workdir
    }

    pub(crate) fn text(&self) -> &str {
        self.text.get_or_init(|| self.subject.text())
    }

    pub(crate) fn paths(&self) -> &[String] {
        self.paths.get_or_init(|| self.subject.paths())
    }

    fn variables(&self) -> &Variables {
        self.variables.get_or_init(|| {
            Variables::new(self.subject, self.context, self.text(), self.paths(), self.patterns)
        })
    }
}
