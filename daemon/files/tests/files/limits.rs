//! The tracker's limits, each at its value and one past it.

use std::fs;
use std::time::{Duration, SystemTime};

use cavvy_files::{Error, FolderOwner, Globs, Limits, ListedKind, Listing, Scope, Selection};

use crate::fixture::{Fixture, Mode, lines, skipped};
use crate::git::COMMIT;

/// How many folders are skipped, if each has an ignore file of its size that names it.
async fn ignored(sizes: &[usize]) -> usize {
    let fixture = Fixture::new("");
    for (number, size) in sizes.iter().enumerate() {
        let folder = fixture.work.join(number.to_string());
        fs::create_dir_all(folder.join("out")).unwrap();
        fs::write(folder.join(".gitignore"), format!("out\n{}", "#".repeat(size - 4))).unwrap();
    }
    let [turn, watch] =
        [fixture.record(Mode::Turn, "").await, fixture.record(Mode::Watch, "").await];
    assert_eq!(turn.skipped, watch.skipped);
    skipped(&turn).len()
}

#[tokio::test]
async fn an_ignore_file_may_have_256_kib_and_all_8_mib() {
    for past in [0, 1] {
        assert_eq!(ignored(&[(256 << 10) + past]).await, 1 - past);
        let sizes = [vec![256 << 10; 31], vec![128 << 10, (128 << 10) + past]].concat();
        assert_eq!(ignored(&sizes).await, 33 - past);
    }
}

#[tokio::test]
async fn a_file_400_folders_down_is_watched() {
    let (deepest, beyond) = ("x/".repeat(400), "x/".repeat(401));
    let script = format!("mkdir -p {beyond}; touch {deepest}f {beyond}f");
    let outcome = Fixture::new("").watch(&script).await;
    let depths: Vec<_> = outcome.files.iter().map(|it| it.path.iter().count() - 1).collect();
    assert_eq!(depths, [400]);
}

#[tokio::test]
async fn a_file_is_packed_if_it_is_no_larger_than_the_limit_and_else_kept_whole() {
    let limits = Limits { file_bytes: 3, ..Limits::default() };
    let fixture = Fixture::with(limits, "printf 123 > a; printf 1234 > b");
    let _outcome = fixture.checked(Mode::Turn, ": > a; : > b").await;
    let copies = fixture.stored("copies").into_iter().map(|path| fs::read(path).unwrap());
    assert_eq!(copies.collect::<Vec<_>>(), [b"1234"]);
}

#[tokio::test]
async fn contents_are_taken_from_up_to_64_packs() {
    for (packs, copied) in [(64, 0), (65, 2)] {
        let fixture = Fixture::new(&format!(
            "git init -q; echo a > a; {COMMIT}; git repack -qad; cd .git/objects/pack
             for kind in idx pack; do mv pack-*.$kind 1.$kind; done"
        ));
        let folder = fixture.work.join(".git/objects/pack");
        for (number, kind) in (2..=packs).flat_map(|number| [(number, "idx"), (number, "pack")]) {
            let name = |number: usize| folder.join(format!("{number}.{kind}"));
            fs::hard_link(name(1), name(number)).unwrap();
        }
        fixture.watch("").await;
        assert_eq!(fixture.pack_bytes(), copied);
    }
}

#[tokio::test]
async fn an_unused_record_is_kept_for_14_days() {
    let (fortnight, hour) = (Duration::from_secs(14 * 86_400), Duration::from_secs(3600));
    for (age, is_kept) in [(fortnight - hour, true), (fortnight, false)] {
        let mut fixture = Fixture::new("echo a > a");
        let run = fixture.begin(Mode::Turn).await;
        run.sh("rm a").await;
        fixture.crash(&run, Limits::default()).await;
        for log in fixture.stored("logs") {
            fs::File::open(log).unwrap().set_modified(SystemTime::now() - age).unwrap();
        }
        fixture.files.collect().await.unwrap();
        assert_eq!(fixture.files.recover(&run.recovery_point).await.is_ok(), is_kept);
    }
}

#[test]
fn a_folder_is_searched_for_secrets_if_its_path_has_up_to_3000_bytes() {
    let above = format!("{}/", "x".repeat(199)).repeat(14);
    let [at, past] = [200, 201].map(|size| format!("{above}{}", "y".repeat(size)));
    let fixture = Fixture::new(&format!("mkdir -p {at} {past}; touch {at}/a.key {past}/a.key"));
    let found =
        fixture.files.find_secrets(&fixture.work, Globs::new(&["*.key".into()]).unwrap()).unwrap();
    assert_eq!(
        (found.paths, found.closed),
        (vec![format!("{at}/a.key").into()], vec![past.as_str().into()])
    );
    // What could be another name of a secret there stays out of an upload.
    fixture.sh(&format!("touch {at}/plain {past}/plain"));
    assert_eq!(uploaded(&fixture), [format!("{at}/plain")]);
}

/// The files that an upload would take, with `*.key` hidden.
fn uploaded(fixture: &Fixture) -> Vec<String> {
    let selection = Selection {
        origin: FolderOwner::User,
        hide: Globs::new(&["*.key".into()]).unwrap(),
        show: Globs::default(),
        excludes: Vec::new(),
        always: Default::default(),
        allows: |_| true,
        max_items: 100,
    };
    let items = Listing::read(&fixture.work, &selection).unwrap().items;
    let files = items.into_iter().filter(|item| matches!(item.found, ListedKind::File { .. }));
    files.map(|item| String::from_utf8(item.path).unwrap()).collect()
}

#[test]
fn an_upload_knows_what_git_tracks_if_its_configuration_has_up_to_1_mib() {
    for (size, count) in [(1 << 20, 1), ((1 << 20) + 1, 0)] {
        let fixture = Fixture::new(&format!(
            "git init -q; echo a > a; {COMMIT}; echo a > .git/info/exclude; truncate -s {size} .git/config"
        ));
        assert_eq!(uploaded(&fixture).len(), count);
    }
}

#[tokio::test]
async fn contents_are_taken_from_a_folder_of_packs_with_up_to_4096_names() {
    for (names, copied) in [(4096, 0), (4097, 2)] {
        let fixture = Fixture::new(&format!(
            "git init -q; echo a > a; {COMMIT}; git repack -qad; cd .git/objects/pack
             seq $(({names} - $(ls | wc -l))) | xargs touch"
        ));
        fixture.watch("").await;
        assert_eq!(fixture.pack_bytes(), copied);
    }
}

#[tokio::test]
async fn contents_are_taken_from_git_if_its_configuration_has_up_to_1_mib() {
    for (size, copied) in [(1 << 20, 0), ((1 << 20) + 1, 2)] {
        let fixture = Fixture::new(&format!(
            "git init -q; echo a > a; {COMMIT}; printf '#' >> .git/config; truncate -s {size} .git/config"
        ));
        fixture.watch("").await;
        assert_eq!(fixture.pack_bytes(), copied);
    }
}

#[tokio::test]
async fn files_are_copied_once_their_repository_has_passed_a_limit() {
    let fixture = Fixture::new(&format!("git init -q; echo a > a; {COMMIT}"));
    fixture.watch("").await;
    fixture.sh("truncate -s 2M .git/config");
    fixture.checked(Mode::Watch, "rm a").await;
    assert_eq!(fixture.pack_bytes(), 2);
}

#[tokio::test]
#[ignore = "slow: `make test-slow` runs it"]
async fn a_watch_knows_a_clean_file_from_git_even_if_it_is_too_large_to_unpack() {
    let limits = Limits { file_bytes: 255 << 20, ..Limits::default() };
    let setup = format!("git init -q; truncate -s {} a b; {COMMIT}; git gc -q", (128 << 20) + 1);
    let fixture = Fixture::with(limits, &setup);
    let outcome = fixture.watch("touch a; printf x 1<> b").await;
    assert_eq!(lines(&outcome), ["M b (too_large)"]);
}

#[tokio::test]
async fn a_repository_past_the_limit_is_refused_once_a_tenth_of_it_has_been_copied() {
    let limits = Limits { max_files: 80, progress_interval: Duration::ZERO, ..Limits::default() };
    let setup = format!(
        "git init -q; mkdir a b; for n in $(seq 10 49); do echo $n > a/$n; done; {COMMIT}
         for n in $(seq 50 99); do echo $n > b/$n; done"
    );
    let fixture = Fixture::with(limits, &setup);
    let refused =
        fixture.recording(Mode::Watch, &fixture.work, Scope::Default).finish().await.err();
    assert!(matches!(refused, Some(Error::TooManyFiles { .. })), "{refused:?}");
    assert_eq!(fixture.pack_bytes(), 5 * 3);
}
