//! What people see, on a terminal and through a pipe.

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply};

const RUN: [&str; 5] = ["run", "--harness", "codex", "--model", "openai/gpt-5.5"];

/// These set the title, fill the clipboard, clear the screen, hide text, and move the cursor by
/// an 8-bit control and by a backspace.
const ATTACKS: [&str; 6] =
    ["\x1b]0;title\x07", "\x1b]52;c;eA==\x07", "\x1b[3J", "\x1b[8m", "\u{9b}9A", "\x08\x08"];

fn has_colour(output: &str) -> bool {
    let is_parameter = |c: char| c.is_ascii_digit() || c == ';';
    output.split("\x1b[").skip(1).any(|rest| rest.trim_start_matches(is_parameter).starts_with('m'))
}

#[test]
fn a_terminal_gets_colour_unless_it_is_declined_and_a_pipe_gets_plain_text() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let prepare = || {
        world.write("notes", "the old line\n");
        let edit = Reply::shell("sed -i s/old/new/ notes");
        world.model.script([edit, Reply::text("I have edited it.")]);
    };
    let details = ["sed -i s/old/new/ notes", "-the old line", "+the new line", "200", "$"];

    prepare();
    let coloured = world.cavvy_on_terminal(RUN).args(["Edit."]).output().exited(0).out();
    assert!(has_colour(&coloured), "{coloured:?}");
    assert_mentions(&coloured, &["I have edited it.", "the new line"]);

    prepare();
    let declined = world.cavvy_on_terminal(RUN).args(["Edit."]).env("NO_COLOR", "1");
    let declined = declined.output().exited(0).out();
    assert!(!has_colour(&declined), "{declined:?}");
    assert_mentions(&declined, &details);

    prepare();
    let piped = world.cavvy(RUN).args(["Edit."]).env("TERM", "xterm-256color").output().exited(0);
    assert_eq!(piped.out(), "I have edited it.\n");
    assert_mentions(&piped.err(), &details);
    assert!(!piped.err().contains(['\x1b', '\r']), "{:?}", piped.err());
}

#[test]
fn nothing_that_an_agent_or_a_provider_says_can_drive_the_terminal() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    let marked = |marker: &str| format!("{marker}{}", ATTACKS.concat());
    world.write("payload", marked("in-output"));
    let name = marked("in-name");
    let command = format!("cat payload; cat payload > '{name}' # {}", marked("in-command"));
    let script = || {
        let thought = Item::reasoning(&marked("in-reasoning"), "c2VhbGVk");
        let first = Reply::of([thought, Item::text(marked("in-text")), Item::shell(&command)]);
        let retried = Reply::error(503, marked("in-notice")).retry_after(0);
        world.model.script([first, retried, Reply::error(401, marked("in-error"))]);
        world.shell("rm -f in-name*");
    };
    let assert_harmless = |shown: &str, markers: &[&str]| {
        assert_mentions(shown, markers);
        for attack in ATTACKS {
            assert!(!shown.contains(attack), "{attack:?} is in {shown:?}");
        }
    };

    let prompt = marked("in-prompt");
    for cli in [world.cavvy_on_terminal(RUN), world.cavvy(RUN)] {
        script();
        let output = cli.args([&prompt]).output().exited(1);
        let markers = ["in-text", "in-output", "in-name", "in-error"];
        assert_harmless(&(output.out() + &output.err()), &markers);
    }
    assert_harmless(&world.cavvy_on_terminal(["ls"]).output().exited(0).out(), &["in-prompt"]);

    // Scripts get the text as it was, and `exec` passes its command's bytes through.
    script();
    let turn = world.cavvy(RUN).operands([&prompt]).turn();
    assert_eq!(turn.joined("text", "delta"), marked("in-text"));
    assert_eq!(turn.files(), [format!("created {name}")]);
    let passed = world.cavvy_on_terminal(["exec", "--", "cat", "payload"]).output().exited(0);
    assert_mentions(&passed.out(), &ATTACKS);
}
