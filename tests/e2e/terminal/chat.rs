//! `cavvy chat` as a conversation: editing, steering, commands and ways to leave.

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions, eventually};
use cavvy_tests::model::{Item, Reply};
use rustix::process::Signal;
use serde_json::json;

use super::screen::Screen;
use super::{BUILTIN, ask_on, last_message, world};

pub fn chat(world: &World, options: &[&str]) -> Screen {
    let mut chat = Screen::of(world.cavvy_on_terminal(["chat"]).args(BUILTIN).args(options));
    chat.ready(0);
    chat
}

fn stalled(gate: &str) -> Reply {
    Reply::of([Item::gate(gate), Item::text(format!("Past {gate}."))])
}

#[test]
fn it_greets_streams_edits_pastes_and_remembers() {
    let world = world();
    let mut chat = chat(&world, &["--name", "Ada", "--permissions", "read-only"]);
    let workdir = world.workdir().display().to_string();
    let greeting = ["Ada (builtin)", "openai/gpt-5.5", &workdir, "read-only", "ready · $0.00"];
    assert_mentions(&chat.text(), &greeting);

    let long = "word ".repeat(50);
    world.model.script([Reply::of([Item::text(&long), Item::gate("half"), Item::text("end.")])]);
    chat.line("wrong\x17bc\x01a\x05d");
    chat.wait("word", 50);
    chat.wait("running", 1);
    chat.process.send("a draft");
    chat.wait("> a draft", 1);
    world.model.release("half");
    chat.ready(1);
    assert_mentions(&last_message(&world.model.last_request()), &["\"abcd\""]);
    assert_eq!(
        ["word", "word end.", "abcd", "a draft"].map(|text| chat.count(text)),
        [50, 1, 1, 1]
    );

    world.model.script([Reply::text("Pasted."), Reply::text("Again.")]);
    chat.process.send("\x15\x1b[200~one\r/quit\rthree\x1b[201~");
    chat.wait("> one\n  /quit\n  three", 1);
    chat.line("");
    chat.ready(2);
    assert!(world.model.last_request().mentions("one\n/quit\nthree"));
    assert_eq!(world.model.requests().len(), 2);
    let session = chat.session();
    assert_mentions(&chat.quit(), &[&format!("cavvy chat {session}")]);
    world.assert_no_process_left();

    let mut again = Screen::of(world.cavvy_on_terminal(["chat", &session[..6]]));
    again.ready(2);
    assert_mentions(&again.text(), &["Ada", "> abcd", "Pasted."]);
    again.line("\x1b[A\x1b[A\x1b[A");
    again.ready(3);
    assert_mentions(&last_message(&world.model.last_request()), &["one\\n/quit\\nthree"]);
    again.end(0, |chat| chat.process.send("\x04"));
}

#[test]
fn its_commands_show_and_undo_changes() {
    let world = world();
    world.write("notes", "old\n");
    world.model.script([Reply::shell("echo new > notes"), Reply::text("Edited.")]);
    let mut chat = chat(&world, &[]);
    chat.line("Edit.");
    chat.ready(1);
    assert_mentions(&chat.text(), &["▸ bash echo new > notes", "modified notes +1 -1"]);
    for (command, shown) in [
        ("/di\t", "+++ b/notes"),
        ("/cost", "2 model calls, 200 tokens in, 20 out"),
        ("/help", "/detach"),
        ("/qiut", "`/qiut` is not a command"),
        ("/undo", "undo of turn 1"),
    ] {
        assert_eq!(chat.count(shown), 0, "{shown}");
        chat.line(command);
        chat.wait(shown, 1);
    }
    chat.ready(2);
    assert_eq!((world.read("notes").unwrap(), world.model.requests().len()), ("old\n".into(), 2));

    // A session that was closed from elsewhere goes on.
    let session = chat.session();
    world.cavvy(["close", &session]).output().exited(0);
    world.model.script([stalled("detached")]);
    chat.line("More.");
    world.model.wait_at("detached");
    assert_mentions(&chat.end(0, |chat| chat.line("/detach")), &["The turn goes on"]);

    let mut again = Screen::of(world.cavvy_on_terminal(["chat", &session]));
    again.wait("running", 1);
    world.model.release("detached");
    again.ready(3);
    assert_mentions(&again.quit(), &["> More.", "Past detached."]);
}

#[test]
fn a_line_during_a_turn_steers_it_and_one_at_its_end_is_the_next_prompt() {
    let world = world();
    let work = Reply::of([Item::gate("work"), Item::shell("true")]);
    world.model.script([work, Reply::text("Steered.")]);
    let mut chat = chat(&world, &[]);
    chat.line("Begin.");
    world.model.wait_at("work");
    chat.line("Use tabs.");
    chat.line("And be brief.");
    // The second leaves the queue only once the first has been confirmed.
    chat.until("the queue to empty", |all| {
        all.contains("be brief.\n\n>") && !all.contains("to send")
    });
    world.model.release("work");
    chat.wait("Steered.", 1);
    assert!(world.model.requests()[1].mentions("The owner says: Use tabs."));
    assert_eq!(chat.count("Use tabs."), 1);
    chat.quit();

    // A stopped chat learns of the line and of the turn's end at the same moment.
    let world = super::world();
    world.model.script([stalled("ending"), Reply::text("Second turn.")]);
    let mut chat = self::chat(&world, &[]);
    let session = chat.session();
    chat.line("Begin.");
    world.model.wait_at("ending");
    chat.process.signal(Signal::STOP);
    chat.line("Just too late.");
    world.model.release("ending");
    world.cavvy(["attach", &session]).output().exited(0);
    chat.process.signal(Signal::CONT);
    chat.ready(2);
    assert_mentions(&last_message(&world.model.last_request()), &["\"Just too late.\""]);
    assert_eq!(chat.count("Just too late."), 1);
    chat.quit();
}

#[test]
fn a_goal_shows_its_tasks_and_its_report() {
    let world = world();
    let call = |name, input| Reply::of([Item::call(name, input)]);
    world.model.script([
        call("save_task_list", json!({"tasks": [{"title": "Read"}, {"title": "Mend"}]})),
        call("update_task", json!({"index": 0, "done": true, "note": "it is short"})),
        call("finish", json!({"status": "blocked", "summary": "no glue", "report": {"left": 1}})),
    ]);
    let mut chat = chat(&world, &["--goal"]);
    chat.line("Mend it.");
    chat.ready(1);
    let shown = ["[ ] Mend", "[x] Read · it is short", "✗ blocked", "report {\"left\":1}"];
    assert_mentions(&chat.text(), &shown);
    assert!(chat.text().trim_end().ends_with("1/2 tasks"), "{}", chat.text());
    assert_eq!(chat.count("BLOCKED: no glue"), 1, "{}", chat.text());
    let shown = world.cavvy(["show", &chat.session()]).output().exited(0).out();
    assert_mentions(&shown, &["Mend it.", "1/2 tasks", "[x] Read", "[ ] Mend"]);
    chat.quit();
}

#[test]
fn ctrl_c_cancels_the_turn_and_every_way_out_restores_the_terminal() {
    let world = world();
    let last_stop = |session: &str| {
        let shown = world.cavvy(["show", session]).json().output().exited(0).json();
        (shown[0]["state"].clone(), shown[0]["last_stop_reason"].clone())
    };
    let running = |gate| {
        world.model.script([stalled(gate)]);
        let mut chat = chat(&world, &[]);
        chat.line("Begin.");
        world.model.wait_at(gate);
        (chat.session(), chat)
    };

    chat(&world, &[]).end(1, |chat| chat.process.signal(Signal::QUIT));
    chat(&world, &[]).quit();
    assert_eq!(world.cavvy(["ls"]).json().output().json().len(), 0, "an empty session is left");

    let (_, mut chat) = running("first");
    chat.process.send("\x03");
    chat.ready(1);
    assert_mentions(&chat.text(), &["■ cancelled"]);
    world.model.script([Reply::text("Still here.")]);
    chat.line("a draft\x03Go on.");
    chat.ready(2);
    assert!(!world.model.last_request().mentions("draft"));
    chat.process.signal(Signal::TSTP);
    chat.until("the footer to go", |all| !all.contains("ready"));
    let stat = format!("/proc/{}/stat", chat.process.pid());
    eventually("it stops", || std::fs::read_to_string(&stat).unwrap().contains(") T "));
    chat.process.signal(Signal::CONT);
    chat.ready(2);
    chat.end(130, |chat| chat.process.send("\x03\x03"));

    let (session, chat) = running("second");
    chat.end(1, |chat| chat.process.signal(Signal::TERM));
    assert_eq!(last_stop(&session), (json!("closed"), json!("cancelled")));

    let (session, chat) = running("third");
    chat.end(129, |chat| chat.process.signal(Signal::HUP));
    eventually("it is closed", || last_stop(&session) == (json!("closed"), json!("cancelled")));
}

#[test]
fn it_works_on_a_dumb_terminal_and_from_a_pipe() {
    let world = world();
    let policy = ask_on(&world, "tool_call:bash");
    let options = ["--policy", &policy];
    world.model.script([Reply::shell("touch made"), Reply::text("Made.")]);
    let dumb = world.cavvy_on_terminal(["chat"]).env("TERM", "dumb").args(BUILTIN).args(options);
    let mut dumb = Screen::of(dumb);
    dumb.ready(0);
    dumb.line("Make it.");
    dumb.answer(1, "y");
    dumb.ready(1);
    assert!(!dumb.process.stdout_from(0).contains(&0x1b));
    assert_mentions(&dumb.end(0, |chat| chat.process.send("\x04")), &["✓ approved", "Made."]);
    assert!(world.read("made").is_some());

    let piped = || world.cavvy(["chat"]).args(BUILTIN).args(options);
    world.model.script([Reply::text("One."), Reply::text("Two.")]);
    let output = piped().input("first\r\n\nsecond").output().exited(0);
    assert_eq!(output.out(), "One.\nTwo.\n");
    assert!(world.model.last_request().mentions("One."));

    // A line from a pipe is never an answer.
    world.model.script([Reply::shell("touch unasked"), Reply::text("Why?")]);
    let events = piped().json().input("Make it.\ny\n").output().exited(1).json();
    let done = events.iter().filter(|event| event["type"] == "done");
    assert_eq!(done.map(|done| &done["stop_reason"]).collect::<Vec<_>>(), ["denied", "done"]);
    assert_eq!(world.read("unasked"), None);
    world.assert_no_process_left();
}

#[test]
fn it_shows_what_a_running_turn_has_cost() {
    let prices =
        format!("[prices.'{}']\ninput = 0\noutput = 100000", Runtime::Builtin.model_name());
    let world = World::configured(Runtime::Builtin, User::Unprivileged, &prices);
    world.model.script([Reply::shell("true"), Reply::of([Item::Stall])]);
    let mut chat = chat(&world, &[]);
    chat.line("Go.");
    chat.wait("running · $1.00", 1);
    chat.line("/cost");
    chat.wait("The session has cost $1.00.", 1);
    chat.end(0, |chat| chat.line("/quit"));
}
