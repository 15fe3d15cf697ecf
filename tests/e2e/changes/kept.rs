//! Whatever a turn destroys comes back, and nothing that it changes goes unseen.

use cavvy_tests::fixture::{Runtime, Turn, User, World, assert_mentions, eventually};
use cavvy_tests::model::Reply;
use serde_json::json;

use super::{Mode, again, limited, listing, project, running, stage, undo};

const LARGE: &str = "yes large | head -c 40M";

fn counts(turn: &Turn) -> Vec<String> {
    let line = |it: &serde_json::Value| {
        format!(
            "{} +{} ~{} -{}",
            it["path"].as_str().unwrap(),
            it["created"],
            it["modified"],
            it["deleted"]
        )
    };
    turn.done()["folders"].as_array().unwrap().iter().map(line).collect()
}

in_both_modes!(ignored_data_comes_back_however_it_was_destroyed);
fn ignored_data_comes_back_however_it_was_destroyed(mode: Mode) {
    let world = project(mode);
    world.shell(&format!("{LARGE} > data/big; {LARGE} > app.sqlite; echo KEY=1 > .env"));
    let before = listing(&world);
    for (script, files, folders) in [
        ("mv data dataset", 3, &["data +0 ~0 -3"][..]),
        ("rm -rf data", 0, &["data +0 ~0 -3"]),
        ("git clean -qfdx", 2, &["data +0 ~0 -3"]),
        ("rm app.sqlite", 1, &[]),
        (": > data/big; echo x > data/small", 0, &["data +0 ~2 -0"]),
        ("printf x | dd of=app.sqlite bs=1 seek=9 conv=notrunc status=none", 1, &[]),
        ("echo more | tee -a data/big >> app.sqlite", 1, &["data +0 ~1 -0"]),
        ("python3 -c 'import os; os.truncate(\"data/big\", 5)'", 0, &["data +0 ~1 -0"]),
        ("mv app.sqlite data/big", 1, &["data +0 ~1 -0"]),
        ("mv data moved; echo x > moved/big; rm moved/deep/file", 2, &["data +0 ~0 -3"]),
        ("mkdir node_modules; mv data node_modules; rm -r node_modules", 0, &["data +0 ~0 -3"]),
        ("mv data/big /tmp/big || mv data/big \"$TMPDIR\"", 0, &["data +0 ~0 -1"]),
    ] {
        println!("{script}");
        let turn = world.exec(script).turn().succeeded();
        assert_eq!(turn.files().len(), files, "{script}: {:?}", turn.files());
        assert_eq!(counts(&turn), folders, "{script}");
        assert_eq!(
            (&turn.done()["unrestorable"], &turn.done()["outside"]),
            (&json!([]), &json!([])),
            "{script}"
        );
        let after = listing(&world);
        for expected in [&before, &after, &before] {
            undo(&world, &turn);
            assert_eq!(&listing(&world), expected, "{script}");
        }
        undo(&world, &turn);
        world.cavvy(["undo", turn.session(), "--turn", "1"]).turn().succeeded();
        assert_eq!(listing(&world), before, "{script}");
    }
}

#[test]
fn large_files_come_back_through_several_turns_and_sessions() {
    let world = project(Mode::Namespaces);
    world.shell(&format!("{LARGE} > data/big"));
    let scripts = [
        "mv data dataset",
        "echo 1 >> dataset/big",
        "echo 2 >> dataset/big",
        "mv dataset/big log",
        "printf x | dd of=log conv=notrunc status=none",
        "rm -r log dataset",
    ];
    let turns = scripts.map(|script| (listing(&world), world.exec(script).turn().succeeded()));
    for (before, turn) in turns.iter().rev() {
        undo(&world, turn);
        assert_eq!(&listing(&world), before);
    }
}

#[test]
fn a_nested_repository_and_a_removed_history_come_back() {
    // Only this mode leaves repositories open to an agent.
    let world = project(Mode::Landlock);
    world.shell("git init -q data/clone; cd data/clone; echo 1 > f; git add f; git -c user.name=a -c user.email=a@example.com commit -qm 1");
    let before = listing(&world);
    let turn = world.exec("rm -rf data").turn().succeeded();
    undo(&world, &turn);
    assert_eq!(listing(&world), before);

    world.shell("git branch only-here; mkdir -p .git/lfs/objects; echo 1 > .git/lfs/objects/a");
    for script in ["rm -rf .git", "rm -rf .git; git init -q", "rm -r .git/lfs", "rm .git/HEAD"] {
        undo(&world, &world.exec(script).turn().succeeded());
        world.shell("git fsck --no-dangling; git rev-parse only-here; cat .git/lfs/objects/a");
    }
}

cases!(data_that_one_turn_makes_look_generated_is_kept_in_the_next:
    by_a_marker("touch data/CACHEDIR.TAG", "rm -r data"),
    by_a_move("mv data .cache", "rm -r .cache"),
    by_a_new_name("mv data node_modules", "rm -r node_modules"));
fn data_that_one_turn_makes_look_generated_is_kept_in_the_next(disguise: &str, destroy: &str) {
    let world = project(Mode::Namespaces);
    world.shell("mkdir .cache");
    let before = listing(&world);
    let turns = [disguise, destroy].map(|script| world.exec(script).turn().succeeded());
    turns.iter().rev().for_each(|turn| drop(undo(&world, turn)));
    assert_eq!(listing(&world), before);
}

#[test]
fn no_file_can_be_moved_to_the_name_of_a_draft() {
    let world = project(Mode::Namespaces);
    let turn =
        world.exec("mv data/small .cavvy-draft-0123456789abcdef01234567").turn().ended("done", 1);
    assert_mentions(&turn.joined("output", "data"), &["not permitted"]);
}

#[test]
fn the_mode_of_the_workdir_itself_comes_back() {
    let world = project(Mode::Namespaces);
    let before = listing(&world);
    undo(&world, &world.exec("chmod 777 .").turn().succeeded());
    assert_eq!(listing(&world), before);
}

cases!(a_committed_file_in_an_ignored_folder_is_like_any_other: direct(&[]), staged(&["--staged"]));
fn a_committed_file_in_an_ignored_folder_is_like_any_other(options: &[&str]) {
    let world = project(Mode::Namespaces);
    world.shell(
        "mkdir .cache; echo 1 | tee data/schema .cache/pinned; git add -f data/schema .cache",
    );
    let turn = world
        .exec("echo 2 | tee data/schema data/small .cache/pinned")
        .args(options)
        .turn()
        .succeeded();
    assert_eq!(turn.files(), ["modified .cache/pinned", "modified data/schema"]);
    assert_eq!(counts(&turn), ["data +0 ~1 -0"]);
    if !options.is_empty() {
        world.cavvy(["apply", turn.session()]).turn().succeeded();
    }
    assert_eq!(world.shell("cat data/schema data/small .cache/pinned"), "2\n2\n2\n");
    undo(&world, &turn);
    assert_eq!(world.shell("cat data/schema data/small .cache/pinned"), "1\nsmall\n1\n");
}

#[test]
fn the_summary_counts_ignored_and_generated_folders() {
    let world = project(Mode::Namespaces);
    world.shell(
        "echo .vscode/ >> .gitignore; mkdir -p node_modules/.bin; touch node_modules/.bin/tsc",
    );
    let script = "mkdir .vscode; echo {} > .vscode/tasks.json; echo x > node_modules/.bin/tsc";
    let turn = world.exec(script).turn().succeeded();
    assert_eq!(counts(&turn), [".vscode +1 ~0 -0", "node_modules +0 ~1 -0"]);
    let log = world.cavvy(["log", turn.session()]).output().exited(0).err();
    assert_mentions(&log, &[".vscode/ 1 created", "node_modules/ 1 modified", "2 files changed"]);
    let diff =
        |words: &[&str]| world.cavvy(["diff", turn.session(), "--stat"]).args(words).output().out();
    assert!(!diff(&[]).contains("tasks.json") && diff(&["--all"]).contains("tasks.json"));
    undo(&world, &turn);
    assert_eq!(world.shell("test ! -e .vscode; cat node_modules/.bin/tsc"), "x\n");
}

#[test]
fn a_generated_folder_comes_back_from_a_move() {
    let world = project(Mode::Namespaces);
    world.shell("mkdir -p app/node_modules/m env/lib; echo 1 | tee app/main app/node_modules/m/i env/lib/x env/pyvenv.cfg");
    let before = listing(&world);
    undo(&world, &world.exec("mv app site; mv env .venv").turn().succeeded());
    assert_eq!(listing(&world), before);
}

#[test]
fn apply_carries_all_but_generated_folders_and_names_those() {
    let world = project(Mode::Namespaces);
    world.shell(&format!("{LARGE} > big.bin"));
    let before = listing(&world);
    let script = "mv big.bin data/; rm data/small; git init -q vendor; mkdir node_modules; echo 1 > node_modules/m";
    let turn = stage(&world, script);
    let applied = world.cavvy(["apply", turn.session()]).turn().succeeded();
    assert_mentions(&applied.notices("not_applied").concat(), &["node_modules", "--all"]);
    world.shell(&format!("{LARGE} | cmp - data/big.bin; test -e vendor/.git/HEAD; ! ls big.bin data/small node_modules"));
    undo(&world, &turn);
    assert_eq!(listing(&world), before);

    let turn = stage(&world, "mkdir node_modules; echo 1 > node_modules/m");
    world.cavvy(["apply", turn.session(), "--all"]).turn().succeeded();
    assert_eq!(world.read("node_modules/m").unwrap(), "1\n");
}

#[test]
fn an_undo_in_a_stage_brings_back_large_and_ignored_files() {
    let world = project(Mode::Namespaces);
    world.shell(&format!("{LARGE} > data/real"));
    let sums = "cksum data/real data/small data/made made";
    let first = stage(&world, &format!("{LARGE} > made; echo staged > data/made; {sums}"));
    again(&world, first.session(), "echo x > made; rm -r data");
    undo(&world, &first);
    assert_eq!(
        again(&world, first.session(), sums).joined("output", "data"),
        first.joined("output", "data")
    );
}

in_both_modes!(a_write_does_not_pass_through_a_hard_link_to_the_outside);
fn a_write_does_not_pass_through_a_hard_link_to_the_outside(mode: Mode) {
    let world = project(mode);
    world.shell(
        "mkdir ~/cache .venv; echo pure > ~/cache/lib; echo 1 > twin; ln twin other
        for name in .venv/a .venv/b data/c d; do ln ~/cache/lib $name; done",
    );
    let script = "set -e; echo x | tee -a .venv/a data/c >> d; chmod 700 .venv/b; echo 2 > twin
        ln .venv/a again; echo y >> again; ln d \"${TMPDIR:-/tmp}/out\" 2> /dev/null && exit 1; true";
    let turn = world.exec(script).turn().succeeded();
    assert_eq!(turn.done()["exit_code"], 0);
    assert_eq!(
        world.shell("stat -c '%a %h' ~/cache/lib .venv/b; cat ~/cache/lib"),
        "644 1\n700 1\npure\n"
    );
    assert_eq!(world.shell("cat .venv/a other"), "pure\nx\ny\n2\n");
    assert_eq!(turn.files(), ["created again", "modified d", "modified other", "modified twin"]);
    undo(&world, &turn);
    assert_eq!(world.shell("cat d data/c twin other"), "pure\npure\n1\n1\n");
}

/// An ACL that lets user 1 read, and an attribute, on a file and as a folder's default.
const MARK: &str = r#"python3 -c '
import os, struct
entries = [(1, 6, -1), (2, 4, os.getuid()), (4, 4, -1), (16, 4, -1), (32, 0, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *it) for it in entries)
for name in "edited", "removed", "stripped", "data/small":
    os.setxattr(name, "user.origin", name.encode())
    os.setxattr(name, "system.posix_acl_access", acl)
os.setxattr("data", "system.posix_acl_default", acl)'"#;
const SHOW: &str = r#"python3 -c '
import os
for name in "edited", "removed", "stripped", "data/small", "data":
    found = os.stat(name)
    print(name, found.st_uid, found.st_gid, found.st_mode, [(it, os.getxattr(name, it)) for it in sorted(os.listxattr(name))])'"#;

in_both_modes!(attributes_and_acls_survive_an_undo);
fn attributes_and_acls_survive_an_undo(mode: Mode) {
    let world = project(mode);
    world.shell(&format!("echo 1 | tee edited removed stripped; {MARK}"));
    let before = world.shell(SHOW);
    let script = "echo 2 > new; mv new edited; rm -r removed data
        python3 -c 'import os; os.removexattr(\"stripped\", \"user.origin\")'";
    let turn = world.exec(script).turn().succeeded();
    assert_eq!(turn.files(), ["modified edited", "deleted removed", "modified stripped"]);
    undo(&world, &turn);
    assert_eq!(world.shell(SHOW), before);
}

as_both_users!(attributes_and_owners_survive_an_apply_and_its_undo);
fn attributes_and_owners_survive_an_apply_and_its_undo(user: User) {
    let world = World::started(user);
    world.shell(&format!("mkdir data; echo 1 | tee edited removed stripped data/small; {MARK}"));
    let turn = stage(&world, "echo 2 | tee edited data/small; rm removed");
    world.shell("[ $(id -u) != 0 ] || chown 1:1 edited removed");
    let before = world.shell(SHOW);
    world.cavvy(["apply", turn.session()]).turn().succeeded();
    let without_removed = SHOW.replace("\"removed\", ", "");
    let rest: String = before
        .lines()
        .filter(|line| !line.starts_with("removed"))
        .map(|it| format!("{it}\n"))
        .collect();
    assert_eq!(world.shell(&without_removed), rest);
    undo(&world, &turn);
    assert_eq!(world.shell(SHOW), before);
}

#[test]
fn a_change_that_cannot_be_kept_fails_unless_it_is_exempt() {
    let world = limited(User::Unprivileged, "max_store_mb = 1");
    world.shell("head -c 3M /dev/urandom > large; cp large ../copy");
    let turn = world.exec("echo short > large").turn().ended("done", 2);
    assert_mentions(&turn.notices("not_kept").concat(), &["\"large\"", "no room", "--no-undo"]);
    assert_mentions(&turn.joined("output", "data"), &["No space left"]);
    assert_mentions(&world.exec("echo short > large").output().exited(2).err(), &["--no-undo"]);
    world.shell("cmp large ../copy");
    // A removed file needs no room.
    undo(&world, &world.exec("rm large").turn().succeeded());
    world.shell("cmp large ../copy");

    let exec = world.exec("echo short > large; echo new > made").args(["--no-undo", "large"]);
    let turn = exec.turn().succeeded();
    assert_eq!(turn.done()["unrestorable"], json!(["large"]));
    let undo = |options: &[&str]| world.cavvy(["undo", turn.session()]).args(options);
    for options in [&["--dry-run"][..], &["--dry-run", "--force"]] {
        assert_eq!(
            undo(options).output().exited(1).out(),
            "leave large (the contents were not kept)\ndelete made\n"
        );
    }
    undo(&[]).refused("CONFLICT").mentions(&["nothing was touched", "large", "--force"]);
    assert_eq!(world.shell("ls"), "large\nmade\n");
    assert_mentions(
        &undo(&["--force"]).output().exited(1).err(),
        &["could not restore 1 file:\n  large\n"],
    );
    assert_eq!(world.shell("ls; cat large"), "large\nshort\n");
    world.exec("true").args(["--no-undo", "a["]).refused("INVALID_REQUEST").mentions(&["no_undo"]);
}

#[test]
fn an_undo_that_could_not_keep_what_it_replaces_touches_nothing() {
    let world = limited(User::Unprivileged, "max_store_mb = 1");
    world.write("file", "old\n");
    let turn = world.exec("echo new | tee file > other").turn().succeeded();
    // With a second name, a link would not keep it as it is.
    world.shell("head -c 3M /dev/urandom > file; ln file ../twin");
    let before = listing(&world);
    let plan = world.cavvy(["undo", turn.session(), "--dry-run", "--force"]).output().exited(1);
    assert_mentions(&plan.out(), &["leave file", "no room"]);
    world.cavvy(["undo", turn.session()]).refused("CONFLICT").mentions(&["file", "no room"]);
    assert_eq!(listing(&world), before);
}

in_both_modes!(a_workdir_that_is_renamed_meanwhile_gets_its_true_list);
fn a_workdir_that_is_renamed_meanwhile_gets_its_true_list(mode: Mode) {
    let world = project(mode);
    let (mut live, _) = running(world.exec("echo 1 > first; echo ready; read go; rm data/small"));
    world.shell("mv ~/project ~/renamed; mkdir ~/project");
    live.process.send("\n");
    let turn = live.finish().succeeded();
    assert_eq!(
        (turn.files(), counts(&turn)),
        (vec!["created first".into()], vec!["data +0 ~0 -1".into()])
    );
    assert_eq!((turn.notices("moved").len(), &turn.done()["outside"]), (1, &json!([])));
    world.shell("cd; rmdir project; mv renamed project");
    undo(&world, &turn);
    assert_eq!(world.read("data/small").unwrap(), "small\n");
}

#[test]
fn what_a_background_process_destroys_between_turns_comes_back() {
    let world = project(Mode::Namespaces);
    let before = listing(&world);
    let turn = world.exec(&later("rm -r data")).args(["--keep", "--background"]).turn().succeeded();
    let_go(&world, &turn);
    assert_eq!(world.read("data/small"), None);
    let diff = world.cavvy(["diff", turn.session(), "--all"]).output().exited(0);
    assert_mentions(&diff.out(), &["a/data/small"]);
    undo(&world, &turn);
    assert_eq!(listing(&world), before);
}

/// A script that does this in the background, once `.cache/go` is there.
fn later(script: &str) -> String {
    format!(
        "(until [ -e .cache/go ]; do sleep 0.01; done; {script}; rm -r .cache) > /dev/null 2>&1 &"
    )
}

/// Lets the background process of a turn do its work, and closes the session.
fn let_go(world: &World, turn: &Turn) {
    world.write(".cache/go", "");
    eventually("the background process is done", || !world.workdir().join(".cache").exists());
    world.cavvy(["close", turn.session()]).output().exited(0);
}

#[test]
fn a_persons_edit_that_a_background_process_overwrites_is_not_lost() {
    let world = World::started(User::Unprivileged);
    world.write("file", "first\n");
    let script = format!("echo agent > file; {}", later("echo late > file"));
    let turn = world.exec(&script).args(["--keep", "--background"]).turn().succeeded();
    world.write("file", "mine\n");
    let_go(&world, &turn);
    world.cavvy(["undo", turn.session()]).refused("CONFLICT");
    world.cavvy(["undo", turn.session(), "--force"]).turn().succeeded();
    assert_eq!(world.shell("cat file file.outside-1"), "first\nmine\n");
}

cases!(a_large_file_that_grows_and_is_then_destroyed_in_the_background_comes_back:
    overwritten("echo late > log"), removed("rm log"));
fn a_large_file_that_grows_and_is_then_destroyed_in_the_background_comes_back(destroy: &str) {
    let world = World::started(User::Unprivileged);
    world.shell(&format!("{LARGE} > log"));
    let before = listing(&world);
    let script = format!("echo more >> log; {}", later(destroy));
    let turn = world.exec(&script).args(["--keep", "--background"]).turn().succeeded();
    let_go(&world, &turn);
    undo(&world, &turn);
    assert_eq!(listing(&world), before);
}

on_every_runtime!(an_agents_removal_of_ignored_data_is_undone);
fn an_agents_removal_of_ignored_data_is_undone(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.shell("mkdir data; echo data/ > .gitignore; echo 1 > data/set");
    world.model.script([Reply::shell("rm -r data"), Reply::text("Gone.")]);
    let turn = world.run(runtime, "Tidy up.").turn().succeeded();
    assert_eq!(counts(&turn), ["data +0 ~0 -1"]);
    undo(&world, &turn);
    assert_eq!(world.read("data/set").unwrap(), "1\n");
}
