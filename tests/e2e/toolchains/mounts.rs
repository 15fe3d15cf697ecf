//! `--mount`, and profiles.

use cavvy_tests::fixture::{User, World};

use super::{arrange, exec, out};
use crate::probes::Probes;

as_both_users!(a_mount_gives_the_access_that_was_asked_for);
fn a_mount_gives_the_access_that_was_asked_for(user: User) {
    let world = World::started(user);
    arrange(&world, "file data/rows 7; mkdir -p out/fixed; file single one; link door data");
    let state = world.write(world.state().join("note"), "x");
    let allowed = Probes::default()
        .with("reading", "cat ../data/rows ../single ../door/rows")
        .with("writing", "echo x >../out/result")
        .with("what is beside the state", "test -d ../.local/state");
    let refused = Probes::default()
        .with("changing", "echo x >../data/rows || echo x >../single || touch ../data/new")
        .with("a read-only part of a writable mount", "touch ../out/fixed/new")
        .with("the daemon's state", format!("cat {}", super::word(state)));
    let script = allowed.script() + &refused.script();
    let mounts = ["~/out/fixed", "~/out:rw", "../door:ro", "~/single", "~/.local"];
    let first =
        mounts.iter().fold(world.exec(&script), |turn, mount| turn.option("--mount", mount));
    let session = first.turn().succeeded().session().to_owned();

    let output = out(world.exec(&script).option("--session", &session));
    allowed.assert_allowed(&output);
    refused.assert_refused(&output);
    assert_eq!(world.read("../out/result").as_deref(), Some("x\n"));
    let without = world.exec(&script).option("--session", &session).option("--reset", "mounts");
    allowed.assert_refused(&out(without));
}

#[test]
fn a_mount_that_would_undo_a_protection_is_refused() {
    let world = World::started(User::Unprivileged);
    world.commit_all();
    arrange(
        &world,
        "mkdir project/sub beside; mkfifo pipe; git -C project worktree add -q ../trees/one",
    );
    for permissions in ["full", "read-only"] {
        let is_clash = |mount: &str| permissions == "read-only" && mount.ends_with(":rw");
        let turn = |mount: &str| {
            world.exec("true").option("--permissions", permissions).option("--mount", mount)
        };
        for (mount, why) in [
            ("/:rw", "needs that path"),
            ("/tmp", "needs that path"),
            ("/proc/self", "needs that path"),
            ("/usr:rw", "the system's programs"),
            ("~:rw", "whole home"),
            ("~/..:rw", "whole home"),
            ("~/project:rw", "workdir"),
            ("~/project/.git:rw", "workdir"),
            ("~/project/sub:rw", "workdir"),
            ("~/.local:rw", "daemon's own"),
            ("~/.local/state/cavvy", "daemon's own"),
            ("~/pipe", "only files and folders"),
            ("~/beside:w", "does not exist"),
        ] {
            let said =
                if is_clash(mount) { ["read-only", "writable"] } else { ["cannot mount", why] };
            turn(mount).refused("INVALID_REQUEST").mentions(&said);
        }
        turn(if permissions == "full" { "~/beside:rw" } else { "~/beside" }).output().exited(0);
    }
    let from_worktree = world.exec("true").args(["--mount", "~/project:rw", "-C", "../trees/one"]);
    from_worktree.refused("INVALID_REQUEST").mentions(&["hooks"]);
    let inside = world.exec("true").option("--mount", "sub").turn().succeeded();
    assert_eq!(inside.notices("mount_in_workdir").len(), 1);
}

#[test]
fn profiles_add_up_in_order_and_flags_come_last() {
    let mut world = World::new(User::Unprivileged);
    arrange(&world, "file a/name a; file b/name b");
    world.configure(
        "[profiles.a]\nmounts = ['~/a']\nenv = ['ONE=a', 'TWO=a', 'THREE=a', 'CALLERS']\n\
         permissions = 'read-only'\n\
         [profiles.b]\nmounts = ['~/b']\nenv = ['TWO=b', 'THREE=b']\n",
    );
    world.start();
    let script =
        "echo $(cat $H/?/name) $ONE $TWO $THREE $CALLERS; touch new 2>/dev/null || echo read-only";
    let turn = || exec(&world, &[], script).env("CALLERS", "mine");
    let both = turn().args(["--profile", "a", "--profile", "b", "--env", "THREE=flag"]);
    assert_eq!(out(both), "a b a b flag mine\nread-only\n");
    assert_eq!(out(turn().option("--profile", "b")), "b b b\n");
    turn().option("--profile", "c").refused("INVALID_REQUEST").mentions(&["a, b"]);
}
