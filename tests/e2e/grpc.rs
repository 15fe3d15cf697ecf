//! The API as a client other than the CLI sees it.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use cavvy_proto::v1::{
    ExecRequest, ExecStart, GetSessionRequest, ListFilesRequest, ListHarnessesRequest, Reason,
    RunRequest, SessionOptions, StopReason, event, exec_request,
};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions, events};
use cavvy_tests::model::Reply;
use futures_util::{Stream, stream};
use tonic::Status;
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus};
use tonic_reflection::pb::v1::ServerReflectionRequest;
use tonic_reflection::pb::v1::server_reflection_client::ServerReflectionClient;
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse;

fn exec(world: &World, script: &str) -> impl Stream<Item = ExecRequest> + use<> {
    let start = ExecStart {
        command: ["sh", "-c", script].map(String::from).into(),
        options: Some(world.options()),
        caller: Some(world.caller()),
        ..Default::default()
    };
    stream::iter([ExecRequest { kind: Some(exec_request::Kind::Start(start)) }])
}

#[track_caller]
fn assert_reason<T: std::fmt::Debug>(result: Result<T, Status>, reason: Reason) {
    let status = result.unwrap_err();
    assert_eq!(cavvy_proto::status::reason(&status).map(|found| found.0), Some(reason), "{status}");
    assert_eq!(status.code(), reason.code());
    assert_eq!(status.metadata().get("cavvy-reason").unwrap(), reason.word());
}

#[test]
fn health_and_reflection_describe_the_service() {
    let world = World::started(User::Unprivileged);
    for service in ["", "cavvy.v1.Cavvy"] {
        let request = HealthCheckRequest { service: service.to_owned() };
        let health = block_on(HealthClient::new(world.channel()).check(request)).unwrap();
        assert_eq!(health.into_inner().status(), ServingStatus::Serving);
    }

    let reflect = |question| {
        let request =
            ServerReflectionRequest { host: String::new(), message_request: Some(question) };
        let mut client = ServerReflectionClient::new(world.channel());
        let answers = block_on(client.server_reflection_info(stream::iter([request]))).unwrap();
        block_on(answers.into_inner().message()).unwrap().unwrap().message_response.unwrap()
    };
    let listed = reflect(MessageRequest::ListServices(String::new()));
    let MessageResponse::ListServicesResponse(listed) = listed else { panic!("{listed:?}") };
    assert!(listed.service.iter().any(|service| service.name == "cavvy.v1.Cavvy"));
    let file = reflect(MessageRequest::FileContainingSymbol("cavvy.v1.Done".to_owned()));
    let MessageResponse::FileDescriptorResponse(file) = file else { panic!("{file:?}") };
    assert_mentions(&String::from_utf8_lossy(&file.file_descriptor_proto[0]), &["stop_reason"]);
}

#[test]
fn a_turn_is_named_in_its_headers_and_streams_typed_events() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    world.model.script([Reply::text("One."), Reply::text("Two.")]);
    let mut client = world.grpc();
    let response = block_on(client.run(world.run_request(Runtime::Codex, "Count."))).unwrap();
    let header = |name| response.metadata().get(name).unwrap().to_str().unwrap().to_owned();
    let session = header(cavvy_proto::SESSION_HEADER);
    assert_eq!(header(cavvy_proto::TURN_HEADER), "1");

    let (first, done) = events(async { Ok(response) });
    assert!(matches!(first[0].kind, Some(event::Kind::Started(_))));
    assert!(first.iter().all(|event| event.session == session && event.turn == 1));
    assert_eq!((done.stop_reason(), done.text.as_str()), (StopReason::Done, "One."));
    let (second, done) = events(client.resume(world.resume_request(&session, "Go on.")));
    assert_eq!((second[0].seq, done.text.as_str()), (first.len() as u64 + 1, "Two."));
}

#[test]
fn a_refusal_carries_its_reason() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let mut client = world.grpc();
    let good = world.run_request(Runtime::Codex, "Hello.");
    let with = |change: fn(&mut SessionOptions)| {
        let mut request = good.clone();
        change(request.options.as_mut().unwrap());
        request
    };
    let cases = [
        (RunRequest::default(), Reason::InvalidRequest),
        (RunRequest { prompt: "x".repeat((1 << 20) + 1), ..good.clone() }, Reason::InvalidRequest),
        (with(|options| options.workdir = "relative".into()), Reason::InvalidRequest),
        (with(|options| options.permissions = 99), Reason::InvalidRequest),
        (with(|options| options.workdir += "/missing"), Reason::WorkdirNotFound),
        (with(|options| options.harness = "kodex".into()), Reason::UnknownHarness),
        (
            with(|options| options.disable_tools = vec!["bash".into()]),
            Reason::CapabilityUnsupported,
        ),
        (RunRequest { caller: None, ..good.clone() }, Reason::MissingKey),
    ];
    for (request, reason) in cases {
        assert_reason(block_on(client.run(request)), reason);
    }
    let unknown = GetSessionRequest { session: "0123456789abcdef".to_owned() };
    assert_reason(block_on(client.get_session(unknown)), Reason::SessionNotFound);
    let no_start = ExecRequest { kind: Some(exec_request::Kind::Stdin(b"x".into())) };
    assert_reason(block_on(client.exec(stream::iter([no_start]))), Reason::InvalidRequest);

    world.model.script([Reply::text("Hello.")]);
    assert_eq!(events(client.run(good)).1.stop_reason(), StopReason::Done);
}

/// A command that runs as a user who is not the world's.
fn as_a_stranger(world: &World, program: &str) -> Command {
    if User::current() == User::Root {
        let other = if world.user == User::Root { User::Unprivileged } else { User::Root };
        return other.command(program);
    }
    // An ordinary user's only other identities are those in /etc/subuid.
    let mut command = world.command("unshare");
    command.args(["--map-auto", "--map-root-user", "--setuid=1", "--setgid=1", "--", program]);
    command
}

as_both_users!(another_user_is_refused_even_if_the_socket_is_open_to_all);
fn another_user_is_refused_even_if_the_socket_is_open_to_all(user: User) {
    let world = World::started(user);
    let mode = std::fs::metadata(world.socket()).unwrap().permissions().mode();
    assert_eq!(mode & 0o077, 0, "the socket's mode is {mode:o}");
    for path in world.socket().ancestors().take_while(|path| *path != world.home()) {
        std::fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
    }
    let list_sessions = |curl: Command| {
        Cli::new(curl)
            .args(["-sS", "--http2-prior-knowledge", "-X", "POST", "--dump-header", "-"])
            .args(["-H", "content-type: application/grpc", "-H", "te: trailers"])
            .option("--unix-socket", world.socket())
            .operands(["http://localhost/cavvy.v1.Cavvy/ListSessions"])
    };
    // This call has no body, because curl drops an answer that comes while it is still sending.
    let refused = list_sessions(as_a_stranger(&world, "curl")).output();
    assert_mentions(&refused.report(), &["grpc-status: 7", "cavvy-reason: NOT_OWNER"]);
    // Five zeros are a gRPC frame that holds an empty message.
    let owner = list_sessions(world.command("curl")).option("--data-binary", "@-").input([0; 5]);
    assert_mentions(&owner.output().report(), &["grpc-status: 0"]);
}

#[test]
fn each_harness_says_what_it_can_do() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let request = ListHarnessesRequest { caller: Some(world.caller()) };
    let listed = block_on(world.grpc().list_harnesses(request)).unwrap().into_inner().harnesses;
    let harness = |name: &str| listed.iter().find(|harness| harness.name == name).unwrap();
    let can = |name: &str| harness(name).capabilities.clone().unwrap();

    for name in Runtime::ALL.map(Runtime::name) {
        assert!(can(name).model && can(name).resume && can(name).read_only, "{name}");
        assert_eq!(harness(name).program.is_empty(), name != "codex", "{name}");
    }
    assert!(can("command").read_only && !can("command").model);
    assert_eq!(can("codex").disable_tools, [""; 0]);
    assert!(can("opencode").disable_tools.contains(&"bash".to_owned()));
}

#[test]
fn a_list_of_files_too_long_for_one_message_comes_in_pages() {
    // The paths alone are more than a client's 4 MiB.
    let world = World::started(User::Unprivileged);
    let folder = format!("{}/", "d".repeat(249)).repeat(8);
    let paths: Vec<_> = (1000..3200).map(|name| format!("{folder}{name}")).collect();
    let mut client = world.grpc();
    let script = format!("mkdir -p {folder} && cd {folder} && seq 1000 3199 | xargs touch");
    let (events, done) = events(client.exec(exec(&world, &script)));
    assert_eq!(done.exit_code, Some(0));

    let (mut files, mut page) = (done.files, done.next_files_page);
    assert_ne!(page, "");
    while !page.is_empty() {
        let request = ListFilesRequest { session: events[0].session.clone(), turn: 1, page };
        let response = block_on(client.list_files(request)).unwrap().into_inner();
        assert!(!response.files.is_empty());
        files.extend(response.files);
        page = response.next_page;
    }
    assert!(files.iter().map(|file| &file.path).eq(&paths), "{} files came", files.len());

    let listed = world.exec("rm -r d*").turn().succeeded().files();
    let deleted = paths.iter().map(|path| format!("deleted {path}"));
    assert!(deleted.eq(listed.iter().cloned()), "the CLI put {} files together", listed.len());
}
