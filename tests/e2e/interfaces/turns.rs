//! A day's work in each interface, and what holds between its turns.

use cavvy_tests::fixture::{Runtime, Tty, User, World, assert_mentions, eventually};
use cavvy_tests::model::{Item, Reply};

use super::{Open, joined};

const DETACH: &str = "\x1c";

impl Open<'_> {
    /// Detaches, and gives the way back.
    fn detach(self) -> impl FnOnce() -> Self {
        let Self { world, runtime, mut tty, session } = self;
        tty.send(DETACH);
        tty.finish(0);
        move || Self { world, runtime, tty: Tty::of(world.cavvy_on_terminal(["attach"])), session }
    }

    /// Waits until a new interface takes keys. Those that come earlier are dropped.
    fn wait_for_restart(&mut self) {
        let state = || self.world.cavvy(["show"]).json().output().json()[0]["state"].clone();
        eventually("the session has a sandbox", || state() == "warm");
        eventually("the interface echoes", || {
            self.tty.send("q");
            self.tty.text().contains("› qqq")
        });
        self.tty.send("\x15");
    }

    fn answer(&mut self, about: &str, answer: &str) {
        self.tty.until(about, |all| all.contains("allow?") && all.contains(about));
        self.tty.line(answer);
    }
}

on_every_installed_runtime!(an_edit_asks_an_interrupt_a_detach_a_headless_turn_and_an_undo);
fn an_edit_asks_an_interrupt_a_detach_a_headless_turn_and_an_undo(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.write("old.txt", "mine\n");
    let mut open = Open::new(&world, runtime, &["--permissions", "edit"]);

    world.model.script([Reply::of([Item::write("new.txt", "made\n")]), Reply::text("Edited.")]);
    open.enter("Make a file.");
    let events = open.turn(2, "done");
    let files = events.last().unwrap()["files"].as_array().unwrap();
    assert_eq!(files.iter().map(|file| &file["path"]).collect::<Vec<_>>(), ["new.txt"]);
    assert!(events.last().unwrap()["cost"].as_f64().unwrap() > 0.0);
    assert_eq!(world.read("new.txt").as_deref(), Some("made\n"));

    let calls = [Reply::shell("touch refused"), Reply::shell("rm old.txt"), Reply::text("Tidied.")];
    world.model.script(calls);
    open.enter("Tidy up.");
    open.answer("touch refused", "n Leave-that-out.");
    open.answer("rm old.txt", "y");
    open.turn(3, "done");
    assert_eq!([world.read("refused"), world.read("old.txt")], [None, None]);
    assert!(world.model.last_request().mentions("Leave-that-out."));

    world.model.script([Reply::of([Item::text("Pondering.\n"), Item::gate("long"), Item::Stall])]);
    open.enter("Take long.");
    world.model.wait_at("long");
    open.tty.until("the hint to interrupt", |all| all.contains("interrupt"));
    open.tty.send("\x1b");
    if runtime == Runtime::Opencode {
        open.tty.wait("again");
        open.tty.send("\x1b");
    }
    open.turn(4, "cancelled");
    world.model.release("long");

    open.tty.send("Unsent-draft");
    open.tty.wait("Unsent-draft");
    let open = open.detach()();
    open.tty.wait("Unsent-draft");
    open.tty.wait("Tidied.");

    let attach = open.detach();
    world.model.script([Reply::text("Headless-reply.")]);
    world.cavvy(["run", "-c", "Go on alone."]).turn().succeeded();
    let request = world.model.last_request();
    assert!(["Make a file.", "Tidied.", "Go on alone."].iter().all(|it| request.mentions(it)));
    let mut open = attach();
    open.tty.wait("Headless-reply.");

    world.cavvy(["undo"]).output().exited(0);
    let files = [world.read("old.txt"), world.read("new.txt")];
    assert_eq!(files, [Some("mine\n".into()), Some("made\n".into())]);
    world.model.script([Reply::text("Last-reply.")]);
    open.enter("What now?");
    open.turn(7, "done");
    let request = world.model.last_request();
    assert!(["Headless-reply.", "From cavvy", "What now?"].iter().all(|it| request.mentions(it)));

    open.enter("/exit");
    open.tty.finish(0);
    world.model.script([Reply::text("After.")]);
    world.resume(&open.session, "And after it?").turn().succeeded();
    assert!(world.model.last_request().mentions("Last-reply."));
    let again = Tty::of(world.cavvy_on_terminal([runtime.name(), "-c"]));
    again.wait("After.");
}

#[test]
fn codex_makes_turns_of_shell_lines_and_compactions_and_outlasts_errors() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let rule = "[[policy]]\nname = 'a'\non = ['input']\nmatches = 'forbidden'\naction = 'deny'";
    let policy = world.write(world.root().join("policy.toml"), rule);
    let mut open = Open::new(&world, Runtime::Codex, &["--policy", policy.to_str().unwrap()]);

    open.enter("!echo mine > own; echo kept > /tmp/mark");
    assert_eq!(joined(&open.turn(2, "done"), "file_change", "path"), "own");

    world.model.script([Reply::error(402, "The-provider-is-broken.")]);
    open.enter("Fail now.");
    open.turn(3, "runtime_error");
    open.dismiss("The-provider-is-broken.");

    let slow = Reply::of([Item::text("Slow.\n"), Item::gate("slow")]);
    world.model.script([slow, Reply::shell("cat /tmp/mark"), Reply::text("Steered.")]);
    open.enter("Take long.");
    world.model.wait_at("slow");
    open.enter("And this too.");
    eventually("the message is journaled", || {
        world.cavvy(["log"]).json().output().out().contains("And this too.")
    });
    world.model.release("slow");
    assert_mentions(&joined(&open.turn(4, "done"), "tool_result", "output"), &["kept"]);
    assert!(world.model.last_request().mentions("And this too."));

    world.model.script([Reply::text("The-summary.")]);
    open.enter("/compact");
    assert_eq!(joined(&open.turn(5, "done"), "done", "text"), "the conversation is summarised");

    // The changed instructions need a new sandbox, which has to open the new conversation.
    open.enter("/new");
    open.tty.until("an empty screen", |all| !all.contains("compacted"));
    world.write("AGENTS.md", "New-instructions.\n");
    world.model.script([Reply::text("Fresh-reply.")]);
    open.enter("Start anew.");
    open.press_enter_until("the reply", |all| all.contains("Fresh-reply."));
    open.turn(6, "done");
    let request = world.model.last_request();
    assert!(request.mentions("New-instructions.") && !request.mentions("The-summary."));

    let calls = world.model.requests().len();
    open.enter("A forbidden word.");
    open.turn(7, "denied");
    assert_eq!(world.model.requests().len(), calls);
}

#[test]
fn between_turns_processes_run_and_their_writes_are_undone_but_git_is_read_only() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    world.write("old.txt", "mine\n");
    world.commit_all();
    let mut open = Open::new(&world, Runtime::Codex, &["--git", "write"]);
    let later =
        "until [ -e go ]; do sleep .05; done; echo late > old.txt; git tag late; echo $? > status";
    let line = format!("git tag early; setsid -f sh -c '{later}' >/dev/null 2>&1; sleep .2");
    world.model.script([Reply::shell(line), Reply::text("Started.")]);
    open.enter("Start it.");
    open.turn(2, "done");

    world.write("go", "");
    eventually("the process has written", || world.read("status").as_deref() == Some("128\n"));
    assert_eq!(world.shell("git tag; cat old.txt"), "early\nlate\n");
    world.cavvy(["undo"]).output().exited(0);
    assert_eq!([world.read("old.txt"), world.read("status")], [Some("mine\n".into()), None]);
}

#[test]
fn a_process_that_holds_gits_index_open_does_not_outlast_its_turn() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    world.write("old.txt", "mine\n");
    world.commit_all();
    let mut open = Open::new(&world, Runtime::Codex, &["--git", "write"]);
    let hold = "touch /tmp/mark; exec 9>>.git/index; setsid -f sleep 600 >/dev/null 2>&1; sleep .2";
    world.model.script([Reply::shell(hold), Reply::text("Held.")]);
    open.enter("Hold it.");
    open.turn(2, "done");
    world.model.script([Reply::shell("ls /tmp/mark || echo new-sandbox"), Reply::text("Looked.")]);
    let turn = world.resume(&open.session, "Look.").turn().succeeded();
    assert_mentions(&turn.tool_output(), &["new-sandbox\n"]);
    open.tty.wait("Looked.");
}

#[test]
fn a_staged_interface_leaves_the_folder_alone_and_a_cancel_restarts_it() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let mut open = Open::new(&world, Runtime::Codex, &["--staged"]);
    let stall = Reply::of([Item::gate("long"), Item::Stall]);
    world.model.script([Reply::shell("echo made > new.txt"), stall]);
    world.cavvy(["resume", &open.session, "--detach", "Make it."]).output().exited(0);
    world.model.wait_at("long");
    world.cavvy(["cancel", &open.session]).output().exited(0);
    open.wait_for_restart();

    world.model.script([Reply::shell("cat new.txt"), Reply::text("Read.")]);
    open.enter("Show it.");
    open.press_enter_until("the reply", |all| all.contains("Read."));
    assert_mentions(&joined(&open.turn(3, "done"), "tool_result", "output"), &["made"]);
    assert_eq!(world.read("new.txt"), None);
    world.cavvy(["apply"]).output().exited(0);
    assert_eq!(world.read("new.txt").as_deref(), Some("made\n"));
}

#[test]
fn a_provider_that_keeps_failing_is_shown_until_it_answers() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let mut open = Open::new(&world, Runtime::Codex, &[]);
    world.model.script([(); 3].map(|()| Reply::error(503, "Overloaded-now.").retry_after(0)));
    world.model.script([Reply::of([Item::gate("back"), Item::text("Back-again.")])]);
    open.enter("Try it.");
    open.tty
        .until("the cause", |all| all.contains("keeps trying") && all.contains("Overloaded-now."));
    world.model.release("back");
    open.tty.wait("Back-again.");
}
