//! A session in the form that clients see.

use cavvy_proto::v1::{self, SessionState};

use super::Sessions;
use crate::journal::Record;
use crate::request::options::api as options;
use crate::request::submission::HANDLE_VERSION;

pub fn handle(record: &Record) -> v1::Handle {
    v1::Handle {
        version: HANDLE_VERSION,
        harness: record.options.harness.clone().unwrap_or_default(),
        session: record.id.to_string(),
        native_session_id: record
            .conversation
            .as_ref()
            .map(|conversation| conversation.id.clone())
            .unwrap_or_default(),
        workdir: record.workdir.to_string(),
        model: record.options.model.clone().unwrap_or_default(),
    }
}

impl Sessions {
    /// A stored session with its current state and cost, and without its memory.
    pub(super) fn describe(&self, mut record: Record) -> v1::Session {
        let (mut state, mut has_interface) = (SessionState::Closed, false);
        if let Some(handle) = self.loaded(&record.id) {
            let status = handle.status.borrow();
            let (turn, cost) = status.running_cost;
            if turn > record.finished {
                record.cost = cost;
            }
            (state, has_interface) = (status.state, status.interface().is_some());
        }
        let handle = Some(handle(&record));
        v1::Session {
            waiting_approvals: self.pending().waiting_in(&record.id),
            id: record.id.into(),
            creator: record.creator.to_string(),
            state: state.into(),
            options: Some(v1::SessionOptions {
                workdir: record.workdir.into(),
                ..options::to_api(record.options)
            }),
            title: record.title,
            created: Some(record.created.into()),
            updated: Some(record.updated.into()),
            turns: record.turns,
            last_seq: record.last_seq,
            last_stop_reason: record.last_stop.into(),
            cost: record.cost.total(),
            cost_estimated: record.cost.is_estimate(),
            forked_from: record.forked_from.map(String::from).unwrap_or_default(),
            handle,
            has_interface,
            ..v1::Session::default()
        }
    }
}
