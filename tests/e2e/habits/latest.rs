//! Commands that name no session take the latest agent session of their folder.

use cavvy::v1::{ListSessionsRequest, SessionFilter, SessionKind};
use cavvy_tests::block_on;
use cavvy_tests::fixture::{Cli, Runtime, World, assert_mentions};
use cavvy_tests::model::{Item, Reply};
use serde_json::json;

use super::{acting, column, world};
use crate::fleet::small;

/// The CLI, started in a folder other than the workdir.
fn cavvy_in(world: &World, folder: &str, arguments: &[&str]) -> Cli {
    let mut command = world.command(world.binary("cavvy"));
    command.current_dir(world.create_folder(folder));
    world.client(command).args(arguments)
}

#[track_caller]
fn shown(cli: Cli) -> String {
    column(cli, "session").remove(0)
}

#[test]
fn each_command_takes_the_folders_latest_agent_session_and_says_so() {
    let world = world();
    for words in [&["diff"][..], &["undo"], &["run", "-c", "Go."], &["chat", "-c"]] {
        world.cavvy(words).refused("SESSION_NOT_FOUND").mentions(&["no agent session", "project"]);
    }
    let older = acting(&world, world.cavvy(["run", "The older."]), "echo 1 > older");
    let turn = acting(&world, world.cavvy(["run", "The plum."]), "echo 1 > plum");
    let session = turn.session();
    world.exec("true").turn().succeeded();
    acting(&world, cavvy_in(&world, "../other", &["run", "Elsewhere."]), "echo 1 > far");

    let diff = world.cavvy(["diff"]).output().exited(0);
    assert!(diff.out().starts_with("diff --git a/plum") && !diff.out().contains("older"));
    assert_eq!(diff.err(), format!("Session {session} (builtin): The plum.\n"));
    for command in ["show", "log", "attach", "cancel", "close"] {
        assert_eq!(shown(world.cavvy([command])), session, "{command}");
    }
    world.cavvy(["export", "../file"]).output().exited(0);
    assert!(world.home().join("file").exists());
    for command in ["export", "say"] {
        world.cavvy([command, session]).refused("INVALID_REQUEST").mentions(&["missing"]);
    }
    world.cavvy(["rm"]).output().exited(2);
    world.cavvy(["show", session, "-C", "."]).refused("INVALID_REQUEST");
    world.cavvy(["show", &session[..3]]).refused("SESSION_NOT_FOUND").mentions(&["too short"]);

    let next = acting(&world, world.cavvy(["run", "-c", "The pear."]), "echo 1 > pear");
    assert_eq!((next.session(), &next.done()["turn"]), (session, &json!(2)));
    assert!(world.model.last_request().mentions("The plum."));
    assert_eq!(world.cavvy(["undo"]).turn().succeeded().files(), ["deleted pear"]);
    let other = world.cavvy(["run", "--continue", "--harness", "codex", "Go."]);
    other.refused("SESSION_NOT_FOUND").mentions(&["no codex session"]);
    acting(&world, world.resume(older.session(), "Again."), "true");
    assert_eq!(shown(world.cavvy(["show"])), older.session());
}

#[test]
fn the_folder_is_found_through_links_and_from_below_but_not_from_another_repository() {
    let world = world();
    let turn = acting(&world, world.cavvy(["run", "Go."]), "true");
    world.shell("ln -s project ../link; git init -q nested");
    let below = cavvy_in(&world, "src/deep", &["show"]).output().exited(0);
    assert_mentions(&below.err(), &[turn.session(), &format!("in {}:", world.workdir().display())]);
    assert_eq!(shown(cavvy_in(&world, "../link", &["show"])), turn.session());
    assert_eq!(shown(cavvy_in(&world, "../other", &["show", "-C", "../link/"])), turn.session());
    for folder in ["nested/src", "../other"] {
        cavvy_in(&world, folder, &["show"]).refused("SESSION_NOT_FOUND");
    }
    // It goes on in its own folder, and is not forked.
    let next = cavvy_in(&world, "../other", &["run", "-c", "-C", "../link/src", "Go."]);
    assert_eq!(acting(&world, next, "touch top").session(), turn.session());
    assert!(world.read("top").is_some());

    let inner = acting(&world, cavvy_in(&world, "src", &["run", "Go."]), "true");
    assert_eq!(shown(cavvy_in(&world, "src/deep", &["show"])), inner.session());
    assert_eq!(shown(world.cavvy(["show"])), turn.session());
}

#[test]
fn an_undo_after_a_command_that_changed_files_needs_an_id() {
    let world = world();
    let agent = acting(&world, world.cavvy(["run", "Go."]), "touch agents");
    let command = world.exec("touch commands").turn().succeeded();
    world.exec("mkdir node_modules; touch node_modules/generated").turn().succeeded();
    world.exec("true").turn().succeeded();
    let both = [command.session(), "touch commands", agent.session()];
    world.cavvy(["undo"]).refused("INVALID_REQUEST").mentions(&both);
    assert_eq!(world.shell("ls"), "agents\ncommands\nnode_modules\n");
    world.cavvy(["undo", command.session()]).turn().succeeded();
    assert_eq!(world.cavvy(["undo"]).turn().succeeded().files(), ["deleted agents"]);

    world.exec("touch commands").turn().succeeded();
    acting(&world, world.cavvy(["run", "Go."]), "touch later");
    assert_eq!(world.cavvy(["undo"]).turn().succeeded().files(), ["deleted later"]);
}

#[test]
fn a_discard_needs_an_id_while_another_stage_waits() {
    let world = world();
    let staged = |script| acting(&world, world.cavvy(["run", "--staged", "Go."]), script);
    let (first, second) = (staged("touch first"), staged("touch second"));
    let both = [first.session(), second.session()];
    world.cavvy(["discard"]).refused("INVALID_REQUEST").mentions(&both);
    let apply = cavvy_in(&world, "../other", &["apply", "-C", "../project"]);
    assert_eq!(apply.turn().succeeded().files(), ["created second"]);
    acting(&world, world.resume(first.session(), "More."), "true");
    assert_eq!(world.cavvy(["discard"]).turn().succeeded().session(), first.session());
    assert_eq!(world.shell("ls"), "second\n");
}

#[test]
fn say_and_cancel_take_the_one_session_that_runs() {
    let world = world();
    let start = |gate: &str| {
        world.model.script([Reply::of([Item::gate(gate), Item::text("Past.")])]);
        let mut live = world.cavvy(["run", "Wait."]).live();
        world.model.wait_at(gate);
        (live.session(), live)
    };
    let ((first, first_live), (second, second_live)) = (start("first"), start("second"));
    world.cavvy(["cancel"]).refused("INVALID_REQUEST").mentions(&[&first, &second]);
    world.cavvy(["cancel", &second]).output().exited(0);
    second_live.finish().ended("cancelled", 1);
    assert_mentions(&world.cavvy(["say", "Hurry."]).output().exited(0).err(), &[&first]);
    assert_eq!(shown(world.cavvy(["cancel"])), first);
    first_live.finish().ended("cancelled", 1);
}

#[test]
fn listings_are_filtered_by_folder_kind_and_harness() {
    let world = world();
    let file = world.write("../agent.toml", "[[agent]]\nname = 'a'\ndescription = 'd'");
    let task = Item::call("delegate", json!({"agent": "a", "task": "The part."}));
    world.model.script([Reply::of([task]), Reply::text("Child."), Reply::text("Parent.")]);
    world.cavvy(["run", "The whole."]).option("--agent", file).turn().succeeded();
    let titles = |words: &[&str]| column(world.cavvy(["ls"]).args(words), "title");
    assert_eq!(titles(&[]), ["The whole.", "The part."]);
    let child = column(world.cavvy(["ls"]), "session").remove(1);
    acting(&world, world.resume(&child, "More."), "true");
    assert_eq!(column(world.cavvy(["show"]), "title"), ["The whole."]);
    world.cavvy(["exec", "true"]).output().exited(0);
    acting(&world, cavvy_in(&world, "../other", &["run", "Elsewhere."]), "true");

    assert_eq!(titles(&[]), ["Elsewhere.", "true", "The part.", "The whole."]);
    assert_eq!(titles(&["--here"]), ["The part.", "The whole."]);
    assert_eq!(titles(&["--here", "--exec", "-n", "2"]), ["true", "The part."]);
    assert_eq!(titles(&["-C", "../other"]), ["Elsewhere."]);
    let table = |words: &[&str]| world.cavvy(["ls"]).args(words).output().exited(0);
    assert!(!table(&[]).out().contains("command") && table(&[]).err().contains("--exec"));
    assert!(
        table(&["--exec"]).out().contains("command") && table(&["-a"]).out().contains("command")
    );

    world.shell("ln -s project ../link");
    let list = |filter: SessionFilter| {
        let (mut titles, mut page) = (Vec::new(), String::new());
        loop {
            let request = ListSessionsRequest { page_size: 1, page, filter: Some(filter.clone()) };
            let answer = block_on(world.grpc().list_sessions(request)).map_err(|it| it.code())?;
            let answer = answer.into_inner();
            titles.extend(answer.sessions.into_iter().map(|session| session.title));
            page = answer.next_page;
            if page.is_empty() {
                return Ok(titles.join(" "));
            }
        }
    };
    let all = SessionFilter::default;
    let of_kind = |kind: SessionKind| SessionFilter { kinds: vec![kind.into()], ..all() };
    let in_folder = |workdir: &str| SessionFilter { workdir: workdir.into(), ..all() };
    for (filter, expected) in [
        (of_kind(SessionKind::Agent), Ok("Elsewhere. The whole.")),
        (of_kind(SessionKind::SubAgent), Ok("The part.")),
        (of_kind(SessionKind::Unspecified), Err(tonic::Code::InvalidArgument)),
        (SessionFilter { harness: "command".into(), ..all() }, Ok("true")),
        (in_folder(&format!("{}/link/", world.home().display())), Ok("true The part. The whole.")),
        (in_folder("project"), Err(tonic::Code::InvalidArgument)),
    ] {
        assert_eq!(list(filter.clone()), expected.map(String::from), "{filter:?}");
    }
}

#[test]
fn a_hub_finds_the_session_of_an_upload_and_of_a_runners_folder() {
    let fleet = small("", "");
    let world = &fleet.world;
    let there = acting(world, fleet.at(0, fleet.run("There.")), "touch there");
    fleet.cavvy(["show"]).refused("SESSION_NOT_FOUND");
    let turn = acting(world, fleet.run("Here.").args(["--upload"]), "touch one");
    fleet.exec("true").args(["--upload"]).turn().succeeded();
    let next = acting(world, fleet.run("More.").args(["-c"]), "touch two");
    assert_eq!(next.session(), turn.session());
    acting(world, fleet.run("Look.").args(["-c"]), "ls");
    assert_eq!(column(fleet.cavvy(["ls", "--here"]), "title"), ["Here."]);
    assert_eq!(shown(fleet.at(0, fleet.cavvy(["show"]))), there.session());
    let again = acting(world, fleet.at(0, fleet.run("Again.").args(["-c"])), "true");
    assert_eq!(again.session(), there.session());
    fleet.cavvy(["show", "abc"]).refused("SESSION_NOT_FOUND").mentions(&["too short"]);

    fleet.cavvy(["apply"]).output().exited(0);
    assert_eq!(world.shell("ls"), "one\ntwo\n");
    fleet.cavvy(["undo"]).output().exited(0);
    assert_eq!(world.shell("ls"), "");
    fleet.cavvy(["undo"]).output().exited(0);
    assert_eq!(world.shell("ls"), "one\ntwo\n");
}

#[test]
fn hints_leave_the_id_out_only_on_a_terminal_in_the_sessions_folder() {
    let world = world();
    let said = |cli: Cli, script: &str| {
        world.model.script([Reply::shell(script), Reply::text("Done.")]);
        let output = cli.output().exited(0);
        output.out() + &output.err()
    };
    let here = said(world.cavvy_on_terminal(["run", "Go."]), "touch a");
    assert_mentions(&here, &["cavvy diff\x1b", "cavvy undo\x1b", "cavvy run -c"]);
    let undone = world.cavvy_on_terminal(["undo"]).output().exited(0).out();
    assert_mentions(&undone, &["cavvy undo --turn 2"]);
    world.create_folder("../other");
    for cli in [world.cavvy(["run", "Go."]), world.cavvy_on_terminal(["run", "-C../other", "Go."])]
    {
        let shown = said(cli, "touch b");
        assert!(shown.contains("cavvy resume ") && !shown.contains("run -c"), "{shown}");
    }
}

#[test]
fn chat_takes_a_first_prompt_goes_on_and_changes_its_model() {
    let world = world();
    world.model.respond(|_| Reply::text("Noted."));
    let chat =
        |words: &[&str], lines: &str| world.cavvy(["chat"]).args(words).input(lines).output();
    assert_eq!(chat(&["The plum."], "The pear.\n").exited(0).out(), "Noted.\nNoted.\n");
    let session = shown(world.cavvy(["show"]));
    chat(&[&session[..5], "The fig."], "").exited(0);
    chat(&["-c", "face"], "").exited(0);
    let request = world.model.last_request();
    assert!(["plum", "pear", "fig", "face"].iter().all(|word| request.mentions(word)));
    assert_mentions(&chat(&["face"], "").exited(2).err(), &["no session has the id"]);
    chat(&["-c", &session, "Go."], "").exited(2);

    let model = || world.model.last_request().body["model"].clone();
    let refused = chat(&["-c"], "/model nobody/x\n/model\nGo.\n").exited(1).err();
    assert_mentions(&refused, &["unknown provider", "The model is openai/gpt-5.5."]);
    assert_eq!(model(), Runtime::Builtin.model_name());
    let options = ["-c", "--model", "openai/gpt-5.5"];
    chat(&options, "/model anthropic/claude-sonnet-4-5\nGo.\n/compact\nGo.\n").exited(0);
    assert_eq!(model(), "claude-sonnet-4-5");
    assert!(!world.model.last_request().mentions("plum"));
    assert_eq!(column(world.cavvy(["ls"]), "model"), ["anthropic/claude-sonnet-4-5"]);
}
