//! Who becomes a runner, and who stays one.

use std::time::Duration;

use cavvy_link::Invitation;
use cavvy_tests::fixture::{Cli, Runner, assert_mentions, eventually};
use rustix::process::Signal;
use serde_json::json;

use super::*;

/// What `cavvyd --join` says when it fails.
fn refusal(runner: &Runner, token: &str, name: &str) -> String {
    let daemon = Cli::new(runner.world.command(runner.world.binary("cavvyd")));
    daemon.args(["--join", token, "--name", name]).output().exited(2).err()
}

#[test]
fn a_token_that_is_used_expired_or_forged_is_refused() {
    let (mut fleet, other) = (Fleet::start(""), Fleet::start(""));
    let brief = fleet.operator(["token", "join", "--expires", "1ms"]).output().exited(0).out();
    let (token, foreign) = (fleet.join_token(), other.join_token());
    let [own, theirs] = [&token, &foreign].map(|token| Invitation::from_token(token).unwrap());
    let mut first = fleet.candidate(Runtime::Builtin, "");
    for (forged, cause) in [
        (brief, "has expired"),
        (Invitation { secret: vec![7; 32], ..own.clone() }.to_token(), "does not know"),
        (Invitation { secret: theirs.secret, ..own.clone() }.to_token(), "does not know"),
        (
            Invitation { anchor: theirs.anchor, ..own.clone() }.to_token(),
            "is not the hub that made the join token",
        ),
        (token[..token.len() - 9].into(), "not a whole join token"),
    ] {
        assert_mentions(&refusal(&first, &forged, "a"), &[cause]);
    }
    assert_eq!(fleet.listed("a"), Value::Null);

    let join = |runner: &mut Runner, token: &str| {
        let mut command = runner.world.command(runner.world.binary("cavvyd"));
        command.args(["--join", token, "--name", "a"]);
        runner.world.start_as(command);
    };
    join(&mut first, &token);
    fleet.await_state("a", "online");
    let second = fleet.candidate(Runtime::Builtin, "");
    assert_mentions(&refusal(&second, &token, "b"), &["has been used"]);
    let spare = fleet.join_token();
    assert_mentions(&refusal(&second, &spare, "a"), &["is called a already", "--name"]);

    // A service file may keep its token.
    first.world.stop(Signal::TERM).exited(0);
    join(&mut first, &token);
    fleet.runners.push(first);
    fleet.at(0, fleet.exec("true")).output().exited(0);
    let listed = fleet.listed("a");
    assert_eq!(
        (&listed["labels"], &listed["capacity"]),
        (&json!({"runtime": "builtin"}), &json!(32))
    );
    assert_eq!(listed["isolation"], json!(["namespaces", "root", "init", "landlock", "seccomp"]));
    assert!(listed["harnesses"]["builtin"].is_string() && listed["harnesses"]["codex"].is_null());
    for words in ["token join", "runners drain a", "runners revoke a"] {
        fleet.cavvy(words.split(' ')).refused("NOT_OWNER");
    }
}

#[test]
fn runners_of_one_host_get_names_of_their_own_and_open_no_port() {
    let fleet = Fleet::start("");
    let runners = [(); 2].map(|()| {
        let mut runner = fleet.candidate(Runtime::Builtin, "");
        let mut command = runner.world.command(runner.world.binary("cavvyd"));
        command.args(["--join", &fleet.join_token()]);
        runner.world.start_as(command);
        runner
    });
    let all = || fleet.cavvy(["runners", "--json"]).output().exited(0).json();
    eventually("both are online", || all().iter().all(|runner| runner["state"] == "online"));
    let all = all();
    assert_eq!(all[1]["name"], format!("{}-2", all[0]["name"].as_str().unwrap()));

    let listens = |pid: u32| {
        let table = ["tcp", "tcp6"].map(|name| {
            std::fs::read_to_string(format!("/proc/{pid}/net/{name}")).unwrap_or_default()
        });
        let rows = table
            .iter()
            .flat_map(|text| text.lines())
            .map(|row| Vec::from_iter(row.split_whitespace()));
        let listening: Vec<_> =
            rows.filter(|row| row[3] == "0A").map(|row| format!("socket:[{}]", row[9])).collect();
        let mut open = std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
        open.any(|entry| {
            entry
                .path()
                .read_link()
                .is_ok_and(|it| listening.iter().any(|name| it.as_os_str() == &name[..]))
        })
    };
    assert_eq!(
        [&runners[0].world, &fleet.hubs[0]].map(|it| listens(it.daemon().pid())),
        [false, true]
    );
}

#[test]
fn a_certificate_is_renewed_in_time_and_after_it_has_expired() {
    let mut fleet = small("certificate_lifetime = '2s'", "");
    let renewals =
        |fleet: &Fleet| fleet.runners[0].world.daemon().report().matches("renewed").count();
    eventually("it renews while it is linked", || renewals(&fleet) > 0);
    fleet.runners[0].world.stop(Signal::KILL);
    std::thread::sleep(Duration::from_millis(3100));
    fleet.runners[0].world.start();
    fleet.at(0, fleet.exec("true")).output().exited(0);
    let log = fleet.runners[0].world.daemon().report();
    assert!(log.find("renewed").unwrap() < log.find("serving the hub").unwrap(), "{log}");
}

#[test]
fn revoking_cuts_a_live_runner_off_for_good() {
    let mut fleet = small("", "");
    let mut live = fleet.at(0, fleet.exec("echo began; sleep 600")).live();
    live.next("output");
    fleet.operator(["runners", "revoke", "a"]).output().exited(0);
    let turn = live.finish().ended("interrupted", 125);
    assert_eq!(fleet.listed("a"), Value::Null);
    let runner = &fleet.runners[0].world;
    eventually("it is told", || runner.daemon().report().contains("has been revoked"));
    fleet.at(0, fleet.exec("true")).output().exited(125);

    // Another machine that takes the name does not get the sessions.
    fleet.add("a", Runtime::Builtin, "");
    let again = fleet.exec("true").option("--session", turn.session());
    assert_mentions(&again.output().exited(125).err(), &["runner a was revoked"]);
    fleet.at(1, fleet.exec("true")).turn().succeeded();
}

#[test]
fn a_client_s_token_works_on_every_hub_and_ends_on_all() {
    let fleet = Fleet::with(2, 1, "");
    let list = || fleet.cavvy(["ls"]).output().code;
    eventually("the other hub knows the token", || list() == 0);
    fleet.operator(["token", "revoke", "tester"]).output().exited(0);
    eventually("the other hub refuses it", || list() != 0);
    fleet.cavvy(["ls"]).refused("UNAUTHENTICATED");
}
