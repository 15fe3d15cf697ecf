//! Sums of what is stored.

use crate::v1::StorageSizes;

impl StorageSizes {
    /// Each kind's name and bytes.
    pub fn kinds(&self) -> [(&'static str, u64); 8] {
        [
            ("journal", self.journal),
            ("conversations", self.conversations),
            ("caches", self.caches),
            ("stages", self.stages),
            ("store", self.store),
            ("uploads", self.uploads),
            ("runtimes", self.runtimes),
            ("other", self.other),
        ]
    }

    /// The bytes of all kinds.
    pub fn total(&self) -> u64 {
        self.kinds().iter().fold(0, |total, (_, bytes)| total.saturating_add(*bytes))
    }
}
