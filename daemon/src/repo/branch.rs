//! The branch that a commit goes to, and its way to a server or into a bundle.

use tokio::fs::File;
use tokio::io::AsyncSeekExt;

use super::clone::login_hint;
use super::git::{Git, failed, is_id, scratch_failed, unexpected};
use crate::request::{Reason, Refusal, RepoUrl};
use crate::text::sample;

/// Where a clone notes the branches that it has pushed.
const PUSHED: &str = "refs/cavvy/pushed";

/// A branch that is new, or whose last commit cavvy has made for the same session, or that the session's
/// clone has checked out.
pub struct Branch<'a> {
    git: &'a Git,
    reference: String,
    pub tip: Option<String>,
    /// The commit that `tip` was built on.
    base: Option<String>,
    /// How the entry in the reflog begins by which the session knows its branch. The base follows.
    mark: String,
    pub is_from_session: bool,
    is_checked_out: bool,
}

impl<'a> Branch<'a> {
    /// In a clone, the names that the server has are taken too. `may_move_head` is for one whose files are
    /// what will be committed.
    pub async fn claim(
        git: &'a Git,
        name: &str,
        session: &str,
        is_clone: bool,
        may_move_head: bool,
    ) -> Result<Self, Refusal> {
        let (reference, mark) =
            (format!("refs/heads/{name}"), format!("cavvy: session {session} on"));
        let is_plain = !name.starts_with('-') && !["HEAD", "@"].contains(&name);
        if !is_plain || git.text(&["check-ref-format", &reference], "").await.is_err() {
            return Err(Refusal::invalid(format!(
                "git does not take {} as a branch's name; use letters, digits, `-` and `/`",
                sample(name)
            )));
        }
        let taken = |why: &str| {
            let message = format!("the branch {} {why}; give --branch a new name", sample(name));
            Err(Refusal::new(Reason::Conflict, message))
        };
        let listed =
            ["for-each-ref", "--format=%(refname) %(objectname) %(worktreepath)", &reference];
        let listed = git.text(&listed, "").await?;
        let found = listed
            .lines()
            .find_map(|it| it.strip_prefix(&reference)?.strip_prefix(' ')?.split_once(' '));
        let current = git.text(&["symbolic-ref", "--quiet", "HEAD"], "").await.unwrap_or_default();
        let is_checked_out =
            may_move_head && current == reference && git.resolve("MERGE_HEAD").await?.is_none();
        let (mut base, mut is_from_session) = (None, false);
        if let Some((tip, _)) = found {
            let last = ["log", "--walk-reflogs", "-1", "--format=%H %gs", &reference, "--"];
            let last = git.text(&last, "").await?;
            let rest = last.strip_prefix(&format!("{tip} {mark}"));
            is_from_session = rest.is_some();
            base = match rest {
                _ if is_checked_out => Some(tip.into()),
                Some(rest) => Some(rest.trim().to_owned()).filter(|id| is_id(id)),
                None => return taken("exists, and its last commit is not this session's"),
            };
        } else if is_clone && git.resolve(&format!("refs/remotes/origin/{name}")).await?.is_some() {
            return taken("exists on the server");
        }
        // A branch that has no commit yet is not listed.
        if !is_checked_out
            && (current == reference || found.is_some_and(|(_, checkout)| !checkout.is_empty()))
        {
            return taken("is checked out, and a commit would leave that checkout behind");
        }
        let tip = found.map(|(tip, _)| tip.into());
        Ok(Self { git, reference, tip, base, mark, is_from_session, is_checked_out })
    }

    /// The commit to build on: the named one, or else HEAD if the repository has any. One that lacks the
    /// branch's earlier base would make the new commit take back what that has, and a commit of only a part of the
    /// changes cannot follow HEAD.
    pub async fn base(&self, named: &str, is_part: bool) -> Result<Option<String>, Refusal> {
        let revision = if named.is_empty() { "HEAD" } else { named };
        let found = self.git.resolve(&format!("{revision}^{{commit}}")).await?;
        let is_behind = match (&self.base, &found) {
            _ if is_part && self.tip.is_some() => self.base != found,
            (Some(earlier), Some(found)) => !self.is_ancestor(earlier, found).await,
            (earlier, _) => earlier.is_some(),
        };
        if named.is_empty() {
            return Ok(if is_behind { self.base.clone() } else { found });
        }
        let named = sample(named);
        Refusal::check([
            (found.is_none(), &format!("the repository has no commit {named}; check --base")),
            (
                is_behind,
                &format!(
                    "the branch was built on another commit than {named}; give --branch a new name"
                ),
            ),
        ])?;
        Ok(found)
    }

    /// Moves it to a commit with this tree that has both its tip and `base` in its history, and which may be
    /// one of them. That fails if someone else has moved it meanwhile.
    pub async fn commit(
        &self,
        tree: &str,
        base: Option<&str>,
        message: &str,
    ) -> Result<String, Refusal> {
        let (Self { git, reference, mark, .. }, tip) = (self, self.tip.as_deref());
        let mut parents = Vec::from_iter(tip.into_iter().chain(base));
        if let [tip, base] = parents[..]
            && self.is_ancestor(base, tip).await
        {
            parents.pop();
        }
        let commit = if let [parent] = parents[..]
            && git.resolve(&format!("{parent}^{{tree}}")).await?.as_deref() == Some(tree)
        {
            parent.into()
        } else {
            let mut args = vec!["commit-tree", "--no-gpg-sign", tree];
            args.extend(parents.into_iter().flat_map(|parent| ["-p", parent]));
            git.text(&args, message.trim().replace("\r\n", "\n") + "\n").await?
        };
        let mark = format!("{mark} {}", base.unwrap_or("nothing"));
        git.text(
            &[
                "update-ref",
                "--create-reflog",
                "-m",
                &mark,
                reference,
                &commit,
                tip.unwrap_or_default(),
            ],
            "",
        )
        .await?;
        if self.is_checked_out {
            git.text(&["read-tree", "--reset", "-i", &commit], "").await?;
        }
        Ok(commit)
    }

    async fn is_ancestor(&self, older: &str, newer: &str) -> bool {
        self.git.text(&["merge-base", "--is-ancestor", older, newer], "").await.is_ok()
    }

    /// It never overwrites a commit on the server.
    pub async fn push(&self, repo: &RepoUrl, has_lfs: bool) -> Result<(), Refusal> {
        let (Self { git, reference, .. }, url) = (self, repo.url.as_str());
        let push = async {
            if has_lfs {
                git.text(&["lfs", "push", "origin", reference], "").await?;
            }
            let refspec = format!("{reference}:{reference}");
            git.text(&["push", "--quiet", "--no-signed", "--no-follow-tags", url, &refspec], "")
                .await?;
            git.text(&["update-ref", &reference.replacen("refs/heads", PUSHED, 1), reference], "")
                .await
        };
        push.await.map(drop).map_err(|refusal| {
            let is_behind = ["(fetch first)", "(non-fast-forward)"].iter().any(|it| refusal.message.contains(it));
            if is_behind {
                let message = format!(
                    "the commit is in the clone, but the branch at {url} has commits that it lacks; give --branch \
                     a new name, or pull them with `cavvy exec --session ID --git write` and push again"
                );
                return Refusal::new(Reason::Conflict, message);
            }
            failed(format!(
                "the commit is in the clone, but the push to {url} failed, and the same command tries it \
                 again: {refusal}{}",
                login_hint(&refusal, repo)
            ))
        })
    }

    /// Whether a clone has commits that neither this branch nor the server has.
    pub async fn leaves_commits_behind(&self) -> Result<bool, Refusal> {
        let own = ["rev-list", "-1", "HEAD", "--branches", "--glob=refs/stash*"];
        let others = ["--not", "--remotes", &format!("--glob={PUSHED}"), &self.reference];
        let is_unborn = self.git.resolve("HEAD").await?.is_none();
        let args: Vec<_> =
            own.into_iter().filter(|it| !is_unborn || *it != "HEAD").chain(others).collect();
        Ok(!self.git.text(&args, "").await?.is_empty())
    }

    /// `known` names the commits that the reader has, as `git rev-list` takes them.
    pub async fn bundle(&self, known: Option<&str>, file: &mut File) -> Result<(), Refusal> {
        let args = ["bundle", "create", "--quiet", "-", &self.reference, "--not"];
        let args: Vec<_> = args.into_iter().chain(known).collect();
        self.git.pipe(&args, tokio::io::empty(), &mut *file).await?;
        if file.stream_position().await.map_err(scratch_failed)? == 0 {
            return Err(unexpected("bundle"));
        }
        file.rewind().await.map(drop).map_err(scratch_failed)
    }
}
