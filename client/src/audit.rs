//! The audit trail.

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};

use crate::v1::{AuditRecord, ListAuditRequest};
use crate::{Client, Error};

impl Client {
    /// Streams who did what and who was refused, the oldest first. Only the daemon's own user and
    /// admin tokens may. The details can hold a caller's own text.
    pub async fn audit(
        &self,
        filter: ListAuditRequest,
    ) -> Result<BoxStream<'static, Result<AuditRecord, Error>>, Error> {
        Ok(self.api().list_audit(filter).await?.into_inner().err_into().boxed())
    }
}
