//! The parts of judging a call that need the sandbox's files: an edit's diff, and whether a line that
//! only reads may pass.

use cavvy_policy::{Action, Call, FileText, Subject};

use super::{Enforcer, Signal};
use crate::blocking::blocking;
use crate::harness::MappedCall;
use crate::runtime::OpenView;

/// The largest diff of an approval. Beyond it the files are left out, and then the diff is.
const MAX_DIFF: usize = 768 << 10;

impl Enforcer {
    async fn view(&self) -> Option<OpenView> {
        self.query(Signal::View).await?.open().await
    }

    /// The calls of a reply may run at once, so all its writes are noted before any is judged.
    pub(super) async fn note_writes(&self, calls: &[MappedCall]) -> Option<()> {
        if self.context.policy.policies.lets_reading_pass() {
            let writes: Vec<_> = (calls.iter().map(|mapped| &mapped.call))
                .filter(|call| call.written().is_none_or(|paths| !paths.is_empty()))
                .cloned()
                .collect();
            if !writes.is_empty() {
                let view = self.view().await?;
                blocking(move || writes.iter().for_each(|it| view.note_writes(it.written()))).await;
            }
        }
        Some(())
    }

    /// Drops the asks about a line that only reads, if its programs are what their names say.
    pub(super) async fn let_reading_pass(&self, action: &mut Action) {
        let Action::Ask(asks) = action else { return };
        let Some(programs) = asks.iter().find_map(|ask| ask.only_reads_with.clone()) else {
            return;
        };
        let Some(view) = self.view().await else { return };
        if blocking(move || view.runs_only(&programs)).await {
            asks.retain(|ask| ask.only_reads_with.is_none());
        }
        if asks.is_empty() {
            *action = Action::Allow;
        }
    }

    /// Empty unless the call is an edit. `earlier` are the allowed edits before it in its reply.
    pub(super) async fn diff(&self, subject: &Subject, earlier: &[Call]) -> String {
        let Subject::ToolCall(call) = subject else { return String::new() };
        if call.written().is_none_or(|paths| paths.is_empty()) {
            return String::new();
        }
        let Some((view, enforcer)) = self.view().await.zip(self.weak_self.upgrade()) else {
            return String::new();
        };
        let (call, earlier) = (call.clone(), earlier.to_vec());
        blocking(move || {
            let policy = &enforcer.context.policy;
            let read = |path: &str| match view.text(path) {
                FileText::Text(text) if !policy.lets_read(path.as_ref(), &text) => {
                    FileText::Withheld("a policy is on reading it")
                }
                found => found,
            };
            let too_large = |_: &str| FileText::Withheld("the diff would be too large");
            let diff = |read: &dyn Fn(&str) -> FileText| {
                let diff = call.diff(&earlier, &policy.tool_mapper.cwd, read);
                diff.filter(|diff| diff.len() <= MAX_DIFF)
            };
            diff(&read).or_else(|| diff(&too_large)).unwrap_or_default()
        })
        .await
    }
}
