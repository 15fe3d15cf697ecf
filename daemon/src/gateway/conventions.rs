//! The headers and keys that one runtime uses in its requests to the gateway.

use hyper::HeaderMap;
use serde_json::Value;

use super::interceptor::Purpose;

/// What the gateway has to know of one runtime. Header names are in lower case.
#[derive(Debug, Default)]
pub struct RuntimeConventions {
    /// Its own headers that go on to the provider. A final `*` matches any ending.
    pub request_headers: Vec<String>,
    /// The provider's headers that it needs back.
    pub response_headers: Vec<String>,
    /// The header that marks a request for a summary.
    pub compaction_header: Option<String>,
    /// If present, that header is a JSON object, and counts only if this key is `"compaction"`.
    pub compaction_key: Option<String>,
    /// The header that marks a request of one of its own sub-agents.
    pub subagent_header: Option<String>,
    /// Whether it cannot be told to compact, so that a request which does not fit has to be cut.
    pub cannot_compact: bool,
    /// The key in an MCP call's `_meta` that holds the model's id for the call.
    pub call_id_key: Option<String>,
}

impl RuntimeConventions {
    pub(super) fn forwards(&self, header: &str) -> bool {
        self.request_headers.iter().any(|name| {
            name.strip_suffix('*').map_or(name == header, |prefix| header.starts_with(prefix))
        })
    }

    pub(super) fn purpose(&self, headers: &HeaderMap) -> Purpose {
        let get = |name: &Option<String>| headers.get(name.as_ref()?);
        let is_compaction = get(&self.compaction_header).is_some_and(|value| {
            self.compaction_key.as_ref().is_none_or(|key| {
                serde_json::from_slice::<Value>(value.as_bytes())
                    .is_ok_and(|json| json[key] == "compaction")
            })
        });
        if is_compaction {
            Purpose::Compaction
        } else if get(&self.subagent_header).is_some() {
            Purpose::SubAgent
        } else {
            Purpose::Conversation
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_final_star_matches_more_than_one_header() {
        let request_headers = vec!["x-one".into(), "x-all-*".into()];
        let conventions = RuntimeConventions { request_headers, ..Default::default() };
        let forwarded =
            ["x-one", "x-one-more", "x-all-a", "x-al"].map(|name| conventions.forwards(name));
        assert_eq!(forwarded, [true, false, true, false]);
    }

    #[test]
    fn a_requests_purpose_is_read_from_the_runtimes_own_headers() {
        let (summary, turn) = (r#"{"kind":"compaction"}"#, r#"{"kind":"turn"}"#);
        for (key, headers, expected) in [
            (None, vec![("x-other", summary)], Purpose::Conversation),
            (None, vec![("x-summary", "1"), ("x-child", "1")], Purpose::Compaction),
            (Some("kind"), vec![("x-summary", summary)], Purpose::Compaction),
            (Some("kind"), vec![("x-summary", "{")], Purpose::Conversation),
            (Some("kind"), vec![("x-summary", turn), ("x-child", "1")], Purpose::SubAgent),
        ] {
            let conventions = RuntimeConventions {
                compaction_header: Some("x-summary".into()),
                compaction_key: key.map(String::from),
                subagent_header: Some("x-child".into()),
                ..Default::default()
            };
            let map =
                headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()));
            assert_eq!(conventions.purpose(&map.collect()), expected, "{headers:?}");
        }
    }
}
