//! The `[resources]` table: what every sandbox gets when its session sets no limit.

use std::num::NonZeroU32;
use std::sync::LazyLock;

use cavvy_sandbox::{Delegation, Limits};
use serde::Deserialize;

use crate::request::Size;

/// The kernel allows no more processes than this, and a sandbox has an init too.
pub const MAX_PIDS: u32 = (4 << 20) - 1;
/// tmpfs takes a size of 0 for no limit, and a runtime's configuration needs some room.
const MIN_SCRATCH: u64 = 1 << 20;

/// The machine's memory in bytes.
static MEMORY: LazyLock<Option<u64>> = LazyLock::new(|| {
    let table = std::fs::read_to_string("/proc/meminfo").ok()?;
    let total = table.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    Some(total.trim().strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
});

/// The `[resources]` table: the use of cgroups, and each sandbox's default limits.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Resources {
    pub cgroup: Delegation,
    default_pids: Option<NonZeroU32>,
    scratch: Option<Scratch>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Size")]
struct Scratch(u64);

impl TryFrom<Size> for Scratch {
    type Error = &'static str;

    fn try_from(Size(bytes): Size) -> Result<Self, Self::Error> {
        if bytes < MIN_SCRATCH { Err("scratch must be 1M or more") } else { Ok(Self(bytes)) }
    }
}

impl Resources {
    pub fn limits(&self) -> Limits {
        let usual = Limits::default();
        let share = MEMORY.map_or(usual.scratch, |bytes| usual.scratch.min(bytes / 4));
        Limits {
            pids: self.default_pids.map_or(usual.pids, |pids| pids.get().min(MAX_PIDS)),
            scratch: self.scratch.map_or(share, |scratch| scratch.0),
            ..usual
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scratch_has_at_least_1_mib() {
        let is_taken = |bytes| toml::from_str::<Resources>(&format!("scratch = {bytes}")).is_ok();
        assert_eq!([(1 << 20) - 1, 1 << 20].map(is_taken), [false, true]);
    }
}
