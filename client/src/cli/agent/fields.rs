//! Takes values out of a TOML table, so that every error has its file and line.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IntoDeserializer};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::exit::Failure;
use crate::input;

/// The longest name of a tool or a sub-agent.
const NAME_LIMIT: usize = 48;
/// How alike a wrong word and a valid one must be for a suggestion, from 0 to 1.
const LIKENESS: f64 = 0.75;

/// The path and text of an agent file, or of a file that one names.
pub struct SourceFile {
    pub path: PathBuf,
    pub text: String,
}

impl SourceFile {
    pub fn new(path: &Path, text: &str) -> Self {
        // TOML keeps a CR in a string of several lines, where a shell would take it for a letter.
        Self { path: path.to_owned(), text: text.replace("\r\n", "\n") }
    }

    pub fn name(&self) -> String {
        input::name(&self.path).display().to_string()
    }

    pub fn wrong(&self, offset: usize, message: impl Display) -> Failure {
        let line = self.text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        Failure::invalid(format!("{}:{line}: {message}", self.name()))
    }

    /// Explains the faults that copying from a web page or a chat brings in.
    pub fn not_toml(&self, error: &toml::de::Error) -> Failure {
        let offset = error.span().map_or(0, |span| span.start);
        self.refuse(error, &cavvy_proto::text::pasted(&self.text, offset))
    }

    fn refuse(&self, error: &toml::de::Error, before: &str) -> Failure {
        let message = error.message().replace("u32", "a whole number").replace("f64", "a number");
        self.wrong(error.span().map_or(0, |span| span.start), format!("{before}{message}"))
    }
}

/// A value from a TOML file, with its position for error messages.
pub struct Located<'a, T> {
    pub value: T,
    source: &'a SourceFile,
    offset: usize,
}

impl<'a, T> Located<'a, T> {
    pub fn wrong(&self, message: impl Display) -> Failure {
        self.source.wrong(self.offset, message)
    }

    pub fn with<U>(&self, value: U) -> Located<'a, U> {
        Located { value, source: self.source, offset: self.offset }
    }
}

impl Located<'_, String> {
    /// The value as a path, which starts at the folder of the file that has it.
    pub fn resolved(&self) -> PathBuf {
        if let Some((rest, home)) = self.value.strip_prefix("~/").zip(cavvy_proto::paths::home()) {
            return home.join(rest);
        }
        let path = self.source.path.parent().unwrap_or(Path::new("")).join(&self.value);
        if input::is_dash(&path) { Path::new(".").join(path) } else { path }
    }
}

/// A TOML table from which keys are taken one by one. Any that remain are unknown.
pub struct Fields<'a> {
    pub source: &'a SourceFile,
    pub table: DeTable<'a>,
    pub offset: usize,
    /// The keys that were asked for, which are the valid ones.
    known: Vec<&'static str>,
}

impl<'a> Fields<'a> {
    pub fn new(source: &'a SourceFile, table: DeTable<'a>, offset: usize) -> Self {
        Self { source, table, offset, known: Vec::new() }
    }

    pub fn wrong(&self, message: impl Display) -> Failure {
        self.source.wrong(self.offset, message)
    }

    pub fn located<T: DeserializeOwned>(
        &mut self,
        key: &'static str,
    ) -> Result<Option<Located<'a, T>>, Failure> {
        self.raw(key).map(|value| self.convert(key, value)).transpose()
    }

    pub fn take<T: DeserializeOwned>(&mut self, key: &'static str) -> Result<Option<T>, Failure> {
        Ok(self.located(key)?.map(|located| located.value))
    }

    pub fn text(&mut self, key: &'static str) -> Result<String, Failure> {
        Ok(self.take(key)?.unwrap_or_default())
    }

    /// A list of strings. One alone needs no brackets, and a port needs no quotes.
    pub fn list(&mut self, key: &'static str) -> Result<Vec<Located<'a, String>>, Failure> {
        let items = items(self.raw(key));
        let word = |item: Spanned<DeValue<'a>>| {
            let word: Located<String> = match item.get_ref().as_integer() {
                Some(_) => self.convert::<u32>(key, item).map(|n| n.with(n.value.to_string()))?,
                None => self.convert(key, item)?,
            };
            if word.value.is_empty() {
                return Err(word.wrong(format!("`{key}` has an empty entry")));
            }
            Ok(word)
        };
        items.into_iter().map(word).collect()
    }

    pub fn words(&mut self, key: &'static str) -> Result<Vec<String>, Failure> {
        Ok(self.list(key)?.into_iter().map(|word| word.value).collect())
    }

    /// The tables of a `[[key]]`.
    pub fn tables(&mut self, key: &'static str) -> Result<Vec<Self>, Failure> {
        let source = self.source;
        let table = |item: Spanned<DeValue<'a>>| match (item.span().start, item.into_inner()) {
            (offset, DeValue::Table(table)) => Ok(Self::new(source, table, offset)),
            (offset, _) => {
                Err(source.wrong(offset, format!("write each {key} as a [[{key}]] table")))
            }
        };
        items(self.raw(key)).into_iter().map(table).collect()
    }

    /// The number of the choice that the key's value names, or 0 if the key is absent.
    pub fn choice(&mut self, key: &'static str, choices: &[(&str, i32)]) -> Result<i32, Failure> {
        let Some(word) = self.located::<String>(key)? else { return Ok(0) };
        let found = choices.iter().find(|(name, _)| *name == word.value);
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        found.map(|found| found.1).ok_or_else(|| word.wrong(unknown("value", &word.value, &names)))
    }

    pub fn amount(&mut self, key: &'static str) -> Result<Option<f64>, Failure> {
        match self.located::<f64>(key)? {
            Some(amount) if !(amount.value.is_finite() && amount.value >= 0.0) => {
                Err(amount.wrong(format!("`{key}` takes a number that is 0 or more")))
            }
            amount => Ok(amount.map(|amount| amount.value)),
        }
    }

    pub fn size(&mut self, key: &'static str) -> Result<Option<u64>, Failure> {
        let Some(size) = self.located::<serde_json::Value>(key)? else { return Ok(None) };
        let text = size.value.as_str().map_or_else(|| size.value.to_string(), str::to_owned);
        cavvy_proto::parse_size(&text).map(Some).map_err(|why| size.wrong(why))
    }

    pub fn duration(
        &mut self,
        key: &'static str,
    ) -> Result<Option<prost_types::Duration>, Failure> {
        let Some(written) = self.located::<serde_json::Value>(key)? else { return Ok(None) };
        let span = written.value.as_str().and_then(|text| humantime::parse_duration(text).ok());
        let span = span.filter(|span| !span.is_zero()).and_then(|span| span.try_into().ok());
        let wrong = || written.wrong(format!("`{key}` takes a time such as \"30s\" or \"1h30m\""));
        span.map(Some).ok_or_else(wrong)
    }

    /// Refuses the name of this table if the API would not take it, or another table has it.
    pub fn check_name<'b>(
        &self,
        kind: &str,
        name: &str,
        mut others: impl Iterator<Item = &'b String>,
    ) -> Result<(), Failure> {
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        if !is_plain || !(1..=NAME_LIMIT).contains(&name.len()) {
            let rule = format!("of up to {NAME_LIMIT} letters, digits, `-` and `_`");
            return Err(self.wrong(format!("this {kind} needs a `name` {rule}")));
        }
        if others.any(|other| other == name) {
            return Err(self.wrong(format!("an earlier {kind} has the name `{name}` too")));
        }
        Ok(())
    }

    /// Refuses the first key that nothing has taken.
    pub fn finish(&mut self) -> Result<(), Failure> {
        let Some(key) = self.table.keys().min_by_key(|key| key.span().start) else { return Ok(()) };
        self.known.sort_unstable();
        Err(self.source.wrong(key.span().start, unknown("key", key.get_ref(), &self.known)))
    }

    fn raw(&mut self, key: &'static str) -> Option<Spanned<DeValue<'a>>> {
        self.known.push(key);
        self.table.remove(key)
    }

    fn convert<T: DeserializeOwned>(
        &self,
        key: &str,
        value: Spanned<DeValue<'a>>,
    ) -> Result<Located<'a, T>, Failure> {
        let (source, offset) = (self.source, value.span().start);
        let value = T::deserialize(value.into_deserializer());
        let value = value.map_err(|error| source.refuse(&error, &format!("`{key}`: ")))?;
        Ok(Located { value, source, offset })
    }
}

fn items(value: Option<Spanned<DeValue<'_>>>) -> Vec<Spanned<DeValue<'_>>> {
    match value.as_ref().and_then(|value| value.get_ref().as_array()) {
        Some(array) => array.to_vec(),
        None => Vec::from_iter(value),
    }
}

fn unknown(kind: &str, wrong: &str, valid: &[&str]) -> String {
    let likeness = |name: &&str| strsim::jaro_winkler(&wrong.to_lowercase(), name);
    let nearest =
        valid.iter().copied().max_by(|one, other| likeness(one).total_cmp(&likeness(other)));
    match nearest.filter(|name| likeness(name) >= LIKENESS) {
        Some(name) => format!("unknown {kind} `{wrong}`; did you mean `{name}`?"),
        None => format!("unknown {kind} `{wrong}`. Valid here: {}", valid.join(", ")),
    }
}
