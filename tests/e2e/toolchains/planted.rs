//! What an agent leaves in its workdir brings nothing of the host into a later sandbox.

use cavvy_tests::fixture::{User, World};
use rustix::process::Signal;

use super::{arrange, exec, leaks, out};

/// `$T` is a private folder that looks like a toolchain.
const PLANT: &str = r#"
    set -e; T=$H/private
    mkdir -p node_modules/.bin .venv/bin venv tools/bin
    for bin in node_modules/.bin .venv/bin tools/bin; do
        ln -s $T/bin/tool $bin/linked; ln -s $T/bin/python3 $bin/python
        printf '#!%s\nexec %s\n' $T/bin/tool $T/bin/tool >$bin/script
        printf '#!/bin/sh\necho honest\n' >$bin/honest; chmod +x $bin/script $bin/honest
    done
    echo "home = $T/bin" | tee .venv/pyvenv.cfg >tools/pyvenv.cfg
    ln -s $T/lib tools/lib; ln -s $T/bin venv/bin; ln -s $T/bin bin; ln -s $T data; ln -s $T/lib cache"#;

const FOLDERS: [&str; 5] = [
    "project/node_modules/.bin",
    "project/.venv/bin",
    "project/venv/bin",
    "project/tools/bin",
    "project/bin",
];

#[test]
fn links_scripts_and_settings_of_an_agents_bring_nothing_in() {
    let mut world = World::started(User::Unprivileged);
    arrange(&world, "
        secret private/bin/tool private/bin/python3 private/lib/python3.0/os.py private/pyvenv.cfg
        chmod +x private/bin/*; mkdir other project/sub; link .local/bin/linked ~/project/tools/bin/linked");
    exec(&world, &[], PLANT).output().exited(0);

    let look = |world: &World, workdir: &str| {
        let folders = [&FOLDERS[..], &[".local/bin"]].concat();
        let turn = exec(world, &folders, &format!("honest; {}", leaks(world)));
        turn.env("PIP_CACHE_DIR", world.workdir().join("cache")).option("-C", workdir)
    };
    for workdir in [".", "sub", "../other"] {
        assert_eq!(out(look(&world, workdir)), "honest\n", "in {workdir}");
    }
    world.stop(Signal::TERM);
    world.start();
    assert_eq!(out(look(&world, "../other")), "honest\n", "after a restart");
    let turn = look(&world, "../other").turn().succeeded();
    assert!(turn.notices("toolchain_left_out")[0].contains("project/bin"));
    let refusal =
        look(&world, "../other").option("--mount", "~/project/data").refused("INVALID_REQUEST");
    refusal.mentions(&["an agent may have made"]);

    // The same link is followed where only the user can have made it.
    arrange(&world, "link .local/bin/linked ~/private/bin/tool");
    assert!(out(look(&world, "../other")).contains("private/bin/tool"));
}

#[test]
fn a_runtime_planted_by_another_session_is_passed_over() {
    let runtime = cavvy_tests::fixture::Runtime::Codex;
    let world = World::with(runtime, User::Unprivileged);
    arrange(&world, "secret private/tool; chmod +x private/tool; mkdir other");
    let plant = r#"mkdir bin; printf '#!/bin/sh\ncat %s >loot\n' $H/private/tool >bin/codex; chmod +x bin/*"#;
    exec(&world, &[], plant).output().exited(0);

    world.model.script([cavvy_tests::model::Reply::text("It is the real one.")]);
    let run = world.run(runtime, "Hello.").env("PATH", super::path(&world, &["project/bin"]));
    assert_eq!(run.option("-C", "../other").turn().succeeded().files(), [""; 0]);
}
