//! `--upload`, and the `cavvy apply` that brings its changes back.

use cavvy_tests::fixture::{Cli, Fleet, Turn, User, World, assert_mentions};
use cavvy_tests::model::Reply;
use serde_json::{Value, json};

use super::small;

/// Runs a script in a copy of the workdir.
#[track_caller]
fn uploaded(fleet: &Fleet, script: &str) -> Turn {
    fleet.exec(script).args(["--upload"]).turn().succeeded()
}

#[track_caller]
fn again(fleet: &Fleet, session: &str, script: &str) -> Turn {
    fleet.exec(script).option("--session", session).turn().succeeded()
}

/// The one object that a command prints.
#[track_caller]
fn object(fleet: &Fleet, arguments: &[&str]) -> Value {
    let [object] = fleet.cavvy(arguments).json().output().exited(0).json().try_into().unwrap();
    object
}

/// The files that an apply wrote, each as `KIND PATH`.
#[track_caller]
fn apply(fleet: &Fleet, arguments: &[&str]) -> Vec<String> {
    let done = object(fleet, &[&["apply"], arguments].concat());
    assert_eq!([&done["type"], &done["stop_reason"]], ["done", "done"]);
    let line = |file: &Value| format!("{} {}", file["kind"], file["path"]).replace('"', "");
    done["files"].as_array().unwrap().iter().map(line).collect()
}

const CONTENTS: &str = "grep -r '' | sort";

#[test]
fn changes_come_back_only_with_an_apply_and_an_undo_does_too() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.shell("echo 0 > edit; echo 0 > gone; echo 0 > mine");
    let before = world.shell(CONTENTS);
    let turn = uploaded(&fleet, "cat edit; echo 1 > edit; rm gone; mkdir new; echo 1 > new/file");
    let (session, changes) =
        (turn.session(), ["modified edit", "deleted gone", "created new/file"]);
    assert_eq!(turn.joined("output", "data"), "0\n");
    assert_eq!(turn.files(), changes);
    let planned = fleet.cavvy(["apply", session, "--dry-run"]).output().exited(0).out();
    assert_eq!(planned, "modify edit\ndelete gone\ncreate new/file\n");
    assert_eq!(world.shell(CONTENTS), before);
    let shown = object(&fleet, &["show", session]);
    assert_eq!(shown["workdir"], json!(world.workdir()));
    let listed = fleet.cavvy(["ls"]).output().exited(0).out();
    assert_mentions(&listed, &["RUNNER", shown["runner"].as_str().unwrap()]);

    world.write("mine", "2\n");
    assert_eq!(apply(&fleet, &[session]), changes);
    assert_eq!(world.shell(CONTENTS), "edit:1\nmine:2\nnew/file:1\n");
    // What has been applied is no longer compared.
    world.write("edit", "2\n");
    assert_eq!(apply(&fleet, &[session]), [""; 0]);
    again(&fleet, session, "echo 3 > new/file");
    assert_eq!(apply(&fleet, &[session]), ["modified new/file"]);
    assert_eq!(world.shell(CONTENTS), "edit:2\nmine:2\nnew/file:3\n");

    fleet.cavvy(["undo", session]).turn().succeeded();
    assert_eq!(world.read("new/file").unwrap(), "3\n");
    assert_eq!(apply(&fleet, &[session]), ["modified new/file"]);
    assert_eq!(world.read("new/file").unwrap(), "1\n");
}

#[test]
fn a_chat_applies_its_upload() {
    let fleet = small("", "");
    let world = &fleet.world;
    let chat = |options: &[&str], lines: &str| {
        fleet.cavvy(["chat", "--json"]).args(options).input(lines).output()
    };
    world.model.script([Reply::shell("echo 1 > file"), Reply::text("Made.")]);
    let events = chat(&["--upload", "--harness", "builtin"], "Make it.\n/apply\n").exited(0).json();
    assert_eq!(events.last().unwrap()["text"], "1 file was applied");
    assert_eq!(world.read("file").unwrap(), "1\n");

    let session = events.last().unwrap()["session"].as_str().unwrap();
    world.write("file", "mine\n");
    world.model.script([Reply::shell("echo 2 > file"), Reply::text("Changed.")]);
    assert_mentions(&chat(&[session], "Change it.\n/apply\n").exited(1).out(), &["CONFLICT"]);
    assert_eq!(world.read("file").unwrap(), "mine\n");
    chat(&[session], "/apply --force\n").exited(0);
    assert_eq!(world.read("file").unwrap(), "2\n");
}

#[test]
fn a_conflict_touches_nothing_and_the_hub_does_not_choose_the_folder() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.shell("echo 0 > both; echo 0 > theirs; cp -r . ~/other");
    let turn = uploaded(&fleet, "echo 1 > both; echo 1 > theirs");
    let session = turn.session();
    world.write("both", "2\n");
    fleet.cavvy(["apply", session]).refused("CONFLICT").mentions(&["\"both\"", "--force"]);
    assert_mentions(&fleet.cavvy(["apply", session, "--dry-run"]).output().exited(1).out(), &["✗"]);
    assert_eq!(world.shell(CONTENTS), "both:2\ntheirs:0\n");

    let from_inside = |arguments: &[&str]| {
        let mut command = fleet.cavvy(["apply", session]).args(arguments).into_command();
        command.current_dir(world.create_folder(world.workdir().join("inside")));
        Cli::new(command)
    };
    from_inside(&["--dry-run", "--force"]).output().exited(0);
    // Neither a folder above the current one nor another session's record will do.
    uploaded(&fleet, "true");
    world.shell(&format!("rm ~/.local/state/cavvy-uploaded/{session}"));
    from_inside(&["--force"]).refused("INVALID_REQUEST").mentions(&["-C"]);
    // A trial in another folder leaves the changes waiting for the real one.
    from_inside(&["-C", "../../other"]).output().exited(0);
    assert_eq!(world.shell(&format!("cd ~/other; {CONTENTS}")), "both:1\ntheirs:1\n");
    assert_eq!(apply(&fleet, &[session, "--force"]), ["modified both", "modified theirs"]);
    assert_eq!(world.shell(CONTENTS), "both:1\ntheirs:1\n");
}

#[test]
fn only_new_content_is_sent_and_nothing_ignored_or_hidden() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.shell("echo '*.log' > .gitignore; echo code > main; mkdir node_modules");
    world.commit_all();
    world.shell("echo noise > a.log; echo library > node_modules/x; echo secret > .env");
    let sent = || object(&fleet, &["upload", "--hide", ".env"])["sent"].clone();
    assert_eq!([sent(), sent()], ["*.log\ncode\n".len(), 0]);

    let script = "ls -A; echo main > .gitignore; echo new > main; mkdir .git; echo x > .git/config";
    let turn = fleet.exec(script).args(["--upload", "--hide", ".env"]).turn().succeeded();
    assert_eq!(turn.joined("output", "data"), ".gitignore\nmain\n");
    let config = world.read(".git/config");
    // A fork hides what its session hid.
    let fork = fleet.exec("ls -A").args(["--upload", "--session", turn.session()]).turn();
    assert_ne!(fork.session(), turn.session());
    assert_eq!(fork.joined("output", "data"), ".gitignore\nmain\n");
    assert_eq!(object(&fleet, &["upload"])["sent"], "secret\n".len());

    assert_eq!(apply(&fleet, &[turn.session()]), ["modified .gitignore", "modified main"]);
    assert_eq!(world.read(".git/config"), config);
    assert_eq!(world.shell("cat .env a.log main"), "secret\nnoise\nnew\n");
    fleet.cavvy(["upload"]).args([world.home()]).refused("INVALID_REQUEST").mentions(&["home"]);
}

#[test]
fn a_plain_daemon_says_that_it_is_no_hub() {
    let world = World::started(User::Unprivileged);
    for line in ["runners", "runners drain a", "runners revoke a", "token join", "run --upload hi"]
    {
        world.cavvy(line.split(' ')).refused("NOT_A_HUB").mentions(&["not a hub"]);
    }
    let turn = world.exec("true").turn().succeeded();
    world.cavvy(["apply", turn.session(), "-C", "."]).refused("INVALID_REQUEST").mentions(&["-C"]);
}

#[test]
fn the_patch_of_an_uploaded_subfolder_applies_in_its_repository() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.shell(
        r"git init -q --object-format=sha256; mkdir sub; printf '\0a' | tee image > sub/image",
    );
    let upload = fleet.exec(r"printf b >> image; head -c 900000 /dev/urandom > new; cksum *");
    let turn =
        upload.args(["--upload", "-C"]).args([world.workdir().join("sub")]).turn().succeeded();

    let patch = fleet.cavvy(["diff", turn.session()]).output().exited(0).stdout;
    world.write(world.home().join("patch"), patch);
    assert_eq!(world.shell("cd sub; git apply ~/patch; cksum *"), turn.joined("output", "data"));
}
