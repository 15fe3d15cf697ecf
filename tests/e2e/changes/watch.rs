//! `cavvy watch`.

use cavvy_tests::fixture::{Live, User, World, assert_mentions};
use rustix::process::Signal;
use serde_json::Value;

use super::limited;

#[track_caller]
fn watch(world: &World, options: &[&str]) -> Live {
    let mut live = world.cavvy(["watch", "."]).args(options).live();
    let first: Value = serde_json::from_str(&live.process.line().unwrap()).unwrap();
    assert_eq!(
        (first["type"].as_str(), first["code"].as_str()),
        (Some("notice"), Some("watching"))
    );
    live
}

/// Renames a file into place, so that it is never seen half-written.
fn put(world: &World, path: &str) {
    world.shell(&format!("mkdir -p $(dirname {path}); echo {path} > ~/next; mv ~/next {path}"));
}

/// The changes up to one at `last`, each as `KIND PATH` and sorted.
#[track_caller]
fn until(live: &mut Live, last: &str) -> Vec<String> {
    let mut changes = Vec::new();
    loop {
        let event = live.next("file_change");
        assert!(event.get("session").or(event.get("turn")).is_none(), "{event}");
        let [kind, path] = ["kind", "path"].map(|field| event[field].as_str().unwrap());
        changes.push(format!("{kind} {path}"));
        if path == last {
            changes.sort();
            return changes;
        }
    }
}

#[test]
fn each_watch_of_a_folder_gets_what_its_globs_and_its_scope_select() {
    let world = World::started(User::Unprivileged);
    world.write("old.rs", "old\n");
    let mut plain = watch(&world, &[]);
    let mut all = watch(&world, &["--track-all", "--exclude", "*.md"]);
    let mut some =
        watch(&world, &["--include", "*.rs", "--include", "docs/", "--exclude", "generated/"]);
    for path in ["docs/a.md", "generated/b.rs", "node_modules/c.rs", "readme.md", "src/d.rs"] {
        put(&world, path);
    }
    world.shell("mv old.rs old.txt");
    put(&world, "z.rs");

    let expected = |paths: &[&str]| {
        let created =
            paths.iter().chain(&["src/d.rs", "z.rs"]).map(|path| format!("created {path}"));
        created.chain(["renamed old.txt".into()]).collect::<Vec<_>>()
    };
    assert_eq!(until(&mut plain, "z.rs"), expected(&["docs/a.md", "generated/b.rs", "readme.md"]));
    assert_eq!(until(&mut all, "z.rs"), expected(&["generated/b.rs", "node_modules/c.rs"]));
    assert_eq!(until(&mut some, "z.rs"), expected(&["docs/a.md"]));
    assert!(world.cavvy(["ls"]).json().output().exited(0).json().is_empty());
}

#[test]
fn a_watch_is_no_turn_and_sees_a_turns_changes_even_when_it_has_to_scan() {
    let world = limited(User::Unprivileged, "max_watches = 1");
    world.shell("mkdir a b; touch a/file");
    let mut live = watch(&world, &[]);
    assert_eq!(live.next("notice")["code"], "rescan");
    let turn = world.exec("rm a/file").turn().succeeded();
    assert_eq!(turn.done()["overlapped"], false);
    assert_eq!(until(&mut live, "a/file"), ["deleted a/file"]);
}

#[test]
fn a_watch_ends_with_ctrl_c_or_with_the_daemon() {
    let mut world = World::started(User::Unprivileged);
    let mut terminal = world.cavvy_on_terminal(["watch", "."]).env("NO_COLOR", "1").spawn();
    terminal.expect("\n");
    put(&world, "made");
    terminal.expect("created made +1");
    terminal.send("\x03");
    terminal.finish().exited(130);

    let live = watch(&world, &[]);
    world.stop(Signal::TERM).exited(0);
    assert_mentions(&live.process.finish().exited(1).err(), &["daemon"]);
}

#[test]
fn a_watch_refuses_a_bad_pattern_a_missing_folder_and_the_daemons_state() {
    let world = World::started(User::Unprivileged);
    world
        .cavvy(["watch", ".", "--include", "[z-a]"])
        .refused("INVALID_REQUEST")
        .mentions(&["[z-a]"]);
    world.cavvy(["watch", "missing"]).refused("WORKDIR_NOT_FOUND").mentions(&["missing"]);
    world.cavvy(["watch"]).args([world.state()]).refused("WORKDIR_REFUSED");
}

#[test]
fn a_watch_ends_when_its_folder_is_replaced() {
    let world = World::started(User::Unprivileged);
    let live = watch(&world, &[]);
    std::fs::remove_dir(world.workdir()).unwrap();
    world.create_folder(world.workdir());
    assert_mentions(&live.process.finish().exited(1).err(), &["removed or replaced"]);
}
