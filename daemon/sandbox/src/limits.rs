//! How much of the machine a sandbox may use.

/// A sandbox's limits on memory, processes and processor time. Init counts only against the memory,
/// and takes very little.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    /// Bytes, those of its in-memory folders included. With this limit, it gets no swap.
    pub memory: Option<u64>,
    /// Processes and threads.
    pub pids: u32,
    /// Thousandths of a processor.
    pub millicpus: Option<u32>,
    /// The bytes of each folder that lives in memory: the home, `/tmp`, `/var/tmp` and `/dev/shm`.
    pub scratch: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory: None, pids: 4096, millicpus: None, scratch: 4 << 30 }
    }
}
