//! What a session keeps of its past turns: events, memory, file changes and checkpoints.

mod changes;
pub mod checkpoint;
pub mod done;
pub mod earlier;
mod log;
pub mod memory;

pub use self::changes::TurnChanges;
pub use self::log::{EventLog, Progress};
