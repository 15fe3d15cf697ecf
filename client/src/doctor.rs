//! Asks the daemon what works on its machine.

use crate::v1::{Check, DoctorRequest};
use crate::{Client, Error};

impl Client {
    /// Has the daemon try a sandbox, the runtimes that this process's PATH leads to, and the keys
    /// that a turn from this process would have. No provider is contacted.
    pub async fn doctor(&self) -> Result<Vec<Check>, Error> {
        let environment = self.environment(&[]);
        let request = DoctorRequest {
            caller: Some(environment.caller_for("")),
            variables: environment.names(),
        };
        Ok(self.api().doctor(request).await?.into_inner().checks)
    }
}
