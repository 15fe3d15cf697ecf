//! `cavvy undo` on the workdir itself.

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::tree::Tree;
use super::{again, freeze_when, limited, running};

cases!(undo_restores_everything_after_a_restart_and_is_undone_in_turn:
    in_git_as_root(true, User::Root), out_of_git_unprivileged(false, User::Unprivileged));
fn undo_restores_everything_after_a_restart_and_is_undone_in_turn(git: bool, user: User) {
    let mut world = World::started(user);
    world.shell(
        r"mkdir -p deep/er empty closed; printf '\0\1' > deep/er/binary; echo a > edited
        echo b > script; echo c > folder; echo d > closed/in; ln -s edited link
        echo .env > .gitignore; echo secret > .env; chmod 600 .env; chmod 700 deep",
    );
    if git {
        world.commit_all();
    }
    let before = Tree::of(&world);
    let script = "set -e; rm -r deep empty folder .env; echo z > edited; chmod +x script
        mkdir -p folder made/empty; echo y > folder/in; ln -sfn script link
        echo x > closed/in; chmod 444 closed/in; chmod 555 closed";
    let turn = world.exec(script).turn().succeeded();
    let (session, after) = (turn.session(), Tree::of(&world));
    world.stop(Signal::KILL);
    world.start();

    let undo = world.cavvy(["undo", session]).turn().succeeded();
    Tree::of(&world).assert_is(&before, "after the undo");
    let facts = |event: &Value| json!([event["turn"], event["action"], event["undoes"]]);
    assert_eq!(facts(&turn.events[0]), json!([1, "run", null]));
    assert_eq!(facts(&undo.events[0]), json!([2, "undo", 1]));
    assert_eq!(undo.done()["unrestorable"], json!([]));

    let redo = world.cavvy(["undo", session]).output().exited(0);
    Tree::of(&world).assert_is(&after, "after the redo");
    assert_mentions(&redo.err(), &["undo of turn 2", "modified edited", "deleted .env"]);
    assert!(!redo.err().contains("tokens") && redo.out().is_empty(), "{}", redo.report());
    let log = world.cavvy(["log", session]).output().exited(0).err();
    assert_mentions(&log, &["undo of turn 1", "undo of turn 2"]);
    world.shell("chmod 755 closed");
}

#[test]
fn a_folders_mode_is_restored_when_nothing_else_changed() {
    let world = World::started(User::Unprivileged);
    world.create_folder("folder");
    let turn = world.exec("chmod 700 folder").turn().succeeded();
    world.cavvy(["undo", turn.session()]).turn().succeeded();
    assert_eq!(world.shell("stat -c %a folder"), "755\n");
}

#[test]
fn a_later_change_is_a_conflict_that_only_force_overwrites() {
    let world = World::started(User::Unprivileged);
    world.shell("echo 1 > calm; echo 1 > edited; echo 1 > removed");
    let script = "echo 2 > calm; echo 2 > edited; rm removed; mkdir made; echo 2 > made/new";
    let turn = world.exec(script).turn().succeeded();
    let undo = |options: &[&str]| world.cavvy(["undo", turn.session()]).args(options);
    let planned = "modify calm\nmodify edited\ndelete made/new\ncreate removed\n";
    assert_eq!(undo(&["--dry-run"]).output().exited(0).out(), planned);

    world.shell("echo 3 > edited; echo 3 > removed; echo 3 > made/mine");
    let before = Tree::of(&world);
    let refusal = undo(&[]).refused("CONFLICT");
    refusal.mentions(&["edited", "removed", "force"]);
    assert!(!refusal.message.contains("calm"), "{refusal:?}");
    let plan = undo(&["--dry-run"]).json().output().exited(1).json();
    let conflicts = plan.iter().filter(|change| !change["conflict"].is_null());
    assert_eq!(Vec::from_iter(conflicts.map(|change| &change["path"])), ["edited", "removed"]);
    undo(&["--dry-run", "--force"]).output().exited(0);
    Tree::of(&world).assert_is(&before, "after the refusal and the dry runs");

    undo(&["--force"]).turn().succeeded();
    assert_eq!(world.shell("cat calm edited removed; ls made"), "1\n1\n1\nmine\n");
    undo(&[]).turn().succeeded();
    Tree::of(&world).assert_is(&before, "what force overwrote is kept");
}

#[test]
fn an_earlier_turn_is_undone_unless_a_later_one_changed_its_files() {
    let world = World::started(User::Unprivileged);
    let first = world.exec("echo 1 > shared").turn().succeeded();
    let session = first.session();
    again(&world, session, "echo 2 > alone");
    again(&world, session, "echo 3 > shared");
    let undo = |turn| world.cavvy(["undo", session, "--turn", turn]);
    undo("1").refused("CONFLICT").mentions(&["shared"]);
    undo("9").refused("SESSION_NOT_FOUND");
    assert_eq!(undo("2").turn().succeeded().files(), ["deleted alone"]);
    assert_eq!(world.shell("ls; cat shared"), "shared\n3\n");
}

as_both_users!(undo_never_writes_through_a_link);
fn undo_never_writes_through_a_link(user: User) {
    let world = World::started(user);
    world.shell("mkdir folder later ~/outside; echo kept > ~/outside/file");
    world.shell("for file in file hard folder/file later/file; do echo first > $file; done");
    let before = Tree::of(&world);
    let outside = world.home().join("outside");
    let script = r#"set -e; rm -r file folder; ln -s "$0/file" file; ln -s "$0" folder
        echo second | tee hard later/file; echo new > later/new"#;
    let turn = world.exec(script).operands([&outside]).turn().succeeded();
    // These links come after the turn, so that its record does not foresee them.
    world.shell("rm -r later hard; ln -s ~/outside later; ln ~/outside/file hard");
    world.write(outside.join("new"), "new\n");

    world.cavvy(["undo", turn.session()]).refused("CONFLICT").mentions(&["hard", "later"]);
    world.cavvy(["undo", turn.session(), "--force"]).turn().succeeded();
    assert_eq!(world.shell("cd ~/outside; ls -A; cat file new"), "file\nnew\nkept\nnew\n");
    Tree::of(&world).assert_is(&before, "after the undo");
}

cases!(what_was_cut_short_is_finished_by_a_repeat:
    an_undo("undo", &[], "old", true),
    an_apply("apply", &["--staged"], "new", true),
    an_apply_at_ctrl_c("apply", &["--staged"], "new", false));
fn what_was_cut_short_is_finished_by_a_repeat(
    command: &str,
    options: &[&str],
    wanted: &str,
    crashes: bool,
) {
    const FILES: usize = 2000;
    let mut world = World::started(User::Unprivileged);
    let fill = |text| format!("for n in $(seq {FILES}); do echo {text} $n > $n; done");
    world.shell(&fill(wanted));
    let goal = Tree::of(&world);
    world.shell(&fill("old"));
    let turn = world.exec(&fill("new")).args(options).turn().succeeded();
    let start = Tree::of(&world);

    let live = world.cavvy([command, turn.session()]).live();
    let is_written = |name| world.read(name).is_some_and(|text| text.starts_with(wanted));
    freeze_when(&world, "a file is written", || ["1", "999"].into_iter().any(is_written));
    if crashes {
        world.stop(Signal::KILL);
        world.start();
        live.finish().ended("interrupted", 1);
    } else {
        live.process.signal(Signal::INT);
        world.daemon().signal(Signal::CONT);
        live.finish().ended("cancelled", 130);
    }
    let halfway = Tree::of(&world);
    assert!(halfway != start && halfway != goal, "it was stopped at the wrong time");

    let finish = world.cavvy([command, turn.session()]).turn().succeeded();
    Tree::of(&world).assert_is(&goal, "after it was finished");
    halfway.assert_turn(&finish, &goal);
    world.cavvy(["undo", turn.session()]).turn().succeeded();
    Tree::of(&world).assert_is(&start, "after both parts were undone as one");
}

#[test]
fn a_turn_that_a_crash_cut_short_can_be_undone() {
    let mut world = World::started(User::Unprivileged);
    world.write("edited", "old\n");
    let before = Tree::of(&world);
    let (live, session) = running(world.exec("echo new | tee made > edited; echo ready; read go"));
    world.stop(Signal::KILL);
    world.start();
    let turn = live.finish().ended("interrupted", 125);
    assert_eq!(turn.files(), ["modified edited", "created made"]);
    world.cavvy(["undo", &session]).turn().succeeded();
    Tree::of(&world).assert_is(&before, "after the undo");
}

on_every_runtime!(the_agents_next_turn_is_told_of_an_undo);
fn the_agents_next_turn_is_told_of_an_undo(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    // The file's name is in no message but the daemon's.
    world.model.script([Reply::shell("touch made-$((6*7))"), Reply::text("Made.")]);
    world.model.respond(|_| Reply::text("Noted."));
    let first = world.run(runtime, "Make it.").args(["--keep"]).turn().succeeded();
    let session = first.session();
    assert_eq!(world.cavvy(["undo", session]).turn().succeeded().files(), ["deleted made-42"]);
    assert!(!world.model.last_request().mentions("made-42"));

    let nudges = || {
        let turn = world.resume(session, "Go on.").args(["--keep"]).turn().succeeded();
        let nudges = turn.all("user").into_iter().filter(|user| user["source"] == "nudge");
        nudges.map(|user| user["text"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let [note] = &nudges()[..] else { panic!("the turn was not told once") };
    assert_mentions(note, &["made-42"]);
    let request = world.model.last_request();
    assert!(request.mentions(note) && request.mentions("Go on."), "{}", request.body);
    assert_eq!(nudges(), [""; 0]);
}

cases!(after_a_crash_undo_needs_force_only_if_files_changed_since: alone(false), edited_since(true));
fn after_a_crash_undo_needs_force_only_if_files_changed_since(edited: bool) {
    let mut world = World::started(User::Unprivileged);
    let mut live = world.exec("echo 1 > /tmp/new; mv /tmp/new agents; read go").live();
    let session = live.session();
    while live.next("file_change")["size"] != 2 {}
    drop(live);
    world.stop(rustix::process::Signal::KILL);
    // What changes within a second of the last event counts as the turn's.
    std::thread::sleep(std::time::Duration::from_millis(1200));
    if edited {
        world.write("agents", "changed after the crash");
    }
    world.write("mine", "made after the crash");
    world.start();
    if edited {
        world.cavvy(["undo", &session]).refused("CONFLICT").mentions(&["agents"]);
    } else {
        world.cavvy(["undo", &session]).turn().succeeded();
    }
    assert_eq!(world.shell("ls"), if edited { "agents\nmine\n" } else { "mine\n" });
}

#[test]
fn a_turn_that_makes_the_tree_too_large_is_stopped_and_can_be_undone() {
    let world = limited(User::Unprivileged, "max_files = 10");
    let turn = world.exec("touch $(seq 30)").turn().ended("done", 1);
    assert_eq!(turn.files().len(), 20);
    assert_mentions(&turn.notices("not_kept").concat(), &["files.max_files"]);
    world.cavvy(["undo", turn.session()]).turn().succeeded();
    assert_eq!(world.shell("ls"), "");
}

#[test]
fn undo_keeps_out_of_a_folder_in_which_another_session_is_writing() {
    let world = World::started(User::Unprivileged);
    let first = world.exec("touch made").turn().succeeded();
    let background = world.exec("sleep 100 &").args(["--keep", "--background"]).turn().succeeded();
    world.cavvy(["undo", first.session()]).turn().failed_with(&["another session"]);
    world.cavvy(["close", background.session()]).output().exited(0);
    assert_eq!(world.cavvy(["undo", first.session()]).turn().succeeded().files(), ["deleted made"]);
}
