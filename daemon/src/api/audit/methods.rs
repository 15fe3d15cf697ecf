//! What the audit trail says of each method. Only the fields that are named here can get into it.

use cavvy_proto::v1::{self, create_session_request, resume_request};
use cavvy_proto::word;
use prost::Message;

use crate::audit::{Entry, Kind};

/// How calls of one method are recorded.
#[derive(Clone, Copy)]
pub struct Method {
    /// Absent if only its refusals are recorded.
    pub kind: Option<Kind>,
    pub action: &'static str,
    pub reads_request: bool,
    /// Adds what the first message of the request says.
    pub request: fn(Entry, &[u8]) -> Entry,
    /// The sessions in the first message of the answer, each of which gets a record.
    pub answer: Option<SessionsInAnswer>,
}

type SessionsInAnswer = fn(&[u8]) -> Vec<String>;

const UNRECORDED: Method = Method {
    kind: None,
    action: "",
    reads_request: false,
    request: |entry, _| entry,
    answer: None,
};

fn decode<T: Message + Default>(bytes: &[u8]) -> T {
    T::decode(bytes).unwrap_or_default()
}

/// A method's kind and action, its request and what that adds, and perhaps its answer's sessions.
macro_rules! method {
    ($kind:expr, $action:literal, $type:ident, |$entry:ident, $request:pat_param| $details:expr) => {
        Method {
            kind: $kind,
            action: $action,
            reads_request: true,
            request: |$entry, bytes| {
                let $request = decode::<v1::$type>(bytes);
                $details
            },
            answer: None,
        }
    };
    ($kind:expr, $action:literal, $type:ident, |$entry:ident, $request:pat_param| $details:expr,
     $answer_type:ident, |$answer:ident| $sessions:expr) => {
        Method {
            answer: Some(|bytes| {
                let $answer = decode::<v1::$answer_type>(bytes);
                $sessions
            }),
            ..method!($kind, $action, $type, |$entry, $request| $details)
        }
    };
}

const ACTION: Option<Kind> = Some(Kind::Action);
const READ: Option<Kind> = Some(Kind::Read);

pub fn at(path: &str) -> Method {
    let method = path.strip_prefix("/cavvy.v1.").unwrap_or_default();
    let name = method.strip_prefix("Cavvy/").unwrap_or(method);
    turns(name).or_else(|| sessions(name)).or_else(|| administration(name)).unwrap_or(UNRECORDED)
}

#[rustfmt::skip]
fn turns(name: &str) -> Option<Method> {
    Some(match name {
        "Run" => method!(ACTION, "run", RunRequest, |entry, it| settings(entry, it.options)),
        "RunAttempts" => method!(ACTION, "run", RunAttemptsRequest,
            |entry, it| settings(entry, it.run.and_then(|run| run.options)).with("attempts", it.count),
            RunAttemptsResponse, |it| it.attempts.into_iter().map(|attempt| attempt.session).collect()),
        "Resume" => method!(ACTION, "resume", ResumeRequest, |entry, it| match it.source {
            Some(resume_request::Source::Session(session) | resume_request::Source::Handle(v1::Handle { session, .. })) =>
                settings(entry.session(&session), it.options),
            None => entry,
        }),
        "SendTurn" => method!(ACTION, "send", SendTurnRequest, |entry, it| settings(entry.session(&it.session), it.options),
            SendTurnResponse, |it| vec![it.session]),
        "CreateSession" => method!(ACTION, "open", CreateSessionRequest, |entry, it| match it.source {
            Some(create_session_request::Source::Session(session)) => settings(entry.session(&session), it.options),
            _ => settings(entry, it.options),
        }, Session, |it| vec![it.id]),
        "Exec" => method!(ACTION, "exec", ExecRequest, |entry, it| match it.kind {
            Some(v1::exec_request::Kind::Start(start)) => settings(entry.session(&start.session), start.options),
            _ => entry,
        }),
        "OpenInterface" => method!(ACTION, "interface", InterfaceRequest, |entry, it| match it.kind {
            Some(v1::interface_request::Kind::Start(start)) => settings(entry.session(&start.session), start.options),
            _ => entry,
        }, InterfaceResponse, |it| match it.kind {
            Some(v1::interface_response::Kind::Session(session)) => vec![session.id],
            _ => vec![String::new()],
        }),
        "Compact" => method!(ACTION, "compact", CompactRequest, |entry, it| entry.session(&it.session)),
        "Say" => method!(ACTION, "say", SayRequest, |entry, it| entry.session(&it.session)),
        "Cancel" => method!(ACTION, "cancel", CancelRequest, |entry, it| number(entry.session(&it.session), "turn", it.turn)),
        "AnswerApproval" => method!(ACTION, "answer", AnswerApprovalRequest,
            |entry, it| id(entry, "approval", &it.id).with("verdict", word(it.verdict().as_str_name(), "VERDICT_")),
            AnswerApprovalResponse, |it| vec![it.session]),
        "Reply" => method!(ACTION, "reply", ReplyRequest, |entry, it| id(entry, "request", &it.id)),
        "Undo" => method!(ACTION, "undo", UndoRequest,
            |entry, it| number(entry.session(&it.session), "undone", it.turn).flag("force", it.force)),
        "Rewind" => method!(ACTION, "rewind", RewindRequest,
            |entry, it| entry.session(&it.session).with("to", it.to).flag("force", it.force).flag("files_only", it.files_only)),
        "Apply" => method!(ACTION, "apply", ApplyRequest, |entry, it| entry.session(&it.session).flag("force", it.force)),
        "Fleet/MarkApplied" => method!(ACTION, "apply", MarkAppliedRequest, |entry, it| id(entry.session(&it.session), "tree", &it.tree)),
        "Discard" => method!(ACTION, "discard", DiscardRequest, |entry, it| entry.session(&it.session)),
        "Rebase" => method!(ACTION, "rebase", RebaseRequest, |entry, it| entry.session(&it.session)),
        _ => return None,
    })
}

#[rustfmt::skip]
fn sessions(name: &str) -> Option<Method> {
    Some(match name {
        "CloseSession" => method!(ACTION, "close", CloseSessionRequest, |entry, it| entry.session(&it.session)),
        "DetachSession" => method!(ACTION, "detach", DetachSessionRequest, |entry, it| entry.session(&it.session)),
        "DeleteSession" => method!(ACTION, "remove", DeleteSessionRequest, |entry, it| entry.session(&it.session).flag("force", it.force)),
        "ExportSession" => method!(ACTION, "export", ExportSessionRequest, |entry, it| entry.session(&it.session)),
        "ImportSession" => method!(ACTION, "import", ImportSessionRequest, |entry, it| match it.kind {
            Some(v1::import_session_request::Kind::Start(start)) => entry.with("workdir", start.workdir),
            _ => entry,
        }, Session, |it| vec![it.id]),
        "ReadFile" => method!(ACTION, "cat", ReadFileRequest,
            |entry, it| entry.session(&it.session).with("path", String::from_utf8_lossy(&it.path))),
        "Commit" => method!(ACTION, "commit", CommitRequest, |entry, it| commit(entry, it)),
        "CommitChanges" => method!(ACTION, "commit", CommitChangesRequest, |entry, it| match it.kind {
            Some(v1::commit_changes_request::Kind::Start(start)) =>
                commit(entry, start.request.unwrap_or_default()).with("workdir", start.workdir),
            _ => entry,
        }),
        "Attach" => method!(READ, "attach", AttachRequest, |entry, it| entry.session(&it.session)),
        "FollowAttempts" => method!(READ, "attach", FollowAttemptsRequest,
            |entry, it| entry.session(it.sessions.first().map_or("", |first| first))),
        "Diff" => method!(READ, "diff", DiffRequest, |entry, it| entry.session(&it.session)),
        "ListFiles" => method!(READ, "diff", ListFilesRequest, |entry, it| entry.session(&it.session)),
        "Watch" => method!(READ, "watch", WatchRequest, |entry, it| entry.with("path", it.paths.first().unwrap_or(&it.path))),
        "Chunks/Get" => method!(READ, "download", ChunkNames, |entry, _| entry),
        "GetSession" => method!(None, "", GetSessionRequest, |entry, it| entry.session(&it.session)),
        _ => return None,
    })
}

#[rustfmt::skip]
fn administration(name: &str) -> Option<Method> {
    Some(match name {
        "CreateToken" => method!(ACTION, "token_create", CreateTokenRequest, |entry, it| {
            let role = Some(it.role()).filter(|role| *role != v1::TokenRole::Unspecified);
            let role = role.map(|role| word(role.as_str_name(), "TOKEN_ROLE_"));
            entry.with("name", it.name).with("role", role.unwrap_or_default()).flag("renew", it.renew)
                .with("daily_budget", it.daily_budget.map(|it| it.to_string()).unwrap_or_default())
        }),
        "SetTokenBudget" => method!(ACTION, "token_budget", SetTokenBudgetRequest,
            |entry, it| entry.with("name", it.name).with("daily_budget", it.daily_budget.map_or("none".into(), |it| it.to_string()))),
        "RevokeToken" => method!(ACTION, "token_revoke", RevokeTokenRequest, |entry, it| entry.with("name", it.name)),
        "CreateLogin" => method!(READ, "login_link", CreateLoginRequest, |entry, _| entry),
        "EndLogins" => method!(READ, "logout", EndLoginsRequest, |entry, it| entry.flag("everyone", it.everyone)),
        "Fleet/CreateJoinToken" => method!(ACTION, "token_join", CreateJoinTokenRequest, |entry, _| entry),
        "Fleet/DrainRunner" => method!(ACTION, "runner_drain", DrainRunnerRequest, |entry, it| entry.with("name", it.name).flag("undo", it.undo)),
        "Fleet/RevokeRunner" => method!(ACTION, "runner_revoke", RevokeRunnerRequest, |entry, it| entry.with("name", it.name)),
        "Install" => method!(ACTION, "install", InstallRequest, |entry, it| entry.with("harness", it.harness)),
        "PruneStorage" => method!(ACTION, "prune", PruneStorageRequest, |entry, _| entry),
        "Drain" => method!(ACTION, "drain", DrainRequest, |entry, it| entry.flag("undo", it.undo)),
        "Shutdown" => method!(ACTION, "shutdown", ShutdownRequest, |entry, _| entry),
        _ => return None,
    })
}

/// A repository's URL is left out, because it may hold a password.
fn settings(entry: Entry, options: Option<v1::SessionOptions>) -> Entry {
    let options = options.unwrap_or_default();
    let permissions = Some(options.permissions()).filter(|it| *it != v1::Permissions::Unspecified);
    let permissions = permissions.map(|it| word(it.as_str_name(), "PERMISSIONS_"));
    entry
        .with("permissions", permissions.unwrap_or_default())
        .with("workdir", options.workdir)
        .with("harness", options.harness)
        .with("model", options.model)
}

fn commit(entry: Entry, request: v1::CommitRequest) -> Entry {
    let v1::CommitRequest { session, branch, force, push, bundle, .. } = request;
    let entry = entry.session(&session).with("branch", branch);
    entry.flag("force", force).flag("push", push).flag("bundle", bundle)
}

/// 0 stands for none.
fn number(entry: Entry, name: &str, number: u32) -> Entry {
    if number == 0 { entry } else { entry.with(name, number) }
}

/// Text that cannot be an id is left out.
fn id(entry: Entry, name: &str, id: &str) -> Entry {
    let is_id = id.bytes().all(|byte| byte.is_ascii_hexdigit() || byte == b'-');
    entry.with(name, if is_id { id } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_is_recorded_unless_it_only_lists_or_checks() {
        let files = prost_types::FileDescriptorSet::decode(cavvy_proto::DESCRIPTORS).unwrap().file;
        for service in files.iter().flat_map(|file| &file.service) {
            for name in service.method.iter().map(prost_types::MethodDescriptorProto::name) {
                let is_exempt = ["List", "Get"].iter().any(|verb| name.starts_with(verb))
                    || ["Preview", "CheckPolicy", "Doctor", "FollowActivity", "Missing", "Put"]
                        .contains(&name);
                let method = at(&format!("/cavvy.v1.{}/{name}", service.name()));
                assert!(method.kind.is_some() || is_exempt, "decide what is recorded of {name}");
            }
        }
    }
}
