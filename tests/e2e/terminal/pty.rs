//! `cavvy exec -t` and `cavvy shell`, on a real pseudo-terminal.

use cavvy::v1::event::Kind;
use cavvy::v1::{TerminalSettings, TerminalSize};
use cavvy::{Connector, TerminalInput, Turn, TurnOptions};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Cli, Fleet, Runtime, Tty, User, World};
use cavvy_tests::fixture::{assert_mentions, eventually};
use futures_util::{StreamExt, stream};
use rustix::process::Signal;

/// Sets every kind of mode, says so, and waits.
const MODES: &str = r"printf '\033[?1049h\033[?25l\033[?1002;1006;2004;1h\033=\033[>1u\033[1;31mready'
    exec sleep 600";

fn on_terminal(world: &World, script: &str) -> Tty {
    Tty::of(world.cavvy_on_terminal(["exec", "-t", "--", "sh", "-c", script]))
}

fn latest(world: &World) -> String {
    let listed = world.cavvy(["ls", "--all", "--json"]).output().exited(0).json();
    listed[0]["session"].as_str().or(listed[0]["id"].as_str()).unwrap().to_owned()
}

/// Starts bash, and waits for its prompt.
fn bash(cli: Cli) -> Tty {
    let mut tty = Tty::of(cli.env("SHELL", "/bin/bash").env("TERM", "xterm-256color"));
    eventually("the relay begins", || !tty.is_cooked());
    tty.line("PS1='> '; echo $((6 * 7))");
    tty.wait("42\n>");
    tty
}

/// What works in a shell on any terminal.
fn use_shell(mut tty: Tty) -> String {
    tty.line("stty size; printf t >/dev/stderr; echo ty >/dev/tty; stty size </dev/tty | tr ' ' x");
    tty.wait("40 160\ntty\n40x160");
    tty.resize(30, 100);
    tty.line("until [ $(tput cols) = 100 ]; do :; done; stty size");
    tty.wait("30 100");

    tty.line("sh -c 'echo slee''ping; read line; echo got $line; echo aga''in; exec sleep 600'");
    tty.wait("sleeping");
    tty.send("\x1a");
    tty.wait("Stopped");
    tty.line("fg");
    tty.until("the job goes on", |all| all.matches("read line").count() == 3);
    tty.send("word\n");
    tty.wait("got word\nagain");
    tty.send("\x03");
    tty.wait("^C\n>");
    tty.line("echo status $?; echo new >made; exit 3");
    tty.wait("status 130");
    tty.finish(3).out()
}

as_both_users!(a_shell_has_a_terminal_with_job_control_and_its_changes_are_undone);
fn a_shell_has_a_terminal_with_job_control_and_its_changes_are_undone(user: User) {
    let world = World::started(user);
    let shown = use_shell(bash(world.cavvy_on_terminal(["shell"])));
    assert_mentions(shown.split_once("status 130").unwrap().1, &["1 file changed", "made"]);
    assert_eq!(world.read("made").as_deref(), Some("new\n"));
    world.cavvy(["undo", &latest(&world)]).output().exited(0);
    assert_eq!(world.read("made"), None);
}

#[test]
fn a_shell_works_without_namespaces() {
    let world = crate::landlock::world(Runtime::Builtin, User::Unprivileged, crate::landlock::MODE);
    use_shell(bash(world.cavvy_on_terminal(["shell"])));
}

#[test]
fn a_shell_works_through_a_hub_that_lacks_the_runners_link() {
    let mut fleet = Fleet::with(2, 1, "");
    fleet.add("a", Runtime::Builtin, "");
    use_shell(bash(fleet.at(0, fleet.cavvy(["shell"]))));
    assert_eq!(fleet.runners[0].world.read("made").as_deref(), Some("new\n"));

    for _ in 0..2 {
        let exec =
            fleet.at(0, fleet.exec("tty; echo x >>count")).args(["-t", "--idempotency-key", "k"]);
        assert_mentions(&exec.output().exited(0).out(), &["/dev/pts/0\r\n"]);
    }
    assert_eq!(fleet.runners[0].world.read("count").as_deref(), Some("x\n"));
}

#[test]
fn vim_and_less_work() {
    let world = World::started(User::Unprivileged);
    world.write("file", (1..=100).map(|line| format!("line {line}\n")).collect::<String>());
    let mut tty = on_terminal(&world, "echo before; vim file; less file; echo after");
    tty.wait("line 39");
    assert!(tty.screen().alternate_screen());
    tty.send("Gonew \x16u00e9\x1b");
    tty.wait("line 100\nnew é");
    tty.send(":wq\r");
    tty.wait("line 39\nfile");
    tty.send("G");
    tty.wait("new é\n(END)");
    tty.send("q");
    tty.wait("before\nafter");
    tty.finish(0);
}

#[test]
fn a_command_gets_the_terminals_variables_and_a_term_that_it_knows() {
    let world = World::started(User::Unprivileged);
    for (given, got) in [("vt100", "vt100"), ("xterm-unheard-of", "xterm-256color")] {
        let exec = world.exec("echo $TERM $COLORTERM $EDITOR ${TMUX-none}").args(["-t"]);
        let exec = exec.env("TERM", given).env("EDITOR", "nano");
        let output = exec.env("COLORTERM", "truecolor").env("TMUX", "/x").output().exited(0);
        assert_eq!(output.out(), format!("{got} truecolor nano none\r\n"));
    }
}

#[test]
fn piped_input_is_typed_and_ends() {
    let world = World::started(User::Unprivileged);
    let shell = world.cavvy(["shell"]).env("SHELL", "/bin/bash");
    assert_mentions(
        &shell.input("echo $((6 * 7)); (exit 4)\n").output().exited(4).out(),
        &["42\r\n"],
    );
    let missing = world.cavvy(["exec", "-t", "no-such-program"]).output().exited(127);
    assert_mentions(&missing.out(), &["no such command"]);
    world.exec("true").args(["-t", "--detach"]).refused("INVALID_REQUEST").mentions(&["--detach"]);
}

#[test]
fn a_denied_command_ends_with_the_reason() {
    let world = World::started(User::Unprivileged);
    let policy =
        "[[policy]]\nname = 'p'\non = ['tool_call']\naction = 'deny'\nreason = 'Not today.'";
    let shell = world.cavvy_on_terminal(["shell", "--policy", &super::policy(&world, policy)]);
    assert_mentions(&Tty::of(shell).finish(125).out(), &["Not today."]);
}

#[test]
fn all_of_a_flood_arrives_before_the_end() {
    let world = World::started(User::Unprivileged);
    let output = world.exec("seq 300000").args(["-t"]).output().exited(0).out();
    assert!(output.split_terminator("\r\n").map(|line| line.parse().unwrap_or(0)).eq(1..=300_000));
}

#[test]
fn the_journal_has_nothing_that_was_typed() {
    let world = World::started(User::Unprivileged);
    let mut tty = on_terminal(&world, "echo First.; read line; echo again $line");
    tty.wait("First.");
    tty.line("hunter2");
    tty.wait("again hunter2");
    tty.finish(0);
    let log = world.cavvy(["log", "--json", &latest(&world)]).output().exited(0);
    let kept = log.json().into_iter().filter(|event| event["type"] == "output");
    assert_eq!(kept.map(|event| event["data"].clone()).collect::<Vec<_>>(), ["First.\r\n"]);
    assert!(!log.out().contains("hunter2"));
}

#[test]
fn the_clipboard_is_out_of_reach_of_a_command_and_of_its_daemon() {
    let world = World::started(User::Unprivileged);
    let script = r"printf '\033[1ma\033]5'; sleep 0.1; printf '2;c;aGk=\007b\033[21t\033[m'";
    assert_eq!(on_terminal(&world, script).finish(0).out().trim_end(), "\x1b[1mab\x1b[m");

    // A repeat shows what is journaled, and without a terminal that has not been filtered.
    let keyed = || world.exec(script).option("--idempotency-key", "k");
    assert_mentions(&keyed().output().exited(0).out(), &["\x1b]52;c;aGk=\x07"]);
    assert_eq!(keyed().args(["-t"]).output().exited(0).out(), "\x1b[1mab\x1b[m");
}

#[test]
fn the_library_runs_a_command_on_a_terminal_and_leaving_hangs_it_up() {
    let world = World::started(User::current());
    let script = r"trap 'echo hung up >file; exit' HUP; stty size; read _; stty size
        printf '\033]52;c;aGk=\007end'; while :; do sleep 0.05; done";
    let command = ["sh", "-c", script].map(String::from).into();
    let size = |rows, columns| TerminalSize { rows, columns };
    let settings = TerminalSettings { size: Some(size(5, 9)), ..Default::default() };
    block_on(async {
        let client = Connector::new().socket(world.socket()).connect().await.unwrap();
        let (keys, mut typed) = tokio::sync::mpsc::channel(2);
        let input = stream::poll_fn(move |context| typed.poll_recv(context)).boxed();
        let options = TurnOptions::new(world.options()).caller(world.caller());
        let turn = client.exec_on_terminal(None, command, settings, input, options);
        let (mut turn, mut shown) = (turn.await.unwrap(), String::new());
        while !shown.ends_with("end") {
            let Some(Kind::Output(output)) = Turn::next(&mut turn).await.unwrap().unwrap().kind
            else {
                continue;
            };
            shown += str::from_utf8(&output.data).unwrap();
            if shown == "5 9\r\n" && !output.data.is_empty() {
                keys.send(TerminalInput::Resize(size(7, 11))).await.unwrap();
                keys.send(TerminalInput::Bytes(b"\r".into())).await.unwrap();
            }
        }
        assert_eq!(shown, "5 9\r\n\r\n7 11\r\nend");
    });
    eventually("it is hung up", || world.read("file").as_deref() == Some("hung up\n"));
}

cases!(the_terminal_is_restored:
    when_the_command_is_killed(130, |_, tty| tty.send("\x03")),
    on_sigterm(143, |_, tty| tty.process.signal(Signal::TERM)),
    on_sighup(129, |_, tty| tty.process.signal(Signal::HUP)),
    on_sigquit(131, |_, tty| tty.process.signal(Signal::QUIT)),
    when_the_turn_is_cancelled(125, |world, _| drop(world.cavvy(["cancel", &latest(world)]).output())),
    when_the_daemon_dies(125, |world, _| {
        world.stop(Signal::KILL);
        world.start();
    }),
);
fn the_terminal_is_restored(code: i32, end: fn(&mut World, &mut Tty)) {
    let mut world = World::started(User::Unprivileged);
    let mut tty = on_terminal(&world, MODES);
    tty.wait("ready");
    assert!(tty.screen().alternate_screen() && !tty.is_cooked());
    end(&mut world, &mut tty);
    assert_mentions(&tty.finish(code).out(), &["\x1b[<1u"]);
}

#[test]
fn a_pause_between_turns_does_not_disturb_job_control() {
    let world = World::started(User::Unprivileged);
    // The shell has one job that is stopped, and one in the foreground.
    let start = r#"mkfifo /tmp/keys; python3 -c 'import pty; pty.spawn(["bash", "--norc"])' <>/tmp/keys >/dev/null 2>&1 &
        printf '%s\n' 'sh -c "echo \$\$ >/tmp/stopped; kill -STOP \$\$; : >/tmp/woken" &' \
            'wait; sh -c ": >/tmp/reading; read a; echo \$a >/tmp/got"; echo $? >/tmp/status' >/tmp/keys
        until [ -e /tmp/reading ]; do sleep 0.01; done"#;
    let session = world.exec(start).args(["--keep"]).turn().succeeded().session().to_owned();
    let next = |script: &str| world.exec(script).args(["--keep", "--session", &session]).output();
    for _ in 0..3 {
        next("true").exited(0);
    }
    let check = "echo word >/tmp/keys; until [ -s /tmp/status ]; do sleep 0.01; done
        cat /tmp/status /tmp/got; cut -d' ' -f3 /proc/$(cat /tmp/stopped)/stat";
    assert_eq!(next(check).exited(0).out(), "0\nword\nT\n");
}
