//! The words for the API's enums and events, in JSON and for people.

use std::time::SystemTime;

use prost_types::Timestamp;

use crate::text::is_unsafe;
use crate::v1::event::Kind;
use crate::v1::{
    Action, Activity, ChangeKind, OutputStream, Permissions, Phase, RunnerState, SessionState,
    StopReason, UserSource, Verdict,
};

/// How many characters of a session's title a summary has.
const TITLE_LIMIT: usize = 80;

/// The word for an enum of the API: its value's name in lower case, without the prefix.
macro_rules! word {
    ($name:ident, $enum:ty, $prefix:literal) => {
        pub fn $name(value: i32) -> Option<String> {
            let name = <$enum>::try_from(value).map_or("unknown", |known| known.as_str_name());
            (value != 0).then(|| crate::word(name, $prefix))
        }
    };
}

word!(action, Action, "ACTION_");
word!(change_kind, ChangeKind, "CHANGE_KIND_");
word!(phase, Phase, "PHASE_");
word!(verdict, Verdict, "VERDICT_");
word!(output_stream, OutputStream, "OUTPUT_STREAM_");
word!(runner_state, RunnerState, "RUNNER_STATE_");
word!(session_state, SessionState, "SESSION_STATE_");
word!(stop_reason, StopReason, "STOP_REASON_");
word!(user_source, UserSource, "USER_SOURCE_");

pub fn permissions(value: i32) -> Option<String> {
    let name = Permissions::try_from(value).map_or("unknown", |known| known.as_str_name());
    (value != 0).then(|| crate::word(name, "PERMISSIONS_").replace('_', "-"))
}

/// A time that RFC 3339 can spell, which ends with the year 9999.
pub fn time(timestamp: Option<Timestamp>) -> Option<SystemTime> {
    let timestamp = timestamp.filter(|time| (0..253_402_300_797).contains(&time.seconds))?;
    SystemTime::try_from(timestamp).ok().filter(|time| *time >= SystemTime::UNIX_EPOCH)
}

/// One line that says what has happened. Of an agent's own text it has only a tool's name.
pub fn summary(activity: &Activity) -> String {
    let Some(event) = &activity.event else { return String::new() };
    let turn = event.turn;
    let what = match &event.kind {
        Some(Kind::Started(started)) => match started.action() {
            Action::Run | Action::Unspecified => format!("started turn {turn}"),
            _ => format!("started turn {turn} ({})", action(started.action).unwrap_or_default()),
        },
        Some(Kind::Approval(ask)) => {
            let held = if ask.tool.is_empty() { phase(ask.phase) } else { Some(ask.tool.clone()) };
            format!("needs approval {} for {}", ask.id, held.unwrap_or_default())
        }
        Some(Kind::ApprovalResolved(end)) => {
            let verdict = verdict(end.verdict).unwrap_or_default();
            format!("had approval {} {verdict} by {}", end.id, end.by)
        }
        Some(Kind::Done(done)) => match done.exit_code {
            Some(code) if done.stop_reason() == StopReason::Done => {
                format!("ended turn {turn} with exit code {code}")
            }
            _ => format!(
                "ended turn {turn} as {}",
                stop_reason(done.stop_reason).unwrap_or_default()
            ),
        },
        _ => "had an event of a later release".into(),
    };
    let mut title = activity.title.chars();
    let head: String = title.by_ref().take(TITLE_LIMIT).collect();
    let (colon, rest) = (if head.is_empty() { "" } else { ": " }, title.next().map_or("", |_| "…"));
    format!("Session {} {what}{colon}{head}{rest}", event.session).replace(is_unsafe, " ")
}
