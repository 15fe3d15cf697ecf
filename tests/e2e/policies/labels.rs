//! Labels, and how several policies add up.

use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::Reply;
use rustix::process::Signal;
use serde_json::json;

use super::{answer, verdicts, waiting, with_policy};

const POLICY: &str = r#"
[[policy]]
name = "taint"
on = ["input"]
matches = "web"
action = "ask"
set_labels = { tainted = "1" }

[[policy]]
name = "second_opinion"
on = ["input"]
matches = "web"
action = "ask"
reason = "Two ask."

[[policy]]
name = "when_tainted"
on = ["input"]
if_labels = { tainted = "1" }
action = "deny"
reason = "tainted"
"#;

#[test]
fn a_label_is_set_only_by_an_approval_and_holds_from_the_next_turn_on() {
    let mut world = World::with(Runtime::Builtin, User::Unprivileged);
    world.model.respond(|_| Reply::text("fine"));
    let refused = with_policy(&world, world.run(Runtime::Builtin, "the web"), POLICY)
        .turn()
        .ended("denied", 1);
    let session = refused.session();
    let plain = world.resume(session, "plain").turn().succeeded();
    assert_eq!(plain.all("notice").len(), 0, "{}", plain.output.report());

    let mut live = waiting(world.resume(session, "the web"));
    assert_eq!(answer(&world, &mut live, "approve")["policy"], "taint, second_opinion");
    assert_eq!(verdicts(&live.finish().succeeded()), ["approved"]);

    world.stop(Signal::KILL);
    world.start();
    assert_eq!(
        world.cavvy(["show", "--json", session]).output().json()[0]["labels"],
        json!({"tainted": "1"})
    );
    let fork = world.create_folder("../fork");
    for cli in [world.resume(session, "the web"), world.resume(session, "plain").option("-C", fork)]
    {
        let turn = cli.turn().ended("denied", 1);
        assert_eq!(
            (&turn.done()["text"], verdicts(&turn).len()),
            (&json!("[Denied by policy: tainted]"), 0)
        );
    }
    assert_eq!(world.model.requests().len(), 2);
}

#[test]
fn a_condition_sees_the_cost_so_far_and_an_error_in_it_is_a_deny() {
    let world = World::configured(
        Runtime::Builtin,
        User::Unprivileged,
        "[prices.priced]\ninput = 6000\noutput = 0",
    );
    let policy = "[[policy]]\nname = 'dear'\non = ['tool_call']\nwhen = 'turn.cost > 1.0'\naction = 'deny'\n";
    for (model, files) in [("openai/priced", vec!["created 1"]), ("openai/unpriced", vec![])] {
        world.shell("rm -f 1");
        world.model.script([Reply::shell("touch 1"), Reply::shell("touch 2"), Reply::text("fine")]);
        let turn = with_policy(&world, world.run_model(Runtime::Builtin, model, "go"), policy)
            .turn()
            .succeeded();
        assert_eq!(turn.files(), files);
    }
}
