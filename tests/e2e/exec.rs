//! `cavvy exec` passes a command's input, output and exit code through.

use cavvy_tests::fixture::process_table::Sleeper;
use cavvy_tests::fixture::{User, World, assert_mentions};

use crate::probes::python;

as_both_users!(bytes_pass_through_whole_in_both_directions);
fn bytes_pass_through_whole_in_both_directions(user: User) {
    let world = World::started(user);
    // This is far more than the journal keeps or one message holds. It has every byte value,
    // and a period that no buffer's size shares.
    let bytes: Vec<u8> = (0..20_000_000_u32).map(|index| (index % 257) as u8).collect();
    let output = world.exec("cat; printf '\\377\\033[2J' >&2").input(bytes.clone()).output();
    assert_eq!((output.code, output.stdout.len()), (0, bytes.len()), "{}", output.err());
    assert!(output.stdout == bytes, "the output differs from the input");
    assert_eq!(output.stderr, b"\xff\x1b[2J");
}

#[test]
fn the_journal_keeps_both_ends_of_a_long_output() {
    let world = World::started(User::Unprivileged);
    // The error is followed by more output than is kept.
    let script = "seq 300000; echo the error >&2; seq 300001 600000; exit 3";
    let started = world.exec(script).args(["--detach"]).output().exited(0).out();
    let session = started.trim();
    world.cavvy(["attach", session]).output();
    let log = world.cavvy(["log", session]).turn();
    let printed = |stream: &str, tail: bool| -> String {
        let events = log.all("output").into_iter();
        let events = events.filter(|event| event["stream"] == stream && event["tail"] == tail);
        events.map(|event| event["data"].as_str().unwrap()).collect()
    };
    let whole: String = (1..=600_000).map(|number| format!("{number}\n")).collect();
    let (head, tail) = (printed("stdout", false), printed("stdout", true));
    assert!(whole.starts_with(&head) && (900_000..=1 << 20).contains(&head.len()));
    assert!(whole.ends_with(&tail) && tail.len() == 256 << 10);
    assert_eq!(printed("stderr", true), "the error\n");
    let shown = world.cavvy(["log", session]).output();
    assert_mentions(&shown.err(), &["left out", "the error"]);
    assert!(shown.out().ends_with("599999\n600000\n"));

    let live = world.exec("seq 600000").turn().succeeded();
    assert!(live.joined("output", "data") == whole, "the caller gets each byte once");
}

#[test]
fn output_comes_while_input_is_still_open() {
    let world = World::started(User::Unprivileged);
    let mut exec = world.exec("read name; echo \"hello $name\"; read again").spawn();
    exec.send("Ada\n");
    assert_eq!(exec.line().as_deref(), Some("hello Ada"));
    exec.send("\n");
    // The command ends with the CLI's input open, and the CLI does not wait for more.
    assert_eq!(exec.line(), None);
    exec.finish().exited(0);
}

#[test]
fn arguments_are_not_read_by_a_shell() {
    let world = World::started(User::Unprivileged);
    let output =
        world.cavvy(["exec", "--", "printf", "[%s]", "a b", "", "$HOME;*", "--json"]).output();
    assert_eq!(output.exited(0).out(), "[a b][][$HOME;*][--json]");
}

as_both_users!(the_exit_code_is_the_commands);
fn the_exit_code_is_the_commands(user: User) {
    let world = World::started(user);
    world.write("not-executable", "");
    for (script, code) in [("true", 0), ("exit 3", 3), ("exit 255", 255), ("kill -TERM $$", 143)] {
        assert_eq!(world.exec(script).turn().ended("done", code).done()["exit_code"], code);
    }
    for (program, code) in [("no-such-program", 127), ("./not-executable", 126)] {
        let output = world.cavvy(["exec", "--", program]).output().exited(code);
        assert_mentions(&output.err(), &[program]);
    }
}

#[test]
fn json_shows_each_output_as_text() {
    let world = World::started(User::Unprivileged);
    let turn = world.exec("printf 'out \\377'; printf err >&2").turn().succeeded();
    let printed = |stream: &str| -> String {
        let events = turn.all("output").into_iter().filter(|event| event["stream"] == stream);
        events.map(|event| event["data"].as_str().unwrap()).collect()
    };
    assert_eq!([printed("stdout"), printed("stderr")], ["out \u{fffd}", "err"]);
    assert_eq!(turn.events[0]["harness"], "command");
}

as_both_users!(no_process_outlives_the_command_or_its_timeout);
fn no_process_outlives_the_command_or_its_timeout(user: User) {
    let world = World::started(user);
    let sleeper = Sleeper::unique();
    // This one holds the command's output open, which must not keep the turn going.
    let mut live = world.exec(&format!("setsid {} & read go", sleeper.command())).live();
    sleeper.wait_until_running();
    live.process.send("\n");
    live.finish().succeeded();
    sleeper.wait_until_gone();

    let script = format!("{}; echo began; trap '' TERM; sleep 200", sleeper.detached());
    let turn = world.exec(&script).option("--timeout", "5s").turn().ended("timeout", 124);
    assert_mentions(&turn.joined("output", "data"), &["began"]);
    assert_eq!(sleeper.pid(), None);
    world.assert_no_process_left();
}

#[test]
fn a_command_has_loopback_but_no_model() {
    let world = World::started(User::Unprivileged);
    let own =
        "s = socket.create_server(('127.0.0.1', 0)); socket.create_connection(s.getsockname())";
    world.exec(&python(own)).output().exited(0);
    let call = r#"curl -sf -m 20 -d '{"model":"gpt-5.5"}' http://127.0.0.1:47801/v1/responses"#;
    // These are curl's codes for a refused connection and for an HTTP error.
    assert!(matches!(world.exec(call).output().code, 7 | 22));
    assert_eq!(world.model.requests().len(), 0);
}

#[test]
fn a_command_is_found_as_a_shell_would_find_it() {
    let world = World::started(User::current());
    world.shell(
        "mkdir first second; echo 'echo no interpreter named' > first/plain
         cp /bin/echo first/twice; chmod -x first/twice; cp /bin/sh second/twice
         mkfifo first/pipe; cp /bin/sh second/pipe; chmod +x first/plain first/pipe",
    );
    let path = format!("PATH={0}/first:{0}/second:/usr/bin:/bin", world.workdir().display());
    let run = |words: &[&str]| {
        world.cavvy(["exec", "--env", &path, "--"]).args(words).output().exited(0).out()
    };
    assert_eq!(run(&["plain"]), "no interpreter named\n");
    for name in ["sh", "twice", "pipe"] {
        assert_eq!(run(&[name, "-c", "echo $0"]), format!("{name}\n"));
    }
}
