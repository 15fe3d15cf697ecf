//! `CheckPolicy`: validates policy files, and evaluates them on a sample.

use cavvy_policy::{Action, Call, Context, FileChange, Origin, Policies, Subject};
use cavvy_proto::v1::{self, Phase};
use serde_json::{Value, json};

use crate::harness::ToolMapper;
use crate::request::{Reason, Refusal};

/// It may compute for a while.
pub fn check(request: v1::CheckPolicyRequest) -> Result<v1::CheckPolicyResponse, Refusal> {
    let mut policies = Policies::default();
    for file in &request.files {
        let loaded = policies.load(Origin::Session, &file.name, &file.text);
        loaded.map_err(|error| Refusal::new(Reason::InvalidPolicy, error))?;
    }
    let valid = v1::CheckPolicyResponse { policies: policies.names(), ..Default::default() };
    let Some(sample) = request.sample else { return Ok(valid) };
    let context = Context {
        labels: sample.labels.clone().into_iter().collect(),
        workdir: sample.workdir.clone().into(),
        turn: 1,
        turn_cost: Some(sample.cost),
        session_cost: Some(sample.cost),
        ..Context::default()
    };
    let decision = policies.evaluate(&subject(sample)?, &context);
    let (action, (names, reasons)): (_, (Vec<_>, Vec<_>)) = match decision.action {
        Action::Allow => ("allow", Default::default()),
        Action::Deny { policy, reason } => ("deny", (vec![policy], vec![reason])),
        Action::Ask(asks) => ("ask", asks.into_iter().map(|ask| (ask.policy, ask.reason)).unzip()),
    };
    Ok(v1::CheckPolicyResponse {
        action: action.into(),
        policy: names.join(", "),
        reason: reasons.join("\n"),
        set_labels: decision.labels.into_iter().collect(),
        ..valid
    })
}

fn subject(sample: v1::PolicySample) -> Result<Subject, Refusal> {
    let phase = sample.phase();
    let v1::PolicySample { tool, text, workdir, .. } = sample;
    let tool_mapper = ToolMapper { cwd: workdir.into(), ..ToolMapper::default() };
    Ok(match phase {
        Phase::Unspecified => return Err(Refusal::invalid("the sample has no phase; give it one")),
        Phase::ToolCall | Phase::ToolResult if tool.is_empty() => {
            return Err(Refusal::invalid("the sample names no tool; name one, such as `bash`"));
        }
        Phase::Input => Subject::Input(text),
        Phase::Output => Subject::Output(text),
        Phase::ToolCall => Subject::ToolCall(call(tool, &text, &tool_mapper)?),
        Phase::ToolResult => {
            Subject::ToolResult { call: call(tool, "", &tool_mapper)?, output: text }
        }
        Phase::Files => {
            let change = |path: &str| FileChange {
                path: tool_mapper.relative(path),
                kind: "modified".into(),
            };
            Subject::Files(text.lines().filter(|path| !path.is_empty()).map(change).collect())
        }
        Phase::Network => {
            let address =
                text.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
            let (host, port) = address.unwrap_or((&text, 443));
            Subject::Network { host: host.into(), port }
        }
    })
}

fn call(tool: String, text: &str, tool_mapper: &ToolMapper) -> Result<Call, Refusal> {
    let input = match text {
        _ if tool == "bash" => json!({ "command": text }),
        "" => json!({}),
        _ if text.trim_start().starts_with('{') => serde_json::from_str(text).map_err(|error| {
            Refusal::invalid(format!("the sample is not JSON: {error}; give an object or a path"))
        })?,
        path => json!({ "path": path }),
    };
    let path = input.get("path").and_then(Value::as_str);
    let paths = Vec::from_iter(path.map(|path| tool_mapper.relative(path)));
    Ok(Call { names: vec![tool], input, paths, ..Call::default() })
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: &str = "
        [[policy]]
        name = 'push'
        on = ['tool_call']
        runs = ['git', 'push']
        action = 'ask'
        set_labels = { pushed = '1' }

        [[policy]]
        name = 'keys'
        on = ['tool_call', 'files']
        paths = ['*.pem']
        when = 'turn.cost > 1'
        action = 'deny'
    ";

    fn request(text: &str, sample: Option<v1::PolicySample>) -> v1::CheckPolicyRequest {
        let files = vec![v1::PolicyFile { name: "p.toml".into(), text: text.into() }];
        v1::CheckPolicyRequest { files, sample }
    }

    fn judge(phase: Phase, tool: &str, text: &str) -> Result<String, Reason> {
        let (phase, tool, text) = (phase.into(), tool.into(), text.into());
        let sample = v1::PolicySample { phase, tool, text, cost: 2.0, ..Default::default() };
        let reply = check(request(FILE, Some(sample))).map_err(|refusal| refusal.reason)?;
        Ok(format!("{} {} {:?}", reply.action, reply.policy, reply.set_labels))
    }

    #[test]
    fn judges_each_form_of_sample() {
        for (phase, tool, text, expected) in [
            (Phase::ToolCall, "bash", "{ git push; }", Ok(r#"ask push {"pushed": "1"}"#)),
            (Phase::ToolCall, "read", "a.pem", Ok("deny keys {}")),
            (Phase::ToolCall, "read", r#"{"path": "a.pem"}"#, Ok("deny keys {}")),
            (Phase::Files, "", "a\nb/c.pem\n", Ok("deny keys {}")),
            (Phase::ToolResult, "read", "a.pem", Ok("allow  {}")),
            (Phase::ToolCall, "read", "{", Err(Reason::InvalidRequest)),
            (Phase::ToolCall, "", "ls", Err(Reason::InvalidRequest)),
            (Phase::Unspecified, "", "", Err(Reason::InvalidRequest)),
        ] {
            assert_eq!(judge(phase, tool, text), expected.map(String::from), "{text}");
        }
    }

    #[test]
    fn lists_a_valid_file_and_refuses_a_wrong_one() {
        let policies = vec!["push".into(), "keys".into()];
        let listed = v1::CheckPolicyResponse { policies, ..Default::default() };
        assert_eq!(check(request(FILE, None)), Ok(listed));
        let message = "p.toml:5: unknown key \"run\"; did you mean \"runs\"?";
        let refusal = check(request(&FILE.replace("runs", "run"), None));
        assert_eq!(refusal, Err(Refusal::new(Reason::InvalidPolicy, message)));
    }
}
