//! Seeded sequences of file operations, against an independent scan.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cavvy_files::{Limits, Scope};
use fastrand::Rng;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::fixture::{Fixture, Mode, Run, snapshot};

/// Few names, so that operations collide.
pub fn path(random: &mut Rng, root: &Path) -> PathBuf {
    (0..random.usize(1..4))
        .fold(root.to_owned(), |path, _| path.join(["a", "b", "c c"][random.usize(..3)]))
}

/// Links point at nothing, and into no folder that exists, so no operation gets through one.
pub fn operate(random: &mut Rng, root: &Path) -> io::Result<()> {
    let (one, other) = (path(random, root), path(random, root));
    let text = format!("{}\n", random.u8(..4));
    let away = root.with_file_name(format!("away{}", random.u8(..2)));
    match random.u8(..17) {
        0..=3 => fs::create_dir_all(one.parent().unwrap()).and_then(|()| fs::write(one, text)),
        4 => File::options().append(true).open(one)?.write_all(text.as_bytes()),
        5 => fs::remove_file(one),
        6 => fs::remove_dir_all(one),
        7 | 8 => fs::rename(one, other),
        9 => fs::hard_link(one, other),
        10 => symlink(format!("/nonexistent/{text}"), one),
        11 => fs::set_permissions(one, Permissions::from_mode([0o700, 0o755][random.usize(..2)])),
        12 => {
            let file = File::options().write(true).open(one)?;
            let time = file.metadata()?.modified()?;
            file.write_all_at(&text.as_bytes()[..1], 0)?;
            file.set_modified(time)
        }
        13 => {
            fs::write(root.join("saving"), text).and_then(|()| fs::rename(root.join("saving"), one))
        }
        14 => Ok(renameat_with(CWD, &one, CWD, &other, RenameFlags::EXCHANGE)?),
        15 => fs::rename(one, away),
        _ => fs::rename(away, one),
    }
}

async fn check(mode: Mode, seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut limits = Limits { scan_interval: Duration::from_millis(2), ..Limits::default() };
    match seed % 6 {
        0 => limits.max_events = 3,
        1 => limits.max_watches = 3,
        _ => {}
    }
    let fixture = Fixture::with(limits, "");
    for _ in 0..3 {
        (0..25).for_each(|_| _ = operate(&mut random, &fixture.work));
        let before = snapshot(&fixture.work);
        let mut run = fixture.begin(mode).await;
        let (mut live, mut second) = (Vec::new(), None);
        for step in 0..random.usize(1..80) {
            run.operate(&mut random).await;
            if step == 30 {
                let recording = fixture.recording(mode, &fixture.work, Scope::Default);
                let other = Run::of(recording, &fixture.work).await;
                if let Some(agent) = &run.agent {
                    agent.recorders.lock().unwrap().extend(other.recording.recorder());
                }
                second = Some((snapshot(&fixture.work), other));
            }
            if random.u8(..12) == 0 {
                let wait = Duration::from_millis(random.u64(..6));
                let update = tokio::time::timeout(wait, run.recording.next()).await;
                live.extend(update.ok().map(Result::unwrap));
            }
        }
        let (recovery_point, outcome) = (run.recovery_point.clone(), run.finish().await);
        fixture.verify_live(&before, &live, &outcome).await;
        if let Some((before, other)) = second {
            fixture.verify(&before, &[], &other.finish().await).await;
        }
        if mode == Mode::Turn {
            fixture.verify(&before, &live, &outcome).await;
            let mut recovered = fixture.files.recover(&recovery_point).await.unwrap();
            recovered.late = outcome.late;
            fixture.verify(&before, &live, &recovered).await;
        }
    }
}

async fn check_seeds(mode: Mode) {
    let seeds = std::env::var("CAVVY_TEST_SEEDS").map_or(90, |count| count.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        check(mode, seed).await;
    }
}

#[tokio::test]
async fn random_turns_are_exact() {
    check_seeds(Mode::Turn).await;
}

#[tokio::test]
async fn random_changes_are_watched_exactly() {
    check_seeds(Mode::Watch).await;
}
