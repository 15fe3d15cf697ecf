//! `--staged`, `cavvy apply` and `cavvy discard`.

use cavvy_tests::fixture::{Live, Runtime, Turn, User, World, assert_mentions};
use cavvy_tests::model::Reply;
use rustix::process::Signal;
use serde_json::json;

use super::tree::Tree;
use super::{again, running, stage};

/// What a session sees of the workdir.
#[track_caller]
fn look(world: &World, session: &str) -> String {
    again(world, session, "grep -r --exclude-dir=.git '' | sort").joined("output", "data")
}

/// What an apply would do.
#[track_caller]
fn pending(world: &World, session: &str) -> String {
    world.cavvy(["apply", session, "--dry-run"]).output().exited(0).out()
}

on_every_runtime!(an_agent_works_in_its_stage_until_apply);
fn an_agent_works_in_its_stage_until_apply(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    world.write("notes", "old\n");
    world.commit_all();
    let before = Tree::of(&world);
    world.model.script([Reply::shell("echo new > notes; git status -s"), Reply::text("Edited.")]);
    let turn = world.run(runtime, "Edit.").args(["--staged", "--keep"]).turn().succeeded();
    assert_eq!(turn.events[0]["staged"], true);
    assert_eq!(turn.files(), ["modified notes"]);
    assert_mentions(&turn.tool_output(), &["M notes"]);
    Tree::of(&world).assert_is(&before, "before the apply");
    world.assert_no_process_left();

    let session = turn.session();
    let apply = world.cavvy(["apply", session]).turn().succeeded();
    assert_eq!(apply.events[0]["action"], "apply");
    assert_eq!(apply.done()["files"], turn.done()["files"]);
    assert_eq!(world.shell("git status -s; cat notes"), " M notes\nnew\n");
}

as_both_users!(several_sessions_share_a_repository_and_see_what_was_applied);
fn several_sessions_share_a_repository_and_see_what_was_applied(user: User) {
    let world = World::started(user);
    world.shell("echo 0 > a; echo 0 > b; echo 0 > both");
    world.commit_all();
    let scripts = ["echo 1 > a; echo 1 > both", "echo 2 > b", "echo 3 > both; echo 3 > c"];
    let lives = scripts.map(|script| {
        running(world.exec(&format!("{script}; echo ready; read go")).args(["--staged"])).0
    });
    let turns = lives.map(|mut live| {
        live.process.send("\n");
        live.finish().succeeded()
    });
    let files = turns.each_ref().map(|turn| turn.files().join(", "));
    assert_eq!(files, ["modified a, modified both", "modified b", "modified both, created c"]);
    assert!(turns.iter().all(|turn| turn.done()["overlapped"] == false));
    assert_eq!(world.shell("git status -s"), "");

    let [one, two, three] = turns.each_ref().map(|turn| turn.session());
    world.cavvy(["apply", one]).turn().succeeded();
    assert_eq!(pending(&world, one), "");
    assert_eq!(look(&world, two), "a:1\nb:2\nboth:1\n");
    assert_eq!(world.cavvy(["apply", two]).turn().succeeded().files(), ["modified b"]);
    assert_eq!(look(&world, one), "a:1\nb:2\nboth:1\n");

    let before = Tree::of(&world);
    world.cavvy(["apply", three]).refused("CONFLICT").mentions(&["both"]);
    let plan = world.cavvy(["apply", three, "--dry-run"]).output().exited(1);
    assert_mentions(&plan.out(), &["modify both ✗", "create c\n"]);
    Tree::of(&world).assert_is(&before, "after the refusal");
    world.cavvy(["apply", three, "--force"]).turn().succeeded();
    assert_eq!(world.shell("cat a b both c"), "1\n2\n3\n3\n");
    world.cavvy(["undo", three]).turn().succeeded();
    Tree::of(&world).assert_is(&before, "after the apply was undone");
}

#[test]
fn apply_waits_for_a_staged_turn_and_can_be_cancelled_meanwhile() {
    let world = World::started(User::Unprivileged);
    let finished = stage(&world, "echo 1 > applied");
    let (mut busy, _) = running(world.exec("echo ready; read go; ls").args(["--staged"]));
    let waiting = || {
        let mut apply = world.cavvy(["apply", finished.session()]).live();
        assert_eq!(apply.next("notice")["code"], "queued");
        apply
    };
    // The notice comes before `started`, which a whole turn does not allow for.
    let finish = |live: Live| {
        let output = live.process.finish();
        Turn { events: output.json(), output }
    };

    let cancelled = waiting();
    cancelled.process.signal(Signal::INT);
    finish(cancelled).ended("cancelled", 130);
    let apply = waiting();
    // A whole turn elsewhere gives an apply that does not wait the time to show it.
    let elsewhere = world.create_folder(world.home().join("elsewhere"));
    world.exec("true").option("-C", elsewhere).turn().succeeded();
    assert_eq!(world.read("applied"), None);

    busy.process.send("\n");
    assert_eq!(busy.finish().succeeded().joined("output", "data"), "ready\n");
    assert_eq!(finish(apply).succeeded().files(), ["created applied"]);
    assert_eq!(world.read("applied").unwrap(), "1\n");
}

as_both_users!(a_stage_outlives_the_daemon_until_it_is_discarded);
fn a_stage_outlives_the_daemon_until_it_is_discarded(user: User) {
    let mut world = World::started(user);
    world.shell("mkdir folder; echo 0 > folder/old; echo 0 > edited");
    let first = stage(&world, "rm -r folder; mkdir folder; echo 1 | tee folder/new edited");
    let session = first.session();
    world.stop(Signal::KILL);
    world.write("by-hand", "2\n");
    let before = Tree::of(&world);
    world.start();

    assert_eq!(look(&world, session), "by-hand:2\nedited:1\nfolder/new:1\n");
    let stat = "modified edited +1 -1\ncreated folder/new +1\ndeleted folder/old -1\n\
                3 files changed · +2 -2\n";
    assert_eq!(world.cavvy(["diff", session, "--stat"]).output().exited(0).out(), stat);
    let discard = world.cavvy(["discard", session]).turn().succeeded();
    assert_eq!(discard.events[0]["action"], "discard");
    assert_eq!(look(&world, session), "by-hand:2\nedited:0\nfolder/old:0\n");
    assert_eq!(pending(&world, session), "");
    assert_eq!(world.cavvy(["apply", session]).turn().succeeded().files(), [""; 0]);
    Tree::of(&world).assert_is(&before, "after the discard");
}

#[test]
fn a_persons_edit_is_not_the_stages_and_conflicts_with_it() {
    let world = World::started(User::Unprivileged);
    world.shell("echo 0 > shared; echo 0 > mine");
    let turn = stage(&world, "echo agent > shared");
    let session = turn.session();
    world.shell("echo person | tee shared mine");
    assert_eq!(again(&world, session, "echo agent > more").files(), ["created more"]);

    world.cavvy(["apply", session]).refused("CONFLICT").mentions(&["shared"]);
    world.cavvy(["undo", session, "--turn", "1"]).turn().succeeded();
    assert_eq!(world.cavvy(["apply", session]).turn().succeeded().files(), ["created more"]);
    assert_eq!(world.shell("cat shared mine more"), "person\nperson\nagent\n");
}

as_both_users!(apply_never_writes_through_a_link);
fn apply_never_writes_through_a_link(user: User) {
    let world = World::started(user);
    world.shell("mkdir folder ~/outside; echo 0 > folder/file; echo 0 > ~/outside/file");
    let turn = stage(&world, "echo 1 | tee folder/file folder/new");
    world.shell("rm -r folder; ln -s ~/outside folder");
    world.cavvy(["apply", turn.session()]).refused("CONFLICT").mentions(&["folder"]);
    world.cavvy(["apply", turn.session(), "--force"]).turn().succeeded();
    assert_eq!(world.shell("ls -A ~/outside; cat ~/outside/file folder/file"), "file\n0\n1\n");
}

#[test]
fn only_a_session_that_began_staged_has_a_stage() {
    let world = World::started(User::Unprivileged);
    let direct = world.exec("touch direct").turn().succeeded();
    assert_eq!(direct.events[0]["staged"], false);
    for command in [&["apply"][..], &["apply", "--dry-run"], &["discard"]] {
        let cli = world.cavvy(command).operands([direct.session()]);
        cli.refused("INVALID_REQUEST").mentions(&["staged"]);
    }
    let late = world.exec("true").args(["--staged", "--session", direct.session()]);
    late.refused("INVALID_REQUEST").mentions(&["staged"]);

    let notes = world.exec("touch staged").args(["--staged"]).output().exited(0).err();
    let session = notes.lines().find_map(|line| line.strip_prefix("  cavvy apply ")).unwrap();
    let shown = world.cavvy(["show", session]).json().output().exited(0).json();
    assert_eq!(shown[0]["staged"], json!(true));
    world.cavvy(["rm", "--force", session]).output().exited(0);
    assert_eq!(world.shell("ls"), "direct\n");
}

#[test]
fn only_force_removes_a_session_with_changes_that_were_never_applied() {
    let world = World::started(User::Unprivileged);
    let [applied, pending] = ["touch a", "touch b"].map(|script| stage(&world, script));
    world.cavvy(["apply", applied.session()]).turn().succeeded();
    world.cavvy(["rm", applied.session()]).output().exited(0);
    world.cavvy(["rm", pending.session()]).refused("CONFLICT");
    world.cavvy(["rm", "--force", pending.session()]).output().exited(0);
    assert_eq!(world.shell("ls . ~/.local/state/cavvy/stages | grep -v :"), "a\n\n");
}

cases!(only_a_policys_deny_drops_a_stage: an_unanswered_ask("ask", 1), a_deny("deny", 0));
fn only_a_policys_deny_drops_a_stage(action: &str, left: usize) {
    let world = World::started(User::Unprivileged);
    let policy = world.write(
        "../policy.toml",
        format!("[[policy]]\nname = 'p'\non = ['files']\naction = '{action}'"),
    );
    let turn = world
        .exec("echo 1 > work")
        .args(["--staged"])
        .option("--policy", policy)
        .turn()
        .succeeded();
    assert_eq!(world.cavvy(["apply", turn.session()]).turn().done()["stop_reason"], "denied");
    assert_eq!(world.shell("ls"), "");
    assert_eq!(world.cavvy(["diff", turn.session()]).json().output().exited(0).json().len(), left);
}
