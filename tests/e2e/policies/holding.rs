//! What is held, and for how long.

use cavvy_tests::fixture::{Runtime, User, World};
use cavvy_tests::model::{Item, Reply};

use super::with_policy;

#[test]
fn text_streams_and_a_call_waits_for_the_end_of_its_reply() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    for phase in ["tool_result", "tool_call"] {
        // codex would run the call as soon as it has it, well within the pause.
        let items = [
            Item::text("Streamed."),
            Item::shell(format!("touch {phase}")),
            Item::Pause(1500),
            Item::gate(phase),
        ];
        world.model.script([Reply::of(items), Reply::text("fine")]);
        let policy = format!("[[policy]]\nname = 'p'\non = ['input', '{phase}']\naction = 'allow'");
        let mut live = with_policy(&world, world.run(Runtime::Codex, "go"), &policy).live();
        live.next("text");
        world.model.wait_at(phase);
        assert_eq!(world.read(phase), None);
        world.model.release(phase);
        assert_eq!(live.finish().succeeded().files(), [format!("created {phase}")]);
    }
}
