//! Whatever a pack holds, a blob is its true content or is not given.
//!
//! The input is the offsets of two blobs, one byte each, and then the pack.

#![no_main]

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::sync::LazyLock;

use cavvy_files::Objects;
use tempfile::TempDir;

/// Their names, in order, and their contents.
const BLOBS: [(&[u8; 20], &str); 2] = [
    (b"\x56\x26\xab\xf0\xf7\x2e\x58\xd7\xa1\x53\x36\x8b\xa5\x7d\xb4\xc6\x73\xc0\xe1\x71", "one\n"),
    (
        b"\x81\x4f\x4a\x42\x29\x27\xb8\x2f\x5f\x8a\x43\xf8\xfa\xb6\xd3\x83\x9e\x39\x83\xf2",
        "one\ntwo\n",
    ),
];

static ROOT: LazyLock<TempDir> = LazyLock::new(|| {
    let root = TempDir::new().unwrap();
    fs::create_dir_all(root.path().join(".git/objects/pack")).unwrap();
    fs::write(root.path().join(".git/config"), "").unwrap();
    root
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((offsets, pack)) = input.split_first_chunk::<2>() else { return };
    let mut index = b"\xfftOc\0\0\0\x02".to_vec();
    let up_to = |first| BLOBS.iter().filter(|(name, _)| name[0] <= first).count() as u32;
    index.extend((0..=u8::MAX).flat_map(|first| up_to(first).to_be_bytes()));
    index.extend(BLOBS.iter().flat_map(|(name, _)| **name).chain([0; 8]));
    index.extend(offsets.iter().flat_map(|offset| u32::from(*offset).to_be_bytes()));
    for (name, bytes) in [("p.idx", &index[..]), ("p.pack", pack)] {
        let file = ROOT.path().join(".git/objects/pack").join(name);
        let _ = fs::remove_file(&file);
        fs::write(file, bytes).unwrap();
    }
    let objects = Objects::open(File::open(ROOT.path()).unwrap().as_fd()).unwrap();
    for (name, content) in BLOBS {
        let mut oid = [0; 32];
        oid[..name.len()].copy_from_slice(name);
        objects.size(&oid);
        let found = objects.file(&oid, content.len() as u64);
        assert!(found.is_none_or(|bytes| bytes == content.as_bytes()));
    }
});
