//! Approvals over a program that has the terminal.

use cavvy_tests::fixture::{Tty, User, World, assert_mentions, eventually};

use super::policy;

const PROMPT: &str = "allow?";

/// Runs a script on a terminal. Its `fetch` needs approval, and prints the status that it gets.
fn asking(world: &World, options: &[&str], script: &str) -> Tty {
    let url = world.model.origin();
    let fetch =
        format!("curl -s -o /dev/null -w 'status %{{http_code}}\\r\\n' --noproxy '' {url}/x");
    let exec = world.cavvy_on_terminal(["exec", "-t", "--allow-host", "ask"]).args(options);
    Tty::of(exec.args(["--", "sh", "-c", &format!("fetch() {{ {fetch}; }}; {script}")]))
}

fn waiting(world: &World) -> Vec<String> {
    let lines = world.cavvy(["approvals"]).json().output().exited(0).json();
    lines.iter().map(|line| line["id"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_dialog_leaves_the_screen_the_scrollback_and_the_modes_as_they_were() {
    let world = World::started(User::Unprivileged);
    for (enter, is_alternate) in [("", false), (r"\033[?1049h", true)] {
        let modes = r"\033[?1h\033[?1000h\033[31m";
        let script = format!("seq 100; printf '{enter}{modes}drawn\\n'; read a; fetch; read a");
        let mut tty = asking(&world, &[], &script);
        tty.wait("drawn");
        tty.line("");
        tty.wait(PROMPT);
        assert_mentions(&tty.text(), &["cavvy: approval required", "phase    network"]);
        assert!(!tty.text().contains("drawn") && !tty.screen().application_cursor());
        tty.line("y");
        tty.wait("status 404");
        let screen = tty.screen();
        assert_eq!((screen.alternate_screen(), screen.application_cursor()), (is_alternate, true));
        assert!(tty.text().contains("drawn") && !tty.history().contains("approval required"));
        let numbers: String = (1..=100).map(|number| format!("{number}\n")).collect();
        assert!(is_alternate || tty.history().starts_with(&(numbers + "drawn\n")));
        tty.line("");
        tty.finish(0);
    }
}

#[test]
fn only_what_the_user_types_at_a_dialog_answers_it() {
    let world = World::started(User::Unprivileged);
    let script = "stty raw -echo; echo ready; head -c 1 >/dev/null; fetch; head -c 13 > got";
    let mut tty = asking(&world, &[], script);
    tty.wait("ready");
    tty.send(".y");
    tty.wait(PROMPT);
    // A reply that ends in `y`, a paste, and then what is left of a sentence.
    for (input, warning) in [
        ("\x1b[?2026;2$y\r", "that is no answer"),
        ("\x1b[200~y\r\x1b[201~", "only a reason can be pasted"),
        ("es, please\r", "that is no answer"),
    ] {
        tty.send(input);
        tty.wait(warning);
        assert_eq!(waiting(&world).len(), 1, "{input:?}");
    }
    tty.send("n \x1b[200~not there\x1b[201~\r");
    tty.wait("status 403");
    tty.wait("· not there");
    tty.send("!");
    tty.finish(0);
    assert_eq!(world.read("got").unwrap(), "y\x1b[?2026;2$y!");
}

#[test]
fn esc_refuses_and_does_not_reach_the_program() {
    let world = World::started(User::Unprivileged);
    let mut tty = asking(&world, &[], "stty raw -echo; fetch; head -c 1 > got");
    tty.wait(PROMPT);
    tty.send("\x1b");
    tty.wait("status 403");
    tty.send("!");
    tty.finish(0);
    assert_eq!(world.read("got").unwrap(), "!");
}

#[test]
fn a_program_learns_its_cursors_position_behind_a_dialog() {
    let world = World::started(User::Unprivileged);
    let query = r"until [ -e go ]; do sleep 0.02; done; printf '\033[6n'; head -c 6 > got";
    let mut tty = asking(&world, &[], &format!("stty raw -echo; fetch </dev/null & {query}; wait"));
    tty.wait(PROMPT);
    world.write("go", "");
    eventually("it has the reply", || world.read("got").is_some_and(|got| got == "\x1b[1;1R"));
    tty.wait(PROMPT);
    tty.send("\x03");
    tty.wait("status 403");
    tty.finish(0);
}

#[test]
fn a_long_dialog_scrolls_and_one_that_ends_elsewhere_goes_away() {
    let world = World::started(User::Unprivileged);
    let file = policy(&world, "[[policy]]\nname = 'a'\non = ['tool_call']\naction = 'ask'");
    let lines: String = (1..=100).map(|number| format!("\n: line {number}.")).collect();
    let mut tty =
        asking(&world, &["--policy", &file], &format!("echo ran-$((6 * 7)); read a{lines}"));
    tty.wait(PROMPT);
    assert!(tty.text().contains("more rows below") && !tty.text().contains("line 50."));
    tty.send("\x1b[6~");
    tty.wait("line 50.");
    tty.resize(20, 60);
    tty.send("\x1b[F");
    tty.wait("line 100.");
    assert!(tty.text().contains(PROMPT) && !tty.text().contains("below"), "{}", tty.text());
    world.cavvy(["approve", &waiting(&world)[0]]).output().exited(0);
    tty.wait("ran-42");
    assert!(!tty.text().contains(PROMPT));
    tty.line("");
    tty.finish(0);
}
