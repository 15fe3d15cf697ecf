//! Seeded turns that are undone, redone, and undone in pieces.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use cavvy_files::{Extent, Force};
use fastrand::Rng;

use crate::fixture::{Fixture, Mode};
use crate::scene::{after, small_store, steps};

const LARGE_BYTES: usize = 1500;

fn name(random: &mut Rng, root: &Path) -> PathBuf {
    let names = std::iter::repeat_with(|| ["a", "a.b", "\n"][random.usize(..3)]);
    let names: Vec<_> = names.take(4).collect();
    root.join(names[..random.usize(1..4)].join("/"))
}

pub fn operate(random: &mut Rng, root: &Path) -> io::Result<()> {
    let (one, other) = (name(random, root), name(random, root));
    match random.u8(..17) {
        0 => fs::create_dir_all(one),
        1 => {
            let modes = if one.is_dir() { [0o700, 0o755, 0o555] } else { [0o600, 0o755, 0o444] };
            fs::set_permissions(one, Permissions::from_mode(modes[random.usize(..3)]))
        }
        2 => symlink(format!("/nonexistent/{}", random.u8(..3)), one),
        3..=6 => fs::rename(one, other),
        7 => fs::remove_file(one),
        8 => fs::remove_dir_all(one),
        9 => fs::hard_link(one, other),
        10 => fs::write(one, [random.u8(..2); LARGE_BYTES]),
        11 => fs::File::options().append(true).open(one)?.write_all(b"more\n"),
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
    let (first, mut run) = (fixture.tree(), fixture.begin(Mode::Turn).await);
    for _ in 0..random.usize(1..80) {
        run.operate(&mut random).await;
    }
    let outcome = run.finish().await;
    if !outcome.has_changes() {
        return assert_eq!(fixture.tree(), first);
    }
    let outcome = fixture.keep(1, outcome).await;
    let net = |turns| fixture.files.net("s", turns, Extent::All, vec![fixture.work.clone()]);
    assert_eq!(net(&[1]).await.unwrap(), outcome.files);

    fixture.undo_and_redo(first.clone()).await;
    assert_eq!(net(&[1, 2]).await.unwrap(), []);
    for polls in [random.usize(..4), random.usize(..4), usize::MAX] {
        let restored =
            fixture.run(fixture.plan(1).await, 4, Force::No, after(polls)).await.unwrap();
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
