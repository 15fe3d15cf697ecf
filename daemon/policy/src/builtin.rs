//! The policies behind `--permissions` and `--allow-host ask`.

use crate::rule::{DEFAULT_TIMEOUT, Facts};
use crate::subject::address;
use crate::{Always, Ask, Call, Phase, Subject};

const READING: &[&str] = &["read", "glob", "grep"];
const WRITING: &[&str] = &["write", "edit"];

/// A policy that a command-line option turns on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Builtin {
    /// `--permissions ask`: every tool but the reading ones is asked about.
    Ask,
    /// `--permissions edit`: file tools run, and the others are asked about.
    Edit,
    /// `--allow-host ask`: a host that is not allowed is asked about.
    Network,
}

impl Builtin {
    /// A file's policy cannot have a colon in its name, so none can pass for one of these.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ask => "permissions:ask",
            Self::Edit => "permissions:edit",
            Self::Network => "allow-host:ask",
        }
    }

    pub(crate) fn phase(self) -> Phase {
        match self {
            Self::Ask | Self::Edit => Phase::ToolCall,
            Self::Network => Phase::Network,
        }
    }

    pub(crate) fn ask(self, facts: &Facts) -> Option<Ask> {
        let (reason, always) = match (self, facts.subject) {
            (Self::Network, Subject::Network { host, port }) => {
                let address = address(&host.to_ascii_lowercase(), *port);
                let always = Always {
                    grants: vec![format!("builtin:host:{address}")],
                    covers: format!("connections to {address}"),
                };
                (format!("{address} is not among the allowed hosts."), Some(always))
            }
            (Self::Ask | Self::Edit, Subject::ToolCall(call)) if !self.passes(call) => {
                let reason = match facts.subject.tool() {
                    Some("bash") if call.typed => "Typing into a program needs approval.".into(),
                    Some("bash") => "Running a command needs approval.".into(),
                    Some(tool) => format!("The tool `{tool}` needs approval."),
                    None => "This tool needs approval.".into(),
                };
                (reason, always(call, facts))
            }
            _ => return None,
        };
        let (policy, timeout) = (self.name().into(), DEFAULT_TIMEOUT);
        Some(Ask { policy, reason, timeout, always, only_reads_with: None })
    }

    fn passes(self, call: &Call) -> bool {
        let free = |name: &String| {
            READING.contains(&name.as_str())
                || self == Self::Edit && WRITING.contains(&name.as_str())
        };
        call.inert || !call.names.is_empty() && call.names.iter().all(free)
    }
}

fn always(call: &Call, facts: &Facts) -> Option<Always> {
    if call.typed || call.names.is_empty() {
        return None;
    }
    if call.is("bash") {
        return facts.line()?.always(call.command()?);
    }
    Some(Always {
        grants: call.names.iter().map(|name| format!("builtin:tool:{name}")).collect(),
        covers: format!("every call of `{}`", call.names.join("` and `")),
    })
}
