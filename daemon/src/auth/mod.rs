//! What authenticates a connection, for both the API's listeners and a hub's runners.

pub mod alpn;
pub mod authority;
pub mod certificate;
pub mod logins;
pub mod pending;
pub mod tokens;
