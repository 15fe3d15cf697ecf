//! Diffs, as the real `git apply` takes them.

use std::fs;

use cavvy_files::{Diff, Omitted, Outcome};

use crate::fixture::{Fixture, MODES, Snapshot, changes, lines, snapshot};

/// Applies all the diffs to the copy in `../copy`, which must then equal the workdir in all that git records.
pub fn apply(fixture: &Fixture, outcome: &Outcome) {
    let text =
        |diff: &Diff| if let Diff::Text(text) = diff { text.clone() } else { panic!("{diff:?}") };
    let patch: String = outcome.files.iter().map(|change| text(&change.diff)).collect();
    fs::write(fixture.base.join("patch"), &patch).unwrap();
    fixture.sh("cd ../copy; git apply --allow-empty --whitespace=nowarn ../patch || { cat ../patch >&2; false; }");
    let for_git = |tree: Snapshot| {
        tree.into_iter()
            .map(|(path, (mode, bytes))| (path, mode & 0o170100, bytes))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        for_git(snapshot(&fixture.base.join("copy"))),
        for_git(snapshot(&fixture.work)),
        "{patch}"
    );
}

async fn check(setup: &str, script: &str) {
    for mode in MODES {
        let fixture = Fixture::new(&format!("{setup}; cp -a . ../copy; sleep 0.02"));
        let outcome = fixture.checked(mode, script).await;
        assert!(!outcome.files.is_empty());
        apply(&fixture, &outcome);
    }
}

#[tokio::test]
async fn line_ends_survive() {
    check(
        r"printf 'a\r\nb\r\n' > crlf; printf 'a\rb\n' > cr",
        r"printf 'a\r\nc\r\nd\n' > crlf; printf 'a\rc\n' > cr",
    )
    .await;
    check(
        "printf a > 1; echo a > 2; printf 'a\\nb' > 3",
        "echo a > 1; printf a > 2; printf 'c\\nb' > 3; printf d > 4",
    )
    .await;
}

#[tokio::test]
async fn every_kind_of_change_applies() {
    check(
        "touch gone filled; echo x > emptied",
        "touch new; rm gone; echo x > filled; : > emptied",
    )
    .await;
    check("echo 1 > a; echo 2 > b; echo 3 > c", "chmod +x a b; echo 4 >> b; chmod 600 c").await;
    check("seq 50 > a; echo x > b", "mv a c; echo 51 >> c; mv b d; chmod +x d").await;
    check(
        "ln -s x a; ln -s y b; echo f > c; ln -s z d; ln -s w e",
        "ln -sfn v a; rm b c e; echo g > b; ln -s u c; mv d m; ln -s t n",
    )
    .await;
    check("echo 1 > a; mkdir b; echo 2 > b/c", "rm -r a b; mkdir a; echo 3 > a/d; echo 4 > b")
        .await;
}

#[tokio::test]
async fn odd_names_apply() {
    let each = r#"for n in 'a b' ' c ' 'd"e' 'f\g' é "$(printf 'h\ni')" "$(printf 'j\377\tk')" 'x b/y'; do"#;
    let setup = format!("mkdir 'x b'; {each} printf '%s\\n' \"$n\" | od > \"$n\"; done");
    for action in [
        "echo more >> \"$n\"",
        "mv \"$n\" \"$n 2\"",
        "chmod +x \"$n\"",
        "rm \"$n\"",
        "touch \"$n.new\"",
    ] {
        check(&setup, &format!("{each} {action}; done")).await;
    }
}

#[tokio::test]
async fn random_edits_of_text_apply() {
    let mut random = fastrand::Rng::with_seed(1);
    let fixture = Fixture::new("");
    let line = |random: &mut fastrand::Rng| {
        ["a\n", "b\n", "\n", "c\r\n", "-- d\n", "e"][random.usize(..6)]
    };
    let mut texts: Vec<Vec<_>> =
        (0..300).map(|size| (0..size / 3).map(|_| line(&mut random)).collect()).collect();
    let write = |folder: &std::path::Path, texts: &[Vec<&str>]| {
        texts.iter().enumerate().for_each(|(name, text)| {
            fs::write(folder.join(name.to_string()), text.concat()).unwrap()
        });
    };
    write(&fixture.work, &texts);
    fixture.sh("cp -a . ../copy; mkdir ../edited");
    for text in &mut texts {
        for _ in 0..random.usize(1..6) {
            let at = random.usize(..=text.len());
            let new: Vec<_> = (0..random.usize(..3)).map(|_| line(&mut random)).collect();
            text.splice(at..text.len().min(at + random.usize(..3)), new);
        }
    }
    write(&fixture.base.join("edited"), &texts);
    apply(&fixture, &fixture.turn("cp ../edited/* .").await);
}

#[tokio::test]
async fn a_missing_diff_has_its_reason() {
    let fixture = Fixture::new("seq 100000 > long; seq 900000 > huge");
    let script = r"printf 'a\0' > nul; printf '\351' > latin; seq 50000 > wide; echo x >> long; echo x >> huge";
    let expected = [
        "M huge (too_large)",
        "A latin (binary)",
        "M long",
        "A nul (binary)",
        "A wide (too_large)",
    ];
    assert_eq!(lines(&fixture.turn(script).await), expected);
}

#[tokio::test]
async fn an_outcomes_diffs_are_capped() {
    let outcome = Fixture::new("")
        .turn("printf '%0250000d' 0 > ../f; for n in $(seq 140); do cp ../f $n; done")
        .await;
    let size = |diff: &Diff| if let Diff::Text(text) = diff { text.len() } else { 0 };
    let total: usize =
        outcome.files.iter().chain(changes(&outcome.late)).map(|change| size(&change.diff)).sum();
    assert!((31 << 20..=32 << 20).contains(&total), "{total}");
    assert_eq!(
        (outcome.files.len(), &outcome.files[139].diff),
        (140, &Diff::Omitted(Omitted::Limit))
    );
}

#[tokio::test]
async fn a_side_may_have_4_mib_and_a_diff_256_kib() {
    let fixture = Fixture::new(
        "yes $(seq -s x 300) | head -c 4194304 > at; cp at past; echo >> past; sleep 0.02",
    );
    let script = "for f in at past; do printf y | dd of=$f conv=notrunc status=none; done; \
                  yes | head -c 170000 > small; yes | head -c 176000 > wide";
    let outcome = fixture.turn(script).await;
    let is_omitted = |diff: &Diff| matches!(diff, Diff::Omitted(Omitted::TooLarge));
    let omitted: Vec<_> = outcome.files.iter().map(|change| is_omitted(&change.diff)).collect();
    assert_eq!(omitted, [false, true, false, true]);
}
