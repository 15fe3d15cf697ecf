//! `--upload`, and the `cavvy apply` that brings its changes back.

use cavvy_tests::fixture::{Cli, Fleet, Turn, User, World, assert_mentions};
use cavvy_tests::model::Reply;
use rustix::process::Signal;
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
    written(fleet, "apply", arguments)
}

#[track_caller]
fn undo(fleet: &Fleet, arguments: &[&str]) -> Vec<String> {
    written(fleet, "undo", arguments)
}

#[track_caller]
fn written(fleet: &Fleet, command: &str, arguments: &[&str]) -> Vec<String> {
    let done = object(fleet, &[&[command], arguments].concat());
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
    let listed = fleet.cavvy(["ls", "--exec"]).output().exited(0).out();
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

    fleet.cavvy(["undo", session, "--turn", "2"]).turn().succeeded();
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
    chat(&[session], "/undo\n").exited(0);
    assert_eq!(world.read("file").unwrap(), "mine\n");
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

const SUMS: &str = "find . -type f -exec cksum {} + | sort -k3; find . -printf '%m %p\n' | sort";

#[test]
fn a_forced_apply_is_undone_and_so_is_its_undo() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.shell("echo 0 > edit; echo 0 > large; echo 0 > gone; chmod 600 gone");
    let turn = uploaded(&fleet, "echo 1 | tee edit > large; rm gone; mkdir new; echo 1 > new/file");
    let session = turn.session();
    world.shell("echo mine > edit; head -c 40000000 /dev/urandom > large");
    let before = world.shell(SUMS);
    let changes = ["modified edit", "deleted gone", "modified large", "created new/file"];
    assert_eq!(apply(&fleet, &[session, "--force"]), changes);
    let after = world.shell(SUMS);

    let planned = fleet.cavvy(["undo", session, "--dry-run"]).output().exited(0).out();
    assert_eq!(planned, "modify edit\ncreate gone\nmodify large\ndelete new/file\n");
    assert_eq!(world.shell(SUMS), after);
    for wanted in [&before, &after, &before] {
        assert_eq!(undo(&fleet, &[session]).len(), 4);
        assert_eq!(&world.shell(SUMS), wanted);
    }
    assert_eq!(object(&fleet, &["show", session])["turns"], 1);
    fleet.cavvy(["rm", session]).refused("CONFLICT");
    fleet.cavvy(["apply", session]).refused("CONFLICT").mentions(&["edit", "large"]);
    assert_eq!(apply(&fleet, &[session, "--force"]), changes);

    world.write("edit", "later\n");
    fleet.cavvy(["undo", session, "--dry-run"]).output().exited(1);
    fleet.cavvy(["undo", session]).refused("CONFLICT").mentions(&["edit"]);
    undo(&fleet, &[session, "--force"]);
    assert_eq!(world.shell(SUMS), before);
    undo(&fleet, &[session]);
    assert_eq!(world.read("edit").unwrap(), "later\n");

    fleet.cavvy(["rm", session]).output().exited(0);
    assert_eq!(world.shell("ls -A ~/.local/state/cavvy-uploaded"), "");
}

#[test]
fn after_a_turn_an_undo_changes_the_copy_and_an_apply_needs_its_number() {
    let fleet = small("", "");
    let world = &fleet.world;
    let turn = uploaded(&fleet, "echo 1 > file");
    let session = turn.session();
    world.write("file", "mine\n");
    let said = fleet.cavvy(["apply", session, "--force"]).output().exited(0).err();
    assert_mentions(&said, &[&format!("cavvy undo {session} --apply 1")]);
    again(&fleet, session, "echo 2 > file");
    assert_eq!(fleet.cavvy(["undo", session]).turn().succeeded().files(), ["modified file"]);
    assert_eq!(again(&fleet, session, "cat file").joined("output", "data"), "1\n");
    assert_eq!(world.read("file").unwrap(), "1\n");
    fleet.cavvy(["undo", session, "--apply", "2"]).refused("CHANGES_UNAVAILABLE");
    undo(&fleet, &[session, "--apply", "1"]);
    assert_eq!(world.read("file").unwrap(), "mine\n");
}

#[test]
fn an_apply_that_was_cut_short_and_its_completion_are_undone_as_one() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.shell("for n in $(seq 1000 1299); do echo old $n > $n; done");
    let before = world.shell(SUMS);
    let turn = uploaded(&fleet, "for n in *; do echo new $n > $n; done");
    let session = turn.session();
    for (signal, completes) in [(Signal::KILL, true), (Signal::INT, true), (Signal::KILL, false)] {
        let process = fleet.cavvy(["apply", session]).spawn();
        while world.read("1010").unwrap() != "new 1010\n" && !process.has_exited() {
            std::thread::yield_now();
        }
        process.signal(signal);
        process.finish();
        assert_eq!(world.read("1000").unwrap(), "new 1000\n");
        if completes {
            apply(&fleet, &[session]);
            assert_eq!(world.shell("cat * | grep -c new"), "300\n");
        }
        undo(&fleet, &[session]);
        assert!(
            world.shell(SUMS) == before,
            "{signal:?}: {}",
            world.shell("ls -A | grep -v ^[12]; grep new * || true")
        );
    }
}

#[test]
fn what_was_reverted_is_applied_again_and_what_was_edited_is_not() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.shell("echo 0 | tee edit gone > mine");
    world.commit_all();
    let turn = uploaded(&fleet, "mkdir new; echo 1 | tee edit mine > new/file; rm gone");
    let session = turn.session();
    apply(&fleet, &[session]);
    world.shell("git clean -fdq");
    assert_eq!(apply(&fleet, &[session]), ["created new/file"]);
    world.shell("git checkout -q .; echo 2 > mine");
    assert_eq!(apply(&fleet, &[session]), ["modified edit", "deleted gone"]);
    assert_eq!(object(&fleet, &["apply", session])["outside"], json!(["mine"]));

    world.shell("git checkout -q edit; git clean -fdq");
    again(&fleet, session, "echo 3 | tee edit > new/file");
    assert_eq!(apply(&fleet, &[session]), ["modified edit", "created new/file"]);
    assert_eq!(world.shell("cat edit mine new/file"), "3\n2\n3\n");
    again(&fleet, session, "echo 4 > mine");
    fleet.cavvy(["apply", session]).refused("CONFLICT").mentions(&["mine"]);
}

#[test]
fn ignored_files_come_back_and_generated_folders_are_named() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.shell(r"printf 'out/\n*.log\n' > .gitignore; echo data > moved; mkdir out");
    world.shell("echo mine | tee out/mine > both.log; echo same > same.log");
    let script = "mkdir out node_modules; mv moved out; echo same > same.log
        echo 1 | tee new.log both.log new.key > node_modules/x";
    let turn = fleet.exec(script).args(["--upload", "--hide", "*.key"]).turn().succeeded();
    let session = turn.session();
    fleet.cavvy(["apply", session, "--all"]).refused("INVALID_REQUEST").mentions(&["--all"]);
    fleet.cavvy(["apply", session]).refused("CONFLICT").mentions(&["both.log"]);
    again(&fleet, session, "rm both.log");
    let planned = fleet.cavvy(["apply", session, "--dry-run"]).output().exited(0);
    assert_mentions(&planned.err(), &["stay on the runner", "node_modules"]);
    assert_eq!(
        apply(&fleet, &[session]),
        ["deleted moved", "created new.log", "created out/moved"]
    );
    assert_eq!(object(&fleet, &["apply", session])["skipped"], json!(["new.key", "node_modules"]));
    assert_eq!(world.shell("cat out/moved; ls"), "data\nboth.log\nnew.log\nout\nsame.log\n");

    // No apply wrote `same.log`, so none removes it unasked.
    again(&fleet, session, "rm -r out same.log");
    fleet.cavvy(["apply", session]).refused("CONFLICT").mentions(&["same.log"]);
    assert_eq!(apply(&fleet, &[session, "--force"]), ["deleted out/moved", "deleted same.log"]);
    assert_eq!(world.shell("cat out/mine both.log"), "mine\nmine\n");
}

#[test]
fn what_cannot_be_kept_or_written_is_said_before_anything_is_touched() {
    let fleet = small("", "");
    let world = &fleet.world;
    let turn = uploaded(&fleet, "echo 1 | tee a > blocked");
    let session = turn.session();
    let kept = format!("~/.local/state/cavvy-uploaded/{session}.kept");
    world.shell(&format!("touch {kept}"));
    for flag in ["--dry-run", "--force"] {
        let output = fleet.cavvy(["apply", session, flag]).output();
        assert!(output.code > 0);
        assert_mentions(&output.err(), &["cannot keep what an apply replaces"]);
    }
    world.shell(&format!("rm {kept}; mkdir blocked; touch blocked/mine"));
    fleet.cavvy(["apply", session, "--dry-run", "--force"]).output().exited(1);
    fleet
        .cavvy(["apply", session])
        .refused("CONFLICT")
        .mentions(&["blocked", "--force does the rest"]);
    assert_eq!(world.shell("ls"), "blocked\n");
    fleet.cavvy(["apply", session, "--force"]).output().exited(1);
    world.shell("rm -r blocked");
    assert_eq!(apply(&fleet, &[session]), ["created blocked"]);
    assert_eq!(undo(&fleet, &[session]), ["deleted a", "deleted blocked"]);

    // Only root can make a folder that is someone else's.
    if User::current() == User::Root {
        std::fs::create_dir(world.workdir().join("theirs")).unwrap();
        again(&fleet, session, "mkdir theirs; touch theirs/file");
        fleet.cavvy(["apply", session, "--dry-run"]).output().exited(1);
        fleet.cavvy(["apply", session]).refused("CONFLICT").mentions(&["cannot be written"]);
        assert_eq!(world.shell("ls"), "theirs\n");
    }
}

#[test]
fn an_upload_is_applied_by_path_merged_rebased_and_rewound() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.shell("seq 9 | tee both clean; echo old > old; echo private > hidden");
    let script = "sed -i s/2/agent/ both clean; mkdir d; mv old d/moved; echo 1 | tee d/new hidden";
    let turn = fleet.exec(script).args(["--upload", "--hide", "hidden"]).turn().succeeded();
    let session = turn.session();
    let words = |names: &str| world.shell(&format!("cat {names} | xargs"));
    world.shell("sed -i s/2/person/ both; sed -i s/8/eight/ both clean");
    let advice = format!("cavvy rebase {session}");
    fleet.cavvy(["apply", session]).refused("CONFLICT").mentions(&["person\n|||", &advice]);
    fleet.cavvy(["apply", session]).operands(["--", "typo"]).refused("INVALID_REQUEST");
    let stat = fleet.cavvy(["diff", session, "--stat", "--", "clean"]).output().exited(0).out();
    assert_eq!(stat, "modified clean +1 -1\n1 file changed · +1 -1\n");

    let some =
        || fleet.cavvy(["apply", session]).operands(["--", "clean", "old"]).output().exited(0);
    some();
    assert_eq!(words("clean d/*"), "1 agent 3 4 5 6 7 eight 9 old\n");
    world.shell("sed -i s/5/five/ clean");
    undo(&fleet, &[session]);
    assert_eq!(words("clean old"), "1 2 3 4 five 6 7 eight 9 old\n");
    some();

    fleet.cavvy(["rebase", session]).output().exited(0);
    fleet.cavvy(["apply", session]).refused("CONFLICT").mentions(&["conflict markers"]);
    again(&fleet, session, "sed -i '/^[<|=>2]/d' both");
    again(&fleet, session, "echo regretted | tee both d/more");
    fleet.cavvy(["undo", session, "--to", "3"]).turn().succeeded();
    assert_eq!(apply(&fleet, &[session]), ["modified both", "created d/new"]);
    assert_eq!(words("both hidden"), "1 person agent 3 4 5 6 7 eight 9 private\n");
    fleet.cavvy(["rm", session]).output().exited(0);

    world.model.script([
        Reply::text("One."),
        Reply::shell("touch two"),
        Reply::text("Two."),
        Reply::text("Three."),
    ]);
    let turn = fleet.run("First prompt.").args(["--upload"]).turn().succeeded();
    fleet.resume(turn.session(), "Second prompt.").turn().succeeded();
    let rewind = fleet.cavvy(["rewind", turn.session(), "--to", "1"]).turn().succeeded();
    assert_eq!(rewind.files(), ["deleted two"]);
    fleet.resume(turn.session(), "Third prompt.").turn().succeeded();
    let request = world.model.requests().pop().unwrap();
    assert_eq!(["First prompt.", "Second prompt."].map(|it| request.mentions(it)), [true, false]);
    assert_eq!(apply(&fleet, &[turn.session()]), [""; 0]);
}

#[test]
fn an_older_apply_that_is_undone_is_due_again_beside_the_users_edits() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.shell("seq 9 | tee f g");
    let turn = uploaded(&fleet, "sed -i s/1/one/ f g");
    let (session, words) = (turn.session(), || world.shell("xargs < f"));
    world.shell("sed -i s/9/nine/ f");
    for path in ["f", "g"] {
        fleet.cavvy(["apply", session]).operands(["--", path]).output().exited(0);
    }
    undo(&fleet, &[session, "--apply", "1"]);
    assert_eq!(apply(&fleet, &[session]), ["modified f"]);
    assert_eq!(words(), "one 2 3 4 5 6 7 8 nine\n");

    world.shell("sed -i s/7/seven/ f");
    again(&fleet, session, "sed -i s/4/four/ f");
    fleet.cavvy(["rebase", session]).output().exited(0);
    undo(&fleet, &[session, "--apply", "4"]);
    assert_eq!(apply(&fleet, &[session]), ["modified f"]);
    assert_eq!(words(), "one 2 3 four 5 6 seven 8 nine\n");

    again(&fleet, session, "printf 'a\\0' > f; echo a > g");
    world.shell("echo API_KEY=sk-live-canary4f9a8b7c6d5e > g; ln -s g .env; echo mine > f");
    let said = fleet.cavvy(["apply", session, "--dry-run"]).output().exited(1).err();
    assert!(!said.contains("canary"), "{said}");
    fleet.cavvy(["rebase", session]).output().exited(0);
    fleet.cavvy(["apply", session]).operands(["--", "f"]).refused("CONFLICT").mentions(&["beside"]);
    fleet.cavvy(["undo", session, "--to", "3"]).refused("CHANGES_UNAVAILABLE");
}

#[test]
fn an_upload_is_not_merged_twice() {
    let fleet = small("", "");
    let world = &fleet.world;
    world.shell("printf 'c\\nb\\nb\\n' > a");
    let turn = uploaded(&fleet, "echo b >> a; touch z");
    world.shell("sed -i s/c/U/ a; mkdir z; touch z/mine");
    fleet.cavvy(["apply", turn.session(), "--force"]).output().exited(1);
    world.shell("rm -r z");
    assert_eq!(apply(&fleet, &[turn.session()]), ["created z"]);
    world.shell("sed -i s/U/V/ a");
    for _ in 0..2 {
        undo(&fleet, &[turn.session(), "--apply", "1"]);
        assert_eq!(world.shell("xargs < a"), "V b b\n");
    }
}
