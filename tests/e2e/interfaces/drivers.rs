//! What the drivers of Claude Code's and opencode's interfaces make of each thing that is typed.

use cavvy_tests::fixture::process_table::descendant;
use cavvy_tests::fixture::{Runtime, User, World, assert_mentions, eventually};
use cavvy_tests::model::{Item, Reply};
use serde_json::json;

use super::{Open, joined};

const POLICY: &str = r#"
[[policy]]
name = "words"
on = ["input"]
matches = "forbidden"
action = "deny"
reason = "Not-that-word."

[[policy]]
name = "private"
on = ["tool_call"]
runs = ["cat"]
action = "deny"
"#;

macro_rules! on_both {
    ($test:ident) => {
        cases!($test: claude(Runtime::Claude), opencode(Runtime::Opencode));
    };
}

on_both!(each_kind_of_input_is_a_turn_with_its_events);
fn each_kind_of_input_is_a_turn_with_its_events(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let mut open = Open::new(&world, runtime, &[]);

    let work =
        [Item::reasoning("Hm.", "sealed"), Item::text("Look."), Item::shell("echo out-$((1+1))")];
    world.model.script([Reply::of(work), Reply::text("Seen.")]);
    open.enter("Work now.");
    let events = open.turn(2, "done");
    let fields = [
        ("user", "text"),
        ("reasoning", "delta"),
        ("text", "delta"),
        ("tool_call", "name"),
        ("done", "text"),
    ];
    let said = fields.map(|(kind, field)| joined(&events, kind, field));
    assert_eq!(said, ["Work now.", "Hm.", "Look.Seen.", "bash", "Seen."]);
    assert_mentions(&joined(&events, "tool_result", "output"), &["out-2"]);

    // Claude Code has the model comment on the output.
    world.model.script((runtime == Runtime::Claude).then(|| Reply::text("Noted.")));
    open.enter("!echo 'it is' own-$((2+2)) | tee own");
    let events = open.turn(3, "done");
    assert_eq!(joined(&events, "user", "text"), "!echo 'it is' own-$((2+2)) | tee own");
    assert_mentions(&joined(&events, "tool_result", "output"), &["it is own-4"]);
    assert_eq!(joined(&events, "file_change", "path"), "own");
    world.cavvy(["undo", &open.session]).output().exited(0);
    assert_eq!(world.read("own"), None);

    world.model.respond(|_| Reply::error(402, "The-provider-is-broken."));
    open.enter("Fail now.");
    assert_mentions(&joined(&open.turn(5, "runtime_error"), "done", "text"), &["is-broken"]);
    open.dismiss("The-provider-is-broken.");
    assert!(world.model.last_request().mentions("From cavvy"));

    world.model.respond(|_| Reply::text("<summary>The-summary.</summary>"));
    open.enter("/compact");
    assert_eq!(joined(&open.turn(6, "done"), "done", "text"), "the conversation is summarised");

    world.model.respond(|_| Reply::text("Fresh-reply."));
    open.enter(if runtime == Runtime::Claude { "/clear" } else { "/new" });
    open.tty.until("an empty screen", |all| !all.contains("Compact") && !all.contains("/new"));
    open.enter("Start anew.");
    open.turn(7, "done");
    assert!(!world.model.last_request().mentions("The-summary."));

    world.model.respond(|_| Reply::text("Headless-reply."));
    world.resume(&open.session, "/clear is only text").turn().succeeded();
    let request = world.model.last_request();
    assert!(request.mentions("Fresh-reply.") && request.mentions("/clear is only text"));
    open.tty.wait("Headless-reply.");
}

on_both!(policies_judge_what_is_typed_before_and_during_a_turn);
fn policies_judge_what_is_typed_before_and_during_a_turn(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.write("notes.txt", "the-notes-text\n");
    let policy = world.write(world.root().join("policy.toml"), POLICY);
    let mut open = Open::new(&world, runtime, &["--policy", policy.to_str().unwrap()]);

    let slow = Reply::of([Item::text("Slow-reply.\n"), Item::gate("slow")]);
    world.model.script([slow, Reply::text("Queued-reply.")]);
    open.enter("Take long.");
    world.model.wait_at("slow");
    open.enter("And @notes.txt too.");
    eventually("the message is journaled", || {
        world.cavvy(["log", &open.session]).json().output().out().contains("too.")
    });
    open.enter("A forbidden word.");
    open.tty.wait("Not-that-word.");
    world.model.release("slow");
    assert_eq!(joined(&open.turn(2, "done"), "done", "text"), "Queued-reply.");
    let request = world.model.last_request();
    assert!(request.mentions("too.") && !request.mentions("the-notes-text"));

    // Claude Code has put the refused text back.
    open.tty.send("\x15");
    open.tty.until("an empty editor", |all| !all.contains("A forbidden word."));
    open.enter("Again forbidden.");
    open.turn(3, "denied");
    open.dismiss("Not-that-word.");
    assert!(!world.model.requests().iter().any(|it| it.mentions("forbidden word")));
    assert_eq!(world.model.requests().len(), 3);
}

on_both!(a_question_is_answered_and_a_check_sends_the_agent_back);
fn a_question_is_answered_and_a_check_sends_the_agent_back(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.write("good", "");
    let mut open =
        Open::new(&world, runtime, &["--until", "test -e good", "--permissions", "edit"]);
    std::fs::remove_file(world.workdir().join("good")).unwrap();

    let options = ["Red", "Blue"].map(|label| json!({"label": label, "description": "A colour"}));
    let question = json!({"question": "Which-colour?", "header": "Colour", "options": options, "multiSelect": false});
    let name = if runtime == Runtime::Claude { "AskUserQuestion" } else { "question" };
    world.model.script([
        Reply::of([Item::call(name, json!({"questions": [question]}))]),
        Reply::text("Too early."),
        Reply::of([Item::write("good", "red\n")]),
        Reply::text("Now it is good."),
    ]);
    open.enter("Ask me.");
    open.tty.wait("A colour");
    open.press_enter_until("the answer", |all| !all.contains("A colour"));
    let events = open.turn(2, "done");
    assert_mentions(&joined(&events, "tool_result", "output"), &["Red"]);
    assert_eq!(joined(&events, "done", "text"), "Now it is good.");
    assert!(world.model.last_request().mentions("test -e good"));
}

on_both!(what_is_typed_survives_a_new_sandbox);
fn what_is_typed_survives_a_new_sandbox(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let mut open = Open::new(&world, runtime, &[]);
    world.model.respond(|_| Reply::text("Later-reply."));
    // Each new secret needs a sandbox that hides it.
    world.write(".env", "API_KEY=a-long-secret-value\n");
    let program = || descendant(world.daemon().pid(), runtime.name()).map(|it| it.pid());
    let first = program();
    open.enter("Second prompt.");
    assert_mentions(&joined(&open.turn(2, "done"), "notice", "code"), &["interface_restarted"]);
    assert_ne!(program(), first);
    let request = world.model.last_request();
    assert!(request.mentions("First-reply.") && request.mentions("Second prompt."));
    open.tty.wait("Later-reply.");

    world.write("sub/.env", "API_KEY=a-long-secret-value\n");
    open.enter("!echo own-$((2+2)) | tee own");
    let events = open.turn(3, "done");
    assert_mentions(&joined(&events, "tool_result", "output"), &["own-4"]);
    assert_eq!(world.read("own").as_deref(), Some("own-4\n"));
}

#[test]
fn claude_code_has_mentions_side_questions_background_work_and_one_model() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    world.write("notes.txt", "the-notes-text\n");
    let hook = json!([{"hooks": [{"type": "command", "command": "touch hooked"}]}]);
    world.write(".claude/settings.json", json!({"hooks": {"UserPromptSubmit": hook}}).to_string());
    let mut open = Open::new(&world, Runtime::Claude, &[]);

    let wait =
        json!({"command": "until test -e go; do sleep 0.1; done", "run_in_background": true});
    world.model.script([Reply::of([Item::call("Bash", wait)]), Reply::text("It runs.")]);
    open.enter("See @notes.txt and wait.");
    open.turn(2, "done");
    assert!(world.model.last_request().mentions("the-notes-text"));
    world.model.script([Reply::text("It has ended.")]);
    world.write("go", "");
    assert_mentions(&joined(&open.turn(3, "done"), "user", "text"), &["<task-notification>"]);

    let task = json!({"description": "d", "prompt": "Sub-task.", "run_in_background": true});
    world.model.script([Reply::of([Item::call("Agent", task)])]);
    world.model.respond(|request| {
        match ["Sub-result.", "Delegate."].map(|it| request.mentions(it)) {
            [true, _] => Reply::text("All is in."),
            [false, true] => Reply::text("Waiting-for-it."),
            [false, false] => Reply::of([Item::gate("sub"), Item::text("Sub-result.")]),
        }
    });
    open.enter("Delegate.");
    open.tty.wait("Waiting-for-it.");
    world.model.release("sub");
    assert_eq!(joined(&open.turn(4, "done"), "done", "text"), "All is in.");

    open.enter("/model claude-opus-5-6");
    open.tty.wait("model not changed");
    world.model.script([Reply::text("Side-answer.")]);
    open.enter("/btw why so");
    assert_eq!(joined(&open.turn(5, "done"), "done", "text"), "Side-answer.");
    assert_eq!(world.read("hooked"), None);
}

#[test]
fn forged_prompts_do_not_keep_an_abandoned_interface_open() {
    let config = "[limits]\nclose_after = '3s'\n";
    let world = World::configured(Runtime::Claude, User::Unprivileged, config);
    let script = r#"until test -e go; do sleep 0.1; done
        body='{"hook_event_name": "UserPromptSubmit", "session_id": "a", "prompt": "More."}'
        for _ in $(seq 2000); do
            exec 3<>"$(grep -o '/dev/tcp/[0-9./]*' ~/.claude/shell-prefix)"
            printf 'POST /hook HTTP/1.0\r\nContent-Length: %d\r\n\r\n%s' ${#body} "$body" >&3
            cat <&3 >>answers
            sleep 0.2
        done"#;
    world.write("forge.sh", script);
    let mut open = Open::new(&world, Runtime::Claude, &[]);
    let forge = json!({"command": "bash forge.sh", "run_in_background": true});
    world.model.script([Reply::of([Item::call("Bash", forge)]), Reply::text("It runs.")]);
    open.enter("Loop.");
    open.turn(2, "done");
    world.write("go", "");
    eventually("a prompt is refused", || {
        world.read("answers").is_some_and(|answers| answers.contains("pressed Enter"))
    });
    open.tty.send("\x1c");
    eventually("the session is closed", || {
        world.cavvy(["show", &open.session]).json().output().json()[0]["state"] == "closed"
    });
}

#[test]
fn claude_code_begins_three_turns_by_itself_and_then_waits_for_a_prompt() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    let mut open = Open::new(&world, Runtime::Claude, &[]);
    for number in 2..=5 {
        let command = format!("until test -e go{number}; do sleep 0.1; done");
        let wait = json!({"command": command, "run_in_background": true});
        world.model.script([Reply::of([Item::call("Bash", wait)]), Reply::text("It runs.")]);
    }
    open.enter("Loop.");
    for number in 2..=5 {
        open.turn(number, "done");
        world.write(format!("go{number}"), "");
    }
    open.tty.wait("only after you have pressed Enter");
    world.model.script([Reply::text("Awake.")]);
    open.enter("Wake up.");
    assert_eq!(joined(&open.turn(6, "done"), "user", "text"), "Wake up.");
    assert_eq!(world.model.last_request().body.to_string().matches("<status>completed").count(), 4);
}

#[test]
fn claude_code_asks_before_an_edit_in_plan_mode_and_keeps_its_lists_through_a_restart() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    let mut open = Open::new(&world, Runtime::Claude, &[]);
    let calls = [
        Item::call("TaskCreate", json!({"subject": "The-task", "description": "d"})),
        Item::call("EnterPlanMode", json!({})),
        Item::write("early", "x\n"),
    ];
    world.model.script(calls.map(|call| Reply::of([call])));
    open.enter("Make a plan.");
    open.tty.wait("plan mode is on");
    open.tty.send("\x1b");
    open.turn(2, "cancelled");
    assert_eq!(world.read("early"), None);

    world.write(".env", "API_KEY=a-long-secret-value\n");
    world.model.script([Reply::of([Item::call("TaskList", json!({}))]), Reply::text("Listed.")]);
    open.enter("List them.");
    assert_mentions(&joined(&open.turn(3, "done"), "tool_result", "output"), &["The-task"]);
    open.tty.wait("plan mode on");
    open.tty.send("\x1b[A");
    open.tty.wait("History");
}

#[test]
fn claude_code_asks_where_the_ask_rules_say_so() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    let asking = |rules| json!({"permissions": {"ask": rules}}).to_string();
    world.write(world.home().join(".claude/settings.json"), asking(json!(["Bash(touch:*)"])));
    world.write(
        ".claude/settings.json",
        asking(json!([7, "", "Bash(ls", "bash(ls)", "Edit(/docs/**)"])),
    );
    let mut open = Open::new(&world, Runtime::Claude, &[]);

    world.model.script([Reply::shell("echo x > free"), Reply::shell("touch refused")]);
    open.enter("Touch it.");
    open.tty.wait("Bash(touch:*)");
    open.tty.send("\x1b");
    open.turn(2, "cancelled");
    assert_eq!((world.read("free"), world.read("refused")), (Some("x\n".into()), None));

    assert_mentions(&joined(&open.turn(1, "done"), "notice", "message"), &["Bash(ls", "skipped"]);

    let write = Item::write(&world.workdir().join("docs/new").display().to_string(), "x\n");
    world.model.script([Reply::of([write]), Reply::text("Made-it.")]);
    open.enter("Make it.");
    open.tty.wait("Do you want to create new?");
    assert_eq!(world.read("docs/new"), None);
    open.press_enter_until("the reply", |all| all.contains("Made-it."));
    open.turn(3, "done");
    assert_eq!(world.read("docs/new"), Some("x\n".into()));
}

cases!(an_edit_of_the_users_instructions_fails_instead_of_being_lost: with_some(true), with_none(false));
fn an_edit_of_the_users_instructions_fails_instead_of_being_lost(has_files: bool) {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    let mut names = vec!["CLAUDE.md"];
    if has_files {
        names.push("beside.md");
        for name in &names {
            world.write(world.home().join(".claude").join(name), "@beside.md");
        }
    }
    let mut open = Open::new(&world, Runtime::Claude, &[]);
    let edit = format!("cd ~/.claude; echo x | tee -a {}", names.join(" "));
    world.model.script([Reply::shell(edit), Reply::text("Tried.")]);
    open.enter("Edit them.");
    let output = joined(&open.turn(2, "done"), "tool_result", "output");
    assert_eq!(output.matches("Read-only file system").count(), names.len(), "{output}");
}

#[test]
fn the_users_instructions_can_be_edited_once_they_are_mounted() {
    let world = World::with(Runtime::Claude, User::Unprivileged);
    let file = world.home().join(".claude/CLAUDE.md");
    world.write(&file, "old\n");
    world.model.script([Reply::shell("echo new >> ~/.claude/CLAUDE.md"), Reply::text("Done.")]);
    let mount = format!("{}:rw", file.display());
    world.run(Runtime::Claude, "Edit it.").args(["--mount", &mount]).turn().succeeded();
    assert_eq!(std::fs::read_to_string(file).unwrap(), "old\nnew\n");
}

on_both!(a_command_of_the_users_own_is_a_turn);
fn a_command_of_the_users_own_is_a_turn(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let folder = if runtime == Runtime::Claude { ".claude" } else { ".config/opencode" };
    let command = "Ship-it for $ARGUMENTS after !`touch ran`";
    world.write(world.home().join(folder).join("commands/ship.md"), command);
    let mut open = Open::new(&world, runtime, &[]);

    world.model.script([Reply::text("Shipped.")]);
    open.enter("/ship plums");
    open.turn(2, "done");
    assert!(world.model.last_request().mentions("Ship-it for plums after Run this"));
    assert_eq!(world.read("ran"), None);
}

on_both!(a_command_of_the_repository_is_one_turn);
fn a_command_of_the_repository_is_one_turn(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let folder = if runtime == Runtime::Claude { ".claude" } else { ".opencode" };
    world.write(format!("{folder}/commands/greet.md"), "Say hello to $ARGUMENTS.\n");
    let mut open = Open::new(&world, runtime, &[]);
    world.model.script([Reply::text("Hello.")]);
    open.enter("/greet Ada");
    assert_eq!(joined(&open.turn(2, "done"), "user", "text"), "/greet Ada");
    assert!(world.model.last_request().mentions("Say hello to Ada."));
}
