//! Copies an uploaded session's bundle (its files and its conversation) between its runner and
//! JetStream.

use cavvy_link::state::Batch;
use cavvy_link::{Bundle, SaveRequest, Saved};
use cavvy_proto::v1::Upload;
use cavvy_proto::v1::event::Kind;

use super::channel::{CALL_LIMIT, Channel};
use super::chunk_store::ChunkStore;
use super::{Hub, runner_unreachable};
use crate::events::notice;
use crate::request::{Reason, Refusal};

/// How often saving may break off, while JetStream answers, before the turn ends without it.
const MAX_FAILURES: u32 = 5;
/// How many of the paths that a tree lacks go into the session's record, and how much of each.
const MAX_LEFT_OUT: usize = 50;
const NAME_BYTES: usize = 256;

/// Adds the session's bundle to the batch that ends its turn, and gives a notice if it lacks
/// anything. After an error the turn's end has to be tried again.
pub async fn save(
    hub: &Hub,
    channel: &Channel,
    local: &str,
    chunk_namespace: &str,
    upload: Upload,
    batch: &mut Batch,
    failures: &mut u32,
) -> Result<Option<Kind>, Refusal> {
    let request = SaveRequest { local: local.into(), earlier: upload.tree, base: upload.base };
    match fetch(&hub.chunks.in_namespace(chunk_namespace), channel, request).await {
        Ok(Saved { mut bundle, skipped }) => {
            if let Some(Bundle { left_out, .. }) = &mut bundle {
                left_out.truncate(MAX_LEFT_OUT);
                left_out.iter_mut().for_each(|it| it.truncate(it.floor_char_boundary(NAME_BYTES)));
            }
            batch.bundle = bundle;
            let message = format!(
                "`cavvy apply` does not bring what is unreadable, no plain file or at too long a path, such as {skipped:?}"
            );
            Ok((!skipped.is_empty()).then(|| notice("not_saved", message)))
        }
        Err(refusal) if refusal.reason == Reason::Unreachable && *failures < MAX_FAILURES => {
            *failures += u32::from(hub.view().is_healthy());
            Err(refusal)
        }
        Err(refusal) => {
            let message = format!(
                "only the runner has this turn's files, so `cavvy apply` lacks them: {refusal}"
            );
            Ok(Some(notice("not_saved", message)))
        }
    }
}

async fn fetch(
    chunks: &ChunkStore,
    channel: &Channel,
    request: SaveRequest,
) -> Result<Saved, Refusal> {
    let saved = match channel.call(channel.api().save(request.clone())).await {
        // The runner's chunks are only a cache.
        Err(refusal) if refusal.reason == Reason::ChunkNotFound => {
            for tree in [&request.earlier, &request.base] {
                let bundle = Bundle { tree: tree.clone(), ..Bundle::default() };
                copy(channel, &bundle, chunks, &channel.chunks()).await?;
            }
            channel.call(channel.api().save(request)).await?
        }
        saved => saved?,
    };
    copy(channel, &saved.bundle.clone().unwrap_or_default(), &channel.chunks(), chunks).await?;
    Ok(saved)
}

/// Brings a bundle's chunks to or from a runner.
pub async fn copy(
    channel: &Channel,
    bundle: &Bundle,
    from: &impl cavvy_snapshot::Store,
    to: &impl cavvy_snapshot::Store,
) -> Result<(), Refusal> {
    for name in
        [&bundle.tree].into_iter().chain(Some(&bundle.export).filter(|name| !name.is_empty()))
    {
        let name = name.parse().map_err(|_| Refusal::storage("the runner named no tree"))?;
        let copied =
            tokio::time::timeout(6 * CALL_LIMIT, cavvy_snapshot::copy(name, from, to)).await;
        copied
            .map_err(|_| runner_unreachable(&channel.name, "it is too slow"))?
            .map_err(|error| channel.refusal(error))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use cavvy_snapshot::{Bytes, Error, Name, Store};
    use tokio::time::Instant;

    use super::*;
    use crate::fleet::hub::fixture::{TestHub, broken};

    #[tokio::test]
    async fn the_sixth_failure_while_jetstream_answers_ends_the_turn_unsaved() {
        let hub = TestHub::start("").await.cut_off().await;
        let (channel, mut batch, mut failures) = (broken(), Batch::default(), 0);
        let mut attempt = async || {
            save(&hub, &channel, "", "", Upload::default(), &mut batch, &mut failures).await
        };
        for (is_healthy, attempts) in [(false, 10), (true, 5)] {
            hub.view().set_healthy(is_healthy);
            for _ in 0..attempts {
                assert_eq!(attempt().await.unwrap_err().reason, Reason::Unreachable);
            }
        }
        let last = attempt().await;
        assert!(matches!(&last, Ok(Some(Kind::Notice(it))) if it.code == "not_saved"), "{last:?}");
    }

    /// A store that never answers.
    struct Stalled;

    impl Store for Stalled {
        async fn missing(&self, _: &[Name]) -> Result<Vec<Name>, Error> {
            std::future::pending().await
        }

        async fn put(&self, _: Vec<Bytes>) -> Result<(), Error> {
            std::future::pending().await
        }

        async fn get(&self, _: Name) -> Result<Bytes, Error> {
            std::future::pending().await
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_copy_may_take_an_hour() {
        let bundle = Bundle { tree: Name::of(b"").to_string(), ..Bundle::default() };
        let began = Instant::now();
        let refusal = copy(&broken(), &bundle, &Stalled, &Stalled).await.unwrap_err();
        assert_eq!((refusal.reason, began.elapsed().as_secs()), (Reason::Unreachable, 3600));
    }
}
