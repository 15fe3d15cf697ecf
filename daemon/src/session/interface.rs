//! Opens the runtime's own interface for a session.

use cavvy_proto::v1;

use super::Sessions;
use crate::request::submission::Submission;
use crate::request::{Reason, Refusal};
use crate::terminal::Terminal;

impl Sessions {
    pub async fn open_interface(
        &self,
        _submission: Submission,
        _settings: v1::TerminalSettings,
    ) -> Result<(v1::Session, Terminal), Refusal> {
        Err(Refusal::new(Reason::CapabilityUnsupported, "no harness has an interface"))
    }
}
