//! The bounds that a caller may choose.

use std::time::Duration;

/// The `statfs` types whose every change passes through this kernel, and so reaches inotify.
const LOCAL_FILE_SYSTEMS: [u32; 15] = [
    0x0000_ef53, // ext2, ext3 and ext4
    0x5846_5342, // XFS
    0x9123_683e, // Btrfs
    0x0102_1994, // tmpfs
    0x8584_58f6, // ramfs
    0x794c_7630, // overlayfs
    0x2fc1_2fc1, // ZFS
    0xf2f5_2010, // F2FS
    0xca45_1a4e, // bcachefs
    0x3153_464a, // JFS
    0x0000_3434, // NILFS
    0x0000_4d44, // FAT
    0x2011_bab0, // exFAT
    0x7371_7368, // SquashFS
    0xe0f5_e1e2, // EROFS
];

/// The bounds of the store and its trackers.
#[derive(Clone, Debug)]
pub struct Limits {
    /// The size of the store, removed files that it only links to aside. Without one, the disk's size decides.
    pub store_bytes: Option<u64>,
    /// A larger file is not read for diffs, and is kept whole.
    pub file_bytes: u32,
    /// How long a log that no recovery has taken up is kept.
    pub keep: Duration,
    /// The most files and folders in a tree. A larger one is refused.
    pub max_files: usize,
    /// How long a tracker outlives its last recording.
    pub linger: Duration,
    /// The most trackers without a recording. Past it, the longest idle one ends.
    pub max_lingering: usize,
    /// The most inotify instances. Further trackers scan.
    pub max_watchers: usize,
    /// The most folders that one tracker watches. Past it, the tracker scans.
    pub max_watches: usize,
    /// The most events between two looks at the tree. More count as an overflow.
    pub max_events: usize,
    /// The `statfs` types on which inotify is trusted. On any other, the tracker scans.
    pub watched_file_systems: Vec<u32>,
    /// The shortest pause between two scans by a tracker that cannot watch.
    pub scan_interval: Duration,
    /// How long a scan runs before each `scanning` notice.
    pub progress_interval: Duration,
}

impl Default for Limits {
    fn default() -> Limits {
        Limits {
            store_bytes: None,
            file_bytes: 4 << 20,
            keep: Duration::from_secs(14 * 24 * 3600),
            max_files: 5_000_000,
            linger: Duration::from_secs(15 * 60),
            max_lingering: 16,
            max_watchers: 96,
            max_watches: usize::MAX,
            max_events: 250_000,
            watched_file_systems: LOCAL_FILE_SYSTEMS.to_vec(),
            scan_interval: Duration::from_millis(500),
            progress_interval: Duration::from_secs(1),
        }
    }
}
