//! Which folders are entered.

use cavvy_files::{Error, Files, Limits, Scope};

use crate::fixture::{Fixture, finish, lines, skipped};

const PROJECT: &str = "git init -q; printf 'build/\\n.env\\nout*\\n!outline\\n' > .gitignore; echo private > .git/info/exclude
    mkdir -p build src/gen gen node_modules env cache outline output private
    echo /gen > src/.gitignore; touch env/pyvenv.cfg cache/CACHEDIR.TAG";
const EVERYWHERE: &str = "for d in .git build src/gen gen node_modules env cache outline output private; do echo $d > $d/f; done";

#[tokio::test]
async fn ignored_folders_are_skipped_and_ignored_files_are_not() {
    let outcome = Fixture::new(PROJECT)
        .turn(&format!("{EVERYWHERE}; echo x > .env; mkdir src/build; echo y > src/build/f"))
        .await;
    assert_eq!(lines(&outcome), ["A .env", "A gen/f", "A outline/f"]);
    assert_eq!(
        skipped(&outcome),
        [
            ".git",
            "build",
            "cache",
            "env",
            "node_modules",
            "output",
            "private",
            "src/build",
            "src/gen"
        ]
    );
}

#[tokio::test]
async fn the_widest_scope_enters_everything() {
    let fixture = Fixture::new(PROJECT);
    let (recording, ..) = fixture.start(Scope::All).await;
    fixture.sh(EVERYWHERE);
    let outcome = finish(recording).await;
    assert_eq!((outcome.files.len(), outcome.skipped), (10, vec![]));
}

#[tokio::test]
async fn the_rules_are_those_of_the_turns_start() {
    let fixture = Fixture::new("mkdir old src lib; echo old > .gitignore; echo 0 > old/kept");
    let script = "echo src > .gitignore; touch lib/CACHEDIR.TAG; sleep 0.03; for d in old src lib; do echo $d >> $d/f; done";
    let outcome = fixture.turn(script).await;
    assert_eq!(lines(&outcome), ["M .gitignore", "A lib/CACHEDIR.TAG", "A lib/f", "A src/f"]);
    assert_eq!(skipped(&outcome), ["old"]);
    let outcome = fixture.turn(script).await;
    assert_eq!(
        (skipped(&outcome), lines(&outcome)),
        (vec!["lib", "src"], vec!["M old/f".to_owned()])
    );
    fixture.sh("rm lib/CACHEDIR.TAG; git init -q");
    assert_eq!(skipped(&fixture.turn("").await), [".git", "src"]);
    fixture.sh("echo old > .git/info/exclude");
    assert_eq!(skipped(&fixture.turn("").await), [".git", "old", "src"]);
}

#[tokio::test]
async fn overlapping_recordings_each_keep_their_rules() {
    let fixture = Fixture::new("mkdir a b; echo 1 > a/kept; echo 2 > b/kept; echo a > .gitignore");
    let first = fixture.begin().await;
    fixture.sh("echo b > .gitignore");
    let second = fixture.begin().await;
    fixture.sh("echo 3 > a/f; echo 4 > b/f");
    let (first, second) = (finish(first).await, finish(second).await);
    assert_eq!(
        (skipped(&first), lines(&first).join(", ")),
        (vec!["a"], "M .gitignore, A b/f".to_owned())
    );
    assert_eq!((skipped(&second), lines(&second).join(", ")), (vec!["b"], "A a/f".to_owned()));
}

#[tokio::test]
async fn rules_reach_from_a_repository_above_but_not_into_one_below() {
    let fixture = Fixture::new(
        "git init -q ..; printf 'build\\n/work/gen\\n' > ../.gitignore; mkdir -p build gen inner/build; git init -q inner",
    );
    assert_eq!(skipped(&fixture.turn("").await), ["build", "gen", "inner/.git"]);
    fixture.sh("echo '*' > ../.gitignore");
    assert_eq!(skipped(&fixture.turn("").await), ["inner/.git"]);
}

#[tokio::test]
async fn hidden_paths_stay_hidden_under_any_name() {
    let mut fixture =
        Fixture::new("mkdir -p d/state; echo 1 > d/state/key; echo 2 > d/token; echo 3 > d/plain");
    let hidden = ["d/state", "d/token", "later"].map(|path| fixture.work.join(path));
    fixture.files =
        Files::open(&fixture.work.join("store"), hidden.to_vec(), Limits::default()).unwrap();
    let (recording, ..) = fixture.start(Scope::All).await;
    fixture.sh("echo 4 >> d/state/key; echo 5 > later; ln d/token copy; mv d e");
    let outcome = finish(recording).await;
    assert_eq!(
        (lines(&outcome), outcome.skipped),
        (vec!["R d/plain -> e/plain".to_owned()], vec![])
    );
    let refused = fixture.files.begin(&fixture.work.join("store"), Scope::All).next().await;
    assert!(matches!(refused, Err(Error::Hidden { .. })), "{refused:?}");
}
