//! A [`Handle`] as JSON, the form in which it is stored and passed between programs.

use serde::{Deserialize, Serialize};

use crate::Error;
use crate::v1::Handle;

// Unknown fields are ignored, so that the daemon judges a newer handle by its version.
#[derive(Serialize, Deserialize, Default)]
#[serde(default)]
struct Stored {
    version: u32,
    harness: Option<String>,
    session: Option<String>,
    native_session_id: Option<String>,
    workdir: Option<String>,
    model: Option<String>,
}

/// Writes a handle as one line of JSON, without a line end. It holds no credentials.
pub fn to_json(handle: &Handle) -> String {
    let Handle { version, harness, session, native_session_id, workdir, model } = handle.clone();
    let stored = Stored {
        version: version.max(1),
        harness: Some(harness),
        session: Some(session),
        native_session_id: Some(native_session_id),
        workdir: Some(workdir),
        model: Some(model),
    };
    serde_json::to_string(&stored).expect("strings and a number can be serialised")
}

/// Reads a handle. It must have a `session` or a `native_session_id`.
pub fn from_json(json: &str) -> Result<Handle, Error> {
    let invalid = |cause: String| {
        Error::Invalid(format!("not a handle: {cause}; `cavvy detach SESSION` prints one"))
    };
    let stored: Stored = serde_json::from_str(json).map_err(|error| invalid(error.to_string()))?;
    let handle = Handle {
        version: stored.version,
        harness: stored.harness.unwrap_or_default(),
        session: stored.session.unwrap_or_default(),
        native_session_id: stored.native_session_id.unwrap_or_default(),
        workdir: stored.workdir.unwrap_or_default(),
        model: stored.model.unwrap_or_default(),
    };
    if handle.session.is_empty() && handle.native_session_id.is_empty() {
        return Err(invalid("it has neither `session` nor `native_session_id`".into()));
    }
    Ok(handle)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_survives_json() {
        let json = r#"{"version":1,"harness":"codex","session":"ab12","native_session_id":"n","workdir":"/w","model":"p/m"}"#;
        assert_eq!(to_json(&from_json(json).unwrap()), json);
    }

    #[test]
    fn a_newer_handle_keeps_its_version_for_the_daemon_to_judge() {
        let handle = from_json(r#"{"version":7,"session":null,"native_session_id":"n","new":[]}"#);
        let expected = Handle { version: 7, native_session_id: "n".into(), ..Default::default() };
        assert_eq!(handle.unwrap(), expected);
    }

    #[test]
    fn other_json_is_refused() {
        for json in ["", "{}", "[]", "3", r#"{"session":3}"#, r#"{"harness":"codex"}"#] {
            assert!(matches!(from_json(json), Err(Error::Invalid(_))), "{json}");
        }
    }
}
