//! What the daemon's gRPC services share: the public API, the fleet's, and a runner's.

use std::time::Duration;

use futures_util::{Stream, StreamExt, TryStreamExt};
use tonic::codegen::BoxStream;
use tonic::{Extensions, Response, Status};

use crate::request::{Account, Refusal};

/// The largest message of the public API.
pub const MAX_MESSAGE: usize = 4 << 20;
/// What gRPC puts before a message.
pub const PREFIX: usize = 5;
/// How long a client may take to send the first message of a stream.
const FIRST_MESSAGE_LIMIT: Duration = Duration::from_secs(60);

/// What a gRPC handler returns.
pub type Reply<T> = Result<Response<T>, Status>;

pub fn respond<T>(result: Result<T, Refusal>) -> Reply<T> {
    Ok(Response::new(result?))
}

pub fn respond_with_stream<T: 'static>(
    items: impl Stream<Item = Result<T, Refusal>> + Send + 'static,
) -> Reply<BoxStream<T>> {
    Ok(Response::new(items.err_into().boxed()))
}

/// The account of a request's caller, which `api` adds when it authorizes the request.
pub fn account(extensions: &Extensions) -> Account {
    extensions.get::<Account>().expect("the request was authorized").clone()
}

/// A stream that is empty or too slow gives the default message.
pub async fn first_message<T: Default>(
    requests: &mut (impl Stream<Item = Result<T, Status>> + Unpin),
) -> Result<T, Status> {
    let message = tokio::time::timeout(FIRST_MESSAGE_LIMIT, requests.next()).await;
    message.ok().flatten().unwrap_or_else(|| Ok(T::default()))
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        // A status travels in headers, which clients limit to 8 KiB, and it is there twice.
        let message = crate::text::without_middle(&refusal.message, 1500).into_owned();
        cavvy_proto::status::refusal(refusal.reason, message, refusal.metadata)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_first_message_may_take_60_seconds() {
        for (millis, expected) in [(59_999, "start"), (60_001, "")] {
            let mut requests = Box::pin(futures_util::stream::once(async {
                tokio::time::sleep(Duration::from_millis(millis)).await;
                Ok("start")
            }));
            assert_eq!(first_message(&mut requests).await.unwrap(), expected);
        }
    }
}
