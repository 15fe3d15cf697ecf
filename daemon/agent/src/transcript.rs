//! The conversation, as an append-only file with one JSON record on each line.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use cavvy_wire::{Message, NativeCall};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The version of the format, which the first line states.
const FORMAT: u64 = 1;
/// The limit on one record, which is twice what the gateway takes in a whole request.
const MAX_RECORD: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Record {
    /// These take the place of all that came before.
    Compaction {
        #[serde(rename = "entries")]
        messages: Vec<Message>,
    },
    #[serde(untagged)]
    Message(Message),
}

/// A conversation's file, and the messages that the model is still shown.
pub struct Transcript {
    id: String,
    file: File,
    /// The length of the whole records. A kill or a full disk may have left more after them.
    length: u64,
    messages: Vec<Message>,
}

/// The name of a conversation's file.
pub fn file_name(id: &str) -> String {
    format!("{id}.jsonl")
}

impl Transcript {
    pub fn create(folder: &Path) -> Result<Self, String> {
        let id = format!("{:032x}", fastrand::u128(..));
        let file =
            OpenOptions::new().append(true).create_new(true).open(folder.join(file_name(&id)));
        let mut transcript =
            Self { id, file: file.map_err(unwritable)?, length: 0, messages: Vec::new() };
        transcript.append(&json!({"type": "transcript", "version": FORMAT}))?;
        Ok(transcript)
    }

    /// Nothing, if there is no such conversation.
    pub fn open(folder: &Path, id: &str) -> Result<Option<Self>, String> {
        let name = file_name(id);
        let unreadable = |error| format!("cannot read the transcript {name}: {error}");
        let file = match OpenOptions::new().read(true).append(true).open(folder.join(&name)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file.map_err(unreadable)?,
        };
        if !file.metadata().map_err(unreadable)?.is_file() {
            return Err(format!("the transcript {name} is not a regular file"));
        }
        let mut reader = BufReader::new(file.try_clone().map_err(unreadable)?);
        let mut transcript = Self { id: id.into(), file, length: 0, messages: Vec::new() };
        for number in 1u64.. {
            let mut line = Vec::new();
            (&mut reader).take(MAX_RECORD).read_until(b'\n', &mut line).map_err(unreadable)?;
            // A record that lacks its line end was never acted on.
            if !line.ends_with(b"\n") && (line.len() as u64) < MAX_RECORD {
                break;
            }
            let read = match number {
                1 => check_format(&line),
                _ => serde_json::from_slice(&line)
                    .map(|record| transcript.apply(record))
                    .map_err(|_| format!("is damaged in line {number}; start a new session")),
            };
            read.map_err(|problem| format!("the transcript {name} {problem}"))?;
            transcript.length += line.len() as u64;
        }
        Ok(Some(transcript).filter(|transcript| transcript.length > 0))
    }

    pub fn id(&self) -> &str {
        &self.id
    }

    /// What the model is shown.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The calls of the last reply that have no result.
    pub fn open_calls(&self) -> Vec<NativeCall> {
        let is_result = |message: &&Message| matches!(message, Message::Result { .. });
        let answered = self.messages.iter().rev().take_while(is_result).count();
        match self.messages.iter().rev().nth(answered) {
            Some(Message::Reply(reply)) => reply.calls().into_iter().skip(answered).collect(),
            _ => Vec::new(),
        }
    }

    pub fn push(&mut self, message: Message) -> Result<(), String> {
        self.record(Record::Message(message))
    }

    pub fn push_result(&mut self, id: &str, output: &str, is_error: bool) -> Result<(), String> {
        self.push(Message::Result { id: id.into(), output: output.into(), is_error })
    }

    pub fn replace(&mut self, messages: Vec<Message>) -> Result<(), String> {
        self.record(Record::Compaction { messages })
    }

    fn record(&mut self, record: Record) -> Result<(), String> {
        self.append(&record)?;
        self.apply(record);
        Ok(())
    }

    fn apply(&mut self, record: Record) {
        match record {
            Record::Compaction { messages } => self.messages = messages,
            Record::Message(message) => self.messages.push(message),
        }
    }

    fn append(&mut self, record: &impl Serialize) -> Result<(), String> {
        self.append_line(serde_json::to_vec(record).expect("a record is plain data"))
    }

    fn append_line(&mut self, mut line: Vec<u8>) -> Result<(), String> {
        line.push(b'\n');
        if line.len() as u64 > MAX_RECORD {
            return Err(format!("cannot store a message of more than {} MiB", MAX_RECORD >> 20));
        }
        if self.file.metadata().map_err(unwritable)?.len() > self.length {
            self.file.set_len(self.length).map_err(unwritable)?;
        }
        self.file.write_all(&line).map_err(unwritable)?;
        self.length += line.len() as u64;
        Ok(())
    }
}

fn check_format(header: &[u8]) -> Result<(), String> {
    match serde_json::from_slice::<Value>(header).unwrap_or_default()["version"].as_u64() {
        Some(FORMAT) => Ok(()),
        Some(other) => {
            Err(format!("has format {other}, and this release reads {FORMAT}; upgrade cavvy"))
        }
        None => Err("is damaged in line 1; start a new session".into()),
    }
}

fn unwritable(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::StorageFull => {
            "cannot write the transcript, because its disk is full".into()
        }
        _ => format!("cannot write the transcript: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use cavvy_wire::{Reply, Wire};

    use super::*;

    fn prompt(text: &str) -> Message {
        Message::Prompt { text: text.into(), images: Vec::new() }
    }

    #[test]
    fn a_file_cut_at_any_byte_keeps_its_whole_records_and_can_be_added_to() {
        let folder = tempfile::tempdir().unwrap();
        let mut transcript = Transcript::create(folder.path()).unwrap();
        let call =
            |id: &str| json!({"type": "function_call", "call_id": id, "name": "é", "new": [1]});
        let reply =
            Reply { wire: Wire::Responses, items: vec![call("a"), call("b")], tokens: Some(7) };
        let result = Message::Result { id: "a".into(), output: "x\ny".into(), is_error: false };
        let mut states = vec![(transcript.length, Vec::new(), 0)];
        for (record, open) in [
            (Record::Message(prompt("first")), 0),
            (Record::Message(Message::Reply(reply)), 2),
            (Record::Message(result), 1),
            (Record::Compaction { messages: vec![Message::Note { text: "summary".into() }] }, 0),
        ] {
            transcript.record(record).unwrap();
            states.push((transcript.length, transcript.messages.clone(), open));
        }
        let whole = std::fs::read(folder.path().join(file_name(transcript.id()))).unwrap();
        for length in 0..=whole.len() {
            std::fs::write(folder.path().join("cut.jsonl"), &whole[..length]).unwrap();
            let open = || Transcript::open(folder.path(), "cut").unwrap();
            let Some((_, messages, calls)) = states.iter().rfind(|state| state.0 <= length as u64)
            else {
                assert!(open().is_none());
                continue;
            };
            let mut cut = open().unwrap();
            assert_eq!((cut.messages(), cut.open_calls().len()), (&messages[..], *calls));
            cut.push(prompt("next")).unwrap();
            assert_eq!(
                open().unwrap().messages(),
                [messages.clone(), vec![prompt("next")]].concat()
            );
        }
    }

    #[test]
    fn a_newer_or_damaged_file_is_refused_and_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("c.jsonl");
        for (content, problem) in [
            ("{\"version\":2}\n", "has format 2"),
            ("{\"version\":1}\nnonsense\n{}", "damaged in line 2"),
        ] {
            std::fs::write(&path, content).unwrap();
            assert!(Transcript::open(folder.path(), "c").err().unwrap().contains(problem));
            assert_eq!(std::fs::read_to_string(&path).unwrap(), content);
        }
    }

    #[test]
    fn a_line_may_have_64_mib_with_its_end() {
        let folder = tempfile::tempdir().unwrap();
        let mut transcript = Transcript::create(folder.path()).unwrap();
        let line = |size: usize| format!(r#"{{"type":"note","text":"{}"}}"#, "x".repeat(size - 26));
        assert!(
            transcript.append_line(line((64 << 20) + 1).into()).unwrap_err().contains("64 MiB")
        );
        transcript.append_line(line(64 << 20).into()).unwrap();
        let reopened = Transcript::open(folder.path(), transcript.id()).unwrap().unwrap();
        assert_eq!(reopened.messages().len(), 1);
    }
}
