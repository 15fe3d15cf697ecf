//! Puts a [`Reason`] into a gRPC status, and takes it out again.

use std::collections::HashMap;

use tonic::metadata::MetadataValue;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};

use crate::v1::Reason;

const DOMAIN: &str = "cavvy";
const PREFIX: &str = "REASON_";

impl Reason {
    /// The reason as it is on the wire, such as `MISSING_KEY`.
    pub fn word(self) -> &'static str {
        self.as_str_name().trim_start_matches(PREFIX)
    }

    /// The gRPC code that goes with the reason.
    pub fn code(self) -> Code {
        match self {
            Self::InvalidRequest
            | Self::WorkdirNotFound
            | Self::WorkdirRefused
            | Self::UnknownHarness
            | Self::CapabilityUnsupported
            | Self::UnknownProvider
            | Self::InvalidPolicy
            | Self::InvalidExport => Code::InvalidArgument,
            Self::RuntimeNotFound
            | Self::MissingKey
            | Self::UnknownPrice
            | Self::SandboxUnavailable
            | Self::SessionBusy
            | Self::NewerFormat
            | Self::Conflict
            | Self::ChangesUnavailable
            | Self::MissingVariable
            | Self::NoRunningTurn
            | Self::NoRunner
            | Self::GitFailed
            | Self::InstallFailed => Code::FailedPrecondition,
            Self::SessionNotFound
            | Self::NotPending
            | Self::TokenNotFound
            | Self::FileNotFound
            | Self::ChunkNotFound => Code::NotFound,
            Self::QueueFull | Self::BudgetSpent => Code::ResourceExhausted,
            Self::IdempotencyConflict => Code::AlreadyExists,
            Self::NotOwner | Self::HostForbids | Self::Denied | Self::ViewOnly => {
                Code::PermissionDenied
            }
            Self::Unauthenticated => Code::Unauthenticated,
            Self::ShuttingDown | Self::Draining | Self::Unreachable => Code::Unavailable,
            Self::StorageFailed | Self::Unspecified => Code::Internal,
        }
    }
}

/// Builds the status of a refusal.
pub fn refusal(reason: Reason, message: String, metadata: HashMap<String, String>) -> Status {
    let details = ErrorDetails::with_error_info(reason.word(), DOMAIN, metadata);
    let mut status = Status::with_error_details(reason.code(), message, details);
    status.metadata_mut().insert("cavvy-reason", MetadataValue::from_static(reason.word()));
    status
}

/// The reason and metadata of a status, if the daemon sent it. A reason that this release does
/// not know is [`Reason::Unspecified`].
pub fn reason(status: &Status) -> Option<(Reason, HashMap<String, String>)> {
    let info = status.get_details_error_info().filter(|info| info.domain == DOMAIN)?;
    let reason = Reason::from_str_name(&format!("{PREFIX}{}", info.reason)).unwrap_or_default();
    Some((reason, info.metadata))
}

/// The end of the message that refuses an apply for its conflicts.
pub fn rebase_advice(session: &str, has_agent: bool) -> String {
    let (aim, command) = if has_agent {
        (
            "have the agent resolve them",
            format!("resume {session} --rebase \"Resolve the conflicts\""),
        )
    } else {
        ("get both sides into the session's files", format!("rebase {session}"))
    };
    format!("\n\nTo {aim}:\n  cavvy {command}")
}
