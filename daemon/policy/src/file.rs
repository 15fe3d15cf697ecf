//! Reads a policy file, and refuses all that could not work as its author meant.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use cavvy_files::patterns;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use crate::condition::{Condition, Regexes, regex};
use crate::paths::PathGlobs;
use crate::rule::{DEFAULT_TIMEOUT, Effect, Rule};
use crate::shell::CommandPattern;
use crate::spelling::unknown;
use crate::subject::Trigger;
use crate::{Error, Origin, Phase, mistakes};

const MAX_BYTES: usize = 256 << 10;
const MAX_POLICIES: usize = 1000;
const MAX_TIMEOUT: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// Of a policy's name, and of a label's name and value.
const MAX_NAME: usize = 128;
const MAX_REASON: usize = 1000;
const MAX_WORDS: usize = 16;
/// Of one policy, with their braces expanded.
const MAX_GLOBS: usize = 1024;

const KEYS: &[&str] = &[
    "name",
    "on",
    "runs",
    "matches",
    "paths",
    "when",
    "if_labels",
    "action",
    "reason",
    "set_labels",
    "timeout",
    "always",
];
const PHASES: [Phase; 5] =
    [Phase::Input, Phase::ToolCall, Phase::ToolResult, Phase::Output, Phase::Files];

type Item<'a> = Spanned<DeValue<'a>>;

/// A cause and its remedy, and where in the text it is.
struct Fault(Range<usize>, String);

pub(crate) fn read(
    origin: Origin,
    file: &str,
    text: &str,
    patterns: &mut Regexes,
) -> Result<Vec<Rule>, Error> {
    let text = text.replace("\r\n", "\n");
    let mut source = Source { origin, file, text: &text, patterns };
    source.rules().map_err(|Fault(span, message)| Error {
        file: file.to_owned(),
        line: source.line(&span),
        message,
    })
}

struct Source<'a> {
    origin: Origin,
    file: &'a str,
    text: &'a str,
    patterns: &'a mut Regexes,
}

impl Source<'_> {
    fn line(&self, span: &Range<usize>) -> usize {
        1 + self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count()
    }

    fn rules(&mut self) -> Result<Vec<Rule>, Fault> {
        if self.text.len() > MAX_BYTES {
            return Err(Fault(0..0, format!("the file is over {} KiB; split it", MAX_BYTES >> 10)));
        }
        let root = DeTable::parse(self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let cause = cavvy_proto::text::pasted(self.text, span.start);
            Fault(span, format!("{cause}{}; correct the TOML", error.message().trim_end()))
        })?;
        let root = root.get_ref();
        if let Some(key) = root.keys().find(|key| key.get_ref() != "policy") {
            let message =
                format!("unknown key {:?}; start each policy with [[policy]]", key.get_ref());
            return Err(Fault(key.span(), message));
        }
        // An empty file is more often the result of a failed copy than a wish for no policy.
        let Some(list) = root.get("policy") else {
            let message =
                "the file has no policy; add a [[policy]] table, or `policy = []` for none";
            return Err(Fault(0..0, message.into()));
        };
        let misshapen = |item| fault(item, "`policy` is a list of tables; write [[policy]]");
        let mut rules = Vec::<Rule>::new();
        for item in list.get_ref().as_array().ok_or_else(|| misshapen(list))?.iter() {
            if rules.len() == MAX_POLICIES {
                return Err(fault(
                    item,
                    format!("the file has over {MAX_POLICIES} policies; split it"),
                ));
            }
            let keys = item.get_ref().as_table().ok_or_else(|| misshapen(item))?;
            let rule = self.rule(&Table { item, keys }, &rules)?;
            rules.push(rule);
        }
        Ok(rules)
    }

    fn rule(&mut self, table: &Table, earlier: &[Rule]) -> Result<Rule, Fault> {
        if let Some(key) = table.keys.keys().find(|key| !KEYS.contains(&key.get_ref().as_ref())) {
            return Err(Fault(key.span(), unknown("key", key.get_ref(), KEYS)));
        }
        let name = table.need("name", "\"ask_before_push\"", |item| name(item, earlier))?;
        let on = table.need("on", "[\"tool_call:bash\"]", |item| {
            let entries = words(item, "[\"tool_call:bash\"]")?;
            entries.iter().map(|entry| target(entry)).collect::<Result<Vec<_>, _>>()
        })?;
        let effect = table.need("action", "\"ask\"", |item| match text(item)? {
            "allow" => Ok(Effect::Allow),
            "ask" => Ok(Effect::Ask),
            "deny" => Ok(Effect::Deny),
            other => Err(unknown("action", other, &["allow", "ask", "deny"])),
        })?;
        let runs = table.get("runs", |item| runs(item, &on))?;
        // A policy that denies by `runs` asks when it is in doubt.
        let asks = effect == Effect::Ask || effect == Effect::Deny && runs.is_some();
        let needs_asking = || match asks {
            true => Ok(()),
            false => {
                Err("this policy never asks; remove the key, or use action = \"ask\"".to_owned())
            }
        };
        let reason = table.get("reason", |item| match text(item)?.trim() {
            long if long.len() > MAX_REASON => {
                Err(format!("it is over {MAX_REASON} bytes; shorten it"))
            }
            reason => Ok(reason.to_owned()),
        })?;
        let reason = reason.filter(|reason| !reason.is_empty()).unwrap_or_else(|| match effect {
            Effect::Deny => format!("The policy {name} forbids this."),
            Effect::Allow | Effect::Ask => format!("The policy {name} needs approval for this."),
        });
        let timeout = table.get("timeout", |item| needs_asking().and_then(|()| timeout(item)))?;
        let always = table.get("always", |item| {
            needs_asking()?;
            item.as_bool().ok_or_else(|| "it is not a boolean; write true or false".into())
        })?;
        Ok(Rule {
            origin: self.origin,
            file: self.file.to_owned(),
            line: self.line(&table.keys.get("set_labels").unwrap_or(table.item).span()),
            matches: table.get("matches", |item| matches(text(item)?, &on))?,
            paths: table.get("paths", |item| globs(item, &on))?,
            when: table.get("when", |item| Condition::new(text(item)?, &on, self.patterns))?,
            if_labels: table.get("if_labels", labels)?.unwrap_or_default(),
            set_labels: table.get("set_labels", labels)?.unwrap_or_default(),
            digest: blake3::hash(canonical(table.item.get_ref()).as_bytes()),
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            always: always.unwrap_or(true),
            name,
            on,
            runs,
            effect,
            reason,
        })
    }
}

/// One `[[policy]]`.
struct Table<'a> {
    item: &'a Item<'a>,
    keys: &'a DeTable<'a>,
}

impl Table<'_> {
    fn get<T>(
        &self,
        key: &str,
        read: impl FnOnce(&DeValue) -> Result<T, String>,
    ) -> Result<Option<T>, Fault> {
        let Some(item) = self.keys.get(key) else { return Ok(None) };
        read(item.get_ref()).map(Some).map_err(|message| fault(item, format!("`{key}`: {message}")))
    }

    fn need<T>(
        &self,
        key: &str,
        example: &str,
        read: impl FnOnce(&DeValue) -> Result<T, String>,
    ) -> Result<T, Fault> {
        let message = || format!("the policy has no `{key}`; add one, such as {key} = {example}");
        self.get(key, read)?.ok_or_else(|| fault(self.item, message()))
    }
}

fn fault(item: &Item, message: impl Into<String>) -> Fault {
    Fault(item.span(), message.into())
}

fn text<'a>(item: &'a DeValue) -> Result<&'a str, String> {
    item.as_str().ok_or_else(|| format!("expected a string, found {}; quote it", item.type_str()))
}

fn words(item: &DeValue, example: &str) -> Result<Vec<String>, String> {
    let items =
        item.as_array().ok_or_else(|| format!("it is not a list; write it as {example}"))?;
    let words = items.iter().map(|item| text(item.get_ref()).map(str::to_owned));
    let words = words.collect::<Result<Vec<_>, _>>()?;
    if words.is_empty() || words.iter().any(String::is_empty) {
        return Err(format!("it is empty or has an empty entry; write it as {example}"));
    }
    Ok(words)
}

fn name(item: &DeValue, earlier: &[Rule]) -> Result<String, String> {
    let name = text(item)?;
    // Some systems write an accent as a character of its own.
    let is_accent = |c: char| ('\u{300}'..='\u{36f}').contains(&c);
    let allowed = |c: char| c.is_alphanumeric() || is_accent(c) || "_-. ".contains(c);
    if name.trim().is_empty() || name.len() > MAX_NAME || !name.chars().all(allowed) {
        Err(format!("it is no valid name; use 1 to {MAX_NAME} letters, digits, spaces and `_-.`"))
    } else if earlier.iter().any(|rule| rule.name == name) {
        Err(format!("an earlier policy is also named {name:?}; rename one"))
    } else {
        Ok(name.to_owned())
    }
}

fn target(entry: &str) -> Result<Trigger, String> {
    let (word, tool) =
        entry.split_once(':').map_or((entry, None), |(word, tool)| (word, Some(tool)));
    if word == Phase::Network.word() {
        return Err("a policy file cannot judge connections; use --allow-host".into());
    }
    let phase = PHASES.into_iter().find(|phase| phase.word() == word);
    let phase = phase.ok_or_else(|| unknown("phase", word, &PHASES.map(Phase::word)))?;
    let Some(tool) = tool else { return Ok(Trigger { phase, tool: None, is_exact: false }) };
    if !matches!(phase, Phase::ToolCall | Phase::ToolResult) {
        return Err(format!("the phase {word} has no tool; write {word:?}"));
    }
    let exact = tool.strip_prefix('=');
    let tool = exact.unwrap_or(tool);
    if tool.is_empty() || !tool.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c)) {
        return Err(format!(
            "{tool:?} is no tool's name; name one tool, or write {word:?} for all"
        ));
    }
    match mistakes::meant_tool(tool) {
        Some(meant) if exact.is_none() => Err(format!(
            "unknown tool {tool:?}; did you mean {meant:?}? For a tool of your own, write \
             \"{word}:={tool}\""
        )),
        _ => Ok(Trigger { phase, tool: Some(tool.to_owned()), is_exact: exact.is_some() }),
    }
}

fn runs(item: &DeValue, on: &[Trigger]) -> Result<CommandPattern, String> {
    let words = words(item, "[\"git\", \"push\"]")?;
    let commands = |target: &Trigger| {
        matches!(target.phase, Phase::ToolCall | Phase::ToolResult)
            && target.tool.as_ref().is_none_or(|tool| tool == "bash")
    };
    if !on.iter().all(commands) {
        return Err("only `bash` has a command; use on = [\"tool_call:bash\"], or `matches`".into());
    }
    if words.len() > MAX_WORDS {
        return Err(format!("it has over {MAX_WORDS} words; give only the command's start"));
    }
    mistakes::runs(&words)?;
    Ok(CommandPattern::new(&words[0], &words[1..]))
}

fn matches(source: &str, on: &[Trigger]) -> Result<regex::Regex, String> {
    let is_for_commands = |target: &Trigger| {
        target.phase == Phase::ToolCall && target.tool.as_ref().is_none_or(|tool| tool == "bash")
    };
    mistakes::regex(source, on.iter().all(is_for_commands))?;
    regex(source, true)
}

fn globs(item: &DeValue, on: &[Trigger]) -> Result<PathGlobs, String> {
    let has_paths = |target: &Trigger| match target.phase {
        Phase::ToolCall | Phase::ToolResult => {
            !matches!(target.tool.as_deref(), Some("bash" | "web" | "agent"))
        }
        Phase::Files => true,
        Phase::Input | Phase::Output | Phase::Network => false,
    };
    if !on.iter().all(has_paths) {
        return Err("only `files` and file tools have paths; change `on`, or use `matches`".into());
    }
    let mut globs = Vec::new();
    for pattern in words(item, "[\"*.pem\", \".github\"]")? {
        for glob in patterns::expand(&pattern).map_err(|why| format!("{pattern:?}: {why}"))? {
            if glob.starts_with('!') || matches!(glob.split('/').next(), Some("~" | "..")) {
                return Err(format!(
                    "{pattern:?} would match nothing; write the path out, or use `when`"
                ));
            }
            globs.push(glob);
        }
        if globs.len() > MAX_GLOBS {
            return Err(format!("it has over {MAX_GLOBS} patterns; use a wildcard"));
        }
    }
    PathGlobs::new(&globs)
}

fn labels(item: &DeValue) -> Result<BTreeMap<String, String>, String> {
    let table = item.as_table().ok_or("it is not a table; write it as { tainted = \"1\" }")?;
    let label = |(key, value): (&Spanned<DeString>, &Item)| {
        let (key, value) = (key.get_ref().to_string(), text(value.get_ref())?);
        if key.is_empty() || key.len().max(value.len()) > MAX_NAME {
            return Err(format!("a label is unnamed or too long; use at most {MAX_NAME} bytes"));
        }
        Ok((key, value.to_owned()))
    };
    table.iter().map(label).collect()
}

fn timeout(item: &DeValue) -> Result<Duration, String> {
    match item.as_str().map(humantime::parse_duration) {
        Some(Ok(time)) if !time.is_zero() && time <= MAX_TIMEOUT => Ok(time),
        Some(Ok(_)) => Err("it is out of range; use more than zero and at most \"7d\"".into()),
        _ => Err("it is not a duration; write one such as \"90s\" or \"1h\"".into()),
    }
}

/// The same text for the same values, whatever their order, spacing and quoting in the file.
fn canonical(item: &DeValue) -> String {
    match item {
        DeValue::Table(table) => {
            let fields = table.iter().map(|(key, item)| (key.get_ref(), canonical(item.get_ref())));
            serde_json::json!(fields.collect::<BTreeMap<_, _>>()).to_string()
        }
        DeValue::Array(items) => {
            let items: Vec<_> = items.iter().map(|item| canonical(item.get_ref())).collect();
            serde_json::json!(items).to_string()
        }
        other => serde_json::json!([other.as_str(), other.as_bool()]).to_string(),
    }
}
