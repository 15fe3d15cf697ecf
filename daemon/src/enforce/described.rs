//! What the gateway has to do beyond the usual for an agent that has a descriptor.

use cavvy_policy::Phase;
use cavvy_wire::{HeldReply, History, HistoryPart, PartIndex};

use super::{Enforcer, Signal};
use crate::events::notice;
use crate::gateway::{ModelRequest, Purpose};

const FLATTENED: &str = "cavvy refused a model request: the agent wants a summary or a title, and \
    that text may hold a result that a policy withholds";

impl Enforcer {
    /// Whether the turn learns of its tool calls from here, and not from the runtime.
    pub(super) fn observes_calls(&self) -> bool {
        self.context.described.is_some()
    }

    /// Gives its purpose to a request without tools, since such an agent marks none of its requests.
    ///
    /// It may have the history as one text. A result could not be told from the rest there, so it
    /// could be neither judged nor withheld.
    pub(super) fn set_aside(
        &self,
        request: &mut ModelRequest,
        history: Option<&History>,
    ) -> Result<(), &'static str> {
        let Some(described) = &self.context.described else { return Ok(()) };
        let has = |words: &String| memchr::memmem::find(&request.body, words.as_bytes()).is_some();
        let is_summary = described.summary_words.as_ref().is_some_and(has);
        if !is_summary && described.has_no_tools(&self.context.settings.disabled_tools) {
            return Ok(());
        }
        request.purpose = if is_summary { Purpose::Compaction } else { Purpose::Auxiliary };
        let guards_results =
            self.has_policy_on(Phase::ToolResult) || !self.memory().state().withheld.is_empty();
        let is_history = |(_, part): &(PartIndex, HistoryPart)| {
            matches!(part, HistoryPart::Result { .. })
                || (is_summary && *part == HistoryPart::Reply)
        };
        if guards_results && !history.is_some_and(|it| it.parts().iter().any(is_history)) {
            return Err(FLATTENED);
        }
        Ok(())
    }

    /// What the agent would take for a tool call in a reply's text, if calls have to be judged.
    pub(super) fn text_calls(&self) -> Option<&regex::Regex> {
        let pattern = self.context.described.as_ref()?.text_calls.as_ref();
        pattern.filter(|_| self.has_policy_on(Phase::ToolCall))
    }

    /// Leaves such a call as mere text, by a zero-width space after its first character.
    pub(super) async fn disable_text_calls(&self, held: &mut HeldReply) {
        let Some((pattern, text)) = self.text_calls().zip(held.text.as_ref()) else { return };
        if !pattern.is_match(text) {
            return;
        }
        let broken = pattern.replace_all(text, |found: &regex::Captures<'_>| {
            let (first, rest) = found[0].split_at(found[0].ceil_char_boundary(1));
            format!("{first}\u{200b}{rest}")
        });
        held.replacement = Some(broken.into());
        let message = "the model wrote a tool call into its text, where no policy could judge it, so \
                       it did not run";
        self.signal(Signal::Event(notice("policy_denied", message))).await;
    }
}
