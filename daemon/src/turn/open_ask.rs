//! An approval that is still waiting, as the journal keeps it in case of a crash.

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Approval, ApprovalResolved, Verdict};
use serde::{Deserialize, Serialize};

/// An ask that has no answer yet.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenAsk {
    pub id: String,
    pub phase: i32,
    policy: String,
}

impl OpenAsk {
    pub fn of(approval: &Approval) -> Self {
        Self { id: approval.id.clone(), phase: approval.phase, policy: approval.policy.clone() }
    }

    /// Its event, if the turn ends first.
    pub fn expired(self) -> Kind {
        let (Self { id, phase, policy }, verdict) = (self, Verdict::Expired.into());
        Kind::ApprovalResolved(ApprovalResolved {
            id,
            verdict,
            by: "turn-ended".into(),
            phase,
            policy,
        })
    }
}
