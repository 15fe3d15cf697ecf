//! File changes come from the file system, whatever made them.

use cavvy_tests::fixture::{Runtime, Turn, User, World, assert_mentions};
use cavvy_tests::model::Reply;
use serde_json::{Value, json};

fn file<'a>(turn: &'a Turn, path: &str) -> &'a Value {
    let files = turn.done()["files"].as_array().unwrap();
    files.iter().find(|file| file["path"] == path).unwrap()
}

cases!(done_lists_the_net_changes: in_git(true), out_of_git(false));
fn done_lists_the_net_changes(git: bool) {
    let world = World::started(User::Unprivileged);
    for name in ["edited", "removed", "old-name", "restored", "touched", "script"] {
        world.write(name, format!("one\n{name}\nthree\n"));
    }
    world.write(".gitignore", "build/\n");
    world.write("build/object", "old");
    if git {
        world.commit_all();
    }
    // The diff has to start from this, which git has never seen.
    world.write("edited", "one\nuncommitted\nthree\n");

    let script = "set -e
        sed -i s/uncommitted/two/ edited; rm removed; mv old-name new-name; chmod +x script
        cp restored ~/copy; echo x > restored; cat ~/copy > restored; touch touched
        echo x > passing; rm passing; echo new > build/object
        mkdir -p deep/er empty; echo x > deep/er/new; ln -s edited link; printf '\\0\\1' > binary";
    let turn = world.exec(script).turn().succeeded();
    let expected = [
        "created binary",
        "created deep/er/new",
        "modified edited",
        "created link",
        "renamed new-name",
        "deleted removed",
        "modified script",
    ];
    assert_eq!(turn.files(), expected);
    let diff = |path| file(&turn, path)["diff"].as_str().unwrap();
    assert_mentions(diff("edited"), &["@@ -1,3 +1,3 @@\n one\n-uncommitted\n+two\n three\n"]);
    assert_mentions(diff("removed"), &["-one\n-removed\n-three\n"]);
    assert_eq!(file(&turn, "new-name")["from"], "old-name");
    let binary = file(&turn, "binary");
    assert_eq!((&binary["diff"], &binary["diff_omitted"]), (&Value::Null, &json!("binary")));

    // What a person changes between two turns belongs to neither.
    world.write("edited", "by hand\n");
    assert_eq!(world.exec("touch later").turn().succeeded().files(), ["created later"]);
}

#[test]
fn each_change_is_reported_while_the_command_runs() {
    let world = World::started(User::Unprivileged);
    let write = |text| format!("echo {text} > ~/next; cat ~/next >> notes; read go");
    let mut live = world.exec(&[write("first"), write("second")].join("\n")).live();
    for line in ["+first\n", " first\n+second\n"] {
        // A file may be reported once while it is still empty.
        while !live.next("file_change")["diff"].as_str().is_some_and(|diff| diff.contains(line)) {}
        live.process.send("\n");
    }
    let turn = live.finish().succeeded();
    assert_eq!(turn.files(), ["created notes"]);
    assert_mentions(file(&turn, "notes")["diff"].as_str().unwrap(), &["+first\n+second\n"]);
}

cases!(no_tool_runs_before_the_first_scan_ends:
    exec(None), codex(Some(Runtime::Codex)), claude(Some(Runtime::Claude)));
fn no_tool_runs_before_the_first_scan_ends(runtime: Option<Runtime>) {
    const FOLDERS: usize = 50;
    let world = World::started(User::Unprivileged);
    // The scan takes far longer than these take to start. A file that was changed before the
    // scan came to it would be missing from the list, or lack its earlier content.
    for (folder, file) in (0..FOLDERS).flat_map(|folder| (0..160).map(move |file| (folder, file))) {
        world.write(format!("{folder:02}/{file}"), format!("was {folder} {file}\n").repeat(200));
    }
    let command = "for file in */0; do echo now > $file; done";
    let cli = runtime.map_or(world.exec(command), |runtime| {
        world.install(runtime);
        world.model.script([Reply::shell(command), Reply::text("Changed.")]);
        world.run(runtime, "Change them.")
    });
    let turn = cli.turn().succeeded();

    assert_eq!(
        turn.files(),
        (0..FOLDERS).map(|n| format!("modified {n:02}/0")).collect::<Vec<_>>()
    );
    for folder in 0..FOLDERS {
        let diff = file(&turn, &format!("{folder:02}/0"))["diff"].as_str().unwrap();
        assert_mentions(diff, &[&format!("-was {folder} 0\n"), "+now\n"]);
    }
}
