//! Sessions, exports, handles and tokens.

use cavvy_tests::fixture::{Cli, Runtime, User};
use cavvy_tests::model::Reply;
use cavvy_tests::released::{HOME, Machine, Release, current_binaries};

use super::{assert_keeps, assert_reads_as_before, assert_remembers};

#[track_caller]
fn assert_goes_on(machine: &Machine, resume: Cli) -> u64 {
    machine.world.model.script([Reply::text("I remember.")]);
    let turn = resume.operands(["Do you remember?"]).turn().succeeded();
    assert_eq!(turn.joined("text", "delta"), "I remember.");
    assert_remembers(&machine.world.model.last_request());
    turn.done()["turn"].as_u64().unwrap()
}

/// `cavvy usage` has the tokens of each finished turn that is recent enough to be kept.
fn assert_usage_is_counted_once(machine: &Machine) {
    let rows = machine.json("usage --by session");
    let kept = machine.world.shell("date -u -d '399 days ago' +%F");
    for session in machine.record().sessions.into_values() {
        if session.log.first().is_some_and(|it| it["time"].as_str().unwrap() > kept.trim()) {
            let tokens = session.log.iter().filter_map(|it| it["usage"]["input_tokens"].as_u64());
            let row = rows.iter().find(|row| row["key"] == *session.id);
            let counted = row.map_or(0, |row| row["input_tokens"].as_u64().unwrap());
            assert_eq!(counted, tokens.sum::<u64>(), "{rows:?}");
        }
    }
}

#[test]
fn every_session_is_listed_and_reads_as_before_also_after_a_restart() {
    for release in Release::all() {
        let mut machine = release.machine("daemon", User::Unprivileged);
        let sessions = machine.record().sessions;
        for _ in 0..2 {
            machine.start();
            let listed = machine.json("ls");
            assert_eq!(listed.len(), sessions.len());
            assert_usage_is_counted_once(&machine);
            for (name, session) in &sessions {
                let line = listed.iter().find(|line| line["session"] == *session.id).unwrap();
                assert_eq!(line["workdir"], format!("{HOME}/{name}"));
                if !name.starts_with("interrupted") {
                    assert_reads_as_before(session, |words| machine.json(words));
                }
            }
            machine.world.stop(rustix::process::Signal::TERM).exited(0);
        }
    }
}

on_every_runtime!(a_conversation_goes_on_by_its_id_and_its_handle_and_is_undone);
fn a_conversation_goes_on_by_its_id_and_its_handle_and_is_undone(runtime: Runtime) {
    let name = runtime.name();
    for release in Release::all() {
        let mut machine = release.machine("daemon", User::Unprivileged);
        machine.world.install(runtime);
        machine.start();
        let session = &machine.record().sessions[name];
        let by_id = machine.cavvy(name, &format!("resume {}", session.id));
        assert_eq!(assert_goes_on(&machine, by_id), 2);
        let by_handle = machine.cavvy(name, &format!("resume --handle ../pinned/{name}.handle"));
        assert_eq!(assert_goes_on(&machine, by_handle), 3);

        machine.cavvy(name, &format!("undo {} --turn 1", session.id)).turn().succeeded();
        assert_eq!(machine.listing(name), session.before);
    }
}

on_every_runtime!(an_export_is_imported_elsewhere_and_goes_on);
fn an_export_is_imported_elsewhere_and_goes_on(runtime: Runtime) {
    for release in Release::all() {
        let old = release.machine("daemon", User::Unprivileged);
        let file = old.world.home().join(format!("pinned/{}.cavvy", runtime.name()));
        let mut new = Machine::new(User::Unprivileged, current_binaries());
        new.world.install(runtime);
        new.start();
        new.world.write("../session.cavvy", std::fs::read(file).unwrap());
        let imported = new.json("import ../session.cavvy -C .").remove(0);
        let id = imported["session"].as_str().unwrap();

        let mut log = old.record().sessions.remove(runtime.name()).unwrap().log;
        log.iter_mut().for_each(|event| event["session"] = id.into());
        assert_keeps(&new.json(&format!("log {id}")), &log);
        assert_eq!(assert_goes_on(&new, new.cavvy("project", &format!("resume {id}"))), 2);
    }
}

#[test]
fn tokens_keep_their_rights_and_clients_their_ca() {
    for release in Release::all() {
        let mut machine = release.machine("daemon", User::Unprivileged);
        let (url, record) = (machine.start(), machine.record());
        assert_keeps(&machine.json("token ls"), &record.listed_tokens);
        let remote = |token: &str, words: &str| {
            let cli = machine.cavvy(".", words).env("CAVVY_SERVER", &url);
            cli.env("CAVVY_CA_CERT", "ca.pem").env("CAVVY_TOKEN", &record.tokens[token])
        };
        let remove = format!("rm {}", record.sessions["plain"].id);
        remote("expired", "ls").refused("UNAUTHENTICATED").mentions(&["expired"]);
        remote("revoked", "ls").refused("UNAUTHENTICATED");
        remote("view", "ls").output().exited(0);
        remote("view", &remove).refused("VIEW_ONLY");
        remote("full", &remove).output().exited(0);
    }
}

#[test]
fn sessions_stay_with_the_earlier_tokens_until_someone_goes_on_with_one() {
    for release in Release::all() {
        let mut machine = release.machine("daemon", User::Unprivileged);
        let record = machine.record();
        machine.start();
        let new = machine.json("token create new")[0]["token"].as_str().unwrap().to_owned();
        let taken = &record.sessions["plain"].id;
        machine.exec("plain", "true").option("--session", taken).turn().succeeded();
        // The file of tokens has been written in the new format by now.
        machine.world.stop(rustix::process::Signal::TERM).exited(0);
        let url = machine.start();
        let remote = |token: &str, words: &str| {
            let cli = machine.cavvy(".", words).env("CAVVY_SERVER", &url);
            cli.env("CAVVY_CA_CERT", "ca.pem").env("CAVVY_TOKEN", token)
        };
        let count = |token: &str| remote(token, "ls --json").output().exited(0).json().len();
        let (all, old) = (record.sessions.len(), &record.tokens["full"]);
        assert_eq!([&record.tokens["view"], old, &new].map(|it| count(it)), [all, all - 1, 0]);
        remote(old, &format!("show {taken}")).refused("SESSION_NOT_FOUND");
        assert_eq!(machine.json(&format!("show {taken}"))[0]["creator"], "owner");
    }
}
