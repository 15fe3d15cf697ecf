//! What is held, and for how long.

use cavvy_tests::fixture::{Runtime, User, World, eventually};
use cavvy_tests::model::{Item, Reply};

use super::with_policy;

#[test]
fn only_a_phase_that_has_a_policy_is_buffered() {
    let world = World::with(Runtime::Codex, User::Unprivileged);
    for (phase, runs_early) in [("tool_result", true), ("tool_call", false)] {
        // codex runs a call as soon as it has it, before the end of the reply.
        let items =
            [Item::text("Streamed."), Item::shell(format!("touch {phase}")), Item::gate(phase)];
        world.model.script([Reply::of(items), Reply::text("fine")]);
        let policy = format!("[[policy]]\nname = 'p'\non = ['input', '{phase}']\naction = 'allow'");
        let mut live = with_policy(&world, world.run(Runtime::Codex, "go"), &policy).live();
        live.next("text");
        world.model.wait_at(phase);
        if runs_early {
            eventually("the call has run", || world.read(phase).is_some());
        }
        assert_eq!(world.read(phase).is_some(), runs_early);
        world.model.release(phase);
        assert_eq!(live.finish().succeeded().files(), [format!("created {phase}")]);
    }
}
