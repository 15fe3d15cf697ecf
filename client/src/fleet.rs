//! The calls on a hub's runners.

use std::time::Duration;

use futures_util::TryStreamExt;
use tonic::{Code, Status};

use crate::v1::fleet_client::FleetClient;
use crate::v1::{self, JoinToken, Runner};
use crate::{Client, Error};

impl Client {
    /// Makes a token with which one daemon can join the hub. The default lifetime is the hub's.
    pub async fn create_join_token(&self, lifetime: Option<Duration>) -> Result<JoinToken, Error> {
        let lifetime = lifetime.map(TryInto::try_into).transpose();
        let lifetime = lifetime.map_err(|_| Error::Invalid("the lifetime is too long".into()))?;
        let request = v1::CreateJoinTokenRequest { lifetime };
        Ok(self.fleet().create_join_token(request).await.map_err(hub_error)?.into_inner())
    }

    /// Lists the hub's runners, sorted by name. Each `report` comes from its runner, and is not
    /// verified.
    pub async fn runners(&self) -> Result<Vec<Runner>, Error> {
        let runners =
            self.fleet().list_runners(v1::ListRunnersRequest {}).await.map_err(hub_error)?;
        runners.into_inner().try_collect().await.map_err(hub_error)
    }

    /// Keeps new sessions off a runner, or with `undo` lets them back on.
    pub async fn drain_runner(&self, name: &str, undo: bool) -> Result<Runner, Error> {
        let request = v1::DrainRunnerRequest { name: name.into(), undo };
        Ok(self.fleet().drain_runner(request).await.map_err(hub_error)?.into_inner())
    }

    /// Cuts a runner off for good. Its turns end as interrupted.
    pub async fn revoke_runner(&self, name: &str) -> Result<(), Error> {
        let request = v1::RevokeRunnerRequest { name: name.into() };
        self.fleet().revoke_runner(request).await.map(drop).map_err(hub_error)
    }

    pub(crate) fn fleet(&self) -> FleetClient<crate::dialer::Transport> {
        FleetClient::new(self.transport())
    }
}

/// The error of a call that only a hub has.
pub(crate) fn hub_error(status: Status) -> Error {
    if status.code() == Code::Unimplemented { Error::NotAHub } else { status.into() }
}
