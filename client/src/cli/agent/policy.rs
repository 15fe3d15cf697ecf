//! Lifts the `[[policy]]` tables out of an agent file, as a policy file with the same lines.
//!
//! The daemon reads policies, and its errors have to name lines of the agent file. The tables may
//! be `[[agent.policy]]`, or be written inline, so each is written again as an inline table with
//! every key and value on the line that it had.

use cavvy::v1::PolicyFile;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::fields::Fields;
use crate::exit::Failure;

pub fn inline(fields: &mut Fields<'_>) -> Result<Option<PolicyFile>, Failure> {
    let tables = fields.tables("policy")?;
    let Some(first) = tables.first() else { return Ok(None) };
    let mut copy = InlineTables { source: &fields.source.text, passed: 0, text: String::new() };
    copy.go_to(first.offset);
    copy.text += "policy = [";
    for policy in &tables {
        copy.go_to(policy.offset);
        copy.table(&policy.table);
        copy.text += ", ";
    }
    Ok(Some(PolicyFile { name: fields.source.name(), text: copy.text + "]\n" }))
}

/// Writes TOML tables again in inline form, with each key on its original line.
struct InlineTables<'a> {
    source: &'a str,
    /// How much of the source has had its line ends written.
    passed: usize,
    text: String,
}

impl InlineTables<'_> {
    fn go_to(&mut self, offset: usize) {
        let between = self.source.get(self.passed..offset).unwrap_or_default();
        self.text.extend(between.matches('\n'));
        self.passed = self.passed.max(offset);
    }

    fn verbatim(&mut self, span: std::ops::Range<usize>) {
        self.passed = self.passed.max(span.end);
        self.text += &self.source[span];
    }

    fn table(&mut self, table: &DeTable<'_>) {
        let mut entries = Vec::from_iter(table);
        entries.sort_by_key(|(key, _)| key.span().start);
        self.text += "{";
        for (key, value) in entries {
            self.go_to(key.span().start);
            self.verbatim(key.span());
            self.text += " = ";
            self.value(value);
            self.text += ", ";
        }
        self.text += "}";
    }

    fn value(&mut self, value: &Spanned<DeValue<'_>>) {
        match value.get_ref() {
            DeValue::Table(table) => self.table(table),
            DeValue::Array(items) => {
                self.text += "[";
                for item in items.iter() {
                    self.go_to(item.span().start);
                    self.value(item);
                    self.text += ", ";
                }
                self.text += "]";
            }
            _ => self.verbatim(value.span()),
        }
    }
}
