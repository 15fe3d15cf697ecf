//! Agent files: all of a session's settings in one TOML file.

mod fields;
mod policy;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use cavvy::v1::{PolicyFile, SessionOptions, SubAgent, Tool};
use prost::Message;
use serde_json::Value;
use toml::de::DeTable;

use self::fields::{Fields, Located, SourceFile};
use crate::exit::Failure;
use crate::input;
use crate::options::{self, Field};

/// How deep sub-agents may be nested in the files. The daemon's own limit is lower.
const DEPTH_LIMIT: usize = 8;
/// How many files one agent may bring in, and how many bytes. A request holds 4 MiB.
const FILES_LIMIT: usize = 128;
const BYTES_LIMIT: usize = 3 << 20;

/// Reads an agent file, without the settings that `reset` names.
pub async fn read(path: &Path, reset: &[String]) -> Result<SessionOptions, Failure> {
    let text = input::text(path).await?;
    let mut reader = Reader { open: Vec::new(), depth: 0, files: 1, bytes: text.len() };
    let dropped: Vec<_> = reset.iter().flat_map(|name| keys_of(name)).collect();
    let agent = reader.file(&SourceFile::new(path, &text), &dropped).await?;
    Ok(agent.options.unwrap_or_default())
}

/// The keys that make up a setting.
fn keys_of(setting: &str) -> Vec<&str> {
    match setting {
        "instructions" => vec![setting, "instructions_file"],
        "policies" => vec![setting, "policy"],
        "tools" => vec!["tool"],
        "agents" => vec!["agent"],
        _ => vec![setting],
    }
}

/// The settings of `base`, with those that `over` chooses in their place. Lists add up, so that
/// no policy or hidden path is dropped unasked.
pub fn overridden(mut base: SessionOptions, over: &SessionOptions) -> SessionOptions {
    // These are protobuf's own rules for merging, which would mix the parts of two durations.
    base.timeout = base.timeout.filter(|_| over.timeout.is_none());
    let name = |variable: &String| variable.split('=').next().map(str::to_owned);
    base.env.retain(|variable| !over.env.iter().any(|other| name(other) == name(variable)));
    let hide = cavvy_snapshot::patterns::union(std::mem::take(&mut base.hide), &over.hide);
    base.merge(&over.encode_to_vec()[..]).expect("a message that was just encoded decodes");
    for file in &mut base.policies {
        file.name = full_name(file.name.as_ref()).unwrap_or_else(|| file.name.clone());
    }
    SessionOptions { hide, ..base }
}

/// A policy file replaces the session's earlier one of the same name, so that name must not depend
/// on the current folder.
fn full_name(file: &Path) -> Option<String> {
    let folder = std::path::absolute(file).ok()?.parent()?.canonicalize().ok()?;
    folder.join(file.file_name()?).to_str().filter(|_| file.exists()).map(String::from)
}

/// Reads an agent file and those that it names, within the limits on their number and depth.
struct Reader {
    /// The real paths of the agent files that are being read, the outermost first.
    open: Vec<PathBuf>,
    depth: usize,
    files: usize,
    bytes: usize,
}

impl Reader {
    async fn file(&mut self, source: &SourceFile, dropped: &[&str]) -> Result<SubAgent, Failure> {
        let table = DeTable::parse(&source.text).map_err(|error| source.not_toml(&error))?;
        // A file that was cut short would otherwise run an agent with none of its restrictions.
        if table.get_ref().is_empty() {
            return Err(
                source.wrong(0, "this agent file has no settings; it needs at least a `name`")
            );
        }
        let mut fields = Fields::new(source, table.into_inner(), 0);
        dropped.iter().for_each(|key| drop(fields.table.remove(*key)));
        self.open.push(real(&source.path));
        let agent = self.agent(&mut fields).await?;
        self.open.pop();
        fields.finish()?;
        Ok(agent)
    }

    async fn agent(&mut self, fields: &mut Fields<'_>) -> Result<SubAgent, Failure> {
        let description = fields.text("description")?;
        let mut options = SessionOptions {
            name: fields.text("name")?,
            harness: fields.text("harness")?,
            model: fields.text("model")?,
            profiles: fields.words("profiles")?,
            ..Default::default()
        };
        for (key, _, field) in options::table(&mut options) {
            self.option(fields, key, field).await?;
        }
        options.supervision.take_if(|numbers| *numbers == Default::default());
        if let Some(path) = fields.located::<String>("instructions_file")? {
            if options.instructions.is_some() {
                return Err(path.wrong("give `instructions` or `instructions_file`, not both"));
            }
            options.instructions = Some(self.read_named(&path).await?.text);
        }
        Ok(SubAgent { name: options.name.clone(), description, options: Some(options) })
    }

    async fn option(
        &mut self,
        fields: &mut Fields<'_>,
        key: &'static str,
        field: Field<'_>,
    ) -> Result<(), Failure> {
        match field {
            Field::Switch(it) => *it = fields.take(key)?,
            Field::Choice(it, choices) => *it = fields.choice(key, choices)?,
            Field::Count(it) => *it = fields.take(key)?,
            Field::Amount(it) | Field::Dollars(it) => *it = fields.amount(key)?,
            Field::Bytes(it) => *it = fields.size(key)?,
            Field::Time(it) => *it = fields.duration(key)?,
            Field::Text(it) => *it = fields.take(key)?,
            Field::Schema(it) => *it = self.schema(fields, key).await?,
            Field::Words(it) => *it = fields.words(key)?,
            Field::Pairs(it) => *it = fields.take(key)?.unwrap_or_default(),
            Field::Paths(paths) => {
                for path in fields.list(key)? {
                    paths.push(input::workdir(Some(&path.resolved()))?);
                }
            }
            Field::Policies(files) => {
                for path in fields.list(key)? {
                    let SourceFile { path, text } = self.read_named(&path).await?;
                    files.push(PolicyFile { name: path.display().to_string(), text });
                }
                files.extend(policy::inline(fields)?);
            }
            Field::Tools(tools) => {
                for mut table in fields.tables("tool")? {
                    let tool = self.tool(&mut table).await?;
                    table.check_name("tool", &tool.name, tools.iter().map(|it| &it.name))?;
                    tools.push(tool);
                }
            }
            Field::Agents(agents) => {
                for mut table in fields.tables("agent")? {
                    let agent = Box::pin(self.sub_agent(&mut table)).await?;
                    table.check_name("agent", &agent.name, agents.iter().map(|it| &it.name))?;
                    agents.push(agent);
                }
            }
        }
        Ok(())
    }

    async fn sub_agent(&mut self, fields: &mut Fields<'_>) -> Result<SubAgent, Failure> {
        self.depth += 1;
        if self.depth > DEPTH_LIMIT {
            return Err(fields.wrong(format!("agents are nested more than {DEPTH_LIMIT} deep")));
        }
        let mut base = SubAgent::default();
        if let Some(path) = fields.located::<String>("file")? {
            if self.open.contains(&real(&path.resolved())) {
                let name = &path.value;
                return Err(path.wrong(format!("{name} includes itself, here; remove the cycle")));
            }
            let source = self.read_named(&path).await?;
            base = self.file(&source, &[]).await?;
        }
        let own = self.agent(fields).await?;
        fields.finish()?;
        self.depth -= 1;
        let options =
            overridden(base.options.unwrap_or_default(), &own.options.unwrap_or_default());
        let description =
            if own.description.is_empty() { base.description } else { own.description };
        Ok(SubAgent { name: options.name.clone(), description, options: Some(options) })
    }

    async fn tool(&mut self, fields: &mut Fields<'_>) -> Result<Tool, Failure> {
        let tool = Tool {
            name: fields.text("name")?,
            description: fields.text("description")?,
            input_schema: self.schema(fields, "schema").await?.unwrap_or_default(),
            repeatable: fields.take("repeatable")?.unwrap_or_default(),
            timeout: fields.duration("timeout")?,
            command: fields.located("command")?.map(command).transpose()?.unwrap_or_default(),
        };
        fields.finish()?;
        if tool.command.is_empty() {
            return Err(fields.wrong("this tool needs a `command`: a shell line, or a list"));
        }
        Ok(tool)
    }

    /// A JSON Schema: a table, JSON text, or the path of a file.
    async fn schema(
        &mut self,
        fields: &mut Fields<'_>,
        key: &'static str,
    ) -> Result<Option<String>, Failure> {
        let Some(schema) = fields.located::<Value>(key)? else { return Ok(None) };
        let (text, what) = match &schema.value {
            Value::Object(_) => return Ok(Some(schema.value.to_string())),
            Value::String(text) if text.contains('{') => (text.clone(), format!("`{key}`")),
            Value::String(path) => {
                (self.read_named(&schema.with(path.clone())).await?.text, path.clone())
            }
            _ => return Err(schema.wrong(format!("`{key}` takes a table, JSON text or a path"))),
        };
        match serde_json::from_str::<serde::de::IgnoredAny>(&text) {
            Ok(_) => Ok(Some(text)),
            Err(error) => Err(schema.wrong(format!("{what} is not JSON: {error}"))),
        }
    }

    /// Reads a file that an agent file names.
    async fn read_named(&mut self, name: &Located<'_, String>) -> Result<SourceFile, Failure> {
        let path = name.resolved();
        // A pipe or a device might never end.
        if path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(name.wrong(format!("{} is not a regular file", path.display())));
        }
        let text = input::text(&path).await.map_err(|failure| match failure {
            Failure::Refused(problem) => name.wrong(problem.message),
            other => other,
        })?;
        (self.files, self.bytes) = (self.files + 1, self.bytes + text.len());
        if self.files > FILES_LIMIT || self.bytes > BYTES_LIMIT {
            return Err(
                name.wrong(format!("an agent may have {FILES_LIMIT} files and 3 MiB in all"))
            );
        }
        Ok(SourceFile::new(&path, &text))
    }
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

fn command(written: Located<'_, Value>) -> Result<Vec<String>, Failure> {
    let mut words: Vec<String> = match &written.value {
        Value::String(line) if line.trim().is_empty() => Vec::new(),
        Value::String(line) => vec!["sh".into(), "-c".into(), line.clone()],
        list => serde_json::from_value(list.clone())
            .map_err(|_| written.wrong("`command` takes a shell line, or a list of strings"))?,
    };
    if let Some(program) = words.first_mut().filter(|program| program.contains('/')) {
        let beside = written.with(program.clone()).resolved();
        if !program.starts_with('/') && beside.is_file() {
            *program = input::workdir(Some(&real(&beside)))?;
        }
    }
    Ok(words)
}
