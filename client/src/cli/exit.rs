//! The ways in which a command ends, and their exit codes.

use cavvy::Error;
use cavvy::v1::{Done, StopReason};

/// The code of a process that SIGPIPE ends.
pub const BROKEN_PIPE: i32 = 141;
/// The reason of a refusal that the command line makes by itself.
pub const INVALID: &str = "INVALID_REQUEST";

/// The code of `policy check`. A sample that is neither allowed nor asked about counts as denied.
pub fn of_policy_action(action: &str) -> i32 {
    match action {
        "" | "allow" => 0,
        "ask" => 3,
        _ => 1,
    }
}

/// Why a command did not succeed.
#[derive(Debug, PartialEq)]
pub enum Failure {
    /// Nothing was started.
    Refused(ErrorReport),
    /// Something was started, or may have been.
    Failed(ErrorReport),
    /// A signal says to leave at once.
    Signalled(Signal),
    /// The output cannot be written. `Terminal::finish` returns the cause.
    Unwritable,
}

/// A signal that asks this process to end.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Signal {
    Interrupt,
    Terminate,
    /// SIGHUP, or a terminal that has closed without one.
    Hangup,
}

/// An error as it is printed: a reason such as `MISSING_KEY` for programs, and a message.
#[derive(Debug, PartialEq)]
pub struct ErrorReport {
    pub reason: String,
    pub message: String,
}

impl Failure {
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::Refused(ErrorReport { reason: INVALID.into(), message: message.into() })
    }

    /// An error of the command line's own, after something was started.
    pub fn failed(reason: &str, message: String) -> Self {
        Self::Failed(ErrorReport { reason: reason.into(), message })
    }

    /// An error after the daemon had accepted the request.
    pub fn after_start(error: Error) -> Self {
        Self::Failed(ErrorReport::of(&error))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Disconnected(_) | Error::Protocol(_) | Error::Stop(_) | Error::Folder(_) => {
                Self::after_start(error)
            }
            _ => Self::Refused(ErrorReport::of(&error)),
        }
    }
}

impl ErrorReport {
    fn of(error: &Error) -> Self {
        let reason = match error {
            Error::Refused(refusal) => &refusal.word,
            Error::NoDaemon { .. } | Error::Unreachable { .. } | Error::NoServer { .. } => {
                "DAEMON_UNAVAILABLE"
            }
            Error::Tls { .. } => "TLS_FAILED",
            Error::ForeignServer { .. } => "FOREIGN_SERVER",
            Error::Start(_) => "DAEMON_START_FAILED",
            Error::Stop(_) => "DAEMON_STOP_FAILED",
            Error::Disconnected(_) => "CONNECTION_LOST",
            Error::NotAHub => "NOT_A_HUB",
            Error::Folder(_) => "STORAGE_FAILED",
            Error::Invalid(_) | Error::Read(_) => INVALID,
            _ => "UNEXPECTED_ANSWER",
        };
        Self { reason: reason.to_owned(), message: error.to_string() }
    }
}

/// Which set of exit codes applies.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ExitCodes {
    Usual,
    /// The low codes belong to the command that `exec` runs.
    Exec,
}

impl ExitCodes {
    pub fn refused(self) -> i32 {
        match self {
            Self::Usual => 2,
            Self::Exec => self.failed(),
        }
    }

    pub fn failed(self) -> i32 {
        match self {
            Self::Usual => 1,
            Self::Exec => 125,
        }
    }

    pub fn signalled(self, signal: Signal) -> i32 {
        match (signal, self) {
            (Signal::Hangup, _) => 129,
            (Signal::Interrupt, _) => 130,
            (Signal::Terminate, Self::Usual) => 1,
            (Signal::Terminate, Self::Exec) => 143,
        }
    }

    pub fn of_failure(self, failure: &Failure) -> i32 {
        match failure {
            Failure::Refused(_) => self.refused(),
            Failure::Failed(_) | Failure::Unwritable => self.failed(),
            Failure::Signalled(signal) => self.signalled(*signal),
        }
    }

    pub fn of_done(self, done: &Done) -> i32 {
        match (self, done.stop_reason(), done.exit_code) {
            (Self::Usual, StopReason::Done, _) => 0,
            (Self::Exec, StopReason::Done, Some(code @ 0..=255)) => code,
            (Self::Exec, StopReason::Timeout, _) => 124,
            _ => self.failed(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_turns_end_gives_the_documented_codes() {
        let check = |stop_reason: i32, exit_code, expected: [i32; 2]| {
            let done = Done { stop_reason, exit_code, ..Default::default() };
            assert_eq!(
                [ExitCodes::Usual, ExitCodes::Exec].map(|codes| codes.of_done(&done)),
                expected
            );
        };
        check(StopReason::Done.into(), Some(0), [0, 0]);
        check(StopReason::Done.into(), Some(137), [0, 137]);
        check(StopReason::Done.into(), None, [0, 125]);
        check(StopReason::Done.into(), Some(256), [0, 125]);
        check(StopReason::Timeout.into(), Some(137), [1, 124]);
        check(StopReason::Interrupted.into(), Some(0), [1, 125]);
        check(StopReason::RuntimeError.into(), None, [1, 125]);
        check(99, Some(0), [1, 125]);
    }

    #[test]
    fn only_a_request_that_started_nothing_exits_with_2() {
        let codes = |error: Error| {
            let failure = error.into();
            [ExitCodes::Usual, ExitCodes::Exec].map(|codes| codes.of_failure(&failure))
        };
        assert_eq!(codes(Error::Start("bad configuration".into())), [2, 125]);
        assert_eq!(codes(Error::Disconnected("reset".into())), [1, 125]);
    }
}
