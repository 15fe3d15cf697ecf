//! Standard input beside a prompt.

use cavvy_tests::fixture::{Runtime, assert_mentions};
use cavvy_tests::model::{Item, Reply};

use super::{BUILTIN, world};

#[test]
fn piped_input_is_added_to_the_prompt_unless_that_is_switched_off() {
    let world = world();
    world.model.respond(|_| Reply::text("Because."));
    let run = || world.run(Runtime::Builtin, "why?");
    let turn = run().input("error: café\n").turn().succeeded();
    assert_eq!(turn.joined("user", "text"), "why?\n\n<stdin>\nerror: café\n</stdin>");
    assert!(world.model.last_request().mentions("error: café"));

    let utf16 = Vec::from_iter("\u{feff}from PowerShell".encode_utf16().flat_map(u16::to_le_bytes));
    for (input, text) in [(utf16, "from PowerShell"), (b"caf\xe9\0!".into(), "caf\u{fffd}")] {
        world.resume(turn.session(), "and this?").input(input).turn().succeeded();
        assert!(world.model.last_request().mentions(text), "{text}");
    }

    for cli in [run().args(["--no-stdin"]).input("unwanted"), run()] {
        let turn = cli.turn().succeeded();
        assert_eq!((&*turn.joined("user", "text"), &*turn.output.err()), ("why?", ""));
    }
    let policy = "[[policy]]\nname = 'p'\non = ['input']\nmatches = 'never'\naction = 'deny'";
    let turn = run().option("--policy", "-").input(policy).turn().succeeded();
    assert_eq!(turn.joined("user", "text"), "why?");
    run().input(vec![b'x'; 1 << 20]).refused("INVALID_REQUEST").mentions(&["1 MiB", "tail"]);
}

#[test]
fn a_file_as_standard_input_is_added_and_so_is_a_pipe_to_say() {
    let world = world();
    world.write("log", "line from a file");
    world.model.script([Reply::of([Item::gate("held"), Item::text("One.")]), Reply::text("Two.")]);
    let shell = world.client(world.command("sh")).args(["-c", "exec \"$0\" \"$@\" <log"]);
    let mut live = shell.args([world.binary("cavvy")]).args(["run", "why?"]).args(BUILTIN).live();
    let session = live.session();
    world.model.wait_at("held");
    assert!(world.model.last_request().mentions("line from a file"));
    world.cavvy(["say", &session, "also"]).input("line from a pipe").output().exited(0);
    world.model.release("held");
    live.finish().succeeded();
    assert!(world.model.last_request().mentions("line from a pipe"));
}

#[test]
fn a_pipe_that_stays_open_and_silent_is_skipped_with_a_word() {
    let world = world();
    world.model.script([Reply::text("Because.")]);
    let process = world.run(Runtime::Builtin, "why?").spawn();
    process.expect("Because.");
    assert_mentions(&process.finish().exited(0).err(), &["was silent", "--no-stdin"]);
}
