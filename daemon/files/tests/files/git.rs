//! For a watch, a repository's blobs stand in for copies, but only where they are the file's own bytes.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::fixture::{Fixture, Mode, lines, snapshot};

/// The pause keeps the files older than the index, which is when git itself trusts their status.
pub const COMMIT: &str =
    "sleep 0.02; git add -A; git -c user.name=t -c user.email=t@example.com commit -qm next";
const FILES: &str = "mkdir d; for n in 1 2 3 4 5 6; do seq $n 900 > d/$n; done";

#[tokio::test]
async fn clean_files_are_not_copied_until_they_change() {
    for (init, tidy) in [
        ("", "true"),
        ("", "git repack -qadf"),
        (
            "",
            "git -c repack.useDeltaBaseOffset=false repack -qadf; git update-index --index-version 4",
        ),
        ("--object-format=sha256", "git repack -qadf"),
        ("", "echo '* text=auto' > .git/info/attributes"),
        ("", "git repack -qadf; git config core.autocrlf input"),
    ] {
        let fixture = Fixture::new(&format!(
            "git init -q {init}; {FILES}; {COMMIT}; {tidy}; echo dirty > d/6"
        ));
        fixture.watch("").await;
        assert_eq!(fixture.pack_bytes(), 6, "{init} {tidy}");
        let outcome = fixture
            .checked(
                Mode::Watch,
                "echo x >> d/1; rm d/2; mv d/3 d/m; touch d/4; chmod +x d/5; echo y >> d/6",
            )
            .await;
        assert_eq!(
            lines(&outcome),
            ["M d/1", "D d/2", "M d/5", "M d/6", "R d/3 -> d/m"],
            "{init} {tidy}"
        );
    }
}

#[tokio::test]
async fn converted_files_keep_their_own_bytes() {
    let setup = r"git init -q; git config filter.rot.clean 'tr a-z n-za-m'; mkdir d
        printf '*.rot filter=rot\n*.txt text\n' > d/.gitattributes; echo secret > d/a.rot; printf 'a\r\nb\n' > d/mixed.txt
        git config --global core.autocrlf input; printf 'a\r\nb\r\n' > dos";
    let fixture = Fixture::new(&format!("{setup}; {COMMIT}"));
    assert_eq!(
        lines(&fixture.checked(Mode::Watch, "rm d/a.rot d/mixed.txt dos").await),
        ["D d/a.rot", "D d/mixed.txt", "D dos"]
    );
}

#[tokio::test]
async fn a_forged_or_outside_blob_is_never_used() {
    let setup = format!("git init -q; echo aaaa > a; echo bbbb > b; {COMMIT}");
    let object = |name: &str| format!(".git/objects/$(git rev-parse HEAD:{name} | sed 's|..|&/|')");
    let (a, b) = (object("a"), object("b"));
    for tamper in [
        format!("cp -f {b} {a}"),
        format!("f={a}; mv $f ../blob; ln -s $PWD/../blob $f"),
        format!("f={a}; rm -f $f; mkfifo $f"),
    ] {
        let outcome = Fixture::new(&format!("{setup}; {tamper}")).watch("echo x >> a").await;
        assert_eq!(lines(&outcome), ["M a (unreadable)"]);
    }
    for elsewhere in [
        "mv .git/objects ../objects; ln -s ../../objects .git/objects",
        "mv .git ../git; echo 'gitdir: ../git' > .git",
        "echo $PWD/../objects > .git/objects/info/alternates",
    ] {
        let fixture = Fixture::new(&format!("{setup}; {elsewhere}"));
        fixture.watch("").await;
        assert!(fixture.pack_bytes() >= 10, "{elsewhere}");
        assert_eq!(lines(&fixture.checked(Mode::Watch, "echo x >> a").await), ["M a"]);
    }
}

#[tokio::test]
async fn files_are_copied_once_their_repository_is_gone() {
    let fixture = Fixture::new(&format!("git init -q; {FILES}; {COMMIT}"));
    fixture.watch("").await;
    fixture.sh("rm -rf .git");
    assert_eq!(lines(&fixture.checked(Mode::Watch, "rm d/1").await), ["D d/1"]);
}

#[tokio::test]
async fn a_damaged_repository_never_gives_wrong_contents() {
    let mut fixture = Fixture::new(&format!(
        "git init -q; {FILES}; {COMMIT}; git repack -qadf; git update-index --index-version 4"
    ));
    let packs = fs::read_dir(fixture.work.join(".git/objects/pack"))
        .unwrap()
        .map(|file| file.unwrap().path());
    let targets: Vec<_> = packs.chain([fixture.work.join(".git/index")]).collect();
    let (before, mut random) = (snapshot(&fixture.work), fastrand::Rng::with_seed(2));
    let mut restored = 0;
    for _ in 0..60 {
        let target = &targets[random.usize(..targets.len())];
        let sound = fs::read(target).unwrap();
        let mut damaged = sound.clone();
        (0..random.usize(1..9)).for_each(|_| damaged[random.usize(..sound.len())] = random.u8(..));
        damaged.truncate(random.usize(..sound.len() * 4));
        fs::set_permissions(target, fs::Permissions::from_mode(0o644)).unwrap();
        fs::write(target, damaged).unwrap();
        fixture.reopen(Default::default());
        // Moving their folder away and back leaves the files as clean as they were.
        let outcome = fixture.watch("mv d ..").await;
        fs::rename(fixture.base.join("d"), fixture.work.join("d")).unwrap();
        assert_eq!(outcome.files.len(), 6);
        for change in outcome.files {
            if let Some(bytes) = fixture.files.contents(&change.before.unwrap()).await.unwrap() {
                assert_eq!(bytes, before[&change.path].1);
                restored += 1;
            }
        }
        fs::write(target, sound).unwrap();
    }
    assert!((1..360).contains(&restored), "{restored}");
}

#[tokio::test]
async fn a_turn_keeps_its_files_without_the_repository() {
    let fixture = Fixture::new(&format!("git init -q; {FILES}; {COMMIT}"));
    let outcome = fixture.checked(Mode::Turn, "rm -rf .git/objects; rm d/1; echo x > d/2").await;
    assert_eq!(lines(&outcome), ["D d/1", "M d/2"]);
}
