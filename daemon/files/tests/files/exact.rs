//! The net list equals the difference between the trees.

use cavvy_files::{Limits, Scope, UndoOptions};

use crate::agent::exchange;
use crate::fixture::{Fixture, MODES, Mode, Run, codes, finish, keeping, lines, names, skipped};

const TREE: &str =
    "echo one > a; echo two > b; mkdir -p d/e; echo three > d/c; echo four > d/e/f; ln -s a link
    mkdir ../outside; echo secret > ../outside/key; sleep 0.05";
const MAP: &str =
    "import mmap, sys; f = open('a', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[0:1] = b'X'";

/// Runs the script as a turn, and under a watch with inotify and without.
async fn check(script: &str, expected: &[&str]) {
    for (mode, max_watchers) in [(Mode::Turn, 2), (Mode::Watch, 2), (Mode::Watch, 0)] {
        let fixture = Fixture::with(Limits { max_watchers, ..Limits::default() }, TREE);
        assert_eq!(lines(&fixture.checked(mode, script).await), expected, "{mode:?}: {script}");
    }
}

#[tokio::test]
async fn content_mode_and_target_count() {
    check("echo new > n; echo more >> a; rm b", &["M a", "D b", "A n"]).await;
    check("chmod 600 a; chmod +x b; ln -sfn b link", &["M a", "M b", "M link"]).await;
    check("rm a link; ln -s b a; echo text > link", &["M a", "M link"]).await;
}

#[tokio::test]
async fn renames_are_told_as_renames() {
    check("mv a z", &["R a -> z"]).await;
    check("mv a d/z; echo more >> d/z", &["R a -> d/z"]).await;
    check("mv d x", &["R d/c -> x/c", "R d/e/f -> x/e/f"]).await;
    check("cp a z; rm a", &["R a -> z"]).await;
    check("mv a b", &["D a", "M b"]).await;
    check("rm a; echo unrelated > z", &["D a", "A z"]).await;
}

#[tokio::test]
async fn save_by_rename_is_one_modification() {
    check("echo new > a.tmp; mv a.tmp a; sed -i s/two/2/ b", &["M a", "M b"]).await;
    check("mv a a~; echo new > a; rm a~", &["M a"]).await;
}

#[tokio::test]
async fn files_and_folders_replace_each_other() {
    check(
        "rm a; mkdir a; echo in > a/x; rm -r d; echo out > d",
        &["D a", "A a/x", "A d", "D d/c", "D d/e/f"],
    )
    .await;
}

#[tokio::test]
async fn what_leaves_no_difference_is_not_listed() {
    check("echo x > t; sleep 0.03; rm t; echo one > a; touch b; chmod +x d/c; chmod -x d/c", &[])
        .await;
    check("mv d x; sleep 0.03; mv x d; cp a t; mv t a", &[]).await;
}

#[tokio::test]
async fn an_edit_with_its_size_and_time_put_back_is_found() {
    check("touch -r a ../time; echo ONE > a; touch -r ../time a", &["M a"]).await;
}

#[tokio::test]
async fn writes_through_a_mapping_are_found() {
    check(&format!("python3 -c \"{MAP}\""), &["M a"]).await;
}

#[tokio::test]
async fn a_mapping_that_is_still_open_is_followed_into_the_next_turns() {
    for file_bytes in [100, 1] {
        let fixture = Fixture::with(Limits { file_bytes, ..Limits::default() }, TREE);
        let mut run = fixture.begin(Mode::Turn).await;
        let agent = run.agent.take().unwrap();
        let script = format!("{MAP}\nwhile True: m[0:1] = input().encode(); print(flush=True)");
        let mut writer = agent.spawn(&format!("exec python3 -c \"{script}\"")).await;
        for (letter, expected) in [("Y", Some(b"one\n")), ("Z", Some(b"Yne\n")), ("Z", None)] {
            exchange(&mut writer, letter).await;
            let outcome = finish(run.recording).await;
            let mut kept = Vec::new();
            for change in &outcome.files {
                kept.push(
                    fixture.files.contents(change.before.as_ref().unwrap()).await.unwrap().unwrap(),
                );
            }
            assert_eq!(kept, Vec::from_iter(expected), "{file_bytes}");
            assert_eq!(names(&outcome.held), ["a"]);
            let keeping = UndoOptions { held: outcome.held, ..keeping(Scope::Default) };
            run = Run::of(fixture.files.begin(&fixture.work, keeping), &fixture.work).await;
        }
        agent.stop().await;
    }
}

#[tokio::test]
async fn every_name_of_a_hard_link_is_listed() {
    check("ln a d/h; echo more >> d/h", &["M a", "A d/h"]).await;
    check("ln a h; echo more >> h; rm h", &["M a"]).await;
    check("mkdir t; ln a t/h; echo more >> t/h; rm -r t", &["M a"]).await;
    let fixture = Fixture::new("echo one > a; ln a b; echo two > c; ln c ../outside; sleep 0.05");
    for mode in MODES {
        assert_eq!(lines(&fixture.checked(mode, "echo more >> b").await), ["M a", "M b"]);
    }
    assert_eq!(lines(&fixture.checked(Mode::Watch, "echo more >> ../outside").await), ["M c"]);
    assert_eq!(lines(&fixture.checked(Mode::Turn, "echo agent >> c").await), ["M c"]);
    fixture.sh(r#"test "$(xargs < ../outside)" = "two more""#);
}

#[tokio::test]
async fn deep_trees_are_followed_from_their_first_moment() {
    let deep = "x/".repeat(100);
    check(&format!("mkdir -p {deep}; echo leaf > {deep}f"), &[&format!("A {deep}f")]).await;
    check(
        "mv ../outside in; sleep 0.03; echo more >> in/key; mv d ../gone; echo x > ../gone/c",
        &["D d/c", "D d/e/f", "A in/key"],
    )
    .await;
}

#[tokio::test]
async fn a_tree_past_the_depth_limit_is_skipped_by_a_watch_and_listed_by_a_turn() {
    let script = format!("mkdir -p {0}; echo leaf > {0}f", "x/".repeat(450));
    let outcome = Fixture::new("").watch(&script).await;
    assert_eq!((skipped(&outcome), outcome.files.len()), (vec![["x"; 401].join("/").as_str()], 0));
    assert_eq!(lines(&Fixture::new("").turn(&script).await), [format!("A {}f", "x/".repeat(450))]);
}

#[tokio::test]
async fn any_name_will_do() {
    let script = r#"echo 1 > 'x y'; echo 2 > "$(printf 'x\ny')"; echo 3 > "$(printf 'x\377')""#;
    check(script, &["A x\ny", "A x y", "A x\u{fffd}"]).await;
}

#[tokio::test]
async fn changes_between_turns_belong_to_neither() {
    for mode in MODES {
        let fixture = Fixture::new(TREE);
        assert_eq!(lines(&fixture.checked(mode, "echo 1 >> a").await), ["M a"]);
        fixture.sh("echo 2 >> a; rm b; mkdir n; echo 3 > n/x; mv d moved");
        assert_eq!(
            lines(&fixture.checked(mode, "echo 4 >> n/x; echo 5 >> moved/e/f").await),
            ["M moved/e/f", "M n/x"]
        );
        fixture.sh("rm -r ../work; mkdir ../work; echo 6 > ../work/fresh");
        assert_eq!(lines(&fixture.checked(mode, "echo 7 >> fresh").await), ["M fresh"]);
    }
}

#[tokio::test]
async fn links_are_not_followed_and_special_files_not_opened() {
    check("ln -s ../outside out; ln -s ../outside/key key; echo x >> out/key", &["A key", "A out"])
        .await;
    check("rm -r d; ln -s ../outside d", &["A d", "D d/c", "D d/e/f"]).await;
    let socket = "python3 -c \"import socket; socket.socket(socket.AF_UNIX).bind('socket')\"";
    check(&format!("mkfifo pipe .gitignore; rm a; mkfifo a; {socket}"), &["D a"]).await;
    let fixture = Fixture::new(
        "mkdir -p .git/info .git/objects/pack; mkfifo .gitignore .git/index .git/config .git/info/exclude",
    );
    assert_eq!(lines(&fixture.turn("echo 1 > a").await), ["A a"]);
    assert_eq!(lines(&fixture.watch("echo 1 > b").await), ["A b"]);
}

#[tokio::test]
async fn huge_sparse_files_are_compared_by_their_data() {
    let fixture = Fixture::new("truncate -s 1T touched written");
    let script =
        "touch touched; echo x | dd of=written bs=1 seek=500G conv=notrunc; truncate -s 2T new";
    let outcome = fixture.turn(script).await;
    assert_eq!(lines(&outcome), ["A new (too_large)", "M written (too_large)"]);
    assert_eq!(names(&outcome.unrestorable), [""; 0]);
}

#[tokio::test]
async fn what_cannot_be_read_is_named_and_never_guessed() {
    for mode in MODES {
        let fixture =
            Fixture::new("mkdir shut open; echo 1 > shut/a; echo 2 > open/b; chmod 0 shut");
        let outcome =
            fixture.record(mode, "chmod 755 shut; chmod 0 open; umask 777; echo 3 > c").await;
        fixture.sh("chmod 755 open");
        if rustix::process::geteuid().is_root() {
            assert_eq!((lines(&outcome), skipped(&outcome)), (vec!["A c".to_owned()], vec![]));
        } else {
            assert_eq!(
                (lines(&outcome), skipped(&outcome)),
                (vec!["A c (unreadable)".to_owned()], vec!["open", "shut"])
            );
            assert_eq!(codes(&outcome.late), ["unreadable"]);
        }
        assert_eq!(
            lines(&fixture.record(mode, "echo 4 >> shut/a; echo 5 >> open/b").await),
            ["M open/b", "M shut/a"]
        );
    }
}

#[tokio::test]
async fn empty_folders_are_known() {
    for (script, is_change) in [
        ("rmdir d", true),
        ("chmod 700 d", true),
        ("mkdir new", true),
        ("rmdir d; mkdir d new; rmdir new", false),
    ] {
        let outcome = Fixture::new("mkdir d").turn(script).await;
        assert_eq!((outcome.has_changes(), outcome.files), (is_change, vec![]), "{script}");
    }
}

#[tokio::test]
async fn what_someone_else_changes_is_listed_apart() {
    let fixture = Fixture::new(TREE);
    let run = fixture.begin(Mode::Turn).await;
    run.sh("echo agent > a").await;
    fixture.sh("echo mine > b; rm d/c; echo mine > new");
    let outcome = run.finish().await;
    assert_eq!(lines(&outcome), ["M a"]);
    assert_eq!((names(&outcome.outside), outcome.contested), (vec!["b", "d/c", "new"], false));

    let run = fixture.begin(Mode::Turn).await;
    fixture.sh("echo mine >> a");
    run.sh("echo again >> a").await;
    let outcome = run.finish().await;
    assert_eq!(lines(&outcome), ["M a"]);
    assert_eq!((names(&outcome.outside), outcome.contested), (vec!["a"], true));
}
