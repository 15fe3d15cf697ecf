//! The built-in harness, in each wire format.

use std::fs;

use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions, eventually};
use cavvy_tests::model::{HttpError, Item, Reply, Request, Usage, Wire};
use serde_json::{Value, json};

macro_rules! in_every_format {
    ($test:ident) => {
        cases!($test: chat(Wire::Chat), responses(Wire::Responses), messages(Wire::Messages));
    };
}

const FORMATS: [Wire; 3] = [Wire::Chat, Wire::Responses, Wire::Messages];
const TOO_LONG: &str = "This model's maximum context length is 1000 tokens.";

/// A world with no runtime installed, and a provider named after each format.
fn world() -> World {
    let mut world = World::new(User::Unprivileged);
    let url = world.model.url();
    let provider =
        |wire| format!("[providers.{0}]\nbase_url = \"{url}\"\nwire = \"{0}\"\n", name(wire));
    world.configure(&FORMATS.map(provider).concat());
    world.start();
    world
}

fn name(wire: Wire) -> String {
    format!("{wire:?}").to_lowercase()
}

fn model(wire: Wire) -> String {
    format!("{}/some-model", name(wire))
}

fn run(world: &World, wire: Wire, prompt: &str) -> Cli {
    world.run_model(Runtime::Builtin, &model(wire), prompt)
}

/// The ids of the calls in a request, each of which has to have its result there.
#[track_caller]
fn answered_calls(request: &Request) -> Vec<&Value> {
    fn list(value: &Value) -> impl Iterator<Item = &Value> {
        value.as_array().into_iter().flatten()
    }
    let items = list(&request.body["input"]).chain(list(&request.body["messages"]));
    let parts = items.flat_map(|item| {
        [item].into_iter().chain(list(&item["content"])).chain(list(&item["tool_calls"]))
    });
    let (mut calls, mut results) = (Vec::new(), Vec::new());
    for part in parts {
        match part["type"].as_str() {
            Some("function" | "tool_use") => calls.push(&part["id"]),
            Some("function_call") => calls.push(&part["call_id"]),
            Some("function_call_output") => results.push(&part["call_id"]),
            Some("tool_result") => results.push(&part["tool_use_id"]),
            _ => results.extend(part.get("tool_call_id")),
        }
    }
    assert_eq!(calls, results);
    calls
}

in_every_format!(every_tool_works_in_the_sandbox_and_a_bad_call_gets_its_error);
fn every_tool_works_in_the_sandbox_and_a_bad_call_gets_its_error(wire: Wire) {
    let world = world();
    let secret = world.write(world.home().join("secret"), "private");
    let calls = [
        ("write", json!({"path": "src/a.txt", "content": "one\ntwo\n"}), "Created", false),
        (
            "edit",
            json!({"path": "src/a.txt", "old_string": "two", "new_string": "three"}),
            "line 2",
            false,
        ),
        ("read", json!({"path": "src/a.txt", "offset": 2}), "2\tthree", false),
        ("glob", json!({"pattern": "*.txt"}), "src/a.txt", false),
        ("grep", json!({"pattern": "th.ee"}), "src/a.txt:2:three", false),
        ("bash", json!({"command": "sleep 100 & seq 20000; exit 3"}), "20000\n[exit code 3]", true),
        ("bash", json!({"command": "echo forged > /proc/$PPID/fd/1"}), "No such device", true),
        ("read", json!({"path": secret}), "No such file", true),
        ("write", json!({"path": "/.cavvy/runtime/builtin", "content": ""}), "Cannot write", true),
        ("read", json!({"file": "src/a.txt"}), "unknown field", true),
        ("browse", json!({}), "no tool named", true),
    ];
    let items = calls.iter().map(|(name, input, ..)| Item::call(name, input.clone()));
    world.model.script([Reply::of(items), Reply::text("Done.")]);
    let turn = run(&world, wire, "Work.").turn().succeeded();
    assert_eq!(world.read("src/a.txt").as_deref(), Some("one\nthree\n"));
    let request = world.model.last_request();
    assert_eq!((request.wire(), &request.body["stream"]), (Some(wire), &json!(true)));
    assert_eq!(request.tool_names(), ["bash", "read", "write", "edit", "glob", "grep"]);
    let (ids, sent) = (answered_calls(&request), request.tool_results());
    for (place, (name, input, words, is_error)) in calls.iter().enumerate() {
        let (call, result) = (turn.all("tool_call")[place], turn.all("tool_result")[place]);
        assert_eq!(
            json!([call["id"], call["name"], call["input"]]),
            json!([ids[place], name, input])
        );
        assert_eq!(
            json!([result["id"], result["output"], result["is_error"]]),
            json!([ids[place], sent[place], is_error])
        );
        assert_mentions(&sent[place], &[words]);
    }
    assert_mentions(&sent[5], &["bytes are left out"]);
    world.assert_no_process_left();

    world.model.script([
        Reply::of([Item::call("bash", json!({"command": "touch ran"}))]),
        Reply::text("Done."),
    ]);
    world.resume(turn.session(), "Again.").option("--disable-tool", "bash").turn().succeeded();
    assert!(
        !world.model.last_request().tool_names().contains(&"bash") && world.read("ran").is_none()
    );
}

#[test]
fn a_conversation_survives_kills_and_changes_of_format_with_its_native_items() {
    let world = world();
    let novel = |wire| json!({"type": "novel", "payload": format!("native-{}", name(wire))});
    world.model.script([Reply::text("Ready.")]);
    let first = run(&world, Wire::Chat, "The code word is yuzu.").turn().succeeded();
    let resume =
        |wire, prompt: &str| world.resume(first.session(), prompt).option("--model", model(wire));
    let folder = world.state().join("conversations").join(first.session());
    let transcript = fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
    for wire in FORMATS {
        let name = name(wire);
        world.model.script([Reply::of([
            Item::reasoning(&format!("thought-{name}"), &format!("sealed-{name}")),
            Item::Native(novel(wire)),
            Item::text(format!("said-{name}")),
            Item::shell(format!("echo {name}-$((6 * 7))")),
            Item::shell(format!("touch {name}; sleep 100")),
            Item::shell("touch never"),
        ])]);
        let live = resume(wire, "Work.").live();
        eventually("the second call runs", || world.read(&name).is_some());
        world.cavvy(["cancel", first.session()]).output().exited(0);
        assert_eq!(live.finish().done()["stop_reason"], "cancelled");
        let torn = fs::read_to_string(&transcript).unwrap() + r#"{"type":"result","id":"#;
        fs::write(&transcript, torn).unwrap();
    }
    for wire in FORMATS {
        world.model.script([Reply::text("Still here.")]);
        resume(wire, "Go on.").turn().succeeded();
        let request = world.model.last_request();
        assert!(request.mentions("yuzu") && answered_calls(&request).len() == 9, "{wire:?}");
        for (results, source) in request.tool_results().chunks(3).zip(FORMATS) {
            let has = |what: &str| request.mentions(&format!("{what}-{}", name(source)));
            let own = source == wire;
            assert_eq!(
                ["said", "thought", "native", "sealed"].map(has),
                [true, own, own, own && wire != Wire::Chat]
            );
            assert_eq!(results[0], format!("{}-42\n", name(source)));
            assert!(
                results[1..].iter().all(|result| result.contains("interrupted")),
                "{results:?}"
            );
        }
    }
    assert_eq!(world.read("never"), None);

    let newer =
        fs::read_to_string(&transcript).unwrap().replacen(r#""version":1"#, r#""version":2"#, 1);
    fs::write(&transcript, newer).unwrap();
    resume(Wire::Chat, "Go on.").turn().failed_with(&["has format 2", "upgrade"]);
}

in_every_format!(a_full_context_is_compacted_by_usage_and_on_the_providers_error);
fn a_full_context_is_compacted_by_usage_and_on_the_providers_error(wire: Wire) {
    let world = world();
    let using = |input| Usage { input, ..Usage::default() };
    world.model.script([
        Reply::shell("echo early-$((1 + 1))").usage(using(7000)),
        Reply::shell("echo late-$((1 + 2))").usage(using(8100)),
        Reply::text("First summary."),
        Reply::shell("seq 3000"),
        Reply::shell("echo last-$((2 + 2))"),
        Reply::text("Done."),
    ]);
    let first = run(&world, wire, "Make jam.")
        .option("--option", "context_window=10000")
        .turn()
        .succeeded();
    assert_eq!(
        (first.notices("compaction").len(), first.joined("text", "delta").as_str()),
        (1, "Done.")
    );
    let requests = world.model.requests();
    assert_eq!(requests[2].tool_results(), ["early-2\n", "late-3\n"]);
    assert_eq!(
        json!(answered_calls(&requests[2])),
        json!([0, 1].map(|place| &first.all("tool_call")[place]["id"]))
    );
    assert!(
        requests[3].mentions("Make jam.")
            && requests[3].mentions("First summary.")
            && !requests[3].mentions("early")
    );

    world.model.script([
        Reply::error(400, TOO_LONG),
        Reply::of([Item::Fail(HttpError { status: 400, message: TOO_LONG.into() })]),
        Reply::text("Second summary."),
        Reply::text("Labelled."),
    ]);
    let second = world.resume(first.session(), "Label the jars.").turn().succeeded();
    assert_eq!(
        (second.notices("compaction").len(), &second.done()["text"]),
        (1, &json!("Labelled."))
    );
    let [.., full, whole, shortened, after] = &world.model.requests()[..] else {
        panic!("there are ten")
    };
    assert_eq!(
        (whole.tool_results(), answered_calls(whole)),
        (full.tool_results(), answered_calls(full))
    );
    assert!(shortened.mentions("last-4") && !shortened.mentions("\n1500\n"));
    assert_eq!(answered_calls(shortened).len(), 0);
    assert!(shortened.mentions("First summary.") && !shortened.mentions("Label the jars."));
    assert!(
        after.mentions("Second summary.")
            && after.mentions("Label the jars.")
            && !after.mentions("last-4")
    );

    // A prompt that can never fit ends its turn, and does not end the session.
    world.model.context_window(20_000);
    world.model.respond(|_| Reply::text("Fits."));
    let enormous = world.resume(first.session(), "-").input("Enormous. ".repeat(20_000));
    enormous.turn().failed_with(&["context window"]);
    world.resume(first.session(), "Small.").turn().succeeded();
}

#[test]
fn it_is_the_default_only_when_no_runtime_is_installed() {
    let world = world();
    world.model.respond(|_| Reply::text("Hello."));
    let chosen = || {
        world.cavvy(["run"]).operands(["Hello."]).turn().succeeded().events[0]["harness"].clone()
    };
    assert_eq!(chosen(), "builtin");
    assert_mentions(
        &world.cavvy(["install", "builtin"]).output().exited(0).out(),
        &["nothing to install"],
    );
    let listed = world.cavvy(["harnesses"]).json().output().exited(0).json();
    let builtin = listed.iter().find(|harness| harness["name"] == "builtin").unwrap();
    assert_eq!(builtin["program"], json!(world.binary("cavvyd")));
    world.install(Runtime::Claude);
    assert_eq!(chosen(), "claude");
}

#[test]
fn the_running_program_serves_wherever_it_lies_and_after_it_is_replaced() {
    for folder in ["../.config/cavvy", "."] {
        let mut world = World::new(User::Unprivileged);
        let program = world.create_folder(folder).join("cavvyd");
        Cli::new(world.command("cp"))
            .args([world.binary("cavvyd"), program.clone()])
            .output()
            .exited(0);
        world.start_as(world.command(&program));
        world.model.respond(|_| Reply::text("Hello."));
        let first = world.run(Runtime::Builtin, "Hello.").turn().succeeded();
        fs::rename(world.write_script("newer", "exit 1"), &program).unwrap();
        world.resume(first.session(), "Again.").turn().succeeded();
        fs::remove_file(&program).unwrap();
        world.resume(first.session(), "And again.").turn().succeeded();
    }
}

#[test]
fn claude_behind_a_chat_endpoint_gets_cache_marks_and_no_other_model_does() {
    let world = world();
    for (model, expected) in [("anthropic/claude-haiku-4.5", &[0, 3, 5][..]), ("some-model", &[])] {
        world.model.script([Reply::shell("echo a"), Reply::shell("echo b"), Reply::text("Done.")]);
        world.run_model(Runtime::Builtin, &format!("chat/{model}"), "Go.").turn().succeeded();
        let messages = world.model.last_request().body["messages"].take();
        let is_marked =
            |at: &usize| messages[at]["content"][0]["cache_control"]["type"] == "ephemeral";
        assert_eq!(Vec::from_iter((0..6).filter(is_marked)), expected);
    }
}
