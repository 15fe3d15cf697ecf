//! Handles, and conversations that go on in two folders.

use std::path::{Path, PathBuf};

use cavvy_proto::v1::{GetSessionRequest, Handle, Reason, ResumeRequest, resume_request};
use cavvy_tests::fixture::{Cli, KEY, Runtime, User, World};
use cavvy_tests::model::{Item, Reply, Request};
use serde_json::{Value, json};

use super::history::Story;
use super::{answer, listed, reason, show, transfer};

fn store(world: &World, handle: &Value) -> PathBuf {
    world.write("../handle.json", handle.to_string())
}

fn resume(world: &World, handle: &Path, prompt: &str) -> Cli {
    world.cavvy(["resume"]).option("--handle", handle).operands([prompt])
}

/// Writes the number that it finds in the history to the file that the latest prompt names.
fn write_the_number(request: &Request) -> Reply {
    let body = request.body.to_string();
    let word_after = |lead: &str| Some(body.rsplit_once(lead)?.1.split_once('!')?.0);
    match (word_after("Remember the number "), word_after("Write it to ")) {
        (Some(_), Some(file)) if body.contains(&format!("> {file}")) => Reply::text("Written."),
        (Some(number), Some(file)) => Reply::shell(format!("echo {number} > {file}")),
        _ => Reply::text("I remember no number."),
    }
}

on_every_runtime!(one_handle_goes_on_in_two_folders_at_once);
fn one_handle_goes_on_in_two_folders_at_once(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let (a, b) = (world.workdir(), world.create_folder(world.home().join("b")));
    world.model.script([Reply::text("Remembered."), Reply::text("Still here.")]);
    world.model.respond(write_the_number);
    let first = world.run(runtime, "Remember the number 7341!").args(["--keep"]).turn().succeeded();
    let session = first.session();

    let mut handle = answer(world.cavvy(["detach", session]));
    assert_eq!(show(&world, session)["state"], "closed");
    let native = handle["native_session_id"].as_str().unwrap();
    assert!(!native.is_empty() && !native.contains(KEY));
    let whole = json!({
        "version": 1, "harness": runtime.name(), "session": session, "native_session_id": native,
        "workdir": a, "model": runtime.model(),
    });
    assert_eq!(handle, whole);
    let file = store(&world, &handle);
    let turn_in = |folder: &Path, prompt| {
        resume(&world, &file, prompt).option("-C", folder).args(["--keep"]).turn().succeeded()
    };

    let in_a = turn_in(&a, "Are you there?");
    assert_eq!((in_a.session(), &in_a.done()["turn"]), (session, &json!(2)));
    let in_b = turn_in(&b, "Write it to b.txt!");
    assert!(world.model.last_request().mentions("Still here."));
    let fork = show(&world, in_b.session());
    assert_eq!([&fork["forked_from"], &fork["workdir"]], [&json!(session), &json!(b)]);
    assert_eq!([&show(&world, session)["state"], &fork["state"]], ["warm", "warm"]);
    let in_a = turn_in(&a, "Write it to a.txt!");
    assert!(!world.model.last_request().mentions("b.txt"));

    assert_eq!([in_a.files(), in_b.files()], [["created a.txt"], ["created b.txt"]]);
    let contents = |folder: &Path| ["a.txt", "b.txt"].map(|name| world.read(folder.join(name)));
    assert_eq!(contents(&a), [Some("7341\n".to_owned()), None]);
    assert_eq!(contents(&b), [None, Some("7341\n".to_owned())]);

    // Without a session id, the workdir tells the original from its fork.
    handle.as_object_mut().unwrap().remove("session");
    for (folder, expected) in [(&a, session), (&b, in_b.session())] {
        handle["workdir"] = json!(folder);
        let turn = resume(&world, &store(&world, &handle), "Which?").turn().succeeded();
        assert_eq!(turn.session(), expected);
    }
}

on_every_runtime!(a_fork_or_an_export_during_a_turn_has_the_finished_turns_only);
fn a_fork_or_an_export_during_a_turn_has_the_finished_turns_only(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let (story, first) =
        Story::begin(&world, false, |prompt| world.run(runtime, prompt).args(["--keep"]));
    let session = first.session();
    let wait = Reply::of([Item::gate("copied"), Item::text("Finished.")]);
    world.model.script([Reply::shell("echo half-$((1 + 1))-way"), wait]);
    let original = world.resume(session, "An unfinished task.").live();
    world.model.wait_at("copied");

    let imported = transfer(&world, session, &world, &world.create_folder("../imported"));
    assert_eq!(show(&world, &imported)["last_seq"], first.events.len());
    let fork = world.create_folder("../fork");
    for (name, source, folder) in [("forked", session, Some(fork)), ("imported", &imported, None)] {
        let folder = folder.iter().flat_map(|folder| ["-C".as_ref(), folder.as_os_str()]);
        story.clone().go_on(&world, name, |prompt| world.resume(source, prompt).args(folder));
        let request = world.model.last_request();
        assert!(!request.mentions("unfinished task") && !request.mentions("half-2-way"), "{name}");
    }
    assert_eq!(show(&world, session)["state"], "running");
    world.model.release("copied");
    assert_eq!(original.finish().succeeded().done()["text"], "Finished.");
}

on_every_runtime!(a_conversation_that_does_not_exist_is_never_started_afresh);
fn a_conversation_that_does_not_exist_is_never_started_afresh(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let missing = match runtime {
        Runtime::Opencode => "ses_0123456789abcdefABCDEFghij",
        Runtime::Codex | Runtime::Claude | Runtime::Builtin => {
            "0199a213-81c0-7800-8aa1-bbab2a035a53"
        }
    };
    let handle = json!({
        "version": 1, "harness": runtime.name(), "native_session_id": missing,
        "workdir": world.workdir(), "model": runtime.model(),
    });
    let file = store(&world, &handle);
    for _ in 0..2 {
        resume(&world, &file, "Go on.").turn().failed_with(&[missing]);
    }
    assert_eq!(world.model.requests().len(), 0);
}

#[test]
fn an_unknown_session_and_a_newer_handle_are_refused() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let unknown = "0123456789abcdef";
    let mut handle = json!({
        "version": 1, "harness": "codex", "session": unknown, "native_session_id": "abc",
        "workdir": world.workdir(), "model": Runtime::Codex.model(),
    });
    let refused = |handle: &Value, why| resume(&world, &store(&world, handle), "Hi.").refused(why);
    refused(&handle, "SESSION_NOT_FOUND").mentions(&[unknown]);
    handle["version"] = json!(2);
    refused(&handle, "NEWER_FORMAT").mentions(&["upgrade"]);
    world.resume(unknown, "Hi.").refused("SESSION_NOT_FOUND");
    for command in ["attach", "log", "show", "cancel", "close", "detach", "rm"] {
        world.cavvy([command, unknown]).refused("SESSION_NOT_FOUND");
    }

    let mut client = world.grpc();
    let get = GetSessionRequest { session: unknown.to_owned() };
    assert_eq!(reason(client.get_session(get)).code(), tonic::Code::NotFound);
    let escaping = Handle {
        version: 1,
        harness: "claude".to_owned(),
        native_session_id: "../../other".to_owned(),
        workdir: world.options().workdir,
        ..Default::default()
    };
    for (handle, expected) in [
        (Handle { version: 2, ..escaping.clone() }, Reason::NewerFormat),
        (escaping, Reason::InvalidRequest),
    ] {
        let source = Some(resume_request::Source::Handle(handle));
        let request = ResumeRequest { source, ..world.resume_request("", "Hi.") };
        assert_eq!(reason(client.resume(request)), expected);
    }
    assert_eq!(listed(&world), [""; 0]);
}
