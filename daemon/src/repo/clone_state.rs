//! What has happened in a clone's repository since it was cloned.

use std::path::Path;

use super::git::{Git, records};
use crate::request::{Reason, Refusal};

/// Names the commit that was checked out first. The clone of an empty repository lacks it.
pub const CLONED: &str = "refs/cavvy/cloned";

/// Refuses files that are no result: those of a stopped merge, and those that an undo may have taken back
/// to before a pull, which leaves HEAD where it is.
pub async fn check(git: &Git, folder: &Path, was_undone: bool) -> Result<(), Refusal> {
    let is_stopped =
        ["MERGE_HEAD", "rebase-merge", "rebase-apply"].iter().any(|it| folder.join(it).exists());
    let why = if is_stopped || !git.bytes(&["ls-files", "--unmerged"], Vec::new()).await?.is_empty()
    {
        "git has stopped half-way through a merge or a rebase; finish or abort it in a turn with --git write"
    } else if was_undone && has_pulled(git).await? {
        "the clone has pulled commits and has had an undo, so its files may revert them; compare them with \
         `cavvy exec --session ID -- git diff HEAD`"
    } else {
        return Ok(());
    };
    let message =
        format!("nothing was committed, because {why}. --force commits the files as they are");
    Err(Refusal::new(Reason::Conflict, message))
}

async fn has_pulled(git: &Git) -> Result<bool, Refusal> {
    if git.resolve("HEAD").await?.is_none() {
        return Ok(false);
    }
    let since = ["rev-list", "--count", "--ignore-missing", "HEAD", "--not", CLONED];
    let own = [&since[..], &["--remotes"]].concat();
    Ok(git.text(&since, "").await? != git.text(&own, "").await?)
}

/// The files that were cloned, and that HEAD lacks.
pub async fn deleted(git: &Git) -> Result<Option<(String, Vec<Vec<u8>>)>, Refusal> {
    let Some(cloned) = git.resolve(CLONED).await? else { return Ok(None) };
    let args = ["diff-tree", "-r", "-z", "--name-only", "--diff-filter=D", &cloned, "HEAD", "--"];
    let paths = records(&git.bytes(&args, Vec::new()).await?).map(Vec::from).collect();
    Ok(Some((cloned, paths)))
}
