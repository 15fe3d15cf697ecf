//! A call that the broker carries out gives what the kernel would have given.

use super::{Mode, listing, project, undo};

in_both_modes!(calls_on_files_give_the_same_inside_as_outside);
fn calls_on_files_give_the_same_inside_as_outside(mode: Mode) {
    let world = project(mode);
    world.write(".cache/calls.py", include_str!("calls.py"));
    let terminal = if mode == Mode::Namespaces { "terminal" } else { "" };
    let script =
        |folder| format!("mkdir {folder}; cd {folder}; python3 -I ../.cache/calls.py {terminal}");
    let expected = world.shell(&script("bare"));
    let before = listing(&world);
    let turn = world.exec(&script("inside")).turn();
    let (expected, found) = (expected.lines(), turn.joined("output", "data"));
    assert_eq!(found.lines().collect::<Vec<_>>(), expected.collect::<Vec<_>>());
    world.shell("rm inside/fifo");
    undo(&world, &turn);
    assert_eq!(listing(&world), before);
}

#[test]
fn the_broker_opens_nothing_of_inits_own_for_a_caller() {
    let world = project(Mode::Namespaces);
    let script = r#"python3 -c '
import os
paths = ["/proc/1/mem", "/proc/1/cwd/tmp/x", "/proc/2/root/tmp/x", "/proc/self/root/tmp/x"]
for path in paths + [f"/proc/1/fd/{number}" for number in range(12)]:
    try:
        os.open(path, os.O_RDONLY | os.O_CREAT)
        print(path)
    except OSError:
        pass'"#;
    assert_eq!(
        world.exec(script).turn().succeeded().joined("output", "data"),
        "/proc/self/root/tmp/x\n"
    );
}

#[test]
fn a_program_is_told_that_it_cannot_have_landlock_rules_of_its_own() {
    let script = r#"python3 -c '
import ctypes, errno
print(ctypes.CDLL(None, use_errno=True).syscall(444, 0, 0, 1), errno.errorcode[ctypes.get_errno()])'"#;
    let turn = project(Mode::Namespaces).exec(script).turn().succeeded();
    assert_eq!(turn.joined("output", "data"), "-1 ENOTSUP\n");
}
