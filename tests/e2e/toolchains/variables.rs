//! `--env`.

use cavvy_tests::fixture::{User, World};

use super::{SECRET, out, word};

#[test]
fn a_value_is_stored_and_a_named_variable_is_taken_from_each_caller() {
    let world = World::started(User::Unprivileged);
    let first = world.exec("test ${#TOKEN} -gt 9").env("TOKEN", SECRET);
    let first = first.args(["--keep", "--env", "KEPT=a=b c", "--env", "TOKEN"]).turn().succeeded();
    let next =
        |script: &str| world.exec(script).option("--session", first.session()).args(["--keep"]);

    // The client learns the name from a refusal, and the second attempt still has all the input.
    let script = "echo $KEPT [$TOKEN] $(cat) $(ls /tmp); touch /tmp/warm";
    assert_eq!(out(next(script).env("TOKEN", "new").input("input")), "a=b c [new] input\n");
    assert_eq!(out(next(script).env("TOKEN", "new")), "a=b c [new] warm\n");
    assert_eq!(out(next(script).env("TOKEN", "")), "a=b c []\n");
    next(script).refused("MISSING_VARIABLE").mentions(&["TOKEN", "--reset env"]);

    world.cavvy(["export", first.session(), "../export"]).output().exited(0);
    let holds = |text: &str| {
        let places = format!("{} ../export", word(world.state()));
        world.shell(&format!("grep -rlaF '{text}' {places} | wc -l")).trim() != "0"
    };
    assert!(holds("KEPT=a=b c") && !holds(SECRET));
    assert_eq!(out(next("echo [$KEPT]").option("--reset", "env")), "[]\n");
}

#[test]
fn a_bad_variable_is_refused_without_its_value() {
    let world = World::started(User::Unprivileged);
    for name in ["", "1ST", "A B", "HOME"] {
        let turn = world.exec("true").option("--env", format!("{name}={SECRET}"));
        let refusal = turn.refused("INVALID_REQUEST");
        assert!(refusal.message.starts_with("cannot set") && !refusal.message.contains(SECRET));
    }
}
