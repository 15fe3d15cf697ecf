//! The daemon behind `cavvyd`. `docs/architecture.md` maps its modules.

mod beneath;
mod blocking;
mod config;
mod gateway;
mod harness;
mod journal;
mod options;
mod refusal;
mod rpc;
mod serve;
mod session;
mod sse;
mod state;
mod text;
mod tree;

pub use serve::{Paths, serve};
