//! Generated folders are left out by name, and take nothing else with them.

use cavvy_tests::fixture::assert_mentions;

use super::{Mode, listing, project, stage, undo};

#[test]
fn what_a_stage_moves_into_a_generated_folder_is_applied_and_then_kept() {
    for (script, path, text) in [
        ("mv notes .cache/; echo agent >> .cache/notes", ".cache/notes", "mine\nagent\n"),
        ("mv notes .cache/; echo new > notes", ".cache/notes", "mine\n"),
        ("mv data .cache/", ".cache/data/small", "small\n"),
    ] {
        let world = project(Mode::Namespaces);
        world.write("notes", "mine\n");
        let turn = stage(&world, &format!("mkdir .cache .tox; echo 1 > .tox/new; {script}"));
        let applied = world.cavvy(["apply", turn.session()]).turn().succeeded();
        assert!(applied.notices("not_applied").concat().ends_with(": \".tox\""));
        undo(&world, &world.exec("rm -r .cache").turn().succeeded());
        assert_eq!((world.read(path), world.read(".tox/new")), (Some(text.into()), None));
        let later = stage(&world, &format!("echo later > {path}"));
        world.cavvy(["apply", later.session()]).turn().succeeded();
        assert_eq!(world.read(path).unwrap(), "later\n");
    }
}

#[test]
fn a_stage_with_only_generated_changes_is_not_dropped_unannounced() {
    let world = project(Mode::Namespaces);
    world.write("node_modules/m/index.js", "broken\n");
    let turn = stage(&world, "echo fixed > node_modules/m/index.js");
    world.cavvy(["rm", turn.session()]).refused("CONFLICT").mentions(&["staged changes"]);
    let plan = |more: &[&str]| {
        world.cavvy(["apply", turn.session(), "--dry-run"]).args(more).output().exited(0).err()
    };
    assert_mentions(&plan(&[]), &["node_modules/ would be left out"]);
    assert!(!plan(&["--all"]).contains("left out"));
}

#[test]
fn an_undo_names_the_folders_that_stay_changed() {
    let world = project(Mode::Namespaces);
    world.shell(
        "mkdir -p .cache a/env/lib; echo 1 | tee .cache/x .cache/y a/env/pyvenv.cfg > a/env/lib/x",
    );
    let turn = world.exec("rm -r .cache a/env/lib").turn().succeeded();
    for form in [&["--stat"][..], &[]] {
        let diff = world.cavvy(["diff", turn.session()]).args(form).output().exited(0);
        assert_eq!(diff.out(), "");
        assert_mentions(&diff.err(), &["--all"]);
    }
    let plan = world.cavvy(["undo", turn.session(), "--dry-run"]).output().exited(0);
    assert_mentions(&plan.err(), &[".cache/", "a/env/"]);
    assert!(
        undo(&world, &turn).notices("not_undone").concat().ends_with(": \".cache\", \"a/env\"")
    );
}

#[test]
fn a_checkout_in_a_generated_folder_is_kept_and_applied() {
    let world = project(Mode::Namespaces);
    world.shell("git init -q .venv/src/lib; echo mine > .venv/src/lib/work.py");
    let (script, path) = ("echo agent > .venv/src/lib/work.py", ".venv/src/lib/work.py");
    undo(&world, &world.exec(script).turn().succeeded());
    assert_eq!(world.read(path).unwrap(), "mine\n");
    world.cavvy(["apply", stage(&world, script).session()]).turn().succeeded();
    assert_eq!(world.read(path).unwrap(), "agent\n");
}

#[test]
fn a_package_that_the_turn_made_goes_with_its_bytecode() {
    let world = project(Mode::Namespaces);
    let before = listing(&world);
    let script =
        "mkdir -p package/__pycache__; echo 1 | tee package/a.py > package/__pycache__/a.pyc";
    let turn = world.exec(script).turn().succeeded();
    let after = listing(&world);
    for expected in [&before, &after] {
        undo(&world, &turn);
        assert_eq!(&listing(&world), expected);
    }
}

#[test]
fn a_generated_folder_that_the_turn_copied_elsewhere_stays_there() {
    let world = project(Mode::Namespaces);
    world.write("old/.cache/model", "costly\n");
    undo(&world, &world.exec("cp -a old new; rm -r old").turn().succeeded());
    assert_eq!(world.read("new/.cache/model").unwrap(), "costly\n");
}

#[test]
fn a_staged_edit_of_a_checkout_or_a_tracked_file_there_is_kept_against_a_later_turn() {
    let world = project(Mode::Namespaces);
    let paths = ".venv/src/lib/work.py node_modules/vendored";
    world.shell(&format!(
        "git init -q .venv/src/lib; mkdir node_modules; seq 999999 | tee {paths} > /dev/null"
    ));
    world.shell("git add -f node_modules");
    let first = stage(&world, &format!("echo first | tee -a {paths}"));
    let second = world.exec(&format!("echo second | tee {paths}"));
    undo(&world, &second.option("--session", first.session()).turn().succeeded());
    world.cavvy(["apply", first.session()]).turn().succeeded();
    assert_eq!(world.shell(&format!("tail -qn 2 {paths}")), "999999\nfirst\n".repeat(2));
}

#[test]
fn a_folder_whose_marker_a_stage_removed_is_kept_from_then_on() {
    let world = project(Mode::Namespaces);
    world.write("env/pyvenv.cfg", "");
    let first = stage(&world, "rm env/pyvenv.cfg");
    let next = |script| world.exec(script).option("--session", first.session()).turn().succeeded();
    next("seq 999999 > env/large");
    undo(&world, &next("echo short > env/large"));
    assert_eq!(next("tail -n 1 env/large").joined("output", "data"), "999999\n");
}

#[test]
fn a_file_that_is_ignored_inside_a_generated_folder_gets_its_own_time_back() {
    let world = project(Mode::Namespaces);
    world.shell("mkdir .cache; echo out.js > .cache/.gitignore; echo 1 > .cache/out.js");
    world.shell("touch -d @1 .cache/out.js");
    undo(&world, &world.exec("echo 2 > .cache/out.js").args(["--track-all"]).turn().succeeded());
    assert_eq!(world.shell("stat -c %Y .cache/out.js; cat .cache/out.js"), "1\n1\n");
}
