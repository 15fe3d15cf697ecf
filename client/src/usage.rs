//! What has been spent.

use std::time::SystemTime;

use crate::v1::{GetUsageRequest, GetUsageResponse, UsageGroup};
use crate::{Client, Error};

impl Client {
    /// Adds up the caller's model calls, or everyone's if it sees all sessions. The answer also has
    /// the daily budgets that bind the caller.
    pub async fn usage(
        &self,
        by: UsageGroup,
        since: Option<SystemTime>,
    ) -> Result<GetUsageResponse, Error> {
        let request = GetUsageRequest { by: by.into(), since: since.map(Into::into) };
        Ok(self.api().get_usage(request).await?.into_inner())
    }
}
