//! What is tracked, how far, and what a long scan shows.

use std::fs;
use std::time::Duration;

use cavvy_tests::fixture::{User, World, assert_mentions, process_table};
use rustix::process::Signal;
use serde_json::json;

use super::tree::Tree;
use super::{freeze_when, limited};

cases!(skipped_folders_are_named_unless_all_is_tracked: direct(&[]), staged(&["--staged"]));
fn skipped_folders_are_named_unless_all_is_tracked(options: &[&str]) {
    let world = World::started(User::Unprivileged);
    world.shell("printf 'build/\\n.env\\n' > .gitignore; mkdir build node_modules");
    let turn = |word: &str| {
        let script = format!("echo {word} | tee .env build/{word} node_modules/{word}");
        world.exec(&script).args(options)
    };
    let before = Tree::of(&world);
    let all = turn("all").args(["--track-all"]).turn().succeeded();
    assert_eq!(all.files(), ["created .env", "created build/all", "created node_modules/all"]);
    assert_eq!(all.done()["skipped"], json!([]));
    assert_eq!(world.cavvy(["undo", all.session()]).turn().succeeded().files().len(), 3);
    Tree::of(&world).assert_is(&before, "after the undo");

    let usual = turn("usual").turn().succeeded();
    assert_eq!(usual.files(), ["created .env"]);
    assert_eq!(usual.done()["skipped"], json!(["build", "node_modules"]));
}

/// Maps a file and closes it. A child then writes each line of one FIFO to the mapping, and
/// answers on another.
const MAPPER: &str = "
import mmap, os, signal
memory = mmap.mmap(os.open('mapped', os.O_RDWR), 0)
os.mkfifo('/tmp/ask')
os.mkfifo('/tmp/answer')
if os.fork() == 0:
    os.setsid()
    os.closerange(0, 64)
    signal.alarm(200)
    while True:
        with open('/tmp/ask', 'rb') as ask:
            memory[:] = ask.read()
        open('/tmp/answer', 'wb').close()
";

as_both_users!(a_write_through_a_mapping_that_outlives_the_turn_is_listed);
fn a_write_through_a_mapping_that_outlives_the_turn_is_listed(user: User) {
    let world = World::started(user);
    world.write("mapped", "old\n");
    let write = |word| format!("echo {word} > /tmp/ask; cat /tmp/answer");
    let first = world.exec(&format!("python3 -c \"$0\"; {}", write("one"))).operands([MAPPER]);
    let first = first.args(["--keep"]).turn().succeeded();
    // The page is dirty by now, so this write does not even change the file's times.
    let second = world.exec(&write("two")).args(["--keep", "--session", first.session()]);
    let second = second.turn().succeeded();

    let processes = process_table::descendants(world.daemon().pid());
    assert!(processes.iter().any(|line| line.starts_with("python3")), "{processes:?}");
    for (turn, lines) in [(&first, "-old\n+one\n"), (&second, "-one\n+two\n")] {
        assert_eq!(turn.files(), ["modified mapped"], "{lines}");
        assert_mentions(turn.done()["files"][0]["diff"].as_str().unwrap(), &[lines]);
    }
}

#[test]
fn a_tree_past_the_limit_is_refused_before_anything_runs() {
    let world = limited(User::Unprivileged, "max_files = 20");
    world.shell("mkdir many; cd many; touch $(seq 30)");
    let turn = world.exec("touch ran").turn().ended("runtime_error", 125);
    assert_mentions(turn.done()["text"].as_str().unwrap(), &["more than 20 files", ".gitignore"]);
    assert_eq!(world.read("ran"), None);
    let watch = world.cavvy(["watch", "."]).output();
    assert!(watch.code != 0 && watch.err().contains("more than 20"), "{}", watch.report());

    world.write(".gitignore", "many/\n");
    assert_eq!(world.exec("touch ran").turn().succeeded().files(), ["created ran"]);
}

#[test]
fn a_first_scan_that_takes_over_a_second_shows_in_the_spinner() {
    let world = World::started(User::Unprivileged);
    world.shell("for n in $(seq 40); do mkdir -p many/$n; seq 100 | split -l 1 - many/$n/; done");
    let many = world.workdir().join("many");
    let is_scanning = || {
        let open = fs::read_dir(format!("/proc/{}/fd", world.daemon().pid())).unwrap().flatten();
        let paths = open.filter_map(|fd| fs::read_link(fd.path()).ok());
        // The search for nested repositories, which comes earlier, holds one folder at a time.
        paths.filter(|path| path.starts_with(&many)).count() > 1
    };
    let mut exec =
        world.cavvy_on_terminal(["exec", "--show", "many/", "--", "head", "-n", "1"]).spawn();
    freeze_when(&world, "the scan has begun", is_scanning);
    std::thread::sleep(Duration::from_millis(1100));
    world.daemon().signal(Signal::CONT);

    exec.expect("so far");
    exec.send("\n");
    let shown = exec.finish().exited(0).out();
    assert!(shown.contains(|c| ('⠀'..='⣿').contains(&c)), "there was no spinner: {shown:?}");
}
