//! Seeded turns that are undone, redone, and undone in pieces.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use cavvy_files::{Extent, Force, Restored};
use fastrand::Rng;

use crate::fixture::{Fixture, finish};
use crate::scene::{after, small_store, steps};

const LARGE_BYTES: usize = 1500;

fn name(random: &mut Rng, root: &Path) -> PathBuf {
    let names = std::iter::repeat_with(|| ["a", "a.b", "\n"][random.usize(..3)]);
    let names: Vec<_> = names.take(4).collect();
    root.join(names[..random.usize(1..4)].join("/"))
}

/// Large files are only moved or given other modes, since nothing else about them can be undone.
fn holds_large(path: &Path) -> bool {
    match fs::read_dir(path) {
        Ok(mut entries) => entries.any(|entry| holds_large(&entry.unwrap().path())),
        Err(_) => path.metadata().is_ok_and(|status| status.len() == LARGE_BYTES as u64),
    }
}

fn operate(random: &mut Rng, root: &Path) -> io::Result<()> {
    let (one, other) = (name(random, root), name(random, root));
    match random.u8(..14) {
        0 => fs::create_dir_all(one),
        1 => {
            let modes = if one.is_dir() { [0o700, 0o755, 0o555] } else { [0o600, 0o755, 0o444] };
            fs::set_permissions(one, Permissions::from_mode(modes[random.usize(..3)]))
        }
        2 => symlink(format!("/nonexistent/{}", random.u8(..3)), one),
        3..=6 if !holds_large(&other) => fs::rename(one, other),
        _ if holds_large(&one) => Ok(()),
        7 => fs::remove_file(one),
        8 => fs::remove_dir_all(one),
        9 => fs::hard_link(one, other),
        _ => {
            fs::create_dir_all(one.parent().unwrap())?;
            fs::write(one, "line\n".repeat(random.usize(..4)))
        }
    }
}

async fn check(seed: u64) {
    let (mut random, fixture) = (Rng::with_seed(seed), Fixture::with(small_store(), "mkdir a"));
    for path in ["a/a", "a.b", "a/\n"].iter().take(random.usize(..4)) {
        fs::write(fixture.work.join(path), [random.u8(..2); LARGE_BYTES]).unwrap();
    }
    (0..30).for_each(|_| _ = operate(&mut random, &fixture.work));
    let (first, recording) = (fixture.tree(), fixture.begin().await);
    (0..random.usize(1..80)).for_each(|_| _ = operate(&mut random, &fixture.work));
    let (second, outcome) = (fixture.tree(), finish(recording).await);
    fixture.files.keep("s", 1, &outcome).await.unwrap();
    assert_eq!(fixture.files.net("s", &[1], Extent::All).await.unwrap(), outcome.files);

    for (turn, tree) in [(1, &first), (2, &second)] {
        assert_eq!(fixture.undo(turn, Force::No).await.unwrap(), Restored::default());
        assert_eq!(&fixture.tree(), tree, "undoing turn {turn}");
    }
    assert_eq!(fixture.files.net("s", &[1, 2], Extent::All).await.unwrap(), []);
    for polls in [random.usize(..4), random.usize(..4), usize::MAX] {
        let restored = fixture.plan(1).await.run(Force::No, after(polls)).await.unwrap();
        assert!(restored.left.is_empty() && (restored.stopped || fixture.tree() == first));
    }
    assert_eq!((fixture.tree(), steps(&fixture.plan(1).await)), (first, Vec::new()));
    fixture.sh("chmod -R u+w .");
}

#[tokio::test]
async fn random_turns_are_undone_redone_and_resumed() {
    for seed in 0..std::env::var("CAVVY_TEST_SEEDS").map_or(80, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        check(seed).await;
    }
}
