//! The branch that a commit goes to, and its way to a server or into a bundle.

use tokio::fs::File;
use tokio::io::AsyncSeekExt;

use super::clone::login_hint;
use super::git::{Git, failed, scratch_failed, unexpected};
use crate::request::{Reason, Refusal, RepoUrl};
use crate::text::sample;

/// A branch that is new, or whose last commit cavvy has made for the same session.
pub struct Branch<'a> {
    git: &'a Git,
    pub reference: String,
    pub tip: Option<String>,
    /// The entry in the reflog by which the session knows its branch.
    mark: String,
}

impl<'a> Branch<'a> {
    /// In a clone, the names that the server has are taken too.
    pub async fn claim(
        git: &'a Git,
        name: &str,
        session: &str,
        is_clone: bool,
    ) -> Result<Self, Refusal> {
        let (reference, mark) = (format!("refs/heads/{name}"), format!("cavvy: session {session}"));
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
        if found.is_some() {
            let last = ["log", "--walk-reflogs", "-1", "--format=%H %gs", &reference, "--"];
            if git.text(&last, "").await?.split_once(' ') != found.map(|(tip, _)| (tip, &*mark)) {
                return taken("exists, and its last commit is not this session's");
            }
        } else if is_clone && git.resolve(&format!("refs/remotes/origin/{name}")).await?.is_some() {
            return taken("exists on the server");
        }
        // A branch that has no commit yet is not listed.
        let current = git.text(&["symbolic-ref", "--quiet", "HEAD"], "").await.unwrap_or_default();
        if current == reference || found.is_some_and(|(_, checkout)| !checkout.is_empty()) {
            return taken("is checked out, and a commit would leave that checkout behind");
        }
        Ok(Self { git, tip: found.map(|(tip, _)| tip.into()), reference, mark })
    }

    /// Fails if someone else has moved it meanwhile.
    pub async fn move_to(&self, commit: &str) -> Result<(), Refusal> {
        let (Self { git, reference, mark, .. }, tip) =
            (self, self.tip.as_deref().unwrap_or_default());
        git.text(&["update-ref", "--create-reflog", "-m", mark, reference, commit, tip], "")
            .await
            .map(drop)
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
                .await
        };
        push.await.map(drop).map_err(|refusal| {
            failed(format!(
                "the commit is in the clone, but the push to {url} failed, and the same command tries it \
                 again: {refusal}{}",
                login_hint(&refusal, repo)
            ))
        })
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
