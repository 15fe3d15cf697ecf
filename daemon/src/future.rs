//! A future that may be absent, for the branches of a `select!`.

use std::future::pending;

/// Waits for a future if there is one, and otherwise for ever.
pub async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
