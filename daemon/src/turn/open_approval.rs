//! An approval that is still waiting, as the journal keeps it in case of a crash.

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{Approval, ApprovalResolved, Verdict};
use serde::{Deserialize, Serialize};

/// An approval that has no answer yet, with the fields that its `approval_resolved` event needs.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct OpenApproval {
    pub id: String,
    pub phase: i32,
    policy: String,
}

impl OpenApproval {
    pub fn of(approval: &Approval) -> Self {
        Self { id: approval.id.clone(), phase: approval.phase, policy: approval.policy.clone() }
    }

    pub fn resolved(self, verdict: Verdict, by: String) -> ApprovalResolved {
        let Self { id, phase, policy } = self;
        ApprovalResolved { id, verdict: verdict.into(), by, phase, policy, reason: String::new() }
    }

    /// The event that resolves it when the turn ends first.
    pub fn expired(self) -> Kind {
        Kind::ApprovalResolved(self.resolved(Verdict::Expired, "turn-ended".into()))
    }
}
