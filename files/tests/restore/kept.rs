//! Kept turns: their sum, their loss, and their hold on the store.

use std::time::Duration;

use cavvy_files::{Diff, Error, Extent, Force, Limits, Outcome};

use crate::fixture::{Fixture, line};
use crate::scene::steps;

#[tokio::test]
async fn turns_add_up_to_net_changes() {
    let mut fixture = Fixture::new("echo 1 > a; echo 2 > b; echo 3 > c");
    fixture.kept_turn(1, "echo x >> a; mv b m; echo t > t; rm c").await;
    fixture.kept_turn(2, "").await;
    fixture.kept_turn(3, "echo y >> a; mv m z; rm t; echo 3 > d").await;
    fixture.reopen(Limits::default());
    let net = fixture.files.net("s", &[1, 2, 3], Extent::All).await.unwrap();
    assert_eq!(net.iter().map(line).collect::<Vec<_>>(), ["M a", "R c -> d", "R b -> z"]);
    assert!(matches!(&net[0].diff, Diff::Text(text) if text.ends_with(" 1\n+x\n+y\n")));
    assert_eq!(fixture.files.net("s", &[2], Extent::All).await.unwrap(), []);
}

#[tokio::test]
async fn missing_damaged_and_forgotten_turns_are_not_kept() {
    let fixture = Fixture::new("");
    for turn in 1..=3 {
        fixture.kept_turn(turn, "echo more >> a").await;
    }
    fixture.files.keep("other", 1, &Outcome::default()).await.unwrap();
    fixture.sh("cd ../store/turns/s; : > 2.turn; printf X | dd of=3.turn bs=1 seek=3 conv=notrunc");
    for lost in 2..=4 {
        let net = fixture.files.net("s", &[1, lost], Extent::All).await;
        assert!(matches!(net, Err(Error::NotKept { turn, .. }) if turn == lost));
    }
    for _ in 0..2 {
        fixture.files.forget("s").await.unwrap();
    }
    assert!(matches!(fixture.files.net("s", &[1], Extent::All).await, Err(Error::NotKept { .. })));
    for session in ["", "..", "../turns"] {
        assert!(fixture.files.forget(session).await.is_err());
    }
    assert_eq!(fixture.files.net("other", &[1], Extent::All).await.unwrap(), []);
}

#[tokio::test]
async fn kept_contents_outlast_expiry_until_they_are_forgotten() {
    let mut fixture = Fixture::new("echo old > a");
    fixture.kept_turn(1, "echo new > a").await;
    fixture.reopen(Limits { keep: Duration::ZERO, ..Limits::default() });
    fixture.files.collect().await.unwrap();
    fixture.plan(1).await.run(Force::No, || false).await.unwrap();
    fixture.sh("grep old a");
    fixture.files.forget("s").await.unwrap();
    fixture.files.collect().await.unwrap();
    assert_eq!(fixture.pack_bytes(), 0);
}

#[tokio::test]
async fn the_oldest_turns_lose_their_contents_first() {
    let mut fixture = Fixture::new("for n in 1 2 3; do printf %010000d $n > $n; done");
    for turn in 1..=3 {
        fixture.kept_turn(turn, &format!("rm {turn}")).await;
        fixture.sh(&format!("touch -d @{turn} ../store/turns/s/{turn}.turn"));
    }
    fixture.reopen(Limits { store_bytes: 32_000, keep: Duration::ZERO, ..Limits::default() });
    fixture.files.collect().await.unwrap();
    for (turn, step) in [(1, "Created? 1"), (2, "Created 2"), (3, "Created 3")] {
        assert_eq!(steps(&fixture.plan(turn).await), [step]);
    }
}
