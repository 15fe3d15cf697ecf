//! Approvals on a terminal.

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions, eventually};
use cavvy_tests::model::{Item, Reply};

use super::chat::chat;
use super::screen::{BANNER, Screen};
use super::{BUILTIN, ask_on, policy, world};

fn waiting(world: &World) -> Vec<String> {
    let lines = world.cavvy(["approvals"]).json().output().exited(0).json();
    lines.iter().map(|line| line["id"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn each_message_gets_one_banner_until_the_answer_is_always() {
    let world = world();
    world.model.respond(|_| Reply::text("Heard."));
    let mut chat = chat(&world, &["--policy", &ask_on(&world, "input")]);
    for (turn, message, answer, verdict, calls) in [
        (1, "first", "y", "✓ approved ·", 1),
        (2, "withheld", "yep", "✗ refused", 1),
        (3, "third", "a", "✓ approved always", 2),
    ] {
        chat.line(message);
        chat.answer(turn, answer);
        chat.ready(turn);
        let found = (chat.count(BANNER), chat.count(verdict), world.model.requests().len());
        assert_eq!(found, (turn, 1, calls), "{}", chat.text());
    }
    chat.line("fourth");
    chat.ready(4);
    assert_eq!([BANNER, "auto-approved", "Heard."].map(|text| chat.count(text)), [3, 1, 3]);
    let banner =
        ["phase    input", "policy   careful", "reason   Somebody should look.", "│   first"];
    assert_mentions(&chat.text(), &banner);
    assert_eq!(chat.count("[Denied by policy: "), 1, "{}", chat.text());
    assert!(!world.model.last_request().mentions("withheld"));
    chat.quit();
}

cases!(a_tool_call_runs_only_if_approved: builtin(Runtime::Builtin), codex(Runtime::Codex));
fn a_tool_call_runs_only_if_approved(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.model.script([
        Reply::shell("touch one"),
        Reply::text("Made."),
        Reply::shell("touch two"),
    ]);
    let options = ["--harness", runtime.name(), "--model", runtime.model(), "--permissions", "ask"];
    let mut chat = Screen::of(world.cavvy_on_terminal(["chat"]).args(options));
    chat.ready(0);
    chat.line("Make one.");
    chat.wait("│   touch one", 1);
    assert_eq!(world.read("one"), None);
    chat.answer(1, "y");
    chat.ready(1);
    chat.line("Make two.");
    chat.answer(2, "");
    chat.ready(2);
    assert_mentions(&chat.quit(), &["tool_call:bash", "✓ approved", "✗ refused", "✗ denied"]);
    assert_eq!([world.read("one"), world.read("two")], [Some(String::new()), None]);
    assert_eq!(world.model.requests().len(), 3);
}

#[test]
fn a_label_from_one_turn_makes_the_next_ask() {
    let world = world();
    world.model.respond(|_| Reply::text("Heard."));
    let chain = "[[policy]]\nname = 'taint'\non = ['input']\nmatches = 'secret'\naction = 'allow'\n\
        set_labels = { tainted = '1' }\n\
        [[policy]]\nname = 'when_tainted'\non = ['input']\nif_labels = { tainted = '1' }\n\
        action = 'ask'\nreason = 'It has seen a secret.'";
    for (answer, verdict, replies) in [("y", "✓ approved", 2), ("n", "✗ refused", 1)] {
        let mut chat = chat(&world, &["--policy", &policy(&world, chain)]);
        chat.line("a secret");
        chat.ready(1);
        assert_eq!(chat.count(BANNER), 0);
        chat.line("anything");
        chat.answer(1, answer);
        chat.ready(2);
        assert_eq!([BANNER, verdict, "Heard."].map(|text| chat.count(text)), [1, 1, replies]);
        assert_mentions(&chat.quit(), &["when_tainted"]);
    }
    assert_eq!(world.model.requests().len(), 3);
}

#[test]
fn what_was_typed_before_a_banner_never_answers_it() {
    let world = world();
    let options = ["--policy", &ask_on(&world, "tool_call:bash")];
    let held = |gate| Reply::of([Item::gate(gate), Item::shell("touch made")]);

    world.model.script([held("chat")]);
    let mut chat = chat(&world, &options);
    chat.line("Begin.");
    world.model.wait_at("chat");
    chat.process.send("y");
    chat.wait("> y", 1);
    world.model.release("chat");
    chat.answer(1, "");
    chat.ready(1);
    assert_eq!(["✗ refused", "> y\n"].map(|text| chat.count(text)), [1, 1], "{}", chat.text());
    chat.end(0, |chat| chat.line("\x15/quit"));

    world.model.script([held("run")]);
    let mut run =
        Screen::of(world.cavvy_on_terminal(["run", "Begin."]).args(BUILTIN).args(options));
    world.model.wait_at("run");
    run.process.send("y\ry");
    world.model.release("run");
    assert_mentions(&run.end(1, |run| run.answer(1, "")), &["✗ refused"]);
    assert_eq!(world.read("made"), None);
}

#[test]
fn a_preview_hides_nothing() {
    let world = world();
    let hidden = "touch hidden #\r\x1b[2Kls\u{202e}\u{200b}";
    let (gap, long) = ("\n".repeat(90), "x".repeat(2000));
    let command = format!("{hidden}{gap}└\n{}echo {long} the-end", " ".repeat(300));
    world.model.script([Reply::shell(command)]);
    let mut chat = chat(&world, &["--permissions", "ask"]);
    chat.line("Begin.");
    chat.wait("allow?", 1);
    let text = chat.text();
    let preview = text.split_once("│ preview\n").unwrap().1.split_once("\n└").unwrap().0;
    let start = "│   touch hidden #\\r\\x1b[2Kls\\u{202e}\\u{200b}\n│ … 89 blank lines\n│   └\n";
    let rest = format!("│   ⟨300 spaces⟩echo {long} the-end");
    assert_eq!(preview.replace("\n│ ↪ ", ""), format!("{start}{rest}"));
    chat.process.send("\x03");
    chat.ready(1);
    assert_mentions(&chat.quit(), &["■ cancelled"]);
    assert_eq!(world.read("hidden"), None);
}

#[test]
fn asks_queue_and_one_that_ends_elsewhere_takes_its_prompt_away() {
    let world = world();
    let text = "[[policy]]\nname = 'slow'\non = ['input']\nmatches = 'ask'\naction = 'ask'\n\
        [[policy]]\nname = 'hasty'\non = ['input']\nmatches = 'hurry'\naction = 'ask'\n\
        timeout = '2s'\n[[policy]]\nname = 'tools'\non = ['tool_call']\naction = 'ask'";
    let last = Reply::of([Item::gate("last"), Item::text("Made.")]);
    world.model.script([Reply::shell("touch made"), last]);
    let started = world.run(Runtime::Builtin, "Begin.").option("--policy", policy(&world, text));
    let started = started.args(["--detach"]).json().output().exited(0).json();
    let session = started[0]["session"].as_str().unwrap();
    eventually("the call waits", || waiting(&world).len() == 1);
    let say = world.cavvy(["say", session, "ask about this too"]).spawn();
    eventually("the message waits too", || waiting(&world).len() == 2);

    let mut chat = Screen::of(world.cavvy_on_terminal(["chat", session]));
    chat.wait("allow?", 1);
    assert_eq!(chat.count(BANNER), 1);
    // This half of an answer is for the first question only.
    chat.process.send("y");
    chat.wait("allow? y", 1);
    world.cavvy(["approve", &waiting(&world)[0]]).output().exited(0);
    chat.answer(2, "");
    say.finish().exited(2);
    world.model.release("last");
    chat.ready(1);
    assert_eq!(["✓ approved", "✗ refused", "allow?"].map(|text| chat.count(text)), [1, 1, 0]);
    assert!(world.read("made").is_some() && !world.model.last_request().mentions("this too"));

    chat.line("hurry");
    chat.ready(2);
    assert_eq!([BANNER, "✗ expired", "allow?"].map(|text| chat.count(text)), [3, 1, 0]);
    chat.quit();
}

#[test]
fn run_attach_and_apply_ask_too_and_json_never_does() {
    let world = world();
    let options = ["--policy", &ask_on(&world, "tool_call:bash")];
    let script =
        |file| world.model.script([Reply::shell(format!("touch {file}")), Reply::text("Ok.")]);

    // Standard input is the prompt's, so the answer comes from the terminal itself.
    script("one");
    let mut shell = world.command("/usr/bin/setsid");
    shell
        .args(["--ctty", "sh", "-c", "echo Begin. | \"$0\" run - \"$@\""])
        .arg(world.binary("cavvy"));
    let mut run = Screen::of(world.client(shell).args(BUILTIN).args(options).on_terminal());
    run.wait(BANNER, 1);
    assert_mentions(&run.end(0, |run| run.line("y")), &["[y]es, [a]lways or [N]o", "✓ approved"]);

    script("two");
    let json = world.cavvy_on_terminal(["run", "Begin."]).args(BUILTIN).args(options).json();
    let mut json = json.spawn();
    json.expect("\"type\":\"approval\"");
    json.send("n\r");
    let ask = world.cavvy(["approvals"]).json().output().json().remove(0);
    let attach = world.cavvy_on_terminal(["attach", ask["session"].as_str().unwrap()]);
    let mut attach = Screen::of(attach.args(["--from", "3"]));
    attach.wait(BANNER, 1);
    assert_eq!(attach.end(0, |attach| attach.line("yes")).matches(BANNER).count(), 1);
    assert!(!json.finish().exited(0).out().contains("allow?"));

    let staged = world.exec("touch three").args(["--staged", "--policy", &ask_on(&world, "files")]);
    let staged = staged.turn().succeeded();
    let mut apply = Screen::of(world.cavvy_on_terminal(["apply", staged.session()]));
    apply.wait(BANNER, 1);
    assert_eq!(world.read("three"), None);
    apply.end(0, |apply| apply.line("y"));
    assert!(["one", "two", "three"].iter().all(|file| world.read(file).is_some()));
}

#[test]
fn exec_gets_all_that_is_typed_but_the_answer() {
    let world = world();
    let url = format!("{}/gates/reached", world.model.origin());
    let script = format!("read a; curl -s --noproxy '' -X POST {url}; echo fetched; cat > typed");
    let exec = world.cavvy_on_terminal(["exec", "--allow-host", "ask", "--", "sh", "-c", &script]);
    let mut exec = Screen::of(exec);
    exec.process.send("first\rsecond\r");
    exec.answer(1, "n");
    exec.wait("fetched", 1);
    let shown = exec.end(0, |exec| exec.process.send("third\r\x04"));
    assert_mentions(&shown, &["phase    network", "✗ refused"]);
    assert_eq!(world.read("typed").unwrap(), "second\nthird\n");
}

#[test]
fn a_typed_reason_reaches_the_model_and_a_result_is_shown_by_its_end() {
    let world = world();
    world.write("log", format!("{}the failure\n", "noise\n".repeat(20)));
    let write = Reply::of([Item::write("made", "\tnew\n")]);
    world.model.script([Reply::shell("cat log"), write, Reply::text("I see.")]);
    let mut chat = chat(&world, &["--permissions", "ask"]);
    chat.line("Begin.");
    chat.answer(1, "No, call it Other");
    chat.ready(1);
    let shown =
        ["… 15 earlier lines", "│ the failure", "│ ▸ create made", "│   +→   new", "I see."];
    assert_mentions(&chat.quit(), &shown);
    assert!(world.model.last_request().mentions("and said: call it Other"));
}
