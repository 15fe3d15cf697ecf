//! A runtime's report of an edit may hold the whole file.

use cavvy_tests::fixture::Runtime;
use cavvy_tests::model::{Item, Reply};
use serde_json::json;

use super::world;

on_every_runtime!(an_edit_of_a_dump_of_20_mb_is_reported_and_the_session_goes_on);
fn an_edit_of_a_dump_of_20_mb_is_reported_and_the_session_goes_on(runtime: Runtime) {
    let world = world(runtime);
    let dump = format!("-- old\nINSERT INTO t VALUES {};\n", "(1,'a\"é'),".repeat(1_900_000));
    let path = world.write("dump.sql", &dump);
    let patch = "*** Begin Patch\n*** Update File: dump.sql\n@@\n--- old\n+-- new\n*** End Patch\n";
    let steps = match runtime {
        Runtime::Codex => vec![Item::shell(format!("apply_patch <<'EOF'\n{patch}EOF"))],
        Runtime::Opencode => vec![Item::call("apply_patch", json!({"patchText": patch}))],
        Runtime::Claude => vec![
            Item::call("Read", json!({"file_path": path, "limit": 1})),
            Item::call(
                "Edit",
                json!({"file_path": path, "old_string": "-- old", "new_string": "-- new"}),
            ),
        ],
        Runtime::Builtin => vec![Item::shell("sed -i 1s/old/new/ dump.sql")],
    };
    let count = steps.len();
    world.model.script(steps.into_iter().map(|step| Reply::of([step])));
    world.model.respond(|_| Reply::text("Edited."));
    let turn = world.run(runtime, "Edit the dump.").turn().succeeded();
    let errors: Vec<_> = turn.all("tool_result").iter().map(|it| it["is_error"] == true).collect();
    assert_eq!(
        (turn.all("tool_call").len(), errors),
        (count, vec![false; count]),
        "{}",
        turn.tool_output()
    );
    assert!(world.read("dump.sql") == Some(dump.replacen("old", "new", 1)));
    world.resume(turn.session(), "Thanks.").turn().succeeded();
}
