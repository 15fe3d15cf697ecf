//! The calls on the daemon itself: its runtimes, its health, its storage, its drain and its shutdown.

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};

use crate::v1::{
    self, Check, DrainProgress, Harness, InstallProgress, Reason, Storage, StorageSizes,
};
use crate::{Client, Error, launch};

impl Client {
    /// Lists the harnesses, with the runtimes that this process's PATH leads to.
    pub async fn harnesses(&self) -> Result<Vec<Harness>, Error> {
        let request = v1::ListHarnessesRequest { caller: Some(self.environment(&[]).caller()) };
        Ok(self.api().list_harnesses(request).await?.into_inner().harnesses)
    }

    /// Fetches a harness's runtime, with this process's npm and proxy variables. The last
    /// message names the installed program.
    pub async fn install(
        &self,
        harness: &str,
    ) -> Result<BoxStream<'static, Result<InstallProgress, Error>>, Error> {
        let environment = self.environment(&[]);
        let request = v1::InstallRequest {
            harness: harness.to_owned(),
            caller: Some(environment.caller()),
            env: environment.for_npm(),
        };
        Ok(self.api().install(request).await?.into_inner().err_into().boxed())
    }

    /// Has the daemon, or a hub's whole fleet, refuse new turns. The stream says what is left, and
    /// ends when the accepted turns have. Dropping it leaves the drain on.
    pub async fn drain(&self) -> Result<BoxStream<'static, Result<DrainProgress, Error>>, Error> {
        let progress = self.api().drain(v1::DrainRequest { undo: false }).await?;
        Ok(progress.into_inner().err_into().boxed())
    }

    /// Ends a drain, so that turns are taken again.
    pub async fn undo_drain(&self) -> Result<(), Error> {
        self.api().drain(v1::DrainRequest { undo: true }).await?.into_inner().message().await?;
        Ok(())
    }

    /// Stops the daemon, which interrupts its turns, and waits until its process has exited.
    pub async fn shutdown(self) -> Result<(), Error> {
        let peer = self.dialer.pid().await?;
        let pid = match self.api().shutdown(v1::ShutdownRequest {}).await.map_err(Error::from) {
            Ok(answer) => answer.into_inner().pid.cast_signed(),
            // The daemon may be stopping already, or may have exited before its answer left.
            Err(error @ Error::Disconnected(_)) => peer.ok_or(error)?,
            Err(error) if error.reason() == Some(Reason::ShuttingDown) => peer.ok_or(error)?,
            Err(error) => return Err(error),
        };
        if self.dialer.is_remote() || crate::systemd::is_manager(pid) {
            // The id is that of another machine's process, or of one that will not exit.
            return Ok(());
        }
        drop(self);
        launch::exited(pid).await
    }

    /// Has the daemon try a sandbox, the runtimes that this process's PATH leads to, and the keys
    /// that a turn from this process would have. No provider is contacted.
    pub async fn doctor(&self) -> Result<Vec<Check>, Error> {
        let environment = self.environment(&[]);
        let request = v1::DoctorRequest {
            caller: Some(environment.caller_for("")),
            variables: environment.names(),
        };
        Ok(self.api().doctor(request).await?.into_inner().checks)
    }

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
