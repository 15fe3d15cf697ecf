//! The link between a runner and its hub.
//!
//! A runner dials, and the TLS handshake proves both sides. Then the roles turn round: the hub is
//! the HTTP/2 client, and calls the runner's service. So a runner opens no port, and never says
//! anything that the hub has not asked for.

mod invitation;
mod member;
pub mod tls;
pub mod transport;

pub use member::Error;

#[allow(clippy::large_enum_variant, clippy::too_many_lines)]
mod generated {
    pub mod link {
        pub mod v1 {
            tonic::include_proto!("cavvy.link.v1");
        }
    }
    pub mod hub {
        pub mod v1 {
            tonic::include_proto!("cavvy.hub.v1");
        }
    }
}

pub use generated::hub::v1 as state;
pub use generated::link::v1::*;

/// The largest message on a link: an event of 4 MiB behind a batch of smaller ones.
pub const MAX_MESSAGE: usize = 5 << 20;
