//! The store on a real nats-server.

use std::process::Stdio;
use std::time::Duration;

use async_nats::jetstream::{self, Context};
use cavvy_snapshot::{Bytes, Error, MAX_CHUNK_BYTES, Name, Store, put_blob};
use futures_util::StreamExt;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

use super::ChunkStore;

const HOUR: Duration = Duration::from_secs(3600);

struct Nats {
    server: Child,
    address: String,
    context: Context,
    _folder: tempfile::TempDir,
}

impl Nats {
    async fn start() -> Nats {
        let folder = tempfile::tempdir().unwrap();
        let mut server = Command::new("nats-server")
            .env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin")
            .args(["--jetstream", "--addr", "127.0.0.1", "--port", "-1", "--store_dir"])
            .arg(folder.path())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .expect("nats-server is installed");
        let mut log = BufReader::new(server.stderr.take().unwrap()).lines();
        let address = loop {
            let line = log.next_line().await.unwrap().expect("nats-server starts");
            if let Some((_, address)) = line.split_once("client connections on ") {
                break address.to_owned();
            }
        };
        tokio::spawn(async move { while let Ok(Some(_)) = log.next_line().await {} });
        let context = jetstream::new(async_nats::connect(&address).await.unwrap());
        Nats { server, address, context, _folder: folder }
    }

    async fn store(&self) -> ChunkStore {
        let store = ChunkStore::open(self.context.clone(), 1).await.unwrap();
        ChunkStore { renew_after: Duration::ZERO, ..store }
    }

    async fn messages(&self, stream: &str) -> u64 {
        self.context.get_stream(stream).await.unwrap().cached_info().state.messages
    }
}

#[tokio::test]
async fn hubs_share_chunks_until_nats_is_gone() {
    let mut nats = Nats::start().await;
    let (one, other) = (nats.store().await, nats.store().await);
    let chunks = [Bytes::from(vec![7; MAX_CHUNK_BYTES]), Bytes::from("small")];
    let names = chunks.each_ref().map(|chunk| Name::of(chunk));
    assert_eq!(one.missing(&names).await.unwrap(), names);
    assert!(matches!(one.get(names[0]).await, Err(Error::NotFound(_))));
    for store in [&one, &other] {
        store.put(chunks.to_vec()).await.unwrap();
    }
    assert_eq!(nats.messages("cavvy_chunks").await, 2);
    assert_eq!(other.missing(&names).await.unwrap(), []);
    assert!(other.get(names[0]).await.unwrap() == chunks[0]);

    let subject = format!("cavvy.chunks.{:.1}.{}", names[1].to_string(), names[1]);
    nats.context.publish(subject, "other".into()).await.unwrap().await.unwrap();
    assert!(matches!(one.get(names[1]).await, Err(Error::Damaged(_))));
    assert_eq!(other.missing(&names).await.unwrap(), [names[1]]);

    nats.context.set_timeout(Duration::from_secs(2));
    let hasty = nats.store().await;
    nats.server.kill().await.unwrap();
    assert!(matches!(hasty.missing(&names).await, Err(Error::Unreachable(_))));
}

#[tokio::test]
async fn namespaces_share_nothing_and_are_swept_by_their_own_roots() {
    let nats = Nats::start().await;
    let store = nats.store().await;
    let [one, other] = ["one", "other"].map(|namespace| store.in_namespace(namespace));
    let root = put_blob(&one, &b"same"[..]).await.unwrap();
    for stranger in [&other, &store] {
        assert_eq!(stranger.missing(&[root]).await.unwrap(), [root]);
        assert!(matches!(stranger.get(root).await, Err(Error::NotFound(_))));
    }
    put_blob(&other, &b"same"[..]).await.unwrap();
    assert_eq!(store.sweep(vec![("one".into(), root)], Duration::ZERO).await.unwrap(), 3);
    assert_eq!([one.get(root).await.is_ok(), other.get(root).await.is_ok()], [true, false]);
}

#[tokio::test]
async fn a_sweep_takes_only_what_is_old_and_unreached() {
    let nats = Nats::start().await;
    let store = nats.store().await;
    let live = put_blob(&store, &b"live"[..]).await.unwrap();
    let dead = put_blob(&store, &b"dead"[..]).await.unwrap();
    // A put that was cut short has left bytes with no mark.
    let orphan = Name::of(b"orphan").to_string();
    let subject = format!("cavvy.chunks.{orphan:.1}.{orphan}");
    nats.context.publish(subject, "orphan".into()).await.unwrap().await.unwrap();
    assert_eq!(store.sweep(Vec::new(), HOUR).await.unwrap(), 0);
    // Each blob has a root, a page and a chunk.
    assert_eq!(
        store
            .sweep(
                [live, Name::of(b"lost")].map(|root| (String::new(), root)).into(),
                Duration::ZERO
            )
            .await
            .unwrap(),
        4
    );
    let names = [live, Name::of(b"live"), dead, Name::of(b"dead")];
    assert_eq!(store.missing(&names).await.unwrap(), names[2..]);
    assert_eq!(nats.messages("cavvy_chunks").await, 3);
    assert_eq!(nats.messages("cavvy_chunk_marks").await, 3);
}

#[tokio::test]
async fn what_is_offered_during_sweeps_is_there_after_them() {
    let nats = Nats::start().await;
    let (store, sweeper) = (nats.store().await, nats.store().await);
    let chunks: Vec<Bytes> = (0..200).map(|number| format!("{number}").into()).collect();
    store.put(chunks.clone()).await.unwrap();
    let offer = async {
        for chunk in &chunks {
            if !store.missing(&[Name::of(chunk)]).await.unwrap().is_empty() {
                store.put(vec![chunk.clone()]).await.unwrap();
            }
        }
    };
    let sweep = || async { sweeper.sweep(Vec::new(), Duration::ZERO).await.unwrap() };
    tokio::join!(biased; sweep(), sweep(), offer);
    for chunk in &chunks {
        assert_eq!(store.get(Name::of(chunk)).await.unwrap(), chunk);
    }
}

#[tokio::test]
async fn a_hub_reads_32_chunks_at_once() {
    let nats = Nats::start().await;
    nats.store().await.put(vec!["chunk".into()]).await.unwrap();
    // This store's requests come to the test, which passes them on to JetStream.
    let options = async_nats::ConnectOptions::new().request_timeout(None);
    let client = options.connect(&nats.address).await.unwrap();
    let mut requests = client.subscribe("held.>").await.unwrap();
    let mut context = jetstream::with_prefix(client.clone(), "held");
    context.set_timeout(HOUR);
    let pass_on = async |request: async_nats::Message| {
        let subject = request.subject.replacen("held", "$JS.API", 1);
        client.publish_with_reply(subject, request.reply.unwrap(), request.payload).await.unwrap();
    };
    let mut opening = std::pin::pin!(ChunkStore::open(context, 1));
    let store = loop {
        tokio::select! {
            store = &mut opening => break store.unwrap(),
            request = requests.next() => pass_on(request.unwrap()).await,
        }
    };

    let mut reads = tokio::task::JoinSet::new();
    for store in std::iter::repeat_n(store, 33) {
        reads.spawn(async move { store.get(Name::of(b"chunk")).await.unwrap() });
    }
    let held: Vec<_> = requests.by_ref().take(32).collect().await;
    // One connection's messages keep their order, so a 33rd request would come before this.
    client.publish("held.last", Bytes::new()).await.unwrap();
    assert_eq!(requests.next().await.unwrap().subject.as_str(), "held.last");
    for request in held {
        pass_on(request).await;
    }
    pass_on(requests.next().await.unwrap()).await;
    assert_eq!(reads.join_all().await, vec!["chunk"; 33]);
}
