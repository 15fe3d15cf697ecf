//! Makes a streaming call again after its connection has broken.

use tokio::time::{Instant, sleep};
use tonic::{Response, Status};

use crate::error::RECONNECT_PAUSE;
use crate::events::is_transient;
use crate::v1::Reason;
use crate::{Client, Error};

impl Client {
    /// Tries for as long as the errors are worth it. A call that has reached the daemon has no time
    /// limit, since a watch waits for a whole scan.
    pub(crate) async fn call_again<T, Call>(
        &self,
        mut error: Error,
        call: impl Fn() -> Call,
    ) -> Result<T, Error>
    where
        Call: Future<Output = Result<Response<T>, Status>>,
    {
        let (began, mut limit, mut may_start) = (Instant::now(), error.retry_limit(), true);
        while is_transient(&error) || error.reason() == Some(Reason::NoRunner) {
            limit = limit.max(error.retry_limit());
            if began.elapsed() >= limit {
                return Err(match error {
                    Error::Disconnected(_) => error,
                    other => Error::Disconnected(other.to_string()),
                });
            }
            // A daemon that was told to stop stays stopped.
            may_start &= error.reason() != Some(Reason::ShuttingDown);
            sleep(RECONNECT_PAUSE).await;
            let reached =
                if std::mem::take(&mut may_start) { self.dialer.reach().await } else { Ok(()) };
            error = match reached {
                Ok(()) => match call().await {
                    Ok(response) => return Ok(response.into_inner()),
                    Err(status) => status.into(),
                },
                Err(error) => error,
            };
        }
        Err(error)
    }
}
