//! The search for what to hide, which follows a large tree by its events.

use std::time::SystemTime;

use cavvy_files::{Error, Files, Globs, Limits, SearchingSession};

use crate::fixture::Fixture;

const MANY: &str = "mkdir many; (cd many; seq 1001 | sed 's/$/.c/' | xargs touch)";
const KEY: &str = "echo -----BEGIN PRIVATE KEY-----";

fn credentials(files: &Files, fixture: &Fixture, show: &[String]) -> Result<Vec<String>, Error> {
    let author = SearchingSession { session: "s".into(), since: SystemTime::now() };
    let found = files.find_credentials(&fixture.work, Globs::new(show).unwrap(), &author)?;
    Ok(found.0.into_keys().map(|path| path.to_str().unwrap().into()).collect())
}

fn fresh(limits: Limits) -> (tempfile::TempDir, Files) {
    let store = tempfile::tempdir().unwrap();
    let files = Files::open(store.path(), Vec::new(), limits).unwrap();
    (store, files)
}

#[test]
fn a_search_that_follows_events_finds_what_a_new_one_does() {
    let fixture = Fixture::new(MANY);
    let globs = Globs::new(&["*.hid".into(), "b/c/".into()]).unwrap();
    let (mut random, mut most) = (fastrand::Rng::with_seed(15), 0);
    for _ in 0..120 {
        let mut folder = || {
            let depth = random.usize(1..4);
            (0..depth).map(|_| ["a", "b", "c"][random.usize(..3)]).collect::<Vec<_>>().join("/")
        };
        let (one, other) = (folder(), folder());
        let steps = [
            format!("mkdir -p {one}; echo TOKEN=x > {one}/.env; touch {one}/x.hid"),
            format!("mkdir -p {one}; {KEY} > {one}/deploy"),
            format!("mkdir -p {one}; echo plain > {one}/deploy"),
            format!("mv {one} {other}"),
            format!("mv {one} ../out; mkdir {one}; rm -r ../out"),
            format!("rm -r {one}/b {other}/.env"),
            format!("rm -r {one}; {KEY} > {one}"),
        ];
        fixture
            .sh(&format!("exec 2>/dev/null; set +e; {}; true", steps[random.usize(..steps.len())]));
        let look = |files: &Files| {
            let hidden = files.find_secrets(&fixture.work, globs.clone()).unwrap().paths;
            (credentials(files, &fixture, &[]).unwrap(), hidden)
        };
        let (_store, files) = fresh(Limits::default());
        let expected = look(&files);
        assert_eq!(look(&fixture.files), expected);
        most = most.max(expected.0.len());
    }
    assert!(most > 5, "{most}");
}

#[test]
fn a_thousand_files_are_read_for_keys_under_any_name_and_all_with_a_telling_one() {
    for (others, expected) in [(999, &["deep/deploy", "deep/my_key"][..]), (1000, &["deep/my_key"])]
    {
        let script = format!(
            "seq {others} | xargs touch; mkdir deep; {KEY} | tee deep/deploy > deep/my_key"
        );
        let fixture = Fixture::new(&script);
        assert_eq!(credentials(&fixture.files, &fixture, &[]).unwrap(), expected);
    }
}

#[test]
fn too_many_files_or_secrets_are_refused_until_their_folder_is_shown() {
    let fixture = Fixture::new("mkdir keys; for n in $(seq 4096); do echo x > keys/$n.key; done");
    assert_eq!(credentials(&fixture.files, &fixture, &[]).unwrap().len(), 4096);
    fixture.sh("echo x > top.key");
    let (_store, small) = fresh(Limits { max_files: 400, ..Limits::default() });
    for files in [&fixture.files, &small] {
        assert!(credentials(files, &fixture, &[]).unwrap_err().to_string().contains("--show"));
        assert_eq!(credentials(files, &fixture, &["keys/".into()]).unwrap(), ["top.key"]);
    }
}

#[test]
fn threads_that_share_a_wide_tree_miss_nothing() {
    let fixture = Fixture::new(
        "for n in $(seq 100 199); do mkdir -p $n/in; (cd $n; seq 20 | xargs touch); echo TOKEN=x > $n/in/.env; done
        echo TOKEN=x > .env; git init -q; git add -f .env 100/in/.env",
    );
    let expected = |last| (101..=last).map(|n| format!("{n}/in/.env")).collect::<Vec<_>>();
    assert_eq!(credentials(&fixture.files, &fixture, &[]).unwrap(), expected(199));
    fixture.sh("mv 199 200; cp -r 101 199");
    assert_eq!(credentials(&fixture.files, &fixture, &[]).unwrap(), expected(200));
}

#[test]
fn a_file_deep_in_a_private_folder_can_be_shown_whatever_its_path_holds() {
    for folder in ["bob", "bob's", "a,b"] {
        let fixture = Fixture::new(&format!(
            "mkdir -p \"{folder}/.ssh/sub\"; cd \"{folder}/.ssh\"; {KEY} | tee other > sub/key"
        ));
        let shown = cavvy_files::patterns::escape(&format!("/{folder}/.ssh/sub/key"));
        let hidden = credentials(&fixture.files, &fixture, &[shown]).unwrap();
        assert_eq!(hidden, [format!("{folder}/.ssh/other")]);
    }
}
