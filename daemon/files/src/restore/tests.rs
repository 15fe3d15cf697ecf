//! Wants with a source, which only this crate can make.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::path::Path;

use super::*;
use crate::{Content, Files, Limits};

fn goal(base: &Path, name: &str, content: Content) -> Goal {
    let source = base.join("private").join(name);
    let status = source.symlink_metadata().unwrap();
    let wanted =
        FileState { mode: status.mode(), size: status.size(), content, ..FileState::default() };
    Goal { source: Some(source), ..Goal::new(format!("new/{name}").into(), None, Some(wanted)) }
}

#[tokio::test]
async fn sources_are_verified_and_keep_their_holes() {
    let scratch = tempfile::tempdir().unwrap();
    let base = scratch.path().canonicalize().unwrap();
    let files = Files::open(&base.join("store"), Vec::new(), Limits::default()).unwrap();
    ["work", "private"].iter().for_each(|name| fs::create_dir(base.join(name)).unwrap());
    let sparse = File::create(base.join("private/sparse")).unwrap();
    sparse.write_all_at(b"middle", 1 << 33).unwrap();
    sparse.set_len(1 << 34).unwrap();
    symlink("/nonexistent", base.join("private/link")).unwrap();
    fs::write(base.join("private/wrong"), "one").unwrap();
    let hashed = |bytes: &[u8]| Content::Hashed(blake3::hash(bytes).into());
    let plan = |goals: Vec<Goal>| plan_apply(files.shared(), &base.join("work"), goals);
    let goals = || {
        let all = [("sparse", Content::Unknown), ("link", hashed(b"/nonexistent"))];
        let all = all.into_iter().chain([("wrong", hashed(b"two"))]);
        all.map(|(name, content)| goal(&base, name, content)).collect::<Vec<_>>()
    };

    let mut recording = files.begin_restore(&base.join("work"), crate::Scope::Default);
    let recorder = recording.ready().await.unwrap();
    let mut known = goals();
    known[0].conflict = Some("It is known.");
    let refused = plan(known).unwrap().run(Force::No, recorder.clone(), || false).await;
    assert!(
        matches!(refused, Err(Error::Conflict { paths }) if paths == ["new/sparse", "new/wrong"].map(Path::new))
    );
    assert!(plan(vec![Goal { path: "../out".into(), ..goals().remove(0) }]).is_err());

    let restored = plan(goals()).unwrap().run(Force::Yes, recorder, || false).await.unwrap();
    assert_eq!(restored.left, [Path::new("new/wrong")]);
    let (copy, mut middle) = (File::open(base.join("work/new/sparse")).unwrap(), [0; 6]);
    copy.read_exact_at(&mut middle, 1 << 33).unwrap();
    let status = copy.metadata().unwrap();
    assert_eq!((&middle, status.size(), status.blocks() < 10_000), (b"middle", 1 << 34, true));
    assert_eq!(base.join("work/new/link").read_link().unwrap(), Path::new("/nonexistent"));
    assert_eq!(plan(goals()).unwrap().steps().len(), 1);
}
