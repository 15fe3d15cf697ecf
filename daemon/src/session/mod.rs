//! Sessions: one conversation in one workdir, and its turns.
//!
//! [`Sessions`] (`registry`) is the entry point. A request finds or creates its session (`intake`).
//! The session's `handle` plans the turn, and its `actor` queues and runs it. Each client reads the
//! events through a `cursor`. `retention`, `evictions`, `cleanup` and `storage` manage disk space.

mod actor;
pub mod approvals;
mod backend;
mod capacity;
mod cleanup;
mod clones;
mod commit;
pub mod cursor;
mod data;
mod describe;
mod diff;
mod drain;
mod evictions;
mod export;
mod handle;
pub mod harnesses;
mod import;
mod intake;
mod interface;
pub mod queries;
mod read_file;
pub mod registry;
mod reload;
pub mod request;
mod retention;
mod startup;
mod storage;
mod subagents;
pub mod watch;

pub use self::registry::Sessions;
