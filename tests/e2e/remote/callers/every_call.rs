//! Tries every method on one caller's session as a second caller, and then as one who may.

use std::any::Any;
use std::collections::BTreeSet;

use cavvy::v1::{self, Reason, event, exec_request, import_session_request, preview_request};
use cavvy::v1::{create_session_request, resume_request};
use cavvy_tests::block_on;
use cavvy_tests::model::{Item, Reply};
use prost::Message;
use serde_json::json;

use super::Site;
use super::raw::{Connection, methods};

/// What the first caller has made before a row is tried.
#[derive(Debug, Clone, Copy)]
enum Given {
    Nothing,
    /// A finished command that has made a file, and that session's export.
    Command,
    Staged,
    /// A finished turn of an agent, which was sent with the idempotency key of [`run`].
    Agent,
    /// A turn that waits for an approval.
    Asking,
    /// A turn that waits for a host tool's result.
    Calling,
    Upload,
}

/// What the second caller gets.
#[derive(Debug, Clone, Copy)]
enum Gets {
    /// This refusal, in the same words as for something that does not exist.
    NotFound(Reason),
    /// An answer without the session. The privileged caller's has it.
    Unlisted,
    /// As if the first caller had made nothing, and so does the privileged caller. The first
    /// caller's own answer differs.
    Fresh,
    /// `NOT_OWNER`.
    Forbidden,
    /// An answer, since the call concerns no session.
    Served,
    /// The refusal that the privileged caller gets too, since the call looks up no session.
    Refused,
}

/// What requests can name. The ids are empty where the [`Given`] has none.
#[derive(Clone, Default)]
struct Names {
    workdir: String,
    session: String,
    /// That of the approval, of the tool's request, or of the uploaded tree.
    id: String,
    conversation: String,
    export: Vec<u8>,
}

struct Row(&'static str, Given, Gets, fn(Names) -> Vec<Vec<u8>>);

/// The messages of a request. Fields that are not named have their default.
macro_rules! send {
    ($($message:ident { $($field:ident: $value:expr),* }),+) => {
        vec![$({
            #[allow(clippy::needless_update)]
            let message = v1::$message { $($field: $value.into(),)* ..Default::default() };
            message.encode_to_vec()
        }),+]
    };
}

const NO_SESSION: Gets = Gets::NotFound(Reason::SessionNotFound);
const NOT_PENDING: Gets = Gets::NotFound(Reason::NotPending);

/// Those that end the runner and the server come last.
#[rustfmt::skip]
const ROWS: &[Row] = {
    use Gets::*;
    use Given::*;
    &[
    Row("Cavvy/Run", Agent, Fresh, |it| vec![run(&it).encode_to_vec()]),
    Row("Cavvy/Run", Upload, Fresh, |it| send!(RunRequest { prompt: "Go.", options: v1::SessionOptions { upload: it.id.clone(), ..options(&it) } })),
    Row("Cavvy/Resume", Agent, NO_SESSION, |it| send!(ResumeRequest { prompt: "Go.", source: resume_request::Source::Session(it.session) })),
    Row("Cavvy/Resume", Agent, NO_SESSION, |it| send!(ResumeRequest { prompt: "Go.", source: resume_request::Source::Handle(v1::Handle { session: it.session, ..Default::default() }) })),
    Row("Cavvy/RunAttempts", Nothing, Served, |it| send!(RunAttemptsRequest { count: 1u32, run: v1::RunRequest { idempotency_key: String::new(), ..run(&it) } })),
    Row("Cavvy/FollowAttempts", Agent, NO_SESSION, |it| send!(FollowAttemptsRequest { sessions: [it.session] })),
    Row("Cavvy/Compact", Agent, NO_SESSION, |it| send!(CompactRequest { session: it.session })),
    Row("Cavvy/Exec", Command, NO_SESSION, |it| send!(ExecRequest { kind: exec_request::Kind::Start(v1::ExecStart { session: it.session, command: vec!["true".into()], ..Default::default() }) })),
    Row("Cavvy/CreateSession", Agent, NO_SESSION, |it| send!(CreateSessionRequest { source: create_session_request::Source::Session(it.session) })),
    Row("Cavvy/CreateSession", Agent, Unlisted, |it| send!(CreateSessionRequest { source: create_session_request::Source::Handle(by_conversation(it)) })),
    Row("Cavvy/OpenInterface", Agent, NO_SESSION, |it| send!(InterfaceRequest { kind: v1::interface_request::Kind::Start(v1::InterfaceStart { session: it.session, ..Default::default() }) })),
    Row("Cavvy/SendTurn", Agent, NO_SESSION, |it| send!(SendTurnRequest { session: it.session, prompt: "Go." })),
    Row("Cavvy/Attach", Agent, NO_SESSION, |it| send!(AttachRequest { session: it.session, serve: true })),
    Row("Cavvy/Cancel", Asking, NO_SESSION, |it| send!(CancelRequest { session: it.session })),
    Row("Cavvy/CloseSession", Asking, NO_SESSION, |it| send!(CloseSessionRequest { session: it.session })),
    Row("Cavvy/DetachSession", Agent, NO_SESSION, |it| send!(DetachSessionRequest { session: it.session })),
    Row("Cavvy/DeleteSession", Command, NO_SESSION, |it| send!(DeleteSessionRequest { session: it.session, force: true })),
    Row("Cavvy/GetSession", Command, NO_SESSION, |it| send!(GetSessionRequest { session: it.session })),
    Row("Cavvy/ListSessions", Command, Unlisted, |_| send!(ListSessionsRequest {})),
    Row("Cavvy/ListFiles", Command, NO_SESSION, |it| send!(ListFilesRequest { session: it.session, turn: 1u32 })),
    Row("Cavvy/ExportSession", Command, NO_SESSION, |it| send!(ExportSessionRequest { session: it.session })),
    Row("Cavvy/ImportSession", Command, Served, |it| send!(
        ImportSessionRequest { kind: import_session_request::Kind::Start(v1::ImportStart { workdir: it.workdir, ..Default::default() }) },
        ImportSessionRequest { kind: import_session_request::Kind::Data(it.export) }
    )),
    Row("Cavvy/Diff", Command, NO_SESSION, |it| send!(DiffRequest { session: it.session })),
    Row("Cavvy/Undo", Command, NO_SESSION, |it| send!(UndoRequest { session: it.session })),
    Row("Cavvy/Apply", Staged, NO_SESSION, |it| send!(ApplyRequest { session: it.session })),
    Row("Cavvy/Rewind", Command, NO_SESSION, |it| send!(RewindRequest { session: it.session })),
    Row("Cavvy/Rebase", Staged, NO_SESSION, |it| send!(RebaseRequest { session: it.session })),
    Row("Cavvy/Discard", Staged, NO_SESSION, |it| send!(DiscardRequest { session: it.session })),
    Row("Cavvy/Preview", Command, NO_SESSION, |it| send!(PreviewRequest { request: preview_request::Request::Undo(v1::UndoRequest { session: it.session, ..Default::default() }) })),
    Row("Cavvy/Preview", Staged, NO_SESSION, |it| send!(PreviewRequest { request: preview_request::Request::Apply(v1::ApplyRequest { session: it.session, ..Default::default() }) })),
    Row("Cavvy/ReadFile", Command, NO_SESSION, |it| send!(ReadFileRequest { session: it.session, path: b"file".to_vec() })),
    Row("Cavvy/Commit", Command, NO_SESSION, |it| send!(CommitRequest { session: it.session, branch: "new" })),
    Row("Cavvy/CommitChanges", Command, Refused, |it| send!(CommitChangesRequest { kind: v1::commit_changes_request::Kind::Start(v1::CommitChangesStart {
        workdir: it.workdir,
        request: Some(v1::CommitRequest { session: it.session, branch: "new".into(), message: "New".into(), ..Default::default() }),
    }) })),
    Row("Cavvy/Watch", Nothing, Served, |it| send!(WatchRequest { path: it.workdir })),
    Row("Cavvy/ListApprovals", Asking, Unlisted, |_| send!(ListApprovalsRequest {})),
    Row("Cavvy/ListApprovals", Asking, NO_SESSION, |it| send!(ListApprovalsRequest { session: it.session })),
    Row("Cavvy/AnswerApproval", Asking, NOT_PENDING, |it| send!(AnswerApprovalRequest { id: it.id, verdict: v1::Verdict::Approved })),
    // It has only what happens later, so `activity.rs` checks who sees that.
    Row("Cavvy/FollowActivity", Nothing, Served, |_| send!(FollowActivityRequest {})),
    Row("Cavvy/CheckPolicy", Nothing, Served, |_| send!(CheckPolicyRequest {})),
    Row("Cavvy/Reply", Calling, NOT_PENDING, |it| send!(ReplyRequest { id: it.id, text: "result" })),
    Row("Cavvy/Say", Calling, NO_SESSION, |it| send!(SayRequest { session: it.session, text: "Stop." })),
    Row("Cavvy/GetUsage", Agent, Unlisted, |_| send!(GetUsageRequest { by: v1::UsageGroup::Session })),
    Row("Cavvy/GetStorage", Command, Unlisted, |_| send!(GetStorageRequest {})),
    Row("Cavvy/PruneStorage", Nothing, Served, |_| send!(PruneStorageRequest {})),
    Row("Cavvy/Doctor", Nothing, Served, |_| send!(DoctorRequest {})),
    Row("Cavvy/ListHarnesses", Nothing, Served, |_| send!(ListHarnessesRequest {})),
    Row("Cavvy/Install", Nothing, Forbidden, |_| send!(InstallRequest { harness: "builtin" })),
    Row("Cavvy/CreateToken", Nothing, Forbidden, |_| send!(CreateTokenRequest { name: "spare", role: v1::TokenRole::Admin })),
    Row("Cavvy/CreateToken", Nothing, Forbidden, |_| send!(CreateTokenRequest { name: "spare", renew: true })),
    Row("Cavvy/SetTokenBudget", Nothing, Forbidden, |_| send!(SetTokenBudgetRequest { name: "second" })),
    Row("Cavvy/ListTokens", Nothing, Forbidden, |_| send!(ListTokensRequest {})),
    Row("Cavvy/RevokeToken", Nothing, Forbidden, |_| send!(RevokeTokenRequest { name: "spare" })),
    Row("Cavvy/ListAudit", Nothing, Forbidden, |_| send!(ListAuditRequest {})),
    Row("Cavvy/Drain", Nothing, Forbidden, |_| send!(DrainRequest { undo: true })),
    Row("Cavvy/GetListener", Nothing, Forbidden, |_| send!(GetListenerRequest {})),
    Row("Cavvy/GetIdentity", Nothing, Served, |_| send!(GetIdentityRequest {})),
    Row("Cavvy/CreateLogin", Nothing, Served, |_| send!(CreateLoginRequest {})),
    Row("Cavvy/EndLogins", Nothing, Forbidden, |_| send!(EndLoginsRequest { everyone: true })),
    Row("Chunks/Missing", Upload, Fresh, |it| send!(ChunkNames { names: [hash(&it.id)] })),
    Row("Chunks/Get", Upload, NotFound(Reason::ChunkNotFound), |it| send!(ChunkNames { names: [hash(&it.id)] })),
    Row("Chunks/Put", Nothing, Served, |_| send!(ChunkBatch { chunks: [b"bytes".to_vec()] })),
    Row("Fleet/MarkApplied", Upload, NO_SESSION, |it| send!(MarkAppliedRequest { session: it.session, tree: it.id })),
    Row("Fleet/ListRunners", Nothing, Served, |_| send!(ListRunnersRequest {})),
    Row("Fleet/CreateJoinToken", Nothing, Forbidden, |_| send!(CreateJoinTokenRequest {})),
    Row("Fleet/DrainRunner", Nothing, Forbidden, |_| send!(DrainRunnerRequest { name: "a" })),
    Row("Fleet/RevokeRunner", Nothing, Forbidden, |_| send!(RevokeRunnerRequest { name: "a" })),
    Row("Cavvy/Shutdown", Nothing, Forbidden, |_| send!(ShutdownRequest {})),
    ]
};

#[test]
fn every_method_has_a_row() {
    let rows: BTreeSet<_> = ROWS.iter().map(|row| row.0.to_owned()).collect();
    assert_eq!(rows, methods().into_iter().collect());
}

#[derive(Clone, Copy)]
enum Privileged {
    Owner,
    Admin,
}

cases!(a_second_caller_tries_every_method:
    daemon_and_owner(Site::daemon(), Privileged::Owner),
    daemon_and_admin(Site::daemon(), Privileged::Admin),
    hub_and_owner(Site::hub(), Privileged::Owner),
    hub_and_admin(Site::hub(), Privileged::Admin),
);
fn a_second_caller_tries_every_method(site: Site, privileged: Privileged) {
    site.world().model.respond(|request| {
        if request.mentions("Call the tool.") && request.tool_results().is_empty() {
            Reply::of([Item::call("look_up", json!({}))])
        } else {
            Reply::text("Done.")
        }
    });
    let is_hub = matches!(site, Site::Hub(_));
    let (token, remote) =
        (site.token("first"), |token: &str| Connection::Remote(site.client(token)));
    let (first, second) = (remote(&token), remote(&site.token("second")));
    let privileged = match privileged {
        Privileged::Owner => Connection::Socket(site.owner().channel()),
        Privileged::Admin => remote(&site.token("boss --admin")),
    };
    for (number, &Row(method, given, gets, request)) in ROWS.iter().enumerate() {
        if !is_hub && (!method.starts_with("Cavvy/") || matches!(given, Given::Upload)) {
            continue;
        }
        eprintln!("Trying {method}, given {given:?}");
        let (names, _client) = prepare(&site, &token, given, number);
        let call = |who: &Connection, names: &Names| {
            let count = messages_to_read(method);
            let answer = who.call(&format!("/cavvy.v1.{method}"), request(names.clone()), count);
            answer.map_err(|status| {
                let reason = cavvy_proto::status::reason(&status).unwrap_or_default().0;
                (reason, status.message().to_owned())
            })
        };
        let has = |answer: &[u8], part: &[u8]| answer.windows(part.len()).any(|it| it == part);
        let names_session = |answer: Vec<u8>| has(&answer, names.session.as_bytes());
        let (theirs, twin) = (call(&second, &names), || call(&privileged, &names));
        match (gets, method, given) {
            (Gets::NotFound(reason), ..) => {
                let absent =
                    Names { session: other(&names.session), id: other(&names.id), ..names.clone() };
                let (_, words) = call(&second, &absent).unwrap_err();
                let words = words.replace(&absent.id, &names.id);
                assert_eq!(theirs, Err((reason, words.replace(&absent.session, &names.session))));
                // The built-in agent has no interface, and the workdir no repository.
                let refusal = match method {
                    "Cavvy/OpenInterface" => Some(Reason::CapabilityUnsupported),
                    "Cavvy/Commit" => Some(Reason::WorkdirRefused),
                    _ => None,
                };
                assert_eq!(twin().err().map(|(reason, _)| reason), refusal);
            }
            // A hub lists no single sessions here.
            (Gets::Unlisted, "Cavvy/GetStorage", _) if is_hub => {
                let count =
                    |answer: Vec<u8>| v1::Storage::decode(&answer[..]).unwrap().session_count;
                let listed = listed_by(&second);
                assert_eq!(count(theirs.unwrap()), listed);
                assert!(count(twin().unwrap()) > listed);
            }
            // A daemon opens a new session for a conversation that it does not find.
            (Gets::Unlisted, "Cavvy/CreateSession", _) if is_hub => {
                assert_eq!(theirs.unwrap_err().0, Reason::SessionNotFound);
                assert!(names_session(twin().unwrap()));
            }
            (Gets::Unlisted, ..) => {
                let own = theirs.unwrap();
                assert!(!names_session(own.clone()));
                if method == "Cavvy/CreateSession" {
                    // It is now the latest with that conversation.
                    let session = v1::Session::decode(&own[..]).unwrap().id;
                    let remove = send!(DeleteSessionRequest { session: session });
                    second.call("/cavvy.v1.Cavvy/DeleteSession", remove, 1).unwrap();
                }
                assert!(names_session(twin().unwrap()));
            }
            (Gets::Fresh, "Chunks/Missing", _) => {
                let answers = [theirs, twin(), call(&first, &names)];
                assert_eq!(
                    answers.map(|it| has(&it.unwrap(), &hash(&names.id))),
                    [true, true, false]
                );
            }
            (Gets::Fresh, _, Given::Upload) => {
                assert_eq!(
                    [theirs, twin()].map(|it| it.unwrap_err().0),
                    [Reason::ChunkNotFound; 2]
                );
                call(&first, &names).unwrap();
            }
            (Gets::Fresh, ..) => {
                let answers = [theirs, twin(), call(&first, &names)];
                assert_eq!(answers.map(|it| names_session(it.unwrap())), [false, false, true]);
            }
            (Gets::Forbidden, ..) => {
                assert_eq!(theirs.unwrap_err().0, Reason::NotOwner);
                // A hub installs nothing for anyone.
                let refusal =
                    (is_hub && method == "Cavvy/Install").then_some(Reason::InvalidRequest);
                assert_eq!(twin().err().map(|it| it.0), refusal);
            }
            (Gets::Refused, ..) => assert_eq!(theirs.unwrap_err(), twin().unwrap_err()),
            (Gets::Served, ..) => drop((theirs.unwrap(), twin().unwrap())),
        }
        if !names.session.is_empty() && method != "Cavvy/DeleteSession" {
            site.json(&token, &format!("rm --force {}", names.session));
        }
    }
}

/// Some streams never end.
fn messages_to_read(method: &str) -> usize {
    match method {
        "Cavvy/FollowActivity" => 0,
        "Cavvy/Watch" => 1,
        _ => usize::MAX,
    }
}

/// How many sessions a caller lists.
fn listed_by(who: &Connection) -> u64 {
    let page = who.call("/cavvy.v1.Cavvy/ListSessions", send!(ListSessionsRequest {}), 1).unwrap();
    v1::ListSessionsResponse::decode(&page[..]).unwrap().sessions.len() as u64
}

/// Also returns the client of a turn that waits, which has to stay.
fn prepare(site: &Site, token: &str, given: Given, number: usize) -> (Names, Option<Box<dyn Any>>) {
    let mut names = Names { workdir: site.workdir(), ..Names::default() };
    let (script, mut client) =
        (format!("echo {number} | tee file file-{number}"), None::<Box<dyn Any>>);
    let show = |session: &str| site.json(token, &format!("show {session}")).remove(0);
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    let mut api = site.client(token).api();
    match given {
        Given::Nothing => {}
        Given::Command => {
            names.session = site.exec(token, &script).turn().succeeded().session().into();
            site.json(token, &format!("export {} ../export-{number}", names.session));
            names.export =
                std::fs::read(site.world().home().join(format!("export-{number}"))).unwrap();
        }
        Given::Staged => {
            let turn = site.exec(token, &script).args(["--staged"]).turn().succeeded();
            names.session = turn.session().into();
        }
        Given::Agent => {
            names.session = cavvy_tests::fixture::events(api.run(run(&names))).0[0].session.clone();
            names.conversation = text(&show(&names.session)["handle"]["native_session_id"]);
        }
        Given::Asking => {
            let mut live = site.asking(token).live();
            (names.session, names.id) = (live.session(), text(&live.next("approval")["id"]));
            client = Some(Box::new(live));
        }
        Given::Calling => {
            let (name, description) = ("look_up".into(), "Looks.".into());
            let tools = vec![v1::Tool { name, description, ..Default::default() }];
            let options = Some(v1::SessionOptions { tools, ..options(&names) });
            let request =
                v1::RunRequest { prompt: "Call the tool.".into(), options, ..Default::default() };
            let mut events = block_on(api.run(request)).unwrap().into_inner();
            while names.id.is_empty() {
                let event = block_on(events.message()).unwrap().unwrap();
                if let Some(event::Kind::ToolRequest(request)) = event.kind {
                    (names.session, names.id) = (event.session, request.id);
                }
            }
            client = Some(Box::new(events));
        }
        Given::Upload => {
            let upload = site.cavvy(token, "exec --upload").operands(["--", "sh", "-c", &script]);
            names.session = upload.turn().succeeded().session().into();
            names.id = text(&show(&names.session)["upload"]["tree"]);
        }
    }
    (names, client)
}

fn options(names: &Names) -> v1::SessionOptions {
    let (workdir, harness) = (names.workdir.clone(), "builtin".into());
    v1::SessionOptions { workdir, harness, ..Default::default() }
}

fn run(names: &Names) -> v1::RunRequest {
    let (prompt, idempotency_key) = ("Go.".into(), "the same for all".into());
    v1::RunRequest { prompt, options: Some(options(names)), idempotency_key, ..Default::default() }
}

fn by_conversation(Names { workdir, conversation, .. }: Names) -> v1::Handle {
    let harness = "builtin".into();
    v1::Handle { harness, workdir, native_session_id: conversation, ..Default::default() }
}

/// An id of the same form that nothing has.
fn other(id: &str) -> String {
    let next = |digit: char| digit.to_digit(16).and_then(|it| char::from_digit((it + 1) % 16, 16));
    id.chars().map(|character| next(character).unwrap_or(character)).collect()
}

fn hash(hexadecimal: &str) -> Vec<u8> {
    blake3::Hash::from_hex(hexadecimal).unwrap().as_bytes().to_vec()
}
