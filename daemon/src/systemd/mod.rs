//! What the daemon does for a service manager. Without one, each part does nothing.

pub mod activation;
pub mod logging;
pub mod manager;
pub mod reload;
pub mod watchdog;
