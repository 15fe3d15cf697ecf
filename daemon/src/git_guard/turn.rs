//! Prepares a writable git folder for a turn, cleans it up afterwards, and words what the user has
//! to know.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use super::activity::{Base, GitActivity, TurnActivity};
use super::cleanup::GitCleanup;
use super::config::GitConfig;
use super::index_marks::{IndexMarks, StaleFiles};
use super::quarantine::TamperReport;
use super::repository::Repository;
use super::view::{GitView, IndexFile, Signing};
use super::{exists, list_some};
use crate::lock::lock;

const MAX_NAMED: usize = 10;
const SIGN: &str = "git rebase --autostash --force-rebase --rebase-merges --gpg-sign";

/// Codes and messages for the user.
type Notices = Vec<(&'static str, String)>;

/// One turn that can commit.
pub struct GitTurn {
    cleanup: GitCleanup,
    /// The commit that was checked out when it began.
    head: Option<String>,
    notices: Notices,
}

impl GitTurn {
    /// It is absent if the sandbox cannot commit. Nothing may be running in it.
    pub fn begin(view: &GitView, activity: &GitActivity) -> io::Result<Option<Self>> {
        let Some((repository, index)) = &view.commit_target else { return Ok(None) };
        let cleanup = GitCleanup::begin(repository, index, &view.protected)?;
        let mut marks = IndexMarks::of(index, &view.unchangeable);
        let failed = marks.as_mut().and_then(|marks| marks.begin().err()).map(|error| {
            let message = format!(
                "cannot mark the hidden and protected files in git's index: {error}; check that the agent's \
                 commits neither change nor delete them"
            );
            ("git_stale", message)
        });
        *lock(&activity.marks) = marks;
        Ok(Some(Self { cleanup, head: repository.head(), notices: Vec::from_iter(failed) }))
    }

    /// Gives the notices, and why the turn has to fail if it has to. Nothing may be running in the
    /// sandbox.
    pub fn end(self, view: &GitView, activity: &GitActivity) -> (Notices, Option<String>) {
        let Self { cleanup, head, mut notices } = self;
        let (mut report, written) = (TamperReport::default(), lock(&activity.state_files).clone());
        let failure = cleanup.run(&view.protected, &written, &mut report).err().map(|error| {
            format!(
                "cannot check what the turn left in .git: {error}; inspect it before you run git"
            )
        });
        notices.extend(report.notices.into_iter().map(|message| ("git_disarmed", message)));
        let marks = lock(&activity.marks).take();
        let stale = marks.map(IndexMarks::end);
        let turn = lock(&activity.turn);
        match stale.zip(view.commit_target.as_ref()) {
            Some((Ok(stale), (repository, _))) => {
                // The user's own commits pass over the marked files too.
                let has_committed = turn.has_committed || repository.head() != head;
                notices.extend(stale_notices(stale, has_committed));
            }
            Some((Err(error), (_, index))) => notices.extend(uncleared_notice(index, &error)),
            None => {}
        }
        notices.extend(unsigned_notices(view.signing, &turn));
        (notices, failure)
    }

    /// Clears the marks of a turn that a crash has ended.
    pub fn recover(workdir: &Path) -> Notices {
        let repository = Repository::at(workdir).filter(|it| it.is_genuine(workdir));
        let Some(repository) = repository else { return Notices::new() };
        let config = GitConfig::read(None, Some(&repository));
        let index = IndexFile::of(&repository, config.object_format());
        match IndexMarks::left_in(&index).map(IndexMarks::end) {
            Some(Ok(StaleFiles { outdated, .. })) if !outdated.is_empty() => {
                let message = format!(
                    "the protected or hidden files {} differ from git's version, by your own edit or because a \
                     checkout passed over them; before you commit, check them with `git diff`",
                    names(&outdated)
                );
                vec![("git_stale", message)]
            }
            Some(Err(error)) => Vec::from_iter(uncleared_notice(&index, &error)),
            Some(Ok(_)) | None => Notices::new(),
        }
    }
}

impl GitActivity {
    /// Forgets the turn that has ended. Gives a message if it tried to create a protected path.
    pub fn end_turn(&self) -> Option<String> {
        let refused = std::mem::take(&mut *lock(&self.turn)).refused;
        (!refused.is_empty()).then(|| {
            format!(
                "the agent was not allowed to create {}, which your version control would obey outside the \
                 sandbox; no option allows that, so do it yourself if it is needed",
                names(&refused)
            )
        })
    }
}

fn uncleared_notice(index: &IndexFile, error: &io::Error) -> Option<(&'static str, String)> {
    let list = IndexMarks::list(index);
    let quoted = shlex::try_quote(&list.to_string_lossy()).ok()?.into_owned();
    let message = format!(
        "cannot clear the marks on hidden and protected files in git's index: {error}; `git status` misses changes \
         to them until the next turn with --git write, or until you run `for mark in skip-worktree \
         assume-unchanged; do git update-index --no-$mark -z --stdin < {quoted}; done` in the top folder"
    );
    exists(&list).then_some(("git_stale", message))
}

fn stale_notices(
    stale: StaleFiles,
    has_committed: bool,
) -> impl Iterator<Item = (&'static str, String)> {
    let StaleFiles { outdated, uncommitted, unmerged } = stale;
    let uncommitted = if has_committed { uncommitted } else { BTreeSet::new() };
    let cases = [
        (
            outdated,
            "were not updated with the rest of the checkout; before you commit, compare them with `git diff -R`, \
             and take git's version with `git restore FILE`, or remove one that is now untracked",
        ),
        (
            uncommitted,
            "differ from git's version, and the commits during the turn left that out, your own too",
        ),
        (unmerged, "had a conflict that the agent could not edit; check how it was resolved"),
    ];
    cases.into_iter().filter(|(paths, _)| !paths.is_empty()).map(|(paths, what)| {
        ("git_stale", format!("the protected or hidden files {} {what}", names(&paths)))
    })
}

fn unsigned_notices(
    signing: Signing,
    turn: &TurnActivity,
) -> impl Iterator<Item = (&'static str, String)> {
    let base = turn.first_message.as_ref().filter(|_| signing.commits && turn.has_committed);
    let commits = base.map(|Base(base)| {
        let command = match base {
            Some(base) => format!("`{SIGN} --keep-base {base}`"),
            None => format!("`{SIGN} BASE`, with the commit before them or --root as BASE"),
        };
        format!("the agent's commits are not signed, since your key stays outside; sign them with {command}")
    });
    let tags = (signing.tags && !turn.tags.is_empty()).then(|| {
        format!(
            "a tag that the agent made is not signed, since your key stays outside; for each of {} that is its \
             own, run `git tag --force --sign NAME NAME^{{}}`",
            names(&turn.tags)
        )
    });
    commits.into_iter().chain(tags).map(|message| ("git_unsigned", message))
}

fn names(paths: &BTreeSet<PathBuf>) -> String {
    list_some(paths.iter().map(|path| format!("{path:?}")), MAX_NAMED)
}
