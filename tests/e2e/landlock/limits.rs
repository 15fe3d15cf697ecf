//! The limits on what init does for a sandbox, each at its value and one past it.

use cavvy_tests::fixture::{Runtime, User};

use super::{MODE, world};

#[test]
fn init_keeps_512_unused_sockets_and_answers_4_calls_at_once() {
    let world = world(Runtime::Builtin, User::Unprivileged, MODE);
    world.write("limits.py", include_str!("limits.py"));
    assert_eq!(
        world.exec("python3 -I limits.py").output().exited(0).out(),
        "512 sockets: the oldest binds\n513 sockets: EINVAL\n\
         3 calls block: another is answered\n4 calls block: another waits\n"
    );
}
