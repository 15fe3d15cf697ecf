//! The daemon's API through a hub that does not have the runner's link.

use std::convert::Infallible;
use std::time::Duration;

use cavvy::v1::{SendTurnRequest, SessionOptions, StopReason};
use cavvy::{HostTool, TurnOptions};
use cavvy_tests::fixture::eventually;
use cavvy_tests::model::{Item, Reply};
use serde_json::json;

use super::*;

fn two_hubs() -> Fleet {
    let mut fleet = Fleet::with(2, 1, "");
    fleet.add("a", Runtime::Builtin, "");
    fleet
}

#[test]
fn a_turn_is_steered_approved_cancelled_read_and_undone() {
    let fleet = two_hubs();
    let (model, runner) = (&fleet.world.model, &fleet.runners[0].world);
    let policy = "[[policy]]\nname = 'p'\non = ['tool_call:bash', 'output']\nmatches = 'held'\naction = 'ask'";
    let policy = fleet.world.write("../policy.toml", policy);
    model.script([Reply::shell("echo held >made"), Reply::text("held back")]);
    let mut live =
        fleet.at(0, fleet.run("go")).option("--policy", policy).option("--on-ask", "wait").live();
    let (session, ask) = (live.session(), live.next("approval"));
    let id = ask["id"].as_str().unwrap();
    assert_eq!(fleet.cavvy(["approvals", "--json"]).output().json()[0]["id"], id);
    fleet.cavvy(["say", &session[..6], "and be brief"]).output().exited(0);
    fleet.cavvy(["approve", id]).output().exited(0);
    fleet.cavvy(["approve", id]).refused("NOT_PENDING");
    assert_eq!(live.next("approval_resolved")["by"], "token:tester");
    let reply = live.next("approval");
    assert_eq!(reply["preview"], "held back");
    fleet.cavvy(["deny", reply["id"].as_str().unwrap(), "too short"]).output().exited(0);
    assert_eq!(live.next("approval_resolved")["reason"], "too short");
    let first = live.finish();
    assert_eq!(first.files(), ["created made"]);
    assert!(model.last_request().mentions("The owner says: and be brief"));
    assert_eq!(fleet.world.shell("grep -rlF 'held back' ../nats-0 || true"), "");

    model.script([Reply::of([Item::text("thinking"), Item::gate("never")])]);
    let mut second = fleet.resume(&session, "more").live();
    model.wait_at("never");
    second.next("started");
    fleet.resume(&session, "wrong").option("--model", "nowhere/m").refused("UNKNOWN_PROVIDER");
    fleet.resume(&session, "behind").args(["--detach"]).output().exited(0);
    fleet.cavvy(["undo", &session]).refused("SESSION_BUSY");
    fleet.cavvy(["cancel", &session]).output().exited(0);
    second.finish().ended("cancelled", 1);

    assert!(fleet.cavvy(["diff", &session]).output().exited(0).out().contains("+held"));
    let undo = fleet.cavvy(["undo", &session, "--turn", "1"]).turn().succeeded();
    assert_eq!((undo.files(), runner.read("made")), (vec!["deleted made".to_owned()], None));
    assert_eq!(stop_reasons(&fleet, &session)[1..], ["cancelled", "cancelled", "done"]);
    let all = log(&fleet, &session);
    for from in [2, all.len() / 2, all.len()] {
        let rest = fleet
            .cavvy(["attach", "--json", &session, "--from", &from.to_string()])
            .output()
            .json();
        assert_eq!(rest, all[from - 1..]);
    }
}

#[test]
fn a_command_has_its_input_and_all_its_output() {
    let fleet = two_hubs();
    let input: Vec<u8> = (0..6_000_000u32).map(|number| (number % 251) as u8).collect();
    let cat = fleet.at(0, fleet.exec("cat; echo bad >&2; exit 3")).input(input.clone());
    let output = cat.output().exited(3);
    assert!(output.stdout == input, "{} bytes came back", output.stdout.len());
    assert!(output.err().contains("bad"));
}

#[test]
fn host_tools_and_continuations_reach_the_client() {
    let fleet = two_hubs();
    let (model, client) = (&fleet.world.model, fleet.client());
    model.script([
        Reply::of([Item::call("slow", json!({}))]),
        Reply::text("first"),
        Reply::text("second"),
    ]);
    let workdir = fleet.runners[0].world.workdir().display().to_string();
    // It takes longer than a runner waits for a client that is not there.
    let slow =
        HostTool::new("slow", "Takes its time.", json!({"type": "object"}), |_: Value| async {
            tokio::time::sleep(Duration::from_secs(6)).await;
            Ok::<_, Infallible>("at last")
        });
    let options = TurnOptions::new(SessionOptions { workdir, ..Default::default() }).tool(slow);
    let options = options.continuation(|text| async move {
        Ok::<_, Infallible>((text == "first").then(|| "again".into()))
    });
    let done = block_on(async { client.run("go", options).await?.finish().await }).unwrap();
    assert_eq!((done.stop_reason(), &done.text[..]), (StopReason::Done, "second"));
    assert!(model.last_request().tool_results()[0].contains("at last"));
}

#[test]
fn sessions_are_opened_forked_exported_imported_listed_and_removed() {
    let fleet = two_hubs();
    let (model, runner, client) = (&fleet.world.model, &fleet.runners[0].world, fleet.client());
    model.respond(|_| Reply::text("fine"));
    let workdir = runner.workdir().display().to_string();
    let options = TurnOptions::new(SessionOptions { workdir, ..Default::default() });
    let session = block_on(client.open(None, options)).unwrap().id;
    assert_eq!(show(&fleet, &session)["state"], "idle");
    let request = SendTurnRequest {
        session: session.clone(),
        prompt: "remember plums".into(),
        ..Default::default()
    };
    assert_eq!(block_on(client.api().send_turn(request)).unwrap().get_ref().turn, 1);
    fleet.cavvy(["attach", &session]).output().exited(0);
    assert_eq!(show(&fleet, &session)["state"], "warm");
    fleet.cavvy(["close", &session]).output().exited(0);
    assert_eq!(show(&fleet, &session)["state"], "closed");

    let same =
        fleet.resume(&session, "here").option("-C", runner.workdir().join(".")).turn().succeeded();
    let fork = fleet
        .resume(&session, "there")
        .option("-C", runner.create_folder("fork"))
        .turn()
        .succeeded();
    assert_eq!(
        (same.session(), &show(&fleet, fork.session())["forked_from"]),
        (&session[..], &json!(session))
    );
    assert!(model.last_request().mentions("plums"));

    fleet.cavvy(["export", &session, "file"]).output().exited(0);
    let import =
        fleet.cavvy(["import", "--json", "file", "-C"]).args([runner.create_folder("copy")]);
    let copy = import.output().exited(0).json()[0]["session"].as_str().unwrap().to_owned();
    fleet.resume(&copy, "and now").turn().succeeded();
    assert!(model.last_request().mentions("plums") && !model.last_request().mentions("there\""));
    assert_eq!(stop_reasons(&fleet, &copy), ["done"; 3]);

    let listed = |page: &str| {
        let request =
            cavvy::v1::ListSessionsRequest { page_size: 2, page: page.into(), filter: None };
        block_on(client.api().list_sessions(request)).unwrap().into_inner()
    };
    let first = listed("");
    let all = first.sessions.into_iter().chain(listed(&first.next_page).sessions);
    assert_eq!(Vec::from_iter(all.map(|it| it.id)), [&copy, fork.session(), &session]);
    fleet.cavvy(["rm", &session]).output().exited(0);
    fleet.cavvy(["log", &session]).refused("SESSION_NOT_FOUND");
    runner.cavvy(["show", &session]).refused("SESSION_NOT_FOUND");

    let mut watch = fleet.cavvy(["watch", "--json"]).args([runner.workdir()]).spawn();
    watch.expect("watching");
    runner.write("seen", "");
    watch.expect("\"seen\"");
    let first: serde_json::Value = serde_json::from_str(&watch.line().unwrap()).unwrap();
    let again = fleet.cavvy(["watch", "--since", first["cursor"].as_str().unwrap()]);
    assert_eq!(again.args([runner.workdir()]).live().next("file_change")["path"], "seen");
    let outside = [runner.workdir().join("seen"), "/etc/passwd".into()];
    fleet.cavvy(["watch"]).args(outside).refused("HOST_FORBIDS");
    assert!(fleet.cavvy(["doctor"]).output().exited(0).out().contains("1 of 1 online"));
    assert!(fleet.cavvy(["harnesses"]).output().exited(0).out().contains("builtin"));
}

#[test]
fn old_sessions_are_removed_from_the_hub_and_the_runner() {
    let fleet = small("[retention]\nmax_age = '4s'", "");
    let turn = fleet.at(0, fleet.exec("true")).turn().succeeded();
    eventually("it is gone", || fleet.cavvy(["show", turn.session()]).output().code != 0);
    fleet.cavvy(["show", turn.session()]).refused("SESSION_NOT_FOUND");
    fleet.runners[0].world.cavvy(["show", turn.session()]).refused("SESSION_NOT_FOUND");
}

#[test]
fn a_running_turns_cost_and_an_estimates_mark_come_through() {
    let fleet = two_hubs();
    let model = &fleet.world.model;
    let cut = Reply::of([Item::text("Half"), Item::gate("held"), Item::End]);
    model.script([Reply::shell("true"), cut]);
    let mut live = fleet.at(0, fleet.run("go")).live();
    let session = live.session();
    model.wait_at("held");
    let costs = || {
        let listed = fleet.cavvy(["ls", "--json"]).output().json().remove(0);
        [listed, show(&fleet, &session)]
            .map(|it| (it["cost"].as_f64().unwrap(), it["cost_estimated"] == true))
    };
    let [listed, shown] = costs();
    assert!(listed == shown && listed.0 > 0.0 && !listed.1, "{listed:?} {shown:?}");
    model.release("held");
    let turn = live.finish().ended("runtime_error", 1);
    let total = turn.done()["cost"].as_f64().unwrap();
    assert!(total > listed.0 && turn.done()["cost_estimated"] == true);
    assert_eq!(costs(), [(total, true); 2]);
}
