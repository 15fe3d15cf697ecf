//! What a session's next turn needs of a runner.

use std::collections::HashMap;

use cavvy_link::state::{Binding, SessionRecord};

/// The conditions that a runner has to meet to get a session's next turn.
#[derive(Debug, Clone, Default)]
pub struct Requirements {
    pub bound: Option<Binding>,
    /// Whether it can go on elsewhere if its runner is lost.
    pub can_move: bool,
    /// Whether the hub has all its files, so that it need not wait for a runner that has left.
    pub is_stored_whole: bool,
    pub runner: String,
    pub labels: HashMap<String, String>,
    /// Empty if any will do.
    pub harness: String,
    /// The ids of the runners that have refused it.
    pub refused_by: Vec<String>,
}

impl Requirements {
    pub fn of(record: &SessionRecord) -> Self {
        let origin = record.origin.as_ref();
        let options = origin.and_then(|origin| origin.options.as_ref());
        let own = record.description.as_ref().and_then(|session| session.options.as_ref());
        let (bundle, next) = (origin.and_then(|it| it.bundle.as_ref()), record.pending.first());
        let named = |options: &&cavvy_proto::v1::SessionOptions| !options.harness.is_empty();
        Self {
            bound: record.binding.clone(),
            can_move: origin
                .is_some_and(|origin| origin.bundle.is_some() && origin.fork_of.is_empty())
                && !next.is_some_and(|next| next.pinned || super::record::is_on_files(next)),
            is_stored_whole: !record.unsaved && bundle.is_some_and(|it| it.left_out.is_empty()),
            runner: record.wanted_runner.clone(),
            labels: record.wanted_labels.clone(),
            harness: options.filter(named).or(own).map(|it| it.harness.clone()).unwrap_or_default(),
            refused_by: next.map(|next| next.refused_by.clone()).unwrap_or_default(),
        }
    }
}
