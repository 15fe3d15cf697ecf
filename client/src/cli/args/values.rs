//! Parses the values of options.

use std::time::{Duration, SystemTime};

use cavvy::v1::Phase;

pub fn duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration.is_zero() => {
            Err("it must be more than 0; `--reset timeout` drops the limit".into())
        }
        Ok(duration) => Ok(duration),
        Err(error) => Err(format!("{error}; write it as 30s, 10m or 1h30m")),
    }
}

/// A time in the past: so long ago, the start of a day in UTC, or RFC 3339.
pub fn past_time(text: &str) -> Result<SystemTime, &'static str> {
    let time = match humantime::parse_duration(text) {
        Ok(ago) => Some(SystemTime::now().checked_sub(ago).unwrap_or(SystemTime::UNIX_EPOCH)),
        Err(_) if !text.is_ascii() => None,
        Err(_) => text.parse::<prost_types::Timestamp>().ok().and_then(|it| it.try_into().ok()),
    };
    let time = time.map(|time| time.max(SystemTime::UNIX_EPOCH));
    time.ok_or("write it as 7d, 12h, 2026-01-31 or 2026-01-31T08:00:00+01:00")
}

pub fn dollars(text: &str) -> Result<f64, &'static str> {
    let amount = text.parse().ok().filter(|amount: &f64| amount.is_finite() && *amount >= 0.0);
    amount.ok_or("write an amount of US dollars, such as 0.50")
}

pub fn pair(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or("write it as NAME=VALUE")
}

pub fn phase(text: &str) -> Result<(Phase, String), &'static str> {
    let (name, tool) = text.split_once(':').unwrap_or((text, ""));
    let name = format!("PHASE_{}", name.replace('-', "_").to_ascii_uppercase());
    match (Phase::from_str_name(&name), tool) {
        (None | Some(Phase::Unspecified), _) => {
            Err("the phases are input, tool_call, tool_result, output, files and network")
        }
        (Some(Phase::ToolCall | Phase::ToolResult), "") => {
            Err("name the tool too, as in tool_call:bash")
        }
        (Some(phase @ (Phase::ToolCall | Phase::ToolResult)), _) | (Some(phase), "") => {
            Ok((phase, tool.into()))
        }
        (Some(_), _) => Err("only tool_call and tool_result take a tool's name"),
    }
}

/// The API's name for a setting, which may be given by the name of its option.
pub fn setting(text: &str) -> Result<String, std::convert::Infallible> {
    Ok(match text.replace('-', "_").as_str() {
        "disable_tool" => "disable_tools".into(),
        "provider_tool" => "provider_tools".into(),
        "option" => "native_options".into(),
        "policy" => "policies".into(),
        "tool" | "agent" | "secret" => format!("{text}s"),
        "mount" => "mounts".into(),
        "allow_host" => "allow_hosts".into(),
        name => name.into(),
    })
}
