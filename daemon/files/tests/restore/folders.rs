//! What an undo does in folders whose files are only counted.

use cavvy_files::{Force, Scope};

use crate::fixture::{Fixture, Mode, counts};
use crate::scene::small_store;
use crate::undo::round_trip;

#[tokio::test]
async fn an_ignored_folder_is_counted_and_comes_back_with_its_times() {
    let fixture = Fixture::with(
        small_store(),
        "echo data > .gitignore; mkdir -p data/d; echo 1 | tee data/a data/d/b; seq 9000 > data/big
         touch -d @1 data/a data/big",
    );
    let first = fixture.tree();
    let outcome =
        fixture.kept_turn(1, "echo 2 > data/a; rm -r data/d data/big; touch data/new").await;
    assert_eq!((counts(&outcome), outcome.files), (vec!["data +1 ~1 -2".into()], vec![]));
    fixture.undo_and_redo(first).await;
    fixture.undo(3, Force::No).await.unwrap();
    fixture.sh(r#"test "$(stat -c %Y data/a data/big | xargs)" = "1 1""#);
}

#[tokio::test]
async fn a_generated_folder_is_not_kept_and_only_its_move_is_undone() {
    let setup =
        "mkdir -p app/node_modules; echo 1 > app/node_modules/a; echo 2 > app/node_modules/b";
    let fixture = Fixture::new(setup);
    let outcome = fixture.kept_turn(1, "cd app/node_modules; echo 3 > a; rm b; touch c ../d").await;
    assert_eq!(counts(&outcome), ["app/node_modules +1 ~1 -1"]);
    assert_eq!((outcome.unrestorable, fixture.pack_bytes()), (vec![], 0));
    fixture.undo(1, Force::No).await.unwrap();
    fixture.sh("cd app/node_modules; grep 3 a; test ! -e b; test -e c; test ! -e ../d");
    for turn in ["mv app web", "mv app/node_modules modules"] {
        round_trip(setup, turn).await;
    }
}

#[tokio::test]
async fn the_repository_is_left_alone_unless_it_was_wrecked_or_all_is_tracked() {
    let setup = "mkdir .git; echo 1 | tee .git/HEAD a";
    for (scope, script, head) in [
        (Scope::Default, "echo 2 | tee .git/HEAD a", 2),
        (Scope::Default, "rm -r .git a", 1),
        (Scope::All, "echo 2 | tee .git/HEAD a", 1),
        (Scope::All, "rm -r .git a", 1),
    ] {
        let fixture = Fixture::new(setup);
        let run = fixture.start(Mode::Turn, scope).await;
        run.sh(script).await;
        fixture.keep(1, run.finish().await).await;
        fixture.undo(1, Force::No).await.unwrap();
        fixture.sh(&format!("grep 1 a; grep {head} .git/HEAD"));
    }
}
