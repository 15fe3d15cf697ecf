//! `apply` and `diff` for some paths.

use cavvy_tests::fixture::{Cli, User, World, assert_mentions};

use super::{again, stage};

#[test]
fn only_the_named_paths_are_applied_and_the_rest_stays_staged() {
    let world = World::started(User::Unprivileged);
    world.shell("mkdir src gone anew; seq 9 > src/a; for f in src/b old gone/x anew/x; do echo $f > $f; done");
    let script = "sed -i s/1/one/ src/a; echo 2 > src/b; mv old src/moved; rm -r gone anew
        mkdir -p anew new/deep; seq 5 > anew/y; echo z | tee anew/z new/deep/c new/d";
    let turn = stage(&world, script);
    let session = turn.session();
    let in_src = |cli: Cli| {
        let mut command = cli.into_command();
        command.current_dir(world.workdir().join("src"));
        Cli::new(command)
    };
    let apply = |paths: &[&str]| world.cavvy(["apply", session]).operands(["--"]).operands(paths);
    let pending = || world.cavvy(["apply", session, "--dry-run"]).output().exited(0).out();

    let diff =
        in_src(world.cavvy(["diff", session, "--", "b", "../old", "typo"])).output().exited(0);
    let headers: Vec<_> =
        diff.out().lines().filter(|it| it.starts_with("diff")).map(String::from).collect();
    assert_eq!(headers, ["diff --git a/src/b b/src/b", "diff --git a/old b/src/moved"]);
    assert_mentions(&diff.err(), &["\"typo\" has no change"]);
    apply(&["src/a", "typo"]).refused("INVALID_REQUEST").mentions(&["typo"]);
    apply(&["../outside"]).refused("INVALID_REQUEST").mentions(&["outside the session's workdir"]);
    let planned =
        in_src(world.cavvy(["apply", session, "--dry-run", "--", "."])).output().exited(0);
    assert_eq!(planned.out(), "delete old\nmodify src/a\nmodify src/b\ncreate src/moved\n");

    // A conflict in another file is in no one's way.
    world.shell("sed -i s/9/nine/ src/a; echo mine > src/b");
    let applied = apply(&["src/a", "old", "gone/", "new/deep/c", "anew/y"]).turn().succeeded();
    let expected = ["created anew/y", "deleted gone/x", "created new/deep/c", "modified src/a"];
    assert_eq!(applied.files()[..4], expected);
    assert_eq!(
        world.shell("find * -type f | sort | xargs"),
        "anew/x anew/y new/deep/c src/a src/b src/moved\n"
    );
    world.write("src/b", "src/b\n");
    assert_eq!(pending(), "delete anew/x\ncreate anew/z\ncreate new/d\nmodify src/b\n");

    // The session goes on from what was applied, with the merged edit.
    world.shell("sed -i s/5/five/ anew/y");
    let next =
        again(&world, session, "sed -i s/1/one/ anew/y; sed -i s/5/five/ src/a; tail -1 src/a; ls");
    assert_eq!(next.joined("output", "data"), "nine\nanew\nnew\nsrc\n");
    apply(&["anew", "new", "src"]).turn().succeeded();
    assert_eq!(
        world.shell("cat anew/* src/a src/b | xargs"),
        "one 2 3 4 five z one 2 3 4 five 6 7 8 nine 2\n"
    );
    assert_eq!(world.cavvy(["apply", "--dry-run", "--", session]).output().exited(0).out(), "");
    world.cavvy(["rm", session]).output().exited(0);
}
