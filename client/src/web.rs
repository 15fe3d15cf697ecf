//! The calls that sign browsers in to the web console, and out.

use crate::v1::{CreateLoginRequest, EndLoginsRequest, Login};
use crate::{Client, Error};

/// Where a link to the web console leads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConsoleSite {
    /// To this port of the daemon's loopback. 0 means the one in use, or else a free one.
    Loopback(u16),
    /// To the remote listener. A server's links always do.
    Remote,
}

impl Client {
    /// Switches the web console on, and makes a link that signs one browser in as this caller. A
    /// local daemon keeps this process's keys and `PATH` in memory, for that browser's turns.
    pub async fn create_login(&self, site: ConsoleSite) -> Result<Login, Error> {
        let mut caller = self.environment(&[]).caller_for("");
        if self.brings_user_config {
            let collect = || crate::user_config::collect(0);
            caller.user_config = tokio::task::spawn_blocking(collect).await.ok();
        }
        let port = if let ConsoleSite::Loopback(port) = site { port.into() } else { 0 };
        let request =
            CreateLoginRequest { caller: Some(caller), port, remote: site == ConsoleSite::Remote };
        Ok(self.api().create_login(request).await?.into_inner())
    }

    /// Signs this caller's browsers out, or as an admin everyone's, and says how many.
    pub async fn end_logins(&self, everyone: bool) -> Result<u32, Error> {
        Ok(self.api().end_logins(EndLoginsRequest { everyone }).await?.into_inner().ended)
    }
}
