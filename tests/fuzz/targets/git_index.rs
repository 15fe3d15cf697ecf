//! An index takes no more room than it is given, and its marked copy lists the same paths.

#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use cavvy_files::GitIndex;
use tempfile::TempDir;

const ROOM: usize = 8192;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().unwrap());

libfuzzer_sys::fuzz_target!(|entries: &[u8]| {
    for (format, checksum) in [("sha1", 20), ("sha256", 32)] {
        if read(entries, format).is_none() {
            continue;
        }
        let file = [entries, &vec![7; checksum]].concat();
        let Some(index) = read(&file, format) else { continue };
        let listed = paths(&index);
        assert!(listed.iter().map(|path| path.as_os_str().len()).sum::<usize>() <= ROOM);
        assert!(index.submodules().count() <= listed.len());
        let copy = index.assuming_unchanged(|_| true);
        assert_eq!(read(&copy, format).as_ref().map(paths), Some(listed));
    }
});

fn read(bytes: &[u8], format: &str) -> Option<GitIndex> {
    let file = FOLDER.path().join("index");
    // Some file systems flush a file that is truncated and written again.
    let _ = std::fs::remove_file(&file);
    std::fs::write(&file, bytes).unwrap();
    GitIndex::read_within(&file, format, &mut { ROOM })
}

fn paths(index: &GitIndex) -> Vec<PathBuf> {
    index.paths().map(PathBuf::from).collect()
}
