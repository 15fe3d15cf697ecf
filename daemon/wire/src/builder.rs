//! Puts a reply together from its frames, allowing for the quirks of the many servers.

use serde_json::Value;

use crate::Wire;
use crate::chunk::DONE;
use crate::event::{Event, StopReason};
use crate::progress::{Progress, is_error};
use crate::request::Reply;

/// Builds a [`Reply`], and passes its text, reasoning and message breaks to a sink as they come.
pub struct ReplyBuilder<'a> {
    pub progress: Progress,
    sink: &'a mut dyn FnMut(Event),
    items: Vec<Value>,
    /// What has gone to the sink as text.
    said: String,
}

impl<'a> ReplyBuilder<'a> {
    pub fn new(wire: Wire, sink: &'a mut dyn FnMut(Event)) -> Self {
        Self { progress: Progress::new(wire), sink, items: Vec::new(), said: String::new() }
    }

    /// Reads the data of one frame.
    pub fn read(&mut self, data: &str) -> Result<(), String> {
        self.progress.over |= data == DONE;
        parse(data).map(|json| self.add(&json))
    }

    /// Reads a reply that was not streamed.
    pub fn read_whole(&mut self, body: &str) -> Result<(), String> {
        let reply = parse(body)?;
        let as_stream = self.progress.wire.format().as_stream;
        let frames = if is_error(&reply) { vec![reply] } else { as_stream(&reply) };
        frames.iter().for_each(|json| self.add(json));
        Ok(())
    }

    pub(crate) fn add(&mut self, json: &Value) {
        let events = self.progress.decode(json);
        if self.progress.error.is_none() {
            events.into_iter().for_each(|event| self.show(event));
            (self.progress.wire.format().assemble)(json, &mut self.items, &self.said);
        }
    }

    fn show(&mut self, event: Event) {
        match &event {
            Event::Text(text) if !text.is_empty() => self.said += text,
            Event::Reasoning(text) if !text.is_empty() => {}
            Event::NewMessage if !self.said.is_empty() => {}
            _ => return,
        }
        (self.sink)(event);
    }

    /// The reply's text, and whether it has calls.
    pub(crate) fn content(mut self) -> (String, bool) {
        let wire = self.progress.wire;
        let finish = |item| (wire.format().finish_item)(item, StopReason::Complete);
        self.items.iter_mut().for_each(finish);
        let reply = Reply { wire, items: self.items, tokens: None };
        (if self.said.is_empty() { reply.text() } else { self.said }, !reply.calls().is_empty())
    }

    pub fn finish(mut self) -> Result<(Reply, StopReason), String> {
        let Progress { wire, tokens, stop, .. } = self.progress;
        let stop = stop.ok_or("the model's reply ended before it was complete")?;
        let mut items = std::mem::take(&mut self.items);
        items.iter_mut().for_each(|item| (wire.format().finish_item)(item, stop));
        let tokens = tokens.map(|tokens| tokens.input.saturating_add(tokens.output));
        let reply = Reply { wire, items, tokens: tokens.filter(|tokens| *tokens > 0) };
        if self.said.is_empty() {
            self.show(Event::Text(reply.text()));
        }
        Ok((reply, stop))
    }
}

fn parse(data: &str) -> Result<Value, String> {
    match serde_json::from_str(data) {
        // Going on without it could change a call's arguments.
        Err(error) if data.starts_with('{') => {
            Err(format!("a part of the model's reply is not JSON: {error}"))
        }
        // Servers keep a stream alive with blanks and with bare words.
        json => Ok(json.unwrap_or_default()),
    }
}

#[cfg(test)]
#[path = "builder_tests.rs"]
mod tests;
