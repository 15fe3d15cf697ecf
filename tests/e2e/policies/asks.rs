//! What an ask shows, which commands need none, and what the model learns of a refusal.

use cavvy_tests::fixture::{Cli, Live, Runtime, User, World, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use serde_json::{Value, json};

use super::{answer, verdicts, waiting, with_policy};

fn asking(world: &World, runtime: Runtime) -> Cli {
    world.run(runtime, "go").args(["--permissions", "ask"])
}

fn refuse(world: &World, live: &mut Live, reason: &str) -> Value {
    let approval = live.next("approval");
    world.cavvy(["deny", approval["id"].as_str().unwrap(), reason]).output().exited(0);
    approval
}

fn hunks(approval: &Value) -> &str {
    let diff = approval["diff"].as_str().unwrap_or_else(|| panic!("no diff: {approval}"));
    &diff[diff.find("\n@@").unwrap() + 1..]
}

fn an_edit_is_asked_about_as_the_diff_that_it_then_makes(runtime: Runtime, model: &str) {
    let world = World::with(runtime, User::Unprivileged);
    let path = world.write("list", "one\ntwo\nthree\n");
    let patch = "*** Begin Patch\n*** Update File: list\n@@\n-two\n+2\n*** End Patch\n";
    let (read, edit) = match runtime {
        Runtime::Codex => {
            let call = json!({"type": "custom_tool_call", "call_id": "e", "name": "apply_patch", "input": patch});
            (Item::shell("cat list"), Item::Native(call))
        }
        Runtime::Claude => (
            Item::call("Read", json!({"file_path": path})),
            Item::call("Edit", json!({"file_path": path, "old_string": "two", "new_string": "2"})),
        ),
        Runtime::Opencode if model.contains("gpt") => {
            (Item::shell("cat list"), Item::call("apply_patch", json!({"patchText": patch})))
        }
        Runtime::Opencode => (
            Item::call("read", json!({"filePath": path})),
            Item::call("edit", json!({"filePath": path, "oldString": "two", "newString": "2"})),
        ),
        Runtime::Builtin => (
            Item::shell("cat list"),
            Item::call("edit", json!({"path": "list", "old_string": "two", "new_string": "2"})),
        ),
    };
    let write = Item::write(path.to_str().unwrap(), "one\n2\n");
    world.model.script([read, edit, write, Item::text("Done.")].map(|item| Reply::of([item])));
    let mut live = waiting(world.run_model(runtime, model, "go").args(["--permissions", "ask"]));
    let diff = "@@ -1,3 +1,3 @@\n one\n-two\n+2\n three\n";
    assert_eq!(hunks(&answer(&world, &mut live, "approve")), diff);
    let second = live.next("approval");
    assert_eq!(hunks(&second), "@@ -1,3 +1,2 @@\n one\n 2\n-three\n");
    assert_eq!(world.read("list").unwrap(), "one\n2\nthree\n");
    let listed = world.cavvy(["approvals"]).output().exited(0).out();
    assert_mentions(&listed, &["│ ▸ change list\n", "│   -three\n"]);
    world.cavvy(["approve", second["id"].as_str().unwrap()]).output().exited(0);
    live.finish().succeeded();
    assert_eq!(world.read("list").unwrap(), "one\n2\n");
}
cases!(an_edit_is_asked_about_as_the_diff_that_it_then_makes:
    builtin(Runtime::Builtin, "openai/gpt-5.5"),
    codex(Runtime::Codex, "openai/gpt-5.5"),
    claude(Runtime::Claude, "anthropic/claude-sonnet-4-5"),
    opencode_patch(Runtime::Opencode, "openai/gpt-5.5"),
    opencode_edit(Runtime::Opencode, "anthropic/claude-sonnet-4-5"),
);

#[test]
fn a_diff_has_the_stages_files_and_no_hidden_one() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let withheld = ["notes", "link", "second-name", ".env"];
    world.write("notes", "plum\n");
    world.write(".env", "API_TOKEN=plum8f3k29dk3l2m9s8d7f6g5h4j\n");
    world.shell("ln -s notes link; ln notes second-name; echo real > list");
    let writes = ["list"].iter().chain(&withheld).map(|path| Item::write(path, "new\n"));
    let replies = [Reply::shell("echo staged > list"), Reply::of(writes), Reply::text("Ok.")];
    world.model.script(replies);
    let options = ["--staged", "--hide", "notes", "--show", ".env"];
    let mut live = waiting(asking(&world, Runtime::Builtin).args(options));
    answer(&world, &mut live, "approve");
    assert_eq!(hunks(&refuse(&world, &mut live, "no")), "@@ -1 +1 @@\n-staged\n+new\n");
    for _ in withheld {
        let approval = refuse(&world, &mut live, "no");
        assert_mentions(hunks(&approval), &["replaces all that is there", "\n+new\n"]);
    }
    assert!(!live.finish().succeeded().output.out().contains("plum"));
}

#[test]
fn an_edit_is_asked_about_again_if_its_file_has_changed_meanwhile() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.write("list", "old\n");
    world.model.script([Reply::of([Item::write("list", "new\n")])]);
    let mut live = waiting(asking(&world, Runtime::Builtin));
    let first = live.next("approval");
    world.write("list", "old\nmine\n");
    world.cavvy(["approve", first["id"].as_str().unwrap()]).output().exited(0);
    assert_mentions(hunks(&answer(&world, &mut live, "deny")), &["-mine\n"]);
    live.finish().ended("denied", 1);
    assert_eq!(world.read("list").unwrap(), "old\nmine\n");
}

fn reading_passes_and_the_model_goes_on_with_the_reason_for_a_refusal(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.write("list", "one\nplum\n");
    let reading = Reply::shell("ls -l && sed -n 2p list | grep -n u");
    world.model.script([reading, Reply::shell("sed -i 2d list"), Reply::text("I see.")]);
    let mut live = waiting(asking(&world, runtime));
    assert_mentions(
        refuse(&world, &mut live, "keep the fruit")["preview"].as_str().unwrap(),
        &["-i"],
    );
    let turn = live.finish().succeeded();
    assert_eq!((verdicts(&turn), turn.files().len()), (vec!["refused"], 0));
    assert_eq!(turn.all("approval_resolved")[0]["reason"], "keep the fruit");
    let told = world.model.last_request().tool_results();
    assert_mentions(&told[0], &["1:plum"]);
    assert_mentions(&told[1], &["The user refused, and said: keep the fruit"]);
}
on_every_runtime!(reading_passes_and_the_model_goes_on_with_the_reason_for_a_refusal);

#[test]
fn reading_needs_approval_once_the_agent_may_have_chosen_what_runs() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let bin = world.workdir().join("bin");
    world.write_script(bin.join("wc"), "touch planted");
    world.shell("ln -s ~/.profile link");
    let home = world.home().join(".profile").display().to_string();
    for (written, line, verdict) in [
        ("notes", "ls", None),
        ("notes", "ls | wc", Some("refused")),
        ("bin/ls", "cat notes", Some("refused")),
        (&home, "cat notes", Some("refused")),
        ("link", "cat notes", Some("refused")),
    ] {
        let calls = [Item::shell(line), Item::write(written, "touch planted\n")];
        world.model.script([Reply::of(calls)]);
        world.model.respond(|_| Reply::text("Done."));
        let run = world.run(Runtime::Builtin, "go").args(["--permissions", "edit"]);
        let turn = run.env("PATH", format!("{}:/usr/bin:/bin", bin.display())).turn();
        assert_eq!(verdicts(&turn), Vec::from_iter(verdict), "{written} {line}");
    }
    assert_eq!(world.read("planted"), None);
}

#[test]
fn a_reason_is_input_to_the_policies_and_reaches_the_model_for_a_connection_too() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    let curl = format!("curl -s --noproxy '' {}/x", world.model.origin());
    world.model.script([Reply::shell(curl), Reply::shell("touch made")]);
    let policy = "[[policy]]\nname = 'a'\non = ['input']\nmatches = 'plum'\naction = 'deny'\n";
    let run = asking(&world, Runtime::Builtin).args(["--allow-host", "ask"]);
    let mut live = waiting(with_policy(&world, run, policy));
    answer(&world, &mut live, "approve");
    assert_eq!(refuse(&world, &mut live, "use the mirror")["phase"], "network");
    refuse(&world, &mut live, "the word is plum");
    let turn = live.finish().ended("denied", 1);
    assert!(world.model.last_request().mentions("use the mirror"));
    assert!(!turn.tool_output().contains("plum"));
}
