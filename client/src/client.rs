//! The connection that every call uses. The calls are in the modules of their subjects.

use std::sync::Arc;

use crate::dialer::{Api, Dialer, Transport};
use crate::environment::Environment;

/// A connection to a daemon. Clones are cheap and share it.
///
/// Wherever a method names a session, an unambiguous prefix of 4 or more characters serves too.
#[derive(Debug, Clone)]
pub struct Client {
    dialer: Arc<Dialer>,
    transport: Transport,
}

impl Client {
    pub(crate) fn new(dialer: Arc<Dialer>) -> Self {
        Self { transport: dialer.transport(), dialer }
    }

    /// The connection with its credentials, for the generated clients of a hub's other services.
    pub fn transport(&self) -> Transport {
        self.transport.clone()
    }

    pub(crate) fn dialer(&self) -> &Arc<Dialer> {
        &self.dialer
    }

    /// The part of this process's environment that the daemon may get or ask for.
    pub(crate) fn environment(&self, named: &[&str]) -> Environment {
        let all = Environment::of_process();
        if self.dialer.is_remote() { all.for_server(named) } else { all }
    }

    /// The generated gRPC client on this connection, for calls that have no method here. Its
    /// errors convert into [`Error`].
    pub fn api(&self) -> Api {
        Api::new(self.transport())
    }

    /// The daemon's socket, unless it is a server's.
    pub fn socket(&self) -> Option<&std::path::Path> {
        self.dialer.socket()
    }
}
