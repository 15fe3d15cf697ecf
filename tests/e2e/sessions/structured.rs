//! An answer that has to match a schema.

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;
use serde_json::{Value, json};

on_every_runtime!(an_answer_is_validated_and_corrected_a_bounded_number_of_times);
fn an_answer_is_validated_and_corrected_a_bounded_number_of_times(runtime: Runtime) {
    let world = World::with(runtime, User::Unprivileged);
    let schema = json!({"properties": {"spoons": {"type": "integer"}}, "required": ["spoons"]});
    let schema = world.write("../schema.json", schema.to_string());
    let broken = world.write("../broken.json", r#"{"type": 7}"#);
    let run = |schema| world.run(runtime, "Count them.").option("--output-schema", schema);
    run(broken).refused("INVALID_REQUEST").mentions(&["schema"]);

    world.model.script([Reply::shell("touch tally"), Reply::text(r#"{"spoons": 3}"#)]);
    let right = run(schema).args(["--keep", "--permissions", "read-only"]).turn().succeeded();
    assert_eq!(right.done()["output"], json!({"spoons": 3}));
    assert_mentions(&right.tool_output(), &["Read-only file system"]);
    assert!(world.model.requests()[0].mentions("spoons"));
    let resume = |answers: &[&str]| {
        world.model.script(answers.iter().copied().map(Reply::text));
        world.resume(right.session(), "Count again.").args(["--keep"])
    };

    let corrected = resume(&[r#"{"spoons": "four"}"#, "```json\n{\"spoons\": 4}\n```"]).turn();
    assert_eq!(corrected.done()["output"], json!({"spoons": 4}));
    assert_eq!(corrected.succeeded().joined("user", "source"), "promptnudge");
    assert!(world.model.last_request().mentions("is not of type \"integer\""));

    let never = resume(&["Five.", "{}", "Five, I said."]).turn();
    let never = never.failed_with(&["output schema", "Five, I said."]);
    assert_eq!(
        [&never.done()["output"], &never.done()["usage"]["calls"]],
        [&Value::Null, &json!(3)]
    );
    assert_eq!(world.model.requests().len(), 7);

    let piped = resume(&["Six.", r#"It is {"spoons": 6}."#]).args(["--permissions", "full"]);
    assert_eq!(piped.output().exited(0).json(), [json!({"spoons": 6})]);
}
