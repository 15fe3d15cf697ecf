//! The limits of the service `Chunks`, and of its client.

use std::sync::Arc;
use std::time::Duration;

use cavvy_proto::v1::chunks_client::ChunksClient;
use cavvy_proto::v1::{ChunkBatch, ChunkNames};
use cavvy_snapshot::{Bytes, Error, Name, RemoteStore, Store, name_all, serve};
use tokio::time::sleep;
use tonic::{Code, Status};

/// Keeps no chunk, gives the empty one for any name, and takes this long over each answer.
struct Slow(Duration);

impl Store for Slow {
    async fn missing(&self, names: &[Name]) -> Result<Vec<Name>, Error> {
        sleep(self.0).await;
        Ok(names.into())
    }

    async fn put(&self, chunks: Vec<Bytes>) -> Result<(), Error> {
        sleep(self.0).await;
        name_all(chunks).map(drop)
    }

    async fn get(&self, _: Name) -> Result<Bytes, Error> {
        sleep(self.0).await;
        Ok(Bytes::new())
    }
}

fn code<T>(answer: Result<T, Status>) -> Code {
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

#[tokio::test(start_paused = true)]
async fn a_call_may_have_4096_chunks_of_512_kib_and_4_mib_in_all() {
    let mut client = ChunksClient::new(serve(Arc::new(Slow(Duration::ZERO))));
    for (past, invalid, too_long) in
        [(0, Code::Ok, Code::Ok), (1, Code::InvalidArgument, Code::OutOfRange)]
    {
        let names = ChunkNames { names: vec![vec![0; 32]; 4096 + past] };
        assert_eq!(code(client.missing(names.clone()).await), invalid);
        assert_eq!(code(client.get(names).await), invalid);
        // The tag and the length of each of eight chunks take 4 bytes.
        let mut full = vec![vec![0; (512 << 10) - 4]; 8];
        full[0].extend(vec![0; past]);
        for (chunks, expected) in [
            (vec![Vec::new(); 4096 + past], invalid),
            (vec![vec![0; (512 << 10) + past]], invalid),
            (full, too_long),
        ] {
            assert_eq!(code(client.put(ChunkBatch { chunks }).await), expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_splits_what_one_call_cannot_hold() {
    let remote = RemoteStore::new(ChunksClient::new(serve(Arc::new(Slow(Duration::ZERO)))));
    assert_eq!(remote.missing(&vec![Name::of(b""); 4097]).await.unwrap().len(), 4097);
    remote.put(vec![Bytes::new(); 4097]).await.unwrap();
    remote.put(vec![vec![0; 512 << 10].into(); 9]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_answer_may_take_5_minutes() {
    for (pause, is_late) in [(299_999, false), (300_001, true)] {
        let store = Arc::new(Slow(Duration::from_millis(pause)));
        let (remote, name) = (RemoteStore::new(ChunksClient::new(serve(store))), Name::of(b""));
        for error in [
            remote.missing(&[name]).await.err(),
            remote.put(vec![Bytes::new()]).await.err(),
            remote.get(name).await.err(),
        ] {
            let is_unreachable = error.map(|error| matches!(error, Error::Unreachable(_)));
            assert_eq!(is_unreachable, is_late.then_some(true));
        }
    }
}
