//! The calls about what a daemon stores.

use crate::v1::{self, Storage, StorageSizes};
use crate::{Client, Error};

impl Client {
    /// Says what the daemon's state folder holds, by kind and by session.
    pub async fn storage(&self) -> Result<Storage, Error> {
        Ok(self.api().get_storage(v1::GetStorageRequest {}).await?.into_inner())
    }

    /// Frees what no session needs, and says how much that was.
    pub async fn prune_storage(&self) -> Result<StorageSizes, Error> {
        let pruned = self.api().prune_storage(v1::PruneStorageRequest {}).await?.into_inner();
        Ok(pruned.freed.unwrap_or_default())
    }
}
