//! A file is refused as the sender's fault and leaves nothing, or it becomes a session whose
//! events keep the rules and whose export can be imported again.
//!
//! The input is tried as a file, and as records that are framed and sealed here, since no fuzzer
//! finds a digest. Each record is its field's number and its bytes, and `\n~` stands between two.

#![no_main]

use std::io::Cursor;
use std::sync::LazyLock;

use cavvy_proto::v1::event::Kind;
use cavvy_proto::v1::{AttachRequest, Follow, Reason};
use cavvyd::fuzzing::{Account, Backend, Sessions, sessions};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

const DIGEST: u8 = 6;
/// One record can stand for any number of events of omitted output.
const MAX_REPLAYED: u64 = 1000;

struct Daemon {
    runtime: Runtime,
    sessions: Sessions,
    state: TempDir,
    workdir: TempDir,
}

static DAEMON: LazyLock<Daemon> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let (state, workdir) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let sessions = runtime.block_on(sessions(state.path())).unwrap();
    Daemon { runtime, sessions, state, workdir }
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    DAEMON.runtime.block_on(async {
        let file = if input.starts_with(b"cavvy") { input.to_vec() } else { sealed(input) };
        if let Some(id) = import(file).await {
            replay(&id).await;
            let again = import(export(&id).await).await.expect("its own export is refused");
            for id in [id, again] {
                DAEMON.sessions.remove(&id, true).await.unwrap();
            }
        }
        let listed = DAEMON.sessions.list_sessions(&Account::owner(), Default::default()).await;
        assert!(listed.unwrap().sessions.is_empty());
        let left = std::fs::read_dir(DAEMON.state.path().join("conversations"));
        assert_eq!(left.into_iter().flatten().count(), 0);
    });
});

fn sealed(mut input: &[u8]) -> Vec<u8> {
    let mut file = b"cavvy-export\n\x01\0\0\0".to_vec();
    while let Some((field, rest)) = input.split_first() {
        let end = rest.windows(2).position(|pair| pair == b"\n~").unwrap_or(rest.len());
        file.extend(record(field & 7, &rest[..end]));
        input = rest.get(end + 2..).unwrap_or_default();
    }
    let digest = record(DIGEST, blake3::hash(&file).as_bytes());
    [file, digest].concat()
}

fn record(field: u8, bytes: &[u8]) -> Vec<u8> {
    let mut entry = Vec::new();
    prost::encoding::bytes::encode(field.max(1).into(), &bytes.to_vec(), &mut entry);
    [&(entry.len() as u32).to_le_bytes()[..], &entry].concat()
}

async fn import(file: Vec<u8>) -> Option<String> {
    let workdir = DAEMON.workdir.path().display().to_string();
    match DAEMON.sessions.import(workdir, Account::owner().id, None, Cursor::new(file)).await {
        Ok(session) => Some(session.id),
        Err(refusal) => {
            assert_ne!(refusal.reason, Reason::StorageFailed, "{refusal}");
            None
        }
    }
}

async fn replay(id: &str) {
    let stored = AttachRequest { follow: Follow::None.into(), ..Default::default() };
    let mut events = DAEMON.sessions.cursor(id, &stored).await.unwrap();
    let (mut turn, mut is_open) = (1, false);
    for seq in 1..MAX_REPLAYED {
        let Some(event) = events.next().await.unwrap() else { return assert!(!is_open) };
        assert_eq!((event.seq, event.turn), (seq, turn));
        is_open = !matches!(event.kind, Some(Kind::Done(_)));
        turn += u32::from(!is_open);
    }
}

async fn export(id: &str) -> Vec<u8> {
    let (mut pieces, mut file) = (DAEMON.sessions.export(id).await.unwrap(), Vec::new());
    while let Some(piece) = pieces.recv().await {
        file.extend(piece.unwrap());
    }
    file
}
