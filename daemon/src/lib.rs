//! The daemon behind `cavvyd`. `docs/architecture.md` maps its modules.

mod account;
mod beneath;
mod blocking;
mod caller;
mod config;
mod doctor;
#[cfg(fuzzing)]
pub mod fuzzing;
mod gateway;
mod git;
mod harness;
mod home;
mod hub;
mod journal;
mod json;
mod lock;
mod metrics;
mod options;
mod random;
mod refusal;
mod rpc;
mod runner;
mod scope;
mod serve;
mod service;
mod session;
mod state;
#[cfg(test)]
mod testing;
mod text;
mod toolchains;
mod tree;

pub use hub::{HubFlags, serve_hub};
pub use runner::Join;
pub use scope::run_in_scope;
pub use serve::{Paths, check, serve};
pub use service::activation::Activated;
pub use service::logging::start_logging;
