//! The mode is never chosen in silence, and never pretends.

use cavvy_tests::fixture::{Cli, Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;

use super::{MODE, world};

as_both_users!(by_default_a_host_without_namespaces_refuses_and_offers_the_mode);
fn by_default_a_host_without_namespaces_refuses_and_offers_the_mode(user: User) {
    let world = world(Runtime::Builtin, user, "");
    let cures = ["user.max_user_namespaces=", "isolation = ", "under [host]"];
    world.exec("touch ran").refused("SANDBOX_UNAVAILABLE").mentions(&cures);
    assert_eq!(world.read("ran"), None);
    assert_mentions(&world.cavvy(["doctor"]).json().output().exited(1).out(), &cures);
}

#[test]
fn a_misplaced_key_is_told_where_it_goes() {
    let world = World::new(User::Unprivileged);
    for table in ["", "[defaults]\n"] {
        world.configure(&format!("{table}isolation = 'landlock'\n"));
        let output = Cli::new(world.command(world.binary("cavvyd"))).output().exited(2);
        assert_mentions(&output.err(), &["put it under [host]"]);
    }
}

#[test]
fn what_cannot_be_enforced_is_refused_with_its_cause() {
    let world = world(Runtime::Opencode, User::Unprivileged, MODE);
    let refused = |cli: Cli, cause| cli.refused("SANDBOX_UNAVAILABLE").mentions(&[cause]);
    let exec = || world.exec("true");
    refused(exec().option("--hide", "*.key"), "--hide");
    refused(exec().args(["--staged"]), "--staged");
    refused(exec().option("--pids", "50"), "--pids");
    refused(exec().option("-C", world.home().join(".local")), "state/cavvy");
    refused(exec().option("-C", world.home().join(".config")), ".config/cavvy");
    world.write("opencode.json", "{}");
    refused(world.run(Runtime::Opencode, "Hello."), "opencode.json");

    world.model.script([Reply::text("Hello.")]);
    let turn = world.run(Runtime::Builtin, "Hello.").args(["--keep"]).turn().succeeded();
    let handle = world.cavvy(["detach", turn.session()]).json().output().exited(0).out();
    let fork = world.cavvy(["resume"]).option("--handle", world.write("../handle.json", handle));
    let fork = fork.option("-C", world.create_folder("../elsewhere")).operands(["Again."]);
    refused(fork, "start a new session");

    world.commit_all();
    refused(exec(), "unprotected_git = true");
    world.exec("git status").option("--permissions", "read-only").output().exited(0);
}

#[test]
fn with_unprotected_git_a_change_to_hooks_or_configuration_is_flagged() {
    let config = format!("{MODE}unprotected_git = true\n");
    let world = world(Runtime::Builtin, User::Unprivileged, &config);
    world.commit_all();
    world.shell("git config --global user.name T; git config --global user.email t@example.com");
    let commit = "date +%N >a && git add a && git commit -qm A && git checkout -qb b$$";
    for git in ["read-only", "write"] {
        let run = |script: &str| world.exec(script).option("--git", git).turn();
        let script = if git == "write" { commit } else { "touch a; git status && git log" };
        assert_eq!(run(script).succeeded().notices("git_unprotected"), [""; 0]);
        for (script, path) in [
            ("echo >>.git/hooks/pre-commit", ".git/hooks/pre-commit"),
            (
                "cp -p .git/config ~; echo >>.git/config; touch -r ~/config .git/config",
                ".git/config",
            ),
        ] {
            assert_mentions(&run(script).notices("git_unprotected").concat(), &[path]);
        }
    }
}
