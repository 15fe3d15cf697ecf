//! Collects a turn's final answer: the last message, joined to the cut ones that it continues.

use super::MAX_TEXT;
use crate::text;

/// The text that would be the answer if the runtime finished now.
#[derive(Default)]
pub(super) struct AnswerText {
    pub text: String,
    /// Whether the text passed `MAX_TEXT`, and lacks its end.
    pub is_truncated: bool,
    /// How much of the text a new message continues, and does not replace.
    kept: usize,
    new_message: bool,
    /// Whether a tool was called after the last text.
    is_superseded: bool,
}

impl AnswerText {
    pub(super) fn begin_message(&mut self) {
        self.new_message = true;
    }

    pub(super) fn push(&mut self, delta: &str) {
        if delta.is_empty() {
            return;
        }
        self.is_superseded = false;
        if std::mem::take(&mut self.new_message) {
            self.drop_unkept();
        }
        let room = if self.is_truncated { 0 } else { MAX_TEXT - self.text.len() };
        self.text += text::head(delta, room);
        self.is_truncated |= delta.len() > room;
    }

    /// The reply failed, and the next one takes its place.
    pub(super) fn discard_message(&mut self) {
        if !(self.new_message || self.is_superseded) {
            self.drop_unkept();
        }
        self.new_message = true;
    }

    fn drop_unkept(&mut self) {
        if self.kept < self.text.len() {
            self.text.truncate(self.kept);
            self.is_truncated = false;
        }
    }

    /// The reply was cut, and the next one continues it.
    pub(super) fn keep(&mut self) {
        if !(self.new_message || self.is_superseded) {
            self.kept = self.text.len();
        }
    }

    /// What was said before a tool call is no part of the answer after it.
    pub(super) fn supersede(&mut self) {
        (self.kept, self.is_superseded) = (0, true);
    }
}
