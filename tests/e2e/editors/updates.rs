//! What a prompt brings to the model, and what the editor is shown of a turn.

use std::io::Cursor;

use base64::prelude::{BASE64_STANDARD, Engine};
use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use serde_json::{Value, json};

use super::{Editor, acp, cards, code, diff, text, world};

fn plans(updates: &[Value]) -> Vec<Value> {
    let entries = |plan: &Vec<Value>| {
        Value::from_iter(plan.iter().map(|entry| json!([entry["content"], entry["status"]])))
    };
    updates.iter().filter_map(|update| update["entries"].as_array()).map(entries).collect()
}

#[test]
fn a_turn_is_streamed_with_the_editors_own_paths() {
    let world = world();
    world.write("a.txt", "1\n2\n3\n4\n5\n6\n");
    world.shell("ln -s project ../link");
    let (folder, command) =
        (world.home().join("link"), "sed -i s/6/six/ a.txt; echo '# x'; exit 3");
    world.model.script([
        Reply::of([Item::reasoning("Hmm.", "s"), Item::call("read", json!({"path": "a.txt"}))]),
        Reply::shell(command),
        Reply::of([Item::text("First,\u{2028}"), Item::gate("rest"), Item::text(" second.")]),
    ]);
    let mut editor = Editor::start(acp(&world, Runtime::Builtin));
    let session = editor.open(&folder);
    let prompt = editor.prompt(&session, "go");
    editor.next(|message| message.to_string().contains("First,"));
    world.model.release("rest");
    editor.ended(prompt, "end_turn");

    let (updates, file) = (editor.updates(), folder.join("a.txt"));
    assert_eq!(text(&updates, "agent_thought"), "Hmm.");
    assert_eq!(text(&updates, "agent_message"), "First,\u{2028} second.");
    let [read, shell, change] = cards(&updates).try_into().unwrap();
    assert_eq!(
        [&read["kind"], &read["title"], &read["status"]],
        ["read", "read a.txt", "completed"]
    );
    assert_eq!(read["locations"], json!([{"path": file}]));
    assert_eq!([&shell["kind"], &shell["title"], &shell["status"]], ["execute", command, "failed"]);
    assert_eq!(shell["rawInput"], json!({"command": command}));
    assert_eq!(shell["content"], json!([code(shell["rawOutput"].as_str().unwrap().trim_end())]));
    assert_mentions(&shell["rawOutput"].to_string(), &["# x"]);
    let expected = json!({
        "title": "modified a.txt",
        "kind": "edit",
        "status": "completed",
        "content": [diff(&file, Some("3\n4\n5\n6\n"), "3\n4\n5\nsix\n")],
        "locations": [{"path": file, "line": 3}],
    });
    assert_eq!(change, expected);
    assert!(!editor.finish(0).out().contains('\u{2028}'));
}

#[test]
fn the_201st_change_of_a_turn_is_only_counted() {
    let world = world();
    world.model.script([Reply::shell("touch $(seq 201)"), Reply::text("ok")]);
    let (mut editor, session) = Editor::with_session(&world, &["--staged"]);
    let updates = editor.turn(&session, "go", "end_turn");
    assert_eq!(cards(&updates).len(), 1 + 200);
    let commands = ["diff", "apply"].map(|command| format!("`cavvy {command} {session}`"));
    assert_mentions(
        &text(&updates, "agent_message"),
        &["1 more change", &commands[0], &commands[1]],
    );
}

#[test]
fn every_kind_of_block_reaches_the_model() {
    let world = world();
    world.model.respond(|_| Reply::text("ok"));
    let mut png = Cursor::new(Vec::new());
    image::RgbImage::new(3, 3).write_to(&mut png, image::ImageFormat::Png).unwrap();
    let png = BASE64_STANDARD.encode(png.into_inner());
    let picture = json!({"type": "image", "mimeType": "image/png", "data": png});
    let uri = |name| format!("file://{}/{name}", world.workdir().display());
    let (mut editor, session) = Editor::with_session(&world, &[]);
    let mut send = |blocks: Value| {
        editor.call("session/prompt", json!({"sessionId": session, "prompt": blocks}))
    };
    assert_eq!(send(json!([picture]))["result"]["stopReason"], "end_turn");
    assert!(world.model.last_request().mentions(&png));
    send(json!([
        {"type": "text", "text": "Compare "},
        {"type": "resource_link", "name": "a b.rs", "uri": uri("src/a%20b.rs")},
        {"type": "resource_link", "name": "main", "uri": uri("t.py?symbol=main#L3:9")},
        {"type": "text", "text": " with "},
        {"type": "resource", "resource": {"uri": uri("c.rs"), "text": "unsaved\n"}},
    ]));
    let sent = "Compare `src/a b.rs` `t.py` (main, lines 3-9) with `c.rs`\n\n\
                <attachment name=\"c.rs\">\nunsaved\n</attachment>";
    assert!(world.model.last_request().mentions(sent));
    let large = json!({"uri": uri("e.txt"), "text": "x".repeat(5 << 20)});
    for (block, cause) in [
        (json!({"type": "resource", "resource": large}), "attach less"),
        (json!({"type": "audio", "mimeType": "audio/wav", "data": ""}), "audio"),
        (json!({"type": "image", "mimeType": "image/png", "data": "?"}), "base64"),
        (json!({"type": "resource", "resource": {"uri": uri("d.pdf"), "blob": "AAAA"}}), "d.pdf"),
    ] {
        assert_mentions(&send(json!([block]))["error"].to_string(), &["-32602", cause]);
    }
    assert_eq!(world.model.requests().len(), 2);
    editor.finish(0);
}

#[test]
fn a_goals_tasks_are_the_plan() {
    let world = world();
    let call = |name, input| Reply::of([Item::call(name, input)]);
    world.model.script([
        // The built-in agent has no such tool.
        call("write_todos", json!({"todos": [{"description": "No", "status": "pending"}]})),
        call("save_task_list", json!({"tasks": [{"title": "Read"}, {"title": "Mend"}]})),
        call("update_task", json!({"index": 0, "done": true})),
        call("finish", json!({"status": "blocked", "summary": "No glue."})),
    ]);
    world.model.respond(|_| Reply::text("Sorry."));
    let (mut editor, session) = Editor::with_session(&world, &["--goal"]);
    let updates = editor.turn(&session, "go", "end_turn");
    let plan = |first| json!([["Read", first], ["Mend", "pending"]]);
    assert_eq!(plans(&updates), [plan("pending"), plan("completed")]);
    assert_mentions(&text(&updates, "agent_message"), &["blocked", "No glue."]);
    editor.finish(0);
}

fn a_runtimes_own_task_list_and_calls_are_shown(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let (file, status) = (world.workdir().join("new.txt"), "in_progress");
    let todos = json!({"todos": [{"content": "Write", "status": status, "priority": "high"}]});
    let has_list = runtime == Runtime::Opencode;
    world.model.script(has_list.then(|| Reply::of([Item::call("todowrite", todos)])));
    world.model.script([
        Reply::of([Item::write("new.txt", "hello\n")]),
        Reply::shell("mkdir 'a b'"),
        Reply::text("ok"),
    ]);
    let mut editor = Editor::start(acp(&world, runtime).args(["--permissions", "ask"]));
    let session = editor.open(&world.workdir());
    let prompt = editor.prompt(&session, "go");
    let (question, change) = (editor.question(), diff(&file, None, "hello\n"));
    assert_eq!(question["params"]["toolCall"]["content"][1], change);
    editor.choose(&question, "allow_once");
    let question = editor.question();
    editor.choose(&question, "allow_once");
    editor.ended(prompt, "end_turn");
    let updates = editor.updates();
    assert_eq!(plans(&updates), Vec::from_iter(has_list.then(|| json!([["Write", status]]))));
    let calls = cards(&updates).into_iter().filter(|card| card["kind"] != "think");
    // Claude Code writes through a temporary file, which the tracker sees if the machine is busy.
    let calls = calls.filter(|card| !card["title"].to_string().contains("new.txt.tmp."));
    let [edit, shell] = Vec::from_iter(calls).try_into().unwrap();
    assert_eq!([&shell["title"], &shell["status"]], ["mkdir 'a b'", "completed"]);
    assert_eq!((&edit["status"], &edit["content"]), (&json!("completed"), &json!([change])));
    editor.finish(0);
}
on_every_installed_runtime!(a_runtimes_own_task_list_and_calls_are_shown);
