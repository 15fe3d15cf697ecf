//! A stage's folder through restarts, collections, damage and removal.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use cavvy_files::{Error, Extent, Limits, Scope};

use super::Staged;
use crate::fixture::{keeping, lines};

#[tokio::test]
async fn diffs_and_bases_survive_a_restart_and_a_collection() {
    let mut staged = Staged::new("echo old > a; echo gone > b");
    let outcome = staged.turn("echo new > a; rm b").await;
    staged.person("echo mine > a");
    staged.fixture.reopen(Limits { keep: Duration::ZERO, ..Limits::default() });
    staged.fixture.files.collect().await.unwrap();
    assert_eq!(staged.fixture.pack_bytes(), 0);
    let pending = staged.stage().pending(Extent::All).await.unwrap();
    assert_eq!(staged.pending().await, ["M a", "D b"]);
    assert!(pending.iter().zip(&outcome.files).all(|(a, b)| a.diff == b.diff));
    assert_eq!(staged.conflicts().await, ["a"]);
}

#[tokio::test]
async fn a_turn_that_was_cut_short_is_recovered() {
    let mut staged = Staged::new("echo a > a; echo b > b; echo out > .gitignore");
    staged.turn("echo 1 > a; echo 1 > made").await;
    let run = staged.start(Scope::Default).await;
    run.sh("echo 2 > b; rm made .gitignore; mkdir out; touch out/f").await;
    let recovery_point = run.recovery_point;
    run.agent.unwrap().stop().await;
    drop(run.recording);
    staged.fixture.reopen(Limits::default());
    staged.person("echo half > ../stage/upper/.cavvy-draft-0123456789abcdef01234567");
    let outcome = staged.fixture.files.recover(&recovery_point).await.unwrap();
    assert_eq!(lines(&outcome), ["D .gitignore", "M b", "D made"]);
    staged.person("printf 'half a record' >> ../stage/journal");
    assert_eq!(staged.pending().await, ["D .gitignore", "M a", "M b", "A out/f"]);
    staged.stage().clear().await.unwrap();
    assert!(matches!(
        staged.fixture.files.recover(&recovery_point).await,
        Err(Error::BaselineLost)
    ));
}

#[tokio::test]
async fn a_lost_journal_overwrites_nothing() {
    let staged = Staged::new("echo a > a; echo b > b");
    staged.turn("echo agent > a").await;
    staged.person("echo mine > a; : > ../stage/journal");
    assert_eq!(staged.conflicts().await, ["a"]);
}

#[tokio::test]
async fn clear_leaves_nothing() {
    let staged = Staged::new("chmod 750 .; echo a > a");
    assert!(staged.stage().is_empty(Extent::Ordinary).await.unwrap());
    assert!(!staged.dir.exists());
    assert_eq!(staged.stage().prepare().await.unwrap().upper.metadata().unwrap().mode(), 0o40750);
    let deep = "d/".repeat(600);
    let script = format!("mkdir -p {deep} shut/in; ln -s $PWD/a shut/l; chmod 0 shut/in shut");
    staged.turn(&script).await;
    assert!(!staged.stage().is_empty(Extent::Ordinary).await.unwrap());
    for _ in 0..2 {
        staged.stage().clear().await.unwrap();
        staged.person(r#"test "$(ls .. | xargs)" = "store work"; test "$(ls)" = a"#);
    }
}

#[tokio::test]
async fn another_format_is_refused() {
    let staged = Staged::new("");
    staged.stage().prepare().await.unwrap();
    fs::write(staged.dir.join("format"), "stage 2\n").unwrap();
    assert!(matches!(staged.stage().pending(Extent::All).await, Err(Error::Format { .. })));
    assert!(matches!(
        staged.stage().begin(keeping(Scope::Default)).next().await,
        Err(Error::Format { .. })
    ));
}
