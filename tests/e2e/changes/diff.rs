//! `cavvy diff`.

use cavvy_tests::fixture::{User, World, assert_mentions};

use super::again;
use super::tree::Tree;

#[test]
fn git_applies_the_patch_of_a_session_or_of_each_turn() {
    let world = World::started(User::Unprivileged);
    let set_up = r"find . -mindepth 1 -delete; printf 'a\r\nb\r\n' > crlf; printf 'a\nb' > unended
        echo moved > old; echo gone > gone; echo file > folder; echo x > script; ln -s crlf link";
    world.shell(set_up);
    let script = r#"set -e; printf 'a\r\n\033[2J\r\n' > crlf; mv old new; rm gone folder
        mkdir folder; echo in > folder/in; echo passing > passing; echo odd > "$(printf 'a b\n\377')""#;
    let turn = world.exec(script).turn().succeeded();
    let session = turn.session();
    again(&world, session, "rm passing; printf c >> unended; chmod +x script; ln -sfn new link");
    let last = Tree::of(&world);

    let diff = |options: &[&str]| {
        let output = world.cavvy(["diff", session]).args(options).output().exited(0);
        assert_eq!(output.err(), "");
        output.out()
    };
    let whole = diff(&[]);
    assert_mentions(&whole, &["-b\r\n+\x1b[2J\r\n"]);
    assert!(!whole.contains("passing"), "{whole}");
    for patches in [vec![whole], vec![diff(&["--turn", "1"]), diff(&["--turn", "2"])]] {
        world.shell(set_up);
        for patch in patches {
            world.write(world.home().join("patch"), patch);
            world.shell("git apply ~/patch");
        }
        Tree::of(&world).assert_is(&last, "the patched tree");
    }

    let shown = world.cavvy_on_terminal(["diff", session]).output().exited(0).out();
    assert_mentions(&shown, &["\x1b[32m+\\x1b[2J\\r"]);
    assert!(!shown.contains("\x1b[2J"), "{shown:?}");
    let stat = "modified link +1 -1\ndeleted passing -1\nmodified script\n\
                modified unended +1 -1\n4 files changed · +2 -3\n";
    assert_eq!(diff(&["--turn", "2", "--stat"]), stat);
    world.cavvy(["diff", session, "--turn", "9"]).refused("SESSION_NOT_FOUND");
}

#[test]
fn files_without_a_diff_are_named_beside_the_patch() {
    let world = World::started(User::Unprivileged);
    world.write("private", "text\n");
    let script = r"printf '\0' > binary; seq 100000 > long; chmod 600 private; echo a > text";
    let turn = world.exec(script).turn().succeeded();

    let output = world.cavvy(["diff", turn.session()]).output().exited(0);
    assert_eq!(output.out().matches("diff --git").count(), 1, "{}", output.report());
    assert_mentions(
        &output.err(),
        &["binary: binary", "long: too large", "private: only its mode"],
    );

    let mut expected = turn.done()["files"].as_array().unwrap().clone();
    expected.iter_mut().for_each(|file| file["type"] = "file_change".into());
    assert_eq!(world.cavvy(["diff", turn.session()]).json().output().exited(0).json(), expected);
}
