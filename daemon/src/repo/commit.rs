//! Takes a commit from its changes to its branch.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use cavvy_beneath::paths::as_path;
use cavvy_files::ChosenPaths;
use cavvy_proto::v1::{CommitRequest, Committed, FileChange, Notice, UncommittedFile};
use cavvy_sandbox::{Access, Mount, Spec};
use tokio::fs::File;
use tokio::io::AsyncSeekExt;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::blobs::Blobs;
use super::branch::Branch;
use super::changes::{Changes, Version};
use super::git::{Git, failed, lines, records, scratch_failed};
use super::merge::{Merged, merge};
use super::tree::{Edits, Tree};
use super::{TIME_LIMIT, clone_state};
use crate::git_guard::{Repository, list_some};
use crate::journal::Record;
use crate::plan::Plan;
use crate::request::backend::Items;
use crate::request::{Reason, Refusal, RepoUrl};
use crate::runtime::{JobSandbox, Launcher, Protections};

/// Further commits wait.
static AT_ONCE: Semaphore = Semaphore::const_new(8);
const MAX_MESSAGE: usize = 64 << 10;
const MAX_NAME: usize = 1024;
const MAX_LEFT_OUT: usize = 1000;
const NAMED_FILES: usize = 20;
/// The commit may soon be the only copy of the changes.
const DURABLE: [&str; 2] = ["core.fsync=objects,reference", "core.fsyncMethod=batch"];
const NOBODY: (&str, &str) = ("cavvy", "cavvy@localhost");
const CLASH: &str = "the session has a file where the base commit has a folder, or the reverse";
const MARKED: &str = "it still has the markers of a conflict";

/// One commit in the repository of a plan's workdir.
pub struct Commit {
    launcher: Arc<Launcher>,
    plan: Plan,
    protections: Arc<Protections>,
    repository: Repository,
    request: CommitRequest,
    /// Where the workdir was cloned from.
    origin: Option<RepoUrl>,
    is_staged: bool,
    /// Whether files were taken back since a clone's work last left it.
    pub was_undone: bool,
    _permit: SemaphorePermit<'static>,
}

/// A commit that has been made.
pub struct Outcome {
    pub committed: Committed,
    pub bundle: Option<File>,
    /// Whether the push or the bundle has all the work in a clone.
    pub has_all_work: bool,
}

/// Refuses what is wrong whatever the session.
pub fn check_request(request: &CommitRequest) -> Result<(), Refusal> {
    let CommitRequest { session, branch, message, author, base, .. } = request;
    let is_line = |text: &&String| text.len() <= MAX_NAME && !text.contains(char::is_control);
    Refusal::check([
        (branch.is_empty(), "a commit needs the name of a new branch; add --branch NAME"),
        (
            ![session, branch, author, base].iter().all(is_line),
            "a branch, an author or a base must be one line of at most 1,024 bytes",
        ),
        (
            !author.is_empty() && identity(author).is_none(),
            "write the author as `Name <address>`, such as 'Ada <ada@example.com>'",
        ),
        (
            message.len() > MAX_MESSAGE || message.contains('\0'),
            "a commit's message may have 64 KiB, and no NUL character",
        ),
    ])
}

impl Commit {
    /// Finds the repository. The request must have a message.
    pub async fn prepare(
        launcher: Arc<Launcher>,
        record: &Record,
        plan: Plan,
        request: CommitRequest,
        origin: Option<RepoUrl>,
    ) -> Result<Self, Refusal> {
        plan.config.host.check_writing("a commit")?;
        let permit = AT_ONCE.acquire().await.map_err(Refusal::storage)?;
        let protections = Protections::inspect(&launcher, &record.id, &plan.launch).await?;
        let repository = protections.git.shown.clone().unwrap_or_else(|| {
            Err("it is in no git repository, or in one that ignores it; `cavvy diff` prints a patch".into())
        });
        let repository = repository.map_err(|why| {
            let message = format!("cannot commit in {:?}: {why}", protections.workdir);
            Refusal::new(Reason::WorkdirRefused, message)
        })?;
        let is_staged = record.options.staged == Some(true);
        Ok(Self {
            launcher,
            plan,
            protections,
            repository,
            request,
            origin,
            is_staged,
            was_undone: false,
            _permit: permit,
        })
    }

    pub async fn receive(&self, diff: Items<FileChange>) -> Result<Changes, Refusal> {
        let top = self.repository.top.clone();
        let prefix = self.protections.workdir.strip_prefix(&top).unwrap_or(Path::new(""));
        let prefix = prefix.as_os_str().as_bytes().to_vec();
        Changes::receive(
            diff,
            self.launcher.state.scratch(),
            top,
            prefix,
            ChosenPaths::new(&self.request.paths)?,
        )
        .await
    }

    pub async fn run(&self, changes: &Changes) -> Result<Outcome, Refusal> {
        let lost = changes.left_out.iter().filter(|(_, why)| why == "not_kept");
        let lost = list_some(lost.map(|(path, _)| format!("{:?}", as_path(path))), NAMED_FILES);
        if !lost.is_empty() && !self.request.force {
            let message = format!(
                "nothing was committed, because the contents of {lost} were not kept; --force commits the rest"
            );
            return Err(Refusal::new(Reason::ChangesUnavailable, message));
        }
        let Self { launcher, plan, protections, repository, .. } = self;
        let blobs = Blobs::start(launcher, plan, protections, repository, changes);
        let (mut blobs, mut git) = tokio::try_join!(blobs, self.start_writer())?;
        let outcome =
            tokio::time::timeout(TIME_LIMIT, self.commit(&mut git, &mut blobs, changes)).await;
        tokio::try_join!(git.sandbox.stop(), blobs.git.sandbox.stop())?;
        outcome.map_err(|_| {
            failed("the commit took over 9 minutes; check whether a filter or the server hangs")
        })?
    }

    /// git in a sandbox that has the git folder, and nothing that an agent wrote.
    async fn start_writer(&self) -> Result<Git, Refusal> {
        let (Repository { folder, common, .. }, Self { launcher, plan, .. }) =
            (&self.repository, self);
        let workdir =
            Mount { source: common.clone(), target: common.clone(), access: Access::Writable };
        let mut spec = Spec { workdir, ..plan.launch.spec.clone() };
        let borrowed =
            self.protections.git.mounts.iter().filter(|it| it.source.ends_with("objects"));
        spec.mounts.extend(borrowed.cloned());
        let sandbox = if self.request.push {
            JobSandbox::start_online(launcher, plan, spec, None).await?
        } else {
            JobSandbox::start(launcher, plan, spec, None).await?
        };
        let mut git = Git::new(sandbox, &DURABLE);
        git.set("GIT_DIR", folder.to_string_lossy());
        // A submodule's configuration names a checkout, which is not here. Below the top of one, git 2.39
        // would take the `-` of a bundle for a file's name.
        git.set("GIT_WORK_TREE", common.to_string_lossy());
        Ok(git)
    }

    async fn commit(
        &self,
        git: &mut Git,
        blobs: &mut Blobs,
        changes: &Changes,
    ) -> Result<Outcome, Refusal> {
        let CommitRequest { session, branch: name, message, .. } = &self.request;
        let mut notices = self.introduce(git, blobs).await?;
        let is_clone = self.origin.is_some();
        if is_clone && !self.request.force {
            clone_state::check(git, &self.repository.folder, self.was_undone).await?;
        }
        let may_move_head = is_clone && !self.is_staged && self.request.base.is_empty();
        let branch = Branch::claim(git, name, session, is_clone, may_move_head).await?;
        let is_part = !self.request.paths.is_empty();
        let base = branch.base(&self.request.base, is_part).await?;
        // Only the session has ever changed a clone, so its version of a file is always the right one.
        let is_own = is_clone && base == git.resolve("HEAD").await?;
        let (mut tree, Merged { mut edits, conflicts, mut left_out }) =
            self.edits(git, blobs, changes, base.as_deref(), is_own).await?;
        self.refuse_conflicts(conflicts.into_iter().filter(|_| !is_own))?;
        self.refuse_conflicts(changes.marked.iter().map(|path| (path.clone(), MARKED)))?;
        let is_empty = left_out.len() == changes.list.len() || base.is_none();
        left_out.extend(changes.left_out.iter().cloned());
        if edits.is_empty() && is_empty && !branch.is_from_session {
            return Err(nothing_to_commit(&left_out));
        }
        self.store_blobs(git, blobs, changes, &edits).await?;
        let files = edits.len() as u64;
        // The chosen paths start from the base, and the others stay as the branch has them.
        if let Some(tip) = branch.tip.as_ref().filter(|_| is_part) {
            for (path, entry) in earlier_edits(git, base.as_deref(), tip, changes).await? {
                edits.entry(path).or_insert(entry);
            }
            tree = Tree::read(git, tip, edits.keys().map(Vec::as_slice).collect()).await?;
        }
        let (tree, clashes) = tree.write(git, &edits).await?;
        self.refuse_conflicts(clashes.into_iter().filter(|_| !is_own).map(|path| (path, CLASH)))?;
        let commit = branch.commit(&tree, base.as_deref(), message).await?;
        if Some(&commit) == base.as_ref() {
            notices.push(notice(
                "git_unchanged",
                "the base commit has all these changes, so the branch points at it",
            ));
        }

        if let Some(origin) = self.origin.as_ref().filter(|_| self.request.push) {
            branch.push(origin, self.repository.common.join("lfs/objects").exists()).await?;
        }
        let (mut bundle, mut has_left) = (None, self.request.push);
        if self.request.bundle {
            let file = bundle.insert(self.scratch_file()?);
            branch
                .bundle(self.origin.as_ref().map(|_| "--remotes").or(base.as_deref()), file)
                .await?;
            let message =
                "a bundle has only the pointers to files in Git LFS; --push sends their contents";
            notices.extend((!blobs.in_lfs.is_empty()).then(|| notice("git_lfs", message)));
            has_left |= blobs.in_lfs.is_empty();
        }
        let is_whole = !is_part && left_out.iter().all(|(_, why)| why == "ignored");
        let has_all_work =
            is_clone && has_left && is_whole && !branch.leaves_commits_behind().await?;
        let uncommitted = |(path, reason): (Vec<u8>, _)| UncommittedFile {
            path: String::from_utf8_lossy(&path).into(),
            reason,
        };
        let committed = Committed {
            branch: name.clone(),
            commit,
            base: base.unwrap_or_default(),
            files,
            left_out: left_out.into_iter().take(MAX_LEFT_OUT).map(uncommitted).collect(),
            pushed: self.request.push,
            notices,
        };
        Ok(Outcome { committed, bundle, has_all_work })
    }

    /// The base's tree, and what the changes make of it.
    async fn edits(
        &self,
        git: &Git,
        blobs: &mut Blobs,
        changes: &Changes,
        base: Option<&str>,
        is_own: bool,
    ) -> Result<(Tree, Merged), Refusal> {
        let (mut tree, mut cloned) = (Tree::default(), Tree::default());
        let (mut reverted, mut restored) = (Vec::new(), Vec::new());
        if let Some(base) = base {
            // What was committed and then taken back in the files is not among the net changes.
            if is_own {
                let known: HashSet<_> =
                    changes.paths().chain(changes.left_out.iter().map(|it| &it.0[..])).collect();
                let is_wanted = |path: &Vec<u8>| {
                    !known.contains(&path[..])
                        && changes.chooses(path)
                        && !self.protections.hides(as_path(path))
                };
                reverted = blobs.modified().await?;
                reverted.retain(is_wanted);
                if let Some((commit, mut deleted)) = clone_state::deleted(git).await? {
                    deleted.retain(is_wanted);
                    restored = blobs.untracked(deleted).await?;
                    let paths = restored.iter().map(Vec::as_slice).collect();
                    cloned = Tree::read(git, &commit, paths).await?;
                }
            }
            let more = reverted.iter().chain(&restored).map(Vec::as_slice);
            tree = Tree::read(git, base, changes.paths().chain(more).collect()).await?;
        }
        blobs.add(changes, &tree).await?;
        let mut merged = merge(&changes.list, blobs, &tree, is_own).await?;
        merged.edits.append(&mut blobs.add_from_checkout(reverted, &tree).await?);
        merged.edits.append(&mut blobs.add_from_checkout(restored, &cloned).await?);
        merged.edits.retain(|path, entry| entry.as_ref() != tree.file(path));
        Ok((tree, merged))
    }

    /// Tells the git that writes who commits. Only the other one has the user's settings.
    async fn introduce(&self, git: &mut Git, blobs: &mut Blobs) -> Result<Vec<Notice>, Refusal> {
        blobs.read_config().await?;
        let configured = |role: &str| {
            let get =
                |key| [role, "user"].iter().find_map(|it| blobs.config.get(&format!("{it}.{key}")));
            get("name").zip(get("email")).map(|(name, email)| (name.as_str(), email.as_str()))
        };
        let author = identity(&self.request.author).or_else(|| configured("author"));
        for (role, who) in [("AUTHOR", author), ("COMMITTER", configured("committer").or(author))] {
            let (name, email) = who.unwrap_or(NOBODY);
            git.set(&format!("GIT_{role}_NAME"), name);
            git.set(&format!("GIT_{role}_EMAIL"), email);
        }
        let nameless = "git has no name or email to commit under, so the author is cavvy; set user.name and \
                        user.email with `git config --global`, or use --author";
        let unsigned = "the commit is not signed, since your key stays outside the sandbox; on its branch, \
                        `git commit --amend --no-edit -S` signs it";
        let nameless = author.is_none().then(|| notice("git_identity", nameless));
        let unsigned =
            self.protections.git.signs_commits().then(|| notice("git_unsigned", unsigned));
        Ok(nameless.into_iter().chain(unsigned).collect())
    }

    fn refuse_conflicts(
        &self,
        conflicts: impl Iterator<Item = (Vec<u8>, &'static str)>,
    ) -> Result<(), Refusal> {
        let named = conflicts.map(|(path, why)| format!("\n  {:?}: {why}", as_path(&path)));
        let named = list_some(named, NAMED_FILES).replace(", \n", "\n");
        if named.is_empty() || self.request.force {
            return Ok(());
        }
        let message = format!(
            "nothing was committed, because of conflicts. Commit your own work first, choose another --base, or \
             use --force to commit these files as the session has them:{named}"
        );
        Err(Refusal::new(Reason::Conflict, message))
    }

    /// Brings the blobs of the edits into the repository, which works out their ids anew.
    async fn store_blobs(
        &self,
        git: &Git,
        blobs: &Blobs,
        changes: &Changes,
        edits: &Edits,
    ) -> Result<(), Refusal> {
        let ids: Vec<_> = edits.values().flatten().map(|entry| entry.id.as_str()).collect();
        let mut pack = self.scratch_file()?;
        blobs.pack(&ids, &mut pack).await?;
        pack.rewind().await.map_err(scratch_failed)?;
        git.pipe(&["unpack-objects", "-q"], pack, tokio::io::sink()).await?;
        let types = git.text(&["cat-file", "--batch-check=%(objecttype)"], lines(&ids)).await?;
        if types.lines().any(|kind| kind != "blob") {
            return Err(failed(
                "a filter has tampered with the commit's files; check those in `git config -l`",
            ));
        }
        let is_used = |it: &&Version| {
            edits.get(&it.path).is_some_and(|new| new.is_some() && new.as_ref() == blobs.of(it))
        };
        for Version { path, folder } in blobs.in_lfs.iter().filter(is_used) {
            if blobs.config.contains_key("lfs.storage") {
                let message = "cannot commit to Git LFS while lfs.storage is set; apply the changes, and use git";
                return Err(Refusal::new(Reason::WorkdirRefused, message));
            }
            // A link is no file of LFS's, whatever its name.
            if let Ok((file, _)) = cavvy_beneath::open_file(&changes.folders[*folder].root, path) {
                git.pipe(&["lfs", "clean"], File::from_std(file), tokio::io::sink()).await?;
            }
        }
        Ok(())
    }

    fn scratch_file(&self) -> Result<File, Refusal> {
        tempfile::tempfile_in(self.launcher.state.scratch())
            .map(File::from_std)
            .map_err(scratch_failed)
    }
}

/// The edits that take the chosen paths from a branch's tip back to its base.
async fn earlier_edits(
    git: &Git,
    base: Option<&str>,
    tip: &str,
    changes: &Changes,
) -> Result<Edits, Refusal> {
    let listed = match base {
        Some(base) => ["diff-tree", "-r", "-z", "--name-only", base, tip],
        None => ["ls-tree", "-r", "-z", "--name-only", "--full-tree", tip],
    };
    let listed = git.bytes(&listed, Vec::new()).await?;
    let paths: Vec<_> = records(&listed).filter(|path| changes.chooses(path)).collect();
    let tree = match base {
        Some(base) => Tree::read(git, base, paths.clone()).await?,
        None => Tree::default(),
    };
    Ok(paths.into_iter().map(|path| (path.into(), tree.file(path).cloned())).collect())
}

fn identity(text: &str) -> Option<(&str, &str)> {
    let (name, email) = text.trim().strip_suffix('>')?.split_once('<')?;
    (!name.trim().is_empty()).then(|| (name.trim(), email))
}

fn notice(code: &str, message: &str) -> Notice {
    Notice { code: code.into(), message: message.into() }
}

fn nothing_to_commit(left_out: &[(Vec<u8>, String)]) -> Refusal {
    let named = left_out
        .iter()
        .map(|(path, why)| format!("{:?} ({})", as_path(path), why.replace('_', " ")));
    let but = if left_out.is_empty() {
        String::new()
    } else {
        format!(" but {}", list_some(named, NAMED_FILES))
    };
    let message = format!(
        "there is nothing to commit: outside ignored and generated folders, no file has changed{but}"
    );
    Refusal::new(Reason::ChangesUnavailable, message)
}
