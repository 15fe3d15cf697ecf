//! Undo and apply in a folder where other programs run and build.

use cavvy_tests::fixture::{Cli, assert_mentions};

use super::{Mode, again, project, stage, undo};

#[test]
fn a_file_that_a_program_is_writing_is_a_conflict() {
    let world = project(Mode::Namespaces);
    world.shell("echo mine | tee app.db > read");
    let turn = world.exec("echo agent | tee app.db > read").turn().succeeded();
    let staged = stage(&world, "echo staged > app.db");
    let script = "exec 3>>app.db 4<read; echo open; exec cat";
    let app = Cli::new(world.command("sh")).args(["-c", script]).spawn();
    app.expect("open");

    for (action, session) in [("undo", turn.session()), ("apply", staged.session())] {
        let plan = world.cavvy([action, session, "--dry-run"]).output().exited(1).out();
        assert_eq!(plan.matches("open for writing").count(), 1, "{plan}");
        let refusal = world.cavvy([action, session]).refused("CONFLICT");
        refusal.mentions(&["app.db", &app.pid().to_string(), "open for writing"]);
    }
    assert_eq!(world.read("read").unwrap(), "agent\n");
    app.finish().exited(0);
    undo(&world, &turn);
    assert_eq!(world.read("app.db").unwrap(), "mine\n");
}

#[test]
fn restored_build_output_does_not_pass_for_fresh() {
    let world = project(Mode::Namespaces);
    world.write(
        "Makefile",
        "all: z.js z.o\nz.js: a.ts\n\tcp a.ts z.js\nz.o: a.c\n\tcc -c a.c -o z.o\n",
    );
    let edit = |version: u32| format!("sleep 0.02; echo 'int v{version};' | tee a.c > a.ts");
    let stale = || world.shell("make -n");
    world.shell(&format!("echo '*.js' >> .gitignore; {}; make; {}", edit(1), edit(2)));
    undo(&world, &world.exec("make").turn().succeeded());
    assert_mentions(&stale(), &["z.js", "z.o"]);

    let staged = stage(&world, &format!("make; {}", edit(3)));
    world.cavvy(["apply", staged.session()]).turn().succeeded();
    assert_mentions(&stale(), &["z.js", "z.o"]);

    // A source that comes back is newer than what was built from the agent's.
    let turn = world.exec(&edit(4)).turn().succeeded();
    world.shell("make; sleep 0.02");
    undo(&world, &turn);
    assert_mentions(&stale(), &["z.js", "z.o"]);
}

#[test]
fn a_tracked_file_is_a_source_whatever_the_ignore_rules_say() {
    let world = project(Mode::Namespaces);
    world.shell("echo '*.h' >> .gitignore; echo 1 > config.h; git add -f config.h");
    let turn = world.exec("echo 2 > config.h").turn().succeeded();
    world.shell("touch built; sleep 0.02");
    undo(&world, &turn);
    world.shell("test config.h -nt built");
}

in_both_modes!(a_writer_that_the_agent_left_running_is_stopped);
fn a_writer_that_the_agent_left_running_is_stopped(mode: Mode) {
    let world = project(mode);
    let script = "exec 3>dev.log; sleep 600 >&3 2>&3 & echo $! > \"${TMPDIR:-/tmp}/server\"";
    let turn = world.exec(script).args(["--keep"]).turn().succeeded();
    let look = "! test -e \"${TMPDIR:-/tmp}/server\"";
    undo(&world, &turn);
    assert_eq!(world.read("dev.log"), None);
    again(&world, turn.session(), look);
}
