//! What a staged turn reports.

use cavvy_files::{Extent, Files, Force, Limits, Outcome, Scope};

use super::Staged;
use crate::fixture::{Fixture, codes, counts, line, lines, names, skipped};

const TREE: &str = "mkdir -p d/e; echo a > a; echo b > b; echo x > d/x; echo y > d/e/y; ln -s a l";

#[tokio::test]
async fn a_staged_turn_reports_what_a_direct_one_does() {
    let told = |outcome: &Outcome| {
        let diffs: Vec<_> = outcome.files.iter().map(|change| change.diff.clone()).collect();
        (lines(outcome), diffs, outcome.has_changes())
    };
    for script in [
        "touch a d/e/y; echo b > b; : >> d/x",
        "rm -r a d",
        "rm -r d; mkdir d; echo x > d/x; echo z > d/z",
        "mv d moved; mv a c",
        "mv a c; mv c e; echo more >> e",
        "echo new > new; mv new a",
        "rm -r a d; mkdir a; echo in > a/in; echo file > d",
        "chmod 755 a; chmod 700 d; ln -sfn b l",
        "ln a h; echo more >> h",
        "mkdir -p empty/inner; rm d/e/y",
        "rm a; mkfifo p; mv p a; rm a",
    ] {
        let direct = Fixture::new(TREE).turn(script).await;
        let mut staged = Staged::new(TREE);
        assert_eq!(told(&staged.checked_turn(script).await), told(&direct), "{script}");
        staged.checked_apply().await;
    }
}

/// The move can come before the folder's copy is watched, and the edit hides it from the hashes.
#[tokio::test]
async fn an_edited_move_into_an_untouched_folder_is_exact_in_either_form() {
    let mut staged = Staged::new(TREE);
    let told = lines(&staged.checked_turn("mv a c; mv c d/c; echo more >> d/c").await);
    assert!(told == ["R a -> d/c"] || told == ["D a", "A d/c"], "{told:?}");
    staged.checked_apply().await;
}

#[tokio::test]
async fn a_later_turn_starts_from_the_earlier_one() {
    let mut staged = Staged::new(TREE);
    staged.checked_turn("mkdir n; echo n > n/n; echo 2 > a; rm -r d").await;
    let script = "rm -r n; echo a > a; mkdir -p d/e; echo x > d/x; echo y > d/e/y";
    assert_eq!(lines(&staged.checked_turn(script).await), ["M a", "A d/e/y", "A d/x", "D n/n"]);
    assert!(staged.stage().is_empty(Extent::Ordinary).await.unwrap());
}

#[tokio::test]
async fn changes_arrive_live_and_a_persons_do_not() {
    let staged = Staged::new(TREE);
    let mut run = staged.start(Scope::Default).await;
    staged.person("echo mine > b; echo mine > d/new");
    for (script, told) in
        [("echo 2 > d/e/y", "M d/e/y"), ("rm d/x", "D d/x"), ("mv a c", "R a -> c")]
    {
        run.sh(script).await;
        assert_eq!(line(&run.next_change().await), told);
    }
    let all = ["R a -> c", "M d/e/y", "D d/x"];
    assert_eq!(staged.pending().await, all);
    assert_eq!(lines(&run.finish().await), all);
}

#[tokio::test]
async fn an_overflow_is_told_and_loses_nothing() {
    let mut staged = Staged::with(Limits { max_events: 1, ..Limits::default() }, TREE);
    let outcome = staged.checked_turn("for n in $(seq 50); do echo $n > f$n; done").await;
    assert_eq!((codes(&outcome.late), outcome.files.len()), (vec!["rescan"], 50));
}

#[tokio::test]
async fn the_lower_tree_is_not_scanned() {
    let limits = Limits { max_files: 5, ..Limits::default() };
    let staged = Staged::with(limits, "for n in $(seq 50); do echo $n > f$n; done");
    assert_eq!(lines(&staged.turn("echo x > f1").await), ["M f1"]);
    assert_eq!(staged.fixture.pack_bytes(), 4);
}

#[tokio::test]
async fn ignored_folders_are_counted_and_applied_and_generated_ones_only_on_request() {
    let staged = Staged::new(
        "mkdir -p .git/info sub/out env gone/node_modules; echo out > sub/.gitignore
         echo local > .git/info/exclude; touch env/pyvenv.cfg gone/f gone/node_modules/m",
    );
    let outcome = staged
        .turn(
            "rm -r sub/.gitignore gone; echo late > .gitignore; mkdir local late
             touch .git/hook sub/out/f env/f local/f late/f; echo link > sub/.git",
        )
        .await;
    let told = ["A .gitignore", "D gone/f", "A late/f", "A sub/.git", "D sub/.gitignore"];
    assert_eq!(lines(&outcome), told);
    let counted = [
        ".git +1 ~0 -0",
        "env +1 ~0 -0",
        "gone/node_modules +0 ~0 -1",
        "local +1 ~0 -0",
        "sub/out +1 ~0 -0",
    ];
    assert_eq!(counts(&outcome), counted);
    assert_eq!(skipped(&outcome), [".git", "env", "local", "sub/out"]);
    assert_eq!(
        names(staged.plan().await.withheld()),
        [".git", "env", "gone/node_modules", "sub/.git"]
    );
    staged.apply().await;
    staged.person(
        "for f in .git/hook sub/.git env/f gone/f; do test ! -e $f; done
         ls late/f sub/out/f local/f gone/node_modules/m",
    );
    let all = staged.stage().plan_apply(Extent::All).await.unwrap();
    staged.run(all, Force::No, || false).await.unwrap();
    staged.person("test -e env/f; test ! -e gone; test -e .git/hook");
}

#[tokio::test]
async fn what_a_later_turn_changes_in_the_repository_is_not_applied_unseen() {
    let staged = Staged::new("mkdir .git");
    let run = staged.start(Scope::All).await;
    run.sh("echo 1 > .git/config; mkdir out; echo 2 > out/f; echo out > .gitignore").await;
    assert_eq!(lines(&run.finish().await), ["A .git/config", "A .gitignore", "A out/f"]);
    let outcome = staged.turn("echo unseen > .git/config; touch .git/hook; rm -r out").await;
    assert_eq!((lines(&outcome), skipped(&outcome)), (vec![], vec![".git"]));
    assert_eq!(staged.pending().await, ["A .git/config", "A .git/hook", "A .gitignore"]);
    assert_eq!(names(staged.plan().await.withheld()), [".git"]);
    staged.apply().await;
    staged.person("test ! -e .git/config; test ! -e .git/hook; test ! -e out; ls .gitignore");
}

#[tokio::test]
async fn hidden_paths_are_neither_reported_nor_applied() {
    let mut staged = Staged::new("mkdir -p d/state; echo secret > d/state/key; echo x > d/x");
    let (store, hidden) = (staged.fixture.base.join("store"), vec![staged.real.join("d/state")]);
    staged.fixture.files = Files::open(&store, hidden, Limits::default()).unwrap();
    let outcome = staged.turn("echo forged > d/state/key").await;
    assert_eq!((lines(&outcome), skipped(&outcome)), (vec![], vec![]));
    assert_eq!(lines(&staged.turn("rm -r d").await), ["D d/x"]);
    staged.apply().await;
    staged.person("test $(cat d/state/key) = secret; test ! -e d/x");
}

#[tokio::test]
async fn a_folder_that_is_closed_is_told_of() {
    let staged = Staged::new(TREE);
    let outcome = staged.turn("chmod 0 d").await;
    assert_eq!((codes(&outcome.late), skipped(&outcome)), (vec!["unreadable"], vec!["d"]));
    assert_eq!(outcome.files, []);
}

#[tokio::test]
async fn a_generated_folder_has_its_base_when_a_later_turn_lists_it() {
    let mut staged = Staged::new("mkdir node_modules; echo m > node_modules/m");
    assert_eq!(staged.turn("touch node_modules/m").await.files, []);
    let run = staged.start(Scope::All).await;
    assert!(staged.stage().is_empty(Extent::Ordinary).await.unwrap());
    run.sh("rm -r node_modules").await;
    assert_eq!(lines(&run.finish().await), ["D node_modules/m"]);
    staged.checked_apply().await;
}

#[tokio::test]
async fn the_activity_counter_follows_the_overlay() {
    let staged = Staged::new(crate::fixture::ACTIVITY_SETUP);
    let run = staged.start(Scope::Default).await;
    run.check_activity().await;
}

#[tokio::test]
async fn a_file_400_folders_down_is_staged() {
    let (deepest, beyond) = ("x/".repeat(400), "x/".repeat(401));
    let script = format!("mkdir -p {beyond}; touch {deepest}f {beyond}f");
    let staged = Staged::new("");
    let run = staged.start(Scope::Default).await;
    run.sh(&script).await;
    let outcome = run.finish().await;
    let depths: Vec<_> = outcome.files.iter().map(|it| it.path.iter().count() - 1).collect();
    assert_eq!(depths, [400]);
}
