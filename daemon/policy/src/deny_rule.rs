//! A rule of `permissions.deny` in Claude Code's settings, such as `Bash(git push:*)`.
//!
//! Where Claude Code ignores a rule whose meaning is clear, such as `Write(docs/**)`, it holds here.

use std::path::Path;

use cavvy_files::patterns::{escape, expand, pasted};
use serde_json::Value;

use crate::paths::PathGlobs;
use crate::rule::Facts;
use crate::shell::{Access, CommandPattern, Match, ShellLine};
use crate::spelling::nearest;
use crate::{Call, Subject};

const MAX_BYTES: usize = 1024;
/// The characters of a word that a denial repeats.
const MAX_SHOWN: usize = 100;
/// Claude Code's tools, and ours that each stands for.
const TOOLS: &[(&str, &[&str])] = &[
    ("Agent", &["agent"]),
    ("Bash", &["bash"]),
    ("Edit", &["edit", "write"]),
    ("Glob", &["glob"]),
    ("Grep", &["grep"]),
    ("MultiEdit", &["edit"]),
    ("Read", &["read"]),
    ("Task", &["agent"]),
    ("WebFetch", &["web"]),
    ("WebSearch", &["web"]),
    ("Write", &["write"]),
];
const FILE_TOOLS: &[&str] = &["read", "glob", "grep", "edit", "write"];

/// One parsed entry of `permissions.deny` in Claude Code's settings.
#[derive(Debug)]
pub struct DenyRule {
    text: String,
    /// In lower case. It may have wildcards.
    tool: String,
    detail: Detail,
}

#[derive(Debug)]
enum Detail {
    Any,
    /// `words` is for a rule that names the start of a command, and finds it behind options too.
    Command {
        wildcards: [String; 2],
        words: Option<CommandPattern>,
    },
    Files(PathGlobs),
    Domain(String),
    Argument(String),
}

impl DenyRule {
    /// `workdir` and `home` are where `../` and `~/` start. The error has the cause and the remedy.
    pub fn parse(text: &str, workdir: &Path, home: Option<&Path>) -> Result<Self, String> {
        let text = text.trim();
        if text.len() > MAX_BYTES {
            return Err(format!("it is over {MAX_BYTES} bytes; shorten it"));
        }
        let (name, detail) = match text.split_once('(') {
            Some((name, rest)) => (name.trim(), rest.strip_suffix(')').map(str::trim)),
            None => (text, Some("")),
        };
        let is_name = |c: char| c.is_ascii_alphanumeric() || "_-.*".contains(c);
        let is_list = |detail: &&str| {
            let inner = |(tool, _): &(&str, _)| detail.contains(&format!("{tool}("));
            detail.contains(')') && TOOLS.iter().any(inner)
        };
        let detail =
            detail.filter(|it| !name.is_empty() && name.chars().all(is_name) && !is_list(it));
        let detail = detail.ok_or_else(|| {
            pasted(text).unwrap_or("write one rule in each entry, as Tool or Tool(pattern)".into())
        })?;
        let (tool, known) = (name.to_lowercase(), TOOLS.iter().map(|(tool, _)| *tool));
        if let Some(meant) = nearest(name, &known.collect::<Vec<_>>(), 1)
            && !meant.eq_ignore_ascii_case(name)
            && !name.contains('*')
        {
            return Err(format!("no tool is named {name}; did you mean {meant}?"));
        }
        let detail = match (tool.as_str(), detail) {
            (_, "" | "*") => Detail::Any,
            ("bash", _) => command(detail)?,
            ("read" | "edit" | "write" | "multiedit" | "glob" | "grep", _) => {
                files(detail, workdir, home)?
            }
            ("webfetch", _) => {
                let host = host_of(detail.strip_prefix("domain:").unwrap_or(detail).trim());
                pasted(detail).map_or(Ok(Detail::Domain(host)), Err)?
            }
            _ => Detail::Argument(detail.into()),
        };
        Ok(Self { text: text.into(), tool, detail })
    }

    /// The patterns for the files that the rule forbids to read.
    pub fn unreadable(&self) -> &[String] {
        match &self.detail {
            Detail::Files(paths) if self.tool == "read" && !paths.spares_workdir => &paths.globs,
            _ => &[],
        }
    }

    pub(crate) fn names_unreadable_files(&self) -> bool {
        matches!(self.detail, Detail::Files(_)) && ["read", "glob", "grep"].contains(&&*self.tool)
    }

    pub fn forbids_web_search(&self) -> bool {
        matches!(self.detail, Detail::Any) && wildcard(&self.tool, "websearch")
    }

    /// Why the rule denies a call, if it does. It never asks.
    pub(crate) fn denial(&self, facts: &Facts) -> Option<String> {
        let Subject::ToolCall(call) = facts.subject else { return None };
        let reason = || format!("Claude Code's settings deny {}.", self.text);
        if self.matches(call, facts) {
            return Some(reason());
        }
        let is_unclear =
            call.opaque.is_some() || facts.line().is_some_and(ShellLine::is_unresolved);
        let word = is_unclear.then(|| self.mention(facts))??;
        Some(format!(
            "{} This call may run more than it shows, and names {word}; write its programs out, or make \
             separate calls.",
            reason()
        ))
    }

    /// A word of the call's text that is one of the rule's paths, or its program if its subcommands are there too.
    fn mention(&self, facts: &Facts) -> Option<String> {
        let text = facts.text().replace(":-", " ");
        let mut words = text.split(|c: char| c.is_whitespace() || "\"'`=;&|<>(){}[],:".contains(c));
        let name = |word: &str| word.rsplit(['/', '\\']).next().unwrap_or_default().to_owned();
        let word = match &self.detail {
            Detail::Command { wildcards: [pattern, _], .. } => {
                let program = name(pattern.split(' ').next()?);
                let is_plain =
                    |word: &&str| !word.is_empty() && word.chars().all(char::is_alphanumeric);
                let mut subcommands = pattern.split(' ').skip(1).filter(is_plain);
                let is_named = !program.trim_matches('*').is_empty()
                    && subcommands.all(|wanted| words.clone().any(|word| word == wanted));
                words.find(|word| is_named && wildcard(&program, &name(word)))
            }
            Detail::Files(paths) if !["glob", "grep"].contains(&self.tool.as_str()) => {
                // `build` and `venv` are commands as often as folders.
                let for_folders = paths.globs.iter().all(|glob| glob.ends_with('/'));
                words.filter(|word| !word.is_empty() && !word.contains('$')).find(|word| {
                    (!for_folders || word.contains('/'))
                        && paths.has(&facts.relative(word), facts.workdir())
                })
            }
            _ => None,
        };
        word.map(|word| word.chars().take(MAX_SHOWN).collect())
    }

    fn matches(&self, call: &Call, facts: &Facts) -> bool {
        match &self.detail {
            Detail::Files(paths) => {
                let reads = self.tool == "read";
                let by_tool = self.names(call) || reads && FILE_TOOLS.iter().any(|it| call.is(it));
                let is_used = |access| match access {
                    Access::Read => reads,
                    Access::Write => !["glob", "grep"].contains(&self.tool.as_str()),
                };
                let by_command = facts.files().iter().filter(|(access, _)| is_used(*access));
                let named = facts.paths().iter().filter(|_| by_tool);
                let mut all = named.chain(by_command.map(|(_, path)| path));
                all.any(|path| paths.has(path, facts.workdir()))
            }
            _ if !self.names(call) => false,
            Detail::Any => true,
            Detail::Command { wildcards, words } => {
                let Some(line) = facts.line() else { return false };
                let mut texts = line.texts().chain(call.command().map(|it| it.trim().to_owned()));
                // A wildcard at the end also stands for no further word.
                let fits = |text: &str| wildcards.iter().any(|pattern| wildcard(pattern, text));
                texts.any(|text| fits(&text) || fits(&format!("{text} ")))
                    || words.as_ref().is_some_and(|words| words.test(line) == Match::Yes)
                    || wildcards.iter().any(|pattern| has_argument(call, pattern))
            }
            Detail::Domain(domain) => {
                call.input["url"].as_str().is_some_and(|url| wildcard(domain, &host_of(url)))
            }
            Detail::Argument(detail) => {
                let is_agent = |key: &str| has_argument(call, &format!("{key}:{detail}"));
                has_argument(call, detail) || is_agent("subagent_type") || is_agent("agent")
            }
        }
    }

    fn names(&self, call: &Call) -> bool {
        let is_fetch = call.input.get("url").is_some();
        let by_theirs = TOOLS.iter().any(|(theirs, ours)| {
            wildcard(&self.tool, &theirs.to_lowercase())
                && ours.iter().any(|name| call.is(name))
                && (!call.is("web") || is_fetch == (*theirs == "WebFetch"))
        });
        // `mcp__SERVER` stands for all of the server's tools.
        let by_own = |name: String| {
            wildcard(&self.tool, &name) || wildcard(&format!("{}__*", self.tool), &name)
        };
        by_theirs || call.names.iter().map(|name| name.to_lowercase()).any(by_own)
    }
}

fn command(detail: &str) -> Result<Detail, String> {
    if let Some(why) = pasted(detail) {
        return Err(why);
    }
    let split = |text: &str| -> Vec<String> {
        text.split_whitespace().map(|word| word.trim_matches(['"', '\'']).into()).collect()
    };
    // `:*` stands for further words, but in `npm run db:*` the colon is also part of a word.
    let detail = detail.strip_prefix("command:").unwrap_or(detail);
    let (words, as_written) = (split(&detail.replace(":*", " *")), split(detail));
    let start = match &words[..] {
        [program, rest @ .., last] if last == "*" => Some((program, rest)),
        _ => None,
    };
    let start = start.filter(|(program, _)| !program.contains(['*', '/']));
    let pattern = start.map(|(program, rest)| CommandPattern::new(program, rest));
    Ok(Detail::Command { wildcards: [words.join(" "), as_written.join(" ")], words: pattern })
}

fn files(detail: &str, workdir: &Path, home: Option<&Path>) -> Result<Detail, String> {
    let from = |folder: Option<&Path>, rest: &str| {
        Some(format!("/{}/{rest}", escape(&folder?.to_string_lossy()).trim_end_matches('/')))
    };
    let in_home = ["$HOME/", "${HOME}/"].iter().find_map(|home| detail.strip_prefix(home));
    let detail = &in_home.map_or(detail.into(), |rest| format!("~/{rest}"));
    let mut globs = Vec::new();
    // An exception would only loosen another rule.
    for glob in if detail.starts_with('!') { Vec::new() } else { expand(detail)? } {
        let folder = glob.strip_suffix("/**").filter(|folder| !folder.trim_matches('/').is_empty());
        let slash = if folder.is_some() { "/" } else { "" };
        let glob = format!("{}{slash}", folder.unwrap_or(&glob));
        let name = glob.trim_start_matches("./");
        let above = glob.split('/').take_while(|name| *name == "..").count();
        globs.extend(match glob.strip_prefix("~/") {
            Some(rest) => from(home, rest),
            None if above > 0 => {
                from(workdir.ancestors().nth(above), glob.get(3 * above..).unwrap_or_default())
            }
            // One name matches at any depth, also after `./` or before `/**`.
            None if !name.is_empty() && !name.trim_end_matches('/').contains('/') => {
                Some(format!("**/{name}"))
            }
            None => Some(glob.clone()),
        });
    }
    let mut paths = PathGlobs::new(&globs)?;
    // `../**` is written to keep an agent in the workdir, and not out of it.
    paths.spares_workdir =
        detail.starts_with("..") && detail.trim_matches(['.', '/', '*']).is_empty();
    Ok(Detail::Files(paths))
}

/// Whether the call has the argument that `NAME:VALUE` describes.
fn has_argument(call: &Call, detail: &str) -> bool {
    let Some((name, wanted)) = detail.split_once(':') else { return false };
    match call.input.get(name).filter(|_| name != "command") {
        Some(Value::String(value)) => {
            wildcard(&wanted.trim().to_lowercase(), &value.to_lowercase())
        }
        Some(value) => wildcard(wanted.trim(), &value.to_string()),
        None => false,
    }
}

fn host_of(url: &str) -> String {
    let rest = url.trim().split_once("://").map_or(url.trim(), |(_, rest)| rest);
    let authority = rest.split(['/', '\\', '?', '#']).next().unwrap_or_default();
    let host = authority.rsplit('@').next().unwrap_or_default().split(':').next();
    host.unwrap_or_default().trim_end_matches('.').to_lowercase()
}

/// Whether the whole text matches, where `*` stands for any characters.
fn wildcard(pattern: &str, text: &str) -> bool {
    let mut parts = pattern.split('*');
    let Some(rest) = text.strip_prefix(parts.next().unwrap_or_default()) else { return false };
    let Some(last) = parts.next_back() else { return rest.is_empty() };
    let after = parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1));
    after.is_some_and(|rest| rest.ends_with(last))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Action, Context, Policies};

    fn parse(rule: &str) -> Result<DenyRule, String> {
        DenyRule::parse(rule, "/home/me/work".as_ref(), Some("/home/me".as_ref()))
    }

    /// `call` is a tool's name and its command, path, URL or sub-agent.
    fn judge(rule: &str, call: &str) -> Action {
        let (name, text) = call.split_once(' ').unwrap();
        let key = match name {
            "bash" => "command",
            "web" if text.contains("//") => "url",
            "agent" => "subagent_type",
            _ => "path",
        };
        let paths = Vec::from_iter(FILE_TOOLS.contains(&name).then(|| text.to_owned()));
        let call =
            Call { names: vec![name.into()], input: json!({key: text}), paths, ..Call::default() };
        let mut policies = Policies::default();
        policies.deny(vec![parse(rule).unwrap()]);
        let context = Context { workdir: "/home/me/work".into(), ..Context::default() };
        policies.evaluate(&Subject::ToolCall(call), &context).action
    }

    #[test]
    fn each_form_denies_what_it_names() {
        for (rule, denied, allowed) in [
            ("Bash", "bash ls", "read a"),
            ("Bash(git push:*)", "bash ls && git push", "bash git pushy"),
            ("Bash(git push *)", "bash A=b /usr/bin/git -C x push origin", "bash git stash push"),
            ("Bash(git push)", "bash sh -c 'git  \"push\"'", "bash git push origin"),
            ("Bash(git * main)", "bash git checkout main", "bash git checkout other"),
            ("Bash(npm run db:*)", "bash npm run db:drop", "bash npm run dbx"),
            ("Bash(rake db:* --prod)", "bash rake db:drop --prod", "bash rake db:drop"),
            ("Bash(ls*)", "bash lsof", "bash echo ls"),
            ("Bash(rm -rf /:*)", "bash rm -fr /", "bash rm -rf \"$folder\""),
            ("Bash(* > /etc/*)", "bash echo a > /etc/b", "bash cat /etc/b"),
            ("bash(command:curl *)", "bash curl example.com", "bash echo curl"),
            ("Read(./notes.txt)", "read a/notes.txt", "read notes.md"),
            ("Read(notes.txt)", "bash head -n 1 /home/me/work/notes.txt", "bash grep notes.txt a"),
            ("Read(notes.txt)", "edit notes.txt", "bash ls notes.txt"),
            ("Read(keys/**)", "grep a/keys", "read keys.md"),
            ("Read(/conf/*.yml)", "bash wc < conf/a.yml", "read a/conf/a.yml"),
            ("Read(~/work/keys/**)", "read keys/a", "read a/keys/a"),
            ("Read(//etc/hosts)", "read /etc/hosts", "read etc/hosts"),
            ("Read(../other/**)", "read /home/me/other/a", "read other/a"),
            ("Read(../**)", "read /home/me/other/a", "read a"),
            ("Edit(../*)", "bash touch ../a", "bash touch /home/me/work/a"),
            ("Read($HOME/.ssh/**)", "read /home/me/.ssh/a", "read /home/me/a"),
            ("Edit(docs/**)", "write docs/a", "read docs/a"),
            ("Edit(*.lock)", "bash echo a >> 'b.lock'", "bash cat b.lock"),
            ("Edit(*.lock)", "bash sed -i s/a/b/ b.lock", "bash sed s/a/b/ b.lock"),
            ("Write(*.lock)", "bash cp a b.lock", "bash cp b.lock a"),
            ("Edit", "write a", "read a"),
            ("WebFetch", "web https://example.com", "web a question"),
            ("WebSearch", "web a question", "web https://example.com"),
            (
                "WebFetch(domain:*.example.com)",
                "web http://me@A.example.com.:80/",
                "web http://example.com",
            ),
            ("Agent(Explore)", "agent Explore", "agent Plan"),
            ("mcp__docs", "mcp__docs__find a", "mcp__docs2__find a"),
            ("mcp__*", "mcp__docs__find a", "read a"),
        ] {
            assert!(matches!(judge(rule, denied), Action::Deny { .. }), "{rule}: {denied}");
            assert_eq!(judge(rule, allowed), Action::Allow, "{rule}: {allowed}");
        }
        assert_eq!(judge("Skill(deploy)", "bash deploy"), Action::Allow);
    }

    #[test]
    fn an_unclear_line_is_denied_only_if_it_has_the_rules_word() {
        for (rule, denied, allowed) in [
            ("Bash(curl:*)", "c=curl; $c x", "PY=python3; $PY --version"),
            ("Bash(curl:*)", "$HOME/bin/curl x", "$HOME/.cargo/bin/cargo test -p curl-sys"),
            ("Bash(curl:*)", "${GET:-curl} x", "${CC:-gcc} curl.c"),
            ("Bash(curl:*)", "echo 'curl x' | sh", "eval \"$(pyenv init -)\""),
            ("Bash(./deploy.sh)", "for t in deploy.sh; do bash $t; done", "bash $t"),
            ("Bash(* --force)", "$x --force", "$x"),
            ("Bash(git push:*)", "g=git; $g push", "git status && $CARGO test"),
            ("Read(./.env)", "c=cat; $c ./.env", "$PY app.py .env.example"),
            ("Read(build/**)", "$PAGER build/log", "$PY -m build; $PWD/build/app"),
            ("Edit(Makefile)", "$SED -i s/a/b/ Makefile", "$MAKE all"),
        ] {
            let [denial, other] = [denied, allowed].map(|it| judge(rule, &format!("bash {it}")));
            assert!(matches!(denial, Action::Deny { .. }), "{rule}: {denied}");
            assert_eq!(other, Action::Allow, "{rule}: {allowed}");
        }
    }

    #[test]
    fn a_call_that_cannot_be_read_is_not_asked_about() {
        let mut policies = Policies::default();
        policies.deny(vec![parse("Bash(curl:*)").unwrap()]);
        let judge = |text: &str| {
            let (names, opaque) = (vec!["new_tool".into()], Some("it is unknown".into()));
            let call = Call { names, opaque, input: json!({"run": text}), ..Call::default() };
            policies.evaluate(&Subject::ToolCall(call), &Context::default()).action
        };
        assert!(matches!(judge("curl x"), Action::Deny { .. }));
        assert_eq!(judge("ls x"), Action::Allow);
    }

    #[test]
    fn a_mistake_is_refused_with_its_remedy() {
        for (rule, remedy) in [
            ("Bash(git push", "Tool(pattern)"),
            ("git push", "Tool(pattern)"),
            ("Read(a), Read(b)", "one rule in each entry"),
            ("Raed(a)", "did you mean Read?"),
            ("Bash(git push –force)", "plain -"),
            ("Read(a,b)", "each pattern by itself"),
            ("Read(.\\keys)", "put / between"),
        ] {
            let error = parse(rule).unwrap_err();
            assert!(error.contains(remedy), "{rule}: {error}");
        }
    }
}
