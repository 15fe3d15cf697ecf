//! Bringing a stage to a real folder that others have changed too.

use std::sync::atomic::{AtomicUsize, Ordering};

use cavvy_files::{Error, Force, Limits, Scope};

use super::Staged;
use crate::fixture::{lines, snapshot};

#[tokio::test]
async fn a_persons_later_edit_is_a_conflict() {
    let staged = Staged::new("echo a > a; echo b > b; echo c > c");
    staged.turn("echo agent > a; echo agent > b; touch c; echo agent > new").await;
    staged.person("echo mine > a; echo mine > c; echo mine > new");
    staged.turn("echo again >> a").await;
    assert_eq!(staged.conflicts().await, ["a", "new"]);
    let before = snapshot(&staged.real);
    let refused = staged.apply_with(Force::No).await;
    assert!(matches!(refused, Err(Error::Conflict { .. })));
    assert_eq!(snapshot(&staged.real), before);
    staged.apply_with(Force::Yes).await.unwrap();
    staged.person(r#"test "$(cat a b c new | xargs)" = "agent again agent mine agent""#);
}

#[tokio::test]
async fn an_edit_before_the_first_look_is_a_conflict_unless_it_came_before_the_turn() {
    let staged = Staged::new("echo a > a; echo b > b; mkdir d; echo x > d/x");
    staged.turn("true").await;
    staged.person("echo mine > b");
    let run = staged.start(Scope::Default).await;
    staged.person("echo mine > a; echo mine > d/new");
    run.sh("echo agent > a; echo agent > b; rm -r d").await;
    run.finish().await;
    assert_eq!(staged.conflicts().await, ["a", "d/new"]);
}

#[tokio::test]
async fn a_file_added_in_a_deleted_folder_is_not_lost() {
    let staged = Staged::new("mkdir -p d/e o f; echo x > d/x; echo y > o/y; echo z > f/z");
    staged.turn("rm -r d o; mkdir o").await;
    staged.person("echo mine > d/e/new; echo mine > o/new");
    assert_eq!(staged.turn("true").await.files, []);
    staged.apply().await;
    staged.person(r#"test "$(find d o -type f | xargs)" = "d/e/new o/new""#);

    staged.stage().clear().await.unwrap();
    staged.turn("rm -r f; echo file > f").await;
    staged.person("echo mine > f/new");
    assert_eq!(staged.conflicts().await, ["f"]);
    staged.apply_with(Force::Yes).await.unwrap();
    staged.person("test -e f/new");
}

#[tokio::test]
async fn stages_share_a_workdir() {
    let mut staged = Staged::new("mkdir d; echo a > d/a; echo b > d/b");
    let dirs = ["one", "two", "three"].map(|name| staged.fixture.base.join(name));
    for (dir, name) in dirs.iter().zip(["a", "b", "a"]) {
        staged.dir = dir.clone();
        let script = format!("echo {} > d/{name}; mkdir -p new", dir.display());
        assert_eq!(lines(&staged.turn(&script).await), [format!("M d/{name}")]);
    }
    for dir in &dirs[..2] {
        staged.dir = dir.clone();
        staged.apply().await;
    }
    staged.dir = dirs[2].clone();
    assert_eq!(staged.conflicts().await, ["d/a"]);
    staged.person("grep -q one d/a; grep -q two d/b");
}

#[tokio::test]
async fn files_that_the_store_lacks_come_from_the_upper_layer() {
    let limits = Limits { file_bytes: 100, ..Limits::default() };
    let mut staged = Staged::with(limits, "seq 1000 > big; seq 2000 > same; seq 3000 > old");
    let outcome = staged.turn("echo more >> big; touch same; seq 500 > new; mv old moved").await;
    assert_eq!(lines(&outcome), ["M big (too_large)", "R old -> moved", "A new (too_large)"]);
    staged.checked_apply().await;
}

#[tokio::test]
async fn an_interrupted_apply_is_finished_by_another() {
    let staged = Staged::new("mkdir d; for n in 1 2 3 4; do echo $n > d/$n; done");
    staged.turn("mv d e; echo file > d").await;
    let (plan, polls) = (staged.plan().await, AtomicUsize::new(0));
    let stop = move || polls.fetch_add(1, Ordering::Relaxed) >= 3;
    assert!(staged.run(plan, Force::No, stop).await.unwrap().stopped);
    staged.apply().await;
    staged.person(r#"test "$(cat d e/* | xargs)" = "file 1 2 3 4""#);
}
