//! The answer to `Drain`, for a daemon and a hub alike.

use std::time::Duration;

use cavvy_proto::v1::DrainProgress;
use futures_util::{StreamExt, stream};

use super::backend::{Items, Result};
use super::refusal::{Reason, Refusal};

/// How many sessions a drain names.
pub const NAMED_SESSIONS: usize = 10;

/// Looks at a drain after each pause, and streams what has changed until nothing is left.
pub fn follow<F: Future<Output = Result<DrainProgress>> + Send>(
    pause: Duration,
    look: impl Fn() -> F + Send + 'static,
) -> Items<DrainProgress> {
    let changes = stream::try_unfold((look, None), move |(look, last)| async move {
        if last == Some(DrainProgress::default()) {
            return Ok(None);
        }
        loop {
            let progress = look().await?;
            if last.as_ref() != Some(&progress) {
                return Ok(Some((progress.clone(), (look, Some(progress)))));
            }
            tokio::time::sleep(pause).await;
        }
    });
    changes.boxed()
}

pub fn undone() -> Refusal {
    Refusal::new(Reason::Conflict, "the drain was undone before its turns had ended")
}
