//! What a session keeps of its past turns: events, memory, file changes and checkpoints.

pub mod changes;
pub mod checkpoint;
pub mod done;
pub mod log;
pub mod memory;
