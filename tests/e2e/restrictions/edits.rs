//! An edit of the configuration holds from the next request.

use super::{LOOK, denied, denying, look, started};

#[test]
fn a_new_pattern_reaches_new_sessions_and_warm_ones() {
    let world = started("");
    let (seen, session) = look(world.exec(LOOK).args(["--keep"]));
    let next = || world.exec(LOOK).args(["--keep", "--session", &session]);
    assert_eq!(seen, "abcde");
    world.configure("[defaults]\nhide = ['a.txt']");
    assert_eq!([look(next()).0, look(world.exec(LOOK)).0], ["bcde", "bcde"]);
    world.configure("[defaults]\nhide = ['b.txt']");
    assert_eq!([look(next()).0, look(world.exec(LOOK)).0], ["cde", "acde"]);
}

#[test]
fn an_edited_policy_holds_and_a_broken_file_is_reported_to_the_caller() {
    let world = started("");
    let (_, session) = look(world.exec("true").args(["--keep"]));
    let next = |script: &str| world.exec(script).args(["--keep", "--session", &session]);
    let host = world.write("../host.toml", denying("id"));
    let own = world.write("../own.toml", denying("pwd"));
    let config = "[host]\npolicies = ['~/host.toml']\n[defaults]\npolicies = ['~/own.toml']";
    world.configure(config);
    assert_eq!(denied(next), ["id", "pwd"]);
    world.write(&host, denying("ls"));
    world.write(&own, denying("uname"));
    assert_eq!(denied(next), ["ls", "uname"]);

    world.write(&host, denying("ls").replace("action", "acton"));
    next("true").refused("INVALID_POLICY").mentions(&["host.toml:5", "action"]);
    world.write(&host, denying("ls"));
    world.configure("[defaults]\nhid = ['a.txt']");
    for request in [next("true"), world.exec("true"), world.cavvy(["watch", "."])] {
        request.refused("INVALID_REQUEST").mentions(&["config.toml:2", "did you mean `hide`"]);
    }
    world.cavvy(["ls"]).output().exited(0);
    world.configure(config);
    assert_eq!(denied(next), ["ls", "uname"]);
}

#[test]
fn a_file_with_settings_is_missed_and_an_empty_one_is_not() {
    let world = started("[defaults]\nhide = ['a.txt']");
    std::fs::remove_file(world.config()).unwrap();
    let said = world.exec(LOOK).output().err();
    assert!(said.ends_with("config.toml does not exist; restore it, or create it empty to do without its settings\n"), "{said}");
    world.write(world.config(), "");
    assert_eq!(look(world.exec(LOOK)).0, "abcde");
    std::fs::remove_file(world.config()).unwrap();
    assert_eq!(look(world.exec(LOOK)).0, "abcde");
}

#[test]
fn a_reset_lasts_until_the_configured_lists_change() {
    let world = started("[defaults]\nhide = ['a.txt']");
    let (_, session) = look(world.exec("true").args(["--keep"]));
    let next = || world.exec(LOOK).args(["--keep", "--session", &session]);
    assert_eq!([look(next().args(["--reset", "hide"])).0, look(next()).0], ["abcde", "abcde"]);
    world.configure("[defaults]\nhide = ['a.txt', 'b.txt']");
    assert_eq!(look(next()).0, "cde");
}

#[test]
fn a_stored_policy_that_is_now_refused_stops_no_undo_and_an_apply_gives_the_remedy() {
    let world = started("");
    let labelling = format!("{}set_labels = {{ tainted = 'no' }}", denying("id"));
    let own = world.write("../own.toml", &labelling);
    let (_, session) = look(world.exec("echo x > new").args(["--staged"]).option("--policy", &own));
    let (_, direct) = look(world.exec("echo x > undone").option("--policy", own));
    world.write("../host.toml", &labelling);
    world.configure("[host]\npolicies = ['~/host.toml']");
    world.cavvy(["undo", &direct]).output().exited(0);
    assert_eq!(world.read("undone"), None);
    let apply = || world.cavvy(["apply", &session]);
    apply().refused("INVALID_POLICY").mentions(&["own.toml", "--reset policies"]);
    look(world.exec("true").args(["--session", &session, "--reset", "policies"]));
    apply().output().exited(0);
    assert_eq!(world.read("new").as_deref(), Some("x\n"));
}
