//! What a hub and its runners store, and what their retention leaves.

use cavvy_tests::fixture::{Fleet, assert_mentions, eventually};
use cavvy_tests::model::Reply;
use rustix::process::Signal;
use serde_json::Value;

use super::{log, small};

fn storage(fleet: &Fleet) -> Value {
    fleet.cavvy(["storage", "--json"]).output().exited(0).json().remove(0)
}

#[test]
fn an_uploaded_conversation_grows_by_what_was_added() {
    let fleet = small("", "");
    let prompt = fleet.world.shell("head -c 700000 /dev/urandom | base64");
    fleet.world.model.script([Reply::text("Read.")]);
    let first = fleet.run("-").args(["--upload", "--harness", "builtin"]).input(prompt);
    let first = first.turn().succeeded();
    let stored = || storage(&fleet)["uploads"].as_u64().unwrap();
    let before = stored();
    assert!(before > 1_800_000, "{before}");
    for _ in 0..10 {
        fleet.world.model.script([Reply::text("More.")]);
        fleet.resume(first.session(), "Go on.").turn().succeeded();
    }
    let grown = stored() - before;
    assert!(grown < 1_500_000, "{grown}");

    fleet.cavvy(["storage", "prune"]).output().exited(0);
    assert_eq!(stored(), before + grown);
    let shown = fleet.cavvy(["storage"]).output().exited(0).out();
    assert_mentions(&shown, &["JetStream", "1 session", "journal", "uploads"]);
}

#[test]
fn a_hub_keeps_both_ends_of_a_long_output_and_its_caller_gets_each_byte_once() {
    let fleet = small("", "");
    let turn = fleet.at(0, fleet.exec("seq 400000")).turn().succeeded();
    let whole: String = (1..=400_000).map(|number| format!("{number}\n")).collect();
    assert!(turn.joined("output", "data") == whole);
    let events = log(&fleet, turn.session());
    let tail = events.iter().find(|event| event["tail"] == true).unwrap();
    assert!(tail["data"] == whole[whole.len() - (256 << 10)..]);
}

#[test]
fn a_runner_keeps_uploads_and_tells_the_hubs_clients_only_of_their_sessions() {
    let mut fleet = small("", "");
    let upload = fleet.exec("echo mine > file").args(["--upload"]).turn().succeeded();
    let hubs = fleet.at(0, fleet.exec("true")).turn().succeeded();
    let runner = &mut fleet.runners[0].world;
    let own = runner.exec("true").turn().succeeded();
    let config = std::fs::read_to_string(runner.config()).unwrap();
    runner.stop(Signal::TERM).exited(0);
    runner.configure(&format!("{config}\n[retention]\nmax_age = '1ms'"));
    runner.start();
    eventually("the last is gone", || runner.cavvy(["show", own.session()]).output().code != 0);
    runner.cavvy(["show", upload.session()]).output().exited(0);
    fleet.await_state("a", "online");

    let next = fleet.exec("cat file").option("--session", upload.session()).turn().succeeded();
    assert_eq!(next.joined("output", "data"), "mine\n");
    let [notice] = next.notices("evicted")[..] else { panic!("{:?}", next.events) };
    assert_mentions(notice, &[hubs.session()]);
    let local = fleet.runners[0].world.exec("true").turn().succeeded();
    assert_mentions(&local.notices("evicted").concat(), &[own.session()]);
}

#[test]
fn a_hub_keeps_unapplied_work_even_while_its_runner_is_lost() {
    let mut fleet = small("lost_after = '2s'", "");
    let upload = fleet.exec("echo mine > file").args(["--upload"]).turn().succeeded();
    // This is too large for a tree, so only the runner has it.
    let unsaved = fleet.exec("truncate -s 5G sparse").args(["--upload"]).turn();
    assert_eq!(unsaved.notices("not_saved").len(), 1);
    let staged = fleet.at(0, fleet.exec("echo mine > file")).args(["--staged"]).turn().succeeded();
    let plain = fleet.at(0, fleet.exec("true")).turn().succeeded();
    fleet.runners[0].world.stop(Signal::KILL);
    fleet.await_state("a", "lost");
    fleet.hubs[0].stop(Signal::TERM).exited(0);
    fleet.hubs[0].configure("[hub]\nlost_after = '2s'\n[retention]\nmax_age = '1s'");
    fleet.start_hub(0);
    eventually("the newest is gone", || fleet.cavvy(["show", plain.session()]).output().code == 2);
    for kept in [&upload, &unsaved, &staged] {
        fleet.cavvy(["rm", kept.session()]).refused("CONFLICT").mentions(&["--force"]);
        fleet.cavvy(["rm", "--force", kept.session()]).output().exited(0);
    }
}
