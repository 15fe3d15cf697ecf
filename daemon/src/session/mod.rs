//! Sessions: one conversation in one workdir, and its turns.
//!
//! A request finds or makes its session (`intake`). The session's `handle` has it planned, and its
//! `actor` queues the turn and has it run. Each client reads the events through a `cursor`.

mod actor;
mod capacity;
mod cleanup;
pub mod cursor;
mod data;
mod diff;
mod evictions;
mod export;
mod handle;
mod import;
pub mod intake;
pub mod queries;
pub mod registry;
mod reload;
pub mod request;
mod retention;
mod startup;
mod storage;
mod subagents;
pub mod watch;

pub use self::registry::Sessions;
