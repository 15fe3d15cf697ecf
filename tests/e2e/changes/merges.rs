//! Applies and undos that merge, and conflicts that a session resolves after a rebase.

use cavvy_tests::fixture::{Runtime, User, World, assert_mentions};
use cavvy_tests::model::Reply;
use rustix::process::Signal;

use super::tree::Tree;
use super::{again, freeze_when, stage, undo};

#[test]
fn two_attempts_on_one_file_are_applied_in_turn_and_undone_in_any_order() {
    let world = World::started(User::Unprivileged);
    // It has a byte-order mark, Latin-1, CRLF and no final newline.
    world.write("f", b"\xef\xbb\xbf1\r\ncaf\xe9\r\n3\r\n4\r\n5");
    let has = |text: &[u8]| assert_eq!(std::fs::read(world.workdir().join("f")).unwrap(), text);
    let [one, two] =
        ["sed -i s/1/one/ f", "sed -i s/5/five/ f; chmod +x f"].map(|it| stage(&world, it));
    world.cavvy(["apply", one.session()]).turn().succeeded();
    let planned = world.cavvy(["apply", two.session(), "--dry-run"]).output().exited(0);
    assert_eq!(planned.out(), "merge f\n");
    let merged = world.cavvy(["apply", two.session()]).turn().succeeded();
    assert_eq!(merged.done()["text"], "1 file was applied (1 merged)");
    has(b"\xef\xbb\xbfone\r\ncaf\xe9\r\n3\r\n4\r\nfive");
    assert_eq!(world.shell("find f -perm -100"), "f\n");

    world.shell("sed -i s/3/mine/ f");
    undo(&world, &one);
    has(b"\xef\xbb\xbf1\r\ncaf\xe9\r\nmine\r\n4\r\nfive");
    undo(&world, &two);
    has(b"\xef\xbb\xbf1\r\ncaf\xe9\r\nmine\r\n4\r\n5");
    assert_eq!(world.shell("find f -perm -100"), "");
}

#[test]
fn an_agent_resolves_a_conflict_with_both_sides_before_it() {
    let world = World::with(Runtime::Builtin, User::Unprivileged);
    world.shell("seq 9 | tee both clean dropped removed; printf 'a\\0' > binary");
    let edit =
        "sed -i s/2/agent/ both clean removed; rm dropped; printf 'b\\0' > binary; echo a > new";
    world.model.script([Reply::shell(edit), Reply::text("Edited.")]);
    let turn = world.run(Runtime::Builtin, "Edit.").args(["--staged"]).turn().succeeded();
    let session = turn.session();
    world.shell("sed -i s/2/person/ both dropped; sed -i s/8/eight/ both clean; rm removed");
    world.shell("printf 'c\\0' > binary; echo p > new");
    let before = Tree::of(&world);
    let hunk = "<<<<<<< workdir\nperson\n||||||| base\n2\n=======\nagent\n>>>>>>> session";
    let advice = format!("cavvy resume {session} --rebase");
    world.cavvy(["apply", session]).refused("CONFLICT").mentions(&[hunk, &advice]);
    let planned = world.cavvy(["apply", session, "--dry-run"]).output().exited(1);
    assert_mentions(&planned.err(), &["    person\n", "    agent\n"]);

    // An agent that leaves the markers has resolved nothing.
    world.model.script([Reply::shell("cat both new; ls"), Reply::text("Seen.")]);
    let seen = world.resume(session, "Look.").args(["--rebase"]).turn().succeeded();
    assert_mentions(&seen.tool_output(), &[hunk, "eight", "p\n=======\na", "binary.outside-1"]);
    assert_mentions(&seen.joined("user", "text"), &["\"both\": has conflicts", "deleted it"]);
    world.cavvy(["apply", session]).refused("CONFLICT").mentions(&["conflict markers"]);
    world.cavvy(["undo", session]).refused("CHANGES_UNAVAILABLE").mentions(&["rebase"]);
    Tree::of(&world).assert_is(&before, "before the conflicts are resolved");

    world.model.script([Reply::shell("sed -i '/^[<|=>2]/d' both new"), Reply::text("Resolved.")]);
    world.resume(session, "Resolve it.").args(["--rebase"]).turn().succeeded();
    world.shell("echo later >> both");
    world.cavvy(["apply", session]).turn().succeeded();
    let words = |names: &str| world.shell(&format!("cat {names} | tr -d '\\0' | xargs"));
    assert_eq!(words("both"), "1 person agent 3 4 5 6 7 eight 9 later\n");
    assert_eq!(words("clean new"), "1 agent 3 4 5 6 7 eight 9 p a\n");
    assert_eq!(words("dropped removed"), "1 person 3 4 5 6 7 8 9 1 agent 3 4 5 6 7 8 9\n");
    assert_eq!(words("binary binary.outside-1"), "bc\n");
}

#[test]
fn a_secret_has_no_hunks_and_a_rebase_does_not_give_it_to_the_session() {
    let world = World::started(User::Unprivileged);
    world.write("private", "0\n");
    let turn = stage(&world, "echo API_KEY=agents-own > .env; echo 1 > private");
    let session = turn.session();
    world.exec("true").args(["--session", session, "--hide", "private"]).turn().succeeded();
    world.shell("echo API_KEY=canary-4f9a8b7c6d5e > .env; echo canary > private");
    for flags in [&[][..], &["--dry-run"], &["--dry-run", "--json"]] {
        let refused = world.cavvy(["apply", session]).args(flags).output();
        let said = refused.out() + &refused.err();
        assert!(said.contains(".env") && !said.contains("canary"), "{said}");
    }
    let rebase = world.cavvy(["rebase", session]).output().exited(0);
    assert_mentions(&rebase.err(), &["stay conflicts", "hidden"]);
    let seen = again(&world, session, "cat .env private; true").joined("output", "data");
    assert!(!seen.contains("canary"), "{seen}");
    world.cavvy(["apply", session]).refused("CONFLICT").mentions(&[".env"]);
}

#[test]
fn an_edit_is_not_merged_twice() {
    let world = World::started(User::Unprivileged);
    let words = |name: &str| world.shell(&format!("xargs < {name}"));
    world.shell("printf 'c\\nb\\nb\\n' | tee a plain");
    let turn = stage(&world, "echo b | tee -a a plain; touch z");
    let apply = || world.cavvy(["apply", turn.session()]);
    // The folder keeps a forced apply from finishing, so the stage stays.
    world.shell("sed -i s/c/U/ a; mkdir z; touch z/mine");
    apply().args(["--force"]).output().exited(1);
    world.shell("rm -r z; sed -i s/c/U/ plain");
    apply().refused("CONFLICT").mentions(&["\"plain\": An earlier attempt"]);
    world.shell("sed -i s/U/c/ plain");
    apply().turn().succeeded();
    assert_eq!([words("a"), words("plain")], ["U b b b\n", "c b b b\n"]);

    again(&world, turn.session(), "echo d >> a");
    world.shell("sed -i s/U/V/ a");
    apply().turn().succeeded();
    assert_eq!(words("a"), "V b b b d\n");

    let turn = world.exec("echo b >> plain").turn().succeeded();
    world.shell("sed -i s/c/U/ plain");
    for _ in 0..2 {
        world.cavvy(["undo", turn.session(), "--turn", "1"]).turn().succeeded();
        assert_eq!(words("plain"), "U b b b\n");
    }
}

#[test]
fn the_users_side_of_a_rebase_is_not_dropped_by_an_undo_or_an_apply() {
    let world = World::started(User::Unprivileged);
    world.shell("seq 9 | tee text gone clean; printf 'a\\0' > binary");
    let script = "sed -i s/5/agent/ text gone clean; printf 'b\\0' > binary; echo a > new";
    let turn = stage(&world, script);
    let session = turn.session();
    world.shell("sed -i s/5/person/ text; sed -i s/9/nine/ clean; rm gone");
    world.shell("printf 'c\\0' > binary; echo p > new; chmod 600 new");
    world.cavvy(["rebase", session]).output().exited(0);
    for back in [["--to", "0"], ["--turn", "1"]] {
        let undo = world.cavvy(["undo", session, "--force"]).args(back);
        undo.refused("CHANGES_UNAVAILABLE").mentions(&["turn 2 merged your own changes"]);
    }

    again(&world, session, "mv text moved; echo both > new");
    let apply = |path| world.cavvy(["apply", session]).operands(["--", path]);
    apply("moved").refused("CONFLICT").mentions(&["conflict markers"]);
    apply("binary").refused("CONFLICT").mentions(&["your version beside it"]);
    apply("new").turn().succeeded();
    assert_eq!(world.shell("cat new; stat -c %a new"), "both\n600\n");

    // What was merged cleanly can be told apart again.
    let turn = stage(&world, "sed -i s/1/one/ clean; touch other");
    world.shell("sed -i s/7/seven/ clean");
    world.cavvy(["rebase", turn.session()]).output().exited(0);
    world.cavvy(["undo", turn.session(), "--to", "0"]).turn().succeeded();
    world.cavvy(["apply", turn.session()]).turn().succeeded();
    assert_eq!(world.shell("xargs < clean"), "1 2 3 4 5 6 seven 8 nine\n");
}

#[test]
fn a_secret_has_no_hunks_under_another_name() {
    let world = World::started(User::Unprivileged);
    world.shell("mkdir cfg; echo 0 | tee cfg/soft cfg/hard");
    let script = "echo 1 | tee cfg/soft cfg/hard";
    let staged = stage(&world, script);
    let direct = world.exec(script).turn().succeeded();
    world.shell("echo API_KEY=sk-live-canary4f9a8b7c6d5e | tee cfg/soft cfg/hard");
    world.shell("ln -s cfg/soft .env; ln cfg/hard .env.local");
    for command in [["apply", staged.session()], ["undo", direct.session()]] {
        for flags in [&[][..], &["--dry-run"]] {
            let refused = world.cavvy(command).args(flags).output();
            let said = refused.out() + &refused.err();
            assert!(said.contains("cfg/soft") && !said.contains("canary"), "{said}");
        }
    }
}

#[test]
fn a_merged_apply_that_a_crash_cut_short_is_finished_by_the_next() {
    let mut world = World::started(User::Unprivileged);
    world.write("a", "c\nb\nb\n");
    let turn = stage(&world, "echo b >> a; mkdir z; cd z; seq 1000 | xargs touch");
    world.write("a", "U\nb\nb\n");
    let merged = Some("U\nb\nb\nb\n".to_owned());
    let applying = world.cavvy(["apply", turn.session()]).live();
    freeze_when(&world, "the file is merged", || world.read("a") == merged);
    world.stop(Signal::KILL);
    drop(applying);
    world.start();
    world.cavvy(["apply", turn.session()]).turn().succeeded();
    assert_eq!((world.read("a"), world.shell("ls z | wc -l")), (merged, "1000\n".into()));
}
