//! A hub's state, a runner's membership, and an uploaded session.

use cavvy_tests::fixture::User;
use cavvy_tests::model::Reply;
use cavvy_tests::released::{Machine, Release, Session, Site, current_binaries};

use super::{assert_keeps, assert_reads_as_before, assert_remembers};

/// Runs the session's next turn, which has to find the conversation and the files.
#[track_caller]
fn assert_goes_on(site: &Site, session: &Session) {
    let model = &site.runner.world.model;
    model.script([Reply::shell("cat new/made same > later"), Reply::text("I remember.")]);
    let turn = site.cavvy(&format!("resume {} More.", session.id)).turn().succeeded();
    assert_eq!(turn.files(), ["created later"]);
    assert_remembers(&model.last_request());

    site.json(&format!("apply {}", session.id));
    assert_eq!(site.client.shell("project", "cat later; rm later"), "made\nsame\n");
    assert_files(site, &session.after);
}

/// New files obey the umask, so it compares all but the permissions of the group and of others.
#[track_caller]
fn assert_files(site: &Site, expected: &str) {
    site.client.shell("project", "chmod -R go=u,go-w .");
    assert_eq!(site.client.listing("project"), expected);
}

#[test]
fn a_runner_comes_back_and_its_session_goes_on() {
    for release in Release::all() {
        let mut site = release.site();
        let record = site.client.record();
        assert_keeps(&site.hub.json("token ls"), &record.listed_tokens);
        // A service passes the token that it has joined with at every start.
        site.start_runner("first", &["--join", &record.tokens["join"]]);
        assert_eq!(site.json("ls").len(), 1);
        assert_reads_as_before(&record.sessions["project"], |words| site.json(words));
        assert_goes_on(&site, &record.sessions["project"]);
    }
}

#[test]
fn a_session_stays_with_the_earlier_tokens_and_becomes_that_of_the_first_to_go_on() {
    for release in Release::all() {
        let mut site = release.site();
        site.start_runner("first", &[]);
        let session = &site.client.record().sessions["project"];
        let (new, show) = (site.operator("token create new"), format!("show {}", session.id));
        let hidden = || site.cavvy(&show).env("CAVVY_TOKEN", &new).refused("SESSION_NOT_FOUND");
        hidden();
        assert!(site.json(&show)[0]["creator"].is_null());
        assert_goes_on(&site, session);
        assert_eq!(site.json(&show)[0]["creator"], "token:client");
        hidden();
    }
}

#[test]
fn an_upload_is_applied_without_its_runner_and_undone_with_it() {
    for release in Release::all() {
        let mut site = release.site();
        let session = &site.client.record().sessions["project"];
        assert_eq!(site.client.listing("project"), session.before);
        site.json(&format!("apply {}", session.id));
        assert_files(&site, &session.after);

        site.start_runner("first", &[]);
        site.cavvy(&format!("undo {} --turn 1", session.id)).turn().succeeded();
        site.json(&format!("apply {}", session.id));
        assert_files(&site, &session.before);
    }
}

#[test]
fn an_uploaded_session_moves_to_a_new_runner() {
    for release in Release::all() {
        let mut site = release.site();
        site.operator("runners revoke first");
        site.runner = Machine::new(User::Unprivileged, current_binaries());
        let join = site.operator("token join");
        site.start_runner("second", &["--join", &join, "--name", "second"]);
        assert_goes_on(&site, &site.client.record().sessions["project"]);
    }
}
