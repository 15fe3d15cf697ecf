//! Writes the changes between two trees to a folder that is taken to hold the first.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use cavvy_files::{Edit, Files, Force, Limits, Restore, Restored, Scope, Shape, Step};
use tempfile::TempDir;

use crate::format::{Entry, Node, as_path, read_tree};
use crate::{Error, Name, Store, off_thread, unpack};

/// What an apply would do. Nothing has been touched until it is run.
pub struct Plan {
    restore: Restore,
    files: Files,
    folder: PathBuf,
    /// Holds the new contents.
    scratch: TempDir,
}

/// Fetches what changed from `base` to `tree`, and compares `folder` with both.
pub async fn plan_apply(
    store: &impl Store,
    base: Name,
    tree: Name,
    folder: &Path,
) -> Result<Plan, Error> {
    let mut sides = BTreeMap::<_, (Option<Node>, Option<Node>)>::new();
    for Entry { path, node } in read_tree(store, base).await? {
        sides.entry(path).or_default().0 = Some(node);
    }
    for Entry { path, node } in read_tree(store, tree).await? {
        sides.entry(path).or_default().1 = Some(node);
    }
    let folder = folder.to_owned();
    let (folder, scratch, files, umask) = off_thread(move || {
        let folder = folder.canonicalize().map_err(Error::io("open", &folder))?;
        let scratch = scratch().map_err(Error::io("make a folder in", &std::env::temp_dir()))?;
        let files = Files::open(&scratch.path().join("store"), Vec::new(), Limits::default())?;
        Ok((folder, scratch, files, umask()))
    })
    .await?;

    let (new, mut edits, mut sources) = (scratch.path().join("new"), Vec::new(), Vec::new());
    for (path, (before, after)) in sides.into_iter().filter(|(_, sides)| sides.0 != sides.1) {
        let (path, name) = (as_path(&path).to_owned(), sources.len().to_string());
        let (before, shape) = (before.as_ref().map(shape), after.as_ref().map(shape));
        let node = after.filter(|node| *node != Node::Folder);
        let source = node.is_some().then(|| new.join(&name));
        sources.extend(node.map(|node| Entry { path: name.into(), node }));
        edits.push(Edit { path, before, after: shape, source });
    }
    unpack::write(store, sources, &new).await?;
    Ok(Plan {
        restore: files.plan_edits(folder.clone(), edits, umask).await?,
        files,
        folder,
        scratch,
    })
}

impl Plan {
    /// The files and links that are not yet as in the tree, sorted by path.
    pub fn steps(&self) -> &[Step] {
        self.restore.steps()
    }

    /// Takes the steps. Without force, a conflict is an error and nothing is touched. If it is interrupted, a new
    /// plan finishes it.
    pub async fn run(
        self,
        force: Force,
        stop: impl Fn() -> bool + Send + 'static,
    ) -> Result<Restored, Error> {
        let mut recording = self.files.begin_restore(&self.folder, Scope::Default);
        let restored = self.restore.run(force, recording.ready().await?, stop).await;
        drop(recording);
        drop(self.scratch);
        Ok(restored?)
    }
}

fn shape(node: &Node) -> Shape {
    match node {
        Node::Folder => Shape::Folder,
        Node::Link { target } => Shape::Link { hash: Name::of(target).0 },
        Node::File { executable, size, chunks, whole } => {
            let hash =
                whole.or(chunks.first().copied()).expect("the reader checked that it has a hash");
            Shape::File { executable: *executable, size: *size, hash: hash.0 }
        }
    }
}

fn scratch() -> std::io::Result<TempDir> {
    let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
    let parent = std::env::temp_dir().canonicalize()?;
    tempfile::Builder::new().prefix("cavvy-apply-").permissions(private).tempdir_in(parent)
}

/// The system call would have to change it to read it, for every thread.
fn umask() -> u32 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("Umask:"));
    digits.and_then(|digits| u32::from_str_radix(digits.trim(), 8).ok()).unwrap_or(0o077)
}
