//! Each way to open a name, against the names that an agent could plant.

use std::fs;
use std::os::unix::fs::symlink;

use super::*;

#[test]
fn a_folder_that_is_moved_away_while_it_is_opened_has_gone() {
    let scratch = tempfile::tempdir().unwrap();
    let (inside, outside) = (scratch.path().join("a/moved"), scratch.path().join("moved"));
    fs::create_dir_all(&inside).unwrap();
    let parent = File::open(scratch.path().join("a")).unwrap();
    std::thread::scope(|scope| {
        let mover = scope.spawn(|| {
            for _ in 0..5000 {
                fs::rename(&inside, &outside).unwrap();
                fs::rename(&outside, &inside).unwrap();
            }
        });
        while !mover.is_finished() {
            let errno = open_folder(&parent, b"moved").err();
            assert!(errno.is_none_or(is_gone), "{errno:?}");
        }
    });
}

/// A folder `work` beside the file `secret`, and its canonical path.
fn planted() -> (tempfile::TempDir, std::path::PathBuf) {
    let scratch = tempfile::tempdir().unwrap();
    let work = scratch.path().canonicalize().unwrap().join("work");
    fs::create_dir_all(work.join("folder")).unwrap();
    fs::write(work.join("folder/file"), "1234").unwrap();
    fs::write(work.join("../secret"), "").unwrap();
    for (link, to) in [
        ("inner", "folder/file"),
        ("via", "folder"),
        ("outer", "../secret"),
        ("dangling", "../new"),
    ] {
        symlink(to, work.join(link)).unwrap();
    }
    rustix::fs::mkfifoat(CWD, work.join("fifo"), Mode::RWXU).unwrap();
    (scratch, work)
}

#[test]
fn only_regular_files_open_and_only_through_the_links_that_were_asked_for() {
    let (_scratch, work) = planted();
    let root = reach_root(&work).unwrap();
    for (name, expected) in [
        ("folder/file", [true, true, true, true, true]),
        ("inner", [false, true, false, false, true]),
        ("via/file", [false, true, false, true, true]),
        ("outer", [false, false, false, false, true]),
        ("../secret", [false, false, true, true, true]),
        ("fifo", [false; 5]),
        ("folder", [false; 5]),
    ] {
        let by_path = |follow| open_path(&work.join(name), follow).is_ok();
        let opens = [
            open_file(&root, name.as_bytes()).is_ok(),
            open_linked_file(&root, name.as_bytes()).is_ok(),
            by_path(Follow::Never),
            by_path(Follow::Folders),
            by_path(Follow::All),
        ];
        assert_eq!(opens, expected, "{name}");
    }
}

#[test]
fn no_folder_is_reached_and_no_file_is_created_through_a_link() {
    let (_scratch, work) = planted();
    let root = reach_root(&work).unwrap();
    for (name, expected) in [("folder", true), ("via", false)] {
        let (path, bytes) = (work.join(name), name.as_bytes());
        let ways = [
            open_root(&path),
            reach_root(&path),
            reach_path(&path),
            open_folder(&root, bytes),
            reach_folder(&root, bytes),
        ];
        assert_eq!(ways.map(|opened| opened.is_ok()), [expected; 5], "{name}");
        assert_eq!(create_file(&root, &paths::join(bytes, b"new"), 0o600).is_ok(), expected);
    }
    let link = status(reach_name(&root, b"outer").unwrap(), b"").unwrap();
    assert_eq!(file_type(&link), FileType::Symlink);
    assert_eq!(create_file(&root, b"dangling", 0o600).err(), Some(Errno::EXIST));
}

#[test]
fn a_file_is_read_whole_up_to_its_limit() {
    let (_scratch, work) = planted();
    let root = reach_root(&work).unwrap();
    for (limit, expected) in [(4, Some(b"1234".to_vec())), (3, None)] {
        assert_eq!(read(&root, b"folder/file", limit).ok(), expected);
        assert_eq!(read_all(open_file(&root, b"folder/file").unwrap().0, limit).ok(), expected);
    }
}
