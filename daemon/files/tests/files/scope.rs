//! Which folders have their files listed, and which are only counted.

use cavvy_files::{Error, Files, Limits, Scope};

use crate::fixture::{Fixture, MODES, Mode, counts, lines, names, skipped};

const PROJECT: &str = "git init -q; printf 'build/\\n.env\\nout*\\n!outline\\n' > .gitignore; echo private > .git/info/exclude
    mkdir -p build src/gen gen node_modules env cache outline output private
    echo /gen > src/.gitignore; touch env/pyvenv.cfg cache/CACHEDIR.TAG";
const EVERYWHERE: &str = "for d in .git build src/gen gen node_modules env cache outline output private; do echo $d > $d/f; done";

#[tokio::test]
async fn ignored_folders_are_only_counted_and_ignored_files_are_not() {
    for mode in MODES {
        let outcome = Fixture::new(PROJECT)
            .record(
                mode,
                &format!("{EVERYWHERE}; echo x > .env; mkdir src/build; echo y > src/build/f"),
            )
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
        let counted = skipped(&outcome).into_iter().map(|folder| format!("{folder} +1 ~0 -0"));
        assert_eq!(counts(&outcome), counted.filter(|_| mode == Mode::Turn).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn the_widest_scope_enters_everything() {
    for mode in MODES {
        let fixture = Fixture::new(PROJECT);
        let run = fixture.start(mode, Scope::All).await;
        run.sh(EVERYWHERE).await;
        let outcome = run.finish().await;
        assert_eq!((outcome.files.len(), outcome.skipped), (10, vec![]));
    }
}

#[tokio::test]
async fn the_rules_are_those_of_the_turns_start() {
    for mode in MODES {
        let fixture = Fixture::new("mkdir old src lib; echo old > .gitignore; echo 0 > old/kept");
        let script = "echo src > .gitignore; touch lib/CACHEDIR.TAG; sleep 0.03; for d in old src lib; do echo $d >> $d/f; done";
        let outcome = fixture.record(mode, script).await;
        assert_eq!(lines(&outcome), ["M .gitignore", "A lib/CACHEDIR.TAG", "A lib/f", "A src/f"]);
        assert_eq!(skipped(&outcome), ["old"]);
        let outcome = fixture.record(mode, script).await;
        assert_eq!(
            (skipped(&outcome), lines(&outcome)),
            (vec!["lib", "src"], vec!["M old/f".to_owned()])
        );
        fixture.sh("rm lib/CACHEDIR.TAG; git init -q");
        assert_eq!(skipped(&fixture.record(mode, "").await), [".git", "src"]);
        fixture.sh("echo old > .git/info/exclude");
        assert_eq!(skipped(&fixture.record(mode, "").await), [".git", "old", "src"]);
    }
}

#[tokio::test]
async fn overlapping_recordings_each_keep_their_rules() {
    let fixture = Fixture::new("mkdir a b; echo 1 > a/kept; echo 2 > b/kept; echo a > .gitignore");
    let first = fixture.begin(Mode::Watch).await;
    fixture.sh("echo b > .gitignore");
    let second = fixture.begin(Mode::Watch).await;
    fixture.sh("echo 3 > a/f; echo 4 > b/f");
    let (first, second) = (first.finish().await, second.finish().await);
    assert_eq!(
        (skipped(&first), lines(&first).join(", ")),
        (vec!["a"], "M .gitignore, A b/f".to_owned())
    );
    assert_eq!((skipped(&second), lines(&second).join(", ")), (vec!["b"], "A a/f".to_owned()));
}

#[tokio::test]
async fn rules_reach_from_a_repository_above_but_not_into_one_below() {
    for mode in MODES {
        let fixture = Fixture::new(
            "git init -q ..; printf 'build\\n/work/gen\\n' > ../.gitignore; mkdir -p build gen inner/build; git init -q inner",
        );
        assert_eq!(skipped(&fixture.record(mode, "").await), ["build", "gen", "inner/.git"]);
        fixture.sh("echo '*' > ../.gitignore");
        assert_eq!(skipped(&fixture.record(mode, "").await), ["inner/.git"]);
    }
}

#[tokio::test]
async fn hidden_paths_stay_hidden_under_any_name() {
    let mut fixture =
        Fixture::new("mkdir -p d/state; echo 1 > d/state/key; echo 2 > d/token; echo 3 > d/plain");
    let hidden = ["d/state", "d/token", "later"].map(|path| fixture.work.join(path));
    fixture.store = fixture.work.join("store");
    fixture.files = Files::open(&fixture.store, hidden.to_vec(), Limits::default()).unwrap();
    let run = fixture.start(Mode::Watch, Scope::All).await;
    let turn = fixture.start(Mode::Turn, Scope::All).await;
    fixture.sh("echo 4 >> d/state/key; echo 5 > later; ln d/token copy; mv d e");
    assert_eq!(names(&turn.finish().await.outside), ["d/plain", "e/plain"]);
    let outcome = run.finish().await;
    assert_eq!(
        (lines(&outcome), outcome.skipped),
        (vec!["R d/plain -> e/plain".to_owned()], vec![])
    );
    for mode in MODES {
        let refused = fixture.recording(mode, &fixture.store, Scope::All).next().await;
        assert!(matches!(refused, Err(Error::Hidden { .. })), "{refused:?}");
    }
}

#[tokio::test]
async fn a_file_that_git_tracks_is_listed_in_any_folder() {
    let fixture = Fixture::new(
        "git init -q; echo out > .gitignore; mkdir out node_modules
         echo 1 | tee out/a out/b node_modules/a node_modules/b; git add -f */a",
    );
    let outcome = fixture.turn("rm .git/index; echo 2 | tee */a */b").await;
    assert_eq!(lines(&outcome), ["M node_modules/a", "M out/a"]);
    assert_eq!(counts(&outcome), [".git +0 ~0 -1", "node_modules +0 ~1 -0", "out +0 ~1 -0"]);
}
