//! What goes on in all of a caller's sessions, as a stream that outlives a restart of the daemon.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tonic::Streaming;

use crate::error::RECONNECT_PAUSE;
use crate::events::is_transient;
use crate::v1::{Activity, FollowActivityRequest};
use crate::{Client, Error};

/// The pause between tries to reconnect doubles up to this.
const MAX_PAUSE: Duration = Duration::from_millis(500);

/// An item of [`Client::activity`].
#[derive(Debug)]
#[non_exhaustive]
pub enum ActivityUpdate {
    /// A turn started or ended, or an approval was asked for or resolved.
    Event(Box<Activity>),
    /// The stream broke for this cause. What happens until `Resumed` is not reported.
    Interrupted(Error),
    /// The stream is whole again from here on. [`Client::approvals`] has what began to wait meanwhile.
    Resumed,
}

impl Client {
    /// Streams the starts, approvals and ends of the caller's sessions that have all these tags,
    /// from the moment that it returns.
    ///
    /// If the daemon goes away, it waits for it without a time limit, and starts none. It ends only
    /// with an error, such as `QueueFull` for a reader that has fallen behind.
    pub async fn activity(
        &self,
        meta: HashMap<String, String>,
    ) -> Result<BoxStream<'static, Result<ActivityUpdate, Error>>, Error> {
        let request = FollowActivityRequest { meta };
        let stream = Some(self.api().follow_activity(request.clone()).await?.into_inner());
        let follower = Follower { client: self.clone(), request, stream };
        let next = |mut follower: Follower| async { Ok(Some((follower.next().await?, follower))) };
        Ok(stream::try_unfold(follower, next).boxed())
    }
}

struct Follower {
    client: Client,
    request: FollowActivityRequest,
    /// Absent after an interruption.
    stream: Option<Streaming<Activity>>,
}

impl Follower {
    async fn next(&mut self) -> Result<ActivityUpdate, Error> {
        let Some(stream) = &mut self.stream else { return self.reconnect().await };
        let error = match stream.message().await {
            Ok(Some(activity)) => return Ok(ActivityUpdate::Event(activity.into())),
            Ok(None) => Error::Disconnected("the daemon ended the stream".into()),
            Err(status) => status.into(),
        };
        self.stream = None;
        if is_transient(&error) { Ok(ActivityUpdate::Interrupted(error)) } else { Err(error) }
    }

    async fn reconnect(&mut self) -> Result<ActivityUpdate, Error> {
        let mut pause = RECONNECT_PAUSE;
        loop {
            tokio::time::sleep(pause).await;
            match self.client.api().follow_activity(self.request.clone()).await.map_err(Error::from)
            {
                Ok(response) => {
                    self.stream = Some(response.into_inner());
                    return Ok(ActivityUpdate::Resumed);
                }
                Err(error) if is_transient(&error) => pause = MAX_PAUSE.min(2 * pause),
                Err(error) => return Err(error),
            }
        }
    }
}
