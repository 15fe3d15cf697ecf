//! Seeded sequences of file operations on an overlay, against independent scans of it.

use std::time::Duration;

use cavvy_files::{Extent, Limits, Outcome, Scope, Update};
use fastrand::Rng;

use super::{Staged, folders};
use crate::fixture::snapshot;
use crate::random::{operate, path};

async fn check_turn(staged: &mut Staged, random: &mut Rng) {
    let (before, mut live) = (staged.merged().await, Vec::new());
    let mut run = staged.start(Scope::Default).await;
    for _ in 0..random.usize(1..60) {
        run.operate(random).await;
        if random.u8(..30) == 0 {
            // Only `mv` moves a lower folder, by copying it.
            let (from, to) = (path(random, ".".as_ref()), path(random, ".".as_ref()));
            run.sh(&format!("mv -T {from:?} {to:?} || :")).await;
        }
        if random.u8(..12) == 0 {
            let wait = Duration::from_millis(random.u64(..6));
            let update = tokio::time::timeout(wait, run.recording.next()).await;
            live.extend(update.ok().map(Result::unwrap));
        }
    }
    let outcome = if random.u8(..5) == 0 {
        run.agent.unwrap().stop().await;
        drop(run.recording);
        let recovered = staged.fixture.files.recover(&run.recovery_point).await.unwrap();
        live = recovered.files.iter().cloned().map(Update::Change).collect();
        recovered
    } else {
        run.finish().await
    };
    staged.mount().await;
    staged.fixture.verify(&before.0, &live, &outcome).await;
    let modes = folders(&staged.fixture.work);
    assert_eq!(outcome.has_changes(), before != (snapshot(&staged.fixture.work), modes.clone()));

    let files = staged.stage().pending(Extent::All).await.unwrap();
    let replay: Vec<_> = files.iter().cloned().map(Update::Change).collect();
    let mut pending = Outcome::default();
    pending.files = files;
    staged.fixture.verify(&snapshot(&staged.real), &replay, &pending).await;
    let is_same = pending.files.is_empty() && modes == folders(&staged.real);
    assert_eq!(staged.stage().is_empty(Extent::Ordinary).await.unwrap(), is_same);
    staged.unmount().await;
}

async fn check(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut limits = Limits { scan_interval: Duration::from_millis(2), ..Limits::default() };
    match seed % 6 {
        0 => limits.max_events = 3,
        1 => limits.max_watches = 3,
        2 => limits.max_watchers = 0,
        _ => {}
    }
    let mut staged = Staged::with(limits, "");
    (0..40).for_each(|_| _ = operate(&mut random, &staged.real));
    let real = (snapshot(&staged.real), folders(&staged.real));
    for _ in 0..3 {
        check_turn(&mut staged, &mut random).await;
        assert_eq!((snapshot(&staged.real), folders(&staged.real)), real);
    }
    staged.checked_apply().await;
}

#[tokio::test]
async fn random_staged_turns_are_exact_and_apply() {
    let seeds = std::env::var("CAVVY_TEST_SEEDS").map_or(30, |count| count.parse().unwrap());
    for seed in 0..seeds {
        println!("seed {seed}");
        check(seed).await;
    }
}
