//! Gathers what a session needs to merge the changes of the folder that was uploaded into its copy.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use cavvy_files::ChosenPaths;
use cavvy_proto::v1::ChangedFile;
use futures_util::TryStreamExt;

use crate::format::{Node, check_length};
use crate::sides::{self, AllSides};
use crate::{Error, Name, Plan, Store};

/// The files of a rebase travel in one request, which a hub stores in the session's record.
pub const MAX_REBASE_BYTES: usize = 3 << 20;
const MAX_FILES: usize = 10_000;

/// The files that both the user and a session have changed.
pub struct Rebase {
    pub files: Vec<ChangedFile>,
    /// Those that stay conflicts, because they are not uploaded, too large or no plain files.
    pub left: Vec<PathBuf>,
    sides: AllSides,
}

/// `current` is the folder of the `apply` as an upload has it now.
pub async fn plan_rebase(
    store: &impl Store,
    [base, current]: [Name; 2],
    apply: &Plan,
) -> Result<Rebase, Error> {
    let (folder, steps) = (apply.folder(), apply.steps());
    let mut all = sides::read(store, base, current).await?;
    let (mut files, mut left, mut room) = (Vec::new(), Vec::new(), MAX_REBASE_BYTES as u64);
    let conflicts = steps.iter().filter(|step| step.conflict.is_some());
    for step in conflicts.chain(steps.iter().filter(|it| it.is_merged && it.conflict.is_none())) {
        let path = step.path.as_os_str().as_bytes().to_vec();
        let sides = all.entry(path.clone()).or_default();
        let size = |node: &Option<Node>| match node {
            Some(Node::File { size, .. }) => *size,
            Some(Node::Folder | Node::Link { .. }) => u64::MAX,
            None => 0,
        };
        let needed =
            size(&sides.base).saturating_add(size(&sides.tree)).saturating_add(path.len() as u64);
        let is_withheld = sides.tree.is_none()
            && tokio::fs::symlink_metadata(folder.join(&step.path)).await.is_ok();
        if step.unrestorable || is_withheld || needed > room || files.len() == MAX_FILES {
            left.extend(step.conflict.as_ref().map(|_| step.path.clone()));
            continue;
        }
        room -= needed;
        let executable = matches!(sides.tree, Some(Node::File { executable: true, .. }));
        // A rebase leaves modes alone, so the earlier one stays the base for them.
        if let (Some(Node::File { executable: was, .. }), Some(Node::File { executable, .. })) =
            (&sides.base, &mut sides.tree)
        {
            *executable = *was;
        }
        let base = contents(store, sides.base.as_ref().filter(|_| apply.has_base(step))).await?;
        let current = contents(store, sides.tree.as_ref()).await?;
        files.push(ChangedFile { path, base, current, executable });
    }
    Ok(Rebase { files, left, sides: all })
}

impl Rebase {
    /// Stores the session's new base, which has the user's versions of these `merged` files. There is none without any.
    pub async fn base(
        mut self,
        store: &impl Store,
        merged: &[Vec<u8>],
    ) -> Result<Option<Name>, Error> {
        if merged.is_empty() {
            return Ok(None);
        }
        sides::narrow(store, &mut self.sides, &ChosenPaths::new(merged)?).await.map(Some)
    }
}

async fn contents(store: &impl Store, node: Option<&Node>) -> Result<Option<Vec<u8>>, Error> {
    let Some(Node::File { size, chunks, .. }) = node else { return Ok(None) };
    let (mut chunks, mut bytes, mut index) = (store.get_all(chunks.clone()), Vec::new(), 0);
    while let Some(chunk) = chunks.try_next().await? {
        check_length(&chunk, *size, index)?;
        bytes.extend_from_slice(&chunk);
        index += 1;
    }
    Ok(Some(bytes))
}
