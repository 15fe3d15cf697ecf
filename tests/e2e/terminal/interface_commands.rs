//! What `cavvy codex` and its kin do around the interface: refusals, notices, detaching and the summary.

use cavvy_tests::fixture::{Runtime, Tty, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply};

#[test]
fn an_interface_needs_a_terminal_and_a_session_of_its_own_harness() {
    let world = super::world();
    world.cavvy(["claude"]).refused("INVALID_REQUEST").mentions(&["cavvy run --harness claude"]);
    world.model.script([Reply::text("Hello.")]);
    let turn = world.run(Runtime::Builtin, "Hello.").turn().succeeded();
    for (arguments, message) in [
        (&["codex", "--session", turn.session()][..], "harness is builtin"),
        (&["codex", "resume"], "`cavvy codex -c` resumes"),
        (&["claude", "--", "--add-dir"], "would be sent as a prompt"),
        (&["opencode", "-c"], "you have no opencode session"),
    ] {
        let output = Tty::of(world.cavvy_on_terminal(arguments)).finish(2);
        assert_mentions(&output.out(), &[message]);
    }
}

#[test]
fn an_ask_waits_through_a_detach_and_leaving_tells_what_happened() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let deny = "[[policy]]\nname = 'a'\non = ['tool_call']\nruns = ['rm']\naction = 'deny'";
    let file = super::policy(&world, deny);
    world.write(".env", "API_TOKEN=8f3k29dk3l2m9s8d7f6g5h4j\n");
    let write = Reply::of([Item::write("made", "new\n")]);
    world.model.script([write, Reply::shell("rm made"), Reply::shell("ls")]);
    let options = ["--model", Runtime::Codex.model(), "--permissions", "ask", "--policy", &file];
    let start = world.cavvy_on_terminal(["codex", "Make it.", "--max-iterations", "3"]);
    let mut tty = Tty::of(start.args(options));
    tty.wait("allow?");
    tty.send("\x1c");
    let left = tty.finish(0).out();
    let (before, _) = left.split_once("approval required").unwrap();
    assert_mentions(before, &["Ctrl-\\ detaches", "secrets are hidden"]);
    let session = left.rsplit_once("cavvy attach ").unwrap().1;
    let session = session.split(|c: char| !c.is_alphanumeric()).next().unwrap();

    let mut tty = Tty::of(world.cavvy_on_terminal(["attach", session]));
    tty.wait("allow?");
    assert_mentions(&tty.text(), &["create made", "+new"]);
    tty.line("y");
    tty.wait("Enter goes back");
    assert_mentions(&tty.text(), &["turn 1 ended as max_iterations", "the policy a denied"]);
    tty.line("");
    tty.wait("Make it.");

    let closed = Tty::of(world.cavvy_on_terminal(["codex", "-c"]));
    assert_mentions(
        &tty.finish(0).out(),
        &["another terminal has taken over", "the policy a denied"],
    );
    closed.wait("Make it.");
    closed.process.signal(rustix::process::Signal::HUP);
    closed.finish(129);

    let mut second = Tty::of(world.cavvy_on_terminal(["attach", session]));
    second.wait("Make it.");
    second.send("/quit");
    second.wait("/quit");
    second.send("\r");
    let again = format!("cavvy codex --session {session}");
    let summary = ["1 turn · 1 file changed · $", "made", "cavvy undo", &again];
    let output = second.finish(0).out();
    assert_mentions(&output, &summary);
    assert_mentions(output.split_once("Make it.").unwrap().0, &["turn 1 ended as max_iterations"]);
}
