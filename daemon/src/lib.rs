//! The daemon behind `cavvyd`. `docs/internals/architecture.md` maps its modules.

mod activity;
mod api;
mod audit;
mod auth;
mod blocking;
mod budget;
mod config;
mod dir_tree;
mod doctor;
mod enforce;
mod events;
mod execute;
mod fleet;
mod future;
#[cfg(fuzzing)]
pub mod fuzzing;
mod gateway;
mod git_guard;
mod grpc;
mod harness;
mod history;
mod home;
mod journal;
mod lock;
mod metrics;
mod plan;
mod random;
mod repo;
mod request;
mod runtime;
mod scope;
mod serve;
mod session;
mod state;
mod systemd;
mod systemd_credentials;
mod terminal;
#[cfg(test)]
mod testing;
mod text;
mod toolchains;
mod turn;
mod withheld;

pub use fleet::runner::JoinFlags;
pub use scope::run_in_scope;
pub use serve::daemon::serve;
pub use serve::hub::{HubFlags, serve_hub};
pub use serve::{Paths, check};
pub use systemd::activation::ActivatedSocket;
pub use systemd::logging::start_logging;
